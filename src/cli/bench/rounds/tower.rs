//! The time of a vision tower, from pixels on the host to rows on the host.

use std::io::Write;
use std::time::Instant;

use anyhow::Result;
use serde_json::json;

use crate::backend::Backend;
use crate::chat::images::{canvas, framed};
use crate::cli::bench::median;
use crate::cli::fetch::Described;
use crate::cli::vision::Sight;
use crate::program::{Encoder, Pixels};
use crate::sampling::mix;

const SIDE: usize = 1024;
const MOST_TOKENS: usize = 4096;
const RUNS: usize = 5;

pub fn run(backend: &dyn Backend, described: &Described, random: bool, json: bool) -> Result<()> {
    (!random).then(|| described.fetch_weights()).transpose()?;
    let sight = Sight::new(described, MOST_TOKENS, random)?;
    let (framing, rgb) = (sight.tower.framing, (0..3 * SIDE * SIDE).map(|at| mix(at as u64) as u8).collect());
    let pixels = framed(framing, Pixels { width: SIDE, height: SIDE, rgb }, canvas(framing, [SIDE; 2], MOST_TOKENS)?);
    let (mut tower, tokens) = (sight.load(backend)?, pixels.width * pixels.height / framing.block.pow(2));
    let times = (0..RUNS).map(|_| {
        let started = Instant::now();
        tower.encode(&pixels).map(|_| 1e3 * started.elapsed().as_secs_f64())
    });
    let (ms, device) = (median(times.collect::<Result<Vec<_>>>()?), backend.device());
    let line = match json {
        true => json!({"model": described.name, "device": device, "tokens": tokens, "median_ms": ms}).to_string(),
        false => format!("On {device}, an image of {SIDE} by {SIDE} becomes {tokens} tokens in {ms:.1} ms."),
    };
    Ok(writeln!(std::io::stdout(), "{line}")?)
}
