//! A request in the engine, and the one stream of updates that every dialect translates from.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, stream};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::sync::watch;

use super::Served;
use super::error::ApiError;
use super::job::Order;
use super::record::{Ending, Record, Work};
use super::scores::Backlog;
pub use super::scores::Scored;
use crate::chat::{Piece, Reader};
use crate::engine::{Event, Events, Finish, Priority, Request, Summary};
use crate::sampling::{Logprobs, Sampling};

/// The reply's pieces, then one `Done`.
pub enum Update {
    Piece(Piece),
    /// For a job with `scoring`: the tokens that begin in the text that comes next.
    Scores(Vec<Scored>),
    /// For a job with `return_drafted`: whether the tokens behind the pieces that come next were drafts.
    Drafted(bool),
    Done(Outcome),
}

pub struct Outcome {
    pub finish: Finish,
    /// The stop string that ended the reply.
    pub stop: Option<String>,
    pub prompt_tokens: usize,
    /// The prompt's tokens that were not computed again.
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    pub reasoning_tokens: usize,
    /// For a job with `scoring`, those of every token.
    pub logprobs: Vec<Logprobs>,
    /// The reply's `tensorfold` block, the same in every dialect.
    pub report: Value,
}

/// All of a reply's updates together.
pub struct Whole {
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<Call>,
    pub scores: Vec<Scored>,
    pub outcome: Outcome,
}

pub struct Call {
    pub name: String,
    pub arguments: String,
}

/// Dropping it cancels the work, which is what a closed connection does.
pub struct Generation {
    pub id: String,
    pub model: String,
    served: Arc<Served>,
    record: Arc<Record>,
    events: Events,
    drained: watch::Receiver<bool>,
    reader: Reader,
    ready: VecDeque<Update>,
    prompt_tokens: usize,
    reply: Vec<u32>,
    logprobs: Vec<Logprobs>,
    backlog: Backlog,
    /// What the `tensorfold` block says of the request.
    report: Value,
    return_token_ids: bool,
    return_drafted: bool,
    first_token: Option<Duration>,
    ending: Ending,
}

impl Generation {
    pub(super) fn start(
        served: &Arc<Served>,
        order: &Order,
        choice: u64,
        record: Arc<Record>,
    ) -> Result<Self, ApiError> {
        let (constraint, reader) = order.plan.start();
        let sampling = Sampling { seed: order.sampling.seed.wrapping_add(choice), ..order.sampling };
        let events = served.engine.submit(Request {
            prompt: order.prompt.clone(),
            images: order.images.clone(),
            turns: order.turns.clone(),
            cache: order.cache,
            max_tokens: order.max_tokens,
            sampling,
            draft: order.draft,
            constraint,
            penalties: order.penalties.clone(),
            scoring: order.scoring.clone(),
            priority: order.priority,
        })?;
        let priority = if order.priority == Priority::Background { "background" } else { "foreground" };
        let mut report = json!({"seed": sampling.seed, "drafts": order.draft, "priority": priority});
        if order.return_token_ids && choice == 0 {
            report["prompt_token_ids"] = json!(order.prompt);
        }
        Ok(Self {
            id: record.id.clone(),
            model: order.model.clone(),
            served: served.clone(),
            record,
            events,
            drained: served.drained.subscribe(),
            reader,
            ready: VecDeque::new(),
            prompt_tokens: order.prompt.len(),
            reply: Vec::new(),
            logprobs: Vec::new(),
            backlog: Backlog::default(),
            report,
            return_token_ids: order.return_token_ids,
            return_drafted: order.return_drafted,
            first_token: None,
            ending: Ending::Cancelled,
        })
    }

    pub fn prompt_tokens(&self) -> usize {
        self.prompt_tokens
    }

