//! GLM's and DeepSeek's calls, read freely and held to schemas.

use super::*;
use crate::chat::fixture::{deepseek, glm, ids, qwen};

fn free(chat: &Chat, thinking: bool) -> Plan {
    let tools = ["f", "f g", "fg"].map(|name| tool(name, json!({"text": {"type": "string"}})));
    plan(chat, question(thinking), offering(&tools)).unwrap()
}

/// With a strict tool `f`, which must have an `x` that fits `schema`.
fn held_to(chat: &Chat, schema: &Value, choice: ToolChoice) -> Plan {
    let parameters = json!({"properties": {"x": schema}, "required": ["x"]});
    let tool = Tool { name: "f".into(), parameters, strict: true, ..Tool::default() };
    plan(chat, question(false), Rules { choice, ..offering(&[tool]) }).unwrap()
}

#[test]
fn a_string_arrives_byte_for_byte_even_with_closing_tags_in_it() {
    for text in [
        "",
        "\n\t\"quoted\" \\ 🦀 \r\n",
        "</arg_value> ends it, and </tool_call> the call</arg_",
        "</arg_value><arg_key>\n</｜DSML｜parameter>\n<｜DSML｜parameter> or </｜DSML｜invoke>",
    ] {
        for (chat, script) in [
            (glm(), glm_call("f", &[("text", text), ("n", "1")])),
            (deepseek(), dsml_call("f", &[("text", true, text), ("n", false, "1")])),
        ] {
            let reply = says(&chat, &free(&chat, false), &script);
            assert_eq!((reply.parsed_calls(), &*reply.text), (json!([["f", {"text": text, "n": 1}]]), ""));
        }
    }
}

#[test]
fn common_slips_are_read() {
    let whole = dsml_call("f", &[("text", true, "7")]);
    for (chat, script) in [
        (glm(), "<tool_call> f\n<arg_key>text</arg_key>\n<arg_value>7</arg_value>\n</tool_call>\n".to_owned()),
        (glm(), "<tool_call>f<arg_key>text</arg_key><arg_value>7</arg_value>".into()),
        (glm(), "<tool_call>f<arg_key>text</arg_key><arg_value>7</tool_call>".into()),
        (deepseek(), dsml_invoke("f", &[("text", true, "7")])),
        (deepseek(), whole.replace('\n', "")),
        (deepseek(), whole.replace(" string=\"true\"", "")),
        (deepseek(), whole.replace("</｜DSML｜invoke>", "")),
        (deepseek(), whole.replace("</｜DSML｜parameter>\n", "")),
    ] {
        let reply = says(&chat, &free(&chat, false), &script);
        assert_eq!((reply.parsed_calls(), &*reply.text), (json!([["f", {"text": "7"}]]), ""), "{script}");
    }
}

#[test]
fn calls_follow_text_or_end_the_reasoning_and_those_to_other_tools_stay_text() {
    let names = ["f g", "fg", "f"];
    for (chat, calls, other) in [
        (glm(), names.map(|name| glm_call(name, &[])).concat(), glm_call("fgh", &[("a", "1")])),
        (deepseek(), dsml_block(&names.map(|name| dsml_invoke(name, &[])).concat()), dsml_call("fgh", &[])),
    ] {
        let (script, meant) = (format!("Here.\n\n{calls}"), json!(names.map(|name| json!([name, {}]))));
        let [answered, unclosed] = [false, true].map(|thinking| says(&chat, &free(&chat, thinking), &script));
        assert_eq!((&answered.parsed_calls(), &*answered.text), (&meant, "Here."));
        assert_eq!((&unclosed.parsed_calls(), &*unclosed.reasoning), (&meant, "Here."));
        assert_eq!(says(&chat, &free(&chat, false), &other), Reply { text: other, ..Reply::default() });

        let single = Rules { parallel: false, ..offering(&names.map(|name| tool(name, json!({})))) };
        let reply = says(&chat, &plan(&chat, question(false), single).unwrap(), &calls);
        assert_eq!((reply.parsed_calls(), &*reply.text), (json!([["f g", {}]]), ""));
    }
}

