//! The rows of one pass, and where each finds its history.
//!
//! A sequence's paged state is an array of *slots*, [`PAGE_SLOTS`] to a page. A committed token's slot is its
//! position. The nodes of a draft tree take the slots that follow, in node order, so a node off the first branch sits
//! further on than its position and reaches its nearest ancestors through a *detour*. Once a path is accepted,
//! [`Relocation`]s move it into place.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Picture, Recurrence};
use crate::sampling::{Sampling, Steering};

pub const PAGE_SLOTS: usize = 64;
/// The longest detour that a backend must follow. A tree's first branch has none, so it may be of any length.
pub const MAX_DETOUR: usize = 16;

pub type PageId = u32;

/// Where a sequence's slot lies among the slots of all pages.
pub fn address(pages: &[PageId], slot: usize) -> usize {
    pages[slot / PAGE_SLOTS] as usize * PAGE_SLOTS + slot % PAGE_SLOTS
}

/// A copy of one slot's state in every layer, between two [`address`]es.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Relocation {
    pub from: usize,
    pub to: usize,
}

/// What comes back from a row. Draws are made at the position after the row's own.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Output {
    Draw(Sampling),
    Rank(Sampling),
    /// For tests and checks; serving never copies logits to the host.
    Logits,
}

/// A token that follows a sequence's committed ones.
#[derive(Clone, Copy, Debug)]
pub struct Node {
    pub token: u32,
    /// An earlier node, or none for the node that directly follows the committed tokens.
    pub parent: Option<usize>,
    pub output: Option<Output>,
}

impl Node {
    /// Each token as the child of the one before it, with no outputs.
    pub fn chain(tokens: &[u32]) -> Vec<Self> {
        tokens.iter().enumerate().map(|(at, &token)| Self { token, parent: at.checked_sub(1), output: None }).collect()
    }
}

/// One token at one position.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    pub sequence: usize,
    /// The row of the position before, if that is in this pass.
    pub parent: Option<usize>,
    pub token: u32,
    /// Counted from the sequence's first slot, which holds position `origin` of its text.
    pub position: u32,
    pub origin: u32,
    /// The position after the last of its block. Only a drafter's blocks have more than one row.
    pub horizon: u32,
    /// The entry of the shelf that a drafter's row reads.
    pub feed: u32,
    /// Which of the batch's given rows it takes, if it is an image's.
    pub given: Option<u32>,
    /// How many positions its token lies past its own, for a drafter that takes every step from one.
    pub lead: u32,
    /// Where the row stores its own state.
    pub slot: u32,
    /// The slots of the row's last positions, its own included. Every earlier position is in the slot of its number.
    pub detour: Vec<u32>,
    pub output: Option<Output>,
    /// For a row that draws or ranks under a mask or penalties, or whose draw is scored. Only rank 0 needs it.
    #[serde(skip)]
    pub steering: Option<Steering>,
}

impl Row {
    /// Its position in its text.
    pub fn absolute(&self) -> u32 {
        self.origin + self.position
    }

    /// The position of the token that it draws.
    pub fn next_position(&self) -> u32 {
        self.absolute() + self.lead + 1
    }

    /// How many leading positions are in their own slots.
    pub fn direct(&self) -> usize {
        self.position as usize + 1 - self.detour.len()
    }

    /// The slot in which it finds one of its positions, or one of its block's.
    pub fn slot_of(&self, position: usize) -> usize {
        let step = position.checked_sub(self.direct()).and_then(|step| self.detour.get(step));
        step.map_or(position, |&slot| slot as usize)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sequence {
    /// Enough for every slot that its rows read or write.
    pub pages: Vec<PageId>,
    /// Its rows are neighbours, in consecutive slots.
    pub rows: Range<usize>,
    pub recurrence: Recurrence,
    /// The last few tokens before its rows, for a model with n-grams.
    pub preceding: Vec<u32>,
    /// All of its own, in order.
    pub pictures: Vec<Picture>,
}

/// Where a sequence's committed state is, between two passes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Residence<'a> {
    pub pages: &'a [PageId],
    pub home: usize,
    /// The drafts that its home has yet to take in.
    pub replay: &'a [usize],
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    pub sequences: Vec<Sequence>,
    pub rows: Vec<Row>,
    /// Whether the rows are for the program's context. They then want no output.
    pub context: bool,
    /// The entry of the shelf at which the pass's taps start.
    pub shelf_at: usize,
    /// The values of the rows of images, one after another.
    pub given: Vec<f32>,
}

impl Batch {
    /// Adds a sequence with `committed` tokens and a tree of `nodes` after them. The first `computed` nodes were rows
    /// of earlier passes; the rest become rows of this one.
    pub fn push(&mut self, pages: &[PageId], committed: usize, nodes: &[Node], computed: usize) {
        let (sequence, first) = (self.sequences.len(), self.rows.len());
        let mut rows: Vec<Row> = Vec::with_capacity(nodes.len());
        for (index, node) in nodes.iter().enumerate() {
            let slot = (committed + index) as u32;
            let (position, mut detour) = match node.parent {
                Some(parent) => (rows[parent].position + 1, rows[parent].detour.clone()),
                None => (committed as u32, Vec::new()),
            };
            if slot != position {
                detour.push(slot);
            }
            assert!(detour.len() <= MAX_DETOUR, "a side branch is too long");
            let parent = node.parent.and_then(|parent| Some(first + parent.checked_sub(computed)?));
            let Node { token, output, .. } = *node;
            let (origin, horizon, feed) = (0, position + 1, 0);
            rows.push(Row {
                sequence,
                parent,
                token,
                position,
                origin,
                horizon,
                feed,
                given: None,
                lead: 0,
                slot,
                detour,
                output,
                steering: None,
            });
        }
        self.rows.extend(rows.drain(computed..));
        let pages = pages[..(committed + nodes.len()).div_ceil(PAGE_SLOTS)].to_vec();
        let recurrence = Recurrence { settled: self.rows.len() - first, ..Recurrence::default() };
        let (preceding, pictures) = Default::default();
        self.sequences.push(Sequence { pages, rows: first..self.rows.len(), recurrence, preceding, pictures });
    }

    /// How many slots come before a sequence's rows.
    pub fn first_slot(&self, sequence: &Sequence) -> usize {
        self.rows[sequence.rows.start].slot as usize
    }

    /// The [`address`] at which a row finds one of its positions.
    pub fn address_of(&self, row: usize, position: usize) -> usize {
        let row = &self.rows[row];
        address(&self.sequences[row.sequence].pages, row.slot_of(position))
    }

    /// The rows that want an output, with their indices.
    pub fn outputs(&self) -> impl Iterator<Item = (usize, Output)> {
        self.rows.iter().enumerate().filter_map(|(index, row)| Some((index, row.output?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn side_branches_reach_their_ancestors_by_detours() {
        let nodes =
            [None, Some(0), Some(1), Some(0), Some(3), Some(1)].map(|parent| Node { token: 0, parent, output: None });
        let mut batch = Batch::default();
        batch.push(&[9, 4, 7], 62, &nodes, 1);
        let rows: Vec<_> = batch.rows.iter().map(|row| (row.position, row.slot, row.detour.clone())).collect();
        let expected =
            [(63, 63, vec![]), (64, 64, vec![]), (63, 65, vec![65]), (64, 66, vec![65, 66]), (64, 67, vec![67])];
        assert_eq!(rows, expected);
        assert_eq!(batch.sequences[0].pages, [9, 4]);
        assert_eq!(address(&batch.sequences[0].pages, 65), 4 * 64 + 1);
    }
}
