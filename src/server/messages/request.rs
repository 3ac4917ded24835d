//! A Messages request as a job.

use serde_json::{Value, json};

use super::blocks::Turns;
use crate::chat::{Conversation, Format, Prompt, Rules, Tool, ToolChoice};
use crate::server::error::ApiError;
use crate::server::fields::Fields;
use crate::server::job::{self, Job};
use crate::server::{tools, unsupported};

const UNSUPPORTED: &[(&str, &[&str])] =
    &[("container", &[]), ("mcp_servers", &["[]"]), ("compaction", &[]), ("thread", &[]), ("resumption", &[])];
/// How the types of the tools that Anthropic's own servers run begin.
const SERVER_TOOLS: [&str; 5] = ["web_search", "web_fetch", "code_execution", "advisor", SERVER_SEARCH];
const SERVER_SEARCH: &str = "tool_search_tool";

/// Counting tokens has no `max_tokens`.
pub fn job(mut fields: Fields, max_tokens: Option<usize>) -> Result<Job, ApiError> {
    unsupported::refuse(&mut fields, UNSUPPORTED)?;
    check_context_edits(&mut fields)?;
    let tools = client_tools(&mut fields)?;
    let (thinking, budget) = thinking(&mut fields, max_tokens)?;
    let mut output = fields.object_or_empty("output_config")?;
    let effort = job::effort(&mut output, "effort")?;
    let turns = Turns::read(&mut fields, &tools)?;
    let conversation = Conversation {
        messages: turns.messages,
        opening: turns.opening,
        tools,
        thinking: Some(thinking),
        effort: turns.effort.or(effort),
        ..Conversation::default()
    };

    let mut job = Job::parse(Prompt::Conversation(conversation), &mut fields)?;
    job.max_tokens = max_tokens;
    job.rules.stops = job::stops(&mut fields, "stop_sequences")?;
    job.rules.thinking_budget = budget.or(job.rules.thinking_budget);
    // Earlier versions of the API had the format at the top.
    (job.format_field, job.rules.format) = match output.object("format")? {
        Some(format) => ("output_config.format", Some(schema(format)?)),
        None => ("output_format", fields.object("output_format")?.map(schema).transpose()?),
    };
    if let Some(choice) = fields.object("tool_choice")? {
        choose(choice, &mut job.rules)?;
    }
    unsupported::refuse(&mut fields, job::OTHER_DIALECTS)?;
    Ok(job)
}

/// Whether the model thinks, and for how many tokens at most.
fn thinking(fields: &mut Fields, max_tokens: Option<usize>) -> Result<(bool, Option<usize>), ApiError> {
    let Some(mut thinking) = fields.object("thinking")? else { return Ok((false, None)) };
    match thinking.required_string("type")?.as_str() {
        "disabled" => Ok((false, None)),
        "adaptive" => Ok((true, None)),
        "enabled" => match thinking.count("budget_tokens")? {
            Some(budget) if max_tokens.is_none_or(|limit| budget < limit) => Ok((true, Some(budget))),
            _ => Err(thinking.error("budget_tokens", "is required, and must be less than `max_tokens`")),
        },
        _ => Err(thinking.error("type", "must be adaptive, enabled or disabled")),
    }
}

/// Server tools are skipped beside a client's own. A request with no others exists for their sake, as Claude Code's
/// web search does, and its caller would take an invented answer for their result.
fn client_tools(fields: &mut Fields) -> Result<Vec<Tool>, ApiError> {
    let (mut offered, mut skipped, mut searchable) = (Vec::new(), None, true);
    for mut tool in fields.objects("tools")?.unwrap_or_default() {
        match tool.string("type")?.as_deref() {
            None | Some("custom") => offered.push(client_tool(tool)?),
            Some(kind) if SERVER_TOOLS.iter().any(|start| kind.starts_with(start)) => {
                searchable &= !kind.starts_with(SERVER_SEARCH);
                skipped = Some(tool.name("type"));
            }
            Some(_) => return Err(ApiError::unsupported(&tool.name("type"), "declare the tool by its `input_schema`")),
        }
    }
    if let Some(name) = skipped.filter(|_| offered.is_empty()) {
        return Err(ApiError::unsupported(&name, "this server runs no tools itself"));
    }
    // Without a search, the model would never hear of a deferred tool.
    if !searchable || offered.iter().all(|tool| tool.deferred) {
        offered.iter_mut().for_each(|tool| tool.deferred = false);
    }
    Ok(offered)
}

/// Templates have no place for examples, so they follow the description.
fn client_tool(mut fields: Fields) -> Result<Tool, ApiError> {
    let mut tool = tools::function(&mut fields, "input_schema")?;
    tool.deferred = fields.boolean("defer_loading")? == Some(true);
    let list = |examples| serde_json::from_value::<Vec<Value>>(examples).ok();
    for example in fields.take_as("input_examples", "must be a list", list)?.unwrap_or_default() {
        *tool.description.get_or_insert_default() += &format!("\nExample input: {example}");
    }
    Ok(tool)
}

fn choose(mut choice: Fields, rules: &mut Rules) -> Result<(), ApiError> {
    rules.choice = match choice.required_string("type")?.as_str() {
        "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "any" => ToolChoice::Required,
        "tool" => ToolChoice::Named(choice.required_string("name")?),
        _ => return Err(choice.error("type", "must be auto, none, any or tool")),
    };
    rules.parallel = choice.boolean("disable_parallel_tool_use")? != Some(true);
    Ok(())
}

fn schema(mut format: Fields) -> Result<Format, ApiError> {
    if format.required_string("type")? != "json_schema" {
        return Err(format.error("type", "must be json_schema"));
    }
    job::schema(&mut format)
}

/// The history is never edited, so only the edit that keeps everything is honoured.
fn check_context_edits(fields: &mut Fields) -> Result<(), ApiError> {
    for mut edit in fields.object_or_empty("context_management")?.objects("edits")?.unwrap_or_default() {
        let keeps_all = edit.take("keep").is_some_and(|keep| keep == "all" || keep == json!({"type": "all"}));
        if !(edit.required_string("type")?.starts_with("clear_thinking") && keeps_all) {
            return Err(ApiError::unsupported(&edit.name("type"), "edit the history in the client"));
        }
    }
    Ok(())
}
