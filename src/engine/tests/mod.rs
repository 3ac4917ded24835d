//! The engine over a scripted model, whose replies depend on every token that a row can see.

mod cache;
mod disk;
mod priority;
mod rig;
mod simulation;
mod steering;

use proptest::prelude::*;

use super::*;
use crate::backend::check::Probe;
use crate::backend::cpu::Cpu;
use crate::backend::{Backend, Precision};
use crate::checkpoint::{Float, Format};
use crate::draft::{Costs, Desk, Drafter, ModelDrafter};
use crate::program::Capacity;
use crate::sampling::{Constraint, Flow, Penalties, Sampling, mix};
use crate::testing::{Scripted, scripted_engine, seeded};

const VOCABULARY: usize = 16;
const CONTEXT: usize = 200;

fn hash(history: &[u32]) -> u64 {
    history.iter().fold(1, |hash, &token| mix(hash ^ u64::from(token)))
}

/// Mostly repeats itself, so that copies land.
fn target(history: &[u32]) -> u32 {
    match history.len().checked_sub(7) {
        Some(earlier) if !hash(history).is_multiple_of(8) => history[earlier],
        _ => (hash(history) >> 8) as u32 % VOCABULARY as u32,
    }
}

/// Often has the target's token as its second choice, so that side branches land.
fn smaller(history: &[u32]) -> u32 {
    target(history) ^ [0, 0, 0, 1, 1, 2][(hash(history) >> 20) as usize % 6]
}

struct EndsAt(Option<u32>);

impl Constraint for EndsAt {
    fn advance(&mut self, token: u32) -> Flow {
        if self.0 == Some(token) { Flow::Finished } else { Flow::Continue }
    }
}

fn request(prompt: &[u32], max_tokens: usize, end: Option<u32>, draft: bool) -> Request {
    Request {
        images: Vec::new(),
        prompt: prompt.to_vec(),
        turns: Turns::default(),
        cache: true,
        max_tokens,
        sampling: Sampling::GREEDY,
        draft,
        constraint: Box::new(EndsAt(end)),
        penalties: Penalties::default(),
        scoring: None,
        priority: Priority::Foreground,
    }
}

fn serial(prompt: &[u32], max_tokens: usize, end: Option<u32>) -> (Vec<u32>, Finish) {
    let mut tokens = prompt.to_vec();
    while tokens.len() < CONTEXT.min(prompt.len() + max_tokens) {
        tokens.push(target(&tokens));
        if tokens.last().copied() == end {
            return (tokens.split_off(prompt.len()), Finish::Stop);
        }
    }
    (tokens.split_off(prompt.len()), Finish::Length)
}

fn collect(mut events: Events) -> (Vec<u32>, Event) {
    let mut reply = Vec::new();
    loop {
        match events.blocking_recv().expect("a last event") {
            Event::Tokens { tokens, .. } => reply.extend(tokens),
            last => return (reply, last),
        }
    }
}

fn capacity(rows: usize, pages: usize) -> Capacity {
    Capacity { rows, outputs: rows.min(24), slots: CONTEXT, pages, sequences: 4, poisoned: false }
}

fn scheduler(capacity: Capacity, drafter: Option<Capacity>) -> Scheduler {
    let drafter = drafter.map(|capacity| -> Box<dyn Drafter> {
        let costs = Costs::new(vec![(1, 0.01), (64, 0.02)]);
        Box::new(ModelDrafter::new(Desk::new(Box::new(Scripted::new(capacity, smaller)), costs), VOCABULARY))
    });
    let drafting = Drafting::new(Costs::new(vec![(1, 100.0), (32, 120.0)]), drafter);
    let model = Scripted::new(capacity, target).with_vocabulary(VOCABULARY).with_recurrent_state();
    forgetful(Box::new(model), Some(drafting), SharedStatus::default())
}

/// With no prefix cache.
fn forgetful(runner: Box<dyn Runner>, drafting: Option<Drafting>, status: SharedStatus) -> Scheduler {
    Scheduler::new(runner, drafting, Policy::default(), status).unwrap()
}

fn enqueue(scheduler: &mut Scheduler, request: Request) -> Events {
    let (sender, events) = unbounded_channel();
    scheduler.enqueue(Lane::new(request, Limits { context: CONTEXT, vocabulary: VOCABULARY }, sender));
    events
}

fn finish(scheduler: &mut Scheduler) {
    for _ in 0..20_000 {
        scheduler.round().unwrap();
        if scheduler.is_idle() {
            return;
        }
    }
    panic!("the scheduler is stuck");
}

