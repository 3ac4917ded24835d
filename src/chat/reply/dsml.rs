//! The markup of DeepSeek's calls, DSML: one block that holds an `invoke` for each call, and in that a `parameter` for
//! each argument, which says whether its value is a string or JSON.

use super::answer::Opening;
use super::cursor::{Alternative, Cursor, Look};
use super::inline::Markup;
use super::{ArgumentTags, Callable, Declared};

/// The one token of the markup, which is in every tag.
pub const MARKER: &str = "｜DSML｜";
pub const BLOCK: &str = "<｜DSML｜tool_calls>";
pub const BLOCK_END: &str = "</｜DSML｜tool_calls>";
pub const NAME: &str = "<｜DSML｜invoke name=\"";
pub const NAME_END: &str = "\">";
pub const CALL_END: &str = "</｜DSML｜invoke>";
pub const TAGS: ArgumentTags =
    ArgumentTags { key: "<｜DSML｜parameter name=\"", key_end: "\"", value_end: "</｜DSML｜parameter>" };
pub const STRING: &str = " string=\"true\">";
pub const JSON: &str = " string=\"false\">";

static MARKUP: Markup = Markup { tags: TAGS, before_value, call_end: CALL_END, block_end: Some(BLOCK_END) };

/// The head of a call, which is the head of the block too if it is the first.
pub(super) fn opening(tools: &[Callable], cursor: Cursor) -> Look<Opening> {
    MARKUP.opening(tools, cursor.optional_word(BLOCK)?.word(NAME)?, |after| after.literal(NAME_END))
}

fn before_value(cursor: Cursor) -> Look<(Declared, Cursor)> {
    let says = |attribute: &str, declared| Ok((declared, cursor.word(attribute.trim_start())?));
    says(STRING, Declared::String).otherwise(|| says(JSON, Declared::Json)).otherwise(|| says(">", Declared::Nothing))
}
