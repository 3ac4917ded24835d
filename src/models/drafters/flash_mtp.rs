//! Flash Next's MTP head: one of the target's attention layers, over a token's embedding and the streams before it.

use anyhow::{Context, Result};

use super::{Attached, Head, mtp, start_braid};
use crate::checkpoint::Config;
use crate::models::flash_next::{self, FlashNext};
use crate::models::{Tensors, qwen3_5};
use crate::program::STREAMS;

const PREFIXES: [&str; 3] = ["mtp", "language_model.mtp", "language_model.model.mtp"];

pub(in crate::models) const HEAD: Head = Head { among, apart };

/// Its gains are stored as the target's are.
fn among(config: &Config, tensors: Tensors) -> Result<Option<Attached>> {
    prefix(tensors).map(|prefix| build(config, tensors, prefix, flash_next::naming(tensors).0)).transpose()
}

fn apart(config: &Config, tensors: Tensors) -> Result<Attached> {
    let prefix = prefix(tensors).context("it has no tensor mtp.pre_fc_norm_hidden.weight")?;
    build(config, tensors, prefix, prefix)
}

fn prefix(tensors: Tensors) -> Option<&'static str> {
    PREFIXES.into_iter().find(|prefix| tensors(&format!("{prefix}.pre_fc_norm_hidden.weight")).is_some())
}

/// The layers under `witness` tell how gains are stored.
fn build(config: &Config, tensors: Tensors, prefix: &str, witness: &str) -> Result<Attached> {
    mtp::expect_one_layer(config)?;
    let (mut flash, name) = (FlashNext::parse(config)?, |module: &str| format!("{prefix}.{module}"));
    qwen3_5::find_experts(&mut flash.decoder, tensors, &name(""));
    let (decoder, layer) = (&flash.decoder, name("layers.0"));

    let mut b = flash.builder(witness, decoder.num_hidden_layers, tensors);
    let (rope, mut state) = (decoder.rope(&mut b)?, b.feed_stream(STREAMS * decoder.hidden_size));
    let state = b.norm(&mut state, &name("pre_fc_norm_hidden"), decoder.epsilon());
    let modules = ["pre_fc_norm_embedding", "fc_embedding", "fc_hidden"].map(name);
    let mut braid = start_braid(&mut b, state, decoder.vocab_size, decoder.epsilon(), &modules);
    let normalised = b.inject(&mut braid, &format!("{layer}.attn_hyper_connection.hc_norm"), decoder.epsilon());
    flash.layer(&mut b, &mut braid, normalised, &layer, |b, x| flash.attention(b, x, &layer, rope));
    let x = flash.end(&mut b, &mut braid, &name(""), |b, streams| b.tap_outputs(streams));
    Ok(Attached::tapped_head(b, x, decoder.vocab_size, decoder.num_hidden_layers))
}
