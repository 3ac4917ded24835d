//! Models larger than memory: `--ssd-experts` and `--ple-on-ssd`.

use serde_json::json;

use crate::binary::*;

/// The refusal of a smaller one names it.
fn least_pool(model: &str, flags: &[&str]) -> String {
    let error =
        error_of(tensorfold(&["serve", model, "--port", "0", "--ssd-experts", "0"]).args(SMALL_CPU).args(flags));
    error.split_once("--ssd-experts must be at least ").unwrap().1.split_once(',').unwrap().0.into()
}

#[test]
fn weights_on_disk_change_no_reply() {
    for (name, packing, rest) in [
        ("qwen4_exp", &[][..], "experts and the n-gram tables"),
        ("qwen4_exp-4bit", &[], "experts and the n-gram tables"),
        ("glm5_next-4bit", &[], "6 experts"),
        ("deepseek_v4-4bit", &[], "experts"),
        ("gemma4", &["--quantize", "4"], "experts"),
    ] {
        let (model, context) = (fixture(name), ["--context", "128"]);
        let on_disk = ["--ple-on-ssd", "--ssd-experts", &least_pool(&model, packing)];
        let servers = [&[][..], &on_disk].map(|flags| Server::start(&model, &[flags, packing, &context].concat()));
        let line = servers[1].line("disk");
        assert!(line.starts_with("all but 1 of each layer's") && line.ends_with(rest), "{line}");
        let [resident, fetched] = servers.map(|server| {
            let reply = server.complete(json!({"temperature": 1, "max_tokens": 64, "logprobs": 3}));
            [reply["choices"].clone(), reply["system_fingerprint"].clone()]
        });
        assert!(resident == fetched && resident[0][0]["logprobs"]["token_logprobs"][63].is_f64(), "{name}");
    }
}

#[test]
fn a_failed_start_and_a_plan_name_the_same_settings_which_fit() {
    // About 3 GB of experts, and 1 GB of tables.
    let model = changed("qwen4_exp", "/text_config/ngram_vocab_size_base", json!(4_000_000));
    let path = model.path().join("config.json");
    let mut config: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    (config["text_config"]["num_experts"], config["text_config"]["moe_intermediate_size"]) = (json!(1000), json!(2048));
    std::fs::write(path, config.to_string()).unwrap();
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        std::fs::copy(format!("{}/{file}", fixture("qwen4_exp")), model.path().join(file)).unwrap();
    }
    let run = |args: &[&str]| {
        let mut command = tensorfold(args);
        command.arg(model.path()).args(SMALL_CPU).env("TENSORFOLD_MEMORY_LIMIT_GB", "0.5");
        command
    };
    let needs = |flags: &[&str]| {
        let plan = stdout_of(run(&["plan", "--vram", "80"]).args(flags));
        let row = plan.lines().find(|line| line.starts_with("this machine")).unwrap();
        assert!(
            !row.ends_with("more memory") && !plan.lines().any(|line| line.starts_with("80") && line.contains("--")),
            "{plan}"
        );
        row.find("--").map(|at| row[at..].to_owned())
    };
    let flags = needs(&[]).unwrap();
    assert!(
        flags.starts_with("--ple-on-ssd --ssd-experts 0.")
            && error_of(&mut run(&["serve", "--port", "0"])).contains(&flags)
    );
    assert_eq!(needs(&Vec::from_iter(flags.split(' '))), None);
    assert!(needs(&["--ple-on-ssd", "--ssd-experts", "0.5"]).is_some());
}

#[test]
fn a_flag_that_a_model_has_no_use_for_is_named() {
    for (name, flags) in [("llama", &["--ssd-experts=1", "--ple-on-ssd"][..]), ("glm5_next", &["--kv-dtype=int8"])] {
        let mut server = Server::start(&fixture(name), flags);
        server.signal("TERM");
        let log = server.log();
        assert!(
            flags.iter().all(|flag| log.contains(&format!("{} changes nothing", flag.split('=').next().unwrap()))),
            "{log}"
        );
    }
}

#[test]
fn a_file_that_is_rewritten_while_it_serves_stops_the_server() {
    let model = changed("qwen4_exp", "/model_type", json!("qwen4_exp"));
    for file in ["tokenizer.json", "tokenizer_config.json", "model.safetensors"] {
        std::fs::copy(format!("{}/{file}", fixture("qwen4_exp")), model.path().join(file)).unwrap();
    }
    let mut server = Server::spawn(tensorfold(&["serve", "--ple-on-ssd", "--context", "64"]).arg(model.path()));
    server.complete(json!({"max_tokens": 2}));
    let weights = std::fs::File::options().write(true).open(model.path().join("model.safetensors")).unwrap();
    weights.set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(server.post("completions", "", json!({"prompt": "again", "max_tokens": 2})).0, 500);
    assert!(server.log().contains("has changed since the model loaded"));
}
