//! Matmul: picks the kernel for a weight format, encodes the rows for it, and shares the panels among threads.

mod bf16;
mod decoded;
mod grouped;
mod inputs;
mod kernels;
mod minifloats;
mod panels;
mod squeeze;
#[cfg(test)]
mod tests;
mod trellis;

use std::marker::PhantomData;
use std::ops::Range;

use bf16::Bf16;
use decoded::Decoded;
pub use decoded::decoded_bytes;
pub use grouped::{Group, GroupedMatmul, multiply_groups};
pub use inputs::{BLOCK, to_bf16};
use inputs::{Block, Floats, Pairs, with_remainders};
use kernels::{AffineFloat, AffineInteger, Dense, Kernel, Reader};
use minifloats::{Float4, Float4Integer, Float8};
pub use panels::Layout;
use panels::{HALF, PANEL, group_inputs, with_bits};

use super::Cpu;
use super::lanes::{Lanes, Vectorised, with_rows};
use super::memory::Disjoint;
use super::rowwise;
use crate::backend::Precision;
use crate::checkpoint::{Float, Format};

/// How far ahead a panel that is read only once is fetched.
const STREAM_AHEAD: usize = 4096;

pub struct Matmul<'a> {
    pub layout: Layout,
    pub panels: &'a [u8],
    /// Whole rows.
    pub input: &'a [f32],
    pub out: &'a mut [f32],
    /// With int8 activations, also multiplies what rounding left of each row. That doubles the arithmetic, and is
    /// worth it for the logits: they alone cause a third of the divergence that int8 brings.
    pub refine: bool,
    /// Space for the encoded rows, kept between calls.
    pub scratch: &'a mut Vec<u32>,
}

impl Matmul<'_> {
    pub fn run(self, cpu: &Cpu) {
        choose_kernel(self.layout.format, cpu, self);
    }
}

trait Job {
    fn run_with<K: Kernel>(self, cpu: &Cpu);
}

fn choose_kernel(format: Format, cpu: &Cpu, job: impl Job) {
    match (format, cpu.precision) {
        (Format::Dense(Float::Bf16), _) if cpu.isa.registers().fast_pairs => job.run_with::<Bf16<Pairs>>(cpu),
        (Format::Dense(Float::Bf16), _) => job.run_with::<Bf16<Floats<true>>>(cpu),
        (Format::Dense(Float::F16), _) => job.run_with::<Dense<16>>(cpu),
        (Format::Dense(Float::F32) | Format::Trellis(_), _) => job.run_with::<Dense<32>>(cpu),
        (Format::Affine { bits, .. }, Precision::Auto) => {
            with_bits!(bits, BITS => job.run_with::<AffineInteger<BITS>>(cpu))
        }
        (Format::Affine { .. }, Precision::Full) => job.run_with::<AffineFloat>(cpu),
        (Format::Minifloat(mini), _) if mini.bits() == 8 => job.run_with::<Float8>(cpu),
        (Format::Minifloat(_), Precision::Auto) => job.run_with::<Float4Integer>(cpu),
        (Format::Minifloat(_), Precision::Full) => job.run_with::<Float4>(cpu),
    }
}

impl Job for Matmul<'_> {
    fn run_with<K: Kernel>(self, cpu: &Cpu) {
        let Self { layout, panels, input, out, refine, scratch } = self;
        let (blocks, group_blocks) = (layout.shape.inputs / BLOCK, group_inputs(layout.format) / BLOCK);
        let rows = input.len() / layout.shape.inputs;
        assert!(panels.len() == layout.bytes() && out.len() == rows * layout.shape.outputs);
        let registers = cpu.isa.registers();
        let remainders = (refine && K::INTEGER).then(|| with_remainders(cpu.isa, input, layout.shape.inputs));
        let (terms, input) = remainders.as_deref().map_or((1, input), |doubled| (2, doubled));
        let tiles = Tiles::new(rows, if K::INTEGER { registers.integer_rows / terms } else { registers.float_rows });

        let words = rows * terms * blocks * size_of::<K::Block>() / 4;
        scratch.resize(words.max(scratch.len()), 0);
        let encoded: &mut [K::Block] = bytemuck::cast_slice_mut(&mut scratch[..words]);
        let shared = Disjoint::new(encoded);
        cpu.pool.for_each(tiles.count, |tile| {
            let rows = tiles.rows(tile);
            let input = &input.as_chunks::<BLOCK>().0[rows.start * terms * blocks..rows.end * terms * blocks];
            // SAFETY: each tile has its own rows.
            let tile = unsafe { shared.part(rows.start * terms * blocks, input.len()) };
            cpu.isa.compile(
                #[inline(always)]
                || encode_tile(input, tile, blocks, group_blocks),
            );
        });

        let (encoded, out) = (&*encoded, &Disjoint::new(out));
        cpu.pool.for_each(layout.panels(), |panel| {
            cpu.isa.run(PanelTask::<K> { layout, panels, panel, tiles, terms, encoded, out, kernel: PhantomData });
        });
    }
}

