//! A large grid of shaded cells, drawn as one path per shade. Pointing at a cell reads it out.

use leptos::{ev::MouseEvent, prelude::*};

use super::{Chart, ORANGE, Side, canvas, cell_rows, label, stroke, upright_label};

/// It shows on a dark page too, and no text has to stand on it.
const SKY: &str = "#1f7fd0";
const WIDTH: f64 = 460.0;
const SHADES: f64 = 24.0;
const CHARACTER: f64 = 6.6;

#[derive(Clone)]
pub struct Heatmap {
    pub rows: Side,
    pub columns: Side,
    pub values: Vec<Vec<f64>>,
    pub quantity: String,
    /// Values above this are blue, and those below it orange.
    pub neutral: f64,
    /// The distance from it that has the full colour. By default, the largest.
    pub reach: Option<f64>,
}

impl Heatmap {
    pub fn new(rows: Side, columns: Side, values: Vec<Vec<f64>>, quantity: &str) -> Self {
        Self { rows, columns, values, quantity: quantity.into(), neutral: 0.0, reach: None }
    }

    pub fn reach(&self) -> f64 {
        let distances = self.values.iter().flatten().map(|value| (value - self.neutral).abs());
        self.reach.unwrap_or_else(|| distances.fold(1e-9, f64::max))
    }

    fn read_out(&self, row: usize, column: usize) -> Option<String> {
        let (value, row, column) = (
            self.values.get(row)?.get(column)?,
            self.rows.1.get(row)?,
            self.columns.1.get(column)?,
        );
        Some(format!("{} {row}, {} {column}: {value:.3}", self.rows.0, self.columns.0))
    }
}

fn longest(side: &Side) -> f64 {
    CHARACTER * side.1.iter().map(|name| name.chars().count()).max().unwrap_or(0).min(12) as f64
}

/// As many of a side's names as fit, with their places.
fn ticks(side: &Side, cell: f64, room: f64) -> impl Iterator<Item = (f64, String)> {
    let named = side.1.iter().enumerate().step_by((room / cell).ceil().max(1.0) as usize);
    named.map(move |(index, name)| ((index as f64 + 0.5) * cell, name.chars().take(12).collect()))
}

impl Chart for Heatmap {
    fn svg(&self) -> AnyView {
        let (left, reach) = (34.0 + longest(&self.rows), self.reach());
        let width = (WIDTH - left - 6.0) / self.columns.1.len().max(1) as f64;
        let height = (330.0 / self.rows.1.len().max(1) as f64).min(30.0);
        let is_upright = longest(&self.columns) > width.max(3.0 * CHARACTER);
        let top = 24.0 + if is_upright { longest(&self.columns) } else { 10.0 };
        let bottom = top + height * self.rows.1.len() as f64;

        let mut paths = vec![String::new(); 2 * SHADES as usize + 1];
        for (row, values) in (0..).map(f64::from).zip(&self.values) {
            for (column, value) in (0..).map(f64::from).zip(values) {
                let shade = (((value - self.neutral) / reach).clamp(-1.0, 1.0) + 1.0) * SHADES;
                paths[shade.round() as usize] += &format!(
                    "M{:.2} {:.2}h{width:.2}v{height:.2}h-{width:.2}z",
                    left + column * width,
                    top + row * height
                );
            }
        }
        let fill = |share: f64, path: String| {
            view! { <path d=path fill=if share < 0.0 { ORANGE } else { SKY } fill-opacity=share.abs() /> }.into_any()
        };
        let shares = (0..).map(|shade| f64::from(shade) / SHADES - 1.0);
        let mut marks: Vec<_> = shares
            .zip(paths)
            .filter(|(_, path)| !path.is_empty())
            .map(|(share, path)| fill(share, path))
            .collect();
        marks.push(stroke(
            format!("M{left} {top}H{}V{bottom}H{left}z", WIDTH - 6.0),
            "#858c9460",
            1.0,
            "none",
        ));

        // A line between the rows of one loop and the next.
        let loops = self.rows.1.windows(2).map(|pair| {
            pair[0].split('@').nth(1) != pair[1].split('@').nth(1) && self.rows.0.contains('@')
        });
        let lines = (1..)
            .zip(loops)
            .filter(|(_, is_new)| *is_new)
            .map(|(row, _)| format!("M{left} {}H{}", top + f64::from(row) * height, WIDTH - 6.0));
        marks.push(stroke(lines.collect(), "#858c9490", 1.0, "none"));
        marks.extend([
            label((left + WIDTH) / 2.0, 7.0, "middle", self.columns.0),
            upright_label(7.0, (top + bottom) / 2.0, self.rows.0),
        ]);
        marks.extend(
            ticks(&self.rows, height, 13.0)
                .map(|(y, name)| label(left - 5.0, top + y, "end", name)),
        );
        marks.extend(
            ticks(
                &self.columns,
                width,
                if is_upright { 13.0 } else { longest(&self.columns) + 5.0 },
            )
            .map(|(x, name)| match is_upright {
                true => upright_label(
                    left + x,
                    top - 4.0 - CHARACTER * name.chars().count() as f64 / 2.0,
                    &name,
                ),
                false => label(left + x, top - 9.0, "middle", name),
            }),
        );

        let (y, lowest) = (
            bottom + 14.0,
            if self.values.iter().flatten().any(|&value| value < self.neutral) { -8 } else { 0 },
        );
        marks.extend((lowest..=8).map(|step| {
            fill(
                f64::from(step) / 8.0,
                format!("M{} {}h6v8h-6z", 56 + 6 * (step - lowest), y - 4.0),
            )
        }));
        let middle =
            if lowest < 0 { format!(", blank at {:.2}", self.neutral) } else { String::new() };
        marks.push(label(
            WIDTH - 6.0,
            y,
            "end",
            self.quantity.chars().take(28).collect::<String>(),
        ));
        marks.push(label(
            52.0,
            y,
            "end",
            format!("{:.2}", self.neutral + reach * f64::from(lowest) / 8.0),
        ));
        marks.push(label(
            f64::from(114 - 6 * lowest),
            y,
            "start",
            format!("{:.2}{middle}", self.neutral + reach),
        ));

        let (pointed, own) = (RwSignal::new(None), self.clone());
        let point = move |event: MouseEvent| {
            let scale = WIDTH / f64::from(event_target::<web_sys::Element>(&event).client_width());
            let (x, y) = (
                f64::from(event.offset_x()) * scale - left,
                f64::from(event.offset_y()) * scale - top,
            );
            pointed.set(
                own.read_out((y / height) as usize, (x / width) as usize)
                    .filter(|_| x >= 0.0 && y >= 0.0),
            );
        };
        marks.push(view! { <text x="0" y=y + 21.0>{pointed}</text> }.into_any());
        canvas(WIDTH, y + 26.0, vec![view! { <g pointer-events="none">{marks}</g> }.into_any()])
            .add_any_attr(leptos::ev::on(leptos::ev::mousemove, point))
            .into_any()
    }

    fn rows(&self) -> Vec<Vec<String>> {
        cell_rows(
            &self.rows,
            &self.columns,
            &self.quantity,
            self.values.iter().map(|row| row.iter().copied()),
        )
    }
}
