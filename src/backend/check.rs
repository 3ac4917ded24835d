//! What every backend must show: accuracy against the reference, and bits that do not depend on the other rows. A
//! start-up self-check runs a small [`Probe`]; the tests run many larger ones.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::Backend;
pub use super::probe::{Braiding, Probe, check_tower};
pub use super::steerings::steerings;
use crate::checkpoint::{OnDisk, Weights};
use crate::program::{
    Batch, Capacity, KvType, MAX_DETOUR, Node, Outcome, Output, PAGE_SLOTS, PageId, Program, Rank, Relocation, Runner,
    address, reference,
};
use crate::sampling::{Sampling, mix};

impl Probe {
    /// Loads the probe, and computes `len` tokens one row a pass: the bits that every other way must give.
    pub fn load(&self, backend: &dyn Backend, len: usize, rows: usize) -> Result<Trial> {
        self.load_with(|program, weights, capacity| backend.load(program, weights, capacity), len, rows)
    }

    pub fn load_with(
        &self,
        load: impl FnOnce(&Program, &dyn Weights, Capacity) -> Result<Box<dyn Runner>>,
        len: usize,
        rows: usize,
    ) -> Result<Trial> {
        let slots = len + rows;
        // Nothing ever writes the last page, so it stays a source of NaN.
        let pages = Trial::LANES * slots.div_ceil(PAGE_SLOTS) + 1;
        let capacity = Capacity { rows, outputs: rows, slots, pages, sequences: Trial::LANES, poisoned: true };
        let runner = load(&self.program().compile(&self.weights())?, &self.weights(), capacity)?;
        let tokens = (0..len as u64).map(|at| (mix(at + 1) % self.vocabulary as u64) as u32).collect();
        let mut trial = Trial { probe: *self, runner, tokens, serial: Vec::new() };
        for position in 0..len {
            let logits = trial.pass(&[(0, position, trial.chain(position, 1))])?;
            trial.serial.extend(logits);
        }
        Ok(trial)
    }
}

/// A loaded probe with a text and its serial logits. Lane 0 holds the text's state; the other lanes are scratch.
pub struct Trial {
    probe: Probe,
    runner: Box<dyn Runner>,
    tokens: Vec<u32>,
    pub serial: Vec<Vec<f32>>,
}

/// A lane between two rounds.
struct Decoding {
    lane: usize,
    committed: usize,
    replay: Vec<usize>,
}

impl Trial {
    const LANES: usize = 4;

    /// The same text and serial bits, for a runner whose tables are on disk and whose pool has so many `percent` of the
    /// experts.
    pub fn on_disk(self, backend: &dyn Backend, percent: usize) -> Result<Self> {
        let source = Arc::new(self.probe.weights());
        let program = self.probe.program().compile(source.as_ref())?;
        let expert_pool = Some(program.expert_bytes(source.as_ref())?.end * percent / 100);
        let runner = backend.load(&program, &OnDisk { source, tables: true, expert_pool }, self.runner.capacity())?;
        Ok(Self { runner, ..self })
    }

    /// The same for one rank's share. Every rank must then make the same checks.
    pub fn shared(self, backend: &dyn Backend, rank: Rank) -> Result<Self> {
        self.copier()(backend, rank)
    }

    /// Does that for any number of ranks, on their own threads.
    pub fn copier(&self) -> impl Fn(&dyn Backend, Rank) -> Result<Self> + Sync {
        let (Self { probe, tokens, serial, .. }, capacity) = (self, self.runner.capacity());
        move |backend, rank| {
            let program = backend.share(probe.program(), &probe.weights(), rank)?;
            let runner = backend.load(&program, &probe.weights(), capacity)?;
            Ok(Self { probe: *probe, runner, tokens: tokens.clone(), serial: serial.clone() })
        }
    }

