//! One request inside the engine: its tokens, its pages, the rows it offers and what it makes of their draws.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::Result;
use tokio::sync::mpsc::UnboundedSender;

use super::disk::Restore;
use super::guide::Guide;
use super::{Counts, Event, Finish, Limits, Priority, Request, Shown, Summary, Turns};
use crate::draft::{Ask, Trail, Tree};
use crate::program::{Batch, Encoder, Node, Outcome, Output, PAGE_SLOTS, PageId, Relocation, Residence, address};
use crate::sampling::{Flow, Logprobs, NotFinite, Sampling, Scoring, Steering, Tally};

/// For a lane or a snapshot. Later ones are larger.
pub fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub struct Lane {
    pub id: u64,
    pub priority: Priority,
    /// Prompt and reply.
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
    images: Vec<Shown>,
    /// Set if it has any: its tokens, with their hashes over them.
    keys: Option<Vec<u32>>,
    /// Tokens whose state is in `pages`. The last token never is: its row gives the next one.
    pub stored: usize,
    pub pages: Vec<PageId>,
    /// Which recurrent state and windows are the lane's, while it runs.
    pub home: usize,
    /// The drafts of the last pass that its home has yet to take in, by their numbers in that pass.
    pub replay: Vec<usize>,
    /// Whether it may use the prefix cache.
    pub cache: bool,
    /// The positions ahead at which a chunk must end, for a snapshot to be taken.
    pub marks: BTreeSet<usize>,
    /// What is being read for it from disk. It has no rows meanwhile.
    pub restore: Option<Restore>,
    /// While it waits for another lane to fill a prefix that they share: that lane's id, and the prefix's length.
    pub follows: Option<(u64, usize)>,
    /// The lengths of the prefixes ahead that other lanes wait for.
    pub awaited: BTreeSet<usize>,
    turns: Turns,
    /// The tokens of its prompt that it never had to compute.
    cached: usize,
    /// The most that `tokens` may grow to.
    limit: usize,
    sampling: Sampling,
    draft: bool,
    guide: Guide,
    /// Counts every token in `tokens`.
    tally: Option<Arc<Tally>>,
    scoring: Option<Arc<Scoring>>,
    events: UnboundedSender<Event>,
    counts: Counts,
    /// When it last had a row, or else arrived.
    pub served: Instant,
    submitted: Instant,
    first_pass: Option<Instant>,
    first_token: Option<Instant>,
}

/// A lane's part of one pass: its next `chunk` tokens, and drafts after them if they reach its last.
#[derive(Default)]
pub struct Window {
    pub chunk: usize,
    pub tree: Tree,
    /// The pass's index for its first row, and its number for the first of those drafts.
    pub first_row: usize,
    pub first_draft: usize,
}

/// What a pass did for a lane.
#[derive(Default)]
pub struct Progress {
    pub tokens: Vec<u32>,
    pub logprobs: Vec<Logprobs>,
    /// The rows that were committed, by their indices in the pass.
    pub rows: Vec<usize>,
    pub counts: Counts,
    pub end: Option<Result<Finish, String>>,
}

impl Lane {
    pub fn new(request: Request, limits: Limits, events: UnboundedSender<Event>) -> Self {
        let Request { prompt, images, turns, cache, max_tokens, sampling, draft, constraint, penalties, .. } = request;
        let (scoring, priority, mut keys) = (request.scoring, request.priority, None);
        images.iter().for_each(|image| image.stamp(keys.get_or_insert_with(|| prompt.clone())));
        Self {
            id: next_id(),
            priority,
            prompt_len: prompt.len(),
            limit: prompt.len().saturating_add(max_tokens.max(1)).min(limits.context),
            tally: Tally::new(&penalties, &prompt).map(Arc::new),
            tokens: prompt,
            images,
            keys,
            stored: 0,
            pages: Vec::new(),
            home: 0,
            replay: Vec::new(),
            cache,
            marks: BTreeSet::new(),
            restore: None,
            follows: None,
            awaited: BTreeSet::new(),
            turns,
            cached: 0,
            sampling,
            draft,
            guide: Guide::new(constraint, limits.vocabulary),
            scoring: scoring.map(Arc::new),
            events,
            counts: Counts::default(),
            served: Instant::now(),
            submitted: Instant::now(),
            first_pass: None,
            first_token: None,
        }
    }

    /// What its positions are known by in the cache and on disk.
    pub fn keys(&self) -> &[u32] {
        self.keys.as_ref().unwrap_or(&self.tokens)
    }

    /// The same, with its pages for the cache to change.
    pub fn keys_and_pages(&mut self) -> (&[u32], &mut Vec<PageId>) {
        (self.keys.as_ref().unwrap_or(&self.tokens), &mut self.pages)
    }

    /// Tokens that have yet to be rows.
    pub fn backlog(&self) -> usize {
        self.tokens.len() - self.stored
    }

    pub fn is_decoding(&self) -> bool {
        self.backlog() == 1 && self.restore.is_none()
    }

