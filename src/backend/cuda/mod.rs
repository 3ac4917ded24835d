//! The CUDA backend, for compute capability 8.0 and up. It needs only the NVIDIA driver, which it loads at run time
//! and which compiles the PTX in kernels/ptx. docs/cuda.md describes the kernels and their orders of summation.

mod args;
mod attention;
mod driver;
mod kernels;
mod matmul;
mod pack;
mod self_check;
#[cfg(test)]
pub mod tests;
mod tiling;
mod workspace;

use std::collections::HashSet;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::{Context as _, Result, anyhow, ensure};

pub use self::driver::keep_nccl_on_loopback;
use self::driver::{Context, CudaStream, Function, Gathering, Nccl, Properties};
use self::kernels::{KernelSet, Kernels};
use self::pack::Unpacker;
use self::workspace::Workspace;
use super::Backend;
use super::allowance::{Allowance, shared_gpu_memory};
use super::gpu::checks::{TOLERANCE, check_experts, check_fetching};
use super::gpu::{
    self, Address, Attention, BraidedKernels, Breadth, Geometry, Gpu, GpuRunner, Grid, Launcher, Multiplication,
    OpenError, Packed, PagedKernels, PortableKernels, RoutedMultiplication, Tiling,
};
use super::ranks::Team;
use crate::checkpoint::{Float, Format, Weights};
use crate::program::{Capacity, KvType, Op, Program, Rule, Runner, Summation};

/// Goes up with any change to an order of summation or a rounding.
const ARITHMETIC_VERSION: u32 = 3;
/// How far FP8 activations may take logits from the reference. E4M3 puts each matmul off by about 3%.
pub const FP8_TOLERANCE: f32 = 0.15;
/// An allowance for the graphs, for each op.
const GRAPH_BYTES: usize = 320 << 10;
/// What the driver sets aside on each multiprocessor for the delta rule's saved states, in threads' local memory.
const LEVEL_BYTES: usize = 2048 * 8 * 128;

/// One card with its kernels.
#[derive(Clone)]
pub struct Cuda {
    ordinal: usize,
    properties: Properties,
    set: KernelSet,
    /// Whether FP8 weights take the FP8 activations that their checkpoint declares.
    fp8_inputs: bool,
    kernels: Arc<Kernels>,
    context: Arc<Context>,
    team: Team,
    gathering: Gathering,
    /// The rarer ops that have been checked, by name.
    checked: Arc<Mutex<HashSet<String>>>,
    /// Why a check after start-up failed. Nothing more is loaded then.
    fault: Arc<OnceLock<String>>,
    /// Lets a test show that the checks notice a sum whose order follows the row count.
    #[cfg(test)]
    cuts_follow_rows: bool,
}

impl Cuda {
    /// Opens a card and checks the kernels on it. `base_kernels` leaves Hopper's own instructions unused.
    pub fn open(device: usize, base_kernels: bool) -> Result<Self, OpenError> {
        let cuda = Self::compile(Context::open(device)?, device, base_kernels)?;
        self_check::run(&cuda).with_context(|| format!("the kernels failed their self-check on {}", cuda.device()))?;
        Ok(cuda)
    }

    /// `--precision checkpoint`, if it is `wanted` and the card has FP8 instructions.
    pub fn with_fp8_inputs(self, wanted: bool) -> Self {
        Self { fp8_inputs: wanted && self.properties.capability >= (8, 9), ..self }
    }

    fn may_narrow_inputs(&self, format: Format) -> bool {
        self.fp8_inputs && matches!(format, Format::Minifloat(mini) if mini.may_narrow_inputs())
    }

    fn compile(context: Arc<Context>, ordinal: usize, base_kernels: bool) -> Result<Self> {
        let properties = context.properties()?;
        let (name, (major, minor)) = (&properties.name, properties.capability);
        ensure!(major >= 8, "{name} has compute capability {major}.{minor}, and the kernels need 8.0 or higher");
        let set = if (major, minor) == (9, 0) && !base_kernels { KernelSet::Hopper } else { KernelSet::Base };
        let kernels = Kernels::compile(&context, set).context("compiling the kernels")?;
        Ok(Self {
            ordinal,
            properties,
            set,
            fp8_inputs: false,
            kernels: Arc::new(kernels),
            context,
            team: Team::default(),
            gathering: Gathering::Never,
            checked: Arc::default(),
            fault: Arc::default(),
            #[cfg(test)]
            cuts_follow_rows: false,
        })
    }

