//! The log-probability of a whole answer, which may span several tokens.

use engine::Outcome;
use shared::{
    request::{Read, Tap},
    site::{Loop, Point, Site},
};

/// The tokens and the tap that score `answer` after `prompt`, in one loop or in each.
pub fn ask(prompt: &[u32], answer: &[u32], only: Option<Loop>) -> (Vec<u32>, Vec<Tap>) {
    let tokens = [prompt, answer].concat();
    let (site, positions) =
        (Site { point: Point::Logits, only }, (prompt.len() - 1..tokens.len() - 1).into());
    (tokens, vec![Tap { site, positions, read: Read::Readout { top: 1 } }])
}

/// For each loop that was asked for.
pub fn log_probabilities(outcome: &Outcome) -> Vec<f64> {
    let mut sums = Vec::new();
    for readings in outcome.readings.chunk_by(|a, b| a.position == b.position) {
        sums.resize(readings.len(), 0.0);
        let actual = readings.iter().filter_map(|reading| reading.readout()?.actual);
        sums.iter_mut().zip(actual).for_each(|(sum, actual)| *sum += f64::from(actual.log_prob));
    }
    sums
}
