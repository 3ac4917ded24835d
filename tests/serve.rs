//! `serve`: its start, its flags and its log.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use crate::binary::*;

/// Only its owner can read it.
fn file(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

fn path(file: &NamedTempFile) -> &str {
    file.path().to_str().unwrap()
}

#[test]
fn it_says_what_it_serves_logs_no_text_and_stops_on_a_signal() {
    let mut server = Server::start(LLAMA, &["--name", "tiny", "--context", "300", "--max-tokens", "7"]);
    let labels: Vec<_> = server.lines.iter().map(|line| &line.0).collect();
    assert_eq!(labels, ["model", "device", "precision", "drafter", "context", "cache", "dashboard", "url"]);
    assert_eq!(
        ["model", "drafter", "context"].map(|label| server.line(label)),
        ["tiny", "context copies", "300 tokens"]
    );
    assert!(
        server.line("precision").starts_with("bf16 weights") && server.line("url").starts_with("http://127.0.0.1:")
    );

    let reply = server.complete(json!({}));
    assert_eq!((&reply["model"], &reply["usage"]["completion_tokens"]), (&json!("tiny"), &json!(7)));

    server.signal("TERM");
    let log = server.log();
    assert!(server.process.wait().unwrap().success(), "{log}");
    assert_eq!(log.matches("16 prompt + 7 reply tokens").count(), 1, "{log}");
    assert!(log.contains(&reply["id"].as_str().unwrap()["cmpl-".len()..]) && !log.contains("private"), "{log}");
}

#[test]
fn keys_add_up_and_each_request_logs_one_line_with_a_label_and_no_key() {
    let keys = file("ada: secret-3\n");
    let flags = ["serve", LLAMA, "--api-key", "secret-1", "--api-key-file", path(&keys)];
    let mut server = Server::spawn(tensorfold(&flags).env("TENSORFOLD_API_KEY", "secret-2"));
    let status = |key| server.post("completions?private", key, json!({"prompt": "private", "max_tokens": 2, "n": 2})).0;
    assert_eq!(["secret-1", "secret-2", "secret-3", "secret-4"].map(status), [200, 200, 200, 401]);

    // With the same size and time, only the signal can tell the server.
    let time = keys.as_file().metadata().unwrap().modified().unwrap();
    std::fs::write(&keys, "bob: secret-4\n").unwrap();
    keys.as_file().set_modified(time).unwrap();
    server.signal("HUP");
    let (start, mut requests) = (Instant::now(), 5);
    while status("secret-4") != 200 {
        assert!(start.elapsed() < Duration::from_secs(60));
        requests += 1;
        std::thread::sleep(Duration::from_millis(20));
    }

    server.signal("TERM");
    let log = server.log();
    assert_eq!(log.lines().filter(|line| line.contains("POST /v1/completions")).count(), requests, "{log}");
    assert!(["cli-1", "env-1", "ada", "bob"].iter().all(|label| log.contains(&format!("key {label};"))), "{log}");
    assert!(log.contains(" 401 ") && !log.contains("secret") && !log.contains("private"), "{log}");
}

#[test]
fn the_template_its_reasoning_and_the_model_s_ids_follow_the_flags() {
    let template = file("{{ messages[0].content }} {{ enable_thinking }} {{ reasoning_effort }}");
    let ids = ["--alias", "helper", "--name-priority", "helper=background", "--chat-template", path(&template)];
    for (flags, prompt) in [
        (&["--thinking", "--no-thinking"][..], "Hi False"),
        (&["--no-thinking", "--thinking", "--reasoning-effort", "low", "--thinking-budget", "9"], "Hi True low"),
    ] {
        let server = Server::start(LLAMA, &[&ids, flags].concat());
        let messages = json!([{"role": "user", "content": "Hi"}]);
        let request = json!({"model": "helper", "messages": messages, "max_tokens": 1, "return_token_ids": true});
        let reply = server.post("chat/completions", "", request).1;
        assert_eq!([&reply["model"], &reply["tensorfold"]["priority"]], ["helper", "background"]);
        let text = server.post("detokenize", "", json!({"tokens": reply["tensorfold"]["prompt_token_ids"]})).1;
        assert_eq!(text["prompt"].as_str().unwrap().trim(), prompt);
    }
}

#[test]
fn a_busy_port_is_found_before_the_model_is_looked_at() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let error = error_of(&mut tensorfold(&["serve", "./no-such-model", "--port", &port]));
    assert!(error.contains(&format!("port {port}")) && error.contains("already in use"), "{error}");
}

