//! How much of a push is left in each later loop.

use shared::{
    request::{Read, Spans, Tap},
    results::steering::{Decay, DecayStep},
    site::{Loop, Point, Site},
    stats::GroupedMean,
    vector,
};

use super::{DECAY_ALPHA, Subject};
use crate::{
    Result,
    experiments::{Lab, fork::Clean},
};

/// Random pushes that are averaged.
const RANDOM: usize = 4;

pub(super) fn run(lab: &mut Lab, subject: &Subject) -> Result<Vec<Decay>> {
    // From a loop on: the pushed depth, then the loop's output. Position 0 is an attention sink.
    let taps = |from: usize| -> Vec<_> {
        let sites = subject.directions[from..]
            .iter()
            .flat_map(|d| [d.site, Site { point: Point::LoopOut, ..d.site }]);
        sites
            .map(|site| Tap { site, positions: Spans::starting_at(1), read: Read::Values })
            .collect()
    };
    let prompts = Clean::run(
        lab,
        &[subject.depth],
        subject.concept.test_prompts.iter().map(|tokens| (tokens.clone(), taps(0))),
    )?;
    let mut readout = vec![0.0; lab.engine.geometry.hidden];
    for (sign, words) in [1.0, -1.0].into_iter().zip(&subject.concept.readout) {
        for &word in words {
            vector::add(&mut readout, sign / words.len() as f32, &lab.engine.head_row(word)?);
        }
    }

    let (loops, mut decays) = (subject.directions.len(), Vec::new());
    for (from, direction) in subject.directions.iter().enumerate() {
        let random = (0..RANDOM).map(|index| subject.random(index, direction)).collect();
        for (is_random, pushes) in [(false, vec![direction.vector.clone()]), (true, random)] {
            let concepts = subject.directions[from..]
                .iter()
                .flat_map(|d| [&d.vector, &readout])
                .map(|v| vector::with_norm(v, 1.0));
            let mut tallies: Vec<_> =
                concepts.map(|concept| (concept, <[GroupedMean; 4]>::default())).collect();
            let (size, count) = (DECAY_ALPHA * f64::from(direction.norm), tallies.len());
            let forks =
                |push: &Vec<f32>| {
                    Vec::from_iter(prompts.iter().map(|prompt| {
                        prompt.fork(vec![direction.push(push, DECAY_ALPHA)], taps(from))
                    }))
                };
            let outcomes = lab.run(pushes.iter().flat_map(forks), 0.05 / (2 * loops) as f64)?;
            for (push, outcomes) in pushes.iter().zip(outcomes.chunks(prompts.len())) {
                let unit = vector::with_norm(push, 1.0);
                for (group, (steered, prompt)) in outcomes.iter().zip(&prompts).enumerate() {
                    let clean =
                        prompt.outcome.readings.iter().filter(|reading| reading.tap >= 2 * from);
                    for (index, (steered, clean)) in steered.readings.iter().zip(clean).enumerate()
                    {
                        let ((concept, means), mut d) =
                            (&mut tallies[index % count], steered.numbers().to_vec());
                        vector::add(&mut d, -1.0, clean.numbers());
                        let [norm, along_push, along_concept] =
                            [vector::norm(&d), vector::dot(&d, &unit), vector::dot(&d, concept)]
                                .map(f64::from);
                        let values = [
                            norm / size,
                            norm / f64::from(vector::norm(clean.numbers())),
                            along_push / size,
                            along_concept / size,
                        ];
                        means
                            .iter_mut()
                            .zip(values)
                            .filter(|(_, value)| value.is_finite())
                            .for_each(|(mean, value)| mean.add(group, value));
                    }
                }
            }
            let step = |(index, (_, means)): (usize, (_, [GroupedMean; 4]))| {
                let [norm, of_state, along_push, along_concept] =
                    means.map(|mean| mean.estimate(subject.seed));
                Some(DecayStep {
                    in_loop: Loop::from_index(from + index / 2),
                    at_end: index % 2 == 1,
                    norm: norm?,
                    of_state,
                    along_push,
                    along_concept,
                })
            };
            decays.push(Decay {
                inject: Loop::from_index(from),
                is_random,
                steps: tallies.into_iter().enumerate().filter_map(step).collect(),
            });
        }
    }
    Ok(decays)
}
