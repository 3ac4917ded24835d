//! What every GPU's matmul has in common: a matrix in tiles, the cuts in K, and the padding of rows.

use anyhow::{Result, bail};

use super::args::{CHUNK, FINE_SLICES, MAX_SLICES, STRIP};
use crate::checkpoint::{Format, Shape};

/// The smallest group, and the fewest inputs that a kernel unpacks.
pub const RUN_INPUTS: usize = 32;

/// So many nearly fill a large GPU with no cut in K.
pub const MANY_OUTPUTS: usize = 10_240;

/// The rows that buffers have room for. These counts are few, so that a stream can keep a recording of each.
pub fn padded_rows(rows: usize) -> usize {
    match rows {
        ..=128 => rows.next_power_of_two().max(8),
        129..=512 => rows.next_multiple_of(64),
        _ => rows.next_multiple_of(128),
    }
}

/// What a matmul leaves. This follows from the program alone, and fixes the order of summation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Product {
    /// A sum over each quarter of K, so that few outputs still give every multiprocessor work. [`MANY_OUTPUTS`] need
    /// only halves, which spares a wide pass some stores.
    Sliced,
    /// The same in sixteenths, for a handful of outputs. Only connections of streams can read these.
    Fine,
    /// One sum over all of K.
    Whole,
    /// The gated product of whole sums. The matrix is a gate stacked on an up projection.
    Gated,
    /// So many slices, as the whole matrix has in this rank's part of K.
    Cut(usize),
}

/// A matrix as tiles of [`STRIP`] outputs by [`CHUNK`] inputs, padded with zeros. Any factors of its outputs follow the
/// last tile, in f32.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub format: Format,
    pub product: Product,
    pub strips: usize,
    pub chunks: usize,
}

impl Layout {
    pub fn new(format: Format, shape: Shape, product: Product) -> Result<Self> {
        if !shape.inputs.is_multiple_of(RUN_INPUTS) {
            bail!("a matrix has {} inputs, and a GPU needs a multiple of {RUN_INPUTS}", shape.inputs);
        }
        Ok(Self { format, product, strips: shape.outputs.div_ceil(STRIP), chunks: shape.inputs.div_ceil(CHUNK) })
    }

    pub fn tile_bytes(&self) -> usize {
        self.format.bytes(Shape { outputs: STRIP, inputs: CHUNK }) - 4 * self.strip_factors()
    }

    pub fn words(&self) -> usize {
        self.tile_words() + self.strips * self.strip_factors()
    }

    /// Of all the tiles.
    pub fn tile_words(&self) -> usize {
        self.strips * self.chunks * self.tile_bytes() / 4
    }

    pub(super) fn strip_factors(&self) -> usize {
        if matches!(self.format, Format::Minifloat(_)) { STRIP } else { 0 }
    }

    pub fn slices(&self) -> usize {
        self.chunks.min(match self.product {
            Product::Fine => FINE_SLICES,
            Product::Sliced if self.strips * STRIP < MANY_OUTPUTS => MAX_SLICES,
            Product::Sliced => 2,
            Product::Whole | Product::Gated => 1,
            Product::Cut(slices) => slices,
        })
    }

    /// Slice `s` is the chunks from cut `s` to the next.
    pub fn cuts(&self) -> [usize; FINE_SLICES + 1] {
        std::array::from_fn(|slice| slice.min(self.slices()) * self.chunks / self.slices())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::Float;

    #[test]
    fn slices_cover_k_and_none_is_empty() {
        let cuts = |inputs, product| {
            Layout::new(Format::Dense(Float::F16), Shape { outputs: 1, inputs }, product).unwrap().cuts()
        };
        assert_eq!(cuts(14336, Product::Sliced)[..5], [0, 28, 56, 84, 112]);
        assert_eq!(cuts(576, Product::Sliced)[..5], [0, 1, 2, 3, 5]);
        assert_eq!(cuts(160, Product::Sliced)[..3], [0, 1, 2]);
        assert_eq!(cuts(16384, Product::Fine), std::array::from_fn(|slice| 8 * slice));
        assert_eq!(cuts(4096, Product::Gated)[..2], [0, 32]);
    }

    #[test]
    fn each_of_two_ranks_cuts_its_half_of_k_where_the_whole_is_cut() {
        let cuts = |chunks, product| Layout { format: Format::Dense(Float::F16), product, strips: 1, chunks }.cuts();
        for whole in (4..1000).map(|chunks| cuts(chunks, Product::Sliced)) {
            for half in [&whole[0..3], &whole[2..5]] {
                assert_eq!(half[0] + cuts(half[2] - half[0], Product::Cut(2))[1], half[1]);
            }
        }
    }
}
