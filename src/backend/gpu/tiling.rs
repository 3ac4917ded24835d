//! The way from a checkpoint's rows into the tiles of a [`Layout`]. Each GPU orders the codes within a tile.

use rayon::prelude::*;

use super::args::{CHUNK, STRIP};
use super::{Layout, Product, RUN_INPUTS};
use crate::checkpoint::{Format, Matrix, Trellis};

/// How a GPU's matmul wants a matrix.
#[derive(Clone, Copy)]
pub struct Tiling {
    /// Whether it lies chunk by chunk, or else strip by strip.
    pub chunks_lead: bool,
    /// Given a tile with its scales in place and zeros for codes, adds each output's codes for that chunk.
    pub finish: fn(Format, &[&[u8]], &mut [u32]),
}

/// The places of [`STRIP`] outputs.
pub struct Strip<'a> {
    /// In the order of their chunks.
    tiles: Vec<&'a mut [u32]>,
    factors: &'a mut [u32],
}

/// One of a part's rows.
type Output<'a> = (&'a Matrix<'a>, usize);

impl Tiling {
    /// Fills `words` with `parts`, stacked by output.
    pub fn pack(self, layout: &Layout, parts: &[Matrix], words: &mut [u32]) {
        self.fill(layout, parts, &mut self.strips(layout, words));
    }

    pub fn strips<'a>(self, layout: &Layout, words: &'a mut [u32]) -> Vec<Strip<'a>> {
        let (tiles, mut factors) = words.split_at_mut(layout.tile_words());
        let mut strips = Vec::from_iter((0..layout.strips).map(|_| Strip {
            tiles: Vec::with_capacity(layout.chunks),
            factors: factors.split_off_mut(..layout.strip_factors()).expect("the layout counts them"),
        }));
        for (index, tile) in tiles.chunks_mut(layout.tile_bytes() / 4).enumerate() {
            strips[if self.chunks_lead { index % layout.strips } else { index / layout.chunks }].tiles.push(tile);
        }
        strips
    }

    /// `parts` hold just the outputs of these strips.
    pub fn fill(self, layout: &Layout, parts: &[Matrix], strips: &mut [Strip]) {
        let mut outputs: Vec<Output> =
            parts.iter().flat_map(|part| (0..part.shape.outputs).map(move |row| (part, row))).collect();
        if layout.product == Product::Gated {
            let (gates, ups) = outputs.split_at(outputs.len() / 2);
            outputs =
                gates.chunks(2).zip(ups.chunks(2)).flat_map(|(gates, ups)| gates.iter().chain(ups)).copied().collect();
        }
        // A task takes one strip through all of K, and so reads the checkpoint's rows in order.
        strips.par_iter_mut().zip(outputs.par_chunks(STRIP)).for_each(|(strip, outputs)| match layout.format {
            Format::Trellis(trellis) => place_rings(trellis, outputs[0], strip),
            _ => self.fill_strip(layout, outputs, strip),
        });
    }

    fn fill_strip(self, layout: &Layout, outputs: &[Output], Strip { tiles, factors }: &mut Strip) {
        for (output, factor) in factors.iter_mut().enumerate() {
            *factor = outputs.get(output).map_or(0.0, |&(part, row)| part.factors[row] as f32).to_bits();
        }
        let (format, scales) = (layout.format, Scales::of(layout.format, outputs));
        let mut unread = Vec::from_iter(outputs.iter().map(|&(part, row)| part.row(row)));
        let (chunk_bytes, mut codes) = (CHUNK * code_bits(format) / 8, unread.clone());
        // Made apart, a tile is in the cache for each step, and its place is only written.
        let mut tile = vec![0; layout.tile_bytes() / 4];
        for (chunk, place) in tiles.iter_mut().enumerate() {
            for (codes, unread) in codes.iter_mut().zip(&mut unread) {
                (*codes, *unread) = unread.split_at(chunk_bytes.min(unread.len()));
            }
            tile.fill(0);
            scales.place(chunk, bytemuck::cast_slice_mut(&mut tile[STRIP * chunk_bytes / 4..]));
            (self.finish)(format, &codes, &mut tile);
            place.copy_from_slice(&tile);
        }
    }
}

