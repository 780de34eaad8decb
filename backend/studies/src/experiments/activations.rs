//! Records activations: a `.npy` of [tokens, loops, width] per site, streamed through the disk.

use std::collections::{BTreeMap, HashMap, hash_map::Entry};

use bytemuck::cast_slice;
use engine::checkpoint::Tokenizer;
use half::{f16, slice::HalfFloatSliceExt};
use serde_json::{Value, json};
use shared::{
    geometry::Geometry,
    manifest::Stage,
    npy,
    positions::Positions,
    request::{Read, Reading, Request, Spans, Tap},
    results::evals::Sequence,
    site::{Part, Point, Site, SiteError},
    study::{ActivationSettings, Store},
    tokens::{self, META, Token, VOCABULARY, array_path},
};

use super::{Context, Experiment, Lab};
use crate::{
    Result,
    error::{At, require},
    folder::Parts,
    positions,
};

/// A unit is a sequence. Its part holds each recorded position's sites and loops, in order.
pub struct Activations {
    pub sites: Vec<Site>,
    settings: ActivationSettings,
    model: Geometry,
    source: Stage,
    sequences: usize,
    most_tokens: usize,
    longest: usize,
}

impl Activations {
    pub fn new(settings: &ActivationSettings, context: &Context) -> Result<Self> {
        let (model, cut) = (context.model, settings.max_tokens.unwrap_or(usize::MAX));
        let depths = [0, 1, 3, 4].map(|n| format!("resid.{}", model.quarter(n)));
        let tier =
            settings.tier.iter().flat_map(|tier| tier.sites(model)).map(|site| site.to_string());
        let names: Vec<_> = tier.chain(settings.sites.iter().flatten().cloned()).collect();
        let sites = model.expand(if settings.sites.is_none() && names.is_empty() {
            &depths
        } else {
            &names
        })?;
        require!(
            !sites.is_empty() && cut > 0,
            "[activations] needs at least one site and one token"
        );
        if let Some(site) =
            sites.iter().find(|site| matches!(site.point, Point::Layer(Part::AttnProbs, _)))
        {
            return Err(SiteError::new(
                site,
                "grows with the position, so it does not fit an array",
            )
            .into());
        }

        let (mut most_tokens, mut longest) = (0, 0);
        for outline in &context.outlines {
            let spans = positions::to_read(
                &settings.positions,
                &outline.tokens,
                outline.prompt,
                &context.checkpoint.tokenizer,
            )?;
            // A pattern may match anywhere in a reply that is yet to be written.
            let may_match = |p| {
                matches!(settings.positions, Positions::Before(_))
                    && outline.unwritten > 0
                    && p + 1 >= outline.tokens.len()
            };
            let length = outline.longest().min(cut);
            most_tokens += (0..length).filter(|&p| spans.contains(p) || may_match(p)).count();
            longest = longest.max(length);
        }
        require!(
            most_tokens > 0,
            "the positions `{}` name no token of this text",
            settings.positions
        );
        let (source, sequences) = (context.source, context.outlines.len());
        Ok(Self {
            sites,
            settings: settings.clone(),
            model: model.clone(),
            source,
            sequences,
            most_tokens,
            longest,
        })
    }

    /// The bytes of one site for one token.
    fn row_bytes(&self, site: Site) -> usize {
        self.model.stored_bytes(site, self.settings.store)
    }

    /// A sequence's tokens, as far as they are read, and which of them are recorded.
    fn select(&self, sequence: &Sequence, tokenizer: &Tokenizer) -> Result<(Vec<u32>, Spans)> {
        let mut tokens = sequence.tokens();
        let spans = positions::to_read(
            &self.settings.positions,
            &tokens,
            sequence.prompt_ids.len(),
            tokenizer,
        )?;
        let needed = spans.0.iter().map(|span| span.end).max().unwrap_or(1);
        tokens.truncate(needed.min(self.settings.max_tokens.unwrap_or(usize::MAX)));
        Ok((tokens, spans))
    }

    fn request(&self, (tokens, positions): (Vec<u32>, Spans)) -> Request {
        let taps = self.sites.iter().map(|&site| Tap {
            site,
            positions: positions.clone(),
            read: Read::Values,
        });
        Request { tokens, taps: taps.collect(), ..Request::default() }
    }

