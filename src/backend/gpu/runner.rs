//! A pass: one upload, the launches of the body and of the head, and draws written straight to the host.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::args::{Drawn, STRIP};
use super::recurrent::Planner;
use super::resident::Resident;
use super::steering::Steerer;
use super::{Extent, Gpu, Launcher, Memory, Part, Pinned, Stream};
use crate::checkpoint::Weights;
use crate::program::{Batch, BufferId, Capacity, Holding, Outcome, Output, Program, Relocation, Runner, Store, Table};
use crate::sampling::Candidate;

const DRAWN_WORDS: usize = size_of::<Drawn>() / 4;

type PinnedOf<G> = <<G as Gpu>::Stream as Stream>::Pinned;

pub struct GpuRunner<G: Gpu> {
    /// Dropped first, which waits for the work that uses the rest.
    pub(super) stream: G::Stream,
    pub(super) resident: Resident<G::Stream>,
    /// One for each of its passes.
    uploads: Vec<PinnedOf<G>>,
    /// For a program with recurrent layers.
    planner: Option<(Planner, PinnedOf<G>)>,
    /// For a program with n-grams.
    table: Option<(Table, PinnedOf<G>)>,
    pub(super) drawn: PinnedOf<G>,
    pub(super) steerer: Steerer<G::Stream>,
    gpu: G,
}

impl<G: Gpu> GpuRunner<G> {
    pub fn load(gpu: &G, program: &Program, weights: &dyn Weights, capacity: Capacity) -> Result<Self> {
        Self::load_beside(None, gpu, program, weights, capacity)
    }

    fn load_beside(
        target: Option<&Self>,
        gpu: &G,
        program: &Program,
        weights: &dyn Weights,
        capacity: Capacity,
    ) -> Result<Self> {
        gpu.prepare(
            program,
            &program.own_matrices().map(|matrix| matrix.format(weights)).collect::<Result<Vec<_>>>()?,
        )?;
        let stream = gpu.stream()?;
        let resident = Resident::load(gpu, &stream, program, weights, capacity, target.map(|it| &it.resident))?;
        let planner = match Planner::of(program, capacity) {
            Some(planner) => Some((planner, stream.pinned(Planner::max_words(capacity))?)),
            None => None,
        };
        let table = match &program.table {
            Some(spec) => Some((Table::load(spec, weights)?, stream.pinned(capacity.rows * spec.width())?)),
            None => None,
        };
        Ok(Self {
            planner,
            table,
            steerer: Steerer::new(&stream, program.vocabulary(), capacity, target.map(|it| &it.steerer))?,
            uploads: resident
                .passes
                .iter()
                .map(|(encoder, _)| stream.pinned(encoder.max_words()))
                .collect::<Result<_>>()?,
            resident,
            drawn: stream.pinned(capacity.outputs * DRAWN_WORDS)?,
            stream,
            gpu: gpu.clone(),
        })
    }

    /// Returns the most spans that any kind of attention has in the pass.
    pub(super) fn send(&mut self, batch: &Batch) -> Result<usize> {
        self.catch_up(|home| batch.sequences.iter().all(|sequence| sequence.recurrence.home != home))?;
        let Resident { program, paged, passes, given, .. } = &self.resident;
        if !batch.given.is_empty() {
            ensure!(size_of_val(&batch.given[..]) <= given.bytes(), "a pass gives more values than its rows take");
            self.stream.write(given, 0, bytemuck::cast_slice(&batch.given))?;
        }
        let placed = paged.windows().as_mut().map(|windows| windows.enter(program, batch)).transpose()?;
        placed.iter().try_for_each(|placed| self.move_slots(Store::Windows, &placed.moves))?;
        let mut most_spans = 0;
        for ((encoder, pass), upload) in passes.iter().zip(&mut self.uploads) {
            let placed = placed.as_ref().filter(|_| encoder.kind.store == Store::Windows);
            let (words, spans) = encoder.encode(placed.map_or(batch, |placed| &placed.batch), upload.words())?;
            self.stream.upload(upload, pass, words)?;
            most_spans = most_spans.max(spans);
        }
        if let Some(((table, upload), spec)) = self.table.as_mut().zip(program.table.as_ref()) {
            let words = batch.rows.len() * spec.width();
            table.look_up(batch, bytemuck::cast_slice_mut(&mut upload.words()[..words]))?;
            self.stream.upload(upload, &self.resident.ngrams, words)?;
        }
        // Last, as a plan that is made must run.
        if let Some((planner, upload)) = &mut self.planner {
            let plan = planner.plan(batch)?;
            upload.words()[..plan.len()].copy_from_slice(&plan);
            self.stream.upload(upload, &self.resident.plan, plan.len())?;
        }
        Ok(most_spans)
    }