/// Of each weight, without its scales.
pub fn code_bits(format: Format) -> usize {
    match format {
        Format::Dense(float) => 8 * float.bytes(),
        Format::Affine { bits, .. } => bits,
        Format::Minifloat(mini) => mini.bits(),
        Format::Trellis(_) => unreachable!("every GPU places its rings alike"),
    }
}

/// A strip's, as they are stored. They follow a tile's codes as [group][output], and affine ones each with its bias.
struct Scales<'a> {
    /// The scales of each output, and then any biases.
    kinds: Vec<Vec<&'a [u8]>>,
    /// Of each.
    bytes: usize,
    /// An output's, in a chunk.
    groups: usize,
}

impl<'a> Scales<'a> {
    fn of(format: Format, outputs: &[Output<'a>]) -> Self {
        let (kinds, bytes, group) = match format {
            Format::Affine { group, scales, .. } => (2, scales.bytes(), group),
            Format::Minifloat(mini) => (1, mini.scaling().bytes(1), mini.scaling().group()),
            _ => (0, 0, CHUNK),
        };
        let own = |kind: usize, &(part, row): &Output<'a>| {
            let all: &[u8] = [&part.scales, &part.biases][kind];
            let len = all.len() / part.shape.outputs;
            &all[row * len..][..len]
        };
        let kinds = (0..kinds).map(|kind| outputs.iter().map(|output| own(kind, output)).collect()).collect();
        Self { kinds, bytes, groups: CHUNK / group }
    }

    fn place(&self, chunk: usize, places: &mut [u8]) {
        let copy = match (self.bytes, self.groups) {
            (0, _) => return,
            (1, 4) => copy_scales::<1, 4>,
            (1, 8) => copy_scales::<1, 8>,
            (2, 1) => copy_scales::<2, 1>,
            (2, 2) => copy_scales::<2, 2>,
            (2, 4) => copy_scales::<2, 4>,
            (4, 1) => copy_scales::<4, 1>,
            (4, 2) => copy_scales::<4, 2>,
            (4, 4) => copy_scales::<4, 4>,
            other => unreachable!("no format has {other:?} bytes and groups of scales"),
        };
        for (kind, outputs) in self.kinds.iter().enumerate() {
            copy(outputs, chunk, &mut places[kind * self.bytes..], self.kinds.len());
        }
    }
}

/// Puts each output's in a chunk `stride` places apart. The last chunk of a row may have fewer.
fn copy_scales<const BYTES: usize, const GROUPS: usize>(
    outputs: &[&[u8]],
    chunk: usize,
    places: &mut [u8],
    stride: usize,
) {
    let places = places.as_chunks_mut::<BYTES>().0;
    for (output, own) in outputs.iter().enumerate() {
        let own = &own.as_chunks().0[chunk * GROUPS..];
        for (group, value) in own.iter().take(GROUPS).enumerate() {
            places[(group * STRIP + output) * stride] = *value;
        }
    }
}

/// Fills the strip that starts at this output, as kernels/portable/trellis.h describes it for every GPU.
fn place_rings(trellis: Trellis, (part, row): Output, strip: &mut Strip) {
    let blocks = strip.tiles.iter_mut().flat_map(|tile| tile.chunks_mut(trellis.tile_bytes()));
    for (index, block) in blocks.enumerate() {
        for ring in 0..4 {
            let input = index * RUN_INPUTS + ring / 2 * Trellis::TILE;
            let words = part.tile(trellis, row + ring % 2 * Trellis::TILE, input).as_chunks().0;
            block[ring..].iter_mut().step_by(4).zip(words).for_each(|(place, &word)| *place = u32::from_le_bytes(word));
        }
    }
}
