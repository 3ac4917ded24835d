//! DeepSeek-V4's drafters, which are made of its layers without pools. The MTP head has one, over a token's embedding
//! and the streams before it. DSpark has a few, over a block of masks whose context is made from the target's layers.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;

use super::{Attached, Block, CodebookSpec, Head, start_braid};
use crate::checkpoint::{Config, Shape};
use crate::models::Tensors;
use crate::models::braided::Braided;
use crate::models::checks::check_size;
use crate::models::deepseek::{DeepSeek, Layer, MODEL_TYPE};
use crate::program::{Builder, Role, STREAMS};
use crate::sampling::Scoring;

/// The published DSpark's, which no config states.
const USUAL_BLOCKS: usize = 3;

pub(in crate::models) const HEAD: Head = Head { among, apart: head_apart };

#[derive(Deserialize)]
struct Settings {
    dspark_block_size: usize,
    dspark_noise_token_id: u32,
    dspark_target_layer_ids: Vec<usize>,
    dspark_markov_rank: usize,
}

pub fn recognises_head(config: &Config) -> bool {
    config.model_type() == Some("deepseek_v4_mtp")
}

pub fn recognises_dspark(config: &Config) -> bool {
    config.model_type() == Some("deepseek_v4_dspark")
}

/// In folders of their own, their configs leave the sizes to the target's.
pub fn config_beside(own: &Config, target: &Config) -> Option<Config> {
    let is_pair = (recognises_head(own) || recognises_dspark(own)) && target.model_type() == Some(MODEL_TYPE);
    is_pair.then(|| target.without(&["quantization", "quantization_config", "expert_dtype"]).under(own))
}

/// Without a target, they are taken to be for DeepSeek-V4-Flash.
fn with_usual_sizes(config: &Config) -> Config {
    let sizes = json!({
        "vocab_size": 129_280, "hidden_size": 4096, "num_hidden_layers": 43, "max_position_embeddings": 1 << 20,
        "rms_norm_eps": 1e-6, "num_attention_heads": 64, "head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 1024,
        "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128, "rope_theta": 1e4, "compress_rope_theta": 16e4,
        "compress_ratios": [], "index_head_dim": 128, "index_n_heads": 64, "index_topk": 512, "num_hash_layers": 3,
        "n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048, "routed_scaling_factor": 1.5,
    });
    Config::from_json(sizes).under(config)
}

/// Releases keep either drafter under the same names.
fn among(config: &Config, tensors: Tensors) -> Result<Option<Attached>> {
    match ["mtp.0.main_norm.weight", "mtp.0.enorm.weight"].map(|name| tensors(name).is_some()) {
        [true, _] => dspark(config, tensors, "mtp").map(Some),
        [_, true] => head(config, tensors, "mtp.0").map(Some),
        _ => Ok(None),
    }
}

pub fn head_apart(config: &Config, tensors: Tensors) -> Result<Attached> {
    head(&with_usual_sizes(config), tensors, if tensors("mtp.0.enorm.weight").is_some() { "mtp.0" } else { "mtp" })
}

pub fn dspark_apart(config: &Config, tensors: Tensors) -> Result<Attached> {
    dspark(&with_usual_sizes(config), tensors, "dspark")
}

fn head(config: &Config, tensors: Tensors, module: &str) -> Result<Attached> {
    let (deepseek, name) = (DeepSeek::parse(config)?, |part: &str| format!("{module}.{part}"));
    let Braided { vocab_size, hidden_size: width, num_hidden_layers, rms_norm_eps: epsilon, .. } = deepseek.braided;
    let mut b = Builder::default();
    let (state, norm) = (b.feed(STREAMS * width), b.gain(&name("hnorm"), width, epsilon));
    let state = b.prepare(b.whole(state), width, Some(norm.into()), None, Role::Activation);
    let mut braid = start_braid(&mut b, state, vocab_size, epsilon, &["enorm", "e_proj", "h_proj"].map(name));
    let copy = b.remix(&mut braid);
    let copy = deepseek.layer(&mut b, &mut braid, copy, &Layer::plain(module.into(), tensors))?;
    b.tap_outputs(copy);
    let x = deepseek.end(&mut b, &mut braid, copy, &name(""), tensors);
    Ok(Attached::tapped_head(b, x, vocab_size, num_hidden_layers))
}

fn dspark(config: &Config, tensors: Tensors, prefix: &str) -> Result<Attached> {
    let (deepseek, settings) = (DeepSeek::parse(config)?, config.parse::<Settings>()?);
    let Braided { vocab_size, hidden_size: width, num_hidden_layers, rms_norm_eps: epsilon, .. } = deepseek.braided;
    let Settings {
        dspark_block_size: size,
        dspark_noise_token_id: mask,
        dspark_target_layer_ids: taps,
        dspark_markov_rank: rank,
    } = settings;
    check_size("dspark_block_size", size, 1, 64)?;
    check_size("dspark_markov_rank", rank, 16, 4096)?;
    check_size("the count of dspark_target_layer_ids", taps.len(), 1, 64)?;
    ensure!(taps.iter().all(|&id| id < num_hidden_layers), "dspark_target_layer_ids go past num_hidden_layers");
    ensure!((mask as usize) < vocab_size, "dspark_noise_token_id is outside the vocabulary");
    let stored = (0..).take_while(|at| tensors(&format!("{prefix}.{at}.attn_norm.weight")).is_some()).count();
    let layers =
        (0..if stored > 0 { stored } else { USUAL_BLOCKS }).map(|at| Layer::plain(format!("{prefix}.{at}"), tensors));
    let mut layers = Vec::from_iter(layers);

    let mut b = Builder::default();
    let fed = b.feed(taps.len() * width);
    let mixed = b.linear(fed, &format!("{prefix}.0.main_proj"), width);
    let x = b.norm_of(mixed, &format!("{prefix}.0.main_norm"), epsilon);
    let latents = Vec::from_iter(layers.iter().map(|layer| deepseek.project_latent(&mut b, x, layer)));
    for (layer, latent) in layers.iter_mut().zip(latents) {
        layer.block = Some((size, deepseek.note_latent(&mut b, latent, layer)?));
    }
    b.end_context();

    let stream = b.embed_as_target(vocab_size, width);
    let mut braid = b.braid(&stream);
    let copy = b.remix(&mut braid);
    let copy = layers.iter().try_fold(copy, |copy, layer| deepseek.layer(&mut b, &mut braid, copy, layer))?;
    let last = &layers.last().context("it has no layers")?.module;
    let x = deepseek.end(&mut b, &mut braid, copy, &format!("{last}."), tensors);
    let modules = ["markov_w1", "markov_w2"].map(|table| format!("{last}.markov_head.{table}"));
    Ok(Attached {
        taps: Some(taps),
        // Candidates are found before the codebooks rescore them, so there are as many as there can be.
        block: Some(Block {
            size,
            predicts_next: true,
            mask,
            window: Some(deepseek.window()),
            candidates: Scoring::MOST_TOP,
        }),
        codebooks: Some(CodebookSpec { modules, shape: Shape { outputs: vocab_size, inputs: rank }, share: 1.0 }),
        ..Attached::tapped_head(b, x, vocab_size, num_hidden_layers)
    })
}
