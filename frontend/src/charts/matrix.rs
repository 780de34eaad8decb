//! A grid of shaded, labelled cells.

use leptos::{ev::KeyboardEvent, prelude::*};

use super::{BLUE, Chart, ORANGE, Side, canvas, cell_rows, label, upright_label};

const TOP: f64 = 34.0;

/// A row and a column.
type Place = (usize, usize);

pub struct Matrix {
    rows: Side,
    columns: Side,
    /// Each cell's value, its text, and its shade from -1 to 1.
    cells: Vec<Vec<(f64, String, f64)>>,
    quantity: &'static str,
    /// The ends of the blue ramp.
    legend: [String; 2],
    picking: Option<(Signal<Option<Place>>, Callback<Place>)>,
}

impl Matrix {
    /// Counts, each shaded by its share of its row.
    pub fn of_counts(titles: [&'static str; 2], names: Vec<String>, counts: &[Vec<u64>]) -> Self {
        let [rows, columns] = titles.map(|title| (title, names.clone()));
        let row = |row: &Vec<u64>| {
            row.iter()
                .map(|&n| {
                    (n as f64, n.to_string(), n as f64 / row.iter().sum::<u64>().max(1) as f64)
                })
                .collect()
        };
        let legend = ["0", "100% of a row"].map(String::from);
        Self {
            rows,
            columns,
            cells: counts.iter().map(row).collect(),
            quantity: "count",
            legend,
            picking: None,
        }
    }

    pub fn pickable(self, picked: Signal<Option<Place>>, on_pick: Callback<Place>) -> Self {
        Self { picking: Some((picked, on_pick)), ..self }
    }

    /// Values of at most 1: blue above `neutral`, and orange below.
    pub fn of_values(
        rows: Side,
        columns: Side,
        values: Vec<Vec<f64>>,
        neutral: f64,
        quantity: &'static str,
    ) -> Self {
        let row = |row: Vec<f64>| {
            row.into_iter()
                .map(|x| (x, format!("{x:.2}"), (x - neutral) / (1.0 - neutral)))
                .collect()
        };
        let legend = [neutral.to_string(), "1; orange is below".into()];
        Self {
            rows,
            columns,
            cells: values.into_iter().map(row).collect(),
            quantity,
            legend,
            picking: None,
        }
    }

    /// The left margin, and a cell's width and height.
    fn measures(&self) -> (f64, f64, f64) {
        let longest = |side: &Side| {
            6.6 * side.1.iter().map(|name| name.chars().count()).max().unwrap_or(0) as f64
        };
        let side = 192.0 / self.columns.1.len().max(self.rows.1.len()) as f64;
        (31.0 + longest(&self.rows), side.max(longest(&self.columns) * 1.9 - 12.0), side)
    }

    fn cell(&self, row: usize, column: usize) -> Option<AnyView> {
        let ((left, width, height), (_, text, shade)) =
            (self.measures(), self.cells.get(row)?.get(column)?);
        let (x, y, picking) =
            (left + column as f64 * width, TOP + row as f64 * height, self.picking);
        let name = format!(
            "{} {}, {} {}: {text}",
            self.rows.0, self.rows.1[row], self.columns.0, self.columns.1[column]
        );
        let pick = move || picking.into_iter().for_each(|(_, on_pick)| on_pick.run((row, column)));
        let on_key = move |event: KeyboardEvent| {
            if matches!(event.key().as_str(), "Enter" | " ") {
                event.prevent_default();
                pick();
            }
        };
        let outline = move || {
            if picking.is_some_and(|(picked, _)| picked.get() == Some((row, column))) {
                "#e69f00"
            } else {
                "#858c9430"
            }
        };
        let (ink, size) =
            (if *shade > 0.6 { "#fff" } else { "currentColor" }, (height / 3.2).min(11.5));
        let (fill, tip) =
            (if *shade < 0.0 { ORANGE } else { BLUE }, leptos::svg::title().child(name.clone()));
        let cell = view! {
            <g role=picking.map(|_| "button") tabindex=picking.map(|_| "0") aria-label=name on:click=move |_| pick() on:keydown=on_key>
                {tip}
                <rect x=x + 1.0 y=y + 1.0 width=width - 2.0 height=height - 2.0 fill=fill fill-opacity=shade.abs() stroke=outline stroke-width="2" />
                <g fill=ink font-size=size>{label(x + width / 2.0, y + height / 2.0, "middle", text)}</g>
            </g>
        };
        Some(cell.into_any())
    }
}

impl Chart for Matrix {
    fn svg(&self) -> AnyView {
        let (left, width, height) = self.measures();
        let (right, bottom) =
            (left + width * self.columns.1.len() as f64, TOP + height * self.rows.1.len() as f64);
        let mut marks = vec![
            label((left + right) / 2.0, 7.0, "middle", self.columns.0),
            upright_label(7.0, (TOP + bottom) / 2.0, self.rows.0),
        ];
        marks.extend((0..).zip(&self.columns.1).map(|(i, name)| {
            label(left + (f64::from(i) + 0.5) * width, TOP - 9.0, "middle", name)
        }));
        for (row, name) in self.rows.1.iter().enumerate() {
            marks.push(label(left - 7.0, TOP + (row as f64 + 0.5) * height, "end", name));
            marks.extend((0..self.columns.1.len()).filter_map(|column| self.cell(row, column)));
        }
        let y = bottom + 12.0;
        marks.extend((0..10).map(f64::from).map(|step| {
            view! { <rect x=left + 6.0 + 7.0 * step y=y - 4.0 width="7" height="8" fill=BLUE fill-opacity=(step + 0.5) / 10.0 /> }.into_any()
        }));
        marks.extend([
            label(left + 2.0, y, "end", &self.legend[0]),
            label(left + 80.0, y, "start", &self.legend[1]),
        ]);
        canvas(right + 2.0, y + 10.0, marks)
    }

    fn rows(&self) -> Vec<Vec<String>> {
        cell_rows(
            &self.rows,
            &self.columns,
            self.quantity,
            self.cells.iter().map(|row| row.iter().map(|cell| cell.0)),
        )
    }
}
