//! What each family makes of a config, and which it refuses.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::tests::{build, fixture};
use super::*;
use crate::checkpoint::{Checkpoint, Float, Format, RandomWeights, Recipe};

fn read(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(fixture(name).join("config.json")).unwrap()).unwrap()
}

/// A fixture's config, with one setting of its text model changed.
fn edited(name: &str, key: &str, value: Value) -> Config {
    let mut config = read(name);
    let text = if config["text_config"].is_object() { "/text_config" } else { "" };
    config.pointer_mut(text).unwrap()[key] = value;
    Config::from_json(config)
}

fn expect_refusal(config: &Config, reason: &str) {
    let message = format!("{:#}", build(config).err().expect(reason));
    assert!(message.contains(reason), "no {reason:?} in: {message}");
}

#[test]
fn a_config_that_cannot_be_served_is_refused_by_name() {
    for (key, value, reason) in [
        ("model_type", json!("mamba"), "\"mamba\" is not supported"),
        ("model_type", json!(null), "no model_type"),
        ("hidden_size", json!(100), "hidden_size is 100"),
        ("hidden_size", json!("128"), "hidden_size"),
        ("num_hidden_layers", json!(-1), "num_hidden_layers"),
        ("num_attention_heads", json!(0), "num_attention_heads is 0"),
        ("num_key_value_heads", json!(3), "does not divide"),
        ("vocab_size", json!(u64::MAX), "vocab_size"),
        ("rms_norm_eps", json!(0), "rms_norm_eps"),
        ("hidden_act", json!("gelu"), "\"gelu\""),
        ("attention_bias", json!(true), "attention_bias"),
        ("use_sliding_window", json!(true), "use_sliding_window"),
        ("rope_scaling", json!({ "rope_type": "yarn", "factor": 4 }), "\"yarn\""),
        ("rope_scaling", json!({ "rope_type": "llama3", "factor": 8 }), "low_freq_factor"),
    ] {
        expect_refusal(&edited("llama", key, value), reason);
    }
}

#[test]
fn both_spellings_of_rope_give_the_same_frequencies() {
    let mut old = read("llama");
    let new = build(&Config::from_json(old.clone())).unwrap();
    old["rope_scaling"] = old["rope_parameters"].take();
    old["rope_theta"] = old["rope_scaling"]["rope_theta"].take();
    assert_eq!(build(&Config::from_json(old)).unwrap().program.ropes, new.program.ropes);
}

#[test]
fn deepseek_s_scaling_may_name_its_type_twice() {
    let mut config = read("deepseek_v4");
    let once = build(&Config::from_json(config.clone())).unwrap();
    config["rope_scaling"]["rope_type"] = json!("yarn");
    assert_eq!(build(&Config::from_json(config)).unwrap().program.ropes, once.program.ropes);
}

#[test]
fn a_tower_that_would_give_nonsense_is_refused_by_name() {
    for (key, value, reason) in [
        ("rms_norm_eps", json!(-1), "the tower's rms_norm_eps is -1"),
        ("swiglu_limit", json!(0), "the tower's swiglu_limit is 0"),
        ("rope_parameters", json!({"rope_theta": 0}), "the tower's rope_theta is 0"),
    ] {
        let mut config = read("vision/glm5_next");
        config["vision_config"][key] = value;
        let refusal = vision::GLM(&Config::from_json(config), ProcessorSettings::default(), &|_| None);
        let message = format!("{:#}", refusal.err().expect(reason));
        assert!(message.contains(reason), "no {reason:?} in: {message}");
    }
}

#[test]
fn gemma_s_own_experts_are_found_under_either_name() {
    let config = Checkpoint::open(&fixture("gemma4")).unwrap().config;
    for parent in ["experts", "moe.experts"] {
        let tensors = |name: &str| name.ends_with(&format!("layers.0.{parent}.0.gate_proj.weight")).then(Vec::new);
        let program = Family::of(&config).unwrap().build_for(&config, &tensors).unwrap().program;
        let last = format!("layers.3.{parent}.5.down_proj");
        assert!(program.own_matrices().flat_map(|matrix| &matrix.parts).any(|part| part.module.ends_with(&last)));
    }
}

