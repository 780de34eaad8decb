//! Inputs whose values live in the link, and plain tables.

use std::{ops::RangeInclusive, time::Duration};

use leptos::prelude::*;

use crate::link::Link;

/// Options are (value, label), and the first is the default. A change also clears `resets`.
pub fn select_resetting(
    label: &'static str,
    key: &'static str,
    options: Vec<(String, String)>,
    resets: &'static [&'static str],
) -> AnyView {
    let (link, chosen) = (Link::get(), Link::get().watch(key));
    let option = |(index, (value, text)): (usize, (String, String))| {
        let own = value.clone();
        let is_chosen = move || chosen.get().map_or(index == 0, |chosen| chosen == own);
        view! { <option value=value prop:selected=is_chosen>{text}</option> }
    };
    let change = move |event| {
        let value = event_target_value(&event);
        link.set(&Vec::from_iter(
            resets.iter().map(|&key| (key, "")).chain([(key, value.as_str())]),
        ));
    };
    view! {
        <label>
            <span class="note">{label}" "</span>
            <select on:change=change>{options.into_iter().enumerate().map(option).collect_view()}</select>
        </label>
    }
    .into_any()
}

pub fn select(label: &'static str, key: &'static str, options: Vec<(String, String)>) -> AnyView {
    select_resetting(label, key, options, &[])
}

/// Options whose first stands for no choice.
pub fn with_default(
    name: &str,
    options: impl IntoIterator<Item = (String, String)>,
) -> Vec<(String, String)> {
    [(String::new(), name.into())].into_iter().chain(options).collect()
}

pub fn slider(
    label: &'static str,
    key: &'static str,
    range: RangeInclusive<f64>,
    step: f64,
    default: f64,
) -> AnyView {
    let link = Link::get();
    let (value, change) = (
        move || link.value(key).unwrap_or(default).to_string(),
        move |event| link.set(&[(key, &event_target_value(&event))]),
    );
    view! { <label><span class="note">{label}" "</span><input type="range" min=*range.start() max=*range.end() step=step prop:value=value on:input=change /><output>{value}</output></label> }.into_any()
}

/// The address never holds the server's token.
pub fn copy_link() -> AnyView {
    let text = RwSignal::new("Copy link");
    let copy = move |_| {
        // Only a secure page has a clipboard.
        let copied = window().is_secure_context().then(|| {
            window().navigator().clipboard().write_text(&location().href().unwrap_or_default())
        });
        text.set(if copied.is_some() { "Copied" } else { "Copy the address above" });
        set_timeout(move || text.set("Copy link"), Duration::from_secs(2));
    };
    view! { <span class="save"><button on:click=copy>{text}</button></span> }.into_any()
}

pub fn checkbox(label: &'static str, key: &'static str) -> AnyView {
    let (link, on) = (Link::get(), Link::get().watch(key));
    let change =
        move |event| link.set(&[(key, if event_target_checked(&event) { "1" } else { "" })]);
    view! { <label><input type="checkbox" prop:checked=move || on.get().is_some() on:change=change />{label}</label> }.into_any()
}

/// `kind` is the input's type. `default` shows while the link has no value.
pub fn input(
    label: &'static str,
    key: &'static str,
    kind: &'static str,
    default: String,
) -> AnyView {
    let (link, value) = (Link::get(), Link::get().watch(key));
    let change = move |event| link.set(&[(key, &event_target_value(&event))]);
    // A number or an address is of no use until it is whole.
    let (on_input, on_change) = (
        move |event| {
            if kind == "search" {
                change(event)
            }
        },
        move |event| {
            if kind != "search" {
                change(event)
            }
        },
    );
    view! { <label><span class="note">{label}" "</span><input type=kind min="0" step="any" placeholder=default prop:value=move || value.get().unwrap_or_default() on:input=on_input on:change=on_change /></label> }.into_any()
}

/// The part of a list that is on show, and buttons that move through it.
pub fn pager(listed: Memo<Vec<usize>>, size: usize) -> (Memo<Vec<usize>>, AnyView) {
    let (link, from) = (Link::get(), Link::get().parsed::<usize>("from"));
    let start =
        Memo::new(move |_| from.get().filter(|&from| from < listed.with(Vec::len)).unwrap_or(0));
    let buttons = move || {
        let (start, count) = (start.get(), listed.with(Vec::len));
        let (end, go) = (count.min(start + size), move |to: usize| {
            move |_| link.set(&[("from", &to.to_string())])
        });
        (count > size).then(|| view! {
            <div class="controls">
                <button disabled=start == 0 on:click=go(start.saturating_sub(size))>"Earlier"</button>
                <span class="note">{format!("{}–{end} of {count}", start + 1)}</span>
                <button disabled=end == count on:click=go(end)>"Later"</button>
            </div>
        })
    };
    (
        Memo::new(move |_| listed.get().into_iter().skip(start.get()).take(size).collect()),
        buttons.into_any(),
    )
}

pub fn table(header: &[&str], rows: Vec<Vec<String>>) -> AnyView {
    let row = |cells: Vec<String>| view! { <tr>{cells.into_iter().map(|cell| view! { <td>{cell}</td> }).collect_view()}</tr> };
    view! {
        <div class="scrolls">
            <table>
                <thead><tr>{header.iter().map(|&name| view! { <th>{name.to_owned()}</th> }).collect_view()}</tr></thead>
                <tbody>{rows.into_iter().map(row).collect_view()}</tbody>
            </table>
        </div>
    }
    .into_any()
}

/// The start of a text, on one line.
pub fn shorten(text: &str, most: usize) -> String {
    let line = text.lines().next().unwrap_or_default();
    if line.chars().count() > most {
        line.chars().take(most).chain(['…']).collect()
    } else {
        line.into()
    }
}
