//! Embeddings of a row's last two and three tokens. Their table may be larger than the rest of a model and a row reads
//! a few of its rows, so it stays with the host, in memory or on disk, and a pass is given the values.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use super::op::Operands;
use super::{Batch, BufferId, Norm, NotesId, VectorId, View};
use crate::checkpoint::{Format, Matrix, Shape, Weights};
use crate::sampling::mix;

/// The tokens of the longest n-gram.
pub const LONGEST_NGRAM: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NGram {
    /// The row's embeddings side by side, to an activation.
    Lookup { out: BufferId },
    /// Each stream takes `value`, times `sigmoid(±√|s|)`, where `s` is the product of its part of `query` with its
    /// normalised part of `key`, over the root of their length. What it took is normalised, and noted.
    Recall { streams: BufferId, query: BufferId, key: View, value: View, norms: [Norm; 2], notes: NotesId },
    /// Adds the SiLU of a causal convolution of those notes, whose taps are [`LONGEST_NGRAM`] positions apart. `kernel`
    /// holds each channel's, the oldest first.
    Echo { streams: BufferId, notes: NotesId, kernel: VectorId },
}

impl NGram {
    pub const TAPS: usize = 4;
    /// How far back an echo reads.
    pub const REACH: usize = (Self::TAPS - 1) * LONGEST_NGRAM + 1;

    pub(super) fn operands(&mut self) -> Operands<'_> {
        match self {
            Self::Lookup { out: only } | Self::Echo { streams: only, .. } => (Vec::new(), vec![only]),
            Self::Recall { streams, query, key, value, .. } => (vec![key, value], vec![streams, query]),
        }
    }
}

/// A table, in shards of one shape. Each of its *heads* hashes an n-gram to a row of its own run of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableSpec {
    pub shards: Vec<String>,
    pub shape: Shape,
    /// Holds the constants of the hash.
    pub module: String,
    /// The rows of each head, as the config implies. The first half of the heads hash two tokens, and the rest three.
    pub sizes: Vec<u64>,
    /// Stands for every token before the text, and for every one before the last of itself.
    pub boundary: u32,
}

impl TableSpec {
    /// Of a row's embeddings.
    pub fn width(&self) -> usize {
        self.sizes.len() * self.shape.inputs
    }

    /// The host's memory that it takes.
    pub fn resident_bytes(&self, weights: &dyn Weights) -> Result<usize> {
        let shards = self.shards.iter().map(|shard| {
            let format = weights.format(shard, self.shape)?;
            ensure!(!matches!(format, Format::Trellis(_)), "{shard} is a table, and cannot be read from EXL3 tiles");
            Ok(format.bytes(self.shape))
        });
        let bytes = shards.sum::<Result<usize>>()?;
        Ok(if weights.on_disk().is_some_and(|disk| disk.tables) { 0 } else { bytes })
    }
}

pub struct Table {
    spec: TableSpec,
    multipliers: Vec<u64>,
    /// Each head's first row, and how many it has.
    heads: Vec<(u64, u64)>,
    shards: Shards,
}

enum Shards {
    InMemory(Vec<Matrix<'static>>),
    OnDisk(Arc<dyn Weights>),
}

impl Table {
    pub fn load(spec: &TableSpec, weights: &dyn Weights) -> Result<Self> {
        let constants = |name: &str, implied: Vec<u64>| {
            anyhow::Ok(weights.integers(&format!("{}.{name}", spec.module), implied.len())?.unwrap_or(implied))
        };
        let starts = spec.sizes.iter().scan(0, |next, size| Some(std::mem::replace(next, *next + size)));
        let starts = constants("ngram_heads_offsets", starts.collect())?;
        let heads = Vec::from_iter(starts.into_iter().zip(constants("ngram_heads_vocab_sizes", spec.sizes.clone())?));
        let rows = (spec.shards.len() * spec.shape.outputs) as u64;
        let is_within = |&(start, size): &(u64, u64)| size > 0 && start.saturating_add(size) <= rows;
        ensure!(heads.iter().all(is_within), "the heads of {} do not lie within its {rows} rows", spec.module);
        let shards = match weights.on_disk().filter(|disk| disk.tables) {
            Some(disk) => Shards::OnDisk(disk.source.clone()),
            None => {
                let copies = spec.shards.par_iter().map(|shard| Ok(weights.matrix(shard, spec.shape)?.into_owned()));
                Shards::InMemory(copies.collect::<Result<_>>()?)
            }
        };
        let multipliers = constants("layer_multipliers", (1..=LONGEST_NGRAM as u64).map(|at| mix(at) >> 20).collect())?;
        Ok(Self { spec: spec.clone(), multipliers, heads, shards })
    }

