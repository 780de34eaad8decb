//! The engine's own requests: answered as a stream of events, or whole as arrays.

use std::{convert::Infallible, sync::Arc};

use axum::{
    Json, Router,
    body::Body,
    extract::{Path, State},
    http::{StatusCode, header},
    response::IntoResponse,
    routing::{get, post},
};
use engine::{Outcomes, Update, checkpoint::TextStream};
use futures_util::StreamExt;
use shared::{
    api::{Event, Generate, ServedModel},
    npy,
    request::{Read, Request, Tap},
};
use studies::positions;

use super::{
    Refusal, arrays,
    live::{Live, Model},
};

pub fn router() -> Router<Option<Arc<Live>>> {
    Router::new()
        .route("/model", get(model))
        .route("/generate", post(generate))
        .route("/arrays", post(all_arrays))
        .route("/arrays/{*name}", post(one_array))
}

async fn model(State(live): State<Option<Arc<Live>>>) -> Json<Option<ServedModel>> {
    Json(live.map(|live| live.model.clone()))
}

/// The request, and a name for each of its taps.
fn resolve(
    live: &Live,
    Generate { prompt, chat, steer, capture, positions, mut request }: Generate,
) -> Result<(Request, Vec<String>), Refusal> {
    if let Some(prompt) = prompt {
        if !request.tokens.is_empty() {
            return Err(Refusal::bad("give a prompt or tokens, not both"));
        }
        request.tokens = live.checkpoint.prompt(&prompt, &chat)?;
        request
            .sampling
            .iter_mut()
            .for_each(|sampling| sampling.stop.extend(&live.checkpoint.stop_tokens));
        let shift =
            |position: usize| position.saturating_add(request.tokens.len().saturating_sub(1));
        request
            .taps
            .iter_mut()
            .flat_map(|tap| &mut tap.positions.0)
            .for_each(|span| *span = shift(span.start)..shift(span.end));
    }
    let sites = live.geometry(&request)?.expand(&capture).map_err(Refusal::bad)?;
    request.edits.extend(live.edits(&steer, &request)?);
    let spans = positions::to_read(
        &positions,
        &request.tokens,
        request.tokens.len(),
        &live.checkpoint.tokenizer,
    )?;
    if !sites.is_empty() {
        positions::require_any(&spans, request.most_positions(), &positions, "0")?;
    }
    let names = (0..request.taps.len())
        .map(|index| format!("tap.{index}"))
        .chain(sites.iter().map(ToString::to_string))
        .collect();
    request.taps.extend(sites.into_iter().map(|site| Tap {
        site,
        positions: spans.clone(),
        read: Read::Values,
    }));
    Ok((request, names))
}

async fn generate(
    Model(live): Model,
    Json(asked): Json<Generate>,
) -> Result<impl IntoResponse, Refusal> {
    let (request, _) = live.aside(|live| resolve(live, asked)).await?;
    if request.taps.iter().any(|tap| matches!(tap.read, Read::Values)) {
        return Err(Refusal::bad(
            "a stream carries reduced taps only. /api/arrays gives whole activations",
        ));
    }
    let (updates, mut text) = (live.submit(vec![request])?.remove(0), TextStream::default());
    let lines = updates.map(move |update| {
        let failed = |refusal: Refusal| Event { error: Some(refusal.message), ..Event::default() };
        let event = update.map_or_else(failed, |update| event(&live, update, &mut text));
        Ok::<_, Infallible>(format!("{}\n", serde_json::json!(event)))
    });
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)))
}

fn event(live: &Live, update: Update, text: &mut TextStream) -> Event {
    let tokenizer = &live.checkpoint.tokenizer;
    let text = text.push(tokenizer, update.word(), update.is_last);
    let Update { token, readings, stop, .. } = update;
    let named = readings
        .iter()
        .filter_map(|reading| reading.readout())
        .flat_map(|readout| &readout.top)
        .map(|(id, _)| *id);
    let vocabulary = named.chain(token).map(|id| (id, tokenizer.piece(id))).collect();

    Event { token, text, readings, vocabulary, stop, error: None }
}

/// Each `.npy` file of a request's answer, by name.
async fn run(live: &Arc<Live>, asked: Generate) -> Result<Vec<(String, Vec<u8>)>, Refusal> {
    let (request, names) = live.aside(|live| resolve(live, asked)).await?;
    let (mut updates, mut open) =
        (live.submit(vec![request.clone()])?.remove(0), Outcomes::default());
    while let Some(update) = updates.next().await {
        if let Some((_, outcome)) = open.add(update?) {
            let model = live.geometry(&request)?;
            return Ok(arrays::of(&request, &names, &outcome, &model, &live.checkpoint.tokenizer));
        }
    }
    Err(Refusal::internal("the engine has stopped"))
}

async fn all_arrays(Model(live): Model, Json(asked): Json<Generate>) -> Result<Vec<u8>, Refusal> {
    let archive = npy::archive(run(&live, asked).await?, npy::CompressionMethod::Stored);
    archive.map_err(Refusal::internal)
}

async fn one_array(
    Model(live): Model,
    Path(name): Path<String>,
    Json(asked): Json<Generate>,
) -> Result<Vec<u8>, Refusal> {
    let mut arrays = run(&live, asked).await?;
    match arrays.iter().position(|(own, _)| own == name.trim_end_matches(".npy")) {
        Some(index) => Ok(arrays.swap_remove(index).1),
        None => {
            let names = Vec::from_iter(arrays.into_iter().map(|(name, _)| name)).join(", ");
            Err(Refusal::new(
                StatusCode::NOT_FOUND,
                format!("this request has no array `{name}`. It has: {names}"),
            ))
        }
    }
}
