//! How much of a push is left in each later loop.

use engine::Outcome;
use shared::{
    request::{Read, Spans, Tap},
    results::steering::{Decay, DecayStep},
    site::{Loop, Point, Site},
    stats::{Estimate, GroupedMean},
    vector,
};

use super::{DECAY_ALPHA, Subject};
use crate::{
    Result,
    experiments::{Lab, fork::Clean},
};

/// The share of a unit's work that this is.
const SHARE: f64 = 0.1;
/// Pushes that run together. Their activations are all in memory at once.
const TOGETHER: usize = 7;

/// At one site, the four measures of a [`DecayStep`], grouped by prompt.
type Measures = [GroupedMean; 4];

pub(super) fn run(lab: &mut Lab, subject: &Subject, random: usize) -> Result<Vec<Decay>> {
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
        let concepts = subject.directions[from..].iter().flat_map(|d| [&d.vector, &readout]);
        let concepts: Vec<_> = concepts.map(|concept| vector::with_norm(concept, 1.0)).collect();
        let controls = (0..random).map(|index| subject.random(index, direction));
        let pushes: Vec<_> = [direction.vector.clone()].into_iter().chain(controls).collect();

        let (size, mut measured) = (DECAY_ALPHA * f64::from(direction.norm), Vec::new());
        for together in pushes.chunks(TOGETHER) {
            let forks = together.iter().flat_map(|push| {
                let edit = direction.push(push, DECAY_ALPHA);
                prompts.iter().map(move |prompt| prompt.fork(vec![edit.clone()], taps(from)))
            });
            let share = SHARE * together.len() as f64 / (loops * pushes.len()) as f64;
            let outcomes = lab.run(forks, share)?;
            for (push, steered) in together.iter().zip(outcomes.chunks(prompts.len())) {
                measured.push(measure(push, size, &concepts, steered, &prompts));
            }
        }

        let decay = |directions: usize, estimate: &dyn Fn(usize, usize) -> Option<Estimate>| {
            let step = |site: usize| DecayStep {
                in_loop: Loop::from_index(from + site / 2),
                at_end: site % 2 == 1,
                norm: estimate(site, 0),
                of_state: estimate(site, 1),
                along_push: estimate(site, 2),
                along_concept: estimate(site, 3),
            };
            let steps = (0..concepts.len()).map(step).filter(|step| step.norm.is_some()).collect();
            Decay { inject: Loop::from_index(from), is_random: directions > 0, directions, steps }
        };
        let (own, controls) = (&measured[0], &measured[1..]);
        decays.push(decay(0, &|site, kind| own[site][kind].estimate(subject.seed)));
        let band = |site: usize, kind: usize| {
            Estimate::band(controls.iter().filter_map(|push| push[site][kind].value()).collect())
        };
        decays.extend((random > 0).then(|| decay(random, &band)));
    }
    Ok(decays)
}

/// What is left of one push at each site. `concepts` has a unit vector for each of the last sites
/// that the clean prompts read.
fn measure(
    push: &[f32],
    size: f64,
    concepts: &[Vec<f32>],
    steered: &[Outcome],
    prompts: &[Clean],
) -> Vec<Measures> {
    let (unit, mut sites) =
        (vector::with_norm(push, 1.0), vec![Measures::default(); concepts.len()]);
    for (group, (steered, prompt)) in steered.iter().zip(prompts).enumerate() {
        let positions = prompt.outcome.readings.chunk_by(|a, b| a.position == b.position);
        let clean = positions.flat_map(|readings| &readings[readings.len() - concepts.len()..]);
        for (steered, clean) in steered.readings.iter().zip(clean) {
            let mut d = steered.numbers().to_vec();
            vector::add(&mut d, -1.0, clean.numbers());
            let along = |unit: &[f32]| f64::from(vector::dot(&d, unit)) / size;
            let [norm, state] = [&d, clean.numbers()].map(|v| f64::from(vector::norm(v)));
            let values = [norm / size, norm / state, along(&unit), along(&concepts[steered.tap])];
            let finite =
                sites[steered.tap].iter_mut().zip(values).filter(|(_, value)| value.is_finite());
            finite.for_each(|(mean, value)| mean.add(group, value));
        }
    }
    sites
}
