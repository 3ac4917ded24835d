//! Test cases that every backend runs, beyond the checks that a start-up needs.

use anyhow::{Context, Result, ensure};

use super::Backend;
use super::check::{Braiding, Probe, Trial, chain, check_close, packing_tolerance};
use crate::checkpoint::{Float, Format, Matrix, Minifloat, RandomWeights, Shape, Trellis, Weights};
use crate::program::{AttentionSpec, Builder, Capacity, DeltaShape, Experts, KvType, Notes, Rope, Runner, reference};

pub fn every_kv_type(probe: Probe) -> [Probe; 3] {
    [KvType::Bf16, KvType::Int8, KvType::Int4].map(|stored| Probe { stored, ..probe })
}

/// A text of three pages is accurate, and has its serial bits in every way that it can be computed. `tolerance` is the
/// probe's with bf16 keys and values.
pub fn check_storage(backend: &dyn Backend, probe: Probe, tolerance: f32) -> Result<()> {
    let mut trial = probe.load(backend, 140, 70)?;
    trial.check_accuracy(140, tolerance + packing_tolerance(probe.stored))?;
    trial.check_chunks(&[3, 70, 13])?;
    trial.check_sharing(65)?;
    for (committed, rows) in [(0, 5), (60, 16), (123, 40)] {
        trial.check_tree(committed, rows).with_context(|| format!("after {committed} tokens"))?;
    }
    trial.check_branches(61, 6)?;
    trial.check_rounds(12)?;
    trial.check_resuming(70)
}

/// Chunks and trees of each of these sizes give the serial bits.
pub fn check_counts(trial: &mut Trial, counts: impl IntoIterator<Item = usize>) -> Result<()> {
    counts
        .into_iter()
        .try_for_each(|rows| trial.check_chunks(&[rows]).and_then(|()| trial.check_tree(rows % 131, rows)))
}

/// A few experts that most rows share, the 35B's count, and the most that there can be.
pub fn every_mixture(format: Format) -> [Probe; 3] {
    let least = Probe::least(format);
    [(160, [3, 1]), (64, [256, 8]), (32, [Experts::MOST, 2])].map(|(width, experts)| Probe {
        width,
        inner: width.max(96) - 64,
        experts: Some(experts),
        ..least
    })
}

/// Every key size, with groups that are narrower than a warp's reach and wider, and then with experts. The last has
/// Nemotron's heads and format and, like it, experts that are narrower than the stream and end in half a chunk.
pub fn every_mamba(format: Format) -> [Probe; 5] {
    let least = Probe { width: 64, inner: 96, vocabulary: 40, mamba: true, ..Probe::small(format) };
    let format = Format::Affine { bits: 4, group: 64, scales: Float::Bf16 };
    [
        (2, 2, 32, 32, least),
        (2, 6, 64, 96, least),
        (1, 8, 128, 64, least),
        (1, 1, 32, 32, Probe { experts: Some([5, 2]), ..least }),
        (2, 4, 128, 64, Probe { experts: Some([2, 2]), width: 256, inner: 192, format, ..least }),
    ]
    .map(|(key_heads, value_heads, key_dim, value_dim, probe)| Probe {
        hybrid: Some(DeltaShape { key_heads, value_heads, key_dim, value_dim }),
        ..probe
    })
}

/// Windows shorter than a detour, of a whole page, and over two splits; the widest heads; and each packed type.
pub fn every_window(format: Format) -> [Probe; 5] {
    let least = Probe { width: 64, inner: 96, heads: 2, vocabulary: 40, ..Probe::small(format) };
    [
        (5, Probe { head_dim: 32, experts: Some([3, 3]), ..least }),
        (64, Probe { head_dim: 128, heads: 4, width: 160, ..least }),
        (130, Probe { head_dim: 256, heads: 8, ..least }),
        (33, Probe { head_dim: 256, stored: KvType::Int8, ..least }),
        (70, Probe { head_dim: 64, stored: KvType::Int4, ..least }),
    ]
    .map(|(window, probe)| Probe { window: Some(window), ..probe })
}

/// Beyond [`check_storage`], a text goes on for several windows, so that its first pages come to hold others.
pub fn check_window(backend: &dyn Backend, probe: Probe, tolerance: f32) -> Result<()> {
    check_storage(backend, probe, tolerance)?;
    let mut trial = probe.load(backend, 400, 150)?;
    trial.check_accuracy(400, tolerance + packing_tolerance(probe.stored))?;
    trial.check_chunks(&[150, 1, 9])?;
    trial.check_tree(379, 24)?;
    trial.check_resuming(330)
}

