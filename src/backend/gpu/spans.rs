//! Attention's work list: which task takes which queries over which positions. It follows the whole batch, and
//! changes no bit, as every span ends where a split does, and leaves out of its first only keys that no query sees.

use std::ops::Range;

use super::args::Span;
use crate::program::{Capacity, PAGE_SLOTS, Row};

/// The most partials that a row needs when its splits are joined in the kernel: one for the positions that it shares
/// with its neighbours, and one for each split that its detour touches.
const FOLDED_PARTIALS: usize = 3;
/// Room for further partials, which let many tasks share a few rows' long context.
const SPARE_PARTIALS: usize = 8192;
const SPARE_BYTES: usize = 256 << 20;

/// Short splits spread a short context over the GPU; long ones keep a long context's merge short. As in
/// kernels/portable/spans.h.
fn split_length(position: usize) -> usize {
    match position {
        ..2048 => 128,
        2048..4096 => 256,
        _ => 512,
    }
}

/// How many splits hold the first `positions`.
fn splits(positions: usize) -> usize {
    let within = |range: Range<usize>| {
        (positions.clamp(range.start, range.end) - range.start).div_ceil(split_length(range.start))
    };
    within(0..2048) + within(2048..4096) + within(4096..usize::MAX)
}

/// How a GPU's attention takes its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Breadth {
    /// The most queries in a span.
    pub queries: usize,
    /// How many tasks run at once. Each is one key head of one span.
    pub tasks: usize,
}

/// The shape of some layers' attention, and the GPU that runs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    pub kv_heads: usize,
    /// The query heads that share a key head.
    pub group: usize,
    pub head_dim: usize,
    /// Set if the pages before it may be gone.
    pub window: Option<usize>,
    pub breadth: Breadth,
}

impl Geometry {
    /// A window is as short as a short context, however far into a text.
    pub fn longest_split(&self) -> usize {
        split_length(if self.window.is_some() { 0 } else { usize::MAX })
    }

    /// The positions of the split that has this one.
    fn split(&self, position: usize) -> Range<usize> {
        let length = split_length(position).min(self.longest_split());
        position / length * length..(position / length + 1) * length
    }

    /// The start of the first page in which any of the rows sees a key.
    fn first_page(&self, rows: &[Row]) -> usize {
        let earliest = rows.iter().map(|row| row.position as usize + 1).min().unwrap_or(0);
        self.window.map_or(0, |window| earliest.saturating_sub(window) / PAGE_SLOTS * PAGE_SLOTS)
    }

    /// How many splits hold these positions, which without a window start at 0.
    fn splits(&self, positions: Range<usize>) -> usize {
        let length = self.longest_split();
        self.window.map_or(splits(positions.end), |_| positions.end.div_ceil(length) - positions.start / length)
    }

    fn first_detoured_split(&self, row: &Row) -> Option<usize> {
        (!row.detour.is_empty()).then(|| self.split(row.direct()).start)
    }

    pub fn max_partials(&self, capacity: Capacity) -> usize {
        let spare = SPARE_PARTIALS.min(SPARE_BYTES / self.partial_bytes());
        FOLDED_PARTIALS * capacity.rows + (capacity.rows * splits(capacity.slots)).min(spare)
    }

    pub fn max_spans(&self, capacity: Capacity) -> usize {
        self.max_partials(capacity) * (self.group.div_ceil(self.breadth.queries) + 1)
    }

    /// The bytes of one row's result over one span.
    pub fn partial_bytes(&self) -> usize {
        self.kv_heads * self.group * (self.head_dim + 4) * size_of::<f32>()
    }
}

/// A pass's spans, as its sequences are added.
pub struct Plan<'a> {
    geometry: Geometry,
    rows: &'a [Row],
    /// Where each row's detour or list lies in the pass's tables.
    detours: &'a [u32],
    spare: usize,
    pub spans: Vec<Span>,
    /// How many partials each row has.
    pub partials: Vec<u32>,
}

impl<'a> Plan<'a> {
    pub fn new(geometry: Geometry, capacity: Capacity, rows: &'a [Row], detours: &'a [u32]) -> Self {
        let spare = geometry.max_partials(capacity) - FOLDED_PARTIALS * rows.len();
        Self { geometry, rows, detours, spare, spans: Vec::new(), partials: vec![0; rows.len()] }
    }

