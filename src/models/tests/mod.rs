//! Each family and weight format against the logits of transformers, in the reference and on every backend.
//!
//! `tests/checkpoints.py` and `tests/agreement.py` write what is expected. Paths are relative to the working
//! directory, so that the test binary can be carried to a machine with a GPU.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fs};

use safetensors::SafeTensors;

use super::*;
use crate::backend::check::check_close;
use crate::backend::cpu::Cpu;
use crate::backend::{Backend, Precision};
use crate::checkpoint::{Checkpoint, Float, Quantized, Weights};
use crate::program::{Batch, Capacity, KvType, Node, Outcome, Output, PAGE_SLOTS, PageId, Runner, reference};

const FIXTURES: [&str; 6] = ["llama", "llama-4bit", "qwen3", "qwen3-f16", "qwen3-8bit", "gemma4_text"];
/// The fourth has every affine width.
const HYBRIDS: [&str; 5] = ["qwen3_5", "qwen3_5-text", "qwen3_5-4bit", "qwen3_5-mixed", "bonsai"];
/// Models with experts. Where two all but tie, rounding may choose the other, and take that row and the next far off.
const MIXTURES: [&str; 6] =
    ["qwen3_5_moe", "nemotron_h", "gemma4", "qwen3_5_moe-4bit", "nemotron_h-4bit", "gemma4-4bit"];
/// In NVFP4, FP8 and the MX formats. The last two have experts.
const MINIFLOATS: [&str; 4] = ["llama-fp8", "qwen3_5-nvfp4", "qwen3_5_moe-nvfp4", "nemotron_h-mxfp4"];
const TRELLISES: [&str; 3] = ["qwen3_5_moe-exl3", "gemma4-exl3", "nemotron_h-exl3"];
/// With several streams. Their texts are long enough that rows choose keys, as well as experts.
const BRAIDED: [&str; 6] =
    ["qwen4_exp", "glm5_next", "deepseek_v4", "qwen4_exp-4bit", "glm5_next-4bit", "deepseek_v4-4bit"];
/// How much more a hybrid magnifies rounding: transformers in bfloat16 is off by up to 6.7e-2 on these.
const HYBRID_GAIN: f32 = 3.0;

type Logits = Vec<Vec<f32>>;

pub fn fixture(name: &str) -> PathBuf {
    Path::new("tests/fixtures").join(name)
}

fn folder_from(variable: &str) -> PathBuf {
    env::var_os(variable).unwrap_or_else(|| panic!("{variable} must name a folder")).into()
}

pub fn build(config: &Config) -> Result<Model> {
    Family::of(config)?.build(config)
}

fn tokens(file: &SafeTensors) -> Vec<u32> {
    bytemuck::pod_collect_to_vec(file.tensor("tokens").unwrap().data())
}

fn rows(file: &SafeTensors, name: &str, float: Float) -> Logits {
    let tensor = file.tensor(name).unwrap();
    let width = *tensor.shape().last().unwrap();
    tensor.data().chunks(width * float.bytes()).map(|row| (0..width).map(|at| float.read(row, at)).collect()).collect()
}

/// Loads a program for texts of up to `len` tokens.
fn load(backend: &dyn Backend, program: &Program, weights: &dyn Weights, len: usize) -> Box<dyn Runner> {
    backend.load(&program.clone().compile(weights).unwrap(), weights, capacity(len)).unwrap()
}

fn capacity(len: usize) -> Capacity {
    Capacity { rows: 64, outputs: 64, slots: len, pages: len.div_ceil(PAGE_SLOTS), sequences: 1, poisoned: true }
}

/// The logits at every position of a text.
fn run(runner: &mut dyn Runner, tokens: &[u32]) -> Logits {
    let capacity = runner.capacity();
    let pages: Vec<PageId> = (0..capacity.pages as PageId).collect();
    let mut logits = Logits::new();
    // A prompt in chunks, and then its last tokens one at a time, as a reply is decoded.
    let (prompt, reply) = tokens.split_at(tokens.len() - 8);
    for chunk in prompt.chunks(capacity.rows).chain(reply.chunks(1)) {
        let mut nodes = Node::chain(chunk);
        nodes.iter_mut().for_each(|node| node.output = Some(Output::Logits));
        let mut batch = Batch::default();
        batch.push(&pages, logits.len(), &nodes, 0);
        batch.follow(&tokens[..logits.len()]);
        logits.extend(runner.run(&batch).unwrap().into_iter().map(|outcome| match outcome {
            Outcome::Logits(row) => row,
            other => panic!("asked for logits and got {other:?}"),
        }));
    }
    logits
}

