//! Images among a sequence's rows: where they lie, the positions that they give, and the ops that a vision tower adds.
//!
//! A row of an image has no token to look up. The host *gives* it its values instead: a patch in a tower, and what the
//! tower made of some patches in the model that reads it.

use std::ops::Range;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Batch, BufferId, Op, Program, VectorId, View};

/// A position on each [`Axis`].
pub type Spot = [u32; 3];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    Time,
    Row,
    Column,
}

/// A grid of square blocks, row by row. Each block has `side`² positions, row by row too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Picture {
    pub start: usize,
    pub rows: usize,
    pub columns: usize,
    pub side: usize,
}

impl Picture {
    /// In one sequence.
    pub const MOST: usize = 64;

    pub fn positions(self) -> Range<usize> {
        self.start..self.start + self.rows * self.columns * self.side * self.side
    }

    /// Text goes on from the end of its longer side, and so lies this much behind its own position.
    pub fn lag(self) -> usize {
        self.positions().len() - self.rows.max(self.columns) * self.side
    }

    /// Where a position stands, among `pictures` that are in order. Text is as far along every axis.
    pub fn spot(pictures: &[Self], position: usize) -> Spot {
        let passed = pictures.iter().take_while(|picture| picture.positions().end <= position);
        let lag: usize = passed.clone().map(|picture| picture.lag()).sum();
        let Some(&Self { start, columns, side, .. }) = pictures.get(passed.count()).filter(|it| it.start <= position)
        else {
            return [(position - lag) as u32; 3];
        };
        let (block, within) = ((position - start) / (side * side), (position - start) % (side * side));
        let offsets = [0, block / columns * side + within / side, block % columns * side + within % side];
        offsets.map(|offset| (start - lag + offset) as u32)
    }
}

/// An image at the size that a tower takes, as rows of red, green and blue bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pixels {
    pub width: usize,
    pub height: usize,
    pub rgb: Vec<u8>,
}

/// A vision tower on a device.
pub trait Encoder: Send {
    /// Says whether any image awaits it, so that it may leave the device meanwhile. An error is only that image's.
    fn set_needed(&mut self, _needed: bool) -> Result<()> {
        Ok(())
    }

    /// The values of each row that the image becomes, one after another. An error is the device's.
    fn encode(&mut self, pixels: &Pixels) -> Result<Vec<f32>>;
}

/// `bend(input + delta + bias)`. `out` may be the buffer of `input`, if that is all of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sum {
    pub input: View,
    pub delta: Option<View>,
    pub bias: Option<VectorId>,
    pub bend: Bend,
    pub out: BufferId,
}

/// Kernels know these by their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bend {
    None,
    /// [`super::Curve::GELU`].
    TanhGelu,
    /// `x` times the chance that a standard normal value is under it.
    Gelu,
}

impl Program {
    /// Makes an uncompiled model take the rows of images in place of embeddings. Each frequency of its ropes turns by
    /// its own of the `axes`, or past those by time. No logit of a text changes.
    pub fn with_pictures(mut self, axes: &[Axis]) -> Self {
        let embedding = self.body.iter().take_while(|op| matches!(op, Op::Embed { .. } | Op::Rotate(_))).count();
        let out = *self.body[embedding - 1].buffers().last().expect("either ends with its stream");
        self.body.insert(embedding, Op::Given { offset: 0, out });
        self.layer_outputs.iter_mut().chain(&mut self.last_state).for_each(|(after, _)| *after += 1);
        self.ropes.iter_mut().for_each(|rope| rope.axes = axes.to_vec());
        self
    }

    /// The values that a row is given.
    pub fn given_width(&self) -> usize {
        let ends = self.ops().filter_map(|op| match *op {
            Op::Given { offset, out } => Some(offset + self.buffers[out.0].width),
            _ => None,
        });
        ends.max().unwrap_or(0)
    }
}

impl Batch {
    /// Sets the pictures of the sequence that was pushed last.
    pub fn show(&mut self, pictures: Vec<Picture>) {
        self.sequences.last_mut().expect("a sequence was pushed").pictures = pictures;
    }

    /// Gives some rows their `values`, which are equally many for each.
    pub fn give(&mut self, rows: Range<usize>, values: Vec<f32>) {
        let first = self.given.len() * rows.len() / values.len();
        self.rows[rows].iter_mut().zip(first..).for_each(|(row, entry)| row.given = Some(entry as u32));
        // A large image's patches are not worth a copy.
        if self.given.is_empty() { self.given = values } else { self.given.extend(values) }
    }

    /// What turns keys and queries at one of a row's positions.
    pub fn spot(&self, row: usize, position: usize) -> Spot {
        let row = &self.rows[row];
        Picture::spot(&self.sequences[row.sequence].pictures, position).map(|along| row.origin + along)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_goes_on_from_the_longer_side_of_each_picture() {
        let pictures = [(3, 2, 3), (10, 2, 1)].map(|(start, rows, columns)| Picture { start, rows, columns, side: 1 });
        let spots = [2, 3, 5, 8, 9, 11, 12].map(|position| Picture::spot(&pictures, position));
        assert_eq!(spots, [[2; 3], [3; 3], [3, 3, 5], [3, 4, 5], [6; 3], [7, 8, 7], [9; 3]]);
    }

    #[test]
    fn a_tower_s_patches_come_block_by_block() {
        let patches = [Picture { start: 0, rows: 2, columns: 2, side: 2 }];
        assert_eq!([1, 2, 4, 11].map(|at| Picture::spot(&patches, at)), [[0, 0, 1], [0, 1, 0], [0, 0, 2], [0, 3, 1]]);
    }
}
