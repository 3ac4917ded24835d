//! The CUDA backend on a card: `cargo test --release backend::cuda -- --ignored`.

use anyhow::{Context as _, Result};
use rayon::prelude::*;

use super::*;
use crate::backend::cases::{
    check_braiding, check_counts, check_fetched, check_long_lists, check_mixture, check_rotated_loans,
    check_small_steps, check_storage, check_window, every_braiding, every_kv_type, every_mamba, every_mixture,
    every_trellis, every_window, everything_fetched, longest_pools,
};
use crate::backend::check::{Probe, Trial, same_bits};
use crate::backend::containment::check_nan;
use crate::backend::gpu::cases::draws::{check_draws, check_steered_draws};
use crate::backend::gpu::cases::{
    FOUR_BITS, check_growing_upload, check_moved_cut_is_caught, check_refusals, every_attention, every_format,
    every_recurrence, sliced,
};
use crate::backend::gpu::checks::tolerance;
use crate::backend::unpacking::{check_trellises, check_unpacking};
use crate::checkpoint::Minifloat;

/// The card's own kernels, then the base ones. The self-check has a test of its own.
fn both_sets() -> [Cuda; 2] {
    [false, true].map(|base| Cuda::compile(Context::open(0).unwrap(), 0, base).unwrap())
}

fn on_both_sets(probes: impl IntoIterator<Item = Probe>, check: impl Fn(&Cuda, Probe) -> Result<()>) {
    let sets = both_sets();
    for probe in probes {
        for cuda in &sets {
            check(cuda, probe).unwrap_or_else(|error| panic!("{:?}, {probe:?}: {error:#}", cuda.set));
        }
    }
}

fn check_every_tile(trial: &mut Trial) -> Result<()> {
    let sizes = [3, 9, 17, 33, 65, 130, 512];
    trial.check_chunks(&sizes)?;
    trial.check_chunks(&[512])?;
    sizes.into_iter().try_for_each(|rows| trial.check_tree(120, rows))?;
    trial.check_sharing(100)
}

/// Llama 3.1 8B's layers.
fn wide(format: Format) -> Probe {
    Probe {
        width: 4096,
        inner: 14336,
        heads: 32,
        kv_heads: 8,
        head_dim: 128,
        vocabulary: 40_000,
        ..Probe::small(format)
    }
}

