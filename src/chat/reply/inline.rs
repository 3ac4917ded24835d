//! Calls whose values stand between two tags with nothing around them, as [GLM's](super::glm) and
//! [DeepSeek's](super::dsml) do.
//!
//! Values are not escaped, so a closing tag counts only before markup that fits.

use std::ops::Range;

use super::answer::{self, Opening, Progress};
use super::cursor::{Alternative, Cursor, Look, Miss};
use super::json::Nesting;
use super::{ArgumentTags, Callable, Declared, Event, Sink};

/// What such syntaxes spell differently.
pub struct Markup {
    pub tags: ArgumentTags,
    /// Moves from the end of a key's tag to the start of its value.
    pub before_value: fn(Cursor) -> Look<(Declared, Cursor)>,
    pub call_end: &'static str,
    /// What follows the last call, if they stand in a block.
    pub block_end: Option<&'static str>,
}

#[derive(Clone, Copy)]
pub struct Body {
    markup: &'static Markup,
    place: Place,
}

#[derive(Clone, Copy)]
enum Place {
    BetweenValues,
    Value,
    /// In a value that a grammar holds to JSON, whose strings may hold any markup.
    Json(Nesting),
}

impl Markup {
    /// The call to the tool whose name stands at `name`. `after_name` moves on to its arguments.
    pub fn opening(
        &'static self,
        tools: &[Callable],
        name: Cursor,
        after_name: impl Fn(Cursor) -> Look<Cursor>,
    ) -> Look<Opening> {
        let body = |tool| answer::Body::Inline(tool, Body { markup: self, place: Place::BetweenValues });
        answer::first_named(tools, name, |tool, after| Ok((body(tool), after_name(after)?.at)))
    }

    fn key<'a>(&self, cursor: Cursor<'a>) -> Look<(Range<usize>, Declared, Cursor<'a>)> {
        let (key, after) = self.tags.key(cursor)?;
        (self.before_value)(after).map(|(declared, value)| (key, declared, value))
    }

    fn after_call<'a>(&self, cursor: Cursor<'a>) -> Look<Cursor<'a>> {
        let after = cursor.optional_word(self.call_end)?;
        self.block_end.map_or(Ok(after), |tag| after.optional_word(tag))
    }

    fn after_value<'a>(&self, cursor: Cursor<'a>) -> Look<Cursor<'a>> {
        let closed = cursor.literal(self.tags.value_end).and_then(|after| {
            let next_key = self.key(after).map(|_| after);
            next_key.otherwise(|| after.word(self.call_end)).otherwise(|| self.after_call(after)?.end()).map(|_| after)
        });
        // A model that forgets the last closing tag has still finished its call, if the reply ends there too.
        closed.otherwise(|| cursor.literal(self.call_end).and_then(|_| self.after_call(cursor)?.end()).map(|_| cursor))
    }
}

impl Body {
    pub fn step(&mut self, tool: &Callable, cursor: &mut Cursor, out: Sink) -> Look<Progress> {
        let value_end = match self.place {
            Place::BetweenValues => {
                return self.open_value(tool, cursor, out).otherwise(|| {
                    *cursor = self.markup.after_call(*cursor)?;
                    Ok(Progress::Closed)
                });
            }
            Place::Json(nesting) if nesting.in_string() => Err(Miss::No),
            Place::Value | Place::Json(_) => self.markup.after_value(*cursor),
        };
        let closed = value_end.map(|after| {
            out(Event::ValueEnd);
            (*cursor, self.place) = (after, Place::BetweenValues);
            Progress::Inside
        });
        closed.otherwise(|| self.read_character(cursor, out))
    }

    fn open_value(&mut self, tool: &Callable, cursor: &mut Cursor, out: Sink) -> Look<Progress> {
        let (key, declared, value) = self.markup.key(*cursor)?;
        let is_json = declared != Declared::String && tool.as_json.contains(&cursor.text[key.clone()]);
        out(Event::Key(key, declared));
        (*cursor, self.place) = (value, if is_json { Place::Json(Nesting::default()) } else { Place::Value });
        Ok(Progress::Inside)
    }

    fn read_character(&mut self, cursor: &mut Cursor, out: Sink) -> Look<Progress> {
        answer::next_in_call(cursor, |character, range| {
            if let Place::Json(nesting) = &mut self.place {
                nesting.take(character);
            }
            out(Event::Value(range));
        })
    }
}
