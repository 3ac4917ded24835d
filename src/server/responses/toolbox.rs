//! A request's tools. The model sees one flat list of functions, and each call goes back in the type and the
//! namespace that its tool was declared with.

use std::collections::HashMap;

use serde_json::Value;

use crate::chat::{Tool, ToolChoice};
use crate::server::content::Content;
use crate::server::error::ApiError;
use crate::server::fields::Fields;
use crate::server::tools;

/// The type of the tool that finds deferred ones, and the model's name for it.
pub const SEARCH: &str = "tool_search";
/// The client would run these, but only OpenAI's models know what they take.
const BUILT_IN: [&str; 5] = ["local_shell", "shell", "apply_patch", "computer", "computer_use_preview"];
/// A namespace's name is repeated for each of its tools.
const MAX_NAMESPACE_BYTES: usize = 128;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Kind {
    #[default]
    Function,
    Custom,
    Search,
}

/// A tool as its client knows it.
#[derive(Clone, Default)]
pub struct Declared {
    pub kind: Kind,
    pub name: String,
    pub namespace: Option<String>,
}

#[derive(Default)]
pub struct Toolbox {
    tools: Vec<(Tool, Declared)>,
    /// By the model's name for each.
    places: HashMap<String, usize>,
}

impl Toolbox {
    pub fn new(declarations: Vec<Fields>) -> Result<Self, ApiError> {
        let tools = flatten(declarations)?;
        let places = tools.iter().enumerate().map(|(at, (tool, _))| (tool.name.clone(), at)).collect();
        Ok(Self { tools, places })
    }

    /// Adds the tools of an input item. A later declaration replaces an earlier one.
    pub fn extend(&mut self, declarations: Vec<Fields>) -> Result<(), ApiError> {
        flatten(declarations)?.into_iter().for_each(|(tool, declared)| self.put(tool, declared));
        Ok(())
    }

    /// Adds the tools that a search found, and gives the search's result.
    pub fn found(&mut self, declarations: Vec<Fields>) -> Result<Content, ApiError> {
        let (tools, mut result) = (flatten(declarations)?, Content::default());
        if tools.is_empty() {
            result.text("No functions were found.");
        }
        for (tool, declared) in tools {
            result.define(&tool);
            let deferred = self.places.get(&tool.name).is_none_or(|&at| self.tools[at].0.deferred);
            self.put(Tool { deferred, ..tool }, declared);
        }
        Ok(result)
    }

    fn put(&mut self, tool: Tool, declared: Declared) {
        let at = *self.places.entry(tool.name.clone()).or_insert(self.tools.len());
        match self.tools.get_mut(at) {
            Some(earlier) => *earlier = (tool, declared),
            None => self.tools.push((tool, declared)),
        }
    }

    pub fn offered(&self) -> Vec<Tool> {
        // Without a search, the model would never hear of a deferred tool.
        let searchable = self.tools.iter().any(|(_, declared)| declared.kind == Kind::Search);
        self.tools.iter().map(|(tool, _)| Tool { deferred: tool.deferred && searchable, ..tool.clone() }).collect()
    }

    /// The tool that the model calls `name`.
    pub fn declared(&self, name: String) -> Declared {
        self.places.get(&name).map_or(Declared { name, ..Declared::default() }, |&at| self.tools[at].1.clone())
    }

    pub fn choice(&self, fields: &mut Fields) -> Result<ToolChoice, ApiError> {
        let mut choice = match fields.take("tool_choice").unwrap_or_else(|| "auto".into()) {
            Value::String(word) => {
                let unknown = || fields.error("tool_choice", "must be auto, none, required or an object");
                return tools::mode(&word).ok_or_else(unknown);
            }
            choice => Fields::nested("tool_choice", choice)?,
        };
        if choice.peek("type").is_none_or(|kind| kind != "allowed_tools") {
            let hosted = || ApiError::unsupported("tool_choice.type", "this server runs no tools itself");
            return self.named(&mut choice)?.map(ToolChoice::Named).ok_or_else(hosted);
        }
        let mode = |mode: Value| (mode == "auto" || mode == "required").then(|| mode == "required");
        let required = choice.take_as("mode", "must be auto or required", mode)?.unwrap_or(false);
        let mut allowed = choice.objects("tools")?.unwrap_or_default();
        if allowed.len() > tools::MAX_TOOLS {
            return Err(choice.error("tools", &format!("is over the limit of {} tools", tools::MAX_TOOLS)));
        }
        let names = allowed.iter_mut().filter_map(|tool| self.named(tool).transpose()).collect::<Result<_, _>>()?;
        Ok(ToolChoice::Allowed { names, required })
    }