    /// Checks the kernels for a rarer `subject` if they are new. Fails if any such check ever has.
    fn check_new(&self, is_new: bool, subject: &str, check: impl FnOnce() -> Result<()>) -> Result<()> {
        if is_new && let Err(error) = check() {
            self.fault.get_or_init(|| format!("the kernels for {subject} failed their self-check: {error:#}"));
        }
        self.fault.get().map_or(Ok(()), |fault| Err(anyhow!("{fault}")))
    }

    /// The same, the first time that the subject is met.
    fn check_once(&self, subject: &str, check: impl FnOnce() -> Result<()>) -> Result<()> {
        self.check_new(self.meets(subject.into()), subject, check)
    }

    /// Whether it is the first time.
    fn meets(&self, subject: String) -> bool {
        self.checked.lock().unwrap_or_else(PoisonError::into_inner).insert(subject)
    }
}

impl Gpu for Cuda {
    type Kernel = Function;
    type Stream = CudaStream;

    const ROUTED_ROWS: [usize; 2] = kernels::ROUTED_ROWS;
    const TILING: Tiling = pack::TILING;

    fn stream(&self) -> Result<CudaStream> {
        CudaStream::new(&self.context, self.set == KernelSet::Hopper, self.gathering.clone())
    }

    fn prepare(&self, program: &Program, formats: &[Format]) -> Result<()> {
        let unrounded = self.clone().with_fp8_inputs(false);
        for &format in formats {
            let is_new = self.kernels.add(&self.context, Unpacker::of(format))?;
            self.check_new(is_new, &format!("{format} weights"), || self_check::run_on(&unrounded, format))?;
        }
        if formats.iter().any(|&format| self.may_narrow_inputs(format)) {
            self.kernels.add_float8(&self.context)?;
            self.check_once("FP8 activations", || self_check::run_fp8_inputs(self))?;
        }
        if program.matrices.iter().any(|matrix| matrix.f16_inputs) {
            self.kernels.add_float16(&self.context)?;
            self.check_once("f16 activations", || self_check::run_f16_inputs(self))?;
        }
        if program.ops().any(|op| matches!(op, Op::Experts(_) | Op::Grouped { .. })) {
            for &format in formats {
                // Formats with one unpacking step have the same kernels.
                let is_new = self.meets(format!("{:?} experts", Unpacker::of(format)));
                self.check_new(is_new, &format!("{format} experts"), || check_experts(&unrounded, format))?;
            }
        }
        if program.ops().any(|op| matches!(op, Op::Recur { rule: Rule::Mamba { .. }, .. })) {
            self.check_once("Mamba-2", || self_check::run_mamba(self))?;
        }
        let stored = program.kv_type();
        let is_new = stored.is_packed() && self.kernels.add_packed(&self.context)?;
        self.check_new(is_new, &format!("--kv-dtype {stored}"), || self_check::run_packed(self))?;
        if program.ops().any(|op| matches!(op, Op::Sandwich(_))) {
            self.check_once(&format!("sliding windows in {stored}"), || self_check::run_sliding(self, stored))?;
        }
        if BraidedKernels::<Function>::are_needed_by(program) {
            self.kernels.add_braided(&self.context)?;
            self.check_once("several streams and sparse attention", || self_check::run_braided(self))?;
        }
        if program.ops().any(|op| matches!(op, Op::Given { .. })) {
            self.check_once("images", || super::check::check_tower(self, TOLERANCE))?;
        }
        Ok(())
    }

    fn workspace_bytes(&self, program: &Program, capacity: Capacity) -> usize {
        Workspace::bytes(self, program, capacity)
    }

    fn team(&self) -> &Team {
        &self.team
    }

    fn portable(&self) -> &PortableKernels<Function> {
        &self.kernels.portable
    }

    fn paged(&self, stored: KvType) -> &PagedKernels<Function> {
        self.kernels.paged(stored)
    }

    fn braided(&self) -> &BraidedKernels<Function> {
        self.kernels.braided()
    }

