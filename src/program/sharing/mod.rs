//! One model on several devices: the passes that turn a program into one *rank's* share of it.
//!
//! Every rank holds the whole residual stream, and its own heads, MLP columns, experts and part of the vocabulary.
//! [`exchanges`] finds where ranks must gather what the others have, and [`narrowing`] then drops all that this rank
//! need not compute. Ranks only ever copy values to each other, and a sum is cut only where one device cuts it too, so
//! the count of ranks changes no bit.

mod exchanges;
mod narrowing;
mod runs;

use std::ops::Range;

use anyhow::{Result, ensure};

use super::{BufferId, Op, Program};
use crate::checkpoint::Weights;

/// One of the devices that share a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank {
    pub index: usize,
    pub count: usize,
}

impl Default for Rank {
    fn default() -> Self {
        Self { index: 0, count: 1 }
    }
}

impl Rank {
    pub const MOST: usize = 8;

    pub fn is_alone(self) -> bool {
        self.count == 1
    }

    /// Its own of so many things, which are dealt out as evenly as they can be. No rank has more than rank 0.
    pub fn part(self, things: usize) -> Range<usize> {
        (things * self.index).div_ceil(self.count)..(things * (self.index + 1)).div_ceil(self.count)
    }

    /// The same for key heads. With fewer than there are ranks, several have each.
    fn key_heads(self, all: usize) -> Range<usize> {
        let first = self.index * all / self.count;
        if all < self.count { first..first + 1 } else { self.part(all) }
    }

    /// The columns of a layer's heads that stay together on one rank.
    fn head_unit(self, width: usize, key_heads: usize) -> usize {
        width / key_heads.max(self.count)
    }
}

/// Leaves every rank with the whole of a value of which each has made a part.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gather {
    /// A rank has in `from` the columns of `to` between its own bound and the next.
    Columns { from: BufferId, to: BufferId, bounds: Vec<usize> },
    /// A projection whose matmul has just left this rank's slices of K. Its reader adds all of them, in order.
    Slices(BufferId),
}

/// How a backend sums a whole matrix's products.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summation {
    /// The input at which each slice of K starts, and then the count of inputs.
    pub cuts: Vec<usize>,
    /// The most slices that a matmul can be made to leave apart, for any count of rows.
    pub most_apart: usize,
}

impl Summation {
    pub fn unbroken(inputs: usize) -> Self {
        Self { cuts: vec![0, inputs], most_apart: 0 }
    }
}

/// What a rank sends to each of the others in a pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub gathers: usize,
    /// For each row, and beside that for each row that wants an output.
    pub row_bytes: usize,
    pub output_bytes: usize,
}

/// Gives the [`Summation`] of each matrix of a program that is compiled but for the sharing of its buffers.
pub type Summations<'a> = &'a dyn Fn(&Program) -> Result<Vec<Summation>>;

impl Program {
    /// Fails, with the counts that would work, unless so many ranks can share it.
    pub fn check_ranks(&self, count: usize) -> Result<()> {
        self.check_division(count).map_err(|reason| {
            let working = (1..=Rank::MOST).filter(|&count| self.check_division(count).is_ok());
            let working = Vec::from_iter(working.map(|count| count.to_string())).join(" or ");
            anyhow::anyhow!("{count} ranks cannot share {reason}. This model works with --tp {working}")
        })
    }

    fn check_division(&self, count: usize) -> Result<()> {
        let heads = |heads: usize, key_heads: usize| {
            let divide = key_heads >= count || count.is_multiple_of(key_heads) && heads.is_multiple_of(count);
            ensure!(divide, "a layer of {heads} heads and {key_heads} key heads");
            Ok(())
        };
        let groups = |groups: usize| {
            ensure!(groups >= count, "a layer whose heads form {groups} groups");
            Ok(())
        };
        let width = |buffer: BufferId| self.buffers[buffer.0].width;
        self.ops().try_for_each(|op| match *op {
            Op::Attend { query, state, .. } => {
                heads(width(query) / self.states[state.0].head_dim, self.states[state.0].heads)
            }
            Op::Sparse(op) => heads(width(op.query) / op.heads(self).1, op.heads(self).0),
            Op::Recur { state, .. } => {
                let shape = self.recurrents[state.0].shape();
                heads(shape.value_heads, shape.key_heads)
            }
            Op::Grouped { groups: all, .. } => groups(all),
            Op::GroupNorm { group, out, .. } => groups(width(out) / group),
            Op::Experts(op) => {
                ensure!(op.count() >= count, "a layer of {} experts", op.count());
                Ok(())
            }
            _ => Ok(()),
        })
    }

    /// As [`Self::compile`], for one rank. A drafter must have borrowed from its whole target.
    pub fn compile_share(self, weights: &dyn Weights, rank: Rank, summations: Summations) -> Result<Self> {
        let mut program = self.joined(weights)?;
        if !rank.is_alone() {
            program.check_ranks(rank.count)?;
            program.rank = rank;
            program.add_exchanges(&summations(&program)?, weights)?;
            program.narrow();
        }
        Ok(program.finished())
    }

    /// Of a compiled share, on a device that sends every value as f32.
    pub fn traffic(&self) -> Traffic {
        let mut traffic = Traffic::default();
        for (ops, bytes) in [(&self.body, &mut traffic.row_bytes), (&self.head, &mut traffic.output_bytes)] {
            let mut slices = 0;
            for op in ops {
                let values = match op {
                    Op::Matmul { matrix, .. } => {
                        slices = self.matrices[matrix.0].slicing.map_or(0, |slicing| slicing.slices);
                        continue;
                    }
                    Op::Gather(Gather::Slices(buffer)) => slices * self.buffers[buffer.0].width,
                    Op::Gather(Gather::Columns { bounds, .. }) => Gather::widest(bounds),
                    Op::Experts(op) if !self.rank.is_alone() => op.chosen * op.width,
                    _ => continue,
                };
                traffic.gathers += 1;
                *bytes += values * size_of::<f32>();
            }
        }
        traffic
    }
}

impl Gather {
    /// The most columns that a rank has.
    pub fn widest(bounds: &[usize]) -> usize {
        bounds.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0)
    }
}