    /// The model's name for the tool that a choice names, with or without its namespace. None for a hosted tool.
    fn named(&self, choice: &mut Fields) -> Result<Option<String>, ApiError> {
        let name = match choice.required_string("type")?.as_str() {
            "function" | "custom" => model_s_name(choice)?,
            SEARCH => SEARCH.into(),
            _ => return Ok(None),
        };
        if self.places.contains_key(&name) {
            return Ok(Some(name));
        }
        let found = self.tools.iter().find(|(_, declared)| declared.name == name);
        let unknown = || choice.error("name", "is not one of the tools");
        found.map(|(tool, _)| Some(tool.name.clone())).ok_or_else(unknown)
    }
}

/// The model's name for the tool that `item` names.
pub fn model_s_name(item: &mut Fields) -> Result<String, ApiError> {
    Ok(qualified(item.string("namespace")?.as_deref(), &item.required_string("name")?))
}

fn qualified(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace}.{name}"))
}

fn flatten(declarations: Vec<Fields>) -> Result<Vec<(Tool, Declared)>, ApiError> {
    let mut tools = Vec::new();
    for mut declaration in declarations {
        if declaration.peek("type").is_none_or(|kind| kind != "namespace") {
            tools.extend(declare(declaration, None)?);
            continue;
        }
        let (namespace, first) = (declaration.required_string("name")?, tools.len());
        if namespace.len() > MAX_NAMESPACE_BYTES {
            return Err(declaration.error("name", &format!("is over the limit of {MAX_NAMESPACE_BYTES} bytes")));
        }
        for member in declaration.objects("tools")?.unwrap_or_default() {
            tools.extend(declare(member, Some(&namespace))?);
        }
        // What is said of the whole namespace is said once, by its first tool.
        let about = declaration.string("description")?.filter(|about| !about.is_empty());
        if let (Some(about), Some((tool, _))) = (about, tools.get_mut(first)) {
            tool.description = Some(format!("{namespace}: {about}\n\n{}", tool.description.take().unwrap_or_default()));
        }
    }
    Ok(tools)
}

/// None for a tool that OpenAI's own servers would run.
fn declare(mut declaration: Fields, namespace: Option<&str>) -> Result<Option<(Tool, Declared)>, ApiError> {
    let (kind, tool) = match declaration.required_string("type")?.as_str() {
        "function" => (Kind::Function, tools::function(&mut declaration, "parameters")?),
        "custom" => (Kind::Custom, tools::custom(&mut declaration)?),
        SEARCH if declaration.peek("execution").is_some_and(|by| by == "client") => {
            let description = declaration.string("description")?;
            let parameters = declaration.take("parameters").filter(Value::is_object).unwrap_or_default();
            (Kind::Search, Tool { name: SEARCH.into(), description, parameters, ..Tool::default() })
        }
        kind if kind == "namespace" || BUILT_IN.contains(&kind) => {
            return Err(ApiError::unsupported(&declaration.name("type"), "declare a function or a custom tool"));
        }
        _ => return Ok(None),
    };
    let deferred = declaration.boolean("defer_loading")? == Some(true);
    let declared = Declared { kind, name: tool.name.clone(), namespace: namespace.map(str::to_owned) };
    Ok(Some((Tool { name: qualified(namespace, &tool.name), deferred, ..tool }, declared)))
}
