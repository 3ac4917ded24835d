//! Gemma's calls: `<|tool_call>call:NAME{n:2,s:<|"|>text<|"|>}<tool_call|>`, respelled as JSON while they are written.
//!
//! Keys are bare and nothing is escaped. The markers count only as tokens, so a string can hold any text. Models drift
//! into the spellings of JSON and Python, which are read too. From where nothing fits, the rest passes as written.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::answer::{self, Opening, Progress};
use super::arguments::{escaped, from_python};
use super::cursor::{Alternative, Cursor, Look, Miss};
use super::{Callable, Event, MAX_KEY_BYTES, Sink};

pub const CALL: &str = "<|tool_call>";
pub const CALL_END: &str = "<tool_call|>";
pub const QUOTE: &str = "<|\"|>";
pub const MARKERS: [&str; 3] = [CALL, CALL_END, QUOTE];
pub const RESULT_END: &str = "<tool_response|>";

/// Room for every digit of the largest float.
const MAX_SCALAR_BYTES: usize = 512;

#[derive(Clone, Copy)]
pub struct Body {
    place: Place,
    depth: u32,
    /// A bit for each open bracket, the innermost lowest, which is set for a list.
    lists: u64,
}

#[derive(Clone, Copy)]
enum Place {
    Value,
    /// Before an entry of a list or an object, or its closing bracket.
    Entry {
        first: bool,
    },
    String {
        quote: Quote,
        is_key: bool,
    },
    /// After a quoted key.
    Colon,
    Tail,
    Broken,
}

#[derive(Clone, Copy)]
enum Quote {
    Marker,
    /// JSON's or Python's, inside which a backslash escapes.
    Plain(&'static str),
    Missing,
}

/// Some JSON text, and the end of what it stands for.
type Respelled<'a> = Look<(String, Cursor<'a>)>;

/// The head of a call, from its marker.
pub fn opening(tools: &[Callable], cursor: Cursor) -> Look<Opening> {
    let name = cursor.blanks().marker(CALL)?.word("call:")?;
    answer::first_named(tools, name, |_, after| {
        after.word("{")?;
        Ok((answer::Body::Gemma(Body { place: Place::Value, depth: 0, lists: 0 }), after.at))
    })
}

impl Body {
    pub fn step(&mut self, cursor: &mut Cursor, out: Sink) -> Look<Progress> {
        let here = *cursor;
        let respelled = match self.place {
            Place::Value => self.value(here.blanks()),
            Place::Entry { first } => self.entry(here, first),
            Place::String { quote, is_key } => self.string(here, quote, is_key),
            Place::Colon => here.word(":").and_then(|after| self.go(Place::Value, ": ", after)),
            Place::Tail => {
                *cursor = here.optional_word("}")?.blanks().marker(CALL_END).otherwise(|| Ok(here))?;
                return Ok(Progress::Closed);
            }
            Place::Broken => return pass_on(cursor, out),
        };
        match respelled {
            Ok((json, after)) => {
                out(Event::Respelled(json));
                *cursor = after;
            }
            Err(Miss::No) => self.place = Place::Broken,
            Err(Miss::NotYet) => return Err(Miss::NotYet),
        }
        Ok(Progress::Inside)
    }

    fn go<'a>(&mut self, place: Place, json: impl Into<String>, after: Cursor<'a>) -> Respelled<'a> {
        self.place = place;
        Ok((json.into(), after))
    }

    fn value<'a>(&mut self, cursor: Cursor<'a>) -> Respelled<'a> {
        let text = |quote| Place::String { quote, is_key: false };
        (opening_quote(cursor).and_then(|(quote, after)| self.go(text(quote), "\"", after)))
            .otherwise(|| cursor.literal("{").and_then(|after| self.open("{", after)))
            .otherwise(|| cursor.literal("[").and_then(|after| self.open("[", after)))
            .otherwise(|| scalar(cursor).and_then(|(json, after)| self.go(Place::Entry { first: false }, json, after)))
            .otherwise(|| match end_of_value(cursor) {
                Err(Miss::No) if self.depth < u64::BITS => self.go(text(Quote::Missing), "\"", cursor),
                verdict => verdict.and(Err(Miss::No)),
            })
    }

    fn open<'a>(&mut self, bracket: &str, after: Cursor<'a>) -> Respelled<'a> {
        if self.depth == u64::BITS {
            return Err(Miss::No);
        }
        (self.depth, self.lists) = (self.depth + 1, self.lists << 1 | u64::from(bracket == "["));
        self.go(Place::Entry { first: true }, bracket, after)
    }

    /// Commas may be missing or left over, and the call's end closes what is open.
    fn entry<'a>(&mut self, cursor: Cursor<'a>, first: bool) -> Respelled<'a> {
        let (cursor, in_list) = (cursor.optional_word(",")?.blanks(), self.lists & 1 == 1);
        let bracket = if in_list { "]" } else { "}" };
        let closing = cursor.literal(bracket).otherwise(|| cursor.marker(CALL_END).map(|_| cursor));
        let closed = closing.and_then(|after| {
            (self.depth, self.lists) = (self.depth - 1, self.lists >> 1);
            self.go(if self.depth == 0 { Place::Tail } else { Place::Entry { first: false } }, bracket, after)
        });
        closed.otherwise(|| {
            let (json, after) = if in_list { self.value(cursor) } else { self.key(cursor) }?;
            Ok((if first { json } else { format!(", {json}") }, after))
        })
    }

    fn key<'a>(&mut self, cursor: Cursor<'a>) -> Respelled<'a> {
        let quoted = opening_quote(cursor);
        quoted.and_then(|(quote, after)| self.go(Place::String { quote, is_key: true }, "\"", after)).otherwise(|| {
            let (key, after) = bare_key(cursor)?;
            self.go(Place::Value, format!("{}: ", Value::from(key.trim_ascii())), after)
        })
    }

    fn string<'a>(&mut self, mut cursor: Cursor<'a>, quote: Quote, is_key: bool) -> Respelled<'a> {
        let closing = cursor.marker(QUOTE).otherwise(|| match quote {
            Quote::Marker => Err(Miss::No),
            Quote::Plain(quote) => cursor.literal(quote),
            Quote::Missing => end_of_value(cursor),
        });
        let next = if is_key { Place::Colon } else { Place::Entry { first: false } };
        closing.and_then(|after| self.go(next, "\"", after)).otherwise(|| {
            let (character, range) = cursor.next()?;
            match (quote, character) {
                (Quote::Plain(_), '\\') => escape(cursor),
                _ => Ok((escaped(&cursor.text[range]), cursor)),
            }
        })
    }
}