    /// Brings the recurrent state in the `chosen` homes up to date.
    fn catch_up(&mut self, chosen: impl Fn(usize) -> bool) -> Result<()> {
        let Some((planner, upload)) = &mut self.planner else { return Ok(()) };
        let Some((plan, rows)) = planner.catch_up(chosen) else { return Ok(()) };
        upload.words()[..plan.len()].copy_from_slice(&plan);
        self.stream.upload(upload, &self.resident.plan, plan.len())?;
        Launcher::new(&self.gpu, &self.stream, &self.resident, Part::Body, Extent { rows, spans: 0 }).recurrences()?;
        self.stream.wait()
    }

    fn move_slots(&self, store: Store, relocations: &[Relocation]) -> Result<()> {
        self.resident.paged.relocate(&self.gpu, &self.stream, store, relocations)?;
        // A drafter that borrows the pages reads them on its own stream.
        if Arc::strong_count(&self.resident.paged) > 1 { self.stream.wait() } else { Ok(()) }
    }

    /// Sends the rows' steering, if they have any, and returns the head that the pass needs.
    pub(super) fn steer(&mut self, batch: &Batch) -> Result<Part> {
        if batch.outputs().all(|(row, _)| batch.rows[row].steering.is_none()) {
            return Ok(Part::Head);
        }
        if self.steerer.send(&self.stream, batch)? {
            self.stream.forget(Part::SteeredHead);
        }
        Ok(Part::SteeredHead)
    }

    fn start(&mut self, batch: &Batch) -> Result<()> {
        let spans = self.send(batch)?;
        self.launch(if batch.context { Part::Context } else { Part::Body }, Extent { rows: batch.rows.len(), spans })?;
        // The body may be running already.
        let head = self.steer(batch)?;
        let extent = Extent { rows: batch.outputs().count(), spans };
        if self.resident.program.rank.is_alone() || extent.rows == 0 {
            return self.launch(head, extent);
        }
        // Ranks must record their gathers alike, and only the first is steered.
        self.launch(Part::Logits, extent)?;
        Launcher::new(&self.gpu, &self.stream, &self.resident, head, extent).draw(self.drawn.address(), &self.steerer)
    }

    fn launch(&self, part: Part, extent: Extent) -> Result<()> {
        if extent.rows == 0 {
            return Ok(());
        }
        let launch = |extent| {
            Launcher::new(&self.gpu, &self.stream, &self.resident, part, extent)
                .launch(self.drawn.address(), &self.steerer)
        };
        match self.resident.transit {
            // Its launches follow the experts that are chosen, so none can be recorded.
            Some(_) => launch(extent),
            None => self.stream.launch_part(part, extent, launch),
        }
    }

    /// Waits for the pass to end.
    pub(super) fn receive(&mut self, batch: &Batch) -> Result<Vec<Outcome>> {
        self.stream.wait()?;
        let drawn: &[Drawn] = bytemuck::cast_slice(self.drawn.words());
        let (logits, vocabulary) =
            (&self.resident.buffers[self.resident.program.logits.0], self.resident.program.vocabulary());
        let outcomes = batch.outputs().zip(drawn).enumerate().map(|(index, ((row, output), drawn))| {
            Ok(match output {
                Output::Logits => Outcome::Logits(self.stream.download(
                    logits,
                    index * vocabulary.next_multiple_of(STRIP),
                    vocabulary,
                )?),
                _ if drawn.count == 0 => Outcome::NotFinite,
                Output::Draw(_) => self.steerer.outcome(index, drawn.tokens[0], batch.rows[row].steering.as_ref()),
                Output::Rank(_) => {
                    let ranked = drawn.tokens.into_iter().zip(drawn.scores).take(drawn.count as usize);
                    Outcome::Ranked(ranked.map(|(token, score)| Candidate { token, score }).collect())
                }
            })
        });
        outcomes.collect()
    }
}

impl<G: Gpu> Runner for GpuRunner<G> {
    fn capacity(&self) -> Capacity {
        self.resident.capacity
    }

    fn run(&mut self, batch: &Batch) -> Result<Vec<Outcome>> {
        // Launches that are only queued must not be left to meet the next pass's upload.
        self.start(batch).inspect_err(|_| _ = self.stream.wait())?;
        self.receive(batch)
    }

