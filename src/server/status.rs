//! The routes that describe the server: `/v1/models` and `/health`.

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use chrono::{DateTime, SecondsFormat};
use serde_json::{Value, json};

use super::Served;
use super::access::Caller;
use super::error::ApiError;
use crate::engine::Status;

pub async fn models(State(served): State<Arc<Served>>) -> Json<Value> {
    let all: Vec<_> = served.ids().map(|id| describe(&served, id)).collect();
    let (first, last) = (served.ids().next(), served.ids().last());
    Json(json!({"object": "list", "data": all, "has_more": false, "first_id": first, "last_id": last}))
}

pub async fn model(
    State(served): State<Arc<Served>>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(|rejection| ApiError::invalid(rejection.body_text()))?;
    let known = served.ids().find(|known| *known == id);
    known.map(|id| Json(describe(&served, id))).ok_or_else(|| ApiError::unknown_model(&id))
}

/// With OpenAI's fields and Anthropic's, since their clients ask at the same path.
fn describe(served: &Served, id: &str) -> Value {
    let context = served.engine.context();
    let started = DateTime::from_timestamp(served.started as i64, 0).unwrap_or_default();
    json!({
        "id": id,
        "object": "model",
        "created": served.started,
        "owned_by": "tensorfold",
        "context_length": context,
        "max_model_len": context,
        "type": "model",
        "display_name": id,
        "created_at": started.to_rfc3339_opts(SecondsFormat::Secs, true),
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": context,
    })
}

pub async fn health(
    State(served): State<Arc<Served>>,
    Extension(caller): Extension<Caller>,
) -> (StatusCode, Json<Value>) {
    let status = served.engine.status();
    let code = if status.fault.is_none() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    let is_stranger = matches!(caller, Caller::Stranger);
    (code, Json(if is_stranger { json!({"status": word(&status)}) } else { report(&served, &status) }))
}

fn word(status: &Status) -> &'static str {
    if status.fault.is_none() { "ok" } else { "stopped" }
}

pub fn report(served: &Served, status: &Status) -> Value {
    let mut health = json!({
        "status": word(status),
        "model": served.name,
        "model_ids": served.ids().collect::<Vec<_>>(),
        "system_fingerprint": served.fingerprint,
        "context_length": served.engine.context(),
        "busy": status.running + status.queued() > 0,
        "requests_running": status.running,
        "requests_waiting": status.queued(),
        "requests_total": status.requests,
        "prompt_tokens_total": status.prompt_tokens,
        "cached_tokens_total": status.cached_tokens,
        "completion_tokens_total": status.completion_tokens,
        "prefill_seconds_total": status.prefill.as_secs_f64(),
        "decode_seconds_total": status.decode.as_secs_f64(),
        "rounds_total": status.counts.rounds,
        "drafted_total": status.counts.drafted,
        "accepted_total": status.counts.accepted,
    });
    if let Some(fault) = &status.fault {
        health["fault"] = fault.as_str().into();
    }
    health
}
