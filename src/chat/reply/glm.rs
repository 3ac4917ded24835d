//! The markup of GLM's calls: the tool's name, then `<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>` for each
//! argument.

use super::answer::Opening;
use super::cursor::{Alternative, Cursor, Look};
use super::inline::Markup;
use super::{ArgumentTags, CALL_END, Callable, Declared};

pub const TAGS: ArgumentTags = ArgumentTags { key: "<arg_key>", key_end: "</arg_key>", value_end: "</arg_value>" };
pub const VALUE: &str = "<arg_value>";

static MARKUP: Markup = Markup {
    tags: TAGS,
    before_value: |cursor| Ok((Declared::Nothing, cursor.word(VALUE)?)),
    call_end: CALL_END,
    block_end: None,
};

/// The head of a call, just inside its tag.
pub(super) fn opening(tools: &[Callable], cursor: Cursor) -> Look<Opening> {
    MARKUP.opening(tools, cursor, name_end).otherwise(|| MARKUP.opening(tools, cursor.blanks(), name_end))
}

/// Only the next tag shows that a name is whole.
fn name_end(cursor: Cursor) -> Look<Cursor> {
    cursor.word(TAGS.key).otherwise(|| cursor.word(CALL_END)).map(|_| cursor)
}