    /// The most prompt rows that it can take in one pass.
    pub fn next_chunk(&self) -> usize {
        let end = self.marks.first().copied().unwrap_or(self.tokens.len());
        if self.restore.is_some() { 0 } else { end - self.stored }
    }

    /// Its first `stored` tokens have come from the cache.
    pub fn resume_at(&mut self, stored: usize) {
        self.stored = stored;
        self.marks.retain(|&mark| mark > stored);
        if self.first_pass.is_none() {
            self.cached = stored;
        }
    }

    /// Marks where later requests are likely to part from this one: after the system text, before the reply, and at the
    /// turn where it parted from an earlier request itself, with which it has `seen` tokens in common.
    pub fn plan_marks(&mut self, seen: usize) {
        let parting = self.turn_by(seen).filter(|&turn| turn >= self.stored + PAGE_SLOTS);
        let marks = [self.turns.ends.first().copied(), parting, Some(self.history_end())].into_iter().flatten();
        self.marks = marks.filter(|&mark| self.stored < mark && mark < self.prompt_len).collect();
    }

    /// Before the few tokens that open the reply, which the next turn may spell otherwise.
    pub fn history_end(&self) -> usize {
        let last = self.prompt_len - 1;
        self.turn_by(last).filter(|turn| turn + PAGE_SLOTS >= last).unwrap_or(last)
    }

    /// Whether the user's own message ends at this position.
    pub fn is_anchor(&self, position: usize) -> bool {
        self.turns.user_spoke_last && position == self.history_end()
    }

    fn turn_by(&self, position: usize) -> Option<usize> {
        self.turns.ends.iter().copied().rfind(|&turn| turn <= position && turn < self.prompt_len)
    }

    /// Has a lane that shares its first `shared` tokens wait for it, and returns up to where. If it `needs_snapshots`,
    /// it takes one there, or at a mark just before.
    pub fn lead(&mut self, shared: usize, needs_snapshots: bool) -> usize {
        let near = self.marks.range(shared.saturating_sub(PAGE_SLOTS - 1)..=shared).next_back();
        let end = near.copied().unwrap_or(shared);
        self.marks.extend(needs_snapshots.then_some(end));
        self.awaited.insert(end);
        end
    }

    /// The rows until it, or a lane that waits for it, can go on.
    pub fn rows_to_go(&self) -> usize {
        self.awaited.range(self.stored + 1..).next().map_or(self.backlog(), |end| end - self.stored)
    }

    /// It has given up its pages and its home.
    pub fn vacate(&mut self) {
        (self.stored, self.restore) = (0, None);
        self.replay.clear();
        self.marks.clear();
        self.awaited.clear();
    }

    pub fn is_cancelled(&self) -> bool {
        self.events.is_closed()
    }

    /// Lanes are served in this order, and paused in its reverse.
    pub fn rank(&self) -> (Priority, u64) {
        (self.priority, self.id)
    }

    pub fn is_restricted(&self) -> bool {
        self.guide.restricts()
    }

    /// The deepest draft that this round could use.
    fn depth(&self) -> usize {
        if self.draft && self.is_decoding() { self.limit - self.tokens.len() - 1 } else { 0 }
    }

