//! The effect of a push against its strength and its loop, beside random and shuffled controls.

use engine::Outcome;
use shared::{
    request::{Change, Edit, Read, Reading, Spans, Tap},
    results::steering::{Sweep, SweepPoint},
    site::{Loop, Point, Site},
    stats::{Estimate, GroupedMean},
    study::SteeringSettings,
};

use super::Subject;
use crate::{
    Result,
    experiments::{Lab, fork::Clean, vectors::Direction},
};

/// The share of a unit's work that this is.
const SHARE: f64 = 0.9;

pub(super) fn run(
    lab: &mut Lab,
    subject: &Subject,
    settings: &SteeringSettings,
    neutral: &[u32],
    result: &mut Sweep,
) -> Result<()> {
    let (concept, last, rows_before) =
        (subject.concept, lab.engine.geometry.last_loop(), lab.engine.tally.core_rows);

    let logits = |after: Loop| Site { point: Point::Logits, only: Some(after) };
    let words = |length: usize, after| Tap {
        site: logits(after),
        positions: Spans::starting_at(length - 1),
        read: Read::Logits(concept.readout.concat()),
    };
    let losses = || {
        vec![Tap {
            site: logits(last),
            positions: (0..neutral.len() - 1).into(),
            read: Read::Readout { top: 1 },
        }]
    };
    let p = |outcomes: &[Outcome], tap: usize| {
        let mut mean = GroupedMean::default();
        (0..).zip(outcomes).for_each(|(prompt, outcome)| {
            mean.add(prompt, first_list_share(&outcome.readings[tap], concept.readout[0].len()))
        });
        mean
    };
    let estimate = |mean: GroupedMean| mean.estimate(subject.seed).unwrap_or(Estimate::exact(0.0));

    let model = lab.engine.geometry.clone();
    let texts = concept.test_prompts.iter().map(|tokens| {
        (tokens.clone(), model.each_loop().map(|after| words(tokens.len(), after)).collect())
    });
    let mut prompts =
        Clean::run(lab, &[subject.depth], [(neutral.to_vec(), losses())].into_iter().chain(texts))?;
    let neutral = prompts.remove(0);
    let clean: Vec<_> =
        prompts.iter_mut().map(|prompt| std::mem::take(&mut prompt.outcome)).collect();
    (result.prompts, result.baseline_p, result.baseline_nll) =
        (prompts.len(), Some(estimate(p(&clean, last.index()))), Some(nll(&neutral.outcome)));
    result.baseline_at_exit = (0..model.loops).map(|index| estimate(p(&clean, index))).collect();
    let positions: usize = prompts.iter().map(|prompt| prompt.tokens.len()).sum();
    let mut unshared = positions + neutral.tokens.len();

    let injections = (0..=last.index())
        .map(|index| Some(Loop::from_index(index)))
        .chain((last.index() > 0).then_some(None));
    let strengths = settings
        .alphas
        .iter()
        .map(|&alpha| (alpha, false))
        .chain(settings.raw_alphas.iter().map(|&alpha| (alpha, true)));
    let points: Vec<_> = injections
        .flat_map(|inject| strengths.clone().map(move |strength| (inject, strength)))
        .collect();
    for &(inject, (alpha, is_raw)) in &points {
        let pushed = || {
            subject
                .directions
                .iter()
                .filter(move |d| inject.is_none_or(|only| d.site.only == Some(only)))
        };
        let along = |direction: &dyn Fn(&Direction) -> Vec<f32>| {
            Vec::from_iter(pushed().map(|d| d.push(&direction(d), alpha)))
        };
        let raw = |d: &Direction| Edit {
            change: Change::Add(d.vector.iter().map(|x| alpha as f32 * x).collect()),
            ..d.push(&[], 0.0)
        };
        let own = if is_raw { pushed().map(raw).collect() } else { along(&|d| d.vector.clone()) };
        let mut controls = Vec::new();
        if !is_raw {
            controls.push(along(&|d| d.shuffled.clone()));
            controls.extend((0..settings.random).map(|index| along(&|d| subject.random(index, d))));
        }

        let exit = inject.filter(|&only| only != last);
        let of_own = prompts.iter().map(|prompt| {
            prompt.fork(
                own.clone(),
                [Some(last), exit]
                    .into_iter()
                    .flatten()
                    .map(|after| words(prompt.tokens.len(), after))
                    .collect(),
            )
        });
        let of_controls = controls.iter().flat_map(|edits| {
            prompts
                .iter()
                .map(|prompt| prompt.fork(edits.clone(), vec![words(prompt.tokens.len(), last)]))
        });
        let requests =
            [neutral.fork(own.clone(), losses())].into_iter().chain(of_own).chain(of_controls);
        let outcomes = lab.run(requests, SHARE / points.len() as f64)?;
        unshared += neutral.tokens.len() + positions * (1 + controls.len());

        let (own, controls) = outcomes[1..].split_at(prompts.len());
        let mut controls =
            controls.chunks(prompts.len()).filter_map(|outcomes| p(outcomes, 0).value());
        result.points.push(SweepPoint {
            inject,
            alpha,
            is_raw,
            p: estimate(p(own, 0)),
            p_at_exit: inject.map(|_| estimate(p(own, exit.is_some().into()))),
            nll: Some(nll(&outcomes[0])),
            shuffled: controls.next(),
            random: controls.collect(),
        });
    }
    (result.core_rows, result.unshared_rows) = (
        (lab.engine.tally.core_rows - rows_before).round() as usize,
        unshared * (last.index() + 1),
    );

    Ok(())
}

/// From the logits of both lists' words, of which the first `count` are the first list's.
fn first_list_share(reading: &Reading, count: usize) -> f64 {
    let max = reading.numbers().iter().copied().fold(f32::MIN, f32::max);
    let mass =
        |logits: &[f32]| logits.iter().map(|logit| f64::from(logit - max).exp()).sum::<f64>();
    mass(&reading.numbers()[..count]) / mass(reading.numbers())
}

fn nll(outcome: &Outcome) -> f64 {
    let losses = outcome
        .readings
        .iter()
        .filter_map(|reading| reading.readout()?.actual)
        .map(|actual| -f64::from(actual.log_prob));
    losses.sum::<f64>() / outcome.readings.len() as f64
}
