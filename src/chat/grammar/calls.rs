//! The rules of an answer that may or must be tool calls.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::source::{Source, literal, without_tag};
use super::{gemma, json_schema, xml};
use crate::chat::reply::{self, CALL, CALL_END, Syntax, dsml};
use crate::chat::schema::{Kind, branches, for_each_schema, items, own_kinds};
use crate::chat::{RuleError, RuleField, Tool};

/// Any text that the reader would not take for a call in Llama's syntax.
const NOT_A_BARE_CALL: &str =
    r#"/(?s:.*)/ & ~/\s*(<tool_call>|(<\|python_tag\|>)?\s*\{\s*("name"|"type"\s*:\s*"function"))(?s:.*)/"#;

pub struct CallRules<'a> {
    /// Those that may be called.
    pub tools: &'a [Tool],
    pub syntax: Syntax,
    pub required: bool,
    pub parallel: bool,
}

/// A call's arguments.
pub struct Arguments {
    pub expression: String,
    pub as_json: HashSet<String>,
}

impl CallRules<'_> {
    /// Writes the start rule. Where no call is required, the answer may be `document`, or any text if there is none.
    pub(super) fn write(&self, source: &mut Source, document: Option<&str>) -> Result<Vec<HashSet<String>>, RuleError> {
        if self.tools.is_empty() {
            source.define("start", document.unwrap_or("/(?s:.*)/"));
            return Ok(Vec::new());
        }
        match self.syntax {
            Syntax::Xml => xml::QWEN.define_terminals(source),
            Syntax::Glm => xml::GLM.define_terminals(source),
            Syntax::Dsml => xml::DSML.define_terminals(source),
            Syntax::Gemma => gemma::define_rules(source),
            Syntax::Json | Syntax::BareJson => {}
        }
        let (mut bodies, mut as_json) = (Vec::new(), Vec::new());
        for tool in self.tools {
            let refused = |error| format!("the schema of the tool {:?} cannot be enforced: {error}", tool.name);
            let arguments = self.arguments(tool, source).map_err(|error| RuleField::Tools.error(refused(error)))?;
            bodies.push(self.body(&tool.name, &arguments.expression));
            as_json.push(arguments.as_json);
        }
        source.define("body", &bodies.join(" | "));
        let tag = match self.syntax {
            Syntax::Json | Syntax::Xml | Syntax::Glm => literal(CALL),
            Syntax::Dsml => literal(dsml::BLOCK),
            Syntax::BareJson => String::new(),
            Syntax::Gemma => reply::gemma::CALL.into(),
        };
        source.define("calls", &self.after_first_tag(&tag));
        let text = without_tag(if self.syntax == Syntax::Dsml { dsml::MARKER } else { &CALL[1..] });
        let calls = format!("GAP? {tag} calls");
        let start = match document {
            _ if self.required => calls,
            Some(document) => format!("{calls} | {document}"),
            None if self.syntax == Syntax::BareJson => format!("{calls} | {}", source.terminal(NOT_A_BARE_CALL)),
            None if self.syntax == Syntax::Gemma => format!("{} ({tag} calls)?", source.terminal(&text)),
            None => {
                let text = source.terminal(&text);
                format!("{} calls | {text}", source.terminal(&format!("{text} {tag}")))
            }
        };
        source.define("start", &start);
        Ok(as_json)
    }

    /// The calls from just inside the first `tag`, which opens each of them or, in DSML, the block of them all.
    fn after_first_tag(&self, tag: &str) -> String {
        let block_end = literal(&format!("\n{}", dsml::BLOCK_END));
        match (self.syntax, self.parallel) {
            (Syntax::Dsml, true) => format!("body+ {block_end} GAP?"),
            (Syntax::Dsml, false) => format!("body {block_end}"),
            (_, true) => format!("body (GAP? {tag} body)* GAP?"),
            (_, false) => "body".into(),
        }
    }

    /// A call after its opening tag, spaced as the templates write it.
    fn body(&self, name: &str, arguments: &str) -> String {
        let quoted = Value::from(name);
        let ending = |text: &str| literal(&format!("{text}{CALL_END}"));
        let (head, tail) = match self.syntax {
            Syntax::Json => (format!("\n{{\"name\": {quoted}, \"arguments\": "), ending("}\n")),
            Syntax::BareJson => (format!("{{\"name\": {quoted}, \"parameters\": "), literal("}")),
            Syntax::Xml => (format!("\n<function={name}>\n"), ending("</function>\n")),
            Syntax::Gemma => (format!("call:{name}"), reply::gemma::CALL_END.into()),
            Syntax::Glm => (name.into(), ending("")),
            // A call without arguments has an empty line in their place.
            Syntax::Dsml => {
                (format!("\n{}{name}{}\n", dsml::NAME, dsml::NAME_END), format!(r#""\n"? {}"#, literal(dsml::CALL_END)))
            }
        };
        format!("{} {arguments} {tail}", literal(&head))
    }

    /// A strict tool is held to its schema. So is a required call, as far as that can be done. The rest are free.
    fn arguments(&self, tool: &Tool, source: &mut Source) -> Result<Arguments, String> {
        let mut held_to = |schema: &Value| {
            let expression = match self.syntax {
                Syntax::Xml => return xml::QWEN.arguments(schema, tool.strict, source),
                Syntax::Glm => return xml::GLM.arguments(schema, tool.strict, source),
                Syntax::Dsml => return xml::DSML.arguments(schema, tool.strict, source),
                Syntax::Gemma => gemma::arguments(schema, tool.strict, source)?,
                Syntax::Json | Syntax::BareJson => source.part(json_schema::grammar(schema, tool.strict)?)?,
            };
            Ok(Arguments { expression, as_json: HashSet::new() })
        };
        let anything = json!({"type": "object"});
        match (tool.strict || self.required).then(|| object_schema(&tool.parameters).and_then(|own| held_to(&own))) {
            Some(own) if own.is_ok() || tool.strict => own,
            _ => held_to(&anything),
        }
    }
}

/// `parameters` as the schema of an object.
fn object_schema(parameters: &Value) -> Result<Value, String> {
    json_schema::check_size(parameters)?;
    let mut schema = if parameters.is_null() { json!({"properties": {}}) } else { parameters.clone() };
    let kinds: Vec<_> = branches(&schema, vec![&schema]).into_iter().flat_map(own_kinds).collect();
    if !schema.is_object() || kinds.iter().any(|&kind| kind != Kind::Object) {
        return Err("its type must be object".into());
    }
    close_objects(&mut schema);
    // Beside a recursive reference llguidance takes no other keyword.
    if kinds.is_empty() || schema.get("$ref").is_none() {
        schema["type"] = "object".into();
    }
    Ok(schema)
}

/// An object that lists its properties gets no others, unless it asks for them. Inside the arguments, one that lists
/// none is free.
fn close_objects(schema: &mut Value) {
    fn close(object: &mut Map<String, Value>) {
        let Some(Value::Object(listed)) = object.get("properties") else { return };
        let is_listed = |name: &Value| name.as_str().is_some_and(|name| listed.contains_key(name));
        let plain = json_schema::assertions_of(object).all(|word| ["type", "properties", "required"].contains(&word));
        if plain && object.get("required").is_none_or(|names| items(names).iter().all(is_listed)) {
            object.insert("additionalProperties".into(), false.into());
        }
    }
    // Where several schemas describe one object, closing one would rule out the properties of the rest.
    let mut combines = false;
    for_each_schema(schema, &mut |fields| {
        let words: Vec<_> = json_schema::assertions_of(fields).filter(|&word| word != "type").collect();
        let has_parts = words.iter().any(|word| ["$ref", "allOf", "anyOf", "oneOf"].contains(word));
        combines |= has_parts && words.len() > 1 || fields.get("allOf").is_some_and(|parts| items(parts).len() > 1);
        // Closed branches could exclude each other where the open ones do not.
        combines |= fields.contains_key("oneOf") && !fields.contains_key("discriminator");
    });
    schema.as_object_mut().into_iter().for_each(close);
    for_each_schema(schema, &mut |fields| {
        if !combines && fields.get("properties").is_some_and(|listed| *listed != json!({})) {
            close(fields);
        }
    });
}
