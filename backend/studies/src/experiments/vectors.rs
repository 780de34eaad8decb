//! Steering vectors: the mean difference at the last token of contrast pairs, per depth and loop.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shared::{
    manifest::Stage,
    npy,
    request::{Change, Edit, Read, Request, Spans, Tap},
    results::steering::{ConceptVectors, DepthVectors, VECTORS, VectorNote, vector_path},
    site::{Part, Site},
    study::SteeringSettings,
    vector,
};

use super::{Context, Experiment, Lab};
use crate::{
    Error, Result,
    error::require,
    files::concept::Concept,
    folder::{Desk, RunFolder},
};

/// Every [`Direction`], for the stages that follow.
const DIRECTIONS: &str = "vectors/directions.json";

/// A concept's vector at one depth and loop.
#[derive(Clone, Serialize, Deserialize)]
pub struct Direction {
    pub concept: String,
    pub site: Site,
    pub vector: Vec<f32>,
    /// The control: the same mean, with half of the pairs' labels swapped.
    pub shuffled: Vec<f32>,
    /// The mean norm of the tokens that it was taken from.
    pub norm: f32,
}

impl Direction {
    /// One per loop.
    pub fn read(folder: &RunFolder, concept: &str, depth: usize) -> Result<Vec<Self>> {
        let all: Vec<Self> = folder
            .read_json(DIRECTIONS)?
            .ok_or_else(|| Error::file(DIRECTIONS, "it has not been made"))?;
        Ok(all
            .into_iter()
            .filter(|d| d.concept == concept && d.site.point == Part::Resid.at(depth))
            .collect())
    }

    /// Adds alpha times the mean norm, along `direction`, at every position.
    pub fn push(&self, direction: &[f32], alpha: f64) -> Edit {
        self.push_of_length(direction, alpha as f32 * self.norm)
    }

    pub fn push_of_length(&self, direction: &[f32], length: f32) -> Edit {
        Edit {
            site: self.site,
            positions: Spans::all(),
            change: Change::Add(vector::with_norm(direction, length)),
        }
    }
}

/// A unit is a concept.
#[derive(Clone)]
pub struct Vectors {
    /// Each with its depths, of which the first is its main one.
    pub concepts: Vec<(Concept, Vec<usize>)>,
    seed: u64,
    bytes: usize,
}

impl Vectors {
    pub fn new(settings: &SteeringSettings, context: &Context) -> Result<Self> {
        let (model, mut concepts) = (context.model, Vec::<(Concept, Vec<usize>)>::new());
        require!(
            !settings.concepts.is_empty() && settings.depths.as_ref().is_none_or(|d| !d.is_empty()),
            "[steering] needs at least one concept and one depth"
        );
        for choice in &settings.concepts {
            let mut concept = Concept::read(&choice.source, context.checkpoint)?;
            concept.pairs.truncate(settings.pairs.unwrap_or(usize::MAX).max(1));
            require!(
                concepts.iter().all(|(other, _)| other.name != concept.name),
                "two concepts are named `{}`",
                concept.name
            );
            let mut depths = Vec::new();
            let quarters =
                [model.quarter(1), model.quarter(3)].into_iter().filter(|_| choice.quarters);
            for depth in settings
                .depths
                .clone()
                .unwrap_or(vec![model.quarter(2)])
                .into_iter()
                .chain(quarters)
            {
                model
                    .check(Site { point: Part::Resid.at(depth), only: Some(model.last_loop()) })?;
                depths.extend(Some(depth).filter(|depth| !depths.contains(depth)));
            }
            for tokens in concept.pairs.iter().flatten().chain(&concept.test_prompts) {
                engine::validate(model, &Request { tokens: tokens.clone(), ..Request::default() })?;
            }
            concepts.push((concept, depths));
        }
        let bytes =
            concepts.iter().map(|(_, depths)| depths.len() * model.loops * model.hidden * 48).sum();
        Ok(Self { concepts, seed: context.study.seed, bytes })
    }

