//! What a program keeps on the GPU: weights, rotary tables, pages and scratch.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use super::args::{self, CHUNK, DRAW_THREADS, FINE_SLICES, MAX_SLICES, MOST_POOLINGS, STRIP};
use super::experts::{Mixture, Seats};
use super::groups::{self, Groups};
use super::kinds::{Kind, partial_bytes, score_bytes};
use super::paged::Paged;
use super::parcels;
use super::products::products;
use super::recurrent::{self, Layer, Planner};
use super::steering::Steerer;
use super::transit::Transit;
use super::upload::Encoder;
use super::{Gpu, HEAD_DIMS, Layout, Memory, Product, Stream, padded_rows};
use crate::checkpoint::{InputScale, Weights};
use crate::program::{BufferId, Capacity, Gather, Holding, Op, Program, Role, Rope, STREAMS, Store, Streams, View};

/// A projection with more values than this in its slices is folded by its matmul.
const SLICED_VALUES: usize = 8 << 20;
/// A token's id must fit the sampler's keys.
const MAX_VOCABULARY: usize = 1 << 24;
/// As in kernels/portable/stripe.h and heads.h.
const STRIPE_WIDTH: usize = 6144;
const WIDEST_HEAD: usize = 4096;

pub struct Packed<S: Stream> {
    pub layout: Layout,
    #[cfg_attr(target_os = "macos", expect(dead_code, reason = "only CUDA has FP8 instructions"))]
    pub input_scale: Option<InputScale>,
    pub memory: S::Memory,
}

/// Laid out as an activation, whose rows are its entries.
pub struct Shelf<S: Stream> {
    pub args: args::Activation,
    _memory: S::Memory,
}

impl<S: Stream> Shelf<S> {
    fn new(stream: &S, program: &Program, capacity: Capacity) -> Result<Self> {
        let memory = stream.filled(shelf_bytes(program, capacity), 0)?;
        let (row_capacity, width) = (padded_rows(capacity.shelf_entries()) as u32, program.shelf_width() as u32);
        Ok(Self { args: args::Activation { values: memory.address(), row_capacity, width }, _memory: memory })
    }
}

fn shelf_bytes(program: &Program, capacity: Capacity) -> usize {
    2 * padded_rows(capacity.shelf_entries()) * program.shelf_width().next_multiple_of(CHUNK)
}

pub struct Resident<S: Stream> {
    pub program: Program,
    pub capacity: Capacity,
    pub matrices: Vec<Arc<Packed<S>>>,
    pub shelf: Arc<Shelf<S>>,
    pub vectors: Vec<Arc<S::Memory>>,
    pub turns: Vec<Arc<S::Memory>>,
    pub buffers: Vec<S::Memory>,
    pub paged: Arc<Paged<S>>,
    pub recurrents: Vec<Layer<S>>,
    pub seats: Option<Seats<S>>,
    /// Set if only some of the experts are here.
    pub transit: Option<Mutex<Transit<S>>>,
    pub groups: Option<Groups<S>>,
    /// The pass's way through the recurrent layers.
    pub plan: S::Memory,
    /// Each row's, for the recurrent layer at hand.
    pub rates: S::Memory,
    /// An upload for each kind of attention.
    pub passes: Vec<(Encoder, S::Memory)>,
    pub partials: Arc<S::Memory>,
    /// Where those over pools start, in bytes.
    pub later_partials: usize,
    /// Of an index.
    pub scores: S::Memory,
    /// Of the channels of each row's recent pools, in f32, for each pooling of a launch.
    pub means: S::Memory,
    /// Each row's embeddings, in f32.
    pub ngrams: S::Memory,
    /// The values of the rows of images.
    pub given: S::Memory,
    pub maxima: S::Memory,
    pub workspace: S::Memory,
    /// Where ranks gather columns, and experts' results.
    pub parcels: S::Memory,
}

