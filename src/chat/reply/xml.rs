//! Qwen's calls: `<function=NAME>`, then `<parameter=KEY>\nVALUE\n</parameter>` for each argument.
//!
//! Values are not escaped, so a closing tag counts only at the start of a line and before markup that fits.

use super::answer::{self, Opening, Progress};
use super::cursor::{Alternative, Cursor, Look, Miss};
use super::{ArgumentTags, CALL_END, Callable, Declared, Event, Sink};

pub const TAGS: ArgumentTags = ArgumentTags { key: "<parameter=", key_end: ">", value_end: "</parameter>" };

#[derive(Clone, Copy)]
pub enum Body {
    BetweenValues,
    /// `framed` if the value began on a line of its own, as the format has it.
    Value {
        from: usize,
        framed: bool,
    },
}

/// The head of a call, just inside its tag.
pub(super) fn opening(tools: &[Callable], cursor: Cursor) -> Look<Opening> {
    let name = cursor.word("<function=")?;
    answer::first_named(tools, name, |_, after| Ok((answer::Body::Xml(Body::BetweenValues), after.literal(">")?.at)))
}

impl Body {
    pub fn step(&mut self, cursor: &mut Cursor, out: Sink) -> Look<Progress> {
        match *self {
            Self::BetweenValues => self.open_value(cursor, out).otherwise(|| {
                *cursor = cursor.optional_word("</function>")?.optional_word(CALL_END)?;
                Ok(Progress::Closed)
            }),
            Self::Value { from, framed } => match closing_tag(*cursor, !framed || cursor.at == from) {
                Ok(after) => {
                    out(Event::ValueEnd);
                    (*cursor, *self) = (after, Self::BetweenValues);
                    Ok(Progress::Inside)
                }
                Err(Miss::NotYet) => Err(Miss::NotYet),
                Err(Miss::No) => answer::next_in_call(cursor, |_, range| out(Event::Value(range))),
            },
        }
    }

    fn open_value(&mut self, cursor: &mut Cursor, out: Sink) -> Look<Progress> {
        let (key, after) = TAGS.key(*cursor)?;
        *cursor = after.literal("\n").otherwise(|| Ok(after))?;
        out(Event::Key(key, Declared::Nothing));
        *self = Self::Value { from: cursor.at, framed: cursor.at > after.at };
        Ok(Progress::Inside)
    }
}

fn closing_tag(cursor: Cursor, inline: bool) -> Look<Cursor> {
    let mid_line = cursor.literal(TAGS.value_end);
    let placed = cursor.literal("\n</parameter>").otherwise(|| if inline { mid_line } else { Err(Miss::No) });
    let fitting = placed.and_then(|after| {
        let rest = TAGS.key(after).map(|(_, rest)| rest).otherwise(|| {
            let rest = after.optional_word("</function>")?;
            rest.word(CALL_END).otherwise(|| rest.end())
        });
        rest.map(|_| after)
    });
    // A model that forgets the last line end has still finished its call, if the reply ends there too.
    fitting.otherwise(|| mid_line?.word("</function>")?.word(CALL_END)?.end().and(mid_line))
}
