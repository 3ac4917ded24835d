//! Attention over a list of keys that each row makes for itself, a *wave* of rows at a time.
//!
//! Where all heads share one key, a lane owns a head. Paged keys are gathered into pages of the row's own, and go
//! through ordinary attention, which gives the same bits as it does in place.

use std::ops::Range;

use super::Cpu;
use super::attention::Attention;
use super::buffers::Buffers;
use super::notes::{Notebook, Recent, widen};
use super::rowwise::{self, LANES};
use super::runner::{Machine, Pass};
use crate::program::{
    Batch, Capacity, Index, Keys, Listing, Node, NotesId, PAGE_SLOTS, PageId, Program, Sparse, StateId,
};
use crate::sampling::math::exp;

/// Keys that are scored together. Their sums fill twelve of AVX2's registers.
const TILE: usize = 6;
/// The pools that one task scores.
const RUN: usize = 128 * TILE;

/// A value for each of [`LANES`] heads.
type Heads = [f32; LANES];

fn wave_rows(cpu: &Cpu) -> usize {
    cpu.pool.threads().max(8)
}

/// The most that a wave takes.
pub fn scratch_bytes(cpu: &Cpu, program: &Program, op: &Sparse, Capacity { slots, .. }: Capacity) -> usize {
    let Some(listing) = op.listing(program) else { return 0 };
    let gathered = match op.keys {
        Keys::Paged(state) => listing.longest(slots).div_ceil(PAGE_SLOTS) * program.states[state.0].page_bytes(),
        Keys::Latent(_) => listing.longest(slots) * (size_of::<Heads>() + size_of::<&[u16]>()),
    };
    // Each score, and its copy and its index while the highest are found.
    wave_rows(cpu) * (gathered + 16 * slots / listing.group)
}

struct Work<'a> {
    cpu: &'a Cpu,
    op: &'a Sparse,
    listing: Option<Listing>,
    pass: &'a Pass<'a>,
    buffers: &'a Buffers,
    recent: &'a Recent,
    sinks: &'a [f32],
}

impl Machine {
    pub fn sparse(&mut self, op: &Sparse, pass: &Pass, rows: usize) {
        let Self { cpu, weights, buffers, recent, gathered, .. } = self;
        let (listing, sinks) = (op.listing(pass.program), op.sinks.map_or(&[][..], |sinks| weights.vector(sinks)));
        buffers.write(op.out, rows, |buffers, out| {
            let (work, width) = (Work { cpu, op, listing, pass, buffers, recent, sinks }, out.len() / rows);
            if let (Keys::Paged(state), false) = (op.keys, (0..rows).any(|row| work.must_choose(row))) {
                return work.attend_paged(state, pass.batches[0], None, 0..rows, out);
            }
            for (wave, out) in out.chunks_mut(wave_rows(cpu) * width).enumerate() {
                let rows = wave * wave_rows(cpu)..wave * wave_rows(cpu) + out.len() / width;
                let chosen = work.choose(rows.clone());
                match op.keys {
                    Keys::Paged(state) => work.attend_gathered(state, rows, &chosen, gathered, out),
                    Keys::Latent(notes) => work.attend_latent(notes, rows, &chosen, out),
                }
            }
        });
    }
}

impl<'a> Work<'a> {
    fn position(&self, row: usize) -> usize {
        self.pass.batches[0].rows[row].position as usize
    }

    fn must_choose(&self, row: usize) -> bool {
        self.listing.is_some_and(|listing| listing.must_choose(self.position(row)))
    }

