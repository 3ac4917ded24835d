//! NVFP4, FP8 and the MX formats: their values against their producers' decoders, their settings, and their faults.

use std::collections::BTreeMap;

use half::bf16;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::*;

/// Of most matrices in the fixture `minifloats`.
const SMALL: Shape = Shape { outputs: 12, inputs: 96 };

#[test]
fn every_layout_decodes_to_its_producer_s_values() {
    #[derive(Deserialize)]
    struct Expected {
        format: String,
        shape: [usize; 2],
        in_bf16: bool,
        sha256: String,
    }
    let expected: BTreeMap<String, Expected> =
        json::read(Path::new("tests/fixtures/minifloats/expected.json")).unwrap();
    assert_eq!(expected.len(), 14);
    let weights = weights("minifloats");
    for (module, Expected { format, shape: [outputs, inputs], in_bf16, sha256 }) in expected {
        let (matrix, mut hash) = (weights.matrix(&module, Shape { outputs, inputs }).unwrap(), Sha256::new());
        for value in (0..outputs * inputs).map(|at| matrix.get(at / inputs, at % inputs)) {
            hash.update((if in_bf16 { bf16::from_f32(value).to_f32() } else { value } + 0.0).to_le_bytes());
        }
        assert_eq!((matrix.format.to_string(), format!("{:x}", hash.finalize())), (format, sha256), "{module}");
    }
}

#[test]
fn reordered_outputs_keep_their_scales_and_factors() {
    let weights = weights("minifloats");
    for (module, shape) in [("modelopt.channel", SMALL), ("modelopt.block", Shape { outputs: 130, inputs: 160 })] {
        let (matrix, last) = (weights.matrix(module, shape).unwrap(), shape.outputs - 1);
        let reversed = matrix.select(shape.outputs, |output| last - output);
        assert!((0..shape.inputs).all(|input| reversed.get(0, input) == matrix.get(last, input)), "{module}");
    }
}

fn modelopt(algorithm: &str) -> Value {
    json!({ "quant_method": "ModelOpt", "quant_algo": algorithm })
}