impl<S: Stream> Resident<S> {
    /// A drafter borrows from its `target`.
    pub fn load<G: Gpu<Stream = S>>(
        gpu: &G,
        stream: &S,
        program: &Program,
        weights: &dyn Weights,
        capacity: Capacity,
        target: Option<&Self>,
    ) -> Result<Self> {
        validate(program, capacity)?;
        let (kinds, mut staging) = (Kind::all(program, |head_dim| gpu.breadth(head_dim)), Vec::new());
        let specs = program.matrices.iter().zip(products(program)).zip(program.held(weights)?);
        let matrices = specs.map(|((spec, product), held)| {
            if let Some(loan) = spec.loan {
                let target = target.context("a drafter needs its target")?;
                return Ok(target.matrices[target.program.lend(loan).0].clone());
            }
            let shape = held.map_or(spec.shape(), |held| held.shape(spec.shape()));
            let layout = Layout::new(spec.format(weights)?, shape, product)?;
            if held.is_some() {
                return Ok(Arc::new(Packed {
                    layout,
                    input_scale: None,
                    memory: stream.filled(4 * layout.words(), 0)?,
                }));
            }
            let parts = spec.parts.iter().map(|part| part.read(weights)).collect::<Result<Vec<_>>>()?;
            let memory =
                stream.written(layout.words(), &mut staging, |words| G::TILING.pack(&layout, &parts, words))?;
            Ok(Arc::new(Packed { layout, input_scale: InputScale::joined(&parts), memory }))
        });
        let matrices = matrices.collect::<Result<Vec<_>>>().context("loading the weights")?;
        let vectors = program.vectors.iter().map(|spec| {
            let borrowed = target.and_then(|it| Some(it.vectors[spec.lender()?.0].clone()));
            borrowed.map_or_else(|| Ok(Arc::new(stream.copied(&spec.read(weights)?)?)), Ok)
        });
        let lender = target.filter(|_| program.borrows_states);
        let turns = program.ropes.iter().enumerate().map(|(id, rope)| match lender {
            Some(lender) => Ok(lender.turns[id].clone()),
            None => stream.copied(&turns(rope, capacity.slots)).map(Arc::new),
        });
        // The zeros stay in the columns that pad an activation.
        let buffers =
            (0..program.buffers.len()).map(|id| stream.filled(buffer_bytes(program, BufferId(id), capacity), 0));

        let recurrents = program.recurrents.iter().map(|&kind| Layer::new(stream, kind, capacity));
        let [plan, rates, maxima, scores, means, ngrams, given] =
            work_bytes(program, capacity).map(|bytes| stream.filled(bytes, 0));
        let [over_keys, over_pools] = partial_bytes(&kinds, capacity);
        let partials = stream.scratch(over_keys + over_pools, target.map(|target| &target.partials))?;
        let passes = encoders(program, capacity, &kinds).map(|it| Ok((it, stream.filled(4 * it.device_words(), 0)?)));
        let resident = Self {
            program: program.clone(),
            capacity,
            transit: Transit::new(stream, program, weights, &matrices, capacity)?.map(Mutex::new),
            groups: Groups::new(stream, program, capacity)?,
            matrices,
            shelf: match target {
                Some(target) => target.shelf.clone(),
                None => Arc::new(Shelf::new(stream, program, capacity)?),
            },
            vectors: vectors.collect::<Result<_>>()?,
            turns: turns.collect::<Result<_>>()?,
            buffers: buffers.collect::<Result<_>>()?,
            paged: match lender {
                Some(lender) => lender.paged.clone(),
                None => Arc::new(Paged::new(stream, program, capacity)?),
            },
            recurrents: recurrents.collect::<Result<_>>()?,
            seats: Mixture::of(program).map(|mixture| Seats::new(stream, mixture, capacity)).transpose()?,
            plan: plan?,
            rates: rates?,
            passes: passes.collect::<Result<_>>()?,
            partials,
            later_partials: over_keys,
            scores: scores?,
            means: means?,
            ngrams: ngrams?,
            given: given?,
            maxima: maxima?,
            parcels: stream.filled(parcels::bytes(program, capacity), 0)?,
            workspace: stream.filled(gpu.workspace_bytes(program, capacity), 0xff)?,
        };
        stream.wait()?;
        Ok(resident)
    }

