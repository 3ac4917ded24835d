//! Bounds what requests hold before they reach the engine: memory, threads and time.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::error::ApiError;

/// For the bodies that are being read or prepared, and the conversations that wait to be stored.
const MOST_BYTES: usize = 256 << 20;
/// What even an empty body counts as, which bounds how many there are.
pub const LEAST_BYTES: usize = MOST_BYTES / 1024;
/// Parsing a body can take several times its size, so few are parsed at once.
const MOST_PREPARING: usize = 8;
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Intake {
    bytes: Allowance,
    preparing: Arc<Semaphore>,
    /// How long a client may send nothing that it owes, or read nothing that it is sent.
    pub patience: Duration,
}

/// So much of something, which requests take parts of.
#[derive(Clone)]
pub struct Allowance(Arc<Semaphore>);

/// A part that counts until it is dropped.
pub struct Held(OwnedSemaphorePermit);

impl Default for Intake {
    fn default() -> Self {
        Self::new(MOST_BYTES, PATIENCE)
    }
}

impl Intake {
    pub fn new(bytes: usize, patience: Duration) -> Self {
        Self { bytes: Allowance::new(bytes), preparing: Arc::new(Semaphore::new(MOST_PREPARING)), patience }
    }

    pub fn hold(&self, bytes: usize) -> Result<Held, ApiError> {
        self.bytes.hold(bytes)
    }

    #[cfg(test)]
    pub fn is_full(&self) -> bool {
        self.bytes.0.available_permits() == 0
    }

    /// Runs `work` on a thread that may block, in its turn. It keeps its place even if the client leaves meanwhile.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let place = self.preparing.clone().acquire_owned().await;
        let done = tokio::task::spawn_blocking(move || (work(), drop(place)).0);
        done.await.map_err(|_| ApiError::internal("preparing the request failed"))?
    }
}

impl Allowance {
    pub fn new(total: usize) -> Self {
        Self(Arc::new(Semaphore::new(total)))
    }

    /// It never waits: requests that each held a part and waited for the rest would wait for ever.
    pub fn hold(&self, part: usize) -> Result<Held, ApiError> {
        take(&self.0, part).map(Held)
    }
}

impl Held {
    pub fn grow_to(&mut self, bytes: usize) -> Result<(), ApiError> {
        let more = take(self.0.semaphore(), bytes.saturating_sub(self.0.num_permits()))?;
        self.0.merge(more);
        Ok(())
    }
}

fn take(from: &Arc<Semaphore>, bytes: usize) -> Result<OwnedSemaphorePermit, ApiError> {
    let taken = u32::try_from(bytes).ok().and_then(|bytes| from.clone().try_acquire_many_owned(bytes).ok());
    taken.ok_or_else(|| ApiError::unavailable("server_busy", "the server is busy: it is holding too many requests"))
}
