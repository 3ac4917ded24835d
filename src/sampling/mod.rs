//! The keyed draw, as the definition that device samplers must equal, and the [`Constraint`] interface.
//!
//! A token is the argmax of `logit / temperature + noise`, and the noise is a hash of the seed, the position and the
//! token id. No generator has state, so a position draws the same token whenever and wherever it is computed. A
//! row's [`Steering`] changes its logits first, by penalties and then a mask.

mod constraint;
mod draw;
mod logprobs;
pub mod math;
mod noise;
mod penalties;

use std::borrow::Cow;
use std::sync::Arc;

pub use constraint::{Constraint, Flow, Mask};
pub use draw::{Candidate, NotFinite, RANKED, draw, rank};
pub use logprobs::{Logprobs, Scoring, score};
pub use noise::{Noise, mix, seed_from_prompt};
pub use penalties::{Penalties, Tally};

/// Goes up with any change to the draw, the noise, `exp` or `ln`.
pub const VERSION: u32 = 1;

/// How one request draws its tokens.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Sampling {
    /// Zero or less is greedy, which ignores every other field.
    pub temperature: f32,
    /// Zero is off.
    pub top_k: u32,
    /// Off outside (0, 1).
    pub top_p: f32,
    /// Zero is off.
    pub min_p: f32,
    pub seed: u64,
}

impl Sampling {
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0 };

    pub fn is_greedy(&self) -> bool {
        self.temperature <= 0.0
    }

    /// What logits are divided by.
    pub fn divisor(&self) -> f32 {
        self.temperature.max(1e-6)
    }

    /// Top-p in units of 2⁻²⁴, if it is on.
    pub fn nucleus(&self) -> Option<u64> {
        (self.top_p > 0.0 && self.top_p < 1.0).then(|| (self.top_p * (1 << 24) as f32).ceil() as u64)
    }

    /// How far below the best scaled logit min-p cuts: a negative number, or minus infinity if it is off.
    pub fn floor(&self) -> f32 {
        if self.min_p >= f32::MIN_POSITIVE { math::ln(self.min_p) } else { f32::NEG_INFINITY }
    }
}

/// Sampling settings from one source: a request, the flags or a checkpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Preferences {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
}

impl Preferences {
    /// Fills what is unset here from `fallback`.
    pub fn or(self, fallback: Self) -> Self {
        Self {
            temperature: self.temperature.or(fallback.temperature),
            top_k: self.top_k.or(fallback.top_k),
            top_p: self.top_p.or(fallback.top_p),
            min_p: self.min_p.or(fallback.min_p),
        }
    }

    /// Whatever is still unset is off.
    pub fn with_seed(self, seed: u64) -> Sampling {
        let off = Sampling::GREEDY;
        Sampling {
            temperature: self.temperature.unwrap_or(off.temperature),
            top_k: self.top_k.unwrap_or(off.top_k),
            top_p: self.top_p.unwrap_or(off.top_p),
            min_p: self.min_p.unwrap_or(off.min_p),
            seed,
        }
    }
}

/// What one row's draw takes beside its [`Sampling`].
#[derive(Clone, Debug, Default)]
pub struct Steering {
    pub mask: Option<Mask>,
    pub tally: Option<Arc<Tally>>,
    /// The tokens that the row sees and the tally has not counted: its own path through a tree of drafts.
    pub drafts: Vec<u32>,
    pub scoring: Option<Arc<Scoring>>,
}

impl Steering {
    /// The logits that the row draws from.
    #[inline(always)]
    pub fn apply<'a>(&self, logits: &'a [f32]) -> Cow<'a, [f32]> {
        let mut steered = Cow::Borrowed(logits);
        if let Some(tally) = &self.tally {
            tally.apply(&self.drafts, logits, steered.to_mut());
        }
        if let Some(mask) = &self.mask {
            mask.apply(steered.to_mut());
        }
        steered
    }
}
