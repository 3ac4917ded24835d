//! Reading tool calls that no grammar holds.

use proptest::prelude::*;

use super::*;
use crate::chat::fixture::{END, TEMPLATE, bytes, chat, deepseek, gemma, glm, ids, json_calls, qwen};
use crate::testing::seeded;

fn tools() -> Vec<Tool> {
    let text = json!({"type": "string"});
    vec![tool("read", json!({"path": text})), tool("write", json!({"path": text, "text": text}))]
}

fn reply(tools: &[Tool], script: &str) -> Reply {
    let chat = qwen();
    says(&chat, &plan(&chat, question(false), offering(tools)).unwrap(), script)
}

#[test]
fn a_string_arrives_byte_for_byte_even_with_closing_tags_in_it() {
    for text in [
        "\t\tlet n = 0;  \n",
        "\n\n",
        "",
        "\"quoted\" \\ 🦀\r\n",
        "let tag = \"</parameter>\"; // or </tool_call>\nend",
        "a</parameter>\n<parameter=path>\nb",
        "<parameter=x>\n1\n</parameter>\nis how it goes\n</parameter>\n</function>\nand so on\n</tool_call>",
    ] {
        let reply = reply(&tools(), &xml_call("write", &[("text", text), ("path", "a")]));
        assert_eq!((reply.parsed_calls(), &*reply.text), (json!([["write", {"text": text, "path": "a"}]]), ""));
    }
}

#[test]
fn the_schema_decides_a_value_s_type() {
    let kind = |name: &str| json!({"type": name});
    let long_list = Value::from(vec![-1.5; 400]).to_string();
    let long_text = format!("[{}]", "not JSON ".repeat(200));
    for (schema, text, expected) in [
        (kind("string"), "0042", json!("0042")),
        (kind("string"), "{\"a\": true}", json!("{\"a\": true}")),
        (json!({"anyOf": [kind("object"), kind("null")]}), "{\"depth\": 2}", json!({"depth": 2})),
        (kind("boolean"), "False", json!(false)),
        (kind("integer"), "soon", json!("soon")),
        (kind("integer"), " 42 ", json!(42)),
        (kind("integer"), "2.5", json!("2.5")),
        (kind("integer"), "true", json!("true")),
        (kind("number"), "-2", json!(-2)),
        (kind("array"), "['a']", json!("['a']")),
        (kind("array"), &long_list, json!(vec![-1.5; 400])),
        (kind("array"), &long_text, json!(long_text)),
        (json!({"type": ["string", "null"]}), "None", json!(null)),
        (json!({"type": ["string", "null"]}), "None of 7", json!("None of 7")),
        (json!({"type": ["string", "null"]}), "7", json!("7")),
        (json!({"enum": [1, 2]}), "2", json!(2)),
        (json!({"enum": ["1", "2"]}), "2", json!("2")),
        (json!({"$ref": "#/$defs/a%20code"}), "17", json!("17")),
        (json!({"allOf": [{"$ref": "#/$defs/circle"}]}), "17", json!(17)),
        (json!({}), "[1]", json!([1])),
        (json!({}), "None", json!("None")),
    ] {
        let mut tool = tool("f", json!({"x": schema}));
        let circle = json!({"anyOf": [{"$ref": "#/$defs/circle"}, kind("integer")]});
        tool.parameters["$defs"] = json!({"a code": kind("string"), "circle": circle});
        let calls = reply(&[tool], &xml_call("f", &[("x", text)])).parsed_calls();
        assert_eq!(calls, json!([["f", {"x": expected}]]), "{schema} for {text}");
    }
}