    /// Where a holding lies in each layer: its memory, and its bytes there. A home's windows are not among them.
    pub fn places(&self, holding: Holding) -> Vec<(&S::Memory, Range<usize>)> {
        match holding {
            Holding::Page(page) => self.paged.places(Store::Pages, page),
            Holding::Home(home) => {
                let states =
                    self.recurrents.iter().map(|layer| (&layer.state, layer.state.bytes() / self.capacity.sequences));
                states.map(|(state, bytes)| (state, home * bytes..(home + 1) * bytes)).collect()
            }
        }
    }
}

/// The most that a runner's allocations take beyond the weights' and pages' own sizes.
pub fn scratch_bytes<G: Gpu>(gpu: &G, program: &Program, capacity: Capacity) -> usize {
    let buffers = (0..program.buffers.len()).map(|id| buffer_bytes(program, BufferId(id), capacity));
    let turns = program.ropes.iter().map(|rope| capacity.slots * 2 * rope.frequencies.len() * size_of::<f32>());
    let padding = program.own_matrices().map(|spec| spec.shape()).map(|shape| {
        let padded = shape.outputs.next_multiple_of(STRIP) * shape.inputs.next_multiple_of(CHUNK);
        (padded - shape.outputs * shape.inputs) * size_of::<f32>()
    });
    let states = std::iter::repeat_n(0, program.states.len() + program.recurrents.len());
    let recent = program.notes.iter().map(|notes| notes.recent_bytes(capacity.rows));
    let kept = program.recurrents.iter().map(|&kind| recurrent::kept_bytes(kind, capacity));
    let seats = Mixture::of(program).into_iter().flat_map(|mixture| mixture.bytes(capacity));
    let seats = seats.chain(groups::bytes(program, capacity).into_iter().flatten());
    let steering = Steerer::<G::Stream>::bytes(program.vocabulary(), capacity);
    let kinds = Kind::all(program, |head_dim| gpu.breadth(head_dim));
    let passes = encoders(program, capacity, &kinds).map(|encoder| 4 * encoder.device_words());
    let work = work_bytes(program, capacity).into_iter().chain(passes).chain(steering).chain(recent);
    let attention = turns.chain([partial_bytes(&kinds, capacity).iter().sum()]).filter(|_| !program.borrows_states);
    let allocations = buffers.chain(attention).chain(work).chain(padding).chain(states).chain(kept).chain(seats);
    let single = [shelf_bytes(program, capacity), gpu.workspace_bytes(program, capacity)];
    let parcels = Some(parcels::bytes(program, capacity)).filter(|&bytes| bytes > 0);
    allocations.chain(single).chain(parcels).map(|bytes| bytes + G::Stream::GRANULE).sum()
}

fn encoders(program: &Program, capacity: Capacity, kinds: &[Kind]) -> impl Iterator<Item = Encoder> {
    let tables = program.ops().filter_map(|op| match op {
        Op::Embed { table, .. } => Some(program.matrices[table.0].shape().outputs),
        _ => None,
    });
    let tokens = tables.min().unwrap_or(usize::MAX);
    let capacity_in = move |store| Capacity { pages: program.pages_in(store, capacity), ..capacity };
    kinds.iter().map(move |&kind| Encoder { capacity: capacity_in(kind.store), kind, tokens })
}

pub fn validate(program: &Program, capacity: Capacity) -> Result<()> {
    for head_dim in program.states.iter().map(|state| state.head_dim) {
        ensure!(HEAD_DIMS.contains(&head_dim), "head_dim is {head_dim}, and a GPU takes only {HEAD_DIMS:?}");
    }
    for op in program.ops() {
        let (width, most) = match *op {
            Op::Sandwich(ref op) => (program.buffers[op.stream.0].width, STRIPE_WIDTH),
            Op::Streams(Streams::Inject { streams, .. }) => (program.buffers[streams.0].width / STREAMS, STRIPE_WIDTH),
            Op::Streams(Streams::Collapse(op)) => (program.buffers[op.out.0].width, STRIPE_WIDTH),
            Op::Prepare(op) => (op.head_dim, WIDEST_HEAD),
            _ => continue,
        };
        ensure!(width <= most, "this model normalises {width} values together, where a GPU takes up to {most}");
    }
    ensure!(
        program.ropes.iter().all(|rope| rope.frequencies.len().is_multiple_of(4) && rope.reach.is_multiple_of(4)),
        "a GPU rotates dimensions in multiples of 8"
    );
    ensure!(program.vocabulary() < MAX_VOCABULARY, "a GPU takes under {MAX_VOCABULARY} tokens");
    ensure!(capacity.rows <= usize::from(u16::MAX), "a GPU takes at most {} rows a pass", u16::MAX);
    Mixture::validate(program)?;
    groups::validate(program)?;
    program.recurrents.iter().try_for_each(|&kind| recurrent::validate(kind))
}

