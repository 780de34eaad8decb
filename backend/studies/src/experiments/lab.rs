//! What an experiment works with: the model, its stage's files, and a way to report progress.

use std::collections::BTreeMap;

use engine::{Checkpoint, Engine, Outcome, Outcomes, Update};
use shared::request::Request;

use crate::{
    Result,
    folder::{Desk, Parts},
};

pub struct Lab<'a> {
    pub checkpoint: &'a Checkpoint,
    pub engine: &'a mut Engine,
    pub desk: Desk<'a>,
}

impl Lab<'_> {
    /// Runs one request per unit, and gives `sink` each update with the place of its request.
    pub fn stream(
        &mut self,
        requests: impl IntoIterator<Item = Request>,
        mut sink: impl FnMut(&Parts, Update) -> Result<()>,
    ) -> Result<()> {
        self.engine.stream(requests, |update| {
            let (share, positions) = (update.share, update.positions);
            sink(&self.desk.parts, update)?;
            self.desk.advance(share, positions, "tokens")
        })
    }

    /// Like [`Self::stream`], with each request's whole outcome.
    pub fn each(
        &mut self,
        requests: impl IntoIterator<Item = Request>,
        mut sink: impl FnMut(&Parts, usize, Outcome) -> Result<()>,
    ) -> Result<()> {
        let mut open = Outcomes::default();
        self.stream(requests, |parts, update| {
            open.add(update).map_or(Ok(()), |(id, outcome)| sink(parts, id, outcome))
        })
    }

    /// Every request's outcome, in order. Together they are this many units of the stage's work.
    pub fn run(
        &mut self,
        requests: impl IntoIterator<Item = Request>,
        units: f64,
    ) -> Result<Vec<Outcome>> {
        let requests: Vec<_> = requests.into_iter().collect();
        let (each, mut open, mut ended) =
            (units / requests.len() as f64, Outcomes::default(), BTreeMap::new());
        self.engine.stream(requests, |update| {
            let (share, positions) = (update.share, update.positions);
            ended.extend(open.add(update));
            self.desk.advance(each * share, positions, "tokens")
        })?;
        Ok(ended.into_values().collect())
    }
}
