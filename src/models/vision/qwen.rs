//! The tower of Qwen3.5 and its descendants.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::json;

use super::wiring::{Sizes, Wiring, padded};
use super::{Framing, MERGED, PositionTable, Tower};
use crate::checkpoint::{Config, ProcessorSettings};
use crate::models::Tensors;
use crate::program::{Axis, Bend, Role};

const EPSILON: f32 = 1e-6;

#[derive(Deserialize)]
struct Settings {
    vision_start_token_id: u32,
    image_token_id: u32,
    vision_end_token_id: u32,
    vision_config: Own,
    rope_parameters: Sections,
}

#[derive(Deserialize)]
struct Own {
    num_position_embeddings: usize,
}

#[derive(Deserialize)]
struct Sections {
    mrope_section: Option<[usize; 3]>,
}

pub fn build(config: &Config, processor: ProcessorSettings, tensors: Tensors) -> Result<Tower> {
    let mut w = Wiring::new(config, tensors)?;
    config.lift("vision_config").expect(&[("hidden_act", json!("gelu_pytorch_tanh"))])?;
    config.text().lift("rope_parameters").expect(&[("mrope_interleaved", json!(true))])?;
    let (settings, sizes): (Settings, _) = (config.text().parse()?, w.sizes);
    let Sizes { hidden_size: width, intermediate_size: inner, out_hidden_size: out, .. } = sizes;
    let side = settings.vision_config.num_position_embeddings.isqrt();
    ensure!((1..=1024).contains(&side), "num_position_embeddings is outside 1 to {}", 1 << 20);

    let stream = w.embed(true)?;
    let norm = |w: &mut Wiring, part: &str| {
        w.b.layer_norm(w.b.whole(stream.buffer()), &w.name(part), EPSILON, Role::Activation)
    };
    for block in (0..sizes.depth).map(|index| format!("blocks.{index}")) {
        let x = norm(&mut w, &format!("{block}.norm1"));
        w.attend(&stream, x, &block, None)?;
        let x = norm(&mut w, &format!("{block}.norm2"));
        let first = w.plain(&format!("{block}.mlp.linear_fc1"), inner, width)?;
        let second = w.plain(&format!("{block}.mlp.linear_fc2"), width, inner)?;
        let hidden = w.b.bent(x, &first, padded(inner).len(), Bend::TanhGelu);
        w.b.add_biased(&stream, hidden, &second);
    }
    let (x, merged) = (norm(&mut w, "merger.norm"), MERGED * MERGED * width);
    let (first, second) = (w.plain("merger.linear_fc1", merged, merged)?, w.plain("merger.linear_fc2", out, merged)?);
    let joined = w.b.join_rows(x, MERGED * MERGED);
    let hidden = w.b.bent(joined, &first, merged, Bend::Gelu);
    let rows = w.b.biased(hidden, &second, out);
    w.b.read_out(rows);

    let [_, down, across] = settings.rope_parameters.mrope_section.unwrap_or([11, 11, 10]);
    ensure!(down.max(across) <= 21, "mrope_section gives an axis {} pairs, and may give 21", down.max(across));
    let axes = (0..64).map(|pair| match (pair % 3, pair / 3) {
        (1, nth) if nth < down => Axis::Row,
        (2, nth) if nth < across => Axis::Column,
        _ => Axis::Time,
    });
    Ok(Tower {
        framing: Framing {
            block: MERGED * sizes.patch_size,
            least_area: processor.size.shortest_edge.unwrap_or(1 << 16),
            most_area: processor.size.longest_edge.unwrap_or(1 << 24),
            pads: false,
        },
        markers: [settings.vision_start_token_id, settings.image_token_id, settings.vision_end_token_id],
        axes: axes.collect(),
        patch: sizes.patch_size,
        mean: processor.image_mean.unwrap_or([0.5; _]),
        deviation: processor.image_std.unwrap_or([0.5; _]),
        positions: Some(PositionTable { tensor: w.name("pos_embed.weight"), side, width }),
        program: w.b.finish(rows),
        arrangements: w.arrangements,
    })
}
