//! The inner loops: a few rows against two vectors of a panel's outputs, with every sum in registers.
//!
//! Each output adds its inputs in order from first to last, whatever the rows, lanes or threads.

// Every function here has the one contract stated on `Kernel::multiply`.
#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use super::decoded::Decoded;
use super::inputs::{BLOCK, Block, Bytes, Floats};
use super::panels::{HALF, Place, group_inputs, planes};
use super::trellis;
use crate::backend::cpu::lanes::Lanes;
use crate::checkpoint::{Float, Format};

/// For each row, a vector of outputs from each half of the panel.
pub type Sums<L, const R: usize> = [[<L as Lanes>::F; 2]; R];

pub trait Kernel {
    type Block: Block;
    const INTEGER: bool = false;

    #[inline(always)]
    fn bytes_read(panel: &[u8]) -> usize {
        panel.len()
    }

    /// What to read in place of a panel of this `format`, which is to be read so many times.
    ///
    /// # Safety
    ///
    /// The processor has `L`, and the panel is whole.
    #[inline(always)]
    unsafe fn decoded<L: Lanes>(_panel: &[u8], _format: Format, _sweeps: usize) -> Option<Decoded> {
        None
    }

    /// # Safety
    ///
    /// The processor has `L`. `weights` is at the start of a panel of `blocks` blocks in this kernel's format, and `x`
    /// holds, for each block in turn, that block of each of `R` rows.
    unsafe fn multiply<L: Lanes, const R: usize>(weights: Reader, x: *const Self::Block, blocks: usize) -> Sums<L, R>;
}

/// Walks a panel, and fetches later weights at a steady pace as it goes.
#[derive(Clone, Copy)]
pub struct Reader {
    pub format: Format,
    pub at: *const u8,
    /// The first output, within each half, of the vectors that it reads.
    pub lane: usize,
    pub ahead: *const u8,
    /// How far `ahead` moves for each line read.
    pub pace: usize,
}

impl Reader {
    /// Moves past some lines, and returns where they start.
    #[inline(always)]
    pub unsafe fn take<L: Lanes, T>(&mut self, lines: usize) -> *const T {
        for _ in 0..lines {
            L::prefetch(self.ahead);
            self.ahead = self.ahead.wrapping_add(self.pace);
        }
        let start = self.at;
        self.at = self.at.add(64 * lines);
        start.cast::<T>().add(self.lane)
    }

    #[inline(always)]
    pub unsafe fn floats<L: Lanes>(&mut self, float: Float) -> [L::F; 2] {
        match float {
            Float::Bf16 => {
                let from = self.take::<L, u16>(1);
                [L::load_bf16(from), L::load_bf16(from.add(HALF))]
            }
            Float::F16 => {
                let from = self.take::<L, u16>(1);
                [L::load_f16(from), L::load_f16(from.add(HALF))]
            }
            Float::F32 => {
                let from = self.take::<L, f32>(2);
                [L::load(from), L::load(from.add(HALF))]
            }
        }
    }

    /// The codes of a block's four inputs from `4 · quad` on, a byte each. Quads are read in order.
    #[inline(always)]
    pub unsafe fn codes<L: Lanes>(&mut self, bits: usize, quad: usize) -> [L::I; 2] {
        let lines_before = |quad: usize| quad * bits / 4;
        let block = self.take::<L, u32>(lines_before(quad + 1) - lines_before(quad)).sub(lines_before(quad) * HALF);
        let mut codes = [L::splat_bits(0); 2];
        for half in 0..2 {
            let low = Place::of(bits, 0, quad, half);
            codes[half] = L::field(L::load_bits(block.add(low.line * HALF)), low.shift, low.mask);
            if planes(bits)[1] > 0 {
                let high = Place::of(bits, 1, quad, half);
                let high = L::field(L::load_bits(block.add(high.line * HALF)), high.shift, high.mask);
                codes[half] = L::join(codes[half], high, planes(bits)[0] as u32);
            }
        }
        codes
    }

    /// A group's scales and biases.
    #[inline(always)]
    unsafe fn header<L: Lanes>(&mut self) -> ([L::F; 2], [L::F; 2]) {
        let Format::Affine { scales: float, .. } = self.format else { unreachable!("only affine weights have one") };
        (self.floats::<L>(float), self.floats::<L>(float))
    }
}

/// Adds one input of every row, times its weights.
#[inline(always)]
pub unsafe fn accumulate<L: Lanes, const R: usize>(sums: &mut Sums<L, R>, weights: [L::F; 2], x: *const f32) {
    for row in 0..R {
        let x = L::splat(*x.add(row * BLOCK));
        sums[row] = [L::fma(weights[0], x, sums[row][0]), L::fma(weights[1], x, sums[row][1])];
    }
}

