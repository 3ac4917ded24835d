//! Attention over a list of keys that each row makes for itself.

use super::op::Operands;
use super::{BufferId, NotesId, Program, Sight, StateId, VectorId, View};

/// Grouped-query attention, times `sigmoid(gate)` if there is one, to an activation.
///
/// With `pools`, a row attends to the `keys` in its `sight`, and then to the pools that its `index` chooses, or to all.
/// Without, an `index` chooses groups of `keys`, and those after the last whole group follow. A list is in the order of
/// the text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sparse {
    pub query: BufferId,
    pub keys: Keys,
    /// The rows of a block share one, whose window counts back from their end.
    pub sight: Sight,
    /// Each is both a key and a value.
    pub pools: Option<NotesId>,
    pub index: Option<Index>,
    /// For each head, the score of one more key, whose value is zero.
    pub sinks: Option<VectorId>,
    pub scale: f32,
    pub gate: Option<View>,
    pub out: BufferId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keys {
    Paged(StateId),
    /// One note a position is every head's key and value.
    Latent(NotesId),
}

/// Scores each whole group up to the row's own as `Σ weight · max(query · key, 0)` over some heads, and chooses the
/// `most` that score highest. Ties go to the earlier group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Index {
    pub queries: BufferId,
    /// One for each head, or all 1.
    pub weights: Option<View>,
    /// A pool for each group.
    pub keys: NotesId,
    pub most: usize,
}

impl Index {
    pub const MOST_HEADS: usize = 64;
    /// Of a key.
    pub const WIDEST: usize = 128;
}

/// How long a row's list is, which its position decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listing {
    pub group: usize,
    /// Of groups.
    pub most: usize,
    /// Whether it lists their pools, or else their positions.
    pub of_pools: bool,
}

impl Listing {
    pub fn len(self, position: usize) -> usize {
        let chosen = ((position + 1) / self.group).min(self.most);
        if self.of_pools { chosen } else { chosen * self.group + (position + 1) % self.group }
    }

    /// The longest in a sequence of so many slots.
    pub fn longest(self, slots: usize) -> usize {
        let chosen = (slots / self.group).min(self.most);
        if self.of_pools { chosen } else { (chosen + 1) * self.group }
    }

    /// Whether the row has more groups than it may take.
    pub fn must_choose(self, position: usize) -> bool {
        (position + 1) / self.group > self.most
    }
}

impl Sparse {
    /// None if the row's sight is all that it attends to.
    pub fn listing(&self, program: &Program) -> Option<Listing> {
        let group = program.notes[self.pools.or(self.index.map(|index| index.keys))?.0].group;
        let most = self.index.map_or(i32::MAX as usize, |index| index.most);
        Some(Listing { group, most, of_pools: self.pools.is_some() })
    }

    /// The key heads, and their width.
    pub fn heads(&self, program: &Program) -> (usize, usize) {
        match self.keys {
            Keys::Paged(state) => (program.states[state.0].heads, program.states[state.0].head_dim),
            Keys::Latent(notes) => (1, program.notes[notes.0].width),
        }
    }

    /// The positions in sight, for a row whose block ends before `horizon`.
    pub fn seen(&self, position: usize, horizon: usize) -> std::ops::Range<usize> {
        self.sight.range(if self.sight.ahead { horizon - 1 } else { position }, horizon)
    }

    pub(super) fn operands(&mut self) -> Operands<'_> {
        let (mut views, mut buffers) = (Vec::from_iter(&mut self.gate), vec![&mut self.query, &mut self.out]);
        if let Some(Index { queries, weights, .. }) = &mut self.index {
            views.extend(weights);
            buffers.push(queries);
        }
        (views, buffers)
    }
}
