//! The logit lens: what the model would have said, had it left after each loop.

mod summary;

use engine::{Outcome, checkpoint::Tokenizer};
use serde_json::{Value, json};
use shared::{
    exit_gate,
    geometry::Geometry,
    manifest::Stage,
    request::{Read, Reading, Request, Spans, Tap},
    results::{
        evals::{Question, Sequence},
        lens::{Cell, LensSummary, SUMMARY, SequenceEntry, SequenceLens, TokenLens, sequence_path},
    },
    site::{Part, Point},
    study::LensSettings,
};

use super::{Context, Experiment, Lab};
use crate::{Result, error::At, folder::Desk};
use summary::Tally;

/// The lens of one sequence: a request, and the reduction of its outcome.
pub struct Reader {
    pub model: Geometry,
    pub top: usize,
    /// Whether the residual is also read after each layer of the core.
    pub by_layer: bool,
}

impl Reader {
    /// The positions that predict the reply, or all of a text that has none.
    pub fn default_positions(sequence: &Sequence) -> Spans {
        Spans::starting_at(if sequence.ids.is_empty() { 0 } else { sequence.prompt_ids.len() - 1 })
    }

    fn layers(&self) -> Vec<usize> {
        (self.model.core.start..=self.model.core.end).filter(|_| self.by_layer).collect()
    }

    /// The taps are the exits, then the layers, then Ouro's gate.
    pub fn request(&self, tokens: Vec<u32>, positions: &Spans) -> Request {
        let tap =
            |point: Point, read| Tap { site: point.into(), positions: positions.clone(), read };
        let readouts =
            [Point::Logits].into_iter().chain(self.layers().into_iter().map(|k| Part::Resid.at(k)));
        let readouts = readouts.map(|point| tap(point, Read::Readout { top: self.top }));
        let gate = self.model.is_ouro().then(|| tap(Point::ExitGate, Read::Values));
        Request { tokens, taps: readouts.chain(gate).collect(), ..Request::default() }
    }

    /// Keeps the positions that a token follows: one of the sequence's, or one that was generated.
    pub fn reduce(
        &self,
        sequence: &Sequence,
        outcome: &Outcome,
        tokenizer: &Tokenizer,
    ) -> SequenceLens {
        let ids = [sequence.tokens(), outcome.tokens.clone()].concat();
        let of_position = |readings: &[Reading]| {
            let pos = readings[0].position + 1;
            let cells: Vec<_> = readings.iter().filter_map(Cell::of).collect();
            let mut rows = cells.chunks(self.model.loops).map(<[Cell]>::to_vec);
            let gates =
                readings.iter().flat_map(Reading::numbers).copied().map(exit_gate::probability);
            Some(TokenLens {
                pos,
                id: *ids.get(pos)?,
                loops: rows.next()?,
                layers: rows.collect(),
                gates: gates.collect(),
            })
        };
        let tokens: Vec<_> = outcome
            .readings
            .chunk_by(|a, b| a.position == b.position)
            .filter_map(of_position)
            .collect();

        let cells =
            tokens.iter().flat_map(|token| token.layers.iter().flatten().chain(&token.loops));
        let named = cells
            .flat_map(|cell| &cell.top)
            .map(|(id, _)| *id)
            .chain(tokens.iter().map(|token| token.id));
        let named = std::collections::BTreeSet::from_iter(named);
        SequenceLens {
            seq_id: sequence.seq_id,
            context: tokenizer.decode(&ids[..tokens.first().map_or(ids.len(), |first| first.pos)]),
            vocabulary: named.into_iter().map(|id| (id, tokenizer.piece(id))).collect(),
            layers: self.layers(),
            tokens,
        }
    }
}

pub(super) struct Lens {
    settings: LensSettings,
    model: Geometry,
    source: Stage,
    seed: u64,
    /// Per sequence, the most tokens that it may have.
    lengths: Vec<usize>,
}

