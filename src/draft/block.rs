//! A block drafter: one pass gives every request a [`Lattice`] of candidates, from which its tree is grown best first.

use std::sync::Arc;

use anyhow::Result;

use super::lattice::{Codebooks, Lattice};
use super::ledger::Ledger;
use super::{Ask, Desk, Drafter, Market, Trail, Tree};
use crate::models::drafters::Block;
use crate::program::{Batch, Capacity, Node, Outcome, Output, PAGE_SLOTS};
use crate::sampling::{Sampling, Scoring, Steering};

/// The most drafts of one tree that are given children.
const EXPANDED: usize = 24;
/// A pass must repay this many times its cost, since one that breaks even is more often wrong than lucky.
const CAUTION: f64 = 1.25;

pub struct BlockDrafter {
    desk: Desk,
    ledger: Ledger,
    block: Block,
    codebooks: Option<Codebooks>,
}

impl BlockDrafter {
    /// Rehearses each kind of pass, so that a fault in one shows at start-up and not in a request.
    pub fn new(desk: Desk, block: Block, codebooks: Option<Codebooks>) -> Result<Self> {
        let mut drafter = Self { desk, ledger: Ledger::default(), block, codebooks };
        let (id, Capacity { rows, slots, .. }) = (u64::MAX, drafter.desk.capacity);
        let tokens = vec![0; rows.min(slots.saturating_sub(block.size)).min(PAGE_SLOTS) + 1];
        drafter.desk.queue(id, 0, (1..tokens.len()).map(|row| (0, row - 1)));
        drafter.desk.read_all(true)?;
        drafter.lattices(&[Ask::plain(id, &tokens, 1)])?;
        drafter.release(id);
        Ok(drafter)
    }

    /// Whether a pass is expected to raise the round's tokens a second, were each tree one path.
    fn pays(&self, asks: &[Ask], market: &Market) -> bool {
        let drafts = self.block.size - self.block.silent_rows();
        let path = |ask: &Ask| {
            let confidence = self.ledger.confidence(ask);
            (1..=drafts.min(ask.depth)).map(move |depth| confidence.powi(depth as i32))
        };
        let asks = &asks[..asks.len().min(self.desk.capacity.outputs / drafts)];
        let offered: Vec<f32> = asks.iter().flat_map(path).collect();
        let with = market.best(&offered, CAUTION * self.desk.costs.seconds(asks.len() * self.block.size));
        !asks.is_empty() && with.tokens_per_second > market.best(&[], 0.0).tokens_per_second
    }

    /// Adds a request's block, and returns how deep it drafts: not at all if there is no room for it.
    fn join(&mut self, batch: &mut Batch, ask: &Ask) -> usize {
        let anchor = ask.tokens.len() - 1;
        let mut nodes = Node::chain(&vec![self.block.mask; self.block.size.min(self.desk.capacity.slots - anchor)]);
        nodes[0].token = ask.tokens[anchor];
        nodes[self.block.silent_rows()..]
            .iter_mut()
            .for_each(|node| node.output = Some(Output::Draw(Sampling::GREEDY)));
        if self.desk.end(ask.id) != anchor || !self.desk.push(batch, ask.id, &nodes, 0) {
            return 0;
        }
        batch.join_block();
        nodes.len() - self.block.silent_rows()
    }

    /// One pass, for the requests that it has room for. The others get empty lattices.
    pub(super) fn lattices(&mut self, asks: &[Ask]) -> Result<Vec<Lattice>> {
        let mut batch = Batch::default();
        let depths: Vec<usize> = asks.iter().map(|ask| self.join(&mut batch, ask)).collect();
        let scoring = Some(Arc::new(Scoring { top: self.block.candidates, ..Scoring::default() }));
        for row in batch.rows.iter_mut().filter(|row| row.output.is_some()) {
            row.steering = Some(Steering { scoring: scoring.clone(), ..Steering::default() });
        }
        let outcomes = self.desk.run(&batch)?;
        let has_readout = self.codebooks.is_some() && !outcomes.is_empty();
        let readout = if has_readout { self.desk.runner.readout(outcomes.len())? } else { Vec::new() };
        let rank = readout.len() / outcomes.len().max(1);
        let mut levels = outcomes.into_iter().enumerate().map(|(at, outcome)| {
            let candidates = if let Outcome::Scored(_, logprobs) = outcome { logprobs.top } else { Vec::new() };
            (candidates, &readout[at * rank..][..rank])
        });
        Ok(depths.into_iter().map(|depth| Lattice::new(levels.by_ref().take(depth))).collect())
    }

    /// Only drafts that reach `floor` get children.
    fn grow(&mut self, ask: &Ask, lattice: &Lattice, floor: f32) -> Tree {
        let (mut tree, deepest) = (Tree::default(), lattice.depth().min(ask.depth));
        // Drafts without children, with their depths. The pending token is the first.
        let mut open: Vec<(Option<usize>, usize)> = vec![(None, 0)];
        for _ in 0..EXPANDED {
            open.retain(|&(node, depth)| depth < deepest && tree.reach(node) >= floor);
            let best = (0..open.len()).max_by(|&a, &b| tree.reach(open[a].0).total_cmp(&tree.reach(open[b].0)));
            let Some((node, depth)) = best.map(|best| open.swap_remove(best)) else { break };
            let before = node.map_or(ask.tokens[ask.tokens.len() - 1], |node| tree.drafts()[node].token);
            let first_child = tree.drafts().len();
            self.ledger.grow(ask, &mut tree, node, lattice.children(ask, depth, before, self.codebooks.as_ref()), 0.0);
            open.extend((first_child..tree.drafts().len()).map(|child| (Some(child), depth + 1)));
        }
        self.ledger.record(ask, &tree);
        tree
    }
}

impl Drafter for BlockDrafter {
    /// The start of a long prompt is out of the window before any block could see it.
    fn follow(&mut self, trail: &Trail) {
        let end = trail.start + trail.rows.len();
        if self.block.window.is_none_or(|window| end + window >= trail.tokens.len()) {
            self.desk.queue(trail.id, trail.start, trail.rows.iter().map(|&row| (0, row)));
        }
    }

    fn propose(&mut self, asks: &[Ask], market: &Market) -> Result<Vec<Tree>> {
        self.desk.read_all(true)?;
        self.block.window.inspect(|&window| self.desk.forget_before(window));
        asks.iter().for_each(|ask| self.ledger.settle(ask));
        if !self.pays(asks, market) {
            self.desk.rest();
            return Ok(vec![Tree::default(); asks.len()]);
        }
        let lattices = self.lattices(asks)?;
        Ok(asks.iter().zip(&lattices).map(|(ask, lattice)| self.grow(ask, lattice, market.floor().min(1.0))).collect())
    }

    fn fork(&mut self, from: u64, to: u64) {
        self.desk.fork(from, to);
    }

    fn release(&mut self, id: u64) {
        self.desk.release(id);
        self.ledger.release(id);
    }
}
