//! Gemma 4's assistant: a few narrow Gemma layers with a head of their own, whose queries read the target's keys and
//! values. It takes every step of a round from one position, and so has no state.

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use super::Attached;
use crate::checkpoint::Config;
use crate::models::Tensors;
use crate::models::checks::check_size;
use crate::models::gemma4::Gemma;
use crate::program::Builder;

#[derive(Deserialize)]
struct Backbone {
    backbone_hidden_size: usize,
}

pub fn recognises(config: &Config) -> bool {
    config.model_type() == Some("gemma4_assistant")
}

pub fn build(config: &Config, _: Tensors) -> Result<Attached> {
    config.expect(&[("use_ordered_embeddings", json!(false))])?;
    let (gemma, width) = (Gemma::parse(config, true)?, config.parse::<Backbone>()?.backbone_hidden_size);
    check_size("backbone_hidden_size", width, 32, 1 << 17)?;

    let mut b = Builder::default();
    let pair = [b.embed_as_target(gemma.vocab_size, width).buffer(), b.feed(width)];
    let pair = b.concatenate(&pair);
    let joined = b.linear(pair, "pre_projection", gemma.hidden_size);
    let stream = b.start_stream(joined);
    let x = gemma.stack(&mut b, stream, "model");
    let next = b.linear(x, "post_projection", width);
    let next = b.start_stream(next);
    b.tap_outputs(next.buffer());
    let logits = b.linear(x, "model.embed_tokens", gemma.vocab_size);
    Ok(Attached { program: b.finish(logits), target_layers: None, taps: None, block: None, codebooks: None })
}
