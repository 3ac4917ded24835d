//! The launches with which ranks gather each other's parts.

use anyhow::Result;

use super::Launcher;
use crate::backend::gpu::args::{self, Columns, CopyColumns};
use crate::backend::gpu::{Address, Gpu, Memory, Multiplication, Stream, parcels};
use crate::program::{Experts, Gather, MatrixId, View};

/// As in kernels/portable/experts.h.
const PARCEL_THREADS: usize = 128;

impl<G: Gpu> Launcher<'_, G> {
    /// Whether other ranks have further slices of a matrix's K.
    pub fn must_leave_slices(&self, matrix: MatrixId) -> bool {
        self.resident.program.matrices[matrix.0].slicing.is_some_and(|slicing| slicing.are_shared)
    }

    /// Where a matmul leaves its first slice.
    pub fn destination(&self, &Multiplication { matrix, out, .. }: &Multiplication) -> Address {
        let earlier = if self.must_leave_slices(matrix) { self.resident.program.rank.index } else { 0 };
        self.address(out) + (4 * earlier * self.matrix(matrix).layout.slices() * self.slice_stride(out)) as u64
    }

    pub(super) fn gather_from_ranks(&mut self, op: &Gather) -> Result<()> {
        let (resident, rank) = (self.resident, self.resident.program.rank);
        let (from, to, bounds) = match *op {
            Gather::Columns { from, to, ref bounds } => (from, to, bounds),
            Gather::Slices(buffer) => {
                let each = self.slices[buffer.0] * self.slice_stride(buffer);
                self.slices[buffer.0] *= rank.count;
                return self.stream.gather(self.gpu.team(), &resident.buffers[buffer.0], each);
            }
        };
        let width = parcels::width(bounds);
        let parcel = |index: usize| {
            let values = resident.parcels.address() + (4 * index * self.rows * width) as u64;
            let wide = args::Projection { values, row_stride: width as u32, slices: 1, ..Default::default() };
            Columns { wide, ..Columns::default() }
        };
        // Only logits can end within a quad, and a projection is padded.
        let columns = |index: usize| (bounds[index + 1] - bounds[index]).next_multiple_of(4);
        let own = CopyColumns { from: self.whole(from), to: parcel(rank.index), ..Default::default() };
        self.launch_copy(columns(rank.index), own)?;
        self.stream.gather(self.gpu.team(), &resident.parcels, self.rows * width)?;
        for (index, &offset) in bounds.iter().enumerate().take(rank.count) {
            let to = self.columns(View { buffer: to, offset, width: columns(index) });
            self.launch_copy(columns(index), CopyColumns { from: parcel(index), to, ..Default::default() })?;
        }
        self.slices[to.0] = 1;
        Ok(())
    }

    /// Gathers the results of all ranks' experts, and returns what mixes those instead.
    pub(super) fn gather_results(&self, op: &Experts, own: args::Mix) -> Result<args::Mix> {
        let (parcels, rank, pairs) = (&self.resident.parcels, self.resident.program.rank, self.rows * op.chosen);
        let to = parcels.address() + (4 * rank.index * pairs * op.width) as u64;
        let args::Mix { rows, routing, results, width, .. } = own;
        let args = args::Parcel { rows, routing, results, to, first_own: op.first_own as u32, width };
        self.stream.launch(&self.gpu.portable().parcel_results, self.each_row(op.width / 4, PARCEL_THREADS), args)?;
        self.stream.gather(self.gpu.team(), parcels, pairs * op.width)?;
        let owners = args::Owners { ranks: rank.count as u32, experts: op.count() as u32, pairs: pairs as u32 };
        Ok(args::Mix { results: parcels.address(), owners, ..own })
    }
}
