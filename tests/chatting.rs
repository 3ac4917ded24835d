//! `run`, and what the dashboard asks of the server.

use std::io::Write;
use std::process::{Output, Stdio};

use serde_json::{Value, json};

use crate::binary::{LLAMA, SMALL_CPU, Server, fixture, tensorfold};

fn chat(args: &[&str], lines: &str) -> Output {
    let mut run = tensorfold(&["run", "--max-tokens", "12", "--temperature", "1"]);
    let mut process =
        run.args(args).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    process.stdin.take().unwrap().write_all(lines.as_bytes()).unwrap();
    process.wait_with_output().unwrap()
}

#[test]
fn run_keeps_a_conversation_until_it_is_cleared() {
    let server = Server::start(LLAMA, &[]);
    let printed = |lines: &str| chat(&[server.line("url")], lines).stdout;
    let (once, twice) = (printed("Hello\n"), printed("Hello\n\nHello\n"));
    assert!(once.len() > 1 && twice.starts_with(&once) && twice != once.repeat(2));
    assert_eq!(printed("Hello\n/clear\nHello\n/exit\nHello\n"), once.repeat(2));

    let own = chat(&[&[LLAMA][..], &SMALL_CPU].concat(), "Hello\n");
    let log = String::from_utf8(own.stderr).unwrap();
    assert!(own.stdout == once && log.contains(" tok/s, ") && log.contains(" tokens a round"), "{log}");
    let refused = chat(&[server.line("url")], &"long ".repeat(4000));
    assert!(!refused.status.success() && String::from_utf8(refused.stderr).unwrap().contains("context length"));
}

#[test]
fn drafted_text_is_marked_and_the_stats_count_it() {
    let server = Server::start(&fixture("trained"), &[]);
    let stream = |request: Value| {
        let text = server.send("POST", "completions", "", request).unwrap().1;
        let chunks = text.lines().filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
        Vec::from_iter(chunks)
    };
    let mut request = json!({"prompt": "tkgnkuh jxfddcu ", "max_tokens": 100, "temperature": 0, "stream": true});
    request["return_drafted"] = true.into();
    let marked = stream(request.clone());
    request["return_drafted"] = false.into();
    let plain = stream(request);
    let text = |chunks: &[Value], drafted: Option<bool>| {
        let choices = chunks.iter().map(|chunk| &chunk["choices"][0]);
        let own = choices.filter(|choice| drafted.is_none_or(|drafted| choice["drafted"] == drafted));
        String::from_iter(own.map(|choice| choice["text"].as_str().unwrap()))
    };
    assert_eq!(text(&marked, None), text(&plain, None));
    assert!(plain.iter().all(|chunk| chunk["choices"][0].get("drafted").is_none()));
    // This model's tokens are letters.
    let accepted = marked.last().unwrap()["tensorfold"]["accepted"].as_u64().unwrap() as usize;
    assert!(accepted > 0);
    assert_eq!([true, false].map(|drafted| text(&marked, Some(drafted)).len()), [accepted, 100 - accepted]);

    let stats: Value = serde_json::from_str(&server.send("GET", "stats", "", Value::Null).unwrap().1).unwrap();
    let bytes = |part: &str| stats["memory"][part].as_u64().unwrap();
    assert!(stats["completion_tokens_total"] == 200 && stats["setup"]["device"] == server.line("device"));
    assert!(bytes("cache") > 0 && bytes("model") + bytes("cache") < bytes("budget"), "{stats}");
}
