//! Published configs and tensor lists, which are kept outside the project, against the loader.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::iter::repeat;
use std::path::Path;
use std::sync::{Arc, Mutex};

use safetensors::Dtype;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::Family;
use super::drafters::{Attached, CodebookSpec, Kind};
use super::vision::{Running, Tower};
use crate::backend::cpu::Cpu;
use crate::backend::{Backend, Precision};
use crate::checkpoint::{Checkpoint, Format, Matrix, Rearranged, Shape, Stored, Weights};
use crate::program::{Op, Program, Source, TableSpec};

const LISTS: &str = "../shared/checkpoints";
const ASSUMED: &str = "tests/fixtures/assumed_drafters.json";

/// The tensors of a list, in which `{L}` is every layer, `{G}` and `{A}` those of each kind, `{B}` a vision block, and
/// `{S}` a shard of a table.
fn expand(list: &str) -> Vec<(String, &str, Vec<usize>)> {
    let mut tensors = Vec::new();
    for line in list.lines().filter(|line| !line.starts_with('#')).skip(1) {
        let [name, count, dtype, shape] = line.split('\t').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let indices = (0..).filter(|index| !name.contains(if index % 4 == 3 { "{G}" } else { "{A}" }));
        for index in indices.take(count.parse().unwrap()) {
            let name = ["{L}", "{G}", "{A}", "{B}", "{S}"]
                .iter()
                .fold(name.to_owned(), |name, mark| name.replace(mark, &index.to_string()));
            tensors.push((name, dtype, serde_json::from_str(shape).unwrap()));
        }
    }
    tensors
}

/// The same for a list whose lines give the numbers of their layers and experts.
fn expand_numbered(list: &str) -> Vec<(String, &str, Vec<usize>)> {
    let numbers = |text: &str| -> Vec<usize> {
        let ranges = text.split(',').map(|range| range.split_once('-').unwrap_or((range, range)));
        ranges.flat_map(|(first, last)| first.parse().unwrap_or(0)..=last.parse().unwrap_or(0)).collect()
    };
    let mut tensors = Vec::new();
    for line in list.lines().skip(1) {
        let [name, dtype, shape, layers, experts] = line.split('\t').collect::<Vec<_>>()[..] else { panic!("{line}") };
        for (layer, expert) in numbers(layers).into_iter().flat_map(|layer| repeat(layer).zip(numbers(experts))) {
            let name = name.replace("{L}", &layer.to_string()).replace("{E}", &expert.to_string());
            tensors.push((name, dtype, shape.split(',').map(|size| size.parse().unwrap()).collect()));
        }
    }
    tensors
}

/// Some were not to be had, and are made from what is known of them.
fn config_of(folder: &str, list: &str) -> Value {
    let read = |file: &str| -> Value {
        serde_json::from_slice(&fs::read(Path::new(LISTS).join(folder).join(file)).unwrap()).unwrap()
    };
    match (folder, list) {
        ("gemma-4-26b-a4b", "tensors.mlx-4bit.tsv") => {
            let mut config = read("config.mlx-qat-4bit.json");
            config["quantization"].as_object_mut().unwrap().retain(|module, _| !module.contains(".mlp."));
            config
        }
        ("gemma-4-26b-a4b-dflash" | "glm-5.3-flash-dflash2", _) => {
            serde_json::from_slice::<Value>(&fs::read(ASSUMED).unwrap()).unwrap()[folder].take()
        }
        ("qwen3.8-flash-next-mlx-6bit-mtp", "tensors-4bit.tsv") => {
            serde_json::from_str(&read("config.json").to_string().replace("\"bits\":6", "\"bits\":4")).unwrap()
        }
        ("glm-5.3-flash" | "deepseek-v4-flash", "tensors.mlx-4bit.tsv") => {
            let (mut config, mxfp4) = (read("config.json"), json!({"group_size": 32, "bits": 4, "mode": "mxfp4"}));
            config["quantization_config"] = json!({"group_size": 64, "bits": 4, "mode": "affine"});
            for (layer, part) in (0..43).flat_map(|layer| repeat(layer).zip(["gate", "up", "down"])) {
                config["quantization_config"][format!("model.layers.{layer}.ffn.switch_mlp.{part}_proj")] =
                    mxfp4.clone();
            }
            config
        }
        ("glm-5.3-flash", _) => {
            let mut config = read("config.json");
            config.as_object_mut().unwrap().remove("quantization_config");
            config
        }
        ("deepseek-v4-flash", "tensors.hf-0731.tsv") => read("config.0731-dspark.json"),
        ("deepseek-v4-flash", "tensors.mtp-mlx.tsv") => json!({"model_type": "deepseek_v4_mtp"}),
        ("deepseek-v4-flash", "tensors.dspark-mlx.tsv") => {
            let mut config = read("config.0731-dspark.json");
            config.as_object_mut().unwrap().retain(|key, _| key.starts_with("dspark_"));
            config["model_type"] = "deepseek_v4_dspark".into();
            config
        }
        _ => read("config.json"),
    }
}

