//! Where a leg's results will be among a pass's numbers, and how to read them there.

use std::ops::Range;

use shared::{
    exit_gate,
    request::{Actual, Reading, Readout, Value},
    site::{Loop, Site},
};

use crate::{Error, Result, plan::ReadoutJob};

#[derive(Default)]
pub struct Receipt {
    pub sequence: usize,
    pub positions: Range<usize>,
    pub flight: Option<usize>,
    /// By position, tap and loop.
    pub readings: Vec<Expected>,
    /// The next token. Under an exit threshold, each loop has one, and all but the last a gate.
    pub draws: Vec<usize>,
    pub gates: Vec<usize>,
    /// For a leg that ends before the last loop: its state, and those of its readouts by tap and loop.
    pub state: Option<Range<usize>>,
    pub held: Vec<((usize, Loop), Range<usize>)>,
}

impl Receipt {
    /// The token that was drawn. None if its logits or a gate were not finite.
    pub fn token(&self, numbers: &[f32], exit_threshold: Option<f32>) -> Option<u32> {
        let gates =
            Vec::from_iter(self.gates.iter().map(|&at| exit_gate::probability(numbers[at])));
        let exit = exit_threshold
            .map_or(0, |threshold| exit_gate::exit(&exit_gate::distribution(&gates), threshold));
        let token = numbers[self.draws[exit]];
        (!token.is_nan() && !gates.iter().any(|gate| gate.is_nan())).then_some(token as u32)
    }
}

pub struct Expected {
    pub position: usize,
    pub tap: usize,
    /// With its loop, if it is looped.
    pub site: Site,
    pub is_readout: bool,
    pub numbers: Range<usize>,
}

impl Expected {
    pub fn read(&self, numbers: &[f32]) -> Result<Reading> {
        let (&Self { position, tap, site, .. }, numbers) = (self, &numbers[self.numbers.clone()]);
        if !numbers.iter().fold(true, |finite, x| finite & x.is_finite()) {
            return Err(Error::NotFinite { site, position });
        }
        let value =
            match numbers.split_first_chunk::<{ ReadoutJob::FIELDS }>().filter(|_| self.is_readout)
            {
                Some((&[log_sum, kl, logit, rank], top)) => Value::Readout(Readout {
                    top: top.chunks(2).map(|pair| (pair[0] as u32, pair[1])).collect(),
                    log_sum,
                    kl,
                    actual: (rank > 0.0)
                        .then_some(Actual { log_prob: logit - log_sum, rank: rank as u32 }),
                }),
                None => Value::Numbers(numbers.into()),
            };
        Ok(Reading { position, tap, in_loop: site.only, value })
    }
}
