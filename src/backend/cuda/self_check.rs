//! The check at start-up: a driver's compiler or a new card's tensor cores could break accuracy or equal bits.

use anyhow::{Context, Result};

use super::driver::Properties;
use super::pack::Unpacker;
use super::{Cuda, FP8_TOLERANCE};
use crate::backend::check::{Probe, packing_tolerance};
use crate::backend::gpu::checks::{braided_probes, check_braided, check_rotations, tolerance};
use crate::backend::gpu::{HEAD_DIMS, KEY_DIMS};
use crate::checkpoint::{AFFINE_BITS, Float, Format, Minifloat, Trellis};
use crate::program::{DeltaShape, KvType};

/// Runs every usual unpacking step with every tile, and every head size to 256.
pub fn run(cuda: &Cuda) -> Result<()> {
    let affine = |bits, group, scales| Format::Affine { bits, group, scales };
    for (format, head_dim) in [
        (affine(4, 64, Float::Bf16), 128),
        (affine(8, 32, Float::Bf16), 64),
        (affine(4, 128, Float::F16), 256),
        (affine(8, 64, Float::F32), 32),
        (Format::Dense(Float::Bf16), 128),
        (Format::Dense(Float::F16), 64),
        (Format::Dense(Float::F32), 64),
    ] {
        // An MLP as wide as the stream writes over its input, and so takes the gate's own kernel, not the fused one.
        let inner = if head_dim == 32 { 256 } else { 384 };
        let probe = Probe { head_dim, inner, ..Probe::small(format) };
        check(cuda, probe).with_context(|| format!("with {format} weights and heads of {head_dim}"))?;
    }
    for key_dim in KEY_DIMS {
        let hybrid = Some(DeltaShape { key_heads: 1, value_heads: 2, key_dim, value_dim: key_dim });
        let probe = Probe { hybrid, ..Probe::small(Format::Dense(Float::Bf16)) };
        check(cuda, probe).with_context(|| format!("with recurrent heads of {key_dim}"))?;
    }
    check_rotations(cuda).context("in a rotated basis")
}

/// Runs the unpacking step of a rarer format, at each width or with each type of scale that shares it.
pub fn run_on(cuda: &Cuda, format: Format) -> Result<()> {
    let related = match format {
        Format::Affine { group, scales, .. } => AFFINE_BITS.map(|bits| Format::Affine { bits, group, scales }).into(),
        Format::Minifloat(_) => Minifloat::ALL.map(Format::Minifloat).into(),
        Format::Trellis(_) => Trellis::SAMPLES.map(Format::Trellis).into(),
        Format::Dense(_) => vec![format],
    };
    let mut sharing = related.into_iter().filter(|&other| Unpacker::of(other) == Unpacker::of(format));
    sharing.try_for_each(|format| check(cuda, Probe::small(format)))
}

/// Runs both packed types of keys and values with every head size to 256.
pub fn run_packed(cuda: &Cuda) -> Result<()> {
    let every = KvType::PACKED.into_iter().flat_map(|stored| HEAD_DIMS.map(|dim| (stored, dim)));
    for (stored, head_dim) in every.filter(|&(_, head_dim)| head_dim <= 256) {
        let probe = Probe { stored, head_dim, ..Probe::small(Format::Dense(Float::Bf16)) };
        check(cuda, probe).with_context(|| format!("in {stored}, with heads of {head_dim}"))?;
    }
    Ok(())
}

/// Runs Mamba-2 with every size of state, and the routing and activation that come with it.
pub fn run_mamba(cuda: &Cuda) -> Result<()> {
    KEY_DIMS.into_iter().try_for_each(|key_dim| {
        let hybrid = Some(DeltaShape { key_heads: 1, value_heads: 2, key_dim, value_dim: key_dim });
        let probe = Probe { hybrid, mamba: true, experts: Some([2, 2]), ..Probe::small(Format::Dense(Float::Bf16)) };
        check(cuda, probe).with_context(|| format!("with states of {key_dim}"))
    })
}

/// Runs a window and the ops that come with it, beside heads twice as wide.
pub fn run_sliding(cuda: &Cuda, stored: KvType) -> Result<()> {
    [128, 256].into_iter().try_for_each(|head_dim| {
        let probe = Probe {
            head_dim,
            stored,
            window: Some(20),
            experts: Some([2, 2]),
            ..Probe::small(Format::Dense(Float::Bf16))
        };
        check(cuda, probe).with_context(|| format!("with heads of {head_dim}"))
    })
}

/// Runs both kinds of scale, for weights and for inputs.
pub fn run_fp8_inputs(cuda: &Cuda) -> Result<()> {
    [Minifloat::Fp8, Minifloat::BlockFp8]
        .into_iter()
        .try_for_each(|mini| check(cuda, Probe::small(Format::Minifloat(mini))))
}

/// Runs both widths of code.
pub fn run_f16_inputs(cuda: &Cuda) -> Result<()> {
    [(2, 128), (3, 32)].into_iter().try_for_each(|(bits, group)| {
        let format = Format::Affine { bits, group, scales: Float::F16 };
        check(cuda, Probe { width: 512, rotation: Some(512), ..Probe::small(format) })
    })
}

pub fn run_braided(cuda: &Cuda) -> Result<()> {
    braided_probes()
        .into_iter()
        .try_for_each(|probe| check_braided(cuda, probe).with_context(|| format!("with heads of {}", probe.head_dim)))
}

fn check(cuda: &Cuda, probe: Probe) -> Result<()> {
    // On few multiprocessors, a small model's matmuls share units, and attention joins the splits of a chunk itself.
    let few = Cuda { properties: Properties { multiprocessors: 9, ..cuda.properties.clone() }, ..cuda.clone() };
    // The text crosses attention's first tile and its first split.
    let mut trial = probe.load(&few, 140, 128)?;
    let narrowing = if cuda.may_narrow_inputs(probe.format) { FP8_TOLERANCE } else { 0.0 };
    trial.check_accuracy(4, tolerance(probe) + packing_tolerance(probe.stored) + narrowing)?;
    trial.check_chunks(&[10, 30, 60, 40])?;
    trial.check_chunks(&[12, 128])?;
    trial.check_sharing(128)?;
    trial.check_tree(123, 16)?;
    if probe.hybrid.is_some() {
        trial.check_branches(1, 5)?;
        trial.check_rounds(16)?;
    }
    trial.check_draws(16)
}
