//! Weights in the order that the matmul reads them, which kernels/cuda/formats.cuh describes.

#[cfg(test)]
mod tests;

use half::bf16;

use crate::backend::gpu::args::{CHUNK, LANES, STRIP};
use crate::backend::gpu::{Layout, place_scales};
use crate::checkpoint::{Codebook, Float, Format, Matrix, Minifloat, Scaling, Trellis};

/// The inputs of a block, and of one lane's run in it.
const BLOCK: usize = 32;
const RUN: usize = 8;

/// A format's unpacking step. Each has a PTX module.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unpacker {
    Bf16,
    F16,
    F32,
    Affine4,
    Affine8,
    /// With f16 or f32 scales.
    Affine4Wide,
    Affine8Wide,
    /// Codes of 2 or 3 bits, and of 5 or 6.
    Planes4,
    Planes8,
    Planes4Wide,
    Planes8Wide,
    /// E2M1 and E4M3 codes, under any scales.
    Float4,
    Float8,
    /// EXL3 at any width: with `3inst` or `mcg`, and with `mul1`.
    TrellisHalves,
    TrellisBytes,
}

impl Unpacker {
    pub fn of(format: Format) -> Self {
        let (bits, scales) = match format {
            Format::Dense(Float::Bf16) => return Self::Bf16,
            Format::Dense(Float::F16) => return Self::F16,
            Format::Dense(Float::F32) => return Self::F32,
            Format::Minifloat(mini) => return if mini.bits() == 4 { Self::Float4 } else { Self::Float8 },
            Format::Trellis(Trellis { codebook: Codebook::Mul1, .. }) => return Self::TrellisBytes,
            Format::Trellis(_) => return Self::TrellisHalves,
            Format::Affine { bits, scales, .. } => (bits, scales),
        };
        let [narrow, wide] = match bits {
            4 => [Self::Affine4, Self::Affine4Wide],
            8 => [Self::Affine8, Self::Affine8Wide],
            ..4 => [Self::Planes4, Self::Planes4Wide],
            _ => [Self::Planes8, Self::Planes8Wide],
        };
        if scales == Float::Bf16 { narrow } else { wide }
    }
}

/// Fills `words` with `parts`, stacked by output.
pub fn pack(layout: &Layout, parts: &[Matrix], words: &mut [u32]) {
    // The kernel takes codes for subnormal numbers. It applies these units itself to the other types of scale.
    let has_bf16_scales = matches!(layout.format, Format::Affine { scales: Float::Bf16, .. });
    let units = if has_bf16_scales { [2f32.powi(101), 2f32.powi(-32)] } else { [1.0; 2] };
    let strip_of = |tile: usize| tile % layout.strips;
    layout.fill(parts, words, strip_of, |part, row, chunk, output, tile| {
        place_codes(layout.format, part.row(row), chunk, output, tile);
        place_scales(part, row, chunk, output, tile, units);
        match layout.format {
            Format::Minifloat(mini) if mini.bits() == 4 => count_steps(mini.scaling(), output, tile),
            Format::Minifloat(Minifloat::BlockFp8) => {
                let scale = &mut tile[STRIP * CHUNK / 4 + output];
                *scale = bytemuck::cast(split(f32::from_bits(*scale) * 2f32.powi(88)));
            }
            _ => {}
        }
    });
}

fn place_codes(format: Format, row: &[u8], chunk: usize, output: usize, tile: &mut [u32]) {
    match format {
        Format::Dense(Float::F32) => place_runs(row, chunk, output, tile, two_terms),
        Format::Dense(_) => place_runs::<4>(row, chunk, output, tile, |words| words),
        Format::Affine { bits: 2, .. } => place_planes::<2, 2>(row, chunk, output, tile),
        Format::Affine { bits: 3, .. } => place_planes::<3, 2>(row, chunk, output, tile),
        Format::Affine { bits: 4, .. } => place_runs(row, chunk, output, tile, |[word]| [pair_nibbles(word)]),
        Format::Minifloat(Minifloat::Mxfp4 | Minifloat::Nvfp4) => {
            place_runs(row, chunk, output, tile, |[word]| [spread_e2m1(pair_nibbles(word))]);
        }
        Format::Affine { bits: 5, .. } => place_planes::<5, 4>(row, chunk, output, tile),
        Format::Affine { bits: 6, .. } => place_planes::<6, 4>(row, chunk, output, tile),
        Format::Affine { .. } | Format::Minifloat(_) => {
            place_runs::<2>(row, chunk, output, tile, |words| words.map(pair_bytes))
        }
        Format::Trellis(_) => unreachable!("every GPU places its rings alike"),
    }
}

