//! What both GPUs' self-checks use: how close to the reference they must come, and the checks of some ops.

use anyhow::Result;

use super::{HEAD_DIMS, KEY_DIMS};
use crate::backend::Backend;
use crate::backend::check::{Braiding, Probe};
use crate::checkpoint::{Float, Format};
use crate::program::{DeltaShape, Rotation};

/// How far logits may lie from the reference, relative to their length, with bf16 activations, keys and values.
pub const TOLERANCE: f32 = 0.03;

/// Recurrent layers magnify rounding, since their output is normalised however little they recall.
pub fn tolerance(probe: Probe) -> f32 {
    if probe.hybrid.is_some() { 3.0 * TOLERANCE } else { TOLERANCE }
}

/// Runs both sizes of tile, with more than one tile for an expert.
pub fn check_experts(gpu: &dyn Backend, format: Format) -> Result<()> {
    let mut trial = mixture(format, [4, 2]).load(gpu, 40, 40)?;
    trial.check_accuracy(16, TOLERANCE)?;
    trial.check_chunks(&[40])?;
    trial.check_chunks(&[5, 11])
}

/// Runs every size of block, both ways.
pub fn check_rotations(gpu: &dyn Backend) -> Result<()> {
    let least = Probe { width: 1024, inner: 32, heads: 1, ..Probe::least(Format::Dense(Float::Bf16)) };
    Rotation::BLOCKS.into_iter().try_for_each(|block| {
        let mut trial = Probe { rotation: Some(block), ..least }.load(gpu, 3, 3)?;
        trial.check_accuracy(3, TOLERANCE)?;
        trial.check_chunks(&[3])
    })
}

/// Each family's streams, with every width of a latent, every size of Kimi's heads, and short and long pools.
pub fn braided_probes() -> Vec<Probe> {
    let least = Probe { inner: 32, ..Probe::least(Format::Dense(Float::Bf16)) };
    let latent = HEAD_DIMS.into_iter().enumerate().map(|(at, head_dim)| {
        let hybrid =
            KEY_DIMS.get(at).map(|&dim| DeltaShape { key_heads: 1, value_heads: 1, key_dim: dim, value_dim: dim });
        Probe { head_dim, hybrid, braided: Some((Braiding::Latent, 2)), ..least }
    });
    let pooled = Probe { experts: Some([3, 2]), braided: Some((Braiding::Pooled, 8)), ..least };
    let long_pools = Probe { braided: Some((Braiding::Pooled, 128)), ..least };
    latent.chain([pooled, long_pools, Probe { braided: Some((Braiding::Gated, 4)), ..least }]).collect()
}

/// The text is long enough for its last rows to choose their keys, and to have pools.
pub fn check_braided(gpu: &dyn Backend, probe: Probe) -> Result<()> {
    let len = probe.braided.map_or(0, |(_, group)| 3 * group / 2).max(40);
    let mut trial = probe.load(gpu, len, 36)?;
    trial.check_accuracy(len, tolerance(probe))?;
    trial.check_chunks(&[36])?;
    trial.check_tree(len - 11, 10)
}

/// Experts that come through one slot give the bits of resident ones.
pub fn check_fetching(gpu: &dyn Backend) -> Result<()> {
    mixture(Format::Dense(Float::Bf16), [3, 2]).load(gpu, 3, 3)?.on_disk(gpu, 0)?.check_chunks(&[3])
}

fn mixture(format: Format, experts: [usize; 2]) -> Probe {
    Probe { width: 128, inner: 128, heads: 4, vocabulary: 100, experts: Some(experts), ..Probe::least(format) }
}
