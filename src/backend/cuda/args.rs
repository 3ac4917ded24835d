//! The structs that kernels/cuda reads, field for field. Their meanings are given once, beside the kernels.

use crate::backend::gpu::Address;
use crate::backend::gpu::args::{Activation, Attend, Curve, FINE_SLICES, Routing, shared};

shared! {
    Matrix {
        tiles: Address, strips: u32, chunks: u32, tile_bytes: u32, slices: u32, group_shift: u32, scale_type: u32,
        bits: u32,
    }
    Upcoming { starts: [Address; FINE_SLICES], runs: u32, pieces: u32, bytes: u32, stride: u32 }
    Pace { bytes_a_cycle: u32, lead: u32, parting: u32 }
    Matmul {
        rows: Address, matrix: Matrix, input: Activation, row_scales: Address, out: Address, relay: Address,
        gated: Activation, curve: Curve, upcoming: Upcoming, pace: Pace, cuts: [u32; FINE_SLICES + 1], slice_stride: u32,
        row_tiles: u32, consumers: u32, units: u32, fold: u32, stages: u32, span: u32,
    }
    Routed { matmul: Matmul, routing: Routing, expert_strips: u32 }
    Narrow { rows: Address, from: Activation, to: Activation, row_scales: Address, scale: f32 }
    Abreast { sources: [Attend; 2], count: u32 }
    Embed { pass: Address, table: Matrix, stream: Address, width: u32 }
}
