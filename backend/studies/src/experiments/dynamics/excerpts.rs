//! An experiment that reads a few tokens of a few of the study's sequences.

use std::ops::Range;

use engine::{Outcome, checkpoint::Tokenizer};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use shared::{
    geometry::Geometry,
    manifest::Stage,
    request::{Read, Request, Tap},
    results::{dynamics::Extent, evals::Sequence},
    site::Site,
    study::ExcerptSettings,
};

use crate::{
    Error, Result,
    error::require,
    experiments::{Context, Experiment, Lab},
    folder::Desk,
};

pub struct Excerpt {
    pub tokens: Vec<u32>,
    /// The positions that are read.
    pub positions: Range<usize>,
}

impl Excerpt {
    fn of(sequence: &Sequence, count: usize) -> Self {
        let (mut tokens, last) = (sequence.tokens(), sequence.prompt_ids.len() - 1);
        let positions = match sequence.ids.len() {
            // Position 0 is an attention sink, and is read only if there is no other.
            0 => (last + 1).saturating_sub(count).max(last.min(1))..last + 1,
            reply => last..last + reply.min(count),
        };
        tokens.truncate(positions.end + 1);
        Self { tokens, positions }
    }

    pub fn request(&self, reads: impl IntoIterator<Item = (Site, Read)>) -> Request {
        let tap = |(site, read)| Tap { site, positions: self.positions.clone().into(), read };
        Request {
            tokens: self.tokens.clone(),
            taps: reads.into_iter().map(tap).collect(),
            ..Request::default()
        }
    }
}

/// All the parts of a measure, with what they came from.
pub struct Gathered<P> {
    pub parts: Vec<P>,
    pub first: Excerpt,
    pub extent: Extent,
    pub seed: u64,
}

pub trait Measure: Serialize {
    const STAGE: Stage;
    /// What is kept of one excerpt.
    type Part: Serialize + DeserializeOwned;

    /// The most that one token adds to the results, in a text of this length.
    fn bytes(&self, model: &Geometry, length: usize) -> usize;
    fn request(&self, model: &Geometry, excerpt: &Excerpt) -> Request;
    fn reduce(
        &self,
        model: &Geometry,
        excerpt: &Excerpt,
        outcome: &Outcome,
        tokenizer: &Tokenizer,
    ) -> Self::Part;
    fn store(&self, lab: &mut Lab, gathered: Gathered<Self::Part>) -> Result<()>;
}

/// A unit is an excerpt.
pub struct OnExcerpts<M> {
    measure: M,
    model: Geometry,
    source: Stage,
    chosen: Vec<usize>,
    tokens: usize,
    longest: usize,
    seed: u64,
}

impl<M: Measure> OnExcerpts<M> {
    pub fn new(
        measure: M,
        ExcerptSettings { sequences, tokens }: ExcerptSettings,
        context: &Context,
    ) -> Result<Self> {
        require!(
            sequences > 0 && tokens > 0,
            "[{}] needs at least one sequence and one token",
            M::STAGE
        );
        let chosen = super::spread(&Vec::from_iter(0..context.outlines.len()), sequences);
        let outlines = chosen.iter().map(|&id| &context.outlines[id]);
        let longest = outlines
            .map(|outline| outline.longest().min(outline.prompt.saturating_add(tokens)))
            .max()
            .unwrap_or(1);
        let (model, source, seed) = (context.model.clone(), context.source, context.study.seed);
        engine::validate(
            &model,
            &measure.request(&model, &Excerpt { tokens: vec![0], positions: 0..1 }),
        )
        .map_err(|error| Error::Invalid(format!("[{}]: {error}", M::STAGE)))?;
        Ok(Self { measure, model, source, chosen, tokens: tokens.min(longest), longest, seed })
    }

    fn excerpts(&self, desk: &Desk, units: &[usize]) -> Result<Vec<Excerpt>> {
        let ids: Vec<_> = units.iter().map(|&unit| self.chosen[unit]).collect();
        Ok(desk
            .sequences(&ids)?
            .iter()
            .map(|sequence| Excerpt::of(sequence, self.tokens))
            .collect())
    }
}

impl<M: Measure> Experiment for OnExcerpts<M> {
    fn stage(&self) -> Stage {
        M::STAGE
    }

    fn input(&self) -> Option<Stage> {
        Some(self.source)
    }

    fn settings(&self) -> Value {
        json!([self.measure, self.chosen, self.tokens, self.seed])
    }

    fn units(&self) -> usize {
        self.chosen.len()
    }

    fn bytes(&self) -> u64 {
        (self.chosen.len() * self.tokens * self.measure.bytes(&self.model, self.longest)) as u64
    }

    fn largest_request(&self) -> Option<Request> {
        Some(
            self.measure
                .request(&self.model, &Excerpt { tokens: vec![0; self.longest], positions: 0..1 }),
        )
    }

    fn work(&self, lab: &mut Lab, units: &[usize]) -> Result<()> {
        let (excerpts, tokenizer) = (self.excerpts(&lab.desk, units)?, &lab.checkpoint.tokenizer);
        lab.each(
            excerpts.iter().map(|excerpt| self.measure.request(&self.model, excerpt)),
            |parts, index, outcome| {
                parts.write_json(
                    units[index],
                    &self.measure.reduce(&self.model, &excerpts[index], &outcome, tokenizer),
                )
            },
        )
    }

    fn join(&self, lab: &mut Lab) -> Result<()> {
        let mut excerpts = self.excerpts(&lab.desk, &Vec::from_iter(0..self.units()))?;
        let extent = Extent {
            sequences: excerpts.len(),
            tokens: excerpts.iter().map(|excerpt| excerpt.positions.len()).sum(),
        };
        let parts = lab.desk.read_parts()?;
        self.measure
            .store(lab, Gathered { parts, first: excerpts.swap_remove(0), extent, seed: self.seed })
    }
}
