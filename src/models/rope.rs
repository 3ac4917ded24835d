//! Rotary frequencies from a config, in the spellings of transformers 4 and 5.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::program::Rope;

#[derive(Deserialize)]
pub struct RopeConfig {
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    rope_scaling: Option<RopeParameters>,
    rope_parameters: Option<RopeParameters>,
}

#[derive(Clone, Default, Deserialize)]
pub struct RopeParameters {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    legacy_type: Option<String>,
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
}

impl RopeConfig {
    /// The share of a head's dimensions that turn, if the config gives one.
    pub fn rotary_share(&self) -> Option<f64> {
        self.rope_parameters.as_ref().and_then(|nested| nested.partial_rotary_factor).or(self.partial_rotary_factor)
    }

    pub fn build(&self, dims: usize) -> Result<Rope> {
        let parameters = self.rope_scaling.clone().or_else(|| self.rope_parameters.clone()).unwrap_or_default();
        let nested_theta = parameters.rope_theta.or(self.rope_parameters.as_ref().and_then(|nested| nested.rope_theta));
        RopeParameters { rope_theta: nested_theta.or(self.rope_theta), ..parameters }.turning(dims)
    }
}

impl RopeParameters {
    /// For one kind of layer, in a config that has parameters for each.
    pub fn build(&self, head_dim: usize) -> Result<Rope> {
        if self.rope_type.as_deref() != Some("proportional") {
            return self.turning(head_dim);
        }
        // The frequencies and the pairs are those of the whole head, and only the fastest turn.
        let share = self.partial_rotary_factor.unwrap_or(1.0);
        ensure!((0.0..=1.0).contains(&share), "partial_rotary_factor is {share}, outside 0 to 1");
        let linear = Self { rope_type: Some("linear".into()), factor: self.factor.or(Some(1.0)), ..self.clone() };
        let mut rope = linear.turning(head_dim)?;
        rope.frequencies.truncate((share * head_dim as f64 / 2.0) as usize);
        Ok(rope)
    }

    /// Turns the first `dims` of a head.
    fn turning(&self, dims: usize) -> Result<Rope> {
        let (theta, pairs) = (self.rope_theta.unwrap_or(1e4), dims / 2);
        ensure!(theta >= 1.0, "rope_theta is {theta}, under 1");
        let plain = (0..pairs).map(|pair| libm::pow(theta, -(pair as f64) / pairs as f64));
        let frequencies = plain.map(|frequency| Ok(self.scale(frequency)? as f32));
        Ok(Rope::leading(frequencies.collect::<Result<_>>()?))
    }

    fn scale(&self, frequency: f64) -> Result<f64> {
        let positive = |value: Option<f64>, name: &str| {
            value.filter(|&value| value > 0.0).with_context(|| format!("the RoPE scaling needs a positive {name}"))
        };
        match self.rope_type.as_deref().or(self.legacy_type.as_deref()).unwrap_or("default") {
            "default" => Ok(frequency),
            "linear" => Ok(frequency / positive(self.factor, "factor")?),
            "llama3" => {
                let low = positive(self.low_freq_factor, "low_freq_factor")?;
                let high = positive(self.high_freq_factor, "high_freq_factor")?;
                let window = positive(self.original_max_position_embeddings, "original_max_position_embeddings")?;
                ensure!(high >= low, "high_freq_factor is under low_freq_factor");
                // Pairs that turn often within the original window stay, slow ones are stretched, and the rest blend.
                let turns = window * frequency / TAU;
                let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
                Ok(frequency * (kept + (1.0 - kept) / positive(self.factor, "factor")?))
            }
            other => bail!("RoPE scaling of type {other:?} is not supported; \"linear\" and \"llama3\" are"),
        }
    }
}

/// DeepSeek's scaling, which leaves magnitudes alone.
#[derive(Deserialize)]
pub struct Yarn {
    /// transformers writes both names.
    rope_type: Option<String>,
    #[serde(rename = "type")]
    legacy_type: Option<String>,
    factor: f64,
    original_max_position_embeddings: f64,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
}

impl Yarn {
    /// Pairs that turn often within the original window stay, slow ones are stretched, and those between blend.
    pub fn build(scaling: Option<&Self>, theta: f64, dims: usize) -> Result<Rope> {
        let mut rope = RopeParameters { rope_theta: Some(theta), ..RopeParameters::default() }.turning(dims)?;
        let Some(scaling) = scaling else { return Ok(rope) };
        let Self { factor, original_max_position_embeddings: window, beta_fast, beta_slow, .. } = scaling;
        let kind = scaling.rope_type.as_ref().or(scaling.legacy_type.as_ref()).context("rope_scaling has no type")?;
        ensure!(kind == "yarn", "RoPE scaling of type {kind:?} is not supported; \"yarn\" is");
        let pair_with = |turns: f64| dims as f64 * libm::log(window / (turns * TAU)) / (2.0 * libm::log(theta));
        let [low, high] = [pair_with(beta_fast.unwrap_or(32.0)).floor(), pair_with(beta_slow.unwrap_or(1.0)).ceil()];
        ensure!(
            *factor >= 1.0 && (high - low).is_finite() && low <= high,
            "rope_scaling describes no stretch of the window"
        );
        let (low, high) = (low.max(0.0), high.min(dims as f64 - 1.0));
        for (pair, frequency) in rope.frequencies.iter_mut().enumerate() {
            let stretched = ((pair as f64 - low) / (high - low).max(1e-3)).clamp(0.0, 1.0);
            *frequency = (f64::from(*frequency) * (1.0 - stretched + stretched / factor)) as f32;
        }
        Ok(rope)
    }
}
