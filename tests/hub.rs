//! `pull`, `info` and `models`, against a mock Hub.

mod drafters;
mod mock;
mod upkeep;

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use mock::{Fault, Files, Hub, TOKEN, commit_id, fixture, hash};
use serde_json::{Value, json};
use tempfile::TempDir;

const REPO: &str = "acme/tiny";
const WEIGHTS: &str = "model.safetensors";
const SHARD: &str = "model-00002-of-00003.safetensors";

/// A user with an empty home folder and a Hub of their own.
struct User {
    hub: Hub,
    home: TempDir,
    env: Vec<(&'static str, String)>,
}

impl User {
    fn new(files: Files) -> Self {
        Self { hub: Hub::start(REPO, files), home: tempfile::tempdir().unwrap(), env: Vec::new() }
    }

    fn set(&mut self, name: &'static str, value: &str) {
        self.env.push((name, value.into()));
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tensorfold"));
        command.args(args).env_clear().env("HOME", self.home.path()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.env("HF_ENDPOINT", format!("http://127.0.0.1:{}/", self.hub.port)).envs(self.env.clone());
        command
    }

    /// Checks the exit code, and that the output holds each of `phrases`.
    fn expect(&self, args: &[&str], code: i32, phrases: &[&str]) -> String {
        let output = self.command(args).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(code), "{args:?}: {text}");
        assert!(phrases.iter().all(|phrase| text.contains(phrase)), "{args:?}: not all of {phrases:?} in: {text}");
        assert!(!text.contains(['\u{1b}', '\r']) && !text.contains(TOKEN), "{text:?}");
        text
    }

    fn pull(&self) -> String {
        self.expect(&["pull", REPO], 0, &[])
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join(".cache/huggingface/hub/models--acme--tiny").join(path)
    }

    fn snapshot(&self, commit: usize, file: &str) -> PathBuf {
        self.cached(&format!("snapshots/{}/{file}", commit_id(commit)))
    }

    fn hash(&self, file: &str) -> String {
        hash(file, &self.hub.state().commits[0][file])
    }

