//! DFlash and DFlash2: Qwen3 layers over a block of masks, whose context is keys and values made from the target's
//! layers. DFlash2 adds convolutions around each sublayer, and codebooks that rescore a token by the one before it.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::{Attached, Block, CodebookSpec};
use crate::checkpoint::{Config, Shape};
use crate::models::checks::{check_size, layer_kinds};
use crate::models::decoder::Decoder;
use crate::models::{Tensors, qwen3};
use crate::program::{BufferId, Builder, Sight, Stream, View};
use crate::sampling::Scoring;

const ARCHITECTURES: [&str; 2] = ["DFlashDraftModel", "DFlash2DraftModel"];
const CODEBOOKS: [&str; 2] = ["candidate_selector.predecessor_codebook", "candidate_selector.successor_codebook"];
/// What the original TensorFold found best with the published DFlash2.
const EDGE_SHARE: f32 = 0.6;

/// The settings beside Qwen3's, with those of `dflash_config` lifted to the top.
#[derive(Deserialize)]
struct Settings {
    num_target_layers: usize,
    target_layer_ids: Vec<usize>,
    mask_token_id: u32,
    block_size: Option<usize>,
    layer_types: Option<Vec<String>>,
    sliding_window: Option<usize>,
    is_causal: Option<bool>,
    conv_kernel_size: Option<usize>,
    conv_group_size: Option<usize>,
    selector_rank: Option<usize>,
    selector_top_k: Option<usize>,
    input_embedding_scale: Option<f32>,
    output_multiplier: Option<f64>,
    final_logit_softcapping: Option<f32>,
}

/// What DFlash2 adds.
#[derive(Clone, Copy)]
struct Second {
    taps: usize,
    group: usize,
    rank: usize,
}

pub fn recognises(config: &Config) -> bool {
    config.architecture().is_some_and(|name| ARCHITECTURES.contains(&name))
}

pub fn build(config: &Config, _: Tensors) -> Result<Attached> {
    let (mut decoder, settings) = (qwen3::decoder(config)?, config.lift("dflash_config").parse::<Settings>()?);
    decoder.use_sliding_window = None;
    decoder.validate()?;
    let second = (config.architecture() == Some(ARCHITECTURES[1])).then(|| settings.second(&decoder)).transpose()?;
    let sights = settings.sights(decoder.num_hidden_layers)?;
    let block = Block {
        size: settings.block_size.unwrap_or(16),
        mask: settings.mask_token_id,
        window: sights.iter().try_fold(0, |widest, sight| Some(sight.window?.max(widest))),
        candidates: settings.selector_top_k.unwrap_or(16),
        predicts_next: false,
    };
    settings.validate(&decoder, block)?;
    let (width, head_dim, epsilon) = (decoder.hidden_size, decoder.head_dim(), decoder.epsilon());
    let attention = |layer: usize| format!("layers.{layer}.self_attn");

    let mut b = Builder::default();
    let rope = decoder.rope(&mut b)?;
    let taps = b.feed(settings.target_layer_ids.len() * width);
    let mixed = b.linear(taps, "fc", width);
    let mut stream = b.start_stream(mixed);
    let x = b.norm(&mut stream, "hidden_norm", epsilon);
    // All the projections come first, so that they become one matmul.
    let projected: Vec<_> = (0..sights.len()).map(|at| decoder.keys_and_values(&mut b, x, &attention(at))).collect();
    let states = projected.into_iter().enumerate().map(|(layer, views)| {
        let key_norm = b.gain(&format!("{}.k_norm", attention(layer)), head_dim, epsilon);
        b.store(views, head_dim, key_norm, rope)
    });
    let states: Vec<_> = states.collect();
    b.end_context();

    let mut stream = b.embed_as_target(decoder.vocab_size, width);
    // As in its torch model, a factor replaces the target's. A 1 is only that model's default, written out.
    if let Some(factor) = settings.input_embedding_scale.filter(|&factor| factor != 1.0) {
        b.scale(&stream, factor);
    }
    for (layer, (state, sight)) in states.into_iter().zip(sights).enumerate() {
        let name = |module: &str| format!("layers.{layer}.{module}");
        let x = b.norm(&mut stream, &name("input_layernorm"), epsilon);
        add_sublayer(&mut b, &mut stream, x, second, &name("attention_conv"), |b, x| {
            decoder.attention_with(b, x, &attention(layer), rope, |b, views, spec| {
                b.attention_over(state, sight, views, spec)
            })
        });
        let x = b.norm(&mut stream, &name("post_attention_layernorm"), epsilon);
        add_sublayer(&mut b, &mut stream, x, second, &name("mlp_conv"), |b, x| decoder.mlp(b, x, &name("mlp")));
    }
    let x = b.norm(&mut stream, "norm", epsilon);
    if let Some(Second { rank, .. }) = second {
        let projection = b.linear(x, "candidate_selector.hidden_projection", rank);
        b.read_out(projection);
    }
    let logits = b.target_head(x, decoder.vocab_size);
    b.cap(logits, settings.final_logit_softcapping.filter(|&limit| limit > 0.0));
    let (target_layers, taps) = (Some(settings.num_target_layers), Some(settings.target_layer_ids));
    let codebooks = second.map(|Second { rank, .. }| CodebookSpec {
        modules: CODEBOOKS.map(String::from),
        shape: Shape { outputs: decoder.vocab_size, inputs: rank },
        share: EDGE_SHARE,
    });
    Ok(Attached { program: b.finish(logits), target_layers, taps, block: Some(block), codebooks })
}

