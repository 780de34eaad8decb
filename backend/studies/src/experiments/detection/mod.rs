//! Steering self-detection: texts are written with and without a push, then read by the unsteered
//! model, whose activations are probed for which was which.

mod analysis;
mod prompts;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shared::{
    manifest::Stage,
    request::{Read, Request, Sampling, Spans, Tap},
    results::detection::{Detection, RESULTS},
    site::{Part, Point, Site},
    study::DetectionSettings,
};

use super::{
    Context, Experiment, Lab,
    vectors::{Direction, Vectors},
};
use crate::{
    Error, Result,
    error::{At, require},
    folder::Desk,
};
use analysis::{Reader, Text};
use prompts::TONES;

const TEXTS: &str = "detection/texts.jsonl";

/// A unit is a prompt, under every condition. Its part is the texts as JSON, a zero byte, and
/// then the f32 activations of each of their tokens at each site.
pub struct SelfDetection {
    settings: DetectionSettings,
    /// Per prompt, its tokens under each tone.
    prompts: Vec<Vec<Vec<u32>>>,
    /// Each concept and the sign of its push.
    pushes: Vec<(String, f64)>,
    /// The pushed depth in each loop, and then the last loop's output.
    sites: Vec<Site>,
    depth: usize,
    width: usize,
    seed: u64,
}

#[derive(Serialize, Deserialize)]
struct Written {
    #[serde(flatten)]
    text: Text,
    /// Per token, in nats.
    surprise: Vec<f32>,
}

impl SelfDetection {
    pub fn new(settings: &DetectionSettings, vectors: &Vectors, context: &Context) -> Result<Self> {
        let most = prompts::count();
        require!(
            (2..=most).contains(&settings.prompts) && !settings.pushes.is_empty(),
            "[detection] needs a push, and from 2 to {most} prompts"
        );
        let push = |name: &String| {
            let (sign, concept) = name
                .strip_prefix('-')
                .map_or((1.0, name.trim_start_matches('+')), |concept| (-1.0, concept));
            let known = vectors.concepts.iter().any(|(each, _)| each.name == concept);
            known.then(|| (concept.into(), sign)).ok_or_else(|| {
                Error::Invalid(format!(
                    "[detection] pushes `{concept}`, which is not a concept of [steering]"
                ))
            })
        };
        let chat = (!settings.openings).then_some(&context.study.chat);
        let prompt = |index| prompts::tokens(index, chat, context.checkpoint);
        let (model, depth) = (context.model, vectors.concepts[0].1[0]);
        let in_loops =
            model.each_loop().map(|only| Site { point: Part::Resid.at(depth), only: Some(only) });
        let detection = Self {
            settings: settings.clone(),
            prompts: (0..settings.prompts).map(prompt).collect::<Result<_>>()?,
            pushes: settings.pushes.iter().map(push).collect::<Result<_>>()?,
            sites: in_loops
                .chain([Site { point: Point::LoopOut, only: Some(model.last_loop()) }])
                .collect(),
            depth,
            width: model.hidden,
            seed: context.study.seed,
        };
        let longest = detection
            .prompts
            .iter()
            .flatten()
            .map(Vec::len)
            .max()
            .unwrap_or(0)
            .saturating_add(settings.max_tokens);
        require!(
            longest <= model.context && settings.alpha.is_finite() && settings.l2 > 0.0,
            "[detection] needs a finite alpha, a positive l2, and texts that fit the context"
        );
        engine::validate(model, &detection.to_write(0, 0, &[], &[]))?;
        Ok(detection)
    }

    fn conditions(&self) -> usize {
        TONES.len() + self.pushes.len()
    }

    /// `directions` has the last loop's for each push.
    fn to_write(
        &self,
        prompt: usize,
        condition: usize,
        directions: &[Direction],
        stop: &[u32],
    ) -> Request {
        let DetectionSettings { temperature, top_p, max_tokens, alpha, .. } = self.settings;
        let unit = (prompt * self.conditions() + condition) as u64;
        let push = condition.checked_sub(TONES.len());
        Request {
            tokens: self.prompts[prompt][if push.is_some() { 0 } else { condition }].clone(),
            edits: Vec::from_iter(push.map(|push| {
                directions[push].push(&directions[push].vector, self.pushes[push].1 * alpha)
            })),
            sampling: Some(Sampling {
                temperature,
                top_p,
                max_tokens,
                stop: stop.into(),
                seed: self.seed,
                unit,
                exit_threshold: None,
            }),
            ..Request::default()
        }
    }

    /// After the plain prompt: neither the push nor the request for a tone is there to be seen.
    fn to_read(&self, text: &Text) -> Request {
        let (prompt, last) = (&self.prompts[text.prompt][0], self.sites[self.sites.len() - 1]);
        let tokens = [&prompt[..], &text.ids].concat();
        let states = self.sites.iter().map(|&site| Tap {
            site,
            positions: Spans::starting_at(prompt.len()),
            read: Read::Values,
        });
        let losses = Tap {
            site: Site { point: Point::Logits, ..last },
            positions: (prompt.len() - 1..tokens.len() - 1).into(),
            read: Read::Readout { top: 1 },
        };
        Request { tokens, taps: states.chain([losses]).collect(), ..Request::default() }
    }

    fn directions(&self, lab: &Lab) -> Result<Vec<Vec<Direction>>> {
        self.pushes
            .iter()
            .map(|(concept, _)| Direction::read(lab.desk.folder, concept, self.depth))
            .collect()
    }
}

impl Experiment for SelfDetection {
    fn stage(&self) -> Stage {
        Stage::Detection
    }

    fn input(&self) -> Option<Stage> {
        Some(Stage::Vectors)
    }