    /// The first `len` positions are within `tolerance` of the reference.
    pub fn check_accuracy(&self, len: usize, tolerance: f32) -> Result<()> {
        let exact = reference::logits(&self.probe.program(), &self.probe.weights(), &self.tokens[..len])?;
        // Where two experts or two groups of keys all but tie, rounding may choose the other.
        let chooses = self.probe.braided.is_some() || self.probe.experts.is_some_and(|[count, chosen]| chosen < count);
        let outliers = if chooses { len / 4 } else { 0 };
        check_close(&exact, &self.serial[..len], tolerance, outliers).map(drop)
    }

    /// The text gives its serial bits when it is cut into chunks of these sizes, repeated to its end.
    pub fn check_chunks(&mut self, sizes: &[usize]) -> Result<()> {
        self.poison(1)?;
        let mut start = 0;
        for (chunk, &size) in sizes.iter().cycle().enumerate() {
            let len = size.min(self.tokens.len() - start);
            if len == 0 {
                break;
            }
            // Every other chunk is a prompt's, with logits for its last row alone.
            let mut nodes = self.chain(start, len);
            let silent = if chunk % 2 == 1 { len - 1 } else { 0 };
            nodes[..silent].iter_mut().for_each(|node| node.output = None);
            let logits = self.pass(&[(1, start, nodes)])?;
            self.expect_serial(start + silent, &logits).with_context(|| format!("in a chunk of {len} rows"))?;
            start += len;
        }
        Ok(())
    }

    /// Three sequences at different positions give their serial bits when they share passes of up to `rows` rows.
    pub fn check_sharing(&mut self, rows: usize) -> Result<()> {
        (1..Self::LANES).try_for_each(|lane| self.poison(lane))?;
        let sizes = [1, (rows / 3).max(1), rows - 1 - (rows / 3).max(1)];
        let mut starts = [0; 3];
        while starts[2] < self.tokens.len() {
            let lens: [usize; 3] = std::array::from_fn(|lane| sizes[lane].min(self.tokens.len() - starts[lane]));
            let lanes = (0..3).filter(|&lane| lens[lane] > 0);
            let work: Vec<_> =
                lanes.map(|lane| (lane + 1, starts[lane], self.chain(starts[lane], lens[lane]))).collect();
            let mut logits = self.pass(&work)?;
            for (start, len) in starts.iter_mut().zip(lens) {
                let own: Vec<Vec<f32>> = logits.drain(..len).collect();
                self.expect_serial(*start, &own).with_context(|| format!("sharing a pass of {rows} rows"))?;
                *start += len;
            }
        }
        Ok(())
    }

    /// After `committed` tokens, a tree of `rows` nodes hides the text's next tokens on a side branch. That branch
    /// gives its serial bits, and so does the token after it once the branch is moved into place.
    pub fn check_tree(&mut self, committed: usize, rows: usize) -> Result<()> {
        self.fill(committed)?;
        let mut lane = [Decoding { lane: 1, committed, replay: Vec::new() }];
        self.round(&mut lane, |_| rows)?;
        self.round(&mut lane, |_| 1).with_context(|| format!("after a tree of {rows} rows"))
    }

    /// After `committed` tokens, every path of a binary tree of `levels` spells the text, and gives its serial bits.
    /// This reaches what lies behind branches within branches, which in any other tree are decoys.
    pub fn check_branches(&mut self, committed: usize, levels: u32) -> Result<()> {
        self.fill(committed)?;
        let position = |node: usize| committed + (node + 1).ilog2() as usize;
        let nodes = (0..(1 << levels) - 1).map(|node: usize| Node {
            token: self.tokens[position(node)],
            parent: node.checked_sub(1).map(|before| before / 2),
            output: Some(Output::Logits),
        });
        let mut batch = Batch::default();
        batch.push(&self.pages(1), committed, &nodes.collect::<Vec<_>>(), 0);
        batch.follow(&self.tokens[..committed]);
        batch.recur(1, Vec::new(), 1);
        let mut rows = logits(self.runner.as_mut(), &batch)?.into_iter().enumerate();
        rows.try_for_each(|(node, row)| self.expect_serial(position(node), &[row])).context("in a binary tree")
    }

