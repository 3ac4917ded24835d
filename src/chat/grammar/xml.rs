//! Holds the arguments of calls in XML tags to a schema: Qwen's, GLM's and DeepSeek's.
//!
//! They write a string bare and anything else as JSON. A string with a pattern or a format, and one in a union
//! with other types, is written as JSON too, since only then can it be both checked and told from those types.

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::Value;

use super::calls::Arguments;
use super::json_schema::{self, assertions, standing_alone};
use super::source::{Source, literal, without_tag};
use crate::chat::reply::{ArgumentTags, MAX_KEY_BYTES, dsml, glm, xml};
use crate::chat::schema::{Kind, branches, listed_values, own_kinds, referent};

/// How a syntax writes an argument.
pub struct Spelling {
    tags: ArgumentTags,
    /// What stands between the key's tags and the value.
    before_string: &'static str,
    before_json: &'static str,
    /// What stands on either side of the closing tag.
    before_end: &'static str,
    after_end: &'static str,
}

pub const QWEN: Spelling =
    Spelling { tags: xml::TAGS, before_string: "\n", before_json: "\n", before_end: "\n", after_end: "\n" };
pub const GLM: Spelling =
    Spelling { tags: glm::TAGS, before_string: glm::VALUE, before_json: glm::VALUE, before_end: "", after_end: "" };
pub const DSML: Spelling = Spelling {
    tags: dsml::TAGS,
    before_string: dsml::STRING,
    before_json: dsml::JSON,
    before_end: "",
    after_end: "\n",
};

/// The terminals of a value that is a simple string or null.
#[derive(Default)]
struct Simple {
    strings: Vec<String>,
    null: bool,
}

