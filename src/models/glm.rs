//! GLM-5.3-Flash: Kimi delta attention, with latent attention over chosen keys in every few layers, on four residual
//! streams. The text model only.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;

use super::braided::Braided;
use super::checks::{check_power_of_two, check_size, layer_kinds};
use super::decoder::naming;
use super::{Model, Tensors};
use crate::checkpoint::{Config, Shape};
use crate::program::{
    BufferId, Builder, Cut, Gating, HeadNorm, Index, KimiSpec, LatentSpec, Notes, Part, PoolSpec, Role, View,
};

/// Of the layer norm of the indexer's keys.
const KEY_EPSILON: f32 = 1e-6;

pub struct Glm {
    pub braided: Braided,
    settings: Settings,
}

#[derive(Deserialize)]
struct Settings {
    layer_types: Vec<String>,
    mlp_layer_types: Option<Vec<String>>,
    first_k_dense_replace: Option<usize>,
    indexer_types: Option<Vec<String>>,
    intermediate_size: usize,
    kv_lora_rank: usize,
    qk_nope_head_dim: usize,
    v_head_dim: usize,
    index_kpool: Option<usize>,
    linear_attn_config: Linear,
}

#[derive(Deserialize)]
struct Linear {
    num_heads: usize,
    head_dim: usize,
    short_conv_kernel_size: usize,
    gate_lower_bound: f32,
}

pub fn build(config: &Config, tensors: Tensors) -> Result<Model> {
    let (glm, (model, head)) = (Glm::parse(config)?, naming(tensors, "norm"));
    let (braided, settings, mut b) = (&glm.braided, &glm.settings, Builder::default());
    let layers = braided.num_hidden_layers;
    let attends =
        layer_kinds("layer_types", &settings.layer_types, layers, "linear_attention", &["deepseek_sparse_attention"])?;
    ensure!(attends.contains(&true), "layer_types has no deepseek_sparse_attention");
    let routes = match &settings.mlp_layer_types {
        Some(types) => layer_kinds("mlp_layer_types", types, layers, "dense", &["sparse"])?,
        None => (0..layers).map(|index| index >= settings.first_k_dense_replace.unwrap_or(3)).collect(),
    };

    let stream = b.embed(&format!("{model}.embed_tokens"), braided.vocab_size, braided.hidden_size);
    let mut braid = b.braid(&stream);
    let mut copy = b.remix(&mut braid);
    for index in 0..layers {
        let layer = format!("{model}.layers.{index}");
        let (attention, mlp) = (format!("{layer}.self_attn"), format!("{layer}.mlp"));
        let x = braided.connect(&mut b, &mut braid, copy, [&layer, "attn", "input_layernorm"], tensors);
        braid.add(match attends[index] {
            true => glm.attention(&mut b, x, &attention, tensors),
            false => glm.kimi(&mut b, x, &attention, tensors),
        });
        copy = b.remix(&mut braid);
        let x = braided.connect(&mut b, &mut braid, copy, [&layer, "ffn", "post_attention_layernorm"], tensors);
        braid.add(match routes[index] {
            true => glm.experts(&mut b, x, &mlp, tensors),
            false => braided.mlp(&mut b, x, &mlp, settings.intermediate_size, tensors),
        });
        copy = b.remix(&mut braid);
        b.end_layer_with(braid.buffer());
    }
    let mut mean = b.mean(&braid);
    let x = b.norm(&mut mean, &format!("{model}.norm"), braided.rms_norm_eps);
    b.end_layers_with(x);
    let logits = b.linear(x, head, braided.vocab_size);
    Ok(Model { program: b.finish(logits), context: braided.max_position_embeddings })
}

impl Glm {
    pub fn parse(config: &Config) -> Result<Self> {
        let config = config.text();
        let glm = Self { braided: Braided::parse(&config, "sigmoid")?, settings: config.parse()? };
        config.expect(&[
            ("qk_rope_head_dim", 0.into()),
            ("mhc", true.into()),
            ("index_kpool_compress", true.into()),
            ("index_kpool_always_select_tail", true.into()),
        ])?;
        let (settings, linear) = (&glm.settings, &glm.settings.linear_attn_config);
        check_power_of_two("kv_lora_rank", settings.kv_lora_rank, 32, Notes::WIDEST_KEY)?;
        check_power_of_two("index_kpool", glm.group(), 2, Notes::LONGEST_GROUP)?;
        for (name, value, multiple, most) in [
            ("intermediate_size", settings.intermediate_size, 32, 1 << 19),
            ("qk_nope_head_dim", settings.qk_nope_head_dim, 32, 1 << 10),
            ("v_head_dim", settings.v_head_dim, 32, 1 << 10),
            ("index_topk", glm.braided.index_topk, glm.group(), 1 << 16),
            ("linear_attn_config.num_heads", linear.num_heads, 1, 1 << 10),
            ("linear_attn_config.head_dim", linear.head_dim, 32, 256),
            ("short_conv_kernel_size", linear.short_conv_kernel_size, 1, 8),
        ] {
            check_size(name, value, multiple, most)?;
        }
        ensure!(linear.short_conv_kernel_size > 1, "short_conv_kernel_size is 1, which leaves nothing to convolve");
        ensure!((-80.0..0.0).contains(&linear.gate_lower_bound), "gate_lower_bound is outside -80 to 0");
        if let Some(other) = settings.indexer_types.iter().flatten().find(|&kind| kind != "full") {
            bail!("indexer_types has {other:?}, and only layers with an indexer of their own are supported");
        }
        Ok(glm)
    }

