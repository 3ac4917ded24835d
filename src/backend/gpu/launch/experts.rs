//! The launches of routed experts. The host learns which were chosen only if it may have to fetch them.

use std::ops::Range;
use std::sync::PoisonError;

use anyhow::{Context, Result};

use super::Launcher;
use crate::backend::gpu::args::{self, CHUNK, LANES};
use crate::backend::gpu::experts::Mixture;
use crate::backend::gpu::{Address, Gpu, Grid, Memory, Stream};
use crate::program::{Experts, Gating, MatrixId, VectorId};

/// As in kernels/portable/experts.h.
const ROUTE_THREADS: usize = 512;
const MIX_THREADS: usize = 128;
const BENCH_SEATS: usize = 8;
const BENCH_COLUMNS: usize = 4 * CHUNK;
/// With more pairs an expert than this, on average, the larger tile is taken.
const PAIRS_FOR_SMALL_TILES: usize = 6;

/// Each tile of seats by its own expert's part of a matrix, for a GPU to launch.
pub struct RoutedMultiplication {
    pub matrix: MatrixId,
    /// Those that the experts share out. Only a matrix without factors may leave any aside.
    pub strips: Range<usize>,
    pub routing: args::Routing,
    /// Which of [`Gpu::ROUTED_ROWS`], and the most such tiles that there can be.
    pub tile: usize,
    pub most_tiles: usize,
    pub input: args::Activation,
    pub out: Address,
    /// Where the gated product of the outputs goes instead, unless it has no values.
    pub gated: args::Activation,
    pub curve: args::Curve,
    /// The matrix that the same experts take next, if they are all on the device.
    #[cfg_attr(target_os = "macos", expect(dead_code, reason = "only CUDA fetches ahead"))]
    pub next: Option<MatrixId>,
}

