//! A request's one line in the log. It holds no text of a prompt or a reply, and no key.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use axum::http::StatusCode;

use super::access::Caller;
use super::error::ApiError;
use super::generation::random_id;
use super::metrics::Metrics;

/// The gate and the request's generations share it, and the last to let go writes the line.
pub struct Record {
    /// In the reply's id too.
    pub id: String,
    pub arrived: Instant,
    metrics: Arc<Metrics>,
    route: String,
    /// A poll or a probe, which is worth a line only if it is refused, and not for coming early.
    routine: bool,
    facts: Mutex<Facts>,
}

#[derive(Default)]
struct Facts {
    key: Option<Arc<str>>,
    status: Option<StatusCode>,
    /// Not the error's message, where a template can quote the conversation.
    refusal: Vec<String>,
    work: Vec<Work>,
}

/// What one generation did.
pub struct Work {
    pub prompt_tokens: usize,
    pub reply_tokens: usize,
    pub ending: Ending,
}

pub enum Ending {
    /// In words.
    Finished(String),
    Failed(String),
    Cancelled,
}

impl Record {
    pub fn new(route: String, routine: bool, metrics: Arc<Metrics>) -> Self {
        Self { id: random_id(), arrived: Instant::now(), metrics, route, routine, facts: Mutex::default() }
    }

    pub fn admitted(&self, caller: &Caller) {
        if let Caller::Keyed(label) = caller {
            self.facts().key = Some(label.clone());
        }
    }

    pub fn answered(&self, status: StatusCode, error: Option<&ApiError>) {
        let mut facts = self.facts();
        facts.status = Some(status);
        facts
            .refusal
            .extend(error.into_iter().flat_map(|error| [error.code(), error.param()]).flatten().map(Into::into));
    }

    pub fn add(&self, work: Work) {
        self.facts().work.push(work);
    }

    fn facts(&self) -> MutexGuard<'_, Facts> {
        self.facts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let Facts { key, status, refusal, work } = &*self.facts();
        if self.routine && (refusal.is_empty() || *status == Some(StatusCode::SERVICE_UNAVAILABLE)) {
            return;
        }
        let failed = work.iter().find(|work| matches!(work.ending, Ending::Failed(_)));
        let cancelled = work.iter().find(|work| matches!(work.ending, Ending::Cancelled));
        let hung_up = status.is_none() || cancelled.is_some() && failed.is_none() && *status == Some(StatusCode::OK);
        // nginx's number for a client that left.
        let status = status.filter(|_| !hung_up).map_or(499, |status| status.as_u16());
        self.metrics.count(key.as_deref(), status, hung_up);

        let mut line =
            format!("{} {status} in {:.2} s", self.route.escape_debug(), self.arrived.elapsed().as_secs_f64());
        line.extend(key.iter().map(|label| format!(", key {label}")));
        line.extend(refusal.iter().map(|cause| format!(", {}", cause.escape_debug())));
        if let Some(telling) = failed.or(cancelled).or(work.last()) {
            let prompt: usize = work.iter().map(|work| work.prompt_tokens).sum();
            let reply: usize = work.iter().map(|work| work.reply_tokens).sum();
            let others = if work.len() > 1 { format!(" ({} replies)", work.len()) } else { String::new() };
            let ending = match &telling.ending {
                Ending::Finished(how) => how,
                Ending::Failed(reason) => &format!("failed: {}", first_line(reason)),
                Ending::Cancelled => "cancelled",
            };
            line += &format!("; {}{others}: {prompt} prompt + {reply} reply tokens, {ending}", self.id);
        }
        tracing::info!("{line}");
    }
}

/// A grammar's failure goes on to quote the reply.
fn first_line(reason: &str) -> &str {
    reason.lines().next().unwrap_or_default()
}
