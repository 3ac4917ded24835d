//! The launches of a recurrent layer's ops.

use anyhow::Result;

use super::Launcher;
use crate::backend::gpu::args::{self, LANES};
use crate::backend::gpu::recurrent::{Layer, rates_width};
use crate::backend::gpu::{Gpu, Grid, Memory, Stream};
use crate::program::{BufferId, Norm, Op, Opening, Rule, View};

const THREADS: usize = 128;
/// Up to so many rows, an early start gains a recurrence more than an even spread does.
const SHORT_PASS: usize = 128;
/// A block readies more than one row once a pass has so many, up to the longest run.
const RUNS: usize = 64;
const LONGEST_RUN: usize = 8;

impl<G: Gpu> Launcher<'_, G> {
    /// Launches the recurrences alone, for a plan that has no rows.
    pub(in crate::backend::gpu) fn recurrences(mut self) -> Result<()> {
        self.resident.program.ops().filter(|op| matches!(op, Op::Recur { .. })).try_for_each(|op| self.recurrent(op))
    }

    pub(super) fn recurrent(&mut self, op: &Op) -> Result<()> {
        let (kernels, resident) = (self.gpu.portable(), self.resident);
        match *op {
            Op::Convolve { input, kernel, bias, state, .. } => {
                let Layer { state: history, kept } = &resident.recurrents[state.0];
                let (input, taps, bias) = (self.projection(input), self.vector(kernel), self.any_vector(bias));
                self.convolution =
                    args::Convolution { input, taps, bias, history: history.address(), kept: kept.address() };
                Ok(())
            }
            Op::Recur { input, rule, decay, log_rates, biases, state, out } => {
                let kind = resident.program.recurrents[state.0];
                let (shape, run) = (kind.shape(), self.rows.div_ceil(RUNS).min(LONGEST_RUN));
                // Numbered as in kernels/portable/ready.h.
                let (number, beta, skips, floor) = match rule {
                    Rule::Delta { beta } => (0, self.projection(beta), 0, 0.0),
                    Rule::Kimi { beta, floor } => (1, self.projection(beta), 0, floor),
                    Rule::Mamba { skips } => (2, args::Projection::default(), self.vector(skips), 0.0),
                };
                let args = args::Recur {
                    plan: resident.plan.address(),
                    convolution: std::mem::take(&mut self.convolution),
                    input: self.address(input),
                    rates: resident.rates.address(),
                    beta,
                    decay: self.projection(decay),
                    skips,
                    log_rates: self.vector(log_rates),
                    biases: self.vector(biases),
                    state: resident.recurrents[state.0].state.address(),
                    kept: resident.recurrents[state.0].kept.address(),
                    out: self.address(out),
                    rule: number,
                    key_heads: shape.key_heads as u32,
                    key_dim: shape.key_dim as u32,
                    value_heads: shape.value_heads as u32,
                    value_dim: shape.value_dim as u32,
                    run: run as u32,
                    floor,
                };
                let quads = args.convolution.input.width as usize / 4;
                if quads > 0 {
                    let grid = self.each_row(quads.next_multiple_of(LANES) + rates_width(kind) / 4, THREADS);
                    self.stream.launch(&kernels.ready_steps, Grid { rows: self.rows.div_ceil(run), ..grid }, args)?;
                }
                let rows = self.rows.min(resident.capacity.sequences);
                let grid = Grid { rows, ..self.each_row(4 * shape.values() + quads, THREADS) };
                let launch = if self.rows > SHORT_PASS { Stream::launch_evenly } else { Stream::launch };
                launch(self.stream, kernels.recur(rule, shape.key_dim), grid, args)
            }
            Op::GatedNorm { input, gate, opening, norm, out } => {
                let head_dim = resident.program.vectors[norm.gain.0].len;
                self.gated_norm(&kernels.gated_norm, input, (gate, opening), norm, head_dim, out)
            }
            Op::GroupNorm { input, gate, norm, group, out } => {
                self.gated_norm(&kernels.group_norm, input, (gate, Opening::Silu), norm, group, out)
            }
            _ => unreachable!("no other op is a recurrent layer's"),
        }
    }

    /// A warp for each `run` of values.
    fn gated_norm(
        &self,
        kernel: &G::Kernel,
        input: BufferId,
        (gate, opening): (View, Opening),
        norm: Norm,
        run: usize,
        out: BufferId,
    ) -> Result<()> {
        let ((gain, epsilon), grid) = (self.norm(Some(norm)), self.each_row(gate.width / run * LANES, THREADS));
        let (rows, input, gate, out) =
            (self.row_count(), self.address(input), self.projection(gate), self.activation(out));
        let (head_dim, by_sigmoid) = (run as u32, (opening == Opening::Sigmoid).into());
        self.stream.launch(
            kernel,
            grid,
            args::GatedNorm { rows, input, gain, gate, out, head_dim, epsilon, by_sigmoid },
        )
    }
}