    pub fn ask(&self) -> Option<Ask<'_>> {
        let depth = self.depth();
        let generated = self.tokens.len() - self.prompt_len;
        let residence = Residence { pages: &self.pages, home: self.home, replay: &self.replay };
        let ask = Ask { id: self.id, tokens: &self.tokens, generated, depth, sampling: self.sampling, residence };
        (depth > 0).then_some(ask)
    }

    /// What a drafter must know of the pass that made this progress.
    pub fn trail<'a>(&'a self, Progress { rows, .. }: &'a Progress) -> Option<Trail<'a>> {
        let trail = Trail { id: self.id, tokens: &self.tokens, start: self.stored - rows.len(), rows };
        (self.draft && !rows.is_empty()).then_some(trail)
    }

    /// Has the constraint vet `tree`, as [`Guide::explore`] does. A restricted lane must do so before it joins a pass.
    pub fn explore(&mut self, tree: &mut Tree, room: usize) {
        *tree = self.guide.explore(tree, self.depth(), room);
    }

    /// Adds the window's rows to a pass. The last token and every draft want a draw.
    pub fn join(&mut self, batch: &mut Batch, window: &mut Window) {
        self.served = Instant::now();
        self.first_pass.get_or_insert(self.served);
        let mut nodes = Node::chain(&self.tokens[self.stored..][..window.chunk]);
        if window.chunk == self.backlog() {
            let (pending, output) = (window.chunk - 1, Some(Output::Draw(self.sampling)));
            nodes[pending].output = output;
            nodes.extend(window.tree.drafts().iter().map(|draft| Node {
                token: draft.token,
                parent: Some(draft.parent.map_or(pending, |parent| window.chunk + parent)),
                output,
            }));
        }
        window.first_row = batch.rows.len();
        batch.push(&self.pages, self.stored, &nodes, 0);
        batch.follow(&self.tokens[..self.stored]);
        if self.is_restricted() || self.tally.is_some() || self.scoring.is_some() {
            let drawing = batch.rows[window.first_row..].iter_mut().filter(|row| row.output.is_some());
            for (at, row) in drawing.enumerate() {
                row.steering = self.steering(window.tree.path(at.checked_sub(1)));
            }
        }
        window.first_draft = batch.recur(self.home, std::mem::take(&mut self.replay), window.chunk);
    }

    pub fn needs_encoder(&self) -> bool {
        self.restore.is_none() && self.images.iter().any(|image| image.is_awaited(self.stored))
    }

    /// After [`Self::join`]. An image is encoded when a pass first reaches it, and so never if it came from the cache.
    pub fn show(&mut self, batch: &mut Batch, window: &Window, encoder: &mut dyn Encoder) -> Result<()> {
        batch.show(self.images.iter().map(|image| image.picture).collect());
        let positions = self.stored..self.stored + window.chunk;
        self.images.iter_mut().try_for_each(|image| image.give((batch, window.first_row), positions.clone(), encoder))
    }

    /// For the row that ends this path of drafts. None keeps it on the plain draw, as while reasoning is unmasked.
    fn steering(&self, drafts: Vec<u32>) -> Option<Steering> {
        let (mask, tally, scoring) = (self.guide.mask_after(&drafts), self.tally.clone(), self.scoring.clone());
        (mask.is_some() || tally.is_some() || scoring.is_some()).then_some(Steering { mask, tally, drafts, scoring })
    }

    /// Takes the window's draws from `outcomes`, and walks the tree for as long as a child equals the draw. Each token
    /// is the draw of a row that saw exactly the tokens before it, so the reply is the serial one.
    pub fn advance(
        &mut self,
        window: &Window,
        outcomes: &mut impl Iterator<Item = Outcome>,
        relocations: &mut Vec<Relocation>,
    ) -> Progress {
        self.stored += window.chunk;
        let first_draft_row = window.first_row + window.chunk;
        let mut progress = Progress { rows: (window.first_row..first_draft_row).collect(), ..Progress::default() };
        if self.stored < self.tokens.len() {
            return progress;
        }
        let (tree, first_draft_slot) = (&window.tree, self.stored);
        let draws: Vec<Outcome> = outcomes.take(1 + tree.drafts().len()).collect();
        progress.counts = Counts { rounds: 1, drafted: tree.drafts().len() as u64, accepted: 0 };

        let mut node: Option<usize> = None;
        loop {
            let token = match self.commit(&draws[node.map_or(0, |draft| draft + 1)], &mut progress) {
                Ok(token) => token,
                Err(fault) => {
                    progress.end = Some(Err(fault));
                    break;
                }
            };
            node = tree.child(node, token);
            progress.counts.accepted += u64::from(node.is_some());
            let Some(draft) = node.filter(|_| progress.end.is_none()) else { break };
            if first_draft_slot + draft != self.stored {
                let [from, to] = [first_draft_slot + draft, self.stored].map(|slot| address(&self.pages, slot));
                relocations.push(Relocation { from, to });
            }
            self.replay.push(window.first_draft + draft);
            progress.rows.push(first_draft_row + draft);
            self.stored += 1;
        }
        self.counts += progress.counts;
        self.first_token.get_or_insert_with(Instant::now);
        progress
    }

    /// Makes a draw the reply's next token, and notes whether that ends the reply.
    fn commit(&mut self, draw: &Outcome, progress: &mut Progress) -> Result<u32, String> {
        let (token, logprobs) = match draw {
            Outcome::Token(token) => (*token, None),
            Outcome::Scored(token, logprobs) => (*token, Some(logprobs.clone())),
            _ => return Err(NotFinite.to_string()),
        };
        progress.end = match self.guide.commit(token) {
            Flow::Continue => (self.tokens.len() + 1 >= self.limit).then_some(Ok(Finish::Length)),
            Flow::Finished => Some(Ok(Finish::Stop)),
            Flow::Failed(fault) => return Err(fault),
        };
        self.tokens.push(token);
        self.keys.iter_mut().for_each(|keys| keys.push(token));
        self.tally.iter_mut().for_each(|tally| Arc::make_mut(tally).record(token));
        progress.tokens.push(token);
        progress.logprobs.extend(logprobs);
        Ok(token)
    }

    pub fn summary(&self, finish: Finish) -> Summary {
        let now = Instant::now();
        let (first_pass, first_token) = (self.first_pass.unwrap_or(now), self.first_token.unwrap_or(now));
        Summary {
            finish,
            counts: self.counts,
            cached: self.cached,
            queued: first_pass - self.submitted,
            prefill: first_token - first_pass,
            decode: now - first_token,
        }
    }

    /// A reader that has gone is noticed at the start of the next round.
    pub fn send(&self, event: Event) {
        let _ = self.events.send(event);
    }
}
