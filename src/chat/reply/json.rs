//! Calls written as JSON: `{"name": NAME, "arguments": {…}}`, in a tag or bare.
//!
//! The arguments pass through as the model writes them. A tagged call in any other shape is held, and read whole.

use serde_json::Value;

use super::answer::{self, Opening, Progress};
use super::cursor::{Alternative, Cursor, Look, Miss};
use super::{CALL_END, Callable, Event, Sink};

/// Room for the longest name of a tool, with every character escaped.
const MAX_NAME_BYTES: usize = 2048;

#[derive(Clone, Copy)]
pub enum Body {
    Arguments(Nesting),
    /// What is left of the object around the arguments.
    Rest(Nesting),
    Tail,
    /// The markup began at `from`, and its object at `object`.
    Unannounced {
        from: usize,
        object: usize,
        nesting: Nesting,
    },
}

/// Finds where an object ends.
#[derive(Clone, Copy, Default)]
pub struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

/// The head of a call, just `inside` the tag at `tag`. Some models put a list of calls there.
pub fn opening(tools: &[Callable], tag: Cursor, inside: Cursor) -> Look<Opening> {
    let object = inside.optional_word("[")?.blanks();
    head(tools, object).otherwise(|| {
        object.literal("{")?;
        let body = Body::Unannounced { from: tag.at, object: object.at, nesting: Nesting::default() };
        Ok(Opening { tool: None, body: answer::Body::Json(body), at: object.at })
    })
}

pub fn bare_opening(tools: &[Callable], cursor: Cursor) -> Look<Opening> {
    head(tools, cursor.optional_word("<|python_tag|>")?)
}

fn head(tools: &[Callable], cursor: Cursor) -> Look<Opening> {
    let cursor = cursor.word("{")?;
    let typed = || cursor.word("\"type\"")?.word(":")?.word("\"function\"")?.word(",");
    let (name, cursor) = string(typed().otherwise(|| Ok(cursor))?.word("\"name\"")?.word(":")?.blanks())?;
    let tool = tools.iter().position(|tool| tool.name == name).ok_or(Miss::No)?;
    let cursor = cursor.word(",")?;
    let arguments = cursor.word("\"arguments\"").otherwise(|| cursor.word("\"parameters\""))?.word(":")?.blanks();
    arguments.literal("{")?;
    Ok(Opening { tool: Some(tool), body: answer::Body::Json(Body::Arguments(Nesting::default())), at: arguments.at })
}

fn string(start: Cursor) -> Look<(String, Cursor)> {
    let (mut cursor, mut nesting) = (start.literal("\"")?, Nesting { in_string: true, ..Nesting::default() });
    while nesting.in_string && cursor.at - start.at <= MAX_NAME_BYTES {
        nesting.take(cursor.next()?.0);
    }
    Ok((serde_json::from_str(&start.text[start.at..cursor.at]).map_err(|_| Miss::No)?, cursor))
}

impl Body {
    pub fn step(&mut self, tools: &[Callable], cursor: &mut Cursor, out: Sink) -> Look<Progress> {
        let from = cursor.at;
        match self {
            Self::Arguments(nesting) => {
                let quoted = nesting.in_string && !nesting.escaped;
                let goes_on = nesting.advance(cursor)?;
                // Models leave line ends and tabs unescaped, which can mean only one thing and which no client parses.
                out(match cursor.text.as_bytes()[from..cursor.at] {
                    [control @ ..0x20] if quoted => Event::Respelled(format!("\\u{control:04x}")),
                    _ => Event::Json(from..cursor.at),
                });
                if !goes_on {
                    *self = Self::Rest(Nesting { depth: 1, ..Nesting::default() });
                }
            }
            Self::Rest(nesting) => {
                if !nesting.advance(cursor)? {
                    *self = Self::Tail;
                }
            }
            Self::Tail => {
                let stray_comma = cursor.word(",").and_then(|after| after.word(CALL_END));
                *cursor = stray_comma.otherwise(|| cursor.optional_word("]")?.optional_word(CALL_END))?;
                return Ok(Progress::Closed);
            }
            Self::Unannounced { from, object, nesting } => {
                if !nesting.advance(cursor)? {
                    let Some((tool, arguments)) = whole_call(tools, &cursor.text[*object..cursor.at]) else {
                        return Ok(Progress::NotACall { from: *from, plain_until: *object });
                    };
                    out(Event::Call(tool));
                    out(Event::Respelled(arguments));
                    *self = Self::Tail;
                }
            }
        }
        Ok(Progress::Inside)
    }
}

fn whole_call(tools: &[Callable], text: &str) -> Option<(usize, String)> {
    let call: Value = serde_json::from_str(text).ok()?;
    let tool = tools.iter().position(|tool| call["name"] == *tool.name)?;
    let arguments = match call.get("arguments").or(call.get("parameters")) {
        None | Some(Value::Null) => "{}".into(),
        Some(Value::String(encoded)) => encoded.clone(),
        Some(arguments) => arguments.to_string(),
    };
    Some((tool, arguments))
}

impl Nesting {
    /// Moves over one character, and says whether the object goes on. A tag or the reply's end breaks it off.
    fn advance(&mut self, cursor: &mut Cursor) -> Look<bool> {
        let mut after = *cursor;
        match after.next() {
            Ok(('<', _)) if !self.in_string => Ok(false),
            Ok((character, _)) => {
                *cursor = after;
                self.take(character);
                Ok(self.depth > 0)
            }
            Err(miss) => Err(miss).otherwise(|| Ok(false)),
        }
    }

    pub fn in_string(self) -> bool {
        self.in_string
    }

    pub fn take(&mut self, character: char) {
        match character {
            _ if self.escaped => self.escaped = false,
            '"' => self.in_string = !self.in_string,
            _ if self.in_string => self.escaped = character == '\\',
            '{' | '[' => self.depth += 1,
            '}' | ']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}