fn llama_with_generation_config(settings: Value) -> TempDir {
    let dir = TempDir::new().unwrap();
    for file in std::fs::read_dir(LLAMA).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), dir.path().join(file.file_name())).unwrap();
    }
    std::fs::write(dir.path().join("generation_config.json"), settings.to_string()).unwrap();
    dir
}

#[test]
fn a_reply_stops_at_an_end_token_that_only_the_generation_config_names() {
    let request = json!({"prompt": "a", "logit_bias": {"65": 100}, "max_tokens": 4});
    let ending = llama_with_generation_config(json!({"eos_token_id": [66, 65]}));
    let lengths = [LLAMA, ending.path().to_str().unwrap()]
        .map(|model| Server::start(model, &[]).post("completions", "", request.clone()).1)
        .map(|mut reply| reply["usage"]["completion_tokens"].take());
    assert_eq!(lengths, [4, 1]);
}

#[test]
fn each_sampling_setting_comes_from_the_request_else_the_flag_else_the_checkpoint() {
    let tuned = llama_with_generation_config(json!({"do_sample": true, "temperature": 5.0, "top_k": 3, "top_p": 0.6}));
    let tuned = tuned.path().to_str().unwrap();

    let sha = |server: &Server, mut request: Value| {
        (request["seed"], request["max_tokens"]) = (1.into(), 48.into());
        server.complete(request)["tensorfold"]["token_sha"].as_str().unwrap().to_owned()
    };
    let (plain, checkpoint) = (Server::start(LLAMA, &[]), Server::start(tuned, &[]));
    let flagged = Server::start(tuned, &["--top-k", "50"]);
    let replies = [
        (sha(&plain, json!({})), json!({"temperature": 0})),
        (sha(&checkpoint, json!({"top_k": null})), json!({"temperature": 5, "top_k": 3, "top_p": 0.6})),
        (sha(&flagged, json!({})), json!({"temperature": 5, "top_k": 50, "top_p": 0.6})),
        (sha(&flagged, json!({"top_k": 0})), json!({"temperature": 5, "top_p": 0.6})),
        (sha(&flagged, json!({"min_p": 0.9, "top_p": 1})), json!({"temperature": 5, "top_k": 50, "min_p": 0.9})),
    ];
    for (index, (got, spelled_out)) in replies.iter().enumerate() {
        assert_eq!(*got, sha(&plain, spelled_out.clone()), "{spelled_out}");
        assert!(replies[..index].iter().all(|(other, _)| other != got), "{spelled_out} changes nothing");
    }
}

#[test]
fn the_fingerprint_follows_the_arithmetic_and_nothing_else() {
    let fingerprint = |flags: &[&str]| {
        let reply = Server::start(LLAMA, flags).complete(json!({"max_tokens": 1}));
        reply["system_fingerprint"].as_str().unwrap().to_owned()
    };
    let flags: [&[&str]; 6] = [
        &[],
        &["--kv-dtype", "int8"],
        &["--kv-dtype", "int4"],
        &["--quantize", "8"],
        &["--quantize", "4"],
        &["--quantize", "4", "--precision", "full"],
    ];
    let fingerprints = flags.map(fingerprint);
    assert!((1..flags.len()).all(|index| !fingerprints[..index].contains(&fingerprints[index])), "{fingerprints:?}");
    assert_eq!(
        fingerprint(&["--no-drafts", "--context", "100", "--name", "other", "--kv-dtype", "bf16"]),
        fingerprints[0]
    );
}

