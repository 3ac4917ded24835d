//! A round: admit, choose rows, run one pass, commit. It handles counts and page ids only.

mod admission;
mod rows;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::disk::Disk;
use super::lane::{Lane, Progress, Window};
use super::memory::Memory;
use super::pacer::Pacer;
use super::{Event, Policy, SharedStatus};
use crate::draft::Drafting;
use crate::program::{Batch, Capacity, Encoder, Runner};

pub struct Scheduler {
    pub(super) memory: Memory,
    pub(super) encoder: Option<Box<dyn Encoder>>,
    capacity: Capacity,
    most_running: usize,
    patience: Option<Duration>,
    pacer: Pacer,
    last_pass: Duration,
    /// By [`Lane::rank`]. Each holds pages for all of its tokens.
    running: Vec<Lane>,
    /// By rank too. They hold no pages.
    waiting: VecDeque<Lane>,
    status: SharedStatus,
}

impl Scheduler {
    pub(super) fn new(
        runner: Box<dyn Runner>,
        drafting: Option<Drafting>,
        policy: Policy,
        status: SharedStatus,
    ) -> Result<Self> {
        let capacity = runner.capacity();
        status.lock().pages = capacity.pages;
        let disk = policy.disk.map(|settings| Disk::open(settings, policy.keeping)).transpose()?;
        // Half of a pass is kept for prompts and drafts.
        let most_running = (capacity.rows / 2).clamp(1, capacity.outputs).min(capacity.sequences);
        Ok(Self {
            memory: Memory::new(runner, drafting, policy.keeping, disk),
            encoder: None,
            capacity,
            most_running: policy.parallel.map_or(most_running, |most| most.clamp(1, most_running)),
            patience: policy.patience,
            pacer: Pacer::new(policy.decode_share),
            last_pass: Duration::ZERO,
            running: Vec::new(),
            waiting: VecDeque::new(),
            status,
        })
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty() && (!self.memory.has_unsaved() || self.is_halted())
    }

    pub fn enqueue(&mut self, lane: Lane) {
        let mut status = self.status.lock();
        status.arriving = status.arriving.saturating_sub(1);
        match &status.fault {
            Some(fault) => lane.send(Event::Failed(fault.clone())),
            None => {
                status.prompt_tokens += lane.prompt_len as u64;
                status.waiting += 1;
                self.waiting.insert(self.waiting.partition_point(|other| other.rank() < lane.rank()), lane);
            }
        }
    }

    /// An error is the device's, and leaves its state unknown.
    pub fn round(&mut self) -> Result<()> {
        let before = self.population();
        self.drop_cancelled()?;
        self.promote_starved();
        self.make_room()?;
        self.admit()?;
        self.count_lanes(before != self.population());
        let all_restoring = self.running.iter().all(|lane| lane.restore.is_some());
        let turn = self.last_pass / 2;
        self.running.iter_mut().try_for_each(|lane| self.memory.restore(lane, turn, all_restoring))?;
        // Saving can wait for a first token, but not for ever.
        if self.running.iter().all(Lane::is_decoding) || self.memory.is_saving_overdue() {
            self.memory.write_some(self.running.is_empty())?;
        }
        self.ready_encoder()?;
        if self.running.iter().all(|lane| lane.restore.is_some()) {
            return Ok(());
        }

        let mut windows = self.decode_windows()?;
        let prompt_rows = self.share_rest_among_prompts(&mut windows);
        let progress = self.pass(&mut windows, prompt_rows)?;
        for ((lane, window), progress) in self.running.iter_mut().zip(&windows).zip(&progress) {
            if let Some((drafting, trail)) = self.memory.drafting.as_mut().zip(lane.trail(progress)) {
                drafting.follow(&trail);
            }
            if window.chunk > 0 && (window.chunk > 1 || progress.tokens.is_empty()) {
                self.memory.publish(lane)?;
            }
        }
        self.report(progress)?;
        self.ready_encoder()
    }

    /// A tower that cannot be had fails only the requests that need it.
    fn ready_encoder(&mut self) -> Result<()> {
        let needed = self.running.iter().any(Lane::needs_encoder);
        let Some(Err(error)) = self.encoder.as_mut().map(|encoder| encoder.set_needed(needed)) else { return Ok(()) };
        let end = |lane: &Lane| lane.needs_encoder().then(|| Err(format!("{error:#}")));
        self.report(self.running.iter().map(|lane| Progress { end: end(lane), ..Progress::default() }).collect())
    }

