//! What a steering vector does: a sweep with controls, its decay, and text written under it.

mod decay;
mod sweep;

use serde_json::{Value, json};
use shared::{
    manifest::Stage,
    request::{Request, Sampling},
    results::steering::{SWEEPS, Sample, Sweep, USUAL_SPAN, injection_name},
    study::{ChatSettings, SteeringSettings},
};

use super::{
    Context, Experiment, Lab,
    vectors::{Direction, Vectors},
};
use crate::{Result, error::require, files::concept::Concept, folder::Desk};

const NEUTRAL: &str = include_str!("../../../data/neutral.txt");
const SAMPLE_TOKENS: usize = 25;
/// The strength of the push whose decay is followed.
const DECAY_ALPHA: f64 = 0.2;
const MAX_RANDOM: usize = 1000;

/// A unit is a concept at a depth.
pub struct Steering {
    settings: SteeringSettings,
    units: Vec<(Concept, usize)>,
    neutral: Vec<u32>,
    seed: u64,
}

/// What the parts of one unit work from.
struct Subject<'a> {
    concept: &'a Concept,
    depth: usize,
    /// One per loop.
    directions: Vec<Direction>,
    seed: u64,
}

impl Subject<'_> {
    fn blank(&self) -> Sweep {
        Sweep { concept: self.concept.name.clone(), depth: self.depth, ..Sweep::default() }
    }

    /// A random direction is the same for every concept and strength.
    fn random(&self, index: usize, of: &Direction) -> Vec<f32> {
        let place = [index, self.depth, of.site.only.map_or(0, |only| only.index())];
        shared::vector::random(of.vector.len(), self.seed, &place)
    }
}

impl Steering {
    pub fn new(settings: &SteeringSettings, vectors: &Vectors, context: &Context) -> Result<Self> {
        require!(
            settings.alphas.iter().chain(&settings.raw_alphas).all(|alpha| alpha.is_finite()),
            "every alpha must be a number"
        );
        // A decimal comma makes two whole numbers of each, as in [-0,2, 0,2].
        for (name, alphas) in [("alphas", &settings.alphas), ("raw_alphas", &settings.raw_alphas)] {
            let repeats = (1..alphas.len()).any(|index| alphas[..index].contains(&alphas[index]));
            require!(
                !repeats,
                "`{name}` holds a value twice: {alphas:?}. Write decimals with a point"
            );
        }
        require!(
            settings.prompts != Some(0) && settings.random <= MAX_RANDOM,
            "[steering] needs at least one prompt, and at most {MAX_RANDOM} random directions"
        );
        let mut units = Vec::new();
        for (concept, depths) in &vectors.concepts {
            let mut concept = concept.clone();
            concept.test_prompts.truncate(settings.prompts.unwrap_or(usize::MAX));
            units.extend(depths.iter().map(|&depth| (concept.clone(), depth)));
        }
        let neutral = context.checkpoint.prompt(NEUTRAL.trim(), &ChatSettings::raw())?;
        engine::validate(
            context.model,
            &Request { tokens: neutral.clone(), ..Request::default() },
        )?;
        Ok(Self { settings: settings.clone(), units, neutral, seed: context.study.seed })
    }

    /// The first test prompt, continued with each strength in every loop.
    fn samples(&self, lab: &mut Lab, subject: &Subject) -> Result<Vec<Sample>> {
        let mut alphas = [&self.settings.alphas[..], &[0.0]].concat();
        alphas.sort_by(f64::total_cmp);
        alphas.dedup();
        let (tokens, checkpoint) = (&subject.concept.test_prompts[0], lab.checkpoint);
        let request = |&alpha: &f64| Request {
            tokens: tokens.clone(),
            edits: subject.directions.iter().map(|d| d.push(&d.vector, alpha)).collect(),
            sampling: Some(Sampling {
                stop: checkpoint.stop_tokens.clone(),
                ..Sampling::greedy(SAMPLE_TOKENS)
            }),
            ..Request::default()
        };
        let (outcomes, decode) =
            (lab.run(alphas.iter().map(request), 0.05)?, |ids| checkpoint.tokenizer.decode(ids));
        Ok(alphas
            .iter()
            .zip(&outcomes)
            .map(|(&alpha, outcome)| Sample {
                prompt: decode(tokens),
                alpha,
                text: decode(outcome.words()),
            })
            .collect())
    }
}

impl Experiment for Steering {
    fn stage(&self) -> Stage {
        Stage::Steering
    }

    fn input(&self) -> Option<Stage> {
        Some(Stage::Vectors)
    }

    fn settings(&self) -> Value {
        let SteeringSettings { alphas, raw_alphas, random, .. } = &self.settings;
        json!([alphas, raw_alphas, random, self.units, self.neutral])
    }

    fn units(&self) -> usize {
        self.units.len()
    }

    fn bytes(&self) -> u64 {
        (self.units.len() as u64) << 18
    }

    fn work(&self, lab: &mut Lab, units: &[usize]) -> Result<()> {
        for &unit in units {
            let (concept, depth) = &self.units[unit];
            let directions = Direction::read(lab.desk.folder, &concept.name, *depth)?;
            let subject = Subject { concept, depth: *depth, directions, seed: self.seed };
            let result = if concept.has_readout() {
                let sweep = sweep::run(lab, &subject, &self.settings, &self.neutral)?;
                let decay = decay::run(lab, &subject, self.settings.random)?;
                Sweep { decay, samples: self.samples(lab, &subject)?, ..sweep }
            } else {
                lab.desk.note(&format!("{}: a sweep needs test frames and a single-token word in each list, so it has none", concept.name));
                lab.desk.advance(1.0, 0, "tokens")?;
                subject.blank()
            };
            lab.desk.parts.write_json(unit, &result)?;
        }
        Ok(())
    }

    fn join(&self, lab: &mut Lab) -> Result<()> {
        let sweeps = lab.desk.read_parts()?;
        store(&mut lab.desk, &sweeps)
    }
}

pub(crate) fn store(desk: &mut Desk, sweeps: &[Sweep]) -> Result<()> {
    for sweep in sweeps {
        let injections = sweep.injections();
        let named = injections.iter().map(|&inject| (injection_name(inject), inject));
        let last = injections.iter().flatten().last().map(|&only| ("last loop".into(), Some(only)));
        for (place, inject) in named.chain(last) {
            let name =
                format!("{} at resid.{}, {place}: steering effect", sweep.concept, sweep.depth);
            desk.figure(name, sweep.net_change(inject, USUAL_SPAN));
        }
    }
    desk.write_json(SWEEPS, &sweeps)
}
