//! From ops to kernel launches, for one extent. Everything else about a pass is data on the device.

mod attached;
mod draws;
mod experts;
mod groups;
mod notes;
mod paged;
mod pictures;
mod ranks;
mod recurrent;
mod streams;

use std::mem::offset_of;

use anyhow::Result;

pub use self::experts::RoutedMultiplication;
pub use self::paged::Attention;
use super::args::{self, MAX_SLICES, Pass, STRIP};
use super::resident::Resident;
use super::steering::Steerer;
use super::{Address, Extent, Gpu, Grid, Memory, Packed, Part, Product, Stream, padded_rows};
use crate::program::{BufferId, Map, MatrixId, Norm, Op, Role, Rotation, Sandwich, Store, VectorId, View};

pub struct Launcher<'a, G: Gpu> {
    pub gpu: &'a G,
    pub stream: &'a G::Stream,
    pub rows: usize,
    spans: usize,
    resident: &'a Resident<G::Stream>,
    part: Part,
    /// How many slices each buffer's latest matmul left.
    slices: Vec<usize>,
    /// It waits for the recurrence that follows it, whose launches make it.
    convolution: args::Convolution,
}

/// A matmul, for a GPU to launch.
pub struct Multiplication<'a> {
    pub matrix: MatrixId,
    pub input: args::Activation,
    pub out: BufferId,
    /// Where the gated product of the outputs goes instead, unless it has no values.
    pub gated: args::Activation,
    pub curve: args::Curve,
    /// As its matrix says.
    #[cfg_attr(target_os = "macos", expect(dead_code, reason = "only CUDA multiplies in f16"))]
    pub f16_inputs: bool,
    /// The ops that follow in this part.
    #[cfg_attr(target_os = "macos", expect(dead_code, reason = "only CUDA fetches ahead"))]
    pub later: &'a [Op],
}

impl<'a, G: Gpu> Launcher<'a, G> {
    pub(super) fn new(
        gpu: &'a G,
        stream: &'a G::Stream,
        resident: &'a Resident<G::Stream>,
        part: Part,
        Extent { rows, spans }: Extent,
    ) -> Self {
        let (slices, convolution) = (vec![1; resident.buffers.len()], args::Convolution::default());
        Self { gpu, stream, rows, spans, resident, part, slices, convolution }
    }

    /// `drawn` receives the head's draws.
    pub(super) fn launch(mut self, drawn: Address, steerer: &Steerer<G::Stream>) -> Result<()> {
        let program = &self.resident.program;
        match self.part {
            Part::Context => self.ops(&program.context),
            Part::Body => self.ops(&program.body),
            Part::Logits | Part::Head | Part::SteeredHead => {
                program.carried.iter().try_for_each(|&(from, to)| self.gather(from, to))?;
                self.ops(&program.head)?;
                if self.part == Part::Logits { Ok(()) } else { self.draw(drawn, steerer) }
            }
        }
    }

    fn ops(&mut self, mut ops: &[Op]) -> Result<()> {
        while let [op, later @ ..] = ops {
            let taken = match op {
                Op::Prepare(_) => self.prepare(ops),
                Op::Pool(_) => self.pool(ops),
                _ => self.op(op, later).map(|()| 1 + usize::from(self.fused_output(op, later).is_some())),
            };
            ops = &ops[taken?..];
        }
        Ok(())
    }

    /// The output and the curve of the gated product that follows `op`, if that is a matmul which applies it.
    fn fused_output(&self, op: &Op, later: &[Op]) -> Option<(args::Activation, args::Curve)> {
        let (Op::Matmul { matrix, .. }, &Op::Glu { out, curve, .. }) = (op, later.first()?) else { return None };
        (self.resident.matrices[matrix.0].layout.product == Product::Gated)
            .then(|| (self.activation(out), curve.into()))
    }

