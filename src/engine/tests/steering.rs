//! Masks, penalties and log probabilities, which drafts, company and pauses must not change.

use std::path::Path;

use super::*;
use crate::checkpoint::Checkpoint;
use crate::models::Family;
use crate::program::{Batch, Node, Outcome, Output};
use crate::sampling::{self, Logprobs, Mask, Scoring, Steering, Tally};

/// Arbitrary rules that depend on the whole reply. It panics if the engine breaks the terms of [`Constraint`].
#[derive(Clone)]
struct Grammar {
    /// A seed, and then the reply.
    taken: Vec<u32>,
    /// Whether it ever finishes, fails or allows nothing.
    ends: bool,
}

impl Grammar {
    fn new(seed: u32, ends: bool) -> Self {
        Self { taken: vec![seed], ends }
    }

    fn flow(&self) -> Flow {
        match (hash(&self.taken) >> 50) % 300 {
            0 | 1 if self.ends && self.taken.len() > 1 => Flow::Finished,
            2 if self.ends && self.taken.len() > 1 => Flow::Failed("too complex".into()),
            _ => Flow::Continue,
        }
    }

    fn only(&self) -> Option<u32> {
        (self.taken.len() % 11 < 4).then(|| (hash(&self.taken) % VOCABULARY as u64) as u32)
    }
}

impl Constraint for Grammar {
    fn advance(&mut self, token: u32) -> Flow {
        assert!(self.mask().is_none_or(|mask| mask.allows(token)));
        self.taken.push(token);
        self.flow()
    }

    fn restricts(&self) -> bool {
        true
    }

    fn roll_back(&mut self, tokens: usize) {
        self.taken.truncate(self.taken.len() - tokens);
    }

    fn mask(&mut self) -> Option<Mask> {
        assert_eq!(self.flow(), Flow::Continue);
        let random = mix(hash(&self.taken));
        match (self.only(), random % 300) {
            (Some(token), _) => Some(Mask::only(token)),
            (None, 0) if self.ends => Some(Mask::only(1000)),
            (None, ..150) => Some(Mask::from_words(&[(random >> 16 | random >> 32) as u32 | 1])),
            (None, _) => None,
        }
    }

    /// The run of single choices, and then a guess that may be forbidden or no token at all.
    fn forced(&mut self) -> Vec<u32> {
        let mut ahead = self.clone();
        while let Some(token) = ahead.only() {
            ahead.taken.push(token);
        }
        let guess = hash(&ahead.taken) as u32 % 100;
        ahead.taken.drain(self.taken.len()..).chain((guess < 24).then_some(guess)).collect()
    }
}

/// A reply's text, in which equal floats have equal bits.
fn describe(tokens: &[u32], logprobs: &[Logprobs], end: Result<Finish, String>) -> String {
    format!("{tokens:?} {end:?} {logprobs:?}")
}

fn read(mut events: Events) -> (String, Counts) {
    let (mut reply, mut scores) = (Vec::new(), Vec::new());
    loop {
        match events.blocking_recv().expect("a last event") {
            Event::Tokens { tokens, logprobs, .. } => {
                reply.extend(tokens);
                scores.extend(logprobs);
            }
            Event::Done(summary) => return (describe(&reply, &scores, Ok(summary.finish)), summary.counts),
            Event::Failed(why) => return (describe(&reply, &scores, Err(why)), Counts::default()),
        }
    }
}

/// The reply by the definitions alone: no engine, and a tally counted afresh for each token.
fn by_definition(request: Request, mut logits: impl FnMut(&[u32]) -> Vec<f32>) -> String {
    let Request { prompt, max_tokens, sampling, mut constraint, penalties, scoring, .. } = request;
    let (mut tokens, mut scores) = (prompt.clone(), Vec::new());
    let end = loop {
        let (logits, mask) = (logits(&tokens), constraint.mask());
        if mask.as_ref().is_some_and(|mask| (0..logits.len() as u32).all(|token| !mask.allows(token))) {
            break Err("the request's grammar allows no token here".into());
        }
        let mut tally = Tally::new(&penalties, &prompt);
        tally.iter_mut().for_each(|tally| tokens[prompt.len()..].iter().for_each(|&token| tally.record(token)));
        let steering = Steering { mask, tally: tally.map(Arc::new), ..Steering::default() };
        let token = sampling::draw(&steering.apply(&logits), &sampling, tokens.len() as u32).unwrap();
        let flow = constraint.advance(token);
        if let Flow::Failed(why) = flow {
            break Err(why);
        }
        tokens.push(token);
        scores.extend(scoring.iter().map(|scoring| sampling::score(&logits, scoring, token).unwrap()));
        if flow == Flow::Finished {
            break Ok(Finish::Stop);
        }
        if tokens.len() >= CONTEXT.min(prompt.len() + max_tokens) {
            break Ok(Finish::Length);
        }
    };
    describe(&tokens[prompt.len()..], &scores, end)
}

fn scripted_logits(history: &[u32]) -> Vec<f32> {
    Scripted::logits(history, target(history), VOCABULARY)
}

