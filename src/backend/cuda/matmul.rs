//! The launches of the matmul and the embedding, and the fetching of the next matmul's weights.

use anyhow::{Context, Result};

use super::driver::CudaStream;
use super::kernels::{KernelSet, ROUTED_ROWS};
use super::pack::Unpacker;
use super::tiling::{Room, Tiling};
use super::workspace::Workspace;
use super::{Cuda, args};
use crate::backend::gpu::args::CHUNK;
use crate::backend::gpu::{
    Address, Grid, Launcher, Layout, Memory, Multiplication, Packed, RUN_INPUTS, RoutedMultiplication, Stream,
    padded_rows,
};
use crate::checkpoint::{Float, Format, InputScale};
use crate::program::{BufferId, MatrixId, Op};

/// As in kernels/cuda/float8_inputs.cuh.
const NARROW_THREADS: usize = 512;
/// Up to this many rows, the time between matmuls matters, and is spent fetching the next one's weights.
const NARROW_ROWS: usize = 64;
/// The shared memory that a narrow matmul leaves to the kernels that start beside it.
const SHARED_BESIDE_MATMUL: usize = 77 << 10;
/// The most of the next matmul's weights that are fetched into the L2 cache, and every how many chunks. Were they
/// its first chunks, memory would stand idle while it read them.
const UPCOMING_BYTES: usize = 24 << 20;
const UPCOMING_STEP: usize = 3;
/// Just under a multiprocessor's share of an H100's bandwidth, and how far a block may exceed that at its start
/// and at its end.
const PACE: args::Pace = args::Pace { bytes_a_cycle: 11, lead: 32 << 10, parting: 40 << 10 };

pub fn embed(launcher: &Launcher<Cuda>, table: &Packed<CudaStream>, stream: Address, width: usize) -> Result<()> {
    let args = args::Embed { pass: launcher.pass(), table: matrix_args(table), stream, width: width as u32 };
    let kernel = launcher.gpu.kernels.embed(Unpacker::of(table.layout.format));
    launcher.stream.launch(kernel, launcher.each_row(table.layout.chunks * 128, 128), args)
}

/// Returns how many slices it leaves.
pub fn multiply(launcher: &Launcher<Cuda>, work: &Multiplication) -> Result<usize> {
    let (packed, (tiling, room)) = (launcher.matrix(work.matrix), tiling(launcher, work.matrix, work.out));
    let (grid, cuts) = (tiling.grid(room), packed.layout.cuts());
    #[cfg(test)]
    let cuts = crate::backend::gpu::cases::mutated_cuts(launcher.gpu.cuts_follow_rows, cuts, launcher.rows);
    let span =
        if tiling.fold { packed.layout.chunks } else { cuts.windows(2).map(|it| it[1] - it[0]).fold(0, usize::max) };
    let (Workspace { relay, row_scales, narrowed }, kernels) =
        (Workspace::of(launcher, work.input), &launcher.gpu.kernels);
    let (input, kernel) = match input_scale(launcher, work.matrix) {
        Some(scale) => {
            let scale = if let InputScale::Static(scale) = scale { scale } else { 0.0 };
            let args = args::Narrow { rows: launcher.row_count(), from: work.input, to: narrowed, row_scales, scale };
            let each_pair = Grid { rows: launcher.rows.div_ceil(2), ..launcher.each_row(1, NARROW_THREADS) };
            launcher.stream.launch(&kernels.float8().convert, each_pair, args)?;
            (narrowed, kernels.float8().matmul(tiling.tile_rows))
        }
        None if work.f16_inputs => (work.input, kernels.float16().matmul(tiling.tile_rows)),
        None => (work.input, kernels.matmul(Unpacker::of(packed.layout.format), tiling.tile_rows)),
    };
    let args = args::Matmul {
        rows: launcher.row_count(),
        matrix: matrix_args(packed),
        input,
        row_scales,
        out: launcher.destination(work),
        relay: if tiling.relay { relay } else { 0 },
        gated: work.gated,
        curve: work.curve,
        upcoming: upcoming(launcher, work.later, grid.parts).unwrap_or_default(),
        cuts: cuts.map(|cut| cut as u32),
        slice_stride: if tiling.fold { 0 } else { launcher.slice_stride(work.out) as u32 },
        row_tiles: tiling.row_tiles as u32,
        consumers: tiling.consumers as u32,
        units: tiling.units as u32,
        fold: u32::from(tiling.fold),
        stages: tiling.stages as u32,
        span: span as u32,
        pace: if overlaps_matmuls(launcher) { PACE } else { args::Pace::default() },
    };
    launcher.stream.launch(kernel, grid, args)?;
    Ok(if tiling.fold { 1 } else { packed.layout.slices() })
}

