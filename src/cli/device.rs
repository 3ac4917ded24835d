//! The flags that choose a device and its arithmetic.

use std::ops::RangeBounds;
use std::time::Duration;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};

use super::fetch::{self, Described};
use super::placement::Placement;
use crate::backend::cpu::{Cpu, MOST_THREADS};
use crate::backend::select::{self, Choice, Options};
use crate::backend::{Backend, Precision};
use crate::program::{KvType, Rank};

const BACKENDS: [(&str, Choice); 5] = [
    ("auto", Choice::Auto),
    ("cpu", Choice::Cpu),
    ("cuda", Choice::Cuda),
    ("metal", Choice::Metal),
    ("mlx", Choice::Metal),
];

/// Each with whether FP8 weights may take FP8 activations.
const PRECISIONS: [(&str, (Precision, bool)); 3] =
    [("auto", (Precision::Auto, false)), ("full", (Precision::Full, false)), ("checkpoint", (Precision::Full, true))];

#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceArgs {
    /// `auto` takes the GPU if there is one that works, and else the CPU; `mlx` means `metal`
    #[arg(long, default_value = "auto")]
    #[arg(value_parser = one_of(&BACKENDS))]
    backend: Choice,
    #[command(flatten)]
    gpu: GpuArg,
    /// Use only the CUDA kernels that every supported card runs
    #[arg(long)]
    base_kernels: bool,
    /// How long a Mac's GPU keeps the model resident after a request; 0 lets macOS decide
    #[arg(long, value_name = "SECONDS", default_value_t = 900)]
    keep_warm: u64,
    /// CPU threads [default: one a physical core]
    #[arg(long, value_name = "N", value_parser = within(1..=MOST_THREADS as u64))]
    threads: Option<usize>,
    /// `full` never rounds activations below 16 bits; `auto` uses int8 with quantised weights on the CPU;
    /// `checkpoint` is `full`, but for an FP8 checkpoint's own activations on a card with FP8 instructions
    #[arg(long, default_value = "auto")]
    #[arg(value_parser = one_of(&PRECISIONS))]
    precision: (Precision, bool),
    /// Pack an unquantised checkpoint at load, as MLX would
    #[arg(long, value_name = "BITS", value_parser = one_of(&[("4", 4usize), ("8", 8)]))]
    pub quantize: Option<usize>,
    /// How the model's keys and values are stored: `int8` takes 53% of the memory and `int4` 28%, and both change replies
    #[arg(long, value_name = "TYPE", default_value = "bf16")]
    #[arg(value_parser = one_of(&[("bf16", KvType::Bf16), ("int8", KvType::Int8), ("int4", KvType::Int4)]))]
    pub kv_dtype: KvType,
    #[command(flatten)]
    pub placement: Placement,
    #[arg(skip)]
    pub seat: Seat,
}

#[derive(clap::Args, Clone, Copy)]
pub struct GpuArg {
    /// Which GPU [default: 0]
    #[arg(long, value_name = "N", env = "TF_CUDA_DEVICE")]
    pub device: Option<usize>,
}

/// This process's place among those that share a model.
#[derive(Clone, Copy, Default)]
pub struct Seat {
    pub rank: Rank,
    /// Whether one command started them all on this machine. They then divide its GPUs, cores and memory.
    pub is_local: bool,
}

impl Seat {
    /// The ranks that are known to be on this machine.
    pub fn neighbours(self) -> usize {
        if self.is_local { self.rank.count } else { 1 }
    }
}

impl DeviceArgs {
    pub fn open(&self) -> Result<Box<dyn Backend>> {
        let &Self {
            backend: choice,
            gpu: GpuArg { device },
            base_kernels,
            threads,
            precision: (precision, fp8_inputs),
            ..
        } = self;
        let keep_warm = Duration::from_secs(self.keep_warm);
        let further = if self.seat.is_local { self.seat.rank.index } else { 0 };
        let device = if further == 0 { device } else { Some(device.unwrap_or(0).saturating_add(further)) };
        let threads = threads.or_else(|| Some((Cpu::default_threads() / self.seat.neighbours()).max(1)));
        select::open(&Options { choice, device, base_kernels, keep_warm, threads, precision, fp8_inputs }, notice)
    }

    /// A model with its keys and values stored as asked. Says which flags it has no use for.
    pub fn describe(&self, model: &str) -> Result<Described> {
        let described = fetch::describe(model)?.with_kv_type(self.kv_dtype);
        let program = &described.model()?.1.program;
        program.check_ranks(self.seat.rank.count)?;
        if program.kv_type() != self.kv_dtype {
            notice("--kv-dtype changes nothing: this model keeps latents, which stay in bf16");
        }
        self.placement.idle_flags(program).for_each(notice);
        Ok(described)
    }
}

pub fn notice(sentence: &str) {
    eprintln!("{sentence}.");
}

pub fn up_to(most: f32) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| {
        text.parse().ok().filter(|value| (0.0..=most).contains(value)).ok_or(format!("not a number from 0 to {most}"))
    }
}

pub fn within(range: impl RangeBounds<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

/// A flag whose values are names, which keeps clap out of the modules that own their types.
pub fn one_of<T: Copy + Send + Sync>(choices: &'static [(&'static str, T)]) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.iter().map(|&(name, _)| name)).try_map(|given| {
        choices.iter().find(|&&(name, _)| name == given).map(|&(_, value)| value).ok_or("unknown value")
    })
}
