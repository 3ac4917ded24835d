//! The kinds of attention in a program. Each has a plan of its own, and so its own upload of a pass.

use super::{Breadth, Geometry, HEAD_DIMS};
use crate::program::{Capacity, Keys, Listing, Op, Program, Sparse, Store};

/// The rows whose groups are scored at once.
pub const WAVE_ROWS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind {
    /// Whose pages its upload lists.
    pub store: Store,
    pub keying: Keying,
    pub geometry: Geometry,
}

/// Which keys a row meets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keying {
    /// The upload only tells other ops where a row's slots are.
    Nothing,
    Own,
    /// Those of the last row of its block.
    Block,
    Listed(Listing),
}

impl Kind {
    /// Each of a program's once. The first is truthful, and so is one for each store that has layers.
    pub fn all(program: &Program, breadth: impl Fn(usize) -> Breadth) -> Vec<Self> {
        let mut kinds: Vec<Self> = Vec::new();
        for kind in program.ops().flat_map(|op| Self::of(op, program, &breadth)) {
            kinds.extend((!kinds.contains(&kind)).then_some(kind));
        }
        let head_dim = HEAD_DIMS[0];
        let geometry = Geometry { kv_heads: 1, group: 1, head_dim, window: None, breadth: breadth(head_dim) };
        let states = program.states.iter().map(|state| state.store());
        let stores = Vec::from_iter(states.chain(program.notes.iter().map(|notes| notes.store())));
        for store in stores.iter().copied().chain(stores.is_empty().then_some(Store::Pages)) {
            if !kinds.iter().any(|kind| kind.store == store && kind.is_truthful()) {
                kinds.push(Self { store, keying: Keying::Nothing, geometry });
            }
        }
        kinds.sort_by_key(|kind| !kind.is_truthful());
        kinds
    }

    /// An op's: that over its keys, and then that over any pools.
    pub fn of(op: &Op, program: &Program, breadth: impl Fn(usize) -> Breadth) -> Vec<Self> {
        let geometry = |query: crate::program::BufferId, (kv_heads, head_dim), window| {
            let group = program.buffers[query.0].width / (kv_heads * head_dim);
            Geometry { kv_heads, group, head_dim, window, breadth: breadth(head_dim) }
        };
        match *op {
            Op::Attend { query, state, .. } => {
                let state = program.states[state.0];
                let geometry = geometry(query, (state.heads, state.head_dim), state.window);
                vec![Self { store: state.store(), keying: Keying::Own, geometry }]
            }
            Op::Sparse(op @ Sparse { query, keys, sight, .. }) => {
                let store = match keys {
                    Keys::Paged(state) => program.states[state.0].store(),
                    Keys::Latent(notes) => program.notes[notes.0].store(),
                };
                let keying = if sight.ahead { Keying::Block } else { Keying::Own };
                let seen = Self { store, keying, geometry: geometry(query, op.heads(program), sight.window) };
                let Some(listing) = op.listing(program) else { return vec![seen] };
                let geometry = Geometry { window: None, ..seen.geometry };
                let listed = Self { store: Store::Pages, keying: Keying::Listed(listing), geometry };
                if listing.of_pools { vec![seen, listed] } else { vec![listed] }
            }
            _ => Vec::new(),
        }
    }

    /// Whether its upload gives each row its own position, so that any op can use it.
    pub fn is_truthful(self) -> bool {
        matches!(self.keying, Keying::Nothing | Keying::Own)
    }

    fn lists_pools(self) -> bool {
        matches!(self.keying, Keying::Listed(Listing { of_pools: true, .. }))
    }
}

/// The room for attention's partials: over keys, and after them over pools.
pub fn partial_bytes(kinds: &[Kind], capacity: Capacity) -> [usize; 2] {
    [false, true].map(|of_pools| {
        let own = kinds.iter().filter(|kind| kind.keying != Keying::Nothing && kind.lists_pools() == of_pools);
        own.map(|Kind { geometry, .. }| geometry.max_partials(capacity) * geometry.partial_bytes()).max().unwrap_or(0)
    })
}

/// The room for a wave's scores.
pub fn score_bytes(program: &Program, Capacity { rows, slots, .. }: Capacity) -> usize {
    let groups = program.ops().filter_map(|op| {
        let Op::Sparse(Sparse { index: Some(index), .. }) = op else { return None };
        Some(slots / program.notes[index.keys.0].group)
    });
    rows.min(WAVE_ROWS) * groups.max().unwrap_or(0) * size_of::<f32>()
}
