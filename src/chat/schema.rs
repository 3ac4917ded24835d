//! Ways through a JSON schema, and what it says about the type of a value.

use std::collections::HashSet;

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Null,
    Boolean,
    Integer,
    Number,
    String,
    Array,
    Object,
}

impl Kind {
    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(_) => Self::Boolean,
            Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => Self::Integer,
            Value::Number(_) => Self::Number,
            Value::String(_) => Self::String,
            Value::Array(_) => Self::Array,
            Value::Object(_) => Self::Object,
        }
    }

    fn named(name: &Value) -> Option<Self> {
        Some(match name.as_str()? {
            "null" => Self::Null,
            "boolean" => Self::Boolean,
            "integer" => Self::Integer,
            "number" => Self::Number,
            "string" => Self::String,
            "array" => Self::Array,
            "object" => Self::Object,
            _ => return None,
        })
    }
}

/// The kinds that `root` declares for its property `key`, through unions and references. Empty if it names none.
pub fn kinds_of_property(root: &Value, key: &str) -> Vec<Kind> {
    let objects = branches(root, vec![root]);
    let mut declared: Vec<_> = objects.iter().filter_map(|object| object["properties"].get(key)).collect();
    if declared.is_empty() {
        declared.extend(objects.iter().filter_map(|object| object.get("additionalProperties")));
    }
    let mut kinds: Vec<_> = branches(root, declared).into_iter().flat_map(own_kinds).collect();
    kinds.sort();
    kinds.dedup();
    kinds
}

/// The kinds that one schema names itself.
pub fn own_kinds(schema: &Value) -> Vec<Kind> {
    let mut kinds: Vec<_> = match &schema["type"] {
        Value::Null => listed_values(schema).map(Kind::of).collect(),
        Value::Array(names) => names.iter().filter_map(Kind::named).collect(),
        name => Kind::named(name).into_iter().collect(),
    };
    // OpenAPI's way to say it.
    kinds.extend((schema["nullable"] == true).then_some(Kind::Null));
    kinds
}

/// Those of its `enum` and its `const`.
pub fn listed_values(schema: &Value) -> impl Iterator<Item = &Value> {
    items(&schema["enum"]).iter().chain(schema.get("const"))
}

/// `schemas`, and all that they are made of by `$ref`, `anyOf`, `oneOf` and `allOf`, each once.
pub fn branches<'a>(root: &'a Value, mut schemas: Vec<&'a Value>) -> Vec<&'a Value> {
    let (mut found, mut seen) = (Vec::new(), HashSet::new());
    while let Some(schema) = schemas.pop() {
        if seen.insert(std::ptr::from_ref(schema)) {
            schemas.extend(referent(root, schema));
            schemas.extend(["anyOf", "oneOf", "allOf"].iter().flat_map(|&union| items(&schema[union])));
            found.push(schema);
        }
    }
    found
}

/// Changes `schema` and the schemas inside it, but not the data in `const`, `enum` or `default`.
pub fn for_each_schema(schema: &mut Value, change: &mut dyn FnMut(&mut Map<String, Value>)) {
    match schema {
        Value::Array(schemas) => schemas.iter_mut().for_each(|schema| for_each_schema(schema, change)),
        Value::Object(fields) => {
            change(fields);
            for (keyword, value) in fields {
                match (keyword.as_str(), value) {
                    ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                        named.values_mut().for_each(|schema| for_each_schema(schema, change));
                    }
                    (
                        "anyOf"
                        | "oneOf"
                        | "allOf"
                        | "items"
                        | "prefixItems"
                        | "additionalItems"
                        | "additionalProperties",
                        inner,
                    ) => {
                        for_each_schema(inner, change);
                    }
                    _ => {}
                }
            }
        }
        _ => {}
    }
}

/// What the schema's `$ref` points to inside `root`.
pub fn referent<'a>(root: &'a Value, schema: &Value) -> Option<&'a Value> {
    let pointer = schema["$ref"].as_str()?.strip_prefix('#')?;
    root.pointer(&percent_decode_str(pointer).decode_utf8().ok()?)
}

/// Nothing, unless `list` is a list.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
