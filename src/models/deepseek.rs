//! DeepSeek-V4: attention over a window and over pools of the text before it, and routed experts in every layer, on
//! four residual streams.

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::braided::Braided;
use super::checks::{check_power_of_two, check_size};
use super::rope::Yarn;
use super::{Model, Tensors};
use crate::checkpoint::{Config, Shape};
use crate::program::{
    Braid, BufferId, Builder, Gating, HeadNorm, Index, LatentSpec, Notes, NotesId, Pairs, Part, Place, PoolSpec, Role,
    Sight, Source, Turn, View, WeighingSpec,
};

pub const MODEL_TYPE: &str = "deepseek_v4";
/// Pools of so many positions overlap, and are chosen among. A row attends to all of any others.
const INDEXED: usize = 4;

pub struct DeepSeek {
    pub braided: Braided,
    settings: Settings,
}

#[derive(Deserialize)]
struct Settings {
    head_dim: usize,
    qk_rope_head_dim: usize,
    o_groups: usize,
    o_lora_rank: usize,
    sliding_window: usize,
    /// Each layer's positions to a pool, or 0. Those past the last layer are a drafter's.
    compress_ratios: Vec<usize>,
    num_hash_layers: usize,
    rope_theta: f64,
    compress_rope_theta: f64,
    rope_scaling: Option<Yarn>,
}

/// One layer, or one of a drafter's.
pub struct Layer<'a> {
    pub module: String,
    pub tensors: Tensors<'a>,
    pub ratio: usize,
    pub is_hashed: bool,
    /// Set in a drafter whose rows are one block: its length, and the notes of its context.
    pub block: Option<(usize, NotesId)>,
}

impl<'a> Layer<'a> {
    /// With no pools, and experts that are chosen by their scores.
    pub fn plain(module: String, tensors: Tensors<'a>) -> Self {
        Self { module, tensors, ratio: 0, is_hashed: false, block: None }
    }

    fn name(&self, part: &str) -> String {
        format!("{}.{part}", self.module)
    }
}

pub fn build(config: &Config, tensors: Tensors) -> Result<Model> {
    let deepseek @ DeepSeek { braided, settings } = &DeepSeek::parse(config)?;
    let [prefix, table, head] = match tensors("model.norm.weight") {
        Some(_) => ["model.", "model.embed_tokens", "lm_head"],
        None => ["", "embed", "head"],
    };
    let (mut b, layers) = (Builder::default(), braided.num_hidden_layers);
    let ratios = &settings.compress_ratios;
    ensure!(ratios.len() >= layers, "compress_ratios has {} entries, but num_hidden_layers is {layers}", ratios.len());
    ensure!(ratios[..layers].iter().any(|&ratio| ratio > 0), "compress_ratios gives no layer pools");

    let stream = b.embed(table, braided.vocab_size, braided.hidden_size);
    let mut braid = b.braid(&stream);
    let mut copy = b.remix(&mut braid);
    for (index, &ratio) in ratios[..layers].iter().enumerate() {
        let layer = Layer {
            ratio,
            is_hashed: index < settings.num_hash_layers,
            ..Layer::plain(format!("{prefix}layers.{index}"), tensors)
        };
        copy = deepseek.layer(&mut b, &mut braid, copy, &layer)?;
        b.end_layer_with(braid.buffer());
    }
    b.end_layers_with(braid.buffer());
    let x = deepseek.end(&mut b, &mut braid, copy, prefix, tensors);
    let logits = b.linear(x, head, braided.vocab_size);
    Ok(Model { program: b.finish(logits), context: braided.max_position_embeddings })
}

