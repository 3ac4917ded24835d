//! What routed experts keep on a GPU: the choices of a pass, and the seats that kernels/portable/experts.h describes.

use anyhow::{Result, ensure};

use super::args::{self, CHUNK, Pairing, SeatTile};
use super::{Memory, Stream};
use crate::program::{Capacity, Experts, Op, Program};

/// No GPU's tile has more seats, and the last may be read to its end.
pub const LARGEST_TILE: usize = 64;

/// The shape of a program's own experts, which is the same in every layer, and the most that any layer chooses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mixture {
    pub experts: usize,
    pub chosen: usize,
    pub width: usize,
    pub inner: usize,
}

impl Mixture {
    pub fn of(program: &Program) -> Option<Self> {
        Self::all(program).max_by_key(|mixture| mixture.chosen)
    }

    pub fn validate(program: &Program) -> Result<()> {
        let shapes: Vec<Self> = Self::all(program).map(|mixture| Self { chosen: 0, ..mixture }).collect();
        ensure!(shapes.windows(2).all(|pair| pair[0] == pair[1]), "a GPU needs the same experts in every layer");
        Ok(())
    }

    fn all(program: &Program) -> impl Iterator<Item = Self> {
        program.ops().filter_map(|op| {
            let &Op::Experts(Experts { own, chosen, width, down, .. }) = op else { return None };
            let inner = program.matrices[down.0].shape().inputs;
            Some(Self { experts: own, chosen, width, inner })
        })
    }

    /// However these rows choose. A table may give a row one expert twice.
    pub fn most_tiles(self, rows: usize, tile_rows: usize) -> usize {
        let pairs = rows * self.chosen;
        let busy = self.experts.min(pairs);
        busy + (pairs - busy) / tile_rows
    }

    fn seats(self, rows: usize) -> usize {
        8 * self.most_tiles(rows, 8) + LARGEST_TILE
    }

    /// The allocations of [`Seats`], in their order.
    pub fn bytes(self, Capacity { rows, .. }: Capacity) -> [usize; 7] {
        let [inputs, hidden] =
            [self.width, self.inner].map(|width| 2 * self.seats(rows) * width.next_multiple_of(CHUNK));
        let (pairs, tiles) = (rows * self.chosen * size_of::<Pairing>(), self.most_tiles(rows, 8));
        let results = 4 * self.seats(rows) * self.width.max(2 * self.inner);
        [pairs, tiles * size_of::<SeatTile>(), 4, 4 * tiles * LARGEST_TILE, inputs, hidden, results]
    }
}

pub struct Seats<S: Stream> {
    pub mixture: Mixture,
    pub routing: args::Routing,
    pub inputs: args::Activation,
    pub hidden: args::Activation,
    /// Room for the gates and the up projections too, where the matmul does not take their product.
    pub results: S::Memory,
    memory: [S::Memory; 6],
}

impl<S: Stream> Seats<S> {
    pub fn new(stream: &S, mixture: Mixture, capacity: Capacity) -> Result<Self> {
        // The zeros stay in the columns that pad an activation.
        let [pairs, tiles, tile_count, sitters, inputs, hidden, results] =
            mixture.bytes(capacity).map(|bytes| stream.filled(bytes, 0));
        let memory = [pairs?, tiles?, tile_count?, sitters?, inputs?, hidden?];
        let [pairs, tiles, tile_count, sitters, inputs, hidden] = memory.each_ref().map(Memory::address);
        let row_capacity = mixture.seats(capacity.rows) as u32;
        let activation = |values, width: usize| args::Activation { values, row_capacity, width: width as u32 };
        let (experts, chosen) = (mixture.experts as u32, mixture.chosen as u32);
        Ok(Self {
            mixture,
            routing: args::Routing { pairs, tiles, tile_count, sitters, experts, chosen, ..Default::default() },
            inputs: activation(inputs, mixture.width),
            hidden: activation(hidden, mixture.inner),
            results: results?,
            memory,
        })
    }

    /// Waits for the pairs to be seated. The tiles are in the order of their experts.
    pub fn download_tiles(&self, stream: &S) -> Result<Vec<SeatTile>> {
        let [_, tiles, tile_count, ..] = &self.memory;
        stream.download(tiles, 0, stream.download::<u32>(tile_count, 0, 1)?[0] as usize)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn any_choices_fit_the_tiles_and_the_seats(
            experts in 1usize..40,
            chosen in 1usize..9,
            picks in prop::collection::vec((any::<usize>(), 1usize..40), 1..80),
            tile_rows in prop::sample::select(vec![8, 16, LARGEST_TILE]),
        ) {
            let mixture = Mixture { experts, chosen: chosen.min(experts), width: 32, inner: 32 };
            let mut counts = vec![0usize; experts];
            for (pick, spread) in &picks {
                (0..mixture.chosen).for_each(|choice| counts[(pick % spread + choice * (pick % 3)) % experts] += 1);
            }
            let tiles = |size: usize| counts.iter().map(|count| count.div_ceil(size)).sum::<usize>();
            prop_assert!(tiles(tile_rows) <= mixture.most_tiles(picks.len(), tile_rows));
            prop_assert!(mixture.most_tiles(picks.len(), tile_rows) <= mixture.most_tiles(picks.len() + 3, 8));
            prop_assert!(8 * tiles(8) + tile_rows <= mixture.seats(picks.len()));
        }
    }
}
