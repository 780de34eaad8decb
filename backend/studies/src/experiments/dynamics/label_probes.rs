//! Probes for the user's own labels at each recorded site and loop, and from one loop to another.

use std::{
    collections::{BTreeSet, HashMap},
    path::Path,
};

use serde::Serialize;
use serde_json::{Value, json};
use shared::{
    manifest::Stage,
    npy::Array,
    probe::{
        Example,
        trial::{Activations, ProbeError, Target, Trained, Trial},
    },
    results::{
        dynamics::{self, LabelProbe},
        evals::Sequence,
    },
    site::Site,
    stats::GroupedMean,
    study::{LabelProbeSettings, ProbeSettings},
    tokens::{META, Token, array_path},
};

use crate::{
    Error, Result,
    error::{At, require},
    experiments::{Context, Experiment, Lab},
    files::{arrays, labels},
    folder::Desk,
};

const MAX_CLASSES: usize = 32;

/// A unit is a label at a site.
pub struct LabelProbes {
    labels: Vec<Label>,
    sites: Vec<Site>,
    settings: ProbeSettings,
    sequences: usize,
    seed: u64,
}

#[derive(Serialize)]
struct Label {
    name: String,
    /// Per sequence. None for `correct`, which only the replies can tell.
    values: Option<Vec<Option<String>>>,
}

impl LabelProbes {
    pub fn new(
        settings: &LabelProbeSettings,
        recorded: &[Site],
        context: &Context,
    ) -> Result<Self> {
        require!(
            !recorded.is_empty() && !settings.labels.is_empty(),
            "[label_probes] needs a label, and an [activations] table"
        );
        let usual = ProbeSettings::default();
        let solver = ProbeSettings { l2: settings.l2.unwrap_or(usual.l2), ..usual };
        solver.check()?;

        let questions: Vec<_> = context.outlines.iter().map(|outline| &outline.question).collect();
        let columns = labels::of(&questions, settings.file.as_deref().map(Path::new))?;
        // Replayed sequences know their bank only by its place.
        let bank = |index: usize| {
            let named = context.study.evals.as_ref().map(|evals| evals.banks[index].name.clone());
            Some(named.unwrap_or(format!("bank {index}")))
        };
        let label = |name: &String| {
            let name = name.trim().to_lowercase();
            let values = match (columns.get(&name), name.as_str()) {
                (Some(values), _) => values.clone(),
                (None, "bank") => {
                    context.outlines.iter().map(|outline| bank(outline.bank)).collect()
                }
                (None, "correct") => {
                    let is_graded = context.study.evals.is_some()
                        || questions.iter().any(|question| question.task.is_some());
                    require!(is_graded, "the label `correct` needs graded replies");
                    return Ok(Label { name, values: None });
                }
                (None, _) => {
                    let known = Vec::from_iter(
                        columns.keys().map(String::as_str).chain(["bank", "correct"]),
                    );
                    return Err(Error::Invalid(format!(
                        "there is no label `{name}`. There are: {}",
                        known.join(", ")
                    )));
                }
            };
            let classes = BTreeSet::from_iter(values.iter().flatten()).len();
            require!(
                (2..=MAX_CLASSES).contains(&classes),
                "the label `{name}` has {classes} different values, and a probe takes from 2 to {MAX_CLASSES}"
            );
            Ok(Label { name, values: Some(values) })
        };
        Ok(Self {
            labels: settings.labels.iter().map(label).collect::<Result<_>>()?,
            sites: recorded.into(),
            settings: solver,
            sequences: questions.len(),
            seed: context.study.seed,
        })
    }

