//! `system` and `messages`, with their content blocks, as a conversation's messages.

use std::collections::HashMap;

use crate::chat::{Effort, Message, Opening, Role, Tool, ToolCall};
use crate::server::content::{Content, History, parts};
use crate::server::error::ApiError;
use crate::server::fields::Fields;
use crate::server::{job, tools};

/// Claude Code opens its system text with a line that differs between requests, which would leave them no shared
/// prefix.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

/// The deferred tools that no result has defined yet, by name. Each is defined once, however often it is found.
type Undefined<'a> = HashMap<&'a str, &'a Tool>;

pub struct Turns {
    pub messages: Vec<Message>,
    pub opening: Opening,
    /// What the last system message to set one asked for.
    pub effort: Option<Effort>,
}

impl Turns {
    pub fn read(fields: &mut Fields, tools: &[Tool]) -> Result<Self, ApiError> {
        let (mut history, mut effort) = (History::default(), None);
        let mut undefined: Undefined =
            tools.iter().filter(|tool| tool.deferred).map(|tool| (&*tool.name, tool)).collect();
        system(parts(fields, "system")?, &mut history)?;
        let messages = fields.objects("messages")?.filter(|messages| !messages.is_empty());
        let messages = messages.ok_or_else(|| fields.error("messages", "must have at least one message"))?;
        let last_user = messages.iter().rposition(|message| message.peek("role").is_some_and(|role| role == "user"));

        for (at, mut message) in messages.into_iter().enumerate() {
            let role = message.required_string("role")?;
            if role != "system" && message.peek("content").is_none() {
                return Err(message.error("content", "is required"));
            }
            let blocks = parts(&mut message, "content")?;
            match role.as_str() {
                "user" => user(blocks, &mut undefined, &mut history)?,
                "assistant" => assistant(blocks, &mut history)?,
                "system" => {
                    if let Some(mut output) = message.object("output_config")? {
                        effort = job::effort(&mut output, "effort")?.or(effort);
                    }
                    let fleeting = message.string("clear_at")?.is_some_and(|when| when == "next_user_message");
                    if !(fleeting && Some(at) < last_user) {
                        system(blocks, &mut history)?;
                    }
                }
                _ => return Err(message.error("role", "must be user, assistant or system")),
            }
        }
        let mut messages = history.finish()?;
        let opening = opening(&mut messages)?;
        Ok(Self { messages, opening, effort })
    }
}

/// A last message from the assistant is the start of the reply.
fn opening(messages: &mut Vec<Message>) -> Result<Opening, ApiError> {
    messages.pop_if(|last| *last == Message::new(Role::Assistant, ""));
    match messages.last().filter(|last| last.role == Role::Assistant) {
        None => Ok(Opening::NewTurn),
        Some(last) if last.calls.is_empty() => Ok(Opening::Continue),
        Some(_) => Err(ApiError::field("messages", "ends in a tool_use block; send its tool_result")),
    }
}

fn system(blocks: Vec<Fields>, history: &mut History) -> Result<(), ApiError> {
    let mut paragraphs = Vec::new();
    for mut block in blocks {
        if block.required_string("type")? != "text" {
            return Err(ApiError::unsupported(&block.name("type"), "system content takes text blocks"));
        }
        let text = block.required_string("text")?;
        let text = match text.strip_prefix(BILLING_HEADER) {
            Some(header) => header.split_once('\n').map_or("", |(_, rest)| rest.trim_start_matches('\n')).into(),
            None => text,
        };
        paragraphs.extend(Some(text).filter(|text| !text.is_empty()));
    }
    if !paragraphs.is_empty() {
        history.push(Role::System, paragraphs.join("\n\n").into());
    }
    Ok(())
}

/// Results become messages of their own, ahead of what the user says.
fn user(blocks: Vec<Fields>, undefined: &mut Undefined, history: &mut History) -> Result<(), ApiError> {
    let mut said = blocks.is_empty().then(Content::default);
    for mut block in blocks {
        if block.peek("type").is_none_or(|kind| kind != "tool_result") {
            read(block, undefined, said.get_or_insert_default())?;
            continue;
        }
        let mut result = Content::default();
        if block.boolean("is_error")? == Some(true) {
            result.text("Error: ");
        }
        parts(&mut block, "content")?.into_iter().try_for_each(|part| read(part, undefined, &mut result))?;
        history.push(Role::Tool, result).call_id = Some(block.required_string("tool_use_id")?);
    }
    if let Some(said) = said {
        history.push(Role::User, said);
    }
    Ok(())
}

/// A block of a user's message or of a result.
fn read(mut block: Fields, undefined: &mut Undefined, content: &mut Content) -> Result<(), ApiError> {
    match block.required_string("type")?.as_str() {
        "text" => content.text(&block.required_string("text")?),
        "image" => image(block, content),
        "document" => {
            let mut source = block.required_object("source")?;
            let text = match source.required_string("type")?.as_str() {
                "text" => parts(&mut source, "data")?,
                "content" => parts(&mut source, "content")?,
                _ => {
                    content.omit(&block, "PDF");
                    return Ok(());
                }
            };
            quote([block.string("title")?, block.string("context")?], text, content)?;
        }
        "search_result" => {
            quote([block.string("title")?, block.string("source")?], parts(&mut block, "content")?, content)?;
        }
        "tool_reference" => {
            let name = block.required_string("tool_name")?;
            match undefined.remove(&*name) {
                Some(tool) => content.define(tool),
                None => content.line(&format!("This function can now be called: {name}")),
            }
        }
        _ => return Err(ApiError::unsupported(&block.name("type"), "send text or tool_result blocks")),
    }
    Ok(())
}

fn image(mut block: Fields, content: &mut Content) {
    let source = block.take("source").unwrap_or_default();
    let inline = source["data"].as_str().map(|data| format!("data:;base64,{data}"));
    content.image(&block, inline.or_else(|| Some(source["url"].as_str()?.into())));
}

fn quote(headings: [Option<String>; 2], blocks: Vec<Fields>, content: &mut Content) -> Result<(), ApiError> {
    headings.iter().flatten().for_each(|heading| content.line(heading));
    for mut block in blocks {
        match block.required_string("type")?.as_str() {
            "text" => content.line(&block.required_string("text")?),
            _ => image(block, content),
        }
    }
    Ok(())
}

fn assistant(blocks: Vec<Fields>, history: &mut History) -> Result<(), ApiError> {
    let message = history.push(Role::Assistant, Content::default());
    for mut block in blocks {
        match block.required_string("type")?.as_str() {
            "text" => message.content += &block.required_string("text")?,
            "thinking" => *message.reasoning.get_or_insert_default() += &block.required_string("thinking")?,
            "tool_use" => message.calls.push(ToolCall {
                id: block.required_string("id")?,
                name: block.required_string("name")?,
                arguments: tools::arguments(block.take("input")),
            }),
            // From a session that began on Anthropic's servers. The text around them says what came of them.
            "redacted_thinking" | "server_tool_use" | "mcp_tool_use" => {}
            kind if kind.ends_with("_tool_result") => {}
            _ => return Err(ApiError::unsupported(&block.name("type"), "send text, thinking or tool_use blocks")),
        }
    }
    Ok(())
}
