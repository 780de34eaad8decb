//! Requests in, readings and tokens out. A pass is: schedule, run, collect.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use shared::{
    geometry::{Geometry, Section},
    request::{Read, Request},
    site::Point,
    study::{Device, Dtype},
};

use crate::{
    Error, Footprint, Outcome, Outcomes, Result, Update,
    forward::Executor,
    job::{Flight, Job, Limits},
    kernels::{Launches, Readings},
    planner,
    receipt::{Expected, Receipt},
    scheduler::{MAX_SEQUENCES, Scheduler},
    wavefront::Wavefront,
    weights::Constants,
};

/// The most rows of the head that are kept on the host between requests.
const KEPT_HEAD_ROWS: usize = 4096;

pub struct Engine {
    model: Box<dyn Executor>,
    scheduler: Scheduler<Job>,
    constants: Constants,
    wavefront: Wavefront,
    head_rows: HashMap<u32, Arc<[f32]>>,
    pub tally: Tally,
    pub geometry: Geometry,
    pub footprint: Footprint,
    /// Never `auto`.
    pub dtype: Dtype,
    /// The device, in words.
    pub device: String,
    /// The devices that `auto` tried first, and why it did not take them.
    pub(crate) passed_over: Vec<(Device, String)>,
}

/// The work that an engine has done.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    /// (position, loop) pairs that the core has run, counting a part of the core as that share.
    pub core_rows: f64,
    /// Reads of the core's weights, in passes with no prompt.
    pub decoding_steps: usize,
    /// Tokens that the wavefront has written, and for each loop how many of them it guessed.
    pub guessed: usize,
    pub agreed: Vec<usize>,
}

/// A pass that the device has been given. Each request's update lacks the readings beside it.
struct Pass {
    updates: Vec<(usize, Result<Update>, Vec<Expected>)>,
    readings: Readings,
}

impl Engine {
    pub(crate) fn new(
        model: Box<dyn Executor>,
        constants: Constants,
        pages: [usize; 3],
        geometry: Geometry,
        footprint: Footprint,
        dtype: Dtype,
        device: String,
    ) -> Self {
        Self {
            wavefront: Wavefront::new(model.rows_per_read(), &footprint),
            model,
            scheduler: Scheduler::new(pages),
            constants,
            head_rows: HashMap::new(),
            tally: Tally::default(),
            geometry,
            footprint,
            dtype,
            device,
            passed_over: Vec::new(),
        }
    }

    /// What runs where, and why not elsewhere.
    pub fn describe(&self) -> String {
        let reasons = self
            .passed_over
            .iter()
            .map(|(device, reason)| format!("\n  not {device}, as {reason}"));
        format!(
            "{}, {} on {}{}",
            self.geometry.describe(),
            self.dtype,
            self.device,
            reasons.collect::<String>()
        )
    }

    pub fn limits(&self) -> Limits {
        Limits { geometry: self.geometry.clone(), pages: self.scheduler.sizes() }
    }

    /// Refuses a request that could not be run, without running it.
    pub fn check(&self, request: &Request) -> Result<()> {
        self.limits().check(request).map(drop)
    }

    /// The most memory that the cache has held, in bytes.
    pub fn peak_cache(&self) -> usize {
        self.footprint.of_pages(self.scheduler.high_water())
    }

    /// Overrides the most rows that wavefront decoding puts in a step. Below 2, decoding is plain.
    pub fn set_wavefront_rows(&mut self, rows: usize) {
        self.wavefront.rows = rows;
    }

    /// The head's weights for a token.
    pub fn head_row(&mut self, token: u32) -> Result<Arc<[f32]>> {
        if !self.head_rows.contains_key(&token) {
            self.check(&Request { tokens: vec![token], ..Request::default() })?;
            if self.head_rows.len() == KEPT_HEAD_ROWS {
                self.head_rows.clear();
            }
            self.head_rows.insert(token, self.model.head_row(token)()?.into());
        }
        Ok(self.head_rows[&token].clone())
    }

    pub fn launches(&self) -> Launches {
        self.model.launches()
    }

    /// Runs requests in shared batches, and gives `sink` each update as it comes. An update's id
    /// is its request's place. Requests are drawn only as there is room, and an error ends them all.
    pub fn stream<E: From<Error>>(
        &mut self,
        requests: impl IntoIterator<Item = Request>,
        mut sink: impl FnMut(Update) -> Result<(), E>,
    ) -> Result<(), E> {
        self.stream_unless(requests, |_| false, |_, update| sink(update?))
    }

    /// Like [`Self::stream`], but before each pass drops the requests that have been abandoned. An
    /// error of one request goes to `sink` with its id, and leaves the others running.
    pub fn stream_unless<E: From<Error>>(
        &mut self,
        requests: impl IntoIterator<Item = Request>,
        is_abandoned: impl Fn(usize) -> bool,
        mut sink: impl FnMut(usize, Result<Update>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut requests, mut previous) = (requests.into_iter().enumerate(), None);
        let mut run = || loop {
            while self.scheduler.len() < MAX_SEQUENCES
                && let Some((id, request)) = requests.next()
            {
                if picked_tokens(&request).any(|token| !self.head_rows.contains_key(&token)) {
                    deliver(previous.take(), &mut sink)?;
                }
                self.submit(id, request).or_else(|error| sink(id, Err(error)))?;
            }
            self.scheduler.remove(|job| is_abandoned(job.id));
            let pass = (self.scheduler.len() > 0).then(|| self.start());
            // A GPU works on this pass while the last one's readings arrive and are stored.
            deliver(previous.take(), &mut sink)?;
            let Some(pass) = pass else { return Ok(()) };
            previous = Some(self.advance(pass)?);
            deliver(previous.take_if(|_| !self.model.is_asynchronous()), &mut sink)?;
        };
        let result = run();
        self.scheduler.remove(|_| true);
        result
    }

