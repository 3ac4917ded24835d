//! A job's updates as a response. The whole response is what its last event carries, so one type makes both.

use std::sync::Arc;

use serde_json::{Value, json};

use super::item::{Body, Event, Item};
use super::store::{ID_PREFIX, Store, StoredInput};
use super::toolbox::Toolbox;
use crate::chat::Piece;
use crate::engine::Finish;
use crate::server::error::ApiError;
use crate::server::generation::{Outcome, Scored, Update};
use crate::server::sse::{Events, Translator};
use crate::server::unix_time;

pub struct Reply {
    /// The response's id without its prefix.
    key: String,
    /// Its `output` has the finished items.
    response: Value,
    finished: usize,
    open: Option<Item>,
    /// Of the text that comes next.
    logprobs: Vec<Value>,
    toolbox: Toolbox,
    sequence_number: usize,
    storage: Option<(Arc<Store>, StoredInput)>,
}

impl Reply {
    pub fn new(
        key: &str,
        model: &str,
        mut settings: Value,
        toolbox: Toolbox,
        storage: Option<(Arc<Store>, StoredInput)>,
    ) -> Self {
        let mut response = json!({
            "id": format!("{ID_PREFIX}{key}"),
            "object": "response",
            "created_at": unix_time(),
            "completed_at": null,
            "model": model,
            "status": "in_progress",
            "error": null,
            "incomplete_details": null,
            "output": [],
            "usage": null,
        });
        for (name, value) in settings.as_object_mut().into_iter().flatten() {
            response[name] = value.take();
        }
        let (key, logprobs) = (key.to_owned(), Vec::new());
        Self { key, response, finished: 0, open: None, logprobs, toolbox, sequence_number: 0, storage }
    }

    pub fn into_json(self) -> Value {
        self.response
    }

    fn begin(&mut self, body: Body, events: &mut Events) {
        // A call that is still open never had its end.
        self.close(!matches!(self.body(), Some(Body::Call { .. })), events);
        let item = Item::new(&self.key, self.finished, body);
        self.send(item.announce(), events);
        self.open = Some(item);
    }

    fn body(&self) -> Option<&Body> {
        self.open.as_ref().map(|item| &item.body)
    }

    fn write(&mut self, body: Body, more: String, events: &mut Events) {
        if self.body().map(std::mem::discriminant) != Some(std::mem::discriminant(&body)) {
            self.begin(body, events);
        }
        self.extend(more, events);
    }

    fn extend(&mut self, more: String, events: &mut Events) {
        let logprobs = std::mem::take(&mut self.logprobs);
        let delta = self.open.as_mut().and_then(|item| item.extend(more, logprobs));
        self.send(delta, events);
    }

    fn close(&mut self, complete: bool, events: &mut Events) {
        let Some(item) = self.open.take() else { return };
        let (item, last) = item.finish(if complete { "completed" } else { "incomplete" });
        self.send(last, events);
        if let Value::Array(output) = &mut self.response["output"] {
            output.push(item);
        }
        self.finished += 1;
    }

    fn conclude(&mut self, outcome: Outcome, events: &mut Events) {
        let stopped = outcome.finish == Finish::Stop;
        self.close(stopped && !matches!(self.body(), Some(Body::Call { .. })), events);
        self.response["usage"] = json!({
            "input_tokens": outcome.prompt_tokens,
            "input_tokens_details": {"cached_tokens": outcome.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": outcome.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": outcome.reasoning_tokens},
            "total_tokens": outcome.prompt_tokens + outcome.completion_tokens,
        });
        self.response["tensorfold"] = outcome.report;
        if stopped {
            self.response["completed_at"] = unix_time().into();
            self.end("completed", events);
        } else {
            self.response["incomplete_details"] = json!({"reason": "max_output_tokens"});
            self.end("incomplete", events);
        }
    }

    /// The response is stored first, since a client may continue it the moment that it sees the event.
    fn end(&mut self, status: &'static str, events: &mut Events) {
        self.response["status"] = status.into();
        if let Some((store, input)) = self.storage.take() {
            store.put(&self.key, input, &self.response);
        }
        self.report(status, events);
    }

    fn report(&mut self, kind: &'static str, events: &mut Events) {
        self.send([(kind, json!({"response": self.response}))], events);
    }

    fn send(&mut self, new: impl IntoIterator<Item = Event>, events: &mut Events) {
        for (kind, mut event) in new {
            let kind = format!("response.{kind}");
            event["type"] = kind.as_str().into();
            event["sequence_number"] = self.sequence_number.into();
            self.sequence_number += 1;
            events.named(&kind, &event);
        }
    }
}

impl Translator for Reply {
    fn open(&mut self, events: &mut Events) {
        self.report("created", events);
        self.report("in_progress", events);
    }

    fn update(&mut self, update: Update, events: &mut Events) {
        match update {
            Update::Piece(Piece::Reasoning(more)) => self.write(Body::Reasoning, more, events),
            Update::Piece(Piece::Text(more)) => self.write(Body::Message, more, events),
            Update::Piece(Piece::CallStart(name)) => self.begin(Body::call(self.toolbox.declared(name)), events),
            Update::Piece(Piece::Arguments(more)) => self.extend(more, events),
            Update::Piece(Piece::CallEnd) => self.close(true, events),
            Update::Drafted(_) => {}
            Update::Scores(scores) => self.logprobs.extend(scores.iter().map(Scored::to_json)),
            Update::Done(outcome) => self.conclude(outcome, events),
        }
    }

    fn keep_alive(&mut self, events: &mut Events) {
        self.report("in_progress", events);
    }

    /// The open item gets no last events: Codex would run half a call.
    fn fail(&mut self, error: ApiError, events: &mut Events) {
        self.response["error"] = json!({"code": error.code().unwrap_or("server_error"), "message": error.message()});
        self.end("failed", events);
    }
}
