//! What every GPU's matmul has in common: a matrix in tiles, the cuts in K, and the padding of rows.

use anyhow::{Result, bail};
use rayon::prelude::*;

use super::args::{CHUNK, FINE_SLICES, MAX_SLICES, STRIP};
use crate::checkpoint::{Format, Matrix, Scaling, Shape, Trellis};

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

    fn strip_factors(&self) -> usize {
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

    /// Clears the tiles in `words`, and has `place` put each row of `parts` in each chunk's tile, as one of its
    /// outputs. A strip's tiles lie in the order of their chunks. A trellis needs no `place`.
    pub fn fill(
        &self,
        parts: &[Matrix],
        words: &mut [u32],
        strip_of: impl Fn(usize) -> usize,
        place: impl Fn(&Matrix, usize, usize, usize, &mut [u32]) + Sync,
    ) {
        let (words, factors) = words.split_at_mut(self.tile_words());
        // A task takes one strip through all of K, and so reads the checkpoint's rows in order.
        let mut strips: Vec<Vec<&mut [u32]>> = (0..self.strips).map(|_| Vec::with_capacity(self.chunks)).collect();
        for (index, tile) in words.chunks_mut(self.tile_bytes() / 4).enumerate() {
            strips[strip_of(index)].push(tile);
        }
        let mut outputs: Vec<_> =
            parts.iter().flat_map(|part| (0..part.shape.outputs).map(move |row| (part, row))).collect();
        if self.product == Product::Gated {
            let (gates, ups) = outputs.split_at(outputs.len() / 2);
            outputs =
                gates.chunks(2).zip(ups.chunks(2)).flat_map(|(gates, ups)| gates.iter().chain(ups)).copied().collect();
        }
        for (output, factor) in factors.iter_mut().enumerate() {
            *factor = outputs.get(output).map_or(0.0, |&(part, row)| part.factors[row] as f32).to_bits();
        }
        strips.into_par_iter().zip(outputs.par_chunks(STRIP)).for_each(|(tiles, outputs)| {
            for (chunk, tile) in tiles.into_iter().enumerate() {
                if let (Format::Trellis(trellis), (part, row)) = (self.format, outputs[0]) {
                    place_rings(part, trellis, row, chunk, tile);
                    continue;
                }
                tile.fill(0);
                for (output, &(part, row)) in outputs.iter().enumerate() {
                    place(part, row, chunk, output, tile);
                }
            }
        });
    }
}

/// Fills the tile of the strip that starts at `row`, as kernels/portable/trellis.h describes it.
fn place_rings(part: &Matrix, trellis: Trellis, row: usize, chunk: usize, tile: &mut [u32]) {
    for (index, block) in tile.chunks_mut(trellis.tile_bytes()).enumerate() {
        for ring in 0..4 {
            let input = chunk * CHUNK + index * RUN_INPUTS + ring / 2 * Trellis::TILE;
            let words = part.tile(trellis, row + ring % 2 * Trellis::TILE, input).as_chunks().0;
            block[ring..].iter_mut().step_by(4).zip(words).for_each(|(place, &word)| *place = u32::from_le_bytes(word));
        }
    }
}

/// Puts one row's scales for a chunk after a tile's codes, as [group][output]. A minifloat's are copied, and affine
/// ones each come with their bias, the two multiplied by `units`.
pub fn place_scales(part: &Matrix, row: usize, chunk: usize, output: usize, tile: &mut [u32], units: [f32; 2]) {
    if let Format::Minifloat(mini) = part.format {
        const { assert!(CHUNK == Scaling::BLOCK) };
        let stored: &mut [u8] = bytemuck::cast_slice_mut(&mut tile[STRIP * CHUNK * mini.bits() / 32..]);
        for (group, scale) in part.block_scales(mini.scaling(), row, chunk).enumerate() {
            stored[(group * STRIP + output) * scale.len()..][..scale.len()].copy_from_slice(scale);
        }
    }
    let Format::Affine { bits, group, scales: float } = part.format else { return };
    let stored: &mut [u8] = bytemuck::cast_slice_mut(&mut tile[STRIP * CHUNK * bits / 32..]);
    let (in_row, in_chunk) = (part.shape.inputs / group, CHUNK / group);
    for (place, group) in (chunk * in_chunk..in_row).take(in_chunk).enumerate() {
        for (which, values) in [&part.scales, &part.biases].into_iter().enumerate() {
            let value = float.read(values, row * in_row + group) * units[which];
            float.write(stored, 2 * (place * STRIP + output) + which, value);
        }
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
