//! The inner loop for bf16 weights and activations, over panels that may be [squeezed](super::squeeze).

// Every function here has the one contract stated on `Kernel::multiply`.
#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use std::marker::PhantomData;

use super::inputs::{BLOCK, Block, Floats, Pairs};
use super::kernels::{Kernel, Reader, Sums, accumulate};
use super::panels::PANEL;
use super::squeeze::{LOW_BYTES, RUN_PAIRS, Squeeze};
use crate::backend::cpu::lanes::Lanes;

const BLOCK_RUNS: usize = BLOCK / 2 / RUN_PAIRS;

/// Activations that can be multiplied by a pair of inputs' weights. Both forms give the same sums.
pub trait Paired: Block {
    /// `x` is the first of `R` rows' blocks, in which this is the pair numbered `pair`.
    unsafe fn add<L: Lanes, const R: usize>(sums: &mut Sums<L, R>, weights: [L::I; 2], x: *const Self, pair: usize);
}

/// By multiply-adds.
impl Paired for Floats<true> {
    #[inline(always)]
    unsafe fn add<L: Lanes, const R: usize>(sums: &mut Sums<L, R>, weights: [L::I; 2], x: *const Self, pair: usize) {
        let (low, high, x) = (L::unpair(weights[0]), L::unpair(weights[1]), x.cast::<f32>().add(2 * pair));
        accumulate::<L, R>(sums, [low[0], high[0]], x);
        accumulate::<L, R>(sums, [low[1], high[1]], x.add(1));
    }
}

/// Two inputs an instruction.
impl Paired for Pairs {
    #[inline(always)]
    unsafe fn add<L: Lanes, const R: usize>(sums: &mut Sums<L, R>, weights: [L::I; 2], x: *const Self, pair: usize) {
        for row in 0..R {
            let x = L::splat_bits(*x.add(row).cast::<u32>().add(pair));
            sums[row] = [L::dot_pairs(sums[row][0], weights[0], x), L::dot_pairs(sums[row][1], weights[1], x)];
        }
    }
}

pub struct Bf16<B>(PhantomData<B>);

impl<B: Paired> Kernel for Bf16<B> {
    type Block = B;

    #[inline(always)]
    fn bytes_read(panel: &[u8]) -> usize {
        Squeeze::of(panel).runs.len()
    }

    #[inline(always)]
    unsafe fn multiply<L: Lanes, const R: usize>(mut weights: Reader, x: *const B, blocks: usize) -> Sums<L, R> {
        let panel = std::slice::from_raw_parts(weights.at, blocks * BLOCK * PANEL * size_of::<u16>());
        let (squeeze, mut sums) = (Squeeze::of(panel), [[L::splat(0.0); 2]; R]);
        let unused = squeeze.runs.as_ptr_range().end..panel.as_ptr_range().end;
        weights.at = squeeze.runs.as_ptr();
        for run in 0..blocks * BLOCK_RUNS {
            if unused.contains(&weights.ahead) {
                weights.ahead = unused.end;
            }
            let (x, first) = (x.add(run / BLOCK_RUNS * R), run % BLOCK_RUNS * RUN_PAIRS);
            if !squeeze.is_narrow(run) {
                for pair in first..first + RUN_PAIRS {
                    B::add::<L, R>(&mut sums, weights.words::<L>(), x, pair);
                }
                continue;
            }
            let nibbles = weights.words::<L>();
            for side in 0..2 {
                let [mut tops, lows] = [nibbles, weights.words::<L>()];
                for half in 0..2 {
                    tops[half] = L::look_up(squeeze.tops, L::field(nibbles[half], 4 * side as u32, 0x0f0f_0f0f));
                }
                for pair in 0..2 {
                    let (mut pairs, shift) = (lows, 8 * pair as u32);
                    for half in 0..2 {
                        let tops = L::field(tops[half], 8 - shift, LOW_BYTES);
                        pairs[half] = L::join(L::field(lows[half], shift, LOW_BYTES), tops, 8);
                    }
                    B::add::<L, R>(&mut sums, pairs, x, first + 2 * side + pair);
                }
            }
        }
        sums
    }
}
