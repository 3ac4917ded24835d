//! The closed set of ops. [`super::reference`] defines what each computes.

use super::{Experts, Gather, Gating, NGram, Place, Pooling, Prepare, Rotation, Rule, Sandwich, Sparse, Streams, Sum};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BufferId(pub usize);
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatrixId(pub usize);
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VectorId(pub usize);
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RopeId(pub usize);
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateId(pub usize);
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecurrentId(pub usize);

/// Some columns of a buffer, most often a projection. Joining matmuls changes views and leaves their readers alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    pub buffer: BufferId,
    pub offset: usize,
    pub width: usize,
}

impl View {
    pub fn columns(&self) -> std::ops::Range<usize> {
        self.offset..self.offset + self.width
    }
}

/// `x / sqrt(mean(x²) + epsilon) · gain`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub gain: VectorId,
    pub epsilon: f32,
}

/// What a gate opens by: `x · sigmoid(linear · x + cubic · x³)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Curve {
    pub linear: f32,
    pub cubic: f32,
    /// First the gate is kept under this, and what it multiplies within this of zero.
    pub limit: f32,
}

impl Curve {
    pub const SILU: Self = Self { linear: 1.0, cubic: 0.0, limit: f32::INFINITY };
    /// In its tanh form, since `(1 + tanh(u)) / 2` is `sigmoid(2u)`.
    pub const GELU: Self = Self { linear: 1.595_769_2, cubic: 0.071_354_814, limit: f32::INFINITY };
}

/// What the gate of a recurrent layer's norm opens by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    Silu,
    Sigmoid,
}

/// A function of one value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Map {
    Scale(f32),
    /// `limit · tanh(x / limit)`.
    Cap(f32),
}

/// Which positions a row attends to. By default, its own and all before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sight {
    /// No position this far behind the row's own, or further.
    pub window: Option<usize>,
    /// The later rows of its block too.
    pub ahead: bool,
}

impl Sight {
    /// For a row whose block ends before `horizon`.
    pub fn range(self, position: usize, horizon: usize) -> std::ops::Range<usize> {
        let first = self.window.map_or(0, |window| (position + 1).saturating_sub(window));
        first..if self.ahead { horizon } else { position + 1 }
    }
}

/// The views that an op reads, and its other buffers.
pub(super) type Operands<'a> = (Vec<&'a mut View>, Vec<&'a mut BufferId>);

/// A row's result depends on that row, the state it sees and its own block, never on the other rows of the pass.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// Starts a stream as the token's row of `table`.
    Embed {
        table: MatrixId,
        stream: BufferId,
    },
    /// Adds `delta` to the stream, if there is one, and writes the normalised stream to an activation.
    AddNorm {
        stream: BufferId,
        delta: Option<View>,
        norm: Norm,
        out: BufferId,
    },
    Sandwich(Sandwich),
    /// Changes each value of a stream, or of the logits, in place.
    Map {
        buffer: BufferId,
        map: Map,
    },
    /// From an activation to a projection.
    Matmul {
        input: BufferId,
        matrix: MatrixId,
        out: BufferId,
    },
    /// Each of so many equal `groups` of the input goes through its own share of the matrix's outputs.
    Grouped {
        input: View,
        matrix: MatrixId,
        groups: usize,
        out: BufferId,
    },
    /// `curve(gate) · up`, to an activation.
    Glu {
        gate: View,
        up: View,
        curve: Curve,
        out: BufferId,
    },
    /// Normalises each query and key head if asked, and rotates it. Queries go to `out`, keys and values to the
    /// row's slot of `state`. There may be no queries, or no keys and values.
    RopeStore {
        query: View,
        key: View,
        value: View,
        query_norm: Option<Norm>,
        key_norm: Option<Norm>,
        /// Set if each value head is normalised, with no gain.
        value_epsilon: Option<f32>,
        rope: RopeId,
        state: StateId,
        out: BufferId,
    },
    /// Grouped-query attention over `state` as stored, times `sigmoid(gate)` if there is one, to an activation.
    Attend {
        query: BufferId,
        state: StateId,
        sight: Sight,
        scale: f32,
        gate: Option<View>,
        out: BufferId,
    },
    Prepare(Prepare),
    Pool(Pooling),
    Sparse(Sparse),
    Streams(Streams),
    NGram(NGram),
    /// SiLU of a causal convolution of each channel, plus any bias. `kernel` holds each channel's taps, the oldest
    /// first.
    Convolve {
        input: View,
        kernel: VectorId,
        bias: Option<VectorId>,
        state: RecurrentId,
        out: BufferId,
    },
    /// A step of a recurrence over queries, keys and values side by side in `input`. A head's state decays by
    /// `exp(-exp(log_rate) · softplus(decay + bias))`, unless the rule says otherwise, and then follows the rule.
    Recur {
        input: BufferId,
        rule: Rule,
        decay: View,
        log_rates: VectorId,
        biases: VectorId,
        state: RecurrentId,
        out: BufferId,
    },
    /// Normalises each head, which is as long as the gain, and multiplies by the gate's opening, to an activation.
    GatedNorm {
        input: BufferId,
        gate: View,
        opening: Opening,
        norm: Norm,
        out: BufferId,
    },
    /// Multiplies by `silu(gate)` first, and normalises each run of `group` values, to an activation.
    GroupNorm {
        input: BufferId,
        gate: View,
        norm: Norm,
        group: usize,
        out: BufferId,
    },
    /// `max(input, 0)²`, to an activation.
    SquaredRelu {
        input: View,
        out: BufferId,
    },
    /// From an activation to a plain buffer.
    Experts(Experts),
    Rotate(Rotation),
    Gather(Gather),
    /// To some columns of another buffer.
    Copy {
        from: View,
        to: View,
    },
    /// Leaves a stream or an activation in the row's entry of the shelf, from column `offset`. Unless it is for
    /// `every_row`, it is in the head, and entries count the rows that want an output.
    Tap {
        from: BufferId,
        offset: usize,
        every_row: bool,
    },
    /// Fills a stream or an activation from the entry of the shelf that the row names.
    Feed {
        out: BufferId,
    },
    /// In each row that the host gives values, replaces a buffer with those from `offset` on.
    Given {
        offset: usize,
        out: BufferId,
    },
    Sum(Sum),
    /// Some rows of the pass side by side, as many as fill `out`, ending with the row's own. The first of a pass have
    /// too few before them, and get values that mean nothing.
    Join {
        input: BufferId,
        out: BufferId,
    },
    /// A convolution over the row and those before it in its block, the row itself first. A channel's tap is its own
    /// in `base`, which holds them as `[stage][tap][channel]`, plus its group's in `dynamic`, as `[tap][group]`.
    Blend {
        input: View,
        dynamic: View,
        base: VectorId,
        stage: usize,
        taps: usize,
        out: BufferId,
    },
}

