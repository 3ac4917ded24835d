//! `--vision`, through each dialect.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::binary::*;
use crate::with_tower::with_tower;

const VISION: [&str; 3] = ["--vision", "--vision-image-tokens", "256"];

fn start(name: &str, flags: &[&str]) -> (TempDir, Server) {
    let dir = with_tower(name);
    let server = Server::start(dir.path().to_str().unwrap(), &[&VISION, flags].concat());
    (dir, server)
}

fn bytes(name: &str) -> Vec<u8> {
    std::fs::read(fixture("images") + "/" + name).unwrap()
}

fn url(bytes: &[u8]) -> String {
    format!("data:image/png;base64,{}", STANDARD.encode(bytes))
}

fn part(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

fn question(names: &[&str]) -> Value {
    let images = names.iter().map(|name| part(&url(&bytes(name))));
    json!({"role": "user", "content": Vec::from_iter([json!({"type": "text", "text": "What is it? ".repeat(8)})].into_iter().chain(images))})
}

fn ask(server: &Server, messages: Value, mut request: Value) -> Value {
    (request["messages"], request["logprobs"], request["ignore_eos"]) = (messages, true.into(), true.into());
    (request["max_tokens"], request["temperature"]) = (24.into(), 0.into());
    let (status, reply) = server.post("chat/completions", "", request);
    assert!(status == 200 && reply["choices"][0]["logprobs"]["content"][0].is_object(), "{reply}");
    reply
}

fn refusal(server: &Server, content: Value) -> String {
    let (status, reply) =
        server.post("chat/completions", "", json!({"messages": [{"role": "user", "content": content}]}));
    assert_eq!(status, 400, "{reply}");
    reply["error"]["message"].as_str().unwrap().into()
}

#[test]
fn every_dialect_shows_the_same_image_in_a_question_and_in_a_result() {
    let (_dir, server) = start("qwen3_5", &[]);
    let replies = |name: &str| {
        let (url, data) = (url(&bytes(name)), STANDARD.encode(bytes(name)));
        let block = json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}});
        let item = json!({"type": "input_image", "image_url": url});
        let call = json!({"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}});
        let requests = [
            (
                "chat/completions",
                json!({"max_tokens": 16, "messages": [
                {"role": "user", "content": [part(&url)]},
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "a", "content": [part(&url)]}]}),
            ),
            (
                "responses",
                json!({"max_output_tokens": 16, "input": [
                {"role": "user", "content": [item]},
                {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "a", "output": [item]}]}),
            ),
            (
                "messages",
                json!({"max_tokens": 16, "messages": [
                {"role": "user", "content": [block]},
                {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [block]}]}]}),
            ),
        ];
        requests.map(|(route, mut request)| {
            (request["temperature"], request["return_token_ids"]) = (0.into(), true.into());
            let (status, mut reply) = server.post(route, "", request);
            assert_eq!(status, 200, "{reply}");
            ["prompt_token_ids", "token_sha"].map(|field| reply["tensorfold"][field].take())
        })
    };
    let [first, second] = ["colours.png", "greys.png"].map(replies);
    assert!(first.iter().all(|reply| *reply == first[0]) && second.iter().all(|reply| *reply == second[0]));
    assert!(first[0][0] == second[0][0] && first[0][1] != second[0][1]);
    assert_eq!(first[0][0].as_array().unwrap().iter().filter(|&token| token == 0).count(), 2 * 24);
}

#[test]
fn an_image_is_cached_by_its_content_and_the_equalities_hold() {
    for name in ["qwen3_5", "qwen4_exp", "glm5_next"] {
        let (_dir, server) = start(name, &[]);
        let cached = |reply: &Value| reply["tensorfold"]["cached"].as_u64().unwrap();
        // The two have one size, and so one list of tokens.
        let [first, second] = ["colours.png", "greys.png"].map(|image| json!([question(&["large.png", image])]));
        let fresh =
            [&first, &second].map(|it| ask(&server, it.clone(), json!({"cache_prompt": false, "draft": false})));
        assert_ne!(fresh[0]["choices"], fresh[1]["choices"]);
        let turns = [&first, &second, &first].map(|it| ask(&server, it.clone(), json!({})));
        assert!([0, 1, 0].iter().zip(&turns).all(|(&at, turn)| turn["choices"] == fresh[at]["choices"]), "{name}");
        let prompt = fresh[0]["usage"]["prompt_tokens"].as_u64().unwrap();
        assert!(cached(&turns[1]) + 24 < prompt && cached(&turns[2]) + 24 > prompt, "{name}");

        let more =
            json!([first[0], {"role": "assistant", "content": "A flag."}, {"role": "user", "content": "Whose?"}]);
        let [resumed, whole] = [true, false].map(|cache| ask(&server, more.clone(), json!({"cache_prompt": cache})));
        assert!(resumed["choices"] == whole["choices"] && cached(&resumed) + 24 > prompt, "{name}");
    }
}