fn mixed(layers: Value) -> Value {
    json!({ "quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers })
}

fn compressed(format: &str, weights: Value) -> Value {
    let groups = json!({ "group_0": { "targets": ["Linear"], "weights": weights } });
    json!({ "quant_method": "compressed-tensors", "format": format, "config_groups": groups })
}

fn floats(bits: usize, strategy: &str, group: Option<usize>) -> Value {
    json!({ "type": "float", "num_bits": bits, "strategy": strategy, "group_size": group })
}

#[test]
fn each_producer_s_settings_name_their_formats() {
    use Minifloat::*;
    let blocks = with(floats(8, "block", None), "block_structure", json!([128, 128]));
    for (settings, formats) in [
        (modelopt("W4A16_NVFP4"), &[Nvfp4][..]),
        (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), &[Fp8]),
        (modelopt("FP8_PB_WO"), &[BlockFp8]),
        (modelopt("MXFP8"), &[Mxfp8]),
        (mixed(json!({ "a": { "quant_algo": "FP8" }, "b": { "quant_algo": "NVFP4" } })), &[Nvfp4, Fp8]),
        (compressed("nvfp4-pack-quantized", floats(4, "tensor_group", Some(16))), &[Nvfp4]),
        (with(compressed("naive-quantized", floats(8, "tensor", None)), "sparsity_config", json!({})), &[Fp8]),
        (compressed("float-quantized", blocks), &[BlockFp8]),
        (compressed("mxfp8-quantized", floats(8, "group", Some(32))), &[Mxfp8]),
        (json!({ "quant_method": "fp8", "weight_block_size": [128, 128] }), &[BlockFp8]),
        (json!({ "bits": 4, "group_size": 32, "mode": "mxfp4", "lm_head": { "mode": "mxfp8" } }), &[Mxfp4, Mxfp8]),
    ] {
        let expected: Vec<_> = formats.iter().copied().map(Format::Minifloat).collect();
        assert_eq!(declared(&settings).unwrap().declared_formats().unwrap(), expected, "{settings}");
    }
}

#[test]
fn their_other_formats_are_refused_by_name() {
    let fp8 = || compressed("float-quantized", floats(8, "channel", None));
    for (settings, reason) in [
        (modelopt("NVFP4_AWQ"), "ModelOpt \"NVFP4_AWQ\" weights are not supported"),
        (with(modelopt("NVFP4"), "group_size", json!(32)), "group-32 NVFP4"),
        (mixed(json!({ "a": { "quant_algo": "FP8" }, "b": { "quant_algo": "W4A8_AWQ" } })), "W4A8_AWQ"),
        (mixed(json!({})), "name no quantised weights"),
        (mixed(json!({ "a": 4 })), "quantized_layers.a"),
        (compressed("pack-quantized", floats(4, "group", Some(16))), "\"pack-quantized\""),
        (compressed("naive-quantized", json!({ "type": "int", "num_bits": 8 })), "8-bit \"int\""),
        (compressed("mixed-precision", floats(4, "group", Some(32))), "4-bit \"float\" (by \"group\" of 32)"),
        (compressed("float-quantized", with(floats(8, "block", None), "block_structure", json!([64, 64]))), "[64,64]"),
        (compressed("float-quantized", with(floats(8, "tensor", None), "symmetric", json!(false))), "asymmetric"),
        (with(fp8(), "sparsity_config", json!({ "format": "sparse-24-bitmask" })), "sparse"),
        (with(fp8(), "transform_config", json!({ "config_groups": {} })), "transformed"),
        (json!({ "quant_method": "fp8" }), "blockless \"fp8\""),
        (json!({ "quant_method": "fp8", "weight_block_size": [1, 32] }), "[1, 32]-block FP8"),
        (json!({ "quant_method": "fp8", "weight_block_size": [128, 128], "fmt": "e5m2" }), "e5m2"),
        (json!({ "quant_method": "exl2", "bits": 3 }), "EXL2 weights are not supported"),
        (json!({ "quant_method": "mxfp4" }), "\"mxfp4\" weights are not supported"),
    ] {
        assert_refused(declared(&settings).unwrap().declared_format(), reason);
    }
}

#[test]
fn modelopt_s_own_file_declares_a_format_and_what_it_leaves_out() {
    let dir = edited("llama", CONFIG, |_| ());
    let settings = json!({ "quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head", "*.1.mlp*"] });
    fs::write(dir.path().join(scheme::MODELOPT_CONFIG), json!({ "quantization": settings }).to_string()).unwrap();
    let outline = Checkpoint::open(dir.path()).unwrap().outline().unwrap();
    let modules = [PROJECTION, "lm_head", "model.layers.1.mlp.up_proj", "model.embed_tokens"];
    assert_eq!(modules.map(|it| outline.format(it, SHAPE).unwrap().to_string()), ["NVFP4", "bf16", "bf16", "bf16"]);
}

/// Reads a module of the fixture in which one tensor has been replaced, or removed.
fn read_with(module: &str, part: &str, tensor: Option<(Dtype, &[usize], &[u8])>) -> Result<f32> {
    let dir = with_tensor("minifloats", &format!("{module}.{part}"), tensor);
    Ok(Checkpoint::open(dir.path())?.weights()?.matrix(module, SMALL)?.get(0, 0))
}

