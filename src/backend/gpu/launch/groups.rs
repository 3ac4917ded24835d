//! The launches of a grouped matmul.

use anyhow::{Context, Result};

use super::{Launcher, RoutedMultiplication};
use crate::backend::gpu::args::{self, CHUNK};
use crate::backend::gpu::{Gpu, Memory, Stream, groups};
use crate::checkpoint::Shape;
use crate::program::{BufferId, MatrixId, View};

/// As in kernels/portable/groups.h.
const THREADS: usize = 256;

impl<G: Gpu> Launcher<'_, G> {
    pub(super) fn grouped(&self, input: View, matrix: MatrixId, count: usize, out: BufferId) -> Result<()> {
        let (kernels, room) = (self.gpu.braided(), self.resident.groups.as_ref().context("the program has no groups")?);
        let Shape { outputs, inputs } = groups::shape(&self.resident.program, matrix, count);
        let tile = usize::from(self.rows > G::ROUTED_ROWS[0]);
        let routing = args::Routing {
            tiles: room.tiles.address(),
            tile_count: room.tile_count.address(),
            experts: count as u32,
            tile_rows: G::ROUTED_ROWS[tile] as u32,
            ..Default::default()
        };
        let row_capacity = groups::seats(count, self.resident.capacity) as u32;
        let seats = args::Activation { values: room.inputs.address(), row_capacity, width: inputs as u32 };
        let (rows, results) = (self.row_count(), room.results.address());

        let args = args::Group { rows, routing, whole: self.columns(input), width: inputs as u32, seats, results };
        let grid = self.each_row(count * inputs.next_multiple_of(CHUNK) / 4, THREADS);
        self.stream.launch(&kernels.spread_groups, grid, args)?;
        let work = RoutedMultiplication {
            matrix,
            strips: 0..self.matrix(matrix).layout.strips,
            routing,
            tile,
            most_tiles: count * self.most_real_rows().div_ceil(G::ROUTED_ROWS[tile]),
            input: seats,
            out: results,
            gated: args::Activation::default(),
            curve: args::Curve::default(),
            next: None,
        };
        G::routed_matmul(self, &work)?;
        let args = args::Group { whole: self.whole(out), width: outputs as u32, ..args };
        self.stream.launch(&kernels.collect_groups, self.each_row(count * outputs / 4, THREADS), args)
    }
}
