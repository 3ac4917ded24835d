//! A job's updates as a message. The whole message is what its events add up to, so one type makes both.

use serde_json::{Value, json};

use crate::chat::{Piece, parsed_arguments};
use crate::engine::Finish;
use crate::server::error::ApiError;
use crate::server::generation::{Generation, Outcome, Update, random_id};
use crate::server::sse::{Events, Translator};

pub struct Reply {
    message: Value,
    blocks: Vec<Block>,
    /// Whether the last block may still grow.
    open: bool,
}

struct Block {
    kind: Kind,
    /// For a call, its arguments.
    text: String,
    /// Whether a call was written to its end.
    ended: bool,
}

#[derive(PartialEq)]
enum Kind {
    Thinking,
    Text,
    Call { id: String, name: String },
}

impl Reply {
    pub fn new(generation: &Generation) -> Self {
        let message = json!({
            "id": format!("msg_{}", generation.id),
            "type": "message",
            "role": "assistant",
            "model": generation.model,
            "content": [],
            "stop_reason": null,
            "stop_sequence": null,
            "usage": usage(generation.prompt_tokens(), 0, 0, 0),
        });
        Self { message, blocks: Vec::new(), open: false }
    }

    pub fn into_json(mut self) -> Value {
        self.message["content"] = self.blocks.iter().map(Block::to_json).collect();
        self.message
    }

    fn begin(&mut self, kind: Kind, events: &mut Events) {
        self.close(events);
        let block = Block { kind, text: String::new(), ended: false };
        send(events, "content_block_start", json!({"index": self.blocks.len(), "content_block": block.to_json()}));
        self.blocks.push(block);
        self.open = true;
    }

    fn write(&mut self, kind: Kind, more: &str, events: &mut Events) {
        if !(self.open && self.blocks.last().is_some_and(|block| block.kind == kind)) {
            self.begin(kind, events);
        }
        self.extend(more, events);
    }

    fn extend(&mut self, more: &str, events: &mut Events) {
        let Some(block) = self.blocks.last_mut() else { return };
        block.text += more;
        let delta = match block.kind {
            Kind::Thinking => json!({"type": "thinking_delta", "thinking": more}),
            Kind::Text => json!({"type": "text_delta", "text": more}),
            Kind::Call { .. } => json!({"type": "input_json_delta", "partial_json": more}),
        };
        send(events, "content_block_delta", json!({"index": self.blocks.len() - 1, "delta": delta}));
    }

    fn close(&mut self, events: &mut Events) {
        if !std::mem::take(&mut self.open) {
            return;
        }
        let index = self.blocks.len() - 1;
        if self.blocks[index].kind == Kind::Thinking {
            let delta = json!({"type": "signature_delta", "signature": ""});
            send(events, "content_block_delta", json!({"index": index, "delta": delta}));
        }
        send(events, "content_block_stop", json!({"index": index}));
    }

    fn conclude(&mut self, outcome: Outcome, events: &mut Events) {
        self.close(events);
        let Outcome { finish, stop, prompt_tokens, cached_tokens, completion_tokens, reasoning_tokens, .. } = outcome;
        let reason = match finish {
            Finish::Length => "max_tokens",
            Finish::Stop if stop.is_some() => "stop_sequence",
            Finish::Stop if self.blocks.iter().any(|block| matches!(block.kind, Kind::Call { .. })) => "tool_use",
            Finish::Stop => "end_turn",
        };
        let usage = usage(prompt_tokens, cached_tokens, completion_tokens, reasoning_tokens);
        let delta = json!({"stop_reason": reason, "stop_sequence": stop});
        send(events, "message_delta", json!({"delta": delta, "usage": usage, "tensorfold": outcome.report}));
        send(events, "message_stop", json!({}));
        self.message["stop_reason"] = reason.into();
        self.message["stop_sequence"] = stop.into();
        self.message["usage"] = usage;
        self.message["tensorfold"] = outcome.report;
    }
}

impl Translator for Reply {
    fn open(&mut self, events: &mut Events) {
        send(events, "message_start", json!({"message": self.message}));
    }

    fn update(&mut self, update: Update, events: &mut Events) {
        match update {
            Update::Piece(Piece::Reasoning(more)) => self.write(Kind::Thinking, &more, events),
            Update::Piece(Piece::Text(more)) => self.write(Kind::Text, &more, events),
            Update::Piece(Piece::CallStart(name)) => {
                self.begin(Kind::Call { id: format!("toolu_{}", random_id()), name }, events);
            }
            Update::Piece(Piece::Arguments(more)) => self.extend(&more, events),
            Update::Piece(Piece::CallEnd) => {
                self.blocks.last_mut().into_iter().for_each(|call| call.ended = true);
                self.close(events);
            }
            Update::Scores(_) | Update::Drafted(_) => {}
            Update::Done(outcome) => self.conclude(outcome, events),
        }
    }

    fn keep_alive(&mut self, events: &mut Events) {
        send(events, "ping", json!({}));
    }

    fn fail(&mut self, error: ApiError, events: &mut Events) {
        events.named("error", &error.to_anthropic());
    }
}

impl Block {
    fn to_json(&self) -> Value {
        match &self.kind {
            Kind::Thinking => json!({"type": "thinking", "thinking": self.text, "signature": ""}),
            Kind::Text => json!({"type": "text", "text": self.text}),
            Kind::Call { id, name } => {
                // Arguments that were cut short give no input at all, since a part of them could pass for the whole.
                let input = if self.ended { parsed_arguments(&self.text) } else { json!({}) };
                json!({"type": "tool_use", "id": id, "name": name, "input": input})
            }
        }
    }
}

fn send(events: &mut Events, kind: &str, mut event: Value) {
    event["type"] = kind.into();
    events.named(kind, &event);
}

/// Clients add the three input counts up, so a cached token is in one of them only.
pub(super) fn usage(prompt: usize, cached: usize, output: usize, thinking: usize) -> Value {
    json!({
        "input_tokens": prompt - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": output,
        "output_tokens_details": {"thinking_tokens": thinking},
    })
}
