//! The calls for Mamba-2, and for the MLP without a gate that goes with it.

use super::Builder;
use crate::program::{BufferId, DeltaShape, Norm, Op, Recurrent, Role, Rule, View};

impl Builder {
    /// From its input to its output projection. A key head is one of its groups, and a key its `B`.
    pub fn mamba(
        &mut self,
        x: BufferId,
        module: &str,
        shape: DeltaShape,
        taps: usize,
        biased: bool,
        epsilon: f32,
    ) -> View {
        let (channels, values, heads) = (shape.channels(), shape.values(), shape.value_heads);
        let all = self.linear(x, &format!("{module}.in_proj"), values + channels + heads);
        let [gate, input, decay] = [(0, values), (values, channels), (values + channels, heads)]
            .map(|(offset, width)| View { offset, width, ..all });
        let mut vector = |name: &str, len: usize| self.vector(format!("{module}.{name}"), len, 0.0);
        let (kernel, bias) =
            (vector("conv1d.weight", channels * taps), biased.then(|| vector("conv1d.bias", channels)));
        let [log_rates, biases, skips] = ["A_log", "dt_bias", "D"].map(|name| vector(name, heads));
        let norm = Norm { gain: vector("norm.weight", values), epsilon };
        let (input, rule) = (self.convolve(input, kernel, bias, taps), Rule::Mamba { skips });
        let input = self.recur(input, Recurrent::Matrices(shape), rule, decay, [log_rates, biases]);
        let out = self.buffer(values, Role::Activation);
        self.program.body.push(Op::GroupNorm { input, gate, norm, group: values / shape.key_heads, out });
        self.linear(out, &format!("{module}.out_proj"), self.width(x))
    }

    pub fn squared_relu(&mut self, input: View) -> BufferId {
        let out = self.buffer(input.width, Role::Activation);
        self.program.body.push(Op::SquaredRelu { input, out });
        out
    }
}
