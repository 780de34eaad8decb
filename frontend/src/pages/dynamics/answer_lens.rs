//! The log-probability of whole answers after each loop, as more of the reasoning is kept.

use std::sync::Arc;

use leptos::prelude::*;
use shared::results::dynamics::{AnswerLens, Cut};

use super::{choice, panel};
use crate::{
    charts::{Axis, Plot, Series, Unit, figure, percent},
    controls::table,
};

pub fn show(result: Arc<AnswerLens>) -> AnyView {
    let (cuts, cut) = choice(
        "Reasoning kept",
        "cut",
        result.cuts.iter().map(|cut| format!("{:.0}%", 100.0 * cut.share)).collect(),
    );
    let sample = format!(
        "{} questions, of which the model answered {}. Bars are 95% intervals.",
        result.questions, result.answered
    );
    let shifts = result.cuts.iter().flat_map(|cut| cut.edits.iter().map(move |shift| (cut, shift)));
    let rows: Vec<_> = shifts
        .map(|(cut, shift)| {
            vec![
                shift.edit.clone(),
                percent(cut.share),
                shift.change.plain(),
                shift.random.map(|random| random.plain()).unwrap_or_default(),
            ]
        })
        .collect();
    let edits = (!rows.is_empty()).then(|| {
        table(
            &[
                "edit",
                "reasoning kept",
                "change in the gold answer's log-probability",
                "random directions",
            ],
            rows,
        )
    });
    let charts = panel(vec![cuts], move || {
        vec![
            result.cuts.get(cut.get()).and_then(|cut| by_loop(cut, &sample)),
            by_cut(&result.cuts, &sample),
        ]
    });
    (charts, edits).into_any()
}

fn by_loop(cut: &Cut, sample: &str) -> Option<AnyView> {
    let series = vec![
        Series::new("gold", cut.gold.iter().copied()),
        Series::new("its own", cut.own.iter().copied()).dashed(),
        Series::new("another question's", cut.other.iter().copied()).control("2 3"),
    ];
    let leads =
        cut.margin.iter().position(|margin| margin.interval.is_some_and(|[low, _]| low > 0.0));
    let reading = match leads {
        Some(index) => format!(
            "The gold answer first clearly leads another question's in loop {}, by {}.",
            index + 1,
            cut.margin[index].plain()
        ),
        None => format!(
            "In no loop does the gold answer clearly lead another question's: in the last, by {}.",
            cut.margin.last()?.plain()
        ),
    };
    let plot = Plot {
        x: Axis::loops(cut.gold.len()),
        y: Axis::new("log-probability", Unit::Number),
        series,
    };
    Some(figure("Answers by loop", reading, sample.into(), plot))
}

fn by_cut(cuts: &[Cut], sample: &str) -> Option<AnyView> {
    let of_loop = |index: usize| {
        Series::of_loop(index, cuts.iter().filter_map(|cut| cut.margin.get(index).copied()))
            .at(cuts.iter().map(|cut| cut.share))
    };
    let series = (0..cuts.first()?.margin.len())
        .map(of_loop)
        .chain([Series::level("another question's", 0.0)])
        .collect();
    let [first, last] = [cuts.first()?, cuts.last()?]
        .map(|cut| Some(format!("{:.2} with {}", cut.margin.last()?.value, percent(cut.share))));
    let plot = Plot {
        x: Axis::new("reasoning kept", Unit::Share),
        y: Axis::new("gold answer's lead, in nats", Unit::Number),
        series,
    };
    Some(figure(
        "Answers along the reasoning",
        format!("In the last loop, the lead is {} of the reasoning, and {}.", first?, last?),
        sample.into(),
        plot,
    ))
}