impl Spelling {
    pub fn define_terminals(&self, source: &mut Source) {
        let ArgumentTags { key, key_end, value_end } = self.tags;
        if self.before_end.is_empty() {
            source.define("BARE", &without_tag(&value_end[1..]));
        } else {
            // By lines, so that a mask can take whole slices of the vocabulary.
            source.define("LINE", &format!(r"/[^\n]*/ & ~({} /.*/)", literal(value_end)));
            source.define("BARE", r#"LINE ("\n" LINE)*"#);
        }
        source.define("VALUE_END", &literal(&[self.before_end, value_end, self.after_end].concat()));
        let any_key = format!(r"{} /[^{}\n]{{1,64}}/ {}", literal(key), &key_end[..1], literal(key_end));
        let [string, json] = [self.before_string, self.before_json].map(literal);
        source.define("ANY_ARGUMENT", &format!("{any_key} ({string} | {json}) BARE VALUE_END"));
    }

    /// The schema's properties, in its order.
    pub fn arguments(&self, root: &Value, exact: bool, source: &mut Source) -> Result<Arguments, String> {
        let object = referent(root, root).filter(|_| assertions(root) == ["$ref"]).unwrap_or(root);
        let supported = ["type", "properties", "required", "additionalProperties"];
        if let Some(keyword) = assertions(object).into_iter().find(|keyword| !supported.contains(keyword)) {
            return Err(format!("{keyword} is not supported at the top of a schema in this model's calls"));
        }
        let others = json_schema::other_properties(object);
        let properties = json_schema::properties(object);

        let mut arguments = Arguments { expression: String::new(), as_json: HashSet::new() };
        if properties.is_empty() && *others != false {
            if !assertions(others).is_empty() {
                return Err(
                    "additionalProperties with a schema needs properties beside it in this model's calls".into()
                );
            }
            arguments.expression = "ANY_ARGUMENT*".into();
        }
        let required: HashSet<_> = json_schema::required(object).collect();
        for (key, schema) in properties {
            if key.len() > MAX_KEY_BYTES || key.contains('\n') || key.contains(self.tags.key_end) {
                return Err(format!("this model's calls cannot spell the property {:?}", format!("{key:.64}")));
            }
            let nodes = branches(root, vec![schema]);
            source.visit(nodes.len())?;
            let mut forms = Vec::new();
            let mut form = |before: &str, value: String| {
                forms.push(format!("{} {value}", literal(&[self.tags.key, key, self.tags.key_end, before].concat())));
            };
            let strings = match self.simple_value(root, &nodes) {
                Some(Simple { mut strings, null }) => {
                    match null {
                        true if self.marks_strings() => form(self.before_json, literal("null") + " VALUE_END"),
                        true => strings.push(literal("null")),
                        false => {}
                    }
                    strings
                }
                None => {
                    arguments.as_json.insert(key.into());
                    let json = source.part(json_schema::grammar(&standing_alone(root, schema), exact)?)?;
                    form(self.before_json, json + " VALUE_END");
                    Vec::from_iter((self.marks_strings() && takes_any_string(&nodes)).then(|| "BARE".to_owned()))
                }
            };
            if !strings.is_empty() {
                form(self.before_string, source.terminal(&format!("({}) VALUE_END", strings.join(" | "))));
            }
            let optional = if required.contains(key) { "" } else { "?" };
            arguments.expression += &format!("({}){optional} ", forms.join(" | "));
        }
        Ok(arguments)
    }

    /// Whether the markup tells a string from JSON, so that one can stay bare in a union.
    fn marks_strings(&self) -> bool {
        self.before_string != self.before_json
    }

    /// None unless the branches of a value's schema make it a simple string or null.
    fn simple_value(&self, root: &Value, nodes: &[&Value]) -> Option<Simple> {
        let mut simple = Simple::default();
        let nullable = nodes.iter().any(|node| own_kinds(node).contains(&Kind::Null));
        for node in nodes {
            let (keywords, kinds) = (assertions(node), own_kinds(node));
            let only = |known: &[&str]| keywords.iter().all(|keyword| known.contains(keyword));
            if keywords == ["anyOf"] || (keywords == ["$ref"] && referent(root, node).is_some()) {
                continue;
            } else if kinds.is_empty() || kinds.iter().any(|kind| ![Kind::String, Kind::Null].contains(kind)) {
                return None;
            } else if only(&["type", "minLength", "maxLength"]) {
                for kind in kinds {
                    match kind {
                        Kind::Null => simple.null = true,
                        _ => simple.strings.push(of_length(node)?),
                    }
                }
            } else if only(&["type", "enum"]) || only(&["type", "const"]) {
                for value in listed_values(node).filter(|value| kinds.contains(&Kind::of(value))) {
                    let misread = |text: &str| {
                        text.contains(self.tags.value_end) || nullable && ["null", "None"].contains(&text.trim())
                    };
                    match value.as_str() {
                        Some(text) if misread(text) => return None,
                        Some(text) => simple.strings.push(literal(text)),
                        None => simple.null = true,
                    }
                }
            } else {
                return None;
            }
        }
        (simple.null || !simple.strings.is_empty()).then_some(simple)
    }
}

/// Whether the branches of a schema are a plain union, of which one sets no bounds on strings.
fn takes_any_string(nodes: &[&Value]) -> bool {
    let only_unites = |node: &&Value| match assertions(node)[..] {
        ["anyOf" | "$ref"] => true,
        ref keywords => !keywords.iter().any(|keyword| ["anyOf", "$ref", "oneOf", "allOf"].contains(keyword)),
    };
    let is_free = |node: &&Value| match assertions(node)[..] {
        [] => **node != false,
        ["type"] => own_kinds(node).contains(&Kind::String),
        _ => false,
    };
    nodes.iter().all(only_unites) && nodes.iter().any(is_free)
}

/// None for bounds that make no sense, which the schema compiler will name.
fn of_length(schema: &Value) -> Option<String> {
    let bound = |keyword| schema.get(keyword).map(u32::deserialize).transpose().ok();
    match (bound("minLength")?.unwrap_or(0), bound("maxLength")?) {
        (0, None) => Some("BARE".into()),
        (least, None) => Some(format!("(BARE & ~/(?s:.{{0,{}}})/)", least - 1)),
        (least, Some(most)) => (least <= most).then(|| format!("(BARE & /(?s:.{{{least},{most}}})/)")),
    }
}
