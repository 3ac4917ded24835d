//! Gemma 4: sliding and full attention with heads of different sizes, norms on both sides of each sublayer, and an MLP
//! with or without routed experts beside it. The text model only.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;

use super::checks::{check_experts, check_outline, check_positive, check_size, layer_kinds};
use super::decoder::{PROJECTIONS, naming};
use super::mixture::Stacking;
use super::rope::RopeParameters;
use super::{Model, Tensors};
use crate::checkpoint::Config;
use crate::program::{
    Addition, AttentionSpec, BufferId, Builder, Curve, ExpertsSpec, Gating, Rope, Stream, VectorId, View,
};

/// Its config, under the names and defaults of transformers.
#[derive(Deserialize)]
pub struct Gemma {
    pub vocab_size: usize,
    pub hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: usize,
    max_position_embeddings: usize,
    rms_norm_eps: Option<f32>,
    sliding_window: usize,
    layer_types: Vec<String>,
    rope_parameters: HashMap<String, RopeParameters>,
    global_head_dim: Option<usize>,
    num_global_key_value_heads: Option<usize>,
    /// By the layer's number. Later versions of transformers write this in place of the two above.
    per_layer_config: Option<HashMap<String, Heads>>,
    #[serde(default)]
    attention_k_eq_v: bool,
    #[serde(default)]
    enable_moe_block: bool,
    num_experts: Option<usize>,
    top_k_experts: Option<usize>,
    moe_intermediate_size: Option<usize>,
    final_logit_softcapping: Option<f32>,
    hidden_size_per_layer_input: Option<usize>,
    #[serde(default)]
    num_kv_shared_layers: usize,
    /// It then has no keys or values of its own.
    #[serde(skip)]
    is_assistant: bool,
    #[serde(skip)]
    layers: Vec<Layer>,
    #[serde(skip)]
    stacking: Stacking,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Heads {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

/// One layer's attention.
struct Layer {
    head_dim: usize,
    kv_heads: usize,
    window: Option<usize>,
    rope: Rope,
}

pub fn build(config: &Config, tensors: Tensors) -> Result<Model> {
    let mut gemma = Gemma::parse(config, false)?;
    let (model, _) = naming(tensors, "norm");
    let first = format!("{model}.layers.0");
    gemma.stacking = Stacking::find(tensors, &first, "experts.switch_glu", &["experts", "moe.experts"]);

    let (mut b, table) = (Builder::default(), format!("{model}.embed_tokens"));
    let stream = b.embed(&table, gemma.vocab_size, gemma.hidden_size);
    b.scale(&stream, (gemma.hidden_size as f32).sqrt());
    let x = gemma.stack(&mut b, stream, model);
    let logits = b.linear(x, &table, gemma.vocab_size);
    b.cap(logits, gemma.final_logit_softcapping);
    Ok(Model { program: b.finish(logits), context: gemma.max_position_embeddings })
}

impl Gemma {
    pub fn parse(config: &Config, is_assistant: bool) -> Result<Self> {
        let config = config.text();
        config.expect(&[
            ("hidden_activation", json!("gelu_pytorch_tanh")),
            ("attention_bias", json!(false)),
            ("use_double_wide_mlp", json!(false)),
            ("tie_word_embeddings", json!(true)),
            ("use_bidirectional_attention", json!("vision")),
        ])?;
        let mut gemma = Self { is_assistant, ..config.parse()? };
        gemma.validate()?;
        gemma.layers = (0..gemma.num_hidden_layers).map(|index| gemma.layer(index)).collect::<Result<_>>()?;
        Ok(gemma)
    }

    /// Every layer, and the final norm.
    pub fn stack(&self, b: &mut Builder, mut stream: Stream, model: &str) -> BufferId {
        let mut x = b.norm(&mut stream, &format!("{model}.layers.0.input_layernorm"), self.epsilon());
        for (index, layer) in self.layers.iter().enumerate() {
            let name = |part: &str| format!("{model}.layers.{index}.{part}");
            let branches = vec![(self.attention(b, x, &name("self_attn"), layer), None)];
            let addition = Addition { branches, gain: self.gain(b, &name("post_attention_layernorm")), scalar: None };
            let mut gains = vec![self.gain(b, &name("pre_feedforward_layernorm"))];
            if self.enable_moe_block {
                gains.push(b.scaled_vector(
                    name("router.scale"),
                    self.hidden_size,
                    1.0 / (self.hidden_size as f32).sqrt(),
                ));
                gains.push(self.gain(b, &name("pre_feedforward_layernorm_2")));
            }
            let inputs = b.sandwich(&stream, addition, &gains, self.epsilon());

            let dense = b.gated_mlp(inputs[0], &name("mlp"), PROJECTIONS, self.intermediate_size, Curve::GELU);
            let branches = match inputs[1..] {
                [router, experts] => {
                    let routed = self.experts(b, router, experts, &format!("{model}.layers.{index}"));
                    let gains = [1, 2].map(|which| self.gain(b, &name(&format!("post_feedforward_layernorm_{which}"))));
                    vec![(dense, Some(gains[0])), (routed, Some(gains[1]))]
                }
                _ => vec![(dense, None)],
            };
            let scalar = Some(b.vector(name("layer_scalar"), 1, 0.0));
            let addition = Addition { branches, gain: self.gain(b, &name("post_feedforward_layernorm")), scalar };
            let is_last = index + 1 == self.layers.len();
            let next = if is_last { "norm".into() } else { format!("layers.{}.input_layernorm", index + 1) };
            let gain = self.gain(b, &format!("{model}.{next}"));
            x = b.sandwich(&stream, addition, &[gain], self.epsilon())[0];
            b.end_layer_with(if is_last { x } else { stream.buffer() });
        }
        x
    }

    fn attention(&self, b: &mut Builder, x: BufferId, module: &str, layer: &Layer) -> View {
        let (&Layer { head_dim, kv_heads, window, .. }, epsilon) = (layer, self.epsilon());
        let (name, rope) = (|part: &str| format!("{module}.{part}"), b.rope(layer.rope.clone()));
        let query = b.linear(x, &name("q_proj"), self.num_attention_heads * head_dim);
        let query_norm = Some(b.gain(&name("q_norm"), head_dim, epsilon));
        let spec = AttentionSpec { query_norm, scale: 1.0, window, ..AttentionSpec::plain(head_dim, rope) };
        let mixed = if self.is_assistant {
            b.attention_to_target(query, kv_heads, &spec)
        } else {
            let key = b.linear(x, &name("k_proj"), kv_heads * head_dim);
            let value =
                if self.attention_k_eq_v && window.is_none() { key } else { b.linear(x, &name("v_proj"), key.width) };
            let key_norm = Some(b.gain(&name("k_norm"), head_dim, epsilon));
            b.attention([query, key, value], &AttentionSpec { key_norm, value_epsilon: Some(epsilon), ..spec })
        };
        b.linear(mixed, &name("o_proj"), self.hidden_size)
    }

    fn experts(&self, b: &mut Builder, router: BufferId, x: BufferId, layer: &str) -> View {
        let [count, chosen, inner] = self.mixture();
        let scores = b.linear(router, &format!("{layer}.router.proj"), count);
        let [first, down] = self.stacking.modules(layer, count);
        let spec = ExpertsSpec {
            first,
            down,
            inner,
            chosen,
            gating: Gating::Softmax,
            scales: Some(b.vector(format!("{layer}.router.per_expert_scale"), count, 0.0)),
            curve: Some(Curve::GELU),
            shared: None,
            shared_gate: None,
        };
        b.experts(x, scores, spec)
    }

    fn gain(&self, b: &mut Builder, module: &str) -> VectorId {
        b.gain(module, self.hidden_size, self.epsilon()).gain
    }

    fn epsilon(&self) -> f32 {
        self.rms_norm_eps.unwrap_or(1e-6)
    }

    /// The experts, those that a row chooses, and their inner width.
    fn mixture(&self) -> [usize; 3] {
        [self.num_experts, self.top_k_experts, self.moe_intermediate_size].map(|size| size.unwrap_or(0))
    }

    fn layer(&self, index: usize) -> Result<Layer> {
        let kind = &self.layer_types[index];
        let window = (kind == "sliding_attention").then_some(self.sliding_window);
        let own = match &self.per_layer_config {
            Some(layers) => layers.iter().find(|(number, _)| number.parse() == Ok(index)).map(|(_, &heads)| heads),
            None => window.is_none().then_some(Heads {
                head_dim: self.global_head_dim.or(Some(512)),
                num_key_value_heads: self.num_global_key_value_heads.filter(|_| self.attention_k_eq_v),
            }),
        };
        let Heads { head_dim, num_key_value_heads } = own.unwrap_or_default();
        let (head_dim, kv_heads) =
            (head_dim.unwrap_or(self.head_dim), num_key_value_heads.unwrap_or(self.num_key_value_heads));
        check_size(&format!("the head_dim of layer {index}"), head_dim, 32, 512)?;
        check_size(&format!("the num_key_value_heads of layer {index}"), kv_heads, 1, 1 << 10)?;
        check_size("num_attention_heads", self.num_attention_heads, kv_heads, 1 << 10)?;
        let parameters = self.rope_parameters.get(kind).with_context(|| format!("rope_parameters has no {kind}"))?;
        Ok(Layer { head_dim, kv_heads, window, rope: parameters.build(head_dim)? })
    }

    fn validate(&self) -> Result<()> {
        let layers = self.num_hidden_layers;
        check_outline(self.vocab_size, self.hidden_size, self.max_position_embeddings)?;
        for (name, value, multiple, most) in [
            ("intermediate_size", self.intermediate_size, 32, 1 << 19),
            ("num_hidden_layers", layers, 1, 1 << 10),
            ("sliding_window", self.sliding_window, 1, 1 << 20),
        ] {
            check_size(name, value, multiple, most)?;
        }
        if self.enable_moe_block {
            let [count, chosen, inner] = self.mixture();
            check_experts(("num_experts", count), ("top_k_experts", chosen), inner)?;
        }
        layer_kinds("layer_types", &self.layer_types, layers, "full_attention", &["sliding_attention"])?;
        ensure!(self.layer_types[layers - 1] == "full_attention", "the last of layer_types must be full_attention");
        let (shared, wanted) = (self.num_kv_shared_layers, if self.is_assistant { layers } else { 0 });
        ensure!(shared == wanted, "num_kv_shared_layers is {shared}; only {wanted} is supported");
        let inputs = self.hidden_size_per_layer_input.unwrap_or(256);
        ensure!(inputs == 0, "hidden_size_per_layer_input is {inputs}; only 0 is supported");
        check_positive("rms_norm_eps", self.epsilon(), 1.0)?;
        let is_sound = |limit: f32| (1e-3..=1e4).contains(&limit);
        ensure!(self.final_logit_softcapping.is_none_or(is_sound), "final_logit_softcapping is outside 0.001 to 10000");
        Ok(())
    }
}