    fn notebook(&self, notes: NotesId) -> Notebook<'a> {
        Notebook::new(self.pass.pages, self.pass.batches, notes)
    }

    /// Each row's groups, in the order of the text.
    fn choose(&self, rows: Range<usize>) -> Vec<Vec<usize>> {
        let whole = |row: usize| self.listing.map_or(0, |listing| (self.position(row) + 1) / listing.group);
        let mut chosen = Vec::from_iter(rows.clone().map(|row| Vec::from_iter(0..whole(row))));
        let longest = rows.clone().filter(|&row| self.must_choose(row)).map(whole).max();
        let (Some(index), Some(longest)) = (self.op.index, longest) else { return chosen };
        let runs = longest.div_ceil(RUN);
        let mut scores = vec![0.0; rows.len() * runs * RUN];
        self.cpu.for_each_row(&mut scores, RUN, |task, scores| {
            let (row, first) = (rows.start + task / runs, task % runs * RUN);
            if self.must_choose(row) && first < whole(row) {
                self.score(&index, row, first..whole(row).min(first + RUN), scores);
            }
        });
        self.cpu.for_each_row(&mut chosen, 1, |at, chosen| {
            if self.must_choose(rows.start + at) {
                chosen[0] = rowwise::highest(scores[at * runs * RUN..][..chosen[0].len()].to_vec(), index.most);
                chosen[0].sort_unstable();
            }
        });
        chosen
    }

    /// Adds the scores of some pools to `scores`.
    fn score(&self, index: &Index, row: usize, pools: Range<usize>, scores: &mut [f32]) {
        let notebook = self.notebook(index.keys);
        let keys = Vec::from_iter(pools.map(|pool| notebook.pool(&self.recent[index.keys.0], row, pool)));
        let dim = notebook.layer.shape.width;
        for (block, queries) in self.buffers.row(index.queries, row).chunks(LANES * dim).enumerate() {
            let mut weights = [1.0; LANES];
            let own = index.weights.iter().flat_map(|&view| &self.buffers.view(view, row)[block * LANES..]);
            weights.iter_mut().zip(own).for_each(|(weight, own)| *weight = *own);
            for (score, products) in scores.iter_mut().zip(products(self.cpu, queries, 1.0, &keys)) {
                // Written so that a NaN passes through.
                let kept = products.map(|product| if product < 0.0 { 0.0 } else { product });
                *score += rowwise::total(std::array::from_fn(|head| weights[head] * kept[head]));
            }
        }
    }

    /// The positions of some chosen groups, and then those after the last whole one.
    fn positions(&self, row: usize, chosen: &[usize]) -> Vec<usize> {
        let (group, end) = (self.listing.map_or(1, |listing| listing.group), self.position(row) + 1);
        chosen.iter().flat_map(|at| at * group..(at + 1) * group).chain(end / group * group..end).collect()
    }

    fn attend_gathered(
        &self,
        state: StateId,
        rows: Range<usize>,
        chosen: &[Vec<usize>],
        pages: &mut Vec<u8>,
        out: &mut [f32],
    ) {
        let (layer, mut batch) = (self.pass.pages.layer(state), Batch::default());
        let lists = Vec::from_iter(rows.clone().zip(chosen).map(|(row, chosen)| {
            Vec::from_iter(self.positions(row, chosen).into_iter().map(|at| self.pass.batches[0].address_of(row, at)))
        }));
        let each = lists.iter().map(|list| list.len().div_ceil(PAGE_SLOTS)).max().unwrap_or(0);
        let row_bytes = each * layer.shape.page_bytes();
        pages.resize(pages.len().max(rows.len() * row_bytes), 0);
        self.cpu.for_each_row(&mut pages[..rows.len() * row_bytes], row_bytes, |at, own| {
            layer.gather(self.pass.pages.bytes(), &lists[at], own)
        });
        for (at, list) in lists.iter().enumerate() {
            let own = Vec::from_iter((at * each..(at + 1) * each).map(|page| page as PageId));
            batch.push(&own, list.len() - 1, &Node::chain(&[0]), 0);
        }
        self.attend_paged(state, &batch, Some(pages), rows, out);
    }

    fn attend_paged(
        &self,
        state: StateId,
        batch: &Batch,
        gathered: Option<&[u8]>,
        rows: Range<usize>,
        out: &mut [f32],
    ) {
        let (layer, Sparse { query, sight, scale, .. }) = (self.pass.pages.layer(state), *self.op);
        let (layer, memory) = gathered.map_or((layer, self.pass.pages.bytes()), |pages| (layer.alone(), pages));
        let queries = &self.buffers.rows(query, rows.end)[rows.start * (out.len() / rows.len())..];
        Attention { batch, layer, memory, queries, sight, scale }.run(self.cpu, out);
    }

    fn attend_latent(&self, notes: NotesId, rows: Range<usize>, chosen: &[Vec<usize>], out: &mut [f32]) {
        let (latents, width) = (self.notebook(notes), out.len() / rows.len());
        let lists = Vec::from_iter(rows.clone().zip(chosen).map(|(row, chosen)| {
            let seen = self.op.seen(self.position(row), self.pass.batches[0].rows[row].horizon as usize);
            let (positions, pools) = match (self.op.pools, self.listing) {
                (None, Some(_)) => (self.positions(row, chosen), None),
                (pools, _) => (seen.collect(), pools.map(|pools| (self.notebook(pools), &self.recent[pools.0]))),
            };
            let pools = pools.iter().flat_map(|(pools, recent)| chosen.iter().map(|&at| pools.pool(recent, row, at)));
            Vec::from_iter(positions.into_iter().map(|position| latents.note(row, position)).chain(pools))
        }));
        let block_width = LANES * latents.layer.shape.width;
        let mut tasks = Vec::from_iter(out.chunks_mut(width).flat_map(|row| row.chunks_mut(block_width)));
        let blocks = width.div_ceil(block_width);
        self.cpu.for_each_row(&mut tasks, 1, |task, out| {
            let (at, block, out) = (task / blocks, task % blocks, &mut *out[0]);
            let queries = &self.buffers.row(self.op.query, rows.start + at)[block * block_width..][..out.len()];
            let mut sinks = [f32::NEG_INFINITY; LANES];
            sinks.iter_mut().zip(self.sinks.iter().skip(block * LANES)).for_each(|(sink, own)| *sink = *own);
            let mut scores = products(self.cpu, queries, self.op.scale, &lists[at]);
            self.cpu.isa.compile(
                #[inline(always)]
                || mix(&mut scores, sinks, &lists[at], out),
            );
        });
    }
}