impl DeepSeek {
    pub fn parse(config: &Config) -> Result<Self> {
        let (braided, settings) = (Braided::parse(config, "sqrtsoftplus")?, config.parse::<Settings>()?);
        config.expect(&[("num_key_value_heads", 1.into())])?;
        check_power_of_two("head_dim", settings.head_dim, 32, Notes::WIDEST_KEY)?;
        for &ratio in settings.compress_ratios.iter().filter(|&&ratio| ratio > 0) {
            check_power_of_two("an entry of compress_ratios", ratio, 2, Notes::LONGEST_GROUP)?;
        }
        for (name, value, multiple, most) in [
            ("qk_rope_head_dim", settings.qk_rope_head_dim, 8, settings.head_dim.min(braided.index_head_dim)),
            ("o_groups", settings.o_groups, 1, 1 << 10),
            ("num_attention_heads", braided.num_attention_heads, settings.o_groups, 1 << 10),
            ("o_lora_rank", settings.o_lora_rank, 32, 1 << 16),
            ("sliding_window", settings.sliding_window, 1, 1 << 16),
        ] {
            check_size(name, value, multiple, most)?;
        }
        ensure!(
            settings.compress_rope_theta >= 1.0,
            "compress_rope_theta is {}, under 1",
            settings.compress_rope_theta
        );
        Ok(Self { braided, settings })
    }

    pub fn window(&self) -> usize {
        self.settings.sliding_window
    }

    /// It takes a copy from the braid's remix, and returns one.
    pub fn layer(&self, b: &mut Builder, braid: &mut Braid, copy: BufferId, layer: &Layer) -> Result<BufferId> {
        let (braided, &Layer { ref module, tensors, .. }) = (&self.braided, layer);
        let x = braided.connect(b, braid, copy, [module, "attn", "attn_norm"], tensors);
        braid.add(self.attention(b, x, layer)?);
        let copy = b.remix(braid);
        let x = braided.connect(b, braid, copy, [module, "ffn", "ffn_norm"], tensors);
        let (experts, total) = (braided.n_routed_experts, braided.routed_scaling_factor);
        let gating = if layer.is_hashed {
            let source = Source::Choices { name: layer.name("ffn.gate.tid2eid"), experts };
            Gating::Hashed { table: b.declare(braided.vocab_size * braided.num_experts_per_tok, source), total }
        } else {
            let [own, usual] = ["ffn.gate.bias", "ffn.gate.e_score_correction_bias"].map(|part| layer.name(part));
            Gating::Root { biases: b.vector(if tensors(&own).is_some() { own } else { usual }, experts, 0.0), total }
        };
        braid.add(braided.experts(b, x, &layer.name("ffn"), gating, tensors));
        Ok(b.remix(braid))
    }

    /// The head's input.
    pub fn end(&self, b: &mut Builder, braid: &mut Braid, copy: BufferId, prefix: &str, tensors: Tensors) -> BufferId {
        let separator = if tensors(&format!("{prefix}hc_head.fn")).is_some() { '.' } else { '_' };
        let norm = b.gain(&format!("{prefix}norm"), self.braided.hidden_size, self.braided.rms_norm_eps);
        let weighing = WeighingSpec { rounds: 0, ..self.braided.weighing() };
        b.collapse(braid, copy, &format!("{prefix}hc_head{separator}"), weighing, norm)
    }

    pub fn project_latent(&self, b: &mut Builder, x: BufferId, layer: &Layer) -> View {
        b.linear(x, &layer.name("attn.wkv"), self.settings.head_dim)
    }

    /// Keeps that projection as the row's key and value.
    pub fn note_latent(&self, b: &mut Builder, latent: View, layer: &Layer) -> Result<NotesId> {
        let norm = b.gain(&layer.name("attn.kv_norm"), latent.width, self.braided.rms_norm_eps);
        let turn = Some(self.turn(b, layer)?);
        let Some((_, notes)) = layer.block else { return Ok(b.note(latent, norm, turn, Some(self.window()))) };
        b.add_note(latent, Some(norm.into()), turn, Place::Notes(notes, 0));
        Ok(notes)
    }

