//! What the engine hands back.

use std::collections::HashMap;

use shared::request::{Reading, Stop};

/// What one pass did for one request.
#[derive(Debug)]
pub struct Update {
    pub id: usize,
    /// Positions that were run.
    pub positions: usize,
    /// How much of the request this did. A request's shares add up to 1.
    pub share: f64,
    pub readings: Vec<Reading>,
    pub token: Option<u32>,
    pub stop: Option<Stop>,
    pub is_last: bool,
}

impl Update {
    /// Its token, unless that is a stop token.
    pub fn word(&self) -> Option<u32> {
        self.token.filter(|_| self.stop != Some(Stop::Stop))
    }
}

/// All the updates of one request.
#[derive(Debug, Default, PartialEq)]
pub struct Outcome {
    pub readings: Vec<Reading>,
    pub tokens: Vec<u32>,
    pub stop: Option<Stop>,
}

impl Outcome {
    /// The reply's tokens, without a stop token.
    pub fn words(&self) -> &[u32] {
        &self.tokens[..self.tokens.len() - usize::from(self.stop == Some(Stop::Stop))]
    }
}

/// Joins the updates of the requests that are under way.
#[derive(Default)]
pub struct Outcomes(HashMap<usize, Outcome>);

impl Outcomes {
    /// Returns the request's id and outcome if this update is its last.
    pub fn add(&mut self, update: Update) -> Option<(usize, Outcome)> {
        let outcome = self.0.entry(update.id).or_default();
        outcome.readings.extend(update.readings);
        outcome.tokens.extend(update.token);
        outcome.stop = update.stop;
        update.is_last.then(|| self.0.remove_entry(&update.id))?
    }
}