    /// Fails every request, now and later.
    pub fn halt(&mut self, fault: String) {
        self.status.lock().fault = Some(fault.clone());
        let lanes: Vec<Lane> = self.running.drain(..).chain(self.waiting.drain(..)).collect();
        self.status.lock().requests += lanes.len() as u64;
        self.count_lanes(false);
        lanes.iter().for_each(|lane| lane.send(Event::Failed(fault.clone())));
    }

    /// Saves what it can by the deadline, the work of unfinished requests included.
    pub fn close(&mut self, deadline: Instant) -> Result<()> {
        if self.is_halted() {
            return Ok(());
        }
        self.running.drain(..).try_for_each(|mut lane| self.memory.retire(&mut lane))?;
        self.memory.write_all(deadline)
    }

    fn pass(&mut self, windows: &mut [Window], prompt_rows: usize) -> Result<Vec<Progress>> {
        let mut batch = Batch::default();
        for (lane, window) in self.running.iter_mut().zip(&mut *windows).filter(|(_, window)| window.chunk > 0) {
            lane.join(&mut batch, window);
            self.encoder.iter_mut().try_for_each(|encoder| lane.show(&mut batch, window, encoder.as_mut()))?;
        }
        let started = Instant::now();
        let outcomes = self.memory.runner.run(&batch)?;
        ensure!(outcomes.len() == batch.outputs().count(), "the device answered the wrong number of rows");
        self.last_pass = started.elapsed();
        self.pacer.observe(prompt_rows, self.last_pass);
        if let Some(drafting) = self.memory.drafting.as_mut().filter(|_| prompt_rows == 0) {
            drafting.observe(batch.rows.len(), self.last_pass);
        }
        // While its rows share a lane's tally, counting a token would copy it.
        drop(batch);

        let (mut outcomes, mut relocations) = (outcomes.into_iter(), Vec::new());
        let lanes = self.running.iter_mut().zip(&*windows);
        let progress = lanes.map(|(lane, window)| lane.advance(window, &mut outcomes, &mut relocations)).collect();
        if !relocations.is_empty() {
            self.memory.runner.relocate(&relocations)?;
        }
        Ok(progress)
    }

    /// Sends each lane's news, and retires those that ended. Totals are counted first, so that a client that has its
    /// reply never reads older ones.
    fn report(&mut self, progress: Vec<Progress>) -> Result<()> {
        let mut ended = Vec::new();
        for (mut lane, progress) in std::mem::take(&mut self.running).into_iter().zip(progress) {
            let Progress { tokens, logprobs, counts, end, .. } = progress;
            let mut status = self.status.lock();
            status.completion_tokens += tokens.len() as u64;
            status.counts += counts;
            if !tokens.is_empty() {
                lane.send(Event::Tokens { tokens, logprobs, accepted: counts.accepted as usize });
            }
            let Some(end) = end else {
                self.memory.cache.pool.shrink(&mut lane.pages, lane.tokens.len());
                self.running.push(lane);
                continue;
            };
            status.requests += 1;
            let event = end.map_or_else(Event::Failed, |finish| Event::Done(lane.summary(finish)));
            if let Event::Done(summary) = &event {
                status.cached_tokens += summary.cached as u64;
                status.finished_prompt_tokens += lane.prompt_len as u64;
                status.prefill += summary.prefill;
                status.decode += summary.decode;
            }
            ended.push((lane, event));
        }
        let retired =
            ended.iter_mut().try_for_each(|(lane, _)| self.memory.retire(lane).map(|()| self.memory.save(lane)));
        self.count_lanes(!ended.is_empty());
        ended.into_iter().for_each(|(lane, event)| lane.send(event));
        retired
    }

    fn is_halted(&self) -> bool {
        self.status.lock().fault.is_some()
    }

    fn population(&self) -> (usize, usize) {
        (self.running.len(), self.waiting.len())
    }

    /// Counting the cache walks all of it, so that is done only when lanes have come or gone.
    fn count_lanes(&self, and_cache: bool) {
        let (mut status, cache) = (self.status.lock(), &self.memory.cache);
        (status.running, status.waiting) = self.population();
        if and_cache {
            (status.pages_cached, status.snapshots) = (cache.idle_pages(), cache.snapshot_count());
        }
        status.pages_in_use = (self.capacity.pages - cache.pool.free()).saturating_sub(status.pages_cached);
    }
}
