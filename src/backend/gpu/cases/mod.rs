//! Test cases that both GPU backends run.

pub mod draws;

use anyhow::Result;

use super::args::FINE_SLICES;
use super::{Layout, Product, Tiling};
use crate::backend::Backend;
use crate::backend::check::Probe;
use crate::checkpoint::{AFFINE_BITS, Float, Format, Matrix, Minifloat, RandomWeights, Shape, Weights};
use crate::program::DeltaShape;

pub const FOUR_BITS: Format = Format::Affine { bits: 4, group: 64, scales: Float::Bf16 };

pub fn every_format() -> Vec<Format> {
    let floats = [Float::Bf16, Float::F16, Float::F32];
    let affine = AFFINE_BITS.into_iter().flat_map(|bits| [32, 64, 128].map(|group| (bits, group)));
    let affine = affine.flat_map(|(bits, group)| floats.map(|scales| Format::Affine { bits, group, scales }));
    floats.map(Format::Dense).into_iter().chain(affine).chain(Minifloat::ALL.map(Format::Minifloat)).collect()
}

/// K has four slices of unequal length, and neither K nor N fills its last tile unless the group demands it.
pub fn sliced(format: Format) -> Probe {
    let unit = if let Format::Affine { group, .. } = format { group } else { 32 };
    Probe { width: 1024 + unit, inner: 1280 + unit, heads: 10, vocabulary: 1001, ..Probe::small(format) }
}

/// Every head size, with groups of query heads that divide a span's queries, do not, and exceed them.
pub fn every_attention() -> [Probe; 6] {
    [(8, 2, 128), (9, 3, 64), (4, 4, 32), (6, 1, 256), (7, 1, 128), (70, 1, 32)]
        .map(|(heads, kv_heads, head_dim)| Probe { heads, kv_heads, head_dim, ..Probe::small(FOUR_BITS) })
}

/// Every key size. The last is Qwen3.8-27B's shape.
pub fn every_recurrence() -> [Probe; 4] {
    let shapes = [(2, 6, 32, 32), (2, 2, 64, 96), (1, 3, 128, 64), (16, 48, 128, 128)];
    shapes.map(|(key_heads, value_heads, key_dim, value_dim)| Probe {
        hybrid: Some(DeltaShape { key_heads, value_heads, key_dim, value_dim }),
        ..Probe::small(FOUR_BITS)
    })
}

pub fn check_refusals(gpu: &dyn Backend) {
    let wide_keys = Some(DeltaShape { key_heads: 1, value_heads: 1, key_dim: 256, value_dim: 32 });
    gpu.accepts(&Probe::hybrid(FOUR_BITS).program(), FOUR_BITS).unwrap();
    for (probe, cause) in [
        (Probe { head_dim: 96, ..Probe::small(FOUR_BITS) }, "head_dim is 96"),
        (Probe { hybrid: wide_keys, ..Probe::small(FOUR_BITS) }, "recurrent keys"),
    ] {
        assert!(gpu.accepts(&probe.program(), probe.format).unwrap_err().to_string().contains(cause));
    }
}

/// A pass of one row has a small upload, and may record launches that a later one outgrows.
pub fn check_growing_upload(gpu: &dyn Backend, probe: Probe) -> Result<()> {
    let mut trial = probe.load(gpu, 16, 16)?;
    [1, 16, 1].into_iter().try_for_each(|rows| trial.check_draws(rows))
}

/// Moves the first cut in K once a pass has more than eight rows, if a test asks for that fault.
pub fn mutated_cuts(faulty: bool, mut cuts: [usize; FINE_SLICES + 1], rows: usize) -> [usize; FINE_SLICES + 1] {
    cuts[1] += usize::from(faulty && rows > 8 && cuts[1] + 1 < cuts[2]);
    cuts
}

/// For a backend with that fault.
pub fn check_moved_cut_is_caught(faulty: &dyn Backend) {
    let mut trial = sliced(FOUR_BITS).load(faulty, 70, 16).unwrap();
    trial.check_chunks(&[8]).and_then(|()| trial.check_sharing(8)).and_then(|()| trial.check_tree(5, 8)).unwrap();
    for outcome in [trial.check_chunks(&[9]), trial.check_sharing(9), trial.check_tree(5, 9)] {
        assert!(format!("{:#}", outcome.unwrap_err()).contains("differ from those of the row alone"));
    }
}

/// The factor of an output of a packed matrix.
pub fn factor(layout: &Layout, packed: &[u32], output: usize) -> f64 {
    f32::from_bits(packed[layout.tile_words() + output]).into()
}

/// In every format, `unpack` finds each output and input where `tiling` put it, and zeros in the padding. A weight that
/// is an f32 or has one for its block's scale may be off by `f32_error` of itself.
pub fn check_packing(tiling: Tiling, unpack: fn(&Layout, &[u32], usize, usize) -> f32, f32_error: f32) {
    let packed = |layout: &Layout, parts: &[Matrix]| {
        let mut words = vec![u32::MAX; layout.words()];
        tiling.pack(layout, parts, &mut words);
        words
    };
    for format in every_format() {
        let inputs = if let Format::Affine { group, .. } = format { 128 + group } else { 160 };
        let weights = RandomWeights { format };
        let parts =
            [("a", 21), ("b", 50)].map(|(name, outputs)| weights.matrix(name, Shape { outputs, inputs }).unwrap());
        let layout = Layout::new(format, Shape { outputs: 71, inputs }, Product::Sliced).unwrap();
        let words = packed(&layout, &parts);
        assert_eq!(4 * words.len(), format.bytes(Shape { outputs: 96, inputs: 256 }));
        for (output, input) in (0..96).flat_map(|output| (0..256).map(move |input| (output, input))) {
            let expected = match output {
                _ if input >= inputs => 0.0,
                0..21 => parts[0].get(output, input),
                21..71 => parts[1].get(output - 21, input),
                _ => 0.0,
            };
            let has_f32 = matches!(format, Format::Dense(Float::F32) | Format::Minifloat(Minifloat::BlockFp8));
            let allowed = if has_f32 { expected.abs() * f32_error } else { 0.0 };
            let got = unpack(&layout, &words, output, input);
            assert!((got - expected).abs() <= allowed, "{format:?} at {output}, {input}: {got}, not {expected}");
        }
    }

    // A lane gets two gates and their two ups.
    let (weights, shape) = (RandomWeights { format: Format::Dense(Float::Bf16) }, Shape { outputs: 32, inputs: 32 });
    let parts = ["gate", "up"].map(|name| weights.matrix(name, shape).unwrap());
    let layout = Layout::new(weights.format, Shape { outputs: 64, ..shape }, Product::Gated).unwrap();
    let words = packed(&layout, &parts);
    for output in 0..64 {
        assert_eq!(unpack(&layout, &words, output, 5), parts[output / 2 % 2].get(output / 4 * 2 + output % 2, 5));
    }
}
