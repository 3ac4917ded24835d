//! What the CUDA and Metal backends share: a program's memory on a GPU, the words that describe a pass, and the
//! launches of kernels/portable. A [`Gpu`] adds its matmul, its attention and a [`Stream`] to run them on.

pub mod args;
pub mod bandwidth;
#[cfg(test)]
pub mod cases;
pub mod checks;
mod experts;
mod groups;
mod kernels;
mod kinds;
mod launch;
mod layout;
mod paged;
mod parcels;
mod products;
mod recurrent;
mod resident;
mod runner;
mod spans;
mod steering;
mod stream;
mod tiling;
mod transit;
mod upload;

use anyhow::Result;

pub use self::kernels::{BraidedKernels, HEAD_DIMS, KEY_DIMS, PagedKernels, PortableKernels, sizes};
pub use self::launch::{Attention, Launcher, Multiplication, RoutedMultiplication};
pub use self::layout::{Layout, Product, RUN_INPUTS, padded_rows};
pub use self::products::summations;
pub use self::resident::{Packed, scratch_bytes};
pub use self::runner::GpuRunner;
pub use self::spans::{Breadth, Geometry};
pub use self::stream::{Address, Extent, Grid, Memory, Part, Pinned, Stream};
pub use self::tiling::{Tiling, code_bits};
use super::Backend;
use super::ranks::Team;
use crate::checkpoint::Format;
use crate::program::{Capacity, KvType, Program};

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// This machine has no such GPU, or no driver for one.
    #[error("{0}")]
    Absent(String),
    /// It has, but the GPU or its driver is too old, the ordinal names none, or the self-check failed.
    #[error("{0}")]
    Unusable(String),
}

impl From<anyhow::Error> for OpenError {
    fn from(error: anyhow::Error) -> Self {
        Self::Unusable(format!("{error:#}"))
    }
}

/// One GPU with its compiled kernels.
pub trait Gpu: Backend + Clone + 'static {
    type Kernel;
    type Stream: Stream<Kernel = Self::Kernel>;

    /// The seats in the two sizes of tile that its experts' matmul takes.
    const ROUTED_ROWS: [usize; 2];

    const TILING: Tiling;

    /// Each runner has one of its own.
    fn stream(&self) -> Result<Self::Stream>;

    /// Readies the kernels for a program with weights in these formats, or says why there are none.
    fn prepare(&self, _program: &Program, _formats: &[Format]) -> Result<()> {
        Ok(())
    }

    /// What each runner keeps for this GPU's matmul. Every bit of it is set at first.
    fn workspace_bytes(&self, _program: &Program, _capacity: Capacity) -> usize {
        0
    }

    fn team(&self) -> &Team;

    fn portable(&self) -> &PortableKernels<Self::Kernel>;

    fn paged(&self, stored: KvType) -> &PagedKernels<Self::Kernel>;

    fn braided(&self) -> &BraidedKernels<Self::Kernel>;

    /// The kernel for a rotation, which leaves what this GPU's matmul then takes.
    fn rotation(&self, _to_f16: bool) -> &Self::Kernel {
        &self.portable().rotate_runs
    }

    fn breadth(&self, head_dim: usize) -> Breadth;

    fn attention_grid(geometry: Geometry, spans: usize) -> Grid;

    /// Over some keys, and then over any pools. Neither waits for the other.
    fn attend(launcher: &Launcher<Self>, works: &[Attention<Self::Kernel>]) -> Result<()> {
        works.iter().try_for_each(|work| work.launch(launcher.stream))
    }

    /// Starts each row of a stream, which is `width` wide, as its token's row of `table`.
    fn embed(launcher: &Launcher<Self>, table: &Packed<Self::Stream>, stream: Address, width: usize) -> Result<()>;

    /// Returns how many slices it leaves.
    fn matmul(launcher: &Launcher<Self>, work: &Multiplication) -> Result<usize>;

    fn routed_matmul(launcher: &Launcher<Self>, work: &RoutedMultiplication) -> Result<()>;
}

/// [`Backend::accepts`], for any GPU.
pub fn accepts(gpu: &impl Gpu, program: &Program, format: Format) -> Result<()> {
    program.own_matrices().try_for_each(|spec| Layout::new(format, spec.shape(), Product::Whole).map(drop))?;
    gpu.prepare(program, &[format])?;
    let least = Capacity { rows: 1, outputs: 1, slots: 1, pages: 1, sequences: 1, poisoned: false };
    resident::validate(program, least)
}
