//! How a matmul is spread over a card. This follows the row count and the card's size, and changes no bit.

use super::kernels::TILE_ROWS;
use crate::backend::gpu::args::{CHUNK, LANES};
use crate::backend::gpu::{Grid, Layout};
use crate::checkpoint::{Float, Format};

/// As in kernels/cuda/matmul.cu and ring.cuh.
pub const MAX_CONSUMERS: usize = 8;
const MAX_STAGES: usize = 16;
const RING_HEADER: usize = 2 * MAX_STAGES * 8;

/// A multiprocessor issues from this many warps at once, and `wgmma` takes them together.
const WARPGROUP: usize = 4;

/// What a matmul may use.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub multiprocessors: usize,
    pub shared_bytes: usize,
    /// Whether the output may be left in slices, and whether it may be their sum.
    pub for_slices: bool,
    pub for_sum: bool,
    /// Of one input.
    pub input_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    pub tile_rows: usize,
    pub row_tiles: usize,
    /// The strips that a block takes at once, one to a warp.
    pub consumers: usize,
    /// Whether one block takes all the slices of its outputs and adds them.
    pub fold: bool,
    /// Whether blocks even out their work, by handing unfinished units on.
    pub relay: bool,
    pub units: usize,
    pub stages: usize,
}

impl Tiling {
    /// The widest tile that fits, and the cheapest way to deal out strips and slices, for a padded count of rows.
    pub fn choose(layout: &Layout, rows: usize, room: Room) -> Self {
        let tiles = TILE_ROWS.into_iter().rev().filter(|&tile_rows| rows.is_multiple_of(tile_rows));
        let mut best = tiles.filter_map(|tile_rows| Self::with_tiles(layout, tile_rows, rows / tile_rows, room));
        best.next().expect("two stages of the smallest tile fit on every card")
    }

    /// The same for given tiles, if two stages of one fit.
    pub fn with_tiles(layout: &Layout, tile_rows: usize, row_tiles: usize, room: Room) -> Option<Self> {
        let folds = [true, false].into_iter().filter(|&fold| if fold { room.for_sum } else { room.for_slices });
        let options = folds.flat_map(|fold| (1..=MAX_CONSUMERS).map(move |consumers| (fold, consumers)));
        let tilings = options.flat_map(|(fold, consumers)| {
            let stage_bytes = tile_rows * CHUNK * room.input_bytes + consumers * layout.tile_bytes();
            let units = row_tiles * layout.strips.div_ceil(consumers) * if fold { 1 } else { layout.slices() };
            let stages = ((room.shared_bytes - RING_HEADER) / stage_bytes).min(MAX_STAGES);
            [false, true].map(|relay| Self { tile_rows, row_tiles, consumers, fold, relay, units, stages })
        });
        tilings.filter(|tiling| tiling.stages >= 2).min_by_key(|tiling| tiling.cycles(layout, room))
    }

    /// The chunks of its longest unit.
    fn span(&self, layout: &Layout) -> usize {
        if self.fold { layout.chunks } else { layout.chunks.div_ceil(layout.slices()) }
    }

    /// An estimate for the busiest multiprocessor, fitted to an H100.
    fn cycles(&self, layout: &Layout, room: Room) -> usize {
        // A chunk waits for the busiest scheduler or for memory, and a little for the other.
        let warp = unpacking_cycles(layout.format) + 8 * self.tile_rows;
        let arithmetic = self.consumers.div_ceil(WARPGROUP) * warp + 200;
        let memory = self.consumers * layout.tile_bytes() / 18 / self.row_tiles.min(4);
        let chunk = arithmetic.max(memory) + arithmetic.min(memory) / 8;

        let store = 500 + 4 * self.tile_rows * self.consumers;
        let unit = self.span(layout) * chunk + store * if self.fold { layout.slices() } else { 1 };
        match self.relay && self.units > room.multiprocessors {
            true => self.units * unit / room.multiprocessors + 3 * store,
            false => self.units.div_ceil(room.multiprocessors) * unit,
        }
    }

    /// A block asks for all of its room, so that a multiprocessor never takes two while another has none.
    pub fn grid(&self, room: Room) -> Grid {
        let parts = self.units.min(room.multiprocessors);
        let producers = if self.tile_rows == 128 { WARPGROUP } else { 2 };
        Grid {
            parts,
            rows: 1,
            threads: (self.consumers.next_multiple_of(WARPGROUP) + producers) * LANES,
            shared_bytes: room.shared_bytes,
        }
    }
}

/// What a warp takes to unpack one tile.
fn unpacking_cycles(format: Format) -> usize {
    match format {
        Format::Dense(Float::Bf16) => 100,
        Format::Affine { bits: 4 | 8, scales: Float::Bf16, .. } => 300,
        Format::Trellis(_) => 1400,
        _ => 500,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::backend::gpu::cases::{FOUR_BITS, every_format};
    use crate::backend::gpu::{Product, padded_rows};
    use crate::checkpoint::{Minifloat, Shape};
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_tiling_covers_the_work_and_fits_its_room(
            format in prop::sample::select(every_format()),
            outputs in 1usize..200_000,
            blocks in 1usize..600,
            rows in 1usize..2000,
            multiprocessors in 1usize..200,
            kilobytes in 99usize..228,
            for_slices: bool,
        ) {
            let layout = Layout::new(format, Shape { outputs, inputs: 32 * blocks }, Product::Sliced).unwrap();
            let room = Room { multiprocessors, shared_bytes: kilobytes << 10, for_slices, for_sum: true, input_bytes: 2 };
            let tiling = Tiling::choose(&layout, padded_rows(rows), room);
            prop_assert!(padded_rows(rows) >= rows && tiling.tile_rows * tiling.row_tiles == padded_rows(rows));
            prop_assert!(tiling.fold || for_slices);
            let stage = tiling.tile_rows * CHUNK * 2 + tiling.consumers * layout.tile_bytes();
            prop_assert!(RING_HEADER + tiling.stages * stage <= room.shared_bytes);
        }
    }

    /// A plain deal of the 27B's MLP would leave a third of an H100 idle.
    #[test]
    fn a_relay_evens_out_matmuls_that_wait_for_arithmetic() {
        let room =
            Room { multiprocessors: 132, shared_bytes: 150 << 10, for_slices: true, for_sum: true, input_bytes: 2 };
        for ((outputs, inputs), product) in [((34816, 5120), Product::Gated), ((5120, 17408), Product::Sliced)] {
            let layout = Layout::new(Format::Minifloat(Minifloat::Nvfp4), Shape { outputs, inputs }, product).unwrap();
            let tiling = Tiling::choose(&layout, 64, room);
            assert!(tiling.relay && tiling.units > 132 && tiling.consumers.is_multiple_of(WARPGROUP), "{tiling:?}");
        }
    }

    #[test]
    fn narrow_matmuls_of_an_8b_model_fill_an_h100_once() {
        let room =
            Room { multiprocessors: 132, shared_bytes: 150 << 10, for_slices: true, for_sum: true, input_bytes: 2 };
        let sliced = [(6144, 4096), (4096, 4096), (4096, 14336)].map(|shape| (shape, Product::Sliced));
        for ((outputs, inputs), product) in sliced.into_iter().chain([((28672, 4096), Product::Gated)]) {
            let layout = Layout::new(FOUR_BITS, Shape { outputs, inputs }, product).unwrap();
            assert_eq!(Tiling::choose(&layout, 16, room).units, 128, "{outputs} by {inputs}");
        }
    }
}
