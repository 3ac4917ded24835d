//! The call that a family with routed experts needs.

use super::Builder;
use crate::checkpoint::Shape;
use crate::program::{BufferId, Curve, Experts, Gating, MatrixId, Op, Part, Role, VectorId, View};

/// Modules are listed in the order of [`Experts`]' matrices, and each may hold one expert or a stack of all.
pub struct ExpertsSpec {
    /// With a gate, it may also be one module in which each expert has both projections, the gate first.
    pub first: Vec<String>,
    pub down: Vec<String>,
    pub inner: usize,
    pub chosen: usize,
    pub gating: Gating,
    pub scales: Option<VectorId>,
    pub curve: Option<Curve>,
    /// The result of an MLP that all rows take, and one value that gates it.
    pub shared: Option<View>,
    pub shared_gate: Option<View>,
}

impl Builder {
    pub fn experts(&mut self, input: BufferId, scores: View, spec: ExpertsSpec) -> View {
        let ExpertsSpec { first, down, inner, chosen, gating, scales, curve, shared, shared_gate } = spec;
        let (width, projections) = (self.width(input), 1 + usize::from(curve.is_some()));
        let interleaved = (curve.is_some() && first.len() == 1).then_some(inner);
        let first =
            self.stack(first, Shape { outputs: projections * scores.width * inner, inputs: width }, interleaved);
        let down = self.stack(down, Shape { outputs: scores.width * width, inputs: inner }, None);
        let out = self.buffer(width, Role::Plain);
        let op = Experts {
            input,
            scores,
            chosen,
            gating,
            scales,
            curve,
            first,
            down,
            first_own: 0,
            own: scores.width,
            bases: None,
            shared,
            shared_gate,
            out,
            width,
        };
        self.program.body.push(Op::Experts(op));
        View { buffer: out, offset: 0, width }
    }

    /// The modules share `whole`'s outputs equally.
    fn stack(&mut self, modules: Vec<String>, whole: Shape, interleaved: Option<usize>) -> MatrixId {
        let shape = Shape { outputs: whole.outputs / modules.len(), ..whole };
        self.matrix(modules.into_iter().map(|module| Part { interleaved, ..Part::new(module, shape) }).collect())
    }
}
