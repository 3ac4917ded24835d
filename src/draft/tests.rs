//! Attached drafters against their reference packages, in the reference and on every backend. `tests/drafters.py`
//! writes what is expected.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use safetensors::SafeTensors;

use super::*;
use crate::backend::check::check_close;
use crate::backend::cpu::Cpu;
use crate::backend::{Backend, Precision};
use crate::checkpoint::{Checkpoint, Stored};
use crate::models::Family;
use crate::models::drafters::{Attached, Block, Kind};
use crate::program::reference::Machine;
use crate::program::{Batch, Capacity, Node, Outcome, Output, Program, Relocation, Runner, address};

/// The first is the head inside the target's own checkpoint.
const DRAFTERS: [&str; 6] =
    ["trained", "trained-mtp-4bit", "trained-dflash2", "trained-dflash", "gemma4_text-assistant", "gemma4_text-dflash"];
/// Their weights and their targets' are random, so their drafts do not land.
const RANDOM_HEADS: [&str; 2] = ["qwen3_5_moe-mtp-4bit", "nemotron_h-mtp-4bit"];
/// The same for families with several streams. The first five are heads inside their targets' checkpoints.
const BRAIDED: [&str; 8] = [
    "qwen4_exp",
    "qwen4_exp-4bit",
    "glm5_next",
    "glm5_next-4bit",
    "deepseek_v4",
    "deepseek_v4-mtp-4bit",
    "deepseek_v4-dspark",
    "deepseek_v4-dspark-4bit",
];
/// Which logits the fixtures keep.
const STRIDE: usize = 8;
/// Its first chunk is out of DFlash2's window.
const PROMPT: usize = 45;
const CAPACITY: Capacity = Capacity { rows: 32, outputs: 32, slots: 192, pages: 3, sequences: 1, poisoned: true };

fn fixture(name: &str) -> PathBuf {
    Path::new("tests/fixtures").join(name)
}

/// A drafter and its target, with a text and what the drafter's package computes at each of its tokens.
struct Pair {
    target: (Program, Stored),
    drafter: (Attached, Stored),
    text: Vec<u32>,
    expected: Vec<u8>,
}

impl Pair {
    fn open(name: &str) -> Self {
        let open = |name: &str| {
            let checkpoint = Checkpoint::open(&fixture(name)).unwrap();
            (checkpoint.config.clone(), checkpoint.weights().unwrap())
        };
        let (drafter, own) = open(name);
        let is_target = fixture(name).join("tokenizer.json").exists();
        let (target, weights) = open(if is_target { name } else { name.split('-').next().unwrap() });
        let (family, tensors) = (Family::of(&target).unwrap(), |name: &str| own.shape(name));
        let mut attached = match Kind::of(&drafter) {
            Some(kind) => kind.build_for(&Kind::config_beside(&drafter, &target), &tensors).unwrap(),
            None => family.head_among(&drafter, &tensors).unwrap().unwrap(),
        };
        let program = family.build_for(&target, &|name| weights.shape(name)).unwrap().program;
        let taps = attached.taps(&program);
        let program = program.with_taps(&taps).unwrap().compile(&weights).unwrap();
        attached.program = attached.program.borrowing_from(&program).unwrap().compile(&own).unwrap();
        let expected = std::fs::read(fixture(name).join("expected.safetensors")).unwrap();
        let pair = Self { target: (program, weights), drafter: (attached, own), text: Vec::new(), expected };
        Self { text: pair.values("tokens", &[]).unwrap(), ..pair }
    }

    /// The part of an expected tensor at these leading indices.
    fn values<T: bytemuck::Pod>(&self, name: &str, index: &[usize]) -> Option<Vec<T>> {
        let file = SafeTensors::deserialize(&self.expected).unwrap();
        let tensor = file.tensor(name).unwrap();
        let mut bytes = tensor.data();
        for (&at, &len) in index.iter().zip(tensor.shape()) {
            bytes = bytes.chunks(bytes.len() / len).nth(at)?;
        }
        Some(bytemuck::pod_collect_to_vec(bytes))
    }

