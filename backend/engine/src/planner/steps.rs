//! Which steps a pass has, and which of them a leg goes through.
//!
//! A pass is the prelude and then some rounds, each a core and a coda. Every leg ends in the last
//! round, so rows in different loops share a step. A round's core is cut where a fork joins it.

use std::collections::{BTreeMap, BTreeSet};

use shared::{
    geometry::Section,
    site::{Loop, Point},
};

use super::Leg;
use crate::{
    job::Job,
    plan::{Action, Hook, Row, Step},
    scheduler::Sequence,
};

/// A round, a section and a first layer: the order in which steps run.
type Key = (usize, Section, usize);

pub struct Steps {
    rounds: usize,
    /// The round and layer at which each fork joins.
    cuts: BTreeSet<(usize, usize)>,
    steps: BTreeMap<Key, Step>,
}

/// A leg's stay in one step.
pub struct Visit {
    key: Key,
    pub section: Section,
    /// Where its page table stands in the step.
    pub table: usize,
    /// Whether the step is its section's first, and its last.
    pub opens: bool,
    pub closes: bool,
}

impl Visit {
    pub fn is_whole(&self) -> bool {
        self.opens && self.closes
    }
}

impl Steps {
    pub fn new<'a>(legs: impl Iterator<Item = (&'a Leg, &'a Job)> + Clone) -> Self {
        let rounds = legs.clone().map(|(leg, _)| leg.loops.len()).max().unwrap_or(0);
        let cuts = legs.filter_map(|(leg, job)| {
            Some((rounds - leg.loops.len(), job.request.start.as_ref()?.layer))
        });
        Self { rounds, cuts: cuts.collect(), steps: BTreeMap::new() }
    }

    fn round(&self, leg: &Leg, section: Section, in_loop: Loop) -> usize {
        if section == Section::Prelude { 0 } else { self.rounds + in_loop.index() - leg.loops.end }
    }

    /// Gives the leg's page tables to each step that it goes through.
    pub fn enter(&mut self, sequence: &Sequence<Job>, leg: &Leg) -> Vec<Visit> {
        let (job, start) = (&sequence.job, sequence.job.request.start.as_ref());
        let has_prelude = job.model.core.start > 0 && start.is_none();
        let prelude = has_prelude.then_some((Section::Prelude, Loop::from_index(0), 0));
        let cores = job.loops().enumerate().map(|(table, each)| (Section::Core, each, table));
        let codas = job.exits.iter().enumerate().map(|(table, &each)| (Section::Coda, each, table));

        let mut visits = Vec::new();
        for (section, in_loop, table) in prelude.into_iter().chain(cores).chain(codas) {
            if !leg.loops.contains(&in_loop.index()) {
                continue;
            }
            let (round, layers) = (self.round(leg, section, in_loop), job.model.layers_of(section));
            let joins = start.filter(|start| section == Section::Core && start.in_loop == in_loop);
            let first = joins.map_or(layers.start, |start| start.layer);
            let cuts = self
                .cuts
                .range((round, first + 1)..(round + 1, 0))
                .filter(|_| section == Section::Core);
            let firsts: Vec<_> = [first].into_iter().chain(cuts.map(|&(_, layer)| layer)).collect();
            for (index, &first) in firsts.iter().enumerate() {
                let (key, next) = ((round, section, first), firsts.get(index + 1).copied());
                let (opens, closes) = (first == layers.start, next.is_none());
                let new =
                    || Step { closes, ..Step::new(section, first..next.unwrap_or(layers.end)) };
                let pages = &mut self.steps.entry(key).or_insert_with(new).pages;
                visits.push(Visit { key, section, table: pages.len(), opens, closes });
                pages.extend(&sequence.tables[section as usize][table]);
            }
        }
        visits
    }

    pub fn push(&mut self, visit: &Visit, row: Row, rotations: &[f32]) {
        let step = self.steps.get_mut(&visit.key).expect("the leg has entered it");
        step.rows.push(row);
        step.rotations.extend(rotations);
    }

    /// Hooks the row that was last pushed, in the step that computes the point.
    pub fn hook(
        &mut self,
        leg: &Leg,
        section: Section,
        in_loop: Loop,
        point: Point,
        action: Action,
    ) {
        let key = (self.round(leg, section, in_loop), section, point.layer().unwrap_or(usize::MAX));
        let (_, step) = self.steps.range_mut(..=key).next_back().expect("the request is valid");
        step.hooks.entry(point).or_default().push(Hook { row: step.rows.len() - 1, action });
    }

    /// Where the coda leaves the row that was last pushed, after a loop.
    pub fn exit_slot(&self, leg: &Leg, after: Loop) -> usize {
        let key = (self.round(leg, Section::Coda, after), Section::Coda, usize::MAX);
        let row = self.steps.range(..=key).next_back().and_then(|(_, step)| step.rows.last());
        row.expect("the job has this exit").to
    }

    pub fn finish(self) -> Vec<Step> {
        self.steps.into_values().collect()
    }
}