    fn probe(
        &self,
        label: &Label,
        site: Site,
        array: &Array,
        tokens: &[Token],
        replies: &[Sequence],
        desk: &mut Desk,
    ) -> Result<LabelProbe, ProbeError> {
        let values = label
            .values
            .clone()
            .unwrap_or_else(|| replies.iter().map(Sequence::as_label).collect());
        let names = Vec::from_iter(BTreeSet::from_iter(values.iter().flatten()));
        let class =
            |token: &Token| names.binary_search(&values[token.seq_id as usize].as_ref()?).ok();
        let (loops, features) = (array.shape()[1], Activations { array, width: array.shape()[2] });

        let mut result = LabelProbe {
            label: label.name.clone(),
            classes: Vec::new(),
            site,
            loops: Vec::new(),
            transfer: Vec::new(),
        };
        let renumbered = by_class(tokens, &values);
        for trained_in in 0..loops {
            let target = Target::Label {
                classes: tokens.iter().map(class).collect(),
                loops: [trained_in; 2],
            };
            let trial = Trial {
                target: &target,
                ..Trial::of_loops(array, &renumbered, &self.settings, self.seed)
            };
            let Trained { probe, result: own, classes, predictions } =
                trial.run(&mut |_| desk.tick())?;
            let accuracy = |tested_in: usize| {
                let examples: Vec<_> = predictions
                    .iter()
                    .map(|p| Example { row: p.token * loops + tested_in, class: p.actual })
                    .collect();
                let mut mean = GroupedMean::default();
                for (held_out, said) in predictions.iter().zip(probe.predict(&features, &examples))
                {
                    mean.add(
                        tokens[held_out.token].seq_id as usize,
                        (said == held_out.actual).into(),
                    );
                }
                mean.estimate(self.seed)
            };
            result.transfer.push((0..loops).filter_map(accuracy).collect());
            result.classes = classes.into_iter().map(|class| names[class].clone()).collect();
            result.loops.push(own);
        }
        for name in
            names.iter().filter(|name| !result.classes.contains(name) && site == self.sites[0])
        {
            desk.note(&format!(
                "`{}`: too few sequences have `{name}` to train and test on, so it is left out",
                label.name
            ));
        }
        Ok(result)
    }
}

/// Renumbers the sequences so that every fourth of each class is held out, however they are ordered.
fn by_class(tokens: &[Token], values: &[Option<String>]) -> Vec<Token> {
    let mut counts = HashMap::new();
    let rank = |value| *counts.entry(value).and_modify(|count| *count += 1).or_insert(0);
    let ranks: Vec<i64> = values.iter().map(rank).collect();
    tokens
        .iter()
        .map(|&token| Token {
            seq_id: 4 * token.seq_id + ranks[token.seq_id as usize] % 4,
            ..token
        })
        .collect()
}

impl Experiment for LabelProbes {
    fn stage(&self) -> Stage {
        Stage::LabelProbes
    }

    fn input(&self) -> Option<Stage> {
        Some(Stage::Activations)
    }

    fn settings(&self) -> Value {
        json!([self.labels, self.settings, self.seed])
    }

    fn units(&self) -> usize {
        self.labels.len() * self.sites.len()
    }

    fn bytes(&self) -> u64 {
        (self.units() as u64) << 16
    }

    fn work(&self, lab: &mut Lab, units: &[usize]) -> Result<()> {
        let tokens = arrays::read_tokens(&lab.desk.folder.root.join(META))?;
        let replies = lab.desk.sequences(&Vec::from_iter(0..self.sequences))?;
        for &unit in units {
            let (label, site) =
                (&self.labels[unit / self.sites.len()], self.sites[unit % self.sites.len()]);
            let path = lab.desk.folder.root.join(array_path(site));
            let file = arrays::map(&path)?;
            let probe = match self.probe(
                label,
                site,
                &Array::parse(&file).at(&path)?,
                &tokens,
                &replies,
                &mut lab.desk,
            ) {
                // Which replies are right is not known beforehand, and must not cost the rest of the study.
                Err(thin @ (ProbeError::OneClass | ProbeError::Empty(_))) => {
                    lab.desk.note(&format!("`{}` has no probe at {site}: {thin}", label.name));
                    None
                }
                probe => Some(probe.at(&path)?),
            };
            lab.desk.parts.write_json(unit, &probe)?;
            lab.desk.advance(1.0, 0, "iterations")?;
        }
        Ok(())
    }

    fn join(&self, lab: &mut Lab) -> Result<()> {
        let probes: Vec<LabelProbe> =
            lab.desk.read_parts::<Option<_>>()?.into_iter().flatten().collect();
        for LabelProbe { label, site, loops, .. } in &probes {
            lab.desk.figure(
                format!("{label} at {site}, last loop: probe accuracy"),
                loops.last().map(|probe| probe.test_accuracy),
            );
        }
        lab.desk.write_json(&dynamics::path(Stage::LabelProbes), &probes)
    }
}