#[derive(Clone, Debug)]
struct Steered {
    client: Client,
    grammar: Option<u32>,
    penalties: Penalties,
    scoring: Option<Scoring>,
    priority: Priority,
}

impl Steered {
    fn request(&self) -> Request {
        let Self { client, grammar, penalties, scoring, priority } = self.clone();
        let plain = request(&client.prompt, client.max_tokens, client.end, client.draft);
        let constraint = grammar.map_or(plain.constraint, |seed| Box::new(Grammar::new(seed, true)));
        Request { constraint, penalties, scoring, priority, ..plain }
    }
}

fn steered() -> impl Strategy<Value = Steered> {
    use prop::collection::vec;
    use prop::option::of;
    let token = || 0..VOCABULARY as u32;
    let penalties = (-2f32..2.0, -0.5f32..2.0, prop_oneof![Just(1.0), 0.2f32..2.0], vec((token(), -6f32..6.0), 0..4))
        .prop_map(|(presence, frequency, repetition, bias)| Penalties { presence, frequency, repetition, bias });
    let scoring = (0..4usize, vec(token(), 0..3)).prop_map(|(top, tokens)| Scoring { top, tokens });
    let priority = prop_oneof![Just(Priority::Foreground), Just(Priority::Background)];
    (client(), of(any::<u32>()), of(penalties), of(scoring), priority).prop_map(
        |(client, grammar, penalties, scoring, priority)| Steered {
            client,
            grammar,
            penalties: penalties.unwrap_or_default(),
            scoring,
            priority,
        },
    )
}

proptest! {
    #![proptest_config(seeded(120))]

    #[test]
    fn every_steered_reply_and_its_logprobs_are_the_serial_ones(
        clients in prop::collection::vec(steered(), 1..8),
        rows in 1..70usize,
        pages in 4..14usize,
        drafter in prop::option::weighted(0.7, (1..70usize, 1..12usize)),
    ) {
        let mut scheduler = scheduler(capacity(rows, pages), drafter.map(|(rows, pages)| capacity(rows, pages)));
        let mut listening = Vec::new();
        for steered in &clients {
            let events = enqueue(&mut scheduler, steered.request());
            (0..steered.client.gap).for_each(|_| scheduler.round().unwrap());
            listening.extend((!steered.client.cancels).then_some((steered, events)));
        }
        finish(&mut scheduler);
        prop_assert_eq!(scheduler.memory.cache.pool.free(), pages);
        for (steered, events) in listening {
            let (reply, counts) = read(events);
            prop_assert!(steered.client.draft || counts.drafted == 0);
            prop_assert_eq!(reply, by_definition(steered.request(), scripted_logits));
        }
    }
}

/// Sampled, with the model as its own drafter, and with two lanes, so that the third request pauses the first.
#[test]
fn a_checkpoint_s_steered_replies_are_those_of_its_logits() {
    let checkpoint = Checkpoint::open(Path::new("tests/fixtures/llama")).unwrap();
    let (cpu, weights) = (Cpu::new(1, Precision::Auto).unwrap(), checkpoint.weights().unwrap());
    let model = Family::of(&checkpoint.config).unwrap().build(&checkpoint.config).unwrap();
    let program = model.program.compile(&weights).unwrap();
    let runner = || cpu.load(&program, &weights, Capacity { sequences: 2, ..capacity(32, 8) }).unwrap();
    let ask = |seed: u32| Request {
        sampling: Sampling { temperature: 0.9, top_p: 0.95, seed: seed.into(), ..Sampling::GREEDY },
        constraint: Box::new(Grammar::new(100 + seed, false)),
        penalties: Penalties { presence: 0.4, frequency: 0.3, repetition: 1.2, bias: vec![(3, 2.0), (4, -100.0)] },
        scoring: Some(Scoring { top: 3, tokens: vec![4, 258] }),
        priority: if seed == 0 { Priority::Background } else { Priority::Foreground },
        ..request(&vec![7; 50 - 5 * seed as usize], 40, None, true)
    };

    let drafter = ModelDrafter::new(Desk::new(runner(), Costs::new(vec![(1, 0.01), (64, 0.02)])), program.vocabulary());
    let drafting = Drafting::new(Costs::new(vec![(1, 100.0), (32, 160.0)]), Some(Box::new(drafter)));
    let status = SharedStatus::default();
    let mut scheduler = forgetful(runner(), Some(drafting), status.clone());
    let together = [0, 1, 2].map(|seed| {
        let (sender, events) = unbounded_channel();
        scheduler.enqueue(Lane::new(ask(seed), Limits { context: CONTEXT, vocabulary: program.vocabulary() }, sender));
        (0..2).for_each(|_| scheduler.round().unwrap());
        events
    });
    finish(&mut scheduler);
    assert!(status.lock().pauses > 0);

    let mut alone = runner();
    for (seed, events) in (0..).zip(together) {
        let mut stored = 0;
        let logits = |tokens: &[u32]| {
            let rows = (std::mem::replace(&mut stored, tokens.len())..tokens.len()).map(|at| {
                let mut batch = Batch::default();
                batch.push(&[0, 1], at, &[Node { token: tokens[at], parent: None, output: Some(Output::Logits) }], 0);
                alone.run(&batch).unwrap().remove(0)
            });
            let Some(Outcome::Logits(logits)) = rows.collect::<Vec<_>>().pop() else { panic!("no logits came back") };
            logits
        };
        let (reply, counts) = read(events);
        assert_eq!(reply, by_definition(ask(seed), logits));
        assert!((12..counts.drafted).contains(&counts.accepted), "{counts:?}");
    }
}

