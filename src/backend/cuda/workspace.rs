//! What a runner keeps for the matmul: the relay of kernels/cuda/relay.cuh, and any inputs in E4M3 with their scales.

use super::Cuda;
use super::kernels::TILE_ROWS;
use super::tiling::MAX_CONSUMERS;
use crate::backend::gpu::args::{Activation, CHUNK, STRIP};
use crate::backend::gpu::{Address, Launcher, padded_rows};
use crate::program::{Capacity, Program};

pub struct Workspace {
    pub relay: Address,
    pub row_scales: Address,
    pub narrowed: Activation,
}

impl Workspace {
    pub fn bytes(cuda: &Cuda, program: &Program, capacity: Capacity) -> usize {
        let widest = program.matrices.iter().map(|matrix| matrix.shape().inputs.next_multiple_of(CHUNK)).max();
        let each_row = widest.filter(|_| cuda.fp8_inputs).map_or(0, |codes| codes + size_of::<f32>());
        relay_bytes(cuda) + padded_rows(capacity.rows) * each_row
    }

    /// For a matmul of `input`.
    pub fn of(launcher: &Launcher<Cuda>, input: Activation) -> Self {
        let relay = launcher.workspace();
        let row_scales = relay + relay_bytes(launcher.gpu) as u64;
        let values = row_scales + size_of::<f32>() as u64 * u64::from(input.row_capacity);
        Self { relay, row_scales, narrowed: Activation { values, ..input } }
    }
}

fn relay_bytes(cuda: &Cuda) -> usize {
    cuda.properties.multiprocessors * MAX_CONSUMERS * STRIP * TILE_ROWS[TILE_ROWS.len() - 1] * size_of::<f32>()
}
