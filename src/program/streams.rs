//! Hyper-connections: the residual is [`STREAMS`] streams side by side in one buffer. A sublayer takes a mix of them,
//! and its result is dealt back out.

use super::op::Operands;
use super::{BufferId, Norm, VectorId, View};

pub const STREAMS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Streams {
    /// Adds any `delta` to each stream, times `2 · sigmoid(gate / STREAMS)` if there are `gates`. It then normalises
    /// each, with gains of its own, to an activation.
    Inject {
        streams: BufferId,
        delta: Option<View>,
        gates: Option<View>,
        norm: Norm,
        out: BufferId,
    },
    /// `silu(input / STREAMS)`, to an activation.
    Squeeze {
        input: View,
        out: BufferId,
    },
    /// The mean of the streams in `input`, each value times the sigmoid of any gate.
    Average {
        input: BufferId,
        gates: Option<View>,
        out: BufferId,
    },
    /// Makes stream `j` into `Σᵢ mix[i][j] · streamᵢ + share[j] · delta`, or without `mixes` just adds any delta.
    /// It copies the streams to an activation.
    Remix {
        streams: BufferId,
        delta: Option<View>,
        mixes: Option<BufferId>,
        out: BufferId,
    },
    Collapse(Collapse),
}

/// Weighs the streams, and normalises their sum, to an activation.
///
/// A *logit* is one of `raw` over the root mean square of all streams, times a scale, plus a base. The first
/// [`STREAMS`] give the weights, as `sigmoid + floor`. With `mixes`, the next as many give the shares, as `2 · sigmoid`,
/// and the rest the mix: each row's softmax plus `floor`, whose columns and rows are then divided by their sums plus
/// `floor` by turns, the columns `rounds` times, first and last. The three kinds have a scale each.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Collapse {
    pub streams: BufferId,
    pub raw: View,
    pub scales: VectorId,
    pub bases: VectorId,
    pub floor: f32,
    pub rounds: usize,
    /// Receives the shares and then the mix, for a later [`Streams::Remix`].
    pub mixes: Option<BufferId>,
    /// Its epsilon serves for the root mean square too.
    pub norm: Norm,
    pub out: BufferId,
}

impl Collapse {
    /// The logits of one with mixes, and the width of the buffer for those.
    pub const LOGITS: usize = (2 + STREAMS) * STREAMS;
    pub const MIXES_WIDTH: usize = 32;
}

impl Streams {
    pub(super) fn operands(&mut self) -> Operands<'_> {
        match self {
            Self::Inject { streams, delta, gates, out, .. } => {
                (delta.iter_mut().chain(gates).collect(), vec![streams, out])
            }
            Self::Squeeze { input, out } => (vec![input], vec![out]),
            Self::Average { input, gates, out } => (gates.iter_mut().collect(), vec![input, out]),
            Self::Remix { streams, delta, mixes, out } => {
                (delta.iter_mut().collect(), [streams, out].into_iter().chain(mixes).collect())
            }
            Self::Collapse(Collapse { streams, raw, mixes, out, .. }) => {
                (vec![raw], [streams, out].into_iter().chain(mixes).collect())
            }
        }
    }
}
