//! Tool calls under a grammar: strict, required, named and allowed.

use super::*;
use crate::chat::fixture::{TEMPLATE, chat, deepseek, gemma, glm, json_calls, qwen};

fn strict(name: &str, parameters: Value) -> Tool {
    Tool { name: name.into(), parameters, strict: true, ..Tool::default() }
}

fn tools() -> [Tool; 2] {
    let mut seek = tool("seek", json!({"line": {"type": "integer", "minimum": 1}}));
    seek.parameters["required"] = json!(["line"]);
    [Tool { strict: true, ..seek }, tool("note", json!({"text": {"type": "string"}}))]
}

type Spelling = fn(&str, &str, Value) -> String;

/// Each model, with the way that it writes a call of one argument.
fn models() -> [(Chat, Spelling); 7] {
    let json: Spelling = |name, key, value| {
        format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {{\"{key}\": {value}}}}}\n</tool_call>")
    };
    [
        (qwen(), |name, key, value| xml_call(name, &[(key, &bare(&value))])),
        (json_calls(), json),
        (glm(), |name, key, value| glm_call(name, &[(key, &bare(&value))])),
        (deepseek(), |name, key, value| dsml_call(name, &[(key, value.is_string(), &bare(&value))])),
        (gemma(), |name, key, value| gemma_call(name, &format!("{{{key}:{value}}}").replace('"', "`"))),
        (chat(Some(TEMPLATE)), json),
        (bare_calls(), |name, key, value| format!("{{\"name\": \"{name}\", \"parameters\": {{\"{key}\": {value}}}}}")),
    ]
}

#[test]
fn each_choice_allows_its_own_answers() {
    let only_note = |required| ToolChoice::Allowed { names: vec!["note".into()], required };
    for (chat, call) in models() {
        let (seek, note) = (call("seek", "line", json!(3)), call("note", "text", json!("hi")));
        let scripts = ["Hello.", "{}", &seek, &call("seek", "line", json!(0)), &note, &call("note", "other", json!(1))];
        for (choice, format, expected) in [
            (ToolChoice::Auto, None, [true, true, true, false, true, true]),
            (ToolChoice::Auto, Some(Format::JsonObject), [false, true, true, false, true, true]),
            (ToolChoice::Auto, Some(Format::Regex("H.*".into())), [true, false, true, false, true, true]),
            (ToolChoice::Required, None, [false, false, true, false, true, false]),
            (ToolChoice::Required, Some(Format::JsonObject), [false, false, true, false, true, false]),
            (ToolChoice::Named("seek".into()), None, [false, false, true, false, false, false]),
            (only_note(false), None, [true, true, false, false, true, true]),
            (only_note(true), None, [false, false, false, false, true, false]),
        ] {
            let rules = Rules { choice, format, ..offering(&tools()) };
            let plan = plan(&chat, question(false), rules.clone()).unwrap();
            for (at, (script, expected)) in scripts.iter().zip(expected).enumerate() {
                let reply = says(&chat, &plan, script);
                let served = accepts(&chat, &plan, script) && reply.calls_ended == usize::from(at >= 2);
                assert_eq!(served, expected, "{script:?} under {:?} and {:?}", rules.choice, rules.format);
            }
        }
    }
}

#[test]
fn calls_follow_text_and_each_other_as_the_rules_allow() {
    for (chat, call) in &models()[..6] {
        let seek = call("seek", "line", json!(3));
        let after_text = format!("Let me see.\n\n{seek}");
        let twice = format!("{seek}\n{seek}").replace("</｜DSML｜tool_calls>\n<｜DSML｜tool_calls>\n", "");
        for (choice, parallel, expected) in [
            (ToolChoice::Auto, true, [true, true]),
            (ToolChoice::Required, true, [false, true]),
            (ToolChoice::Required, false, [false, false]),
            (ToolChoice::Named("seek".into()), true, [false, false]),
        ] {
            let plan = plan(chat, question(false), Rules { choice, parallel, ..offering(&tools()) }).unwrap();
            assert_eq!([&after_text, &twice].map(|script| accepts(chat, &plan, script)), expected);
        }
        let document = json!({"example": "<tool_call><function=seek></function></tool_call>"}).to_string();
        let plan = plan(chat, question(false), Rules { format: Some(Format::JsonObject), ..offering(&tools()) });
        assert_eq!(says(chat, &plan.unwrap(), &document), Reply { text: document, ..Reply::default() });
    }
}

#[test]
fn xml_values_are_held_to_their_schemas() {
    let string = json!({"type": "string"});
    for (schema, written, meant, refused) in [
        (string.clone(), "\ta</parameter>\n\"b\"\n", json!("\ta</parameter>\n\"b\"\n"), "a\n</parameter>b"),
        (json!({"type": "string", "minLength": 1, "maxLength": 2}), "é1", json!("é1"), "abc"),
        (json!({"type": "string", "minLength": 1}), "12", json!("12"), ""),
        (json!({"enum": ["on", "off"]}), "off", json!("off"), "\"off\""),
        (json!({"anyOf": [{"$ref": "#/$defs/mode"}, {"type": "null"}]}), "null", json!(null), "slow"),
        (json!({"type": ["string", "null"], "enum": ["None"]}), "\"None\"", json!("None"), "null"),
        (json!({"type": "string", "pattern": "^[0-9]+$"}), "\"0042\"", json!("0042"), "\"4a\""),
        (json!({"type": "string", "format": "date"}), "\"2026-02-01\"", json!("2026-02-01"), "\"2026-13-01\""),
        (json!({"anyOf": [string, {"type": "integer", "minimum": 5}]}), "\"1\"", json!("1"), "1"),
        (json!({"type": "array", "items": {"$ref": "#/$defs/mode"}}), "[\"fast\"]", json!(["fast"]), "[\"slow\"]"),
        (json!({"type": "array", "items": {"$ref": "#"}}), "[{\"x\": []}]", json!([{"x": []}]), "[{}]"),
    ] {
        let parameters = json!({"$schema": "http://json-schema.org/draft-07/schema#", "type": "object",
            "properties": {"x": schema}, "required": ["x"], "$defs": {"mode": {"const": "fast"}}});
        let chat = qwen();
        let plan = plan(&chat, question(false), offering(&[strict("f", parameters)])).unwrap();
        assert!(accepts(&chat, &plan, &xml_call("f", &[("x", written)])), "{schema} refuses {written}");
        assert_eq!(says(&chat, &plan, &xml_call("f", &[("x", written)])).parsed_calls(), json!([["f", {"x": meant}]]));
        assert!(!accepts(&chat, &plan, &xml_call("f", &[("x", refused)])), "{schema} takes {refused}");
        assert!(!accepts(&chat, &plan, &xml_call("f", &[])), "x is required");
    }
}

#[test]
fn an_object_inside_the_arguments_gets_only_the_properties_that_it_lists() {
    let listing = |key: &str| json!({"type": "object", "properties": {key: {"type": "integer"}}});
    for (chat, call) in &models()[..4] {
        for (schema, takes_b) in [
            (listing("a"), false),
            (json!({"anyOf": [{"$ref": "#/$defs/a"}, {"type": "null"}]}), false),
            (json!({"type": "object", "properties": {}}), true),
            (json!({"allOf": [{"$ref": "#/$defs/a"}, listing("b")]}), true),
            (json!({"$ref": "#/$defs/a", "required": ["a"], "additionalProperties": true}), true),
        ] {
            let parameters = json!({"properties": {"x": schema}, "$defs": {"a": listing("a")}});
            let plan = plan(chat, question(false), offering(&[strict("f", parameters)])).unwrap();
            let taken = [json!({"a": 1}), json!({"a": 1, "b": 2})].map(|x| accepts(chat, &plan, &call("f", "x", x)));
            assert_eq!(taken, [true, takes_b], "{schema}");
        }
    }
}

#[test]
fn references_count_towards_the_limit_each_time_that_they_are_followed() {
    let link = |at: usize| json!({"$ref": format!("#/$defs/{at}")});
    let mut links: Value = (0..3000).map(|at| (at.to_string(), link(at + 1))).collect();
    links["3000"] = json!({"type": "string"});
    let properties: Value = (0..3000).map(|at| (at.to_string(), link(0))).collect();
    let tool = strict("f", json!({"properties": properties, "$defs": links}));
    assert!(plan(&qwen(), question(false), offering(&[tool])).err().unwrap().message.contains("4 MiB"));
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused_only_if_strict() {
    let unique = json!({"type": "object", "properties": {"a": {"type": "array", "uniqueItems": true}}});
    for (chat, parameters, cause) in [
        (qwen(), unique.clone(), "uniqueItems"),
        (gemma(), unique.clone(), "uniqueItems"),
        (gemma(), json!({"properties": {"a": {"$ref": "#/lost"}}}), "lost"),
        (json_calls(), unique, "uniqueItems"),
        (qwen(), json!({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}), "anyOf"),
        (qwen(), json!({"additionalProperties": {"type": "integer"}}), "additionalProperties"),
        (qwen(), json!({"properties": {"a>b": {}}}), "a>b"),
        (glm(), json!({"properties": {"a</arg_key>": {}}}), "a</arg_key>"),
        (deepseek(), json!({"properties": {"a\"b": {}}}), "cannot spell"),
        (qwen(), json!({"properties": {"a": {"type": "string", "minLength": 3, "maxLength": 2}}}), "minLength"),
        (json_calls(), json!({"type": "string"}), "must be object"),
        (json_calls(), json!({"properties": {"a": {"$ref": "#/lost"}}}), "lost"),
    ] {
        let required = |tool| Rules { choice: ToolChoice::Required, ..offering(&[tool]) };
        let tool = strict("f", parameters);
        let error = plan(&chat, question(false), required(tool.clone())).err().unwrap();
        assert!(error.field == RuleField::Tools && error.message.contains(cause), "{error}");
        assert!(error.message.contains("\"f\""), "{error}");
        let plan = plan(&chat, question(false), required(Tool { strict: false, ..tool })).unwrap();
        assert!(Reply::read(&plan, &babble(&plan, 1)).calls_ended > 0);
    }
}

#[test]
fn whatever_the_masks_allow_is_a_valid_call() {
    let properties = json!({
        "text": {"type": "string"},
        "level": {"type": "integer", "minimum": 1, "maximum": 9},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}},
    });
    let tools =
        [strict("f", json!({"properties": properties, "required": ["text", "level"]})), strict("g", json!(null))];
    for (chat, _) in models() {
        let plan = plan(&chat, question(true), Rules { choice: ToolChoice::Required, ..offering(&tools) }).unwrap();
        for seed in 0..30 {
            let reply = Reply::read(&plan, &babble(&plan, seed));
            assert!(reply.text.is_empty() && reply.calls_ended > 0, "{reply:?}");
            for call in reply.parsed_calls().as_array().unwrap().iter().filter(|call| **call != json!(["g", {}])) {
                let tags = schema::items(&call[1]["tags"]);
                assert!(call[0] == "f" && call[1]["text"].is_string(), "{call}");
                assert!((1..=9).contains(&call[1]["level"].as_u64().unwrap()), "{call}");
                assert!(tags.iter().all(|tag| tag == "a" || tag == "b"), "{call}");
            }
        }
    }
}

#[test]
fn hundreds_of_tools_make_one_grammar() {
    let properties = json!({"text": {"type": "string"}, "n": {"type": "integer"}, "flag": {"type": "boolean"}});
    let tools: Vec<_> = (0..512).map(|number| tool(&format!("tool{number}"), properties.clone())).collect();
    for (chat, call) in &models()[..5] {
        let plan = plan(chat, question(false), Rules { choice: ToolChoice::Required, ..offering(&tools) }).unwrap();
        assert!(accepts(chat, &plan, &call("tool511", "n", json!(1))));
        assert!(!accepts(chat, &plan, &call("tool511", "n", json!(true))));
    }
}
