//! Which drafter the flags choose, and which are refused.

use serde_json::{Value, json};

use crate::binary::*;

#[test]
fn the_flags_choose_a_drafter_and_none_changes_the_reply() {
    let [model, block, head] = ["trained", "trained-dflash2", "trained-mtp-4bit"].map(fixture);
    let mut replies = Vec::new();
    for (flags, drafter) in [
        (&[][..], "its MTP head (4-bit"),
        (&["--drafter-bits", "0", "--mtp-confidence", "0.7"], "its MTP head (bf16)"),
        (&["--mtp-drafts", "0"], "context copies"),
        (&["--drafter", "none"], "context copies"),
        (&["--drafter", "none", "--mtp-drafts", "2"], "its MTP head"),
        (&["--drafter", &block], "trained-dflash2 (4-bit"),
        (&["--drafter", &head], "trained-mtp-4bit (4-bit"),
        (&["--drafter", &head, "--mtp-drafts", "0"], "context copies"),
        (&["--drafter", &block, "--no-drafts"], "off"),
    ] {
        let server = Server::start(&model, &[flags, &["--context", "64"]].concat());
        assert!(server.line("drafter").starts_with(drafter), "{flags:?}: {}", server.line("drafter"));
        let reply = server.complete(json!({"temperature": 1, "max_tokens": 24}));
        replies.push([&reply["tensorfold"]["token_sha"], &reply["system_fingerprint"]].map(Value::to_string));
    }
    assert!(replies.iter().all(|reply| *reply == replies[0]), "{replies:?}");
}

#[test]
fn a_drafter_that_does_not_fit_is_refused_with_the_reason_before_its_weights_are_needed() {
    for (name, pointer, value, cause) in [
        ("trained-dflash2", "/hidden_size", json!(256), "hidden size is 256, and this one's is 128"),
        ("trained-dflash2", "/num_target_layers", json!(64), "layer count is 64, and this one's is 4"),
        ("trained-dflash2", "/vocab_size", json!(300), "vocabulary is 300"),
        ("trained-dflash2", "/dflash_config/target_layer_ids", json!([4]), "target_layer_ids"),
        ("trained-dflash2", "/dflash_config/mask_token_id", json!(259), "mask_token_id"),
        ("trained-dflash2", "/dflash_config/block_size", json!(1), "block_size is 1"),
        ("trained-dflash2", "/dflash_config/conv_group_size", json!(0), "conv_group_size is 0"),
        ("trained-dflash", "/sliding_window", json!(null), "sliding_window is unset"),
        ("gemma4_text-assistant", "/backbone_hidden_size", json!(64), "hidden size is 64"),
        ("gemma4_text-assistant", "/use_ordered_embeddings", json!(true), "use_ordered_embeddings"),
        ("gemma4_text-assistant", "/text_config/sliding_window", json!(9), "2 key heads of 32 over 9 positions"),
        ("trained-mtp-4bit", "/text_config/hidden_size", json!(64), "hidden size is 64"),
        ("trained-mtp-4bit", "/text_config/mtp_num_hidden_layers", json!(2), "mtp_num_hidden_layers is 2"),
    ] {
        let drafter = changed(name, pointer, value);
        let error =
            error_of(tensorfold(&["serve", &fixture("trained"), "--port", "0", "--drafter"]).arg(drafter.path()));
        assert!(error.contains("cannot draft for trained") && error.contains(cause), "{pointer}: {error}");
    }
}

#[test]
fn bench_times_a_proposal_beside_each_round() {
    let mut command = tensorfold(&["bench", &fixture("trained"), "--drafter", &fixture("trained-dflash2"), "--json"]);
    command.args(SMALL_CPU).args(["--random-weights", "--rows", "1,4", "--streams", "2", "--context", "70"]);
    let report: Value = serde_json::from_str(&stdout_of(&mut command)).unwrap();
    let rounds = report["rounds"].as_array().unwrap();
    assert!(rounds.len() == 2 && rounds.iter().all(|round| round["proposal_ms"].as_f64() > Some(0.0)), "{report}");
}

#[test]
fn a_drafter_runs_through_a_rotated_table_and_head() {
    let drafter = changed("trained-dflash2", "/hidden_size", json!(512));
    let path = drafter.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    (config["num_target_layers"], config["dflash_config"]["target_layer_ids"]) = (json!(2), json!([0]));
    std::fs::write(path, config.to_string()).unwrap();
    let mut command = tensorfold(&["bench", &fixture("bonsai"), "--random-weights", "--json", "--drafter"]);
    command.arg(drafter.path()).args(SMALL_CPU).args(["--rows", "4", "--context", "70"]);
    let report: Value = serde_json::from_str(&stdout_of(&mut command)).unwrap();
    assert!(report["rounds"][0]["proposal_ms"].as_f64() > Some(0.0), "{report}");
}

#[test]
fn dflash2_drafts_for_a_model_with_several_streams() {
    let drafter = changed("trained-dflash2", "/hidden_size", json!(64));
    let mut command = tensorfold(&["bench", &fixture("glm5_next"), "--random-weights", "--json", "--drafter"]);
    command.arg(drafter.path()).args(SMALL_CPU).args(["--rows", "4", "--context", "70"]);
    let report: Value = serde_json::from_str(&stdout_of(&mut command)).unwrap();
    assert!(report["rounds"][0]["proposal_ms"].as_f64() > Some(0.0), "{report}");
}
