//! How a family writes its forward pass: one call an op, each returning its result.

mod drafters;
mod experts;
mod kimi;
mod mamba;
mod ngrams;
mod sandwich;
mod sparse;
mod streams;
mod vision;

use std::collections::HashMap;

pub use experts::ExpertsSpec;
pub use kimi::KimiSpec;
pub use sandwich::Addition;
pub use sparse::{LatentSpec, PoolSpec};
pub use streams::{Braid, WeighingSpec};

use super::{
    Buffer, BufferId, Curve, DeltaShape, Index, Keys, KvState, KvType, MatrixId, MatrixSpec, Norm, Op, Opening, Part,
    Program, Recurrent, RecurrentId, Role, Rope, RopeId, Rotation, Rule, Sight, Source, Sparse, StateId, VectorId,
    VectorSpec, View, intern,
};
use crate::checkpoint::Shape;

#[derive(Default)]
pub struct Builder {
    program: Program,
    /// Added to the stored gains of norms declared from now on.
    pub gain_offset: f32,
    /// The modules that are stored in a rotated basis, each with its block.
    pub rotations: HashMap<String, usize>,
}

/// A residual stream, with the projection that its next norm will add to it.
pub struct Stream {
    buffer: BufferId,
    delta: Option<View>,
}

impl Stream {
    /// Its values, once nothing is left to add.
    pub fn buffer(&self) -> BufferId {
        assert!(self.delta.is_none(), "a norm must bring it up to date first");
        self.buffer
    }

    pub fn add(&mut self, delta: View) {
        assert!(self.delta.replace(delta).is_none(), "a norm must come between two additions");
    }
}

pub struct AttentionSpec {
    pub head_dim: usize,
    pub query_norm: Option<Norm>,
    pub key_norm: Option<Norm>,
    /// Set if each value head is normalised, with no gain.
    pub value_epsilon: Option<f32>,
    pub rope: RopeId,
    pub scale: f32,
    /// How many positions a row sees, if not all.
    pub window: Option<usize>,
    pub gate: Option<View>,
    /// Set if a row chooses among the positions.
    pub index: Option<Index>,
}

impl AttentionSpec {
    /// With no norms, window, gate or index.
    pub fn plain(head_dim: usize, rope: RopeId) -> Self {
        let scale = 1.0 / (head_dim as f32).sqrt();
        Self {
            head_dim,
            query_norm: None,
            key_norm: None,
            value_epsilon: None,
            rope,
            scale,
            window: None,
            gate: None,
            index: None,
        }
    }
}

impl Builder {
    pub fn rope(&mut self, rope: Rope) -> RopeId {
        RopeId(intern(&mut self.program.ropes, rope))
    }

    /// Declares the gain of a norm over `len` values.
    pub fn gain(&mut self, module: &str, len: usize, epsilon: f32) -> Norm {
        let name = format!("{module}.weight");
        if self.program.witnesses.is_empty() {
            return Norm { gain: self.vector(name, len, self.gain_offset), epsilon };
        }
        Norm { gain: self.declare(len, Source::Gain(name)), epsilon }
    }

    /// Has these norms' own gains, of `len` each, tell the offset of all that are declared from now on.
    pub fn tell_offset_by(&mut self, modules: impl Iterator<Item = String>, len: usize) {
        let witnesses = modules.map(|module| self.declare(len, Source::Gain(format!("{module}.weight"))));
        self.program.witnesses = witnesses.collect();
    }

    pub fn embed(&mut self, module: &str, vocabulary: usize, width: usize) -> Stream {
        let table = self.matrix(vec![Part::new(module, Shape { outputs: vocabulary, inputs: width })]);
        let stream = self.buffer(width, Role::Stream);
        self.program.body.push(Op::Embed { table, stream });
        Stream { buffer: self.rotate(stream, module, true), delta: None }
    }

    /// Marks a stream, just after the norm that brought it up to date, as the output of the next layer.
    pub fn end_layer(&mut self, stream: &Stream) {
        self.end_layer_with(stream.buffer);
    }

    pub fn end_layer_with(&mut self, output: BufferId) {
        self.program.layer_outputs.push((self.program.body.len(), output));
    }

    pub fn norm(&mut self, stream: &mut Stream, module: &str, epsilon: f32) -> BufferId {
        let width = self.width(stream.buffer);
        let norm = self.gain(module, width, epsilon);
        let out = self.buffer(width, Role::Activation);
        self.program.body.push(Op::AddNorm { stream: stream.buffer, delta: stream.delta.take(), norm, out });
        out
    }