/// The same for four inputs, whose weights are `scale · code + bias` for each byte of `codes`.
#[inline(always)]
pub unsafe fn accumulate_quad<L: Lanes, const R: usize>(
    sums: &mut Sums<L, R>,
    codes: [L::I; 2],
    (scales, biases): ([L::F; 2], [L::F; 2]),
    x: *const f32,
) {
    for byte in 0..4 {
        let mut values = biases;
        for half in 0..2 {
            let code = L::to_float(L::field(codes[half], 8 * byte as u32, 0xff));
            values[half] = L::fma(scales[half], code, biases[half]);
        }
        accumulate::<L, R>(sums, values, x.add(byte));
    }
}

/// f16 or f32 weights, and f32 activations.
pub struct Dense<const BITS: usize>;

impl<const BITS: usize> Kernel for Dense<BITS> {
    type Block = Floats<false>;

    #[inline(always)]
    unsafe fn decoded<L: Lanes>(panel: &[u8], format: Format, _: usize) -> Option<Decoded> {
        match format {
            Format::Trellis(format) if BITS == 32 => Some(trellis::decoded(panel, format)),
            _ => None,
        }
    }

    #[inline(always)]
    unsafe fn multiply<L: Lanes, const R: usize>(
        mut weights: Reader,
        x: *const Self::Block,
        blocks: usize,
    ) -> Sums<L, R> {
        let mut sums = [[L::splat(0.0); 2]; R];
        for block in 0..blocks {
            for input in 0..BLOCK {
                let values = weights.floats::<L>(if BITS == 16 { Float::F16 } else { Float::F32 });
                accumulate::<L, R>(&mut sums, values, x.add(block * R).cast::<f32>().add(input));
            }
        }
        sums
    }
}

/// Affine weights widened to f32, and f32 activations.
pub struct AffineFloat;

impl Kernel for AffineFloat {
    type Block = Floats<false>;

    #[inline(always)]
    unsafe fn multiply<L: Lanes, const R: usize>(
        mut weights: Reader,
        x: *const Self::Block,
        blocks: usize,
    ) -> Sums<L, R> {
        let mut sums = [[L::splat(0.0); 2]; R];
        let Format::Affine { bits, group, .. } = weights.format else {
            unreachable!("this kernel is for affine weights")
        };
        for first in (0..blocks * BLOCK).step_by(group) {
            let (scales, biases) = weights.header::<L>();
            for quad in (first..first + group).step_by(4) {
                let (codes, x) = (
                    weights.codes::<L>(bits, quad % BLOCK / 4),
                    x.add(quad / BLOCK * R).cast::<f32>().add(quad % BLOCK),
                );
                accumulate_quad::<L, R>(&mut sums, codes, (scales, biases), x);
            }
        }
        sums
    }
}

/// Affine weights and int8 activations. A block's products are summed exactly, as integers, and then scaled.
pub struct AffineInteger<const BITS: usize>;

impl<const BITS: usize> Kernel for AffineInteger<BITS> {
    type Block = Bytes;
    const INTEGER: bool = true;

    #[inline(always)]
    unsafe fn multiply<L: Lanes, const R: usize>(
        mut weights: Reader,
        mut x: *const Bytes,
        blocks: usize,
    ) -> Sums<L, R> {
        let mut sums = [[L::splat(0.0); 2]; R];
        let group_blocks = group_inputs(weights.format) / BLOCK;
        for _ in 0..blocks / group_blocks {
            let (scales, biases) = weights.header::<L>();
            for _ in 0..group_blocks {
                let dots = Self::dots::<L, R>(&mut weights, x);
                for row in 0..R {
                    let row_scale = L::splat((*x.add(row)).scale);
                    for half in 0..2 {
                        let dot = if BITS <= 4 { L::nibble_total(dots[row][half]) } else { dots[row][half] };
                        sums[row][half] = L::fma(L::to_float(dot), L::mul(scales[half], row_scale), sums[row][half]);
                    }
                }
                x = x.add(R);
            }
            for row in 0..R {
                let total = L::splat((*x.sub(R).add(row)).sum);
                sums[row] = [L::fma(biases[0], total, sums[row][0]), L::fma(biases[1], total, sums[row][1])];
            }
        }
        sums
    }
}

impl<const BITS: usize> AffineInteger<BITS> {
    #[inline(always)]
    unsafe fn dots<L: Lanes, const R: usize>(weights: &mut Reader, x: *const Bytes) -> [[L::I; 2]; R] {
        let mut dots = [[L::splat_bits(0); 2]; R];
        for quad in 0..BLOCK / 4 {
            let codes = weights.codes::<L>(BITS, quad);
            for row in 0..R {
                let x = L::splat_bits((*x.add(row)).quads[quad]);
                for half in 0..2 {
                    dots[row][half] = match BITS {
                        ..=4 => L::dot_nibbles(dots[row][half], codes[half], x),
                        _ => L::dot_bytes(dots[row][half], codes[half], x),
                    };
                }
            }
        }
        dots
    }
}
