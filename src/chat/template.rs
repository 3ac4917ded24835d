//! Finds a checkpoint's chat template and renders it as transformers does.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value};

use super::{PromptError, python_json, python_text};
use crate::checkpoint::json;

const NAME: &str = "chat_template";
const MAX_BYTES: u64 = 1 << 20;
/// Stands in for the program with which DeepSeek lays out prompts.
pub const DEEPSEEK_V4: &str = include_str!("deepseek_v4.jinja");

pub fn read(path: &Path) -> Result<String> {
    String::from_utf8(json::bytes_within(path, MAX_BYTES)?).context("it is not UTF-8 text")
}

/// The template's text, from the first file that has one, or else the one that is built in for its family.
pub fn find_source(dir: &Path, tokenizer_config: &Value) -> Result<Option<String>> {
    let own_file = dir.join("chat_template.jinja");
    if own_file.exists() {
        return read(&own_file).map(Some).with_context(|| format!("cannot read {}", own_file.display()));
    }
    let side_file: Value = json::read_if_present(&dir.join("chat_template.json"))?.unwrap_or_default();
    if let Some(source) = [&side_file, tokenizer_config].into_iter().find_map(|file| default_of(&file[NAME])) {
        return Ok(Some(source.into()));
    }
    let config: Value = json::read_if_present(&dir.join("config.json"))?.unwrap_or_default();
    Ok((config["model_type"] == "deepseek_v4").then(|| DEEPSEEK_V4.into()))
}

/// The entry is one template, or a list of named ones.
fn default_of(entry: &Value) -> Option<&str> {
    match entry.as_array().map(Vec::as_slice) {
        Some([only]) => only["template"].as_str(),
        Some(named) => named.iter().find(|one| one["name"] == "default")?["template"].as_str(),
        None => entry.as_str(),
    }
}

pub struct Template {
    /// A template that does not compile fails chat requests and leaves completions working.
    environment: Result<Environment<'static>, String>,
    named_tokens: Map<String, Value>,
}

impl Template {
    pub fn new(source: &str, named_tokens: Map<String, Value>) -> Self {
        Self { environment: compile(source).map_err(|error| error.to_string()), named_tokens }
    }

    pub fn render(&self, messages: Vec<Value>, variables: Map<String, Value>) -> Result<String, PromptError> {
        let environment = self.environment.as_ref().map_err(|error| PromptError::Template(error.clone()))?;
        let mut context = self.named_tokens.clone();
        context.extend(["tools", "documents"].map(|unset| (unset.into(), Value::Null)));
        context.extend(variables);
        context.insert("messages".into(), messages.into());
        let rendered = environment.get_template(NAME).and_then(|template| template.render(Serde(&context)));
        rendered.map_err(|error| PromptError::Template(error.to_string()))
    }
}

fn compile(source: &str) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    python_text::install(&mut environment);
    // minijinja loops over none, and Jinja does not.
    environment.add_test("iterable", |value: &minijinja::Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_filter("tojson", python_json::tojson);
    environment.add_filter("fromjson", |text: &str| {
        let parsed: Value = serde_json::from_str(text).map_err(|error| failure(format!("fromjson: {error}")))?;
        Ok::<_, Error>(minijinja::Value::from(Serde(&parsed)))
    });
    environment.add_function("raise_exception", |message: String| Err::<String, _>(failure(message)));
    environment.add_function("strftime_now", strftime_now);
    // Jinja reads every kind of line end in the source as a line feed.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    environment.add_template_owned(NAME, without_generation_tags(&source))?;
    Ok(environment)
}

pub(super) fn failure(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut now = String::new();
    write!(now, "{}", chrono::Local::now().format(format))
        .map_err(|_| failure(format!("bad time format {format:?}")))?;
    Ok(now)
}

/// `{% generation %}` marks the assistant's words for training. It becomes a block that is always taken, which trims
/// the white space around it in the same way.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |piece: &str| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation") => piece.replacen("generation", "if true", 1),
            Some("endgeneration") => piece.replacen("endgeneration", "endif", 1),
            _ => piece.to_owned(),
        }
    };
    source.split_inclusive("{%").map(rewrite).collect()
}
