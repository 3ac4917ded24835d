//! The CPU backend against the checks that every backend must pass, and against itself on other processors.

use anyhow::Result;
use sha2::{Digest, Sha256};

use super::*;
use crate::backend::cases::{
    check_braiding, check_counts, check_fetched, check_mixture, check_rotated_loans, check_small_steps, check_storage,
    check_window, every_braiding, every_kv_type, every_mamba, every_mixture, every_trellis, every_window,
    everything_fetched, longest_pools,
};
use crate::backend::check::{Probe, same_bits};
use crate::backend::containment::check_nan;
use crate::backend::unpacking::{check_trellises, check_unpacking};
use crate::checkpoint::{Matrix, Minifloat, Shape};
use crate::program::{Batch, DeltaShape, KvType, Outcome, Relocation};

pub const FORMATS: [Format; 7] = [
    Format::Dense(Float::Bf16),
    Format::Dense(Float::F16),
    Format::Dense(Float::F32),
    Format::Affine { bits: 4, group: 64, scales: Float::Bf16 },
    Format::Affine { bits: 4, group: 32, scales: Float::F32 },
    Format::Affine { bits: 8, group: 64, scales: Float::F16 },
    Format::Affine { bits: 8, group: 128, scales: Float::Bf16 },
];

/// The widths whose codes are not whole nibbles or bytes.
pub const NARROW_FORMATS: [Format; 4] = [
    Format::Affine { bits: 2, group: 128, scales: Float::F16 },
    Format::Affine { bits: 3, group: 64, scales: Float::Bf16 },
    Format::Affine { bits: 5, group: 32, scales: Float::Bf16 },
    Format::Affine { bits: 6, group: 64, scales: Float::F32 },
];

pub fn every_cpu(threads: usize, precision: Precision) -> impl Iterator<Item = Cpu> {
    Isa::available().into_iter().map(move |isa| Cpu::with_isa(isa, threads, precision).unwrap())
}

fn on_each(precision: Precision, probes: impl IntoIterator<Item = Probe>, check: impl Fn(&Cpu, Probe) -> Result<()>) {
    let cpu = Cpu::new(2, precision).unwrap();
    for probe in probes {
        check(&cpu, probe).unwrap_or_else(|error| panic!("{probe:?}: {error:#}"));
    }
}

/// Each format once, and the affine ones at both precisions.
fn every_arithmetic() -> impl Iterator<Item = (Format, Precision)> {
    let full = FORMATS.into_iter().filter(|format| matches!(format, Format::Affine { .. }));
    FORMATS.map(|format| (format, Precision::Auto)).into_iter().chain(full.map(|format| (format, Precision::Full)))
}

#[test]
fn logits_are_close_to_the_reference() {
    for (format, precision) in every_arithmetic() {
        let cpu = Cpu::new(2, precision).unwrap();
        // Rounding alone accounts for these. Even with f32 activations, keys and values are stored in bf16.
        let tolerance = match cpu.activations(format) {
            "int8" => 0.05,
            "bf16" => 0.02,
            _ => 0.01,
        };
        for (heads, kv_heads, head_dim) in [(4, 2, 64), (4, 4, 32), (4, 1, 96), (1, 1, 256)] {
            let trial = Probe { heads, kv_heads, head_dim, ..Probe::small(format) }.load(&cpu, 70, 1).unwrap();
            trial.check_accuracy(70, tolerance).unwrap_or_else(|error| panic!("{format}, {precision:?}: {error:#}"));
        }
    }
}

/// The text runs past 512 positions, so every size of pass meets page boundaries at many offsets.
fn check_equal_bits(backend: &dyn Backend, probe: Probe, sizes: &[usize]) -> Result<()> {
    let mut trial = probe.load(backend, 600, 512)?;
    trial.check_rounds(12)?;
    trial.check_chunks(sizes)?;
    for &rows in sizes {
        trial.check_chunks(&[rows])?;
        trial.check_sharing(rows.max(3))?;
        [0, 63, 120].into_iter().try_for_each(|committed| trial.check_tree(committed, rows))?;
    }
    Ok(())
}

#[test]
fn a_row_has_the_same_bits_in_any_company() {
    for (format, precision) in every_arithmetic() {
        let outcome = check_equal_bits(&Cpu::new(2, precision).unwrap(), Probe::small(format), &[2, 3, 7, 13, 65, 512]);
        outcome.unwrap_or_else(|error| panic!("{format}, {precision:?}: {error:#}"));
    }
}

