//! A stream, its memory, and the graphs that it records.

use std::cell::{Cell, RefCell};
use std::collections::hash_map::{Entry, HashMap};
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::sys;

use super::{Context, Function, Handle, Nccl, Properties, check};
use crate::backend::gpu::{Address, Extent, Grid, Memory, Part, Pinned, Stream, padded_rows};
use crate::backend::ranks::Team;

/// Only a vision tower has more. Its launches are long, and its sizes too many to keep a graph for each.
const MOST_RECORDED_ROWS: usize = 1024;

pub struct DeviceMemory {
    context: Arc<Context>,
    address: Address,
    bytes: usize,
}

impl Memory for DeviceMemory {
    fn address(&self) -> Address {
        self.address
    }

    fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        _ = self.context.enter().and_then(|()| call!(cuMemFree_v2(self.address)));
    }
}

/// The device reaches it at the same address.
pub struct HostMemory {
    context: Arc<Context>,
    start: Handle<*mut c_void>,
    words: usize,
}

impl Memory for HostMemory {
    fn address(&self) -> Address {
        self.start.0 as Address
    }

    fn bytes(&self) -> usize {
        4 * self.words
    }
}

impl Pinned for HostMemory {
    fn words(&mut self) -> &mut [u32] {
        // SAFETY: the words are allocated, initialised, and borrowed through `self` alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.0.cast(), self.words) }
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        _ = self.context.enter().and_then(|()| call!(cuMemFreeHost(self.start.0)));
    }
}

/// How a stream gathers from other ranks.
#[derive(Clone)]
pub enum Gathering {
    Never,
    Nccl(Arc<Nccl>),
    /// NCCL refuses two ranks of one process on one card. Nothing can be recorded this way.
    #[cfg(test)]
    OnHost,
}

pub struct CudaStream {
    context: Arc<Context>,
    handle: Handle<sys::CUstream>,
    /// Whether a kernel may start before the one ahead of it ends.
    overlapped: bool,
    gathering: Gathering,
    /// Set while the last launch is NCCL's, which no kernel may overlap.
    has_gathered: Cell<bool>,
    /// By padded row count, recorded at first use.
    graphs: RefCell<HashMap<(Part, usize), Graph>>,
}