impl Lens {
    pub fn new(settings: &LensSettings, context: &Context) -> Result<Self> {
        let lens = Self {
            settings: settings.clone(),
            model: context.model.clone(),
            source: context.source,
            seed: context.study.seed,
            lengths: context.outlines.iter().map(|outline| outline.longest()).collect(),
        };
        engine::validate(context.model, &lens.reader(0).request(vec![0], &Spans::all()))?;
        Ok(lens)
    }

    /// The sequences that are read by layer are spread evenly, so that every bank has some.
    fn reader(&self, unit: usize) -> Reader {
        let (chosen, all) = (self.settings.layers_for.min(self.lengths.len()), self.lengths.len());
        Reader {
            model: self.model.clone(),
            top: self.settings.top,
            by_layer: unit * chosen % all < chosen,
        }
    }
}

impl Experiment for Lens {
    fn stage(&self) -> Stage {
        Stage::Lens
    }

    fn input(&self) -> Option<Stage> {
        Some(self.source)
    }

    fn follows_its_input(&self) -> bool {
        true
    }

    fn settings(&self) -> Value {
        json!([self.settings, self.seed])
    }

    fn units(&self) -> usize {
        self.lengths.len()
    }

    fn bytes(&self) -> u64 {
        let cell = 64 + 24 * self.settings.top;
        let of_unit = |(unit, length)| {
            length * self.model.loops * (1 + self.reader(unit).layers().len()) * cell
        };
        self.lengths.iter().enumerate().map(of_unit).sum::<usize>() as u64
    }

    fn largest_request(&self) -> Option<Request> {
        Some(self.reader(0).request(vec![0; *self.lengths.iter().max()?], &Spans::all()))
    }

    fn work(&self, lab: &mut Lab, units: &[usize]) -> Result<()> {
        let (sequences, tokenizer) = (lab.desk.sequences(units)?, &lab.checkpoint.tokenizer);
        let request =
            |s: &Sequence| self.reader(s.seq_id).request(s.tokens(), &Reader::default_positions(s));
        lab.each(sequences.iter().map(request), |parts, index, outcome| {
            let unit = units[index];
            parts
                .write_json(unit, &self.reader(unit).reduce(&sequences[index], &outcome, tokenizer))
        })
    }

    fn join(&self, lab: &mut Lab) -> Result<()> {
        let mut store = Store::new(self.model.loops);
        for sequence in lab.desk.sequences(&Vec::from_iter(0..self.units()))? {
            let lens = lab.desk.parts.read_json(sequence.seq_id)?;
            store.add(&mut lab.desk, sequence.question, &lens)?;
        }
        store.finish(&mut lab.desk, self.seed)
    }
}

/// Writes each sequence's file, and then their summary.
pub(crate) struct Store {
    tally: Tally,
    sequences: Vec<SequenceEntry>,
}

impl Store {
    pub fn new(loops: usize) -> Self {
        Self { tally: Tally::new(loops), sequences: Vec::new() }
    }

    pub fn add(
        &mut self,
        desk: &mut Desk,
        Question { id, question, .. }: Question,
        lens: &SequenceLens,
    ) -> Result<()> {
        self.tally.add(lens);
        self.sequences.push(SequenceEntry {
            seq_id: lens.seq_id,
            id,
            question,
            has_layers: !lens.layers.is_empty(),
        });
        let path = sequence_path(lens.seq_id);
        desk.write(&path, &serde_json::to_vec(lens).at(&path)?)
    }

    pub fn finish(self, desk: &mut Desk, seed: u64) -> Result<()> {
        let kinds = self.tally.summarise(seed);
        for (n, each) in (1..).zip(kinds.first().into_iter().flat_map(|all| &all.loops)) {
            desk.figure(format!("loop {n}: lens accuracy"), Some(each.accuracy.value));
            desk.figure(format!("loop {n}: agreement with the last"), Some(each.agreement.value));
        }
        let last = kinds.first().and_then(|all| all.loops.last());
        desk.figure("last loop: lens accuracy".into(), last.map(|last| last.accuracy.value));
        desk.write_json(SUMMARY, &LensSummary { kinds, sequences: self.sequences })
    }
}