#[test]
fn a_row_has_the_same_bits_among_every_count_of_rows_up_to_512() {
    let probe = Probe { hybrid: Probe::hybrid(FORMATS[3]).hybrid, ..Probe::least(FORMATS[3]) };
    check_counts(&mut probe.load(&Cpu::new(2, Precision::Auto).unwrap(), 530, 512).unwrap(), 2..=512).unwrap();
}

#[test]
fn recurrent_layers_are_accurate_and_have_the_same_bits_in_any_company() {
    let cpu = Cpu::new(2, Precision::Full).unwrap();
    let wide = DeltaShape { key_heads: 1, value_heads: 3, key_dim: 128, value_dim: 128 };
    for probe in [Probe::hybrid(FORMATS[2]), Probe { hybrid: Some(wide), ..Probe::small(NARROW_FORMATS[1]) }] {
        probe.load(&cpu, 70, 1).unwrap().check_accuracy(70, 0.02).unwrap();
        check_equal_bits(&cpu, probe, &[2, 3, 4, 5, 13, 65, 512]).unwrap();
    }
}

#[test]
fn experts_are_accurate_and_have_the_same_bits_in_any_company_on_any_processor() {
    let [few, ..] = every_mixture(FORMATS[0]);
    let formats = [FORMATS[0], FORMATS[2]].map(|format| Probe { format, ..few });
    for probe in every_mixture(FORMATS[4]).into_iter().chain(formats) {
        let cpu = Cpu::new(2, Precision::Auto).unwrap();
        check_mixture(&cpu, probe, 0.05).unwrap_or_else(|error| panic!("{probe:?}: {error:#}"));
        let logits = |cpu: &Cpu| probe.load(cpu, 4, 1).unwrap().serial.concat();
        assert!(every_cpu(3, Precision::Auto).all(|other| same_bits(&logits(&other), &logits(&cpu))), "{probe:?}");
    }
    check_nan(&Cpu::new(2, Precision::Auto).unwrap(), few).unwrap();
}

#[test]
fn packed_keys_and_values_are_accurate_and_have_the_same_bits_in_any_company() {
    let cpu = Cpu::new(2, Precision::Full).unwrap();
    let shapes = [(4, 2, 64), (2, 2, 32), (3, 1, 96), (1, 1, 256)].map(|(heads, kv_heads, head_dim)| Probe {
        heads,
        kv_heads,
        head_dim,
        ..Probe::small(FORMATS[2])
    });
    for shape in shapes.into_iter().chain([Probe::hybrid(FORMATS[2])]) {
        for probe in KvType::PACKED.map(|stored| Probe { stored, width: 64, inner: 64, vocabulary: 100, ..shape }) {
            check_storage(&cpu, probe, 0.01).unwrap_or_else(|error| panic!("{probe:?}: {error:#}"));
        }
    }
}

#[test]
fn a_nan_fails_only_the_rows_that_see_it() {
    for probe in every_kv_type(Probe::small(FORMATS[0])) {
        check_nan(&Cpu::new(2, Precision::Auto).unwrap(), probe).unwrap();
    }
}

#[test]
fn draws_equal_the_definition() {
    let mut trial = Probe::small(FORMATS[0]).load(&Cpu::new(2, Precision::Auto).unwrap(), 33, 33).unwrap();
    trial.check_draws(33).unwrap();
}

fn shrink(probe: Probe) -> Probe {
    Probe { width: 128, inner: 128, vocabulary: 70, ..probe }
}

/// Every instruction set and thread count, on every machine, must give the `pinned` hash. If a change of arithmetic is
/// meant, raise `ARITHMETIC_VERSION` with it.
fn check_pinned(probes: &[(Probe, Precision)], pinned: &str) {
    let one_thread = Isa::available().into_iter().skip(1).map(|isa| (isa, 1));
    for (isa, threads) in Isa::available().into_iter().zip([1, 2, 3, 5]).chain(one_thread) {
        let mut hash = Sha256::new();
        for &(probe, precision) in probes {
            let mut trial = shrink(probe).load(&Cpu::with_isa(isa, threads, precision).unwrap(), 70, 26).unwrap();
            trial.check_chunks(&[26, 5, 11]).and_then(|()| trial.check_tree(55, 14)).unwrap();
            trial.serial.iter().flatten().for_each(|logit| hash.update(logit.to_le_bytes()));
        }
        let hash = format!("{:x}", hash.finalize());
        println!("{} on {threads} threads: {hash:.16}", isa.name());
        assert_eq!((ARITHMETIC_VERSION, &hash[..16]), (1, pinned));
    }
}