    /// How far `logits` lie from those after `depth` drafts of the round whose pending token is at `anchor`.
    fn error(&self, anchor: usize, depth: usize, logits: &[f32]) -> Option<f32> {
        // Where `logits` are the target's, the head's have another name.
        let file = SafeTensors::deserialize(&self.expected).unwrap();
        let name = ["unmasked_head_logits", "head_logits"].into_iter().find(|name| file.tensor(name).is_ok());
        let expected: Vec<f32> = self.values(name.unwrap_or("logits"), &[anchor - 1, depth])?;
        let error: f32 = expected.iter().zip(logits.iter().step_by(STRIDE)).map(|(a, b)| (a - b).powi(2)).sum();
        Some((error / expected.iter().map(|logit| logit * logit).sum::<f32>()).sqrt())
    }

    fn codebooks(&self) -> Option<Codebooks> {
        Some(Codebooks::read(&self.drafter.1, self.drafter.0.codebooks.as_ref()?).unwrap())
    }
}

#[test]
fn the_reference_matches_each_drafter_s_package() {
    for name in DRAFTERS.into_iter().chain(RANDOM_HEADS).chain(BRAIDED) {
        let pair = Pair::open(name);
        let (text, (attached, weights)) = (&pair.text[..40], &pair.drafter);
        let mut target = Machine::new(&pair.target.0, &pair.target.1, None).unwrap();
        target.run(0, text, &[]);
        let mut drafter = Machine::new(&attached.program, weights, Some(&target)).unwrap();
        let (states, anchor) = (target.shelf(), text.len() - 3);
        let logits = match attached.block {
            Some(block) => {
                drafter.run_context(0, &states[..anchor]);
                drafter
                    .run(anchor, &[vec![text[anchor]], vec![block.mask; block.size - 1]].concat(), &[])
                    .split_off(block.silent_rows())
            }
            None if attached.program.borrows_states => {
                let mut state = states[anchor - 1].clone();
                let steps = text[anchor..].iter().flat_map(|&token| {
                    let logits = drafter.run(anchor, &[token], &[state.clone()]);
                    state = drafter.shelf().remove(0);
                    logits
                });
                steps.collect()
            }
            None => {
                let mut logits = drafter.run(0, &text[1..=anchor], &states).split_off(anchor - 1);
                for (at, &token) in text.iter().enumerate().skip(anchor + 1) {
                    logits.extend(drafter.run(at - 1, &[token], &[drafter.shelf().pop().unwrap()]));
                }
                logits
            }
        };
        for (depth, logits) in logits.iter().enumerate() {
            let error = pair.error(anchor, depth, logits).unwrap();
            assert!(error < 2e-5, "{name} is off by {error:.1e} at depth {depth}");
        }
    }
}

/// Runs each pass for its logits first, and keeps those of the rows that follow the text, by anchor and depth.
struct Spy {
    inner: Box<dyn Runner>,
    text: Vec<u32>,
    block: Option<Block>,
    /// The anchor and depth of each row on the text that left an entry on the shelf.
    entries: HashMap<usize, (usize, usize)>,
    seen: Arc<Mutex<Vec<Seen>>>,
}

type Seen = (usize, usize, Vec<f32>);

impl Runner for Spy {
    fn capacity(&self) -> Capacity {
        self.inner.capacity()
    }