impl Op {
    /// Whether it must run for rows that want no output, or beside them.
    pub(super) fn needs_every_row(&self) -> bool {
        match self {
            Self::RopeStore { .. } | Self::Attend { .. } | Self::Convolve { .. } | Self::Recur { .. } => true,
            Self::Feed { .. } | Self::Blend { .. } | Self::Pool(_) | Self::Sparse(_) | Self::NGram(_) => true,
            Self::Given { .. } | Self::Join { .. } => true,
            Self::Prepare(op) => op.turn.is_some() || matches!(op.out, Place::Notes(..)),
            Self::Experts(op) => matches!(op.gating, Gating::Hashed { .. }),
            Self::Tap { every_row, .. } => *every_row,
            _ => false,
        }
    }

    pub(super) fn operands(&mut self) -> Operands<'_> {
        match self {
            Self::Embed { stream: only, .. }
            | Self::Map { buffer: only, .. }
            | Self::Tap { from: only, .. }
            | Self::Gather(Gather::Slices(only))
            | Self::Given { out: only, .. }
            | Self::Feed { out: only } => (Vec::new(), vec![only]),
            Self::Matmul { input, out, .. }
            | Self::Join { input, out }
            | Self::Gather(Gather::Columns { from: input, to: out, .. })
            | Self::Rotate(Rotation { input, out, .. }) => (Vec::new(), vec![input, out]),
            Self::AddNorm { stream: input, delta: view, out, .. }
            | Self::Attend { query: input, gate: view, out, .. } => (view.iter_mut().collect(), vec![input, out]),
            Self::Grouped { input, out, .. } | Self::Convolve { input, out, .. } | Self::SquaredRelu { input, out } => {
                (vec![input], vec![out])
            }
            Self::Glu { gate: first, up: second, out, .. } | Self::Blend { input: first, dynamic: second, out, .. } => {
                (vec![first, second], vec![out])
            }
            Self::RopeStore { query, key, value, out, .. } => (vec![query, key, value], vec![out]),
            Self::Recur { input, rule: Rule::Delta { beta } | Rule::Kimi { beta, .. }, decay, out, .. } => {
                (vec![beta, decay], vec![input, out])
            }
            Self::Recur { input, decay: view, out, .. }
            | Self::GatedNorm { input, gate: view, out, .. }
            | Self::GroupNorm { input, gate: view, out, .. } => (vec![view], vec![input, out]),
            Self::Sandwich(Sandwich { stream, branches, outs, .. }) => {
                let outs = outs.iter_mut().map(|(out, _)| out);
                (branches.iter_mut().map(|(view, _)| view).collect(), [stream].into_iter().chain(outs).collect())
            }
            Self::Experts(Experts { input, scores, shared, shared_gate, out, .. }) => {
                ([scores].into_iter().chain(shared).chain(shared_gate).collect(), vec![input, out])
            }
            Self::Sum(Sum { input, delta, out, .. }) => ([input].into_iter().chain(delta).collect(), vec![out]),
            Self::Copy { from, to } => (vec![from, to], Vec::new()),
            Self::Prepare(op) => op.operands(),
            Self::Pool(_) => (Vec::new(), Vec::new()),
            Self::Sparse(op) => op.operands(),
            Self::Streams(op) => op.operands(),
            Self::NGram(op) => op.operands(),
        }
    }

    pub(super) fn views_mut(&mut self) -> Vec<&mut View> {
        self.operands().0
    }

    /// Every buffer that the op reads or writes.
    pub(super) fn buffers_mut(&mut self) -> Vec<&mut BufferId> {
        let (views, buffers) = self.operands();
        views.into_iter().map(|view| &mut view.buffer).chain(buffers).collect()
    }

    pub(super) fn matrices_mut(&mut self) -> Vec<&mut MatrixId> {
        match self {
            Self::Embed { table: only, .. } | Self::Matmul { matrix: only, .. } => vec![only],
            Self::Grouped { matrix, .. } => vec![matrix],
            Self::Experts(Experts { first, down, .. }) => vec![first, down],
            _ => Vec::new(),
        }
    }

    pub(super) fn buffers(&self) -> Vec<BufferId> {
        self.clone().buffers_mut().into_iter().map(|buffer| *buffer).collect()
    }
}
