//! Chooses the device.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Result, bail};

use super::allowance::host_memory;
use super::cpu::Cpu;
use super::gpu::OpenError;
use super::{Backend, Precision};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    /// Metal on a Mac and CUDA elsewhere, if it works, and else the CPU.
    Auto,
    Cpu,
    Cuda,
    Metal,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub choice: Choice,
    /// The GPU's ordinal, if one was named.
    pub device: Option<usize>,
    /// Leaves out the kernels that need more than the oldest supported card.
    pub base_kernels: bool,
    /// How long a Mac's GPU keeps its memory resident after a pass.
    pub keep_warm: Duration,
    pub threads: Option<usize>,
    pub precision: Precision,
    /// Lets a card with FP8 instructions round activations as an FP8 checkpoint declares.
    pub fp8_inputs: bool,
}

/// Shows the user a sentence.
pub type Notice = fn(&str);

type Opened = Result<Box<dyn Backend>, OpenError>;

/// `notice` is told why `auto` passed over a GPU, and why opening one takes long.
pub fn open(options: &Options, notice: Notice) -> Result<Box<dyn Backend>> {
    open_through(options, notice, || {
        let device = options.device.unwrap_or(0);
        patiently(notice, || match means_metal(options.choice) {
            true => open_metal(device, options.keep_warm),
            false => open_cuda(device, options.base_kernels, options.fp8_inputs),
        })
    })
}

/// The same, with what opens the GPU.
pub fn open_through(
    options: &Options,
    notice: impl Fn(&str),
    gpu: impl FnOnce() -> Opened,
) -> Result<Box<dyn Backend>> {
    let name = if means_metal(options.choice) { "Metal" } else { "CUDA" };
    if options.choice != Choice::Cpu {
        match gpu() {
            Ok(gpu) => return Ok(gpu),
            Err(reason) if options.choice != Choice::Auto => {
                bail!("{name} cannot be used: {reason}. `--backend cpu` needs no GPU")
            }
            Err(OpenError::Absent(_)) if options.device.is_none() => {}
            Err(reason) => notice(&format!("{name} cannot be used: {reason}. Running on the CPU")),
        }
    }
    Ok(Box::new(Cpu::new(options.threads.unwrap_or_else(Cpu::default_threads), options.precision)?))
}

/// For ranks that are all on this machine. No other thread may have started.
pub fn keep_ranks_on_loopback() {
    #[cfg(not(target_os = "macos"))]
    super::cuda::keep_nccl_on_loopback();
}

/// The bytes free for a model on the device that `auto` would choose.
pub fn memory_for_models(device: usize, notice: Notice) -> Result<usize> {
    #[cfg(any(target_os = "macos", all(test, target_arch = "x86_64")))]
    if means_metal(Choice::Auto) {
        return super::metal::Metal::memory(device).or_else(|_| host_memory());
    }
    patiently(notice, || open_cuda(device, false, false)).map_or_else(|_| host_memory(), |gpu| gpu.free_memory())
}

fn means_metal(choice: Choice) -> bool {
    choice == Choice::Metal || choice == Choice::Auto && cfg!(target_os = "macos")
}

fn patiently(notice: Notice, open: impl FnOnce() -> Opened) -> Opened {
    let (_opening, opened) = channel::<()>();
    std::thread::spawn(move || {
        if opened.recv_timeout(Duration::from_secs(4)) == Err(RecvTimeoutError::Timeout) {
            notice("Waiting for the GPU. Its driver compiles the kernels at the first start, and then keeps them");
        }
    });
    open()
}

#[cfg(not(target_os = "macos"))]
fn open_cuda(device: usize, base_kernels: bool, fp8_inputs: bool) -> Opened {
    Ok(Box::new(super::cuda::Cuda::open(device, base_kernels)?.with_fp8_inputs(fp8_inputs)))
}

#[cfg(target_os = "macos")]
fn open_cuda(_device: usize, _base_kernels: bool, _fp8_inputs: bool) -> Opened {
    Err(OpenError::Absent("macOS has no CUDA".into()))
}

#[cfg(any(target_os = "macos", all(test, target_arch = "x86_64")))]
fn open_metal(device: usize, keep_warm: Duration) -> Opened {
    Ok(Box::new(super::metal::Metal::open(device, keep_warm)?))
}

#[cfg(not(any(target_os = "macos", all(test, target_arch = "x86_64"))))]
fn open_metal(_device: usize, _keep_warm: Duration) -> Opened {
    Err(OpenError::Absent("it needs a Mac with Apple silicon".into()))
}