    /// Fills `out` with the embeddings of each row of a batch.
    pub fn look_up(&self, batch: &Batch, out: &mut [f32]) -> Result<()> {
        let ngrams = (0..batch.rows.len()).map(|row| {
            let before = &batch.sequences[batch.rows[row].sequence].preceding;
            let own = std::iter::successors(Some(row), |&row| batch.rows[row].parent).map(|row| batch.rows[row].token);
            let tokens = Vec::from_iter(own.chain(before.iter().rev().copied()).take(LONGEST_NGRAM));
            let is_whole = tokens.len() == LONGEST_NGRAM.min(batch.rows[row].position as usize + 1);
            is_whole.then_some(tokens).context("a sequence does not say which tokens it follows")
        });
        self.embed(&ngrams.collect::<Result<Vec<_>>>()?, out)
    }

    /// The same for rows that are each a token and those before it, the newest first.
    pub fn embed(&self, ngrams: &[Vec<u32>], out: &mut [f32]) -> Result<()> {
        let rows = Vec::from_iter(ngrams.iter().flat_map(|tokens| self.rows(tokens)));
        let Shape { outputs, inputs } = self.spec.shape;
        // Reads from disk wait side by side. From memory, one token's are not worth waking a thread for.
        let together = if matches!(self.shards, Shards::OnDisk(_)) { 1 } else { 64 };
        out.par_chunks_mut(inputs).zip(rows).with_min_len(together).try_for_each(|(out, row)| {
            let (shard, row) = (row / outputs, row % outputs);
            let read;
            let (matrix, row) = match &self.shards {
                Shards::InMemory(shards) => (&shards[shard], row),
                Shards::OnDisk(weights) => {
                    read = weights.rows(&self.spec.shards[shard], self.spec.shape, row..row + 1)?;
                    (&read, 0)
                }
            };
            out.iter_mut().enumerate().for_each(|(input, value)| *value = matrix.get(row, input));
            Ok(())
        })
    }

    /// Each head's.
    fn rows(&self, tokens: &[u32]) -> impl Iterator<Item = usize> {
        let boundary = self.spec.boundary;
        let earlier = tokens[1..].iter().copied().take_while(|&token| token != boundary);
        let ngram = [tokens[0]].into_iter().chain(earlier).chain(std::iter::repeat(boundary));
        let terms = ngram.zip(&self.multipliers).map(|(token, multiplier)| multiplier.wrapping_mul(token.into()));
        let mut hashes = Vec::from_iter(terms);
        (1..LONGEST_NGRAM).for_each(|at| hashes[at] ^= hashes[at - 1]);
        let each = self.heads.len() / (LONGEST_NGRAM - 1);
        self.heads
            .iter()
            .enumerate()
            .map(move |(head, (start, size))| (start + hashes[1 + head / each] % size) as usize)
    }
}

impl Batch {
    /// Gives the sequence that was pushed last the text before its rows. Only n-grams need it.
    pub fn follow(&mut self, text: &[u32]) {
        let last = &text[text.len().saturating_sub(LONGEST_NGRAM - 1)..];
        self.sequences.last_mut().expect("a sequence was pushed").preceding = last.to_vec();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With the constants of the published checkpoint.
    #[test]
    fn rows_follow_the_hash_and_forget_what_is_before_a_boundary() {
        let (boundary, shape) = (248_044, Shape { outputs: 0, inputs: 0 });
        let table = Table {
            spec: TableSpec { shards: Vec::new(), shape, module: String::new(), sizes: Vec::new(), boundary },
            multipliers: vec![23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071],
            heads: vec![(0, 20_000_003), (160_000_374, 20_000_081)],
            shards: Shards::InMemory(Vec::new()),
        };
        let rows = |tokens: &[u32]| Vec::from_iter(table.rows(tokens));
        assert_eq!(rows(&[9419]), [6_783_314, 166_590_818]);
        assert_eq!(rows(&[9419, boundary, 5]), rows(&[9419]));
        assert_eq!(rows(&[9419, 5, 6])[0], rows(&[9419, 5, 7])[0]);
        assert_ne!(rows(&[boundary, 5, 6])[1], rows(&[boundary, 5, 7])[1]);
    }
}