    fn run(&mut self, batch: &Batch) -> Result<Vec<Outcome>> {
        let mut asking = batch.clone();
        asking.rows.iter_mut().for_each(|row| row.output = row.output.and(Some(Output::Logits)));
        for (output, ((index, _), outcome)) in batch.outputs().zip(self.inner.run(&asking)?).enumerate() {
            let (row, Outcome::Logits(logits)) = (&batch.rows[index], outcome) else { panic!("no logits") };
            let position = row.next_position() as usize - 1;
            let on_text = self.text.get(position) == Some(&row.token);
            let place = match (self.block, self.entries.get(&(row.feed as usize))) {
                (Some(block), _) => Some((position - index, index - block.silent_rows())),
                _ if (row.feed as usize) < CAPACITY.rows => Some((position, 0)),
                (_, fed) => fed.filter(|_| on_text).map(|&(anchor, depth)| (anchor, depth + 1)),
            };
            self.entries.remove(&(batch.shelf_at + output));
            if let Some((anchor, depth)) = place {
                self.entries.insert(batch.shelf_at + output, (anchor, depth));
                self.seen.lock().unwrap().push((anchor, depth, logits));
            }
        }
        self.inner.run(batch)
    }

    fn relocate(&mut self, relocations: &[Relocation]) -> Result<()> {
        self.inner.relocate(relocations)
    }

    fn readout(&mut self, outputs: usize) -> Result<Vec<f32>> {
        self.inner.readout(outputs)
    }
}

/// Decodes the text as the engine would if the target drew it: a prompt in chunks, and then rounds of the
/// drafter's own trees. Returns how many rounds left their likeliest path, and how many accepted a side branch.
fn decode(target: &mut dyn Runner, drafter: &mut dyn Drafter, text: &[u32]) -> (usize, usize) {
    let (pages, costs) = ([2, 0, 1], Costs::new(vec![(1, 1.0), (64, 1.0)]));
    let (mut stored, mut replay, mut rejections, mut detours) = (0, Vec::new(), 0, 0);
    while stored + 9 < text.len() {
        let chunk = if stored < PROMPT { 15 } else { 1 };
        let tokens = &text[..stored + chunk];
        let ask = Ask { residence: Residence { pages: &pages, home: 0, replay: &replay }, ..Ask::plain(7, tokens, 7) };
        let asks = &[ask][..usize::from(chunk == 1)];
        let trees = drafter.propose(asks, &Market::new(&costs, 1, 15, &[])).unwrap();
        let tree = trees.first().map_or_else(Tree::default, |tree| tree.keep(15));

        let mut nodes = Node::chain(&tokens[stored..]);
        let drafts = tree.drafts().iter().map(|draft| (draft.token, draft.parent.map_or(0, |parent| parent + 1)));
        nodes.extend(drafts.map(|(token, parent)| Node { token, parent: Some(parent), output: None }));
        let mut batch = Batch::default();
        batch.push(&pages, stored, &nodes, 0);
        batch.follow(&text[..stored]);
        batch.recur(0, std::mem::take(&mut replay), chunk);
        target.run(&batch).unwrap();

        while let Some(draft) = tree.child(replay.last().copied(), text[tokens.len() + replay.len()]) {
            let [from, to] = [draft, replay.len()].map(|slot| address(&pages, tokens.len() + slot));
            target.relocate(&[Relocation { from, to }]).unwrap();
            replay.push(draft);
        }
        let detoured = replay.last().is_some_and(|&last| last + 1 != replay.len());
        rejections += usize::from(detoured || tree.children(replay.last().copied()).count() > 0);
        detours += usize::from(detoured);
        let rows: Vec<usize> = (0..chunk).chain(replay.iter().map(|draft| chunk + draft)).collect();
        drafter.follow(&Trail { id: 7, tokens: &text[..=PROMPT.max(stored + rows.len())], start: stored, rows: &rows });
        stored += rows.len();
        // The request goes on from a snapshot, whose pages it shares, and which must give way to it.
        if stored == PROMPT {
            drafter.fork(7, 8);
            drafter.fork(8, 7);
        }
    }
    (rejections, detours)
}

