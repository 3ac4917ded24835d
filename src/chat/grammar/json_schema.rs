//! Prepares a JSON schema for llguidance, which refuses by name each keyword that it cannot enforce.

use llguidance::api::GrammarWithLexer;
use serde_json::{Map, Value, json};

use super::idioms::{self, is_idle};
use super::source::MAX_SOURCE_BYTES;
use crate::chat::schema::{for_each_schema, items};

const MAX_DEPTH: usize = 64;
/// Without a bound, a model that has lost its way writes white space up to its limit.
const BLANKS: &str = r"[\x20\x0A\x09]{1,32}";

/// Unless it is `exact`, what cannot be enforced is passed over.
pub fn grammar(schema: &Value, exact: bool) -> Result<GrammarWithLexer, String> {
    check_size(schema)?;
    let mut schema = match schema {
        Value::Object(_) => schema.clone(),
        Value::Bool(_) => json!({"allOf": [schema]}),
        _ => return Err("a schema must be an object".into()),
    };
    idioms::restate(&mut schema);
    // This also replaces any options of the caller's, which could turn refusals off.
    schema["x-guidance"] = json!({"whitespace_pattern": BLANKS, "lenient": !exact});
    Ok(GrammarWithLexer::from_json_schema(schema))
}

pub fn check_size(schema: &Value) -> Result<(), String> {
    if !is_within(schema, MAX_DEPTH) {
        Err(format!("the schema is nested more than {MAX_DEPTH} levels deep"))
    } else if schema.to_string().len() > MAX_SOURCE_BYTES {
        Err(format!("the schema is over the limit of {} KiB", MAX_SOURCE_BYTES >> 10))
    } else {
        Ok(())
    }
}

fn is_within(value: &Value, depth: usize) -> bool {
    match value {
        Value::Array(items) => depth > 0 && items.iter().all(|item| is_within(item, depth - 1)),
        Value::Object(fields) => depth > 0 && fields.values().all(|field| is_within(field, depth - 1)),
        _ => true,
    }
}

/// A part of `root` as a schema of its own. If it has references, it takes `root` along for them.
pub fn standing_alone(root: &Value, part: &Value) -> Value {
    if !part.to_string().contains("\"$ref\"") {
        return part.clone();
    }
    let mut alone = json!({"$defs": {"root": root}, "allOf": [part]});
    for_each_schema(&mut alone, &mut |fields| {
        fields.retain(|keyword, _| !["$id", "$schema"].contains(&keyword.as_str()));
        if let Some(Value::String(target)) = fields.get_mut("$ref")
            && (target == "#" || target.starts_with("#/"))
        {
            target.insert_str(1, "/$defs/root");
        }
    });
    alone
}

/// The keys that an object's schema lists or requires, each with its own schema.
pub fn properties(object: &Value) -> Vec<(&str, &Value)> {
    let listed = object["properties"].as_object().into_iter().flatten().map(|(key, schema)| (key.as_str(), schema));
    let unlisted = required(object).filter(|key| object["properties"].get(key).is_none());
    listed.chain(unlisted.map(|key| (key, other_properties(object)))).collect()
}

pub fn required(object: &Value) -> impl Iterator<Item = &str> {
    items(&object["required"]).iter().filter_map(Value::as_str)
}

/// The schema of the properties that an object does not list.
pub fn other_properties(object: &Value) -> &Value {
    object.get("additionalProperties").unwrap_or(&Value::Bool(true))
}

/// The keywords of `schema` itself that restrict a value, in any draft.
pub fn assertions(schema: &Value) -> Vec<&str> {
    schema.as_object().into_iter().flat_map(assertions_of).collect()
}

pub fn assertions_of(fields: &Map<String, Value>) -> impl Iterator<Item = &str> {
    const ALL: &str = "$ref $dynamicRef $recursiveRef allOf anyOf oneOf not if then else type enum const \
        multipleOf maximum exclusiveMaximum minimum exclusiveMinimum maxLength minLength pattern format \
        items prefixItems additionalItems unevaluatedItems maxItems minItems uniqueItems contains maxContains \
        minContains properties patternProperties additionalProperties unevaluatedProperties propertyNames required \
        maxProperties minProperties dependencies dependentRequired dependentSchemas";
    let fields = fields.iter().filter(|(keyword, value)| !is_idle(keyword, value));
    fields.map(|(keyword, _)| keyword.as_str()).filter(|keyword| ALL.split(' ').any(|one| one == *keyword))
}
