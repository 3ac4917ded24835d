//! Recurrent state, which can be copied but not cut back, and how a draft tree passes through it.
//!
//! A sequence's first rows are *settled*: they are committed whatever is drawn, and advance their state. Its
//! other rows are drafts, which leave the state alone; the runner keeps their inputs for one pass. The sequence's next
//! pass starts by replaying the drafts that were accepted, so a round reads the state once, and writes it at most once.

use serde::{Deserialize, Serialize};

use super::{Batch, Sequence, VectorId, View};

/// One layer's state for one sequence. It starts as zeros, at position 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recurrent {
    /// The last `taps - 1` inputs of a convolution.
    History { channels: usize, taps: usize },
    /// A matrix of `value_dim` by `key_dim` for each value head.
    Matrices(DeltaShape),
    /// The same under [`Rule::Kimi`], whose drafts have more to keep.
    KimiMatrices(DeltaShape),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaShape {
    pub key_heads: usize,
    /// A multiple of the key heads. Neighbours share one.
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

/// How a step changes a head's matrix `S`, once that has decayed, and what it answers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    /// `S += sigmoid(beta) · (v - Sk)kᵀ`, and `Sq / √key_dim`, with `q` and `k` of unit length. A row holds its
    /// queries, its keys and its values.
    Delta { beta: View },
    /// The same, for heads that each have their own keys. Each dimension of a key has a decay and a bias, and its
    /// part of the state decays by `exp(floor · sigmoid(exp(log_rate) · (decay + bias)))`.
    Kimi { beta: View, floor: f32 },
    /// `S += softplus(decay + bias) · vkᵀ`, and `Sq + skip · v`. A row holds its values, its keys and its queries.
    Mamba { skips: VectorId },
}

impl DeltaShape {
    /// The width of a row's keys, and of its queries.
    pub fn keys(self) -> usize {
        self.key_heads * self.key_dim
    }

    pub fn values(self) -> usize {
        self.value_heads * self.value_dim
    }

    /// The width of queries, keys and values side by side.
    pub fn channels(self) -> usize {
        2 * self.keys() + self.values()
    }
}

impl Recurrent {
    /// How many numbers it holds.
    pub fn size(self) -> usize {
        match self {
            Self::History { channels, taps } => channels * (taps - 1),
            Self::Matrices(shape) | Self::KimiMatrices(shape) => shape.values() * shape.key_dim,
        }
    }

    pub fn shape(self) -> DeltaShape {
        let (Self::Matrices(shape) | Self::KimiMatrices(shape)) = self else {
            unreachable!("the builder gives a recurrence matrices")
        };
        shape
    }
}

/// A sequence's use of recurrent state in one pass.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Recurrence {
    /// Which of the runner's states is the sequence's.
    pub home: usize,
    /// The drafts to commit first, by their numbers in the pass just before this one.
    pub replay: Vec<usize>,
    /// How many of its rows are settled. They form a chain, and every draft descends from the last.
    pub settled: usize,
    /// The number of its first draft. A pass counts its drafts over all sequences.
    pub first_draft: usize,
}

/// One draft's update, between two *levels*: copies of the state, of which level 0 is the settled one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub row: usize,
    pub from: usize,
    pub to: usize,
}

impl Batch {
    /// Sets the [`Recurrence`] of the sequence pushed last, and returns the number of its first draft. Without this,
    /// a sequence is at home 0 and all of its rows are settled.
    pub fn recur(&mut self, home: usize, replay: Vec<usize>, settled: usize) -> usize {
        let (sequence, earlier) = self.sequences.split_last_mut().expect("a sequence was pushed");
        let first_draft = earlier.iter().map(|sequence| sequence.drafts().len()).sum();
        sequence.recurrence = Recurrence { home, replay, settled, first_draft };
        first_draft
    }

    /// An order for a sequence's drafts that needs few levels. A node's largest subtree goes last and reuses the
    /// node's level, so a chain needs one level, and any tree of `n` drafts at most `1 + log₂ n`.
    pub fn walk(&self, sequence: &Sequence) -> Vec<Step> {
        let drafts = sequence.drafts();
        let mut sizes = vec![1; drafts.len()];
        // The last entry is for the children of the settled state.
        let mut children: Vec<Vec<usize>> = vec![Vec::new(); drafts.len() + 1];
        for (draft, row) in self.rows[drafts.clone()].iter().enumerate().rev() {
            let parent = row.parent.and_then(|parent| parent.checked_sub(drafts.start));
            children[parent.unwrap_or(drafts.len())].push(draft);
            parent.inspect(|&parent| sizes[parent] += sizes[draft]);
        }
        let mut steps = Vec::with_capacity(drafts.len());
        let mut pending: Vec<(usize, usize, usize)> =
            children[drafts.len()].iter().map(|&draft| (draft, 0, 1)).collect();
        while let Some((draft, from, to)) = pending.pop() {
            steps.push(Step { row: drafts.start + draft, from, to });
            children[draft].sort_by_key(|&child| std::cmp::Reverse(sizes[child]));
            pending.extend(children[draft].iter().enumerate().map(|(order, &child)| (child, to, to + order.min(1))));
        }
        steps
    }
}

impl Sequence {
    /// The rows that are not settled.
    pub fn drafts(&self) -> std::ops::Range<usize> {
        self.rows.start + self.recurrence.settled..self.rows.end
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use crate::program::{Batch, MAX_DETOUR, Node};
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn each_draft_steps_once_from_its_parent_s_state(picks in prop::collection::vec(any::<usize>(), 0..200), settled in 0..2usize) {
            let (mut nodes, mut depths) = (Node::chain(&[0]), vec![0]);
            for pick in picks {
                let parent = Some(pick % nodes.len()).filter(|&parent| depths[parent] < MAX_DETOUR).unwrap_or(0);
                nodes.push(Node { token: 0, parent: Some(parent), output: None });
                depths.push(depths[parent] + 1);
            }
            let mut batch = Batch::default();
            batch.push(&[0], 0, &Node::chain(&[0; 3]), 0);
            batch.recur(0, Vec::new(), 1);
            batch.push(&[1, 2, 3, 4], 0, &nodes, 0);
            prop_assert_eq!(batch.recur(1, Vec::new(), settled), 2);

            let sequence = &batch.sequences[1];
            let mut levels = [None; 16];
            levels[0] = (settled == 1).then_some(sequence.rows.start);
            let mut rows = Vec::new();
            for step in batch.walk(sequence) {
                prop_assert_eq!(levels[step.from], batch.rows[step.row].parent);
                prop_assert!((1..=1 + nodes.len().ilog2() as usize).contains(&step.to));
                levels[step.to] = Some(step.row);
                rows.push(step.row);
            }
            rows.sort_unstable();
            prop_assert_eq!(rows, sequence.drafts().collect::<Vec<_>>());
        }
    }
}
