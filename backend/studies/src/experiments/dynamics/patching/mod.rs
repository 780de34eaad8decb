//! Patching and ablation: one site of one loop is replaced, and the answer is measured again.

mod map;
mod patch;

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shared::{
    geometry::Geometry,
    manifest::Stage,
    request::{Read, Request, Spans, Tap},
    results::dynamics::{self, PatchMap},
    site::{Loop, Site},
    stats::{Estimate, grouped_mean},
    study::PatchSettings,
    vector,
};

use crate::{
    Result,
    error::require,
    experiments::{Context, Experiment, Lab, fork::Clean},
};
use map::{Case, Donor, Map, Question};
use patch::Patch;

/// A unit is a case of a map.
pub struct Patching {
    maps: Vec<Map>,
    model: Geometry,
    seed: u64,
}

#[derive(Serialize, Deserialize)]
struct Measured {
    unpatched: f64,
    clean: f64,
    /// By loop, layer and column: the patch's measure, and then its control's.
    cells: Vec<f64>,
}

impl Measured {
    fn less(self, foil: Self) -> Self {
        let cells = self.cells.iter().zip(foil.cells).map(|(answer, foil)| answer - foil).collect();
        Self { unpatched: self.unpatched - foil.unpatched, clean: self.clean - foil.clean, cells }
    }
}

/// A prompt's activations at a map's sites, by site and then position.
type Values = HashMap<Site, Vec<Vec<f32>>>;

impl Patching {
    pub fn new(settings: &[PatchSettings], context: &Context) -> Result<Self> {
        let mut maps: Vec<Map> = Vec::new();
        for (index, settings) in settings.iter().enumerate() {
            let map = Map::new(index, settings, context)?;
            require!(
                maps.iter().all(|other| other.name != map.name),
                "two patching maps are named `{}`",
                map.name
            );
            maps.push(map);
        }
        Ok(Self { maps, model: context.model.clone(), seed: context.study.seed })
    }

    fn cases(&self) -> impl Iterator<Item = (&Map, &Case)> {
        self.maps.iter().flat_map(|map| map.cases.iter().map(move |case| (map, case)))
    }

    /// One question's score under every patch. The texts are the patched one and the clean one.
    fn measure(
        &self,
        lab: &mut Lab,
        unit: usize,
        map: &Map,
        texts: [Question; 2],
        means: &Values,
        share: f64,
    ) -> Result<Measured> {
        let runs = Clean::run(lab, &map.layers(&self.model), texts.clone())?;
        let [unpatched, clean] = [0, 1].map(|index| map.score(&runs[index].outcome));
        let (before, of_clean) = (values(lab, map, &texts[0].0)?, values(lab, map, &texts[1].0)?);

        let mut cells = Vec::new();
        for in_loop in self.model.each_loop() {
            let mut variants = Vec::new();
            for (row, site) in
                map.sites.iter().map(|&site| Site { only: Some(in_loop), ..site }).enumerate()
            {
                let zeros = vec![vec![0.0; self.model.width(site.point)]];
                let donated = match map.donor {
                    Donor::CleanPrompt => &of_clean[&site],
                    Donor::Loop(from) => &before[&Site { only: Some(from), ..site }],
                    Donor::Zero => &zeros,
                    // Position 0 is an attention sink. It is no part of the mean, and keeps its value.
                    Donor::Mean => &vec![before[&site][0].clone(), means[&site][0].clone()],
                };
                let patch =
                    Patch { site, before: &before[&site], donated, head_dim: self.model.head_dim };
                for column in 0..map.columns.len() {
                    variants.push(patch.edits(map.by, column, None));
                    let control = || {
                        patch.edits(
                            map.by,
                            column,
                            Some((self.seed, [unit, in_loop.index(), row, column])),
                        )
                    };
                    variants.extend(map.control.then(control));
                }
            }

            // A patch that changes no value is not run.
            let forks = variants
                .iter()
                .filter(|edits| !edits.is_empty())
                .map(|edits| runs[0].fork(edits.clone(), texts[0].1.clone()));
            let mut outcomes = lab.run(forks, share / self.model.loops as f64)?.into_iter();
            for edits in &variants {
                let outcome = if edits.is_empty() { None } else { outcomes.next() };
                cells.push(outcome.map_or(unpatched, |outcome| map.score(&outcome)));
            }
        }
        Ok(Measured { unpatched, clean, cells })
    }