/// That of the head in DeepSeek's first release leaves out the model, which its second release has too.
fn read_list(folder: &Path, name: &str) -> Option<String> {
    let list = fs::read_to_string(folder.join(name)).ok()?;
    if name != "tensors.mtp-hf.tsv" {
        return Some(list);
    }
    let later = read_list(folder, "tensors.hf-0731.tsv")?;
    let model = later.lines().skip(1).filter(|line| !line.starts_with("mtp."));
    Some(Vec::from_iter(list.lines().chain(model)).join("\n"))
}

/// A checkpoint with the published config and header, whose values are a hole in the file. Also returns its names.
/// `name` is a folder's, followed by a list's where it has several.
fn hollow(name: &str) -> (TempDir, BTreeSet<String>) {
    let (folder, main) = name.split_once('/').unwrap_or((name, "tensors.tsv"));
    let (source, dir) = (Path::new(LISTS).join(folder), TempDir::new().unwrap());
    fs::write(dir.path().join("config.json"), config_of(folder, main).to_string()).unwrap();
    let mut names = BTreeSet::new();
    for (list, file) in [(main, "model.safetensors"), ("mtp-tensors.tsv", "mtp-4bit.safetensors")] {
        let Some(list) = read_list(&source, list) else { continue };
        let (mut header, mut end) = (Map::new(), 0);
        for (name, dtype, shape) in if list.starts_with("name\tdtype") { expand_numbered(&list) } else { expand(&list) }
        {
            let start = end;
            end +=
                shape.iter().product::<usize>() * serde_json::from_value::<Dtype>(dtype.into()).unwrap().bitsize() / 8;
            header.insert(name, json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]}));
        }
        let (text, mut file) = (serde_json::to_vec(&header).unwrap(), File::create(dir.path().join(file)).unwrap());
        file.write_all(&[&(text.len() as u64).to_le_bytes()[..], &text].concat()).unwrap();
        file.set_len((8 + text.len() + end) as u64).unwrap();
        names.extend(header.keys().cloned());
    }
    (dir, names)
}

/// Crosses off what the program reads. Every gain that is stored less one is `offset` in a hollow checkpoint.
fn cross_off(unused: &mut BTreeSet<String>, program: &Program, weights: &dyn Weights, offset: f32) {
    let matrices = program.own_matrices().flat_map(|matrix| &matrix.parts);
    let matrices = matrices.map(|part| (&part.module, part.cut.as_ref().map_or(part.shape, |cut| cut.stored)));
    let shards = program.table.iter().flat_map(|table| table.shards.iter().zip(repeat(table.shape)));
    let is_affine = |module, shape| matches!(weights.format(module, shape).unwrap(), Format::Affine { .. });
    let parts: BTreeSet<_> = matrices.chain(shards).map(|(module, shape)| (module, is_affine(module, shape))).collect();
    for (module, packed) in parts {
        let tensors = &["weight", "scales", "biases"][..if packed { 3 } else { 1 }];
        // Activations keep 16 bits, so an input's scale is skipped. `format` has checked that the others are there.
        for tensor in
            ["weight_scale", "weight_scale_2", "input_scale", "scale"].into_iter().chain((!packed).then_some("scales"))
        {
            unused.remove(&format!("{module}.{tensor}"));
        }
        let is_bare = unused.remove(module.as_str());
        assert!(is_bare || tensors.iter().all(|tensor| unused.remove(&format!("{module}.{tensor}"))), "{module}");
    }
    for vector in &program.vectors {
        let values = vector.read(weights).unwrap();
        let names = match &vector.source {
            Source::Tensor { name, .. } | Source::Choices { name, .. } => std::slice::from_ref(name),
            Source::Joined(names) => names,
            _ => panic!("{vector:?} is no tensor"),
        };
        let is_offset_gain = names[0].contains("norm") && !names[0].contains("linear_attn");
        assert_eq!(values[0], if is_offset_gain { offset } else { 0.0 }, "{vector:?}");
        // Flash Next's head reads these of its model's, to tell how gains are stored.
        let is_witness = names[0].ends_with("attn_hyper_connection.hc_norm.weight");
        assert!(names.iter().all(|name| unused.remove(name)) || is_witness, "{vector:?}");
    }
    for TableSpec { module, sizes, .. } in program.table.iter() {
        for (name, len) in
            [("ngram_heads_offsets", sizes.len()), ("ngram_heads_vocab_sizes", sizes.len()), ("layer_multipliers", 3)]
        {
            let name = format!("{module}.{name}");
            assert!(weights.integers(&name, len).unwrap().is_some() && unused.remove(&name));
        }
    }
}

