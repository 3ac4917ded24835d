//! The devices that run programs, and the checks that every one of them must pass. Nothing here knows a family.

pub mod allowance;
#[cfg(test)]
mod cases;
pub mod check;
#[cfg(any(target_os = "macos", test))]
mod containment;
pub mod cpu;
#[cfg(not(target_os = "macos"))]
pub mod cuda;
mod gpu;
// Elsewhere its shaders run on a stand-in, in tests alone.
#[cfg(any(target_os = "macos", all(test, target_arch = "x86_64")))]
pub mod metal;
mod probe;
pub mod ranks;
mod roster;
pub mod select;
mod steerings;
#[cfg(any(target_os = "macos", test))]
mod unpacking;

use anyhow::Result;

use self::allowance::Allowance;
use self::ranks::Team;
use crate::checkpoint::{Format, Weights};
use crate::program::{Capacity, Program, Rank, Runner, Summation};

/// One device with its precision settings.
pub trait Backend: Send + Sync {
    /// For people, such as `NVIDIA H100 80GB HBM3 (CUDA device 0)`.
    fn device(&self) -> String;

    /// For people: how activations are rounded when they meet weights of this format.
    fn activations(&self, format: Format) -> &'static str;

    /// What it loses of weights in this format, in a few words.
    fn rounding(&self, _: Format) -> Option<&'static str> {
        None
    }

    /// Names everything on the device's side that decides the bits of a logit: the backend, the GPU architecture, the
    /// precision and a version, which goes up with any change to an order of summation or a rounding.
    fn arithmetic(&self) -> String;

    /// Whether it multiplies in f16 where a matrix has [`f16_inputs`](crate::program::MatrixSpec::f16_inputs).
    fn takes_f16_inputs(&self) -> bool {
        false
    }

    /// The bytes that weights, pages and scratch may still take.
    fn free_memory(&self) -> Result<usize>;

    /// Whether that memory is the host's, which other programs want too.
    fn shares_host_memory(&self) -> bool;

    /// Whether it also keeps all that it allocates resident, used or not. Its share then leaves the process's own out.
    fn wires_host_memory(&self) -> bool {
        false
    }

    /// For a device that shares it: what would be free on a machine like this one with `total` bytes of it.
    fn share_of_host(&self, total: usize) -> usize {
        Allowance::default().of_host(total)
    }

    /// The rows of a pass that use this device well while prompts fill.
    fn pass_rows(&self) -> usize;

    /// The most bytes of scratch that a runner of this capacity takes, beside its weights and pages.
    fn scratch_bytes(&self, program: &Program, capacity: Capacity) -> usize;

    /// Measures how many bytes a second the device reads from its memory.
    fn measure_bandwidth(&self) -> Result<f64>;

    /// Fails, with the reason, if the device cannot run a program whose weights are in this format. It needs no
    /// weights, so the refusal comes before they download.
    fn accepts(&self, program: &Program, format: Format) -> Result<()>;

    /// How it sums each of a program's matrices, which decides where ranks may divide them.
    fn summations(&self, program: &Program, _weights: &dyn Weights) -> Result<Vec<Summation>> {
        Ok(program.matrices.iter().map(|matrix| Summation::unbroken(matrix.shape().inputs)).collect())
    }

    /// Compiles one rank's share of a program.
    fn share(&self, program: Program, weights: &dyn Weights, rank: Rank) -> Result<Program> {
        program.compile_share(weights, rank, &|whole| self.summations(whole, weights))
    }

    /// Lets it load shares for this team's rank. All of the team call it together.
    fn join(&mut self, team: &Team) -> Result<()>;

    /// Loads a compiled program. Fails, with the reason, if the device cannot run its shapes or hold it.
    fn load(&self, program: &Program, weights: &dyn Weights, capacity: Capacity) -> Result<Box<dyn Runner>>;
}

/// `--precision`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// The fastest arithmetic that keeps the model's quality on this device.
    Auto,
    /// Activations are never rounded below 16 bits.
    Full,
}
