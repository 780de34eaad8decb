//! OpenAI's completion and chat endpoints, over the same engine.

pub mod answer;
pub mod asked;
mod choice;

use std::{convert::Infallible, sync::Arc};

use axum::{
    Json, Router,
    body::{self, Body, Bytes},
    extract::Path,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    Refusal,
    live::{Live, Model},
};
use answer::{Answer, Form, ModelCard, Usage};
use asked::{Chat, Completion, Order};
use choice::{Choice, Delta};

/// Fields of several possible shapes are parsed by way of a tree, which takes many times their text.
const MAX_COMMAS: usize = 2_000_000;

pub fn router() -> Router<Option<Arc<Live>>> {
    Router::new()
        .route(
            "/models",
            get(async |Model(live): Model| Json(ModelCard::new(&live.model.id).in_a_list())),
        )
        .route("/models/{*id}", get(model))
        .route("/completions", post(|model, body| answer(model, body, Completion::order)))
        .route("/chat/completions", post(|model, body| answer(model, body, Chat::order)))
        .fallback(async || {
            Refusal::new(
                StatusCode::NOT_FOUND,
                "looplens serves models, completions and chat/completions",
            )
        })
}

async fn model(Model(live): Model, Path(id): Path<String>) -> Result<Json<ModelCard>, Refusal> {
    let missing =
        Refusal::new(StatusCode::NOT_FOUND, format!("this server's model is {}", live.model.id));
    (id == live.model.id).then(|| Json(ModelCard::new(&id))).ok_or(missing)
}

async fn answer<T: DeserializeOwned + 'static>(
    Model(live): Model,
    body: Bytes,
    order: fn(T, &Live) -> Result<Order, Refusal>,
) -> Result<Response, Refusal> {
    let read = move |live: &Live| {
        if body.iter().filter(|&&byte| byte == b',').count() > MAX_COMMAS {
            return Err(Refusal::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("a body may have at most {MAX_COMMAS} commas"),
            ));
        }
        order(serde_json::from_slice(&body).map_err(Refusal::bad)?, live)
    };
    let mut order = live.aside(read).await?;
    let form = Form {
        is_chat: order.is_chat,
        is_stream: order.stream,
        has_logprobs: order.logprobs.is_some(),
    };
    let (mut answer, count) = (form.answer(&live.model.id), order.requests.len());
    let mut deltas = deltas(&mut order, &live)?;
    if order.stream {
        let events = events(deltas, form, answer, order, live)
            .map(|data| Ok::<_, Infallible>(format!("data: {data}\n\n")));
        return Ok(([(header::CONTENT_TYPE, "text/event-stream")], Body::from_stream(events))
            .into_response());
    }

    let mut replies = Vec::from_iter((0..count).map(|_| Delta::default()));
    while let Some((index, delta)) = deltas.try_next().await? {
        replies[index].add(delta);
    }
    answer.usage =
        Some(Usage::new(order.prompt_tokens, replies.iter().map(|reply| reply.generated).sum()));
    answer.choices.extend(
        (0..)
            .zip(replies)
            .map(|(index, reply)| form.choice(index, true, reply, &live.checkpoint.tokenizer)),
    );
    Ok(Json(answer).into_response())
}

/// Every choice's deltas as they come. A choice that meets a stop string lets go of the engine.
fn deltas(
    order: &mut Order,
    live: &Arc<Live>,
) -> Result<impl Stream<Item = Result<(usize, Delta), Refusal>> + Unpin + use<>, Refusal> {
    let choices: Vec<_> =
        order.requests.iter().map(|request| Choice::new(order, request.tokens.clone())).collect();
    let streams =
        live.submit(std::mem::take(&mut order.requests))?.into_iter().zip(choices).enumerate();
    Ok(stream::select_all(streams.map(|(index, (updates, choice))| {
        let next = move |state: Option<(_, Choice, Arc<Live>)>| async move {
            let Some((mut updates, mut choice, live)) = state else { return Ok(None) };
            let stopped = Refusal::internal("the engine has stopped");
            let delta = choice.take(
                &TryStreamExt::try_next(&mut updates).await?.ok_or(stopped)?,
                &live.checkpoint.tokenizer,
            );
            let state = delta.finish.is_none().then_some((updates, choice, live));
            Ok(Some(((index, delta), state)))
        };
        Box::pin(stream::try_unfold(Some((updates, choice, live.clone())), next))
    })))
}

/// The data of each server-sent event.
fn events(
    deltas: impl Stream<Item = Result<(usize, Delta), Refusal>>,
    form: Form,
    empty: Answer,
    order: Order,
    live: Arc<Live>,
) -> impl Stream<Item = String> {
    let (mut begun, mut generated) = (std::collections::HashSet::new(), 0);
    let chunks = deltas.map(Some).chain(stream::iter([None])).filter_map(move |next| {
        let mut chunk = empty.clone();
        let data = match next {
            Some(Ok((index, delta))) => {
                generated += delta.generated;
                chunk.choices.push(form.choice(
                    index,
                    begun.insert(index),
                    delta,
                    &live.checkpoint.tokenizer,
                ));
                Some(json!(chunk))
            }
            Some(Err(refusal)) => Some(error(refusal.status, &refusal.message)),
            None => {
                chunk.usage = Some(Usage::new(order.prompt_tokens, generated));
                order.stream_usage.then(|| json!(chunk))
            }
        };
        std::future::ready(data.map(|data| data.to_string()))
    });
    chunks.chain(stream::iter(["[DONE]".into()]))
}

fn error(status: StatusCode, message: &str) -> Value {
    let kind = match status {
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        _ if status.is_server_error() => "server_error",
        _ => "invalid_request_error",
    };
    json!({"error": {"message": message, "type": kind, "param": null, "code": null}})
}

/// Gives every refusal the shape that these clients read, whichever layer made it.
pub async fn reword(response: Response) -> Response {
    if response.status().is_success() {
        return response;
    }
    let (mut parts, text) = response.into_parts();
    let text = body::to_bytes(text, usize::MAX).await.unwrap_or_default();
    parts.headers.remove(header::CONTENT_TYPE);
    parts.headers.remove(header::CONTENT_LENGTH);
    let message = if text.is_empty() {
        parts.status.to_string()
    } else {
        String::from_utf8_lossy(&text).into()
    };
    let error = error(parts.status, &message);
    (parts, Json(error)).into_response()
}