#[test]
fn every_syntax_and_its_common_slips_are_read() {
    let read = json!([["read", {"path": "a"}]]);
    for script in [
        "<tool_call><function=read><parameter=path>a</parameter></function></tool_call>",
        "<tool_call>\n<function=read>\n<parameter=path>\na</parameter>\n</function>\n</tool_call>",
        "<tool_call>\n<function=read>\n<parameter=path>\na\n</parameter>\n</tool_call>\n",
        "<tool_call>\n<function=read>\n<parameter=path>\na\n</parameter>\n</function>",
        "<tool_call>\n{\"name\": \"read\", \"arguments\": {\"path\": \"a\"}}\n</tool_call>",
        "<tool_call>{\"name\":\"r\\u0065ad\",\"arguments\":{\"path\":\"a\"},\"id\":{}}",
        "<tool_call>{\"name\": \"read\", \"arguments\": {\"path\": \"a\"}\n</tool_call>",
        "<tool_call>{\"name\": \"read\", \"arguments\": {\"path\": \"a\"}},\n</tool_call>",
        "<tool_call>{\"arguments\": {\"path\": \"a\"}, \"name\": \"read\"}</tool_call>",
        "<tool_call>{\"name\": \"read\", \"arguments\": \"{\\\"path\\\": \\\"a\\\"}\"}</tool_call>",
        "<tool_call>[{\"name\": \"read\", \"arguments\": {\"path\": \"a\"}}]</tool_call>",
        " {\"name\": \"read\", \"parameters\": {\"path\": \"a\"}}",
        "<|python_tag|>{\"type\": \"function\", \"name\": \"read\", \"parameters\": {\"path\": \"a\"}}",
    ] {
        let reply = reply(&tools(), script);
        assert_eq!((&reply.parsed_calls(), &*reply.text), (&read, ""), "{script}");
    }
    let list =
        r#"<tool_call>[{"name": "read"}, {"name": "write", "arguments": {"text": "}\"</tool_call>"}}]</tool_call>"#;
    assert_eq!(reply(&tools(), list).parsed_calls(), json!([["read", {}], ["write", {"text": "}\"</tool_call>"}]]));
}

#[test]
fn line_ends_and_tabs_inside_a_json_string_are_escaped() {
    let script = "<tool_call>{\"name\": \"write\", \"arguments\": {\n\t\"text\": \"a\n\tb\\n\"\n}}</tool_call>";
    assert_eq!(reply(&tools(), script).parsed_calls(), json!([["write", {"text": "a\n\tb\n"}]]));
}

#[test]
fn what_is_no_call_to_an_offered_tool_stays_text() {
    for script in [
        &xml_call("remove", &[("path", "a")]),
        "Use a <tool_call> tag. ",
        "<tool_call>\n{\"name\": \"remove\", \"arguments\": {}}\n</tool_call>",
        "<tool_call>{\"name\": read}</tool_call>",
        "<tool_call>{\"unfinished",
        "{\"name\": \"read\", \"age\": 3}",
        "Send {\"name\": \"read\", \"arguments\": {}}",
        "a <tool_",
    ] {
        assert_eq!(reply(&tools(), script), Reply { text: script.into(), ..Reply::default() });
    }
    assert_eq!(reply(&[], &xml_call("read", &[])).text, xml_call("read", &[]));
}

#[test]
fn a_name_need_only_be_declared() {
    let tools = ["List", "List Open Files", "a.b>\"c"].map(|name| tool(name, json!({})));
    for Tool { name, .. } in &tools {
        let json = format!("<tool_call>{}</tool_call>", json!({"name": name, "arguments": {}}));
        let reply = reply(&tools, &format!("Here.\n\n{}\n{json}", xml_call(name, &[])));
        assert_eq!((reply.parsed_calls(), &*reply.text), (json!([[name, {}], [name, {}]]), "Here."));
    }
}

