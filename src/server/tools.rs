//! Tools as the dialects declare them, and their limits.
//!
//! Models know functions alone. A custom tool, which takes free text, is offered as a function of one string.

use serde_json::{Value, json};

use super::error::ApiError;
use super::fields::Fields;
use crate::chat::{Tool, ToolCall, ToolChoice};

pub const MAX_TOOLS: usize = 1024;
const MAX_SCHEMA_BYTES: usize = 256 << 10;
/// A custom tool's one argument.
const INPUT: &str = "input";

pub fn function(tool: &mut Fields, schema_field: &str) -> Result<Tool, ApiError> {
    let object = |schema: Value| schema.is_object().then_some(schema);
    Ok(Tool {
        name: tool.required_string("name")?,
        description: tool.string("description")?,
        parameters: tool.take_as(schema_field, "must be an object", object)?.unwrap_or_default(),
        strict: tool.boolean("strict")?.unwrap_or(false),
        ..Tool::default()
    })
}

/// The model is shown the tool's grammar, and is not held to it.
pub fn custom(tool: &mut Fields) -> Result<Tool, ApiError> {
    let mut about = "The tool's whole input, as plain text.".to_owned();
    if let Some(mut format) = tool.object("format")? {
        match format.required_string("type")?.as_str() {
            "text" => {}
            "grammar" => {
                let mut grammar = format.object("grammar")?.unwrap_or(format);
                let (syntax, definition) = (grammar.required_string("syntax")?, grammar.required_string("definition")?);
                about += &format!(" It must match this {syntax} grammar:\n{definition}");
            }
            _ => return Err(format.error("type", "must be text or grammar")),
        }
    }
    let properties = json!({INPUT: {"type": "string", "description": about}});
    Ok(Tool {
        name: tool.required_string("name")?,
        description: tool.string("description")?,
        parameters: json!({"type": "object", "properties": properties, "required": [INPUT]}),
        ..Tool::default()
    })
}

/// OpenAI's words for a `tool_choice` that names no tool.
pub fn mode(word: &str) -> Option<ToolChoice> {
    match word {
        "auto" => Some(ToolChoice::Auto),
        "none" => Some(ToolChoice::None),
        "required" => Some(ToolChoice::Required),
        _ => None,
    }
}

/// An earlier call's arguments as text. A string passes unchecked, since a client may keep a call that was cut short.
pub fn arguments(given: Option<Value>) -> String {
    match given {
        Some(Value::String(text)) => text,
        Some(parsed) => parsed.to_string(),
        None => "{}".into(),
    }
}

pub fn custom_call(id: String, name: String, input: &str) -> ToolCall {
    ToolCall { id, name, arguments: json!({INPUT: input}).to_string() }
}

pub(super) fn check_limits(tools: &[Tool]) -> Result<(), ApiError> {
    if tools.len() > MAX_TOOLS {
        return Err(ApiError::field("tools", &format!("is over the limit of {MAX_TOOLS} tools")));
    }
    let Some(tool) = tools.iter().find(|tool| tool.parameters.to_string().len() > MAX_SCHEMA_BYTES) else {
        return Ok(());
    };
    let rule = format!("gives {:.64} a schema over the limit of {} KiB", tool.name, MAX_SCHEMA_BYTES >> 10);
    Err(ApiError::field("tools", &rule))
}

/// Takes a custom tool's input out of its call's arguments, `{"input": "..."}`, as they are written.
#[derive(Default)]
pub struct CustomInput {
    place: Place,
    /// An escape that is not complete, or what may be the end of the arguments.
    held: String,
    /// The first half of a surrogate pair.
    half: Option<u16>,
}

#[derive(Clone, Copy, Default)]
enum Place {
    #[default]
    Key,
    Value,
    Text,
    /// In a value that is not a string. It passes as it is, so that the tool can object.
    Json,
    End,
}

impl CustomInput {
    pub fn read(&mut self, fragment: &str) -> String {
        let mut input = String::new();
        for character in fragment.chars() {
            match (self.place, character) {
                (Place::Key, ':') => self.place = Place::Value,
                (Place::Key | Place::End, _) | (Place::Value, ' ' | '\t' | '\r' | '\n') => {}
                (Place::Value, '"') => self.place = Place::Text,
                (Place::Value | Place::Json, _) => self.pass(character, &mut input),
                (Place::Text, _) if character == '\\' || !self.held.is_empty() => self.unescape(character, &mut input),
                (Place::Text, _) => {
                    input.extend(self.half.take().map(|_| char::REPLACEMENT_CHARACTER));
                    if character == '"' { self.place = Place::End } else { input.push(character) }
                }
            }
        }
        input
    }

    fn pass(&mut self, character: char, input: &mut String) {
        self.place = Place::Json;
        if !character.is_whitespace() {
            *input += &std::mem::take(&mut self.held);
        }
        if character == '}' || character.is_whitespace() { self.held.push(character) } else { input.push(character) }
    }

    fn unescape(&mut self, character: char, input: &mut String) {
        self.held.push(character);
        let hex = self.held.strip_prefix("\\u");
        if self.held.len() < if hex.is_some() { 6 } else { 2 } {
            return;
        }
        let unit = hex.and_then(|hex| u16::from_str_radix(hex, 16).ok());
        let escape = std::mem::take(&mut self.held);
        let mut units = Vec::from_iter(self.half.take());
        match unit {
            Some(0xd800..0xdc00) => self.half = unit,
            Some(unit) => units.push(unit),
            None => units.extend(serde_json::from_str(&format!("\"{escape}\"")).unwrap_or(escape).encode_utf16()),
        }
        *input += &String::from_utf16_lossy(&units);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn by_character(arguments: &str) -> String {
        let mut reader = CustomInput::default();
        arguments.chars().map(|character| reader.read(&character.to_string())).collect()
    }

    #[test]
    fn any_input_comes_back_out_of_its_arguments() {
        proptest!(seeded(256), |(input in "[\\\\\"u:}\n\\x00 ]{0,6}\\PC{0,6}")| {
            let escaped: String = input.encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect();
            for arguments in [json!({"input": input}).to_string(), format!("{{ \"input\" : \"{escaped}\" }}")] {
                prop_assert_eq!(&CustomInput::default().read(&arguments), &input);
                prop_assert_eq!(&by_character(&arguments), &input);
            }
        });
    }

    #[test]
    fn what_a_model_got_wrong_still_reaches_the_tool() {
        for (arguments, input) in [
            (r#"{"input": {"a": {}}}"#, r#"{"a": {}}"#),
            (r#"{"input": "\d \ud83e!"}"#, "\\d \u{fffd}!"),
            (r#"{"text": "cut\u00"#, "cut"),
            ("{}", ""),
        ] {
            assert_eq!(by_character(arguments), input);
        }
    }
}