    /// The cache holds all that a commit needs, and `main` names it.
    fn assert_holds(&self, commit: usize) {
        assert_eq!(fs::read_to_string(self.cached("refs/main")).unwrap(), commit_id(commit));
        for (name, bytes) in &self.hub.state().commits[commit] {
            let needed = name != "expected.safetensors";
            assert!(fs::read(self.snapshot(commit, name)).ok().as_ref() == needed.then_some(bytes), "{name}");
        }
    }
}

fn with_config(mut files: Files, key: &str, value: Value) -> Files {
    let mut config: Value = serde_json::from_slice(&files["config.json"]).unwrap();
    config[key] = value;
    files.insert("config.json".into(), config.to_string().into());
    files
}

#[test]
fn a_pulled_model_is_in_the_standard_layout_and_needs_no_network() {
    let user = User::new(fixture("qwen3"));
    user.expect(&["pull", REPO], 0, &["Downloading acme/tiny", &commit_id(0)]);
    user.assert_holds(0);
    for file in [SHARD, "config.json"] {
        let link = fs::read_link(user.snapshot(0, file)).unwrap();
        assert_eq!(link, PathBuf::from("../../blobs").join(user.hash(file)));
    }
    assert!(!user.pull().contains("Downloading"));
    user.hub.state().log.clear();
    user.expect(&["info", REPO], 0, &["Downloaded  yes"]);
    user.expect(&["info", &format!("{REPO}@{}", commit_id(0))], 0, &["Downloaded  yes"]);
    assert!(user.hub.state().log.is_empty());
}

#[test]
fn a_mirror_that_lists_only_branches_serves_and_a_stale_list_fails_its_hashes() {
    let [user, late] = [(); 2].map(|()| User::new(fixture("llama")));
    user.hub.state().lists_only_main = true;
    user.pull();
    user.assert_holds(0);

    let mut moved = fixture("llama");
    *moved.get_mut(WEIGHTS).unwrap().last_mut().unwrap() ^= 1;
    late.hub.state().commits.push(moved);
    late.hub.state().mains.insert("tiny", 0);
    late.hub.state().lists_only_main = true;
    late.expect(&["pull", REPO], 1, &["do not have the hash"]);
}

#[test]
fn info_describes_a_model_without_its_weights() {
    let mut files = fixture("llama-4bit");
    files.insert("README.md".into(), "---\nlicense: mit\n---\n".into());
    let user = User::new(files);
    let facts = ["Llama", "4-bit affine, group 64", "2048 tokens", "Licence     mit", "Fits        yes"];
    let remote = user.expect(&["info", REPO], 0, &[&facts[..], &["Downloaded  no"]].concat());
    assert_eq!(user.hub.starts(WEIGHTS), [0; 0]);
    let local = user.expect(&["info", "tests/fixtures/llama-4bit/"], 0, &["Model       llama-4bit", "not stated"]);
    let size = |text: &str| text.lines().find(|line| line.starts_with("Size")).unwrap().to_owned();
    assert_eq!(size(&remote), size(&local));
}

#[test]
fn info_names_every_format_and_says_that_they_run() {
    let user = User::new(fixture("qwen3_5-nvfp4"));
    user.expect(&["info", REPO], 0, &["Format      FP8 and NVFP4\n", "Runs        yes, on", "Downloaded  no"]);
    user.expect(&["pull", REPO], 0, &[]);
    user.expect(&["info", REPO], 0, &["Format      FP8 and NVFP4 and bf16\n", "Runs        yes, on"]);
}

#[test]
fn an_exl3_head_that_cannot_run_is_refused_before_its_weights_download() {
    let user = User::new(with_config(fixture("qwen3_5_moe-exl3"), "vocab_size", json!(400)));
    user.expect(&["serve", REPO, "--port", "0"], 1, &["lm_head has 400 outputs", "a multiple of 128"]);
    assert!(user.hub.state().log.iter().all(|request| !request.path.ends_with(".safetensors")));
}

#[test]
fn a_download_resumes_after_cuts_stalls_and_server_errors() {
    let mut user = User::new(fixture("llama"));
    user.set("HF_HUB_DOWNLOAD_TIMEOUT", "2");
    user.hub.fail(WEIGHTS, &[Fault::Cut(1000), Fault::Page(503), Fault::Stall(500)]);
    user.expect(&["pull", REPO], 0, &["trying again"]);
    assert_eq!(user.hub.starts(WEIGHTS), [0, 1000, 1000, 1500]);
    user.assert_holds(0);
}

#[test]
fn a_server_that_cannot_resume_starts_the_file_again() {
    let user = User::new(fixture("llama"));
    user.hub.fail(WEIGHTS, &[Fault::Cut(1000), Fault::IgnoreRange]);
    user.pull();
    user.assert_holds(0);
}

#[test]
fn an_error_page_is_never_kept_and_the_next_run_resumes() {
    for (status, reason) in [(403, "Come back later"), (200, "sent 15 bytes")] {
        let user = User::new(fixture("llama"));
        user.hub.fail(WEIGHTS, &[Fault::Cut(1000), Fault::Page(status)]);
        user.expect(&["pull", REPO], 1, &[WEIGHTS, reason]);
        assert!(!user.snapshot(0, WEIGHTS).exists());
        user.expect(&["pull", REPO], 0, &["resuming after 1.00 kB"]);
        assert_eq!(user.hub.starts(WEIGHTS), [0, 1000, 1000]);
        user.assert_holds(0);
    }
}

#[test]
fn bytes_with_the_wrong_hash_get_no_name() {
    for file in [WEIGHTS, "tokenizer.json"] {
        let user = User::new(fixture("llama"));
        user.hub.fail(file, &[Fault::FlipBit]);
        user.expect(&["pull", REPO], 1, &[file, "hash"]);
        assert!(!user.snapshot(0, file).exists() && !user.cached("blobs").join(user.hash(file)).exists());
        user.pull();
        user.assert_holds(0);
    }
}

#[test]
fn pull_repairs_what_an_earlier_run_left_damaged() {
    let user = User::new(fixture("llama"));
    user.pull();
    let blob = user.cached("blobs").join(user.hash(WEIGHTS));
    for leftover in [100, 1 << 20] {
        File::options().write(true).open(&blob).unwrap().set_len(5000).unwrap();
        user.expect(&["info", REPO], 1, &[WEIGHTS, "truncated"]);
        fs::write(blob.with_extension("incomplete"), vec![7; leftover]).unwrap();
        user.pull();
        user.assert_holds(0);
    }
}

#[test]
fn a_repository_updated_between_tries_is_never_mixed() {
    let mut user = User::new(fixture("qwen3"));
    user.hub.fail(SHARD, &[Fault::Cut(1000), Fault::Page(403)]);
    user.expect(&["pull", REPO], 1, &[SHARD]);
    user.set("HF_HUB_OFFLINE", "1");
    user.expect(&["info", REPO], 0, &["Downloaded  no"]);
    user.expect(&["pull", REPO], 1, &["only part", "HF_HUB_OFFLINE"]);
    user.env.clear();

    let mut updated = fixture("qwen3");
    updated.get_mut(SHARD).unwrap()[900] ^= 1;
    user.hub.state().commits.push(updated);
    user.pull();
    user.assert_holds(1);
    assert_eq!(user.hub.starts(SHARD), [0, 1000, 0]);
    assert_eq!(user.hub.starts("00001-of-00003.safetensors"), [0]);
}

#[test]
fn a_failed_update_leaves_the_earlier_commit_in_use() {
    let user = User::new(fixture("llama"));
    user.pull();
    user.hub.state().commits.push(fixture("qwen3-f16"));
    user.hub.fail(WEIGHTS, &[Fault::Page(403)]);
    user.expect(&["pull", REPO], 1, &[]);
    user.expect(&["info", REPO], 0, &["Llama", "Downloaded  yes"]);
    user.pull();
    user.expect(&["info", REPO], 0, &["Qwen3", "Downloaded  yes"]);
    user.expect(&["info", "acme/tiny@refs/pr/1"], 0, &["Llama", "Downloaded  yes"]);
    assert_eq!(fs::read_to_string(user.cached("refs/refs/pr/1")).unwrap(), commit_id(0));
}

#[test]
fn a_file_that_python_recorded_but_left_out_is_fetched() {
    let user = User::new(fixture("llama"));
    user.pull();
    fs::remove_file(user.snapshot(0, "generation_config.json")).unwrap();
    fs::create_dir(user.cached("trees")).unwrap();
    let tree = json!({ "format_version": 1, "files": { "generation_config.json": { "size": 1 } } });
    fs::write(user.cached(&format!("trees/{}.json", commit_id(0))), tree.to_string()).unwrap();
    user.expect(&["info", REPO], 0, &[]);
    user.assert_holds(0);
}

#[test]
fn two_processes_download_a_file_once() {
    let user = User::new(fixture("llama"));
    user.expect(&["info", REPO], 0, &[]);
    let lock = File::create(user.cached(&format!("../.locks/models--acme--tiny/{}.lock", user.hash(WEIGHTS)))).unwrap();
    lock.lock().unwrap();
    let mut pulls = [(); 2].map(|()| user.command(&["pull", REPO]).spawn().unwrap());
    for pull in &mut pulls {
        assert!(BufReader::new(pull.stderr.as_mut().unwrap()).lines().any(|line| line.unwrap().contains("waiting")));
    }
    lock.unlock().unwrap();
    assert!(pulls.iter_mut().all(|pull| pull.wait().unwrap().success()));
    assert_eq!(user.hub.starts(WEIGHTS), [0]);
    user.assert_holds(0);
}

#[test]
fn what_cannot_be_served_is_refused_before_its_weights() {
    let quantised = |settings| with_config(fixture("llama"), "quantization_config", settings);
    let without = |file: &str, instead: &str| {
        let mut files = fixture("llama");
        files.remove(file);
        files.insert(instead.into(), "{}".into());
        files
    };
    let instead = "--quantize 4";
    for (files, phrases) in [
        (with_config(fixture("llama"), "model_type", json!("gpt2")), ["\"gpt2\"", "llama, qwen3"]),
        (quantised(json!({ "quant_method": "gptq", "bits": 4, "group_size": 128 })), ["GPTQ", instead]),
        (quantised(json!({ "quant_method": "AWQ", "bits": 4, "group_size": 128 })), ["AWQ", instead]),
        (quantised(json!({ "load_in_4bit": true })), ["bitsandbytes", instead]),
        (quantised(json!({ "quant_method": "torchao" })), ["torchao", instead]),
        (quantised(json!({ "bits": 1, "group_size": 64 })), ["1-bit", instead]),
        (quantised(json!({ "quant_method": "exl2", "bits": 3 })), ["EXL2", instead]),
        (quantised(json!({ "quant_method": "modelopt", "quant_algo": "INT4_AWQ" })), ["INT4_AWQ", instead]),
        (quantised(json!({ "quant_method": "compressed-tensors", "format": "int-quantized" })), ["int-quant", instead]),
        (without("README.md", "hf_quant_config.json"), ["ModelOpt", instead]),
        (without("config.json", "tiny.Q4_0.gguf"), ["GGUF", instead]),
        (without(WEIGHTS, "tiny.Q4_0.gguf"), ["GGUF", instead]),
        (without("tokenizer.json", "tokenizer.model"), ["has no", "tokenizer.json"]),
    ] {
        let user = User::new(files);
        user.expect(&["pull", REPO], 1, &phrases);
        user.expect(&["info", REPO], 1, &phrases);
        assert!(user.hub.state().log.iter().all(|request| !request.path.ends_with(".safetensors")));
    }
}

#[test]
fn free_space_is_checked_first() {
    let user = User::new(fixture("llama"));
    user.hub.state().listed.insert(WEIGHTS, json!({ "size": 1u64 << 60 }));
    user.expect(&["pull", REPO], 1, &["needs 1.15 EB", "free", "HF_HOME"]);
    assert_eq!(user.hub.starts(WEIGHTS), [0; 0]);
}

#[test]
fn names_from_the_server_stay_in_the_cache() {
    let user = User::new(fixture("llama"));
    user.hub.state().listed.insert(WEIGHTS, json!({ "lfs": { "oid": "../../stray" } }));
    user.expect(&["pull", REPO], 1, &["no hash"]);

    let mut files = fixture("qwen3");
    files.insert("model.safetensors.index.json".into(), r#"{"weight_map": {"a": "../../../stray"}}"#.into());
    files.insert("../../../stray".into(), "text".into());
    user.hub.state().commits.push(files);
    user.expect(&["pull", REPO], 1, &["not a file beside it"]);
    assert!(fs::read_dir(user.cached("..")).unwrap().all(|entry| !entry.unwrap().path().ends_with("stray")));
}

#[test]
fn the_token_opens_a_gated_repository_and_never_reaches_the_cdn() {
    for from_file in [false, true] {
        let mut user = User::new(fixture("llama"));
        user.hub.state().gated = true;
        user.expect(&["pull", REPO], 1, &["gated", "https://huggingface.co/acme/tiny", "set HF_TOKEN"]);
        user.hub.state().log.clear();
        if from_file {
            fs::write(user.cached("../../token"), format!("{TOKEN}\r\n")).unwrap();
        } else {
            user.set("HF_TOKEN", TOKEN);
        }
        user.pull();
        assert_eq!(user.hub.starts(WEIGHTS), [0]);
        for request in &user.hub.state().log {
            assert_eq!(request.authorised, request.path.contains(REPO), "{request:?}");
        }
    }
}

#[test]
fn what_is_not_found_is_explained() {
    let mut user = User::new(fixture("llama"));
    user.expect(&["info", "tests/fixture"], 1, &["no folder \"tests/fixture\"", "not found", "HF_TOKEN"]);
    user.expect(&["info", "acme/tiny@v9"], 1, &["no branch, tag or commit v9"]);
    user.hub.state().log.clear();
    user.expect(&["info", "./tiny"], 1, &["no folder \"./tiny\"", "owner/name"]);
    user.expect(&["info", "tests"], 1, &["no config.json"]);
    user.expect(&["info", "tests/fixtures/llama/config.json"], 1, &["give the folder"]);
    user.expect(&["pull", REPO, "../tiny"], 1, &["owner/name"]);
    user.set("HF_HUB_OFFLINE", "true");
    user.expect(&["pull", REPO], 1, &["not in the cache", "HF_HUB_OFFLINE"]);
    assert!(user.hub.state().log.is_empty());
}

#[test]
fn the_cache_is_where_python_would_put_it() {
    let mut user = User::new(fixture("llama"));
    // Each outranks those before it.
    for (name, value, cache) in
        [("XDG_CACHE_HOME", "~/a", "a/huggingface/hub"), ("HF_HOME", "~/b", "b/hub"), ("HF_HUB_CACHE", "~/c", "c")]
    {
        user.set(name, value);
        user.pull();
        assert!(user.home.path().join(cache).join("models--acme--tiny/refs/main").exists(), "{name}");
    }
}

#[test]
fn pull_brings_a_recipes_drafter_and_models_lists_both() {
    let [model, drafter] = ["HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"];
    let user = User::new(fixture("llama"));
    user.hub.state().repos = vec![model, drafter];
    let downloaded = || {
        let table = user.expect(&["models"], 0, &["Llama", "Qwen3", "3.42 GB"]);
        let row = |repo| table.lines().find(|line| line.contains(repo)).unwrap();
        [model, drafter].map(|repo| row(repo).split_whitespace().nth(3) == Some("yes"))
    };
    user.expect(&["info", model], 0, &[drafter, "apache-2.0"]);
    assert_eq!(downloaded(), [false, false]);
    user.expect(&["pull", model, "--no-drafts"], 0, &[]);
    assert_eq!(downloaded(), [true, false]);
    user.expect(&["pull", model], 0, &[]);
    assert_eq!(downloaded(), [true, true]);
}
