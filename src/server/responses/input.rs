//! Input items, a request's own and those of the response that it continues, as a conversation's messages.

use serde_json::{Value, json};

use super::store::{Store, StoredInput};
use super::toolbox::{self, Toolbox};
use crate::chat::{Effort, Message, Role, ToolCall};
use crate::server::content::{Content, History, parts};
use crate::server::error::ApiError;
use crate::server::fields::Fields;
use crate::server::generation::random_id;
use crate::server::{job, tools, unsupported};

const PREVIOUS: &str = "previous_response_id";
/// From a session that began on OpenAI's servers. The messages around them say what came of them.
const HOSTED: [&str; 6] = [
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
    "mcp_list_tools",
];

/// Every item has its type and an id, and none is a reference.
pub struct Input {
    items: Vec<Value>,
    /// How many of them come from the previous response.
    inherited: usize,
}

impl Input {
    pub fn gather(fields: &mut Fields, store: &Store) -> Result<Self, ApiError> {
        let mut items = Vec::new();
        if let Some(id) = fields.string(PREVIOUS)? {
            let gone = || fields.error(PREVIOUS, "names no stored response; send the whole conversation as `input`");
            items = store.get(&id).ok_or_else(gone)?.conversation()?;
        }
        let inherited = items.len();
        let list = |input| match input {
            Value::String(text) => Some(vec![json!({"role": "user", "content": text})]),
            Value::Array(items) => Some(items),
            _ => None,
        };
        let own = fields.take_as("input", "must be a string or a list of items", list)?.unwrap_or_default();
        let mut references = store.references();
        for (at, mut item) in own.into_iter().enumerate() {
            if !item.is_object() {
                return Err(ApiError::field(&format!("input[{at}]"), "must be an object"));
            }
            if item["type"] == "item_reference" || (item["type"].is_null() && item["role"].is_null()) {
                let unknown = || ApiError::field(&format!("input[{at}]"), "needs a `role`, a `type` or a stored `id`");
                item = references.resolve(item["id"].as_str().ok_or_else(unknown)?)?.ok_or_else(unknown)?;
            }
            items.push(spelled_out(item));
        }
        if items.is_empty() && fields.peek("instructions").is_none() {
            return Err(fields.error("input", "must have at least one item"));
        }
        Ok(Self { items, inherited })
    }

    pub fn to_stored(&self) -> Result<StoredInput, ApiError> {
        StoredInput::new(&self.items)
    }

    pub fn read(mut self, reading: &mut Reading, toolbox: &mut Toolbox) -> Result<(), ApiError> {
        let own = Fields::list("input", self.items.split_off(self.inherited))?;
        Fields::list(PREVIOUS, self.items)?.into_iter().chain(own).try_for_each(|item| reading.read(item, toolbox))
    }
}

/// An item as the API lists it, without the short forms that a request may use.
fn spelled_out(mut item: Value) -> Value {
    if item["type"].is_null() {
        item["type"] = "message".into();
    }
    if item["id"].is_null() {
        let prefix = if item["type"] == "message" { "msg" } else { "item" };
        item["id"] = format!("{prefix}_{}", random_id()).into();
    }
    if item["status"].is_null() {
        item["status"] = "completed".into();
    }
    if item["type"] == "message" && item["content"].is_string() {
        item["content"] = match item["role"] == "assistant" {
            true => json!([{"type": "output_text", "text": item["content"], "annotations": []}]),
            false => json!([{"type": "input_text", "text": item["content"]}]),
        };
    }
    item
}

/// The conversation so far.
#[derive(Default)]
pub struct Reading {
    pub history: History,
    pub effort: Option<Effort>,
}

impl Reading {
    pub fn new(instructions: Option<String>) -> Self {
        let mut reading = Self::default();
        if let Some(instructions) = instructions.filter(|text| !text.is_empty()) {
            reading.history.push(Role::System, instructions.into());
        }
        reading
    }