/// Widens up to [`TILE`] keys, and leaves the rest of `tile` as it is.
#[inline(always)]
fn widen_tile<'a>(keys: &[&[u16]], tile: &'a mut [f32]) -> [&'a [f32]; TILE] {
    let dim = tile.len() / TILE;
    for (key, wide) in keys.iter().zip(tile.chunks_mut(dim)) {
        wide.iter_mut().zip(*key).for_each(|(wide, &bits)| *wide = widen(bits));
    }
    std::array::from_fn(|key| &tile[key * dim..][..dim])
}

/// Of each key with up to [`LANES`] scaled queries. A product adds its dimensions in order.
fn products(cpu: &Cpu, queries: &[f32], scale: f32, keys: &[&[u16]]) -> Vec<Heads> {
    let dim = keys[0].len();
    let (mut by_dimension, mut tile) = (vec![[0.0; LANES]; dim], vec![0.0; TILE * dim]);
    for (head, query) in queries.chunks(dim).enumerate() {
        by_dimension.iter_mut().zip(query).for_each(|(heads, x)| heads[head] = x * scale);
    }
    let mut products = Vec::with_capacity(keys.len());
    cpu.isa.compile(
        #[inline(always)]
        || {
            for keys in keys.chunks(TILE) {
                let (wide, mut sums) = (widen_tile(keys, &mut tile), [[0.0; LANES]; TILE]);
                for (at, heads) in by_dimension[..dim].iter().enumerate() {
                    for key in 0..TILE {
                        let x = wide[key][at];
                        sums[key] = std::array::from_fn(|head| heads[head].mul_add(x, sums[key][head]));
                    }
                }
                products.extend_from_slice(&sums[..keys.len()]);
            }
        },
    );
    products
}

/// Each head's mix of the keys under the softmax of its `scores`. An output adds its keys in order.
#[inline(always)]
fn mix(scores: &mut [Heads], sinks: Heads, keys: &[&[u16]], out: &mut [f32]) {
    let mut largest = sinks;
    for scores in scores.iter() {
        largest = std::array::from_fn(|head| if scores[head] > largest[head] { scores[head] } else { largest[head] });
    }
    let mut totals: Heads = std::array::from_fn(|head| exp(sinks[head] - largest[head]));
    for scores in scores.iter_mut() {
        *scores = std::array::from_fn(|head| exp(scores[head] - largest[head]));
        rowwise::add(&mut totals, scores);
    }
    let dim = keys[0].len();
    let (mut sums, mut tile) = (vec![[0.0; LANES]; dim], vec![0.0; TILE * dim]);
    for (keys, own) in keys.chunks(TILE).zip(scores.chunks(TILE)) {
        // Keys that are left in the tile have no mass.
        let (wide, mut masses) = (widen_tile(keys, &mut tile), [[0.0; LANES]; TILE]);
        masses[..own.len()].copy_from_slice(own);
        for (at, sum) in sums[..dim].iter_mut().enumerate() {
            let mut own = *sum;
            for key in 0..TILE {
                let x = wide[key][at];
                own = std::array::from_fn(|head| masses[key][head].mul_add(x, own[head]));
            }
            *sum = own;
        }
    }
    for (head, out) in out.chunks_mut(dim).enumerate() {
        out.iter_mut().zip(&sums).for_each(|(out, sum)| *out = sum[head] / totals[head]);
    }
}
