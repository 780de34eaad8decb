//! Scores, against the token budget and the loop count.

mod replies;

use std::sync::Arc;

use leptos::prelude::*;
use shared::{
    manifest::Stage,
    results::evals::{EditEffect, EvalSummary, REPLIES, SUMMARY, Score},
};

use super::{card, heading};
use crate::{
    charts::{Axis, Plot, Series, Unit, figure, percent},
    controls::table,
    run::Run,
};

pub fn page() -> AnyView {
    let lede = "A reply is correct, wrong, or cut off by its token cap before it could be either.";
    view! { {heading("Evals", lede)}{Run::get().result(Stage::Evals, SUMMARY, results)} }.into_any()
}

pub fn headline(run: Run) -> AnyView {
    run.file(
        SUMMARY,
        || ().into_any(),
        |summary: Arc<EvalSummary>| {
            let of_bank = |score: &Score| {
                Some(card("evals", "Evals", percent(score.accuracy?.value), reading(score)))
            };
            own_loops(&summary).filter_map(of_bank).collect_view().into_any()
        },
    )
}

/// Each bank's score at the model's own loop count.
fn own_loops(summary: &EvalSummary) -> impl Iterator<Item = &Score> {
    summary.scores.iter().filter(|score| score.loops == summary.scores[0].loops)
}

fn reading(score: &Score) -> String {
    let Score { bank, correct, wrong, cut_off, .. } = score;
    let accuracy =
        score.accuracy.map(|accuracy| format!(": {}", accuracy.percent())).unwrap_or_default();
    let rest = match score.lacks_stops {
        true => format!(" and {wrong} wrong or cut off"),
        false => format!(", {wrong} wrong and {cut_off} cut off"),
    };
    format!("On {bank}, {correct} are correct{rest}{accuracy}.")
}

fn results(summary: Arc<EvalSummary>) -> AnyView {
    let row = |s: &Score| {
        let counts = [s.loops, s.questions, s.correct, s.wrong].map(|count| count.to_string());
        [
            &[s.bank.clone()][..],
            &counts,
            &[s.cut_off_text(), s.ungraded.to_string()],
            &[s.accuracy.map_or("not graded".into(), |accuracy| accuracy.percent())],
        ]
        .concat()
    };
    let header =
        ["bank", "loops", "questions", "correct", "wrong", "cut off", "ungraded", "accuracy"];
    let tokens: usize = summary.scores.iter().map(|score| score.reply_tokens).sum();
    let shown = summary
        .scores
        .iter()
        .any(|score| score.asserts_shown)
        .then_some(" Code prompts showed the asserts that grade them.");
    let change = |c: &EditEffect| {
        vec![
            c.edit.clone(),
            c.bank.clone(),
            c.measure.clone(),
            c.change.plain(),
            c.random.map(|r| r.plain()).unwrap_or_default(),
        ]
    };
    let changes: Vec<_> = summary.changes.iter().map(change).collect();
    let banks: Vec<_> = own_loops(&summary).map(|score| score.bank.clone()).collect();
    let charts = own_loops(&summary)
        .filter(|score| !score.by_budget.is_empty())
        .flat_map(|own| charts(own, &summary.scores));
    view! {
        {table(&header, summary.scores.iter().map(row).collect())}
        <p class="note">{format!("{tokens} tokens in {:.0} s. Intervals are Wilson's 95%, over questions.", summary.seconds)}{shown}</p>
        <div class="figures">{charts.collect_view()}</div>
        {(!changes.is_empty()).then(|| view! { <h2>"Edited minus unedited"</h2>{table(&["edit", "bank", "measure", "paired change", "random directions"], changes)} })}
        <h2>"Replies"</h2>
        {Run::get().result(Stage::Evals, REPLIES, move |replies| replies::view(replies, banks.clone()))}
    }
    .into_any()
}

fn charts(own: &Score, all: &[Score]) -> Vec<AnyView> {
    let mut scores: Vec<_> =
        all.iter().filter(|score| score.bank == own.bank && score.accuracy.is_some()).collect();
    scores.sort_by_key(|score| score.loops);
    let (sample, y) = (format!("{} questions. Bars are 95% intervals.", own.questions), || {
        Axis::new("accuracy", Unit::Share)
    });
    let curve = |score: &&Score| {
        let (budgets, accuracies): (Vec<_>, Vec<_>) =
            score.by_budget.iter().map(|&(budget, e)| (budget as f64, e)).unzip();
        Series::of_loop(score.loops.saturating_sub(1), accuracies)
            .named(format!("{} loops", score.loops))
            .at(budgets)
    };
    let by_budget = Plot {
        x: Axis::new("token cap", Unit::Number),
        y: y(),
        series: scores.iter().map(curve).collect(),
    };
    let mut charts = vec![figure(
        format!("{}: accuracy against budget", own.bank),
        reading(own),
        sample.clone(),
        by_budget,
    )];
    if let [fewest, .., most] = scores[..] {
        let end = |score: &Score| {
            format!(
                "{} with {}",
                score.accuracy.map(|a| a.percent()).unwrap_or_default(),
                score.loops
            )
        };
        let by_loops = Plot {
            x: Axis::Names(
                "loops".into(),
                scores.iter().map(|score| score.loops.to_string()).collect(),
            ),
            y: y(),
            series: vec![Series::new("accuracy", scores.iter().filter_map(|score| score.accuracy))],
        };
        let reading = format!("Accuracy is {}, and {} loops.", end(fewest), end(most));
        charts.push(figure(
            format!("{}: accuracy against loops", own.bank),
            reading,
            sample,
            by_loops,
        ));
    }
    charts
}
