//! The fields that choose how a reply is drawn and scheduled, which every dialect spells alike.

use serde_json::Value;

use crate::engine::Priority;
use crate::sampling::{Penalties, Preferences};
use crate::server::error::ApiError;
use crate::server::fields::{Fields, number};

/// Biases are applied at every token, so their cost is bounded.
const MAX_BIASES: usize = 1024;

#[derive(Clone, Default)]
pub struct Options {
    pub preferences: Preferences,
    pub seed: Option<u64>,
    pub penalties: Penalties,
    pub draft: Option<bool>,
    pub cache: Option<bool>,
    pub priority: Option<Priority>,
    pub return_token_ids: bool,
    pub return_drafted: bool,
}

impl Options {
    pub fn parse(fields: &mut Fields) -> Result<Self, ApiError> {
        Ok(Self {
            preferences: Preferences {
                temperature: fields.number("temperature")?,
                top_k: fields.integer("top_k")?.map(|k| k.clamp(0, u32::MAX.into()) as u32),
                top_p: fields.fraction("top_p")?,
                min_p: fields.fraction("min_p")?,
            },
            // The cast takes the seed modulo 2⁶⁴.
            seed: fields.integer("seed")?.map(|seed| seed as u64),
            penalties: Penalties {
                presence: fields.number_in("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
                frequency: fields.number_in("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
                repetition: fields.number_in("repetition_penalty", 0.01..=100.0)?.unwrap_or(1.0),
                bias: biases(fields)?,
            },
            draft: fields.boolean("draft")?,
            cache: fields.boolean("cache_prompt")?,
            priority: fields.take("priority").map(|priority| match priority == "background" {
                true => Priority::Background,
                false => Priority::Foreground,
            }),
            return_token_ids: fields.boolean("return_token_ids")?.unwrap_or(false),
            return_drafted: fields.boolean("return_drafted")?.unwrap_or(false),
        })
    }
}

fn biases(fields: &mut Fields) -> Result<Vec<(u32, f32)>, ApiError> {
    let bias = |(token, bias): (&String, &Value)| {
        Some((token.parse().ok()?, number(bias).filter(|bias| bias.abs() <= 100.0)? as f32))
    };
    let all = |value: Value| value.as_object().filter(|all| all.len() <= MAX_BIASES)?.iter().map(bias).collect();
    let rule = format!("must map at most {MAX_BIASES} token ids to numbers from -100 to 100");
    Ok(fields.take_as("logit_bias", &rule, all)?.unwrap_or_default())
}
