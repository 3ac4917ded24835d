//! A tiny checkpoint behind the server, on any backend. Costs are given, so no clock decides what is drafted.

use super::compiled::Compiled;
use super::drafts::Prepared;
use super::fetch::{self, Described};
use crate::backend::Backend;
use crate::backend::ranks::{self, Mirror, Team};
use crate::chat::Chat;
use crate::draft::{Bounds, Costs, Desk, Drafting};
use crate::engine::{Engine, Keeping, Limits, Policy};
use crate::program::Runner;
use crate::server::{self, Served};
use crate::testing::http::Listening;

const CONTEXT: usize = 128;

/// What drafts, beside context copies.
#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    Nothing,
    OwnHead,
    Fixture(&'a str),
}

pub fn serve(backend: &dyn Backend, name: &str, source: Source, bounds: Bounds) -> Listening {
    lead(backend, &Team::default(), name, source, bounds)
}

struct Share {
    described: Described,
    target: Compiled,
    runner: Box<dyn Runner>,
    drafter: Option<(Prepared, Box<dyn Runner>)>,
}

fn load(backend: &dyn Backend, team: &Team, name: &str, source: Source) -> Share {
    let describe = |name: &str| fetch::describe(&format!("tests/fixtures/{name}")).unwrap();
    let described = describe(name);
    let prepared = match source {
        Source::Nothing => None,
        Source::OwnHead => Some(Prepared::own_head(backend, &described, Some(4)).unwrap().unwrap()),
        Source::Fixture(name) => {
            Some(Prepared::new(&described, describe(name), |it| Compiled::fetch(backend, it, Some(4))).unwrap())
        }
    };
    let target = Compiled::fetch(backend, &described, None).unwrap();
    let (target, prepared) = Prepared::shares(&target, prepared.as_ref(), backend, team.rank()).unwrap();
    let runner = target.load(backend, target.capacity(backend, CONTEXT, 12, 8)).unwrap();
    let drafter = prepared.map(|prepared| (prepared.clone(), prepared.load(backend, runner.as_ref()).unwrap()));
    Share { described, target, runner, drafter }
}

/// As any rank but the first, until it is dismissed.
pub fn follow(backend: &dyn Backend, team: &Team, name: &str, source: Source) {
    let Share { runner, drafter, .. } = load(backend, team, name, source);
    ranks::follow(team, &mut Vec::from_iter([runner].into_iter().chain(drafter.map(|it| it.1)))).unwrap();
}

pub fn lead(backend: &dyn Backend, team: &Team, name: &str, source: Source, bounds: Bounds) -> Listening {
    let Share { described, target, runner, drafter } = load(backend, team, name, source);
    let limits = Limits { context: CONTEXT, vocabulary: target.program.vocabulary() };
    let runner = Mirror::of(runner, 0, team);
    // In the proportions of a large model on a GPU.
    let costs = |least: f64| Costs::new(vec![(1, least), (64, 2.0 * least)]).fixed();
    let drafter = drafter.map(|(prepared, runner)| {
        let desk = Desk::new(prepared.mirrored(runner, team), costs(1e3));
        prepared.start(desk, limits.vocabulary, bounds).unwrap()
    });
    let needs_snapshots = target.program.needs_snapshots();
    let policy = Policy {
        keeping: Keeping { needs_snapshots, most_bytes: usize::MAX, ..Keeping::default() },
        ..Policy::default()
    };
    let engine = Engine::start(runner, Some(Drafting::new(costs(1e4), drafter)), None, limits, policy).unwrap();
    let served = Served::new(engine, Chat::load(&described.checkpoint.dir, &[]).unwrap(), name.into(), "".into());
    Listening::start(|listener| server::serve(listener, served, std::future::pending()))
}
