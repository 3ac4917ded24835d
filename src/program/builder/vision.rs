//! The calls that a vision tower needs. All of an image's patches are one block of one pass.

use super::{AttentionSpec, Builder, Stream};
use crate::program::{Axis, Bend, BufferId, HeadNorm, Op, Role, Rope, RopeId, Sight, StateId, Sum, View};

impl Builder {
    /// So many of the values that each row is given.
    pub fn given(&mut self, offset: usize, width: usize, role: Role) -> BufferId {
        let out = self.buffer(width, role);
        self.program.body.push(Op::Given { offset, out });
        out
    }

    /// Over heads of `head_dim`: a quarter of the dimensions and their partners turn by row, and the rest by column.
    pub fn axial_rope(&mut self, theta: f32, head_dim: usize) -> RopeId {
        let each = head_dim / 4;
        let frequencies = (0..2 * each).map(|pair| 1.0 / libm::powf(theta, (pair % each) as f32 / each as f32));
        let axes = [Axis::Row, Axis::Column].iter().flat_map(|&axis| vec![axis; each]).collect();
        self.rope(Rope { axes, ..Rope::leading(frequencies.collect()) })
    }

    /// [`Self::linear`], with the module's bias.
    pub fn biased(&mut self, input: BufferId, module: &str, outputs: usize) -> View {
        let projection = self.linear(input, module, outputs);
        self.sum(projection, None, Some(module), Bend::None, projection.buffer);
        projection
    }

    /// The same, bent, as an activation.
    pub fn bent(&mut self, input: BufferId, module: &str, outputs: usize, bend: Bend) -> BufferId {
        let (projection, out) = (self.linear(input, module, outputs), self.buffer(outputs, Role::Activation));
        self.sum(projection, None, Some(module), bend, out)
    }

    pub fn bend(&mut self, input: BufferId, bend: Bend) -> BufferId {
        let out = self.buffer(self.width(input), Role::Activation);
        self.sum(self.whole(input), None, None, bend, out)
    }

    /// Starts a stream as a biased projection, plus any further values.
    pub fn biased_stream(&mut self, input: BufferId, module: &str, width: usize, plus: Option<BufferId>) -> Stream {
        let (projection, out) = (self.linear(input, module, width), self.buffer(width, Role::Stream));
        let buffer = self.sum(projection, plus.map(|plus| self.whole(plus)), Some(module), Bend::None, out);
        Stream { buffer, delta: None }
    }

    /// Adds a biased projection to a stream at once.
    pub fn add_biased(&mut self, stream: &Stream, input: BufferId, module: &str) {
        let (stream, projection) = (stream.buffer(), self.linear(input, module, self.width(stream.buffer)));
        self.sum(self.whole(stream), Some(projection), Some(module), Bend::None, stream);
    }

    /// With a mean taken off, and a bias.
    pub fn layer_norm(&mut self, input: View, module: &str, epsilon: f32, role: Role) -> BufferId {
        let [gain, bias] = ["weight", "bias"].map(|it| Some(self.vector(format!("{module}.{it}"), input.width, 0.0)));
        self.prepare(input, input.width, Some(HeadNorm { gain, bias, epsilon }), None, role)
    }

    /// Every row attends to all of its block. Nothing outlives the pass, so all layers use one state.
    pub fn block_attention(&mut self, all: View, spec: &AttentionSpec) -> BufferId {
        let width = all.width / 3;
        if self.program.states.is_empty() {
            self.state(width / spec.head_dim, spec.head_dim, None);
        }
        let views = [0, 1, 2].map(|index| View { offset: all.offset + index * width, width, ..all });
        self.attention_over(StateId(0), Sight { window: None, ahead: true }, views, spec)
    }

    /// An activation's row after the `count - 1` before it, side by side.
    pub fn join_rows(&mut self, input: BufferId, count: usize) -> BufferId {
        let out = self.buffer(count * self.width(input), Role::Activation);
        self.program.body.push(Op::Join { input, out });
        out
    }

    fn sum(&mut self, input: View, delta: Option<View>, biased: Option<&str>, bend: Bend, out: BufferId) -> BufferId {
        let bias = biased.map(|module| self.vector(format!("{module}.bias"), input.width, 0.0));
        self.program.body.push(Op::Sum(Sum { input, delta, bias, bend, out }));
        out
    }
}