/// A pass's rows, cut evenly into runs that fit the registers.
#[derive(Clone, Copy)]
pub struct Tiles {
    total: usize,
    pub count: usize,
}

impl Tiles {
    pub fn new(total: usize, most: usize) -> Self {
        Self { total, count: total.div_ceil(most) }
    }

    #[inline(always)]
    pub fn rows(self, tile: usize) -> Range<usize> {
        self.total * tile / self.count..self.total * (tile + 1) / self.count
    }
}

/// Interleaves a tile's rows block by block, so that a kernel reads one stream.
#[inline(always)]
fn encode_tile<B: Block>(input: &[[f32; BLOCK]], tile: &mut [B], blocks: usize, group_blocks: usize) {
    let rows = input.len() / blocks;
    for (row, input) in input.chunks(blocks).enumerate() {
        let mut before = None;
        for (block, values) in input.iter().enumerate() {
            let encoded = B::encode(values, before.filter(|_| block & (group_blocks - 1) != 0));
            tile[block * rows + row] = encoded;
            before = Some(encoded);
        }
    }
}

/// Every row against one panel, which stays in cache meanwhile.
struct PanelTask<'a, K: Kernel> {
    layout: Layout,
    panels: &'a [u8],
    panel: usize,
    tiles: Tiles,
    /// Encoded rows to a row. Their results are added.
    terms: usize,
    encoded: &'a [K::Block],
    out: &'a Disjoint<'a, f32>,
    kernel: PhantomData<K>,
}

impl<K: Kernel> Vectorised for PanelTask<'_, K> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<L: Lanes>(self) {
        let (bytes, blocks) = (self.layout.panel_bytes(), self.layout.shape.inputs / BLOCK);
        let panel = &self.panels[self.panel * bytes..][..bytes];
        let sweeps = self.tiles.count * (HALF / L::WIDTH);
        // SAFETY: the caller vouches for `L`, and the panel was sliced to its size.
        let decoded = unsafe { K::decoded::<L>(panel, self.layout.format, sweeps) };
        let at = decoded.as_ref().map_or(panel.as_ptr(), Decoded::as_ptr);
        // A panel is read once for each tile and vector. The next one is fetched a share in each of those sweeps, so
        // that memory is busy while the arithmetic runs, at any row count.
        let (pace, share) = (64usize.div_ceil(sweeps), K::bytes_read(panel) / sweeps);
        let mut ahead = panel.as_ptr().wrapping_add(if sweeps == 1 { STREAM_AHEAD } else { bytes });

        for tile in 0..self.tiles.count {
            let rows = self.tiles.rows(tile);
            let x = self.encoded[rows.start * self.terms * blocks..rows.end * self.terms * blocks].as_ptr();
            let mut results = [[0.0; PANEL]; super::lanes::MOST_ROWS];
            for lane in (0..HALF).step_by(L::WIDTH) {
                let weights = Reader { format: self.layout.format, at, lane, ahead, pace };
                with_rows!(rows.len() * self.terms, if K::INTEGER { L::INTEGER_ROWS } else { L::FLOAT_ROWS }, R => {
                    // SAFETY: the caller vouches for `L`; the panel and the tile were sliced to their sizes above.
                    unsafe {
                        for (result, [low, high]) in results.iter_mut().zip(K::multiply::<L, R>(weights, x, blocks)) {
                            L::store(result.as_mut_ptr().add(lane), low);
                            L::store(result.as_mut_ptr().add(HALF + lane), high);
                        }
                    }
                });
                ahead = ahead.wrapping_add(share);
            }
            let (outputs, first) = (self.layout.shape.outputs, self.panel * PANEL);
            for (row, terms) in rows.zip(results.chunks_mut(self.terms)) {
                if let [result, remainder] = terms {
                    rowwise::add(result, remainder);
                }
                let result = &terms[0];
                // SAFETY: each panel has its own columns.
                let out = unsafe { self.out.part(row * outputs + first, PANEL.min(outputs - first)) };
                match out.as_mut_array() {
                    Some(whole) => *whole = *result,
                    None => out.copy_from_slice(&result[..out.len()]),
                }
            }
        }
    }
}
