//! GLM's MTP head: latent attention and experts of the target's shapes on one stream, over a token's embedding and the
//! state before it.

use anyhow::{Context, Result};

use super::{Attached, Head, start_head};
use crate::checkpoint::Config;
use crate::models::Tensors;
use crate::models::decoder::naming;
use crate::models::glm::Glm;
use crate::program::Builder;

/// Where some conversions keep it. Others follow the release, in which it is the layer after the last.
const PREFIXES: [&str; 3] = ["mtp.0", "language_model.mtp.0", "language_model.model.mtp.0"];

pub(in crate::models) const HEAD: Head = Head { among, apart };

fn apart(config: &Config, tensors: Tensors) -> Result<Attached> {
    among(config, tensors)?.context("it has no tensor mtp.0.enorm.weight")
}

fn among(config: &Config, tensors: Tensors) -> Result<Option<Attached>> {
    let glm = Glm::parse(config)?;
    let (braided, epsilon) = (&glm.braided, glm.braided.rms_norm_eps);
    let last = format!("{}.layers.{}", naming(tensors, "norm").0, braided.num_hidden_layers);
    let mut prefixes = [last.as_str()].into_iter().chain(PREFIXES);
    let Some(prefix) = prefixes.find(|prefix| tensors(&format!("{prefix}.enorm.weight")).is_some()) else {
        return Ok(None);
    };
    config.text().expect(&[("num_nextn_predict_layers", 1.into())])?;
    let name = |module: &str| format!("{prefix}.{module}");
    let [block, norm] = if prefix == last { ["", "shared_head.norm"] } else { ["block.", "norm"] }.map(name);

    let (mut b, modules) = (Builder::default(), ["enorm", "hnorm", "eh_proj"].map(name));
    let mut stream = start_head(&mut b, braided.vocab_size, braided.hidden_size, epsilon, &modules);
    let x = b.norm(&mut stream, &format!("{block}input_layernorm"), epsilon);
    stream.add(glm.attention(&mut b, x, &format!("{block}self_attn"), tensors));
    let x = b.norm(&mut stream, &format!("{block}post_attention_layernorm"), epsilon);
    stream.add(glm.experts(&mut b, x, &format!("{block}mlp"), tensors));
    let x = b.norm(&mut stream, &norm, epsilon);
    Ok(Some(Attached::head(b, x, braided.vocab_size, braided.num_hidden_layers)))
}