impl<G: Gpu> Launcher<'_, G> {
    pub(super) fn experts(&self, op: &Experts) -> Result<()> {
        let seats = self.resident.seats.as_ref().context("the program has no experts")?;
        let (kernels, rows) = (self.gpu.portable(), self.row_count());
        let mixture = Mixture { chosen: op.chosen, ..seats.mixture };
        let tile =
            usize::from(self.rows * op.chosen > PAIRS_FOR_SMALL_TILES * op.count() && self.rows > G::ROUTED_ROWS[0]);
        let (tile_rows, results) = (G::ROUTED_ROWS[tile], seats.results.address());
        // In rotated bases, each expert has inputs of its own.
        let in_place = self.rows <= BENCH_SEATS && op.bases.is_none();
        let routing = args::Routing {
            chosen: op.chosen as u32,
            tile_rows: tile_rows as u32,
            in_place: in_place.into(),
            ..seats.routing
        };
        let most_tiles = mixture.most_tiles(self.most_real_rows(), tile_rows);
        let each_bench = |width: usize| Grid {
            rows: most_tiles * tile_rows / BENCH_SEATS,
            parts: width.div_ceil(BENCH_COLUMNS),
            ..self.each_row(1, BENCH_SEATS * LANES)
        };

        self.route(op, routing)?;
        let transit = self.resident.transit.as_ref().map(|it| it.lock().unwrap_or_else(PoisonError::into_inner));
        let mut fetching = match transit {
            Some(transit) if transit.roster(op.first).is_some() => {
                let tiles = seats.download_tiles(self.stream)?;
                let busy =
                    Vec::from_iter(tiles.chunk_by(|a, b| a.expert == b.expert).map(|run| run[0].expert as usize));
                [op.first, op.down]
                    .into_iter()
                    .flat_map(|it| transit.roster(it))
                    .for_each(|it| it.prefetch(&busy, op.own));
                Some((transit, tiles))
            }
            _ => None,
        };

        // The bases on one side of each expert's matrix at `index` of a stack. Tiles count from the first own expert.
        let bases_from = |scales: Option<VectorId>, first: usize, width: usize| args::Bases {
            scales: scales.map_or(0, |scales| self.vector(scales) + (4 * first * width) as u64),
            width: width as u32,
        };
        let bases = |scales, index: usize, width| bases_from(scales, index * op.count() + op.first_own, width);
        let (first, down) = (op.bases.map(|it| it.first), op.bases.map(|it| it.down));
        let curve = op.curve.map(args::Curve::from).unwrap_or_default();
        let is_resident = fetching.is_none();
        let mut multiply = |matrix, (index, stacked): (usize, usize), (input, routing), out, gated| {
            let (packed, next) = (self.matrix(matrix), (is_resident && matrix != op.down).then_some(op.down));
            let launch = |strips, routing, most_tiles| {
                let work =
                    RoutedMultiplication { matrix, strips, routing, tile, most_tiles, input, out, gated, curve, next };
                G::routed_matmul(self, &work)
            };
            let (all, each) = (packed.layout.strips, packed.layout.strips / stacked);
            let Some((transit, tiles)) = &mut fetching else {
                return launch(index * each..(index + 1) * each, routing, most_tiles);
            };
            let (device, in_slots) = ((self.gpu, self.stream), |routing, tiles| launch(0..all, routing, tiles));
            transit.serve(device, (matrix, packed), (routing, tiles), index * op.own, in_slots)
        };

        // In rotated bases, a gate and its up projection have different inputs, and so a matmul each.
        let (is_fused, stacked) = match (op.curve, op.bases) {
            (None, _) => (false, 1),
            (Some(_), None) => (true, 1),
            (Some(_), Some(_)) => (false, 2),
        };
        let sums = |index: usize| results + (4 * index * seats.hidden.row_capacity as usize * mixture.inner) as u64;
        for index in 0..stacked {
            let bases = bases(first.map(|it| it.inputs), index, op.width);
            let args = args::Spread { routing, from: self.activation(op.input), to: seats.inputs, bases };
            if !in_place {
                self.stream.launch(&kernels.spread_rows, each_bench(op.width), args)?;
            }
            let gated = if is_fused { seats.hidden } else { args::Activation::default() };
            multiply(
                op.first,
                (index, stacked),
                (if in_place { args.from } else { args.to }, routing),
                sums(index),
                gated,
            )?;
        }
        if !is_fused {
            let [gate_bases, up_bases] =
                [0, stacked - 1].map(|at| bases(first.map(|it| it.outputs), at, mixture.inner));
            let (gates, ups, to) = (if stacked == 2 { sums(0) } else { 0 }, sums(stacked - 1), seats.hidden);
            let down_bases = bases(down.map(|it| it.inputs), 0, mixture.inner);
            let args = args::Activate { routing, gates, ups, to, curve, gate_bases, up_bases, down_bases };
            self.stream.launch(&kernels.activate_seats, each_bench(mixture.inner), args)?;
        }
        let seated = args::Routing { in_place: 0, ..routing };
        multiply(op.down, (0, 1), (seats.hidden, seated), results, args::Activation::default())?;

        let [common, gate] = [op.shared, op.shared_gate].map(|view| self.any_projection(view));
        let (bases, out) = (bases_from(down.map(|it| it.outputs), 0, op.width), self.address(op.out));
        let (width, owners) = (op.width as u32, args::Owners::default());
        let args = args::Mix { rows, routing, results, bases, common, gate, out, width, owners };
        let args = if op.own < op.count() { self.gather_results(op, args)? } else { args };
        self.stream.launch(&kernels.mix_experts, self.each_row(op.width / 4, MIX_THREADS), args)
    }

    /// Makes each row's choices, and seats them.
    fn route(&self, op: &Experts, routing: args::Routing) -> Result<()> {
        let (kernels, rows) = (self.gpu.portable(), self.row_count());
        let (scores, scales, total) = (self.projection(op.scores), self.any_vector(op.scales), op.gating.total());
        // Fetching needs the tiles in the order of their experts, and a rank only those of its own.
        let seats = self.rows == 1 && routing.in_place != 0 && self.resident.transit.is_none() && op.own == op.count();
        let among_all = args::Routing { experts: op.count() as u32, ..routing };
        let args =
            args::Route { rows, scores, routing: among_all, scales, total, seats: seats.into(), ..Default::default() };
        let by_scores = |args| self.stream.launch(&kernels.route, self.each_row(1, ROUTE_THREADS), args);
        match op.gating {
            Gating::Softmax => by_scores(args),
            Gating::Sigmoid { biases, .. } => by_scores(args::Route { biases: self.vector(biases), ..args }),
            Gating::Root { biases, .. } => by_scores(args::Route { biases: self.vector(biases), by_root: 1, ..args }),
            Gating::Hashed { table, .. } => {
                let args = args::Route { pass: self.pass(), table: self.vector(table), ..args };
                self.stream.launch(&kernels.route_by_token, self.each_row(1, LANES), args)
            }
        }?;
        if seats {
            return Ok(());
        }
        let once = Grid { rows: 1, ..self.each_row(1, Experts::MOST) };
        self.stream.launch(&kernels.seat_pairs, once, args::Seat { rows, routing, first_own: op.first_own as u32 })
    }
}
