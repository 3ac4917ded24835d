//! How a server ends: on a signal, or because its engine or another rank has failed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Result, bail};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{flag, low_level};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::backend::ranks::Team;
use crate::cli::ranks::WATCH_INTERVAL;
use crate::engine::Engine;

/// How long `/health` tells of a failure before the process ends.
const FAILED_FOR: Duration = Duration::from_secs(3);
/// Saving stops by itself well before this, unless the device or the disk hangs.
const SAVING_AT_MOST: Duration = Duration::from_secs(30);

/// SIGINT and SIGTERM. They end the process at once while it loads, and when one has come before.
pub struct Signals {
    loading: Arc<AtomicBool>,
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    /// Needs a runtime. Leaving them to the system would not do: it ignores them for a container's first process.
    pub fn catch() -> Result<Self> {
        let [loading, stopping] = [true, false].map(|set| Arc::new(AtomicBool::new(set)));
        for number in [SIGINT, SIGTERM] {
            flag::register_conditional_shutdown(number, 0, loading.clone())?;
            flag::register_conditional_shutdown(number, 128 + number, stopping.clone())?;
            flag::register(number, stopping.clone())?;
        }
        Ok(Self { loading, interrupt: signal(SignalKind::interrupt())?, terminate: signal(SignalKind::terminate())? })
    }

    pub fn loaded(&self) {
        self.loading.store(false, SeqCst);
    }

    pub async fn first(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
    }

    /// Resolves when it is time to stop.
    pub async fn or_failure(mut self, engine: &Engine, team: &Team, longest_round: Duration) {
        tokio::select! {
            () = self.first() => {}
            () = asked_by_a_rank(engine, team) => {}
            () = engine.failure(longest_round) => return tokio::time::sleep(FAILED_FOR).await,
        }
        tracing::info!("stopping: finishing replies, then saving. A second signal exits at once");
    }
}

/// Never resolves if a rank is lost instead, which an idle engine would not notice.
async fn asked_by_a_rank(engine: &Engine, team: &Team) {
    while !team.rank().is_alone() && team.ending().is_none() {
        if team.is_stop_wanted() {
            return;
        }
        tokio::time::sleep(WATCH_INTERVAL).await;
    }
    team.soundness().unwrap_or_else(|loss| engine.fail(loss.to_string()));
    std::future::pending().await
}

/// Runs `save` and stops the engine, or fails if that has failed. Either way the process is soon gone: releasing a lost
/// device can hang too.
pub fn finish(engine: &Engine, save: impl FnOnce()) -> Result<()> {
    let fault = engine.status().fault;
    let limit = if fault.is_some() { FAILED_FOR } else { SAVING_AT_MOST };
    std::thread::Builder::new().name("deadline".into()).spawn(move || {
        std::thread::sleep(limit);
        tracing::error!("exiting without waiting longer for the device or the disk");
        low_level::exit(1)
    })?;
    save();
    engine.stop();
    match fault {
        Some(fault) => bail!("the engine has stopped: {fault}"),
        None => Ok(()),
    }
}
