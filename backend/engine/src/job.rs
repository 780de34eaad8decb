//! A checked request on its way through the engine.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use shared::{
    geometry::{Geometry, Section},
    request::{Read, Reading, Request, Sampling, Stop, Tap},
    site::{Loop, Part, Point, Site},
};

use xxhash_rust::xxh3::Xxh3;

use crate::{
    Error, Result,
    plan::{PAGE, ReadoutJob},
    scheduler::Demand,
    validate,
};

pub struct Job {
    pub id: usize,
    /// Its tokens grow as the reply is written.
    pub request: Request,
    /// With the request's loop count.
    pub model: Geometry,
    /// The loops after which the coda runs, each with a cache of its own.
    pub exits: Vec<Loop>,
    /// The most tokens that prompt and reply may have together.
    limit: usize,
    /// The head's weights for each token whose logit is tapped.
    pub head_rows: HashMap<u32, Arc<[f32]>>,
    /// Positions that are between loops, in order.
    pub flights: VecDeque<Flight>,
    /// The positions that updates have covered.
    pub reported: usize,
    pub is_over: bool,
}

/// A position that has been through some of its loops. A job's first flight has a sure token.
#[derive(Default)]
pub struct Flight {
    pub token: u32,
    /// The next token, as each loop so far drew it. None where the logits were not finite.
    pub guesses: Vec<Option<u32>>,
    /// What the last of those loops handed on.
    pub state: Vec<f32>,
    /// The head's input for readouts that wait for the last loop, by tap and loop.
    pub held: HashMap<(usize, Loop), Vec<f32>>,
    pub readings: Vec<Reading>,
    /// It counts only if the token turns out to be right.
    pub fault: Option<Error>,
}

impl Flight {
    pub fn guess(&self) -> Option<u32> {
        *self.guesses.last()?
    }
}

/// What an engine can run. It outlives a borrow of the engine, so other threads can check requests.
#[derive(Clone)]
pub struct Limits {
    pub(crate) geometry: Geometry,
    pub(crate) pages: [usize; 3],
}

impl Limits {
    /// Refuses a request that could not be run. Else gives the most bytes that it and its readings take.
    pub fn check(&self, request: &Request) -> Result<usize> {
        let job = self.admit(0, request.clone())?;
        let of_tap = |tap: &Tap| {
            let positions = tap
                .positions
                .0
                .iter()
                .map(|span| span.end.min(job.positions()).saturating_sub(span.start));
            let each =
                size_of::<Reading>() + size_of::<f32>() * job.reading_length(tap, job.positions());
            positions.sum::<usize>().min(job.positions()) * job.model.entries(tap.site) * each
        };
        let edited = request.edits.iter().map(|edit| job.model.width(edit.site.point));
        Ok(request.taps.iter().map(of_tap).sum::<usize>()
            + size_of::<f32>() * (request.tokens.len() + edited.sum::<usize>()))
    }

    /// The most tokens that a reply to this request's prompt could have.
    pub fn room(&self, request: &Request) -> Result<usize> {
        let sampling = Some(Sampling::greedy(1));
        let job = Job::new(0, Request { sampling, ..request.clone() }, &self.geometry)?;
        Ok((job.demand().longest(self.pages).min(job.model.context) + 1)
            .saturating_sub(request.tokens.len()))
    }

    pub(crate) fn admit(&self, id: usize, request: Request) -> Result<Job> {
        let job = Job::new(id, request, &self.geometry)?;
        let (tokens, fits) = (job.positions(), job.demand().longest(self.pages));
        if tokens > fits { Err(Error::PastCache { tokens, fits }) } else { Ok(job) }
    }
}

impl Job {
    fn new(id: usize, request: Request, model: &Geometry) -> Result<Self> {
        let model = validate(model, &request)?;
        let reply = request.sampling.as_ref().map_or(0, |sampling| sampling.max_tokens);
        // The last token of a reply is never run, so it may stand just past the context.
        let limit = request.tokens.len().saturating_add(reply).min(model.context + 1);
        let mut job = Self {
            id,
            request,
            model,
            exits: Vec::new(),
            limit,
            head_rows: HashMap::new(),
            flights: VecDeque::new(),
            reported: 0,
            is_over: false,
        };
        job.exits = job.loops().filter(|&after| job.needs_exit(after)).collect();
        Ok(job)
    }