#[test]
fn neither_the_tower_nor_two_ranks_change_a_reply() {
    let [(dir, one), (_, two)] = ["1", "2"].map(|tp| start("qwen4_exp", &["--tp", tp]));
    let [seen, shared] = [&one, &two].map(|it| ask(it, json!([question(&["small.png", "middling.png"])]), json!({})));
    assert_eq!(seen["choices"], shared["choices"]);
    let blind = Server::start(dir.path().to_str().unwrap(), &[]);
    let [with, without] = [&one, &blind].map(|it| ask(it, json!([question(&[])]), json!({})));
    assert!(with["choices"] == without["choices"] && with["system_fingerprint"] == without["system_fingerprint"]);
    assert!(refusal(&blind, question(&["small.png"])["content"].take()).contains("start the server with --vision"));
}

#[test]
fn an_offloaded_tower_changes_no_reply_and_its_faults_fail_only_images() {
    let [(_, kept), (dir, offloaded)] = [&[][..], &["--vision-offload"]].map(|flags| start("qwen3_5", flags));
    for images in [&["small.png", "large.png"][..], &[], &["middling.png"]] {
        let [first, second] = [&kept, &offloaded].map(|it| ask(it, json!([question(images)]), json!({})));
        assert_eq!(first["choices"], second["choices"]);
    }
    let config = dir.path().join("config.json");
    std::fs::write(&config, std::fs::read_to_string(&config).unwrap() + "\n").unwrap();
    let (status, reply) = offloaded.post("chat/completions", "", json!({"messages": [question(&["greys.png"])]}));
    assert!(status == 500 && reply.to_string().contains("has changed since the model loaded"), "{reply}");
    ask(&offloaded, json!([question(&[])]), json!({}));
}

#[test]
fn images_share_their_tokens_and_the_oldest_become_notes() {
    let dir = with_tower("qwen3_5");
    let flags = ["--vision", "--vision-max-images", "2", "--vision-image-tokens", "64"];
    let server = Server::start(dir.path().to_str().unwrap(), &flags);
    let said = json!({"role": "assistant", "content": "Yes."});
    let history = json!([question(&["small.png", "large.png"]), said, question(&["large.png"])]);
    let tokens = ask(&server, history, json!({"return_token_ids": true}))["tensorfold"]["prompt_token_ids"].take();
    let runs = tokens.as_array().unwrap().split(|token| token != 0).map(<[Value]>::len).filter(|&len| len > 0);
    assert!(matches!(Vec::from_iter(runs)[..], [first @ 24..=32, second] if first == second), "{tokens}");
    let three = question(&["small.png"; 3])["content"].take();
    assert!(refusal(&server, three).contains("messages[0].content[3]: a request may have 2 (--vision-max-images)"));
}

#[test]
fn an_earlier_image_that_cannot_be_read_becomes_a_note() {
    let (_dir, server) = start("qwen3_5", &[]);
    let prompt = |first: Value, last: Value| {
        let earlier = json!({"role": "user", "content": [first, part(&url(&bytes("small.png"))), last]});
        let history = json!([earlier, {"role": "assistant", "content": "Yes."}, question(&["middling.png"])]);
        ask(&server, history, json!({"return_token_ids": true}))["tensorfold"]["prompt_token_ids"].take()
    };
    let note = |reason: &str| json!({"type": "text", "text": format!("\n[image left out: {reason}]\n")});
    assert_eq!(
        prompt(part(&url(b"<svg/>")), part(&url(&bytes("turned.jpg")[..740]))),
        prompt(note("it is no PNG, JPEG, WebP or GIF"), note("it is cut short"))
    );
}

#[test]
fn saved_images_are_not_reused_under_other_colour_settings() {
    let (dir, saved) = (with_tower("qwen3_5"), TempDir::new().unwrap());
    let cached = || {
        let flags = [&VISION[..], &["--snapshot-dir", saved.path().to_str().unwrap()]].concat();
        let mut server = Server::start(dir.path().to_str().unwrap(), &flags);
        let reply = ask(&server, json!([question(&["large.png"; 4])]), json!({}));
        server.signal("TERM");
        server.log();
        reply["tensorfold"]["cached"].as_u64().unwrap()
    };
    let ([fresh, restored], settings) = ([cached(), cached()], dir.path().join("preprocessor_config.json"));
    std::fs::write(&settings, std::fs::read_to_string(&settings).unwrap().replace("0.4", "0.3")).unwrap();
    assert!(fresh == 0 && restored > 200 && cached() < 128, "{restored}");
}

#[test]
fn what_cannot_be_read_is_refused_with_its_cause() {
    let (_dir, server) = start("glm5_next", &[]);
    let mut huge = bytes("animated.gif");
    huge[6..10].fill(0x7f);
    for (url, cause) in [
        (url(&bytes("large.png")[..900]), "cut short"),
        (url(&bytes("turned.jpg")[..740]), "cut short"),
        (url(&huge), "32639 by 32639 pixels; the limits are"),
        (url(b"%PDF-1.7"), "no PNG, JPEG, WebP or GIF"),
        ("data:image/png;base64,*".into(), "not valid base64"),
        (fixture("images") + "/small.png", "only inline data is read"),
        (format!("{}/models", server.line("url")), "only inline data is read"),
    ] {
        let refusal = refusal(&server, json!([part(&url)]));
        assert!(refusal.starts_with("could not process image") && refusal.contains(cause), "{refusal}");
    }
    let error = error_of(tensorfold(&["serve", LLAMA, "--port", "0", "--vision"]).args(SMALL_CPU));
    assert!(error.contains("no images are read for Llama models"), "{error}");
}