#[test]
fn every_processor_gives_the_same_bits() {
    let dense: Vec<_> = every_arithmetic().map(|(format, precision)| (Probe::small(format), precision)).collect();
    check_pinned(&dense, "d5168c557522795b");
    check_pinned(&NARROW_FORMATS.map(|format| (Probe::hybrid(format), Precision::Auto)), "9175ebd8d2e65b2a");
}

#[test]
fn every_processor_gives_the_same_bits_with_packed_keys_and_values() {
    let probes = KvType::PACKED.map(|stored| (Probe { stored, ..Probe::small(FORMATS[2]) }, Precision::Auto));
    check_pinned(&probes, "aefb3390995f410a");
}

/// Those of 8 bits have one kernel for both precisions.
fn every_minifloat_arithmetic() -> impl Iterator<Item = (Format, Precision)> {
    let full = Minifloat::ALL.into_iter().filter(|mini| mini.bits() == 4).map(|mini| (mini, Precision::Full));
    let all = Minifloat::ALL.map(|mini| (mini, Precision::Auto)).into_iter().chain(full);
    all.map(|(mini, precision)| (Format::Minifloat(mini), precision))
}

#[test]
fn every_processor_gives_the_same_bits_in_minifloats() {
    let probes = every_minifloat_arithmetic().map(|(format, precision)| (Probe::small(format), precision));
    check_pinned(&Vec::from_iter(probes), "bf4c2d5f675cdb98");
}

#[test]
fn minifloats_are_accurate_and_have_the_same_bits_in_any_company() {
    for (format, precision) in every_minifloat_arithmetic() {
        let (cpu, probe) = (Cpu::new(2, precision).unwrap(), Probe::small(format));
        let tolerance = if cpu.activations(format) == "int8" { 0.05 } else { 0.01 };
        let outcome = (probe.load(&cpu, 70, 1).and_then(|trial| trial.check_accuracy(70, tolerance)))
            .and_then(|()| check_equal_bits(&cpu, shrink(probe), &[2, 7, 13, 65]))
            .and_then(|()| check_mixture(&cpu, every_mixture(format)[0], 0.05));
        outcome.unwrap_or_else(|error| panic!("{format}, {precision:?}: {error:#}"));
    }
}

#[test]
fn every_minifloat_code_and_scale_has_its_value() {
    let cpus = [Precision::Auto, Precision::Full].into_iter().flat_map(|precision| every_cpu(2, precision));
    cpus.for_each(|cpu| check_unpacking(&cpu, false).unwrap());
}

#[test]
fn every_processor_gives_the_same_bits_in_exl3() {
    check_pinned(&Vec::from_iter(every_trellis().map(|probe| (probe, Precision::Auto))), "8c3cc96a26dd428a");
}

#[test]
fn exl3_is_accurate_and_has_the_same_bits_in_any_company() {
    on_each(Precision::Auto, every_trellis(), |cpu, probe| check_storage(cpu, probe, 0.01));
}

#[test]
fn every_trellis_has_its_values() {
    every_cpu(2, Precision::Auto).for_each(|cpu| check_trellises(&cpu, 0.0).unwrap());
}

/// Numbers the MLP's hidden units backwards: the same model, whose down projection adds in the opposite order.
struct Backwards<'a>(&'a dyn Weights);

impl Weights for Backwards<'_> {
    fn format(&self, module: &str, shape: Shape) -> Result<Format> {
        self.0.format(module, shape)
    }

    fn matrix(&self, module: &str, shape: Shape) -> Result<Matrix<'_>> {
        let mut matrix = self.0.matrix(module, shape)?;
        let rows = matrix.data.to_mut().as_chunks_mut::<4>().0.chunks(shape.inputs);
        let values: Vec<[u8; 4]> = match module.rsplit('.').next() {
            Some("gate" | "up") => rows.rev().flatten().copied().collect(),
            Some("down") => rows.flat_map(|row| row.iter().rev()).copied().collect(),
            _ => rows.flatten().copied().collect(),
        };
        Ok(Matrix { data: values.into_flattened().into(), ..matrix })
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.0.vector(name, len)
    }
}