/// The same for a compiled drafter.
fn cross_off_drafter(unused: &mut BTreeSet<String>, drafter: &Attached, weights: &dyn Weights, offset: f32) {
    cross_off(unused, &drafter.program, weights, offset);
    let Some(CodebookSpec { modules, shape, .. }) = &drafter.codebooks else { return };
    for module in modules {
        weights.format(module, *shape).unwrap();
        assert!(unused.remove(module) || unused.remove(&format!("{module}.weight")), "{module}");
    }
    // DSpark's guess at its own acceptance. The ledger measures that instead.
    unused.retain(|name| !name.contains("confidence_head"));
}

/// Reads every tensor of a tower as its load would.
fn cross_off_tower(unused: &mut BTreeSet<String>, family: &Family, checkpoint: &Checkpoint) {
    struct Noting(Stored, Mutex<BTreeSet<String>>);
    impl Weights for Noting {
        fn format(&self, module: &str, _: Shape) -> anyhow::Result<Format> {
            panic!("{module} has no arrangement")
        }
        fn matrix(&self, module: &str, _: Shape) -> anyhow::Result<Matrix<'_>> {
            panic!("{module} has no arrangement")
        }
        fn vector(&self, name: &str, len: usize) -> anyhow::Result<Vec<f32>> {
            self.1.lock().unwrap().insert(name.into());
            self.0.vector(name, len)
        }
    }
    let source = Arc::new(Noting(checkpoint.weights().unwrap(), Mutex::default()));
    let tower = family.tower(&checkpoint.config, Default::default(), &|name| source.0.shape(name)).unwrap();
    let weights = Rearranged { source: source.clone(), arrangements: tower.arrangements.clone() };
    let program = tower.program.clone().compile(&weights).unwrap();
    let runner = Cpu::new(1, Precision::Auto).unwrap().load(&program, &weights, Tower::capacity(1)).unwrap();
    Running::new(tower, runner, &weights).unwrap();
    source.1.lock().unwrap().iter().for_each(|name| assert!(unused.remove(name), "{name}"));
}