#[test]
fn unsound_tensors_are_named() {
    use Dtype::*;
    let (zero, nan) = (0f32.to_le_bytes(), f32::NAN.to_le_bytes());
    for (module, part, tensor, reason) in [
        ("modelopt.nvfp4", "weight_scale_2", None, "neither weight_scale_2 nor weight_global_scale"),
        ("modelopt.nvfp4", "weight_scale", None, "weight is U8, but has no weight_scale"),
        ("modelopt.nvfp4", "weight", None, "no tensor modelopt.nvfp4.weight"),
        ("modelopt.nvfp4", "weight_scale", Some((F8_E4M3, &[12, 3][..], &[0; 36][..])), "implies [12, 6]"),
        ("modelopt.nvfp4", "weight_scale", Some((F8_E4M3, &[12, 6], &[0xb8; 72])), "negative or NaN"),
        ("modelopt.nvfp4", "weight_scale", Some((U8, &[12, 3], &[0; 36])), "U8-scaled U8 weights"),
        ("modelopt.nvfp4", "weight_scale_2", Some((F32, &[], &nan)), "weight_scale_2 holds NaN"),
        ("modelopt.nvfp4", "weight_scale_2", Some((F32, &[0], &[])), "weight_scale_2 has the shape [0]"),
        ("modelopt.nvfp4", "pre_quant_scale", Some((F32, &[], &zero)), "pre_quant_scale: smoothed"),
        ("compressed.nvfp4", "weight_global_scale", Some((F32, &[1], &zero)), "weight_global_scale holds 0"),
        ("modelopt.tensor", "weight", Some((F8_E4M3, &[12, 96], &[0xff; 1152])), "weight holds a NaN"),
        ("modelopt.tensor", "weight", Some((F8_E5M2, &[12, 96], &[0; 1152])), "F8_E5M2 weights are not supported"),
        ("modelopt.tensor", "weight_scale", Some((F32, &[2, 3], &[0; 24])), "weight_scale has the shape [2, 3]"),
        ("modelopt.tensor", "weight_scale", Some((I32, &[], &zero)), "weight_scale: I32"),
        ("mlx.mxfp8", "scales", Some((U8, &[12, 3], &[0xff; 36])), "negative or NaN"),
        ("mlx.mxfp8", "scales", Some((U8, &[12, 6], &[0; 72])), "not those of mxfp4, mxfp8 or nvfp4"),
    ] {
        assert_refused(read_with(module, part, tensor), reason);
    }
    let undeclared = edited("minifloats", CONFIG, |bytes| *bytes = b"{}".into());
    let weights = Checkpoint::open(undeclared.path()).unwrap().weights().unwrap();
    assert_refused(weights.format("modelopt.tensor", SMALL), "no quantization settings");
}

#[test]
fn fp8_inputs_are_found_where_a_checkpoint_declares_them() {
    let found = |name: &str, ending: &str| {
        let checkpoint = Checkpoint::open(&Path::new("tests/fixtures").join(name)).unwrap();
        let (weights, file) =
            (checkpoint.weights().unwrap(), std::fs::read(checkpoint.dir.join("model.safetensors")).unwrap());
        let names = safetensors::SafeTensors::deserialize(&file).unwrap();
        let module =
            names.names().into_iter().filter_map(|it| it.strip_suffix(".weight")).find(|it| it.ends_with(ending));
        let module = module.unwrap().to_owned();
        let &[outputs, bytes] = names.tensor(&format!("{module}.weight")).unwrap().shape() else { panic!("{module}") };
        let inputs = if names.tensor(&format!("{module}.weight_scale_2")).is_ok() { 2 * bytes } else { bytes };
        weights.matrix(&module, Shape { outputs, inputs }).unwrap().input_scale
    };
    assert_eq!(found("llama-fp8", "q_proj"), Some(InputScale::ByRow));
    assert_eq!(found("qwen3_5-nvfp4", "q_proj"), Some(InputScale::Static(0.01)));
    assert_eq!(found("qwen3_5-nvfp4", "down_proj"), None);
    assert_eq!(found("qwen3_5_moe-nvfp4", "q_proj"), Some(InputScale::ByRow));
    assert_eq!(found("qwen3_5_moe-nvfp4", "o_proj"), None);
}

#[test]
fn joined_projections_clip_no_input_that_one_of_them_would_keep() {
    let joined = |scales: [Option<InputScale>; 2]| {
        let blank = || Matrix::new(Shape { outputs: 0, inputs: 0 }, Format::Minifloat(Minifloat::Fp8), Vec::new());
        InputScale::joined(&scales.map(|input_scale| Matrix { input_scale, ..blank() }))
    };
    let [small, large, by_row] = [InputScale::Static(1.0), InputScale::Static(2.0), InputScale::ByRow].map(Some);
    assert_eq!([[small, large], [by_row, large], [small, None]].map(joined), [large, by_row, None]);
}
