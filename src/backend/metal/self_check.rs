//! The check at start-up. It runs every kernel, since any chip or any release of the compiler could break one.

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use super::Metal;
use super::matmul::WIDE_ROWS;
use super::shaders::{FLOATS, NARROW_ROWS};
use crate::backend::Backend;
use crate::backend::check::{Probe, chain, check_close, check_tower, logits, packing_tolerance};
use crate::backend::containment::check_nan;
use crate::backend::gpu::bandwidth::{BLOCK_BYTES, read};
use crate::backend::gpu::checks::{
    TOLERANCE, braided_probes, check_braided, check_experts, check_fetching, check_rotations, tolerance,
};
use crate::backend::gpu::{Gpu, HEAD_DIMS, KEY_DIMS, Pinned, Stream};
use crate::backend::unpacking::check_unpacking;
use crate::checkpoint::{AFFINE_BITS, Float, Format, Minifloat, Trellis};
use crate::program::{
    AttentionSpec, Builder, Capacity, DeltaShape, KvType, Op, PAGE_SLOTS, PageId, Program, Rope, Sight, reference,
};

type Check = fn(&Metal, Probe) -> Result<()>;

/// Most of a check's time is the host's, so they run side by side.
pub fn run(metal: &Metal) -> Result<()> {
    checks().into_par_iter().try_for_each(|(subject, check, probe)| check(metal, probe).context(subject))?;
    check_reading(metal)
}

fn checks() -> Vec<(String, Check, Probe)> {
    // An MLP as wide as the stream writes over its input, and so takes the gate's own kernel, not the fused one.
    let least = Probe { width: 128, inner: 128, heads: 3, vocabulary: 100, ..Probe::least(Format::Dense(Float::Bf16)) };
    let mut checks: Vec<(String, Check, Probe)> = Vec::new();

    // Each size of group and each type of scale comes twice, and 4 bits come as they are published.
    let affine = AFFINE_BITS.into_iter().enumerate();
    let affine = affine.map(|(at, bits)| Format::Affine { bits, group: 32 << (at / 2), scales: FLOATS[(at + 1) % 3] });
    let rarer = Minifloat::ALL.map(Format::Minifloat).into_iter().chain(Trellis::SAMPLES.map(Format::Trellis));
    for format in FLOATS.map(Format::Dense).into_iter().chain(affine).chain(rarer) {
        let experts: Check = |metal, probe| check_experts(metal, probe.format);
        checks.push((format!("with {format} experts"), experts, Probe { format, ..least }));
        checks.push((format!("with {format} weights"), check_matmul, Probe { format, width: 256, heads: 8, ..least }));
    }
    checks.push(("in a vision tower".into(), |metal, _| check_tower(metal, TOLERANCE), least));
    // Small codes and scales are widened through f16's subnormals, and their loss would hide in a tolerance.
    checks.push(("with every code of a minifloat".into(), |metal, _| check_unpacking(metal, false), least));
    let format = Format::Affine { bits: 4, group: 64, scales: Float::Bf16 };
    checks.push(("in a whole pass".into(), check_whole_pass, Probe { format, width: 64, heads: 2, ..least }));
    checks.push((
        "with rows wider than a norm keeps".into(),
        check_wide_rows,
        Probe { format, width: 4224, inner: 64, heads: 2, ..least },
    ));
    checks.push((
        "among many experts".into(),
        check_many_experts,
        Probe { width: 32, inner: 32, experts: Some([70, 9]), ..least },
    ));
    checks.push(("in a rotated basis".into(), |metal, _| check_rotations(metal), least));
    // The two packed types share their kernels, and int8 leaves a fault less room to hide in.
    let layouts = [KvType::Bf16, KvType::Int8].into_iter().flat_map(|stored| HEAD_DIMS.map(|dim| (stored, dim)));
    for (stored, head_dim) in layouts.chain([(KvType::Int4, 64)]) {
        checks.push((
            format!("with {stored} heads of {head_dim}"),
            check_attention,
            Probe { stored, head_dim, ..least },
        ));
    }
    for (key_dim, mamba) in KEY_DIMS.into_iter().flat_map(|dim| [(dim, false), (dim, true)]) {
        let hybrid = Some(DeltaShape { key_heads: 1, value_heads: 2, key_dim, value_dim: key_dim });
        checks.push((
            format!("with recurrent heads of {key_dim}"),
            check_recurrence,
            Probe { hybrid, mamba, width: 256, ..least },
        ));
    }
    checks.push((
        "with experts that have no gate".into(),
        check_many_experts,
        Probe { experts: Some([4, 2]), mamba: true, ..least },
    ));
    let sliding = Probe { window: Some(20), experts: Some([2, 2]), width: 256, ..least };
    checks.push(("in a sliding window".into(), check_attention, sliding));
    checks.push((
        "in a wide sandwich of norms".into(),
        check_wide_rows,
        Probe { format, width: 4224, inner: 64, heads: 2, ..sliding },
    ));
    // A ranking shows every score of the first, and the second outgrows the sampler's list.
    for vocabulary in [3, 2500] {
        checks.push((format!("in a draw from {vocabulary} tokens"), check_sampler, Probe { vocabulary, ..least }));
    }
    for stored in [KvType::Bf16, KvType::Int8] {
        checks.push((format!("far into a text, in {stored}"), check_long_text, Probe { stored, ..least }));
        // A compiler that ignored the call for safe math would fail here.
        checks.push((
            format!("beside a NaN, in {stored}"),
            |metal, probe| check_nan(metal, probe),
            Probe { stored, ..least },
        ));
    }
    for probe in braided_probes() {
        checks.push((
            format!("on several streams, with heads of {}", probe.head_dim),
            |metal, probe| check_braided(metal, probe),
            probe,
        ));
    }
    checks.push(("with experts that are fetched".into(), |metal, _| check_fetching(metal), least));
    checks.push(("in a drafter's block".into(), check_block, least));
    checks
}