    fn extract(&self, lab: &mut Lab, unit: usize) -> Result<Vec<Direction>> {
        let ((concept, depths), model) = (&self.concepts[unit], &lab.engine.geometry);
        let sites = depths.iter().flat_map(|&k| {
            model.each_loop().map(move |only| Site { point: Part::Resid.at(k), only: Some(only) })
        });
        let zeros = vec![0.0; model.hidden];
        let empty = |site| Direction {
            concept: concept.name.clone(),
            site,
            vector: zeros.clone(),
            shuffled: zeros.clone(),
            norm: 0.0,
        };
        let mut directions: Vec<_> = sites.map(empty).collect();

        let count = concept.pairs.len();
        let mut signs: Vec<_> =
            (0..count).map(|pair| if pair % 2 == 0 { 1.0 } else { -1.0 }).collect();
        let mut rng = vector::rng(self.seed, &[]);
        signs.sort_by_cached_key(|_| rng.u64(..));
        let request = |tokens: &Vec<u32>| {
            let last = |&k: &usize| Tap {
                site: Part::Resid.at(k).into(),
                positions: Spans::starting_at(tokens.len() - 1),
                read: Read::Values,
            };
            Request {
                tokens: tokens.clone(),
                taps: depths.iter().map(last).collect(),
                ..Request::default()
            }
        };
        for (index, outcome) in
            lab.run(concept.pairs.iter().flatten().map(request), 1.0)?.into_iter().enumerate()
        {
            let weight = [1.0, -1.0][index % 2] / count as f32;
            for (direction, reading) in directions.iter_mut().zip(&outcome.readings) {
                vector::add(&mut direction.vector, weight, reading.numbers());
                vector::add(&mut direction.shuffled, weight * signs[index / 2], reading.numbers());
                direction.norm += vector::norm(reading.numbers()) / (2 * count) as f32;
            }
        }
        Ok(directions)
    }
}

impl Experiment for Vectors {
    fn stage(&self) -> Stage {
        Stage::Vectors
    }

    fn settings(&self) -> Value {
        json!([
            Vec::from_iter(self.concepts.iter().map(|(c, depths)| (&c.name, &c.pairs, depths))),
            self.seed
        ])
    }

    fn units(&self) -> usize {
        self.concepts.len()
    }

    fn bytes(&self) -> u64 {
        self.bytes as u64
    }

    fn work(&self, lab: &mut Lab, units: &[usize]) -> Result<()> {
        for &unit in units {
            if let (Concept { name, split_words: words, .. }, _) = &self.concepts[unit]
                && !words.is_empty()
            {
                lab.desk.note(&format!(
                    "{name}: these words are not single tokens: {}",
                    words.join(", ")
                ));
            }
            let directions = self.extract(lab, unit)?;
            lab.desk.parts.write_json(unit, &directions)?;
        }
        Ok(())
    }

    fn join(&self, lab: &mut Lab) -> Result<()> {
        let (mut results, mut all) = (Vec::new(), Vec::new());
        for (unit, (concept, _)) in self.concepts.iter().enumerate() {
            let directions: Vec<Direction> = lab.desk.parts.read_json(unit)?;
            results.push(ConceptVectors {
                pairs: concept.pairs.len(),
                split_words: concept.split_words.clone(),
                ..store(&mut lab.desk, &directions)?
            });
            all.extend(directions);
        }
        lab.desk.write(DIRECTIONS, json!(all).to_string().as_bytes())?;
        lab.desk.write_json(VECTORS, &results)
    }
}

/// Writes one concept's vectors, given by depth and then loop, and returns their norms and cosines.
pub(crate) fn store(desk: &mut Desk, directions: &[Direction]) -> Result<ConceptVectors> {
    for Direction { concept, site, vector, norm, .. } in directions {
        let path = vector_path(concept, *site);
        desk.write(&path, &npy::file(&[vector.len()], vector))?;
        // An import may not know the norm.
        if *norm > 0.0 {
            desk.write_json(
                &format!("{}json", path.trim_end_matches("npy")),
                &VectorNote { site: *site, norm: *norm },
            )?;
        }
    }
    let of_depth = |loops: &[Direction]| DepthVectors {
        depth: loops[0].site.point.layer().unwrap_or(0),
        vector_norms: loops.iter().map(|d| vector::norm(&d.vector).into()).collect(),
        state_norms: loops.iter().map(|d| d.norm.into()).collect(),
        cosines: loops
            .iter()
            .map(|a| loops.iter().map(|b| vector::cosine(&a.vector, &b.vector).into()).collect())
            .collect(),
    };
    let depths = directions.chunk_by(|a, b| a.site.point == b.site.point).map(of_depth).collect();
    Ok(ConceptVectors {
        concept: directions.first().map(|d| d.concept.clone()).unwrap_or_default(),
        pairs: 0,
        split_words: Vec::new(),
        depths,
    })
}