#[test]
fn a_call_that_is_cut_short_is_not_closed_up_and_still_renders() {
    let dsml = dsml_call("write", &[("path", true, "a.rs"), ("text", true, "fn main()")]);
    for (chat, script) in [
        (qwen(), "<tool_call>\n<function=write>\n<parameter=path>\na.rs\n</parameter>\n<parameter=text>\nfn ma"),
        (
            glm(),
            "<tool_call>write<arg_key>path</arg_key><arg_value>a.rs</arg_value><arg_key>text</arg_key><arg_value>fn ma",
        ),
        (deepseek(), dsml.split_once("in()").unwrap().0),
        (json_calls(), "<tool_call>\n{\"name\": \"write\", \"arguments\": {\"path\": \"a.rs\", \"text\": \"fn ma"),
    ] {
        let cut = Reply::read(&plan(&chat, question(false), offering(&tools())).unwrap(), &ids(&chat, script));
        let arguments = "{\"path\": \"a.rs\", \"text\": \"fn ma".to_owned();
        assert_eq!((&cut.calls[..], cut.calls_ended), (&[("write".into(), arguments.clone())][..], 0));

        let mut history = talk(&[(Role::User, "Go."), (Role::Assistant, ""), (Role::Tool, "bad JSON")]);
        history.messages[1].calls.push(ToolCall { id: "1".into(), name: "write".into(), arguments });
        let prompt = chat.decode(&chat.encode(Prompt::Conversation(history), 9999).unwrap().tokens);
        assert!(prompt.contains("fn ma") && prompt.contains("bad JSON"), "{prompt}");
    }
}

#[test]
fn the_name_goes_out_at_once_and_a_long_argument_as_it_is_written() {
    let string = json!({"type": "string"});
    for (schema, opening, line) in [
        (&string, "<tool_call>\n<function=f>\n<parameter=x>\n", "let n = 0;\n"),
        (&json!({"type": ["string", "null"]}), "<tool_call>\n<function=f>\n<parameter=x>\n", "let n = 0;\n"),
        (&json!({"type": "array"}), "<tool_call>\n<function=f>\n<parameter=x>\n[", "{\"n\": 0},\n"),
        (&string, "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": \"", "let n = 0;\\n"),
        (&string, "<|tool_call>call:f{x:<|\"|>", "let n = 0;\n"),
        (&string, "<tool_call>f<arg_key>x</arg_key><arg_value>", "let n = 0;\n"),
        (&json!({}), "<｜DSML｜invoke name=\"f\">\n<｜DSML｜parameter name=\"x\" string=\"true\">", "12"),
        (&json!({}), "<|tool_call>call:f{x:[", "{n:0},"),
    ] {
        let chat = if opening.starts_with("<|") { gemma() } else { qwen() };
        let mut reader = plan(&chat, question(false), offering(&[tool("f", json!({"x": schema}))])).unwrap().start().1;
        assert_eq!(reader.read(&ids(&chat, opening))[0], Piece::CallStart("f".into()));
        let silent = (0..600).filter(|_| reader.read(&bytes(line)).is_empty()).count();
        assert!(silent <= if schema["type"] == "array" { 110 } else { 0 }, "{silent} lines of {schema} were held");
    }
}

#[test]
fn without_parallel_calls_the_reply_ends_with_the_first() {
    let chat = qwen();
    let plan = plan(&chat, question(false), Rules { parallel: false, ..offering(&tools()) }).unwrap();
    let call = ids(&chat, &xml_call("read", &[("path", "a")]));
    let (mut guard, twice) = (plan.start().0, call.repeat(2));
    assert_eq!(twice.iter().position(|&token| guard.advance(token) == Flow::Finished), Some(call.len() - 1));
    assert_eq!(Reply::read(&plan, &twice).parsed_calls(), json!([["read", {"path": "a"}]]));
}

#[test]
fn stop_strings_do_not_look_into_calls() {
    let chat = qwen();
    let plan = plan(&chat, question(false), Rules { stops: vec!["END".into()], ..offering(&tools()) }).unwrap();
    let reply = says(&chat, &plan, &format!("EN{}D and END more", xml_call("read", &[("path", "END")])));
    assert_eq!((reply.parsed_calls(), &*reply.text), (json!([["read", {"path": "END"}]]), "END and "));
}

#[test]
fn a_stop_string_may_reach_into_markup_that_turns_out_to_be_text() {
    let chat = qwen();
    let rules = Rules { stops: vec!["so <tool_call>{".into()], ..offering(&tools()) };
    let reply = says(&chat, &plan(&chat, question(false), rules).unwrap(), "Like so <tool_call>{\"a\": 1} and more");
    assert_eq!((reply.parsed_calls(), &*reply.text), (json!([]), "Like "));
}

