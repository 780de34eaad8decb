//! A probe with its split, its controls and its intervals: for the loop, or for any other label.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{Example, Features, Probe, Table};
use crate::{
    geometry::MAX_LOOPS,
    npy::Array,
    results::probes::{Controls, ProbeResult, Training},
    stats::{Estimate, GroupedMean},
    study::ProbeSettings,
    tokens::{Token, past_the_opening},
};

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error(
        "the array's shape is {0:?}, not [tokens, loops, width] with from 2 to {MAX_LOOPS} loops"
    )]
    Shape(Vec<usize>),
    #[error("the array has {tokens} tokens, but the metadata describes {described}")]
    Metadata { tokens: usize, described: usize },
    #[error("token {0} of the array holds a NaN or an infinity")]
    NotFinite(usize),
    #[error(
        "no tokens are left to {0} on. Every fourth sequence is held out, and shared opening \
         tokens are left out unless the prefix is kept"
    )]
    Empty(&'static str),
    #[error("fewer than two classes have tokens on both sides of the split")]
    OneClass,
    #[error("l2 is {0}, but must be a positive number")]
    Penalty(f64),
}

impl ProbeSettings {
    pub fn check(&self) -> Result<(), ProbeError> {
        if self.l2 > 0.0 && self.l2.is_finite() {
            Ok(())
        } else {
            Err(ProbeError::Penalty(self.l2))
        }
    }
}

/// What a probe is to tell from an activation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Target {
    Loop,
    /// A class for each token that has one. It is learnt in the first loop given, by index, and
    /// tested in the second.
    Label {
        classes: Vec<Option<usize>>,
        loops: [usize; 2],
    },
}

pub struct Trial<'a> {
    /// Of [tokens, loops, width]: the one to train on, and the one to test on.
    pub arrays: [&'a Array<'a>; 2],
    pub tokens: &'a [Token],
    pub target: &'a Target,
    pub settings: &'a ProbeSettings,
    /// Sequences whose `seq_id` leaves this when divided by 4 are held out.
    pub fold: i64,
    pub seed: u64,
}

/// What the probe said about one held-out activation. Classes are places in [`Trained::classes`].
pub struct Prediction {
    pub token: usize,
    pub row: usize,
    pub actual: usize,
    pub predicted: usize,
}

pub struct Trained {
    pub probe: Probe,
    pub result: ProbeResult,
    /// The target's classes that are on both sides of the split.
    pub classes: Vec<usize>,
    pub predictions: Vec<Prediction>,
}

impl<'a> Trial<'a> {
    /// The loop probe, with `seq_id % 4 == 0` held out.
    pub fn of_loops(
        array: &'a Array<'a>,
        tokens: &'a [Token],
        settings: &'a ProbeSettings,
        seed: u64,
    ) -> Self {
        Self { arrays: [array; 2], tokens, target: &Target::Loop, settings, fold: 0, seed }
    }