impl CudaStream {
    pub fn new(context: &Arc<Context>, overlapped: bool, gathering: Gathering) -> Result<Self> {
        let mut handle = null_mut();
        context.enter()?;
        call!(cuStreamCreate(&mut handle, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        let (has_gathered, graphs) = Default::default();
        Ok(Self { context: context.clone(), handle: Handle(handle), overlapped, gathering, has_gathered, graphs })
    }

    fn allocate(&self, bytes: usize) -> Result<DeviceMemory> {
        let mut address = 0;
        self.context.enter()?;
        call!(cuMemAlloc_v2(&mut address, bytes.max(1)))?;
        Ok(DeviceMemory { context: self.context.clone(), address, bytes })
    }

    fn enqueue<Args: Copy>(&self, function: &Function, grid: Grid, mut args: Args, overlapped: bool) -> Result<()> {
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: grid.parts as u32,
            gridDimY: grid.rows as u32,
            gridDimZ: 1,
            blockDimX: grid.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes as u32,
            hStream: self.handle.0,
            attrs: &mut overlap,
            numAttrs: u32::from(!self.has_gathered.take() && overlapped),
        };
        let mut parameters = [(&raw mut args).cast::<c_void>()];
        self.context.enter()?;
        call!(cuLaunchKernelEx(&config, function.handle.0, parameters.as_mut_ptr(), null_mut()))
    }

    /// Enters the context for a call that may block, which would never return from a gather with a rank that is lost.
    fn await_ranks(&self) -> Result<()> {
        self.context.enter()?;
        let Gathering::Nccl(nccl) = &self.gathering else { return Ok(()) };
        // SAFETY: as for any call of the driver.
        while unsafe { sys::cuStreamQuery(self.handle.0) } == sys::CUresult::CUDA_ERROR_NOT_READY {
            nccl.soundness()?;
            std::hint::spin_loop();
        }
        Ok(())
    }

    /// Records the launches that `work` makes, without running them.
    fn record(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let (mut recorded, mut handle) = (null_mut(), null_mut());
        self.context.enter()?;
        call!(cuStreamBeginCapture_v2(self.handle.0, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
        let outcome = work().and(call!(cuStreamEndCapture(self.handle.0, &mut recorded)));
        let outcome = outcome.and_then(|()| call!(cuGraphInstantiateWithFlags(&mut handle, recorded, 0)));
        if !recorded.is_null() {
            _ = call!(cuGraphDestroy(recorded));
        }
        outcome.map(|()| Graph { context: self.context.clone(), handle: Handle(handle) })
    }
}

impl Stream for CudaStream {
    type Kernel = Function;
    type Memory = DeviceMemory;
    type Pinned = HostMemory;

    const GRANULE: usize = 2 << 20;

    fn filled(&self, bytes: usize, fill: u8) -> Result<DeviceMemory> {
        let memory = self.allocate(bytes)?;
        call!(cuMemsetD8Async(memory.address, fill, bytes, self.handle.0))?;
        Ok(memory)
    }

    fn written(&self, words: usize, staging: &mut Vec<u32>, fill: impl FnOnce(&mut [u32])) -> Result<DeviceMemory> {
        if staging.len() < words {
            *staging = vec![0; words];
        }
        fill(&mut staging[..words]);
        let memory = self.allocate(4 * words)?;
        self.write(&memory, 0, bytemuck::cast_slice(&staging[..words]))?;
        Ok(memory)
    }

    fn pinned(&self, words: usize) -> Result<HostMemory> {
        let mut start = null_mut();
        self.context.enter()?;
        call!(cuMemHostAlloc(&mut start, 4 * words.max(1), sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
        // SAFETY: the allocation is page-aligned and holds this many words.
        unsafe { start.cast::<u32>().write_bytes(0, words) };
        Ok(HostMemory { context: self.context.clone(), start: Handle(start), words })
    }

    fn upload(&self, from: &HostMemory, to: &DeviceMemory, words: usize) -> Result<()> {
        assert!(words <= from.words && 4 * words <= to.bytes);
        self.context.enter()?;
        call!(cuMemcpyHtoDAsync_v2(to.address, from.start.0, 4 * words, self.handle.0))
    }

    fn read(&self, from: &DeviceMemory, offset: usize, bytes: &mut [u8]) -> Result<()> {
        assert!(offset + bytes.len() <= from.bytes);
        self.await_ranks()?;
        call!(cuMemcpyDtoHAsync_v2(
            bytes.as_mut_ptr().cast(),
            from.address + offset as u64,
            bytes.len(),
            self.handle.0
        ))?;
        self.wait()
    }

    fn write(&self, to: &DeviceMemory, offset: usize, bytes: &[u8]) -> Result<()> {
        assert!(offset + bytes.len() <= to.bytes);
        self.await_ranks()?;
        call!(cuMemcpyHtoDAsync_v2(to.address + offset as u64, bytes.as_ptr().cast(), bytes.len(), self.handle.0))?;
        self.wait()
    }

    fn copy_within(&self, memory: &DeviceMemory, from: usize, to: usize, bytes: usize) -> Result<()> {
        assert!(from.max(to) + bytes <= memory.bytes && from.abs_diff(to) >= bytes);
        self.context.enter()?;
        call!(cuMemcpyDtoDAsync_v2(memory.address + to as u64, memory.address + from as u64, bytes, self.handle.0))
    }

    fn launch<Args: Copy>(&self, function: &Function, grid: Grid, args: Args) -> Result<()> {
        self.enqueue(function, grid, args, self.overlapped)
    }

    /// Each block asks for so much shared memory that no multiprocessor holds more than its share of the parts.
    fn launch_evenly<Args: Copy>(&self, function: &Function, grid: Grid, args: Args) -> Result<()> {
        let Properties { multiprocessors, shared_bytes, .. } = self.context.properties()?;
        let each = (shared_bytes / (grid.parts.div_ceil(multiprocessors) + 1) + 1).next_multiple_of(1 << 10);
        let shared_bytes = grid.shared_bytes.max(each.saturating_sub(function.declared_bytes));
        self.enqueue(function, Grid { shared_bytes, ..grid }, args, false)
    }

    /// A graph serves any number of spans, since attention's blocks take them in turn.
    fn launch_part(&self, part: Part, extent: Extent, launch: impl FnOnce(Extent) -> Result<()>) -> Result<()> {
        #[cfg(test)]
        if matches!(self.gathering, Gathering::OnHost) {
            return launch(extent);
        }
        if extent.rows > MOST_RECORDED_ROWS {
            return launch(extent);
        }
        // Fewer rows than a tile has choose fewer experts, whose matmuls are then spread further.
        let rows = padded_rows(extent.rows).min(extent.rows.next_power_of_two());
        let mut graphs = self.graphs.borrow_mut();
        let graph = match graphs.entry((part, rows)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(missing) => missing.insert(self.record(|| launch(Extent { rows, spans: usize::MAX }))?),
        };
        self.context.enter()?;
        call!(cuGraphLaunch(graph.handle.0, self.handle.0))
    }

    fn gather(&self, team: &Team, memory: &DeviceMemory, values: usize) -> Result<()> {
        assert!(4 * values * team.rank().count <= memory.bytes);
        let Gathering::Nccl(nccl) = &self.gathering else { return self.gather_on_host(team, memory, values) };
        self.has_gathered.set(true);
        self.context.enter()?;
        nccl.gather(memory.address, values, self.handle.0)
    }

    fn forget(&self, part: Part) {
        self.graphs.borrow_mut().retain(|&(recorded, _), _| recorded != part);
    }

    fn wait(&self) -> Result<()> {
        self.await_ranks()?;
        call!(cuStreamSynchronize(self.handle.0))
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        _ = self.wait();
        _ = call!(cuStreamDestroy_v2(self.handle.0));
    }
}

struct Graph {
    context: Arc<Context>,
    handle: Handle<sys::CUgraphExec>,
}

impl Drop for Graph {
    fn drop(&mut self) {
        _ = self.context.enter().and_then(|()| call!(cuGraphExecDestroy(self.handle.0)));
    }
}