#[test]
fn tools_and_choices_that_make_no_sense_are_refused() {
    let named = |name: &str| tool(name, json!({}));
    let allowed = ToolChoice::Allowed { names: vec!["a".into(), "c".into()], required: false };
    for (tools, choice, field, cause) in [
        (vec![named("a"), named("a")], ToolChoice::Auto, RuleField::Tools, "two tools are named \"a\""),
        (vec![named("")], ToolChoice::Auto, RuleField::Tools, "1 to 256 bytes"),
        (vec![named("a\nb")], ToolChoice::Auto, RuleField::Tools, "control characters"),
        (vec![named("a")], ToolChoice::Named("b".into()), RuleField::ToolChoice, "\"b\" is not among"),
        (vec![named("a")], allowed, RuleField::ToolChoice, "\"c\" is not among"),
        (vec![], ToolChoice::Required, RuleField::ToolChoice, "no tool is offered"),
    ] {
        let error = plan(&qwen(), question(false), Rules { choice, ..offering(&tools) }).err().unwrap();
        assert!(error.field == field && error.message.contains(cause), "{error:?}");
    }
    let foreign = "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}<call>{{ c }}{% endfor %}{% endfor %}";
    let error = plan(&chat(Some(foreign)), question(false), offering(&tools())).err().unwrap();
    assert!(error.message.contains("syntax for tool calls is not supported"), "{error}");
}

#[test]
fn neither_grouping_nor_spelling_changes_what_is_read() {
    const PARTS: &[&str] = &[
        "<tool_call>\n<function=write>\n",
        "<parameter=text>\n",
        "<parameter=n>",
        "\n</parameter>\n",
        "</parameter>",
        "</function>\n</tool_call>",
        "<tool_call>",
        "</tool_call>",
        "<tool_",
        "{\"name\": \"read\", \"arguments\": {",
        "{",
        "}",
        "}}",
        "\"",
        "\\",
        "[",
        ",",
        "\n",
        "\n\n",
        "    ",
        " ",
        "a",
        "12",
        "🦀",
        "END",
        "</think>",
    ];
    reads_alike(&qwen(), PARTS, &["</think>"]);
}

#[test]
fn neither_grouping_nor_the_spelling_of_text_changes_what_is_read_from_gemma() {
    const MARKED: &[&str] = &[
        "<|channel>thought\n",
        "<channel|>",
        "<|tool_call>call:write{",
        "<|tool_call>call:read{path:<|\"|>",
        "<|tool_call>",
        "<|\"|>",
        "<|\"|>}<tool_call|>",
        "<tool_call|>",
    ];
    const PLAIN: &[&str] =
        &["n:", ":", "=", ",", "{", "}", "[", "]", "\"", "'", "\\", "\n\n", "    ", "a", "12", "None", "🦀", "END"];
    reads_alike(&gemma(), &[MARKED, PLAIN].concat(), MARKED);
}

#[test]
fn neither_grouping_nor_spelling_changes_what_is_read_from_glm_or_deepseek() {
    const PLAIN: &[&str] = &["<", "</", "\"", "\\", "[", "\n", "\n\n", " ", "a", "12", "null", "🦀", "END", "</think>"];
    const GLM: &[&str] = &[
        "<tool_call>write<arg_key>text</arg_key><arg_value>",
        "<tool_call>read",
        "<tool_call>",
        "<arg_key>n</arg_key><arg_value>",
        "<arg_key>",
        "</arg_key>",
        "</arg_value>",
        "</arg_value></tool_call>",
        "</tool_call>",
    ];
    const DSML: &[&str] = &[
        "<｜DSML｜tool_calls>\n",
        "<｜DSML｜invoke name=\"write\">\n<｜DSML｜parameter name=\"text\" string=\"true\">",
        "<｜DSML｜invoke name=\"read\">",
        "<｜DSML｜parameter name=\"n\" string=\"false\">",
        "</｜DSML｜parameter>\n",
        "</｜DSML｜parameter>\n</｜DSML｜invoke>\n",
        "</｜DSML｜invoke>",
        "</｜DSML｜tool_calls>",
        "｜DSML｜",
    ];
    reads_alike(&glm(), &[GLM, PLAIN].concat(), &["</think>"]);
    reads_alike(&deepseek(), &[DSML, PLAIN].concat(), &["</think>"]);
}

