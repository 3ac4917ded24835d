//! Weights in the order that the matmul reads them, which kernels/metal/formats.metal describes.

use crate::backend::gpu::args::{CHUNK, LANES};
use crate::backend::gpu::{RUN_INPUTS, Tiling, code_bits};
use crate::checkpoint::Format;

const RUNS: usize = CHUNK / RUN_INPUTS;

pub const TILING: Tiling = Tiling { chunks_lead: false, finish };

fn finish(format: Format, codes: &[&[u8]], tile: &mut [u32]) {
    for (output, codes) in codes.iter().enumerate() {
        for (quarter, run) in codes.chunks_exact(RUN_INPUTS * code_bits(format) / 8).enumerate() {
            place_run(run, tile[(output / 4 * RUNS + quarter) * 4 + output % 4..].iter_mut().step_by(4 * LANES));
        }
    }
}

/// The two halves of a run go side by side, 16 bits at a time, or an f32 weight at a time.
fn place_run<'a>(run: &[u8], places: impl Iterator<Item = &'a mut u32>) {
    let (early, late) = run.split_at(run.len() / 2);
    if run.len() == RUN_INPUTS * size_of::<f32>() {
        let words = early.as_chunks().0.iter().zip(late.as_chunks().0).flat_map(|(&early, &late)| [early, late]);
        places.zip(words).for_each(|(place, word)| *place = u32::from_le_bytes(word));
    } else {
        let words = early.as_chunks().0.iter().zip(late.as_chunks().0).map(|(&[a, b], &[c, d])| [a, b, c, d]);
        places.zip(words).for_each(|(place, word)| *place = u32::from_le_bytes(word));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::gpu::Layout;
    use crate::backend::gpu::args::STRIP;
    use crate::backend::gpu::cases::{check_packing, factor};
    use crate::checkpoint::Float;

    /// One weight, found as formats.metal describes it.
    fn unpack(layout: &Layout, packed: &[u32], output: usize, input: usize) -> f32 {
        let tile = &packed[(output / STRIP * layout.chunks + input / CHUNK) * layout.tile_bytes() / 4..];
        let (strip, output, input) = (output / STRIP, output % STRIP, input % CHUNK);
        let word = |index: usize| tile[((index * 8 + output / 4) * 4 + input / 32) * 4 + output % 4];
        let (half, step) = (input % 32 / 16, input % 16);
        let field = |bits: usize| {
            let bit = |at: usize| word(at / 16) >> (16 * half + at % 16) & 1;
            (0..bits).map(|place| bit(step * bits + place) << place).sum::<u32>()
        };
        match layout.format {
            Format::Dense(Float::F32) => f32::from_bits(word(2 * step + half)),
            Format::Dense(float) => float.read(&field(16).to_le_bytes(), 0),
            Format::Affine { bits, group, scales } => {
                let (stored, index) = (bytemuck::cast_slice(&tile[bits * LANES * 4..]), input / group * STRIP + output);
                (field(bits) as f32).mul_add(scales.read(stored, 2 * index), scales.read(stored, 2 * index + 1))
            }
            Format::Trellis(_) => unreachable!("`check_unpacking` reads it back through the kernels"),
            Format::Minifloat(mini) => {
                let (stored, scaling) = (bytemuck::cast_slice(&tile[mini.bits() * LANES * 4..]), mini.scaling());
                let scale = scaling.read(stored, input / scaling.group() * STRIP + output);
                mini.weight(field(mini.bits()) as u8, scale, factor(layout, packed, strip * STRIP + output))
            }
        }
    }

    #[test]
    fn packed_weights_unpack_to_their_values_and_padding_to_zero() {
        check_packing(TILING, unpack, 0.0);
    }
}
