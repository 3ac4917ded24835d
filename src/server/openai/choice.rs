//! One entry of `choices`, whole or as the entries of a stream's chunks.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::tools::Calls;
use crate::chat::Piece;
use crate::engine::Finish;
use crate::server::generation::{Call, Outcome, Scored, Whole, random_id};
use crate::server::tools::CustomInput;

/// What a request asks of all its choices.
pub enum Style {
    Chat { logprobs: bool, calls: Calls },
    Completion { logprobs: bool, echo: bool },
}

pub struct Choice {
    style: Arc<Style>,
    /// What a completion's text starts with.
    echoed: String,
    /// Characters before the next scored token, the prompt's included.
    offset: usize,
    /// Those of the text that comes next.
    scores: Vec<Scored>,
    calls: usize,
    /// While the open call is to a custom tool.
    input: Option<CustomInput>,
    /// If the request asks: whether the text that comes next was drafted.
    pub drafted: Option<bool>,
}

impl Choice {
    pub fn new(style: Arc<Style>, prompt: &str) -> Self {
        let echoed = if matches!(*style, Style::Completion { echo: true, .. }) { prompt.into() } else { String::new() };
        Self { style, echoed, offset: prompt.chars().count(), scores: Vec::new(), calls: 0, input: None, drafted: None }
    }

    pub fn whole(&mut self, Whole { reasoning, text, calls, scores, outcome }: &Whole) -> Value {
        let mut entry = match *self.style {
            Style::Chat { .. } => json!({"message": self.message(reasoning, text, calls)}),
            Style::Completion { .. } => json!({"text": format!("{}{text}", self.echoed)}),
        };
        entry["logprobs"] = self.logprobs(scores);
        entry["finish_reason"] = self.finish_reason(outcome).into();
        entry
    }

    pub fn opening(&self) -> Option<Value> {
        match *self.style {
            Style::Chat { .. } => Some(json!({"delta": {"role": "assistant", "content": ""}})),
            Style::Completion { echo, .. } => echo.then(|| json!({"text": self.echoed})),
        }
    }

    /// An entry that adds nothing.
    pub fn empty(&self) -> Value {
        if matches!(*self.style, Style::Chat { .. }) { json!({"delta": {}}) } else { json!({"text": ""}) }
    }

    pub fn score(&mut self, scores: Vec<Scored>) {
        self.scores = scores;
    }

    pub fn piece(&mut self, piece: Piece) -> Option<Value> {
        let mut entry = self.entry(piece)?;
        if let Some(drafted) = self.drafted {
            entry["drafted"] = drafted.into();
        }
        Some(entry)
    }

    fn entry(&mut self, piece: Piece) -> Option<Value> {
        let delta = match piece {
            Piece::Text(text) => return Some(self.text(text)),
            Piece::Reasoning(text) => json!({"reasoning_content": text}),
            Piece::CallStart(name) => {
                let call = self.call(&name, "");
                self.call_delta(call)
            }
            Piece::Arguments(arguments) => {
                let more = match &mut self.input {
                    Some(input) => json!({"custom": {"input": input.read(&arguments)}}),
                    None => json!({"function": {"arguments": arguments}}),
                };
                self.call_delta(more)
            }
            Piece::CallEnd => return None,
        };
        Some(json!({"delta": delta}))
    }

    pub fn closing(&self, outcome: &Outcome) -> Value {
        let mut entry = self.empty();
        entry["finish_reason"] = self.finish_reason(outcome).into();
        entry
    }

    fn text(&mut self, text: String) -> Value {
        let scores = std::mem::take(&mut self.scores);
        match *self.style {
            Style::Chat { .. } => json!({"delta": {"content": text}, "logprobs": self.logprobs(&scores)}),
            Style::Completion { .. } => json!({"text": text, "logprobs": self.logprobs(&scores)}),
        }
    }

    fn message(&mut self, reasoning: &str, text: &str, calls: &[Call]) -> Value {
        let content = (calls.is_empty() || !text.is_empty()).then_some(text);
        let mut message = json!({"role": "assistant", "content": content});
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        let mut calls: Vec<_> = calls.iter().map(|call| self.call(&call.name, &call.arguments)).collect();
        match calls.first_mut() {
            Some(call) if self.is_legacy() => message["function_call"] = call["function"].take(),
            Some(_) => message["tool_calls"] = calls.into(),
            None => {}
        }
        message
    }

    /// Opens a call.
    fn call(&mut self, name: &str, arguments: &str) -> Value {
        let is_custom =
            matches!(&*self.style, Style::Chat { calls: Calls::Tools { custom }, .. } if custom.contains(name));
        (self.calls, self.input) = (self.calls + 1, is_custom.then(CustomInput::default));
        let id = format!("call_{}", random_id());
        match &mut self.input {
            Some(input) => {
                json!({"id": id, "type": "custom", "custom": {"name": name, "input": input.read(arguments)}})
            }
            None => json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}),
        }
    }

    fn call_delta(&self, mut call: Value) -> Value {
        call["index"] = self.calls.saturating_sub(1).into();
        if self.is_legacy() { json!({"function_call": call["function"]}) } else { json!({"tool_calls": [call]}) }
    }

    fn is_legacy(&self) -> bool {
        matches!(*self.style, Style::Chat { calls: Calls::Function, .. })
    }

    fn finish_reason(&self, outcome: &Outcome) -> &'static str {
        match outcome.finish {
            Finish::Length => "length",
            Finish::Stop if self.calls == 0 => "stop",
            Finish::Stop if self.is_legacy() => "function_call",
            Finish::Stop => "tool_calls",
        }
    }

    fn logprobs(&mut self, scores: &[Scored]) -> Value {
        match *self.style {
            Style::Chat { logprobs: true, .. } => {
                json!({"content": Value::from_iter(scores.iter().map(Scored::to_json)), "refusal": null})
            }
            Style::Completion { logprobs: true, .. } => json!({
                "tokens": Value::from_iter(scores.iter().map(|token| token.chosen.text())),
                "token_logprobs": Value::from_iter(scores.iter().map(|token| token.chosen.logprob)),
                "top_logprobs": Value::from_iter(scores.iter().map(by_text)),
                "text_offset": Value::from_iter(scores.iter().map(|token| self.advance(&token.chosen.bytes))),
            }),
            _ => Value::Null,
        }
    }

    /// Where a token starts, in characters.
    fn advance(&mut self, token: &[u8]) -> usize {
        let start = self.offset;
        self.offset += token.iter().filter(|&&byte| !matches!(byte, 0x80..0xc0)).count();
        start
    }
}

/// The likeliest tokens and the one that was drawn. Of two with one spelling, the likelier stays.
fn by_text(Scored { chosen, top }: &Scored) -> Map<String, Value> {
    let mut tokens = Map::new();
    for token in top.iter().chain([chosen]) {
        tokens.entry(token.text()).or_insert(token.logprob.into());
    }
    tokens
}