/// Replies made of `parts` read the same in any groups of tokens, and with all but the `marked` spelled in bytes.
fn reads_alike(chat: &Chat, parts: &[&'static str], marked: &[&str]) {
    let parts = prop::collection::vec(prop::sample::select(parts.to_vec()), 0..24);
    proptest!(seeded(1024), |(parts in parts, flags: [bool; 3], sizes in prop::collection::vec(1..9_usize, 1..9))| {
        let [thinking, parallel, ends] = flags;
        let plan = plan(chat, question(thinking), Rules { stops: vec!["END".into()], parallel, ..offering(&tools()) });
        let (plan, end) = (plan.unwrap(), &[END][..usize::from(ends)]);
        let tokens = [&ids(chat, &parts.concat()), end].concat();
        let whole = Reply::read(&plan, &tokens);

        let ((mut guard, mut reader), mut rest, mut pieces) = (plan.start(), &tokens[..], Vec::new());
        for size in sizes.iter().cycle().take(tokens.len()) {
            let (group, was_over) = (rest.split_off(..rest.len().min(*size)).unwrap(), reader.ended());
            pieces.extend(reader.read(group));
            prop_assert!(was_over || reader.ended() == group.iter().any(|&token| guard.advance(token) == Flow::Finished));
        }
        prop_assert_eq!(&Reply::of([pieces, reader.finish(true)].concat()), &whole);

        let spelled = parts.iter().flat_map(|&part| if marked.contains(&part) { ids(chat, part) } else { bytes(part) });
        prop_assert_eq!(Reply::read(&plan, &[&spelled.collect::<Vec<_>>(), end].concat()), whole);
    });
}

#[test]
fn a_rendered_call_reads_back_with_the_same_arguments() {
    const PARTS: &[&str] = &[
        "\n",
        " ",
        "\t",
        "a",
        "1",
        "null",
        "\"",
        "\\",
        "é",
        "{",
        "a</parameter>",
        "</tool_call>",
        "</arg_value>a",
        "</｜DSML｜parameter>",
    ];
    let words = || prop::collection::vec(prop::sample::select(PARTS), 0..8).prop_map(|parts| parts.concat());
    let call = (words(), any::<i64>(), any::<bool>(), prop::collection::vec(words(), 0..3))
        .prop_map(|(text, n, flag, list)| json!({"text": text, "n": n, "flag": flag, "more": {"list": list}}));
    let kinds = [("text", "string"), ("n", "integer"), ("flag", "boolean"), ("more", "object")];
    let tools = [tool("f", kinds.into_iter().map(|(key, kind)| (key, json!({"type": kind}))).collect())];
    let chats =
        [(qwen(), 3), (json_calls(), 3), (glm(), 3), (deepseek(), 3), (chat(Some(TEMPLATE)), 3), (bare_calls(), 1)];
    proptest!(seeded(128), |(calls in prop::collection::vec(call, 1..4))| for (chat, most) in &chats {
        let calls = &calls[..calls.len().min(*most)];
        let mut history = Conversation { tools: tools.to_vec(), ..talk(&[(Role::User, "Go."), (Role::Assistant, "")]) };
        let call = |arguments: &Value| ToolCall { id: "1".into(), name: "f".into(), arguments: arguments.to_string() };
        (history.messages[1].calls, history.opening) = (calls.iter().map(call).collect(), Opening::Nothing);
        let tokens = chat.encode(Prompt::Conversation(history), 9999).unwrap().tokens;
        let turn = chat.decode(tokens.rsplit(|&token| token == fixture::START).next().unwrap());
        let written = turn.trim_start_matches("assistant\n").trim_start_matches("<think>\n\n</think>\n\n");
        let written = written.trim_start_matches("<think></think>");

        let reply = says(chat, &plan(chat, question(false), offering(&tools)).unwrap(), written);
        prop_assert_eq!(reply.parsed_calls(), calls.iter().map(|call| json!(["f", call])).collect::<Value>());
        prop_assert_eq!(reply.text, "");
    });
}
