//! Which of a matrix's experts a device holds, under `--ssd-experts`, and the order in which a pass gets them.
//!
//! A *unit* is what one matmul needs of one expert, and lies in a *slot* on the device. A pass takes the units that are
//! there first, while the system reads the rest, and then those in *waves* that replace the least recently used. A
//! matmul gives a row the same bits in any slot and any wave.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::checkpoint::{Matrix, Weights};
use crate::program::{Held, MatrixSpec};

pub struct Roster {
    pub units: Units,
    slots: Vec<Slot>,
    /// Counts the uses of slots.
    clock: u64,
}

/// A matrix's, in the checkpoint. They are numbered by projection, and then by expert.
pub struct Units {
    source: Arc<dyn Weights>,
    spec: MatrixSpec,
    count: usize,
    /// The projections in each.
    joined: usize,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    unit: Option<usize>,
    last_use: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placed {
    pub unit: usize,
    pub slot: usize,
}

/// Its units are in their order.
pub struct Wave<'a> {
    pub placed: &'a [Placed],
    /// Set if they have yet to be put in their slots.
    pub fetched_from: Option<&'a Units>,
}

impl Roster {
    /// If they are `joined`, a unit has all of its expert's projections.
    pub fn new(weights: &dyn Weights, spec: &MatrixSpec, held: Held, joined: bool) -> Result<Self> {
        let source = weights.on_disk().context("the experts' files are not open")?.source.clone();
        let (joined, apart) = if joined { (held.stacked, 1) } else { (1, held.stacked) };
        let units = Units { source, spec: spec.clone(), count: apart * held.count, joined };
        Ok(Self { units, slots: vec![Slot::default(); apart * held.experts], clock: 0 })
    }

    pub fn slots(&self) -> usize {
        self.slots.len()
    }

    /// Has the system start to read each unit of these experts that is not here.
    pub fn prefetch(&self, experts: &[usize], count: usize) {
        let units = (0..self.units.count).step_by(count).flat_map(|first| experts.iter().map(move |at| first + at));
        for piece in units.filter(|&unit| self.find(unit).is_none()).flat_map(|unit| self.units.pieces(unit)) {
            self.units.spec.prefetch_piece(self.units.source.as_ref(), piece);
        }
    }

    /// Gives `work` each of the `wanted` units once. They must be in order.
    pub fn serve(&mut self, wanted: &[usize], mut work: impl FnMut(Wave) -> Result<()>) -> Result<()> {
        let here = Vec::from_iter(wanted.iter().filter_map(|&unit| Some(Placed { unit, slot: self.find(unit)? })));
        let missing = Vec::from_iter(wanted.iter().copied().filter(|&unit| self.find(unit).is_none()));
        if !here.is_empty() {
            work(Wave { placed: &here, fetched_from: None })?;
            self.note(&here);
        }
        for units in missing.chunks(self.slots.len()) {
            let mut order = Vec::from_iter(0..self.slots.len());
            order.sort_by_key(|&slot| self.slots[slot].last_use);
            let placed = Vec::from_iter(units.iter().zip(order).map(|(&unit, slot)| Placed { unit, slot }));
            // A read that fails may leave part of a unit behind.
            placed.iter().for_each(|placed| self.slots[placed.slot] = Slot::default());
            work(Wave { placed: &placed, fetched_from: Some(&self.units) })?;
            self.note(&placed);
        }
        Ok(())
    }

    fn find(&self, unit: usize) -> Option<usize> {
        self.slots.iter().position(|slot| slot.unit == Some(unit))
    }

    fn note(&mut self, used: &[Placed]) {
        self.clock += 1;
        used.iter().for_each(|used| self.slots[used.slot] = Slot { unit: Some(used.unit), last_use: self.clock });
    }
}

impl Units {
    /// Its projections.
    pub fn read(&self, unit: usize) -> Result<Vec<Matrix<'_>>> {
        self.read_band(unit, 0..usize::MAX)
    }

    /// The same outputs of each projection, as far as it has them, where `outputs` counts those of all together.
    pub fn read_band(&self, unit: usize, outputs: Range<usize>) -> Result<Vec<Matrix<'_>>> {
        let bands = self.pieces(unit).map(|piece| {
            let [start, end] = [outputs.start, outputs.end].map(|at| piece.start + piece.len().min(at / self.joined));
            self.spec.read_piece(self.source.as_ref(), start..end)
        });
        bands.collect()
    }

    /// The outputs of each.
    fn pieces(&self, unit: usize) -> impl Iterator<Item = Range<usize>> {
        let len = self.spec.shape().outputs / (self.count * self.joined);
        (unit..).step_by(self.count).take(self.joined).map(move |piece| piece * len..(piece + 1) * len)
    }
}

#[cfg(test)]
mod tests {
    use anyhow::ensure;
    use proptest::prelude::*;

    use super::*;
    use crate::checkpoint::{Float, Format, OnDisk, RandomWeights, Shape};
    use crate::program::Part;
    use crate::testing::seeded;

    fn roster(experts: usize) -> Roster {
        let source = Arc::new(RandomWeights { format: Format::Dense(Float::Bf16) });
        let spec = MatrixSpec::new(vec![Part::new("downs", Shape { outputs: 12 * 32, inputs: 32 })]);
        let weights = OnDisk { source, tables: false, expert_pool: None };
        Roster::new(&weights, &spec, Held { experts, count: 12, stacked: 1 }, true).unwrap()
    }

    #[test]
    fn the_least_recently_used_gives_way() {
        let mut roster = roster(2);
        let fetched = [&[0, 1][..], &[0], &[2], &[0, 1], &[0]].map(|wanted| {
            let mut fetched = Vec::new();
            let record = |wave: Wave| {
                fetched.extend(wave.placed.iter().filter(|_| wave.fetched_from.is_some()).map(|it| it.unit));
                Ok(())
            };
            roster.serve(wanted, record).unwrap();
            fetched
        });
        assert_eq!(fetched, [vec![0, 1], vec![], vec![2], vec![1], vec![]]);
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn each_wanted_unit_is_served_once_from_a_slot_that_holds_it_even_after_a_failed_read(
            slots in 1..8usize,
            passes in prop::collection::vec((prop::collection::btree_set(0..12usize, 1..12), 0..6usize), 1..20),
        ) {
            let (mut roster, mut device) = (roster(slots), vec![None; slots]);
            for (wanted, fate) in passes {
                let (wanted, mut served) = (Vec::from_iter(wanted), Vec::new());
                let outcome = roster.serve(&wanted, |Wave { placed, fetched_from }| {
                    if fetched_from.is_some() {
                        placed.iter().for_each(|it| device[it.slot] = Some(it.unit).filter(|_| fate > 0));
                        ensure!(fate > 0, "the disk failed");
                    }
                    assert!(placed.iter().all(|it| device[it.slot] == Some(it.unit)));
                    assert!(placed.is_sorted_by_key(|it| it.unit));
                    served.extend(placed.iter().map(|it| it.unit));
                    Ok(())
                });
                served.sort_unstable();
                prop_assert!(outcome.map_or(fate == 0, |()| served == wanted));
            }
        }
    }
}