/// On so small a GPU, some matmuls here add their own slices, and a pass of several rows joins its own splits.
fn small(metal: &Metal) -> Metal {
    Metal { warps: 9, ..metal.clone() }
}

/// Every narrow kernel, and the wide one.
fn check_matmul(metal: &Metal, probe: Probe) -> Result<()> {
    let mut trial = probe.load(&small(metal), 36, 36)?;
    trial.check_accuracy(8, TOLERANCE)?;
    NARROW_ROWS.into_iter().chain([36]).try_for_each(|rows| trial.check_chunks(&[rows]))
}

fn check_whole_pass(metal: &Metal, probe: Probe) -> Result<()> {
    probe.load(metal, WIDE_ROWS, WIDE_ROWS)?.check_chunks(&[WIDE_ROWS])
}

/// They are counted by several warps, and there are more pairs than threads to seat them.
fn check_many_experts(metal: &Metal, probe: Probe) -> Result<()> {
    let mut trial = probe.load(metal, 40, 40)?;
    trial.check_accuracy(16, TOLERANCE)?;
    trial.check_chunks(&[40])
}

fn check_wide_rows(metal: &Metal, probe: Probe) -> Result<()> {
    probe.load(metal, 2, 2)?.check_accuracy(2, TOLERANCE)
}

/// The text crosses tiles, pages and the first split.
fn check_attention(metal: &Metal, probe: Probe) -> Result<()> {
    let mut trial = probe.load(&small(metal), 136, 128)?;
    trial.check_accuracy(136, TOLERANCE + packing_tolerance(probe.stored))?;
    trial.check_sharing(128)?;
    trial.check_tree(123, 16)
}

fn check_recurrence(metal: &Metal, probe: Probe) -> Result<()> {
    let mut trial = probe.load(metal, 40, 40)?;
    trial.check_accuracy(40, tolerance(probe))?;
    trial.check_chunks(&[3, 37])?;
    trial.check_branches(1, 5)?;
    trial.check_rounds(12)
}

fn check_sampler(metal: &Metal, probe: Probe) -> Result<()> {
    probe.load(metal, 16, 16)?.check_draws(16)
}

