//! The pre-norm decoder that several families share: grouped-query attention and a SwiGLU MLP.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::checks::{check_outline, check_positive, check_size};
use super::mixture::Mixture;
use super::rope::RopeConfig;
use super::{Model, Tensors};
use crate::checkpoint::Config;
use crate::program::{AttentionSpec, BufferId, Builder, Curve, RopeId, View};

/// An MLP's, in most checkpoints.
pub const PROJECTIONS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];
/// Where transformers, MLX and a text-only checkpoint keep the model and its head.
const NAMINGS: [(&str, &str); 3] =
    [("model.language_model", "lm_head"), ("language_model.model", "language_model.lm_head"), ("model", "lm_head")];

/// Its config, under the names and defaults of transformers.
#[derive(Deserialize)]
pub struct Decoder {
    pub vocab_size: usize,
    pub hidden_size: usize,
    intermediate_size: Option<usize>,
    pub num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub max_position_embeddings: usize,
    rms_norm_eps: Option<f32>,
    pub tie_word_embeddings: Option<bool>,
    hidden_act: Option<String>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    pub use_sliding_window: Option<bool>,
    #[serde(flatten)]
    pub rope: RopeConfig,
    #[serde(skip)]
    pub head_norms: bool,
    /// Whether each head of the query projection is followed by a gate for its output.
    #[serde(skip)]
    pub gated_attention: bool,
    /// The share of each head that RoPE turns, if not all.
    #[serde(skip)]
    pub rotary_share: Option<f64>,
    #[serde(skip)]
    pub mixture: Option<Mixture>,
    /// The modules that are stored in a rotated basis, each with its block.
    #[serde(skip)]
    pub rotations: HashMap<String, usize>,
}

/// Where a checkpoint keeps the model and its head, and what must be added to its gains.
pub struct Layout {
    pub model: &'static str,
    pub head: &'static str,
    pub gain_offset: f32,
}

/// Where a checkpoint keeps the model, which has this `norm`, and its head.
pub fn naming(tensors: Tensors, norm: &str) -> (&'static str, &'static str) {
    NAMINGS.into_iter().find(|(model, _)| tensors(&format!("{model}.{norm}.weight")).is_some()).unwrap_or(NAMINGS[0])
}

impl Decoder {
    pub fn parse(config: &Config) -> Result<Self> {
        config.parse()
    }

    pub fn model(&self) -> Result<Model> {
        self.validate()?;
        self.model_with(&Layout { model: "model", head: "lm_head", gain_offset: 0.0 }, |_, _, _, _| None)
    }

    /// For a valid config. `mixer` is given each layer's index, input and module, and may replace its attention.
    pub fn model_with(
        &self,
        layout: &Layout,
        mixer: impl Fn(&mut Builder, usize, BufferId, &str) -> Option<View>,
    ) -> Result<Model> {
        let mut b = Builder::default();
        (b.gain_offset, b.rotations) = (layout.gain_offset, self.rotations.clone());
        let rope = self.rope(&mut b)?;
        let table = format!("{}.embed_tokens", layout.model);
        let mut stream = b.embed(&table, self.vocab_size, self.hidden_size);
        for index in 0..self.num_hidden_layers {
            let layer = format!("{}.layers.{index}", layout.model);
            let x = b.norm(&mut stream, &format!("{layer}.input_layernorm"), self.epsilon());
            if index > 0 {
                b.end_layer(&stream);
            }
            let mixed = mixer(&mut b, index, x, &layer);
            stream.add(mixed.unwrap_or_else(|| self.attention(&mut b, x, &format!("{layer}.self_attn"), rope)));
            let x = b.norm(&mut stream, &format!("{layer}.post_attention_layernorm"), self.epsilon());
            stream.add(self.mlp(&mut b, x, &format!("{layer}.mlp")));
        }
        let x = b.norm(&mut stream, &format!("{}.norm", layout.model), self.epsilon());
        b.end_layer_with(x);
        let head = if self.tie_word_embeddings == Some(true) { &table } else { layout.head };
        let logits = b.linear(x, head, self.vocab_size);
        Ok(Model { program: b.finish(logits), context: self.max_position_embeddings })
    }

