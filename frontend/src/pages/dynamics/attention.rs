//! How each head's attention changes between loops, and any one head's pattern.

use std::sync::Arc;

use leptos::prelude::*;
use shared::{
    npy::Array,
    results::{
        dynamics::{Attention, Cells, pattern_path},
        lens::visible,
    },
};

use super::{choice, numbered, panel, passes, sample, with_bars};
use crate::{
    charts::{Axis, Heatmap, Plot, Series, Unit, figure},
    run::{Run, failure},
};

const MEASURES: [&str; 3] =
    ["change from the loop before", "entropy, in nats", "share on position 0"];

pub fn show(result: Arc<Attention>) -> AnyView {
    let (loops, heads) =
        (result.entropy.len(), result.entropy.iter().flatten().next().map_or(0, Vec::len));
    let (measures, measure) = choice("Heads by", "measure", MEASURES.map(String::from).into());
    let (layers, layer) =
        choice("Pattern of layer", "layer", numbered("", result.layers.clone()).1);
    let (head_list, head) = choice("Head", "head", numbered("", 0..heads).1);
    let (loop_list, in_loop) = choice("Loop", "loop", numbered("", 1..=loops).1);

    let (source, numbers) = (Run::get().source, result.layers.clone());
    let file = LocalResource::new(move || {
        let asked = source.get_untracked().zip(numbers.get(layer.get()).copied());
        async move {
            let (source, layer) = asked?;
            Some(source.bytes(&pattern_path(layer)).await.map(Arc::new))
        }
    });
    panel(vec![measures, layers, head_list, loop_list], move || {
        let pattern = file.get().flatten().map(|file| {
            file.and_then(|file| pattern(&result, &file, in_loop.get(), head.get()))
                .unwrap_or_else(failure)
        });
        vec![by_loop(&result), by_head(&result, measure.get()), pattern]
    })
}

fn by_loop(result: &Attention) -> Option<AnyView> {
    let (own, other, last) =
        (result.mean_change.last()?, result.other_head.last()?, result.mean_change.len() + 1);
    let series = vec![
        Series::new("same head", result.mean_change.iter().copied()),
        Series::new("another head", result.other_head.iter().copied()).control("6 3"),
    ];
    let plot = Plot {
        x: Axis::Names("loop".into(), numbered("", 2..=last).1),
        y: Axis::new("attention that moved", Unit::Share),
        series,
    };
    let reading = format!(
        "In loop {last}, {} of a head's attention has moved since the loop before; another head differs by {}.",
        own.percent(),
        other.percent()
    );
    Some(figure("Change of attention", reading, with_bars(result.extent), plot))
}

fn by_head(result: &Attention, measure: usize) -> Option<AnyView> {
    let measure = measure.max(result.change.is_empty().into());
    let cells: &Cells<f64> = [&result.change, &result.entropy, &result.sink][measure];
    let (rows, values) =
        (passes(1 + usize::from(measure == 0), cells.len(), &result.layers), cells.concat());
    let places = rows.1.iter().zip(&values).flat_map(|(pass, heads)| {
        heads.iter().enumerate().map(move |(head, value)| (pass, head, value))
    });
    let (pass, head, most) = places.max_by(|a, b| a.2.total_cmp(b.2))?;
    let reading = format!(
        "The largest {} is {most:.2}, in head {head} of layer {}.",
        MEASURES[measure],
        pass.replace('@', ", loop ")
    );
    let chart = Heatmap::new(
        rows.clone(),
        numbered("head", 0..values[0].len()),
        values.clone(),
        MEASURES[measure],
    );
    Some(figure("Every head", reading, sample(result.extent), chart))
}

fn pattern(
    result: &Attention,
    file: &[u8],
    in_loop: usize,
    head: usize,
) -> Result<AnyView, String> {
    let (array, queries, keys) = (
        Array::parse(file).map_err(|error| format!("{error}."))?,
        result.queries,
        result.tokens.len(),
    );
    let heads = match *array.shape() {
        [loops, heads, rows, columns]
            if in_loop < loops
                && head < heads
                && (rows, columns) == (queries, keys)
                && (1..=keys).contains(&queries) =>
        {
            heads
        }
        _ => return Err("This pattern does not fit its run.".into()),
    };
    let mut weights = vec![0.0; queries * keys];
    array.read((in_loop * heads + head) * queries * keys, &mut weights);
    let values: Vec<Vec<f64>> =
        weights.chunks(keys).map(|row| row.iter().map(|&p| p.into()).collect()).collect();
    let names: Vec<_> = result.tokens.iter().map(|token| visible(token)).collect();
    let received = |key: &usize| values.iter().map(|row| row[*key]).sum::<f64>() / queries as f64;
    let most = (0..keys).max_by(|a, b| received(a).total_cmp(&received(b))).unwrap_or(0);
    let reading = format!(
        "This head attends most to position {most}, “{}”: {:.0}% on average.",
        names[most],
        100.0 * received(&most)
    );
    let chart = Heatmap::new(
        ("query", names[keys - queries..].into()),
        ("key", names.clone()),
        values.clone(),
        "attention",
    );
    Ok(figure(
        "Attention pattern",
        reading,
        format!("{queries} tokens of the first sequence."),
        chart,
    ))
}
