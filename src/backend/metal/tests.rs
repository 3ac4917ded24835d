//! The shaders on a Mac's GPU, or elsewhere on the stand-in, which checks every access. `.ci/metal` runs these.

use std::cell::RefCell;
use std::sync::OnceLock;

use anyhow::{Context as _, Result};
use rayon::prelude::*;

use super::*;
use crate::backend::Precision;
use crate::backend::cases::{
    check_braiding, check_counts, check_fetched, check_long_lists, check_mixture, check_rotated_loans,
    check_small_steps, check_storage, check_window, every_braiding, every_kv_type, every_mamba, every_mixture,
    every_trellis, every_window, everything_fetched, longest_pools,
};
use crate::backend::check::{Probe, same_bits};
use crate::backend::containment::check_nan;
use crate::backend::gpu::cases::draws::{check_draws, check_steered_draws};
use crate::backend::gpu::cases::{
    FOUR_BITS, check_growing_upload, check_moved_cut_is_caught, check_refusals, every_attention, every_format,
    every_recurrence, sliced,
};
use crate::backend::gpu::checks::{TOLERANCE, tolerance};
use crate::backend::ranks::{self, tests::on_ranks};
use crate::backend::select::{Choice, Options, open_through};
use crate::backend::unpacking::{check_trellises, check_unpacking};
use crate::checkpoint::Float;

/// A real GPU takes larger cases too.
const ON_A_MAC: bool = cfg!(target_os = "macos");

/// Compiled once for all tests. The self-check has tests of its own.
pub fn unchecked() -> Metal {
    static METAL: OnceLock<Metal> = OnceLock::new();
    METAL.get_or_init(|| Metal::compile(Driver::open(0).unwrap(), |source| source).unwrap()).clone()
}

fn on_each(probes: impl IntoIterator<Item = Probe>, check: impl Fn(&Metal, Probe) -> Result<()> + Sync) {
    let metal = unchecked();
    probes.into_iter().collect::<Vec<_>>().into_par_iter().for_each(|probe| {
        check(&metal, probe).unwrap_or_else(|error| panic!("{probe:?}: {error:#}"));
    });
}

/// With matmuls too small to take much of the stand-in's time.
fn slim(probe: Probe) -> Probe {
    Probe { width: 64, inner: 128, vocabulary: 40, ..probe }
}