#[test]
fn every_recipe_has_a_family() {
    assert!(Recipe::all().iter().all(|recipe| {
        FAMILIES.iter().any(|family| recipe.model_type.as_ref().is_none_or(|name| name == family.model_type))
    }));
}

proptest! {
    #![proptest_config(crate::testing::seeded(300))]

    #[test]
    fn any_size_is_refused_or_gives_a_program_that_can_be_sized(
        key in "(vocab|hidden|intermediate)_size|num_(attention|key_value)_heads|num_hidden_layers|head_dim",
        value in prop_oneof![0..300u64, (0..64u32).prop_map(|power| 1 << power)],
    ) {
        match build(&edited("llama", &key, value.into())) {
            Ok(model) => prop_assert!(model.program.page_bytes() > 0 && model.program.vocabulary() > 0),
            Err(error) => prop_assert!(format!("{error:#}").contains(&key), "{error:#}"),
        }
    }

    #[test]
    fn no_number_in_the_config_of_a_model_with_several_streams_makes_it_panic(
        name in prop::sample::select(vec!["qwen4_exp", "glm5_next", "deepseek_v4"]),
        pick in any::<prop::sample::Index>(),
        value in prop_oneof![0..70u64, (0..64u32).prop_map(|power| 1 << power)],
    ) {
        let config = read(name);
        let fields = config.get("text_config").unwrap_or(&config).as_object().unwrap();
        let key = *pick.get(&Vec::from_iter(fields.keys().filter(|&key| fields[key].is_u64())));
        let weights = RandomWeights { format: Format::Dense(Float::Bf16) };
        if let Ok(Model { program, .. }) = build(&edited(name, key, value.into())) {
            prop_assert!(program.page_bytes() > 0 && program.weight_bytes(&weights).unwrap() > 0);
        }
    }
}

#[test]
fn a_hybrid_config_that_cannot_be_served_is_refused_by_name() {
    for (key, value, reason) in [
        ("layer_types", json!(["full_attention"]), "num_hidden_layers is 3"),
        ("layer_types", json!(["full_attention", "full_attention", "full_attention"]), "both kinds"),
        ("layer_types", json!(["full_attention", "mamba", "mamba"]), "\"mamba\""),
        ("linear_num_key_heads", json!(0), "linear_num_key_heads is 0"),
        ("linear_num_value_heads", json!(5), "not a multiple of 2"),
        ("linear_value_head_dim", json!(48), "linear_value_head_dim is 48"),
        ("linear_conv_kernel_dim", json!(1), "linear_conv_kernel_dim"),
        ("output_gate_type", json!("sigmoid"), "\"sigmoid\""),
        ("rope_parameters", json!({"partial_rotary_factor": 2}), "partial_rotary_factor"),
    ] {
        expect_refusal(&edited("qwen3_5", key, value), reason);
    }
}

#[test]
fn a_mixture_that_cannot_be_served_is_refused_by_name() {
    for (key, value, reason) in [
        ("num_experts", json!(2000), "num_experts is 2000"),
        ("num_experts", json!(0), "no intermediate_size"),
        ("num_experts_per_tok", json!(7), "num_experts_per_tok is 7"),
        ("moe_intermediate_size", json!(48), "moe_intermediate_size is 48"),
        ("shared_expert_intermediate_size", json!(null), "shared_expert_intermediate_size"),
        ("norm_topk_prob", json!(false), "norm_topk_prob"),
    ] {
        expect_refusal(&edited("qwen3_5_moe", key, value), reason);
    }
}

#[test]
fn a_rotated_pack_that_cannot_be_served_is_refused_by_name() {
    for (pointer, value, reason) in [
        ("/modules", json!([]), "modules is empty"),
        ("/modules/0/path", json!("model.layers.9.mlp.up_proj"), "which is no matrix"),
        ("/modules/0/block", json!(100), "lm_head has blocks of 100"),
        ("/modules/0/block", json!(1024), "do not divide the inputs of lm_head"),
    ] {
        let mut config = read("bonsai");
        *config.pointer_mut(pointer).unwrap() = value;
        expect_refusal(&Config::from_json(config), reason);
    }
}