#[derive(Clone, Debug)]
struct Client {
    prompt: Vec<u32>,
    max_tokens: usize,
    end: Option<u32>,
    draft: bool,
    /// Rounds until the next client arrives.
    gap: usize,
    /// Whether it has hung up by then.
    cancels: bool,
}

fn client() -> impl Strategy<Value = Client> {
    let token = 0..VOCABULARY as u32;
    let prompt = prop::collection::vec(token.clone(), 1..CONTEXT);
    let end = prop::option::weighted(0.3, token);
    (prompt, 1..250usize, end, prop::bool::weighted(0.8), 0..12usize, prop::bool::weighted(0.15)).prop_map(
        |(prompt, max_tokens, end, draft, gap, cancels)| Client { prompt, max_tokens, end, draft, gap, cancels },
    )
}

proptest! {
    #![proptest_config(seeded(150))]

    /// With as few as four pages, one full context, lanes queue and pause all the time.
    #[test]
    fn every_reply_is_its_serial_one_and_no_page_leaks(
        clients in prop::collection::vec(client(), 1..8),
        rows in 1..70usize,
        pages in 4..14usize,
        drafter in prop::option::weighted(0.7, (1..70usize, 1..12usize)),
    ) {
        let mut scheduler = scheduler(capacity(rows, pages), drafter.map(|(rows, pages)| capacity(rows, pages)));
        let mut listening = Vec::new();
        for client in &clients {
            let events = enqueue(&mut scheduler, request(&client.prompt, client.max_tokens, client.end, client.draft));
            (0..client.gap).for_each(|_| scheduler.round().unwrap());
            if !client.cancels {
                listening.push((client, events));
            }
        }
        finish(&mut scheduler);
        prop_assert_eq!(scheduler.memory.cache.pool.free(), pages);
        for (client, events) in listening {
            let (reply, Event::Done(summary)) = collect(events) else { panic!("the request failed") };
            let Counts { rounds, drafted, accepted } = summary.counts;
            prop_assert!(accepted <= drafted && (client.draft || drafted == 0));
            // Only a reply's last token can be both a round's draw and an accepted draft.
            prop_assert!(rounds + accepted - reply.len() as u64 <= 1);
            prop_assert_eq!((reply, summary.finish), serial(&client.prompt, client.max_tokens, client.end));
        }
    }
}

#[test]
fn each_source_of_drafts_saves_rounds() {
    let rounds = |drafter: Option<Capacity>, draft: bool| {
        let mut scheduler = scheduler(capacity(64, 8), drafter);
        let events = enqueue(&mut scheduler, request(&[1, 2, 3], 190, None, draft));
        finish(&mut scheduler);
        let (_, Event::Done(summary)) = collect(events) else { panic!("the request failed") };
        summary.counts.rounds
    };
    let (plain, copied, both) = (rounds(None, false), rounds(None, true), rounds(Some(capacity(64, 8)), true));
    assert_eq!(plain, 190);
    assert!(copied < 150 && both < copied, "{copied} rounds with copies, {both} with a drafter too");
}

/// A random model's draws are nearly all noise, so only a drafter that shares that noise can guess them.
#[test]
fn a_drafter_ranks_with_the_target_s_noise() {
    let (cpu, probe) = (Cpu::new(1, Precision::Auto).unwrap(), Probe::small(Format::Dense(Float::Bf16)));
    let program = probe.program().compile(&probe.weights()).unwrap();
    let runner = || cpu.load(&program, &probe.weights(), capacity(64, 8)).unwrap();
    let drafter = ModelDrafter::new(Desk::new(runner(), Costs::new(vec![(1, 0.01), (64, 0.02)])), probe.vocabulary);
    let drafting = Drafting::new(Costs::new(vec![(1, 100.0), (32, 120.0)]), Some(Box::new(drafter)));
    let mut scheduler = forgetful(runner(), Some(drafting), SharedStatus::default());
    let sampling = Sampling { temperature: 1.0, top_p: 0.95, seed: 5, ..Sampling::GREEDY };
    let [serial, drafted] = [false, true]
        .map(|draft| enqueue(&mut scheduler, Request { sampling, ..request(&[1, 2, 3], 60, None, draft) }));
    finish(&mut scheduler);
    let (reply, Event::Done(summary)) = collect(drafted) else { panic!("the request failed") };
    assert_eq!(reply, collect(serial).0);
    assert!(summary.counts.accepted >= 30, "{:?}", summary.counts);
}

