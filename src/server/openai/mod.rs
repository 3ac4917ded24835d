//! OpenAI's chat completions and completions.
//!
//! `request` makes a job, which each prompt runs under. Each generation is a `choice`, and `reply` puts the
//! choices together.

mod choice;
mod format;
mod messages;
mod reply;
mod request;
mod thinking;
mod tools;

use axum::response::Response;

use super::error::ApiError;
use super::exchange::{Exchange, Incoming};
use super::fields::Fields;
use super::generation::Generation;
use crate::chat::Prompt;
use choice::Choice;
use reply::Reply;
pub use request::chat_job;
use request::{Asked, Delivery};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    Chat,
    Completion,
}

pub async fn chat_completions(incoming: Incoming) -> Result<Response, ApiError> {
    answer(Route::Chat, incoming).await
}

pub async fn completions(incoming: Incoming) -> Result<Response, ApiError> {
    answer(Route::Completion, incoming).await
}

async fn answer(route: Route, incoming: Incoming) -> Result<Response, ApiError> {
    let (reply, generations, delivery) =
        incoming.prepare(move |exchange, fields| start(route, exchange, fields)).await?;
    match delivery {
        Delivery::Whole { keep } => reply.whole(generations, keep).await,
        Delivery::Streamed { usage_chunk } => Ok(reply.streamed(generations, usage_chunk)),
    }
}

fn start(route: Route, exchange: &Exchange, fields: Fields) -> Result<(Reply, Vec<Generation>, Delivery), ApiError> {
    let Asked { job, more_prompts, candidates, style, delivery } = request::parse(route, fields)?;
    let (mut choices, mut generations) = (Vec::new(), Vec::new());
    // One at a time, so that a schema past its limit is refused before it is copied for every prompt.
    let mut more_prompts = more_prompts.into_iter();
    for job in std::iter::successors(Some(job), |job| Some(job.for_prompt(more_prompts.next()?))) {
        let prompt = match &job.prompt {
            Prompt::Conversation(_) => String::new(),
            // It is refused below, so its text is not worth making.
            Prompt::Tokens(tokens) if tokens.len() > exchange.served.engine.context() => String::new(),
            Prompt::Text { text, .. } => text.clone(),
            Prompt::Tokens(tokens) => exchange.served.chat.decode(tokens),
        };
        let field = if route == Route::Chat { "messages" } else { "prompt" };
        let started = exchange.start_choices(job, candidates).map_err(|error| error.about(field))?;
        choices.extend(started.iter().map(|_| Choice::new(style.clone(), &prompt)));
        generations.extend(started);
    }
    let reply = Reply::new(route, &exchange.served, &generations[0], choices, candidates);
    Ok((reply, generations, delivery))
}