    /// Three sequences decode the text together, each through a tree of `rows` nodes a round, and give its serial bits.
    pub fn check_rounds(&mut self, rows: usize) -> Result<()> {
        (1..Self::LANES).try_for_each(|lane| self.poison(lane))?;
        let mut lanes: Vec<Decoding> =
            (1..Self::LANES).map(|lane| Decoding { lane, committed: 0, replay: Vec::new() }).collect();
        for round in 0.. {
            // They start in different rounds and differ in size, so no two are alike.
            let active = round.min(lanes.len() - 1);
            if lanes.iter().any(|lane| lane.committed + 2 >= self.tokens.len()) {
                break;
            }
            self.round(&mut lanes[..=active], |lane| (rows + 1).saturating_sub(lane).max(1))?;
        }
        Ok(())
    }

    /// After `committed` tokens, the text goes on with its serial bits from a copy of its state, and from one that has
    /// left the device and come back.
    #[cfg(test)]
    pub fn check_resuming(&mut self, committed: usize) -> Result<()> {
        use crate::program::Holding;
        (1..Self::LANES).try_for_each(|lane| self.poison(lane))?;
        for lane in [2, 3] {
            // A backend may let the state lag behind single rows: here in both lanes.
            self.fill(committed - 2)?;
            for (own, other) in [(committed - 2, 0), (committed - 1, 1)] {
                self.pass(&[(1, own, self.chain(own, 1)), (lane, other, self.chain(other, 1))])?;
            }
            let [source, target] = [1, lane].map(|lane| self.pages(lane));
            if lane == 2 {
                let moves =
                    (0..committed).map(|slot| Relocation { from: address(&source, slot), to: address(&target, slot) });
                self.runner.relocate(&moves.collect::<Vec<_>>())?;
                self.runner.copy_home(1, lane)?;
            } else {
                let pages = source.into_iter().zip(target).map(|(from, to)| (Holding::Page(from), Holding::Page(to)));
                for (from, to) in pages.chain([(Holding::Home(1), Holding::Home(lane))]) {
                    let bytes = self.runner.export(from)?;
                    ensure!(
                        !self.runner.import(to, &[&bytes[..], &[0]].concat())?,
                        "an import of the wrong size was taken"
                    );
                    ensure!(self.runner.import(to, &bytes)?, "an export was not taken back");
                }
            }
            // Each sits out the other's passes.
            for (position, own) in (committed..committed + 3).flat_map(|position| [(position, lane), (position, 1)]) {
                let logits = self.pass(&[(own, position, self.chain(position, 1))])?;
                self.expect_serial(position, &logits).with_context(|| format!("resumed in lane {own}"))?;
            }
        }
        Ok(())
    }

    /// One pass of a tree for each lane, as the engine makes it: the root is settled, and the path is then accepted.
    fn round(&mut self, lanes: &mut [Decoding], rows: impl Fn(usize) -> usize) -> Result<()> {
        let (mut batch, mut moves, mut paths) = (Batch::default(), Vec::new(), Vec::new());
        for Decoding { lane, committed, replay } in lanes.iter_mut() {
            let ((nodes, path), pages) = (self.tree(*committed, rows(*lane)), self.pages(*lane));
            batch.push(&pages, *committed, &nodes, 0);
            batch.follow(&self.tokens[..*committed]);
            let first_draft = batch.recur(*lane, std::mem::take(replay), 1);
            *replay = path[1..].iter().map(|node| first_draft + node - 1).collect();
            moves.extend(path.iter().enumerate().filter(|&(depth, &node)| depth != node).map(|(depth, node)| {
                Relocation { from: address(&pages, *committed + node), to: address(&pages, *committed + depth) }
            }));
            paths.push(path);
        }
        let logits = logits(self.runner.as_mut(), &batch)?;
        for ((lane, path), sequence) in lanes.iter_mut().zip(paths).zip(&batch.sequences) {
            let on_path: Vec<Vec<f32>> = path.iter().map(|node| logits[sequence.rows.start + node].clone()).collect();
            self.expect_serial(lane.committed, &on_path)
                .with_context(|| format!("in a tree of {} rows", sequence.rows.len()))?;
            lane.committed += path.len();
        }
        self.runner.relocate(&moves)
    }

