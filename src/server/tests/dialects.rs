//! What Responses and Messages must share with chat completions.

use std::io::{BufRead, BufReader};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use proptest::collection::vec;
use proptest::sample::select;
use proptest::strategy::Strategy;
use serde_json::{Value, json};

use crate::chat::fixture::{END, START, THINK, TOOL_RESPONSE, VOCABULARY, deepseek, gemma, glm, ids};
use crate::server::Served;
use crate::server::fixture::*;
use crate::testing::{Scripted, scripted_engine};

const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";

/// Replies with reasoning, text and calls to `tools` in any amounts, each call with one string argument, `input`.
pub fn any_reply(tools: &'static [&'static str]) -> impl Strategy<Value = String> {
    let words = "([a-c\"\\\\<{\n 🦀]{1,3}|again and again ){0,4}";
    let call =
        (select(tools), words, words).prop_map(|(name, input, after)| qwen_call(name, &[("input", &input)]) + &after);
    (words, words, vec(call, 0..3))
        .prop_map(|(thought, text, calls)| format!("{thought}\n</think>\n\n{text}{}", calls.concat()))
}

/// A reply without its ids, times and `tensorfold` block.
pub fn repeatable(mut reply: Value) -> Value {
    match &mut reply {
        Value::Array(items) => items.iter_mut().for_each(|item| *item = repeatable(item.take())),
        Value::Object(fields) => {
            fields.retain(|name, _| !["id", "call_id", "created_at", "completed_at", "tensorfold"].contains(&&**name));
            fields.values_mut().for_each(|value| *value = repeatable(value.take()));
        }
        _ => {}
    }
    reply
}

fn greetings() -> [(&'static str, Value); 2] {
    let messages = json!({"model": "any", "max_tokens": 32000, "messages": [{"role": "user", "content": "Hi"}]});
    [(RESPONSES, json!({"input": "Hi", "max_output_tokens": 32000})), (MESSAGES, messages)]
}

/// A tool loop with reasoning, two calls at once and a late system message, in each dialect.
fn tool_loops() -> [(&'static str, Value); 3] {
    let schema = json!({"type": "object", "properties": {"path": {"type": "string"}, "depth": {"type": "integer"}}});
    let (first, second) = (json!({"path": "é.rs", "depth": 2}), json!({"path": "b.rs"}));
    let call = |id, arguments: &Value| json!({"id": id, "type": "function", "function": {"name": "read", "arguments": arguments.to_string()}});
    let chat = json!({
        "reasoning_effort": "low",
        "tools": [{"type": "function", "function": {"name": "read", "description": "Reads.", "parameters": schema}}],
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "Com"}, {"type": "text", "text": "pare."}]},
            {"role": "assistant", "reasoning_content": "Both.", "content": "Reading.",
                "tool_calls": [call("a", &first), call("b", &second)]},
            {"role": "tool", "tool_call_id": "a", "content": "one"},
            {"role": "tool", "tool_call_id": "b", "content": "two"},
            {"role": "system", "content": "Time is short."},
        ],
    });
    let responses = json!({
        "instructions": "Be brief.",
        "reasoning": {"effort": "low"},
        "tools": [{"type": "function", "name": "read", "description": "Reads.", "strict": false, "parameters": schema}],
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Com"}, {"type": "input_text", "text": "pare."}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Both."}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Reading."}]},
            {"type": "function_call", "call_id": "a", "name": "read", "arguments": first.to_string()},
            {"type": "function_call", "call_id": "b", "name": "read", "arguments": second.to_string()},
            {"type": "function_call_output", "call_id": "a", "output": "one"},
            {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "two"}]},
            {"role": "developer", "content": "Time is short."},
        ],
    });
    let messages = json!({
        "max_tokens": 300,
        "system": "Be brief.",
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "low"},
        "tools": [{"name": "read", "description": "Reads.", "input_schema": schema}],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Com"}, {"type": "text", "text": "pare."}]},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "Both.", "signature": ""},
                {"type": "text", "text": "Reading."},
                {"type": "tool_use", "id": "a", "name": "read", "input": first},
                {"type": "tool_use", "id": "b", "name": "read", "input": second},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": "one"},
                {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "text", "text": "two"}]},
            ]},
            {"role": "system", "content": "Time is short."},
        ],
    });
    [("/v1/chat/completions", chat), (RESPONSES, responses), (MESSAGES, messages)]
}

