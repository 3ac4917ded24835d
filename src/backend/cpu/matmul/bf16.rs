//! The inner loop for bf16 weights and activations, over panels that may be [squeezed](super::squeeze).

// Every function here has the one contract stated on `Kernel::multiply`.
#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use std::marker::PhantomData;

use bytemuck::Zeroable;

use super::decoded::{Decoded, Line};
use super::inputs::{BLOCK, Block, Floats, Pairs};
use super::kernels::{Kernel, Reader, Sums, accumulate};
use super::panels::{HALF, PANEL};
use super::squeeze::{LOW_BYTES, RUN_PAIRS, Squeeze};
use crate::backend::cpu::lanes::Lanes;
use crate::checkpoint::Format;

const BLOCK_RUNS: usize = BLOCK / 2 / RUN_PAIRS;
const WIDE_LINES: usize = RUN_PAIRS * PANEL / HALF;
const NARROW_LINES: usize = WIDE_LINES * 3 / 4;
/// From so many sweeps of a panel on, widening all of it first is faster than widening each run in each sweep.
const SWEEPS_TO_WIDEN: usize = 16;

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
    unsafe fn decoded<L: Lanes>(panel: &[u8], _: Format, sweeps: usize) -> Option<Decoded> {
        if sweeps >= SWEEPS_TO_WIDEN { Some(widened::<L>(panel)) } else { None }
    }

    #[inline(always)]
    unsafe fn multiply<L: Lanes, const R: usize>(mut weights: Reader, x: *const B, blocks: usize) -> Sums<L, R> {
        let panel = std::slice::from_raw_parts(weights.at, blocks * BLOCK * PANEL * size_of::<u16>());
        let (squeeze, mut sums) = (Squeeze::of(panel), [[L::splat(0.0); 2]; R]);
        let unused = squeeze.runs.as_ptr_range().end..panel.as_ptr_range().end;
        let mut wide = [Line::zeroed(); WIDE_LINES];
        weights.at = squeeze.runs.as_ptr();
        for run in 0..blocks * BLOCK_RUNS {
            if unused.contains(&weights.ahead) {
                weights.ahead = unused.end;
            }
            // Going through memory leaves the sums all the registers.
            let words = if squeeze.is_narrow(run) {
                let to = wide.as_mut_ptr().cast::<u32>().add(weights.lane);
                widen::<L>(squeeze.tops, weights.take::<L, u32>(NARROW_LINES), to);
                to.cast_const()
            } else {
                weights.take::<L, u32>(WIDE_LINES)
            };
            let (x, first) = (x.add(run / BLOCK_RUNS * R), run % BLOCK_RUNS * RUN_PAIRS);
            for pair in 0..RUN_PAIRS {
                let words = [L::load_bits(words.add(pair * PANEL)), L::load_bits(words.add(pair * PANEL + HALF))];
                B::add::<L, R>(&mut sums, words, x, first + pair);
            }
        }
        sums
    }
}

/// The panel as it was before it was squeezed.
#[inline(always)]
unsafe fn widened<L: Lanes>(panel: &[u8]) -> Decoded {
    let squeeze = Squeeze::of(panel);
    let mut from = squeeze.runs.as_ptr().cast::<u32>();
    Decoded::new(
        panel.len(),
        #[inline(always)]
        |runs: &mut [[Line; WIDE_LINES]]| {
            for run in 0..runs.len() {
                let to = runs[run].as_mut_ptr().cast::<u32>();
                if squeeze.is_narrow(run) {
                    for lane in (0..HALF).step_by(L::WIDTH) {
                        widen::<L>(squeeze.tops, from.add(lane), to.add(lane));
                    }
                    from = from.add(NARROW_LINES * HALF);
                } else {
                    from.copy_to_nonoverlapping(to, WIDE_LINES * HALF);
                    from = from.add(WIDE_LINES * HALF);
                }
            }
        },
    )
}

/// Restores a vector of outputs in each half of a narrow run.
#[inline(always)]
unsafe fn widen<L: Lanes>(tops: [u8; 16], narrow: *const u32, to: *mut u32) {
    for half in [0, HALF] {
        let nibbles = L::load_bits(narrow.add(half));
        for side in 0..2 {
            let tops = L::look_up(tops, L::field(nibbles, 4 * side as u32, 0x0f0f_0f0f));
            let lows = L::load_bits(narrow.add((1 + side) * PANEL + half));
            for (pair, shift) in [(2 * side, 0), (2 * side + 1, 8)] {
                let word = L::join(L::field(lows, shift, LOW_BYTES), L::field(tops, 8 - shift, LOW_BYTES), 8);
                L::store_bits(to.add(pair * PANEL + half), word);
            }
        }
    }
}
