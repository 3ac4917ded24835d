//! The work that is timed: prompts and rounds of made-up sequences, as the engine would run them.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::cli::bench::median;
use crate::draft::{Ask, Costs, Drafter, Market, Trail};
use crate::program::{Batch, LONGEST_NGRAM, Node, Output, PAGE_SLOTS, PageId, Relocation, Runner, address};
use crate::sampling::{Sampling, mix};

/// A GPU writes recurrent state back once in so many rounds, so a time is the mean of that many.
const TOGETHER: usize = 4;
/// A case runs for this long, within these counts of times.
const PATIENCE: Duration = Duration::from_millis(500);
const TIMES: std::ops::RangeInclusive<usize> = 3..=50;
/// The rows that each stream's drafter takes in before a proposal, at most.
const COMMITTED: usize = 5;

/// Sequences of arbitrary tokens, each with its own pages.
pub struct Streams {
    pub runner: Box<dyn Runner>,
    pub drafter: Option<Box<dyn Drafter>>,
    pub vocabulary: usize,
    pub sampling: Sampling,
}

impl Streams {
    fn pages(&self, stream: usize) -> Vec<PageId> {
        let each = self.runner.capacity().slots.div_ceil(PAGE_SLOTS);
        (stream * each..(stream + 1) * each).map(|page| page as PageId).collect()
    }

    fn token(&self, stream: usize, slot: usize) -> u32 {
        (mix((stream << 32 | slot) as u64) % self.vocabulary as u64) as u32
    }

    /// A stream's committed tokens and its pending one.
    fn text(&self, stream: usize, context: usize) -> Vec<u32> {
        (0..=context).map(|slot| self.token(stream, slot)).collect()
    }

    /// Reads a prompt and draws its first token. Returns the seconds taken.
    pub fn fill(&mut self, stream: usize, context: usize) -> Result<f64> {
        let (started, chunk, tokens) = (Instant::now(), self.runner.capacity().rows, self.text(stream, context));
        for start in (0..context).step_by(chunk) {
            let mut nodes = Node::chain(&tokens[start..context.min(start + chunk)]);
            if let Some(last) = nodes.get_mut(context - 1 - start) {
                last.output = Some(Output::Draw(self.sampling));
            }
            let mut batch = Batch::default();
            batch.push(&self.pages(stream), start, &nodes, 0);
            batch.follow(&tokens[..start]);
            batch.recur(stream, Vec::new(), nodes.len());
            self.runner.run(&batch)?;
            if let Some(drafter) = &mut self.drafter {
                drafter.follow(&Trail {
                    id: stream as u64,
                    tokens: &tokens,
                    start,
                    rows: &Vec::from_iter(0..nodes.len()),
                });
                drafter.propose(&[], &Market::new(&flat_costs(), 1, 0, &[]))?;
            }
        }
        Ok(started.elapsed().as_secs_f64())
    }

    /// The seconds of a round, and of the proposal after it.
    pub fn medians(&mut self, context: usize, streams: usize, rows: usize) -> Result<(f64, Option<f64>)> {
        let texts: Vec<Vec<u32>> = (0..streams).map(|stream| self.text(stream, context)).collect();
        self.round(context, streams, rows, false)?;
        self.proposal(&texts, rows)?;
        let (started, mut times) = (Instant::now(), Vec::new());
        while times.len() < *TIMES.start() || times.len() < *TIMES.end() && started.elapsed() < PATIENCE {
            let (mut round, mut proposal) = (0.0, Some(0.0));
            for _ in 0..TOGETHER {
                round += self.round(context, streams, rows, true)?;
                proposal = proposal.zip(self.proposal(&texts, rows)?).map(|(sum, seconds)| sum + seconds);
            }
            times.push((round / TOGETHER as f64, proposal.map(|sum| sum / TOGETHER as f64)));
        }
        let (rounds, proposals): (Vec<f64>, Vec<Option<f64>>) = times.into_iter().unzip();
        Ok((median(rounds), proposals.into_iter().collect::<Option<Vec<_>>>().map(median)))
    }

    /// The drafter takes the round's first rows as each text's last, and grows the largest trees that it ever does.
    /// None unless every stream gets one.
    fn proposal(&mut self, texts: &[Vec<u32>], rows: usize) -> Result<Option<f64>> {
        let Some(drafter) = &mut self.drafter else { return Ok(None) };
        let (started, costs, mut asks) = (Instant::now(), flat_costs(), Vec::new());
        for (stream, tokens) in texts.iter().enumerate() {
            let (id, count) = (stream as u64, rows.min(COMMITTED).min(tokens.len() - 1));
            let rows = Vec::from_iter(stream * rows..stream * rows + count);
            drafter.follow(&Trail { id, tokens, start: tokens.len() - 1 - count, rows: &rows });
            asks.push(Ask { sampling: self.sampling, ..Ask::plain(id, tokens, usize::MAX / 2) });
        }
        let trees = drafter.propose(&asks, &Market::new(&costs, asks.len(), usize::MAX / 2, &[]))?;
        Ok(trees.iter().all(|tree| !tree.drafts().is_empty()).then(|| started.elapsed().as_secs_f64()))
    }

    /// Half of a tree is its first branch, and the rest are siblings of that branch's drafts. The last of those is
    /// taken as accepted, so that the round includes a move, and the next a `replay` of its path.
    fn round(&mut self, context: usize, streams: usize, rows: usize, replay: bool) -> Result<f64> {
        let (started, branch) = (Instant::now(), rows / 2 + 1);
        let (mut batch, mut relocations) = (Batch::default(), Vec::new());
        for stream in 0..streams {
            let node = |index: usize| Node {
                token: self.token(stream, context + index),
                parent: if index < branch { index.checked_sub(1) } else { Some(index - branch) },
                output: Some(Output::Draw(self.sampling)),
            };
            let pages = self.pages(stream);
            batch.push(&pages, context, &(0..rows).map(node).collect::<Vec<_>>(), 0);
            let last = context.saturating_sub(LONGEST_NGRAM)..context;
            batch.follow(&Vec::from_iter(last.map(|position| self.token(stream, position))));
            let path = std::iter::successors(Some(rows - 1), |&index| node(index).parent);
            let mut drafts: Vec<usize> =
                path.filter(|&index| replay && index > 0).map(|index| stream * (rows - 1) + index - 1).collect();
            drafts.reverse();
            batch.recur(stream, drafts, 1);
            if let Some(last) = batch.rows.last().filter(|row| row.slot != row.position) {
                let [from, to] = [last.slot, last.position].map(|slot| address(&pages, slot as usize));
                relocations.push(Relocation { from, to });
            }
        }
        self.runner.run(&batch)?;
        if !relocations.is_empty() {
            self.runner.relocate(&relocations)?;
        }
        Ok(started.elapsed().as_secs_f64())
    }
}

/// Under these, every draft is worth a row.
fn flat_costs() -> Costs {
    Costs::new(vec![(1, 1.0), (1 << 20, 1.0)])
}