/// Decodes a pair's text. Returns the errors of the drafter's rows in order of size, the last anchor, and what
/// [`decode`] does.
fn rounds(backend: &dyn Backend, name: &str) -> (Vec<f32>, usize, (usize, usize)) {
    let (pair, seen) = (Pair::open(name), Arc::new(Mutex::new(Vec::new())));
    let (Attached { program, block, .. }, weights) = &pair.drafter;
    let mut target = backend.load(&pair.target.0, &pair.target.1, CAPACITY).unwrap();
    // With a window, the text outgrows these pages unless old ones are freed.
    let pages = if block.is_some_and(|block| block.window.is_some()) { 2 } else { 3 };
    let inner = target.attach(program, weights, Capacity { pages, ..CAPACITY }).unwrap();
    let spy = Spy { inner, text: pair.text.clone(), block: *block, entries: HashMap::new(), seen: Arc::clone(&seen) };
    let desk = Desk::new(Box::new(spy), Costs::new(vec![(1, 1e-9)]).fixed());
    let mut drafter: Box<dyn Drafter> = match *block {
        Some(block) => Box::new(BlockDrafter::new(desk, block, pair.codebooks()).unwrap()),
        None if program.borrows_states => Box::new(AssistantDrafter::new(desk, program.vocabulary(), Bounds::NONE)),
        None => Box::new(MtpDrafter::new(desk, program.vocabulary(), Bounds::NONE)),
    };
    seen.lock().unwrap().clear();
    let outcome = decode(target.as_mut(), drafter.as_mut(), &pair.text);

    let seen = seen.lock().unwrap();
    let mut errors = Vec::from_iter(seen.iter().filter_map(|(anchor, depth, row)| pair.error(*anchor, *depth, row)));
    errors.sort_by(f32::total_cmp);
    let (median, worst) = (errors[errors.len() / 2], errors[errors.len() - 1]);
    println!("{name}: {} rows, off by {median:.1e} in the median and {worst:.1e} at worst; {outcome:?}", errors.len());
    (errors, seen.last().unwrap().0, outcome)
}

fn check_rounds(backend: &dyn Backend) {
    for name in DRAFTERS {
        let (errors, anchor, (rejections, detours)) = rounds(backend, name);
        // Rounding to 16 bits is magnified where a trained model is torn between two words.
        assert!(errors[errors.len() / 2] < 1e-2 && errors[errors.len() - 1] < 1e-1, "{name}");
        assert!(errors.len() > 30 && anchor > 140 && rejections > 2 && detours > 0, "{name}");
    }
    for name in BRAIDED {
        let (errors, anchor, (rejections, _)) = rounds(backend, name);
        // Where two experts or two groups of keys all but tie, in the target or the drafter, rounding may choose the other.
        assert!(errors[errors.len() / 2] < 2e-2 && errors[errors.len() * 4 / 5] < 9e-2, "{name}");
        assert!(errors.len() > 20 && anchor > 64 && rejections > 2, "{name}");
    }
}

/// DSpark's edges are the Markov terms of its package.
#[test]
fn dspark_s_codebooks_give_its_markov_terms() {
    for name in &BRAIDED[6..] {
        let (pair, anchor) = (Pair::open(name), 30);
        let candidates =
            Vec::from_iter((0..pair.target.0.vocabulary() as u32).step_by(STRIDE).map(|token| (token, 0.0)));
        let lattice = lattice::Lattice::new((0..5).map(|_| (candidates.clone(), &[][..])));
        for depth in 0..5 {
            let [plain, adjusted] =
                ["logits", "markov_logits"].map(|name| pair.values::<f32>(name, &[anchor - 1, depth]).unwrap());
            let scores = lattice.scores(depth, pair.text[anchor + depth], pair.codebooks().as_ref());
            let terms = Vec::from_iter(adjusted.iter().zip(plain).map(|(adjusted, plain)| adjusted - plain));
            check_close(&[terms], &[scores.iter().map(|score| score.2).collect()], 1e-2, 0).unwrap();
        }
    }
}

