//! Puts a request's choices together, in one reply or in a stream of chunks.

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::future::try_join_all;
use futures_util::{TryStreamExt, stream};
use serde_json::{Value, json};

use super::Route;
use super::choice::Choice;
use crate::server::error::ApiError;
use crate::server::generation::{Generation, Outcome, Update};
use crate::server::sse::{self, Events, Translator};
use crate::server::{Served, unix_time};

pub struct Reply {
    route: Route,
    /// The fields that a reply and all its chunks share.
    envelope: Value,
    /// Each prompt's candidates in turn.
    choices: Vec<Choice>,
    candidates: usize,
    usage: Usage,
}

/// A prompt counts once, however many replies it gets.
#[derive(Default)]
struct Usage {
    prompt: usize,
    cached: usize,
    completion: usize,
    reasoning: usize,
}

struct Chunks {
    reply: Reply,
    /// The choices that have not finished.
    open: Vec<usize>,
    usage_chunk: bool,
}

impl Reply {
    pub fn new(route: Route, served: &Served, first: &Generation, choices: Vec<Choice>, candidates: usize) -> Self {
        let (prefix, object) = match route {
            Route::Chat => ("chatcmpl", "chat.completion"),
            Route::Completion => ("cmpl", "text_completion"),
        };
        let envelope = json!({
            "id": format!("{prefix}-{}", first.id),
            "object": object,
            "created": unix_time(),
            "model": first.model,
            "system_fingerprint": served.fingerprint,
        });
        Self { route, envelope, choices, candidates, usage: Usage::default() }
    }

    pub async fn whole(mut self, generations: Vec<Generation>, keep: usize) -> Result<Response, ApiError> {
        let wholes = try_join_all(generations.into_iter().map(Generation::whole)).await?;
        wholes.iter().enumerate().for_each(|(at, whole)| self.count(at, &whole.outcome));
        let mut ranked: Vec<_> = self.choices.iter_mut().zip(&wholes).collect();
        if keep < self.candidates {
            for rivals in ranked.chunks_mut(self.candidates) {
                rivals.sort_by(|a, b| mean_logprob(&b.1.outcome).total_cmp(&mean_logprob(&a.1.outcome)));
            }
        }
        let (mut reply, mut entries) = (self.envelope, Vec::new());
        let kept = ranked.chunks_mut(self.candidates).flat_map(|rivals| &mut rivals[..keep]);
        for (index, (choice, whole)) in kept.enumerate() {
            let mut entry = indexed(index, choice.whole(whole));
            if index == 0 {
                add_report(&mut reply, &whole.outcome);
            }
            if wholes.len() > 1 {
                add_report(&mut entry, &whole.outcome);
            }
            entries.push(entry);
        }
        (reply["choices"], reply["usage"]) = (entries.into(), self.usage.to_json());
        Ok(Json(reply).into_response())
    }

    pub fn streamed(mut self, generations: Vec<Generation>, usage_chunk: bool) -> Response {
        if self.route == Route::Chat {
            self.envelope["object"] = "chat.completion.chunk".into();
        }
        let open = (0..generations.len()).collect();
        let each = generations.into_iter().enumerate();
        let updates = each.map(|(index, generation)| generation.updates().map_ok(move |update| (index, update)));
        sse::respond(stream::select_all(updates), Chunks { reply: self, open, usage_chunk })
    }

    fn count(&mut self, at: usize, outcome: &Outcome) {
        if at.is_multiple_of(self.candidates) {
            self.usage.prompt += outcome.prompt_tokens;
            self.usage.cached += outcome.cached_tokens;
        }
        self.usage.completion += outcome.completion_tokens;
        self.usage.reasoning += outcome.reasoning_tokens;
    }

    fn chunk(&self, entry: Option<(usize, Value)>) -> Value {
        let mut chunk = self.envelope.clone();
        chunk["choices"] = entry.map(|(index, entry)| indexed(index, entry)).into_iter().collect();
        chunk
    }
}

impl Translator<(usize, Update)> for Chunks {
    fn open(&mut self, events: &mut Events) {
        let openings = self.reply.choices.iter().enumerate().filter_map(|(at, choice)| Some((at, choice.opening()?)));
        openings.for_each(|opening| events.data(&self.reply.chunk(Some(opening))));
    }

    fn update(&mut self, (index, update): (usize, Update), events: &mut Events) {
        match update {
            Update::Scores(scores) => self.reply.choices[index].score(scores),
            Update::Drafted(drafted) => self.reply.choices[index].drafted = Some(drafted),
            Update::Piece(piece) => {
                if let Some(entry) = self.reply.choices[index].piece(piece) {
                    events.data(&self.reply.chunk(Some((index, entry))));
                }
            }
            Update::Done(outcome) => self.close(index, &outcome, events),
        }
    }

    fn keep_alive(&mut self, events: &mut Events) {
        events.data(&self.reply.chunk(self.open.first().map(|&index| (index, self.reply.choices[index].empty()))));
    }

    fn fail(&mut self, error: ApiError, events: &mut Events) {
        events.data(&error.to_openai());
        events.done();
    }
}

impl Chunks {
    fn close(&mut self, index: usize, outcome: &Outcome, events: &mut Events) {
        self.open.retain(|&open| open != index);
        self.reply.count(index, outcome);
        let mut chunk = self.reply.chunk(Some((index, self.reply.choices[index].closing(outcome))));
        add_report(&mut chunk, outcome);
        if !self.open.is_empty() {
            return events.data(&chunk);
        }
        if self.usage_chunk {
            events.data(&std::mem::replace(&mut chunk, self.reply.chunk(None)));
        }
        chunk["usage"] = self.reply.usage.to_json();
        events.data(&chunk);
        events.done();
    }
}

impl Usage {
    fn to_json(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
            "prompt_tokens_details": {"cached_tokens": self.cached},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning},
        })
    }
}

/// Gives an entry of `choices` the fields that each must have.
fn indexed(index: usize, mut entry: Value) -> Value {
    entry["index"] = index.into();
    for field in ["logprobs", "finish_reason"] {
        entry[field] = entry[field].take();
    }
    entry
}

fn add_report(to: &mut Value, outcome: &Outcome) {
    if let Some(stop) = &outcome.stop {
        to["stop_sequence"] = stop.as_str().into();
    }
    to["tensorfold"] = outcome.report.clone();
}

fn mean_logprob(outcome: &Outcome) -> f64 {
    outcome.logprobs.iter().map(|token| f64::from(token.chosen)).sum::<f64>() / outcome.logprobs.len() as f64
}