    /// The device's draws, rankings and scores of the first `rows` positions equal the definition's, in plain passes
    /// and in steered ones. Settings and steerings are taken in turn.
    pub fn check_draws(&mut self, rows: usize) -> Result<()> {
        let settings = sampling_settings();
        for steerings in [vec![None], steerings(self.probe.vocabulary)] {
            for output in [Output::Draw, Output::Rank] {
                let mut batch = chain(&self.pages(1), 0, &self.tokens[..rows]);
                for (position, row) in batch.rows.iter_mut().enumerate() {
                    row.output = Some(output(settings[position % settings.len()]));
                    row.steering = steerings[position % steerings.len()].clone();
                }
                let outcomes = self.runner.run(&batch)?;
                ensure!(outcomes.len() == rows, "{rows} rows gave {} outcomes", outcomes.len());
                for ((position, output), got) in batch.outputs().zip(outcomes) {
                    let expected = Outcome::of(&self.serial[position], output, &batch.rows[position]);
                    ensure!(expected != Outcome::NotFinite, "row {position} has nothing to draw");
                    ensure!(
                        got == expected,
                        "the sampler gave {got:?}, not {expected:?}, in row {position}: {output:?}"
                    );
                }
            }
        }
        Ok(())
    }

    /// A tree of random decoys, and the nodes of the path through it that spells the text.
    fn tree(&self, committed: usize, rows: usize) -> (Vec<Node>, Vec<usize>) {
        let depth = (rows / 2 + 1).min(MAX_DETOUR + 1).min(self.tokens.len() - committed - 1).max(1);
        let path: Vec<usize> = (0..depth).map(|step| step * (rows - 1) / (depth - 1).max(1)).collect();
        let mut nodes: Vec<Node> = Vec::new();
        let mut depths: Vec<usize> = Vec::new();
        for index in 0..rows {
            let random = mix((committed * rows + index) as u64) as usize;
            let (token, parent) = match path.iter().position(|&node| node == index) {
                Some(step) => (self.tokens[committed + step], step.checked_sub(1).map(|step| path[step])),
                None => {
                    let parent = Some(random % index).filter(|&parent| depths[parent] < MAX_DETOUR);
                    (((random >> 32) % self.probe.vocabulary) as u32, parent.or(Some(0)))
                }
            };
            depths.push(parent.map_or(0, |parent| depths[parent] + 1));
            nodes.push(Node { token, parent, output: Some(Output::Logits) });
        }
        (nodes, path)
    }

    fn chain(&self, start: usize, len: usize) -> Vec<Node> {
        wanting_logits(&self.tokens[start..start + len])
    }

    /// A lane's pages are scattered, and run backwards.
    fn pages(&self, lane: usize) -> Vec<PageId> {
        (lane..self.runner.capacity().pages - 1).step_by(Self::LANES).rev().map(|page| page as PageId).collect()
    }

    /// Fills a lane with NaN again. What an earlier check left there would hide a store that never happened.
    fn poison(&mut self, lane: usize) -> Result<()> {
        let (pages, from) = (self.pages(lane), (self.runner.capacity().pages - 1) * PAGE_SLOTS);
        let moves = (0..pages.len() * PAGE_SLOTS).map(|slot| Relocation { from, to: address(&pages, slot) });
        self.runner.relocate(&moves.collect::<Vec<_>>())
    }

    /// Starts lane 1 afresh with the text's first `committed` tokens.
    fn fill(&mut self, committed: usize) -> Result<()> {
        self.poison(1)?;
        let chunk = self.runner.capacity().rows;
        for start in (0..committed).step_by(chunk) {
            self.pass(&[(1, start, Node::chain(&self.tokens[start..committed.min(start + chunk)]))])?;
        }
        Ok(())
    }

    /// Runs each lane's nodes after its committed tokens, and returns the logits asked for.
    fn pass(&mut self, work: &[(usize, usize, Vec<Node>)]) -> Result<Vec<Vec<f32>>> {
        let mut batch = Batch::default();
        for (lane, committed, nodes) in work {
            batch.push(&self.pages(*lane), *committed, nodes, 0);
            batch.follow(&self.tokens[..*committed]);
            batch.recur(*lane, Vec::new(), nodes.len());
        }
        logits(self.runner.as_mut(), &batch)
    }

