//! Charts, drawn as self-contained SVG so that what is saved is what was seen.

mod axis;
mod heatmap;
mod matrix;
mod plot;
mod save;

use leptos::{html::Div, prelude::*};

pub use axis::{Axis, Unit};
pub use heatmap::Heatmap;
pub use matrix::Matrix;
pub use plot::{Plot, Series};
pub use save::{save_bytes, save_csv};
pub use shared::stats::percent;

/// Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
const PALETTE: [&str; 8] =
    ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8c6bb1", "#b8a800"];
/// For controls.
pub const GREY: &str = "#858c94";

/// For values above and below what is neutral.
const BLUE: &str = "#08519c";
const ORANGE: &str = "#d55e00";

/// A title, and a name for each row or column of a grid.
pub type Side = (&'static str, Vec<String>);

/// A loop has the same colour everywhere, and nothing else has one.
pub fn loop_colour(index: usize) -> &'static str {
    PALETTE[index % PALETTE.len()]
}

/// The class and style that shade an element by a probability.
pub fn shade(probability: f32) -> (&'static str, String) {
    (if probability > 0.6 { "shaded deep" } else { "shaded" }, format!("--share: {probability:.3}"))
}

pub trait Chart {
    fn svg(&self) -> AnyView;
    /// A header and then the data.
    fn rows(&self) -> Vec<Vec<String>>;
}

/// A grid's data, with a row for each cell.
fn cell_rows(
    rows: &Side,
    columns: &Side,
    quantity: &str,
    values: impl Iterator<Item = impl Iterator<Item = f64>>,
) -> Vec<Vec<String>> {
    let mut data = vec![[rows.0, columns.0, quantity].map(String::from).into()];
    for (row, values) in rows.1.iter().zip(values) {
        data.extend(
            columns
                .1
                .iter()
                .zip(values)
                .map(|(column, value)| vec![row.clone(), column.clone(), value.to_string()]),
        );
    }
    data
}

/// A chart with a sentence that reads it, and a note on its sample.
pub fn figure(
    title: impl Into<String>,
    reading: String,
    sample: String,
    chart: impl Chart,
) -> AnyView {
    let (title, frame, rows) = (title.into(), NodeRef::<Div>::new(), chart.rows());
    let name = StoredValue::new(title.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "-"));
    let save_picture = move |kind: &'static str| {
        let svg = frame.get().and_then(|frame| frame.first_element_child());
        svg.into_iter().for_each(|svg| save::save_picture(svg, name.get_value(), kind));
    };
    let label = title.clone();
    view! {
        <figure aria-label=label>
            <figcaption><h3>{title}</h3><p>{reading}</p></figcaption>
            <div node_ref=frame>{chart.svg()}</div>
            <div class="note">
                {sample}" "
                <span class="save">
                    <button on:click=move |_| save_picture("svg")>"SVG"</button>
                    <button on:click=move |_| save_picture("png")>"PNG"</button>
                    <button on:click=move |_| save_csv(&name.get_value(), &rows)>"CSV"</button>
                </span>
            </div>
        </figure>
    }
    .into_any()
}

pub fn canvas(width: f64, height: f64, content: Vec<AnyView>) -> AnyView {
    view! {
        <svg viewBox=format!("0 0 {width} {height}") font-family="system-ui, sans-serif" font-size="11.5" fill="currentColor">
            {content}
        </svg>
    }
    .into_any()
}

/// `anchor` is start, middle or end.
pub fn label(x: f64, y: f64, anchor: &'static str, text: impl Into<String>) -> AnyView {
    view! { <text x=x y=y text-anchor=anchor dominant-baseline="central">{text.into()}</text> }
        .into_any()
}

/// Reads upwards, centred on the point.
fn upright_label(x: f64, y: f64, text: &str) -> AnyView {
    view! { <g transform=format!("translate({x} {y}) rotate(-90)")>{label(0.0, 0.0, "middle", text)}</g> }.into_any()
}

pub fn stroke(path: String, colour: &'static str, width: f64, dashes: &'static str) -> AnyView {
    view! { <path d=path fill="none" stroke=colour stroke-width=width stroke-dasharray=dashes /> }
        .into_any()
}
