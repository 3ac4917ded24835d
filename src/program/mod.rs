//! A model as data: the op set, the batch of rows, kinds of state, and the passes that rewrite a program. Nothing here
//! knows a device.
//!
//! A family describes its forward pass to a [`Builder`]. [`Program::compile`] rewrites the result for the weights at
//! hand, a backend loads it, and the engine drives the resulting [`Runner`] with one [`Batch`] a pass.

mod attached;
mod bases;
mod batch;
mod builder;
mod experts;
mod held;
mod matrices;
mod ngrams;
mod notes;
mod op;
mod paged;
mod pages;
mod passes;
mod pictures;
mod recurrence;
pub mod reference;
mod rotation;
mod runner;
mod sandwich;
mod sharing;
mod sparse;
mod streams;
mod vectors;
mod windows;

use anyhow::Result;

pub use attached::Loan;
pub use bases::{Basis, ExpertBases};
pub use batch::{Batch, MAX_DETOUR, Node, Output, PAGE_SLOTS, PageId, Relocation, Residence, Row, Sequence, address};
pub use builder::{
    Addition, AttentionSpec, Braid, Builder, ExpertsSpec, KimiSpec, LatentSpec, PoolSpec, Stream, WeighingSpec,
};
pub use experts::{Experts, Gating};
pub use held::Held;
pub use matrices::{Cut, MatrixSpec, Part, Slicing};
pub use ngrams::{LONGEST_NGRAM, NGram, Table, TableSpec};
pub use notes::{HeadNorm, Notes, NotesId, Pairs, Place, Pooling, Prepare, Turn};
pub use op::{BufferId, Curve, Map, MatrixId, Norm, Op, Opening, RecurrentId, RopeId, Sight, StateId, VectorId, View};
pub use paged::{KvState, KvType, Store};
pub use pages::{PagePool, copy_slots};
pub use pictures::{Axis, Bend, Encoder, Picture, Pixels, Spot, Sum};
pub use recurrence::{DeltaShape, Recurrence, Recurrent, Rule, Step};
pub use rotation::Rotation;
pub use runner::{Capacity, Holding, Outcome, Runner};
pub use sandwich::Sandwich;
pub use sharing::{Gather, Rank, Summation, Traffic};
pub use sparse::{Index, Keys, Listing, Sparse};
pub use streams::{Collapse, STREAMS, Streams};
pub use vectors::{Source, VectorSpec};
pub use windows::Windows;

use crate::checkpoint::Weights;

#[derive(Clone, Debug, Default)]
pub struct Program {
    pub buffers: Vec<Buffer>,
    pub matrices: Vec<MatrixSpec>,
    pub vectors: Vec<VectorSpec>,
    pub ropes: Vec<Rope>,
    pub states: Vec<KvState>,
    /// Set for a drafter whose `states` and `ropes` are its target's. It reads those, and stores nothing.
    pub borrows_states: bool,
    pub notes: Vec<Notes>,
    pub recurrents: Vec<Recurrent>,
    /// Of n-grams.
    pub table: Option<TableSpec>,
    /// Gains whose values tell whether the checkpoint stores all gains as they are, or less one.
    pub witnesses: Vec<VectorId>,
    /// Runs in place of the body and the head over a batch of context rows, which only leave state.
    pub context: Vec<Op>,
    /// Runs over every row.
    pub body: Vec<Op>,
    /// Between body and head, the rows that want an output are copied, in order, from the first buffer of each pair
    /// to the second. These buffers are never projections.
    pub carried: Vec<(BufferId, BufferId)>,
    /// Runs over the rows that want an output. It touches no state.
    pub head: Vec<Op>,
    /// The projection that holds the logits after the head.
    pub logits: BufferId,
    /// Set if the head's matmul leaves only this rank's part of them, in another.
    pub own_logits: Option<BufferId>,
    /// A projection of the head that the host may read. A tower's is its logits.
    pub readout: Option<BufferId>,
    /// Before compiling, where each layer's output can be tapped: after how many ops of the body, and in which buffer.
    pub layer_outputs: Vec<(usize, BufferId)>,
    /// Set if each of those is several streams: the same for the state that an MTP head takes.
    pub last_state: Option<(usize, BufferId)>,
    /// Whose share of a model it is.
    pub rank: Rank,
}

/// Scratch space of `width` values a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    pub width: usize,
    pub role: Role,
}