/// Some of transformers' logits for a checkpoint's text, by `name`, and those that `compute` gives.
fn beside_transformers<const N: usize>(
    dir: &Path,
    names: [&str; N],
    compute: impl Fn(&Program, &dyn Weights, &[u32]) -> Logits,
) -> ([Logits; N], Logits) {
    let checkpoint = Checkpoint::open(dir).unwrap();
    let file = fs::read(dir.join("expected.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&file).unwrap();
    let (family, weights) = (Family::of(&checkpoint.config).unwrap(), checkpoint.weights().unwrap());
    let model = family.build_for(&checkpoint.config, &|name| weights.shape(name)).unwrap();
    (names.map(|name| rows(&file, name, Float::F32)), compute(&model.program, &weights, &tokens(&file)))
}

/// Every row that `compute` gives, but for some `outliers`, is within `tolerance` of transformers'.
fn check(dir: &Path, tolerance: f32, outliers: usize, compute: impl Fn(&Program, &dyn Weights, &[u32]) -> Logits) {
    let ([expected], got) = beside_transformers(dir, ["logits"], compute);
    assert!(expected.len() > PAGE_SLOTS);
    let worst = check_close(&expected, &got, tolerance, outliers).unwrap_or_else(|error| panic!("{dir:?}: {error}"));
    println!("{}: the worst of {} rows is off by {worst:.1e}", dir.display(), got.len());
}

fn check_backend(backend: &dyn Backend, dir: &Path, tolerance: f32) {
    let has_experts =
        MIXTURES.iter().chain(&MINIFLOATS[2..]).chain(&TRELLISES).chain(&BRAIDED).any(|name| dir.ends_with(name));
    let outliers = if has_experts { 8 } else { 0 };
    check(dir, tolerance, outliers, |program, weights, tokens| {
        run(&mut *load(backend, program, weights, tokens.len()), tokens)
    });
}

/// For the output of a script that writes real widths. Among so many experts, near ties are common.
fn check_given_checkpoint(backend: &dyn Backend) {
    let dir = folder_from("TENSORFOLD_CHECKPOINT");
    let has_experts = !build(&Checkpoint::open(&dir).unwrap().config).unwrap().program.routers().is_empty();
    check(&dir, GPU_TOLERANCE, if has_experts { 120 } else { 0 }, |program, weights, tokens| {
        run(&mut *load(backend, program, weights, tokens.len()), tokens)
    });
}

#[test]
#[ignore = "needs TENSORFOLD_CHECKPOINT set to a checkpoint of real widths, as docs/models.md describes"]
fn the_cpu_matches_transformers_on_a_given_checkpoint() {
    check_given_checkpoint(&Cpu::new(Cpu::default_threads(), Precision::Full).unwrap());
}

#[test]
fn the_reference_matches_transformers() {
    for name in FIXTURES.into_iter().chain(HYBRIDS).chain(MIXTURES).chain(MINIFLOATS).chain(TRELLISES).chain(BRAIDED) {
        check(&fixture(name), 1e-5, 0, |program, weights, tokens| reference::logits(program, weights, tokens).unwrap());
    }
}

#[test]
fn the_cpu_matches_transformers() {
    // For scale: transformers in bfloat16 is off by up to 1.7e-2 on the first fixture.
    for (precision, tolerance) in [(Precision::Full, 2e-2), (Precision::Auto, 5e-2)] {
        let cpu = Cpu::new(2, precision).unwrap();
        FIXTURES.iter().for_each(|name| check_backend(&cpu, &fixture(name), tolerance));
        HYBRIDS.iter().chain(&MIXTURES).for_each(|name| check_backend(&cpu, &fixture(name), HYBRID_GAIN * tolerance));
    }
    // Packed weights meet f32 activations here, which leaves little room for a fault to hide in.
    let cpu = Cpu::new(2, Precision::Full).unwrap();
    HYBRIDS[2..].iter().chain(&MIXTURES[3..]).for_each(|name| check_backend(&cpu, &fixture(name), 1e-2));
}

/// The first is no hybrid.
fn check_minifloats(backend: &dyn Backend, tolerance: f32, hybrid_gain: f32) {
    check_backend(backend, &fixture(MINIFLOATS[0]), tolerance);
    MINIFLOATS[1..].iter().for_each(|name| check_backend(backend, &fixture(name), hybrid_gain * tolerance));
}

#[test]
fn the_cpu_matches_transformers_in_minifloats() {
    // Some matrices are left in bf16, and meet bf16 activations.
    check_minifloats(&Cpu::new(2, Precision::Full).unwrap(), 2e-2, 1.0);
    check_minifloats(&Cpu::new(2, Precision::Auto).unwrap(), 5e-2, HYBRID_GAIN);
}

#[test]
fn the_cpu_matches_transformers_in_exl3() {
    let cpu = Cpu::new(2, Precision::Auto).unwrap();
    TRELLISES.iter().for_each(|name| check_backend(&cpu, &fixture(name), 2e-2));
}

#[test]
fn the_cpu_matches_the_references_of_models_with_several_streams() {
    let cpu = Cpu::new(2, Precision::Full).unwrap();
    BRAIDED.iter().for_each(|name| check_backend(&cpu, &fixture(name), 2e-2));
}

/// A GPU rounds activations to 16 bits.
const GPU_TOLERANCE: f32 = 3e-2;

fn check_gpu(gpu: &dyn Backend) {
    FIXTURES.iter().for_each(|name| check_backend(gpu, &fixture(name), GPU_TOLERANCE));
    HYBRIDS
        .iter()
        .chain(&MIXTURES)
        .chain(&TRELLISES)
        .chain(&BRAIDED)
        .for_each(|name| check_backend(gpu, &fixture(name), HYBRID_GAIN * GPU_TOLERANCE));
    check_minifloats(gpu, GPU_TOLERANCE, HYBRID_GAIN);
}

#[cfg(any(target_os = "macos", target_arch = "x86_64"))]
#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn metal_matches_transformers() {
    check_gpu(&crate::backend::metal::tests::unchecked());
}

#[cfg(not(target_os = "macos"))]
mod cuda;
mod ranks;
mod vision;

/// How close one set of logits is to another.
struct Agreement {
    /// The share of rows with the same best token, in percent.
    top1: f64,
    /// The mean KL divergence, in nats.
    divergence: f64,
}

impl Agreement {
    /// Under `--precision full`, on so many passages.
    fn with_the_cpu(gpu: &dyn Backend, checkpoint: &Checkpoint, weights: &dyn Weights, count: usize) -> Self {
        let (program, texts) = (build(&checkpoint.config).unwrap().program, passages(checkpoint, count));
        let logits = |backend: &dyn Backend| -> Logits {
            let mut runner = load(backend, &program, weights, PASSAGE);
            texts.iter().flat_map(|text| run(&mut *runner, text)).collect()
        };
        Self::of(&logits(&Cpu::new(Cpu::default_threads(), Precision::Full).unwrap()), &logits(gpu))
    }

    fn of(exact: &Logits, got: &Logits) -> Self {
        assert_eq!(exact.len(), got.len());
        let best = |row: &[f32]| (0..row.len()).fold(0, |best, id| if row[id] > row[best] { id } else { best });
        let log_softmax = |row: &[f32]| -> Vec<f64> {
            let total = row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
            row.iter().map(|&logit| f64::from(logit) - total).collect()
        };
        let (mut same, mut divergence) = (0.0, 0.0);
        for (exact, got) in exact.iter().zip(got) {
            same += f64::from(best(exact) == best(got));
            divergence += log_softmax(exact).iter().zip(log_softmax(got)).map(|(p, q)| p.exp() * (p - q)).sum::<f64>();
        }
        Self { top1: 100.0 * same / exact.len() as f64, divergence: divergence / exact.len() as f64 }
    }
}

#[test]
#[ignore = "needs a real checkpoint: run tests/agreement.py"]
fn the_cpu_agrees_with_float32_as_well_as_bfloat16_does() {
    let checkpoint = Checkpoint::open(&folder_from("TENSORFOLD_CHECKPOINT")).unwrap();
    let program = build(&checkpoint.config).unwrap().program;
    let threads = std::thread::available_parallelism().unwrap().get();
    let mut behind = Vec::new();
    println!("\n| Weights | transformers bfloat16 | `--precision auto` | `--precision full` |\n|---|---|---|---|");
    let expected = folder_from("TENSORFOLD_EXPECTED");
    for name in env::var("TENSORFOLD_FORMATS").unwrap().split(',') {
        let bits = name.strip_suffix("-bit").map(|bits| bits.parse().unwrap());
        let file = fs::read(expected.join(format!("{name}.safetensors"))).unwrap();
        let file = SafeTensors::deserialize(&file).unwrap();
        let (tokens, chunk) = (tokens(&file), file.tensor("tokens").unwrap().shape()[1]);
        let weights: Box<dyn Weights> = match bits {
            Some(bits) => Box::new(Quantized::new(Arc::new(checkpoint.weights().unwrap()), bits)),
            None if name == "bf16" => Box::new(checkpoint.weights().unwrap()),
            None => Box::new(Checkpoint::open(&expected.join(name)).unwrap().weights().unwrap()),
        };
        let exact = rows(&file, "float32", Float::F32);
        let peer = Agreement::of(&exact, &rows(&file, "bfloat16", Float::Bf16));
        print!("| {name} | {:.2}%, KL {:.1e} |", peer.top1, peer.divergence);
        for precision in [Precision::Auto, Precision::Full] {
            let mut runner = load(&Cpu::new(threads, precision).unwrap(), &program, &*weights, chunk);
            let ours = Agreement::of(&exact, &tokens.chunks(chunk).flat_map(|text| run(&mut *runner, text)).collect());
            print!(" {:.2}%, KL {:.1e} |", ours.top1, ours.divergence);
            if ours.top1 < peer.top1 - 1.0 {
                behind.push((name.to_owned(), precision));
            }
        }
        println!();
    }
    assert!(behind.is_empty(), "over a point behind bfloat16: {behind:?}");
}

/// The tokens of one.
const PASSAGE: usize = 512;

/// Prose and code by turns.
fn passages(checkpoint: &Checkpoint, count: usize) -> Vec<Vec<u32>> {
    let tokenizer = tokenizers::Tokenizer::from_file(checkpoint.dir.join("tokenizer.json")).unwrap();
    let passages = fs::read_to_string(fixture("passages.txt")).unwrap();
    let texts = passages.split('\x0c').map(|text| tokenizer.encode(text, false).unwrap());
    texts.filter_map(|text| Some(text.get_ids().get(..PASSAGE)?.to_vec())).take(count).collect()
}

/// Real weights have outliers that random ones lack.
#[cfg(any(target_os = "macos", target_arch = "x86_64"))]
#[test]
#[ignore = "needs a Mac or clang, and TENSORFOLD_CHECKPOINT set to the folder of a real checkpoint"]
fn apple_s_shaders_agree_with_the_cpu_on_real_text() {
    let checkpoint = Checkpoint::open(&folder_from("TENSORFOLD_CHECKPOINT")).unwrap();
    let (metal, weights) =
        (crate::backend::metal::tests::unchecked(), Quantized::new(Arc::new(checkpoint.weights().unwrap()), 4));
    let Agreement { top1, divergence } = Agreement::with_the_cpu(&metal, &checkpoint, &weights, 2);
    println!("{top1:.1}%, KL {divergence:.1e}");
    assert!(divergence < 1e-3);
}

#[test]
#[ignore = "needs TENSORFOLD_CHECKPOINT set to the folder of a real checkpoint"]
fn packed_keys_and_values_agree_with_bf16_ones() {
    let checkpoint = Checkpoint::open(&folder_from("TENSORFOLD_CHECKPOINT")).unwrap();
    let (program, weights) = (build(&checkpoint.config).unwrap().program, checkpoint.weights().unwrap());
    let texts = passages(&checkpoint, 8);
    let cpu = Cpu::new(Cpu::default_threads(), Precision::Auto).unwrap();
    let logits = |stored: KvType| -> Logits {
        let mut runner = load(&cpu, &program.clone().with_kv_type(stored), &weights, PASSAGE);
        texts.iter().flat_map(|text| run(&mut *runner, text)).collect()
    };
    let exact = logits(KvType::Bf16);
    for (stored, most) in [(KvType::Int8, 1e-3), (KvType::Int4, 6e-2)] {
        let Agreement { top1, divergence } = Agreement::of(&exact, &logits(stored));
        println!("{stored}, {} tokens: {top1:.1}%, KL {divergence:.1e}", exact.len());
        assert!(divergence < most);
    }
}
