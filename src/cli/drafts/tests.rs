//! Drafters that were trained with their target, through the server. Costs are given, so no clock decides what passes.

use serde_json::{Value, json};

use super::*;
use crate::backend::Precision;
use crate::backend::cpu::Cpu;
use crate::backend::ranks::tests::{cpu, on_ranks};
use crate::backend::ranks::{Ending, Team};
use crate::cli::client::{Client, at_once};
use crate::cli::fixture::{self, Source};
use crate::testing::http::Listening;

/// Words of the language that `tests/drafters.py` makes up.
const PROMPTS: [&str; 3] = ["tkgnkuh jxfddcu ", "azgbr wyvxy vnngfrv ", "oatib "];
const TOKENS: usize = 80;

/// One of each kind.
const DRAFTERS: [Option<&str>; 4] =
    [None, Some("trained-dflash2"), Some("trained-dspark"), Some("gemma4_text-assistant")];

/// `drafter` is a fixture whose name starts with its target's, or else the trained target's own head.
fn pair(drafter: Option<&str>) -> (&str, Source<'_>) {
    let target = drafter.and_then(|name| name.split('-').next()).unwrap_or("trained");
    (target, drafter.map_or(Source::OwnHead, Source::Fixture))
}

fn start(backend: &dyn Backend, drafter: Option<&str>, bounds: Bounds) -> Listening {
    let (target, source) = pair(drafter);
    fixture::serve(backend, target, source, bounds)
}

/// The `tensorfold` blocks of a reply to each prompt, all sent at once.
fn reports(server: &Listening, temperature: f32, draft: bool) -> Vec<Value> {
    let client = &Client::new(&server.url(), None).unwrap();
    std::thread::scope(|scope| {
        let requests = PROMPTS.map(|prompt| {
            let body = json!({"prompt": prompt, "max_tokens": TOKENS, "temperature": temperature, "draft": draft});
            scope.spawn(move || client.post("completions", &body).unwrap()["tensorfold"].take())
        });
        requests.map(|request| request.join().unwrap()).into()
    })
}

fn total(reports: &[Value], field: &str) -> f64 {
    reports.iter().map(|report| report[field].as_f64().unwrap()).sum()
}

fn check_tokens_a_round(backend: &dyn Backend) {
    for drafter in DRAFTERS {
        let server = start(backend, drafter, Bounds::NONE);
        for temperature in [0.0, 1.0] {
            let [drafted, serial] = [true, false].map(|draft| reports(&server, temperature, draft));
            assert!(drafted.iter().zip(&serial).all(|(drafted, serial)| drafted["token_sha"] == serial["token_sha"]));
            let tokens_a_round = total(&serial, "rounds") / total(&drafted, "rounds");
            println!("{drafter:?} at temperature {temperature}: {tokens_a_round:.2} tokens a round");
            assert!(tokens_a_round > 2.5 && total(&serial, "rounds") == (PROMPTS.len() * TOKENS) as f64);
        }
    }
}

#[test]
fn trained_drafters_give_over_two_and_a_half_tokens_a_round() {
    check_tokens_a_round(&Cpu::new(1, Precision::Auto).unwrap());
}

/// A drafter whose shares were wired wrongly would give the same replies, in more rounds.
fn check_two_ranks<B: Backend>(backend: impl Fn(&Team) -> B + Sync) {
    for drafter in DRAFTERS {
        let serial = reports(&start(&backend(&Team::default()), drafter, Bounds::NONE), 1.0, false);
        on_ranks(2, |team| {
            let (backend, (target, source)) = (backend(team), pair(drafter));
            if !team.leads() {
                return fixture::follow(&backend, team, target, source);
            }
            let drafted = reports(&fixture::lead(&backend, team, target, source, Bounds::NONE), 1.0, true);
            team.end(Ending::Dismissed);
            assert!(drafted.iter().zip(&serial).all(|(drafted, serial)| drafted["token_sha"] == serial["token_sha"]));
            assert!(total(&serial, "rounds") / total(&drafted, "rounds") > 2.5, "{drafter:?}");
        });
    }
}

#[test]
fn two_ranks_draft_as_well_and_give_the_replies_of_one() {
    check_two_ranks(|team| cpu(team, Precision::Auto));
}

#[cfg(not(target_os = "macos"))]
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn on_cuda_two_ranks_draft_as_well_and_give_the_replies_of_one() {
    use crate::backend::cuda::{Cuda, tests::as_rank};
    let cuda = Cuda::open(0, false).unwrap();
    check_two_ranks(|team| as_rank(&cuda, team));
}

#[cfg(not(target_os = "macos"))]
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn on_cuda_trained_drafters_give_as_many() {
    check_tokens_a_round(&crate::backend::cuda::Cuda::open(0, false).unwrap());
}

#[cfg(any(target_os = "macos", target_arch = "x86_64"))]
#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn on_metal_trained_drafters_give_as_many() {
    check_tokens_a_round(&crate::backend::metal::tests::unchecked());
}

/// The last requests outgrow the pages, so some are paused. One of them does not draft.
#[test]
fn a_drafter_s_state_survives_the_cache_and_pauses() {
    let cpu = Cpu::new(1, Precision::Auto).unwrap();
    for drafter in DRAFTERS {
        let server = start(&cpu, drafter, Bounds::NONE);
        let client = Client::new(&server.url(), None).unwrap();
        let ask = |stream: usize, draft: bool, cache: bool| {
            let prompt = PROMPTS[stream % 3].repeat(1 + stream / 3);
            let body = json!({"prompt": prompt, "max_tokens": TOKENS, "draft": draft, "cache_prompt": cache});
            Ok(client.post("completions", &body)?["tensorfold"].take())
        };
        let [fresh, _, resumed] = [false, true, true].map(|cache| ask(1, true, cache).unwrap());
        assert!(resumed["cached"].as_u64() > Some(0) && resumed["token_sha"] == fresh["token_sha"]);
        assert!(resumed["rounds"].as_u64() <= fresh["rounds"].as_u64().map(|rounds| rounds + 1), "{resumed} {fresh}");

        let together = at_once(8, |stream| ask(stream, stream != 2, true)).unwrap();
        for (stream, report) in together.iter().enumerate() {
            assert_eq!(report["token_sha"], ask(stream, false, false).unwrap()["token_sha"]);
        }
    }
}

#[test]
fn an_mtp_head_keeps_to_its_bounds() {
    let cpu = Cpu::new(1, Precision::Auto).unwrap();
    // No draft is certain, so each path ends after its first. A context copy would add to either count.
    for (bounds, most) in [(Bounds { drafts: 2, confidence: 0.0 }, 3.0), (Bounds { drafts: 9, confidence: 1.0 }, 2.0)] {
        let drafted = reports(&start(&cpu, None, bounds), 0.0, true);
        let tokens_a_round = (PROMPTS.len() * TOKENS) as f64 / total(&drafted, "rounds");
        assert!((most - 0.3..=most + 0.1).contains(&tokens_a_round), "{bounds:?}: {tokens_a_round}");
    }
}
