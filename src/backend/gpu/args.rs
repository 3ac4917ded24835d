//! The structs that the portable kernels read, field for field. Their meanings are given once, beside the kernels.

use super::Address;
use crate::program;
use crate::sampling::{RANKED, Scoring};

pub const LANES: usize = 32;
pub const CHUNK: usize = 128;
pub const STRIP: usize = 32;
pub const MAX_SLICES: usize = 4;
pub const FINE_SLICES: usize = 16;
pub const MAX_MOVES: usize = 32;
pub const MOST_PREPARATIONS: usize = 6;
pub const MOST_POOLINGS: usize = 2;
pub const NO_ROW: u32 = u32::MAX;
pub const DRAW_THREADS: usize = 1024;

/// Declares structs with C's layout. Those marked `Pod` are copied as bytes, and so have no padding.
macro_rules! shared {
    ($($name:ident $(: $pod:ident)? { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[repr(C)]
        #[derive(Clone, Copy, Debug, Default, bytemuck::Zeroable $(, bytemuck::$pod)?)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}
pub(in crate::backend) use shared;

// kernels/portable/layout.h
shared! {
    Pass: Pod { rows: u32, outputs: u32, spans: u32, requests_at: u32, spans_at: u32, tables_at: u32, shelf_at: u32 }
    Row: Pod {
        token: u32, position: u32, origin: u32, horizon: u32, previous: u32, feed: u32, address: u32,
        first_partial: u32, partials: u32, pages: u32, detour: u32, direct: u32, given: u32, pictures: u32,
        picture_count: u32,
    }
    Request: Pod {
        row: u32, count: u32, top_k: u32, nucleus: u32, divisor: f32, floor: f32,
        position: u32, seed_low: u32, seed_high: u32,
    }
    Projection { values: Address, row_stride: u32, slice_stride: u32, slices: u32, width: u32 }
    Activation { values: Address, row_capacity: u32, width: u32 }
    State: Pod { blocks: Address, heads: u32, head_dim: u32, bits: u32, block_bytes: u32 }
    SeatTile: Pod { expert: u32, first: u32, end: u32 }
    Pairing { expert: u32, seat: u32, weight: f32 }
    Routing {
        pairs: Address, tiles: Address, tile_count: Address, sitters: Address, experts: u32, chosen: u32,
        tile_rows: u32, in_place: u32,
    }
    Relocate { states: Address, from: [u32; MAX_MOVES], to: [u32; MAX_MOVES] }
}

// The other files of kernels/portable
shared! {
    AddNorm { rows: Address, stream: Address, gain: Address, delta: Projection, out: Activation, epsilon: f32 }
    Sandwich {
        rows: Address, stream: Address, branches: [Projection; program::Sandwich::MOST_BRANCHES],
        branch_gains: [Address; program::Sandwich::MOST_BRANCHES], gain: Address, scalar: Address,
        outs: [Activation; program::Sandwich::MOST_OUTS], out_gains: [Address; program::Sandwich::MOST_OUTS],
        epsilon: f32,
    }
    Map { rows: Address, values: Projection, factor: f32, limit: f32 }
    Curve { linear: f32, cubic: f32, limit: f32 }
    Glu { rows: Address, gate: Projection, up: Projection, out: Activation, curve: Curve }
    RopeStore {
        pass: Address, query: Projection, key: Projection, value: Projection, query_gain: Address, key_gain: Address,
        turns: Turns, out: Address, state: State, query_epsilon: f32, key_epsilon: f32, value_epsilon: f32,
        pairs: u32, reach: u32,
    }
    Merge {
        pass: Address, partials: Address, later_pass: Address, later_partials: Address, sinks: Address,
        gate: Projection, out: Activation, heads: u32, head_shift: u32,
    }
    Plan: Pod { rows: u32, sequences: u32, sequences_at: u32, steps_at: u32 }
    Ancestry: Pod { earlier: [u32; 3], keep: u32, home: u32 }
    Course: Pod { home: u32, fresh: u32, last_settled: u32, first_step: u32, steps: u32, plain_steps: u32 }
    Step: Pod { source: u32, keep: u32, load: u32, save: u32 }
    Convolution { input: Projection, taps: Address, bias: Address, history: Address, kept: Address }
    Recur {
        plan: Address, convolution: Convolution, input: Address, rates: Address, beta: Projection, decay: Projection,
        skips: Address, log_rates: Address, biases: Address, state: Address, kept: Address, out: Address, rule: u32,
        key_heads: u32, key_dim: u32, value_heads: u32, value_dim: u32, run: u32, floor: f32,
    }
    GatedNorm {
        rows: Address, input: Address, gain: Address, gate: Projection, out: Activation, head_dim: u32, epsilon: f32,
        by_sigmoid: u32,
    }
    Columns { wide: Projection, narrow: Activation, offset: u32 }
    CopyColumns {
        pass: Address, rows: Address, from: Columns, to: Columns, width: u32, from_shelf: u32, to_shelf: u32,
        from_given: u32, back: u32,
    }
    Sum {
        rows: Address, input: Columns, out: Columns, delta: Projection, bias: Address, tanh_gelu: Curve, width: u32,
        bend: u32,
    }
    Turns { table: Address, by_row: u64, by_column: u64 }
    Blend {
        pass: Address, input: Columns, out: Columns, dynamic: Projection, base: Address, width: u32, taps: u32,
        group: u32,
    }
    Rotate { rows: Address, from: Columns, to: Columns, signs: Address, threads: u32, inverse: u32, scale: f32 }
    Route {
        rows: Address, scores: Projection, routing: Routing, biases: Address, scales: Address, pass: Address,
        table: Address, total: f32, by_root: u32, seats: u32,
    }
    Bases { scales: Address, width: u32 }
    Activate {
        routing: Routing, gates: Address, ups: Address, to: Activation, curve: Curve, gate_bases: Bases,
        up_bases: Bases, down_bases: Bases,
    }
    Seat { rows: Address, routing: Routing, first_own: u32 }
    Parcel { rows: Address, routing: Routing, results: Address, to: Address, first_own: u32, width: u32 }
    Owners { ranks: u32, experts: u32, pairs: u32 }
    Spread { routing: Routing, from: Activation, to: Activation, bases: Bases }
    Mix {
        rows: Address, routing: Routing, results: Address, bases: Bases, common: Projection, gate: Projection,
        out: Address, width: u32, owners: Owners,
    }
    GatherStream { pass: Address, from: Address, to: Address, width: u32 }
    GatherActivation { pass: Address, from: Activation, to: Activation }
    Scatter { from: Address, to: Address, run: u32, stride: u32 }
    Drawn: Pod { count: u32, tokens: [u32; RANKED], scores: [f32; RANKED] }
    Draw { pass: Address, logits: Projection, maxima: Address, drawn: Address, segments: u32, segment_length: u32 }
    List: Pod { at: u32, count: u32 }
    Steering: Pod {
        mask: List, mentions: List, drafts: List, presence: f32, frequency: f32, repetition: f32, named: List, top: u32,
    }
    Steer { pass: Address, words: Address, logits: Projection, steered: Address }
    Scores: Pod {
        finite: u32, top_count: u32, chosen: f32, top_tokens: [u32; Scoring::MOST_TOP], top: [f32; Scoring::MOST_TOP],
        named: [f32; Scoring::MOST_NAMED],
    }
    Score { draw: Draw, words: Address, masses: Address, scores: Address }
    Span: Pod {
        first_query: u32, queries: u32, start: u32, end: u32, partial: u32, pages: u32, detour: u32, direct: u32,
    }
    Attend {
        pass: Address, query: Address, partials: Address, state: State, group: u32, scale: f32, window: u32, ahead: u32,
        longest_split: u32,
    }
    Read { data: Address, sink: Address, count: u32, threads: u32 }
}

// Those of kernels/cuda/braided.cu
shared! {
    Notes { values: Address, width: u32, slice: u32, group: u32, most_recent: u32, annex: u32 }
    Finish { gain: Address, bias: Address, turns: Turns, epsilon: f32, dim: u32, pairs: u32, reach: u32, pairing: u32 }
    Preparation { pass: Address, input: Columns, out: Columns, finish: Finish, heads: u32, to_notes: u32, are_keys: u32 }
    Prepare { rows: Address, each: [Preparation; MOST_PREPARATIONS] }
    Pooling {
        raw_pass: Address, pass: Address, raw: Notes, pools: Notes, biases: Address, means: Address, finish: Finish,
        overlaps: u32,
    }
    Pool { each: [Pooling; MOST_POOLINGS], first_parts: u32 }
    ListKeys {
        pass: Address, listed: Address, keys: Notes, pools: Notes, queries: Address, weights: Projection,
        scores: Address, first_row: u32, most_groups: u32, heads: u32, most: u32, parts: u32,
    }
    Inject {
        rows: Address, streams: Address, gain: Address, delta: Projection, gates: Projection, out: Activation,
        epsilon: f32,
    }
    Average { rows: Address, input: Columns, out: Columns, gates: Projection, width: u32 }
    Remix { rows: Address, streams: Address, mixes: Address, delta: Projection, out: Activation }
    Collapse {
        rows: Address, streams: Address, scales: Address, bases: Address, gain: Address, mixes: Address,
        raw: Projection, out: Activation, floor: f32, epsilon: f32, rounds: u32,
    }
    Recall {
        pass: Address, streams: Address, key_gain: Address, gain: Address, query: Activation, key: Projection,
        value: Projection, notes: Notes, key_epsilon: f32, epsilon: f32,
    }
    Echo { pass: Address, streams: Address, taps: Address, notes: Notes }
    Group { rows: Address, routing: Routing, whole: Columns, width: u32, seats: Activation, results: Address }
}

impl From<program::Curve> for Curve {
    fn from(program::Curve { linear, cubic, limit }: program::Curve) -> Self {
        Self { linear, cubic, limit }
    }
}

impl Columns {
    /// Rows of bf16 that lie `stride` apart, from column `offset` on.
    pub fn plain(values: Address, stride: usize, offset: usize) -> Self {
        let narrow = Activation { values, row_capacity: 0, width: stride as u32 };
        Self { narrow, offset: offset as u32, ..Self::default() }
    }
}

impl From<Notes> for State {
    /// As kernels/portable/latent.h reads them.
    fn from(Notes { values, width, slice, .. }: Notes) -> Self {
        Self {
            blocks: values,
            heads: 1,
            head_dim: width,
            bits: 16,
            block_bytes: 2 * program::PAGE_SLOTS as u32 * slice,
        }
    }
}
