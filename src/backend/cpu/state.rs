//! Paged keys and values in host memory, as *pairs* of neighbouring dimensions: little-endian integers of 4, 2 or 1
//! bytes, with the first dimension in the high half.
//!
//! A page holds every layer of its store, so memory is touched only as pages come into use. Within it each head has a
//! *block*: its keys as `[pair][slot]`, so that a lane owns a score, and then its values as `[slot][pair]`, so that a
//! lane owns an output. A packed block ends with `[group][slot]` words, each a key's scale above a value's.
//!
//! A layer of notes follows those in its page, as `[slot][value]` in bf16.

use std::ops::Range;

use anyhow::Result;
use memmap2::MmapMut;

use super::lanes::Isa;
use super::matmul::to_bf16;
use super::memory::{Disjoint, reserve};
use super::packing::Group;
use crate::program::{
    Capacity, KvState, KvType, Notes, NotesId, PAGE_SLOTS, PageId, Program, Relocation, StateId, Store,
};

pub const GROUP_PAIRS: usize = KvType::GROUP / 2;

pub struct Pages {
    memory: MmapMut,
    layers: Vec<Layer>,
    notes: Vec<NotesLayer>,
    /// The first page of each store.
    first_pages: [Range<usize>; 2],
}

/// Where one layer of notes lies in the first page of its store, in bf16 values.
#[derive(Clone, Copy)]
pub struct NotesLayer {
    pub shape: Notes,
    offset: usize,
    page_len: usize,
}

impl NotesLayer {
    /// Where a slot's values start.
    pub fn start(&self, address: usize) -> usize {
        address / PAGE_SLOTS * self.page_len + self.offset + address % PAGE_SLOTS * self.shape.slice()
    }
}

/// Where one layer lies in the first page of its store, in bytes.
#[derive(Clone, Copy)]
pub struct Layer {
    pub shape: KvState,
    offset: usize,
    pair_bytes: usize,
    block_bytes: usize,
    page_bytes: usize,
}

/// Where one head of one slot has its first pair of keys, its values, and its first scales.
pub struct Slot {
    pub key: usize,
    pub value: usize,
    pub scales: usize,
}

impl Pages {
    pub fn new(program: &Program, capacity: Capacity) -> Result<Self> {
        let [listed, windows] =
            Store::BOTH.map(|store| program.pages_in(store, capacity) * program.page_bytes_in(store));
        let (mut memory, mut offsets) = (reserve(listed + windows)?, [0, listed]);
        let first_pages = Store::BOTH.map(|it| offsets[it as usize]..offsets[it as usize] + program.page_bytes_in(it));
        if capacity.poisoned {
            memory.fill(0xff);
        }
        let layers = program.states.iter().map(|&shape| {
            let (pair_bytes, block_bytes) = (shape.stored.bits() / 4, shape.block_bytes());
            let (offset, page_bytes) = (&mut offsets[shape.store() as usize], program.page_bytes_in(shape.store()));
            let layer = Layer { shape, offset: *offset, pair_bytes, block_bytes, page_bytes };
            *offset += shape.page_bytes();
            layer
        });
        let layers = layers.collect();
        let notes = program.notes.iter().map(|&shape| {
            let (offset, page_bytes) = (&mut offsets[shape.store() as usize], program.page_bytes_in(shape.store()));
            let layer = NotesLayer { shape, offset: *offset / 2, page_len: page_bytes / 2 };
            *offset += shape.page_bytes();
            layer
        });
        Ok(Self { memory, layers, notes: notes.collect(), first_pages })
    }

    pub fn notes(&self, notes: NotesId) -> NotesLayer {
        self.notes[notes.0]
    }

    pub fn layer(&self, state: StateId) -> Layer {
        self.layers[state.0]
    }

    pub fn bytes(&self) -> &[u8] {
        &self.memory
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.memory
    }

    pub fn page(&mut self, store: Store, page: PageId) -> &mut [u8] {
        let first = &self.first_pages[store as usize];
        &mut self.memory[first.start + page as usize * first.len()..][..first.len()]
    }

    pub fn relocate(&mut self, store: Store, relocations: &[Relocation]) {
        let (memory, layers) = (&mut self.memory[..], self.layers.iter().filter(|layer| layer.shape.store() == store));
        for (layer, head) in layers.flat_map(|layer| (0..layer.shape.heads).map(move |head| (layer, head))) {
            let copy_key = match layer.shape.stored {
                KvType::Bf16 => copy_column::<4>,
                KvType::Int8 => copy_column::<2>,
                KvType::Int4 => copy_column::<1>,
            };
            for relocation in relocations {
                let [from, to] = [relocation.from, relocation.to].map(|address| layer.slot(address, head));
                copy_key(memory, from.key, to.key, layer.pairs());
                memory.copy_within(from.value..from.value + layer.pairs() * layer.pair_bytes, to.value);
                copy_column::<4>(memory, from.scales, to.scales, layer.shape.groups());
            }
        }
        for layer in self.notes.iter().filter(|layer| layer.shape.store() == store) {
            for relocation in relocations {
                let [from, to] = [relocation.from, relocation.to].map(|address| 2 * layer.start(address));
                memory.copy_within(from..from + 2 * layer.shape.slice(), to);
            }
        }
    }
}

/// Copies one slot's entries of a `[count][slot]` array.
fn copy_column<const BYTES: usize>(memory: &mut [u8], from: usize, to: usize, count: usize) {
    let entries = memory.as_chunks_mut::<BYTES>().0;
    (0..count).for_each(|at| entries[to / BYTES + at * PAGE_SLOTS] = entries[from / BYTES + at * PAGE_SLOTS]);
}

