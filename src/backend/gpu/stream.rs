//! What a GPU's driver must offer: memory, and a queue of launches that run in order.

use std::sync::Arc;

use anyhow::Result;
use bytemuck::Pod;

use crate::backend::ranks::Team;

/// A place in device memory.
pub type Address = u64;

/// The size of a launch: blocks, `rows` by `parts`, and what each has.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub parts: usize,
    pub rows: usize,
    pub threads: usize,
    /// Beyond what the kernel declares.
    pub shared_bytes: usize,
}

/// The launches that a stream may record as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    Context,
    Body,
    /// The carried rows and the head.
    Logits,
    /// Those and the draws.
    Head,
    /// The same for a pass in which some row has a mask, penalties or scores.
    SteeredHead,
}

/// The most work that a part's launches cover. The device learns the real counts from the pass's upload.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub rows: usize,
    pub spans: usize,
}

/// An allocation, which is freed when dropped.
pub trait Memory: Send + Sync + 'static {
    fn address(&self) -> Address;
    fn bytes(&self) -> usize;
}

/// Zeroed words that both the host and the device can reach.
pub trait Pinned: Memory {
    /// The device may use them only between a launch and the wait for its end, when nothing borrows them.
    fn words(&mut self) -> &mut [u32];
}

/// Dropping one waits for any work that has started.
pub trait Stream: Send + 'static {
    type Kernel;
    type Memory: Memory;
    type Pinned: Pinned;

    /// The driver may round an allocation up to this.
    const GRANULE: usize;

    /// New memory in which every byte is `fill`.
    fn filled(&self, bytes: usize, fill: u8) -> Result<Self::Memory>;

    /// New memory whose `words` are all written by `fill`. A device that the host cannot write in place goes through
    /// `staging`, which is reused to spare page faults.
    fn written(&self, words: usize, staging: &mut Vec<u32>, fill: impl FnOnce(&mut [u32])) -> Result<Self::Memory>;

    fn pinned(&self, words: usize) -> Result<Self::Pinned>;

    /// Starts a copy of the first `words`, which no launch since the last wait may use.
    fn upload(&self, from: &Self::Pinned, to: &Self::Memory, words: usize) -> Result<()>;

    /// This and the next two come after every earlier launch, and the first two wait for their end.
    fn read(&self, from: &Self::Memory, offset: usize, bytes: &mut [u8]) -> Result<()>;

    fn write(&self, to: &Self::Memory, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Between two runs of `bytes` that do not overlap.
    fn copy_within(&self, memory: &Self::Memory, from: usize, to: usize, bytes: usize) -> Result<()>;

    /// `args` must be the kernel's one parameter. Its addresses are the device's, so a wrong one fails the stream.
    fn launch<Args: Copy + Send + 'static>(&self, kernel: &Self::Kernel, grid: Grid, args: Args) -> Result<()>;

    /// The same for a few long blocks, which would otherwise crowd onto the multiprocessors that are free first.
    fn launch_evenly<Args: Copy + Send + 'static>(&self, kernel: &Self::Kernel, grid: Grid, args: Args) -> Result<()> {
        self.launch(kernel, grid, args)
    }

    /// Makes the launches of `part` that `launch` makes for `extent`. A stream may instead replay those that it
    /// recorded for a larger one.
    fn launch_part(&self, _part: Part, extent: Extent, launch: impl FnOnce(Extent) -> Result<()>) -> Result<()> {
        launch(extent)
    }

    /// `memory` starts with a parcel of so many f32 `values` for each rank. This fills the others' from theirs.
    fn gather(&self, team: &Team, memory: &Self::Memory, values: usize) -> Result<()> {
        self.gather_on_host(team, memory, values)
    }

    fn gather_on_host(&self, team: &Team, memory: &Self::Memory, values: usize) -> Result<()> {
        let own: Vec<u8> = self.download(memory, 4 * values * team.rank().index, 4 * values)?;
        self.write(memory, 0, &team.gather(&own)?.concat())
    }

    /// Drops the recordings of a part, whose arguments have changed.
    fn forget(&self, _part: Part) {}

    fn wait(&self) -> Result<()>;

    /// New memory with a copy of `values`.
    fn copied<T: Pod>(&self, values: &[T]) -> Result<Self::Memory> {
        let memory = self.filled(size_of_val(values), 0)?;
        self.write(&memory, 0, bytemuck::cast_slice(values))?;
        Ok(memory)
    }

    /// Memory that no pass leaves anything in. A drafter takes its target's if it fits: they never run at once.
    fn scratch(&self, bytes: usize, target: Option<&Arc<Self::Memory>>) -> Result<Arc<Self::Memory>> {
        let lent = target.filter(|memory| bytes <= memory.bytes());
        lent.map_or_else(|| self.filled(bytes, 0).map(Arc::new), |memory| Ok(memory.clone()))
    }

    /// Reads `count` values, from value `first` on.
    fn download<T: Pod>(&self, from: &Self::Memory, first: usize, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        self.read(from, first * size_of::<T>(), bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }
}
