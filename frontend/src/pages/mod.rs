//! One page per experiment.

mod detection;
mod dynamics;
mod evals;
mod lab;
mod lens;
mod overview;
mod playground;
mod probes;
mod steering;
mod storage;

use leptos::prelude::*;

pub struct Page {
    /// In links.
    pub name: &'static str,
    pub title: &'static str,
    pub view: fn() -> AnyView,
    /// Whether it shows a run, and so can show two side by side.
    pub needs_run: bool,
}

pub static PAGES: &[Page] = &[
    Page { name: "overview", title: "Overview", view: overview::page, needs_run: true },
    Page { name: "evals", title: "Evals", view: evals::page, needs_run: true },
    Page { name: "probes", title: "Probes", view: probes::page, needs_run: true },
    Page { name: "lab", title: "Probe lab", view: lab::page, needs_run: false },
    Page { name: "lens", title: "Lens", view: lens::page, needs_run: true },
    Page { name: "steering", title: "Steering", view: steering::page, needs_run: true },
    Page { name: "detection", title: "Detection", view: detection::page, needs_run: true },
    Page { name: "dynamics", title: "Dynamics", view: dynamics::page, needs_run: true },
    Page { name: "storage", title: "Storage", view: storage::page, needs_run: true },
    Page { name: "playground", title: "Playground", view: playground::page, needs_run: false },
];

fn heading(title: impl Into<String>, lede: impl Into<String>) -> AnyView {
    view! { <h1>{title.into()}</h1><p class="lede">{lede.into()}</p> }.into_any()
}

/// A headline figure on the overview, which leads to its page.
fn card(page: &'static str, title: &'static str, figure: String, reading: String) -> AnyView {
    let link = crate::link::Link::get();
    view! { <a class="card" href=move || link.to_page(page)><h3>{title}</h3><b>{figure}</b><span>{reading}</span></a> }.into_any()
}