#[test]
fn opening_a_card_that_is_not_there_is_an_error() {
    let error = Cuda::open(usize::MAX, false).err().expect("no machine has so many cards");
    assert!(error.to_string().contains("driver") || error.to_string().contains("no CUDA device"), "{error}");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn what_has_no_kernel_is_refused_without_its_weights() {
    check_refusals(&both_sets()[0]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_self_check_passes() {
    for base in [false, true] {
        let cuda = Cuda::open(0, base).unwrap();
        assert!(cuda.measure_bandwidth().unwrap() > 1e10);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn logits_are_close_to_the_reference() {
    let sets = both_sets();
    let formats = every_format().into_iter().map(|format| (sliced(format), 6));
    // The last two take the SwiGLU kernel, and are wider than a norm keeps in registers.
    let shapes =
        every_attention().into_iter().chain([384, 4224].map(|width| Probe { width, ..Probe::small(FOUR_BITS) }));
    formats.chain(shapes.map(|probe| (probe, 140))).collect::<Vec<_>>().into_par_iter().for_each(|(probe, len)| {
        let outcome = probe.load(&sets[0], len, 1).and_then(|trial| trial.check_accuracy(len, TOLERANCE));
        outcome.unwrap_or_else(|error| panic!("{probe:?}: {error:#}"));
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn every_minifloat_code_and_scale_has_its_value() {
    both_sets().iter().for_each(|cuda| check_unpacking(cuda, true).unwrap());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn every_trellis_has_its_values() {
    both_sets().iter().for_each(|cuda| check_trellises(cuda, 4.4e-3).unwrap());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn exl3_is_accurate_and_has_the_same_bits_in_any_company() {
    on_both_sets(every_trellis(), |cuda, probe| check_storage(cuda, probe, TOLERANCE));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn f16_inputs_are_accurate_and_have_the_same_bits_in_any_company() {
    let probe = |(bits, group)| {
        let format = Format::Affine { bits, group, scales: crate::checkpoint::Float::F16 };
        Probe { width: 1024, rotation: Some(1024), ..Probe::small(format) }
    };
    on_both_sets([(2, 128), (3, 64)].map(probe), |cuda, probe| check_storage(cuda, probe, TOLERANCE));
}

/// The tests of every format have these too, at sizes that take far longer.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn minifloats_pass_with_uneven_slices_and_as_experts() {
    let probes =
        Minifloat::ALL.map(|mini| Probe { inner: 672, experts: None, ..every_mixture(Format::Minifloat(mini))[0] });
    on_both_sets(probes, |cuda, probe| {
        check_storage(cuda, probe, TOLERANCE).and_then(|()| check_experts(cuda, probe.format))
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn logits_are_close_to_the_reference_past_every_size_of_split() {
    let probe = Probe { inner: 256, heads: 2, kv_heads: 1, vocabulary: 100, ..Probe::small(FOUR_BITS) };
    probe.load(&both_sets()[0], 4700, 1).unwrap().check_accuracy(4700, TOLERANCE).unwrap();
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn base_and_hopper_kernels_give_the_same_bits() {
    let sets = both_sets();
    for probe in every_format().into_iter().map(sliced).chain(every_attention().into_iter().flat_map(every_kv_type)) {
        let [own, base] = sets.each_ref().map(|cuda| probe.load(cuda, 140, 1).unwrap().serial.concat());
        assert!(same_bits(&own, &base), "{probe:?}");
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_row_has_the_same_bits_in_any_company_in_every_format() {
    on_both_sets(every_format().into_iter().map(sliced), |cuda, probe| {
        check_every_tile(&mut probe.load(cuda, 520, 512)?)
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_row_has_the_same_bits_among_every_count_of_rows_up_to_512() {
    on_both_sets([Probe { vocabulary: 40, ..sliced(FOUR_BITS) }], |cuda, probe| {
        check_counts(&mut probe.load(cuda, 520, 512)?, 2..=512)
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn recurrent_layers_are_accurate_and_have_the_same_bits_in_any_company() {
    on_both_sets(every_recurrence(), |cuda, probe| {
        let mut trial = probe.load(cuda, 600, 512)?;
        trial.check_accuracy(40, tolerance(probe))?;
        trial.check_branches(120, 8)?;
        for rows in [2, 3, 4, 5, 16, 17, 33, 130, 512] {
            trial.check_chunks(&[rows])?;
            trial.check_sharing(rows.max(3))?;
            trial.check_rounds(rows.min(150))?;
            [0, 1, 120].into_iter().try_for_each(|committed| trial.check_tree(committed, rows))?;
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn packed_keys_and_values_are_accurate_and_have_the_same_bits_in_any_company() {
    let shapes = every_attention().into_iter().take(4).chain([Probe::hybrid(FOUR_BITS)]);
    let probes = shapes.flat_map(|shape| {
        KvType::PACKED.map(|stored| Probe { stored, width: 128, inner: 64, vocabulary: 100, ..shape })
    });
    on_both_sets(probes, |cuda, probe| check_storage(cuda, probe, tolerance(probe)));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn experts_are_accurate_and_have_the_same_bits_in_any_company() {
    let format = Format::Affine { bits: 4, group: 32, scales: Float::Bf16 };
    on_both_sets(every_mixture(format), |cuda, probe| check_mixture(cuda, probe, TOLERANCE));
    on_both_sets([every_mixture(Format::Dense(Float::Bf16))[0]], |cuda, probe| check_nan(cuda, probe));
}

/// The first has every unpacking step, and the second the 35B's shapes, with which blocks take many units each.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn experts_pass_in_every_format_and_at_a_real_width() {
    on_both_sets(every_format().into_iter().map(Probe::small), |cuda, probe| check_experts(cuda, probe.format));
    on_both_sets(
        [Probe { width: 2048, inner: 512, experts: Some([256, 8]), ..Probe::small(FOUR_BITS) }],
        |cuda, probe| {
            let mut trial = probe.load(cuda, 1100, 1024)?;
            trial.check_chunks(&[1024])?;
            trial.check_chunks(&[2, 9, 33, 130, 256])
        },
    );
}

/// Blocks here take several units each, fold in narrow passes too, and go round their rings many times.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_row_has_the_same_bits_at_the_width_of_an_8b_model() {
    on_both_sets([FOUR_BITS, Format::Dense(Float::Bf16)].map(wide), |cuda, probe| {
        let mut trial = probe.load(cuda, 1100, 1024)?;
        trial.check_chunks(&[1024])?;
        trial.check_chunks(&[2, 9, 17, 33, 65, 130, 256, 512])?;
        trial.check_sharing(200)?;
        [16, 300].into_iter().try_for_each(|rows| trial.check_tree(1020, rows))
    });
}

/// Smaller cards hand units on at other places, for experts too.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_row_has_the_same_bits_on_any_count_of_multiprocessors() {
    let formats = [FOUR_BITS, Format::Dense(Float::F16), Format::Minifloat(Minifloat::Nvfp4)];
    let mixed = Probe { experts: Some([6, 3]), ..sliced(FOUR_BITS) };
    on_both_sets(formats.map(sliced).into_iter().chain([mixed]), |cuda, probe| {
        let whole = probe.load(cuda, 300, 1)?.serial.concat();
        [3, 7, 10, 29].into_iter().try_for_each(|multiprocessors| {
            let small = Cuda { properties: Properties { multiprocessors, ..cuda.properties.clone() }, ..cuda.clone() };
            let mut trial = probe.load(&small, 300, 256)?;
            ensure!(same_bits(&trial.serial.concat(), &whole), "a row alone differs on {multiprocessors}");
            trial.check_chunks(&[256])?;
            trial.check_chunks(&[3, 9, 17, 33, 65])
        })
    });
}

/// The two sets differ here, so each is compared with itself.
#[test]
#[ignore = "needs an NVIDIA GPU with FP8 instructions"]
fn fp8_activations_are_accurate_and_have_the_same_bits_in_any_company() {
    let formats = [Minifloat::Fp8, Minifloat::BlockFp8].map(Format::Minifloat);
    both_sets().into_iter().for_each(|cuda| check_unpacking(&cuda.with_fp8_inputs(true), true).unwrap());
    on_both_sets(formats.map(sliced).into_iter().chain([wide(formats[1])]), |full, probe| {
        let mut trial = probe.load(&full.clone().with_fp8_inputs(true), 520, 512)?;
        let unrounded = probe.load(full, 1, 1)?;
        ensure!(!same_bits(&trial.serial[0], &unrounded.serial[0]), "no input was rounded");
        trial.check_accuracy(if probe.width > 2048 { 1 } else { 6 }, FP8_TOLERANCE)?;
        check_every_tile(&mut trial)
    });
}

/// A neighbour that clogs shared memory delays a warp's loads, which shows a stage that is released too soon.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_row_has_the_same_bits_while_another_runner_crowds_the_card() {
    on_both_sets([wide(FOUR_BITS)], |cuda, probe| {
        let mut trial = probe.load(cuda, 1000, 16)?;
        // Attention with narrow heads is small enough to share a multiprocessor with a matmul.
        let narrow = Probe { heads: 32, kv_heads: 32, head_dim: 32, vocabulary: 40, ..Probe::small(FOUR_BITS) };
        let mut neighbour = narrow.load(cuda, 2048, 512)?;
        std::thread::scope(|scope| {
            let passes = scope.spawn(|| [1, 16, 1, 5].into_iter().try_for_each(|rows| trial.check_chunks(&[rows])));
            while !passes.is_finished() {
                neighbour.check_chunks(&[512])?;
            }
            passes.join().unwrap()
        })
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_row_has_the_same_bits_across_every_tile_and_split() {
    on_both_sets(every_attention().into_iter().flat_map(every_kv_type), |cuda, probe| {
        let mut trial = Probe { vocabulary: 40, ..probe }.load(cuda, 5200, 512)?;
        [&[512][..], &[7, 64, 129, 31, 300]].into_iter().try_for_each(|sizes| trial.check_chunks(sizes))?;
        trial.check_sharing(512)?;
        for boundary in [32, 64, 128, 256, 2048, 2304, 4096, 4608, 5120] {
            for (before, rows) in [(0, 16), (1, 5), (2, 16), (7, 16), (16, 40), (9, 512)] {
                trial.check_tree(boundary - before, rows).with_context(|| format!("{before} before {boundary}"))?;
            }
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_checks_catch_an_order_that_depends_on_the_row_count() {
    for cuda in both_sets() {
        check_moved_cut_is_caught(&Cuda { cuts_follow_rows: true, ..cuda });
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn draws_equal_the_definition_on_large_vocabularies_with_ties() {
    check_draws(&both_sets(), &[1, 3, 259, 2049, 49_152, 128_256, 151_669, 262_144]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn steered_draws_and_scores_equal_the_definition_on_small_vocabularies() {
    check_steered_draws(&both_sets(), &[1, 3, 259, 2049]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn steered_draws_and_scores_equal_the_definition_on_large_vocabularies() {
    check_steered_draws(&both_sets(), &[49_152, 151_669, 262_144]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn steered_passes_go_on_when_their_upload_grows() {
    on_both_sets([Probe::small(FOUR_BITS)], |cuda, probe| check_growing_upload(cuda, probe));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_nan_fails_only_the_rows_that_see_it() {
    on_both_sets(every_kv_type(Probe::small(Format::Dense(Float::Bf16))), |cuda, probe| check_nan(cuda, probe));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn copied_and_exported_state_resumes_with_the_same_bits() {
    on_both_sets([Probe::small(FOUR_BITS), Probe::hybrid(FOUR_BITS)], |cuda, probe| {
        probe.load(cuda, 80, 70)?.check_resuming(70)
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_drafter_borrows_the_rotations_of_its_target_s_table_and_head() {
    check_rotated_loans(&both_sets()[0]).unwrap();
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn mamba_keeps_its_smallest_steps() {
    check_small_steps(&both_sets()[0]).unwrap();
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn mamba_is_accurate_and_has_the_same_bits_in_any_company() {
    on_both_sets(every_mamba(Format::Dense(Float::Bf16)), |gpu, probe| check_storage(gpu, probe, TOLERANCE));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn windows_are_accurate_and_have_the_same_bits_in_any_company() {
    on_both_sets(every_window(Format::Dense(Float::Bf16)), |gpu, probe| check_window(gpu, probe, TOLERANCE));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn streams_and_sparse_attention_are_accurate_and_have_the_same_bits_in_any_company() {
    on_both_sets(every_braiding().into_iter().chain([longest_pools()]), |gpu, probe| {
        check_braiding(gpu, probe, tolerance(probe))
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn weights_on_disk_give_the_bits_of_resident_ones() {
    on_both_sets(everything_fetched(), |gpu, probe| check_fetched(gpu, probe));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn pools_are_joined_in_one_order_by_attention_and_by_the_merge() {
    both_sets().iter().for_each(|cuda| check_long_lists(cuda).unwrap());
}

/// The base set has no kernel abreast. The heads take two spans, the last pools lie in a split of two rounds, and on
/// the smaller card the kernel joins splits itself.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn attention_abreast_gives_the_bits_of_the_wide_kernel() {
    let [own, base] = both_sets();
    let small = Cuda { properties: Properties { multiprocessors: 7, ..own.properties.clone() }, ..own.clone() };
    for (probe, len) in [(every_braiding()[4], 300), (every_braiding()[5], 4500)] {
        let probe = Probe { heads: 70, head_dim: 512, experts: None, ..probe };
        let wide = probe.load(&base, len, 1).unwrap().serial.concat();
        for cuda in [&own, &small] {
            let mut trial = probe.load(cuda, len, 16).unwrap();
            assert!(same_bits(&trial.serial.concat(), &wide), "{probe:?}");
            trial.check_chunks(&[16, 3, 7]).unwrap();
            trial.check_sharing(16).unwrap();
            [0, 122, 253].into_iter().for_each(|committed| trial.check_tree(committed, 16).unwrap());
        }
    }
}

/// A card as one rank of a team in this process.
pub fn as_rank(cuda: &Cuda, team: &Team) -> Cuda {
    Cuda { team: team.clone(), gathering: Gathering::OnHost, ..cuda.clone() }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn ranks_give_the_bits_of_one() {
    use crate::backend::ranks::tests::{check_probe, probes};
    let cuda = Cuda::open(0, false).unwrap();
    let fp8 = (probes()[1], cuda.clone().with_fp8_inputs(true));
    for (probe, cuda) in probes().into_iter().map(|probe| (probe, cuda.clone())).chain([fp8]) {
        [2, 4].into_iter().for_each(|count| check_probe(probe, count, |team| as_rank(&cuda, team)));
    }
}