/// Each family's streams: with pools that are shorter than a detour, and longer than a page; with packed keys; and with
/// more heads than a span has queries.
pub fn every_braiding() -> [Probe; 7] {
    let least = Probe::least(Format::Dense(Float::Bf16));
    let hybrid = Some(DeltaShape { key_heads: 2, value_heads: 2, key_dim: 64, value_dim: 64 });
    let format = Format::Affine { bits: 4, group: 32, scales: Float::Bf16 };
    [
        (Braiding::Gated, 4, Probe { heads: 4, kv_heads: 2, head_dim: 256, format, ..least }),
        (Braiding::Gated, 2, Probe { stored: KvType::Int8, width: 160, ..least }),
        (Braiding::Latent, 16, Probe { hybrid, head_dim: 64, format, ..least }),
        (Braiding::Latent, 4, Probe { width: 160, heads: 9, head_dim: 128, ..least }),
        (Braiding::Latent, 32, Probe { head_dim: 512, ..least }),
        (Braiding::Pooled, 2, Probe { experts: Some([5, 3]), format, ..least }),
        (Braiding::Pooled, 128, Probe { head_dim: 512, ..least }),
    ]
    .map(|(braiding, group, probe)| Probe { braided: Some((braiding, group)), ..probe })
}

/// A GPU loads its members in two batches.
pub fn longest_pools() -> Probe {
    Probe { braided: Some((Braiding::Pooled, Notes::LONGEST_GROUP)), ..Probe::least(Format::Dense(Float::Bf16)) }
}

/// Beyond [`check_storage`], a text outgrows its windows, its lists outgrow a split, and a chunk outgrows a wave.
pub fn check_braiding(backend: &dyn Backend, probe: Probe, tolerance: f32) -> Result<()> {
    check_storage(backend, probe, tolerance)?;
    let mut trial = probe.load(backend, 300, 150)?;
    trial.check_accuracy(300, tolerance + packing_tolerance(probe.stored))?;
    trial.check_chunks(&[150, 1, 9])?;
    trial.check_tree(250, 24)?;
    trial.check_resuming(258)
}

/// Rows have their serial bits where their pools take three splits. A sum that is grouped another way changes one value
/// of attention in thousands once it is rounded, so the heads are many and wide.
pub fn check_long_lists(backend: &dyn Backend) -> Result<()> {
    let probe = Probe { heads: 4, head_dim: 256, experts: None, ..every_braiding()[5] };
    probe.load(backend, 560, 140)?.check_chunks(&[140])
}

/// Experts with each activation and each kind of format, one of them chosen by a table, and n-grams.
pub fn everything_fetched() -> Vec<Probe> {
    let [gated, .., pooled, _] = every_braiding();
    let many = |probe: Probe| Probe { experts: Some([20, 3]), ..probe };
    let scaled = every_mixture(Format::Minifloat(Minifloat::Nvfp4))[0];
    let mixtures = [pooled, scaled, every_mamba(gated.format)[4]].into_iter().chain(every_trellis().skip(1).take(1));
    mixtures.map(many).chain([gated]).collect()
}

/// With tables on disk, and with a pool of one expert a layer, of a tenth and of half, rows have their resident bits.
pub fn check_fetched(backend: &dyn Backend, probe: Probe) -> Result<()> {
    let mut trial = probe.load(backend, 40, 32)?;
    for percent in [0, 10, 50] {
        trial = trial.on_disk(backend, percent)?;
        trial
            .check_chunks(&[1, 32, 1, 6])
            .and_then(|()| trial.check_tree(9, 12))
            .with_context(|| format!("with {percent}%"))?;
    }
    Ok(())
}

/// Experts are accurate, and a row has its serial bits whichever rows share its experts.
pub fn check_mixture(backend: &dyn Backend, probe: Probe, tolerance: f32) -> Result<()> {
    let mut trial = probe.load(backend, 72, 70)?;
    trial.check_accuracy(40, tolerance)?;
    trial.check_chunks(&[70])?;
    trial.check_chunks(&[2, 8, 9, 33])?;
    trial.check_sharing(40)?;
    trial.check_tree(20, 16)
}