    /// `tick` is called after each iteration, with 0 for the probe and then each control's number.
    pub fn run(&self, tick: &mut dyn FnMut(usize)) -> Result<Trained, ProbeError> {
        let &Self { tokens, settings, seed, .. } = self;
        let (loops, activations, norms) = self.features()?;
        let kept = match settings.keep_prefix {
            true => (0..tokens.len()).collect(),
            false => past_the_opening(tokens, |token| {
                activations[0].fingerprint(token * loops + loops - 1)
            }),
        };
        let (classes, train, test) = self.split(&kept, loops)?;
        let mut fits = 0;
        let mut fit = |features: [&dyn Features; 2], examples: &[Example]| {
            let (probe, convergence) =
                Probe::fit(features[0], examples, classes.len(), settings.l2, &mut || tick(fits));
            fits += 1;
            (probe.predict(features[1], &test.examples), probe, convergence)
        };

        let seen: [&dyn Features; 2] = [&activations[0], &activations[1]];
        let (predicted, probe, convergence) = fit(seen, &train.examples);
        let controls = settings.controls.then(|| {
            let mut converged = true;
            let mut control = |features: [&dyn Features; 2], examples: &[Example]| {
                let (predicted, _, convergence) = fit(features, examples);
                converged &= convergence.converged;
                test.accuracy(&predicted, None, seed)
            };
            let (norm_only, shuffled) = (
                control([&norms[0], &norms[1]], &train.examples),
                control(seen, &train.shuffled(self.target, seed)),
            );
            let is_label = matches!(self.target, Target::Label { .. });
            let position = |row: usize| tokens[row / loops].pos.max(0) as f32;
            let positions = || Table {
                width: 2,
                values: (0..tokens.len() * loops)
                    .flat_map(|row| [position(row), position(row).ln_1p()])
                    .collect(),
            };
            Controls {
                norm_only_accuracy: norm_only.value,
                norm_only_interval: norm_only.interval,
                shuffled_accuracy: Some(shuffled.value),
                shuffled_interval: shuffled.interval,
                position_only: is_label.then(|| control([&positions(); 2], &train.examples)),
                token_only: (is_label && tokens.iter().all(|token| token.id.is_some()))
                    .then(|| test.accuracy(&by_token(&train, &test, tokens), None, seed)),
                controls_converged: converged,
            }
        });

        let mut confusion = vec![vec![0; classes.len()]; classes.len()];
        let mut predictions = Vec::new();
        for (&Example { row, class }, &predicted) in test.examples.iter().zip(&predicted) {
            confusion[class][predicted] += 1;
            predictions.push(Prediction { token: row / loops, row, actual: class, predicted });
        }
        let recall: Vec<_> =
            (0..classes.len()).map(|class| test.accuracy(&predicted, Some(class), seed)).collect();
        let accuracy = test.accuracy(&predicted, None, seed);
        let result = ProbeResult {
            test_accuracy: accuracy.value,
            test_interval: accuracy.interval,
            train_accuracy: train
                .accuracy(&probe.predict(seen[0], &train.examples), None, seed)
                .value,
            balanced_accuracy: recall.iter().map(|recall| recall.value).sum::<f64>()
                / classes.len() as f64,
            chance: confusion.iter().map(|row| row.iter().sum::<u64>()).max().unwrap_or(0) as f64
                / predicted.len() as f64,
            controls,
            recall,
            confusion,
            test_tokens: test.tokens(),
            training: Some(Training {
                train_tokens: train.tokens(),
                train_sequences: train.sequences,
                test_sequences: test.sequences,
                left_out_tokens: tokens.len() - kept.len(),
                l2: settings.l2,
                convergence,
            }),
        };
        Ok(Trained { probe, result, classes, predictions })
    }

    /// The loop count, and each array's rows and their log-norms, once all is found to be usable.
    fn features(&self) -> Result<(usize, [Activations<'a>; 2], [Table; 2]), ProbeError> {
        let needed = match self.target {
            Target::Loop => 2,
            Target::Label { loops, .. } => loops[0].max(loops[1]) + 1,
        };
        let (count, loops, width) = match *self.arrays[0].shape() {
            [count, loops, width] if (needed..=MAX_LOOPS).contains(&loops) && width > 0 => {
                (count, loops, width)
            }
            _ => return Err(ProbeError::Shape(self.arrays[0].shape().into())),
        };
        if self.arrays[1].shape() != self.arrays[0].shape() {
            return Err(ProbeError::Shape(self.arrays[1].shape().into()));
        }
        if count != self.tokens.len() {
            return Err(ProbeError::Metadata { tokens: count, described: self.tokens.len() });
        }
        self.settings.check()?;
        let activations = self.arrays.map(|array| Activations { array, width });
        let first = activations[0].log_norms(count * loops);
        let norms = [
            first.clone(),
            if std::ptr::eq(self.arrays[0], self.arrays[1]) {
                first
            } else {
                activations[1].log_norms(count * loops)
            },
        ];
        match norms.iter().find_map(|norms| norms.values.iter().position(|norm| !norm.is_finite()))
        {
            Some(row) => Err(ProbeError::NotFinite(row / loops)),
            None => Ok((loops, activations, norms)),
        }
    }

    /// The classes that both sides have, then the side to train on and the side to test on.
    fn split(
        &self,
        kept: &[usize],
        loops: usize,
    ) -> Result<(Vec<usize>, Split, Split), ProbeError> {
        let side = |side: usize| -> Vec<Example> {
            let own = kept.iter().filter(|&&token| {
                usize::from(self.tokens[token].seq_id.rem_euclid(4) == self.fold) == side
            });
            let of_token = |&token: &usize| match self.target {
                Target::Loop => Vec::from_iter(
                    (0..loops).map(|class| Example { row: token * loops + class, class }),
                ),
                Target::Label { classes, loops: chosen } => Vec::from_iter(
                    classes
                        .get(token)
                        .copied()
                        .flatten()
                        .map(|class| Example { row: token * loops + chosen[side], class }),
                ),
            };
            own.flat_map(of_token).collect()
        };
        let sides = [side(0), side(1)];
        let [trained, tested] = sides
            .each_ref()
            .map(|side| BTreeSet::from_iter(side.iter().map(|example| example.class)));
        let classes: Vec<_> = trained.intersection(&tested).copied().collect();
        match (trained.is_empty(), tested.is_empty(), classes.len()) {
            (true, _, _) => return Err(ProbeError::Empty("train")),
            (_, true, _) => return Err(ProbeError::Empty("test")),
            (_, _, ..2) => return Err(ProbeError::OneClass),
            _ => {}
        }
        let [train, test] = sides.map(|side| {
            let renumbered = side.into_iter().filter_map(|e| {
                Some(Example { class: classes.binary_search(&e.class).ok()?, ..e })
            });
            Split::new(renumbered.collect(), self.tokens, loops)
        });
        Ok((classes, train, test))
    }
}

/// One side of the split.
struct Split {
    examples: Vec<Example>,
    /// For each example, its sequence, counted within this side.
    groups: Vec<usize>,
    sequences: usize,
    loops: usize,
}

impl Split {
    fn new(examples: Vec<Example>, tokens: &[Token], loops: usize) -> Self {
        let seq_ids = examples.iter().map(|example| tokens[example.row / loops].seq_id);
        let ids = Vec::from_iter(BTreeSet::from_iter(seq_ids.clone()));
        let groups = seq_ids.map(|seq_id| ids.partition_point(|&id| id < seq_id)).collect();
        Self { examples, groups, sequences: ids.len(), loops }
    }

