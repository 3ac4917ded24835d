//! From `messages` to a conversation's.

use serde_json::Value;

use crate::chat::{Message, Role, ToolCall};
use crate::server::content::{Content, History, parts};
use crate::server::error::ApiError;
use crate::server::fields::Fields;
use crate::server::job::MAX_MESSAGES;
use crate::server::{tools, unsupported};

pub fn parse(fields: &mut Fields) -> Result<Vec<Message>, ApiError> {
    let messages = match fields.take("messages") {
        Some(Value::Array(messages)) if (1..=MAX_MESSAGES).contains(&messages.len()) => messages,
        _ => return Err(fields.error("messages", &format!("must be a list of 1 to {MAX_MESSAGES} messages"))),
    };
    let mut history = History::default();
    Fields::list("messages", messages)?.into_iter().try_for_each(|message| add(&mut history, message))?;
    history.finish()
}

fn add(history: &mut History, mut fields: Fields) -> Result<(), ApiError> {
    let named_role = fields.string("role")?;
    let role = match named_role.as_deref() {
        Some("system" | "developer") => Role::System,
        Some("user") => Role::User,
        Some("assistant") => Role::Assistant,
        Some("tool" | "function") => Role::Tool,
        _ => return Err(fields.error("role", "must be system, developer, user, assistant or tool")),
    };
    unsupported::refuse(&mut fields, &[("audio", &[])])?;
    let content = match fields.peek("content") {
        Some(_) => content(&mut fields)?,
        None if matches!(named_role.as_deref(), Some("assistant" | "function")) => {
            fields.string("refusal")?.unwrap_or_default().into()
        }
        None => return Err(fields.error("content", "is required")),
    };
    let message = history.push(role, content);
    let reasoning = fields.take("reasoning").and_then(|reasoning| serde_json::from_value(reasoning).ok());
    message.reasoning = fields.string("reasoning_content")?.or(reasoning);
    (message.call_id, message.name) = (fields.string("tool_call_id")?, fields.string("name")?);
    message.calls = fields.objects("tool_calls")?.into_iter().flatten().map(call).collect::<Result<_, _>>()?;
    if let Some(function) = fields.object("function_call")? {
        message.calls.push(function_call(String::new(), function)?);
    }
    Ok(())
}

fn content(message: &mut Fields) -> Result<Content, ApiError> {
    let mut content = Content::default();
    for mut part in parts(message, "content")? {
        match part.required_string("type")?.as_str() {
            kind @ ("text" | "refusal") => content.text(&part.required_string(kind)?),
            "image_url" => content.image_url(part),
            "input_audio" => content.omit(&part, "audio"),
            "file" => content.omit(&part, "file"),
            kind => return Err(ApiError::unsupported(&part.name("type"), &format!("send text parts, not {kind:.40}"))),
        }
    }
    Ok(content)
}

fn call(mut call: Fields) -> Result<ToolCall, ApiError> {
    let id = call.string("id")?.unwrap_or_default();
    match call.object("custom")? {
        Some(mut custom) => {
            Ok(tools::custom_call(id, custom.required_string("name")?, &custom.string("input")?.unwrap_or_default()))
        }
        None => function_call(id, call.required_object("function")?),
    }
}

fn function_call(id: String, mut function: Fields) -> Result<ToolCall, ApiError> {
    let arguments = tools::arguments(function.take("arguments"));
    Ok(ToolCall { id, name: function.required_string("name")?, arguments })
}