/// The same between two memories, for the entries of several slots that lie side by side in `run` bytes.
fn copy_columns(from: &[u8], to: &mut [u8], stride: usize, count: usize, run: usize) {
    (0..count).for_each(|at| to[at * stride..][..run].copy_from_slice(&from[at * stride..][..run]));
}

impl Layer {
    /// The same layer in pages that hold no other.
    pub fn alone(self) -> Self {
        Self { offset: 0, page_bytes: self.shape.page_bytes(), ..self }
    }

    /// Copies the slots at `addresses` to the first slots of such pages.
    pub fn gather(&self, memory: &[u8], addresses: &[usize], pages: &mut [u8]) {
        for (page, addresses) in addresses.chunks(PAGE_SLOTS).enumerate() {
            let mut next = page * PAGE_SLOTS;
            for run in addresses.chunk_by(|a, b| a + 1 == *b && !b.is_multiple_of(PAGE_SLOTS)) {
                for head in 0..self.shape.heads {
                    let (from, to) = (self.slot(run[0], head), self.alone().slot(next, head));
                    for (from, to, count, entry) in [
                        (from.key, to.key, self.pairs(), self.pair_bytes),
                        (from.value, to.value, 1, self.pairs() * self.pair_bytes),
                        (from.scales, to.scales, self.shape.groups(), 4),
                    ] {
                        if count > 0 {
                            copy_columns(
                                &memory[from..],
                                &mut pages[to..],
                                PAGE_SLOTS * entry,
                                count,
                                run.len() * entry,
                            );
                        }
                    }
                }
                next += run.len();
            }
        }
    }

    #[inline(always)]
    pub fn pairs(&self) -> usize {
        self.shape.head_dim / 2
    }

    #[inline(always)]
    pub fn block(&self, address: usize, head: usize) -> Range<usize> {
        let start = address / PAGE_SLOTS * self.page_bytes + self.offset + head * self.block_bytes;
        start..start + self.block_bytes
    }

    #[inline(always)]
    pub fn slot(&self, address: usize, head: usize) -> Slot {
        let (block, slot) = (self.block(address, head).start, address % PAGE_SLOTS);
        let value_bytes = self.pairs() * self.pair_bytes;
        Slot {
            key: block + slot * self.pair_bytes,
            value: block + (PAGE_SLOTS + slot) * value_bytes,
            scales: block + 2 * PAGE_SLOTS * value_bytes + 4 * slot,
        }
    }

    /// # Safety
    ///
    /// No other thread may use this slot meanwhile.
    #[inline(always)]
    pub unsafe fn store(&self, isa: Isa, memory: &Disjoint<u8>, slot: Slot, key: &[f32], value: &[f32]) {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match self.shape.stored {
                KvType::Bf16 => {
                    let pair = |&[first, second]: &[f32; 2]| join(to_bf16(first), to_bf16(second));
                    let [key, value] = [key, value].map(|x| x.as_chunks::<2>().0.iter().map(pair));
                    slot.write::<4>(memory, 0, key, value);
                }
                KvType::Int8 => slot.pack::<2>(isa, memory, key, value),
                KvType::Int4 => slot.pack::<1>(isa, memory, key, value),
            }
        }
    }
}

#[inline(always)]
fn join(high: u16, low: u16) -> u32 {
    u32::from(high) << 16 | u32::from(low)
}

/// These take pairs of `BYTES`, and have the contract of [`Layer::store`].
impl Slot {
    unsafe fn pack<const BYTES: usize>(&self, isa: Isa, memory: &Disjoint<u8>, key: &[f32], value: &[f32]) {
        let pair = |&[first, second]: &[u8; 2]| u32::from(first) << (4 * BYTES) | u32::from(second);
        for (index, (key, value)) in key.as_chunks().0.iter().zip(value.as_chunks().0).enumerate() {
            let groups = [key, value].map(|&values| {
                isa.compile(
                    #[inline(always)]
                    || Group::pack(values, 4 * BYTES),
                )
            });
            let [key, value] = groups.each_ref().map(|group| group.codes.as_chunks().0.iter().map(pair));
            let scales = join(groups[0].scale, groups[1].scale).to_le_bytes();
            // SAFETY: these bytes belong to the slot alone.
            unsafe {
                self.write::<BYTES>(memory, index * GROUP_PAIRS, key, value);
                memory.part(self.scales + 4 * index * PAGE_SLOTS, 4).copy_from_slice(&scales);
            }
        }
    }

    /// Writes the pairs from `first` on.
    #[inline(always)]
    unsafe fn write<const BYTES: usize>(
        &self,
        memory: &Disjoint<u8>,
        first: usize,
        key: impl Iterator<Item = u32>,
        value: impl ExactSizeIterator<Item = u32>,
    ) {
        // SAFETY: these bytes belong to the slot alone.
        unsafe {
            for (at, pair) in (first..).zip(key) {
                memory.part(self.key + at * PAGE_SLOTS * BYTES, BYTES).copy_from_slice(&pair.to_le_bytes()[..BYTES]);
            }
            let stored = memory.part(self.value + first * BYTES, value.len() * BYTES).as_chunks_mut::<BYTES>().0;
            for (stored, pair) in stored.iter_mut().zip(value) {
                stored.copy_from_slice(&pair.to_le_bytes()[..BYTES]);
            }
        }
    }
}
