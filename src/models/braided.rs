//! What GLM and DeepSeek share: four residual streams under Sinkhorn's hyper-connections, clamped SwiGLUs, and routed
//! experts beside shared ones.

use anyhow::Result;
use serde::Deserialize;

use super::Tensors;
use super::checks::{check_experts, check_outline, check_positive, check_power_of_two, check_size};
use super::decoder::PROJECTIONS;
use crate::checkpoint::Config;
use crate::program::{Braid, BufferId, Builder, Curve, ExpertsSpec, Gating, Index, STREAMS, View, WeighingSpec};

/// Their configs, under the names and defaults of transformers.
#[derive(Deserialize)]
pub struct Braided {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f32,
    pub q_lora_rank: usize,
    pub index_head_dim: usize,
    pub index_n_heads: usize,
    pub index_topk: usize,
    pub n_routed_experts: usize,
    pub num_experts_per_tok: usize,
    pub routed_scaling_factor: f32,
    moe_intermediate_size: usize,
    n_shared_experts: Option<usize>,
    swiglu_limit: Option<f32>,
    hc_eps: Option<f32>,
    hc_sinkhorn_iters: Option<usize>,
}

impl Braided {
    /// `scoring` is the family's `scoring_func`.
    pub fn parse(config: &Config, scoring: &str) -> Result<Self> {
        let braided: Self = config.parse()?;
        config.expect(&[
            ("hc_mult", STREAMS.into()),
            ("hidden_act", "silu".into()),
            ("scoring_func", scoring.into()),
            ("norm_topk_prob", true.into()),
            ("n_group", 1.into()),
            ("attention_bias", false.into()),
            ("tie_word_embeddings", false.into()),
        ])?;
        braided.validate().map(|()| braided)
    }

    /// One of a layer's two connections, `attn` or `ffn`, with the norm after it. `copy` is from the braid's remix.
    pub fn connect(
        &self,
        b: &mut Builder,
        braid: &mut Braid,
        copy: BufferId,
        [layer, kind, norm]: [&str; 3],
        tensors: Tensors,
    ) -> BufferId {
        let own_module = tensors(&format!("{layer}.{kind}_hc.fn")).is_some();
        let prefix = if own_module { format!("{layer}.{kind}_hc.") } else { format!("{layer}.hc_{kind}_") };
        let norm = b.gain(&format!("{layer}.{norm}"), self.hidden_size, self.rms_norm_eps);
        b.collapse(braid, copy, &prefix, self.weighing(), norm)
    }

    pub fn weighing(&self) -> WeighingSpec {
        WeighingSpec { floor: self.hc_eps.unwrap_or(1e-6), rounds: self.hc_sinkhorn_iters.unwrap_or(20) }
    }

    pub fn mlp(&self, b: &mut Builder, x: BufferId, module: &str, inner: usize, tensors: Tensors) -> View {
        b.gated_mlp(x, module, projections(module, tensors), inner, self.curve())
    }

    pub fn experts(&self, b: &mut Builder, x: BufferId, module: &str, gating: Gating, tensors: Tensors) -> View {
        let (inner, name) = (self.moe_intermediate_size, |part: &str| format!("{module}.{part}"));
        let shared = self.mlp(b, x, &name("shared_experts"), self.n_shared_experts.unwrap_or(1) * inner, tensors);
        let scores = b.linear(x, &name("gate"), self.n_routed_experts);
        let is_stacked = tensors(&name("switch_mlp.gate_proj.weight")).is_some();
        let [gates, ups, down] = projections(&name("experts.0"), tensors).map(|part| match is_stacked {
            true => vec![name(&format!("switch_mlp.{part}"))],
            false => (0..self.n_routed_experts).map(|at| name(&format!("experts.{at}.{part}"))).collect(),
        });
        let (first, chosen, curve, shared) =
            ([gates, ups].concat(), self.num_experts_per_tok, Some(self.curve()), Some(shared));
        b.experts(
            x,
            scores,
            ExpertsSpec { first, down, inner, chosen, gating, scales: None, curve, shared, shared_gate: None },
        )
    }

    fn curve(&self) -> Curve {
        Curve { limit: self.swiglu_limit.unwrap_or(10.0), ..Curve::SILU }
    }

    fn validate(&self) -> Result<()> {
        check_outline(self.vocab_size, self.hidden_size, self.max_position_embeddings)?;
        let chosen = ("num_experts_per_tok", self.num_experts_per_tok);
        check_experts(("n_routed_experts", self.n_routed_experts), chosen, self.moe_intermediate_size)?;
        for (name, value, multiple, most) in [
            ("num_hidden_layers", self.num_hidden_layers, 1, 1 << 10),
            ("num_attention_heads", self.num_attention_heads, 1, 1 << 10),
            ("q_lora_rank", self.q_lora_rank, 32, 1 << 16),
            ("index_n_heads", self.index_n_heads, 1, Index::MOST_HEADS),
            ("index_topk", self.index_topk, 1, 1 << 16),
            ("n_shared_experts", self.n_shared_experts.unwrap_or(1), 1, 8),
            ("hc_sinkhorn_iters", self.weighing().rounds, 1, 100),
        ] {
            check_size(name, value, multiple, most)?;
        }
        check_power_of_two("index_head_dim", self.index_head_dim, 32, Index::WIDEST)?;
        for (name, value, most) in [
            ("rms_norm_eps", self.rms_norm_eps, 1.0),
            ("hc_eps", self.weighing().floor, 1.0),
            ("swiglu_limit", self.curve().limit, 1e9),
            ("routed_scaling_factor", self.routed_scaling_factor, 1e3),
        ] {
            check_positive(name, value, most)?;
        }
        Ok(())
    }
}

/// DeepSeek's own checkpoints have other names for an MLP's gate, up and down projections.
fn projections(module: &str, tensors: Tensors) -> [&'static str; 3] {
    if tensors(&format!("{module}.w1.weight")).is_some() { ["w1", "w3", "w2"] } else { PROJECTIONS }
}