    pub fn linear(&mut self, input: BufferId, module: &str, outputs: usize) -> View {
        self.project(input, module, outputs, None)
    }

    /// A query projection. In a `gated` one, each head's outputs are followed by those of its gate.
    pub fn queries(
        &mut self,
        input: BufferId,
        module: &str,
        heads: usize,
        head_dim: usize,
        gated: bool,
    ) -> (View, Option<View>) {
        let width = heads * head_dim;
        let both = self.project(input, module, if gated { 2 * width } else { width }, gated.then_some(head_dim));
        (View { width, ..both }, gated.then_some(View { offset: width, width, ..both }))
    }

    fn project(&mut self, input: BufferId, module: &str, outputs: usize, interleaved: Option<usize>) -> View {
        let input = self.rotate(input, module, false);
        let part = Part { interleaved, ..Part::new(module, Shape { outputs, inputs: self.width(input) }) };
        self.multiply(input, vec![part])
    }

    fn multiply(&mut self, input: BufferId, parts: Vec<Part>) -> View {
        let matrix = self.matrix(parts);
        let out = self.buffer(self.program.matrices[matrix.0].shape().outputs, Role::Projection);
        self.program.body.push(Op::Matmul { input, matrix, out });
        self.whole(out)
    }

    /// `parts` have a share of their outputs for each of so many `groups` of the input.
    pub fn grouped(&mut self, input: View, parts: Vec<Part>, groups: usize, role: Role) -> BufferId {
        let matrix = self.matrix(parts);
        let out = self.buffer(self.program.matrices[matrix.0].shape().outputs, role);
        self.program.body.push(Op::Grouped { input, matrix, groups, out });
        out
    }

    /// A projection, as another's input.
    pub fn pass_on(&mut self, from: View) -> BufferId {
        let out = self.buffer(from.width, Role::Activation);
        self.program.body.push(Op::Copy { from, to: self.whole(out) });
        out
    }

    pub fn glu(&mut self, gate: View, up: View, curve: Curve) -> BufferId {
        let out = self.buffer(gate.width, Role::Activation);
        self.program.body.push(Op::Glu { gate, up, curve, out });
        out
    }

    /// `parts` name its gate, up and down projections.
    pub fn gated_mlp(&mut self, x: BufferId, module: &str, parts: [&str; 3], inner: usize, curve: Curve) -> View {
        let [gate, up, down] = parts.map(|part| format!("{module}.{part}"));
        let [gate, up] = [gate, up].map(|module| self.linear(x, &module, inner));
        let hidden = self.glu(gate, up, curve);
        self.linear(hidden, &down, self.width(x))
    }

    /// Causal attention over a new layer of paged state.
    pub fn attention(&mut self, views: [View; 3], spec: &AttentionSpec) -> BufferId {
        let state = self.state(views[1].width / spec.head_dim, spec.head_dim, spec.window);
        self.attention_over(state, Sight { window: spec.window, ahead: false }, views, spec)
    }

    pub fn attention_over(
        &mut self,
        state: StateId,
        sight: Sight,
        [query, key, value]: [View; 3],
        spec: &AttentionSpec,
    ) -> BufferId {
        let &AttentionSpec { query_norm, key_norm, value_epsilon, rope, scale, gate, index, .. } = spec;
        let rotated = self.buffer(query.width, Role::Query);
        let out = self.buffer(query.width, Role::Activation);
        let keys = Keys::Paged(state);
        self.program.body.extend([
            Op::RopeStore { query, key, value, query_norm, key_norm, value_epsilon, rope, state, out: rotated },
            match index {
                None => Op::Attend { query: rotated, state, sight, scale, gate, out },
                _ => Op::Sparse(Sparse {
                    query: rotated,
                    keys,
                    sight,
                    pools: None,
                    index,
                    sinks: None,
                    scale,
                    gate,
                    out,
                }),
            },
        ]);
        out
    }

