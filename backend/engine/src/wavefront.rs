//! Wavefront decoding: the next token starts on an early loop's guess while this one is still on
//! its way, so that rows in several loops share one read of the weights.
//!
//! A guess is drawn with the same noise as the final token. When a later loop disagrees, the
//! flights behind it are dropped, and their cache entries are simply written again. Nothing leaves
//! the engine before its token has been through every loop, so the output is that of plain decoding.

use crate::{
    Footprint,
    job::{Flight, Job},
    planner::Leg,
    receipt::Receipt,
    scheduler::{Chunk, Scheduler},
};

/// What a step costs beyond one read of the weights, when it has all the rows that are allowed.
const FULL_STEP_SURCHARGE: f32 = 0.3;
/// The share of plain decoding's time that may go on finding out whether guesses have got better.
const TRIAL_SHARE: f32 = 0.01;
/// The most credit, in loops. It bounds the loss when guesses turn bad.
const MAX_CREDIT: f32 = 8.0;

/// Decides when to guess. Costs are in loops: the time to read the core's weights once.
pub struct Wavefront {
    /// The most rows in a step. Below 2, decoding is plain.
    pub rows: usize,
    head_cost: f32,
    /// For one row to attend to one position.
    attention_cost: f32,
    /// The time that guessing has saved, less what it has cost.
    credit: f32,
    is_on: bool,
}

impl Wavefront {
    pub fn new(rows: usize, footprint: &Footprint) -> Self {
        let (head_cost, attention_cost) = footprint.beside_a_loop();
        Self { rows, head_cost, attention_cost, credit: 0.5, is_on: true }
    }

    /// The work of the next pass: a loop for each flight if that pays, and else all that is left.
    pub fn legs(&mut self, scheduler: &mut Scheduler<Job>) -> Vec<Leg> {
        let chunks = scheduler.schedule();
        let width = self.rows / chunks.len().max(1);
        let can_guess = |chunk: &Chunk| {
            scheduler.running[chunk.sequence].job.can_guess_at(chunk.positions.start)
        };
        let could = width > 1 && chunks.iter().all(can_guess);
        if could && self.is_on {
            let legs: Vec<_> =
                chunks.iter().flat_map(|chunk| spread(scheduler, chunk, width)).collect();
            let guessed = legs.iter().filter(|leg| leg.flight != Some(0));
            let row_cost = |leg: &Leg| {
                FULL_STEP_SURCHARGE / self.rows as f32
                    + self.attention_cost * leg.positions.end as f32
            };
            self.credit -= self.head_cost + guessed.map(row_cost).sum::<f32>();
            return legs;
        }

        let plain = |Chunk { sequence, positions }| {
            let job = &mut scheduler.running[sequence].job;
            job.flights.truncate(1);
            let first = job.flights.front().map_or(job.first_loop(), |flight| flight.guesses.len());
            Leg {
                sequence,
                positions,
                loops: first..job.model.loops,
                flight: job.flights.front().map(|_| 0),
            }
        };
        let legs: Vec<_> = chunks.into_iter().map(plain).collect();
        if could {
            self.earn(TRIAL_SHARE * legs.first().map_or(0, |leg| leg.loops.end) as f32);
        }
        legs
    }

    /// Takes in a flight's leg. Returns the flight if it has now been through every loop.
    /// A job's legs must come last first, and `sequences` is how many shared the pass.
    pub fn land(
        &mut self,
        job: &mut Job,
        index: usize,
        receipt: &Receipt,
        numbers: &[f32],
        sequences: usize,
    ) -> Option<Flight> {
        let flight = &mut job.flights[index];
        flight.guesses.push(receipt.token(numbers, None));
        let guess = flight.guess();
        if job.flights.get(index + 1).is_some_and(|next| Some(next.token) != guess) {
            job.flights.truncate(index + 1);
        }

        let Some(state) = receipt.state.clone() else {
            let arrived = job.flights.pop_front();
            let head_start = job.flights.front().map_or(0, |next| next.guesses.len());
            if self.is_on {
                self.earn((head_start as f32 + self.head_cost) / sequences as f32);
            }
            return arrived;
        };
        let flight = &mut job.flights[index];
        flight.state = numbers[state].into();
        flight
            .held
            .extend(receipt.held.iter().map(|(read, at)| (*read, numbers[at.clone()].into())));
        for expected in &receipt.readings {
            match expected.read(numbers) {
                Ok(reading) => flight.readings.push(reading),
                Err(fault) => _ = flight.fault.get_or_insert(fault),
            }
        }
        None
    }

    /// Guessing pays only as tokens arrive, so that is when it is turned on or off.
    fn earn(&mut self, loops: f32) {
        self.credit = (self.credit + loops).min(MAX_CREDIT);
        self.is_on = self.credit > 0.0;
    }
}

/// Starts another flight if there is room for one, and gives each flight its next loop.
fn spread(scheduler: &mut Scheduler<Job>, chunk: &Chunk, width: usize) -> Vec<Leg> {
    let (sequence, position) = (chunk.sequence, chunk.positions.start);
    let job = &mut scheduler.running[sequence].job;
    job.flights.truncate(width);
    let next = match job.flights.back() {
        None => Some(job.request.tokens[position]),
        Some(last) => last.guess().filter(|&token| {
            job.flights.len() < width && job.stop_at(position + job.flights.len(), token).is_none()
        }),
    };
    job.flights.extend(next.map(|token| Flight { token, ..Flight::default() }));

    let leg = |(index, flight): (usize, &Flight)| Leg {
        sequence,
        positions: position + index..position + index + 1,
        loops: flight.guesses.len()..flight.guesses.len() + 1,
        flight: Some(index),
    };
    let legs: Vec<_> = job.flights.iter().enumerate().map(leg).collect();
    scheduler.grow(sequence, position + legs.len());
    legs
}
