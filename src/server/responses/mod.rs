//! OpenAI's Responses: `request`, `input` and `toolbox` translate a body to a job, `reply` and `item` translate its
//! updates back, and `store` keeps the result for later turns, on disk through `archive`.

pub mod archive;
mod input;
mod item;
mod reply;
mod request;
mod store;
mod stored;
#[cfg(test)]
mod tests;
mod toolbox;

use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::stream;
use serde_json::{Value, json};

use super::error::ApiError;
use super::exchange::Incoming;
use super::generation::random_id;
use super::sse;
use reply::Reply;
use request::Request;
pub use store::Store;

pub fn routes() -> Router {
    Router::new()
        .route("/responses", post(create))
        .route("/responses/input_tokens", post(count_tokens))
        .route("/responses/{id}", get(stored::retrieve).delete(stored::delete))
        .route("/responses/{id}/input_items", get(stored::input_items))
}

async fn create(incoming: Incoming) -> Result<Response, ApiError> {
    let prepared = incoming.prepare(|exchange, fields| {
        let store = exchange.served.responses.clone();
        let Request { job, streamed, settings, toolbox, input } = Request::parse(fields, &store)?;
        let input = input.map(|input| input.held_in(&exchange.served.intake)).transpose()?;
        let model = exchange.model(job.model.as_deref());
        let started = exchange.start(job).map_err(|error| error.about("input"));
        let reply = match &started {
            Ok(generation) => Reply::new(&generation.id, &model, settings, toolbox, input.map(|input| (store, input))),
            Err(_) => Reply::new(&random_id(), &model, settings, toolbox, None),
        };
        Ok((started, reply, streamed))
    });
    match prepared.await? {
        (Ok(generation), reply, true) => Ok(sse::respond(generation.updates(), reply)),
        (Ok(generation), reply, false) => Ok(Json(sse::absorb(generation, reply).await?.into_json()).into_response()),
        // Codex knows an overflow only as a failed response.
        (Err(error), reply, true) if error.is_overflow() => Ok(sse::respond(stream::iter([Err(error)]), reply)),
        (Err(error), ..) => Err(error),
    }
}

async fn count_tokens(incoming: Incoming) -> Result<Json<Value>, ApiError> {
    let tokens = incoming
        .prepare(|exchange, fields| exchange.prompt_tokens(Request::parse(fields, &exchange.served.responses)?.job));
    Ok(Json(json!({"object": "response.input_tokens", "input_tokens": tokens.await?.len()})))
}
