//! `--ssd-experts` on a GPU: the way from a checkpoint to the slots of a [`Roster`].
//!
//! The host packs a few units into one half of its pinned memory while the device copies and multiplies those of the
//! other half. A stream that starts its launches only when they are waited for, as Metal's does, takes turns instead.

use std::sync::Arc;

use anyhow::Result;
use bytemuck::cast_slice;
use rayon::prelude::*;

use super::args::{self, STRIP, SeatTile};
use super::experts::Mixture;
use super::{Address, Gpu, Grid, Layout, Memory, Packed, Pinned, Product, Stream, Tiling};
use crate::backend::roster::{Placed, Roster, Units, Wave};
use crate::checkpoint::{Format, Weights};
use crate::program::{Capacity, Held, MatrixId, Program};

const HALF_UNITS: usize = Held::IN_TRANSIT / 2;
/// A task reads and packs about so much, so that a single miss takes every core and stays in their caches.
const BAND_BYTES: usize = 256 << 10;
/// As in kernels/portable/copy.h.
const THREADS: usize = 256;
const QUAD_WORDS: usize = 4;

pub struct Transit<S: Stream> {
    /// For each matrix of which only a part is here.
    rosters: Vec<Option<Roster>>,
    /// The first is free.
    halves: [S::Pinned; 2],
    /// A count, and then the tiles of the units that are being multiplied.
    tiles: S::Memory,
}

impl<S: Stream> Transit<S> {
    /// None if all weights are on the device.
    pub fn new(
        stream: &S,
        program: &Program,
        weights: &dyn Weights,
        matrices: &[Arc<Packed<S>>],
        capacity: Capacity,
    ) -> Result<Option<Self>> {
        let (mut rosters, mut unit_words) = (Vec::new(), None);
        for ((spec, held), packed) in program.matrices.iter().zip(program.held(weights)?).zip(matrices) {
            let joined = packed.layout.product == Product::Gated;
            let roster = held.map(|held| Roster::new(weights, spec, held, joined)).transpose()?;
            unit_words = unit_words.max(roster.as_ref().map(|roster| packed.layout.words() / roster.slots()));
            rosters.push(roster);
        }
        let Some((unit_words, mixture)) = unit_words.zip(Mixture::of(program)) else { return Ok(None) };
        let halves = [stream.pinned(HALF_UNITS * unit_words)?, stream.pinned(HALF_UNITS * unit_words)?];
        let tiles = stream.filled(4 + mixture.most_tiles(capacity.rows, 8) * size_of::<SeatTile>(), 0)?;
        Ok(Some(Self { rosters, halves, tiles }))
    }

    pub fn roster(&self, matrix: MatrixId) -> Option<&Roster> {
        self.rosters[matrix.0].as_ref()
    }

    /// Has `multiply` launched for each of `tiles` once, with its expert's unit in a slot of `packed`. It is given their
    /// routing, in which the experts are the slots, and their count. The experts' units start at `first_unit`.
    pub fn serve<G: Gpu<Stream = S, Kernel = S::Kernel>>(
        &mut self,
        (gpu, stream): (&G, &S),
        (matrix, packed): (MatrixId, &Packed<S>),
        (routing, tiles): (args::Routing, &[SeatTile]),
        first_unit: usize,
        multiply: impl Fn(args::Routing, usize) -> Result<()>,
    ) -> Result<()> {
        let Self { rosters, halves, tiles: on_device } = self;
        let roster = rosters[matrix.0].as_mut().expect("both matrices of a layer have one");
        let (tile_count, experts) = (on_device.address(), roster.slots() as u32);
        let routing = args::Routing { tile_count, tiles: tile_count + 4, experts, ..routing };
        let unit = Layout { strips: packed.layout.strips / roster.slots(), ..packed.layout };
        let runs = Vec::from_iter(tiles.chunk_by(|a, b| a.expert == b.expert));
        let wanted = Vec::from_iter(runs.iter().map(|run| first_unit + run[0].expert as usize));

        roster.serve(&wanted, |Wave { placed, fetched_from }| {
            for placed in placed.chunks(if fetched_from.is_some() { HALF_UNITS } else { placed.len() }) {
                fetched_from.map_or(Ok(()), |units| pack(G::TILING, units, placed, &unit, halves[0].words()))?;
                let own = placed.iter().flat_map(|&Placed { unit, slot }| {
                    let run = runs[wanted.partition_point(|&other| other < unit)];
                    run.iter().map(move |&tile| SeatTile { expert: slot as u32, ..tile })
                });
                let own = Vec::from_iter(own);
                // This waits for the other half, which is then free.
                stream.write(on_device, 0, &[&(own.len() as u32).to_le_bytes(), cast_slice::<_, u8>(&own)].concat())?;
                if fetched_from.is_some() {
                    for (index, placed) in placed.iter().enumerate() {
                        let from = halves[0].address() + (4 * index * unit.words()) as u64;
                        scatter(gpu, stream, (from, &unit), packed, placed.slot)?;
                    }
                    halves.swap(0, 1);
                }
                multiply(routing, own.len())?;
            }
            Ok(())
        })
    }
}

