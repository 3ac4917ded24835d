//! Every call to Metal: it allocates, compiles and dispatches, through candle.
//!
//! candle's own queue starts a new command buffer every 50 dispatches, and its pool rounds a buffer up to a power of
//! two. So the queue and the buffers here come straight from its device.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::MetalDevice;
use candle_metal_kernels::metal::{self, CommandBuffer, CommandQueue, ComputePipeline, ResidencySet};
use objc2::rc::autoreleasepool;
use objc2_metal::{
    MTLBuffer, MTLCommandBufferStatus, MTLCommandQueue, MTLCompileOptions, MTLComputePipelineState, MTLDevice,
    MTLGPUFamily, MTLLanguageVersion, MTLMathFloatingPointFunctions, MTLMathMode, MTLResidencySet, MTLResourceOptions,
    MTLSize,
};

use super::stream::Dispatch;
use crate::backend::gpu::OpenError;
use crate::backend::gpu::args::LANES;

const WATCHDOG_VARIABLE: &str = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT";
/// macOS lets a set go as a whole, and the next pass waits for all of it. So each is kept small. A queue takes 32.
const RESIDENCY_SETS: usize = 20;

/// While a display is on, the driver ends work that holds the GPU for long, as a prompt's pass may. This asks it not
/// to. It must come before the first use of Metal.
pub fn relax_watchdog() {
    if std::env::var_os(WATCHDOG_VARIABLE).is_none() {
        // SAFETY: the command line calls this before it starts any thread, and macOS locks its environment besides.
        unsafe { std::env::set_var(WATCHDOG_VARIABLE, "1") };
    }
}

pub struct Driver {
    device: MetalDevice,
    queue: CommandQueue,
    /// Shaders reach buffers by address, which Metal cannot follow. So every buffer is kept resident for the queue.
    /// The lock is held through a pass, since changing a set under running work has been seen to panic macOS.
    resident: Mutex<[ResidencySet; RESIDENCY_SETS]>,
}

impl Driver {
    pub fn open(ordinal: usize) -> Result<Arc<Self>, OpenError> {
        if !cfg!(target_arch = "aarch64") {
            return Err(OpenError::Absent("it needs Apple silicon, and this binary was built for Intel".into()));
        }
        // Before that, the first use of a residency set or a math mode would abort the process.
        if !objc2::available!(macos = 15.0) {
            return Err(OpenError::Unusable("it needs macOS 15 or newer".into()));
        }
        autoreleasepool(|_| {
            let all = metal::Device::all();
            match all.get(ordinal) {
                None if all.is_empty() => Err(OpenError::Absent("Metal finds no GPU".into())),
                None => Err(OpenError::Unusable(format!(
                    "there is no Metal device {ordinal}: this machine has {}, counted from 0",
                    all.len()
                ))),
                // A virtual machine's has no matrix instructions, and may abort when asked for a residency set.
                Some(device) if !device.as_ref().supportsFamily(MTLGPUFamily::Apple7) => {
                    Err(OpenError::Unusable(format!("{} lacks the features of an M1", device.as_ref().name())))
                }
                Some(_) => Ok(Arc::new(Self::connect(ordinal)?)),
            }
        })
    }

    fn connect(ordinal: usize) -> Result<Self> {
        let device = candle_core::Device::new_metal(ordinal)?.as_metal_device()?.clone();
        let (queue, resident) = (device.new_command_queue()?, std::array::from_fn(|_| ResidencySet::new(&device)));
        for set in &resident {
            queue.addResidencySet(set.raw().context("this GPU has no residency sets")?);
        }
        Ok(Self { device, queue, resident: Mutex::new(resident) })
    }

    pub fn name(&self) -> String {
        autoreleasepool(|_| self.device.metal_device().as_ref().name().to_string())
    }

    pub fn architecture(&self) -> String {
        autoreleasepool(|_| self.device.architecture_name())
    }

    /// The most that the system lets the GPU keep resident.
    pub fn working_set(&self) -> usize {
        self.device.recommended_max_working_set_size()
    }

    /// It starts as zeros.
    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Buffer> {
        let device = self.device.metal_device();
        let most = device.as_ref().maxBufferLength();
        ensure!(bytes <= most, "a buffer of {bytes} bytes is needed, and this GPU takes at most {most}");
        autoreleasepool(|_| {
            let options = MTLResourceOptions::StorageModeShared | MTLResourceOptions::HazardTrackingModeUntracked;
            let raw = device.new_buffer(bytes, options).map_err(|_| anyhow!("the GPU is out of memory"))?;
            let sets = self.resident();
            let size = |&set: &usize| sets[set].raw().map(MTLResidencySet::allocatedSize);
            let set = (0..RESIDENCY_SETS).min_by_key(size).unwrap_or_default();
            sets[set].insert(&raw);
            Ok(Buffer { address: raw.as_ref().gpuAddress(), raw, set, driver: self.clone() })
        })
    }

