//! A request's images: what they are known by in the prefix cache, and their rows in a pass.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use sha2::{Digest, Sha256};

use crate::program::{Batch, Encoder, Picture, Pixels};

/// No token's id has this bit.
const NO_TOKEN: u32 = 1 << 31;

/// With whatever their owner keeps beside them.
type SharedPixels = Arc<dyn AsRef<Pixels> + Send + Sync>;

/// An image in a prompt. The token before its first row opens it.
#[derive(Clone)]
pub struct Shown {
    pub picture: Picture,
    pixels: SharedPixels,
    digest: [u8; 32],
    /// What the tower made of it, while a lane is among its rows.
    rows: Option<Vec<f32>>,
}

impl Shown {
    /// `settings` are whatever else decides the tower's rows. Hashing takes a while, so this is not for the engine's
    /// thread.
    pub fn new(picture: Picture, pixels: SharedPixels, settings: &[f32]) -> Self {
        let Pixels { width, height, rgb } = (*pixels).as_ref();
        let sides = [width, height].map(|&side| (side as u64).to_le_bytes());
        let hash = Sha256::new().chain_update(sides.as_flattened()).chain_update(bytemuck::cast_slice(settings));
        let digest = hash.chain_update(rgb).finalize().into();
        Self { picture, pixels, digest, rows: None }
    }

    /// Writes its hash over its tokens, 31 bits to each. That starts at the opening token, whose state is the same
    /// before every image, so two images must agree in 62 bits to share even one row.
    pub(super) fn stamp(&self, keys: &mut [u32]) {
        let words = self.digest.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word) | NO_TOKEN).cycle();
        let Range { start, end } = self.picture.positions();
        keys[start - 1..end].iter_mut().zip(words).for_each(|(key, word)| *key = word);
    }

    /// Whether the tower has yet to encode it, for a lane that has so many tokens `stored`.
    pub(super) fn is_awaited(&self, stored: usize) -> bool {
        self.rows.is_none() && stored < self.picture.positions().end
    }

    /// Gives those of a pass's rows that are its own their values. The rows hold these `positions`, from `first_row` on.
    pub(super) fn give(
        &mut self,
        (batch, first_row): (&mut Batch, usize),
        positions: Range<usize>,
        encoder: &mut dyn Encoder,
    ) -> Result<()> {
        let all = self.picture.positions();
        let own = all.start.max(positions.start)..all.end.min(positions.end);
        if own.is_empty() {
            return Ok(());
        }
        let rows = self.rows.take().map_or_else(|| encoder.encode((*self.pixels).as_ref()), Ok)?;
        let (width, first) = (rows.len() / all.len(), first_row + own.start - positions.start);
        batch.give(first..first + own.len(), rows[(own.start - all.start) * width..][..own.len() * width].to_vec());
        self.rows = Some(rows).filter(|_| own.end < all.end);
        Ok(())
    }
}
