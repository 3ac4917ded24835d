//! The HTTP server. Nothing here knows tensors, or where a token came from.
//!
//! A request passes the `gate`. Its dialect (`openai`, `responses`, `messages`) translates its body to one
//! [`job::Job`], and that job's [`generation::Update`]s to its own reply. `generation` is the only module that talks to
//! the engine about a request.

mod access;
mod body;
mod connection;
mod content;
mod dashboard;
mod decisions;
mod error;
mod exchange;
mod fields;
#[cfg(test)]
mod fixture;
mod gate;
mod generation;
mod intake;
mod job;
mod messages;
mod metrics;
mod openai;
mod record;
mod responses;
mod scores;
mod sse;
mod status;
#[cfg(test)]
mod tests;
mod tokens;
mod tools;
mod unsupported;
mod vision;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use axum::Router;
use axum::routing::{get, post};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::chat::{Chat, Effort};
use crate::engine::Engine;
use crate::sampling::Preferences;
pub use access::{Access, Hosts, Keys, Origins};
pub use connection::MOST_CONNECTIONS;
pub use dashboard::Setup;
use intake::Intake;
use metrics::Metrics;
pub use responses::{Store, archive};
pub use vision::{Fetcher, Room, Vision};

/// How long replies that were cut short get to say so.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// A loaded model and the server's settings for it.
pub struct Served {
    pub engine: Engine,
    pub chat: Chat,
    pub name: String,
    /// Further ids for the model.
    pub aliases: Vec<String>,
    /// The ids whose requests yield to others, unless they state a priority.
    pub background: Vec<String>,
    /// The flags over the checkpoint's own settings.
    pub preferences: Preferences,
    pub reasoning: Reasoning,
    /// For requests that set no limit. Without it they get the room left in the context.
    pub max_tokens: Option<usize>,
    /// Changes whenever the arithmetic does.
    pub fingerprint: String,
    /// Enters the seed of requests that give none.
    pub seed_salt: i64,
    /// False turns drafting off for every request.
    pub drafts: bool,
    /// Set if the model is shown images.
    pub vision: Option<Vision>,
    pub setup: Setup,
    pub access: Access,
    pub responses: Arc<Store>,
    /// How long replies in progress get to finish once the server is asked to stop.
    pub drain: Duration,
    /// True once that time is up.
    drained: watch::Sender<bool>,
    intake: Intake,
    metrics: Arc<Metrics>,
    started: u64,
}

/// For requests that do not say. What is unset here too is left to the template.
#[derive(Clone, Copy, Default)]
pub struct Reasoning {
    pub thinking: Option<bool>,
    pub effort: Option<Effort>,
    pub budget: Option<usize>,
}

impl Served {
    pub fn new(engine: Engine, chat: Chat, name: String, fingerprint: String) -> Self {
        Self {
            engine,
            chat,
            name,
            aliases: Vec::new(),
            background: Vec::new(),
            preferences: Preferences::default(),
            reasoning: Reasoning::default(),
            max_tokens: None,
            fingerprint,
            seed_salt: 0,
            drafts: true,
            vision: None,
            setup: Setup::default(),
            access: Access::default(),
            responses: Arc::default(),
            drain: Duration::ZERO,
            drained: watch::Sender::new(false),
            intake: Intake::default(),
            metrics: Arc::default(),
            started: unix_time(),
        }
    }

    pub fn ids(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.name).chain(&self.aliases).map(String::as_str)
    }

    /// A request for any other model is served under the name.
    fn id(&self, asked: Option<&str>) -> &str {
        self.ids().find(|&id| Some(id) == asked).unwrap_or(&self.name)
    }
}

/// Answers every request with 503 until the model has `loaded`.
pub async fn await_model(
    listener: std::net::TcpListener,
    access: Access,
    loaded: impl Future<Output = ()>,
) -> Result<()> {
    connection::accept(listener, gate::closed(access), Intake::default().patience, loaded).await?;
    Ok(())
}

/// Answers on `listener` until `shutdown` resolves, and then drains.
pub async fn serve(listener: std::net::TcpListener, served: Served, shutdown: impl Future<Output = ()>) -> Result<()> {
    let served = Arc::new(served);
    let accepting = connection::accept(listener, router(served.clone()), served.intake.patience, shutdown);
    let connections = accepting.await.context("the server failed")?;
    // An engine that has failed finishes nothing.
    let drain = if served.engine.status().fault.is_some() { Duration::ZERO } else { served.drain };
    timeout(drain, connections.ended()).await.ok();
    served.drained.send_replace(true);
    timeout(LAST_WORDS, connections.ended()).await.ok();
    Ok(())
}

fn router(served: Arc<Served>) -> Router {
    let routes = Router::new()
        .route("/chat/completions", post(openai::chat_completions))
        .route("/completions", post(openai::completions))
        .route("/decisions", post(decisions::decide))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/models", get(status::models))
        .route("/models/{*id}", get(status::model))
        .route("/metrics", get(metrics::scrape))
        .route("/dashboard", get(dashboard::page))
        .route("/stats", get(dashboard::stats))
        .route("/health", get(status::health))
        // Claude Code probes these with HEAD.
        .route("/", get(status::health))
        .route("/api/hello", get(status::health))
        .with_state(served.clone());
    gate::guard(routes.merge(responses::routes()).merge(messages::routes()), served)
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}