    fn expect_serial(&self, start: usize, rows: &[Vec<f32>]) -> Result<()> {
        for (position, got) in (start..).zip(rows) {
            let same = same_bits(got, &self.serial[position]);
            ensure!(same, "logits at position {position} differ from those of the row alone");
        }
        Ok(())
    }
}

/// A pass of one sequence, whose every row wants its logits.
pub fn chain(pages: &[PageId], committed: usize, tokens: &[u32]) -> Batch {
    let mut batch = Batch::default();
    batch.push(pages, committed, &wanting_logits(tokens), 0);
    batch
}

fn wanting_logits(tokens: &[u32]) -> Vec<Node> {
    Node::chain(tokens).into_iter().map(|node| Node { output: Some(Output::Logits), ..node }).collect()
}

pub fn same_bits(first: &[f32], second: &[f32]) -> bool {
    first.iter().map(|value| value.to_bits()).eq(second.iter().map(|value| value.to_bits()))
}

/// Runs a batch whose outputs are all logits, which must be finite.
pub fn logits(runner: &mut dyn Runner, batch: &Batch) -> Result<Vec<Vec<f32>>> {
    let outcomes = runner.run(batch)?;
    ensure!(outcomes.len() == batch.outputs().count(), "the pass gave {} outcomes", outcomes.len());
    let logits = outcomes.into_iter().map(|outcome| match outcome {
        Outcome::Logits(logits) => {
            ensure!(logits.iter().all(|logit| logit.is_finite()), "a logit is not finite");
            Ok(logits)
        }
        _ => bail!("a row gave something other than its logits"),
    });
    logits.collect()
}

/// Each row of logits, but for a few `outliers`, is within `tolerance` of the exact one, relative to that row's length.
/// Returns the largest error of the others.
pub fn check_close(exact: &[Vec<f32>], got: &[Vec<f32>], tolerance: f32, mut outliers: usize) -> Result<f32> {
    ensure!(exact.len() == got.len(), "{} rows gave logits, not {}", got.len(), exact.len());
    let mut worst = 0f32;
    for (position, (exact, got)) in exact.iter().zip(got).enumerate() {
        ensure!(exact.len() == got.len(), "a row has {} logits, not {}", got.len(), exact.len());
        let error: f32 = exact.iter().zip(got).map(|(exact, got)| (exact - got).powi(2)).sum();
        let error = (error / exact.iter().map(|exact| exact * exact).sum::<f32>()).sqrt();
        match error {
            _ if error <= tolerance => worst = worst.max(error),
            _ if outliers > 0 && error.is_finite() => outliers -= 1,
            _ => bail!("logits at position {position} are off by {error:.2e}, over {tolerance:.0e}"),
        }
    }
    Ok(worst)
}

/// How much further packed keys and values may take a probe's logits from the reference, which does not round them.
pub fn packing_tolerance(stored: KvType) -> f32 {
    match stored {
        KvType::Bf16 => 0.0,
        KvType::Int8 => 0.035,
        KvType::Int4 => 0.55,
    }
}

/// Greedy, each filter alone, and all together.
pub fn sampling_settings() -> Vec<Sampling> {
    let plain = Sampling { temperature: 1.0, seed: 1234, ..Sampling::GREEDY };
    vec![
        Sampling::GREEDY,
        plain,
        Sampling { top_k: 20, ..plain },
        Sampling { top_k: 300, temperature: 2.0, seed: u64::MAX, ..plain },
        Sampling { top_p: 0.9, temperature: 0.3, ..plain },
        Sampling { top_p: 0.95, ..plain },
        Sampling { min_p: 0.2, ..plain },
        Sampling { temperature: 0.7, top_k: 40, top_p: 0.8, min_p: 0.1, seed: 7 },
        Sampling { top_k: 1, ..plain },
        Sampling { temperature: 1e-9, ..plain },
        Sampling { top_p: 1e-6, ..plain },
    ]
}
