//! Ranks as threads of one process, which gather on the host.

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use super::*;
use crate::backend::Precision;
use crate::backend::cpu::Cpu;
use crate::backend::gpu::cases::FOUR_BITS;
use crate::checkpoint::{Codebook, Minifloat, Trellis};
use crate::program::{DeltaShape, KvType};

const PATIENCE: Duration = Duration::from_secs(60);

fn meeting(index: usize, count: usize, secret: &str) -> Meeting {
    Meeting::new(Rank { index, count }, secret.as_bytes(), PATIENCE)
}

fn listener() -> TcpListener {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap()
}

/// Rank 0 first.
pub fn teams(count: usize) -> Vec<Team> {
    let listener = listener();
    let address = [listener.local_addr().unwrap()];
    std::thread::scope(|scope| {
        let visit = |index: usize| scope.spawn(move || meeting(index, count, "").visit(&address, false).unwrap());
        let others = Vec::from_iter((1..count).map(visit));
        let first = meeting(0, count, "").host(listener, || Ok(())).unwrap();
        [first].into_iter().chain(others.into_iter().map(|other| other.join().unwrap())).collect()
    })
}

/// What `work` gives on each rank. One that panics does not leave the others waiting.
pub fn on_ranks<T: Send>(count: usize, work: impl Fn(&Team) -> T + Sync) -> Vec<T> {
    struct Member<'a>(&'a Team);
    impl Drop for Member<'_> {
        fn drop(&mut self) {
            if std::thread::panicking() {
                self.0.fail(&anyhow!("it panicked"));
            }
        }
    }
    let (teams, work) = (teams(count), &work);
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(teams.iter().map(|team| scope.spawn(move || work(Member(team).0))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn cpu(team: &Team, precision: Precision) -> Cpu {
    let mut cpu = Cpu::new(1, precision).unwrap();
    cpu.join(team).unwrap();
    cpu
}

/// Each kind of layer with one stream, in shapes that four ranks can share. Where K has four slices, they are of
/// unequal length in the MLP.
pub fn probes() -> Vec<Probe> {
    let shape = DeltaShape { key_heads: 2, value_heads: 4, key_dim: 32, value_dim: 128 };
    let plain = Probe { inner: 640, head_dim: 128, ..Probe::small(FOUR_BITS) };
    let trellis = Format::Trellis(Trellis { pair_bits: 6, codebook: Codebook::Mcg });
    let experts = Some([6, 2]);
    vec![
        Probe { stored: KvType::Int8, hybrid: Some(shape), ..plain },
        Probe { format: Format::Minifloat(Minifloat::BlockFp8), inner: 608, experts, ..plain },
        Probe { format: trellis, vocabulary: 512, hybrid: Some(shape), experts, ..plain },
        Probe { mamba: true, hybrid: Some(DeltaShape { key_heads: 4, ..shape }), inner: 128, experts, ..plain },
        Probe { window: Some(16), head_dim: 64, inner: 128, experts, ..plain },
    ]
}

/// The ranks give the bits of the whole probe, in chunks, in trees and after resuming.
pub fn check_probe<B: Backend>(probe: Probe, count: usize, backend: impl Fn(&Team) -> B + Sync) {
    let whole = probe.load(&backend(&Team::default()), 40, 24).unwrap();
    let share = whole.copier();
    on_ranks(count, |team| {
        let check = || {
            let mut trial = share(&backend(team), team.rank)?;
            trial.check_chunks(&[1, 3, 20])?;
            trial.check_tree(17, 8)?;
            trial.check_resuming(20)
        };
        check().unwrap_or_else(|error| panic!("{probe:?} on {:?}: {error:#}", team.rank));
    });
}

#[test]
fn ranks_give_the_bits_of_one_in_every_kind_of_layer() {
    for probe in probes() {
        [2, 4].into_iter().for_each(|count| check_probe(probe, count, |team| cpu(team, Precision::Auto)));
    }
}

#[test]
fn any_count_of_ranks_passes_the_check_on_joining() {
    for count in [2, 3, Rank::MOST] {
        on_ranks(count, |team| join(&mut Cpu::new(1, Precision::Auto).unwrap(), team).unwrap());
    }
}

#[test]
fn the_checks_fail_on_every_rank_if_one_computes_otherwise() {
    let probe = Probe::small(FOUR_BITS);
    let errors = on_ranks(2, |team| {
        let cpu = cpu(team, [Precision::Auto, Precision::Full][team.rank.index]);
        probe.load(&cpu, 4, 8).unwrap().shared(&cpu, team.rank).unwrap().check_chunks(&[4]).is_err()
    });
    assert_eq!(errors, [true; 2]);
}

#[test]
fn parts_of_any_length_reach_every_rank_in_order() {
    let part = |index: usize| vec![index as u8; index % 3 * 3_000_000];
    let all = on_ranks(4, |team| team.gather(&part(team.rank.index)).unwrap());
    assert!(all.into_iter().all(|parts| parts == Vec::from_iter((0..4).map(part))));
}

#[test]
fn every_rank_hears_of_a_difference_and_of_an_error() {
    let errors = on_ranks(3, |team| {
        let own = |odd: &str| if team.rank.index == 2 { odd.to_owned() } else { "a".to_owned() };
        let differing = team.agree(&[("this", own("a")), ("that", own("b"))]).unwrap_err();
        let failing = team.together(if team.rank.index == 1 { Err(anyhow!("no room")) } else { Ok(()) }).unwrap_err();
        [differing, failing].map(|error| error.to_string())
    });
    assert_eq!(errors, [["the ranks differ in that: rank 0 has a, and rank 2 has b", "on rank 1, no room"]; 3]);
}

#[test]
fn a_rank_that_goes_ends_the_waits_of_all_the_others() {
    let mut teams = teams(3);
    std::thread::scope(|scope| {
        let gone = teams.remove(1);
        let waits = Vec::from_iter(teams.iter().map(|team| scope.spawn(|| team.gather(&[]).unwrap_err().to_string())));
        drop(gone);
        waits.into_iter().for_each(|wait| assert_eq!(wait.join().unwrap(), "rank 1 has gone"));
    });
}

#[test]
fn callers_without_the_secret_are_turned_away_and_the_wait_goes_on() {
    let listener = listener();
    let address = [listener.local_addr().unwrap()];
    std::thread::scope(|scope| {
        let host = scope.spawn(|| meeting(0, 2, "right").host(listener, || Ok(())));
        TcpStream::connect(address[0]).unwrap().write_all(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n").unwrap();
        let error = meeting(1, 2, "wrong").visit(&address, false).err().unwrap();
        assert!(format!("{error:#}").contains("does not take this TENSORFOLD_RANK_SECRET"), "{error:#}");
        let guest = meeting(1, 2, "right").visit(&address, false).unwrap();
        assert!(host.join().unwrap().unwrap().leads() && !guest.leads());
    });
}

#[test]
fn ranks_that_count_differently_both_say_so() {
    let listener = listener();
    let address = [listener.local_addr().unwrap()];
    let errors = std::thread::scope(|scope| {
        let host = scope.spawn(|| meeting(0, 2, "").host(listener, || Ok(())));
        [meeting(1, 4, "").visit(&address, false), host.join().unwrap()].map(|met| format!("{:#}", met.err().unwrap()))
    });
    assert!(errors.iter().all(|error| error.contains("the ranks differ in --tp")), "{errors:?}");
}
