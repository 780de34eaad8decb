//! Patching and ablation: one site of one loop is replaced, and the answer is measured again.

mod map;

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shared::{
    geometry::Geometry,
    manifest::Stage,
    request::{Change, Edit, Read, Request, Spans, Tap},
    results::dynamics::{self, Cells, PatchMap},
    site::{Loop, Site},
    stats::Estimate,
    study::{Grain, PatchSettings},
    vector,
};

use super::mean;
use crate::{
    Result,
    error::require,
    experiments::{Context, Experiment, fork::Clean},
    run::Lab,
};
use map::{Case, Donor, Map};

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
    /// Each is the patch's measure, and then its control's.
    cells: Cells<Vec<f64>>,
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

    /// `means` is used only by a map that puts them in.
    fn measure(
        &self,
        lab: &mut Lab,
        unit: usize,
        (map, case): (&Map, &Case),
        means: &Values,
    ) -> Result<Measured> {
        let [own, clean] =
            [&case.patched, &case.clean].map(|prompt| map.questions(case, prompt, &self.model));
        let runs = Clean::run(lab, &map.layers(&self.model), own.iter().cloned().chain(clean))?;
        let (patched, clean) = runs.split_at(own.len());
        let [unpatched, clean] =
            [patched, clean].map(|runs| map.measure(runs.iter().map(|run| &run.outcome)));
        let (before, of_clean) = (values(lab, map, &case.patched)?, values(lab, map, &case.clean)?);

        let mut cells = Vec::new();
        for in_loop in self.model.each_loop() {
            let mut variants = Vec::new();
            for (row, site) in
                map.sites.iter().map(|&site| Site { only: Some(in_loop), ..site }).enumerate()
            {
                let zeros = vec![0.0; self.model.width(site.point)];
                let donated = |position: usize| match map.donor {
                    Donor::CleanPrompt => &of_clean[&site][position],
                    Donor::Loop(from) => &before[&Site { only: Some(from), ..site }][position],
                    Donor::Zero => &zeros,
                    // Position 0 is an attention sink. It is no part of the mean, and keeps its value.
                    Donor::Mean if position == 0 => &before[&site][0],
                    Donor::Mean => &means[&site][0],
                };
                for column in 0..map.columns.len() {
                    let purpose = [unit, in_loop.index(), row, column];
                    variants.extend(self.edits(
                        map,
                        site,
                        column,
                        &before[&site],
                        donated,
                        purpose,
                    ));
                }
            }

            // A patch that changes no value is not run.
            let forks = |edits: &Vec<Edit>| {
                Vec::from_iter(
                    patched
                        .iter()
                        .zip(&own)
                        .map(|(run, (_, taps))| run.fork(edits.clone(), taps.clone())),
                )
            };
            let outcomes = lab.run(
                variants.iter().filter(|edits| !edits.is_empty()).flat_map(forks),
                1.0 / self.model.loops as f64,
            )?;
            let mut measures = outcomes.chunks(own.len()).map(|outcomes| map.measure(outcomes));
            let measures: Vec<_> = variants
                .iter()
                .map(|edits| {
                    if edits.is_empty() { None } else { measures.next() }.unwrap_or(unpatched)
                })
                .collect();
            let each = 1 + usize::from(map.control);
            cells.push(
                measures
                    .chunks(each * map.columns.len())
                    .map(|row| row.chunks(each).map(Vec::from).collect())
                    .collect(),
            );
        }
        Ok(Measured { unpatched, clean, cells })
    }

    /// A cell's edits, and then its control's: at each position, a change as large in a random direction.
    fn edits<'a>(
        &self,
        map: &Map,
        site: Site,
        column: usize,
        before: &[Vec<f32>],
        donated: impl Fn(usize) -> &'a Vec<f32>,
        purpose: [usize; 4],
    ) -> Vec<Vec<Edit>> {
        let (positions, width, head) = (0..before.len(), 0..before[0].len(), self.model.head_dim);
        let (positions, columns) = match map.by {
            Grain::Layer => (positions, width),
            Grain::Position => (column..column + 1, width),
            Grain::Head => (positions, column * head..(column + 1) * head),
        };
        let mut variants = vec![Vec::new(); 1 + usize::from(map.control)];
        for position in positions {
            let (old, new) =
                (&before[position][columns.clone()], &donated(position)[columns.clone()]);
            for (index, edits) in variants.iter_mut().enumerate().filter(|_| old != new) {
                let mut value = before[position].clone();
                if index == 0 {
                    value[columns.clone()].copy_from_slice(new);
                } else {
                    let direction =
                        vector::random(old.len(), self.seed, &[&purpose[..], &[position]].concat());
                    vector::add(
                        &mut value[columns.clone()],
                        vector::distance(old, new),
                        &vector::with_norm(&direction, 1.0),
                    );
                }
                edits.push(Edit {
                    site,
                    positions: (position..position + 1).into(),
                    change: Change::Replace(value),
                });
            }
        }
        variants
    }

    fn summarise(&self, map: &Map, cases: &[Measured]) -> PatchMap {
        let over = |value: &dyn Fn(&Measured) -> f64| {
            mean(cases.iter().map(|case| [value(case)]), self.seed).unwrap_or(Estimate::exact(0.0))
        };
        let cells = |variant: usize| {
            let of_row = |in_loop: usize, row: usize| {
                (0..map.columns.len())
                    .map(|column| over(&|case| case.cells[in_loop][row][column][variant]))
                    .collect()
            };
            (0..self.model.loops)
                .map(|in_loop| (0..map.sites.len()).map(|row| of_row(in_loop, row)).collect())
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
            unpatched: over(&|case| case.unpatched),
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
                let measured = self.measure(lab, unit, cases[unit], &means)?;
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
