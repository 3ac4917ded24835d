//! Turns keys and bare values into the JSON text of a call's arguments, as they are written.
//!
//! The tool's schema decides each value's type. Where it leaves a choice, markup that names a type decides. A value
//! that fits no declared type passes as its text.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::{Callable, Declared};
use crate::chat::schema::{Kind, kinds_of_property};

/// A value that may or may not be JSON is held up to this size. Then its start decides, so that it can stream.
const MAX_HELD_BYTES: usize = 1024;

#[derive(Default)]
pub struct Arguments {
    opened: bool,
    value: Option<Writing>,
    /// Whether the markup calls the value JSON, so that quotes around it are no part of it.
    may_be_quoted: bool,
}

enum Writing {
    /// It may have any of these kinds. With none declared, it is whatever it looks like.
    Held(Vec<Kind>, String),
    String,
    Json,
}

impl Arguments {
    pub fn key(&mut self, tool: &Callable, key: &str, declared: Declared) -> String {
        let before = if std::mem::replace(&mut self.opened, true) { ", " } else { "{" };
        let mut kinds = kinds_of_property(&tool.parameters, key);
        let held_to_json = tool.as_json.contains(key);
        self.may_be_quoted = declared == Declared::Json;
        // A null that the markup calls JSON cannot be meant as the word.
        kinds.extend((declared == Declared::Json && !kinds.is_empty()).then_some(Kind::Null));
        let (writing, quote) = match kinds[..] {
            _ if declared == Declared::String && (held_to_json || allows(&kinds, Kind::String)) => {
                (Writing::String, "\"")
            }
            _ if held_to_json => (Writing::Json, ""),
            [Kind::String] => (Writing::String, "\""),
            _ => (Writing::Held(kinds, String::new()), ""),
        };
        self.value = Some(writing);
        format!("{before}{}: {quote}", Value::from(key))
    }

    /// `character` is one character of the value.
    pub fn value(&mut self, character: &str) -> String {
        match &mut self.value {
            Some(Writing::String) => escaped(character),
            Some(Writing::Json) | None => character.into(),
            Some(Writing::Held(kinds, held)) => {
                held.push_str(character);
                let quoted = self.may_be_quoted && held.trim_start().starts_with('"');
                let (writing, text) = if !quoted && !may_be_typed(kinds, held.trim()) {
                    (Writing::String, format!("\"{}", escaped(held)))
                } else if held.len() < MAX_HELD_BYTES {
                    return String::new();
                } else if (quoted || held.trim_start().starts_with(['{', '['])) && opens_json(held) {
                    (Writing::Json, std::mem::take(held))
                } else {
                    (Writing::String, format!("\"{}", escaped(held)))
                };
                self.value = Some(writing);
                text
            }
        }
    }

    pub fn value_end(&mut self) -> String {
        match self.value.take() {
            Some(Writing::String) => "\"".into(),
            Some(Writing::Json) | None => String::new(),
            Some(Writing::Held(_, held)) if self.may_be_quoted && serde_json::from_str::<String>(&held).is_ok() => held,
            Some(Writing::Held(kinds, held)) => {
                typed(&kinds, held.trim()).unwrap_or_else(|| Value::from(held).to_string())
            }
        }
    }

    /// What closes the object. One that stops inside a value is not made to look whole.
    pub fn end(self) -> String {
        match self.value {
            Some(Writing::Held(_, held)) => held,
            Some(_) => String::new(),
            None => if self.opened { "}" } else { "{}" }.into(),
        }
    }
}

/// As it stands inside a JSON string.
pub fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}

/// JSON's spelling of Python's three constants. Any other text stays as it is.
pub fn from_python(text: &str) -> &str {
    match text {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        _ => text,
    }
}

fn allows(kinds: &[Kind], kind: Kind) -> bool {
    kinds.is_empty() || kinds.contains(&kind) || (kind == Kind::Integer && kinds.contains(&Kind::Number))
}

/// Whether a value that starts so could still be something other than a string.
fn may_be_typed(kinds: &[Kind], start: &str) -> bool {
    let opens = |word: &&str| word.get(..start.len()).is_some_and(|head| head.eq_ignore_ascii_case(start));
    match start.chars().next() {
        None => true,
        Some('{') => allows(kinds, Kind::Object),
        Some('[') => allows(kinds, Kind::Array),
        Some('-' | '0'..='9') => allows(kinds, Kind::Integer),
        Some(_) => ["true", "false", "null", "none"].iter().any(opens),
    }
}

fn opens_json(text: &str) -> bool {
    // A number that is cut after its sign or point is an error of syntax, not a short input.
    let text = text.trim_end_matches(['-', '+', '.', 'e', 'E']);
    serde_json::from_str::<IgnoredAny>(text).err().is_none_or(|error| error.is_eof())
}

/// The value as JSON, if it is of an allowed kind other than a string. Python's spellings need a declared kind.
fn typed(kinds: &[Kind], text: &str) -> Option<String> {
    let json = if kinds.is_empty() { text } else { from_python(text) };
    let kind = Kind::of(&serde_json::from_str(json).ok()?);
    (kind != Kind::String && allows(kinds, kind)).then(|| json.into())
}