#[test]
fn one_conversation_is_the_same_tokens_in_every_dialect() {
    let server = Server::saying("Alike.\n</think>\n\nThey match.");
    let replies =
        tool_loops().map(|(path, request)| server.post(path, with(request, json!({"return_token_ids": true}))));
    for field in ["prompt_token_ids", "seed", "token_sha"] {
        let [chat, others @ ..] = replies.each_ref().map(|reply| &reply["tensorfold"][field]);
        assert!(!chat.is_null() && others == [chat; 2], "{field}: {:#?}", replies.each_ref().map(prompt_text));
    }
    let prompt = prompt_text(&replies[0]);
    let in_order =
        ["Effort: low", "Reads.", "Be brief.", "Compare.", "<think>\nBoth.", "é.rs", "one", "Time is short."];
    assert!(in_order.map(|text| prompt.find(text).unwrap()).is_sorted(), "{prompt}");
}

/// Where a reply with reasoning and one call has them, in each dialect of [`tool_loops`].
const REASONING_AND_ARGUMENTS: [[&str; 2]; 3] = [
    ["/choices/0/message/reasoning_content", "/choices/0/message/tool_calls/0/function/arguments"],
    ["/output/0/content/0/text", "/output/1/arguments"],
    ["/content/0/thinking", "/content/1/input"],
];

fn reasoning_and_arguments(reply: &Value, places: [&str; 2]) -> Value {
    let [reasoning, arguments] = places.map(|place| reply.pointer(place).unwrap_or_else(|| panic!("{reply}")));
    json!([reasoning, arguments.as_str().map_or(arguments.clone(), |text| serde_json::from_str(text).unwrap())])
}

#[test]
fn a_tool_loop_goes_on_inside_gemma_s_turn_in_every_dialect() {
    let chat = gemma();
    let script = "<|channel>thought\nMore.\n<channel|><|tool_call>call:read{depth:3,path:<|\"|>c<|\"|>}<tool_call|>";
    let script = ids(&chat, script);
    let engine = scripted_engine(1 << 14, VOCABULARY, move |history| {
        // The history's own channel, which reads "Both.", is not the reply.
        let open = history.iter().rposition(|&token| token == THINK).map(|at| &history[at..]);
        let said = open.filter(|said| script.starts_with(said)).map_or(0, <[_]>::len);
        script.get(said).copied().unwrap_or(TOOL_RESPONSE)
    });
    let server = Server::start(Served { chat: gemma(), ..served(engine) });
    for ((path, request), places) in tool_loops().into_iter().zip(REASONING_AND_ARGUMENTS) {
        let reply = server.post(path, with(request, json!({"return_token_ids": true})));
        let prompt: Vec<u32> = serde_json::from_value(reply["tensorfold"]["prompt_token_ids"].clone()).unwrap();
        assert_eq!(
            chat.decode(&prompt).split_once("Compare.<turn|>\n").unwrap().1.replace("<|\"|>", "`"),
            "<|turn>model\n<|channel>thought\nBoth.\n<channel|>Reading.\
            <|tool_call>call:read{depth:2,path:`é.rs`}<tool_call|><|tool_call>call:read{path:`b.rs`}<tool_call|>\
            <|tool_response>read`one`<tool_response|><|tool_response>read`two`<tool_response|><turn|>\n\
            <|turn>system\nTime is short.<turn|>\n<|turn>model\n"
        );
        assert_eq!(reasoning_and_arguments(&reply, places), json!(["More.", {"depth": 3, "path": "c"}]), "{path}");
    }
}

#[test]
fn the_calls_of_glm_and_deepseek_are_read_in_every_dialect() {
    let glm_call = "<tool_call>read<arg_key>depth</arg_key><arg_value>3</arg_value></tool_call>";
    let dsml_call = "\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"read\">\n\
        <｜DSML｜parameter name=\"depth\" string=\"false\">3</｜DSML｜parameter>\n\
        </｜DSML｜invoke>\n</｜DSML｜tool_calls>";
    for (chat, call, end) in [(glm(), glm_call, TOOL_RESPONSE), (deepseek(), dsml_call, END)] {
        let script = ids(&chat, &format!("<think>More.</think>{call}"));
        let engine = scripted_engine(1 << 14, VOCABULARY, move |history| {
            let said = history.iter().rev().take_while(|&&token| token != START).count();
            script.get(said).copied().unwrap_or(end)
        });
        let server = Server::start(Served { chat, ..served(engine) });
        for ((path, request), places) in tool_loops().into_iter().zip(REASONING_AND_ARGUMENTS) {
            let reply = server.post(path, request);
            assert_eq!(reasoning_and_arguments(&reply, places), json!(["More.", {"depth": 3}]), "{path}");
        }
    }
}

