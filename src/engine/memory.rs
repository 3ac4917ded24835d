//! A lane's state on its way in and out: resumed from the cache and the disk, published as it fills, and left behind
//! when it ends or is paused.

use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Priority;
use super::cache::{Cache, Hit, Keeping};
use super::disk::{Contents, Disk, Stop};
use super::lane::{Lane, next_id};
use crate::draft::Drafting;
use crate::program::{Holding, PAGE_SLOTS, Runner, copy_slots};

/// How long a round may wait for the disk, and the least that it may spend on what comes from it.
const DISK_TURN: Duration = Duration::from_millis(4);

/// The device, and everything that has state on it.
pub struct Memory {
    pub runner: Box<dyn Runner>,
    pub drafting: Option<Drafting>,
    pub cache: Cache,
    disk: Option<Disk>,
}

impl Memory {
    pub fn new(runner: Box<dyn Runner>, drafting: Option<Drafting>, keeping: Keeping, disk: Option<Disk>) -> Self {
        Self { cache: Cache::new(runner.capacity(), keeping), runner, drafting, disk }
    }

    /// Whether a lane reads from the cache and adds to it.
    pub fn shares(&self, lane: &Lane) -> bool {
        lane.cache && self.cache.keeping.most_bytes > 0
    }

    /// Its last token is always computed, since that row gives the next.
    pub fn find(&self, lane: &Lane) -> Hit {
        if self.shares(lane) { self.cache.find(&lane.keys()[..lane.tokens.len() - 1]) } else { Hit::default() }
    }

    /// Gives a lane a home and pages for all of its tokens, which the caller has made room for, and starts it after
    /// the longest prefix that is kept.
    pub fn resume(&mut self, lane: &mut Lane) -> Result<()> {
        let Hit { len, pages, snapshot, seen } = self.find(lane);
        self.cache.touch(&lane.keys()[..len]);
        if let Some((drafting, snapshot)) = self.drafting.as_mut().zip(snapshot) {
            drafting.fork(snapshot.id, lane.id);
        }
        // Making room may give up the very page and home that are copied from. Nothing writes them before the copies.
        let (whole, last) = pages.split_at(len / PAGE_SLOTS);
        lane.pages = whole.iter().map(|&page| self.cache.pool.share(page)).collect();
        assert!(self.cache.fit(&mut lane.pages, lane.tokens.len()), "room was made");
        lane.home = self.cache.take_home().expect("there are no more lanes than homes");
        if let [last] = *last {
            self.runner.relocate(&Vec::from_iter(copy_slots(last, lane.pages[whole.len()], len % PAGE_SLOTS)))?;
        }
        if let Some(snapshot) = snapshot {
            self.copy_home(snapshot.home, lane.home)?;
        }
        lane.resume_at(len);
        if self.shares(lane) && self.cache.keeping.needs_snapshots && self.cache.has_room_for(lane.tokens.len()) {
            lane.plan_marks(seen);
        }
        self.look_on_disk(lane);
        self.free_forgotten();
        Ok(())
    }

    /// Takes in what has been read for a lane, for up to a `turn`. With `patience`, it waits a little for more.
    pub fn restore(&mut self, lane: &mut Lane, turn: Duration, patience: bool) -> Result<()> {
        let started = Instant::now();
        while let Some(restore) = &lane.restore
            && let Some(left) = turn.max(DISK_TURN).checked_sub(started.elapsed())
        {
            match restore.recv_timeout(if patience { left.min(DISK_TURN) } else { Duration::ZERO }) {
                Ok((stop, contents)) if self.import(lane, stop, &contents)? => {}
                Err(RecvTimeoutError::Timeout) => break,
                // Whatever ended it early is off the disk now, and a shorter prefix may still be there.
                ended => {
                    self.disk.iter().zip(ended.ok()).for_each(|(disk, (stop, _))| disk.discard(stop));
                    self.look_on_disk(lane);
                    self.publish(lane)?;
                }
            }
        }
        Ok(())
    }

    /// After a chunk of its prompt: lets others use what a lane has stored, and takes a snapshot if it is at a mark.
    pub fn publish(&mut self, lane: &mut Lane) -> Result<()> {
        if self.shares(lane) {
            let (stored, (keys, pages)) = (lane.stored, lane.keys_and_pages());
            self.cache.publish(keys, stored, pages);
        }
        if lane.marks.remove(&lane.stored) {
            self.snapshot(lane, lane.stored)?;
            self.cache.trim();
            self.free_forgotten();
        }
        Ok(())
    }