    fn read(&mut self, mut item: Fields, toolbox: &mut Toolbox) -> Result<(), ApiError> {
        match item.required_string("type")?.as_str() {
            "message" => self.message(item)?,
            // What one of Codex's agents tells another.
            "agent_message" => _ = self.history.push(Role::User, content(&mut item, "content")?),
            "reasoning" => self.reasoning(item)?,
            "function_call" => {
                let (id, name) = (item.required_string("call_id")?, toolbox::model_s_name(&mut item)?);
                self.call(ToolCall { id, name, arguments: item.required_string("arguments")? });
            }
            "custom_tool_call" => {
                let (id, name) = (item.required_string("call_id")?, toolbox::model_s_name(&mut item)?);
                self.call(tools::custom_call(id, name, &item.required_string("input")?));
            }
            "tool_search_call" => {
                let arguments = item.take("arguments").unwrap_or_else(|| json!({})).to_string();
                let id = item.string("call_id")?.unwrap_or_default();
                self.call(ToolCall { id, name: toolbox::SEARCH.into(), arguments });
            }
            "function_call_output" | "custom_tool_call_output" => {
                let output = content(&mut item, "output")?;
                self.history.push(Role::Tool, output).call_id = Some(item.required_string("call_id")?);
            }
            "tool_search_output" => {
                let found = toolbox.found(item.objects("tools")?.unwrap_or_default())?;
                self.history.push(Role::Tool, found).call_id = item.string("call_id")?;
            }
            "additional_tools" => toolbox.extend(item.objects("tools")?.unwrap_or_default())?,
            "configuration_update" => {
                unsupported::refuse(&mut item, &[("text", &[]), ("tools", &[])])?;
                if let Some(mut reasoning) = item.object("reasoning")? {
                    self.effort = job::effort(&mut reasoning, "effort")?.or(self.effort);
                }
            }
            kind if HOSTED.contains(&kind) => {}
            _ => {
                let advice = "send messages, reasoning, and the calls and outputs of function and custom tools";
                return Err(ApiError::unsupported(&item.name("type"), advice));
            }
        }
        Ok(())
    }

    fn message(&mut self, mut item: Fields) -> Result<(), ApiError> {
        let role = item.required_string("role")?;
        let said = content(&mut item, "content")?;
        match role.as_str() {
            "system" | "developer" => _ = self.history.push(Role::System, said),
            "user" => _ = self.history.push(Role::User, said),
            "assistant" => {
                self.turn(|turn| turn.content.is_empty() || !turn.calls.is_empty()).content += &said.into_text();
            }
            _ => return Err(item.error("role", "must be system, developer, user or assistant")),
        }
        Ok(())
    }

    /// Encrypted reasoning cannot be read, so its summary stands in, if it has one.
    fn reasoning(&mut self, mut item: Fields) -> Result<(), ApiError> {
        let mut texts = |field| -> Result<Vec<String>, ApiError> {
            parts(&mut item, field)?.iter_mut().map(|part| part.required_string("text")).collect()
        };
        let (full, summary) = (texts("content")?.concat(), texts("summary")?.join("\n\n"));
        if let Some(text) = [full, summary].into_iter().find(|text| !text.is_empty()) {
            let turn = self.turn(|turn| turn.content.is_empty() && turn.calls.is_empty());
            *turn.reasoning.get_or_insert_default() += &text;
        }
        Ok(())
    }

    fn call(&mut self, call: ToolCall) {
        self.turn(|_| true).calls.push(call);
    }

    /// One turn's reasoning, text and calls are separate items. This is the turn under way if the next item
    /// `continues` it, and otherwise a new one.
    fn turn(&mut self, continues: impl Fn(&Message) -> bool) -> &mut Message {
        let messages = &self.history.messages;
        match messages.len().checked_sub(1) {
            Some(last) if messages[last].role == Role::Assistant && continues(&messages[last]) => {
                &mut self.history.messages[last]
            }
            _ => self.history.push(Role::Assistant, Content::default()),
        }
    }
}

fn content(item: &mut Fields, field: &str) -> Result<Content, ApiError> {
    if item.peek(field).is_none() {
        return Err(item.error(field, "is required"));
    }
    let mut content = Content::default();
    for mut part in parts(item, field)? {
        match part.required_string("type")?.as_str() {
            "input_text" | "output_text" | "text" => content.text(&part.required_string("text")?),
            "refusal" => content.text(&part.required_string("refusal")?),
            "input_image" => content.image_url(part),
            "input_audio" => content.omit(&part, "audio"),
            "input_file" => content.omit(&part, "file"),
            // Codex passes on what one agent wrote to another under this name. Nothing here encrypted it.
            "encrypted_content" => content.text(&part.required_string("encrypted_content")?),
            _ => return Err(ApiError::unsupported(&part.name("type"), "send input_text or output_text parts")),
        }
    }
    Ok(content)
}
