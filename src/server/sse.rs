//! Sends a reply as server-sent events, and keeps a quiet stream alive.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::error::ApiError;
use super::generation::{Generation, Update};

/// The longest silence. What breaks it is a real event, since some clients count no comment line as activity.
const HEARTBEAT: Duration = Duration::from_secs(5);

/// A dialect's way to stream a reply.
pub trait Translator<U = Update>: Send + 'static {
    fn open(&mut self, events: &mut Events);
    fn update(&mut self, update: U, events: &mut Events);
    fn keep_alive(&mut self, events: &mut Events);
    /// The stream ends after this.
    fn fail(&mut self, error: ApiError, events: &mut Events);
}

/// What goes out in one write.
#[derive(Default)]
pub struct Events(String);

impl Events {
    pub fn data(&mut self, data: &Value) {
        self.0 += &format!("data: {data}\n\n");
    }

    pub fn named(&mut self, name: &str, data: &Value) {
        self.0 += &format!("event: {name}\ndata: {data}\n\n");
    }

    /// The last line of OpenAI's chat and completions streams.
    pub fn done(&mut self) {
        self.0 += "data: [DONE]\n\n";
    }
}

/// Translates a whole reply and sends nothing, for a dialect whose unstreamed reply is what its events add up to.
pub async fn absorb<T: Translator>(generation: Generation, mut translator: T) -> Result<T, ApiError> {
    let mut updates = generation.updates();
    while let Some(update) = updates.try_next().await? {
        translator.update(update, &mut Events::default());
    }
    Ok(translator)
}

/// A closed connection drops `updates`.
pub fn respond<U: Send>(
    updates: impl Stream<Item = Result<U, ApiError>> + Send + Unpin + 'static,
    mut translator: impl Translator<U>,
) -> Response {
    let mut opening = Events::default();
    translator.open(&mut opening);
    let rest = stream::unfold(Some((updates, translator)), |state| async move {
        let ((mut updates, mut translator), mut events) = (state?, Events::default());
        let mut deadline = Instant::now() + HEARTBEAT;
        while events.0.is_empty() {
            match timeout_at(deadline, updates.next()).await {
                Ok(Some(Ok(update))) => translator.update(update, &mut events),
                Ok(Some(Err(error))) => {
                    translator.fail(error, &mut events);
                    return Some((events, None));
                }
                Ok(None) => return None,
                Err(_) => {
                    translator.keep_alive(&mut events);
                    deadline += HEARTBEAT;
                }
            }
        }
        Some((events, Some((updates, translator))))
    });
    let body = Body::from_stream(stream::iter([opening]).chain(rest).map(|events| Ok::<_, Infallible>(events.0)));
    ([(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")], body).into_response()
}