#[test]
fn settings_that_cannot_work_stop_the_start_with_their_cause() {
    let wider = variant(json!({"intermediate_size": 1024}), true);
    let other_words = variant(json!({}), true);
    let tokenizer = other_words.path().join("tokenizer.json");
    let text = std::fs::read_to_string(&tokenizer).unwrap();
    std::fs::write(tokenizer, text.replace("<|im_start|>", "<|begin|>")).unwrap();
    let [wider, other_words] = [&wider, &other_words].map(|dir| dir.path().to_str().unwrap());
    let [broken, readable] = ["{% for m in messages %}", "key"].map(file);
    std::fs::set_permissions(&readable, PermissionsExt::from_mode(0o644)).unwrap();
    for (args, cause) in [
        (&[LLAMA, "--context", "99999999"][..], "--context must be from 2 to"),
        (&[LLAMA, "--backend", "cuda", "--device", "99"], "CUDA cannot be used"),
        (&[LLAMA, "--backend", "metal", "--device", "99"], "Metal cannot be used"),
        (&[LLAMA, "--backend", "mlx", "--device", "99"], "Metal cannot be used"),
        (&[LLAMA, "--drafter", other_words], "cannot draft for llama"),
        (&[LLAMA, "--top-p", "1.5"], "not a number from 0 to 1"),
        (&[wider], "gate_proj"),
        (&[LLAMA, "--name-priority", "other=background"], "neither the model's name (llama) nor an --alias"),
        (&[LLAMA, "--name-priority", "llama=low"], "ID=background"),
        (&[LLAMA, "--reasoning-effort", "ultra"], "must be one of"),
        (&["./no-such-model", "--chat-template", "./absent"], "cannot read the chat template ./absent"),
        (&[LLAMA, "--chat-template", path(&broken)], "cannot use the chat template"),
        (&["./no-such-model", "--api-key", ""], "--api-key: a key is"),
        (&["./no-such-model", "--api-key-file", path(&broken)], "line 1"),
        (&["./no-such-model", "--api-key-file", path(&readable)], "chmod 600"),
        (&["./no-such-model", "--allowed-origin", "chat.example"], "--allowed-origin chat.example is not"),
        (&["./no-such-model", "--allowed-host", "http://llm.example"], "--allowed-host http://llm.example is not"),
    ] {
        let error = error_of(tensorfold(&["serve", "--port", "0"]).args(args));
        assert!(error.contains(cause), "{args:?}: {error}");
    }
    let error = error_of(tensorfold(&["serve", LLAMA, "--port", "0"]).env("TENSORFOLD_SEED_SALT", "salt"));
    assert!(error.contains("TENSORFOLD_SEED_SALT must be an integer"), "{error}");
}

#[test]
fn auto_says_why_it_passes_over_a_gpu_that_was_named() {
    let output = tensorfold(&["verify", LLAMA, "--device", "99", "--threads", "1", "--tokens", "4"]).output().unwrap();
    let notes = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && notes.contains("cannot be used") && notes.contains("CPU ("), "{notes}");
}

#[test]
fn a_second_signal_does_not_wait_for_the_drain() {
    let mut server = Server::start(LLAMA, &["--drain-seconds", "3600"]);
    let unfinished = "POST /completions HTTP/1.1\r\nHost: test\r\nContent-Length: 9\r\nExpect: 100-continue\r\n\r\n";
    let _socket = server.exchange(unfinished, "100 Continue");
    server.signal("TERM");
    let mut log = BufReader::new(server.process.stderr.as_mut().unwrap()).lines();
    assert!(log.any(|line| line.unwrap().contains("stopping")));
    server.signal("INT");
    assert_eq!(server.process.wait().unwrap().code(), Some(130));
}

#[test]
fn the_original_s_cache_flags_work_or_say_why_they_change_nothing() {
    let dir = TempDir::new().unwrap();
    let folder = dir.path().to_str().unwrap();
    let idle =
        "--max-snapshots=0 --prefill-pass=8 --pass-cache-gib=16 --mlx-cache-gib=8 --lane-kernels=off --no-update-check";
    let working = ["--snapshot-dir=none", "--learn", "--learn-dir", folder, "--learn-gib=1", "--learn-min-free-gib=4"];
    let mut server = Server::spawn(tensorfold(&["serve", LLAMA]).args(idle.split(' ')).args(working));
    assert!(server.line("cache").ends_with(&format!("1.07 GB in {folder}")));
    server.signal("TERM");
    assert_eq!(server.log().matches(" changes nothing: ").count(), 6);
    assert_eq!(Server::start(LLAMA, &["--checkpoint-slots", "0"]).line("cache"), "off");
}

#[test]
fn routers_are_packed_to_eight_bits() {
    let server = Server::start(&format!("{HYBRID}_moe"), &["--quantize", "4", "--context", "64"]);
    assert!(server.line("precision").starts_with("4-bit affine, group 64 and 8-bit affine"), "{:?}", server.lines);
}