/// The recurrent layers' upload and rates, the sampler's maxima, an index's scores, pools' means, and n-grams and images.
fn work_bytes(program: &Program, capacity: Capacity) -> [usize; 7] {
    let ngrams = program.table.as_ref().map_or(0, |table| 4 * capacity.rows * table.width());
    let (maxima, given) = (4 * capacity.outputs * DRAW_THREADS, 4 * capacity.rows * program.given_width());
    let rates = program.recurrents.iter().map(|&kind| recurrent::rates_width(kind)).max().unwrap_or(0);
    let recent = program.notes.iter().map(|notes| notes.most_recent() * notes.width).max().unwrap_or(0);
    let (scores, means) = (score_bytes(program, capacity), 4 * MOST_POOLINGS * capacity.rows * recent);
    [4 * Planner::max_words(capacity), 4 * capacity.rows * rates, maxima, scores, means, ngrams, given]
}

fn buffer_bytes(program: &Program, id: BufferId, capacity: Capacity) -> usize {
    let (width, rows) = (program.buffers[id.0].width, padded_rows(capacity.rows));
    let padded = width.next_multiple_of(STRIP);
    let products = products(program);
    let left = program.ops().filter_map(|op| match *op {
        Op::Matmul { matrix, out, .. } if out == id => Some(match products[matrix.0] {
            Product::Gated => 0,
            Product::Fine => FINE_SLICES,
            Product::Sliced | Product::Whole => MAX_SLICES,
            Product::Cut(slices) => slices,
        }),
        Op::Gather(Gather::Columns { to: buffer, .. }) | Op::Copy { to: View { buffer, .. }, .. } => {
            (buffer == id).then_some(1)
        }
        _ => None,
    });
    let slices = left.max().unwrap_or(0);
    let is_gathered = program.ops().any(|op| *op == Op::Gather(Gather::Slices(id)));
    match program.buffers[id.0].role {
        Role::Stream | Role::Plain => 4 * rows * width,
        Role::Query => 2 * rows * width,
        Role::Activation => 2 * rows * width.next_multiple_of(CHUNK),
        Role::Projection if id == program.logits || id == program.head_output() => 4 * capacity.outputs * padded,
        Role::Projection if is_gathered => 4 * MAX_SLICES * rows * padded,
        Role::Projection if slices == 0 => 0,
        Role::Projection => 4 * (rows * padded).max((slices * rows * padded).min(SLICED_VALUES)),
    }
}

/// As [position][sines, cosines][pair].
fn turns(rope: &Rope, positions: usize) -> Vec<f32> {
    let pairs = rope.frequencies.len();
    let mut table = vec![0.0; positions * 2 * pairs];
    table.par_chunks_mut(2 * pairs.max(1)).enumerate().for_each(|(position, row)| {
        for (pair, (sine, cosine)) in rope.turns([position as u32; 3]).enumerate() {
            (row[pair], row[pairs + pair]) = (sine, cosine);
        }
    });
    table
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::check::Probe;
    use crate::checkpoint::{Float, Format};

    #[test]
    fn a_head_size_without_a_kernel_is_refused() {
        let capacity = Capacity { rows: 8, outputs: 8, slots: 64, pages: 1, sequences: 1, poisoned: false };
        let validated = |head_dim: usize| {
            let program = Probe { head_dim, ..Probe::small(Format::Dense(Float::Bf16)) }.program();
            validate(&program, capacity)
        };
        assert!(validated(128).is_ok());
        assert!(validated(96).unwrap_err().to_string().contains("head_dim is 96"));
    }
}
