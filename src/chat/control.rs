//! Keeps users' text as text: control tokens come from the template and the model alone.
//!
//! Before rendering, each control token in a message is split by an invisible [`BREAK`], so neither the template nor
//! the tokenizer's search for added tokens sees it. The breaks are taken out again before the ordinary text between
//! control tokens is encoded. A conversation without control tokens thus takes exactly the usual path.

use std::collections::HashMap;

use serde_json::Value;
use tokenizers::{AddedToken, NormalizedString};

/// A Unicode noncharacter. In shielded text it only ever opens one of the pairs below.
const ESCAPE: &str = "\u{fdd0}";
const BREAK: &str = "\u{fdd0}\u{fdd1}";
const LITERAL_ESCAPE: &str = "\u{fdd0}\u{fdd2}";
/// Marks where a prompt is to be cut. No message can hold it.
pub const CUT: &str = "\u{fdd0}\u{fdd3}";
/// Opens the number of an image, which this ends. Likewise.
const IMAGE: &str = "\u{fdd0}\u{fdd4}";
const IMAGE_END: char = '\u{fdd4}';

/// Whether `character` may be part of a shield, and so must survive a template's filters as it is.
pub fn is_shield(character: char) -> bool {
    ('\u{fdd0}'..=IMAGE_END).contains(&character)
}

pub fn image_mark(number: usize) -> String {
    format!("{IMAGE}{number}{IMAGE_END}")
}

/// Puts `token` in place of each image's mark, and returns their numbers. A template may reorder or repeat messages.
pub fn place_images(text: &mut String, token: &str) -> Vec<usize> {
    let Some((first, rest)) = text.split_once(IMAGE) else { return Vec::new() };
    let (mut placed, mut numbers) = (first.to_owned(), Vec::new());
    for (number, after) in rest.split(IMAGE).filter_map(|piece| piece.split_once(IMAGE_END)) {
        numbers.extend(number.parse::<usize>());
        placed.extend([token, after]);
    }
    *text = placed;
    numbers
}

/// Prepares text whose control tokens are meant.
pub fn verbatim(text: &str) -> String {
    text.replace(ESCAPE, LITERAL_ESCAPE)
}

/// Restores a stretch of ordinary text.
pub fn unshield(text: &mut NormalizedString) -> tokenizers::Result<()> {
    if text.get().contains(ESCAPE) {
        text.replace(BREAK, "")?;
        text.replace(LITERAL_ESCAPE, ESCAPE)?;
    }
    Ok(())
}

pub struct ControlTokens {
    /// For what users and tools wrote.
    pub all: Shield,
    /// For what the model wrote. Its own markup, such as `</think>`, stays markup, and templates look for it.
    pub special: Shield,
}

impl ControlTokens {
    /// An added token is a control token if it is special, is spelled like one, or is a tag that the template writes.
    /// The rest, such as runs of spaces, are ordinary vocabulary.
    pub fn new<'a>(added: impl Iterator<Item = &'a AddedToken>, template: &str) -> Self {
        let (mut all, mut special) = (Shield::new(), Shield::new());
        for AddedToken { content, special: is_special, .. } in added {
            let in_template = content.starts_with(['<', '[', '｜']) && template.contains(content);
            // DeepSeek's tokens for turns are spelled so, and need not be marked as special.
            let is_special = *is_special || content.starts_with("<｜");
            if is_special || in_template || content.starts_with("<|") {
                all.add(content);
            }
            if is_special {
                special.add(content);
            }
        }
        Self { all, special }
    }
}

pub struct Shield {
    first_bytes: [bool; 256],
    /// Every prefix of a token, and whether it is a whole one.
    prefixes: HashMap<String, bool>,
}

impl Shield {
    fn new() -> Self {
        Self { first_bytes: [false; 256], prefixes: HashMap::new() }
    }

    pub fn add(&mut self, token: &str) {
        let Some(&first) = token.as_bytes().first() else { return };
        self.first_bytes[usize::from(first)] = true;
        for prefix in prefixes(token) {
            *self.prefixes.entry(prefix.to_owned()).or_default() |= prefix == token;
        }
    }

    pub fn text(&self, text: &str) -> String {
        let text = verbatim(text);
        let trimmed = text.trim_end();
        let mut shielded = String::with_capacity(text.len());
        let mut copied = 0;
        for (at, character) in trimmed.char_indices() {
            if self.first_bytes[usize::from(text.as_bytes()[at])] && self.opens(&trimmed[at..]) {
                let cut = at + character.len_utf8();
                shielded.extend([&text[copied..cut], BREAK]);
                copied = cut;
            }
        }
        shielded + &text[copied..]
    }

    /// Shields every string in `value`, keys included.
    pub fn json(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.json(item)).collect(),
            Value::Object(fields) => fields.iter().map(|(key, value)| (self.text(key), self.json(value))).collect(),
            other => other.clone(),
        }
    }

    /// Whether `rest` starts with a token, or is the start of one that the next message could complete.
    fn opens(&self, rest: &str) -> bool {
        prefixes(rest).map(|prefix| self.prefixes.get(prefix)).find(|known| *known != Some(&false)) != Some(None)
    }
}

fn prefixes(text: &str) -> impl Iterator<Item = &str> {
    text.char_indices().map(|(at, character)| &text[..at + character.len_utf8()])
}
