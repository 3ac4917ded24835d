//! The launches of the ops for images.

use anyhow::Result;

use super::Launcher;
use crate::backend::gpu::args::{self, Columns, CopyColumns};
use crate::backend::gpu::{Gpu, Memory, Stream};
use crate::program::{Axis, BufferId, Curve, RopeId, Sum, View};

/// As in kernels/portable/map.h.
const THREADS: usize = 256;

impl<G: Gpu> Launcher<'_, G> {
    pub(super) fn given(&self, offset: usize, out: BufferId) -> Result<()> {
        let (values, row_stride) = (self.resident.given.address(), self.resident.program.given_width() as u32);
        let wide = args::Projection { values: values + 4 * offset as u64, row_stride, slices: 1, ..Default::default() };
        let (from, to) = (Columns { wide, ..Columns::default() }, self.whole(out));
        self.launch_copy(self.width(out), CopyColumns { from, to, from_given: 1, ..Default::default() })
    }

    pub(super) fn sum(&mut self, op: &Sum) -> Result<()> {
        let (input, delta, bias) = (self.columns(op.input), self.any_projection(op.delta), self.any_vector(op.bias));
        // In place, it leaves the sum of a projection's slices in the first.
        self.slices[op.out.0] = 1;
        let (rows, out, width, bend) = (self.row_count(), self.whole(op.out), op.input.width as u32, op.bend as u32);
        let args = args::Sum { rows, input, out, delta, bias, tanh_gelu: Curve::GELU.into(), width, bend };
        self.stream.launch(&self.gpu.portable().sum_values, self.each_row(op.input.width / 4, THREADS), args)
    }

    pub(super) fn join_rows(&self, input: BufferId, out: BufferId) -> Result<()> {
        let (from, width) = (self.whole(input), self.width(input));
        (0..self.width(out)).step_by(width).rev().zip(0..).try_for_each(|(offset, back)| {
            let to = self.columns(View { buffer: out, offset, width });
            self.launch_copy(width, CopyColumns { from, to, back, ..Default::default() })
        })
    }

    pub(super) fn turns(&self, rope: RopeId) -> args::Turns {
        let axes = self.resident.program.ropes[rope.0].axes.iter().take(u64::BITS as usize).enumerate();
        let [by_row, by_column] =
            [Axis::Row, Axis::Column].map(|axis| axes.clone().map(|(pair, &own)| u64::from(own == axis) << pair).sum());
        args::Turns { table: self.resident.turns[rope.0].address(), by_row, by_column }
    }
}
