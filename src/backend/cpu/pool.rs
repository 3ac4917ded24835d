//! A persistent pool for tasks of a few microseconds. Workers spin between the ops of a pass and sleep when idle.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// Long enough to stay awake through the host's work between two passes.
const STAY_AWAKE: Duration = Duration::from_millis(2);
const SPINS_A_YIELD: u32 = 256;

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// One job at a time.
    turn: Mutex<()>,
}

#[derive(Default)]
struct Shared {
    /// Counts jobs. Workers wait for it to change.
    epoch: Line<AtomicUsize>,
    /// The open job, or null. The caller clears it and waits for `inside` to empty before the job goes away, so it
    /// never waits for a worker that the system has not scheduled.
    job: AtomicPtr<Job<'static>>,
    inside: Line<AtomicUsize>,
    /// Each thread's next task.
    cursors: Vec<Line<AtomicUsize>>,
    panicked: AtomicBool,
    stop: AtomicBool,
}

/// A cache line to itself.
#[derive(Default)]
#[repr(align(128))]
struct Line<T>(T);

struct Job<'a> {
    tasks: usize,
    body: &'a (dyn Fn(usize) + Sync),
}

impl Pool {
    /// The caller of [`Self::for_each`] is one of the `threads`.
    pub fn new(threads: usize) -> Result<Self> {
        let shared = Arc::new(Shared { cursors: (0..threads).map(|_| Line::default()).collect(), ..Shared::default() });
        let mut pool = Self { shared, workers: Vec::new(), turn: Mutex::new(()) };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let worker = thread::Builder::new().name(format!("cpu-{index}")).spawn(move || shared.serve(index));
            pool.workers.push(worker.with_context(|| format!("starting thread {index} of {threads}"))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.cursors.len()
    }

    /// Calls `body` once with each number under `tasks`. A thread takes a run of neighbouring tasks, so that it
    /// streams through memory, and then helps the others.
    pub fn for_each(&self, tasks: usize, body: impl Fn(usize) + Sync) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(body);
        }
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let (shared, job) = (&*self.shared, Job { tasks, body: &body });
        for (index, cursor) in shared.cursors.iter().enumerate() {
            cursor.0.store(shared.run_start(tasks, index), Relaxed);
        }
        shared.job.store(std::ptr::from_ref(&job).cast_mut().cast(), SeqCst);
        self.wake();
        shared.work(&job, 0);
        // A store would do on real processors, but qemu lets the load below overtake Arm's.
        shared.job.swap(std::ptr::null_mut(), SeqCst);
        spin_until(|| shared.inside.0.load(SeqCst) == 0, || ());
        assert!(!shared.panicked.swap(false, Relaxed), "a task panicked");
    }

    fn wake(&self) {
        self.shared.epoch.0.fetch_add(1, SeqCst);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stop.store(true, SeqCst);
        self.wake();
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

impl Shared {
    fn serve(&self, index: usize) {
        let mut seen = 0;
        while !self.stop.load(SeqCst) {
            let idle_since = Instant::now();
            let rest = || {
                if idle_since.elapsed() > STAY_AWAKE {
                    thread::park();
                }
            };
            spin_until(|| self.epoch.0.load(Acquire) != seen, rest);
            seen = self.epoch.0.load(SeqCst);
            self.inside.0.fetch_add(1, SeqCst);
            // SAFETY: a job that is still open after `inside` rose lives until `inside` falls again.
            if let Some(job) = unsafe { self.job.load(SeqCst).as_ref() } {
                self.work(job, index);
            }
            self.inside.0.fetch_sub(1, SeqCst);
        }
    }

    fn work(&self, job: &Job, index: usize) {
        let take_tasks = || {
            for owner in (index..self.cursors.len()).chain(0..index) {
                let (cursor, end) = (&self.cursors[owner].0, self.run_start(job.tasks, owner + 1));
                while cursor.load(Relaxed) < end
                    && let task = cursor.fetch_add(1, Relaxed)
                    && task < end
                {
                    (job.body)(task);
                }
            }
        };
        // Unwinding past the caller would free the job under the other threads.
        if catch_unwind(AssertUnwindSafe(take_tasks)).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }

    fn run_start(&self, tasks: usize, thread: usize) -> usize {
        tasks * thread / self.cursors.len()
    }
}

/// Yields now and then, since the thread waited for may need this core.
fn spin_until(done: impl Fn() -> bool, rest: impl Fn()) {
    let mut spins = 0u32;
    while !done() {
        spins = spins.wrapping_add(1);
        if spins.is_multiple_of(SPINS_A_YIELD) {
            thread::yield_now();
            rest();
        }
        std::hint::spin_loop();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_before_the_call_returns() {
        let pool = Pool::new(3).unwrap();
        for tasks in (0..2000).map(|job| job % 23) {
            let runs: Vec<AtomicUsize> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
            pool.for_each(tasks, |task| _ = runs[task].fetch_add(1, Relaxed));
            assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
        }
    }

    /// Jobs so short that the worker often arrives just as one closes.
    #[test]
    fn a_late_worker_never_enters_a_closed_job() {
        let pool = Pool::new(2).unwrap();
        for job in 0..2_000_000 {
            let runs: Vec<AtomicUsize> = (0..2 + job % 3).map(|_| AtomicUsize::new(0)).collect();
            pool.for_each(runs.len(), |task| {
                (0..job % 40).for_each(|step| _ = std::hint::black_box(step));
                runs[task].fetch_add(1, Relaxed);
            });
            assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1), "job {job}");
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
        let pool = Pool::new(2).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.for_each(8, |task| assert_ne!(task, 6)))).is_err());
        let sum = AtomicUsize::new(0);
        pool.for_each(8, |task| _ = sum.fetch_add(task, Relaxed));
        assert_eq!(sum.into_inner(), 28);
    }
}
