//! The bounds on a config's values. The upper ones are far past any real model; they keep a damaged config from
//! overflowing a size.

use anyhow::{Result, bail, ensure};

use crate::program::Experts;

pub fn check_size(name: &str, value: usize, multiple: usize, most: usize) -> Result<()> {
    ensure!((1..=most).contains(&value), "{name} is {value}, outside 1 to {most}");
    ensure!(value.is_multiple_of(multiple), "{name} is {value}, which is not a multiple of {multiple}");
    Ok(())
}

pub fn check_power_of_two(name: &str, value: usize, least: usize, most: usize) -> Result<()> {
    let is_fit = value.is_power_of_two() && (least..=most).contains(&value);
    ensure!(is_fit, "{name} is {value}, which is not a power of two from {least} to {most}");
    Ok(())
}

pub fn check_positive(name: &str, value: f32, most: f32) -> Result<()> {
    ensure!(value > 0.0 && value < most, "{name} is {value}, outside 0 to {most}");
    Ok(())
}

/// The sizes that every family has.
pub fn check_outline(vocabulary: usize, width: usize, positions: usize) -> Result<()> {
    check_size("vocab_size", vocabulary, 1, 1 << 22)?;
    check_size("hidden_size", width, 32, 1 << 17)?;
    check_size("max_position_embeddings", positions, 1, 1 << 24)
}

/// How many there are and how many a row chooses, each with its name, and their `moe_intermediate_size`.
pub fn check_experts(count: (&str, usize), chosen: (&str, usize), inner: usize) -> Result<()> {
    check_size(count.0, count.1, 1, Experts::MOST)?;
    check_size(chosen.0, chosen.1, 1, Experts::MOST_CHOSEN.min(count.1))?;
    check_size("moe_intermediate_size", inner, 32, 1 << 16)
}

/// For each layer, whether its type is one of `others`, and not the `plain` one.
pub fn layer_kinds(name: &str, types: &[String], layers: usize, plain: &str, others: &[&str]) -> Result<Vec<bool>> {
    ensure!(types.len() == layers, "{name} has {} entries, but num_hidden_layers is {layers}", types.len());
    if let Some(other) = types.iter().find(|&kind| kind != plain && !others.contains(&kind.as_str())) {
        bail!("{name} has {other:?}, which is not supported");
    }
    Ok(types.iter().map(|kind| kind != plain).collect())
}