    /// Ends after `Done` or an error.
    pub fn updates(self) -> impl Stream<Item = Result<Update, ApiError>> + Send + Unpin + 'static {
        Box::pin(stream::unfold(Some(self), |generation| async {
            let mut generation = generation?;
            let update = generation.next().await;
            let goes_on = !matches!(update, Ok(Update::Done(_)) | Err(_));
            Some((update, goes_on.then_some(generation)))
        }))
    }

    pub async fn whole(mut self) -> Result<Whole, ApiError> {
        let (mut reasoning, mut text, mut calls, mut scores) = (String::new(), String::new(), Vec::new(), Vec::new());
        loop {
            match self.next().await? {
                Update::Piece(Piece::Reasoning(more)) => reasoning += &more,
                Update::Piece(Piece::Text(more)) => text += &more,
                Update::Piece(Piece::CallStart(name)) => calls.push(Call { name, arguments: String::new() }),
                Update::Piece(Piece::Arguments(more)) => {
                    if let Some(call) = calls.last_mut() {
                        call.arguments += &more;
                    }
                }
                Update::Piece(Piece::CallEnd) | Update::Drafted(_) => {}
                Update::Scores(more) => scores.extend(more),
                Update::Done(outcome) => return Ok(Whole { reasoning, text, calls, scores, outcome }),
            }
        }
    }

    async fn next(&mut self) -> Result<Update, ApiError> {
        loop {
            if let Some(update) = self.ready.pop_front() {
                return Ok(update);
            }
            let event = tokio::select! {
                biased;
                _ = self.drained.wait_for(|&drained| drained) => {
                    let error = ApiError::unavailable("server_stopping", "the server is stopping");
                    self.ending = Ending::Failed(error.message().into());
                    return Err(error);
                }
                event = self.events.recv() => event,
            };
            match event.unwrap_or_else(|| Event::Failed("the engine has stopped".into())) {
                Event::Tokens { tokens, mut logprobs, accepted } if self.return_drafted => {
                    let ((drafts, own), later) =
                        (tokens.split_at(accepted), logprobs.split_off(accepted.min(logprobs.len())));
                    for (drafted, tokens, logprobs) in [(true, drafts, logprobs), (false, own, later)] {
                        if !tokens.is_empty() {
                            self.ready.push_back(Update::Drafted(drafted));
                            self.read(tokens, logprobs);
                        }
                    }
                }
                Event::Tokens { tokens, logprobs, .. } => self.read(&tokens, logprobs),
                Event::Done(summary) => {
                    let held = self.reader.finish(summary.finish == Finish::Length);
                    self.deliver(held);
                    let outcome = self.conclude(summary);
                    self.ready.push_back(Update::Done(outcome));
                }
                Event::Failed(reason) => {
                    let error = ApiError::internal(format!("generation failed: {reason}"));
                    self.ending = Ending::Failed(reason);
                    return Err(error);
                }
            }
        }
    }

    fn read(&mut self, tokens: &[u32], logprobs: Vec<Logprobs>) {
        self.first_token.get_or_insert_with(|| self.record.arrived.elapsed());
        self.reply.extend(tokens);
        if logprobs.is_empty() {
            let pieces = self.reader.read(tokens);
            return self.deliver(pieces);
        }
        for (&token, logprobs) in tokens.iter().zip(logprobs) {
            let reasoned = self.reader.reasoning_tokens();
            let pieces = self.reader.read(&[token]);
            if self.reader.reasoning_tokens() > reasoned {
                self.backlog.clear();
            } else if !self.reader.ended() || self.reader.matched_stop().is_some() {
                self.backlog.push(Scored::new(&self.served.chat, token, &logprobs));
            }
            self.logprobs.push(logprobs);
            self.deliver(pieces);
        }
    }

    fn deliver(&mut self, pieces: Vec<Piece>) {
        for piece in pieces {
            match &piece {
                Piece::Text(text) => {
                    let scores = Some(self.backlog.release(text)).filter(|scores| !scores.is_empty());
                    self.ready.extend(scores.map(Update::Scores));
                }
                _ => self.backlog.clear(),
            }
            self.ready.push_back(Update::Piece(piece));
        }
    }

    fn conclude(&mut self, summary: Summary) -> Outcome {
        let Summary { finish, counts, cached, queued, prefill, decode } = summary;
        let after_first = self.reply.len().saturating_sub(1) as f64;
        let rate = if decode.is_zero() { 0.0 } else { after_first / decode.as_secs_f64() };
        let first_token = self.first_token.unwrap_or_default();
        self.served.metrics.time(first_token, decode, self.record.arrived.elapsed());
        self.ending = Ending::Finished(format!(
            "{}; {cached} cached; first token in {:.2} s, then {rate:.1} tok/s; {} of {} drafts accepted",
            if finish == Finish::Stop { "stopped" } else { "reached its limit" },
            first_token.as_secs_f64(),
            counts.accepted,
            counts.drafted
        ));

        let mut report = self.report.take();
        report["token_sha"] = token_sha(&self.reply).into();
        for (name, count) in [("rounds", counts.rounds), ("drafted", counts.drafted), ("accepted", counts.accepted)] {
            report[name] = count.into();
        }
        report["cached"] = cached.into();
        let times = [queued, prefill, decode, first_token];
        for (name, time) in ["queued_s", "prefill_s", "decode_s", "time_to_first_token"].into_iter().zip(times) {
            report[name] = time.as_secs_f64().into();
        }
        report["tokens_per_second"] = rate.into();
        if self.return_token_ids {
            report["token_ids"] = json!(self.reply);
        }
        Outcome {
            finish,
            stop: self.reader.matched_stop().map(str::to_owned),
            prompt_tokens: self.prompt_tokens,
            cached_tokens: cached,
            completion_tokens: self.reply.len(),
            reasoning_tokens: self.reader.reasoning_tokens(),
            logprobs: std::mem::take(&mut self.logprobs),
            report,
        }
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        self.record.add(Work {
            prompt_tokens: self.prompt_tokens,
            reply_tokens: self.reply.len(),
            ending: std::mem::replace(&mut self.ending, Ending::Cancelled),
        });
    }
}

/// 24 hex digits that nobody can guess, since an id is all it takes to read a stored reply.
pub fn random_id() -> String {
    let mut bytes = [0; 12];
    getrandom::fill(&mut bytes).expect("the system gives random bytes, or no hash map could have been made");
    hex(&bytes)
}

/// The first 12 hex digits of the SHA-256 of the ids, written in decimal and joined by commas.
pub fn token_sha(tokens: &[u32]) -> String {
    let ids: Vec<_> = tokens.iter().map(u32::to_string).collect();
    hex(&Sha256::digest(ids.join(","))[..6])
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