#[test]
fn a_nemotron_that_cannot_be_served_is_refused_by_name() {
    for (key, value, reason) in [
        ("layers_block_type", json!(["mamba", "mlp"]), "\"mlp\""),
        ("layers_block_type", json!(["mamba", "moe"]), "no layer is attention"),
        ("n_groups", json!(3), "mamba_num_heads is 4, which is not a multiple of 3"),
        ("num_key_value_heads", json!(0), "num_key_value_heads is 0"),
        ("n_group", json!(2), "n_group is 2"),
        ("num_hidden_layers", json!(6), "num_hidden_layers is 6, but 5 layers"),
        ("routed_scaling_factor", json!(0), "routed_scaling_factor is 0"),
        ("time_step_limit", json!([0.001, 0.1]), "time_step_limit is [0.001,0.1]"),
        ("moe_latent_size", json!(64), "moe_latent_size is 64"),
        ("mlp_hidden_act", json!("silu"), "mlp_hidden_act"),
    ] {
        expect_refusal(&edited("nemotron_h", key, value), reason);
    }
}

#[test]
fn a_gemma_that_cannot_be_served_is_refused_by_name() {
    for (key, value, reason) in [
        ("hidden_size_per_layer_input", json!(256), "hidden_size_per_layer_input is 256"),
        ("num_kv_shared_layers", json!(2), "num_kv_shared_layers is 2"),
        ("use_bidirectional_attention", json!("all"), "use_bidirectional_attention"),
        ("hidden_activation", json!("gelu"), "hidden_activation"),
        ("tie_word_embeddings", json!(false), "tie_word_embeddings"),
        ("layer_types", json!(["full_attention"]), "num_hidden_layers is 4"),
        ("layer_types", json!(vec!["sliding_attention"; 4]), "must be full_attention"),
        ("sliding_window", json!(0), "sliding_window is 0"),
        ("global_head_dim", json!(1024), "head_dim of layer 1 is 1024"),
        ("num_global_key_value_heads", json!(3), "not a multiple of 3"),
        ("per_layer_config", json!({"1": {"sliding_window": 8}}), "sliding_window"),
        ("top_k_experts", json!(7), "top_k_experts is 7"),
        ("num_experts", json!(null), "num_experts is 0"),
        ("final_logit_softcapping", json!(0), "final_logit_softcapping"),
        ("rope_parameters", json!({"sliding_attention": {}}), "has no full_attention"),
        ("rope_parameters", json!({"sliding_attention": {"rope_type": "yarn"}}), "\"yarn\""),
    ] {
        expect_refusal(&edited("gemma4", key, value), reason);
    }
}

#[test]
fn a_model_with_several_streams_that_cannot_be_served_is_refused_by_name() {
    for (name, key, value, reason) in [
        ("qwen4_exp", "hc_count", json!(2), "hc_count is 2"),
        ("qwen4_exp", "ngram_size", json!(4), "ngram_size is 4"),
        ("qwen4_exp", "ple_layer_ids", json!([1, 2]), "ple_layer_ids"),
        ("qwen4_exp", "indexer_compress_ratio", json!(3), "indexer_compress_ratio is 3"),
        ("qwen4_exp", "split_ngram_parts", json!(0), "split_ngram_parts is 0"),
        ("glm5_next", "qk_rope_head_dim", json!(64), "qk_rope_head_dim is 64"),
        ("glm5_next", "kv_lora_rank", json!(96), "kv_lora_rank is 96"),
        ("glm5_next", "indexer_types", json!(["shared"]), "\"shared\""),
        ("glm5_next", "layer_types", json!(vec!["linear_attention"; 4]), "has no deepseek_sparse_attention"),
        ("glm5_next", "hc_sinkhorn_iters", json!(0), "hc_sinkhorn_iters is 0"),
        ("deepseek_v4", "compress_ratios", json!([4]), "compress_ratios has 1 entries"),
        ("deepseek_v4", "compress_ratios", json!([0, 6, 4, 4, 4]), "compress_ratios is 6"),
        ("deepseek_v4", "o_groups", json!(0), "o_groups is 0"),
        ("deepseek_v4", "scoring_func", json!("softmax"), "scoring_func"),
        ("deepseek_v4", "num_experts_per_tok", json!(99), "num_experts_per_tok is 99"),
    ] {
        expect_refusal(&edited(name, key, value), reason);
    }
}
