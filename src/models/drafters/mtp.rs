//! Qwen3.5's MTP head: one of the target's attention layers, over a token's embedding and the state before it.

use anyhow::Result;

use super::{Attached, Head, start_head};
use crate::checkpoint::Config;
use crate::models::{Tensors, qwen3_5};
use crate::program::Builder;

/// What transformers' files put before its tensors' names, and what MLX's may.
const USUAL_PREFIX: &str = "mtp.";
const PREFIXES: [&str; 4] = [USUAL_PREFIX, "language_model.mtp.", "language_model.model.mtp.", ""];

pub(in crate::models) const HEAD: Head = Head { among, apart };

pub fn recognises(config: &Config) -> bool {
    config.model_type() == Some("qwen3_5_mtp")
}

/// Among a target's tensors, whose convention for gains it shares.
fn among(config: &Config, tensors: Tensors) -> Result<Option<Attached>> {
    prefix(tensors)
        .map(|prefix| build(config, tensors, prefix, qwen3_5::layout(config, tensors)?.gain_offset))
        .transpose()
}

/// In a file of its own. MLX adds 1 to the gains when it renames or packs them.
pub fn apart(config: &Config, tensors: Tensors) -> Result<Attached> {
    let prefix = prefix(tensors).unwrap_or_default();
    let packed = tensors(&format!("{prefix}layers.0.self_attn.q_proj.scales")).is_some();
    build(config, tensors, prefix, if prefix == USUAL_PREFIX && !packed { 1.0 } else { 0.0 })
}

pub fn expect_one_layer(config: &Config) -> Result<()> {
    config.text().expect(&[("mtp_num_hidden_layers", 1.into()), ("mtp_use_dedicated_embeddings", false.into())])
}

fn prefix(tensors: Tensors) -> Option<&'static str> {
    PREFIXES.into_iter().find(|prefix| tensors(&format!("{prefix}pre_fc_norm_hidden.weight")).is_some())
}

fn build(config: &Config, tensors: Tensors, prefix: &str, gain_offset: f32) -> Result<Attached> {
    expect_one_layer(config)?;
    let mut decoder = qwen3_5::decoder(config)?;
    qwen3_5::find_experts(&mut decoder, tensors, prefix);
    let (width, epsilon, name) = (decoder.hidden_size, decoder.epsilon(), |module: &str| format!("{prefix}{module}"));

    let mut b = Builder::default();
    b.gain_offset = gain_offset;
    let rope = decoder.rope(&mut b)?;
    let modules = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc"].map(name);
    let mut stream = start_head(&mut b, decoder.vocab_size, width, epsilon, &modules);
    let x = b.norm(&mut stream, &name("layers.0.input_layernorm"), epsilon);
    stream.add(decoder.attention(&mut b, x, &name("layers.0.self_attn"), rope));
    let x = b.norm(&mut stream, &name("layers.0.post_attention_layernorm"), epsilon);
    stream.add(decoder.mlp(&mut b, x, &name("layers.0.mlp")));
    let x = b.norm(&mut stream, &name("norm"), epsilon);
    Ok(Attached::head(b, x, decoder.vocab_size, decoder.num_hidden_layers))
}
