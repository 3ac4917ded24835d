//! Each family and format on several ranks, against one.

use std::collections::BTreeSet;

use super::*;
use crate::backend::ranks::Team;
use crate::backend::ranks::tests::{cpu, on_ranks};
use crate::checkpoint::OnDisk;
use crate::program::Rank;

fn every_fixture() -> impl Iterator<Item = &'static str> {
    FIXTURES.into_iter().chain(HYBRIDS).chain(MIXTURES).chain(MINIFLOATS).chain(TRELLISES).chain(BRAIDED)
}

fn open(name: &str) -> (Program, Arc<dyn Weights>, Vec<u32>) {
    let (checkpoint, file) = (Checkpoint::open(&fixture(name)).unwrap(), fixture(name).join("expected.safetensors"));
    let (family, weights) = (Family::of(&checkpoint.config).unwrap(), checkpoint.weights().unwrap());
    let program = family.build_for(&checkpoint.config, &|name| weights.shape(name)).unwrap().program;
    (program, Arc::new(weights), tokens(&SafeTensors::deserialize(&fs::read(file).unwrap()).unwrap()))
}

/// The bits of the text's logits, on each rank.
fn bits<B: Backend>(
    (program, weights, tokens): (&Program, &dyn Weights, &[u32]),
    count: usize,
    backend: &(impl Fn(&Team) -> B + Sync),
) -> Vec<Vec<u32>> {
    on_ranks(count, |team| {
        let backend = backend(team);
        let share = backend.share(program.clone(), weights, team.rank()).unwrap();
        let logits = run(&mut *backend.load(&share, weights, capacity(tokens.len())).unwrap(), tokens);
        logits.into_iter().flatten().map(f32::to_bits).collect()
    })
}

/// Every fixture can be shared by two.
fn check_every_fixture<B: Backend>(backend: impl Fn(&Team) -> B + Sync) {
    let mut by_four = BTreeSet::new();
    for name in every_fixture() {
        let (program, weights, tokens) = open(name);
        let model = (&program, weights.as_ref(), &tokens[..]);
        let whole = bits(model, 1, &backend).remove(0);
        for count in [2, 4].into_iter().filter(|&count| count == 2 || program.check_ranks(count).is_ok()) {
            assert!(bits(model, count, &backend).iter().all(|own| *own == whole), "{name} on {count} ranks");
            by_four.extend((count == 4).then_some(name));
        }
    }
    assert!(["llama", "llama-fp8", "qwen4_exp"].iter().all(|name| by_four.contains(name)), "{by_four:?}");
}

#[test]
fn cpu_ranks_give_the_bits_of_one_in_every_family() {
    check_every_fixture(|team| cpu(team, Precision::Auto));
}

#[cfg(not(target_os = "macos"))]
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_ranks_give_the_bits_of_one_in_every_family() {
    let cuda = crate::backend::cuda::Cuda::open(0, false).unwrap();
    check_every_fixture(|team| crate::backend::cuda::tests::as_rank(&cuda, team));
}

#[test]
fn so_do_ranks_that_pack_their_shares_and_fetch_their_experts() {
    for name in ["gemma4", "qwen3_5_moe", "nemotron_h-exl3", "glm5_next-4bit"] {
        let (program, stored, tokens) = open(name);
        let source = Arc::new(Quantized::new(stored, 4));
        let on_disk = OnDisk { source: source.clone(), tables: true, expert_pool: Some(0) };
        let backend = |team: &Team| cpu(team, Precision::Auto);
        let whole = bits((&program, source.as_ref(), &tokens), 1, &backend).remove(0);
        assert!(bits((&program, &on_disk, &tokens), 2, &backend).iter().all(|own| *own == whole), "{name}");
    }
}

#[test]
fn a_rank_holds_only_its_share() {
    let ((program, weights, _), cpu) = (open("llama"), Cpu::new(1, Precision::Auto).unwrap());
    let [whole, half] = [1, 2].map(|count| cpu.share(program.clone(), &*weights, Rank { index: 0, count }).unwrap());
    let layers = |program: &Program| {
        let own = program.matrices.iter().filter(|matrix| matrix.parts[0].module.contains("layers"));
        own.map(|matrix| matrix.bytes(&*weights).unwrap()).sum::<usize>()
    };
    assert_eq!([2 * layers(&half), 2 * half.page_bytes()], [layers(&whole), whole.page_bytes()]);
}

#[test]
fn a_refusal_names_the_counts_that_would_work() {
    assert_eq!(
        open("llama").0.check_ranks(3).unwrap_err().to_string(),
        "3 ranks cannot share a layer of 4 heads and 2 key heads. This model works with --tp 1 or 2 or 4"
    );
}