    /// Every request's outcome, in the order of the requests.
    pub fn run(&mut self, requests: impl IntoIterator<Item = Request>) -> Result<Vec<Outcome>> {
        let (mut open, mut ended) = (Outcomes::default(), BTreeMap::new());
        self.stream(requests, |update| {
            ended.extend(open.add(update));
            Ok::<_, Error>(())
        })?;
        Ok(ended.into_values().collect())
    }

    fn submit(&mut self, id: usize, request: Request) -> Result<()> {
        let mut job = self.limits().admit(id, request)?;
        job.head_rows = picked_tokens(&job.request)
            .map(|token| Ok((token, self.head_row(token)?)))
            .collect::<Result<_>>()?;
        let (known, demand) = (job.request.tokens.len(), job.demand());
        self.scheduler.submit(job, known, demand);
        Ok(())
    }

    fn start(&mut self) -> (Vec<Receipt>, Readings) {
        let legs = self.wavefront.legs(&mut self.scheduler);
        let is_decoding = legs.iter().all(|leg| leg.positions.len() == 1);
        let (plan, receipts) = planner::plan(&self.scheduler.running, legs, &self.constants);
        for step in plan.steps.iter().filter(|step| step.section == Section::Core) {
            self.tally.core_rows +=
                (step.rows.len() * step.layers.len()) as f64 / self.geometry.core.len() as f64;
            self.tally.decoding_steps += usize::from(is_decoding);
        }
        (receipts, self.model.run(&plan))
    }

    /// Moves each sequence on. Only a pass that draws tokens has to be waited for.
    fn advance(&mut self, (receipts, readings): (Vec<Receipt>, Readings)) -> Result<Pass> {
        let draws = receipts.iter().any(|receipt| !receipt.draws.is_empty());
        let (numbers, unread) =
            if draws { (readings()?, None) } else { (Vec::new(), Some(readings)) };
        let (sequences, mut updates) =
            (receipts.chunk_by(|a, b| a.sequence == b.sequence).count(), Vec::new());
        for receipt in receipts.into_iter().rev() {
            let sequence = &mut self.scheduler.running[receipt.sequence];
            let landed = receipt.flight.map(|index| {
                self.wavefront.land(&mut sequence.job, index, &receipt, &numbers, sequences)
            });
            match landed {
                Some(None) if receipt.flight == Some(0) => sequence.done = receipt.positions.start,
                Some(None) => {}
                arrived => {
                    let (job, flight) = (&mut sequence.job, arrived.flatten().unwrap_or_default());
                    self.tally.count(&flight, job.model.loops);
                    let update = report(job, &receipt, &numbers, flight);
                    job.is_over = !update.as_ref().is_ok_and(|update| !update.is_last);
                    sequence.known = job.request.tokens.len();
                    updates.push((job.id, update, receipt.readings));
                }
            }
        }
        updates.reverse();
        self.scheduler.remove(|job| job.is_over);
        Ok(Pass { updates, readings: unread.unwrap_or(Box::new(|| Ok(numbers))) })
    }
}

impl Tally {
    fn count(&mut self, flight: &Flight, loops: usize) {
        if flight.guesses.len() == loops {
            self.guessed += 1;
            self.agreed.resize(self.agreed.len().max(loops - 1), 0);
            for (agreed, guess) in self.agreed.iter_mut().zip(&flight.guesses[..loops - 1]) {
                *agreed += usize::from(*guess == flight.guesses[loops - 1]);
            }
        }
    }
}

fn picked_tokens(request: &Request) -> impl Iterator<Item = u32> {
    request
        .taps
        .iter()
        .flat_map(|tap| if let Read::Logits(tokens) = &tap.read { &tokens[..] } else { &[] })
        .copied()
}

/// Adds a drawn token to the reply, and says what the pass did. `flight` holds what earlier loops read.
fn report(job: &mut Job, receipt: &Receipt, numbers: &[f32], flight: Flight) -> Result<Update> {
    flight.fault.map_or(Ok(()), Err)?;
    let end = receipt.positions.end;
    let not_finite = || Error::NotFinite { site: Point::Logits.into(), position: end - 1 };
    let token = (!receipt.draws.is_empty())
        .then(|| receipt.token(numbers, job.exit_threshold()).ok_or_else(not_finite))
        .transpose()?;
    job.request.tokens.extend(token);
    let stop = token.and_then(|token| job.stop_at(end, token));
    let is_last = stop.is_some() || end == job.request.tokens.len();
    let before = std::mem::replace(&mut job.reported, end);
    let share =
        (if is_last { job.positions() } else { end } - before) as f64 / job.positions() as f64;
    Ok(Update {
        id: job.id,
        positions: end - before,
        share,
        readings: flight.readings,
        token,
        stop,
        is_last,
    })
}

fn deliver<E: From<Error>>(
    pass: Option<Pass>,
    sink: &mut impl FnMut(usize, Result<Update>) -> Result<(), E>,
) -> Result<(), E> {
    let Some(Pass { updates, readings }) = pass else { return Ok(()) };
    let numbers = readings()?;
    updates.into_iter().try_for_each(|(id, update, expected)| {
        let complete = |mut update: Update| {
            for expected in expected {
                update.readings.push(expected.read(&numbers)?);
            }
            update.readings.sort_by_key(|reading| (reading.position, reading.tap, reading.in_loop));
            Ok(update)
        };
        sink(id, update.and_then(complete))
    })
}