    fn settings(&self) -> Value {
        json!([self.settings, self.prompts])
    }

    fn units(&self) -> usize {
        self.prompts.len()
    }

    fn bytes(&self) -> u64 {
        // Only the parts hold activations, and a stage is allowed twice its size.
        (self.prompts.len()
            * self.conditions()
            * self.settings.max_tokens
            * self.sites.len()
            * self.width
            * 2) as u64
    }

    fn work(&self, lab: &mut Lab, units: &[usize]) -> Result<()> {
        let last_loop: Vec<_> =
            self.directions(lab)?.into_iter().filter_map(|mut loops| loops.pop()).collect();
        let (count, checkpoint) = (self.conditions(), lab.checkpoint);
        // Enough prompts to fill a batch.
        for prompts in units.chunks(96usize.div_ceil(count)) {
            let cells: Vec<_> = prompts
                .iter()
                .flat_map(|&prompt| (0..count).map(move |condition| (prompt, condition)))
                .collect();
            let requests = cells.iter().map(|&(prompt, condition)| {
                self.to_write(prompt, condition, &last_loop, &checkpoint.stop_tokens)
            });
            let replies = lab.run(requests, 0.6 * prompts.len() as f64)?;
            let text = |(&(prompt, condition), reply): (&(usize, usize), &engine::Outcome)| {
                let push = condition.checked_sub(TONES.len());
                let condition = push.map_or_else(
                    || TONES[condition].into(),
                    |push| self.settings.pushes[push].clone(),
                );
                let pieces =
                    reply.words().iter().map(|&id| checkpoint.tokenizer.piece(id)).collect();
                Text {
                    prompt,
                    condition,
                    steered: push.map(|push| self.pushes[push].0.clone()),
                    ids: reply.words().into(),
                    pieces,
                }
            };
            let texts: Vec<_> = cells.iter().zip(&replies).map(text).collect();
            let outcomes =
                lab.run(texts.iter().map(|text| self.to_read(text)), 0.4 * prompts.len() as f64)?;

            for ((&unit, texts), outcomes) in
                prompts.iter().zip(texts.chunks(count)).zip(outcomes.chunks(count))
            {
                let written = texts.iter().zip(outcomes).map(|(text, outcome)| Written {
                    text: text.clone(),
                    surprise: outcome
                        .readings
                        .iter()
                        .filter_map(|r| Some(-r.readout()?.actual?.log_prob))
                        .collect(),
                });
                let mut part = lab.desk.parts.begin(unit)?;
                part.write(format!("{}\0", json!(Vec::from_iter(written))).as_bytes())?;
                outcomes
                    .iter()
                    .flat_map(|outcome| &outcome.readings)
                    .try_for_each(|r| part.write(bytemuck::cast_slice(r.numbers())))?;
                crate::folder::Parts::seal(part)?;
            }
        }
        Ok(())
    }

    fn join(&self, lab: &mut Lab) -> Result<()> {
        let (parts, directions) = (lab.desk.parts.clone(), self.directions(lab)?);
        let split = |part: &[u8]| part.iter().position(|&byte| byte == 0).unwrap_or(0);
        let mut written: Vec<Written> = Vec::new();
        for unit in 0..self.units() {
            written.extend(parts.read(unit, |part| {
                serde_json::from_slice::<Vec<_>>(&part[..split(part)]).at(&parts.folder)
            })?);
        }
        lab.desk.write(
            TEXTS,
            written.iter().map(|text| format!("{}\n", json!(text))).collect::<String>().as_bytes(),
        )?;
        let (texts, surprise): (Vec<_>, Vec<_>) =
            written.into_iter().map(|w| (w.text, w.surprise)).unzip();

        let mut analysis = analysis::Analysis::new(&texts, self.settings.l2, self.seed);
        for (index, site) in self.sites.iter().enumerate() {
            let (mut values, row) = (Vec::new(), self.width * size_of::<f32>());
            for unit in 0..self.units() {
                parts.read(unit, |part| {
                    let rows =
                        part[split(part) + 1..].chunks(row).skip(index).step_by(self.sites.len());
                    rows.for_each(|row| {
                        values.extend(bytemuck::pod_collect_to_vec::<u8, f32>(row))
                    });
                    Ok(())
                })?;
            }
            let mut reader = Reader::dense(site.to_string(), self.width, values);
            analysis.add(&reader);
            // The concept directions are those of the same site, so the loop's output has none.
            if index + 1 < self.sites.len() {
                reader.project_out(directions.iter().map(|loops| &loops[index].vector[..]));
                analysis.add(&reader);
            }
            lab.desk.advance(0.0, 0, "tokens")?;
        }
        analysis.add(&Reader::bag_of_words(&texts));
        analysis.add(&Reader::surprise(surprise.concat()));
        let surprise = analysis::surprise_by_condition(&texts, &surprise, self.seed);
        store(&mut lab.desk, &Detection { surprise, ..analysis.result })
    }
}

pub(crate) fn store(desk: &mut Desk, detection: &Detection) -> Result<()> {
    for test in detection.tests.iter().filter(|test| !test.projected_out) {
        let name = test
            .trained_on
            .as_ref()
            .map(|concept| format!("{}, {concept} to {}: text AUC", test.reader, test.tested_on));
        name.into_iter().for_each(|name| desk.figure(name, Some(test.text_auc.value)));
    }
    for concept in BTreeSet::from_iter(detection.tests.iter().map(|test| &test.tested_on)) {
        let auc = detection.reading(Some(concept)).map(|(auc, _)| auc);
        desk.figure(format!("last loop, {concept} to {concept}: text AUC"), auc);
    }
    desk.write(RESULTS, json!(detection).to_string().as_bytes())
}
