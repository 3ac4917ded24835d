//! Anthropic's Messages: `request` and `blocks` translate a body to a job, and `reply` translates its updates back.

mod blocks;
mod reply;
mod request;
#[cfg(test)]
mod tests;

use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use serde_json::{Value, json};

use super::error::ApiError;
use super::exchange::Incoming;
use super::sse;
use reply::Reply;

pub fn routes() -> Router {
    Router::new().route("/messages", post(create)).route("/messages/count_tokens", post(count_tokens))
}

async fn create(incoming: Incoming) -> Result<Response, ApiError> {
    let prepared = incoming.prepare(|exchange, mut fields| {
        let max_tokens = fields.count("max_tokens")?.ok_or_else(|| fields.error("max_tokens", "is required"))?;
        let streamed = fields.boolean("stream")? == Some(true);
        Ok((exchange.start(request::job(fields, Some(max_tokens))?)?, streamed))
    });
    let (generation, streamed) = prepared.await?;
    let reply = Reply::new(&generation);
    if streamed {
        return Ok(sse::respond(generation.updates(), reply));
    }
    Ok(Json(sse::absorb(generation, reply).await?.into_json()).into_response())
}

async fn count_tokens(incoming: Incoming) -> Result<Json<Value>, ApiError> {
    let tokens = incoming.prepare(|exchange, mut fields| {
        // Clients count the body that they are about to send.
        fields.take("max_tokens");
        exchange.prompt_tokens(request::job(fields, None)?)
    });
    Ok(Json(json!({"input_tokens": tokens.await?.len()})))
}
