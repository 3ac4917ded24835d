//! Nemotron-H, as in Nemotron 3.5 Lightning: each layer is Mamba-2, attention with no positions, or routed experts.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::json;

use super::checks::{check_experts, check_outline, check_positive, check_size};
use super::{Model, Tensors};
use crate::checkpoint::Config;
use crate::program::{AttentionSpec, BufferId, Builder, DeltaShape, ExpertsSpec, Gating, Rope, RopeId, View};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    Mamba,
    Attention,
    Experts,
}

/// Its config, under the names of transformers.
#[derive(Deserialize)]
pub struct Nemotron {
    pub vocab_size: usize,
    pub hidden_size: usize,
    max_position_embeddings: usize,
    pub layer_norm_epsilon: f32,
    num_hidden_layers: Option<usize>,
    layers_block_type: Option<Vec<String>>,
    layer_types: Option<Vec<String>>,
    hybrid_override_pattern: Option<String>,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: usize,
    mamba_num_heads: usize,
    mamba_head_dim: usize,
    ssm_state_size: usize,
    n_groups: usize,
    conv_kernel: usize,
    use_conv_bias: Option<bool>,
    n_routed_experts: usize,
    num_experts_per_tok: usize,
    moe_intermediate_size: usize,
    moe_shared_expert_intermediate_size: usize,
    routed_scaling_factor: f32,
    tie_word_embeddings: Option<bool>,
}

pub fn build(config: &Config, tensors: Tensors) -> Result<Model> {
    let (nemotron, mut b) = (Nemotron::parse(config)?, Builder::default());
    let (rope, epsilon, table) = (Nemotron::rope(&mut b), nemotron.layer_norm_epsilon, "backbone.embeddings");
    let mut stream = b.embed(table, nemotron.vocab_size, nemotron.hidden_size);
    for (index, layer) in nemotron.layers()?.into_iter().enumerate() {
        let x = b.norm(&mut stream, &format!("backbone.layers.{index}.norm"), epsilon);
        if index > 0 {
            b.end_layer(&stream);
        }
        stream.add(nemotron.mixer(&mut b, layer, x, &format!("backbone.layers.{index}.mixer"), rope, tensors));
    }
    let x = b.norm(&mut stream, "backbone.norm_f", epsilon);
    b.end_layer_with(x);
    let head = if nemotron.tie_word_embeddings == Some(true) { table } else { "lm_head" };
    let logits = b.linear(x, head, nemotron.vocab_size);
    Ok(Model { program: b.finish(logits), context: nemotron.max_position_embeddings })
}

impl Layer {
    /// From a list under any of its names, or else from a pattern with a letter a layer.
    pub fn parse(list: Option<&Vec<String>>, pattern: Option<&String>) -> Result<Vec<Self>> {
        let names = list.cloned().or_else(|| Some(pattern?.chars().map(String::from).collect()));
        let layers = names.context("there is no layers_block_type")?.into_iter().map(|name| match name.as_str() {
            "mamba" | "linear_attention" | "M" => Ok(Self::Mamba),
            "attention" | "full_attention" | "*" => Ok(Self::Attention),
            "moe" | "E" => Ok(Self::Experts),
            other => bail!("a layer is of the type {other:?}, which is not supported"),
        });
        layers.collect()
    }
}

impl Nemotron {
    pub fn parse(config: &Config) -> Result<Self> {
        let nemotron: Self = config.parse()?;
        nemotron.validate()?;
        config.expect(&[
            ("attention_bias", false.into()),
            ("mlp_bias", false.into()),
            ("mamba_proj_bias", false.into()),
            ("use_bias", false.into()),
            ("mamba_hidden_act", "silu".into()),
            ("mlp_hidden_act", "relu2".into()),
            ("norm_topk_prob", true.into()),
            ("n_group", 1.into()),
            ("n_shared_experts", 1.into()),
            ("moe_latent_size", ().into()),
            ("sliding_window", ().into()),
            ("time_step_limit", json!([0.0, {"__float__": "Infinity"}])),
        ])?;
        Ok(nemotron)
    }

    pub fn layers(&self) -> Result<Vec<Layer>> {
        let list = self.layers_block_type.as_ref().or(self.layer_types.as_ref());
        let layers = Layer::parse(list, self.hybrid_override_pattern.as_ref())?;
        check_size("the count of layers", layers.len(), 1, 1 << 10)?;
        let count = self.num_hidden_layers.unwrap_or(layers.len());
        ensure!(count == layers.len(), "num_hidden_layers is {count}, but {} layers have a type", layers.len());
        ensure!(layers.contains(&Layer::Attention), "no layer is attention");
        Ok(layers)
    }

