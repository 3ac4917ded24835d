//! Reading a reply: whole characters, reasoning, text, stop strings and tool calls.
//!
//! One [`Parser`] serves both ends. The engine's copy decides where the reply ends, and the server's feeds a
//! [`Reader`], which makes [`Piece`]s of its events. Both take one token at a time, so rounds cannot change the result.
//!
//! The reply's text only grows, and everything else that a parser knows is a small `Copy` value that points into it.
//! Going back after a draft therefore costs nothing, however long the reply or an argument is.
//!
//! A call syntax is one module with an `opening` and a `Body`, and an arm in [`answer`]. It reports arguments either
//! as JSON text, or as keys and bare values, which [`arguments`] types by the tool's schema.

mod answer;
mod arguments;
mod cursor;
pub mod dsml;
pub mod gemma;
pub mod glm;
mod inline;
mod json;
mod parser;
mod reader;
pub mod xml;

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use serde_json::Value;

use cursor::{Cursor, Look, Miss};
pub use parser::{Mark, Parser};
pub use reader::{Piece, Reader};

use super::vocabulary::Vocabulary;

pub const CALL: &str = "<tool_call>";
pub const CALL_END: &str = "</tool_call>";
pub const MAX_KEY_BYTES: usize = 256;

/// How a model sets its reasoning apart.
#[derive(Clone, Copy)]
pub struct ThinkTags {
    pub open: &'static str,
    /// Ordinary text after `open`, which names the block.
    pub label: &'static str,
    pub close: &'static str,
    /// What the model writes between `close` and its answer.
    pub gap: &'static str,
}

impl ThinkTags {
    pub const THINK: Self = Self { open: "<think>", label: "", close: "</think>", gap: "\n\n" };
    pub const CHANNEL: Self = Self { open: "<|channel>", label: "thought", close: "<channel|>", gap: "" };
}

/// How a model writes a tool call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    /// `<tool_call>{"name": …, "arguments": {…}}</tool_call>`
    Json,
    /// `{"name": …, "parameters": {…}}` as the whole answer.
    BareJson,
    /// `<tool_call><function=…><parameter=…>…</parameter></function></tool_call>`
    Xml,
    /// `<|tool_call>call:…{…:<|"|>…<|"|>}<tool_call|>`
    Gemma,
    /// `<tool_call>…<arg_key>…</arg_key><arg_value>…</arg_value></tool_call>`
    Glm,
    /// `<｜DSML｜invoke name="…"><｜DSML｜parameter name="…" string="true">…`, with all calls in one block.
    Dsml,
}

/// The tags of an argument, in a syntax that writes strings bare.
#[derive(Clone, Copy)]
pub struct ArgumentTags {
    pub key: &'static str,
    pub key_end: &'static str,
    pub value_end: &'static str,
}

impl ArgumentTags {
    /// The next key, which is on one line, and the place after its tags.
    fn key(self, cursor: Cursor) -> Look<(Range<usize>, Cursor)> {
        let mut cursor = cursor.word(self.key)?;
        let from = cursor.at;
        while cursor.at - from <= MAX_KEY_BYTES {
            match cursor.literal(self.key_end) {
                Err(Miss::No) if cursor.next()?.0 != '\n' => {}
                after => return after.map(|after| (from..cursor.at, after)),
            }
        }
        Err(Miss::No)
    }
}

/// What a call's own markup says that a value is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Declared {
    Nothing,
    String,
    Json,
}

/// Where the prompt leaves the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Reasoning,
    /// At the start of its turn, where it may open a think block itself.
    Undecided,
    Answer,
    /// In the middle of some text.
    Continuation,
}

/// What one request lets a reply hold.
pub struct Expected {
    pub vocabulary: Arc<Vocabulary>,
    pub end_tokens: Vec<u32>,
    pub start: Start,
    pub think_tags: ThinkTags,
    /// The opening and the closing tag, where each is a token. Then the same letters in other tokens are only text.
    pub think_token: Option<u32>,
    pub think_end_token: Option<u32>,
    /// The tokens of [`gemma::MARKERS`].
    pub call_markers: Vec<u32>,
    pub stops: Vec<String>,
    pub tools: Vec<Callable>,
    /// The model's own.
    pub syntax: Syntax,
    /// Whether a call without tags may open the answer.
    pub bare_calls: bool,
    pub calls_after_text: bool,
    pub parallel: bool,
    /// Whether a grammar holds the answer, so that its first token must be known for certain.
    pub bound: bool,
    /// Whether line ends between the reasoning and the answer belong to neither.
    pub skips_gap: bool,
}

pub struct Callable {
    pub name: String,
    pub parameters: Value,
    /// The keys whose values a grammar holds to JSON, in a syntax that would write a string bare.
    pub as_json: HashSet<String>,
}

/// A part of the reply that no later token can change. Ranges are in the reply's text.
#[derive(Clone, Debug)]
pub enum Event {
    Reasoning(Range<usize>),
    ReasoningEnd,
    Text(Range<usize>),
    /// The text so far ends with this stop string.
    Stop(usize),
    /// A call to this tool.
    Call(usize),
    /// Arguments as JSON text.
    Json(Range<usize>),
    /// Arguments as JSON text that the model spelled otherwise.
    Respelled(String),
    Key(Range<usize>, Declared),
    Value(Range<usize>),
    ValueEnd,
    CallEnd,
}

type Sink<'a> = &'a mut dyn FnMut(Event);