/// It is dealt out as if there were as many tiles as there can be.
pub fn multiply_routed(launcher: &Launcher<Cuda>, work: &RoutedMultiplication) -> Result<()> {
    let (packed, room) = (launcher.matrix(work.matrix), room(launcher));
    let expert = Layout { strips: work.strips.len() / work.routing.experts as usize, ..packed.layout };
    let tiling = Tiling::with_tiles(&expert, ROUTED_ROWS[work.tile], work.most_tiles, room);
    let tiling = tiling.context("the card has too little shared memory for experts")?;
    let tiles = packed.memory.address() + (work.strips.start * expert.tile_bytes()) as u64;
    let next = work.next.filter(|_| overlaps_matmuls(launcher));
    let matmul = args::Matmul {
        rows: launcher.row_count(),
        matrix: args::Matrix { tiles, ..matrix_args(packed) },
        input: work.input,
        out: work.out,
        relay: if tiling.relay { Workspace::of(launcher, work.input).relay } else { 0 },
        upcoming: next.map(|next| upcoming_experts(launcher.matrix(next), work.routing.experts)).unwrap_or_default(),
        span: expert.chunks as u32,
        gated: work.gated,
        curve: work.curve,
        cuts: expert.cuts().map(|cut| cut as u32),
        // With one, weights are the first to leave the cache.
        row_tiles: 1 + work.tile as u32,
        consumers: tiling.consumers as u32,
        stages: tiling.stages as u32,
        ..Default::default()
    };
    let args = args::Routed { matmul, routing: work.routing, expert_strips: expert.strips as u32 };
    launcher.stream.launch(launcher.gpu.kernels.routed(Unpacker::of(expert.format), work.tile), tiling.grid(room), args)
}

fn matrix_args(Packed { layout, memory, .. }: &Packed<CudaStream>) -> args::Matrix {
    let (bits, group, scale_type) = match layout.format {
        Format::Affine { bits, group, scales } => (bits, group, u32::from(scales == Float::F32)),
        Format::Dense(float) => (8 * float.bytes(), CHUNK, 0),
        Format::Minifloat(mini) => (mini.bits(), CHUNK, mini.scaling() as u32),
        Format::Trellis(trellis) => (trellis.pair_bits, CHUNK, trellis.codebook as u32),
    };
    args::Matrix {
        tiles: memory.address(),
        strips: layout.strips as u32,
        chunks: layout.chunks as u32,
        tile_bytes: layout.tile_bytes() as u32,
        slices: layout.slices() as u32,
        group_shift: (group / RUN_INPUTS).ilog2(),
        scale_type,
        bits: bits as u32,
    }
}

fn overlaps_matmuls(launcher: &Launcher<Cuda>) -> bool {
    launcher.gpu.set == KernelSet::Hopper && launcher.rows <= NARROW_ROWS
}

/// Set if the matrix's inputs are rounded to E4M3.
fn input_scale(launcher: &Launcher<Cuda>, matrix: MatrixId) -> Option<InputScale> {
    launcher.matrix(matrix).input_scale.filter(|_| launcher.gpu.fp8_inputs)
}

fn room(launcher: &Launcher<Cuda>) -> Room {
    let card = &launcher.gpu.properties;
    let shared_bytes = card.shared_bytes - if overlaps_matmuls(launcher) { SHARED_BESIDE_MATMUL } else { 0 };
    Room { multiprocessors: card.multiprocessors, shared_bytes, for_slices: false, for_sum: true, input_bytes: 2 }
}

fn tiling(launcher: &Launcher<Cuda>, matrix: MatrixId, out: BufferId) -> (Tiling, Room) {
    let input_bytes = if input_scale(launcher, matrix).is_some() { 1 } else { 2 };
    let (for_slices, for_sum) = (launcher.has_room_for_slices(matrix, out), !launcher.must_leave_slices(matrix));
    let room = Room { for_slices, for_sum, input_bytes, ..room(launcher) };
    (Tiling::choose(&launcher.matrix(matrix).layout, padded_rows(launcher.rows), room), room)
}

/// Some of the next matmul's weights, dealt out to `blocks`.
fn upcoming(launcher: &Launcher<Cuda>, later: &[Op], blocks: usize) -> Option<args::Upcoming> {
    let (matrix, out) =
        later.iter().take_while(|op| !matches!(op, Op::Experts(_))).filter(|_| overlaps_matmuls(launcher)).find_map(
            |op| match *op {
                Op::Matmul { matrix, out, .. } => Some((matrix, out)),
                _ => None,
            },
        )?;
    let Packed { layout, memory, .. } = launcher.matrix(matrix);
    let runs = if tiling(launcher, matrix, out).0.fold { 1 } else { layout.slices() };
    let (cuts, chunk_bytes) = (layout.cuts(), layout.strips * layout.tile_bytes());
    let bytes = chunk_bytes / blocks.div_ceil(runs) / 16 * 16;
    let pieces = (layout.chunks / runs).div_ceil(UPCOMING_STEP).min(UPCOMING_BYTES / runs / chunk_bytes);
    (bytes > 0).then_some(args::Upcoming {
        starts: std::array::from_fn(|slice| memory.address() + (cuts[slice] * chunk_bytes) as u64),
        runs: runs as u32,
        pieces: pieces as u32,
        bytes: bytes as u32,
        stride: (UPCOMING_STEP * chunk_bytes) as u32,
    })
}

/// All of each chosen expert's, of which the blocks fetch as much as they may.
fn upcoming_experts(Packed { layout, memory, .. }: &Packed<CudaStream>, experts: u32) -> args::Upcoming {
    let stride = (layout.strips * layout.tile_bytes()) as u32;
    let starts = [memory.address(); _];
    args::Upcoming { starts, runs: 1, pieces: layout.chunks as u32, bytes: stride / experts, stride }
}
