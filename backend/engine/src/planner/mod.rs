//! Turns legs of work into a [`Plan`], and remembers where each reading will land.

mod head;
mod steps;

use std::{collections::HashMap, ops::Range};

use shared::{
    geometry::Section,
    request::{Change, Read, Sampling},
    site::{Loop, Point, Site},
};

use crate::{
    job::Job,
    noise,
    plan::{Action, Draw, Plan, ReadoutJob, Row, Target, Transfer},
    receipt::{Expected, Receipt},
    scheduler::Sequence,
    weights::Constants,
};
use head::{HeadRead, HeadWork};
use steps::Steps;

/// Some consecutive positions of a running sequence, through some consecutive loops.
pub struct Leg {
    pub sequence: usize,
    pub positions: Range<usize>,
    /// By index.
    pub loops: Range<usize>,
    /// Which of the job's flights this carries on, if it is one.
    pub flight: Option<usize>,
}

/// The plan, and a receipt for each leg.
pub fn plan(
    running: &[Sequence<Job>],
    legs: Vec<Leg>,
    constants: &Constants,
) -> (Plan, Vec<Receipt>) {
    let slots = legs.iter().map(|leg| leg.positions.len()).sum();
    let mut planner = Planner {
        plan: Plan { slots, ..Plan::default() },
        steps: Steps::new(legs.iter().map(|leg| (leg, &running[leg.sequence].job))),
        constants,
        operands: HashMap::new(),
        heads: Vec::new(),
    };
    let receipts = legs.into_iter().map(|leg| planner.leg(&running[leg.sequence], leg)).collect();
    let Planner { plan, steps, heads, .. } = planner;
    (Plan { steps: steps.finish(), heads: head::steps(&heads), ..plan }, receipts)
}

struct Planner<'a> {
    plan: Plan,
    steps: Steps,
    constants: &'a Constants,
    /// The offset of each vector in the operands, by its address, so that it is sent once.
    operands: HashMap<*const f32, usize>,
    heads: Vec<HeadWork>,
}

/// One position of a leg.
#[derive(Clone, Copy)]
struct Place<'a> {
    job: &'a Job,
    leg: &'a Leg,
    position: usize,
    /// The slot of its state between loops.
    slot: usize,
}

impl Place<'_> {
    fn runs(&self, in_loop: &Loop) -> bool {
        self.leg.loops.contains(&in_loop.index())
    }

    /// Whether the position has been through every loop once this leg has run.
    fn arrives(&self) -> bool {
        self.leg.loops.end == self.job.model.loops
    }
}

