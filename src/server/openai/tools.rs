//! `tools` and `tool_choice`, and the older `functions` and `function_call`.

use std::collections::HashSet;

use serde_json::Value;

use crate::chat::{Tool, ToolChoice};
use crate::server::error::ApiError;
use crate::server::fields::Fields;
use crate::server::tools;

pub struct Offer {
    pub tools: Vec<Tool>,
    pub choice: ToolChoice,
    pub parallel: bool,
    pub calls: Calls,
}

/// How the reply gives its calls.
pub enum Calls {
    /// In `tool_calls`, with the names of the tools that are custom.
    Tools { custom: HashSet<String> },
    /// In `function_call`, which holds one.
    Function,
}

impl Offer {
    pub fn parse(fields: &mut Fields) -> Result<Self, ApiError> {
        let declared = fields.objects("tools")?.unwrap_or_default();
        let mut functions = fields.objects("functions")?.unwrap_or_default();
        let choice = choice(fields, "tool_choice")?.or(choice(fields, "function_call")?).unwrap_or(ToolChoice::Auto);
        let parallel = fields.boolean("parallel_tool_calls")?.unwrap_or(true);
        if !functions.is_empty() {
            if !declared.is_empty() {
                return Err(fields.error("functions", "cannot be sent with `tools`"));
            }
            let tools = functions.iter_mut().map(|function| tools::function(function, "parameters"));
            return Ok(Self {
                tools: tools.collect::<Result<_, _>>()?,
                choice,
                parallel: false,
                calls: Calls::Function,
            });
        }
        let (mut tools, mut custom) = (Vec::new(), HashSet::new());
        for mut tool in declared {
            tools.push(match tool.string("type")?.as_deref() {
                Some("function") | None => tools::function(&mut tool.required_object("function")?, "parameters")?,
                Some("custom") => {
                    let tool = tools::custom(&mut tool.required_object("custom")?)?;
                    custom.insert(tool.name.clone());
                    tool
                }
                Some(_) => return Err(ApiError::unsupported(&tool.name("type"), "send function or custom tools")),
            });
        }
        Ok(Self { tools, choice, parallel, calls: Calls::Tools { custom } })
    }
}

fn choice(fields: &mut Fields, field: &str) -> Result<Option<ToolChoice>, ApiError> {
    let Some(choice) = fields.take(field) else { return Ok(None) };
    let parsed = match choice.as_str() {
        Some(word) => tools::mode(word),
        None if choice["type"] == "allowed_tools" => allowed(choice.get("allowed_tools").unwrap_or(&choice)),
        None => name(&choice).map(ToolChoice::Named),
    };
    let rule = "must be auto, none, required, one tool by its name, or allowed_tools with a mode and tools";
    parsed.map(Some).ok_or_else(|| fields.error(field, rule))
}

fn allowed(allowed: &Value) -> Option<ToolChoice> {
    let mode = allowed["mode"].as_str().filter(|mode| ["auto", "required"].contains(mode))?;
    let names = allowed["tools"].as_array()?.iter().map(name).collect::<Option<_>>()?;
    Some(ToolChoice::Allowed { names, required: mode == "required" })
}

fn name(tool: &Value) -> Option<String> {
    [&tool["function"], &tool["custom"], tool].into_iter().find_map(|tool| tool["name"].as_str()).map(str::to_owned)
}