/// With padded inputs and outputs, slices of unequal length, and experts with each activation.
pub fn every_trellis() -> impl Iterator<Item = Probe> {
    let [dense, gated, squared, sliding] = Trellis::SAMPLES.map(|trellis| Probe {
        width: 128,
        inner: 160,
        heads: 5,
        experts: Some([3, 2]),
        ..Probe::least(Format::Trellis(trellis))
    });
    let dense = Probe { width: 160, inner: 544, experts: None, ..dense };
    [dense, gated, Probe { mamba: true, ..squared }, Probe { window: Some(20), ..sliding }].into_iter()
}

/// A drafter with no layers of its own gets through a rotated table and head what the same program gets as a model. In
/// EXL3, the head has two more rotations.
pub fn check_rotated_loans(backend: &dyn Backend) -> Result<()> {
    let (width, vocabulary, tokens) = (512, 128, [3, 14, 15]);
    [(Format::Dense(Float::Bf16), "table"), (Format::Trellis(Trellis::SAMPLES[2]), "head")].into_iter().try_for_each(
        |(format, head)| {
            let (weights, mut model, mut drafter) = (RandomWeights { format }, Builder::default(), Builder::default());
            model.rotations = [("table".into(), width), (head.into(), width)].into();
            let mut stream = model.embed("table", vocabulary, width);
            let x = model.norm(&mut stream, "own", 1e-5);
            let logits = model.linear(x, head, vocabulary);
            let model = model.finish(logits);
            let (exact, target) = (reference::logits(&model, &weights, &tokens)?, model.compile(&weights)?);

            let mut stream = drafter.embed_as_target(vocabulary, width);
            let x = drafter.norm(&mut stream, "own", 1e-5);
            let logits = drafter.target_head(x, vocabulary);
            let own = Edited(RandomWeights { format }, |name, values| {
                ensure!(name == "own.weight", "a drafter's checkpoint has no {name}");
                Ok(values)
            });
            let drafter = drafter.finish(logits).borrowing_from(&target)?.compile(&own)?;
            let target = backend.load(&target, &weights, SHORT)?;
            check_short_text(target.attach(&drafter, &own, SHORT)?.as_mut(), &tokens, &exact)
        },
    )
}

/// Mamba-2 writes with steps far below f32's epsilon. With no skips, they are all that its norm is given.
pub fn check_small_steps(backend: &dyn Backend) -> Result<()> {
    let weights = Edited(RandomWeights { format: Format::Dense(Float::Bf16) }, |name, values| {
        Ok(match name {
            "mamba.dt_bias" => vec![-20.0; values.len()],
            "mamba.D" => vec![0.0; values.len()],
            _ => values,
        })
    });
    let (mut b, tokens) = (Builder::default(), [3, 14, 15]);
    let (mut stream, rope) = (b.embed("table", 40, 64), b.rope(Rope::leading(Vec::new())));
    let x = b.norm(&mut stream, "first", 1e-5);
    let views = ["q", "k", "v"].map(|name| b.linear(x, name, 64));
    let mixed = b.attention(views, &AttentionSpec::plain(64, rope));
    stream.add(b.linear(mixed, "o", 64));
    let x = b.norm(&mut stream, "second", 1e-5);
    let shape = DeltaShape { key_heads: 1, value_heads: 2, key_dim: 32, value_dim: 32 };
    stream.add(b.mamba(x, "mamba", shape, 4, true, 1e-30));
    let x = b.norm(&mut stream, "last", 1e-5);
    let logits = b.linear(x, "table", 40);
    let program = b.finish(logits);
    let exact = reference::logits(&program, &weights, &tokens)?;
    check_short_text(backend.load(&program.compile(&weights)?, &weights, SHORT)?.as_mut(), &tokens, &exact)
}

const SHORT: Capacity = Capacity { rows: 8, outputs: 8, slots: 8, pages: 1, sequences: 1, poisoned: true };

fn check_short_text(runner: &mut dyn Runner, tokens: &[u32], exact: &[Vec<f32>]) -> Result<()> {
    check_close(exact, &super::check::logits(runner, &chain(&[0], 0, tokens))?, 0.01, 0).map(drop)
}

/// Random weights whose vectors go through a function of their names and values.
struct Edited(RandomWeights, fn(&str, Vec<f32>) -> Result<Vec<f32>>);

impl Weights for Edited {
    fn format(&self, module: &str, shape: Shape) -> Result<Format> {
        self.0.format(module, shape)
    }

    fn matrix(&self, module: &str, shape: Shape) -> Result<Matrix<'_>> {
        self.0.matrix(module, shape)
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.1(name, self.0.vector(name, len)?)
    }
}