#[test]
fn dsml_s_attribute_decides_a_type_where_the_schema_leaves_a_choice() {
    let (chat, kind, long) = (deepseek(), |name: Value| json!({"type": name}), json!("a\"\n".repeat(600)));
    for (schema, is_string, written, meant) in [
        (json!({}), true, "12", json!("12")),
        (json!({}), false, "12", json!(12)),
        (json!({}), true, "\"a\"", json!("\"a\"")),
        (json!({}), false, "\"a\\n\"", json!("a\n")),
        (json!({}), false, &long.to_string(), long.clone()),
        (json!({}), false, "\"a\" b", json!("\"a\" b")),
        (json!({}), false, "[broken", json!("[broken")),
        (kind(json!(["string", "null"])), true, "null", json!("null")),
        (kind(json!("string")), false, "null", json!(null)),
        (kind(json!("string")), false, "12", json!("12")),
        (kind(json!("integer")), true, "12", json!(12)),
    ] {
        let plan = plan(&chat, question(false), offering(&[tool("f", json!({"x": schema}))])).unwrap();
        let calls = says(&chat, &plan, &dsml_call("f", &[("x", is_string, written)])).parsed_calls();
        assert_eq!(calls, json!([["f", {"x": meant}]]), "{schema} for {written}");
    }
}

#[test]
fn values_are_held_to_their_schemas() {
    let (string, markup) =
        (json!({"type": "string"}), "\"</arg_value></tool_call></｜DSML｜parameter></｜DSML｜invoke>");
    let nullable = json!({"type": ["string", "null"], "maxLength": 1});
    for (schema, meant, refused) in [
        (string.clone(), json!("\n<a>\"</arg_"), json!("</arg_value>a</｜DSML｜parameter>b")),
        (json!({"type": "string", "minLength": 1, "maxLength": 2}), json!("é1"), json!("abc")),
        (json!({"enum": ["on", "7"]}), json!("7"), json!("off")),
        (nullable.clone(), json!(null), json!("ab")),
        (nullable, json!("1"), json!(12)),
        (json!({"type": "integer", "minimum": 5}), json!(5), json!(4)),
        (json!({"type": "array", "items": string}), json!([markup]), json!([1])),
    ] {
        type Spell = fn(&Value) -> String;
        let spellings: [(Chat, Spell); 2] = [
            (glm(), |value| glm_call("f", &[("x", &bare(value))])),
            (deepseek(), |value| dsml_call("f", &[("x", value.is_string(), &bare(value))])),
        ];
        for (chat, call) in spellings {
            let plan = held_to(&chat, &schema, ToolChoice::Required);
            assert!(accepts(&chat, &plan, &call(&meant)), "{schema} refuses {}", call(&meant));
            assert_eq!(says(&chat, &plan, &call(&meant)).parsed_calls(), json!([["f", {"x": meant}]]));
            assert!(!accepts(&chat, &plan, &call(&refused)), "{schema} takes {}", call(&refused));
        }
    }
}

#[test]
fn dsml_keeps_a_string_bare_in_a_union_unless_it_has_to_be_checked() {
    let (chat, string) = (deepseek(), json!({"type": "string"}));
    for (schema, may_be_bare) in [
        (json!({}), true),
        (json!({"anyOf": [string, {"type": "integer"}]}), true),
        (json!({"type": ["string", "integer"]}), true),
        (json!({"type": "string", "pattern": "^[0-9]+$"}), false),
        (json!({"allOf": [string, {"maxLength": 2}]}), false),
    ] {
        let plan = held_to(&chat, &schema, ToolChoice::Named("f".into()));
        for (is_string, written) in [(true, "12"), (false, "\"12\"")] {
            let script = dsml_call("f", &[("x", is_string, written)]);
            assert_eq!(accepts(&chat, &plan, &script), may_be_bare || !is_string, "{schema} for {script}");
            assert_eq!(says(&chat, &plan, &script).parsed_calls(), json!([["f", {"x": "12"}]]));
        }
    }
}

#[test]
fn no_call_gets_past_a_grammar_in_other_markup() {
    let scripts = [glm_call("f", &[]), xml_call("f", &[]), dsml_call("f", &[]), dsml_invoke("f", &[])];
    for chat in [qwen(), glm(), deepseek()] {
        let plan = held_to(&chat, &json!({"type": "integer"}), ToolChoice::Auto);
        for script in scripts.iter().flat_map(|script| [script.clone(), format!("So: {script}")]) {
            assert!(!accepts(&chat, &plan, &script) || says(&chat, &plan, &script).calls.is_empty(), "{script}");
        }
    }
}

#[test]
fn the_tags_that_a_grammar_forces_are_drafted_as_their_tokens() {
    for (chat, call) in [(glm(), glm_call("f", &[("x", "on")])), (deepseek(), dsml_call("f", &[("x", true, "on")]))] {
        let mut guard = held_to(&chat, &json!({"const": "on"}), ToolChoice::Named("f".into())).start().0;
        let expected = ids(&chat, &call);
        let mut drafted = 0;
        for &token in &expected {
            let forced = guard.forced().first().copied();
            assert!(forced.is_none_or(|forced| forced == token), "{call}");
            drafted += usize::from(forced.is_some());
            guard.advance(token);
        }
        assert!(drafted + 3 >= expected.len(), "{drafted} tokens of {call}");
    }
}
