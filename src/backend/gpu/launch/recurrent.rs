//! The launches of a recurrent layer's ops.

use anyhow::Result;

use super::Launcher;
use crate::backend::gpu::args::{self, LANES};
use crate::backend::gpu::{Gpu, Grid, Memory, Stream};
use crate::program::{BufferId, Norm, Op, Opening, Rule, View};

const THREADS: usize = 128;
/// Up to so many rows, an early start gains a recurrence more than an even spread does.
const SHORT_PASS: usize = 128;

impl<G: Gpu> Launcher<'_, G> {
    pub(super) fn recurrent(&self, op: &Op) -> Result<()> {
        let (kernels, resident) = (self.gpu.portable(), self.resident);
        match *op {
            Op::Convolve { input, kernel, bias, state, out } => {
                let args = args::Convolve {
                    plan: resident.plan.address(),
                    input: self.projection(input),
                    taps: self.vector(kernel),
                    bias: self.any_vector(bias),
                    history: resident.recurrents[state.0].state.address(),
                    kept: resident.recurrents[state.0].kept.address(),
                    out: self.address(out),
                    settles: (self.rows == 1).into(),
                };
                self.stream.launch(&kernels.convolve, self.each_row(input.width / 4, THREADS), args)?;
                if self.rows == 1 {
                    return Ok(());
                }
                self.stream.launch(&kernels.settle_history, self.each_sequence(input.width / 4), args)
            }
            Op::Recur { input, rule, decay, log_rates, biases, state, out } => {
                let shape = resident.program.recurrents[state.0].shape();
                let (beta, skips, floor) = match rule {
                    Rule::Delta { beta } => (self.projection(beta), 0, 0.0),
                    Rule::Kimi { beta, floor } => (self.projection(beta), 0, floor),
                    Rule::Mamba { skips } => (args::Projection::default(), self.vector(skips), 0.0),
                };
                let args = args::Delta {
                    plan: resident.plan.address(),
                    input: self.address(input),
                    beta,
                    decay: self.projection(decay),
                    skips,
                    log_rates: self.vector(log_rates),
                    biases: self.vector(biases),
                    state: resident.recurrents[state.0].state.address(),
                    kept: resident.recurrents[state.0].kept.address(),
                    out: self.address(out),
                    key_heads: shape.key_heads as u32,
                    value_heads: shape.value_heads as u32,
                    value_dim: shape.value_dim as u32,
                    floor,
                };
                let launch = if self.rows > SHORT_PASS { Stream::launch_evenly } else { Stream::launch };
                launch(self.stream, kernels.recur(rule, shape.key_dim), self.each_sequence(4 * shape.values()), args)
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

    /// At least `threads` for each of as many sequences as these rows could be.
    fn each_sequence(&self, threads: usize) -> Grid {
        Grid { rows: self.rows.min(self.resident.capacity.sequences), ..self.each_row(threads, THREADS) }
    }
}
