//! The playground: steered and plain text side by side, each with its lens filling in.

mod kept;
mod push;
mod stream;

use std::sync::Arc;

use leptos::{prelude::*, task::spawn_local};
use shared::{
    api::{Generate, Kept, ServedModel},
    geometry::Geometry,
    request::{Read, Request, Sampling, Spans, Tap},
    results::steering::{ConceptVectors, VECTORS},
    site::Point,
    study::ChatSettings,
};
use web_sys::AbortController;

use super::{heading, lens};
use crate::{
    controls::{checkbox, input, select, slider, with_default},
    link::Link,
    run::{Run, failure, notice},
    source::{Server, Source},
};
use kept::kept;
use push::{ALPHA, Push, name};
use stream::{Reply, stream};

const PROMPT: &str = "Describe a train station in two sentences.";

const MAX_TOKENS: usize = 64;

pub fn page() -> AnyView {
    let Server(api) = expect_context();
    let served = LocalResource::new(move || {
        let api = api.clone();
        async move { Some((api.as_ref()?.json::<Option<ServedModel>>("model").await.ok()??, api?)) }
    });
    view! {
        {heading("Playground", "The same prompt and the same sampling noise, with and without a steering vector.")}
        {move || match served.get() {
            Some(Some((model, api))) => untrack(|| live(model, api)),
            Some(None) => notice("This page needs a live model. Start one with `looplens serve RUN --model MODEL`."),
            None => notice("Loading…"),
        }}
    }
    .into_any()
}

fn live(model: ServedModel, api: Source) -> AnyView {
    let (link, run) = (Link::get(), Run::get());
    let (api, geometry, concepts) = (
        StoredValue::new(api),
        StoredValue::new(model.geometry.clone()),
        RwSignal::new(Arc::default()),
    );
    let (replies, problem) =
        ([(); 2].map(|()| RwSignal::new(Reply::default())), RwSignal::new(None));
    let (controller, under_way) =
        (StoredValue::new_local(None::<AbortController>), RwSignal::new(0));
    let stop = move || {
        _ = controller.try_with_value(|controller| controller.as_ref().map(AbortController::abort))
    };
    on_cleanup(stop);
    let settings = StoredValue::new(String::new());
    let start = move |_| {
        stop();
        settings.set_value(location().hash().unwrap_or_default().replace('#', ""));
        controller.set_value(AbortController::new().ok());
        problem.set(None);
        for (reply, is_steered) in replies.into_iter().zip([false, true]) {
            let Some(signal) = controller
                .with_value(|controller| controller.as_ref().map(AbortController::signal))
            else {
                return;
            };
            let (mut asked, push) = (
                ask(link, &geometry.get_value()),
                Push::of(link, concepts.get_untracked()).filter(|_| is_steered),
            );
            let (api, source) = (api.get_value(), run.source.get_untracked());
            reply.set(Reply::default());
            if is_steered && push.is_none() {
                continue;
            }
            under_way.update(|count| *count += 1);
            spawn_local(async move {
                let written = async {
                    if let Some((push, source)) = push.zip(source) {
                        asked.request.edits =
                            push.edits(&source, asked.request.loops.unwrap_or(1)).await?;
                    }
                    stream(&api, &asked, &signal, reply).await
                };
                written
                    .await
                    .err()
                    .filter(|_| !signal.aborted())
                    .into_iter()
                    .for_each(|error| _ = problem.try_set(Some(error)));
                under_way.try_update(|count| *count -= 1);
            });
        }
    };
    let own = (model.id.clone(), model.geometry.clone());
    let steering = run.file(
        VECTORS,
        || notice("Serve a run that has steering vectors to steer here."),
        move |all: Arc<Vec<ConceptVectors>>| {
            if run.manifest.with_untracked(|made| {
                made.as_ref().is_none_or(|made| {
                    made.study.model.id != own.0 || made.model.geometry.core != own.1.core
                })
            }) {
                return notice(
                    "This run's vectors were made for another model, or other looped layers.",
                );
            }
            let options = all
                .iter()
                .flat_map(|c| c.depths.iter().map(|d| name(c, d.depth)))
                .map(|name| (name.clone(), name))
                .collect();
            let loops = all
                .first()
                .and_then(|concept| concept.depths.first())
                .map_or(0, |depth| depth.state_norms.len());
            concepts.set(all);
            let into = with_default(
                "every loop",
                (1..=loops).map(|n| (n.to_string(), format!("loop {n}"))),
            );
            (
                select("Vector", "vector", options),
                select("Into", "into", into),
                slider("Alpha", "alpha", -1.0..=1.0, 0.05, ALPHA),
            )
                .into_any()
        },
    );
    let side = |title: &'static str, reply: RwSignal<Reply>| {
        view! {
            <section aria-label=title>
                <h3>{title}</h3>
                <pre>{move || reply.with(|reply| format!("{}{}", reply.text, if reply.is_cut_off { " […]" } else { "" }))}</pre>
                {move || reply.with(|reply| lens::columns(&reply.lens))}
            </section>
        }
    };
    let finished = Signal::derive(move || {
        let [plain, steered] = replies.map(|reply| reply.with(|reply| reply.text.clone()));
        (under_way.get() == 0 && !plain.is_empty()).then(|| Kept {
            settings: settings.get_value(),
            plain,
            steered,
        })
    });
    let most_loops = if model.geometry.loops > 1 { 2 * model.geometry.loops } else { 1 };
    view! {
        <p class="note">{format!("{}: {}.", model.id, model.geometry.describe())}</p>
        <textarea aria-label="Prompt" rows="3" prop:value=move || link.value("prompt").unwrap_or(PROMPT.to_string()) on:change=move |event| link.set(&[("prompt", &event_target_value(&event))]) />
        <div class="controls">
            {slider("Loops", "loops", 1.0..=most_loops as f64, 1.0, model.geometry.loops as f64)}
            {slider("Temperature", "temperature", 0.0..=1.5, 0.1, 0.0)}
            {input("Tokens", "tokens", "number", MAX_TOKENS.to_string())}
            {checkbox("No chat template", "raw")}
        </div>
        <div class="controls">{steering}</div>
        <div class="controls">
            <button class="primary" on:click=start>"Generate"</button>
            <button disabled=move || under_way.get() == 0 on:click=move |_| stop()>"Stop"</button>
        </div>
        {move || problem.get().map(failure)}
        <div class="figures">{side("Plain", replies[0])}{side("Steered", replies[1])}</div>
        <p class="note">"Under each token is the likeliest one after each loop, shaded by the probability of the token that was written."</p>
        {kept(api, finished, problem)}
    }
    .into_any()
}

fn ask(link: Link, model: &Geometry) -> Generate {
    let sampling = Sampling {
        temperature: link.value("temperature").unwrap_or(0.0),
        ..Sampling::greedy(link.value("tokens").unwrap_or(MAX_TOKENS))
    };
    let lens =
        Tap { site: Point::Logits.into(), positions: Spans::all(), read: Read::Readout { top: 5 } };
    Generate {
        prompt: link.value("prompt").or(Some(PROMPT.into())),
        chat: ChatSettings { raw: link.value::<u8>("raw").is_some(), ..ChatSettings::default() },
        request: Request {
            loops: link.value("loops").or(Some(model.loops)),
            taps: vec![lens],
            sampling: Some(sampling),
            ..Request::default()
        },
        ..Generate::default()
    }
}
