//! The audit against stand-in servers, each with one fault, and against tiny checkpoints.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use super::*;
use crate::backend::cpu::Cpu;
use crate::backend::{Backend, Precision};
use crate::cli::client::Client;
use crate::cli::fixture::{self, Source};
use crate::draft::Bounds;
use crate::sampling::mix;
use crate::testing::http::Listening;

/// Requests before the concurrent ones: a probe for each prompt, and each case serial and drafted.
const SOLO_REQUESTS: usize = 4 + 11 + 11;

/// What a stand-in knows as it draws a token.
struct Draw {
    request: usize,
    draft: bool,
    sampled: bool,
    /// It is asked apart about the token and its log probability.
    scoring: bool,
    schema: bool,
    penalties: bool,
    prompt: usize,
    position: usize,
}

type Slips = fn(&Draw) -> bool;

/// The outcome and the report. A byte is a token, and each next one is a hash of the history unless `slips`.
fn audit(context: usize, drafts: u64, slips: Slips) -> (Result<()>, String) {
    let requests = Arc::new(AtomicUsize::new(0));
    let complete = move |Json(request): Json<Value>| async move {
        let prompt: Vec<u64> = match request["prompt"].as_str() {
            Some(text) => text.bytes().map(u64::from).collect(),
            None => serde_json::from_value(request["prompt"].clone()).unwrap(),
        };
        let end = prompt.len() + request["max_tokens"].as_u64().unwrap() as usize;
        if end > context {
            return (StatusCode::BAD_REQUEST, Json(json!({"error": {"code": "context_length_exceeded"}})));
        }
        let (draft, seed) = (request["draft"] == true, request["seed"].as_u64());
        let [schema, penalties, scored] =
            ["response_format", "frequency_penalty", "logprobs"].map(|field| request.get(field).is_some());
        let (request, mut history, mut scores) = (requests.fetch_add(1, Ordering::Relaxed), prompt.clone(), Vec::new());
        for position in prompt.len()..end {
            let (sampled, prompt) = (seed.is_some(), prompt.len());
            let slip = |scoring| {
                u64::from(slips(&Draw { request, draft, sampled, scoring, schema, penalties, prompt, position }))
            };
            let hash = history.iter().fold(seed.unwrap_or(9), |hash, id| mix(hash ^ id)) % 256;
            history.push(hash + slip(false));
            scores.push(f32::from_bits((-1.5f32).to_bits() + (hash + slip(true)) as u32));
        }
        let logprobs = scored.then(|| json!({"token_logprobs": scores, "top_logprobs": vec![json!({}); scores.len()]}));
        let (ids, drafted) = (&history[prompt.len()..], if draft { drafts } else { 0 });
        let report = json!({"prompt_token_ids": prompt, "token_ids": ids, "drafted": drafted, "accepted": drafted / 2});
        (StatusCode::OK, Json(json!({"tensorfold": report, "choices": [{"logprobs": logprobs}]})))
    };
    let models = Json(json!({"data": [{"id": "mock", "context_length": context}]}));
    let server =
        Listening::mock(Router::new().route("/v1/models", get(models)).route("/v1/completions", post(complete)));
    let mut report = Vec::new();
    let outcome = audit::run(&Client::new(&server.url(), None).unwrap(), 4, 32, &mut report);
    (outcome, String::from_utf8(report).unwrap())
}

#[test]
fn a_sound_server_passes_in_any_window() {
    for context in [4, 24, 100, 4096] {
        let (outcome, report) = audit(context, 10, |_| false);
        outcome.unwrap();
        assert_eq!(report.matches(" ok ").count(), 3, "{report}");
        assert!(report.contains("110 drafted, 55 accepted") && !report.contains("Nothing was drafted"), "{report}");
    }
}

#[test]
fn a_pass_without_drafts_says_so() {
    let (outcome, report) = audit(4096, 0, |_| false);
    outcome.unwrap();
    assert!(report.contains("Nothing was drafted"), "{report}");
}

#[test]
fn each_broken_equality_fails_at_its_first_differing_position() {
    // In a window of 64, every prompt is cut to 32 tokens.
    let faults: [(Slips, &str); 6] = [
        (
            |draw| draw.draft && draw.scoring && draw.position == 33,
            "drafted = serial does not hold: code, logprobs: reply token 1 (position 33) has other log probabilities",
        ),
        (|draw| draw.draft && draw.schema, "drafted = serial does not hold: list, schema: reply token 0"),
        (|draw| draw.draft && draw.penalties, "drafted = serial does not hold: quote, penalties: reply token 0"),
        (
            |draw| draw.draft && draw.sampled && draw.position == 41,
            "drafted = serial does not hold: code, sampled: reply token 9 (position 41)",
        ),
        (
            |draw| (SOLO_REQUESTS..SOLO_REQUESTS + 4).contains(&draw.request) && draw.position == 63,
            "concurrent = solo does not hold: code, greedy: reply token 31 (position 63)",
        ),
        (
            |draw| draw.prompt > 32 && draw.position == 50,
            "resumed = fresh does not hold: code, greedy: reply token 18 (position 50)",
        ),
    ];
    for (slips, expected) in faults {
        let (outcome, report) = audit(64, 10, slips);
        let error = outcome.unwrap_err().to_string();
        assert!(error.starts_with(expected) && report.contains("FAILED"), "{error}\n{report}");
    }
}

/// A Llama with context copies, a hybrid in every affine width likewise, and families with each attached drafter.
fn check_fixtures(backend: &dyn Backend) {
    for (name, source) in [
        ("llama-4bit", Source::Nothing),
        ("qwen3_5-mixed", Source::Nothing),
        ("qwen3_5_moe-4bit", Source::Fixture("qwen3_5_moe-mtp-4bit")),
        ("qwen3_5_moe", Source::Fixture("trained-dflash")),
        ("nemotron_h-4bit", Source::Fixture("nemotron_h-mtp-4bit")),
        ("bonsai", Source::Nothing),
        ("gemma4-4bit", Source::Fixture("gemma4_text-dflash")),
        ("gemma4_text", Source::Fixture("gemma4_text-assistant")),
        ("trained", Source::OwnHead),
        ("qwen4_exp-4bit", Source::OwnHead),
        ("glm5_next-4bit", Source::OwnHead),
        ("deepseek_v4", Source::OwnHead),
        ("deepseek_v4-4bit", Source::Fixture("deepseek_v4-dspark-4bit")),
        ("trained", Source::Fixture("trained-dflash2")),
    ] {
        let (server, mut report) = (fixture::serve(backend, name, source, Bounds::NONE), Vec::new());
        let outcome = audit::run(&Client::new(&server.url(), None).unwrap(), 4, 16, &mut report);
        let report = String::from_utf8(report).unwrap();
        println!("{source:?}: {report}");
        outcome.unwrap();
        let line = |equality: &str| report.lines().find(|line| line.starts_with(equality)).unwrap();
        assert!(!line("drafted").contains(" 0 accepted") && !line("resumed").contains(" 0 from the cache"));
    }
}

#[test]
fn on_the_cpu_drafted_concurrent_and_resumed_replies_equal_serial_ones() {
    check_fixtures(&Cpu::new(1, Precision::Auto).unwrap());
}

#[cfg(any(target_os = "macos", target_arch = "x86_64"))]
#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn on_metal_drafted_concurrent_and_resumed_replies_equal_serial_ones() {
    check_fixtures(&crate::backend::metal::tests::unchecked());
}