impl Planner<'_> {
    fn leg(&mut self, sequence: &Sequence<Job>, leg: Leg) -> Receipt {
        let (job, mut receipt) = (&sequence.job, Receipt::default());
        let visits = self.steps.enter(sequence, &leg);
        for position in leg.positions.clone() {
            let place = Place { job, leg: &leg, position, slot: self.plan.tokens.len() };
            // Between the steps of a core that is cut, the loop's input is kept for the damping.
            let inner =
                if visits.iter().all(|visit| visit.is_whole()) { place.slot } else { self.slot() };
            self.seed(place, inner);

            let angles =
                self.constants.frequencies.iter().map(|frequency| position as f32 * frequency);
            let rotations: Vec<_> =
                angles.clone().map(f32::cos).chain(angles.map(f32::sin)).collect();
            for visit in &visits {
                let from = if visit.opens { place.slot } else { inner };
                let to = match visit.section {
                    // The coda leaves the state as it is, for the next loop.
                    Section::Coda => self.slot(),
                    _ if visit.closes => place.slot,
                    _ => inner,
                };
                let (table, origin, damping) = (visit.table, place.slot, job.model.step());
                self.steps.push(
                    visit,
                    Row { position, table, from, to, origin, damping },
                    &rotations,
                );
            }

            self.edits(place);
            let mut work = HeadWork { output: self.output(place), ..HeadWork::default() };
            let target = self.draws(place, &mut work, &mut receipt);
            self.reads(place, target, &mut work, &mut receipt);
            receipt.state = (!place.arrives()).then(|| self.export(place, place.slot));
            self.heads.extend((!work.reads.is_empty()).then_some(work));
        }
        Receipt { sequence: leg.sequence, positions: leg.positions, flight: leg.flight, ..receipt }
    }

    /// Gives a position its first state: its token's, or one that an earlier pass left.
    fn seed(&mut self, Place { job, leg, position, slot }: Place, inner: usize) {
        let flight = leg.flight.map(|index| &job.flights[index]);
        self.plan
            .tokens
            .push(flight.map_or_else(|| job.request.tokens[position], |flight| flight.token));
        if let Some(flight) = flight.filter(|_| leg.loops.start > 0) {
            self.import(slot, &flight.state);
        }
        if let Some(start) = &job.request.start {
            let own = position * job.model.hidden..(position + 1) * job.model.hidden;
            let is_inside = start.layer > job.model.core.start;
            self.import(if is_inside { inner } else { slot }, &start.states[own.clone()]);
            if is_inside {
                self.import(slot, &start.loop_input[own]);
            }
        }
    }

    fn edits(&mut self, place @ Place { job, leg, position, .. }: Place) {
        for edit in job.request.edits.iter().filter(|edit| edit.positions.contains(position)) {
            let action = match &edit.change {
                Change::Add(v) => Action::Add { v: self.operand(v) },
                Change::AddScaled(v) => Action::AddScaled { v: self.operand(v) },
                Change::ProjectOut(v) => Action::ProjectOut { v: self.operand(v) },
                Change::Replace(v) => Action::Replace { v: self.operand(v) },
                Change::Zero => Action::Zero,
            };
            // An early exit is the same edited model with fewer loops, so it takes the coda's edits.
            let section = job.model.section_of(edit.site.point);
            let loops = if section == Section::Coda {
                job.exits.clone()
            } else {
                job.loops_of(edit.site).collect()
            };
            for in_loop in loops.into_iter().filter(|each| place.runs(each)) {
                self.steps.hook(leg, section, in_loop, edit.site.point, action);
            }
        }
    }

    /// The slot of the model's own output, if that is computed.
    fn output(&self, place @ Place { job, leg, slot, .. }: Place) -> Option<usize> {
        match job.model.last_loop() {
            // Only Ouro stops on the way, and its state between loops is what its head reads.
            _ if !place.arrives() => Some(slot),
            last => job.exits.contains(&last).then(|| self.steps.exit_slot(leg, last)),
        }
    }

    /// Draws the next token if none is known, and returns the token that follows either way.
    fn draws(&mut self, place: Place, work: &mut HeadWork, receipt: &mut Receipt) -> Target {
        let Place { job, leg, position, .. } = place;
        let (Some(sampling), None) = (&job.request.sampling, job.request.tokens.get(position + 1))
        else {
            return job
                .request
                .tokens
                .get(position + 1)
                .map_or(Target::None, |&token| Target::Token(token));
        };
        let &Sampling { temperature, top_p, exit_threshold, .. } = sampling;
        let mut slots = Vec::new();
        // The gate is read on the host, so each exit draws, and one of them is taken there.
        for in_loop in job.loops().take(job.model.loops - 1).filter(|_| exit_threshold.is_some()) {
            let to = self.reading(1);
            let gate = self.exit_gate(to);
            self.steps.hook(leg, Section::Core, in_loop, Point::ExitGate, gate);
            receipt.gates.push(to);
            slots.push(self.steps.exit_slot(leg, in_loop));
        }
        for slot in slots.into_iter().chain(work.output) {
            let (key, to) = (noise::key(sampling, position), self.reading(1));
            work.reads.push((slot, HeadRead::Draw(Draw { row: 0, temperature, top_p, key, to })));
            receipt.draws.push(to);
        }
        Target::Drawn(self.plan.readings - 1)
    }

    fn reads(&mut self, place: Place, target: Target, work: &mut HeadWork, receipt: &mut Receipt) {
        let Place { job, leg, position, .. } = place;
        for (index, tap) in
            job.request.taps.iter().enumerate().filter(|(_, tap)| tap.positions.contains(position))
        {
            let (point, section) = (tap.site.point, job.model.section_of(tap.site.point));
            for in_loop in job.loops_of(tap.site) {
                let is_readout = matches!(tap.read, Read::Readout { .. });
                let slot = match (place.runs(&in_loop), is_readout) {
                    (true, _) if point == Point::Logits => self.steps.exit_slot(leg, in_loop),
                    (true, true) => {
                        let slot = self.slot();
                        self.steps.hook(leg, section, in_loop, point, Action::Stash { slot });
                        slot
                    }
                    (true, false) => place.slot,
                    (false, true) if place.arrives() => {
                        let slot = self.slot();
                        self.import(slot, &job.flights[0].held[&(index, in_loop)]);
                        slot
                    }
                    (false, _) => continue,
                };
                // A readout is compared with the model's output, so it waits for the last loop.
                if is_readout && !place.arrives() {
                    receipt.held.push(((index, in_loop), self.export(place, slot)));
                    continue;
                }

                let to = self.reading(job.reading_length(tap, position));
                let site = Site { point, only: job.model.is_looped(point).then_some(in_loop) };
                receipt.readings.push(Expected {
                    position,
                    tap: index,
                    site,
                    is_readout,
                    numbers: to..self.plan.readings,
                });
                let action = match &tap.read {
                    Read::Values if point == Point::ExitGate => self.exit_gate(to),
                    Read::Values => Action::Copy { to },
                    Read::Norm => Action::Norm { to },
                    Read::Project(v) => Action::Project { v: self.operand(v), bias: 0.0, to },
                    // A few logits are projections of the coda's output, and need no head.
                    Read::Logits(tokens) => {
                        for (to, token) in (to..).zip(tokens) {
                            let v = self.operand(&job.head_rows[token]);
                            self.steps.hook(
                                leg,
                                section,
                                in_loop,
                                Point::LoopOut,
                                Action::Project { v, bias: 0.0, to },
                            );
                        }
                        continue;
                    }
                    &Read::Readout { top } => {
                        work.reads.push((
                            slot,
                            HeadRead::Readout(ReadoutJob {
                                row: 0,
                                output_row: 0,
                                target,
                                top,
                                to,
                            }),
                        ));
                        continue;
                    }
                };
                match point {
                    Point::Logits => work.reads.push((slot, HeadRead::Hook(action))),
                    _ => self.steps.hook(leg, section, in_loop, point, action),
                }
            }
        }
    }

    fn exit_gate(&mut self, to: usize) -> Action {
        let (weight, bias) = &self.constants.exit_gate;
        Action::Project { v: self.operand(weight), bias: *bias, to }
    }

    fn import(&mut self, slot: usize, state: &[f32]) {
        let offset = self.operand(state);
        self.plan.imports.push(Transfer { slot, offset });
    }

    /// Brings a slot back to the host, and returns where it will be.
    fn export(&mut self, place: Place, slot: usize) -> Range<usize> {
        let offset = self.reading(place.job.model.hidden);
        self.plan.exports.push(Transfer { slot, offset });
        offset..self.plan.readings
    }

    fn slot(&mut self) -> usize {
        self.plan.slots += 1;
        self.plan.slots - 1
    }

    fn reading(&mut self, length: usize) -> usize {
        self.plan.readings += length;
        self.plan.readings - length
    }

    fn operand(&mut self, vector: &[f32]) -> usize {
        *self.operands.entry(vector.as_ptr()).or_insert_with(|| {
            self.plan.operands.extend(vector);
            self.plan.operands.len() - vector.len()
        })
    }
}