    fn relocate(&mut self, relocations: &[Relocation]) -> Result<()> {
        self.move_slots(Store::Pages, relocations)
    }

    fn copy_home(&mut self, from: usize, to: usize) -> Result<()> {
        self.catch_up(|home| home == from || home == to)?;
        let moves = self.resident.paged.windows().as_mut().map(|windows| windows.copy_home(from, to));
        self.move_slots(Store::Windows, &moves.unwrap_or_default())?;
        let [sources, destinations] = [from, to].map(|home| self.resident.places(Holding::Home(home)));
        sources.into_iter().zip(destinations).try_for_each(|((layer, source), (_, destination))| {
            self.stream.copy_within(layer, source.start, destination.start, source.len())
        })
    }

    fn export(&mut self, holding: Holding) -> Result<Vec<u8>> {
        self.catch_up(|home| holding.home() == Some(home))?;
        let (places, paged) = (self.resident.places(holding), &self.resident.paged);
        let mut bytes = vec![0; total_bytes(&places)];
        read(&self.stream, &places, &mut bytes)?;
        if let Some((windows, home)) = paged.windows().as_ref().zip(holding.home()) {
            windows
                .export(home, &mut bytes, |page, out| read(&self.stream, &paged.places(Store::Windows, page), out))?;
        }
        Ok(bytes)
    }

    fn import(&mut self, holding: Holding, bytes: &[u8]) -> Result<bool> {
        self.catch_up(|home| holding.home() == Some(home))?;
        let (places, paged) = (self.resident.places(holding), &self.resident.paged);
        let (mut windows, own) = (paged.windows(), total_bytes(&places));
        let windows = windows.as_mut().zip(holding.home());
        if bytes.len() != own + windows.as_ref().map_or(0, |(windows, _)| windows.export_bytes()) {
            return Ok(false);
        }
        write(&self.stream, &places, bytes)?;
        if let Some((windows, home)) = windows {
            let fill = |page, bytes: &[u8]| write(&self.stream, &paged.places(Store::Windows, page), bytes);
            windows.import(home, &bytes[own..], fill)?;
        }
        Ok(true)
    }

    /// Each pass is waited for, which orders the two runners' streams.
    fn attach(&self, drafter: &Program, weights: &dyn Weights, capacity: Capacity) -> Result<Box<dyn Runner>> {
        drafter.check_shelf(self.resident.shelf.args.width as usize)?;
        let Capacity { rows, slots, pages, sequences, .. } = self.capacity();
        ensure!(capacity.rows == rows, "a drafter's passes must be as wide as its target's");
        let is_alike = (capacity.slots, capacity.pages, capacity.sequences) == (slots, pages, sequences);
        ensure!(is_alike || !drafter.borrows_states, "a drafter must have as many pages as the target that lends them");
        Ok(Box::new(Self::load_beside(Some(self), &self.gpu, drafter, weights, capacity)?))
    }

    fn readout(&mut self, outputs: usize) -> Result<Vec<f32>> {
        let Resident { program, buffers, .. } = &self.resident;
        let Some(BufferId(buffer)) = program.readout else { return Ok(Vec::new()) };
        let (width, stride) = (program.buffers[buffer].width, program.buffers[buffer].width.next_multiple_of(STRIP));
        let padded: Vec<f32> = self.stream.download(&buffers[buffer], 0, outputs * stride)?;
        Ok(if stride == width {
            padded
        } else {
            Vec::from_iter(padded.chunks(stride).map(|row| &row[..width])).concat()
        })
    }
}

fn total_bytes<M>(places: &[(&M, Range<usize>)]) -> usize {
    places.iter().map(|(_, range)| range.len()).sum()
}

/// Fills `bytes` from these places, one after another.
fn read<S: Stream>(stream: &S, places: &[(&S::Memory, Range<usize>)], mut bytes: &mut [u8]) -> Result<()> {
    places.iter().try_for_each(|(memory, range)| {
        stream.read(memory, range.start, bytes.split_off_mut(..range.len()).context("an export is too short")?)
    })
}

fn write<S: Stream>(stream: &S, places: &[(&S::Memory, Range<usize>)], mut bytes: &[u8]) -> Result<()> {
    places.iter().try_for_each(|(memory, range)| {
        stream.write(memory, range.start, bytes.split_off(..range.len()).context("an import is too short")?)
    })
}
