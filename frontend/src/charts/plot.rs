//! Estimates with their intervals, as points and lines.

use leptos::prelude::*;
use shared::stats::Estimate;

use super::{Axis, Chart, GREY, axis::Scale, canvas, label, loop_colour, stroke, upright_label};

const WIDTH: f64 = 460.0;
const HEIGHT: f64 = 240.0;
const LEFT: f64 = 58.0;
const LEGEND_ROW: f64 = 17.0;

pub struct Plot {
    pub x: Axis,
    pub y: Axis,
    pub series: Vec<Series>,
}

pub struct Series {
    name: String,
    colour: &'static str,
    dashes: &'static str,
    style: Style,
    points: Vec<(f64, Estimate)>,
}

#[derive(PartialEq)]
enum Style {
    Points,
    /// Points that no line joins.
    Dots,
    Line,
    /// The intervals, filled in.
    Band,
    /// One value, right across.
    Level,
}

impl Series {
    /// The estimates stand at 0, 1, 2 and so on.
    pub fn new(name: impl Into<String>, estimates: impl IntoIterator<Item = Estimate>) -> Self {
        let points = (0..).map(f64::from).zip(estimates).collect();
        Self {
            name: name.into(),
            colour: "currentColor",
            dashes: "none",
            style: Style::Points,
            points,
        }
    }

    pub fn of_loop(index: usize, estimates: impl IntoIterator<Item = Estimate>) -> Self {
        Self { colour: loop_colour(index), ..Self::new(format!("loop {}", index + 1), estimates) }
    }

    /// A control with one value everywhere.
    pub fn level(name: &str, value: f64) -> Self {
        Self { style: Style::Level, ..Self::new(name, [Estimate::exact(value)]).control("2 3") }
    }

    pub fn control(self, dashes: &'static str) -> Self {
        Self { colour: GREY, dashes, ..self }
    }

    pub fn named(self, name: String) -> Self {
        Self { name, ..self }
    }

    /// Moves the estimates to these places on the x axis.
    pub fn at(mut self, places: impl IntoIterator<Item = f64>) -> Self {
        self.points.iter_mut().zip(places).for_each(|(point, place)| point.0 = place);
        self
    }

    pub fn dots(self) -> Self {
        Self { style: Style::Dots, ..self }
    }

    /// With no intervals, it stays a line.
    pub fn band(self) -> Self {
        let has_intervals = self.points.iter().any(|(_, estimate)| estimate.interval.is_some());
        Self {
            style: if has_intervals { Style::Band } else { Style::Line },
            ..self.control("none")
        }
    }

    pub fn without_points(self) -> Self {
        Self { style: Style::Line, ..self }
    }

    pub fn dashed(self) -> Self {
        Self { dashes: "6 3", ..self }
    }

    fn draw(&self, plot: &Plot, x: &Scale, y: &Scale) -> Vec<AnyView> {
        if self.style == Style::Level {
            let path = self
                .points
                .iter()
                .map(|(_, level)| format!("M{LEFT} {}H{}", y.at(level.value), WIDTH - 20.0));
            return vec![stroke(path.collect(), self.colour, 1.4, self.dashes)];
        }
        let through: Vec<_> =
            self.points.iter().map(|(at, e)| format!("{} {}", x.at(*at), y.at(e.value))).collect();
        if self.style == Style::Line {
            return vec![stroke(format!("M{}", through.join("L")), self.colour, 1.7, self.dashes)];
        }
        if self.style == Style::Band {
            let edge = |side: usize| {
                self.points.iter().map(move |(at, e)| {
                    format!("{} {}", x.at(*at), y.at(e.interval.map_or(e.value, |ends| ends[side])))
                })
            };
            let outline = format!("M{}Z", Vec::from_iter(edge(0).chain(edge(1).rev())).join("L"));
            return vec![
                view! { <path d=outline fill=self.colour fill-opacity="0.3" /> }.into_any(),
            ];
        }
        let whiskers = self.points.iter().filter_map(|(at, estimate)| {
            let ([low, high], left) = (estimate.interval?.map(|end| y.at(end)), x.at(*at) - 3.0);
            Some(format!("M{left} {low}h6m-3 0V{high}m-3 0h6"))
        });
        let mut marks = vec![stroke(whiskers.collect(), self.colour, 1.0, "none")];
        marks.extend(
            (through.len() > 1 && self.style == Style::Points)
                .then(|| stroke(format!("M{}", through.join("L")), self.colour, 1.7, self.dashes)),
        );
        marks.extend(self.points.iter().map(|(at, estimate)| {
            let interval = estimate.interval.map(|[low, high]| format!(" ({} to {})", plot.y.text(low), plot.y.text(high)));
            let tip = format!("{}, {} {}: {}{}", self.name, plot.x.title(), plot.x.text(*at), plot.y.text(estimate.value), interval.unwrap_or_default());
            let radius = if self.points.len() > 16 { 1.8 } else { 3.2 };
            view! { <circle cx=x.at(*at) cy=y.at(estimate.value) r=radius fill=self.colour>{leptos::svg::title().child(tip)}</circle> }.into_any()
        }));
        marks
    }
}

