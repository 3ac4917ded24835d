//! Which lanes run. Under pressure, kept prefixes go first, then the youngest lanes are paused, and the rest queue.

use anyhow::Result;

use super::Scheduler;
use crate::engine::Priority;
use crate::engine::cache::{Hit, common_prefix};
use crate::engine::lane::Lane;
use crate::program::{PAGE_SLOTS, PageId};

impl Scheduler {
    /// A cancelled lane's work is kept, so that a client which tries again starts further on.
    pub(super) fn drop_cancelled(&mut self) -> Result<()> {
        let before = self.running.len() + self.waiting.len();
        self.waiting.retain(|lane| !lane.is_cancelled());
        for mut lane in self.running.extract_if(.., |lane| lane.is_cancelled()).collect::<Vec<_>>() {
            self.memory.retire(&mut lane)?;
            self.memory.save(&lane);
        }
        let (mut status, gone) = (self.status.lock(), (before - self.running.len() - self.waiting.len()) as u64);
        status.requests += gone;
        status.cancellations += gone;
        Ok(())
    }

    /// The oldest request always goes on in the end, however many foreground ones keep coming.
    pub(super) fn promote_starved(&mut self) {
        let oldest = self.running.iter_mut().chain(&mut self.waiting).min_by_key(|lane| lane.id);
        if let Some(lane) = oldest.filter(|lane| lane.priority == Priority::Background)
            && self.patience.is_some_and(|patience| lane.served.elapsed() >= patience)
        {
            lane.priority = Priority::Foreground;
            self.running.sort_by_key(Lane::rank);
            self.waiting.make_contiguous().sort_by_key(Lane::rank);
        }
    }

    /// Gives each lane a slot for its pending token. The first always goes on, since one context always fits.
    pub(super) fn make_room(&mut self) -> Result<()> {
        let mut at = 0;
        while let Some(lane) = self.running.get_mut(at) {
            if self.memory.cache.fit(&mut lane.pages, lane.tokens.len()) {
                at += 1;
            } else {
                self.pause_last()?;
            }
        }
        Ok(())
    }

    /// A paused lane later resumes from what the cache still has of it, and computes the rest again, to the same bits.
    pub(super) fn pause_last(&mut self) -> Result<()> {
        let Some(mut lane) = self.running.pop() else { return Ok(()) };
        let retired = self.memory.retire(&mut lane);
        self.waiting.insert(self.waiting.partition_point(|other| other.rank() < lane.rank()), lane);
        self.status.lock().pauses += 1;
        retired
    }

    /// In order of rank. Only a lane that follows another lets later ones pass.
    pub(super) fn admit(&mut self) -> Result<()> {
        let mut at = 0;
        while let Some(lane) = self.waiting.get(at) {
            let is_behind = |(id, shared)| self.running.iter().any(|leader| leader.id == id && leader.stored < shared);
            if lane.follows.is_some_and(is_behind) {
                at += 1;
                continue;
            }
            let hit = self.memory.find(lane);
            if let Some((leader, shared)) = self.leader_for(lane, &hit) {
                let leader = &mut self.running[leader];
                self.waiting[at].follows =
                    Some((leader.id, leader.lead(shared, self.memory.cache.keeping.needs_snapshots)));
                continue;
            }
            match self.room_for(lane, &hit) {
                None => break,
                Some(staying) if staying < self.running.len() => self.pause_last()?,
                Some(_) => {
                    let Some(lane) = self.waiting.remove(at) else { break };
                    let place = self.running.partition_point(|other| other.rank() < lane.rank());
                    self.running.insert(place, lane);
                    self.memory.resume(&mut self.running[place])?;
                }
            }
        }
        Ok(())
    }

    /// A running lane that has yet to fill a prefix which would save `lane` a page or more, and that prefix's length.
    fn leader_for(&self, lane: &Lane, hit: &Hit) -> Option<(usize, usize)> {
        let leads = |leader: &Lane| {
            let keeps = self.memory.shares(leader) && self.memory.cache.has_room_for(leader.tokens.len());
            let fills = leader.restore.is_none() && leader.stored + 1 < leader.prompt_len;
            keeps && fills && leader.priority <= lane.priority
        };
        let leaders = self.running.iter().enumerate().filter(|(_, leader)| self.memory.shares(lane) && leads(leader));
        let shared = leaders.filter_map(|(at, leader)| {
            let shared = common_prefix(&leader.keys()[..leader.prompt_len - 1], &lane.keys()[..lane.tokens.len() - 1]);
            (shared > leader.stored && shared >= hit.len + PAGE_SLOTS).then_some((at, shared))
        });
        shared.max_by_key(|&(_, shared)| shared)
    }

    /// How many lanes can stay if `newcomer` is to run, when only those of a lower priority give way. It must leave
    /// each a page to grow into.
    fn room_for(&self, newcomer: &Lane, hit: &Hit) -> Option<usize> {
        let firm = self.running.partition_point(|lane| lane.priority <= newcomer.priority);
        let reused = &hit.pages[..hit.len / PAGE_SLOTS];
        let mut held = vec![false; if firm < self.most_running { self.capacity.pages } else { return None }];
        let mut hold =
            |pages: &[PageId]| pages.iter().filter(|&&page| !std::mem::replace(&mut held[page as usize], true)).count();
        let mut needed = hold(reused) + newcomer.tokens.len().div_ceil(PAGE_SLOTS) - reused.len();
        let mut staying = 0;
        for lane in self.running.iter().take(self.most_running - 1) {
            needed += hold(&lane.pages) + 1;
            staying += usize::from(needed <= self.capacity.pages);
        }
        (staying >= firm).then_some(staying)
    }
}