/// Every one of a checkpoint's `count` tensors is used by the model, its MTP head or its tower, if that is read. Returns
/// the bytes that a row reads, those of a page, and those of a sequence's home.
fn check_list(name: &str, count: usize) -> [usize; 3] {
    let offset =
        if name.starts_with("qwen") && !name.contains("mlx") || name.contains("flash-next") { 1.0 } else { 0.0 };
    let (dir, mut unused) = hollow(name);
    assert_eq!(unused.len(), count);
    let checkpoint = Checkpoint::open(dir.path()).unwrap();
    let (family, weights) = (Family::of(&checkpoint.config).unwrap(), checkpoint.weights().unwrap());
    let model = family.build_for(&checkpoint.config, &|name| weights.shape(name)).unwrap();
    let apart = checkpoint.side_weights().unwrap();
    let own = apart.as_ref().unwrap_or(&weights);
    let head = match apart {
        Some(_) => Some(family.head_apart(&checkpoint.config, &|name| own.shape(name)).unwrap()),
        None => family.head_among(&checkpoint.config, &|name| own.shape(name)).unwrap(),
    };
    if let Some(mut head) = head {
        head.check_fit(&model.program).unwrap();
        head.program = head.program.compile(own).unwrap();
        cross_off_drafter(&mut unused, &head, own, offset);
    }
    let program = model.program.compile(&weights).unwrap();
    cross_off(&mut unused, &program, &weights, offset);
    // The NVFP4 release's config has a tower, and its weights have none.
    if family.tower.is_some() && !unused.is_empty() {
        cross_off_tower(&mut unused, family, &checkpoint);
    } else {
        let towers = ["vision_tower.", "embed_vision."];
        unused.retain(|name| !towers.iter().any(|tower| name.trim_start_matches("model.").starts_with(tower)));
    }
    assert_eq!(unused, BTreeSet::new());
    let families =
        [("nemotron", 18, 11), ("gemma", 18, 1), ("glm", 20, 154_820), ("deepseek", 20, 1), ("", 18, 248_044)];
    let (_, power, end) = families.into_iter().find(|(family, ..)| name.starts_with(family)).unwrap();
    assert!(model.context == 1 << power && checkpoint.generation.end_tokens.contains(&end));
    [program.pass_bytes(&weights).unwrap(), program.page_bytes(), program.home_bytes()]
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn every_tensor_of_qwen3_8_27b_is_used_or_knowingly_skipped() {
    let (weights, page, state) = (25_621_954_560, 64 << 16, 150_994_944 + 2 * 2_949_120);
    assert_eq!(check_list("qwen3.8-27b", 1199), [2 * weights, page, state]);
    assert_eq!(check_list("qwen3.8-27b-mlx-4bit", 2180), [weights / 16 * 9, page, state]);
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn every_tensor_of_qwen3_8_27b_in_nvfp4_is_used_and_its_config_tells_its_size() {
    assert_eq!(check_list("qwen3.8-27b-nvfp4", 1846)[0] / 100_000_000, 176);
    let checkpoint = Checkpoint::open(&Path::new(LISTS).join("qwen3.8-27b-nvfp4")).unwrap();
    let program = Family::of(&checkpoint.config).unwrap().build(&checkpoint.config).unwrap().program;
    let estimate = program.weight_bytes(&checkpoint.outline().unwrap()).unwrap();
    assert!(estimate.abs_diff(20_150_569_096) < 50_000_000, "{estimate}");
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn every_tensor_of_qwen3_6_35b_is_used_or_knowingly_skipped() {
    for (name, count, tens_of_megabytes) in
        [("qwen3.6-35b-a3b", 1045, 589), ("qwen3.6-35b-a3b-mlx-4bit", 2090 + 46, 166)]
    {
        let [read, page, state] = check_list(name, count);
        assert_eq!([read / 10_000_000, page, state], [tens_of_megabytes, 64 * 20_480, 62_914_560 + 2 * 1_474_560]);
    }
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn every_tensor_of_nemotron_3_5_lightning_is_used() {
    let [_, page, state] = check_list("nemotron-3.5-lightning-30b-a3b/tensors.hf.tsv", 6513);
    assert_eq!([page, state], [64 * 6144, 23 * ((2 << 20) + 4 * 3 * 6144)]);
    assert_eq!(check_list("nemotron-3.5-lightning-30b-a3b/tensors.mlx-4bit.tsv", 763)[0] / 10_000_000, 182);
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn every_tensor_of_ternary_bonsai_2_is_used_or_knowingly_skipped() {
    // The two small projections of each recurrent layer stay in f32.
    let (weights, small) = (25_621_954_560, 96 * 48 * 5120);
    assert_eq!(check_list("ternary-bonsai-2-27b-mlx-2bit", 2390)[0], (weights - small) / 32 * 9 + 4 * small);
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn every_tensor_of_gemma_4_is_used_or_knowingly_skipped() {
    let [_, page, home] = check_list("gemma-4-26b-a4b/tensors.hf.tsv", 1013);
    assert_eq!([page, home], [64 * 20_480, (1024 + 128) * 204_800]);
    assert_eq!(check_list("gemma-4-26b-a4b/tensors.mlx-4bit.tsv", 1697)[0] / 10_000_000, 215);
}

/// The drafter fits the target, and uses every one of its `count` tensors.
fn check_drafter(name: &str, target: &str, count: usize) -> Attached {
    let (dir, mut unused) = hollow(name);
    assert_eq!(unused.len(), count);
    let checkpoint = Checkpoint::open(dir.path()).unwrap();
    let (kind, weights) = (Kind::of(&checkpoint.config).unwrap(), checkpoint.weights().unwrap());
    let target = Checkpoint::open(&Path::new(LISTS).join(target)).unwrap().config;
    let mut drafter =
        kind.build_for(&Kind::config_beside(&checkpoint.config, &target), &|name| weights.shape(name)).unwrap();
    let target = Family::of(&target).unwrap().build(&target).unwrap().program;
    drafter.check_fit(&target).unwrap();
    drafter.program = drafter.program.borrowing_from(&target).unwrap().compile(&weights).unwrap();
    let taps = drafter.taps(&target);
    drafter.program.check_shelf(target.with_taps(&taps).unwrap().shelf_width()).unwrap();

    cross_off_drafter(&mut unused, &drafter, &weights, 0.0);
    assert_eq!(unused, BTreeSet::new());
    drafter
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn every_tensor_of_the_27b_s_dflash2_is_used() {
    let Attached { program, block, .. } = check_drafter("qwen3.8-27b-dflash2", "qwen3.8-27b-mlx-4bit", 81);
    let block = block.unwrap();
    assert_eq!((block.size, block.mask, block.window, program.page_bytes()), (8, 248_070, Some(2048), 64 * 20_480));
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn every_tensor_of_gemma_4_s_drafters_is_used() {
    let block = check_drafter("gemma-4-26b-a4b-dflash/tensors.hf.tsv", "gemma-4-26b-a4b", 58).block.unwrap();
    assert_eq!((block.size, block.mask, block.window), (16, 4, None));
    let assistant = check_drafter("gemma-4-26b-a4b-assistant/tensors.hf.tsv", "gemma-4-26b-a4b", 48).program;
    let read = assistant.ops().filter_map(|op| if let Op::Attend { state, .. } = op { Some(state.0) } else { None });
    assert_eq!((Vec::from_iter(read), assistant.page_bytes() + assistant.home_bytes()), (vec![28, 28, 28, 29], 0));
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn every_tensor_of_flash_next_is_used_or_knowingly_skipped() {
    let [_, page, _] = check_list("qwen3.8-flash-next", 1658);
    // Each of 12 layers has keys and values, and an indexer's key for four tokens.
    assert_eq!(page, 64 * 12 * 2 * (2 * 2 * 256 + 128 / 4));
    let packed = ["tensors.tsv", "tensors-4bit.tsv"]
        .map(|list| check_list(&format!("qwen3.8-flash-next-mlx-6bit-mtp/{list}"), 3747));
    assert_eq!(packed.map(|[read, ..]| read / 100_000_000), [59, 42]);
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn every_tensor_of_glm_5_3_flash_and_its_dflash2_is_used_or_knowingly_skipped() {
    let [_, page, _] = check_list("glm-5.3-flash/tensors.hf.tsv", 38_770);
    // Each of 11 layers has a latent a token, and an indexer's key for four.
    assert_eq!(page, 64 * 11 * 2 * (512 + 128 / 4));
    assert_eq!(check_list("glm-5.3-flash/tensors.mlx-4bit.tsv", 114_160)[0] / 100_000_000, 98);
    assert!(check_drafter("glm-5.3-flash-dflash2/tensors.hf.tsv", "glm-5.3-flash", 81).codebooks.is_some());
}

#[test]
#[ignore = "needs ../shared/checkpoints"]
fn every_tensor_of_deepseek_v4_flash_and_its_drafters_is_used_or_knowingly_skipped() {
    let [_, page, _] = check_list("deepseek-v4-flash/tensors.hf-0731.tsv", 72_317);
    // 21 layers have a pool and a key for four tokens. In 20, a pool of 128 takes room in each page.
    assert_eq!(page, 2 * (21 * 16 * (512 + 128) + 20 * 512));
    assert_eq!(check_list("deepseek-v4-flash/tensors.mtp-hf.tsv", 69_187)[1], page);
    assert_eq!(check_list("deepseek-v4-flash/tensors.mlx-4bit.tsv", 2481)[0] / 100_000_000, 74);
    assert!(check_drafter("deepseek-v4-flash/tensors.mtp-mlx.tsv", "deepseek-v4-flash", 55).block.is_none());
    let block = check_drafter("deepseek-v4-flash/tensors.dspark-mlx.tsv", "deepseek-v4-flash", 139).block.unwrap();
    assert_eq!((block.size, block.window), (5, Some(128)));
}
