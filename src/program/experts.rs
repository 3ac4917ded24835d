//! Routed experts: the op's operands, and how a row chooses.

use super::{BufferId, Curve, ExpertBases, MatrixId, Op, Program, Streams, VectorId, View};

/// Each row passes through the `chosen` MLPs that rank highest, ties going to the lower id. Their weighted results are
/// added in that order, and then that of any MLP that all rows share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Experts {
    pub input: BufferId,
    /// One for each expert.
    pub scores: View,
    pub chosen: usize,
    pub gating: Gating,
    /// Each expert's weight is then multiplied by its own of these.
    pub scales: Option<VectorId>,
    /// Of an expert's gate. Without one, its activation is the squared ReLU.
    pub curve: Option<Curve>,
    /// Every expert's gate projection if they have one, and then every expert's up projection.
    pub first: MatrixId,
    /// Every expert's, one after another.
    pub down: MatrixId,
    /// Those two hold so many experts, from this one on. Other ranks have any others, and they gather their results.
    pub own: usize,
    pub first_own: usize,
    /// Set if they are stored in rotated bases. These are for all experts.
    pub bases: Option<ExpertBases>,
    /// The shared MLP's result, which is multiplied by the sigmoid of any `shared_gate`, one value.
    pub shared: Option<View>,
    pub shared_gate: Option<View>,
    pub out: BufferId,
    /// Of the input and the output.
    pub width: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gating {
    /// Experts rank by their scores, and weigh the softmax of those chosen.
    Softmax,
    /// They rank by their scores' sigmoids plus `biases`, and share a `total` weight in proportion to the sigmoids.
    Sigmoid { biases: VectorId, total: f32 },
    /// The same with `√softplus` in place of the sigmoid.
    Root { biases: VectorId, total: f32 },
    /// They weigh as under [`Self::Root`], but the row's token chooses them, by a `table` of `[token][choice]`.
    Hashed { table: VectorId, total: f32 },
}

impl Gating {
    /// The sum of a row's weights.
    pub fn total(self) -> f32 {
        match self {
            Self::Softmax => 1.0,
            Self::Sigmoid { total, .. } | Self::Root { total, .. } | Self::Hashed { total, .. } => total,
        }
    }
}

impl Experts {
    pub const MOST: usize = 1024;
    pub const MOST_CHOSEN: usize = 32;

    pub fn count(&self) -> usize {
        self.scores.width
    }

    /// Those that each expert has in `first`.
    pub fn projections(&self) -> usize {
        1 + usize::from(self.curve.is_some())
    }
}

impl Program {
    /// The modules of an uncompiled program whose outputs choose experts, or weigh them or streams.
    pub fn routers(&self) -> Vec<String> {
        let is_routing = |buffer: BufferId| {
            self.ops().any(|op| match op {
                Op::Experts(op) => op.shared_gate.iter().chain([&op.scores]).any(|view| view.buffer == buffer),
                Op::Streams(Streams::Collapse(op)) => op.raw.buffer == buffer,
                _ => false,
            })
        };
        let matrices = self.ops().filter_map(|op| match *op {
            Op::Matmul { matrix, out, .. } if is_routing(out) => Some(&self.matrices[matrix.0]),
            _ => None,
        });
        matrices.flat_map(|matrix| &matrix.parts).map(|part| part.module.clone()).collect()
    }
}
