//! *Notes* are paged state other than keys and values: a few bf16 values that each row leaves in its slot for later
//! rows. Trees, the prefix cache and snapshots move them with the slot, so no op that uses them has a rollback.
//!
//! A *pool* sums up one aligned group of positions. It is spread over the slots of the *next* group, a slice in each,
//! and each of those rows computes it anew. So pools take no more room than their own, and still a slot depends on
//! nothing but its row's history. The last few pools of a row are not yet whole in its pages, or lie along its detour:
//! it computes these too, and keeps them for the pass.

use std::ops::Range;

use super::op::Operands;
use super::{BufferId, MAX_DETOUR, Norm, PAGE_SLOTS, RopeId, Row, Store, VectorId, View};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NotesId(pub usize);

/// One layer of notes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Notes {
    /// A multiple of 32. A pool's is a power of two.
    pub width: usize,
    /// The positions of a pool, a power of two; or one, where each row has a note of its own.
    pub group: usize,
    /// Set if no row reads this far back, so that older pages can be given up.
    pub window: Option<usize>,
}

impl Notes {
    pub const LONGEST_GROUP: usize = 256;
    /// Of a pool, and of a note that is attended to.
    pub const WIDEST_KEY: usize = 512;
    /// A slice is moved in pieces of so many values.
    const PIECE: usize = 8;

    pub fn store(&self) -> Store {
        if self.window.is_some() { Store::Windows } else { Store::Pages }
    }

    /// The values in a slot. A pool ends in the page in which it starts, so a long group's last slots hold nothing.
    pub fn slice(&self) -> usize {
        (self.width / self.group.min(PAGE_SLOTS)).max(Self::PIECE)
    }

    pub fn page_bytes(&self) -> usize {
        PAGE_SLOTS * self.slice() * size_of::<half::bf16>()
    }

    /// The pools that a row computes. It finds all earlier ones in its pages.
    pub fn recent(&self, row: &Row) -> Range<usize> {
        (row.direct().saturating_sub(1) / self.group).saturating_sub(1)..(row.position as usize + 1) / self.group
    }

    /// The most that those can be.
    pub fn most_recent(&self) -> usize {
        if self.group == 1 { 0 } else { (MAX_DETOUR + 1).div_ceil(self.group) + 1 }
    }

    /// Room for those of a pass.
    pub fn recent_bytes(&self, rows: usize) -> usize {
        rows * self.most_recent() * self.width * size_of::<half::bf16>()
    }
}

/// Normalises each head of `input` and then turns it, where asked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prepare {
    pub input: View,
    pub head_dim: usize,
    pub norm: Option<HeadNorm>,
    pub turn: Option<Turn>,
    pub out: Place,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HeadNorm {
    /// As long as a head.
    pub gain: Option<VectorId>,
    /// With one, it is a layer norm: the head's mean is taken off first.
    pub bias: Option<VectorId>,
    pub epsilon: f32,
}

impl From<Norm> for HeadNorm {
    fn from(Norm { gain, epsilon }: Norm) -> Self {
        Self { gain: Some(gain), bias: None, epsilon }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Turn {
    pub rope: RopeId,
    pub pairs: Pairs,
}

/// Which dimensions of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairs {
    /// As the rope says.
    Apart,
    /// Neighbours, at the end of the head.
    Trailing,
    /// The same, by the opposite angle.
    TrailingBack,
}

impl Pairs {
    /// The two dimensions of a head's `pair`, of so many `pairs`, in the order in which the angle turns them.
    pub fn of(self, pair: usize, pairs: usize, reach: usize, head_dim: usize) -> [usize; 2] {
        let trailing = head_dim - 2 * (pairs - pair);
        match self {
            Self::Apart => [pair, pair + reach],
            Self::Trailing => [trailing, trailing + 1],
            Self::TrailingBack => [trailing + 1, trailing],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Buffer(BufferId),
    /// The row's note, from this column on.
    Notes(NotesId, usize),
}

/// Makes the pools of `pooled` from the notes of their positions, normalised, and turned as at the first of those.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pooling {
    pub raw: NotesId,
    pub pooled: NotesId,
    /// Without these, a pool is the mean. With them, a note holds values and then as many scores, and each channel is
    /// weighed by the softmax of its scores plus these, which lie as `[position in the group][score]`.
    pub biases: Option<VectorId>,
    /// Whether a note has two values for each channel. The first then counts toward the next group's pool.
    pub overlaps: bool,
    pub norm: Option<Norm>,
    pub turn: Option<Turn>,
}

impl Pooling {
    /// How far back a row reads the raw notes.
    pub fn reach(group: usize, overlaps: bool) -> usize {
        MAX_DETOUR + (2 + usize::from(overlaps)) * group
    }

    /// The positions of a pool, each with the first column of its values.
    pub fn members(
        &self,
        Notes { width, group, .. }: Notes,
        pool: usize,
    ) -> impl Iterator<Item = (usize, usize)> + Clone {
        let own = if self.overlaps { width } else { 0 };
        let first = pool.saturating_sub(self.overlaps.into()) * group;
        (first..(pool + 1) * group).map(move |position| (position, if position / group == pool { own } else { 0 }))
    }
}

impl Prepare {
    pub(super) fn operands(&mut self) -> Operands<'_> {
        (vec![&mut self.input], if let Place::Buffer(out) = &mut self.out { vec![out] } else { Vec::new() })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::program::{Batch, Node};
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_row_finds_or_computes_every_pool_that_it_sees_or_stores(
            power in 1..8u32,
            committed in 0..700usize,
            detour in 0..=MAX_DETOUR,
        ) {
            let notes = Notes { width: 64, group: 1 << power, window: None };
            let mut nodes = Node::chain(&vec![0; 2 + detour]);
            nodes.get_mut(2).into_iter().for_each(|node| node.parent = Some(0));
            let mut batch = Batch::default();
            batch.push(&[0; 12], committed, &nodes, 0);
            let row = batch.rows.last().unwrap();
            let (recent, position) = (notes.recent(row), row.position as usize);
            prop_assert!(recent.len() <= notes.most_recent());
            prop_assert!(recent.start == 0 || (recent.start + 1) * notes.group < row.direct());
            prop_assert!(position < notes.group || recent.contains(&(position / notes.group - 1)));
            prop_assert!(position - recent.start.saturating_sub(1) * notes.group < Pooling::reach(notes.group, true));
            prop_assert!(position - recent.start * notes.group < Pooling::reach(notes.group, false));
        }
    }
}