    /// It turns nothing, whatever the config says of RoPE.
    pub fn rope(b: &mut Builder) -> RopeId {
        b.rope(Rope::leading(Vec::new()))
    }

    pub fn mixer(
        &self,
        b: &mut Builder,
        layer: Layer,
        x: BufferId,
        module: &str,
        rope: RopeId,
        tensors: Tensors,
    ) -> View {
        match layer {
            Layer::Mamba => {
                let biased = self.use_conv_bias != Some(false);
                b.mamba(x, module, self.shape(), self.conv_kernel, biased, self.layer_norm_epsilon)
            }
            Layer::Attention => self.attention(b, x, module, rope),
            Layer::Experts => self.experts(b, x, module, tensors),
        }
    }

    fn attention(&self, b: &mut Builder, x: BufferId, module: &str, rope: RopeId) -> View {
        let Self { head_dim, num_attention_heads: heads, num_key_value_heads: kv_heads, .. } = *self;
        let views = [("q", heads), ("k", kv_heads), ("v", kv_heads)]
            .map(|(name, heads)| b.linear(x, &format!("{module}.{name}_proj"), heads * head_dim));
        let mixed = b.attention(views, &AttentionSpec::plain(head_dim, rope));
        b.linear(mixed, &format!("{module}.o_proj"), self.hidden_size)
    }

    /// MLX stacks the experts, and NVIDIA's files have a tensor for each.
    fn experts(&self, b: &mut Builder, x: BufferId, module: &str, tensors: Tensors) -> View {
        let (name, count) = (|part: &str| format!("{module}.{part}"), self.n_routed_experts);
        let up = b.linear(x, &name("shared_experts.up_proj"), self.moe_shared_expert_intermediate_size);
        let hidden = b.squared_relu(up);
        let shared = b.linear(hidden, &name("shared_experts.down_proj"), self.hidden_size);
        let scores = b.linear(x, &name("gate"), count);
        let [first, down] = [("fc1", "up_proj"), ("fc2", "down_proj")].map(|(stacked, own)| {
            match tensors(&name("experts.0.up_proj.weight")) {
                Some(_) => (0..count).map(|expert| name(&format!("experts.{expert}.{own}"))).collect(),
                None => vec![name(&format!("switch_mlp.{stacked}"))],
            }
        });
        let biases = b.vector(name("gate.e_score_correction_bias"), count, 0.0);
        let gating = Gating::Sigmoid { biases, total: self.routed_scaling_factor };
        let (inner, chosen) = (self.moe_intermediate_size, self.num_experts_per_tok);
        let (scales, curve, shared, shared_gate) = (None, None, Some(shared), None);
        b.experts(x, scores, ExpertsSpec { first, down, inner, chosen, gating, scales, curve, shared, shared_gate })
    }

    fn shape(&self) -> DeltaShape {
        let (key_dim, value_dim) = (self.ssm_state_size, self.mamba_head_dim);
        DeltaShape { key_heads: self.n_groups, value_heads: self.mamba_num_heads, key_dim, value_dim }
    }

    fn validate(&self) -> Result<()> {
        check_outline(self.vocab_size, self.hidden_size, self.max_position_embeddings)?;
        let chosen = ("num_experts_per_tok", self.num_experts_per_tok);
        check_experts(("n_routed_experts", self.n_routed_experts), chosen, self.moe_intermediate_size)?;
        for (name, value, multiple, most) in [
            ("num_key_value_heads", self.num_key_value_heads, 1, 1 << 10),
            ("num_attention_heads", self.num_attention_heads, self.num_key_value_heads, 1 << 10),
            ("head_dim", self.head_dim, 32, 256),
            ("n_groups", self.n_groups, 1, 1 << 10),
            ("mamba_num_heads", self.mamba_num_heads, self.n_groups, 1 << 10),
            ("mamba_head_dim", self.mamba_head_dim, 32, 256),
            ("ssm_state_size", self.ssm_state_size, 32, 256),
            ("conv_kernel", self.conv_kernel, 1, 8),
            ("moe_shared_expert_intermediate_size", self.moe_shared_expert_intermediate_size, 32, 1 << 19),
        ] {
            check_size(name, value, multiple, most)?;
        }
        let scaling = self.routed_scaling_factor;
        ensure!(scaling > 0.0 && scaling.is_finite(), "routed_scaling_factor is {scaling}, and not a positive number");
        ensure!(self.conv_kernel > 1, "conv_kernel is 1, which leaves nothing to convolve");
        check_positive("layer_norm_epsilon", self.layer_norm_epsilon, 1.0)
    }
}
