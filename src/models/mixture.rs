//! Qwen's mixture of experts, in place of a decoder's MLP: routed experts, and a gated one that all rows share.

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::Tensors;
use super::checks::{check_experts, check_size};
use super::decoder::PROJECTIONS;
use crate::program::{BufferId, Builder, Curve, ExpertsSpec, Gating, View};

#[derive(Deserialize)]
pub struct Mixture {
    num_experts: usize,
    num_experts_per_tok: usize,
    moe_intermediate_size: usize,
    pub shared_expert_intermediate_size: usize,
    norm_topk_prob: Option<bool>,
    #[serde(skip)]
    pub stacking: Stacking,
}

/// How a checkpoint stores gated experts.
#[derive(Clone, Copy, Default)]
pub enum Stacking {
    /// As transformers does, with each expert's gate and up projection together.
    #[default]
    Joined,
    /// As MLX does, with a stack for each projection under this module.
    Split(&'static str),
    /// As NVFP4, FP8 and EXL3 do, with modules for each expert under this one.
    Unstacked(&'static str),
}

impl Stacking {
    /// Under `module`, given the family's names for the last two kinds.
    pub fn find(tensors: Tensors, module: &str, split: &'static str, unstacked: &[&'static str]) -> Self {
        let has = |parent: &str| tensors(&format!("{module}.{parent}.gate_proj.weight")).is_some();
        match unstacked.iter().find(|parent| has(&format!("{parent}.0"))) {
            Some(parent) => Self::Unstacked(parent),
            None if has(split) => Self::Split(split),
            None => Self::Joined,
        }
    }

    /// The `first` and `down` of an [`ExpertsSpec`].
    pub fn modules(self, module: &str, count: usize) -> [Vec<String>; 2] {
        let [gates, ups, down] = match self {
            Self::Joined => return ["gate_up_proj", "down_proj"].map(|part| vec![format!("{module}.experts.{part}")]),
            Self::Split(parent) => PROJECTIONS.map(|part| vec![format!("{module}.{parent}.{part}")]),
            Self::Unstacked(parent) => {
                PROJECTIONS.map(|part| (0..count).map(|at| format!("{module}.{parent}.{at}.{part}")).collect())
            }
        };
        [[gates, ups].concat(), down]
    }
}

impl Mixture {
    pub fn validate(&self) -> Result<()> {
        let chosen = ("num_experts_per_tok", self.num_experts_per_tok);
        check_experts(("num_experts", self.num_experts), chosen, self.moe_intermediate_size)?;
        check_size("shared_expert_intermediate_size", self.shared_expert_intermediate_size, 32, 1 << 19)?;
        ensure!(self.norm_topk_prob != Some(false), "norm_topk_prob is off, and only models with it are supported");
        Ok(())
    }

    /// `shared` is the shared expert's result.
    pub fn build(&self, b: &mut Builder, x: BufferId, module: &str, shared: View) -> View {
        let name = |part: &str| format!("{module}.{part}");
        let (scores, shared_gate) =
            (b.linear(x, &name("gate"), self.num_experts), b.linear(x, &name("shared_expert_gate"), 1));
        let [first, down] = self.stacking.modules(module, self.num_experts);
        let spec = ExpertsSpec {
            first,
            down,
            inner: self.moe_intermediate_size,
            chosen: self.num_experts_per_tok,
            gating: Gating::Softmax,
            scales: None,
            curve: Some(Curve::SILU),
            shared: Some(shared),
            shared_gate: Some(shared_gate),
        };
        b.experts(x, scores, spec)
    }
}