    fn op(&mut self, op: &Op, later: &[Op]) -> Result<()> {
        let Self { stream: queue, resident, .. } = *self;
        let (kernels, rows) = (self.gpu.portable(), self.row_count());
        match *op {
            Op::Embed { table, stream } => G::embed(self, self.matrix(table), self.address(stream), self.width(stream)),
            Op::AddNorm { stream, delta, norm, out } => {
                let ((gain, epsilon), out) = (self.norm(Some(norm)), self.activation(out));
                let delta = self.any_projection(delta);
                let args = args::AddNorm { rows, stream: self.address(stream), gain, delta, out, epsilon };
                queue.launch(kernels.add_norm(self.rows), self.each_row(1, 512), args)
            }
            Op::Sandwich(ref op) => self.sandwich(op),
            Op::Map { buffer, map } => {
                let (factor, limit) = match map {
                    Map::Scale(factor) => (factor, 0.0),
                    Map::Cap(limit) => (2.0 / limit, limit),
                };
                let args = args::Map { rows, values: self.whole(buffer).wide, factor, limit };
                queue.launch(&kernels.map_values, self.each_row(self.width(buffer).div_ceil(4), 256), args)
            }
            Op::Matmul { input, matrix, out } => {
                let (gated, curve) = self.fused_output(op, later).unwrap_or_default();
                let (input, f16_inputs) = (self.activation(input), resident.program.matrices[matrix.0].f16_inputs);
                let work = Multiplication { matrix, input, out, gated, curve, f16_inputs, later };
                self.slices[out.0] = G::matmul(self, &work)?;
                Ok(())
            }
            Op::Glu { gate, up, curve, out } => {
                let [gate, up] = [gate, up].map(|view| self.projection(view));
                let args = args::Glu { rows, gate, up, out: self.activation(out), curve: curve.into() };
                queue.launch(&kernels.glu, self.each_row(self.width(out) / 4, 256), args)
            }
            Op::Grouped { input, matrix, groups, out } => self.grouped(input, matrix, groups, out),
            Op::RopeStore { .. } | Op::Attend { .. } | Op::Sparse(_) => self.paged(op),
            Op::Prepare(_) | Op::Pool(_) => unreachable!("these are launched several at a time"),
            Op::Streams(op) => self.streams(op),
            Op::NGram(op) => self.ngram(op),
            Op::SquaredRelu { input, out } => {
                let args =
                    args::Glu { rows, up: self.projection(input), out: self.activation(out), ..Default::default() };
                queue.launch(&kernels.square_relu, self.each_row(input.width / 4, 256), args)
            }
            Op::Convolve { .. } | Op::Recur { .. } | Op::GatedNorm { .. } | Op::GroupNorm { .. } => self.recurrent(op),
            Op::Experts(op) => self.experts(&op),
            Op::Rotate(op) => {
                let from = self.whole(op.input);
                // In place, it leaves the sum of a projection's slices in the first.
                self.slices[op.out.0] = 1;
                let (to, signs) = (self.whole(op.out), self.vector(op.signs));
                let (threads, inverse, scale) = (op.block as u32 / 4, op.inverse.into(), Rotation::scale(op.block));
                let args = args::Rotate { rows, from, to, signs, threads, inverse, scale };
                queue.launch(self.gpu.rotation(op.to_f16), self.each_row(self.width(op.out) / 4, op.block / 4), args)
            }
            Op::Given { offset, out } => self.given(offset, out),
            Op::Sum(ref op) => self.sum(op),
            Op::Join { input, out } => self.join_rows(input, out),
            Op::Gather(ref op) => self.gather_from_ranks(op),
            Op::Copy { from, to } => {
                self.slices[to.buffer.0] = 1;
                self.copy(from, to)
            }
            Op::Tap { from, offset, .. } => self.tap(from, offset),
            Op::Feed { out } => self.feed(out),
            Op::Blend { input, dynamic, base, stage, taps, out } => {
                let base = self.vector(base) + (4 * stage * taps * input.width) as u64;
                self.blend(input, dynamic, base, taps, out)
            }
        }
    }

    fn sandwich(&self, op: &Sandwich) -> Result<()> {
        let mut args = args::Sandwich {
            rows: self.row_count(),
            stream: self.address(op.stream),
            gain: self.vector(op.gain),
            scalar: self.any_vector(op.scalar),
            epsilon: op.epsilon,
            ..Default::default()
        };
        for (at, &(view, gain)) in op.branches.iter().enumerate() {
            (args.branches[at], args.branch_gains[at]) = (self.projection(view), self.any_vector(gain));
        }
        for (at, &(out, gain)) in op.outs.iter().enumerate() {
            (args.outs[at], args.out_gains[at]) = (self.activation(out), self.vector(gain));
        }
        self.stream.launch(&self.gpu.portable().sandwich, self.each_row(1, 512), args)
    }

