//! Paged state: a layer's keys and values, and the types in which they can be stored.

use std::fmt;

use super::{Capacity, Notes, PAGE_SLOTS, Program};

/// One layer's paged keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvState {
    pub heads: usize,
    pub head_dim: usize,
    pub stored: KvType,
    /// Set if no row sees this far back, so that older pages can be given up.
    pub window: Option<usize>,
}

/// Whose pages a layer's keys and values lie in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    /// Those that a batch lists.
    Pages,
    /// Those of [`super::Windows`].
    Windows,
}

impl Store {
    pub const BOTH: [Self; 2] = [Self::Pages, Self::Windows];
}

/// `--kv-dtype`.
///
/// The integer types are *packed*: each group of 32 dimensions of one slot is stored as codes and a bf16 scale. A group
/// is first turned by a Hadamard matrix, which spreads an outlier over all of it. Queries are turned likewise, and
/// attention's output is turned back. The value of largest magnitude takes the lowest code, the others are rounded to
/// that grid, and the scale is then the least-squares fit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KvType {
    #[default]
    Bf16,
    Int8,
    Int4,
}

impl KvType {
    pub const PACKED: [Self; 2] = [Self::Int8, Self::Int4];
    /// The dimensions that share a scale.
    pub const GROUP: usize = 32;

    pub const fn bits(self) -> usize {
        match self {
            Self::Bf16 => 16,
            Self::Int8 => 8,
            Self::Int4 => 4,
        }
    }

    pub fn is_packed(self) -> bool {
        self != Self::Bf16
    }
}

impl fmt::Display for KvType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}", if self.is_packed() { "int" } else { "bf" }, self.bits())
    }
}

impl KvState {
    pub fn store(&self) -> Store {
        if self.window.is_some() { Store::Windows } else { Store::Pages }
    }

    /// The scales of one key, or of one value.
    pub fn groups(&self) -> usize {
        if self.stored.is_packed() { self.head_dim / KvType::GROUP } else { 0 }
    }

    /// The bytes of one head's keys and values in one page.
    pub fn block_bytes(&self) -> usize {
        2 * PAGE_SLOTS * (self.head_dim * self.stored.bits() / 8 + self.groups() * size_of::<half::bf16>())
    }

    pub fn page_bytes(&self) -> usize {
        self.heads * self.block_bytes()
    }
}

impl Program {
    pub fn with_kv_type(mut self, stored: KvType) -> Self {
        self.states.iter_mut().for_each(|state| state.stored = stored);
        self
    }

    /// It is the same in every layer.
    pub fn kv_type(&self) -> KvType {
        self.states.first().map(|state| state.stored).unwrap_or_default()
    }

    /// The bytes of one of the pages that a batch lists.
    pub fn page_bytes(&self) -> usize {
        self.page_bytes_in(Store::Pages)
    }

    /// The bytes of one page of a store, over all of the program's own layers there.
    pub fn page_bytes_in(&self, store: Store) -> usize {
        let own = self.states.iter().filter(|state| state.store() == store && !self.borrows_states);
        let notes = self.notes.iter().filter(|notes| notes.store() == store);
        own.map(KvState::page_bytes).chain(notes.map(Notes::page_bytes)).sum()
    }

    /// How many pages a runner has in a store.
    pub fn pages_in(&self, store: Store, capacity: Capacity) -> usize {
        match store {
            Store::Pages => capacity.pages,
            Store::Windows => self.window_pages(capacity.sequences, capacity.rows),
        }
    }
}
