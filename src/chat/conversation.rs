//! A conversation, in the one shape that every API dialect translates to.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use serde_json::{Map, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub role: Role,
    pub content: String,
    pub reasoning: Option<String>,
    pub calls: Vec<ToolCall>,
    /// In a tool's result, the call that it answers.
    pub call_id: Option<String>,
    pub name: Option<String>,
    /// In the order of their notes.
    pub images: Vec<Image>,
}

/// An image in a message, whose text has a note in its place for a model that is not shown it.
#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    /// The bytes of that note.
    pub note: Range<usize>,
    /// A data URL or any other, if the part gave one.
    pub url: Option<String>,
    /// The part's name in the request.
    pub field: String,
    /// Whether it is in the question being asked now.
    pub is_asked: bool,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        let (reasoning, calls, call_id, name, images) = Default::default();
        Self { role, content: content.into(), reasoning, calls, call_id, name, images }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// JSON text as the client sent it, which may be broken.
    pub arguments: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tool {
    pub name: String,
    pub description: Option<String>,
    /// A JSON schema, or null for a tool that takes nothing.
    pub parameters: Value,
    /// Whether every call must fit the schema.
    pub strict: bool,
    /// Callable, but left out of the prompt's list, because a later message defines it.
    pub deferred: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    XHigh,
    Max,
}

impl Effort {
    pub(super) const ALL: [Self; 7] =
        [Self::None, Self::Minimal, Self::Low, Self::Medium, Self::High, Self::XHigh, Self::Max];

    pub fn name(self) -> &'static str {
        ["none", "minimal", "low", "medium", "high", "xhigh", "max"][self as usize]
    }
}

impl FromStr for Effort {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|effort| effort.name() == name);
        found.ok_or_else(|| format!("must be one of {}", Self::ALL.map(Self::name).join(", ")))
    }
}

impl fmt::Display for Effort {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// How the prompt ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Opening {
    /// With the start of the assistant's turn.
    #[default]
    NewTurn,
    /// With the end of the last message.
    Nothing,
    /// Inside the last message, which is the assistant's and which the reply continues.
    Continue,
}

#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub thinking: Option<bool>,
    /// [`Effort::None`] turns thinking off. Any other turns it on, unless `thinking` is false.
    pub effort: Option<Effort>,
    /// Further variables for the template. They win over the fields above.
    pub variables: Map<String, Value>,
    pub opening: Opening,
}