    pub fn rope(&self, b: &mut Builder) -> Result<RopeId> {
        Ok(b.rope(self.rope.build(self.rotary_dims())?))
    }

    pub fn attention(&self, b: &mut Builder, x: BufferId, module: &str, rope: RopeId) -> View {
        self.attention_with(b, x, module, rope, Builder::attention)
    }

    /// The projections around `attend`.
    pub fn attention_with(
        &self,
        b: &mut Builder,
        x: BufferId,
        module: &str,
        rope: RopeId,
        attend: impl FnOnce(&mut Builder, [View; 3], &AttentionSpec) -> BufferId,
    ) -> View {
        let head_dim = self.head_dim();
        let (query, gate) =
            b.queries(x, &format!("{module}.q_proj"), self.num_attention_heads, head_dim, self.gated_attention);
        let [key, value] = self.keys_and_values(b, x, module);
        let [query_norm, key_norm] = ["q", "k"]
            .map(|name| self.head_norms.then(|| b.gain(&format!("{module}.{name}_norm"), head_dim, self.epsilon())));
        let spec = AttentionSpec { query_norm, key_norm, gate, ..AttentionSpec::plain(head_dim, rope) };
        let mixed = attend(b, [query, key, value], &spec);
        b.linear(mixed, &format!("{module}.o_proj"), self.hidden_size)
    }

    pub fn keys_and_values(&self, b: &mut Builder, x: BufferId, module: &str) -> [View; 2] {
        ["k", "v"].map(|name| b.linear(x, &format!("{module}.{name}_proj"), self.kv_heads() * self.head_dim()))
    }

    pub fn mlp(&self, b: &mut Builder, x: BufferId, module: &str) -> View {
        let Some(mixture) = &self.mixture else { return self.dense_mlp(b, x, module) };
        let shared = self.dense_mlp(b, x, &format!("{module}.shared_expert"));
        mixture.build(b, x, module, shared)
    }

    fn dense_mlp(&self, b: &mut Builder, x: BufferId, module: &str) -> View {
        b.gated_mlp(x, module, PROJECTIONS, self.inner(), Curve::SILU)
    }

    /// Of the MLP that every row takes.
    fn inner(&self) -> usize {
        self.mixture.as_ref().map_or(self.intermediate_size.unwrap_or(0), |it| it.shared_expert_intermediate_size)
    }

    fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads.max(1))
    }

    pub fn rotary_dims(&self) -> usize {
        (self.head_dim() as f64 * self.rotary_share.unwrap_or(1.0)) as usize
    }

    pub fn epsilon(&self) -> f32 {
        self.rms_norm_eps.unwrap_or(1e-6)
    }

    pub fn validate(&self) -> Result<()> {
        ensure!(self.mixture.is_some() || self.intermediate_size.is_some(), "there is no intermediate_size");
        self.mixture.iter().try_for_each(Mixture::validate)?;
        check_outline(self.vocab_size, self.hidden_size, self.max_position_embeddings)?;
        for (name, value, multiple, most) in [
            ("intermediate_size", self.inner(), 32, 1 << 19),
            ("num_hidden_layers", self.num_hidden_layers, 1, 1 << 10),
            ("num_attention_heads", self.num_attention_heads, 1, 1 << 10),
            ("num_key_value_heads", self.kv_heads(), 1, 1 << 10),
            ("head_dim", self.head_dim(), 32, 256),
        ] {
            check_size(name, value, multiple, most)?;
        }
        check_size("head_dim times partial_rotary_factor", self.rotary_dims(), 2, self.head_dim())?;
        ensure!(
            self.num_attention_heads.is_multiple_of(self.kv_heads()),
            "num_key_value_heads does not divide num_attention_heads"
        );
        check_positive("rms_norm_eps", self.epsilon(), 1.0)?;
        let activation = self.hidden_act.as_deref().unwrap_or("silu");
        ensure!(matches!(activation, "silu" | "swish"), "hidden_act is {activation:?}; only \"silu\" is supported");
        for (name, set) in [
            ("attention_bias", self.attention_bias),
            ("mlp_bias", self.mlp_bias),
            ("use_sliding_window", self.use_sliding_window),
        ] {
            ensure!(set != Some(true), "{name} is set, and only models without it are supported");
        }
        Ok(())
    }
}