#[test]
fn a_count_is_of_the_prompt_that_would_run_even_past_the_window() {
    let [_, responses, messages] = tool_loops();
    let (roomy, small) = (Server::saying(""), Server::start(speaking(64, |_| String::new())));
    for ((path, request), counter) in [(responses, "input_tokens"), (messages, "count_tokens")] {
        let used = roomy.post(path, request.clone())["usage"]["input_tokens"].take();
        let counted = small.post(&format!("{path}/{counter}?beta=true"), with(request, json!({"max_tokens": null})));
        assert!(counted["input_tokens"] == used && used.as_u64() > Some(64), "{counted}");
    }
}

#[test]
fn seed_draft_and_priority_reach_the_engine() {
    let server = Server::saying(&"again and ".repeat(8));
    for (path, request) in greetings() {
        let [drafted, serial] = [json!({}), json!({"seed": 7, "draft": false, "priority": "background"})]
            .map(|more| server.post(path, with(request.clone(), more))["tensorfold"].take());
        assert!(drafted["accepted"].as_u64() > Some(0) && drafted["priority"] == "foreground", "{drafted}");
        assert_eq!(json!([serial["seed"], serial["drafted"], serial["priority"]]), json!([7, 0, "background"]));
        assert_eq!(drafted["token_sha"], serial["token_sha"]);
    }
}

#[test]
fn a_limit_past_the_window_is_capped_at_the_room_left() {
    let server = Server::start(speaking(100, |_| "x".repeat(200)));
    for (path, request) in greetings() {
        let usage = server.post(path, request)["usage"].take();
        assert_eq!(usage["input_tokens"].as_u64().unwrap() + usage["output_tokens"].as_u64().unwrap(), 100);
    }
}

#[test]
fn a_stream_opens_at_once_and_sends_real_events_while_it_waits() {
    let gate = Arc::new(Mutex::new(()));
    let (closed, script_gate) = (gate.lock().unwrap(), gate.clone());
    let server = Server::start(served(scripted_engine(256, VOCABULARY, move |_| {
        drop(script_gate.lock());
        END
    })));
    let [mut responses, mut messages] = greetings().map(|(path, request)| {
        let lines = BufReader::new(server.open(path, with(request, json!({"stream": true})))).lines();
        lines.filter_map(|line| Some(line.unwrap().strip_prefix("event: ")?.to_owned()))
    });
    let waited: Vec<_> = responses.by_ref().take(3).chain(messages.by_ref().take(2)).collect();
    assert_eq!(waited, ["response.created", "response.in_progress", "response.in_progress", "message_start", "ping"]);
    drop(closed);
    assert!(responses.any(|name| name == "response.completed") && messages.any(|name| name == "message_stop"));
}

#[test]
fn a_closed_connection_cancels_the_work() {
    const CONTEXT: usize = 8192;
    for ((path, request), stream) in greetings().into_iter().flat_map(|case| [(case.clone(), false), (case, true)]) {
        // Its one token has no text, so no write can fail.
        let engine = scripted_engine(CONTEXT, VOCABULARY + 1, |_| {
            std::thread::sleep(Duration::from_millis(1));
            VOCABULARY as u32
        });
        let server = Server::start(served(engine.clone()));
        let socket = server.open(path, with(request, json!({"stream": stream, "draft": false})));
        wait_for(&engine, |status| status.running == 1);
        drop(socket);
        wait_for(&engine, |status| status.requests == 1 && status.running == 0);
        assert!(engine.status().completion_tokens < CONTEXT as u64 / 4, "{path}: {:?}", engine.status());
    }
}

#[test]
fn a_failure_is_told_in_each_dialect_s_way() {
    let script = |history: &[u32]| if history.ends_with(&[0]) { Scripted::NOT_FINITE } else { 0 };
    let server = Server::start(served(scripted_engine(256, VOCABULARY, script)));
    let [responses, messages] = greetings().map(|(path, request)| {
        let (status, whole) = server.json("POST", path, request.to_string());
        let (name, last) = server.events(path, request).pop().unwrap();
        json!([status, whole["error"]["type"], name, last["response"]["error"]["code"], last["error"]["type"]])
    });
    assert_eq!(responses, json!([500, "server_error", "response.failed", "server_error", null]));
    assert_eq!(messages, json!([500, "api_error", "error", null, "api_error"]));
}