/// The drafter shares little but the noise, so some drafts land, some on side branches, and others miss.
#[test]
fn a_hybrid_s_concurrent_drafted_replies_are_its_serial_ones() {
    let (cpu, probe) = (Cpu::new(1, Precision::Auto).unwrap(), Probe::hybrid(Format::Dense(Float::Bf16)));
    let runner = |probe: Probe| {
        cpu.load(&probe.program().compile(&probe.weights()).unwrap(), &probe.weights(), capacity(32, 9)).unwrap()
    };
    let costs = Costs::new(vec![(1, 0.01), (64, 0.02)]);
    let drafter = ModelDrafter::new(Desk::new(runner(Probe { hybrid: None, ..probe }), costs), probe.vocabulary);
    let drafting = Drafting::new(Costs::new(vec![(1, 100.0), (32, 120.0)]), Some(Box::new(drafter)));
    let mut scheduler = forgetful(runner(probe), Some(drafting), SharedStatus::default());
    let ask = |seed: u64, draft: bool| Request {
        sampling: Sampling { temperature: 2.0, seed, ..Sampling::GREEDY },
        ..request(&vec![7; 1 + 20 * seed as usize], 100, None, draft)
    };
    let together: Vec<Events> = (0..5).map(|seed| enqueue(&mut scheduler, ask(seed, true))).collect();
    finish(&mut scheduler);
    for (seed, events) in (0..).zip(together) {
        let alone = enqueue(&mut scheduler, ask(seed, false));
        finish(&mut scheduler);
        let (reply, Event::Done(summary)) = collect(events) else { panic!("the request failed") };
        assert_eq!(reply, collect(alone).0);
        assert!((10..summary.counts.drafted).contains(&summary.counts.accepted), "{:?}", summary.counts);
    }
}

#[test]
fn a_short_prompt_passes_a_long_one_and_a_stream_keeps_moving() {
    let mut scheduler = scheduler(capacity(16, 12), None);
    let stream = enqueue(&mut scheduler, request(&[1], 100, None, false));
    let long = enqueue(&mut scheduler, request(&[2; 190], 1, None, false));
    let short = enqueue(&mut scheduler, request(&[3; 5], 1, None, false));
    (0..3).for_each(|_| scheduler.round().unwrap());
    assert_eq!([stream.len(), long.len(), short.len()], [3, 0, 2]);
}

#[test]
fn a_cancelled_request_stops_at_the_next_round() {
    let mut scheduler = scheduler(capacity(16, 4), None);
    let running = enqueue(&mut scheduler, request(&[2; 190], 5, None, true));
    let queued = enqueue(&mut scheduler, request(&[2; 190], 5, None, true));
    scheduler.round().unwrap();
    drop((running, queued));
    scheduler.round().unwrap();
    assert!(scheduler.is_idle());
    assert_eq!(scheduler.memory.cache.pool.free(), 4);
}

#[test]
fn requests_that_cannot_run_are_refused() {
    let engine = scripted_engine(8, VOCABULARY, target);
    let refusal = |prompt: &[u32]| engine.submit(request(prompt, 1, None, true)).err();
    assert_eq!(refusal(&[]), Some(Refusal::EmptyPrompt));
    assert_eq!(refusal(&[0; 8]), Some(Refusal::TooLong { prompt: 8, context: 8 }));
    assert_eq!(refusal(&[0, 16]), Some(Refusal::UnknownToken { token: 16, vocabulary: 16 }));
    assert_eq!(refusal(&[0; 7]), None);
}

#[test]
fn logits_that_are_not_finite_fail_that_request_alone() {
    let script =
        |history: &[u32]| if history[0] == 9 && history.len() == 4 { Scripted::NOT_FINITE } else { target(history) };
    let engine = scripted_engine(CONTEXT, VOCABULARY, script);
    let [bad, good] = [9, 1].map(|first| engine.submit(request(&[first], 50, None, true)).unwrap());
    let (reply, last) = collect(bad);
    assert!(reply.len() == 3 && matches!(last, Event::Failed(why) if why.contains("not finite")));
    assert_eq!(collect(good).0, serial(&[1], 50, None).0);
    let status = engine.status();
    assert_eq!((status.requests, status.prompt_tokens, status.completion_tokens, status.running), (2, 2, 53, 0));
}

#[test]
fn a_lost_device_or_a_panic_fails_every_request_with_its_reason() {
    let lost: fn(&[u32]) -> u32 = |_| Scripted::DEVICE_LOST;
    for (script, reason) in [(lost, "the device is lost"), (|_| panic!("on purpose"), "a round panicked")] {
        let engine = scripted_engine(CONTEXT, VOCABULARY, script);
        let (_, last) = collect(engine.submit(request(&[1], 5, None, true)).unwrap());
        assert_eq!(last, Event::Failed(reason.into()));
        assert_eq!(engine.submit(request(&[1], 5, None, true)).err(), Some(Refusal::Stopped(reason.into())));
    }
}