/// Adds in another order once a pass has more than eight rows, as a library's matmul would.
struct OrderByRows([Box<dyn Runner>; 2]);

impl Runner for OrderByRows {
    fn capacity(&self) -> Capacity {
        self.0[0].capacity()
    }

    fn run(&mut self, batch: &Batch) -> Result<Vec<Outcome>> {
        let (narrow, wide) = (self.0[0].run(batch)?, self.0[1].run(batch)?);
        Ok(if batch.rows.len() > 8 { wide } else { narrow })
    }

    fn relocate(&mut self, relocations: &[Relocation]) -> Result<()> {
        self.0.iter_mut().try_for_each(|runner| runner.relocate(relocations))
    }
}

#[test]
fn the_checks_catch_an_order_that_depends_on_the_row_count() {
    let (cpu, probe) = (Cpu::new(1, Precision::Auto).unwrap(), Probe::small(Format::Dense(Float::F32)));
    let load = |program: &Program, weights: &dyn Weights, capacity: Capacity| -> Result<Box<dyn Runner>> {
        let orders = [cpu.load(program, weights, capacity)?, cpu.load(program, &Backwards(weights), capacity)?];
        Ok(Box::new(OrderByRows(orders)))
    };
    let mut trial = probe.load_with(load, 70, 16).unwrap();
    trial.check_chunks(&[8]).and_then(|()| trial.check_sharing(8)).and_then(|()| trial.check_tree(30, 8)).unwrap();
    for outcome in [trial.check_chunks(&[9]), trial.check_sharing(9), trial.check_tree(30, 9)] {
        assert!(format!("{:#}", outcome.unwrap_err()).contains("differ from those of the row alone"));
    }
    // Accuracy alone would have let the other order pass.
    let backwards =
        |program: &Program, weights: &dyn Weights, capacity| cpu.load(program, &Backwards(weights), capacity);
    probe.load_with(backwards, 70, 1).unwrap().check_accuracy(70, 0.01).unwrap();
}

#[test]
fn copied_and_exported_state_resumes_with_the_same_bits() {
    let (cpu, format) = (Cpu::new(2, Precision::Auto).unwrap(), Format::Dense(Float::Bf16));
    for probe in [Probe::small(format), Probe::hybrid(format)] {
        probe.load(&cpu, 80, 70).unwrap().check_resuming(70).unwrap();
    }
}

#[test]
fn a_drafter_borrows_the_rotations_of_its_target_s_table_and_head() {
    check_rotated_loans(&Cpu::new(2, Precision::Auto).unwrap()).unwrap();
}

#[test]
fn mamba_keeps_its_smallest_steps() {
    check_small_steps(&Cpu::new(2, Precision::Full).unwrap()).unwrap();
}

#[test]
fn mamba_is_accurate_and_has_the_same_bits_in_any_company() {
    on_each(Precision::Full, every_mamba(FORMATS[2]), |cpu, probe| check_storage(cpu, probe, 0.01));
}

#[test]
fn windows_are_accurate_and_have_the_same_bits_in_any_company() {
    on_each(Precision::Full, every_window(FORMATS[2]), |cpu, probe| check_window(cpu, probe, 0.01));
}

#[test]
fn every_processor_gives_the_same_bits_in_windows() {
    check_pinned(&every_window(FORMATS[3]).map(|probe| (probe, Precision::Auto)), "87bdc09507ef2000");
}

#[test]
fn streams_and_sparse_attention_are_accurate_and_have_the_same_bits_in_any_company() {
    on_each(Precision::Full, every_braiding().into_iter().chain([longest_pools()]), |cpu, probe| {
        check_braiding(cpu, probe, 0.02)
    });
}

#[test]
fn every_processor_gives_the_same_bits_on_several_streams() {
    check_pinned(&every_braiding().map(|probe| (probe, Precision::Auto)), "2cab87e538daf85c");
}

#[test]
fn weights_on_disk_give_the_bits_of_resident_ones() {
    on_each(Precision::Auto, everything_fetched(), |cpu, probe| check_fetched(cpu, probe));
}