    pub fn first_loop(&self) -> usize {
        self.request.start.as_ref().map_or(0, |start| start.in_loop.index())
    }

    /// The loops that it runs.
    pub fn loops(&self) -> impl Iterator<Item = Loop> + use<> {
        self.model.each_loop().skip(self.first_loop())
    }

    pub fn exit_threshold(&self) -> Option<f32> {
        self.request.sampling.as_ref()?.exit_threshold
    }

    /// Whether this position writes a token, which its early loops can guess at no extra depth.
    pub fn can_guess_at(&self, position: usize) -> bool {
        let writes = self.request.sampling.is_some() && position + 1 == self.request.tokens.len();
        writes && self.model.is_ouro() && self.model.loops > 1 && self.exit_threshold().is_none()
    }

    /// The loops in which a site is tapped. For a site that is not looped, the one that runs it.
    pub fn loops_of(&self, site: Site) -> impl Iterator<Item = Loop> + use<> {
        let only = match self.model.section_of(site.point) {
            _ if self.model.is_looped(site.point) => site.only,
            Section::Prelude => Some(Loop::from_index(0)),
            _ => Some(self.model.last_loop()),
        };
        self.loops().filter(move |&each| only.is_none_or(|only| only == each))
    }

    fn needs_exit(&self, after: Loop) -> bool {
        let is_last = after == self.model.last_loop();
        let needs = |tap: &Tap| {
            let in_coda = self.model.section_of(tap.site.point) == Section::Coda;
            // A readout is compared with the model's output.
            in_coda && self.loops_of(tap.site).any(|each| each == after)
                || is_last && matches!(tap.read, Read::Readout { .. })
        };
        let draws = is_last && self.request.sampling.is_some() || self.exit_threshold().is_some();
        draws || self.request.taps.iter().any(needs)
    }

    /// The floats of one reading at a position.
    pub fn reading_length(&self, tap: &Tap, position: usize) -> usize {
        match (&tap.read, tap.site.point) {
            (Read::Values, Point::Layer(Part::AttnProbs, _)) => self.model.heads * (position + 1),
            (Read::Values, point) => self.model.width(point),
            (Read::Norm | Read::Project(_), _) => 1,
            (Read::Logits(tokens), _) => tokens.len(),
            (Read::Readout { top }, _) => ReadoutJob::length(*top),
        }
    }

    /// The most positions that it will run.
    pub fn positions(&self) -> usize {
        self.limit - usize::from(self.request.sampling.is_some())
    }

    pub fn demand(&self) -> Demand {
        let positions = self.positions();
        let of_tap = |tap: &Tap| {
            let stashed =
                if matches!(tap.read, Read::Readout { .. }) { self.model.hidden } else { 0 };
            self.model.entries(tap.site) * (self.reading_length(tap, positions) + stashed)
        };
        let tapped = self.request.taps.iter().filter_map(|tap| tap.positions.first());
        Demand {
            positions,
            opening: self.opening(),
            unread: tapped.fold(self.request.tokens.len() - 1, usize::min),
            tables: [self.request.start.is_none().into(), self.loops().count(), self.exits.len()],
            floats: self.request.taps.iter().map(of_tap).sum::<usize>()
                + self.exits.len() * self.model.hidden,
        }
    }

    /// A name for each page of the prompt that comes before every edit. Pages of one name are equal.
    fn opening(&self) -> Vec<u128> {
        let Request { tokens, edits, start, sampling, .. } = &self.request;
        // The position that draws may take several passes, and be dropped between them.
        let sure = tokens.len() - usize::from(sampling.is_some());
        let edited =
            edits.iter().filter_map(|edit| edit.positions.first()).chain(start.as_ref().map(|_| 0));
        let mut hash = Xxh3::new();
        hash.update(
            format!("{} {} {:?}", self.model.loops, self.model.step(), self.exits).as_bytes(),
        );
        let name = |page: &[u32]| {
            hash.update(bytemuck::cast_slice(page));
            hash.digest128()
        };
        tokens[..edited.fold(sure, usize::min)].chunks_exact(PAGE).map(name).collect()
    }

    /// Why the reply ends, if it does with this token at this position.
    pub fn stop_at(&self, position: usize, token: u32) -> Option<Stop> {
        let stops = self.request.sampling.as_ref().is_some_and(|s| s.stop.contains(&token));
        stops.then_some(Stop::Stop).or((position + 1 >= self.limit).then_some(Stop::Length))
    }
}