impl Plot {
    /// The legend's marks, and its height.
    fn legend(&self) -> (Vec<AnyView>, f64) {
        let (mut marks, mut x, mut y) = (Vec::new(), LEFT, LEGEND_ROW / 2.0);
        for series in &self.series {
            let width = 38.0 + 6.4 * series.name.chars().count() as f64;
            if x > LEFT && x + width > WIDTH {
                (x, y) = (LEFT, y + LEGEND_ROW);
            }
            let (swatch, thickness) = match series.style {
                Style::Dots => (format!("M{} {y}h6", x + 10.0), 6.0),
                Style::Band => (format!("M{x} {y}h20"), 8.0),
                _ => (format!("M{x} {y}h20"), 2.0),
            };
            marks.push(stroke(swatch, series.colour, thickness, series.dashes));
            marks.push(label(x + 25.0, y, "start", &series.name));
            x += width;
        }
        (marks, y + LEGEND_ROW)
    }
}

impl Chart for Plot {
    fn svg(&self) -> AnyView {
        let (mut marks, top) = self.legend();
        let (right, bottom) = (WIDTH - 20.0, top + HEIGHT - 42.0);
        let points = || self.series.iter().flat_map(|series| &series.points);
        let x = self.x.scale(points().map(|(at, _)| *at), LEFT..right);
        let y = self.y.scale(
            points().flat_map(|(_, e)| e.interval.into_iter().flatten().chain([e.value])),
            bottom..top,
        );
        for &tick in &y.ticks {
            marks.push(stroke(format!("M{LEFT} {}H{right}", y.at(tick)), "#858c9440", 1.0, "none"));
            marks.push(label(LEFT - 6.0, y.at(tick), "end", self.y.text(tick)));
        }
        marks.extend(
            x.ticks
                .iter()
                .map(|&tick| label(x.at(tick), bottom + 13.0, "middle", self.x.text(tick))),
        );
        marks.push(label((LEFT + right) / 2.0, bottom + 32.0, "middle", self.x.title()));
        marks.push(upright_label(8.0, (top + bottom) / 2.0, self.y.title()));
        marks.extend(self.series.iter().rev().flat_map(|series| series.draw(self, &x, &y)));
        canvas(WIDTH, top + HEIGHT, marks)
    }

    fn rows(&self) -> Vec<Vec<String>> {
        let mut rows = vec![
            ["series", self.x.title(), self.y.title(), "low", "high"].map(String::from).into(),
        ];
        for series in &self.series {
            for (at, estimate) in &series.points {
                let at =
                    if series.style == Style::Level { String::new() } else { self.x.text(*at) };
                let [low, high] = estimate
                    .interval
                    .map(|ends| ends.map(|end| end.to_string()))
                    .unwrap_or_default();
                rows.push(vec![series.name.clone(), at, estimate.value.to_string(), low, high]);
            }
        }
        rows
    }
}
