//! The looplens viewer. It knows only the run folder's files, wherever they are served from.

mod charts;
mod controls;
mod link;
mod pages;
mod run;
mod source;

use leptos::{context::Provider, mount::mount_to_body, prelude::*, task::spawn_local};

use link::Link;
use pages::{PAGES, Page};
use run::Run;
use source::{Origin, Server, Source};

fn main() {
    // A run from elsewhere may hold anything, and must never leave a page that only looks alive.
    std::panic::set_hook(Box::new(|panic| {
        console_error_panic_hook::hook(panic);
        let text = "The viewer cannot show this. The run may be damaged, or not made by looplens. Go back and reload.";
        document().body().into_iter().for_each(|body| {
            body.set_inner_html(&format!(r#"<p class="notice failed" role="alert">{text}</p>"#))
        });
    }));
    document().get_element_by_id("starting").into_iter().for_each(|notice| notice.remove());
    mount_to_body(app);
}

fn app() -> impl IntoView {
    let link = Link::provide();
    let (api, hosted) = match Origin::of_page() {
        Origin::Server(api) => (Some(api), None),
        Origin::Static(run) => (None, Some(run)),
    };
    provide_context(Server(api.clone()));
    let (names, problem, picked) =
        (RwSignal::new(Vec::<String>::new()), RwSignal::new(None), RwSignal::new(None));
    if let Some(api) = api.clone() {
        spawn_local(async move {
            match api.json::<Vec<String>>("runs").await {
                Ok(list) if list.is_empty() => problem.set(Some("This server has no runs. Open a folder, or use the probe lab or the playground.".into())),
                listed => listed.map_or_else(|error| problem.set(Some(error)), |list| names.set(list)),
            }
        });
    }
    // A run is named as the server lists it, or by its address.
    let find = StoredValue::new(move |name: String| {
        if name.contains('/') {
            Some(Source::at(&name))
        } else {
            Some(api.as_ref()?.within("runs").within(&name))
        }
    });
    let (chosen, beside) = (link.watch("run"), link.watch("beside"));
    Effect::watch(move || chosen.get(), move |_, _, _| picked.set(None), false);
    let named = move || {
        find.with_value(|find| {
            find(chosen.get().or_else(|| names.with(|names| names.first().cloned()))?)
        })
    };
    let run = Run::new(Memo::new(move |_| picked.get().or(hosted.clone()).or_else(named)), problem);
    let second = Run::new(
        Memo::new(move |_| find.with_value(|find| find(beside.get()?))),
        RwSignal::new(None),
    );

    let page = link.watch("page");
    let current = Memo::new(move |_| {
        PAGES.iter().position(|p| Some(p.name) == page.get().as_deref()).unwrap_or(0)
    });
    let tab = |(index, page): (usize, &'static Page)| {
        let mark = move || (current.get() == index).then_some("page");
        view! { <a href=move || link.to_page(page.name) aria-current=mark>{page.title}</a> }
    };
    let is_paired = move || second.source.with(Option::is_some) && PAGES[current.get()].needs_run;
    view! {
        <header>
            <div>
                <strong>"looplens"</strong>
                <nav>{PAGES.iter().enumerate().map(tab).collect_view()}</nav>
                {controls::copy_link()}
            </div>
        </header>
        <main class:paired=is_paired>
            <section>{column(run, current)}</section>
            <Show when=is_paired><section aria-label="Second run">{column(second, current)}</section></Show>
        </main>
        <footer class="controls">{runs(names, picked)}</footer>
    }
}

/// The current page, for one run.
fn column(run: Run, current: Memo<usize>) -> impl IntoView {
    // A page is built again for another run, but not each time that a running study reports.
    let is_ready = move || run.manifest.with(Option::is_some);
    let shown = Memo::new(move |_| {
        (is_ready() || !PAGES[current.get()].needs_run)
            .then(|| (run.source.get(), is_ready(), current.get()))
    });
    view! {
        <Provider value=run>
            {move || run.problem.get().filter(|_| PAGES[current.get()].needs_run).map(run::failure)}
            {move || match shown.get() {
                Some((.., index)) => untrack(PAGES[index].view),
                None => run.problem.with(Option::is_none).then(|| run::notice("Loading the run…")).into_any(),
            }}
        </Provider>
    }
}

/// The choice of run, and of a second one beside it.
fn runs(names: RwSignal<Vec<String>>, picked: RwSignal<Option<Source>>) -> impl IntoView {
    let choices = move || {
        let options: Vec<_> = names.get().into_iter().map(|name| (name.clone(), name)).collect();
        match options.len() {
            0 | 1 => {
                controls::input("Beside it, the run at", "beside", "url", "https://…/run".into())
            }
            _ => (
                controls::select("Run", "run", options.clone()),
                controls::select("Beside it", "beside", controls::with_default("none", options)),
            )
                .into_any(),
        }
    };
    let pick = move |event| {
        picked.set(
            event_target::<web_sys::HtmlInputElement>(&event)
                .files()
                .as_ref()
                .map(Source::of_files),
        )
    };
    let folder = view! { <input type="file" on:change=pick /> }.attr("webkitdirectory", "");
    view! { {choices}<label><span class="note">"Open a run folder "</span>{folder}</label> }
}