    fn tokens(&self) -> usize {
        self.examples.chunk_by(|a, b| a.row / self.loops == b.row / self.loops).count()
    }

    /// The examples with their labels dealt out again: among a token's loops; among sequences, if a
    /// label belongs to a whole sequence; or else among all tokens.
    fn shuffled(&self, target: &Target, seed: u64) -> Vec<Example> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut deal = |classes: &mut [usize]| classes.sort_by_cached_key(|_| rng.u64(..));
        let mut classes: Vec<_> = self.examples.iter().map(|example| example.class).collect();
        let mut of_group = vec![0; self.sequences];
        self.groups.iter().zip(&classes).for_each(|(&group, &class)| of_group[group] = class);
        if matches!(target, Target::Loop) {
            classes.chunks_mut(self.loops).for_each(deal);
        } else if self.groups.iter().zip(&classes).all(|(&group, &class)| of_group[group] == class)
        {
            deal(&mut of_group);
            classes = self.groups.iter().map(|&group| of_group[group]).collect();
        } else {
            deal(&mut classes);
        }
        self.examples
            .iter()
            .zip(classes)
            .map(|(example, class)| Example { class, ..*example })
            .collect()
    }

    fn accuracy(&self, predicted: &[usize], of_class: Option<usize>, seed: u64) -> Estimate {
        let mut mean = GroupedMean::default();
        for ((example, &group), &predicted) in self.examples.iter().zip(&self.groups).zip(predicted)
        {
            if of_class.is_none_or(|class| class == example.class) {
                mean.add(group, f64::from(predicted == example.class));
            }
        }
        mean.estimate(seed).expect("a side holds every class")
    }
}

/// The token-only control: the class that each token most often had, or else the commonest of all.
fn by_token(train: &Split, test: &Split, tokens: &[Token]) -> Vec<usize> {
    let id = |example: &Example| tokens[example.row / train.loops].id;
    let mut counts: HashMap<_, BTreeMap<usize, usize>> = HashMap::new();
    for example in &train.examples {
        [id(example), None]
            .into_iter()
            .for_each(|id| *counts.entry(id).or_default().entry(example.class).or_default() += 1);
    }
    let commonest =
        |id| counts.get(&id)?.iter().max_by_key(|(_, count)| **count).map(|(class, _)| *class);
    test.examples
        .iter()
        .map(|example| commonest(id(example)).or(commonest(None)).unwrap_or(0))
        .collect()
}

/// An array of [tokens, loops, width], as a row per token and loop.
pub struct Activations<'a> {
    pub array: &'a Array<'a>,
    pub width: usize,
}

impl Activations<'_> {
    fn fingerprint(&self, row: usize) -> u64 {
        let mut values = vec![0.0; self.width];
        self.read(row, &mut values);
        BuildHasherDefault::<DefaultHasher>::new()
            .hash_one(bytemuck::cast_slice::<f32, u32>(&values))
    }

    /// log ‖h‖ of each row: all that the norm-only control sees.
    fn log_norms(&self, rows: usize) -> Table {
        let of_row = |values: &mut Vec<f32>, row| {
            self.read(row, values);
            let squares: f64 = values.iter().map(|&x| f64::from(x).powi(2)).sum();
            // A row of zeros, such as an ablated one, is valid and gets a very low value.
            0.5 * (squares + 1e-30).ln() as f32
        };
        Table {
            width: 1,
            values: (0..rows).into_par_iter().map_init(|| vec![0.0; self.width], of_row).collect(),
        }
    }
}

impl Features for Activations<'_> {
    fn width(&self) -> usize {
        self.width
    }

    fn read(&self, row: usize, out: &mut [f32]) {
        self.array.read(row * self.width, out);
    }
}
