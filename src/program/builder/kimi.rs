//! The call for Kimi delta attention.

use super::Builder;
use crate::checkpoint::Shape;
use crate::program::{BufferId, DeltaShape, Norm, Op, Opening, Part, Recurrent, Role, Rule, Source, View};

pub struct KimiSpec {
    pub heads: usize,
    /// Of keys, of values, and of the two gates between their projections.
    pub head_dim: usize,
    pub taps: usize,
    /// The least logarithm of a decay.
    pub floor: f32,
    pub epsilon: f32,
    /// Whether it has one convolution in place of three, and its decay's tensors in a module of their own.
    pub is_regrouped: bool,
}

impl Builder {
    /// From its input to its output projection.
    pub fn kimi(&mut self, x: BufferId, module: &str, spec: &KimiSpec) -> View {
        let &KimiSpec { heads, head_dim, taps, floor, epsilon, is_regrouped } = spec;
        let shape = DeltaShape { key_heads: heads, value_heads: heads, key_dim: head_dim, value_dim: head_dim };
        let (channels, width, name) = (shape.channels(), shape.values(), |part: &str| format!("{module}.{part}"));
        let forget = |part: &str| name(&if is_regrouped { format!("forget_gate.{part}") } else { part.to_owned() });
        let each = Shape { outputs: width, inputs: self.width(x) };
        let input = self.multiply(x, ["q_proj", "k_proj", "v_proj"].map(|part| Part::new(name(part), each)).into());
        let narrow = [forget("f_a_proj"), name("g_a_proj")].map(|module| self.linear(x, &module, head_dim));
        // Last, so that those before it stay aligned when they are joined.
        let beta = self.linear(x, &name("b_proj"), heads);
        let [decay, gate] = narrow.map(|view| self.pass_on(view));
        let [decay, gate] =
            [(decay, forget("f_b_proj")), (gate, name("g_b_proj"))].map(|(x, module)| self.linear(x, &module, width));

        let kernels = if is_regrouped { &["conv1d"][..] } else { &["q_conv1d", "k_conv1d", "v_conv1d"] };
        let kernels = kernels.iter().map(|part| name(&format!("{part}.weight")));
        let kernel = self.declare(channels * taps, Source::Joined(kernels.collect()));
        let [log_rates, biases, gain] =
            [(forget("A_log"), heads), (forget("dt_bias"), width), (name("o_norm.weight"), head_dim)]
                .map(|(name, len)| self.vector(name, len, 0.0));
        let (input, rule) = (self.convolve(input, kernel, None, taps), Rule::Kimi { beta, floor });
        let input = self.recur(input, Recurrent::KimiMatrices(shape), rule, decay, [log_rates, biases]);
        let (norm, out) = (Norm { gain, epsilon }, self.buffer(width, Role::Activation));
        self.program.body.push(Op::GatedNorm { input, gate, opening: Opening::Sigmoid, norm, out });
        self.linear(out, &name("o_proj"), self.width(x))
    }
}