/// In the MLP's last matmul, K has four slices of unequal length. Tiles are left part empty as far as the group allows.
fn slim_and_sliced(format: Format) -> Probe {
    let unit = if let Format::Affine { group, .. } = format { group } else { 32 };
    Probe {
        width: unit,
        inner: 512 + unit,
        heads: 4,
        kv_heads: 1,
        head_dim: 32,
        vocabulary: 41,
        ..Probe::small(format)
    }
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn the_self_check_passes_and_runs_every_kernel() {
    let metal = Metal::open(0, Duration::ZERO).unwrap();
    on_ranks(2, |team| ranks::join(&mut metal.clone(), team).unwrap());
    #[cfg(not(target_os = "macos"))]
    assert_eq!(metal.driver.unused_kernels(), [""; 0]);
    assert!(metal.arithmetic().starts_with("metal-") && metal.free_memory().unwrap() > 0);
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn a_gpu_that_is_not_there_is_an_error() {
    assert!(Metal::open(99, Duration::ZERO).err().unwrap().to_string().contains("no Metal device 99"));
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn with_a_broken_shader_auto_takes_the_cpu_and_metal_stops() {
    for (sound, broken, cause) in [
        ("#define NARROW_WARPS 4u", "#define NARROW_WARPS four", "compiling the shaders"),
        ("weights.second;\n                }", "weights.first;\n                }", "failed their self-check"),
        ("f16_pair(code << 7)", "f16_pair(code < 8 ? 0u : code << 7)", "every code of a minifloat"),
    ] {
        let compiled = Metal::compile(Driver::open(0).unwrap(), |source| source.replace(sound, broken));
        let reason = format!("{:#}", compiled.and_then(Metal::checked).err().expect(cause));
        assert!(reason.contains(cause), "{reason}");

        let notices = RefCell::new(String::new());
        let open = |choice| {
            let options = Options {
                fp8_inputs: false,
                choice,
                device: None,
                base_kernels: false,
                keep_warm: Duration::ZERO,
                threads: Some(1),
                precision: Precision::Auto,
            };
            open_through(&options, |notice| *notices.borrow_mut() += notice, || Err(anyhow::anyhow!("{reason}").into()))
        };
        assert!(open(Choice::Metal).err().unwrap().to_string().starts_with(&format!("Metal cannot be used: {reason}")));
        assert!(open(Choice::Auto).unwrap().device().starts_with("CPU"));
        assert!(notices.take().ends_with(&format!("cannot be used: {reason}. Running on the CPU")));
    }
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn what_has_no_kernel_is_refused_without_its_weights() {
    check_refusals(&unchecked());
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn every_format_is_accurate_and_has_the_same_bits_in_every_kernel() {
    on_each(every_format().into_iter().map(if ON_A_MAC { sliced } else { slim_and_sliced }), |metal, probe| {
        let mut trial = probe.load(metal, 35, 35)?;
        trial.check_accuracy(6, TOLERANCE)?;
        trial.check_chunks(&[9, 26])?;
        trial.check_chunks(&[17])?;
        trial.check_chunks(&[35])
    });
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn every_minifloat_code_and_scale_has_its_value() {
    check_unpacking(&unchecked(), false).unwrap();
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn every_trellis_has_its_values() {
    check_trellises(&unchecked(), 0.0).unwrap();
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn exl3_is_accurate_and_has_the_same_bits_in_any_company() {
    on_each(every_trellis(), |metal, probe| check_mixture(metal, probe, TOLERANCE));
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn a_row_has_the_same_bits_among_2_to_512_rows() {
    let edges = [2, 7, 8, 9, 16, 17, 24, 25, 32, 33, 64, 65, 97, 129, 225, 256, 257, 300, 512];
    let counts: Vec<usize> = if ON_A_MAC { (2..=512).collect() } else { edges.into() };
    on_each([slim_and_sliced(FOUR_BITS)], |metal, probe| {
        check_counts(&mut probe.load(metal, 520, 512)?, counts.clone())
    });
}

/// The first takes the SwiGLU kernel, and the second is wider than a norm keeps in registers.
#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn wide_rows_are_accurate_and_have_the_same_bits_in_any_company() {
    on_each([128, 4224].map(|width| Probe { width, ..slim(Probe::small(FOUR_BITS)) }), |metal, probe| {
        let mut trial = probe.load(metal, 34, 34)?;
        trial.check_accuracy(3, TOLERANCE)?;
        trial.check_chunks(&[34])
    });
}

/// On the least GPU, matmuls add their own slices and attention joins its own splits. On the largest, neither does.
#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn the_size_of_the_gpu_changes_no_bit() {
    on_each(every_kv_type(slim_and_sliced(FOUR_BITS)), |metal, probe| {
        let least = Metal { warps: 1, ..metal.clone() };
        let (mut trial, on_largest) = (probe.load(&least, 270, 40)?, probe.load(metal, 270, 1)?);
        assert!(same_bits(&trial.serial.concat(), &on_largest.serial.concat()));
        [120, 250].into_iter().try_for_each(|committed| trial.check_tree(committed, 40))
    });
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn attention_is_accurate_and_has_the_same_bits_in_any_company_in_every_storage() {
    let hybrid = Probe { width: 128, inner: 64, vocabulary: 100, ..Probe::hybrid(FOUR_BITS) };
    let shapes = every_attention().into_iter().map(slim).chain([hybrid]);
    on_each(shapes.flat_map(every_kv_type), |metal, probe| check_storage(metal, probe, tolerance(probe)));
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn a_row_has_the_same_bits_across_every_tile_and_split() {
    let least = Probe { heads: 2, kv_heads: 1, head_dim: 32, ..slim(Probe::small(FOUR_BITS)) };
    let probes = if ON_A_MAC { every_attention().map(slim).map(every_kv_type).concat() } else { vec![least] };
    on_each(probes, |metal, probe| {
        let mut trial = probe.load(metal, 4700, 512)?;
        trial.check_accuracy(if probe.stored.is_packed() { 0 } else { 4700 }, TOLERANCE)?;
        trial.check_chunks(&[7, 512, 64, 129, 31, 300])?;
        trial.check_sharing(512)?;
        for boundary in [32, 64, 128, 2048, 2304, 4096, 4608] {
            for (before, rows) in [(1, 5), (9, 512)] {
                trial.check_tree(boundary - before, rows).with_context(|| format!("{before} before {boundary}"))?;
            }
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn recurrent_layers_are_accurate_and_have_the_same_bits_in_any_company() {
    on_each(every_recurrence().map(slim).into_iter().take(if ON_A_MAC { 4 } else { 3 }), |metal, probe| {
        let mut trial = probe.load(metal, 80, 70)?;
        trial.check_accuracy(40, tolerance(probe))?;
        for rows in [2, 3, 5, 17, 70] {
            trial.check_chunks(&[rows])?;
            trial.check_sharing(rows.max(3))?;
            trial.check_rounds(rows.min(23))?;
            [0, 1, 50].into_iter().try_for_each(|committed| trial.check_tree(committed, rows))?;
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn experts_are_accurate_and_have_the_same_bits_in_any_company() {
    let format = Format::Affine { bits: 4, group: 32, scales: Float::Bf16 };
    on_each(every_mixture(format), |metal, probe| check_mixture(metal, probe, TOLERANCE));
    check_nan(&unchecked(), every_mixture(Format::Dense(Float::Bf16))[0]).unwrap();
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn the_checks_catch_an_order_that_depends_on_the_row_count() {
    check_moved_cut_is_caught(&Metal { cuts_follow_rows: true, ..unchecked() });
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn draws_equal_the_definition_with_ties() {
    check_draws(&[unchecked()], &[1, 3, 259, 2049, 9000, 49_152, 151_669, 262_144][..if ON_A_MAC { 8 } else { 5 }]);
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn steered_draws_and_scores_equal_the_definition() {
    check_steered_draws(&[unchecked()], &[1, 3, 259, 2049, 49_152, 262_144][..if ON_A_MAC { 6 } else { 4 }]);
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn steered_passes_go_on_when_their_upload_grows() {
    on_each([Probe::small(FOUR_BITS)], |metal, probe| check_growing_upload(metal, probe));
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn a_nan_fails_only_the_rows_that_see_it() {
    on_each(every_kv_type(Probe::small(Format::Dense(Float::Bf16))), |metal, probe| check_nan(metal, probe));
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn a_drafter_borrows_the_rotations_of_its_target_s_table_and_head() {
    check_rotated_loans(&unchecked()).unwrap();
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn mamba_keeps_its_smallest_steps() {
    check_small_steps(&unchecked()).unwrap();
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn mamba_is_accurate_and_has_the_same_bits_in_any_company() {
    on_each(every_mamba(Format::Dense(Float::Bf16)), |gpu, probe| check_storage(gpu, probe, TOLERANCE));
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn windows_are_accurate_and_have_the_same_bits_in_any_company() {
    on_each(every_window(Format::Dense(Float::Bf16)), |gpu, probe| check_window(gpu, probe, TOLERANCE));
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn streams_and_sparse_attention_are_accurate_and_have_the_same_bits_in_any_company() {
    on_each(every_braiding().into_iter().chain([longest_pools()]), |gpu, probe| {
        check_braiding(gpu, probe, tolerance(probe))
    });
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn weights_on_disk_give_the_bits_of_resident_ones() {
    on_each(everything_fetched(), |gpu, probe| check_fetched(gpu, probe));
}

/// On so small a GPU, attention joins the splits of a chunk's lists, and the merge those of one row.
#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn pools_are_joined_in_one_order_by_attention_and_by_the_merge() {
    check_long_lists(&Metal { warps: 9, ..unchecked() }).unwrap();
    let regrouped = |source: String| source.replace("merge_row(later, later_sum,", "merge_row(running, sum,");
    let faulty = Metal::compile(Driver::open(0).unwrap(), regrouped).unwrap();
    assert!(format!("{:#}", check_long_lists(&Metal { warps: 9, ..faulty }).unwrap_err()).contains("differ"));
}

#[test]
#[ignore = "needs a Mac, or clang for the stand-in"]
fn ranks_give_the_bits_of_one() {
    // Two ranks gather columns, and four take a slice of K each.
    let probe = Probe { width: 64, vocabulary: 300, ..ranks::tests::probes()[0] };
    for count in [2, 4] {
        ranks::tests::check_probe(probe, count, |team| Metal { team: team.clone(), ..unchecked() });
    }
}
