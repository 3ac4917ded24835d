//! From a request's fields to its job.

use std::sync::Arc;

use serde_json::Value;

use super::choice::Style;
use super::thinking::Thinking;
use super::tools::Offer;
use super::{Route, format, messages};
use crate::chat::{Conversation, Opening, Prompt};
use crate::sampling::Scoring;
use crate::server::error::ApiError;
use crate::server::fields::Fields;
use crate::server::job::{self, Job, MAX_REPLIES};
use crate::server::unsupported;

/// Each with its neutral values.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("audio", &[]),
    ("modalities", &[r#"["text"]"#]),
    ("moderation", &[]),
    ("suffix", &[r#""""#]),
    ("web_search_options", &[]),
];
const NOT_IN_CHAT: &[(&str, &[&str])] = &[("best_of", &["1"]), ("echo", &["false"])];
const NOT_IN_COMPLETIONS: &[(&str, &[&str])] = &[
    ("tools", &["[]"]),
    ("tool_choice", &[r#""auto""#, r#""none""#]),
    ("functions", &["[]"]),
    ("function_call", &[r#""auto""#, r#""none""#]),
    ("top_logprobs", &["0"]),
    ("reasoning_effort", &[]),
    ("thinking_budget", &["0"]),
];

pub struct Asked {
    /// With the first prompt.
    pub job: Job,
    pub more_prompts: Vec<Prompt>,
    /// How many replies each prompt gets.
    pub candidates: usize,
    pub style: Arc<Style>,
    pub delivery: Delivery,
}

#[derive(Clone, Copy)]
pub enum Delivery {
    /// With the likeliest `keep` of each prompt's candidates.
    Whole { keep: usize },
    /// Usage goes on the last finish chunk, unless the client asks for it in a chunk of its own.
    Streamed { usage_chunk: bool },
}

pub fn parse(route: Route, mut fields: Fields) -> Result<Asked, ApiError> {
    let fields = &mut fields;
    unsupported::refuse(fields, UNSUPPORTED)?;
    unsupported::refuse(fields, if route == Route::Chat { NOT_IN_CHAT } else { NOT_IN_COMPLETIONS })?;
    let (mut job, style, more_prompts) = match route {
        Route::Chat => chat(fields).map(|(job, style)| (job, style, Vec::new()))?,
        Route::Completion => completion(fields)?,
    };
    job.max_tokens = fields.count("max_tokens")?.or(fields.count("max_completion_tokens")?);
    job.rules.stops = job::stops(fields, "stop")?;
    if let Some((field, format)) = format::parse(fields)? {
        (job.format_field, job.rules.format) = (field, Some(format));
    }

    let keep = fields.integer_in("n", 1..=MAX_REPLIES)?.unwrap_or(1);
    let candidates = fields.integer_in("best_of", keep..=MAX_REPLIES)?.unwrap_or(keep);
    if (1 + more_prompts.len()) * candidates > MAX_REPLIES {
        return Err(fields.error("prompt", &format!("asks for more than the limit of {MAX_REPLIES} replies in all")));
    }
    let usage_chunk = fields.object_or_empty("stream_options")?.boolean("include_usage")?.unwrap_or(false);
    let delivery = match fields.boolean("stream")? {
        Some(true) if candidates > keep => return Err(fields.error("best_of", "cannot be streamed")),
        Some(true) => Delivery::Streamed { usage_chunk },
        _ => Delivery::Whole { keep },
    };
    if candidates > keep {
        job.scoring.get_or_insert_default();
    }
    Ok(Asked { job, more_prompts, candidates, style: Arc::new(style), delivery })
}

/// A job with the prompt that chat completions would make of these fields.
pub fn chat_job(fields: &mut Fields) -> Result<Job, ApiError> {
    Ok(chat(fields)?.0)
}

fn chat(fields: &mut Fields) -> Result<(Job, Style), ApiError> {
    let Offer { tools, choice, parallel, calls } = Offer::parse(fields)?;
    let Thinking { on, effort, budget } = Thinking::parse(fields)?;
    let conversation = Conversation {
        messages: messages::parse(fields)?,
        tools,
        thinking: on,
        effort,
        opening: opening(fields)?,
        ..Conversation::default()
    };
    let mut job = Job::parse(Prompt::Conversation(conversation), fields)?;
    (job.rules.choice, job.rules.parallel) = (choice, parallel);
    job.rules.thinking_budget = job.rules.thinking_budget.or(budget);

    let logprobs = fields.boolean("logprobs")?.unwrap_or(false);
    let top = fields.integer_in("top_logprobs", 0..=Scoring::MOST_TOP)?.unwrap_or(0);
    if top > 0 && !logprobs {
        return Err(fields.error("top_logprobs", "needs `logprobs` to be true"));
    }
    job.scoring = logprobs.then(|| Scoring { top, ..Scoring::default() });
    Ok((job, Style::Chat { logprobs, calls }))
}

fn opening(fields: &mut Fields) -> Result<Opening, ApiError> {
    match (fields.boolean("continue_final_message")?, fields.boolean("add_generation_prompt")?) {
        (Some(true), Some(true)) => Err(fields.error("continue_final_message", "excludes `add_generation_prompt`")),
        (Some(true), _) => Ok(Opening::Continue),
        (_, Some(false)) => Ok(Opening::Nothing),
        _ => Ok(Opening::NewTurn),
    }
}

/// The first prompt's job, and the other prompts.
fn completion(fields: &mut Fields) -> Result<(Job, Style, Vec<Prompt>), ApiError> {
    let mut prompts = prompts(fields)?;
    let mut job = Job::parse(prompts.remove(0), fields)?;
    // Clients that share their code with chat send `false`.
    if fields.peek("logprobs").is_some_and(|logprobs| *logprobs == false) {
        fields.take("logprobs");
    }
    job.scoring =
        fields.integer_in("logprobs", 0..=Scoring::MOST_TOP)?.map(|top| Scoring { top, ..Scoring::default() });
    let (echo, logprobs) = (fields.boolean("echo")?.unwrap_or(false), job.scoring.is_some());
    if echo && logprobs {
        return Err(ApiError::unsupported("echo", "with `logprobs` it would score the prompt, so leave one out"));
    }
    Ok((job, Style::Completion { logprobs, echo }, prompts))
}

/// At least one.
fn prompts(fields: &mut Fields) -> Result<Vec<Prompt>, ApiError> {
    let add_special_tokens = fields.boolean("add_special_tokens")?.unwrap_or(false);
    let batch = match fields.take("prompt").ok_or_else(|| fields.error("prompt", "is required"))? {
        Value::Array(batch) if batch.first().is_some_and(|first| first.is_string() || first.is_array()) => batch,
        one => vec![one],
    };
    let prompt = |prompt| match prompt {
        Value::String(text) => Some(Prompt::Text { text, add_special_tokens }),
        ids => serde_json::from_value(ids).ok().map(Prompt::Tokens),
    };
    let prompts: Option<_> = batch.into_iter().map(prompt).collect();
    prompts.ok_or_else(|| fields.error("prompt", "must be a string, a list of token ids, or a list of either"))
}