/// Each unit as a matrix of its own, one after another.
fn pack(tiling: Tiling, units: &Units, placed: &[Placed], layout: &Layout, words: &mut [u32]) -> Result<()> {
    let band = match layout.format {
        // It is read only whole.
        Format::Trellis(_) => layout.strips,
        _ => BAND_BYTES.div_ceil(layout.chunks * layout.tile_bytes()),
    };
    words.par_chunks_exact_mut(layout.words()).zip(placed).try_for_each(|(words, placed)| {
        tiling.strips(layout, words).par_chunks_mut(band).enumerate().try_for_each(|(index, strips)| {
            let parts = units.read_band(placed.unit, index * band * STRIP..(index + 1) * band * STRIP)?;
            tiling.fill(layout, &parts, strips);
            Ok(())
        })
    })
}

/// Copies one to its slot: its tiles, and any factors.
fn scatter<G: Gpu>(
    gpu: &G,
    stream: &G::Stream,
    (from, unit): (Address, &Layout),
    Packed { layout, memory, .. }: &Packed<G::Stream>,
    slot: usize,
) -> Result<()> {
    let runs = if G::TILING.chunks_lead { unit.chunks } else { 1 };
    let tiles = (0, 0, runs, unit.tile_words() / runs);
    let factors = (unit.tile_words(), layout.tile_words(), 1, unit.words() - unit.tile_words());
    [tiles, factors].into_iter().filter(|&(.., words)| words > 0).try_for_each(|(source, target, runs, words)| {
        let args = args::Scatter {
            from: from + 4 * source as u64,
            to: memory.address() + 4 * (target + slot * words) as u64,
            run: (words / QUAD_WORDS) as u32,
            stride: (layout.tile_words() / runs / QUAD_WORDS) as u32,
        };
        let grid = Grid { parts: words.div_ceil(QUAD_WORDS * THREADS), rows: runs, threads: THREADS, shared_bytes: 0 };
        stream.launch(&gpu.portable().scatter_runs, grid, args)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::gpu::cases::FOUR_BITS;
    use crate::checkpoint::{Float, Minifloat, OnDisk, RandomWeights, Shape};
    use crate::program::{MatrixSpec, Part};

    fn in_order(_: Format, codes: &[&[u8]], tile: &mut [u32]) {
        let codes = codes.concat();
        bytemuck::cast_slice_mut(tile)[..codes.len()].copy_from_slice(&codes);
    }

    #[test]
    fn a_unit_packed_in_bands_is_as_if_packed_whole() {
        let (count, each) = (3, Shape { outputs: 7 * STRIP, inputs: 4096 + 64 });
        let formats = [FOUR_BITS, Format::Dense(Float::Bf16)].into_iter().chain(Minifloat::ALL.map(Format::Minifloat));
        for format in formats {
            for (product, names) in [(Product::Whole, &["downs"][..]), (Product::Gated, &["gates", "ups"])] {
                let parts = names.iter().map(|&name| Part::new(name, Shape { outputs: count * each.outputs, ..each }));
                let weights = OnDisk { source: Arc::new(RandomWeights { format }), tables: false, expert_pool: None };
                let held = Held { experts: 2, count, stacked: names.len() };
                let Roster { units, .. } =
                    Roster::new(&weights, &MatrixSpec::new(parts.collect()), held, true).unwrap();
                let layout =
                    Layout::new(format, Shape { outputs: names.len() * each.outputs, ..each }, product).unwrap();
                assert!(4 * layout.words() > BAND_BYTES, "{format} makes only one band");

                let tiling = Tiling { chunks_lead: product == Product::Gated, finish: in_order };
                let placed = [0, 2].map(|unit| Placed { unit, slot: 0 });
                let [mut banded, mut whole] = [u32::MAX, 1].map(|word| vec![word; 2 * layout.words()]);
                pack(tiling, &units, &placed, &layout, &mut banded).unwrap();
                for (placed, words) in placed.iter().zip(whole.chunks_mut(layout.words())) {
                    tiling.pack(&layout, &units.read(placed.unit).unwrap(), words);
                }
                assert!(banded == whole, "{format}, {product:?}");
            }
        }
    }
}