fn opening_quote(cursor: Cursor<'_>) -> Look<(Quote, Cursor<'_>)> {
    let plain = |quote| cursor.literal(quote).map(|after| (Quote::Plain(quote), after));
    cursor.marker(QUOTE).map(|after| (Quote::Marker, after)).otherwise(|| plain("\"")).otherwise(|| plain("'"))
}

/// What follows a backslash. One that escapes nothing stands for itself.
fn escape(cursor: Cursor<'_>) -> Respelled<'_> {
    let mut after = cursor;
    Ok(match after.next()?.0 {
        '\'' => ("'".into(), after),
        known @ ('"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't') => (format!("\\{known}"), after),
        'u' if has_hex_digits(after).otherwise(|| Ok(false))? => ("\\u".into(), after),
        _ => (escaped("\\"), cursor),
    })
}

fn has_hex_digits(mut cursor: Cursor<'_>) -> Look<bool> {
    (0..4).try_fold(true, |all, _| Ok(all && cursor.next()?.0.is_ascii_hexdigit()))
}

/// A number, a boolean or null.
fn scalar(cursor: Cursor<'_>) -> Respelled<'_> {
    let after = cursor.run(MAX_SCALAR_BYTES, |byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte));
    end_of_value(after)?;
    let json = from_python(&cursor.text[cursor.at..after.at]);
    serde_json::from_str::<IgnoredAny>(json).map(|_| (json.into(), after)).map_err(|_| Miss::No)
}

/// Stays where it is, if a value without quotes ends there.
fn end_of_value(cursor: Cursor<'_>) -> Look<Cursor<'_>> {
    let next = cursor.blanks();
    let punctuation = next.literal(",").otherwise(|| next.literal("}")).otherwise(|| next.literal("]"));
    punctuation.otherwise(|| next.marker(CALL_END)).otherwise(|| cursor.end()).map(|_| cursor)
}

/// A key may hold colons, so it ends at the first that a proper value follows, and failing that at the first of all.
fn bare_key(start: Cursor<'_>) -> Look<(&str, Cursor<'_>)> {
    let (mut cursor, mut at_first_colon) = (start, None);
    while cursor.at - start.at <= MAX_KEY_BYTES && !cursor.at_marker() {
        let key = &start.text[start.at..cursor.at];
        let character = match cursor.next() {
            Err(Miss::No) => break,
            next => next?.0,
        };
        match (character, at_first_colon) {
            (':', _) | ('=', None) => match proper_value(cursor.blanks()) {
                Err(Miss::No) => at_first_colon = at_first_colon.or((character == ':').then_some((key, cursor))),
                verdict => return verdict.map(|()| (key, cursor)),
            },
            // A value without quotes is likelier than a key with both.
            (',' | '}' | '\n', Some(_)) => break,
            _ => {}
        }
    }
    at_first_colon.ok_or(Miss::No)
}

fn proper_value(cursor: Cursor) -> Look<()> {
    let bracket = cursor.literal("{").otherwise(|| cursor.literal("["));
    bracket.map(drop).otherwise(|| opening_quote(cursor).map(drop)).otherwise(|| scalar(cursor).map(drop))
}

/// The client gets the rest of a broken call, up to its end, the next call or the end of the reply.
fn pass_on(cursor: &mut Cursor, out: Sink) -> Look<Progress> {
    let here = *cursor;
    match here.marker(CALL_END).otherwise(|| here.marker(CALL).map(|_| here)) {
        Err(Miss::No) => answer::next_in_call(cursor, |_, range| out(Event::Json(range))),
        after => {
            *cursor = after?;
            Ok(Progress::Closed)
        }
    }
}
