//! Runs many edits of the same texts, and each layer pass that they share only once.

use std::{collections::BTreeMap, sync::Arc};

use engine::Outcome;
use shared::{
    geometry::Geometry,
    request::{Edit, Read, Request, Spans, Start, Tap},
    site::{Loop, Part},
};

use crate::{Result, experiments::Lab};

/// A text that has been run clean, with the residuals from which edits of it can go on.
pub struct Clean {
    pub tokens: Vec<u32>,
    model: Geometry,
    /// By loop and layer.
    states: BTreeMap<(Loop, usize), Arc<[f32]>>,
    /// Of the taps that were asked for.
    pub outcome: Outcome,
}

impl Clean {
    /// Forks may start at the core's input, and at the input of each of `layers`.
    pub fn run(
        lab: &mut Lab,
        layers: &[usize],
        texts: impl IntoIterator<Item = (Vec<u32>, Vec<Tap>)>,
    ) -> Result<Vec<Self>> {
        let model = lab.engine.geometry.clone();
        let inside = layers.iter().copied().filter(|&layer| layer > model.core.start);
        let layers: Vec<_> = inside.chain([model.core.start]).collect();
        let request = |(tokens, mut taps): (_, Vec<_>)| {
            taps.extend(layers.iter().map(|&layer| Tap {
                site: Part::Resid.at(layer).into(),
                positions: Spans::all(),
                read: Read::Values,
            }));
            Request { tokens, taps, ..Request::default() }
        };
        let requests: Vec<_> = texts.into_iter().map(request).collect();
        let clean = |(mut outcome, request): (Outcome, Request)| {
            let (asked, mut states) =
                (request.taps.len() - layers.len(), BTreeMap::<_, Vec<f32>>::new());
            for reading in outcome.readings.extract_if(.., |reading| reading.tap >= asked) {
                let depth =
                    (reading.in_loop.unwrap_or(model.last_loop()), layers[reading.tap - asked]);
                states.entry(depth).or_default().extend(reading.numbers());
            }
            let states = states.into_iter().map(|(depth, states)| (depth, states.into())).collect();
            Self { tokens: request.tokens, model: model.clone(), states, outcome }
        };
        Ok(lab.run(requests.clone(), 0.0)?.into_iter().zip(requests).map(clean).collect())
    }

    /// Starts from the last clean state before anything is edited or read.
    pub fn fork(&self, edits: Vec<Edit>, taps: Vec<Tap>) -> Request {
        let sites = edits.iter().map(|edit| edit.site).chain(taps.iter().map(|tap| tap.site));
        let first = sites.map(|site| self.model.depth_of(site)).min();
        let start = first.and_then(|first| self.states.range(..=first).next_back()).map(
            |(&(in_loop, layer), states)| {
                let loop_input = self.states[&(in_loop, self.model.core.start)].clone();
                Start { in_loop, layer, states: states.clone(), loop_input }
            },
        );
        Request { tokens: self.tokens.clone(), start, edits, taps, ..Request::default() }
    }
}