    fn rotation(&self, to_f16: bool) -> &Function {
        if to_f16 { &self.kernels.float16().convert } else { &self.kernels.portable.rotate_runs }
    }

    fn breadth(&self, head_dim: usize) -> Breadth {
        attention::breadth(head_dim, self.properties.multiprocessors)
    }

    fn attention_grid(geometry: Geometry, _spans: usize) -> Grid {
        attention::grid(geometry)
    }

    fn attend(launcher: &Launcher<Self>, works: &[Attention<Function>]) -> Result<()> {
        attention::attend(launcher, works)
    }

    fn embed(launcher: &Launcher<Self>, table: &Packed<CudaStream>, stream: Address, width: usize) -> Result<()> {
        matmul::embed(launcher, table, stream, width)
    }

    fn matmul(launcher: &Launcher<Self>, work: &Multiplication) -> Result<usize> {
        matmul::multiply(launcher, work)
    }

    fn routed_matmul(launcher: &Launcher<Self>, work: &RoutedMultiplication) -> Result<()> {
        matmul::multiply_routed(launcher, work)
    }
}

impl Backend for Cuda {
    fn device(&self) -> String {
        let forced = self.set == KernelSet::Base && self.properties.capability == (9, 0);
        format!("{} (CUDA device {}{})", self.properties.name, self.ordinal, if forced { ", base kernels" } else { "" })
    }

    fn activations(&self, format: Format) -> &'static str {
        if self.may_narrow_inputs(format) {
            "FP8 (where the checkpoint declares it, and not in routed experts)"
        } else {
            "bf16"
        }
    }

    fn rounding(&self, format: Format) -> Option<&'static str> {
        (format == Format::Dense(Float::F32)).then_some("f32 weights keep 16 significant bits")
    }

    /// It names the kernel set only where the two differ.
    fn arithmetic(&self) -> String {
        let (major, minor) = self.properties.capability;
        let inputs = if self.fp8_inputs { format!("fp8-{:?}", self.set) } else { "bf16".into() };
        format!("cuda-sm{major}{minor}-{inputs}-v{ARITHMETIC_VERSION}")
    }

    fn takes_f16_inputs(&self) -> bool {
        true
    }

    fn free_memory(&self) -> Result<usize> {
        match self.properties.integrated {
            true => shared_gpu_memory(),
            false => Ok(Allowance::from_env()?.of_gpu(self.context.free_memory()?)),
        }
    }

    fn shares_host_memory(&self) -> bool {
        self.properties.integrated
    }

    /// Enough for the narrowest matmul of an 8B model to give every multiprocessor a full tile.
    fn pass_rows(&self) -> usize {
        if self.properties.multiprocessors > 64 { 1024 } else { 512 }
    }

    fn scratch_bytes(&self, program: &Program, capacity: Capacity) -> usize {
        let levels = if program.recurrents.is_empty() { 0 } else { self.properties.multiprocessors * LEVEL_BYTES };
        gpu::scratch_bytes(self, program, capacity) + levels + program.ops().count() * GRAPH_BYTES
    }

    fn measure_bandwidth(&self) -> Result<f64> {
        gpu::bandwidth::measure(self, 2 * self.properties.multiprocessors)
    }

    fn accepts(&self, program: &Program, format: Format) -> Result<()> {
        gpu::accepts(self, program, format)
    }

    /// Inputs in FP8 may have a scale that follows from the whole row.
    fn summations(&self, program: &Program, weights: &dyn Weights) -> Result<Vec<Summation>> {
        gpu::summations(program, weights, |format| if self.may_narrow_inputs(format) { 0 } else { usize::MAX })
    }

    fn join(&mut self, team: &Team) -> Result<()> {
        (self.team, self.gathering) = (team.clone(), Gathering::Nccl(Arc::new(Nccl::join(&self.context, team)?)));
        Ok(())
    }

    fn load(&self, program: &Program, weights: &dyn Weights, capacity: Capacity) -> Result<Box<dyn Runner>> {
        if program.held(weights)?.iter().any(Option::is_some) {
            self.check_once("fetching experts", || check_fetching(self))?;
        }
        Ok(Box::new(GpuRunner::load(self, program, weights, capacity)?))
    }
}
