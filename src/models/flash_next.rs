//! Qwen3.8 Flash Next: Qwen3.5's layers on four residual streams, with attention over chosen keys, and n-gram
//! embeddings. The text model only.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::checks::{check_power_of_two, check_size};
use super::decoder::{self, Decoder};
use super::qwen3_5::{self, Hybrid};
use super::{Model, Tensors};
use crate::checkpoint::{Config, Shape};
use crate::program::{
    AttentionSpec, Braid, BufferId, Builder, Index, LONGEST_NGRAM, NGram, Notes, Pairs, PoolSpec, Role, RopeId,
    STREAMS, TableSpec, Turn, View,
};

pub struct FlashNext {
    pub decoder: Decoder,
    settings: Settings,
}

#[derive(Deserialize)]
struct Settings {
    hc_lowrank: usize,
    indexer_budget: usize,
    indexer_compress_ratio: usize,
    indexer_head_dim: usize,
    indexer_n_heads: usize,
    /// Counted from 1.
    #[serde(default)]
    ple_layer_ids: Vec<usize>,
    ple_embed_dim: usize,
    heads_per_ngram: usize,
    ngram_vocab_size_base: usize,
    make_ngram_vocab_size_divisible_by: usize,
    split_ngram_parts: usize,
    eos_token_id: Value,
}

pub fn build(config: &Config, tensors: Tensors) -> Result<Model> {
    let (mut flash, hybrid) = (FlashNext::parse(config)?, config.text().parse::<Hybrid>()?);
    let attends = hybrid.validate(flash.decoder.num_hidden_layers, &["sigmoid", "swish", "silu"])?;
    let (model, head) = naming(tensors);
    qwen3_5::find_experts(&mut flash.decoder, tensors, &format!("{model}."));
    let (decoder, table) = (&flash.decoder, format!("{model}.embed_tokens"));

    let mut b = flash.builder(model, decoder.num_hidden_layers, tensors);
    let (rope, stream) = (decoder.rope(&mut b)?, b.embed(&table, decoder.vocab_size, decoder.hidden_size));
    let mut braid = b.braid(&stream);
    for (index, attends) in attends.into_iter().enumerate() {
        let (layer, has_ngrams) = (format!("{model}.layers.{index}"), flash.settings.ple_layer_ids == [index + 1]);
        let first_norm = if has_ngrams { "ple.norm_query" } else { "attn_hyper_connection.hc_norm" };
        let mut normalised = b.inject(&mut braid, &format!("{layer}.{first_norm}"), decoder.epsilon());
        if index > 0 {
            b.end_layer_with(braid.buffer());
        }
        if has_ngrams {
            let module = format!("{layer}.ple");
            b.ngrams(&braid, normalised, &module, flash.table(&module, tensors)?, decoder.epsilon());
            normalised = b.inject(&mut braid, &format!("{layer}.attn_hyper_connection.hc_norm"), decoder.epsilon());
        }
        flash.layer(&mut b, &mut braid, normalised, &layer, |b, x| match attends {
            true => flash.attention(b, x, &layer, rope),
            false => hybrid.delta_net(b, x, &layer, decoder.epsilon()),
        });
    }
    let x = flash.end(&mut b, &mut braid, &format!("{model}."), |b, streams| {
        b.end_layer_with(streams);
        b.end_layers_with(streams);
    });
    let logits = b.linear(x, if decoder.tie_word_embeddings == Some(true) { &table } else { head }, decoder.vocab_size);
    Ok(Model { program: b.finish(logits), context: decoder.max_position_embeddings })
}

/// Where a checkpoint keeps the model and its head.
pub fn naming(tensors: Tensors) -> (&'static str, &'static str) {
    decoder::naming(tensors, "hyper_connection_mixer.hc_norm")
}

impl FlashNext {
    pub fn parse(config: &Config) -> Result<Self> {
        let (decoder, settings) = (qwen3_5::decoder(config)?, config.text().parse::<Settings>()?);
        config.text().expect(&[
            ("hc_count", STREAMS.into()),
            ("indexer_kv_heads", 1.into()),
            ("ngram_size", LONGEST_NGRAM.into()),
            ("ple_conv_kernel_size", NGram::TAPS.into()),
        ])?;
        let Settings { indexer_compress_ratio: group, indexer_head_dim, heads_per_ngram, .. } = settings;
        check_power_of_two("indexer_head_dim", indexer_head_dim, 32, Index::WIDEST)?;
        check_power_of_two("indexer_compress_ratio", group, 2, Notes::LONGEST_GROUP)?;
        check_size("heads_per_ngram", heads_per_ngram, 1, 64)?;
        for (name, value, multiple, most) in [
            ("hc_lowrank", settings.hc_lowrank, 32, 1 << 16),
            ("indexer_budget", settings.indexer_budget, group, 1 << 16),
            ("indexer_n_heads", settings.indexer_n_heads, 1, Index::MOST_HEADS),
            ("ple_embed_dim", settings.ple_embed_dim, 32 * (LONGEST_NGRAM - 1) * heads_per_ngram, 1 << 17),
            ("ngram_vocab_size_base", settings.ngram_vocab_size_base, 1, 1 << 32),
            ("make_ngram_vocab_size_divisible_by", settings.make_ngram_vocab_size_divisible_by, 1, 1 << 20),
            ("split_ngram_parts", settings.split_ngram_parts, 1, 1 << 12),
        ] {
            check_size(name, value, multiple, most)?;
        }
        ensure!(decoder.rotary_dims() <= indexer_head_dim, "partial_rotary_factor turns more than indexer_head_dim");
        let layers = &settings.ple_layer_ids;
        ensure!(
            layers.len() <= 1 && layers.iter().all(|layer| (1..=decoder.num_hidden_layers).contains(layer)),
            "ple_layer_ids is {layers:?}, and only one of the model's layers may have n-grams"
        );
        Ok(Self { decoder, settings })
    }