    /// Adds one sequence's rows. `pages` is where its pages lie in the pass's tables.
    pub fn add_sequence(&mut self, rows: Range<usize>, pages: u32) {
        let geometry @ Geometry { kv_heads, group, breadth, .. } = self.geometry;
        if self.spreads(rows.clone(), (rows.len() * group).div_ceil(breadth.queries) * kv_heads) {
            self.add_rows(rows, pages, false);
        } else {
            for alike in self.runs(rows, |a, b| geometry.first_detoured_split(a) == geometry.first_detoured_split(b)) {
                self.add_rows(alike, pages, true);
            }
        }
    }

    /// The same for rows that each have a list, which is as long as their horizon.
    pub fn add_lists(&mut self, rows: Range<usize>) {
        let Geometry { kv_heads, group, breadth, .. } = self.geometry;
        let fold = !self.spreads(rows.clone(), rows.len() * group.div_ceil(breadth.queries) * kv_heads);
        for row in rows {
            let first = self.spans.len();
            self.add_rows(row..row + 1, 0, fold);
            self.spans[first..].iter_mut().for_each(|span| (span.detour, span.direct) = (self.detours[row], 0));
        }
    }

    /// Whether rows with so few `tasks` get a span for each split. It then sets their partials aside.
    fn spreads(&mut self, rows: Range<usize>, tasks: usize) -> bool {
        let (own, geometry) = (&self.rows[rows], self.geometry);
        let first = geometry.first_page(own);
        let partials: usize = own.iter().map(|row| geometry.splits(first..row.horizon as usize)).sum();
        let spreads = 4 * tasks < geometry.breadth.tasks && partials <= self.spare;
        self.spare -= if spreads { partials } else { 0 };
        spreads
    }

    /// The rows share spans up to the first detour's split, all as one if they `fold`. From there each branch has its
    /// own.
    fn add_rows(&mut self, range: Range<usize>, pages: u32, fold: bool) {
        let (rows, geometry) = (&self.rows[range.clone()], self.geometry);
        let end = rows.iter().map(|row| row.horizon as usize).max().unwrap_or(0);
        let shared_end = rows.iter().filter_map(|row| geometry.first_detoured_split(row)).min().unwrap_or(end);
        let branches = self.runs(range.clone(), is_ancestor);
        let (mut start, mut partial) = (geometry.first_page(rows), 0);
        while start < end {
            let stop = if fold && start < shared_end { shared_end } else { geometry.split(start).end };
            let span = Span { start: start as u32, end: stop as u32, partial, pages, ..Span::default() };
            if start < shared_end {
                self.add_spans(range.clone(), Span { direct: u32::MAX, ..span });
            } else {
                for branch in &branches {
                    let tip = branch.end - 1;
                    let (detour, direct) = (self.detours[tip], self.rows[tip].direct() as u32);
                    self.add_spans(branch.clone(), Span { detour, direct, ..span });
                }
            }
            for (row, partials) in rows.iter().zip(&mut self.partials[range.clone()]) {
                *partials += u32::from(row.horizon as usize > start);
            }
            (start, partial) = (stop, partial + 1);
        }
    }

    /// Deals the rows' queries out to copies of `span`, each cut short at its rows' horizon and their window. A copy
    /// keeps at least a page, so that it writes their partials.
    fn add_spans(&mut self, rows: Range<usize>, span: Span) {
        let (group, most) = (self.geometry.group, self.geometry.breadth.queries);
        for first in (rows.start * group..rows.end * group).step_by(most) {
            let last = (first + most).min(rows.end * group) - 1;
            let own = &self.rows[first / group..=last / group];
            let seen = own.iter().map(|row| row.horizon).max().unwrap_or(0);
            if seen > span.start {
                let (first_query, queries) = (first as u32, (last + 1 - first) as u32);
                let last_page = (span.end - 1) / PAGE_SLOTS as u32 * PAGE_SLOTS as u32;
                let start = (self.geometry.first_page(own) as u32).clamp(span.start, last_page);
                self.spans.push(Span { first_query, queries, start, end: span.end.min(seen), ..span });
            }
        }
    }

    /// Cuts `rows` wherever two neighbours are not `together`.
    fn runs(&self, rows: Range<usize>, together: impl FnMut(&Row, &Row) -> bool) -> Vec<Range<usize>> {
        let lengths = self.rows[rows.clone()].chunk_by(together).map(<[Row]>::len);
        lengths.scan(rows.start, |start, len| Some(std::mem::replace(start, *start + len)..*start)).collect()
    }
}