    fn narrow<'a>(
        &self,
        reading: &Reading,
        seq_id: usize,
        halves: &'a mut Vec<f16>,
    ) -> Result<&'a [u8]> {
        halves.resize(reading.numbers().len(), f16::ZERO);
        halves.convert_from_f32_slice(reading.numbers());
        require!(
            halves.iter().fold(true, |finite, x| finite & x.is_finite()),
            "{} does not fit f16 at position {} of sequence {seq_id}. Store f32 instead (--store f32)",
            Site { only: reading.in_loop, ..self.sites[reading.tap] },
            reading.position,
        );
        Ok(cast_slice(halves))
    }
}

impl Experiment for Activations {
    fn stage(&self) -> Stage {
        Stage::Activations
    }

    fn input(&self) -> Option<Stage> {
        Some(self.source)
    }

    fn follows_its_input(&self) -> bool {
        true
    }

    fn settings(&self) -> Value {
        json!([self.sites, self.settings.positions, self.settings.store, self.settings.max_tokens])
    }

    fn units(&self) -> usize {
        self.sequences
    }

    fn bytes(&self) -> u64 {
        self.sites.iter().map(|&site| (self.most_tokens * self.row_bytes(site)) as u64).sum()
    }

    fn largest_request(&self) -> Option<Request> {
        Some(self.request((vec![0; self.longest], Spans::all())))
    }

    fn work(&self, lab: &mut Lab, units: &[usize]) -> Result<()> {
        let sequences = lab.desk.sequences(units)?;
        let selections =
            sequences.iter().map(|sequence| self.select(sequence, &lab.checkpoint.tokenizer));
        let selections = selections.collect::<Result<Vec<_>>>()?;
        let (mut open, mut halves) = (HashMap::new(), Vec::new());
        lab.stream(
            selections.into_iter().map(|selection| self.request(selection)),
            |parts, update| {
                let unit = units[update.id];
                let mut part = match open.entry(unit) {
                    Entry::Occupied(part) => part,
                    Entry::Vacant(slot) => slot.insert_entry(parts.begin(unit)?),
                };
                for reading in &update.readings {
                    part.get_mut().write(match self.settings.store {
                        Store::F16 => self.narrow(reading, unit, &mut halves)?,
                        Store::F32 => cast_slice(reading.numbers()),
                    })?;
                }
                if update.is_last { Parts::seal(part.remove()) } else { Ok(()) }
            },
        )
    }

    fn join(&self, lab: &mut Lab) -> Result<()> {
        let (mut rows, mut vocabulary, tokenizer) =
            (Vec::new(), BTreeMap::new(), &lab.checkpoint.tokenizer);
        for sequence in lab.desk.sequences(&Vec::from_iter(0..self.sequences))? {
            let (tokens, spans) = self.select(&sequence, tokenizer)?;
            for (pos, &id) in tokens.iter().enumerate().filter(|&(pos, _)| spans.contains(pos)) {
                let (bank, role) =
                    (Some(sequence.bank as i64), Some((pos >= sequence.prompt_ids.len()).into()));
                rows.push(Token {
                    seq_id: sequence.seq_id as i64,
                    pos: pos as i64,
                    id: Some(id.into()),
                    bank,
                    role,
                });
                // A token's kind depends on its neighbours, which may not be recorded.
                for &id in tokens[pos.saturating_sub(1)..].iter().take(3) {
                    vocabulary.entry(id).or_insert_with(|| tokenizer.piece(id));
                }
            }
        }
        lab.desk.write(META, &tokens::to_archive(&rows).at(META)?)?;
        lab.desk.write_json(VOCABULARY, &vocabulary)?;

        let (token_bytes, mut start) =
            (self.sites.iter().map(|&site| self.row_bytes(site)).sum(), 0);
        for &site in &self.sites {
            let shape = [rows.len(), self.model.entries(site), self.model.width(site.point)];
            let range = start..start + self.row_bytes(site);
            start = range.end;
            lab.desk.write_with(&array_path(site), |parts, array| {
                array.write(&match self.settings.store {
                    Store::F16 => npy::header::<f16>(&shape),
                    Store::F32 => npy::header::<f32>(&shape),
                })?;
                let mut copy = |part: &[u8]| {
                    part.chunks(token_bytes)
                        .try_for_each(|token| array.write(&token[range.clone()]))
                };
                (0..self.sequences).try_for_each(|unit| parts.read(unit, &mut copy))
            })?;
        }
        Ok(())
    }
}