/// What a buffer is for, from which a backend chooses how to store it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A residual stream, always kept in f32.
    Stream,
    /// The output of a matmul, which may be left as K slices for its reader to add in order.
    Projection,
    /// The input of a matmul, which may be rounded to 16 bits.
    Activation,
    /// Rotated queries, which may be rounded to 16 bits.
    Query,
    /// Any other value that one op leaves for the next, kept in f32.
    Plain,
}

/// Rotary positions: dimension `j` of a head, if it has a frequency, pairs with `j + reach`. The rest pass through.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub frequencies: Vec<f32>,
    pub reach: usize,
    /// What each of the first frequencies turns by. The rest turn by time.
    pub axes: Vec<Axis>,
}

impl Rope {
    /// Turns the first dimensions of a head.
    pub fn leading(frequencies: Vec<f32>) -> Self {
        Self { reach: frequencies.len(), frequencies, axes: Vec::new() }
    }

    /// The sine and cosine of each pair's angle. `libm` gives the same bits on every platform.
    pub fn turns(&self, spot: Spot) -> impl Iterator<Item = (f32, f32)> {
        let axes = self.axes.iter().chain(std::iter::repeat(&Axis::Time));
        self.frequencies.iter().zip(axes).map(move |(rate, &axis)| libm::sincosf(spot[axis as usize] as f32 * rate))
    }
}

impl Program {
    pub fn vocabulary(&self) -> usize {
        self.buffers[self.logits.0].width
    }

    /// What the head's matmul writes.
    pub fn head_output(&self) -> BufferId {
        self.own_logits.unwrap_or(self.logits)
    }

    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.context.iter().chain(&self.body).chain(&self.head)
    }

    /// The matrices that come from the program's own checkpoint.
    pub fn own_matrices(&self) -> impl Iterator<Item = &MatrixSpec> {
        self.matrices.iter().filter(|matrix| matrix.loan.is_none())
    }

    /// The bytes of one sequence's recurrent state, over all layers.
    pub fn recurrent_bytes(&self) -> usize {
        self.recurrents.iter().map(|recurrent| recurrent.size() * size_of::<f32>()).sum()
    }

    /// Whether a sequence has state that cannot be cut back, and so resumes only from a snapshot of its home.
    pub fn needs_snapshots(&self) -> bool {
        !self.recurrents.is_empty() || self.window().is_some()
    }

    /// The bytes of that state.
    pub fn home_bytes(&self) -> usize {
        self.recurrent_bytes() + self.window_pages(1, 0) * self.page_bytes_in(Store::Windows)
    }

    /// The packed size of the weights on the device. This checks every matrix's name and shape without reading it.
    pub fn weight_bytes(&self, weights: &dyn Weights) -> Result<usize> {
        let (mut bytes, mut largest_expert) = (self.vectors.iter().map(|vector| 4 * vector.len).sum::<usize>(), 0);
        for (matrix, held) in self.matrices.iter().zip(self.held(weights)?).filter(|(matrix, _)| matrix.loan.is_none())
        {
            let own = matrix.format(weights)?.bytes(held.map_or(matrix.shape(), |held| held.shape(matrix.shape())));
            (bytes, largest_expert) = (bytes + own, largest_expert.max(held.map_or(0, |held| own / held.experts)));
        }
        Ok(bytes + Held::IN_TRANSIT * largest_expert)
    }

    /// The same for those that stay in the host's memory.
    pub fn table_bytes(&self, weights: &dyn Weights) -> Result<usize> {
        self.table.as_ref().map_or(Ok(0), |table| table.resident_bytes(weights))
    }

    /// The bytes of weights that a pass of one row reads, which leaves out an embedding table and most experts.
    pub fn pass_bytes(&self, weights: &dyn Weights) -> Result<usize> {
        let bytes = |id: MatrixId| self.matrices[id.0].bytes(weights);
        let read = self.ops().map(|op| match op {
            Op::Matmul { matrix, .. } | Op::Grouped { matrix, .. } => bytes(*matrix),
            Op::Experts(op) => Ok((bytes(op.first)? + bytes(op.down)?) / op.count() * op.chosen),
            _ => Ok(0),
        });
        read.sum()
    }
}

/// A tensor named twice, as a tied head is, is loaded once.
fn intern<T: PartialEq>(known: &mut Vec<T>, spec: T) -> usize {
    known.iter().position(|other| *other == spec).unwrap_or_else(|| {
        known.push(spec);
        known.len() - 1
    })
}
