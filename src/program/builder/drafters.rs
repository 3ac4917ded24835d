//! The calls that only an attached drafter's forward pass needs.

use super::{AttentionSpec, Builder, Stream};
use crate::checkpoint::Shape;
use crate::program::{
    BufferId, Loan, MatrixId, MatrixSpec, Norm, Op, Part, Role, RopeId, Sight, StateId, VectorId, View,
};

/// DFlash2's pair of convolutions around a sublayer, whose taps depend on the sublayer's input.
pub struct Blends {
    dynamic: View,
    base: VectorId,
    taps: usize,
}

impl Builder {
    /// Starts a stream as the token's row of the target's table.
    pub fn embed_as_target(&mut self, vocabulary: usize, width: usize) -> Stream {
        let table = self.borrow(Loan::Table, Shape { outputs: vocabulary, inputs: width });
        let buffer = self.buffer(width, Role::Stream);
        self.program.body.push(Op::Embed { table, stream: buffer });
        Stream { buffer, delta: None }
    }

    pub fn target_head(&mut self, input: BufferId, vocabulary: usize) -> View {
        let matrix = self.borrow(Loan::Head, Shape { outputs: vocabulary, inputs: self.width(input) });
        let out = self.buffer(vocabulary, Role::Projection);
        self.program.body.push(Op::Matmul { input, matrix, out });
        self.whole(out)
    }

    /// The row's entry of the shelf, as a matmul's input.
    pub fn feed(&mut self, width: usize) -> BufferId {
        let out = self.buffer(width, Role::Activation);
        self.program.body.push(Op::Feed { out });
        out
    }

    pub fn feed_stream(&mut self, width: usize) -> Stream {
        let buffer = self.buffer(width, Role::Stream);
        self.program.body.push(Op::Feed { out: buffer });
        Stream { buffer, delta: None }
    }

    /// Leaves `from` on the shelf, for each row that wants an output.
    pub fn tap_outputs(&mut self, from: BufferId) {
        self.program.body.push(Op::Tap { from, offset: 0, every_row: false });
    }

    pub fn start_stream(&mut self, from: View) -> Stream {
        let buffer = self.buffer(from.width, Role::Stream);
        self.program.body.push(Op::Copy { from, to: self.whole(buffer) });
        Stream { buffer, delta: None }
    }

    /// Activations or streams side by side, as an activation.
    pub fn concatenate(&mut self, parts: &[BufferId]) -> BufferId {
        let buffer = self.buffer(parts.iter().map(|&part| self.width(part)).sum(), Role::Activation);
        let mut offset = 0;
        for &part in parts {
            let from = self.whole(part);
            self.program.body.push(Op::Copy { from, to: View { buffer, offset, ..from } });
            offset += from.width;
        }
        buffer
    }

    /// Stores keys and values in a new layer of paged state, and attends to nothing.
    pub fn store(&mut self, [key, value]: [View; 2], head_dim: usize, key_norm: Norm, rope: RopeId) -> StateId {
        let (state, out) = (self.state(key.width / head_dim, head_dim, None), self.buffer(0, Role::Query));
        let (query, key_norm) = (View { width: 0, ..key }, Some(key_norm));
        let (query_norm, value_epsilon) = (None, None);
        self.program.body.push(Op::RopeStore {
            query,
            key,
            value,
            query_norm,
            key_norm,
            value_epsilon,
            rope,
            state,
            out,
        });
        state
    }

    /// Attends to the last of the target's layers that has these heads and this window, and stores nothing.
    pub fn attention_to_target(&mut self, query: View, kv_heads: usize, spec: &AttentionSpec) -> BufferId {
        self.program.borrows_states = true;
        let (state, none) = (self.state(kv_heads, spec.head_dim, spec.window), View { width: 0, ..query });
        self.attention_over(state, Sight { window: spec.window, ahead: false }, [query, none, none], spec)
    }

    /// Makes the ops so far the program's context.
    pub fn end_context(&mut self) {
        self.program.context = std::mem::take(&mut self.program.body);
    }

    /// The convolution before a sublayer. Channels share their dynamic taps in runs of `group`.
    pub fn blend_input(&mut self, x: BufferId, module: &str, taps: usize, group: usize) -> (BufferId, Blends) {
        let width = self.width(x);
        let dynamic = self.linear(x, &format!("{module}.kernel_projection"), 2 * taps * width / group);
        let blends =
            Blends { dynamic, base: self.vector(format!("{module}.base_kernel"), 2 * taps * width, 0.0), taps };
        (self.blend(self.whole(x), &blends, 0, Role::Activation), blends)
    }

    /// The convolution after it.
    pub fn blend_output(&mut self, output: View, blends: &Blends) -> View {
        let out = self.blend(output, blends, 1, Role::Plain);
        self.whole(out)
    }

    /// Makes a projection of the head the program's readout.
    pub fn read_out(&mut self, projection: View) {
        self.program.readout = Some(projection.buffer);
    }

    fn blend(&mut self, input: View, &Blends { dynamic, base, taps }: &Blends, stage: usize, role: Role) -> BufferId {
        let (width, out) = (dynamic.width / 2, self.buffer(input.width, role));
        let dynamic = View { offset: dynamic.offset + stage * width, width, ..dynamic };
        self.program.body.push(Op::Blend { input, dynamic, base, stage, taps, out });
        out
    }

    fn borrow(&mut self, loan: Loan, shape: Shape) -> MatrixId {
        let parts = vec![Part::new(format!("the target's {loan:?}"), shape)];
        self.program.matrices.push(MatrixSpec { loan: Some(loan), ..MatrixSpec::new(parts) });
        MatrixId(self.program.matrices.len() - 1)
    }
}