/// Adds one output's codes in a chunk to their lanes' planes, the first of which takes the `LOW` bits.
fn place_planes<const BITS: usize, const LOW: usize>(row: &[u8], chunk: usize, output: usize, tile: &mut [u32]) {
    // Eight codes take `BITS` bytes, and each of a block's runs has one pair of them.
    let blocks = row.as_chunks::<BITS>().0.as_chunks::<4>().0;
    let nibbles = if LOW == 2 { [0, 1, 2, 3] } else { [0, 2, 1, 3] };
    for (eights, block) in blocks[chunk * CHUNK / BLOCK..].iter().take(CHUNK / BLOCK).zip(tile.chunks_mut(BITS * LANES))
    {
        let eights = eights.map(|bytes| bytes.iter().rev().fold(0, |all, &byte| all << 8 | u64::from(byte)));
        for run in 0..BLOCK / RUN {
            let lane = output / 4 * 4 + run;
            for (first, bits) in [(0, LOW), (LOW, BITS - LOW)].into_iter().filter(|&(_, bits)| bits > 0) {
                let part =
                    |eight: u64, half: usize| (eight >> ((2 * run + half) * BITS + first)) as u32 & ((1 << bits) - 1);
                let pairs =
                    eights.iter().zip(nibbles).map(|(&eight, at)| (part(eight, 0) | part(eight, 1) << 16) << (4 * at));
                let place = output % 4 * bits;
                block[first * LANES + lane * bits + place / 4] |= pairs.sum::<u32>() << (place % 4);
            }
        }
    }
}

/// Moves one output's runs in a chunk to their lanes, each rewritten by `arrange`.
fn place_runs<const WORDS: usize>(
    row: &[u8],
    chunk: usize,
    output: usize,
    tile: &mut [u32],
    arrange: impl Fn([u32; WORDS]) -> [u32; WORDS],
) {
    // A pair of weights takes as many bytes as a run takes words.
    let blocks = row.as_chunks::<WORDS>().0.as_chunks::<{ BLOCK / 2 }>().0;
    for (block, pairs) in blocks[chunk * CHUNK / BLOCK..].iter().take(CHUNK / BLOCK).enumerate() {
        for run in 0..BLOCK / RUN {
            let own = [0, 4, 8, 12].map(|first| pairs[first + run]);
            let bytes = own.as_flattened().as_chunks::<4>().0;
            let words = arrange(std::array::from_fn(|word| u32::from_le_bytes(bytes[word])));
            for (index, word) in words.into_iter().enumerate() {
                tile[word_place(WORDS, block, output, run, index)] = word;
            }
        }
    }
}

/// Where in a tile one of the `words` of a run lies.
fn word_place(words: usize, block: usize, output: usize, run: usize, word: usize) -> usize {
    let (load, within) = if words == 2 { (output / 2 % 2, 2 * word + output % 2) } else { (word, output % 4) };
    ((block * words + load) * LANES + output / 4 * 4 + run) * 4 + within
}

/// From four pairs of E2M1 codes, a nibble after another, to the bits that kernels/cuda/formats.cuh gives each.
fn spread_e2m1(pairs: u32) -> u32 {
    let bits = |pair: u32, mask: u32| pairs >> (4 * pair) & (mask * 0x0001_0001);
    let direct = (0..3).map(|pair| (bits(pair, 7) | bits(pair, 8) << 6) << (6 - 3 * pair));
    direct.sum::<u32>() | bits(3, 1) << 14 | bits(3, 6) << 9 | bits(3, 8) << 10
}

/// Rewrites one output's scales in a tile of E2M1 codes, as steps above the least. None of them is then zero.
fn count_steps(scaling: Scaling, output: usize, tile: &mut [u32]) {
    let (codes, scales) = tile.split_at_mut(STRIP * CHUNK / 8);
    let scales: &mut [u8] = bytemuck::cast_slice_mut(scales);
    for (group, scale) in scales[output..].iter_mut().step_by(STRIP).enumerate() {
        *scale = match (scaling, *scale) {
            // That one and all above it become infinite.
            (Scaling::E8m0, code) => code.min(127 + 34),
            (_, 0) => {
                let early = spread_e2m1(0x00ff_00ff);
                let kept = if group % 2 == 0 { !early } else { early };
                (0..BLOCK / RUN).for_each(|run| codes[word_place(1, group / 2, output, run, 0)] &= kept);
                0
            }
            (_, code @ 1..8) => [0, 8, 12, 16, 18, 20, 22][usize::from(code) - 1],
            (_, code) => code + 16,
        };
    }
}

/// Puts the even nibbles in the low half and the odd ones in the high half.
fn pair_nibbles(word: u32) -> u32 {
    pair_bytes(swap_bits(word, 0x00f0_00f0, 4))
}

/// Exchanges the bits under `mask` with those `distance` higher.
fn swap_bits(word: u32, mask: u32, distance: u32) -> u32 {
    let difference = (word ^ (word >> distance)) & mask;
    word ^ difference ^ (difference << distance)
}

/// Puts the even bytes in the low half and the odd ones in the high half.
fn pair_bytes(word: u32) -> u32 {
    swap_bits(word, 0x0000_ff00, 8)
}

/// A value's rounding to bf16, and the rounding of what that leaves.
fn split(value: f32) -> [bf16; 2] {
    let high = bf16::from_f32(value);
    [high, bf16::from_f32(value - high.to_f32())]
}

/// Eight f32 weights as their first terms, then their second ones.
fn two_terms(run: [u32; RUN]) -> [u32; RUN] {
    let terms = run.map(|bits| split(f32::from_bits(bits)));
    bytemuck::cast([terms.map(|[high, _]| high), terms.map(|[_, low]| low)])
}