    /// Gated DeltaNet, from its input to its output projection. The gain of its norm never has an offset.
    pub fn delta_net(
        &mut self,
        x: BufferId,
        module: &str,
        shape: DeltaShape,
        taps: usize,
        opening: Opening,
        epsilon: f32,
    ) -> View {
        let (channels, values, heads) = (shape.channels(), shape.values(), shape.value_heads);
        let [input, gate, beta, decay] = [("qkv", channels), ("z", values), ("b", heads), ("a", heads)]
            .map(|(name, width)| self.linear(x, &format!("{module}.in_proj_{name}"), width));
        let [kernel, log_rates, biases, gain] = [
            ("conv1d.weight", channels * taps),
            ("A_log", heads),
            ("dt_bias", heads),
            ("norm.weight", shape.value_dim),
        ]
        .map(|(name, len)| self.vector(format!("{module}.{name}"), len, 0.0));
        let (input, rule) = (self.convolve(input, kernel, None, taps), Rule::Delta { beta });
        let input = self.recur(input, Recurrent::Matrices(shape), rule, decay, [log_rates, biases]);
        let out = self.buffer(values, Role::Activation);
        self.program.body.push(Op::GatedNorm { input, gate, opening, norm: Norm { gain, epsilon }, out });
        self.linear(out, &format!("{module}.out_proj"), self.width(x))
    }

    fn convolve(&mut self, input: View, kernel: VectorId, bias: Option<VectorId>, taps: usize) -> BufferId {
        let state = self.recurrent(Recurrent::History { channels: input.width, taps });
        let out = self.buffer(input.width, Role::Plain);
        self.program.body.push(Op::Convolve { input, kernel, bias, state, out });
        out
    }

    fn recur(
        &mut self,
        input: BufferId,
        matrices: Recurrent,
        rule: Rule,
        decay: View,
        [log_rates, biases]: [VectorId; 2],
    ) -> BufferId {
        let (state, out) = (self.recurrent(matrices), self.buffer(matrices.shape().values(), Role::Plain));
        self.program.body.push(Op::Recur { input, rule, decay, log_rates, biases, state, out });
        out
    }

    pub fn finish(mut self, logits: View) -> Program {
        // A drafter's sequences have no homes for windows.
        if self.program.matrices.iter().any(|matrix| matrix.loan.is_some()) {
            self.program.notes.iter_mut().for_each(|notes| notes.window = None);
        }
        Program { logits: logits.buffer, ..self.program }
    }

    pub fn width(&self, buffer: BufferId) -> usize {
        self.program.buffers[buffer.0].width
    }

    pub fn whole(&self, buffer: BufferId) -> View {
        View { buffer, offset: 0, width: self.width(buffer) }
    }

    /// Returns `input` itself if the module is not rotated.
    fn rotate(&mut self, input: BufferId, module: &str, inverse: bool) -> BufferId {
        let Some(&block) = self.rotations.get(module) else { return input };
        let Buffer { width, role } = self.program.buffers[input.0];
        let (signs, out) = (self.vector(format!("{module}.signs"), width, 0.0), self.buffer(width, role));
        self.program.body.push(Op::Rotate(Rotation { input, signs, block, inverse, to_f16: false, out }));
        out
    }

    fn buffer(&mut self, width: usize, role: Role) -> BufferId {
        self.program.buffers.push(Buffer { width, role });
        BufferId(self.program.buffers.len() - 1)
    }

    /// Declares a tensor of `len` values, to each of which `offset` is added.
    pub fn vector(&mut self, name: String, len: usize, offset: f32) -> VectorId {
        self.declare(len, Source::Tensor { name, offset, factor: 1.0 })
    }

    /// The same for one whose values are multiplied by `factor`.
    pub fn scaled_vector(&mut self, name: String, len: usize, factor: f32) -> VectorId {
        self.declare(len, Source::Tensor { name, offset: 0.0, factor })
    }

    pub fn declare(&mut self, len: usize, source: Source) -> VectorId {
        VectorId(intern(&mut self.program.vectors, VectorSpec { len, source }))
    }

    fn state(&mut self, heads: usize, head_dim: usize, window: Option<usize>) -> StateId {
        self.program.states.push(KvState { heads, head_dim, stored: KvType::Bf16, window });
        StateId(self.program.states.len() - 1)
    }

    fn recurrent(&mut self, recurrent: Recurrent) -> RecurrentId {
        self.program.recurrents.push(recurrent);
        RecurrentId(self.program.recurrents.len() - 1)
    }

    fn matrix(&mut self, parts: Vec<Part>) -> MatrixId {
        MatrixId(intern(&mut self.program.matrices, MatrixSpec::new(parts)))
    }
}