    fn attention(&self, b: &mut Builder, x: BufferId, layer: &Layer) -> Result<View> {
        let Braided { num_attention_heads: heads, index_head_dim, index_n_heads, rms_norm_eps: epsilon, .. } =
            self.braided;
        let Settings { head_dim, o_groups, o_lora_rank, .. } = self.settings;
        let (turn, is_indexed, name) =
            (self.turn(b, layer)?, layer.ratio == INDEXED, |part: &str| layer.name(&format!("attn.{part}")));
        // All projections of one input come together, so that they become one matmul.
        let (narrow, latent) = (b.linear(x, &name("wq_a"), self.braided.q_lora_rank), self.project_latent(b, x, layer));
        let [pools, keys] =
            [(layer.ratio > 0, "compressor", head_dim), (is_indexed, "indexer.compressor", index_head_dim)].map(
                |(is_there, module, width)| {
                    is_there.then(|| self.compressor(b, x, &name(module), width, layer.ratio, turn))
                },
            );
        let weights = is_indexed.then(|| b.linear(x, &name("indexer.weights_proj"), index_n_heads));
        let (narrow, latents) = (b.norm_of(narrow, &name("q_norm"), epsilon), self.note_latent(b, latent, layer)?);
        let [pools, keys] = b.pools([pools, keys]);

        let query = b.linear(narrow, &name("wq_b"), heads * head_dim);
        let index = keys.map(|keys| {
            let queries = b.linear(narrow, &name("indexer.wq_b"), index_n_heads * index_head_dim);
            let queries = b.prepare(queries, index_head_dim, None, Some(turn), Role::Plain);
            Index { queries, weights, keys, most: self.braided.index_topk }
        });
        let query =
            b.prepare(query, head_dim, Some(HeadNorm { gain: None, bias: None, epsilon }), Some(turn), Role::Query);
        let sight =
            Sight { window: Some(self.window() + layer.block.map_or(0, |(len, _)| len)), ahead: layer.block.is_some() };
        let (sinks, scale) = (Some(b.vector(name("attn_sink"), heads, 0.0)), 1.0 / (head_dim as f32).sqrt());
        let mixed = b.latent_attention(query, latents, LatentSpec { sight, pools, index, sinks, scale });
        let back = Some(Turn { pairs: Pairs::TrailingBack, ..turn });
        let mixed = b.prepare(b.whole(mixed), head_dim, None, back, Role::Activation);
        let shape = Shape { outputs: o_groups * o_lora_rank, inputs: heads * head_dim / o_groups };
        let grouped = b.grouped(b.whole(mixed), vec![Part::new(name("wo_a"), shape)], o_groups, Role::Activation);
        Ok(b.linear(grouped, &name("wo_b"), self.braided.hidden_size))
    }

    /// Its two projections, for pools of this `width`.
    fn compressor(
        &self,
        b: &mut Builder,
        x: BufferId,
        module: &str,
        width: usize,
        group: usize,
        turn: Turn,
    ) -> PoolSpec {
        let (overlaps, name) = (group == INDEXED, |part: &str| format!("{module}.{part}"));
        let [values, scores] = ["wkv", "wgate"].map(|part| b.linear(x, &name(part), width << usize::from(overlaps)));
        let (scores, norm) = (
            Some((scores, b.vector(name("ape"), group * scores.width, 0.0))),
            Some(b.gain(&name("norm"), width, self.braided.rms_norm_eps)),
        );
        PoolSpec { values, value_norm: None, scores, group, overlaps, norm, turn: Some(turn) }
    }

    fn turn(&self, b: &mut Builder, layer: &Layer) -> Result<Turn> {
        let Settings { qk_rope_head_dim: dims, rope_theta, compress_rope_theta, ref rope_scaling, .. } = self.settings;
        let rope = match layer.ratio {
            0 => Yarn::build(None, rope_theta, dims)?,
            _ => Yarn::build(rope_scaling.as_ref(), compress_rope_theta, dims)?,
        };
        Ok(Turn { rope: b.rope(rope), pairs: Pairs::Trailing })
    }
}
