//! Qwen3.5 and its successors: Gated DeltaNet layers, with gated attention in every few, and an MLP or a mixture of
//! experts. The text model only.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;

use super::checks::{check_size, layer_kinds};
use super::decoder::{Decoder, Layout, naming};
use super::mixture::{Mixture, Stacking};
use super::{Model, Tensors};
use crate::checkpoint::Config;
use crate::program::{BufferId, Builder, DeltaShape, Opening, View};

/// What `output_gate_type` may be.
const GATES: [&str; 2] = ["swish", "silu"];
/// What `layer_types` may call attention.
const ATTENTIONS: [&str; 3] = ["full_attention", "indexed_attention", "qwen_sparse_attention"];

#[derive(Deserialize)]
pub struct Hybrid {
    layer_types: Option<Vec<String>>,
    full_attention_interval: Option<usize>,
    linear_conv_kernel_dim: usize,
    linear_num_key_heads: usize,
    linear_num_value_heads: usize,
    linear_key_head_dim: usize,
    linear_value_head_dim: usize,
    attn_output_gate: Option<bool>,
    output_gate_type: Option<String>,
}

#[derive(Deserialize)]
struct Counts {
    num_experts: Option<usize>,
}

pub fn build(config: &Config, tensors: Tensors) -> Result<Model> {
    build_with(decoder(config)?, config, tensors)
}

pub fn build_with(mut decoder: Decoder, config: &Config, tensors: Tensors) -> Result<Model> {
    let hybrid = config.text().parse::<Hybrid>()?;
    let attends = hybrid.validate(decoder.num_hidden_layers, &GATES)?;
    let layout = hybrid.layout(tensors, &attends)?;
    find_experts(&mut decoder, tensors, &format!("{}.", layout.model));
    decoder.model_with(&layout, |b, layer, x, module| {
        (!attends[layer]).then(|| hybrid.delta_net(b, x, module, decoder.epsilon()))
    })
}

/// The attention layers, which the MTP head has too.
pub fn decoder(config: &Config) -> Result<Decoder> {
    let mut decoder = Decoder::parse(&config.text())?;
    decoder.head_dim.get_or_insert(256);
    decoder.rotary_share = Some(decoder.rope.rotary_share().unwrap_or(0.25));
    decoder.head_norms = true;
    decoder.gated_attention = true;
    if config.text().parse::<Counts>()?.num_experts.is_some_and(|experts| experts > 0) {
        decoder.mixture = Some(config.text().parse::<Mixture>()?);
    }
    decoder.validate()?;
    Ok(decoder)
}

/// Notes how the layers after `prefix` store their experts.
pub fn find_experts(decoder: &mut Decoder, tensors: Tensors, prefix: &str) {
    let stacking = Stacking::find(tensors, &format!("{prefix}layers.0.mlp"), "switch_mlp", &["experts"]);
    decoder.mixture.iter_mut().for_each(|mixture| mixture.stacking = stacking);
}

/// Its offset of gains holds for a head stored among its tensors too.
pub fn layout(config: &Config, tensors: Tensors) -> Result<Layout> {
    let hybrid = config.text().parse::<Hybrid>()?;
    hybrid.layout(tensors, &hybrid.validate(decoder(config)?.num_hidden_layers, &GATES)?)
}

impl Hybrid {
    pub fn delta_net(&self, b: &mut Builder, x: BufferId, layer: &str, epsilon: f32) -> View {
        let opening =
            if self.output_gate_type.as_deref() == Some("sigmoid") { Opening::Sigmoid } else { Opening::Silu };
        b.delta_net(x, &format!("{layer}.linear_attn"), self.shape(), self.linear_conv_kernel_dim, opening, epsilon)
    }

    fn shape(&self) -> DeltaShape {
        DeltaShape {
            key_heads: self.linear_num_key_heads,
            value_heads: self.linear_num_value_heads,
            key_dim: self.linear_key_head_dim,
            value_dim: self.linear_value_head_dim,
        }
    }

    /// transformers stores a gain less one, and MLX the gain itself. Only the convolutions' shapes tell them apart.
    fn layout(&self, tensors: Tensors, attends: &[bool]) -> Result<Layout> {
        let delta_layer = attends.iter().position(|&attends| !attends);
        let (model, head) = naming(tensors, "norm");
        let name = delta_layer.map(|layer| format!("{model}.layers.{layer}.linear_attn.conv1d.weight"));
        let (channels, taps) = (self.shape().channels(), self.linear_conv_kernel_dim);
        let gain_offset = match name.and_then(|name| Some((tensors(&name)?, name))) {
            Some((shape, _)) if shape == [channels, 1, taps] => 1.0,
            Some((shape, _)) if shape == [channels, taps, 1] => 0.0,
            Some((shape, name)) => {
                bail!("{name} has the shape {shape:?}, but config.json implies {:?}", [channels, 1, taps])
            }
            None => 1.0,
        };
        Ok(Layout { model, head, gain_offset })
    }

    /// Returns whether each layer is attention.
    pub fn validate(&self, layers: usize, gates: &[&str]) -> Result<Vec<bool>> {
        check_size("linear_conv_kernel_dim", self.linear_conv_kernel_dim, 1, 8)?;
        check_size("linear_num_key_heads", self.linear_num_key_heads, 1, 1 << 10)?;
        check_size("linear_num_value_heads", self.linear_num_value_heads, self.linear_num_key_heads, 1 << 10)?;
        check_size("linear_key_head_dim", self.linear_key_head_dim, 32, 256)?;
        check_size("linear_value_head_dim", self.linear_value_head_dim, 32, 256)?;
        ensure!(self.linear_conv_kernel_dim > 1, "linear_conv_kernel_dim is 1, which leaves nothing to convolve");
        ensure!(self.attn_output_gate != Some(false), "attn_output_gate is off, and only models with it are supported");
        let gate = self.output_gate_type.as_deref().unwrap_or("silu");
        ensure!(gates.contains(&gate), "output_gate_type is {gate:?}; only {gates:?} are supported");

        let interval = self.full_attention_interval.unwrap_or(4);
        let attends: Vec<bool> = match &self.layer_types {
            None => (1..=layers).map(|count| count.is_multiple_of(interval)).collect(),
            Some(types) => layer_kinds("layer_types", types, layers, "linear_attention", &ATTENTIONS)?,
        };
        ensure!(attends.contains(&true) && attends.contains(&false), "layer_types must have both kinds of layer");
        Ok(attends)
    }
}
