//! The round loop, admission and the prefix cache. Nothing here knows a wire format, a family, a backend or a tensor.
//!
//! An [`Engine`] is a handle to one thread that owns the device. A [`Request`] goes down to it once and its
//! [`Event`]s come up. The thread repeats [`Scheduler::round`], where plain decoding is a round with no drafts.

mod budget;
mod cache;
mod disk;
mod guide;
mod images;
mod lane;
mod memory;
mod pacer;
mod request;
mod scheduler;
#[cfg(test)]
mod tests;
mod workers;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

pub use budget::{Budget, CACHE_PARTS, Fit, Shortfall};
pub use cache::Keeping;
pub use disk::{SavedPrefixes, Settings as DiskSettings};
pub use images::Shown;
use lane::Lane;
pub use request::{Counts, Event, Finish, Priority, Refusal, Request, Status, Summary, Turns};
use scheduler::Scheduler;

use crate::draft::Drafting;
use crate::program::{Encoder, PAGE_SLOTS, Runner};

/// Requests that may wait. Each holds its prompt.
pub const MOST_WAITING: usize = 1024;
/// How long the engine may go on saving prefixes once it is stopped.
const SAVING_TIME: Duration = Duration::from_secs(10);
/// The most time between two looks at the engine's thread.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// Dropping this cancels the request.
pub type Events = UnboundedReceiver<Event>;

/// What a request may hold.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Prompt plus reply.
    pub context: usize,
    pub vocabulary: usize,
}

/// How requests share the device. It decides when a reply comes, and never what it is. By default nothing is kept.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub keeping: Keeping,
    pub disk: Option<DiskSettings>,
    /// The most requests that run at once, if fewer than the device has room for.
    pub parallel: Option<usize>,
    /// The decoding time that a pass grants for each unit of time on prompts. Zero sets no limit.
    pub decode_share: f64,
    /// How long the oldest request may go without a row before it stops yielding.
    pub patience: Option<Duration>,
}

/// The thread ends when it is stopped, or the last handle is dropped.
#[derive(Clone)]
pub struct Engine(Arc<Handle>);

struct Handle {
    limits: Limits,
    status: SharedStatus,
    inbox: Sender<Message>,
    /// Counts the starts and ends of rounds, so it is odd during one.
    pulse: Arc<AtomicU64>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

enum Message {
    Submit(Box<Lane>),
    Stop,
}

#[derive(Clone, Default)]
struct SharedStatus(Arc<Mutex<Status>>);

impl SharedStatus {
    fn lock(&self) -> MutexGuard<'_, Status> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Engine {
    /// Without `drafting`, the only drafts are what a grammar forces. Without an `encoder`, no request may have images.
    pub fn start(
        runner: Box<dyn Runner>,
        drafting: Option<Drafting>,
        encoder: Option<Box<dyn Encoder>>,
        limits: Limits,
        policy: Policy,
    ) -> Result<Self> {
        let capacity = runner.capacity();
        let slots = capacity.slots.min(capacity.pages * PAGE_SLOTS);
        ensure!(slots >= limits.context, "a context of {} tokens does not fit in {slots} slots", limits.context);
        let status = SharedStatus::default();
        let mut scheduler = Scheduler::new(runner, drafting, policy, status.clone())?;
        scheduler.encoder = encoder;
        let (inbox, messages) = mpsc::channel();
        let pulse = Arc::<AtomicU64>::default();
        let (builder, beating) = (std::thread::Builder::new().name("engine".into()), pulse.clone());
        let thread = builder.spawn(move || serve(scheduler, &messages, &beating));
        let thread = Mutex::new(Some(thread.context("starting the engine's thread")?));
        Ok(Self(Arc::new(Handle { limits, status, inbox, pulse, thread })))
    }

    pub fn submit(&self, request: Request) -> Result<Events, Refusal> {
        request.validate(self.0.limits)?;
        {
            let mut status = self.0.status.lock();
            if let Some(fault) = &status.fault {
                return Err(Refusal::Stopped(fault.clone()));
            }
            if status.queued() >= MOST_WAITING {
                return Err(Refusal::Busy(MOST_WAITING));
            }
            status.arriving += 1;
        }
        let (sender, events) = unbounded_channel();
        let lane = Box::new(Lane::new(request, self.0.limits, sender));
        self.0.inbox.send(Message::Submit(lane)).map_err(|_| Refusal::Stopped("its thread has ended".into()))?;
        Ok(events)
    }

    pub fn status(&self) -> Status {
        self.0.status.lock().clone()
    }

    /// Resolves once the status has a fault, and makes one of a round that outlasts `longest_round`.
    pub async fn failure(&self, longest_round: Duration) {
        // Looks are counted instead of time, so that a process which was suspended is not taken for hung.
        let interval = WATCH_INTERVAL.min(longest_round / 4);
        let (mut last, mut same_for) = (0, Duration::ZERO);
        while self.0.status.lock().fault.is_none() {
            tokio::time::sleep(interval).await;
            let pulse = self.0.pulse.load(Relaxed);
            same_for = if pulse == last && pulse % 2 == 1 { same_for + interval } else { Duration::ZERO };
            last = pulse;
            let fault = match self.0.thread().as_ref().is_none_or(JoinHandle::is_finished) {
                true => "its thread has ended".into(),
                false if same_for >= longest_round => format!("a round has hung for {} s", same_for.as_secs()),
                false => continue,
            };
            self.fail(fault);
        }
    }

    /// Refuses every further request, for a fault that no round has met.
    pub fn fail(&self, fault: String) {
        self.0.status.lock().fault.get_or_insert_with(|| {
            tracing::error!("the engine has stopped: {fault}");
            fault
        });
    }

    /// Waits until prefixes are saved and the device is released, whoever else has a handle.
    pub fn stop(&self) {
        self.0.stop();
    }

    pub fn context(&self) -> usize {
        self.0.limits.context
    }

    pub fn vocabulary(&self) -> usize {
        self.0.limits.vocabulary
    }
}

impl Handle {
    fn thread(&self) -> MutexGuard<'_, Option<JoinHandle<()>>> {
        self.thread.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn stop(&self) {
        self.inbox.send(Message::Stop).ok();
        let thread = self.thread().take();
        thread.map(JoinHandle::join);
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.stop();
    }
}

/// The engine's thread. It sleeps while there is nothing to do.
fn serve(mut scheduler: Scheduler, messages: &Receiver<Message>, pulse: &AtomicU64) {
    loop {
        let message = match scheduler.is_idle() {
            true => messages.recv().map_err(|_| TryRecvError::Disconnected),
            false => messages.try_recv(),
        };
        match message {
            Ok(Message::Submit(lane)) => scheduler.enqueue(*lane),
            Ok(Message::Stop) | Err(TryRecvError::Disconnected) => {
                let saved = scheduler.close(Instant::now() + SAVING_TIME);
                return saved.unwrap_or_else(|error| tracing::warn!("not every prefix was saved: {error:#}"));
            }
            Err(TryRecvError::Empty) => {
                pulse.fetch_add(1, Relaxed);
                let round = catch_unwind(AssertUnwindSafe(|| scheduler.round()));
                pulse.fetch_add(1, Relaxed);
                if let Err(error) = round.unwrap_or_else(|_| Err(anyhow!("a round panicked"))) {
                    tracing::error!("the engine has stopped: {error:#}");
                    scheduler.halt(format!("{error:#}"));
                }
            }
        }
    }
}
