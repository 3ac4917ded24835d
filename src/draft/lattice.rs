//! A block's candidates at each depth, and how likely each is after a given token and under the target's noise.

use std::cell::OnceCell;

use anyhow::Result;
use half::bf16;
use rayon::prelude::*;

use super::Ask;
use super::ledger::beliefs;
use crate::checkpoint::{Shape, Weights};
use crate::models::drafters::CodebookSpec;
use crate::sampling::Noise;

const CHILDREN: usize = 4;
/// A candidate scores `(logit + share · edge + NOISE_SHARE · temperature · noise) / SOFTENING`. A block predicts
/// each position without the tokens before it, so it is less sure than its scores say. These are the figures that the
/// original TensorFold found best with the published DFlash2.
const NOISE_SHARE: f32 = 0.7;
const SOFTENING: f32 = 1.5;

/// A search reads few of their rows, so they stay in host memory.
pub struct Codebooks {
    rank: usize,
    share: f32,
    /// For a token as the one before a candidate, and as the candidate.
    tables: [Vec<bf16>; 2],
}

impl Codebooks {
    pub fn read(weights: &dyn Weights, &CodebookSpec { ref modules, shape, share }: &CodebookSpec) -> Result<Self> {
        let [before, own] = modules.each_ref().map(|module| {
            let (matrix, mut table) = (weights.matrix(module, shape)?, vec![bf16::ZERO; shape.outputs * shape.inputs]);
            table.par_chunks_mut(shape.inputs).enumerate().for_each(|(token, row)| {
                row.iter_mut().enumerate().for_each(|(at, value)| *value = bf16::from_f32(matrix.get(token, at)));
            });
            anyhow::Ok(table)
        });
        Ok(Self { rank: shape.inputs, share, tables: [before?, own?] })
    }

    pub fn bytes(shape: Shape) -> usize {
        2 * shape.outputs * shape.inputs * size_of::<bf16>()
    }

    fn row(&self, table: usize, token: u32) -> impl Iterator<Item = f32> {
        let row = &self.tables[table][token as usize * self.rank..][..self.rank];
        row.iter().map(|value| f32::from_bits(u32::from(value.to_bits()) << 16))
    }
}

pub struct Lattice {
    levels: Vec<Level>,
}

struct Level {
    /// Tokens with their log probabilities.
    candidates: Vec<(u32, f32)>,
    /// The row's readout, if the drafter has one.
    state: Vec<f32>,
    /// Each candidate's own code times that state. A search may never come this deep.
    keys: OnceCell<Vec<f32>>,
}

impl Lattice {
    pub fn new<'a>(levels: impl Iterator<Item = (Vec<(u32, f32)>, &'a [f32])>) -> Self {
        let levels = levels.map(|(candidates, state)| Level { candidates, state: state.into(), keys: OnceCell::new() });
        Self { levels: levels.collect() }
    }

    pub fn depth(&self) -> usize {
        self.levels.len()
    }

    /// Each candidate that follows `depth` drafts, with its log probability and its edge from the token `before`.
    pub fn scores(&self, depth: usize, before: u32, codebooks: Option<&Codebooks>) -> Vec<(u32, f32, f32)> {
        let Level { candidates, state, keys } = &self.levels[depth];
        let Some(codebooks) = codebooks else {
            return candidates.iter().map(|&(token, logprob)| (token, logprob, 0.0)).collect();
        };
        let keys = keys.get_or_init(|| {
            let mut keys = Vec::with_capacity(candidates.len() * codebooks.rank);
            candidates.iter().for_each(|&(token, _)| keys.extend(codebooks.row(1, token)));
            for key in keys.chunks_mut(codebooks.rank) {
                key.iter_mut().zip(state).for_each(|(code, state)| *code *= state);
            }
            keys
        });
        let query: Vec<f32> = codebooks.row(0, before).collect();
        let keyed = candidates.iter().zip(keys.chunks(query.len()));
        keyed.map(|(&(token, logprob), key)| (token, logprob, dot(&query, key))).collect()
    }

    /// The best of those, each with its share of the drafter's belief.
    pub fn children(&self, ask: &Ask, depth: usize, before: u32, codebooks: Option<&Codebooks>) -> Vec<(u32, f32)> {
        let noise = Noise::at(ask.sampling.seed, (ask.tokens.len() + depth) as u32);
        let noise_share = NOISE_SHARE * ask.sampling.temperature.max(0.0);
        let edge_share = codebooks.map_or(0.0, |codebooks| codebooks.share);
        let scored = self.scores(depth, before, codebooks).into_iter().map(|(token, logprob, edge)| {
            let noise = if noise_share > 0.0 { noise_share * noise.of(token) } else { 0.0 };
            (token, (logprob + edge_share * edge + noise) / SOFTENING)
        });
        let mut children = beliefs(&scored.filter(|(_, score)| score.is_finite()).collect::<Vec<_>>());
        children.sort_by(|a, b| b.1.total_cmp(&a.1));
        children.truncate(CHILDREN);
        children
    }
}

/// In lanes that the compiler can vectorise. The length is a multiple of 16.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; 16];
    for (a, b) in a.as_chunks::<16>().0.iter().zip(b.as_chunks::<16>().0) {
        (0..16).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    sums.iter().sum()
}