/// Among a position's candidates, scores differ as the logarithms of the selector's shares do.
fn check_selector(backend: &dyn Backend) {
    let (pair, anchor) = (Pair::open("trained-dflash2"), 30);
    let (Attached { program, block, .. }, weights) = &pair.drafter;
    let mut target = backend.load(&pair.target.0, &pair.target.1, CAPACITY).unwrap();
    let desk = Desk::new(target.attach(program, weights, CAPACITY).unwrap(), Costs::new(vec![(1, 1.0)]));
    let mut drafter = BlockDrafter::new(desk, block.unwrap(), pair.codebooks()).unwrap();
    let (tokens, mut batch) = (&pair.text[..=anchor], Batch::default());
    batch.push(&[0], 0, &Node::chain(&tokens[..anchor]), 0);
    target.run(&batch).unwrap();
    drafter.follow(&Trail { id: 0, tokens, start: 0, rows: &Vec::from_iter(0..anchor) });
    drafter.propose(&[], &Market::new(&Costs::new(vec![(1, 1.0)]), 1, 0, &[])).unwrap();
    let lattices = drafter.lattices(&[Ask::plain(0, tokens, 7)]);

    let (lattice, codebooks) = (&lattices.unwrap()[0], pair.codebooks());
    let path: Vec<u32> = [vec![tokens[anchor]], pair.values("path", &[anchor - 1]).unwrap()].concat();
    assert_eq!(lattice.depth(), 7);
    for (depth, &before) in path[..7].iter().enumerate() {
        let candidates: Vec<u32> = pair.values("candidates", &[anchor - 1, depth]).unwrap();
        let shares: Vec<f32> = pair.values("log_shares", &[anchor - 1, depth]).unwrap();
        let scores = lattice.scores(depth, before, codebooks.as_ref());
        let gaps = scores.iter().filter_map(|&(token, logprob, edge)| {
            Some(logprob + edge - shares[candidates.iter().position(|&candidate| candidate == token)?])
        });
        let gaps: Vec<f32> = gaps.collect();
        assert!(gaps.len() >= 15 && gaps.iter().all(|gap| (gap - gaps[0]).abs() < 0.15), "{depth}: {gaps:?}");
        assert!(scores.iter().any(|&(_, _, edge)| (edge - scores[0].2).abs() > 1.0));
    }
}

/// An MTP head's tap moves the target's last layer from its head to its body.
fn check_taps(backend: &dyn Backend) {
    let (pair, checkpoint) = (Pair::open("trained"), Checkpoint::open(&fixture("trained")).unwrap());
    let (family, weights) = (Family::of(&checkpoint.config).unwrap(), &pair.target.1);
    let [plain, tapped] = [&[][..], &[3, 0, 2]].map(|taps| {
        let program = family.build_for(&checkpoint.config, &|name| weights.shape(name)).unwrap().program;
        let program = program.with_taps(taps).unwrap().compile(weights).unwrap();
        let (mut nodes, mut batch) = (Node::chain(&pair.text[..20]), Batch::default());
        nodes.iter_mut().step_by(3).for_each(|node| node.output = Some(Output::Logits));
        batch.push(&[0], 0, &nodes, 0);
        backend.load(&program, weights, CAPACITY).unwrap().run(&batch).unwrap()
    });
    assert!(plain.len() == 7 && plain == tapped);
}

fn check_drafters(backend: &dyn Backend) {
    check_rounds(backend);
    check_selector(backend);
    check_taps(backend);
}

#[test]
fn the_cpu_matches_each_drafter_s_package_over_rounds_with_rejections() {
    check_drafters(&Cpu::new(2, Precision::Full).unwrap());
}

#[cfg(not(target_os = "macos"))]
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_matches_each_drafter_s_package_over_rounds_with_rejections() {
    check_drafters(&crate::backend::cuda::Cuda::open(0, false).unwrap());
}

#[cfg(any(target_os = "macos", target_arch = "x86_64"))]
#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn metal_matches_each_drafter_s_package_over_rounds_with_rejections() {
    check_drafters(&crate::backend::metal::tests::unchecked());
}