    fn gather(&self, from: BufferId, to: BufferId) -> Result<()> {
        let (kernels, pass, width) = (self.gpu.portable(), self.pass(), self.width(from));
        let grid = self.each_row(width / 4, 256);
        if self.resident.program.buffers[from.0].role == Role::Activation {
            let args = args::GatherActivation { pass, from: self.activation(from), to: self.activation(to) };
            self.stream.launch(&kernels.gather_activation, grid, args)
        } else {
            let args = args::GatherStream { pass, from: self.address(from), to: self.address(to), width: width as u32 };
            self.stream.launch(&kernels.gather_stream, grid, args)
        }
    }

    /// At least `threads` for each row, in blocks of the size that the kernel is written for.
    pub fn each_row(&self, threads: usize, block: usize) -> Grid {
        Grid { parts: threads.div_ceil(block), rows: self.rows, threads: block, shared_bytes: 0 }
    }

    /// Padding may take the rows past the capacity, for which seats are made.
    fn most_real_rows(&self) -> usize {
        self.rows.min(self.resident.capacity.rows)
    }

    /// So many blocks for each row.
    fn blocks(&self, parts: usize, threads: usize) -> Grid {
        self.each_row(parts * threads, threads)
    }

    /// Where the device finds how many of the rows are real.
    pub fn row_count(&self) -> Address {
        let field = if matches!(self.part, Part::Context | Part::Body) {
            offset_of!(Pass, rows)
        } else {
            offset_of!(Pass, outputs)
        };
        self.pass() + field as u64
    }

    pub fn address(&self, buffer: BufferId) -> Address {
        self.resident.buffers[buffer.0].address()
    }

    /// See [`Gpu::workspace_bytes`].
    #[cfg_attr(target_os = "macos", expect(dead_code, reason = "only CUDA has one"))]
    pub fn workspace(&self) -> Address {
        self.resident.workspace.address()
    }

    pub fn pass(&self) -> Address {
        self.resident.passes[0].1.address()
    }

    /// The same with the pages of a store that has layers.
    fn pass_in(&self, store: Store) -> Address {
        let found = self.resident.passes.iter().find(|(it, _)| it.kind.store == store && it.kind.is_truthful());
        found.expect("each such store has one").1.address()
    }

    pub fn matrix(&self, matrix: MatrixId) -> &'a Packed<G::Stream> {
        &self.resident.matrices[matrix.0]
    }

    /// Whether a matmul's output can be left in slices, for its reader to add.
    pub fn has_room_for_slices(&self, matrix: MatrixId, out: BufferId) -> bool {
        4 * self.matrix(matrix).layout.slices() * self.slice_stride(out) <= self.resident.buffers[out.0].bytes()
    }

    fn width(&self, buffer: BufferId) -> usize {
        self.resident.program.buffers[buffer.0].width
    }

    /// The values between two slices of a projection. Ranks send whole slices, so theirs have less padding.
    pub fn slice_stride(&self, buffer: BufferId) -> usize {
        let rows = if self.resident.program.rank.is_alone() { padded_rows(self.rows) } else { self.rows };
        rows * self.width(buffer).next_multiple_of(STRIP)
    }

    fn projection(&self, view: View) -> args::Projection {
        assert!(self.slices[view.buffer.0] <= MAX_SLICES, "only a connection of streams can read so many slices");
        self.fine_projection(view)
    }

    /// For a kernel that can read a [`Product::Fine`] one.
    fn fine_projection(&self, view: View) -> args::Projection {
        args::Projection {
            values: self.address(view.buffer) + 4 * view.offset as u64,
            row_stride: self.width(view.buffer).next_multiple_of(STRIP) as u32,
            slice_stride: self.slice_stride(view.buffer) as u32,
            slices: self.slices[view.buffer.0] as u32,
            width: view.width as u32,
        }
    }

    /// An absent one has no slices.
    fn any_projection(&self, view: Option<View>) -> args::Projection {
        view.map(|view| self.projection(view)).unwrap_or_default()
    }

    fn vector(&self, vector: VectorId) -> Address {
        self.resident.vectors[vector.0].address()
    }

    /// An absent one is null.
    fn any_vector(&self, vector: Option<VectorId>) -> Address {
        vector.map_or(0, |vector| self.vector(vector))
    }

    fn activation(&self, buffer: BufferId) -> args::Activation {
        let row_capacity = padded_rows(self.resident.capacity.rows) as u32;
        args::Activation { values: self.address(buffer), row_capacity, width: self.width(buffer) as u32 }
    }

    /// A norm's gain and epsilon; the gain is null if there is none.
    fn norm(&self, norm: Option<Norm>) -> (Address, f32) {
        norm.map_or((0, 0.0), |norm| (self.vector(norm.gain), norm.epsilon))
    }
}