    pub fn keep_resident(&self) {
        autoreleasepool(|_| {
            self.resident().iter().filter_map(ResidencySet::raw).for_each(MTLResidencySet::requestResidency)
        });
    }

    /// The system keeps the result in its cache on disk.
    pub fn compile(&self, source: &str) -> Result<Library> {
        Library::compile(self.device.metal_device(), source)
    }

    /// Runs the dispatches in order, as one command buffer, and waits for its end.
    pub fn run(&self, dispatches: &[Dispatch]) -> Result<()> {
        let (size, _unchanging) = (|width, height| MTLSize { width, height, depth: 1 }, self.resident());
        autoreleasepool(|_| {
            let commands = CommandBuffer::new(self.queue.commandBuffer().context("Metal gave no command buffer")?);
            let encoder = commands.compute_command_encoder_no_fence();
            for Dispatch { pipeline, groups: [parts, rows], threads, args } in dispatches {
                encoder.set_compute_pipeline_state(&pipeline.raw);
                encoder.set_bytes_directly(0, size_of_val(&**args), (&raw const **args).cast());
                encoder.dispatch_thread_groups(size(*parts, *rows), size(*threads, 1));
                // The encoder is concurrent, and knows of no buffer that it could order dispatches by.
                encoder.insert_memory_barrier();
            }
            encoder.end_encoding();
            commands.commit();
            commands.wait_until_completed();
            let cause = || commands.error().unwrap_or("no reason was given".into()).into_owned();
            ensure!(commands.status() == MTLCommandBufferStatus::Completed, "the GPU failed a pass: {}", cause());
            Ok(())
        })
    }

    fn resident(&self) -> MutexGuard<'_, [ResidencySet; RESIDENCY_SETS]> {
        self.resident.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Buffer {
    raw: metal::Buffer,
    address: u64,
    /// The residency set that holds it.
    set: usize,
    driver: Arc<Driver>,
}

impl Buffer {
    /// For shaders.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// For the host.
    pub fn contents(&self) -> *mut u8 {
        autoreleasepool(|_| self.raw.contents())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        autoreleasepool(|_| self.driver.resident()[self.set].remove(&self.raw));
    }
}

pub struct Library {
    raw: metal::Library,
    device: metal::Device,
}

impl Library {
    fn compile(device: &metal::Device, source: &str) -> Result<Self> {
        autoreleasepool(|_| {
            let options = MTLCompileOptions::new();
            // Later versions give `this` another address space.
            options.setLanguageVersion(MTLLanguageVersion::Version3_2);
            options.setMathMode(MTLMathMode::Safe);
            options.setMathFloatingPointFunctions(MTLMathFloatingPointFunctions::Precise);
            Ok(Self { raw: device.new_library_with_source(source, Some(&options))?, device: device.clone() })
        })
    }

    pub fn pipeline(&self, name: &str) -> Result<Pipeline> {
        let function = |_: objc2::rc::AutoreleasePool| {
            self.device.new_compute_pipeline_state_with_function(&self.raw.get_function(name, None)?)
        };
        let raw = autoreleasepool(function).with_context(|| format!("the kernel {name}"))?;
        let lanes = raw.as_ref().threadExecutionWidth();
        ensure!(lanes == LANES, "{name} runs in SIMD-groups of {lanes}, and is written for {LANES}");
        Ok(Pipeline { name: name.into(), most_threads: raw.max_total_threads_per_threadgroup(), raw })
    }
}

#[derive(Clone)]
pub struct Pipeline {
    raw: ComputePipeline,
    name: Arc<str>,
    most_threads: usize,
}

impl Pipeline {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn most_threads(&self) -> usize {
        self.most_threads
    }
}

#[cfg(test)]
mod tests {
    use super::super::shaders::{braided_source, format_sources, paged_sources, portable_source};
    use super::*;

    /// It runs nothing, so a virtual machine will do.
    #[test]
    #[ignore = "needs macOS 15"]
    fn apple_s_compiler_accepts_every_library() {
        let device = metal::Device::system_default().unwrap();
        for source in [vec![portable_source(), braided_source()], paged_sources(), format_sources()].concat() {
            Library::compile(&device, &source).unwrap();
        }
    }
}