/// Past every size of split, rows have the same bits whether attention joins their splits or the merge does.
/// The text is one page over and over, which spares computing it.
fn check_long_text(metal: &Metal, probe: Probe) -> Result<()> {
    const PAGES: usize = 75;
    let (weights, tokens) = (probe.weights(), text(probe, PAGE_SLOTS));
    let capacity = Capacity { slots: PAGES * PAGE_SLOTS, pages: 2, ..capacity(PAGE_SLOTS) };
    let pages: Vec<PageId> = (1..=PAGES).map(|page| PageId::from(page == PAGES)).collect();
    let [merged, joined] = [metal, &small(metal)].map(|metal| {
        let mut runner = metal.load(&probe.program().compile(&weights)?, &weights, capacity)?;
        logits(runner.as_mut(), &chain(&[0], 0, &tokens))?;
        logits(runner.as_mut(), &chain(&pages, (PAGES - 1) * PAGE_SLOTS, &tokens))
    });
    check_close(&merged?, &joined?, 0.0, 0).map(drop)
}

/// Its rows see each other, so it has no serial bits, and only its accuracy is checked.
fn check_block(metal: &Metal, probe: Probe) -> Result<()> {
    let (program, weights, tokens) = (block_program(probe), probe.weights(), text(probe, 40));
    let mut runner = metal.load(&program.clone().compile(&weights)?, &weights, capacity(tokens.len()))?;
    let mut batch = chain(&[0], 0, &tokens);
    batch.join_block();
    check_close(&reference::logits(&program, &weights, &tokens)?, &logits(runner.as_mut(), &batch)?, TOLERANCE, 0)
        .map(drop)
}

fn text(probe: Probe, len: usize) -> Vec<u32> {
    (0..len).map(|at| (37 * at % probe.vocabulary) as u32).collect()
}

/// For one page.
fn capacity(rows: usize) -> Capacity {
    Capacity { rows, outputs: rows, slots: rows, pages: 1, sequences: 1, poisoned: true }
}

/// One layer with the ops that drafters add: copies, convolutions over the block, and attention ahead in a window.
fn block_program(Probe { width, heads, head_dim, vocabulary, .. }: Probe) -> Program {
    let mut b = Builder::default();
    let rope = b.rope(Rope::leading(vec![0.3; head_dim / 2]));
    let mut stream = b.embed("table", vocabulary, width);
    let parts = ["left", "right"].map(|name| b.norm(&mut stream, name, 1e-5));
    let joined = b.concatenate(&parts);
    let start = b.linear(joined, "start", width);
    let mut stream = b.start_stream(start);
    let x = b.norm(&mut stream, "first", 1e-5);
    let (x, blends) = b.blend_input(x, "blend", 2, 16);
    let views = [("q", heads), ("k", 1), ("v", 1)].map(|(name, heads)| b.linear(x, name, heads * head_dim));
    let [query_norm, key_norm] = ["qn", "kn"].map(|name| Some(b.gain(name, head_dim, 1e-6)));
    let mixed = b.attention(views, &AttentionSpec { query_norm, key_norm, ..AttentionSpec::plain(head_dim, rope) });
    let output = b.linear(mixed, "o", width);
    stream.add(b.blend_output(output, &blends));
    let x = b.norm(&mut stream, "last", 1e-5);
    let logits = b.linear(x, "table", vocabulary);
    let mut program = b.finish(logits);
    for op in &mut program.body {
        if let Op::Attend { sight, .. } = op {
            *sight = Sight { window: Some(3), ahead: true };
        }
    }
    program
}

/// The kernel that measures bandwidth tells zeros from anything else, so it does read.
fn check_reading(metal: &Metal) -> Result<()> {
    let stream = metal.stream()?;
    for fill in [0, 1] {
        let (data, mut sink) = (stream.filled(BLOCK_BYTES, fill)?, stream.filled(4, 1)?);
        read(metal, &stream, &data, &sink, 1)?;
        ensure!((sink.words()[0] == 0) == (fill == 0), "memory was misread");
    }
    Ok(())
}
