//! The launches of the matmul and the embedding. The choice of kernel follows the row count, and changes no bit.

use anyhow::{Context, Result};

use super::Metal;
use super::shaders::{NARROW_ROWS, float_number};
use super::stream::MetalStream;
use crate::backend::gpu::args::{Activation, CHUNK, Curve, FINE_SLICES, LANES, Routing, shared};
use crate::backend::gpu::{
    Address, Grid, Launcher, Layout, Memory, Multiplication, Packed, RUN_INPUTS, RoutedMultiplication, Stream,
};
use crate::checkpoint::Format;

/// As in kernels/metal/matmul.metal.
const NARROW_WARPS: usize = 4;
const WIDE_WARPS: usize = 8;
const WARP_ROWS: usize = 32;
const EMBED_THREADS: usize = 64;

/// The most rows for which a weight is unpacked once.
pub const WIDE_ROWS: usize = WIDE_WARPS * WARP_ROWS;

shared! {
    Matrix { tiles: Address, strips: u32, chunks: u32, tile_length: u32, group_shift: u32, scale_type: u32 }
    Matmul {
        rows: Address, matrix: Matrix, input: Activation, out: Address, gated: Activation, curve: Curve,
        cuts: [u32; FINE_SLICES + 1], slice_stride: u32, folded: u32, warps: u32,
    }
    Routed { matmul: Matmul, routing: Routing, expert_strips: u32 }
    Embed { pass: Address, table: Matrix, stream: Address, width: u32 }
}

pub fn embed(launcher: &Launcher<Metal>, table: &Packed<MetalStream>, stream: Address, width: usize) -> Result<()> {
    let args = Embed { pass: launcher.pass(), table: matrix_args(table), stream, width: width as u32 };
    let grid = launcher.each_row(table.layout.chunks * EMBED_THREADS, EMBED_THREADS);
    let kernel = launcher.gpu.shaders.format(table.layout.format).embed.as_ref();
    launcher.stream.launch(kernel.context("this format has no tables")?, grid, args)
}

/// Returns how many slices it leaves.
pub fn multiply(launcher: &Launcher<Metal>, work: &Multiplication) -> Result<usize> {
    let packed = launcher.matrix(work.matrix);
    let may_slice = packed.layout.strips < launcher.gpu.warps && launcher.has_room_for_slices(work.matrix, work.out);
    let tiling = Tiling::choose(&packed.layout, launcher.rows, may_slice);
    let cuts = packed.layout.cuts();
    #[cfg(test)]
    let cuts = crate::backend::gpu::cases::mutated_cuts(launcher.gpu.cuts_follow_rows, cuts, launcher.rows);
    let args = Matmul {
        rows: launcher.row_count(),
        matrix: matrix_args(packed),
        input: work.input,
        out: launcher.destination(work),
        gated: work.gated,
        curve: work.curve,
        cuts: cuts.map(|cut| cut as u32),
        slice_stride: launcher.slice_stride(work.out) as u32,
        folded: tiling.folded as u32,
        warps: (tiling.grid.threads / LANES) as u32,
    };
    let kernels = launcher.gpu.shaders.format(packed.layout.format);
    launcher.stream.launch(tiling.narrow.map_or(&kernels.wide, |tile| &kernels.narrow[tile]), tiling.grid, args)?;
    Ok(packed.layout.slices() / tiling.folded)
}

pub fn multiply_routed(launcher: &Launcher<Metal>, work: &RoutedMultiplication) -> Result<()> {
    let packed = launcher.matrix(work.matrix);
    let strips = work.strips.len() / work.routing.experts as usize;
    let tiles =
        packed.memory.address() + (work.strips.start * packed.layout.chunks * packed.layout.tile_bytes()) as u64;
    let matmul = Matmul {
        matrix: Matrix { tiles, ..matrix_args(packed) },
        input: work.input,
        out: work.out,
        gated: work.gated,
        curve: work.curve,
        cuts: packed.layout.cuts().map(|cut| cut as u32),
        folded: 1,
        ..Matmul::default()
    };
    let grid = Grid {
        parts: strips.div_ceil(NARROW_WARPS),
        rows: work.most_tiles,
        threads: NARROW_WARPS * LANES,
        shared_bytes: 0,
    };
    let kernel = &launcher.gpu.shaders.format(packed.layout.format).routed[work.tile];
    launcher.stream.launch(kernel, grid, Routed { matmul, routing: work.routing, expert_strips: strips as u32 })
}

fn matrix_args(Packed { layout, memory, .. }: &Packed<MetalStream>) -> Matrix {
    let (group, scale_type) = match layout.format {
        Format::Affine { group, scales, .. } => (group, float_number(scales)),
        Format::Dense(float) => (CHUNK, float_number(float)),
        Format::Minifloat(mini) => (CHUNK, mini.scaling() as usize),
        Format::Trellis(trellis) => (CHUNK, trellis.codebook as usize),
    };
    Matrix {
        tiles: memory.address(),
        strips: layout.strips as u32,
        chunks: layout.chunks as u32,
        tile_length: (layout.tile_bytes() / 16) as u32,
        group_shift: (group / RUN_INPUTS).ilog2(),
        scale_type: scale_type as u32,
    }
}

struct Tiling {
    /// Which of [`NARROW_ROWS`], or none for the wide kernel.
    narrow: Option<usize>,
    grid: Grid,
    /// The slices that one block takes: one, or all.
    folded: usize,
}

impl Tiling {
    /// A narrow matmul leaves its slices apart if it may, so that a matrix of few outputs still fills the GPU.
    fn choose(layout: &Layout, rows: usize, may_slice: bool) -> Self {
        let narrow = NARROW_ROWS.iter().position(|&most| rows <= most);
        let folded = if narrow.is_some() && may_slice { 1 } else { layout.slices() };
        let (parts, rows, warps) = match narrow {
            Some(_) => (layout.strips.div_ceil(NARROW_WARPS), layout.slices() / folded, NARROW_WARPS),
            None => {
                let blocks = rows.div_ceil(WIDE_ROWS);
                (layout.strips, blocks, rows.div_ceil(blocks * WARP_ROWS))
            }
        };
        Self { narrow, grid: Grid { parts, rows, threads: warps * LANES, shared_bytes: 0 }, folded }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::gpu::cases::FOUR_BITS;
    use crate::backend::gpu::{Product, padded_rows};
    use crate::checkpoint::Shape;

    #[test]
    fn a_tiling_covers_its_rows_and_slices_and_reads_no_row_past_the_padding() {
        let layout = Layout::new(FOUR_BITS, Shape { outputs: 200, inputs: 640 }, Product::Sliced).unwrap();
        for (rows, room) in (1..1100).flat_map(|rows| [(rows, false), (rows, true)]) {
            let Tiling { narrow, grid, folded } = Tiling::choose(&layout, rows, room);
            assert!(folded == 4 || room && folded == 1);
            if let Some(tile) = narrow {
                assert!((rows..=padded_rows(rows)).contains(&NARROW_ROWS[tile]), "{rows}");
                assert_eq!((grid.parts, grid.rows * folded), (2, 4));
            } else {
                assert!(grid.rows * grid.threads / LANES * WARP_ROWS >= rows && grid.threads <= WIDE_WARPS * LANES);
                assert!(rows.next_multiple_of(WARP_ROWS) <= padded_rows(rows) && (grid.parts, folded) == (7, 4));
                assert_eq!(grid.rows == 1, rows <= WIDE_ROWS);
            }
        }
    }
}