    fn summarise(&self, map: &Map, cases: &[Measured]) -> PatchMap {
        let over = |value: &dyn Fn(&Measured) -> f64| {
            grouped_mean(cases.iter().map(|case| [value(case)]), self.seed)
                .unwrap_or(Estimate::exact(0.0))
        };
        let unpatched = over(&|case| case.unpatched);
        // Cases differ far more than a patch moves them, so a cell's interval is that of its paired change.
        let cell = |index: usize| {
            let change = over(&|case| case.cells[index] - case.unpatched);
            Estimate {
                value: over(&|case| case.cells[index]).value,
                interval: change.interval.map(|ends| ends.map(|end| unpatched.value + end)),
            }
        };
        let cells = |variant: usize| {
            let flat: Vec<_> = (variant..cases[0].cells.len())
                .step_by(1 + usize::from(map.control))
                .map(cell)
                .collect();
            flat.chunks(map.sites.len() * map.columns.len())
                .map(|rows| rows.chunks(map.columns.len()).map(Vec::from).collect())
                .collect()
        };
        PatchMap {
            name: map.name.clone(),
            patch: map.describe_patch(),
            measure: map.describe_measure().into(),
            cases: cases.len(),
            layers: map.layers(&self.model),
            by: map.by,
            columns: map.columns.clone(),
            unpatched,
            clean: (map.donor == Donor::CleanPrompt).then(|| over(&|case| case.clean)),
            cells: cells(0),
            control: map.control.then(|| cells(1)),
        }
    }
}

fn values(lab: &mut Lab, map: &Map, prompt: &[u32]) -> Result<Values> {
    let taps =
        map.sites.iter().map(|&site| Tap { site, positions: Spans::all(), read: Read::Values });
    let request = Request { tokens: prompt.into(), taps: taps.collect(), ..Request::default() };
    let mut values = Values::new();
    for reading in lab.run([request], 0.0)?.remove(0).readings {
        values
            .entry(Site { only: reading.in_loop, ..map.sites[reading.tap] })
            .or_default()
            .push(reading.numbers().into());
    }
    Ok(values)
}

/// Each site's mean over all the cases' tokens but their first, as if it were at one position.
fn means(lab: &mut Lab, map: &Map) -> Result<Values> {
    let (mut means, count) =
        (Values::new(), map.cases.iter().map(|case| case.clean.len() - 1).sum::<usize>());
    for case in map.cases.iter().filter(|_| map.donor == Donor::Mean) {
        for (site, rows) in values(lab, map, &case.clean)? {
            let mean = &mut means.entry(site).or_insert_with(|| vec![vec![0.0; rows[0].len()]])[0];
            rows[1..].iter().for_each(|row| vector::add(mean, 1.0 / count as f32, row));
        }
    }
    Ok(means)
}

impl Experiment for Patching {
    fn stage(&self) -> Stage {
        Stage::Patching
    }

    fn settings(&self) -> Value {
        json!([self.maps, self.seed])
    }

    fn units(&self) -> usize {
        self.cases().count()
    }

    fn bytes(&self) -> u64 {
        self.cases()
            .map(|(map, _)| (self.model.loops * map.sites.len() * map.columns.len()) as u64 * 256)
            .sum()
    }

    fn largest_request(&self) -> Option<Request> {
        let questions =
            self.cases().flat_map(|(map, case)| map.questions(case, &case.clean, &self.model));
        let (tokens, taps) = questions.max_by_key(|(tokens, _)| tokens.len())?;
        Some(Request { tokens, taps, ..Request::default() })
    }

    fn work(&self, lab: &mut Lab, units: &[usize]) -> Result<()> {
        let cases: Vec<_> = self.cases().collect();
        for units in units.chunk_by(|&a, &b| std::ptr::eq(cases[a].0, cases[b].0)) {
            let means = means(lab, cases[units[0]].0)?;
            for &unit in units {
                let (map, case) = cases[unit];
                let [patched, clean] = [&case.patched, &case.clean]
                    .map(|prompt| map.questions(case, prompt, &self.model));
                let share = 1.0 / patched.len() as f64;
                let scores = patched
                    .into_iter()
                    .zip(clean)
                    .map(|texts| self.measure(lab, unit, map, texts.into(), &means, share));
                let measured =
                    scores.collect::<Result<Vec<_>>>()?.into_iter().reduce(Measured::less);
                lab.desk.parts.write_json(unit, &measured)?;
            }
        }
        Ok(())
    }

    fn join(&self, lab: &mut Lab) -> Result<()> {
        let mut parts = lab.desk.read_parts()?.into_iter();
        let maps: Vec<_> = self
            .maps
            .iter()
            .map(|map| self.summarise(map, &Vec::from_iter(parts.by_ref().take(map.cases.len()))))
            .collect();
        for map in &maps {
            for (index, rows) in map.cells.iter().enumerate() {
                let effects = rows.iter().flatten().map(|cell| cell.value - map.unpatched.value);
                let name = format!(
                    "{}, loop {}: largest patching effect",
                    map.name,
                    Loop::from_index(index)
                );
                lab.desk.figure(name, effects.max_by(|a, b| a.abs().total_cmp(&b.abs())));
            }
        }
        lab.desk.write_json(&dynamics::path(Stage::Patching), &maps)
    }
}
