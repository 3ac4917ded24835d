//! What goes down to the engine, and what comes back up.

use std::time::Duration;

use super::{Limits, Shown};
use crate::sampling::{Constraint, Logprobs, Penalties, Sampling, Scoring};

pub struct Request {
    /// At least one token, and fewer than the context.
    pub prompt: Vec<u32>,
    /// In order, and each after a token of the prompt and before another.
    pub images: Vec<Shown>,
    pub turns: Turns,
    /// False computes the whole prompt, and keeps none of it.
    pub cache: bool,
    /// At least 1. The engine lowers it to the room left in the context.
    pub max_tokens: usize,
    pub sampling: Sampling,
    /// False decodes one token a round.
    pub draft: bool,
    pub constraint: Box<dyn Constraint>,
    pub penalties: Penalties,
    pub scoring: Option<Scoring>,
    pub priority: Priority,
}

/// Where a prompt's messages end, which is where later prompts are likely to part from it.
#[derive(Clone, Debug, Default)]
pub struct Turns {
    /// The lengths of those prefixes, in order.
    pub ends: Vec<usize>,
    /// Whether the last message is the user's own, and not a tool's result. Once the user speaks again, some templates
    /// rewrite everything since.
    pub user_spoke_last: bool,
}

/// It decides when a reply comes, and never what it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    #[default]
    Foreground,
    /// Queues behind foreground requests, gets prompt rows after them, and is paused when they need its room.
    Background,
}

impl Request {
    pub(super) fn validate(&self, Limits { context, vocabulary }: Limits) -> Result<(), Refusal> {
        let prompt = self.prompt.len();
        if prompt == 0 {
            return Err(Refusal::EmptyPrompt);
        }
        if prompt >= context {
            return Err(Refusal::TooLong { prompt, context });
        }
        let Penalties { presence, frequency, repetition, ref bias } = self.penalties;
        let (top, named) = self.scoring.as_ref().map_or((0, &[][..]), |scoring| (scoring.top, &scoring.tokens));
        let mut ids = self.prompt.iter().chain(named).chain(bias.iter().map(|(token, _)| token));
        if let Some(&token) = ids.find(|&&token| token as usize >= vocabulary) {
            return Err(Refusal::UnknownToken { token, vocabulary });
        }
        let mut numbers = [presence, frequency, repetition].into_iter().chain(bias.iter().map(|&(_, bias)| bias));
        if !numbers.all(f32::is_finite) || repetition <= 0.0 {
            return Err(Refusal::BadPenalty);
        }
        if top > Scoring::MOST_TOP || named.len() > Scoring::MOST_NAMED {
            return Err(Refusal::TooManyScores);
        }
        Ok(())
    }
}

/// Any number of `Tokens`, then one `Done` or `Failed`.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// What one round committed. The token that finished the constraint is included.
    Tokens {
        tokens: Vec<u32>,
        /// One for each token if the request has a `scoring`, and else none.
        logprobs: Vec<Logprobs>,
        /// How many of the first tokens were drafts.
        accepted: usize,
    },
    Done(Summary),
    Failed(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The constraint ended the reply.
    Stop,
    Length,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Summary {
    pub finish: Finish,
    pub counts: Counts,
    /// The tokens of the prompt that came from the prefix cache.
    pub cached: usize,
    /// From submission to the first pass.
    pub queued: Duration,
    /// From the first pass to the first token.
    pub prefill: Duration,
    /// From the first token to the last.
    pub decode: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Passes that gave the reply a token, the prompt's last included.
    pub rounds: u64,
    /// Draft rows checked.
    pub drafted: u64,
    /// Drafts that became part of the reply.
    pub accepted: u64,
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, more: Self) {
        self.rounds += more.rounds;
        self.drafted += more.drafted;
        self.accepted += more.accepted;
    }
}

/// Why a request was not taken.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the prompt is empty")]
    EmptyPrompt,
    #[error(
        "This server's maximum context length is {context} tokens. The prompt has {prompt}, which leaves no room for a reply."
    )]
    TooLong { prompt: usize, context: usize },
    #[error("token id {token} is outside the vocabulary of {vocabulary}")]
    UnknownToken { token: u32, vocabulary: usize },
    #[error("penalties and biases must be finite, and a repetition penalty must be above zero")]
    BadPenalty,
    #[error(
        "log probabilities are given for at most {} top tokens and {} named ones",
        Scoring::MOST_TOP,
        Scoring::MOST_NAMED
    )]
    TooManyScores,
    #[error("the server is busy: {0} requests are waiting")]
    Busy(usize),
    #[error("the engine has stopped: {0}")]
    Stopped(String),
}

/// A snapshot for `/health` and `/metrics`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Status {
    pub running: usize,
    pub waiting: usize,
    /// Submitted, and not yet seen by the engine's thread.
    pub arriving: usize,
    /// Requests that have ended, in any way.
    pub requests: u64,
    /// Those among them whose reader went away.
    pub cancellations: u64,
    /// How often a running request has had to give up its room and wait again.
    pub pauses: u64,
    pub pages_in_use: usize,
    /// Those that only the prefix cache holds, and its snapshots.
    pub pages_cached: usize,
    pub snapshots: usize,
    pub pages: usize,
    pub prompt_tokens: u64,
    /// Of the prompts of requests that finished, those that came from the prefix cache.
    pub cached_tokens: u64,
    /// And all of those prompts' tokens.
    pub finished_prompt_tokens: u64,
    pub completion_tokens: u64,
    pub counts: Counts,
    pub prefill: Duration,
    pub decode: Duration,
    /// Why the engine stopped, if it did.
    pub fault: Option<String>,
}

impl Status {
    /// Requests that were taken and are not running, even if they came during the round at hand.
    pub fn queued(&self) -> usize {
        self.waiting + self.arriving
    }
}
