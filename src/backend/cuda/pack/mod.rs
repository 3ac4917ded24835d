//! Weights in the order that the matmul reads them, which kernels/cuda/formats.cuh describes.

#[cfg(test)]
mod tests;

use std::sync::LazyLock;

use bytemuck::{cast, cast_slice_mut};
use half::bf16;

use crate::backend::cpu::Isa;
use crate::backend::gpu::args::{CHUNK, LANES, STRIP};
use crate::backend::gpu::{Tiling, code_bits};
use crate::checkpoint::{Codebook, Float, Format, Minifloat, Trellis};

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

pub const TILING: Tiling = Tiling { chunks_lead: true, finish };

/// With the host's widest vectors, since a pool of experts waits for this at each miss.
fn finish(format: Format, codes: &[&[u8]], tile: &mut [u32]) {
    static ISA: LazyLock<Isa> = LazyLock::new(Isa::fastest);
    ISA.compile(
        #[inline(always)]
        || arrange_tile(format, codes, tile),
    );
}

#[inline(always)]
fn arrange_tile(format: Format, codes: &[&[u8]], tile: &mut [u32]) {
    let (tile, scales) = tile.split_at_mut(STRIP * CHUNK * code_bits(format) / 32);
    place_codes(format, codes, tile);
    match format {
        // The kernel takes codes for subnormal numbers. It applies these units itself to the other types of scale.
        Format::Affine { scales: Float::Bf16, .. } => {
            for [scale, bias] in cast_slice_mut::<_, [bf16; 2]>(scales) {
                *scale = bf16::from_f32(scale.to_f32() * 2f32.powi(101));
                *bias = bf16::from_f32(bias.to_f32() * 2f32.powi(-32));
            }
        }
        // That one and all above it become infinite.
        Format::Minifloat(Minifloat::Mxfp4) => {
            for code in cast_slice_mut::<_, u8>(scales) {
                *code = (*code).min(127 + 34);
            }
        }
        Format::Minifloat(Minifloat::Nvfp4) => count_steps(tile, cast_slice_mut(scales)),
        Format::Minifloat(Minifloat::BlockFp8) => {
            scales.iter_mut().for_each(|scale| *scale = cast(split(f32::from_bits(*scale) * 2f32.powi(88))));
        }
        _ => {}
    }
}

#[inline(always)]
fn place_codes(format: Format, codes: &[&[u8]], tile: &mut [u32]) {
    let mut each = |place: fn(&[u8], usize, &mut [u32])| {
        codes.iter().enumerate().for_each(|(output, codes)| place(codes, output, tile));
    };
    match (format, code_bits(format)) {
        (_, 2) => each(place_planes::<2, 2>),
        (_, 3) => each(place_planes::<3, 2>),
        (_, 4) => place_nibbles(codes, tile, matches!(format, Format::Minifloat(_))),
        (_, 5) => each(place_planes::<5, 4>),
        (_, 6) => each(place_planes::<6, 4>),
        (_, 8) => each(|codes, output, tile| place_runs::<2>(codes, output, tile, |words| words.map(pair_bytes))),
        (_, 16) => each(|codes, output, tile| place_runs::<4>(codes, output, tile, |words| words)),
        _ => each(|codes, output, tile| place_runs(codes, output, tile, two_terms)),
    }
}

/// As `place_runs` would for every output, in steps that vectorise.
#[inline(always)]
fn place_nibbles(codes: &[&[u8]], tile: &mut [u32], are_e2m1: bool) {
    let places: &mut [[u8; BLOCK / 2]] = cast_slice_mut(tile);
    for (output, codes) in codes.iter().enumerate() {
        for (block, pairs) in codes.as_chunks().0.iter().enumerate() {
            places[block * STRIP + output] = *pairs;
        }
    }
    // A run has one byte from each word of its block, and four outputs' runs lie side by side.
    for four in tile.as_chunks_mut::<16>().0 {
        let mut runs = [[0; 16]; BLOCK / RUN];
        for (run, bytes) in runs.iter_mut().enumerate() {
            for (byte, word) in bytes.iter_mut().zip(*four) {
                *byte = (word >> (8 * run)) as u8;
            }
        }
        *four = cast(runs);
    }
    for word in tile {
        *word = if are_e2m1 { spread_e2m1(pair_nibbles(*word)) } else { pair_nibbles(*word) };
    }
}

/// Adds one output's codes in a chunk to their lanes' planes, the first of which takes the `LOW` bits.
fn place_planes<const BITS: usize, const LOW: usize>(codes: &[u8], output: usize, tile: &mut [u32]) {
    // Eight codes take `BITS` bytes, and each of a block's runs has one pair of them.
    let blocks = codes.as_chunks::<BITS>().0.as_chunks::<4>().0;
    let nibbles = if LOW == 2 { [0, 1, 2, 3] } else { [0, 2, 1, 3] };
    for (eights, block) in blocks.iter().zip(tile.chunks_mut(BITS * LANES)) {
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
    codes: &[u8],
    output: usize,
    tile: &mut [u32],
    arrange: impl Fn([u32; WORDS]) -> [u32; WORDS],
) {
    // A pair of weights takes as many bytes as a run takes words.
    let blocks = codes.as_chunks::<WORDS>().0.as_chunks::<{ BLOCK / 2 }>().0;
    for (block, pairs) in blocks.iter().enumerate() {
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
#[inline(always)]
fn spread_e2m1(pairs: u32) -> u32 {
    let bits = |pair: u32, mask: u32| pairs >> (4 * pair) & (mask * 0x0001_0001);
    let direct = |pair: u32| (bits(pair, 7) | bits(pair, 8) << 6) << (6 - 3 * pair);
    direct(0) | direct(1) | direct(2) | bits(3, 1) << 14 | bits(3, 6) << 9 | bits(3, 8) << 10
}

/// Rewrites a tile's NVFP4 scales as steps above the least. None of them is then zero.
fn count_steps(codes: &mut [u32], scales: &mut [u8]) {
    for (index, scale) in scales.iter_mut().enumerate() {
        *scale = match *scale {
            0 => {
                let (group, output) = (index / STRIP, index % STRIP);
                let early = spread_e2m1(0x00ff_00ff);
                let kept = if group % 2 == 0 { !early } else { early };
                (0..BLOCK / RUN).for_each(|run| codes[word_place(1, group / 2, output, run, 0)] &= kept);
                0
            }
            code @ 1..8 => [0, 8, 12, 16, 18, 20, 22][usize::from(code) - 1],
            code => code + 16,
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
    cast([terms.map(|[high, _]| high), terms.map(|[_, low]| low)])
}