fn is_ancestor(earlier: &Row, later: &Row) -> bool {
    earlier.position < later.position && later.slot_of(earlier.position as usize) == earlier.slot as usize
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::program::{Batch, MAX_DETOUR, Node};
    use crate::testing::seeded;

    /// A first branch of `trunk` nodes, then nodes that each pick an earlier one as parent.
    fn tree(trunk: usize, picks: &[usize]) -> Vec<Node> {
        let mut nodes = Node::chain(&vec![0; trunk]);
        let parents = picks.iter().take(MAX_DETOUR).enumerate().map(|(index, pick)| Some(pick % (trunk + index)));
        nodes.extend(parents.map(|parent| Node { token: 0, parent, output: None }));
        nodes
    }

    /// Committed tokens, a trunk and picks.
    fn any_tree() -> impl Strategy<Value = (usize, usize, Vec<usize>)> {
        let committed = prop_oneof![0usize..300, 1900usize..2100, 4000usize..20_000];
        (committed, prop_oneof![1usize..5, 1usize..200], prop::collection::vec(any::<usize>(), 0..20))
    }

    proptest! {
        #![proptest_config(seeded(150))]

        #[test]
        fn every_query_meets_each_of_its_keys_once_and_in_order(
            trees in prop::collection::vec(any_tree(), 1..4),
            group in prop::sample::select(vec![1usize, 3, 4, 70]),
            queries in prop::sample::select(vec![8usize, 64]),
            tasks in prop::sample::select(vec![1usize, 264, 100_000]),
            window in prop::option::of(prop_oneof![1usize..200, Just(1024)]),
        ) {
            let mut batch = Batch::default();
            for (committed, trunk, picks) in &trees {
                batch.push(&[0; 400], *committed, &tree(*trunk, picks), 0);
            }
            let rows = &batch.rows;
            let capacity = Capacity { rows: rows.len(), outputs: 0, slots: 21_000, pages: 400, sequences: 1, poisoned: false };
            let geometry = Geometry { kv_heads: 2, group, head_dim: 64, window, breadth: Breadth { queries, tasks } };
            // Here a detour's offset is its row's index.
            let detours: Vec<u32> = (0..rows.len() as u32).collect();
            let mut plan = Plan::new(geometry, capacity, rows, &detours);
            for (sequence, pages) in batch.sequences.iter().zip(0..) {
                plan.add_sequence(sequence.rows.clone(), pages);
            }
            prop_assert!(plan.partials.iter().sum::<u32>() as usize <= geometry.max_partials(capacity));
            prop_assert!(plan.spans.len() <= geometry.max_spans(capacity));

            // How far each query has got, in positions and in partials.
            let first_seen = |row: &Row| (row.position + 1).saturating_sub(window.unwrap_or(1 << 20) as u32);
            let mut reached = Vec::from_iter(rows.iter().flat_map(|row| vec![(first_seen(row), 0); group]));
            for span in &plan.spans {
                let oldest = first_seen(&rows[batch.sequences[span.pages as usize].rows.start]);
                prop_assert!(span.start.is_multiple_of(PAGE_SLOTS as u32) && span.start + PAGE_SLOTS as u32 > oldest);
                for query in span.first_query as usize..(span.first_query + span.queries) as usize {
                    let row = &rows[query / group];
                    if row.position < span.start {
                        continue;
                    }
                    prop_assert_eq!((span.pages as usize, span.partial), (row.sequence, reached[query].1));
                    prop_assert_eq!(span.start.max(first_seen(row)), reached[query].0);
                    let starts_split = geometry.split(span.start as usize).start == span.start as usize;
                    prop_assert!(starts_split || span.start <= first_seen(row));
                    let end = span.end.min(row.position + 1);
                    for position in (span.direct.min(row.direct() as u32).max(span.start)..end).map(|at| at as usize) {
                        let step = position.checked_sub(span.direct as usize);
                        let slot = step.map_or(position, |step| rows[span.detour as usize].detour[step] as usize);
                        prop_assert_eq!(slot, row.slot_of(position));
                    }
                    reached[query] = (end.max(first_seen(row)), span.partial + 1);
                }
            }
            for (query, reached) in reached.into_iter().enumerate() {
                prop_assert_eq!(reached, (rows[query / group].position + 1, plan.partials[query / group]));
            }
        }
    }
}
