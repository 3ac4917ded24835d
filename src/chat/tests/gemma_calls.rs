//! Gemma's calls, read freely and held to schemas.

use proptest::prelude::*;

use super::*;
use crate::chat::fixture::{END, QUOTE, TOOL_RESPONSE, bytes, gemma, ids};
use crate::testing::seeded;

fn free(chat: &Chat, thinking: bool) -> Plan {
    plan(chat, question(thinking), offering(&["f", "f g", "f:g"].map(|name| tool(name, json!({}))))).unwrap()
}

fn held_to(chat: &Chat, parameters: Value) -> Plan {
    let tool = Tool { name: "f".into(), parameters, strict: true, ..Tool::default() };
    plan(chat, question(false), Rules { choice: ToolChoice::Named("f".into()), ..offering(&[tool]) }).unwrap()
}

#[test]
fn arguments_and_their_common_slips_are_read_as_json() {
    let chat = gemma();
    for (written, meant) in [
        ("{}", json!({})),
        (
            "{a:-1.5e-07,b:true,c:null,d:None,e:False}",
            json!({"a": -1.5e-7, "b": true, "c": null, "d": null, "e": false}),
        ),
        ("{a:`\t\"x\\n', {y:1}\n🦀`,b:``}", json!({"a": "\t\"x\\n', {y:1}\n🦀", "b": ""})),
        ("{a:`the <tool_call|> tag`}", json!({"a": "the <tool_call|> tag"})),
        ("{a:[[],{b:[1,`2`]},{}]}", json!({"a": [[], {"b": [1, "2"]}, {}]})),
        (
            "{Open Files:1,xml:lang:`en`,a,b:2,é\"=:3,:4}",
            json!({"Open Files": 1, "xml:lang": "en", "a,b": 2, "é\"=": 3, "": 4}),
        ),
        ("{` a:1`:2}", json!({" a:1": 2})),
        (" {\n  a : 1 ,\n  b: [ 2, 3, ],\n}\n", json!({"a": 1, "b": [2, 3]})),
        (r#"{"a": "\u00e9\n\"", 'b': ['it\'s "\d"']}"#, json!({"a": "é\n\"", "b": ["it's \"\\d\""]})),
        (r#"{a:"C:\users",b:'\u12'}"#, json!({"a": r"C:\users", "b": r"\u12"})),
        ("{a=`x`b='y'}", json!({"a": "x", "b": "y"})),
        ("{a:src/a b.rs ,b:0042,c:[x],d:y`}", json!({"a": "src/a b.rs", "b": "0042", "c": ["x"], "d": "y"})),
        ("{a:{b:[1", json!({"a": {"b": [1]}})),
        ("{a:1}}", json!({"a": 1})),
    ] {
        let reply = says(&chat, &free(&chat, false), &gemma_call("f", written));
        assert_eq!((reply.parsed_calls(), &*reply.text), (json!([["f", meant]]), ""), "{written}");
    }
}

#[test]
fn calls_follow_text_and_each_other_until_the_model_asks_for_their_results() {
    let chat = gemma();
    let calls = ["f g", "f:g", "f"].map(|name| gemma_call(name, "{n:1}")).concat();
    let tokens = [ids(&chat, &format!("Here.\n{calls}")), vec![TOOL_RESPONSE], bytes("made up")].concat();
    let reply = Reply::read(&free(&chat, false), &tokens);
    let meant = json!([["f g", {"n": 1}], ["f:g", {"n": 1}], ["f", {"n": 1}]]);
    assert_eq!((&reply.parsed_calls(), &*reply.text), (&meant, "Here."));

    let single = plan(&chat, question(false), Rules { parallel: false, ..offering(&[tool("f", json!({}))]) });
    assert_eq!(says(&chat, &single.unwrap(), &gemma_call("f", "{}").repeat(2)).parsed_calls(), json!([["f", {}]]));

    let unclosed = says(&chat, &free(&chat, true), &format!("<|channel>thought\nLook.{calls}"));
    assert_eq!((unclosed.parsed_calls(), &*unclosed.reasoning), (meant, "Look."));
}

#[test]
fn markers_that_are_only_spelled_and_calls_to_other_tools_stay_text() {
    let (chat, call, other) = (gemma(), gemma_call("f", "{a:`x`}"), gemma_call("h", "{}"));
    let quoting = [ids(&chat, "<|tool_call>call:f{a:<|\"|>"), bytes(&call), ids(&chat, "<|\"|>}<tool_call|>")].concat();
    for plan in [free(&chat, false), held_to(&chat, json!({"properties": {"a": {"type": "string"}}}))] {
        let mut guard = plan.start().0;
        assert!(quoting.iter().all(|&token| !matches!(guard.advance(token), Flow::Failed(_))));
        assert_eq!(Reply::read(&plan, &quoting).parsed_calls(), json!([["f", {"a": call}]]));
    }
    let thought = "<|channel>thought\nA<channel|>";
    for (tokens, text) in [(bytes(&call), &*call), (ids(&chat, &other), &other), (bytes(thought), thought)] {
        let reply = Reply::read(&free(&chat, true), &[tokens, vec![END]].concat());
        assert_eq!(reply, Reply { text: text.into(), ..Reply::default() });
    }
}

#[test]
fn a_broken_call_passes_as_it_was_written_and_the_next_is_read() {
    let (chat, deep) = (gemma(), "[".repeat(70));
    for (written, passed) in [
        ("{a:1,just words}", "{\"a\": 1,just words}"),
        ("{a:,b:`x`}", "{\"a\": ,b:<|\"|>x<|\"|>}"),
        ("{a:[1}}", "{\"a\": [1}}"),
        ("{`a`}", "{\"a\"}"),
        (&format!("{{a:{deep}"), &format!("{{\"a\": {deep}")),
    ] {
        let reply = says(&chat, &free(&chat, false), &(gemma_call("f", written) + &gemma_call("f", "{}")));
        assert_eq!((reply.calls, reply.calls_ended), (vec![("f".into(), passed.into()), ("f".into(), "{}".into())], 2));
    }
}

#[test]
fn a_call_that_is_cut_short_keeps_all_that_was_written_and_is_not_closed_up() {
    let chat = gemma();
    for (written, passed) in
        [("{a:<|\"|>fn ma", "{\"a\": \"fn ma"), ("{a:[1,23", "{\"a\": [1,23"), ("{a:1,pa", "{\"a\": 1,pa")]
    {
        let cut = Reply::read(&free(&chat, false), &ids(&chat, &format!("<|tool_call>call:f{written}")));
        assert_eq!((cut.calls, cut.calls_ended), (vec![("f".into(), passed.into())], 0));
    }
}

#[test]
fn any_arguments_that_the_template_writes_read_back_the_same() {
    let leaf = prop_oneof![
        "[a1 \n\"'\\\\,:{}\\]é]{0,6}".prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        prop::num::f64::NORMAL.prop_map(Value::from),
        any::<Option<bool>>().prop_map(Value::from),
    ];
    let object =
        |value| prop::collection::btree_map("[aB$é]([ :.-]?[aB]){0,2}", value, 0..4).prop_map(Value::from_iter);
    let value = leaf.prop_recursive(3, 12, 3, move |inner| {
        prop_oneof![prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from), object(inner)]
    });
    let (chat, plan) = (gemma(), free(&gemma(), false));
    proptest!(seeded(512), |(arguments in object(value.boxed()))| {
        let mut history = Conversation { opening: Opening::Nothing, ..talk(&[(Role::Assistant, "")]) };
        history.messages[0].calls.push(ToolCall { id: "1".into(), name: "f".into(), arguments: arguments.to_string() });
        let tokens = chat.encode(Prompt::Conversation(history), 9999).unwrap().tokens;
        prop_assert_eq!(Reply::read(&plan, &tokens).parsed_calls(), json!([["f", arguments]]));
    });
}

#[test]
fn values_are_held_to_their_schemas() {
    let (chat, string, integer) = (gemma(), json!({"type": "string"}), json!({"type": "integer"}));
    let pair = json!({"type": "object", "properties": {"b": string, "C": integer, "a": integer}, "required": ["b"]});
    let open = json!({"type": "object", "properties": {"a": integer}, "additionalProperties": string});
    for (schema, written, meant, refused) in [
        (string.clone(), "`\"a\n`", json!("\"a\n"), "\"a\""),
        (string.clone(), "``", json!(""), "`<tool_call|>`"),
        (json!({"type": "string", "minLength": 1, "maxLength": 2}), "`é1`", json!("é1"), "`abc`"),
        (json!({"type": "string", "maxLength": 0}), "``", json!(""), "`a`"),
        (json!({"enum": ["on", "", null]}), "``", json!(""), "`off`"),
        (json!({"type": ["number", "boolean"], "maximum": 2}), "-0.5", json!(-0.5), "3"),
        (json!({"anyOf": [{"$ref": "#/$defs/mode"}, {"type": "null"}]}), "`fast`", json!("fast"), "`null`"),
        (json!({"type": "array", "items": string, "minItems": 2}), "[`a`,`b`]", json!(["a", "b"]), "[`a`]"),
        (json!({"type": "array", "maxItems": 1}), "[{k y:[1e3,``]}]", json!([{"k y": [1e3, ""]}]), "[1,2]"),
        (json!({"type": ["array", "string"], "maxItems": i32::MAX, "maxLength": i32::MAX}), "[1]", json!([1]), "1"),
        (json!({"anyOf": [{"$ref": "#/properties/x"}, {"type": "null"}]}), "null", json!(null), "1"),
        (json!({"type": "array", "maxItems": 2}), "[]", json!([]), "[1,2,3]"),
        (json!({"type": "array", "items": {"$ref": "#"}}), "[{x:[]}]", json!([{"x": []}]), "[{}]"),
        (pair.clone(), "{a:1,b:``,C:2}", json!({"a": 1, "b": "", "C": 2}), "{a:1,C:2}"),
        (pair, "{b:``}", json!({"b": ""}), "{b:``,d:1}"),
        (open.clone(), "{a:1,ab:``}", json!({"a": 1, "ab": ""}), "{a:``}"),
        (open, "{b:``,c:``}", json!({"b": "", "c": ""}), "{b:1}"),
        (json!({"type": "object", "required": ["a:1"]}), "{`a:1`:2}", json!({"a:1": 2}), "{a:1:2}"),
        (json!({"type": "string", "pattern": "^[0-9]+$"}), "\"0042\"", json!("0042"), "\"4a\""),
        (json!({"enum": [1, {"a": "b"}]}), "{\"a\": \"b\"}", json!({"a": "b"}), "2"),
    ] {
        let parameters = json!({"properties": {"x": schema}, "required": ["x"], "$defs": {"mode": {"const": "fast"}}});
        let plan = held_to(&chat, parameters);
        let [written, refused] = [written, refused].map(|value| gemma_call("f", &format!("{{x:{value}}}")));
        assert!(accepts(&chat, &plan, &written), "{schema} refuses {written}");
        assert_eq!(says(&chat, &plan, &written).parsed_calls(), json!([["f", {"x": meant}]]));
        assert!(!accepts(&chat, &plan, &refused), "{schema} takes {refused}");
        assert!(!accepts(&chat, &plan, &gemma_call("f", "{}")), "x is required");
    }
}

#[test]
fn whatever_the_masks_allow_in_free_values_and_in_json_is_read_as_an_object() {
    let dated = json!({"type": "object", "patternProperties": {"^d": {"type": "string", "format": "date"}}});
    let properties = json!({"free": {}, "json": dated, "odd, key": {"type": "object"}});
    let required = ["free", "json", "odd, key"];
    let plan = held_to(&gemma(), json!({"properties": properties, "required": required, "additionalProperties": true}));
    for seed in 0..60 {
        let calls = Reply::read(&plan, &babble(&plan, seed)).parsed_calls();
        assert!(calls[0][1]["json"].is_object() && calls[0][1]["odd, key"].is_object(), "{calls}");
    }
}

#[test]
fn arguments_with_a_part_that_nothing_fits_are_held_to_json_as_a_whole() {
    let chat = gemma();
    let plan = held_to(&chat, json!({"properties": {"a": false, "b": {}, "c": {"$ref": "#"}}}));
    assert_eq!(
        ["{\"b\": 1}", "{\"a\": 1}"].map(|written| accepts(&chat, &plan, &gemma_call("f", written))),
        [true, false]
    );
}

#[test]
fn a_reference_that_leads_only_to_itself_can_be_left_out() {
    let chat = gemma();
    let plan = held_to(&chat, json!({"properties": {"a": {"$ref": "#/properties/a"}}}));
    assert!(accepts(&chat, &plan, &gemma_call("f", "{}")));
}

#[test]
fn the_markers_that_a_grammar_forces_are_drafted_as_their_tokens() {
    let chat = gemma();
    let plan = held_to(&chat, json!({"properties": {"a": {"type": "string"}}, "required": ["a"]}));
    let (mut guard, mut drafted) = (plan.start().0, ids(&chat, "<|tool_call>"));
    guard.advance(drafted[0]);
    while let Some(&token) = guard.forced().first() {
        assert_eq!(guard.advance(token), Flow::Continue);
        drafted.push(token);
    }
    assert_eq!(drafted, [ids(&chat, "<|tool_call>call:f{a:"), vec![QUOTE]].concat());
}

#[test]
fn tools_are_refused_if_the_tokenizer_lacks_the_markers() {
    let chat = fixture::chat(Some(include_str!("gemma_calls.jinja")));
    let error = plan(&chat, question(false), offering(&[tool("f", json!({}))])).err().unwrap();
    assert!(error.field == RuleField::Tools && error.message.contains("tokenizer lacks"), "{error}");
}
