//! The playground: steered and plain text side by side, each with its lens filling in.

mod stream;

use std::sync::Arc;

use gloo_net::http::Request as Http;
use leptos::{prelude::*, task::spawn_local};
use shared::{
    api::{Generate, Kept, ServedModel},
    geometry::Geometry,
    npy::Array,
    request::{Change, Edit, Read, Request, Sampling, Spans, Tap},
    results::steering::{ConceptVectors, VECTORS, vector_path},
    site::{Loop, Part, Point, Site},
    study::ChatSettings,
    vector,
};
use web_sys::AbortController;

use super::{heading, lens};
use crate::{
    Server,
    controls::{checkbox, input, select, slider, with_default},
    link::Link,
    run::{Run, failure, notice},
    source::Source,
};
use stream::{Reply, stream};

const PROMPT: &str = "Describe a train station in two sentences.";
const ALPHA: f64 = 0.2;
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

fn name(concept: &ConceptVectors, depth: usize) -> String {
    format!("{} at resid.{depth}", concept.concept)
}

/// One of the run's vectors, as the link asks for it.
struct Push {
    concept: String,
    depth: usize,
    /// Per loop.
    lengths: Vec<f64>,
    into: Option<usize>,
}

impl Push {
    fn of(link: Link, concepts: Arc<Vec<ConceptVectors>>) -> Option<Self> {
        let (wanted, alpha) =
            (link.value::<String>("vector"), link.value("alpha").unwrap_or(ALPHA));
        let mut all = concepts
            .iter()
            .flat_map(|concept| concept.depths.iter().map(move |vectors| (concept, vectors)));
        let (concept, vectors) = all.find(|(concept, vectors)| {
            wanted.as_ref().is_none_or(|wanted| *wanted == name(concept, vectors.depth))
        })?;
        Some(Self {
            concept: concept.concept.clone(),
            depth: vectors.depth,
            lengths: vectors.state_norms.iter().map(|norm| alpha * norm).collect(),
            into: link.value("into"),
        })
    }

    /// A loop past those that the run had takes the last one's vector.
    async fn edits(&self, run: &Source, loops: usize) -> Result<Vec<Edit>, String> {
        let mut edits = Vec::new();
        for index in self.into.map_or(0..loops, |only| only.saturating_sub(1)..only) {
            let (site, own) = (
                |index| Site {
                    point: Part::Resid.at(self.depth),
                    only: Some(Loop::from_index(index)),
                },
                index.min(self.lengths.len() - 1),
            );
            let file = run.bytes(&vector_path(&self.concept, site(own))).await?;
            let direction: Vec<_> = Array::parse(&file)
                .map_err(|error| error.to_string())?
                .values()
                .map(|x| x as f32)
                .collect();
            edits.push(Edit {
                site: site(index),
                positions: Spans::all(),
                change: Change::Add(vector::with_norm(&direction, self.lengths[own] as f32)),
            });
        }
        Ok(edits)
    }
}

/// The results that were saved into the run, and a button that saves this one.
fn kept(
    api: StoredValue<Source>,
    finished: Signal<Option<Kept>>,
    problem: RwSignal<Option<String>>,
) -> Option<AnyView> {
    let Source::Host { base, .. } = Run::get().source.get_untracked()? else { return None };
    let run = web_sys::js_sys::decode_uri_component(base.strip_prefix("api/runs/")?).ok()?;
    let path = StoredValue::new(format!("playground/{run}"));
    let all = LocalResource::new(move || {
        let (api, path) = (api.get_value(), path.get_value());
        async move { api.json::<Vec<Kept>>(&path).await.unwrap_or_default() }
    });
    let save = move |_| {
        let Some(kept) = finished.get_untracked() else { return };
        let request = api.with_value(|api| api.request(Http::post, &path.get_value()).json(&kept));
        spawn_local(async move {
            let is_saved =
                async { request.ok()?.send().await.ok().filter(|response| response.ok()) }
                    .await
                    .is_some();
            if is_saved {
                all.refetch()
            } else {
                problem.set(Some("The result could not be saved into the run's folder.".into()))
            }
        });
    };
    let row = |kept: Kept| view! { <tr><td><a href=format!("#{}", kept.settings)>"settings"</a></td><td>{kept.plain}</td><td>{kept.steered}</td></tr> };
    let section = view! {
        <div class="controls"><button disabled=move || finished.with(Option::is_none) on:click=save>"Save into the run"</button></div>
        <table aria-label="Saved results"><tbody>{move || all.get().unwrap_or_default().into_iter().map(row).collect_view()}</tbody></table>
    };
    Some(section.into_any())
}