    /// Takes a lane's pages and home, and keeps what they hold.
    pub fn retire(&mut self, lane: &mut Lane) -> Result<()> {
        // The home is free first, so that it can become the snapshot with no copy.
        self.cache.return_home(lane.home);
        if self.shares(lane) {
            let (stored, (keys, pages)) = (lane.stored, lane.keys_and_pages());
            self.cache.publish(keys, stored, pages);
            if self.cache.has_room_for(lane.tokens.len()) {
                self.cache.touch(&lane.keys()[..lane.stored]);
                // Recurrent state has yet to take in the last round's drafts.
                self.snapshot(lane, lane.stored - lane.replay.len())?;
            }
        }
        self.cache.pool.shrink(&mut lane.pages, 0);
        self.cache.trim();
        self.drafting.iter_mut().for_each(|drafting| drafting.release(lane.id));
        self.free_forgotten();
        lane.vacate();
        Ok(())
    }

    /// Has a retired lane's prefix written to disk. A client may send a reply back changed, so of a turn's snapshots
    /// it is the one before the reply.
    pub fn save(&mut self, lane: &Lane) {
        let Keeping { needs_snapshots, page_bytes, home_bytes, .. } = self.cache.keeping;
        let end = if needs_snapshots { lane.history_end() } else { lane.tokens.len() };
        // A snapshot is too large to spend on a title.
        let is_slight = lane.priority == Priority::Background && end / PAGE_SLOTS * page_bytes < home_bytes;
        if self.shares(lane)
            && let Some(disk) = self.disk.as_mut().filter(|_| !is_slight)
        {
            disk.save(lane.keys()[..self.cache.find(&lane.keys()[..end]).len].to_vec());
        }
    }

    pub fn has_unsaved(&self) -> bool {
        self.disk.as_ref().is_some_and(|disk| !disk.is_idle())
    }

    pub fn is_saving_overdue(&self) -> bool {
        self.disk.as_ref().is_some_and(Disk::is_overdue)
    }

    /// A little of that work. With `patience`, it waits a little for a writer that is behind.
    pub fn write_some(&mut self, patience: bool) -> Result<()> {
        if let Some(disk) = &mut self.disk
            && !disk.work(&self.cache, self.runner.as_mut())?
            && patience
        {
            std::thread::sleep(DISK_TURN);
        }
        Ok(())
    }

    /// Writes what is pending, and then every other snapshot that may be resumed, until the deadline.
    pub fn write_all(&mut self, deadline: Instant) -> Result<()> {
        let mut rest = self.disk.as_ref().map_or(Vec::new(), |_| self.cache.resumable()).into_iter();
        while Instant::now() < deadline {
            if !self.has_unsaved() {
                let Some((disk, tokens)) = self.disk.as_mut().zip(rest.next()) else { break };
                disk.save(tokens);
            }
            self.write_some(true)?;
        }
        Ok(())
    }

    fn look_on_disk(&mut self, lane: &mut Lane) {
        let disk = self.disk.as_ref().filter(|_| self.shares(lane));
        lane.restore = disk.and_then(|disk| disk.restore(&lane.keys()[..lane.tokens.len() - 1], lane.stored));
    }

    /// Recurrent state comes last, and until then the pages before it resume nothing.
    fn import(&mut self, lane: &mut Lane, stop: Stop, Contents { page, home }: &Contents) -> Result<bool> {
        let needs_snapshots = self.cache.keeping.needs_snapshots;
        let (has_page, has_home) = stop.parts(needs_snapshots);
        let holding = Holding::Page(lane.pages[(stop.position - 1) / PAGE_SLOTS]);
        let taken = (!has_page || self.runner.import(holding, page)?)
            && (!has_home || self.runner.import(Holding::Home(lane.home), home)?);
        if taken && has_home == needs_snapshots {
            lane.resume_at(stop.position);
            // Others may want the same prefix, as all do the system text.
            lane.marks.extend((has_home && self.cache.has_room_for(lane.tokens.len())).then_some(stop.position));
        }
        Ok(taken)
    }

    fn snapshot(&mut self, lane: &Lane, position: usize) -> Result<()> {
        let id = next_id();
        let Some(home) = self.cache.add_snapshot(&lane.keys()[..position], id, lane.is_anchor(position)) else {
            return Ok(());
        };
        self.drafting.iter_mut().for_each(|drafting| drafting.fork(lane.id, id));
        self.copy_home(lane.home, home)
    }

    fn copy_home(&mut self, from: usize, to: usize) -> Result<()> {
        if from != to && self.cache.keeping.needs_snapshots { self.runner.copy_home(from, to) } else { Ok(()) }
    }

    fn free_forgotten(&mut self) {
        for id in self.cache.forgotten.drain(..) {
            self.drafting.iter_mut().for_each(|drafting| drafting.release(id));
        }
    }
}