    pub fn experts(&self, b: &mut Builder, x: BufferId, module: &str, tensors: Tensors) -> View {
        let biases = b.vector(format!("{module}.gate.e_score_correction_bias"), self.braided.n_routed_experts, 0.0);
        self.braided.experts(
            b,
            x,
            module,
            Gating::Sigmoid { biases, total: self.braided.routed_scaling_factor },
            tensors,
        )
    }

    /// Queries are taken into the latent's space and results out of it, so that only the latent is kept.
    pub fn attention(&self, b: &mut Builder, x: BufferId, module: &str, tensors: Tensors) -> View {
        let Braided { num_attention_heads: heads, index_head_dim: dim, index_n_heads, rms_norm_eps: epsilon, .. } =
            self.braided;
        let Settings { kv_lora_rank: latent_dim, qk_nope_head_dim: key_dim, .. } = self.settings;
        let (group, name) = (self.group(), |part: &str| format!("{module}.{part}"));
        let [narrow, latent, values, scores, weights] = [
            ("q_a_proj", self.braided.q_lora_rank),
            ("kv_a_proj_with_mqa", latent_dim),
            ("indexer.wk", dim),
            ("indexer.index_kpool_compress_gate", dim),
            ("indexer.weights_proj", index_n_heads),
        ]
        .map(|(part, outputs)| b.linear(x, &name(part), outputs));
        let narrow = b.norm_of(narrow, &name("q_a_layernorm"), epsilon);
        let latent_norm = b.gain(&name("kv_a_layernorm"), latent_dim, epsilon);
        let latents = b.note(latent, latent_norm, None, None);
        let [gain, bias, biases] =
            [("k_norm.weight", dim), ("k_norm.bias", dim), ("index_kpool_compress_ape", group * dim)]
                .map(|(part, len)| b.vector(name(&format!("indexer.{part}")), len, 0.0));
        let (value_norm, scores) =
            (Some(HeadNorm { gain: Some(gain), bias: Some(bias), epsilon: KEY_EPSILON }), Some((scores, biases)));
        let keys = b.pool(PoolSpec { values, value_norm, scores, group, overlaps: false, norm: None, turn: None });

        let [query, queries] = [("q_b_proj", heads * key_dim), ("indexer.wq_b", index_n_heads * dim)]
            .map(|(part, outputs)| b.linear(narrow, &name(part), outputs));
        let queries = b.prepare(queries, dim, None, None, Role::Plain);
        let index = Some(Index { queries, weights: Some(weights), keys, most: self.braided.index_topk / group });
        let [into_latent, out_of_latent] = self.absorbed(module, tensors);
        let query = b.grouped(query, vec![into_latent], heads, Role::Query);
        let spec = LatentSpec { index, scale: 1.0 / (key_dim as f32).sqrt(), ..LatentSpec::default() };
        let mixed = b.latent_attention(query, latents, spec);
        let mixed = b.grouped(b.whole(mixed), vec![out_of_latent], heads, Role::Activation);
        b.linear(mixed, &name("o_proj"), self.braided.hidden_size)
    }

    /// Each head's transposed key projection, and its value projection. Some conversions store them so.
    fn absorbed(&self, module: &str, tensors: Tensors) -> [Part; 2] {
        let Settings { kv_lora_rank: inputs, qk_nope_head_dim: keys, v_head_dim: values, .. } = self.settings;
        let heads = self.braided.num_attention_heads;
        let (stored, is_split) = (
            Shape { outputs: heads * (keys + values), inputs },
            tensors(&format!("{module}.embed_q.weight")).is_some(),
        );
        [("embed_q", 0..keys, true), ("unembed_out", keys..keys + values, false)].map(|(own, outputs, transposed)| {
            let cut = Cut { stored, heads, outputs, transposed };
            let part = Part::new(format!("{module}.{}", if is_split { own } else { "kv_b_proj" }), cut.shape());
            Part { cut: (!is_split).then_some(cut), ..part }
        })
    }

    fn kimi(&self, b: &mut Builder, x: BufferId, module: &str, tensors: Tensors) -> View {
        let Linear { num_heads: heads, head_dim, short_conv_kernel_size: taps, gate_lower_bound: floor } =
            self.settings.linear_attn_config;
        let is_regrouped = tensors(&format!("{module}.forget_gate.A_log")).is_some();
        b.kimi(x, module, &KimiSpec { heads, head_dim, taps, floor, epsilon: self.braided.rms_norm_eps, is_regrouped })
    }

    /// The positions of an indexer's pool.
    fn group(&self) -> usize {
        self.settings.index_kpool.unwrap_or(16)
    }
}
