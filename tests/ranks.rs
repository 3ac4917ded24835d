//! One model in several processes, on the CPU.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::binary::*;

/// Two ranks that are started apart.
struct Pair(String);

/// Killed on drop.
struct Follower(Child);

impl Pair {
    fn new() -> Self {
        Self(TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string())
    }

    fn rank(&self, rank: &str, model: &str, flags: &[&str]) -> Command {
        let mut command = tensorfold(&["serve", model, "--tp", "2", "--rank", rank, "--master", "127.0.0.1"]);
        command.args(["--master-port", &self.0]).args(flags);
        command
    }

    fn follower(&self, model: &str, flags: &[&str]) -> Follower {
        Follower(self.rank("1", model, flags).args(SMALL_CPU).stderr(Stdio::piped()).spawn().unwrap())
    }

    fn start(model: &str) -> (Server, Follower) {
        let pair = Self::new();
        let mut follower = pair.follower(model, &[]);
        let server = Server::spawn(&mut pair.rank("0", model, &[]));
        let mut log = BufReader::with_capacity(1, follower.0.stderr.as_mut().unwrap()).lines();
        assert!(log.any(|line| line.unwrap().contains("rank 1 of 2 has loaded its share")));
        (server, follower)
    }
}

impl Follower {
    fn end(&mut self) -> (Option<i32>, String) {
        let mut log = String::new();
        self.0.stderr.take().unwrap().read_to_string(&mut log).unwrap();
        (self.0.wait().unwrap().code(), log)
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

fn reply(server: &Server) -> [Value; 2] {
    let reply = server.complete(json!({"temperature": 1, "max_tokens": 40, "logprobs": 3, "presence_penalty": 0.5}));
    assert!(reply["choices"][0]["logprobs"]["token_logprobs"][39].is_f64());
    [reply["choices"].clone(), reply["system_fingerprint"].clone()]
}

#[test]
fn one_command_starts_ranks_that_reply_as_one_and_stop_together() {
    let smaller = ["--drafter", LLAMA];
    for (name, count, flags) in [("glm5_next-4bit", "2", &[][..]), ("trained", "2", &[]), ("llama", "4", &smaller)] {
        let [one, mut shared] = ["1", count].map(|tp| Server::start(&fixture(name), &[&["--tp", tp], flags].concat()));
        assert!(reply(&one) == reply(&shared) && shared.line("ranks").starts_with(count), "{name}");
        assert_eq!(one.line("drafter"), shared.line("drafter"));
        stdout_of(&mut tensorfold(&["verify", shared.line("url"), "--streams", "2", "--tokens", "8"]));
        shared.signal("TERM");
        // The log ends only when every rank has.
        let log = shared.log();
        assert!(shared.process.wait().unwrap().success() && !log.contains("error"), "{log}");
    }
}

#[test]
fn prefixes_of_all_ranks_outlive_them_and_are_not_taken_for_one_rank_s() {
    // The first has windows, and the second recurrent heads that two cannot share evenly.
    ["gemma4", "glm5_next"].into_iter().for_each(|name| check_prefixes(&fixture(name)));
}

fn check_prefixes(model: &str) {
    let dir = TempDir::new().unwrap();
    let turn = |tp: &str| {
        let flags = ["--tp", tp, "--snapshot-dir", dir.path().to_str().unwrap(), "--min-free-gib", "0"];
        let mut server = Server::start(model, &flags);
        let request = json!({"messages": [{"role": "user", "content": "word ".repeat(80)}], "max_tokens": 8});
        let reply = server.post("chat/completions", "", request).1;
        server.signal("TERM");
        assert!(server.process.wait().unwrap().success());
        let cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
        (reply["tensorfold"]["token_sha"].clone(), cached > 300)
    };
    let [fresh, resumed, alone] = ["2", "2", "1"].map(turn);
    assert_eq!([fresh.1, resumed.1, alone.1], [false, true, false]);
    assert!(fresh.0.is_string() && fresh.0 == resumed.0 && fresh.0 == alone.0);
}

#[test]
fn when_either_rank_dies_the_other_exits_with_an_error() {
    let (mut server, mut follower) = Pair::start(HYBRID);
    follower.0.kill().unwrap();
    let (status, refusal) =
        server.post("completions", "", json!({"prompt": "a", "max_tokens": 500, "ignore_eos": true}));
    assert!(status >= 500 && refusal.to_string().contains("rank 1 has gone"), "{refusal}");
    assert_eq!(server.process.wait().unwrap().code(), Some(1));

    let (mut server, mut follower) = Pair::start(HYBRID);
    follower.0.kill().unwrap();
    assert!(server.log().contains("rank 1 has gone") && server.process.wait().unwrap().code() == Some(1));

    let (mut server, mut follower) = Pair::start(HYBRID);
    server.process.kill().unwrap();
    let (code, log) = follower.end();
    assert!(code == Some(1) && log.contains("rank 0 has gone"), "{log}");
}

#[test]
fn a_rank_that_falls_silent_is_taken_for_dead() {
    let (mut server, follower) = Pair::start(LLAMA);
    signal(&follower.0, "STOP");
    assert!(server.log().contains("rank 1 has been silent") && server.process.wait().unwrap().code() == Some(1));
}

#[test]
fn a_signal_to_another_rank_stops_them_all_in_good_order() {
    let (mut server, mut follower) = Pair::start(LLAMA);
    signal(&follower.0, "TERM");
    assert!(follower.end().0 == Some(0) && server.process.wait().unwrap().success());
}

#[test]
fn ranks_that_differ_both_refuse_and_name_the_difference() {
    let copies = [(); 2].map(|()| variant(json!({}), true));
    let weights = copies[1].path().join("model.safetensors");
    let mut bytes = std::fs::read(&weights).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::remove_file(&weights).unwrap();
    std::fs::write(weights, bytes).unwrap();
    let [first, altered] = copies.each_ref().map(|dir| dir.path().to_str().unwrap());
    for (model, flags, difference) in [
        (altered, &[][..], "model.safetensors of the model"),
        (LLAMA, &[], "config.json of the model"),
        (first, &["--quantize", "4"], "--quantize: rank 0 has none, and rank 1 has 4"),
        (first, &["--kv-dtype", "int8"], "--kv-dtype"),
        (first, &["--precision", "full"], "their arithmetic"),
        (first, &["--context", "100"], "--context"),
        (first, &["--drafter", LLAMA], "whether --drafter"),
    ] {
        let pair = Pair::new();
        let mut follower = pair.follower(model, flags);
        let error = error_of(pair.rank("0", first, &["--port", "0"]).args(SMALL_CPU));
        let ((code, log), named) = (follower.end(), format!("the ranks differ in {difference}"));
        assert!(error.contains(&named) && log.contains(&named) && code == Some(1), "{error}\n{log}");
    }
}

#[test]
fn ranks_end_if_only_the_first_fails_once_all_have_loaded() {
    let (pair, template) = (Pair::new(), TempDir::new().unwrap());
    let (mut follower, path) = (pair.follower(LLAMA, &[]), template.path().join("broken.jinja"));
    std::fs::write(&path, "{% if").unwrap();
    error_of(pair.rank("0", LLAMA, &["--port", "0", "--chat-template", path.to_str().unwrap()]).args(SMALL_CPU));
    assert_eq!(follower.end().0, Some(1));
}

#[test]
fn equal_copies_in_other_places_are_taken() {
    let (copies, pair) = ([(); 2].map(|()| variant(json!({}), true)), Pair::new());
    let [first, second] = copies.each_ref().map(|dir| dir.path().to_str().unwrap());
    let _follower = pair.follower(second, &[]);
    assert_eq!(reply(&Server::spawn(&mut pair.rank("0", first, &[]))), reply(&Server::start(LLAMA, &[])));
}

#[test]
fn bad_flags_are_refused_before_any_rank_is_awaited() {
    for (flags, expected) in [
        (&["--tp", "3"][..], "This model works with --tp 1 or 2 or 4"),
        (&["--tp", "2", "--rank", "2"], "--rank must be under --tp"),
        (&["--tp", "2", "--rank", "1"], "needs --master"),
        (&["--tp", "2", "--master", "0.0.0.0"], "every rank needs the same TENSORFOLD_RANK_SECRET"),
    ] {
        let mut serve = tensorfold(&["serve", LLAMA, "--port", "0"]);
        let error = error_of(serve.args(SMALL_CPU).args(flags).env_remove("TENSORFOLD_RANK_SECRET"));
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_plan_is_for_each_rank_and_gives_their_traffic() {
    let [one, two] = ["1", "2"].map(|tp| stdout_of(tensorfold(&["plan", LLAMA, "--tp", tp]).args(SMALL_CPU)));
    assert!(one.contains("1.02 kB a token") && !one.contains("Traffic"), "{one}");
    // Each of two layers gathers two sublayers' inputs and outputs, and then come the logits.
    assert!(two.contains("512 B a token") && two.contains("9 gathers a pass"), "{two}");
}