/// Allows only `text`, and says so in advance if it `forces`.
struct Spells {
    text: Vec<u32>,
    at: usize,
    forces: bool,
}

impl Constraint for Spells {
    fn advance(&mut self, _: u32) -> Flow {
        self.at += 1;
        if self.at == self.text.len() { Flow::Finished } else { Flow::Continue }
    }

    fn restricts(&self) -> bool {
        true
    }

    fn roll_back(&mut self, tokens: usize) {
        self.at -= tokens;
    }

    fn mask(&mut self) -> Option<Mask> {
        Some(Mask::only(self.text[self.at]))
    }

    fn forced(&mut self) -> Vec<u32> {
        if self.forces { self.text[self.at..].to_vec() } else { Vec::new() }
    }
}

fn spell(mut scheduler: Scheduler, prompt: &[u32], forces: bool, draft: bool) -> Counts {
    let text: Vec<u32> = (0..12).collect();
    let constraint = Box::new(Spells { text: text.clone(), at: 0, forces });
    let events = enqueue(&mut scheduler, Request { constraint, ..request(prompt, 50, None, draft) });
    finish(&mut scheduler);
    let (reply, counts) = read(events);
    assert_eq!(reply, describe(&text, &[], Ok(Finish::Stop)));
    counts
}

#[test]
fn forced_text_takes_one_round_unless_drafts_are_off() {
    let model = Scripted::new(capacity(64, 8), target).with_vocabulary(VOCABULARY);
    let without_sources = forgetful(Box::new(model), None, SharedStatus::default());
    for scheduler in [without_sources, scheduler(capacity(64, 8), None)] {
        assert_eq!(spell(scheduler, &[15], true, true), Counts { rounds: 1, drafted: 11, accepted: 11 });
    }
    let plain = spell(scheduler(capacity(64, 8), None), &[15], true, false);
    assert_eq!(plain, Counts { rounds: 12, drafted: 0, accepted: 0 });
}

#[test]
fn a_copy_takes_rows_only_as_far_as_the_mask_allows_it() {
    let counts = spell(scheduler(capacity(64, 8), None), &[0, 1, 2, 3, 4, 15, 15, 15, 14], false, true);
    assert_eq!(counts, Counts { rounds: 9, drafted: 3, accepted: 3 });
}

#[test]
fn a_constraint_that_panics_or_allows_nothing_fails_its_own_request() {
    let engine = scripted_engine(CONTEXT, VOCABULARY, target);
    let spelling = |text: Vec<u32>| {
        let constraint = Box::new(Spells { text, at: 0, forces: true });
        engine.submit(Request { constraint, ..request(&[1], 50, None, true) }).unwrap()
    };
    let good = engine.submit(request(&[1], 50, None, true)).unwrap();
    let (panics, stuck) = (spelling(Vec::new()), spelling(vec![3, 4, VOCABULARY as u32]));
    assert!(matches!(collect(panics), (reply, Event::Failed(why)) if reply.is_empty() && why.contains("panicked")));
    assert!(matches!(collect(stuck), (reply, Event::Failed(why)) if reply == [3, 4] && why.contains("no token")));
    assert_eq!(collect(good).0, serial(&[1], 50, None).0);
    assert_eq!(engine.status().fault, None);
}

#[test]
fn penalties_and_scores_that_cannot_be_honoured_are_refused() {
    let engine = scripted_engine(8, VOCABULARY, target);
    let refusal = |penalties: Penalties, top: usize, tokens: Vec<u32>| {
        engine
            .submit(Request { penalties, scoring: Some(Scoring { top, tokens }), ..request(&[1], 1, None, true) })
            .err()
    };
    let (neutral, unknown) = (Penalties::default, Some(Refusal::UnknownToken { token: 16, vocabulary: 16 }));
    assert_eq!(refusal(Penalties { bias: vec![(16, 1.0)], ..neutral() }, 0, vec![]), unknown);
    assert_eq!(refusal(neutral(), 0, vec![16]), unknown);
    assert_eq!(refusal(Penalties { repetition: 0.0, ..neutral() }, 0, vec![]), Some(Refusal::BadPenalty));
    assert_eq!(refusal(Penalties { bias: vec![(1, f32::NAN)], ..neutral() }, 0, vec![]), Some(Refusal::BadPenalty));
    assert_eq!(refusal(neutral(), 21, vec![]), Some(Refusal::TooManyScores));
    assert_eq!(refusal(neutral(), 0, vec![0; 33]), Some(Refusal::TooManyScores));
    assert_eq!(refusal(Penalties { bias: vec![(15, -100.0)], ..neutral() }, 20, vec![15; 32]), None);
}
