//! A program's keys, values and notes on the GPU, and the moves and copies of them. A drafter may share its target's.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};

use super::args::{self, LANES, MAX_MOVES};
use super::{Gpu, Grid, Memory, Stream};
use crate::program::{Capacity, KvType, PAGE_SLOTS, PageId, Program, Relocation, Store, Windows};

/// The part of a page of notes from which one block moves slots.
const MOVED_BYTES: u32 = (16 * LANES * PAGE_SLOTS) as u32;

pub struct Paged<S: Stream> {
    /// One for each of the program's states, and one for each of its layers of notes.
    pub states: Vec<args::State>,
    pub notes: Vec<args::Notes>,
    stored: KvType,
    stores: Vec<Layers<S>>,
    windows: Mutex<Option<Windows>>,
}

/// Those of one [`Store`].
struct Layers<S: Stream> {
    pages: usize,
    /// With the bytes of a page in each.
    memory: Vec<(S::Memory, usize)>,
    states: Table<S>,
    notes: Table<S>,
}

/// The layers that one kernel relocates, on the device.
struct Table<S: Stream> {
    memory: S::Memory,
    layers: usize,
    /// The most blocks that one needs.
    parts: usize,
}

impl<S: Stream> Table<S> {
    fn new(stream: &S, layers: &[args::State], parts: impl Fn(&args::State) -> u32) -> Result<Self> {
        let parts = layers.iter().map(parts).max().unwrap_or(0) as usize;
        Ok(Self { memory: stream.copied(layers)?, layers: layers.len(), parts })
    }
}

impl<S: Stream> Paged<S> {
    pub fn new(stream: &S, program: &Program, capacity: Capacity) -> Result<Self> {
        let fill = if capacity.poisoned { 0xff } else { 0 };
        let mut states = vec![args::State::default(); program.states.len()];
        let (mut notes, mut stores) = (vec![args::Notes::default(); program.notes.len()], Vec::new());
        for store in Store::BOTH {
            let (pages, mut memory) = (program.pages_in(store, capacity), Vec::new());
            ensure!(pages * PAGE_SLOTS <= i32::MAX as usize, "a GPU cannot address so many pages");
            let mut allocate = |page_bytes: usize, beyond: usize| {
                let layer =
                    stream.filled(pages * page_bytes + beyond, fill).context("making room for keys and values")?;
                let address = layer.address();
                memory.push((layer, page_bytes));
                anyhow::Ok(address)
            };
            let (mut own_states, mut own_notes) = (Vec::new(), Vec::new());
            for (state, args) in program.states.iter().zip(&mut states).filter(|(state, _)| state.store() == store) {
                *args = args::State {
                    blocks: allocate(state.page_bytes(), 0)?,
                    heads: state.heads as u32,
                    head_dim: state.head_dim as u32,
                    bits: state.stored.bits() as u32,
                    block_bytes: state.block_bytes() as u32,
                };
                own_states.push(*args);
            }
            for (layer, args) in program.notes.iter().zip(&mut notes).filter(|(layer, _)| layer.store() == store) {
                *args = args::Notes {
                    values: allocate(layer.page_bytes(), layer.recent_bytes(capacity.rows))?,
                    width: layer.width as u32,
                    slice: layer.slice() as u32,
                    group: layer.group as u32,
                    most_recent: layer.most_recent() as u32,
                    annex: (pages * PAGE_SLOTS) as u32,
                };
                own_notes.push((*args).into());
            }
            let states = Table::new(stream, &own_states, |state| state.heads)?;
            let notes = Table::new(stream, &own_notes, |notes| notes.block_bytes.div_ceil(MOVED_BYTES))?;
            stores.push(Layers { pages, memory, states, notes });
        }
        Ok(Self { states, notes, stored: program.kv_type(), stores, windows: Windows::of(program, capacity).into() })
    }

    pub fn windows(&self) -> MutexGuard<'_, Option<Windows>> {
        self.windows.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Where a page lies in each layer: its memory, and its bytes there.
    pub fn places(&self, store: Store, page: PageId) -> Vec<(&S::Memory, Range<usize>)> {
        let (layers, page) = (&self.stores[store as usize].memory, page as usize);
        layers.iter().map(|(layer, bytes)| (layer, page * bytes..(page + 1) * bytes)).collect()
    }

    pub fn relocate(
        &self,
        gpu: &impl Gpu<Stream = S, Kernel = S::Kernel>,
        stream: &S,
        store: Store,
        mut relocations: &[Relocation],
    ) -> Result<()> {
        let Layers { pages, states, notes, .. } = &self.stores[store as usize];
        let is_within = |copy: &Relocation| copy.from.max(copy.to) < pages * PAGE_SLOTS;
        ensure!(relocations.iter().all(is_within), "a relocation is past the last page");
        let states = (states.layers > 0).then(|| (states, &gpu.paged(self.stored).relocate));
        let notes = (notes.layers > 0).then(|| (notes, &gpu.braided().relocate_notes));
        while !relocations.is_empty() {
            let (together, rest) = relocations.split_at(independent(relocations));
            let mut args = args::Relocate::default();
            for (index, copy) in together.iter().enumerate() {
                (args.from[index], args.to[index]) = (copy.from as u32, copy.to as u32);
            }
            for (table, kernel) in states.into_iter().chain(notes) {
                let grid =
                    Grid { parts: table.parts, rows: table.layers, threads: together.len() * LANES, shared_bytes: 0 };
                stream.launch(kernel, grid, args::Relocate { states: table.memory.address(), ..args })?;
            }
            relocations = rest;
        }
        Ok(())
    }
}

/// How many of the first copies one launch can make, given that it reads all their sources before it writes.
fn independent(copies: &[Relocation]) -> usize {
    let most = copies.len().min(MAX_MOVES);
    let follows = |at: usize| copies[..at].iter().any(|earlier| [copies[at].from, copies[at].to].contains(&earlier.to));
    (1..most).find(|&at| follows(at)).unwrap_or(most)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_share_a_launch_until_one_needs_an_earlier_one() {
        let count = |pairs: &[(usize, usize)]| {
            independent(&pairs.iter().map(|&(from, to)| Relocation { from, to }).collect::<Vec<_>>())
        };
        assert_eq!(count(&[(2, 1), (3, 2), (5, 3)]), 3);
        assert_eq!(count(&[(2, 1), (4, 3), (1, 0)]), 2);
        assert_eq!(count(&[(2, 1), (3, 1)]), 1);
        assert_eq!(count(&(0..50).map(|at| (at + 1, at)).collect::<Vec<_>>()), MAX_MOVES);
    }
}