/// In DFlash2, a sublayer runs between the two convolutions of `module`.
fn add_sublayer(
    b: &mut Builder,
    stream: &mut Stream,
    x: BufferId,
    second: Option<Second>,
    module: &str,
    sublayer: impl FnOnce(&mut Builder, BufferId) -> View,
) {
    let Some(Second { taps, group, .. }) = second else { return stream.add(sublayer(b, x)) };
    let (blended, blends) = b.blend_input(x, module, taps, group);
    let output = sublayer(b, blended);
    stream.add(b.blend_output(output, &blends));
}

impl Settings {
    fn second(&self, decoder: &Decoder) -> Result<Second> {
        let size = |name: &str, value: Option<usize>, multiple: usize, most: usize| {
            let value = value.with_context(|| format!("dflash_config has no {name}"))?;
            check_size(name, value, multiple, most).map(|()| value)
        };
        let group = size("conv_group_size", self.conv_group_size, 4, decoder.hidden_size)?;
        ensure!(
            decoder.hidden_size.is_multiple_of(4 * group),
            "conv_group_size does not divide a quarter of hidden_size"
        );
        let taps = size("conv_kernel_size", self.conv_kernel_size, 1, 8)?;
        Ok(Second { taps, group, rank: size("selector_rank", self.selector_rank, 16, 4096)? })
    }

    /// Unless the config says otherwise, sliding layers are causal and full ones are not.
    fn sights(&self, layers: usize) -> Result<Vec<Sight>> {
        let types = self.layer_types.clone().unwrap_or_else(|| vec!["full_attention".into(); layers]);
        let slides = layer_kinds("layer_types", &types, layers, "full_attention", &["sliding_attention"])?;
        let sights = slides.into_iter().map(|slides| {
            let window = slides.then(|| self.sliding_window.context("a layer slides, but sliding_window is unset"));
            let window = window.transpose()?;
            Ok(Sight { window, ahead: !self.is_causal.unwrap_or(window.is_some()) })
        });
        sights.collect()
    }

    fn validate(&self, decoder: &Decoder, block: Block) -> Result<()> {
        ensure!((2..=64).contains(&block.size), "block_size is {}, outside 2 to 64", block.size);
        check_size("selector_top_k", block.candidates, 1, Scoring::MOST_TOP)?;
        check_size("the count of target_layer_ids", self.target_layer_ids.len(), 1, 64)?;
        let layers = self.num_target_layers;
        ensure!(self.target_layer_ids.iter().all(|&id| id < layers), "target_layer_ids go past num_target_layers");
        ensure!((block.mask as usize) < decoder.vocab_size, "mask_token_id is outside the vocabulary");
        let holds_block = |window: usize| (block.size..=1 << 24).contains(&window);
        ensure!(self.sliding_window.is_none_or(holds_block), "sliding_window is outside block_size to {}", 1 << 24);
        let is_neutral = self.output_multiplier.is_none_or(|factor| factor == 1.0);
        ensure!(is_neutral, "output_multiplier is set, and only drafters without it are supported");
        Ok(())
    }
}
