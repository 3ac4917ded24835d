//! GLM-5.3's tower. Its model's attention has no positions.

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use super::wiring::{Places, Sizes, Wiring, padded};
use super::{Framing, MERGED, Tower};
use crate::checkpoint::{Config, ProcessorSettings};
use crate::models::Tensors;
use crate::models::checks::{check_positive, check_size};
use crate::program::{Bend, BufferId, Curve, Role, View};

/// CLIP's.
const MEAN: [f32; 3] = [0.481_454_66, 0.457_827_5, 0.408_210_73];
const DEVIATION: [f32; 3] = [0.268_629_54, 0.261_302_6, 0.275_777_1];
const MERGER_EPSILON: f32 = 1e-5;

#[derive(Deserialize)]
struct Settings {
    image_start_token_id: u32,
    image_token_id: u32,
    image_end_token_id: u32,
    vision_config: Own,
}

#[derive(Deserialize)]
struct Own {
    projection_intermediate_size: usize,
    rms_norm_eps: f32,
    swiglu_limit: f32,
}

pub fn build(config: &Config, processor: ProcessorSettings, tensors: Tensors) -> Result<Tower> {
    let mut w = Wiring::new(config, tensors)?;
    config.lift("vision_config").expect(&[("hidden_act", json!("silu")), ("attention_bias", json!(true))])?;
    let (settings, sizes): (Settings, _) = (config.parse()?, w.sizes);
    let Own { projection_intermediate_size: widest, rms_norm_eps: epsilon, swiglu_limit } = settings.vision_config;
    let Sizes { hidden_size: width, intermediate_size: inner, out_hidden_size: out, .. } = sizes;
    check_size("the tower's projection_intermediate_size", widest, 1, 1 << 16)?;
    check_positive("the tower's rms_norm_eps", epsilon, 1.0)?;
    check_positive("the tower's swiglu_limit", swiglu_limit, 1e9)?;
    let curve = Curve { limit: swiglu_limit, ..Curve::SILU };

    let mut stream = w.embed(false)?;
    for block in (0..sizes.depth).map(|index| format!("blocks.{index}")) {
        let x = w.b.norm(&mut stream, &w.name(&format!("{block}.norm1")), epsilon);
        w.attend(&stream, x, &block, Some(epsilon))?;
        let x = w.b.norm(&mut stream, &w.name(&format!("{block}.norm2")), epsilon);
        let hidden = swiglu(&mut w, x, &format!("{block}.mlp"), inner, curve, true)?;
        let down = w.plain(&format!("{block}.mlp.down_proj"), width, inner)?;
        w.b.add_biased(&stream, hidden, &down);
    }
    let (x, patches) = (w.b.norm(&mut stream, &w.name("post_layernorm"), epsilon), MERGED * MERGED);
    let mut inputs = padded(patches * width);
    if !w.has_channels_last("downsample", width) {
        inputs.iter_mut().flatten().for_each(|at| *at = *at % width * patches + *at / width);
    }
    let (downsample, projection) = (w.matrix(&["downsample"], padded(out), inputs)?, w.plain("merger.proj", out, out)?);
    let joined = w.b.join_rows(x, patches);
    let merged = w.b.bent(joined, &downsample, out, Bend::None);
    let projected = w.b.linear(merged, &projection, out);
    let x = w.b.layer_norm(projected, &w.name("merger.post_projection_norm"), MERGER_EPSILON, Role::Plain);
    let x = w.b.bend(x, Bend::Gelu);
    let (hidden, down) =
        (swiglu(&mut w, x, "merger", widest, curve, false)?, w.plain("merger.down_proj", out, widest)?);
    let rows = w.b.linear(hidden, &down, out);
    w.b.read_out(rows);

    let block = MERGED * sizes.patch_size;
    let [least_area, most_area] = [(processor.min_image_tokens, 16), (processor.max_image_tokens, 8000)]
        .map(|(tokens, usual)| tokens.unwrap_or(usual).saturating_mul(block * block));
    Ok(Tower {
        framing: Framing { block, least_area, most_area, pads: true },
        markers: [settings.image_start_token_id, settings.image_token_id, settings.image_end_token_id],
        axes: Vec::new(),
        patch: sizes.patch_size,
        mean: processor.image_mean.unwrap_or(MEAN),
        deviation: processor.image_std.unwrap_or(DEVIATION),
        positions: None,
        program: w.b.finish(rows),
        arrangements: w.arrangements,
    })
}

/// Up to its down projection.
fn swiglu(w: &mut Wiring, x: BufferId, mlp: &str, inner: usize, curve: Curve, is_biased: bool) -> Result<BufferId> {
    let (gates, parts) = (padded(inner), ["gate_proj", "up_proj"].map(|part| format!("{mlp}.{part}")));
    let both = Places::from_iter(gates.iter().copied().chain(gates.iter().map(|at| at.map(|at| inner + at))));
    let (module, width) = (w.matrix(&[&parts[0], &parts[1]], both, padded(w.b.width(x)))?, gates.len());
    let both = if is_biased { w.b.biased(x, &module, 2 * width) } else { w.b.linear(x, &module, 2 * width) };
    let [gate, up] = [0, width].map(|offset| View { offset, width, ..both });
    Ok(w.b.glu(gate, up, curve))
}
