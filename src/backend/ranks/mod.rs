//! The processes that share one model, and what passes between them on the host. docs/ranks.md has the whole picture.
//!
//! Rank 0 has a link to each of the others. It alone has an engine, whose calls it [mirrors](Mirror) on their runners.

mod link;
mod meeting;
mod mirror;
#[cfg(test)]
pub mod tests;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::link::{Frame, Link};
pub use self::meeting::Meeting;
pub use self::mirror::{Mirror, follow};
use super::Backend;
use super::check::Probe;
use crate::checkpoint::{Float, Format};
use crate::program::Rank;

/// One rank's handle on all of them. Every rank must make the same calls in the same order.
#[derive(Clone, Default)]
pub struct Team {
    rank: Rank,
    /// To each other rank in order, or to rank 0 alone.
    links: Arc<[Link]>,
    fate: Arc<Fate>,
}

#[derive(Default)]
struct Fate {
    ending: OnceLock<Ending>,
    is_stop_wanted: AtomicBool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Rank 0 has stopped in good order.
    Dismissed,
    Failed(String),
}

impl Team {
    pub fn rank(&self) -> Rank {
        self.rank
    }

    pub fn leads(&self) -> bool {
        self.rank.index == 0
    }

    /// Once it is set, every call that needs another rank fails.
    pub fn ending(&self) -> Option<&Ending> {
        self.fate.ending.get()
    }

    /// Fails once the team has ended.
    pub fn soundness(&self) -> Result<()> {
        self.ending().map_or(Ok(()), |_| Err(self.loss()))
    }

    /// Tells every rank, unless the team has ended already.
    pub fn end(&self, ending: Ending) {
        let ending = self.fate.ending.get_or_init(|| ending);
        self.links.iter().for_each(|link| link.close(ending));
    }

    /// For an error that may leave other ranks waiting for this one.
    pub fn fail(&self, error: &anyhow::Error) {
        if !self.rank.is_alone() {
            self.end(Ending::Failed(format!("rank {} failed: {error:#}", self.rank.index)));
        }
    }

    /// Asks rank 0 to stop as it would on a signal of its own.
    pub fn ask_to_stop(&self) {
        self.links.iter().for_each(|link| _ = link.send(Frame::Stop, &[]));
    }

    pub fn is_stop_wanted(&self) -> bool {
        self.fate.is_stop_wanted.load(SeqCst)
    }

    /// Every rank's bytes, in order. They may differ in length.
    pub fn gather(&self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let Some(parts) = self.collect(own)? else {
            let part = |index: usize| if index == self.rank.index { Ok(own.to_vec()) } else { self.receive(0) };
            return (0..self.rank.count).map(part).collect();
        };
        for link in 0..self.links.len() {
            let mut others = parts.iter().enumerate().filter(|&(index, _)| index != link + 1);
            others.try_for_each(|(_, part)| self.send(link, part))?;
        }
        Ok(parts)
    }

    /// The same for values. If any rank has an error instead, every rank fails with the first.
    pub fn poll<T: Serialize + DeserializeOwned>(&self, own: Result<T>) -> Result<Vec<T>> {
        if self.rank.is_alone() {
            return Ok(vec![own?]);
        }
        let parts = self.gather(&postcard::to_stdvec(&own.map_err(|error| format!("{error:#}")))?)?;
        let values = parts.iter().enumerate().map(|(index, part)| {
            postcard::from_bytes::<Result<T, String>>(part)?.map_err(|error| anyhow!("on rank {index}, {error}"))
        });
        values.collect()
    }

    /// `own`, if every rank has had success.
    pub fn together<T>(&self, own: Result<T>) -> Result<T> {
        self.poll(own.as_ref().map(drop).map_err(|error| anyhow!("{error:#}")))?;
        own
    }

    /// Fails, naming the first difference, unless all ranks have the same for each subject.
    pub fn agree(&self, subjects: &[(&str, String)]) -> Result<()> {
        let all = self.poll(Ok(Vec::from_iter(subjects.iter().map(|(_, own)| own.clone()))))?;
        for (index, theirs) in all.iter().enumerate() {
            let mut pairs = subjects.iter().zip(all[0].iter().zip(theirs));
            if let Some(((subject, _), (first, other))) = pairs.find(|(_, (first, other))| first != other) {
                bail!("the ranks differ in {subject}: rank 0 has {first}, and rank {index} has {other}");
            }
        }
        Ok(())
    }

    /// Rank 0 gets every rank's bytes, and the others nothing.
    fn collect(&self, own: &[u8]) -> Result<Option<Vec<Vec<u8>>>> {
        if !self.leads() {
            return self.send(0, own).map(|()| None);
        }
        let others = (0..self.links.len()).map(|link| self.receive(link));
        std::iter::once(Ok(own.to_vec())).chain(others).collect::<Result<_>>().map(Some)
    }

    fn send(&self, link: usize, bytes: &[u8]) -> Result<()> {
        self.soundness()?;
        // The link's reader learns why, and the next call here fails.
        _ = self.links[link].send(Frame::Data, bytes);
        Ok(())
    }

    fn receive(&self, link: usize) -> Result<Vec<u8>> {
        self.links[link].receive().ok_or_else(|| self.loss())
    }

    fn loss(&self) -> anyhow::Error {
        match self.ending() {
            Some(Ending::Failed(reason)) => anyhow!("{reason}"),
            _ => anyhow!("rank 0 has stopped"),
        }
    }
}

/// Makes a backend one of the `team`, and checks that the ranks together give a small model's bits.
pub fn join(backend: &mut dyn Backend, team: &Team) -> Result<()> {
    team.together(backend.join(team))?;
    let count = team.rank.count;
    let small = Probe::small(Format::Dense(Float::Bf16));
    let probe = Probe { inner: 128 * count, heads: count, kv_heads: 1, experts: Some([2 * count, 2]), ..small };
    let check = || probe.load(backend, 12, 16)?.shared(backend, team.rank)?.check_chunks(&[1, 2, 9]);
    check().context("the ranks failed their self-check").inspect_err(|error| team.fail(error))
}
