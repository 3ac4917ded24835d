//! `/dashboard`, one page that holds no data and loads nothing else, and `/stats`, which it polls.

use std::sync::{Arc, LazyLock};

use axum::Json;
use axum::extract::State;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, REFERRER_POLICY};
use axum::response::{Html, IntoResponse};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::{Served, status};
use crate::engine::{Budget, Status};

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = concat!(include_str!("api.js"), include_str!("gauges.js"), include_str!("chat.js"));

static PAGE: LazyLock<String> = LazyLock::new(|| {
    include_str!("page.html")
        .replace("<style></style>", &format!("<style>{STYLE}</style>"))
        .replace("<script></script>", &format!("<script type=\"module\">{SCRIPT}</script>"))
});

/// Should a reply ever reach the page as markup, it could still run nothing and fetch nothing.
static POLICY: LazyLock<String> = LazyLock::new(|| {
    let [style, script] = [STYLE, SCRIPT].map(|text| STANDARD.encode(Sha256::digest(text)));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; connect-src 'self'; \
         img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
});

/// How the model was loaded.
#[derive(Default)]
pub struct Setup {
    /// The labelled lines that `serve` prints.
    pub summary: Vec<(&'static str, String)>,
    pub budget: Budget,
}

pub async fn page() -> impl IntoResponse {
    let headers =
        [(CONTENT_SECURITY_POLICY, POLICY.as_str()), (CACHE_CONTROL, "no-cache"), (REFERRER_POLICY, "no-referrer")];
    (headers, Html(PAGE.as_str()))
}

pub async fn stats(State(served): State<Arc<Served>>) -> Json<Value> {
    let (status, Setup { summary, budget }) = (served.engine.status(), &served.setup);
    let mut stats = status::report(&served, &status);
    stats["finished_prompt_tokens_total"] = status.finished_prompt_tokens.into();
    stats["setup"] = Map::from_iter(summary.iter().map(|(label, words)| (label.to_string(), json!(words)))).into();
    stats["memory"] = memory(budget, &status);
    Json(stats)
}

/// In bytes, as the budget counts them.
fn memory(budget: &Budget, status: &Status) -> Value {
    json!({
        "budget": budget.free,
        "model": budget.fixed,
        "requests": status.pages_in_use * budget.page + status.running * budget.sequence,
        "cache": status.pages_cached * budget.page + status.snapshots * budget.sequence,
    })
}
