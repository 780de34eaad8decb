//! Results that are kept with a run.

use gloo_net::http::Request as Http;
use leptos::{prelude::*, task::spawn_local};
use shared::api::Kept;

use crate::{run::Run, source::Source};

/// The results that were saved into the run, and a button that saves this one.
pub fn kept(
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
