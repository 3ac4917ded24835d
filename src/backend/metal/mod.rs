//! The Metal backend, for Apple silicon. docs/metal.md describes the shaders and their orders of summation.
//!
//! Only `apple` calls Metal. Elsewhere `emulated` takes its place in tests, and runs the same shaders on the CPU.

#[cfg(target_os = "macos")]
mod apple;
#[cfg(not(target_os = "macos"))]
mod emulated;
mod matmul;
mod pack;
mod self_check;
mod shaders;
mod stream;
#[cfg(test)]
pub mod tests;
mod warmth;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

#[cfg(target_os = "macos")]
use self::apple as driver;
#[cfg(target_os = "macos")]
pub use self::apple::relax_watchdog;
use self::driver::{Driver, Pipeline};
#[cfg(not(target_os = "macos"))]
use self::emulated as driver;
use self::shaders::Shaders;
use self::stream::MetalStream;
use self::warmth::Warmth;
use super::Backend;
use super::allowance::{Allowance, total_memory};
use super::gpu::args::LANES;
use super::gpu::{
    self, Address, BraidedKernels, Breadth, Geometry, Gpu, GpuRunner, Grid, Launcher, Multiplication, OpenError,
    Packed, PagedKernels, PortableKernels, RoutedMultiplication, Tiling,
};
use super::ranks::Team;
use crate::checkpoint::{Format, Weights};
use crate::program::{Capacity, KvType, Program, Runner, Summation};

/// Goes up with any change to an order of summation or a rounding.
const ARITHMETIC_VERSION: u32 = 3;
/// As in kernels/metal/attention.metal.
const ATTEND_WARPS: usize = 4;
/// Metal does not tell a GPU's cores. This many warps keep the 80 of the largest busy, and more do no harm.
const WARPS_AT_ONCE: usize = 2048;

/// One GPU with its shaders.
#[derive(Clone)]
pub struct Metal {
    driver: Arc<Driver>,
    shaders: Arc<Shaders>,
    warmth: Warmth,
    /// How many warps keep it busy. This decides who adds partial sums, and changes no bit.
    warps: usize,
    team: Team,
    /// Lets a test show that the checks notice a sum whose order follows the row count.
    #[cfg(test)]
    cuts_follow_rows: bool,
}

impl Metal {
    /// Compiles every shader, and checks it on the GPU. Its memory stays resident for `keep_warm` after a pass.
    pub fn open(device: usize, keep_warm: Duration) -> Result<Self, OpenError> {
        let metal = Self::compile(Driver::open(device)?, |source| source)?.checked()?;
        let driver = metal.driver.clone();
        Ok(Self { warmth: Warmth::start(keep_warm, move || driver.keep_resident())?, ..metal })
    }

    /// [`Backend::free_memory`], without the time that opening takes.
    pub fn memory(device: usize) -> Result<usize> {
        memory_of(&*Driver::open(device)?)
    }

    /// Each library's source passes through `edit`, with which tests break it.
    fn compile(driver: Arc<Driver>, edit: impl Fn(String) -> String + Sync) -> Result<Self> {
        let shaders = Shaders::compile(|source| driver.compile(&edit(source))).context("compiling the shaders")?;
        Ok(Self {
            driver,
            shaders: Arc::new(shaders),
            warmth: Warmth::default(),
            warps: WARPS_AT_ONCE,
            team: Team::default(),
            #[cfg(test)]
            cuts_follow_rows: false,
        })
    }

    fn checked(self) -> Result<Self> {
        self_check::run(&self).with_context(|| format!("the shaders failed their self-check on {}", self.device()))?;
        Ok(self)
    }
}

fn memory_of(driver: &Driver) -> Result<usize> {
    Ok(Allowance::from_env()?.of_unified(total_memory(), driver.working_set()))
}

impl Gpu for Metal {
    type Kernel = Pipeline;
    type Stream = MetalStream;

    const ROUTED_ROWS: [usize; 2] = shaders::ROUTED_ROWS;
    const TILING: Tiling = pack::TILING;

    fn stream(&self) -> Result<MetalStream> {
        Ok(MetalStream::new(self.driver.clone(), self.warmth.clone()))
    }

    fn team(&self) -> &Team {
        &self.team
    }

    fn portable(&self) -> &PortableKernels<Pipeline> {
        &self.shaders.portable
    }

    fn paged(&self, stored: KvType) -> &PagedKernels<Pipeline> {
        self.shaders.paged(stored)
    }

    fn braided(&self) -> &BraidedKernels<Pipeline> {
        &self.shaders.braided
    }

    fn breadth(&self, _: usize) -> Breadth {
        Breadth { queries: 8, tasks: self.warps }
    }

    /// A warp for each task, and for each 256 columns of its head.
    fn attention_grid(geometry: Geometry, spans: usize) -> Grid {
        let parts = spans.div_ceil(ATTEND_WARPS);
        Grid {
            parts,
            rows: geometry.kv_heads * geometry.head_dim.div_ceil(256),
            threads: ATTEND_WARPS * LANES,
            shared_bytes: 0,
        }
    }

    fn embed(launcher: &Launcher<Self>, table: &Packed<MetalStream>, stream: Address, width: usize) -> Result<()> {
        matmul::embed(launcher, table, stream, width)
    }

    fn matmul(launcher: &Launcher<Self>, work: &Multiplication) -> Result<usize> {
        matmul::multiply(launcher, work)
    }

    fn routed_matmul(launcher: &Launcher<Self>, work: &RoutedMultiplication) -> Result<()> {
        matmul::multiply_routed(launcher, work)
    }
}

impl Backend for Metal {
    fn device(&self) -> String {
        format!("{} (Metal)", self.driver.name())
    }

    fn activations(&self, _: Format) -> &'static str {
        "bf16"
    }

    fn arithmetic(&self) -> String {
        format!("metal-{}-bf16-v{ARITHMETIC_VERSION}", self.driver.architecture())
    }

    fn free_memory(&self) -> Result<usize> {
        memory_of(&self.driver)
    }

    fn shares_host_memory(&self) -> bool {
        true
    }

    fn wires_host_memory(&self) -> bool {
        true
    }

    /// The working set is taken to be the same part of memory as here.
    fn share_of_host(&self, total: usize) -> usize {
        let part = self.driver.working_set() as f64 / total_memory() as f64;
        Allowance::default().of_unified(total, (part * total as f64) as usize)
    }

    fn pass_rows(&self) -> usize {
        matmul::WIDE_ROWS
    }

    fn scratch_bytes(&self, program: &Program, capacity: Capacity) -> usize {
        gpu::scratch_bytes(self, program, capacity)
    }

    fn measure_bandwidth(&self) -> Result<f64> {
        gpu::bandwidth::measure(self, WARPS_AT_ONCE)
    }

    fn accepts(&self, program: &Program, format: Format) -> Result<()> {
        gpu::accepts(self, program, format)
    }

    /// Its wide kernel adds all the slices that it takes.
    fn summations(&self, program: &Program, weights: &dyn Weights) -> Result<Vec<Summation>> {
        gpu::summations(program, weights, |_| 1)
    }

    fn join(&mut self, team: &Team) -> Result<()> {
        self.team = team.clone();
        Ok(())
    }

    fn load(&self, program: &Program, weights: &dyn Weights, capacity: Capacity) -> Result<Box<dyn Runner>> {
        Ok(Box::new(GpuRunner::load(self, program, weights, capacity)?))
    }
}
