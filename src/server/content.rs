//! A message's parts as the one text that the model reads.
//!
//! An agent sends its whole history on every turn, so refusing an attachment there would end its session for good. A
//! note stands in for what the model cannot read, and only the question being asked now is refused for what it attaches.

use serde_json::{Value, json};

use super::error::ApiError;
use super::fields::Fields;
use crate::chat::{Image, Message, Role, Tool};

#[derive(Default)]
pub struct Content {
    text: String,
    /// Whether the text ends in something that the next part must not run into.
    line_ended: bool,
    /// The refusal for the first part that was left out.
    omitted: Option<ApiError>,
    images: Vec<Image>,
}

impl Content {
    /// Parts are joined as they are, as in chat completions.
    pub fn text(&mut self, text: &str) {
        if std::mem::take(&mut self.line_ended) {
            // The line ends for the note's sake, and goes with it.
            self.images
                .last_mut()
                .filter(|last| last.note.end == self.text.len())
                .into_iter()
                .for_each(|last| last.note.end += 1);
            self.text.push('\n');
        }
        self.text += text;
    }

    pub fn line(&mut self, line: &str) {
        self.line_ended = !self.text.is_empty();
        self.text(line);
        self.line_ended = true;
    }

    /// Whether the model is shown it is settled later.
    pub fn image(&mut self, part: &Fields, url: Option<String>) {
        let start = self.text.len();
        self.line("[image left out: this model reads text only]");
        let note = self.images.last().map_or(start, |last| last.note.end.max(start))..self.text.len();
        self.images.push(Image { note, url, field: part.name("type"), is_asked: false });
    }

    /// A part with OpenAI's `image_url`, which is an object in one dialect and a string in the other.
    pub fn image_url(&mut self, mut part: Fields) {
        let mut given = part.take("image_url").unwrap_or_default();
        let url = given.get_mut("url").map(Value::take).unwrap_or(given);
        self.image(&part, serde_json::from_value(url).ok());
    }

    /// `what` is the kind of `part`, such as `audio`.
    pub fn omit(&mut self, part: &Fields, what: &str) {
        self.line(&format!("[{what} left out: this model reads text only]"));
        // Claude Code takes an attachment out of its history when it reads "could not process".
        let advice = format!("could not process {what}, since this model reads text only");
        self.omitted.get_or_insert_with(|| ApiError::unsupported(&part.name("type"), &advice));
    }

    /// A tool that a search found is defined in the search's result. Adding it to the list at the top of the prompt
    /// would change every position after it.
    pub fn define(&mut self, tool: &Tool) {
        let definition = json!({"name": tool.name, "description": tool.description, "parameters": tool.parameters});
        self.line(&format!("This function can now be called: {definition}"));
    }

    pub fn into_text(self) -> String {
        self.text
    }
}

/// A conversation's messages, as they are read.
#[derive(Default)]
pub struct History {
    pub messages: Vec<Message>,
    /// Stands while the last word is a user's, with a part left out.
    refusal: Option<ApiError>,
    /// Which message that is.
    question: Option<usize>,
}

impl History {
    pub fn push(&mut self, role: Role, content: Content) -> &mut Message {
        // Agents pass on an image that a tool read in a user message after its result.
        let from_a_tool = self.messages.last().is_some_and(|last| last.role == Role::Tool);
        if role != Role::System {
            self.question = (role == Role::User && !from_a_tool).then_some(self.messages.len());
            self.refusal = self.question.and(content.omitted);
        }
        self.messages.push_mut(Message { images: content.images, ..Message::new(role, content.text) })
    }

    pub fn finish(mut self) -> Result<Vec<Message>, ApiError> {
        let question = self.question.and_then(|at| self.messages.get_mut(at));
        question.into_iter().flat_map(|message| &mut message.images).for_each(|image| image.is_asked = true);
        self.refusal.map_or(Ok(self.messages), Err)
    }
}

impl From<String> for Content {
    fn from(text: String) -> Self {
        Self { text, ..Self::default() }
    }
}

/// The list of parts in `field`, where a string is short for one text part.
pub fn parts(fields: &mut Fields, field: &str) -> Result<Vec<Fields>, ApiError> {
    let list = |content| match content {
        Value::String(text) => Some(vec![json!({"type": "text", "text": text})]),
        Value::Array(parts) => Some(parts),
        _ => None,
    };
    let parts = fields.take_as(field, "must be a string or a list", list)?;
    Fields::list(&fields.name(field), parts.unwrap_or_default())
}