    /// Neither names nor shapes tell whether gains are stored less one, so those of the first `layers` under `model` do.
    pub fn builder(&self, model: &str, layers: usize, tensors: Tensors) -> Builder {
        let (mut b, witness) = (Builder::default(), |at| format!("{model}.layers.{at}.attn_hyper_connection.hc_norm"));
        let present = (0..layers).map(witness).filter(|module| tensors(&format!("{module}.weight")).is_some());
        b.tell_offset_by(present, STREAMS * self.decoder.hidden_size);
        b
    }

    /// Its mixer and its experts, given the streams as its first connection has `normalised` them.
    pub fn layer(
        &self,
        b: &mut Builder,
        braid: &mut Braid,
        normalised: BufferId,
        layer: &str,
        mixer: impl FnOnce(&mut Builder, BufferId) -> View,
    ) {
        let (rank, name) = (self.settings.hc_lowrank, |part: &str| format!("{layer}.{part}"));
        let x = b.gated_mean(normalised, &name("attn_hyper_connection"), rank, Some(braid));
        braid.add(mixer(b, x));
        let normalised = b.inject(braid, &name("mlp_hyper_connection.hc_norm"), self.decoder.epsilon());
        let x = b.gated_mean(normalised, &name("mlp_hyper_connection"), rank, Some(braid));
        braid.add(self.decoder.mlp(b, x, &name("mlp")));
    }

    /// The head's input. `tap` is given the streams that it is made from.
    pub fn end(
        &self,
        b: &mut Builder,
        braid: &mut Braid,
        prefix: &str,
        tap: impl FnOnce(&mut Builder, BufferId),
    ) -> BufferId {
        let module = format!("{prefix}hyper_connection_mixer");
        let normalised = b.inject(braid, &format!("{module}.hc_norm"), self.decoder.epsilon());
        tap(b, braid.buffer());
        b.gated_mean(normalised, &module, self.settings.hc_lowrank, None)
    }

    pub fn attention(&self, b: &mut Builder, x: BufferId, layer: &str, rope: RopeId) -> View {
        let Settings { indexer_head_dim: dim, indexer_n_heads: heads, indexer_compress_ratio: group, .. } =
            self.settings;
        let (name, turn) =
            (|part: &str| format!("{layer}.self_attn.indexer.{part}"), Some(Turn { rope, pairs: Pairs::Apart }));
        self.decoder.attention_with(b, x, &format!("{layer}.self_attn"), rope, |b, views, spec| {
            let both = b.linear(x, &name("index_qk_proj"), (heads + 1) * dim);
            let [query_norm, norm] =
                ["q_layernorm", "k_layernorm"].map(|part| b.gain(&name(part), dim, self.decoder.epsilon()));
            let queries =
                b.prepare(View { width: heads * dim, ..both }, dim, Some(query_norm.into()), turn, Role::Plain);
            let values = View { offset: heads * dim, width: dim, ..both };
            let keys = b.pool(PoolSpec {
                values,
                value_norm: None,
                scores: None,
                group,
                overlaps: false,
                norm: Some(norm),
                turn,
            });
            let index = Some(Index { queries, weights: None, keys, most: self.settings.indexer_budget / group });
            b.attention(views, &AttentionSpec { index, ..*spec })
        })
    }

    fn table(&self, module: &str, tensors: Tensors) -> Result<TableSpec> {
        let Settings { split_ngram_parts: parts, ngram_vocab_size_base: least, ref eos_token_id, .. } = self.settings;
        let is_prime = |&size: &u64| size > 1 && (2..=size.isqrt()).all(|factor| !size.is_multiple_of(factor));
        let sizes =
            Vec::from_iter((least as u64..).filter(is_prime).take((LONGEST_NGRAM - 1) * self.settings.heads_per_ngram));
        let rows =
            (sizes.iter().sum::<u64>() as usize).next_multiple_of(self.settings.make_ngram_vocab_size_divisible_by);
        ensure!(rows.is_multiple_of(parts), "split_ngram_parts does not divide the {rows} rows of the n-gram table");
        let boundary = eos_token_id.get(0).unwrap_or(eos_token_id).as_u64().and_then(|id| u32::try_from(id).ok());

        let module = format!("{module}.ple_embedding");
        let is_list = tensors(&format!("{module}.ngram_embedding.shards.0.weight")).is_some();
        let shard = |at: usize| format!("{module}.ngram_embedding.{}{at}", if is_list { "shards." } else { "shard_" });
        Ok(TableSpec {
            shards: (0..parts).map(shard).collect(),
            shape: Shape { outputs: rows / parts, inputs: self.settings.ple_embed_dim / sizes.len() },
            module,
            sizes,
            boundary: boundary.context("eos_token_id is no token, and n-grams start anew after it")?,
        })
    }
}
