//! The CPU backend. Its logits have the same bits on every instruction set and at every thread count.

#![allow(unsafe_code)]

mod attached;
mod attention;
mod buffers;
mod experts;
mod lanes;
mod matmul;
mod memory;
mod notes;
mod packing;
mod pool;
mod recurrent;
mod rowwise;
mod runner;
mod sparse;
mod state;
mod streams;
#[cfg(test)]
mod tests;
mod weights;

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};

pub use lanes::Isa;
use pool::Pool;
use runner::CpuRunner;

use super::ranks::Team;
use super::{Backend, Precision};
use crate::checkpoint::{Float, Format, Weights};
use crate::program::{Capacity, Op, Program, Runner, Source};

/// Goes up with any change to an order of summation or a rounding. The tests pin the bits of this version.
const ARITHMETIC_VERSION: u32 = 1;
pub const MOST_THREADS: usize = 1024;

#[derive(Clone)]
pub struct Cpu {
    isa: Isa,
    precision: Precision,
    pool: Arc<Pool>,
    team: Team,
}

impl Cpu {
    /// With the fastest instruction set that the processor has.
    pub fn new(threads: usize, precision: Precision) -> Result<Self> {
        Self::with_isa(Isa::fastest(), threads, precision)
    }

    pub fn with_isa(isa: Isa, threads: usize, precision: Precision) -> Result<Self> {
        ensure!((1..=MOST_THREADS).contains(&threads), "the thread count must be from 1 to {MOST_THREADS}");
        Ok(Self { isa, precision, pool: Arc::new(Pool::new(threads)?), team: Team::default() })
    }

    /// One thread a physical core, within the process's affinity and quota.
    pub fn default_threads() -> usize {
        let allowed = std::thread::available_parallelism().map_or(1, usize::from);
        sysinfo::System::physical_core_count().map_or(allowed, |cores| cores.clamp(1, allowed))
    }
}

impl Backend for Cpu {
    fn device(&self) -> String {
        let threads = self.pool.threads();
        format!("CPU ({}, {threads} thread{})", self.isa.name(), if threads == 1 { "" } else { "s" })
    }

    fn activations(&self, format: Format) -> &'static str {
        match (format, self.precision) {
            (Format::Dense(Float::Bf16), _) => "bf16",
            (Format::Affine { .. }, Precision::Auto) => "int8",
            (Format::Minifloat(mini), Precision::Auto) if mini.bits() == 4 => "int8",
            _ => "f32",
        }
    }

    fn arithmetic(&self) -> String {
        format!("cpu v{ARITHMETIC_VERSION} {:?}", self.precision)
    }

    fn free_memory(&self) -> Result<usize> {
        super::allowance::host_memory()
    }

    fn shares_host_memory(&self) -> bool {
        true
    }

    fn pass_rows(&self) -> usize {
        192
    }

    fn scratch_bytes(&self, program: &Program, capacity: Capacity) -> usize {
        let widths = program.buffers.iter().map(|buffer| buffer.width);
        let logits = program.vocabulary() + program.own_logits.map_or(0, |own| program.buffers[own.0].width);
        let inputs = program.matrices.iter().map(|matrix| matrix.shape().inputs).max().unwrap_or(0);
        // A matmul encodes its input, in up to two terms.
        let per_row = widths.sum::<usize>() - logits + 2 * inputs;
        let scores = self.pool.threads() * lanes::MOST_ROWS * capacity.slots;
        let kept: usize = program.recurrents.iter().map(|&kind| recurrent::kept_width(kind)).sum();
        let shelf = program.shelf_width() * capacity.shelf_entries();
        let seats = program.ops().filter_map(|op| match op {
            Op::Experts(op) => Some(experts::Seats::bytes_a_row(op, program.matrices[op.down.0].shape().inputs)),
            _ => None,
        });
        let waves = program.ops().filter_map(|op| match op {
            Op::Sparse(op) => Some(sparse::scratch_bytes(self, program, op, capacity)),
            Op::Grouped { input, out, .. } => Some(4 * capacity.rows * (input.width + program.buffers[out.0].width)),
            _ => None,
        });
        let recent: usize = program.notes.iter().map(|notes| notes.recent_bytes(capacity.rows)).sum();
        let decoded = program.vectors.iter().filter_map(|vector| match &vector.source {
            Source::InputScales(parts) => Some(matmul::decoded_bytes::<f32>(vector.len / parts.len())),
            _ => None,
        });
        4 * (shelf + per_row * capacity.rows + (logits + kept) * capacity.outputs + scores)
            + seats.max().unwrap_or(0) * capacity.rows
            + waves.max().unwrap_or(0)
            + recent
            + decoded.fold(matmul::decoded_bytes::<half::bf16>(inputs), usize::max) * self.pool.threads()
    }

    fn measure_bandwidth(&self) -> Result<f64> {
        const BYTES: usize = 1 << 30;
        const TASK: usize = 1 << 20;
        let mut memory = memory::reserve(BYTES)?;
        memory.fill(1);
        let sweeps = (0..5).map(|_| {
            let started = Instant::now();
            self.pool.for_each(BYTES / TASK, |task| {
                let words: &[u64] = bytemuck::cast_slice(&memory[task * TASK..][..TASK]);
                std::hint::black_box(self.isa.compile(
                    #[inline(always)]
                    || words.iter().fold(0, |all, word| all ^ word),
                ));
            });
            BYTES as f64 / started.elapsed().as_secs_f64()
        });
        Ok(sweeps.fold(0.0, f64::max))
    }

    fn accepts(&self, program: &Program, _: Format) -> Result<()> {
        attention::validate(program)
    }

    fn join(&mut self, team: &Team) -> Result<()> {
        self.team = team.clone();
        Ok(())
    }

    fn load(&self, program: &Program, weights: &dyn Weights, capacity: Capacity) -> Result<Box<dyn Runner>> {
        Ok(Box::new(CpuRunner::load(self.clone(), program, weights, capacity, None)?))
    }
}
