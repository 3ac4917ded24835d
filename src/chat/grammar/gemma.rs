//! Holds the arguments of Gemma's calls to a schema.
//!
//! llguidance compiles a schema to JSON alone, so objects, lists, strings and unions get their rules here, in Gemma's
//! spelling. A value that needs more, such as a pattern, is held to JSON, which the reader takes as well.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use serde_json::{Value, json};

use super::idioms;
use super::json_schema::{self, assertions, standing_alone};
use super::source::{Source, literal};
use crate::chat::reply::MAX_KEY_BYTES;
use crate::chat::reply::gemma::QUOTE;
use crate::chat::schema::{Kind, items, listed_values, own_kinds, referent};

const OF_NUMBERS: [&str; 5] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
const OF_OTHER_KINDS: [&str; 9] = [
    "type",
    "minLength",
    "maxLength",
    "items",
    "minItems",
    "maxItems",
    "properties",
    "required",
    "additionalProperties",
];
/// A key with one of these could be misread unless it is quoted.
const PUNCTUATION: &str = ":=,\"'{}[]";

pub fn define_rules(source: &mut Source) {
    source.define("KEY_WORD", r#"/[^\x00-\x20:=,"'{}\[\]]+/"#);
    source.define("KEY", &format!(r#"((KEY_WORD (" " KEY_WORD)*) & /.{{1,{}}}/) ":""#, MAX_KEY_BYTES / 4));
    // A longer exponent could overflow a client's floats.
    source.define("NUMBER", r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?/");
    source.define("string", &quoted("/(?s:.+)/?"));
    source.define("any_key", r#"KEY | string ":""#);
    source.define("any_list", r#""[" (any ("," any)*)? "]""#);
    source.define("any_object", r#""{" (any_key any ("," any_key any)*)? "}""#);
    source.define("any", r#"string | NUMBER | "true" | "false" | "null" | any_list | any_object"#);
}

/// The expression for an object that fits `schema`, braces included.
pub fn arguments(schema: &Value, exact: bool, source: &mut Source) -> Result<String, String> {
    let mut root = schema.clone();
    idioms::restate(&mut root);
    let own = Writer { root: &root, exact, source, referents: HashMap::new() }.value(&root);
    // A part that fails alone, such as an optional property that nothing fits, may do no harm to the whole.
    own.or_else(|_| source.part(json_schema::grammar(schema, exact)?))
}

struct Writer<'a, 'b> {
    root: &'a Value,
    exact: bool,
    source: &'a mut Source<'b>,
    /// The rule of each schema that a reference has led to.
    referents: HashMap<*const Value, String>,
}

impl Writer<'_, '_> {
    /// The name of a rule or a part.
    fn value(&mut self, schema: &Value) -> Result<String, String> {
        self.source.visit(1)?;
        let (keywords, kinds) = (assertions(schema), own_kinds(schema));
        let only = |known: &[&str]| keywords.iter().all(|keyword| known.contains(keyword));
        let choices = match (&keywords[..], referent(self.root, schema)) {
            ([], _) if schema.is_object() || *schema == true => return Ok("any".into()),
            (["$ref"], Some(target)) => return self.reference(target),
            (["allOf"], _) if items(&schema["allOf"]).len() == 1 => return self.value(&schema["allOf"][0]),
            (["anyOf"], _) => items(&schema["anyOf"]).iter().map(|one| self.value(one)).collect::<Result<_, _>>()?,
            _ if only(&[&OF_NUMBERS[..], &OF_OTHER_KINDS].concat()) => {
                kinds.iter().map(|&kind| self.of_kind(kind, schema)).collect::<Result<_, _>>()?
            }
            _ if only(&["type", "enum"]) || only(&["type", "const"]) => listed(schema, &kinds).unwrap_or_default(),
            _ => Vec::new(),
        };
        if choices.is_empty() {
            return self.source.part(json_schema::grammar(&standing_alone(self.root, schema), self.exact)?);
        }
        Ok(self.source.rule(&choices.join(" | ")))
    }

    fn reference(&mut self, target: &Value) -> Result<String, String> {
        if let Some(name) = self.referents.get(&std::ptr::from_ref(target)) {
            return Ok(name.clone());
        }
        let name = self.source.new_name("referent");
        self.referents.insert(target, name.clone());
        let value = self.value(target)?;
        self.source.define(&name, &value);
        Ok(name)
    }

    fn of_kind(&mut self, kind: Kind, schema: &Value) -> Result<String, String> {
        match kind {
            Kind::Null => Ok(literal("null")),
            Kind::Boolean => Ok(r#""true" | "false""#.into()),
            Kind::Integer | Kind::Number => {
                let bounds = OF_NUMBERS.iter().filter_map(|&keyword| Some((keyword, schema.get(keyword)?.clone())));
                let name = if kind == Kind::Integer { "integer" } else { "number" };
                let number = bounds.chain([("type", json!(name))]).collect();
                self.source.part(json_schema::grammar(&number, self.exact)?)
            }
            Kind::String => Ok(match bounds(schema, "minLength", "maxLength")? {
                (0, None) => "string".into(),
                (least, most) => quoted(&format!("/(?s:.{})/", times(least, most))),
            }),
            Kind::Array => {
                let (least, most) = bounds(schema, "minItems", "maxItems")?;
                if most == Some(0) {
                    return Ok(r#""[" "]""#.into());
                }
                let item = self.value(schema.get("items").unwrap_or(&Value::Bool(true)))?;
                let more = times(least.max(1) - 1, most.map(|most| most - 1));
                let more = if most == Some(1) { String::new() } else { format!(r#"("," {item}){more}"#) };
                Ok(format!(r#""[" ({item} {more}){} "]""#, if least == 0 { "?" } else { "" }))
            }
            Kind::Object => self.object(schema),
        }
    }

    /// The properties come in alphabetical order, in which the template shows them and the model writes them.
    fn object(&mut self, schema: &Value) -> Result<String, String> {
        let required: HashSet<_> = json_schema::required(schema).collect();
        let mut properties = json_schema::properties(schema);
        properties.sort_by_cached_key(|(key, _)| key.to_lowercase());

        // What may follow the opening brace, and what may follow an entry, built up from the last property.
        let (mut first, mut later) = (String::new(), String::new());
        let others = json_schema::other_properties(schema);
        if *others != false {
            let taken: Vec<_> = properties.iter().map(|(key, _)| literal(&format!("{key}:"))).collect();
            let key = match taken[..] {
                [] => "any_key".into(),
                _ => self.source.terminal(&format!("KEY & ~({})", taken.join(" | "))),
            };
            let entry = format!("{key} {}", self.value(others)?);
            later = self.source.rule(&format!(r#"("," {entry})*"#));
            first = self.source.rule(&format!("({entry} {later})?"));
        }
        for (key, property) in properties.into_iter().rev() {
            let entry = format!("{} {}", spelled_key(key), self.value(property)?);
            let (opening, following) = match required.contains(key) {
                true => (format!("{entry} {later}"), format!(r#""," {entry} {later}"#)),
                false if first.is_empty() => (format!("({entry})?"), format!(r#"("," {entry})?"#)),
                false => (format!("{entry} {later} | {first}"), format!(r#"("," {entry})? {later}"#)),
            };
            (first, later) = (self.source.rule(&opening), self.source.rule(&following));
        }
        Ok(format!(r#""{{" {first} "}}""#))
    }
}

/// The values of an `enum` or a `const`, if they are all strings or null.
fn listed(schema: &Value, kinds: &[Kind]) -> Option<Vec<String>> {
    let spelled = |value: &Value| match value {
        Value::String(text) if kinds.contains(&Kind::String) => Some(quoted(&literal(text))),
        Value::Null if kinds.contains(&Kind::Null) => Some(literal("null")),
        _ => None,
    };
    listed_values(schema).map(spelled).collect()
}

fn spelled_key(key: &str) -> String {
    let is_word = |word: &str| !word.is_empty() && !word.contains(|c| c < ' ' || PUNCTUATION.contains(c));
    match key.len() <= MAX_KEY_BYTES && key.split(' ').all(is_word) {
        true => literal(&format!("{key}:")),
        false => quoted(&literal(key)) + r#" ":""#,
    }
}

/// Lark takes a marker's name for its token, which no text can match.
fn quoted(expression: &str) -> String {
    format!("{QUOTE} {expression} {QUOTE}")
}

/// It fails on bounds that make no sense, which the schema compiler will name.
fn bounds(schema: &Value, lower: &str, upper: &str) -> Result<(i32, Option<i32>), String> {
    let bound = |keyword| schema.get(keyword).map(i32::deserialize).transpose().map_err(|error| error.to_string());
    let (least, most) = (bound(lower)?.unwrap_or(0), bound(upper)?);
    let in_order = (0..=most.unwrap_or(least)).contains(&least);
    in_order.then_some((least, most)).ok_or_else(|| format!("nothing fits {lower} and {upper}"))
}

fn times(least: i32, most: Option<i32>) -> String {
    format!("{{{least},{}}}", most.map(|most| most.to_string()).unwrap_or_default())
}
