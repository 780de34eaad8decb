//! Decides which positions run next, and owns the cache's pages. Plain data: it needs no model.
//!
//! A sequence is admitted once the pages for its whole length are free. So running work always
//! finishes, and nothing is ever evicted. Running sequences that open alike share those pages,
//! and only the first of them computes them.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    ops::Range,
};

use crate::plan::{MAX_ROWS, PAGE};

/// The most sequences in flight.
pub const MAX_SEQUENCES: usize = 96;
/// Bounds the floats that a pass stashes and reads, unless one position alone needs more.
const MAX_FLOATS: usize = 4 << 20;

/// What the scheduler needs to know of a request.
#[derive(Clone, Debug)]
pub struct Demand {
    /// The most positions that it will run.
    pub positions: usize,
    /// Page tables per section: one for each loop in which that section runs.
    pub tables: [usize; 3],
    /// Floats stashed and read per position, at most.
    pub floats: usize,
    /// Names for its first pages. Pages of one name are equal, whichever sequence computes them.
    pub opening: Vec<u128>,
    /// The positions before the first at which anything is read or drawn.
    pub unread: usize,
}

impl Demand {
    /// The most positions that it could have, with pools of these sizes to itself.
    pub fn longest(&self, sizes: [usize; 3]) -> usize {
        let limits = sizes
            .into_iter()
            .zip(self.tables)
            .filter_map(|(size, tables)| size.checked_div(tables));
        limits.min().map_or(usize::MAX, |pages| pages * PAGE)
    }

    fn pages(&self, section: usize) -> usize {
        self.tables[section] * self.positions.div_ceil(PAGE)
    }
}

pub struct Sequence<T> {
    pub job: T,
    demand: Demand,
    /// Positions whose tokens are known.
    pub known: usize,
    /// Positions that have been scheduled.
    pub done: usize,
    /// How many of its first pages are shared.
    shared: usize,
    /// Per section, then per loop.
    pub tables: [Vec<Vec<u32>>; 3],
}

/// Some consecutive positions of the running sequence at an index.
pub struct Chunk {
    pub sequence: usize,
    pub positions: Range<usize>,
}

#[derive(Default)]
struct Pool {
    size: usize,
    reserved: usize,
    /// Pages below this have been used. Reusing them first keeps untouched memory untouched.
    high_water: u32,
    free: Vec<u32>,
}

impl Pool {
    fn take(&mut self) -> u32 {
        self.free.pop().unwrap_or_else(|| {
            self.high_water += 1;
            self.high_water - 1
        })
    }
}

/// One page of an opening, in each of a sequence's tables.
struct SharedPage {
    pages: Vec<u32>,
    holders: usize,
}

pub struct Scheduler<T> {
    pools: [Pool; 3],
    shared: HashMap<u128, SharedPage>,
    waiting: VecDeque<Sequence<T>>,
    pub running: Vec<Sequence<T>>,
}

impl<T> Scheduler<T> {
    pub fn new(pages: [usize; 3]) -> Self {
        let pools = pages.map(|size| Pool { size, ..Pool::default() });
        Self { pools, shared: HashMap::new(), waiting: VecDeque::new(), running: Vec::new() }
    }

    /// The pages of each section.
    pub fn sizes(&self) -> [usize; 3] {
        self.pools.each_ref().map(|pool| pool.size)
    }

    pub fn submit(&mut self, job: T, known: usize, demand: Demand) {
        assert!(demand.positions <= demand.longest(self.sizes()), "it could never be admitted");
        let tables = demand.tables.map(|count| vec![Vec::new(); count]);
        self.waiting.push_back(Sequence { job, demand, known, done: 0, shared: 0, tables });
    }

    pub fn len(&self) -> usize {
        self.waiting.len() + self.running.len()
    }

    /// The most pages of each section that have been in use at once.
    pub fn high_water(&self) -> [usize; 3] {
        self.pools.each_ref().map(|pool| pool.high_water as usize)
    }

    /// The next pass. Decoding comes first, and prompts fill the rest in order of arrival.
    pub fn schedule(&mut self) -> Vec<Chunk> {
        self.admit();
        let mut order: Vec<_> = (0..self.running.len()).collect();
        order.sort_by_key(|&index| self.running[index].known - self.running[index].done > 1);
        let (mut chunks, mut rows, mut floats) = (Vec::new(), MAX_ROWS, MAX_FLOATS);
        for index in order {
            self.adopt(index);
            let sequence = &mut self.running[index];
            let affordable = (floats / sequence.demand.floats.max(1)).max(chunks.is_empty().into());
            let free = sequence.demand.unread.saturating_sub(sequence.done);
            let count = (sequence.known - sequence.done).min(rows).min(free + affordable);
            if count == 0 {
                continue;
            }
            rows -= count;
            floats = floats.saturating_sub(count.saturating_sub(free) * sequence.demand.floats);
            chunks.push(Chunk { sequence: index, positions: sequence.done..sequence.done + count });
            sequence.done += count;
            let length = sequence.done;
            self.grow(index, length);
            self.offer(index);
        }
        chunks
    }

    /// Gives a running sequence the pages for this many positions.
    pub fn grow(&mut self, index: usize, length: usize) {
        for (pool, tables) in self.pools.iter_mut().zip(&mut self.running[index].tables) {
            for table in tables {
                table.resize_with(length.div_ceil(PAGE).max(table.len()), || pool.take());
            }
        }
    }

    /// Skips the pages that another sequence has computed, or computes in this pass: a step caches
    /// all its rows before any attends.
    fn adopt(&mut self, index: usize) {
        let Sequence { demand, done, shared, tables, .. } = &mut self.running[index];
        while *done == *shared * PAGE
            && *done + PAGE <= demand.unread
            && let Some(page) =
                demand.opening.get(*shared).and_then(|name| self.shared.get_mut(name))
        {
            tables
                .iter_mut()
                .flatten()
                .zip(&page.pages)
                .for_each(|(table, &page)| table.push(page));
            (page.holders, *shared, *done) = (page.holders + 1, *shared + 1, *done + PAGE);
        }
    }

    fn offer(&mut self, index: usize) {
        let Sequence { demand, done, shared, tables, .. } = &mut self.running[index];
        while (*shared + 1) * PAGE <= *done
            && let Some(Entry::Vacant(entry)) =
                demand.opening.get(*shared).map(|&name| self.shared.entry(name))
        {
            entry.insert(SharedPage {
                pages: tables.iter().flatten().map(|table| table[*shared]).collect(),
                holders: 1,
            });
            *shared += 1;
        }
    }

    /// Drops the sequences that are finished or cancelled, and frees the pages that no other holds.
    pub fn remove(&mut self, is_over: impl Fn(&T) -> bool) {
        self.waiting.retain(|sequence| !is_over(&sequence.job));
        for sequence in self.running.extract_if(.., |sequence| is_over(&sequence.job)) {
            // Whoever holds a page holds all before it, so those that stay are the first.
            let mut staying = 0;
            for name in &sequence.demand.opening[..sequence.shared] {
                match self.shared.get_mut(name) {
                    Some(SharedPage { holders: holders @ 2.., .. }) => {
                        (*holders, staying) = (*holders - 1, staying + 1)
                    }
                    _ => _ = self.shared.remove(name),
                }
            }
            for (section, (pool, tables)) in self.pools.iter_mut().zip(sequence.tables).enumerate()
            {
                pool.reserved -= sequence.demand.pages(section);
                pool.free.extend(tables.iter().flat_map(|table| &table[staying..]).rev());
            }
        }
    }

    /// In order of arrival, so that a long sequence is not starved by short ones.
    fn admit(&mut self) {
        while self.running.len() < MAX_SEQUENCES {
            let fits = |next: &mut Sequence<T>| {
                let mut pools = self.pools.iter().enumerate();
                pools.all(|(section, pool)| pool.reserved + next.demand.pages(section) <= pool.size)
            };
            let Some(sequence) = self.waiting.pop_front_if(fits) else { break };
            for (section, pool) in self.pools.iter_mut().enumerate() {
                pool.reserved += sequence.demand.pages(section);
            }
            self.running.push(sequence);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// A made-up request. Those of one family and loop count have the same first five pages.
    #[derive(Clone, Copy, Debug)]
    struct Made {
        prompt: usize,
        reply: usize,
        loops: usize,
        floats: usize,
        family: usize,
        arrives: usize,
        cancelled: usize,
    }

    fn made() -> impl Strategy<Value = Made> {
        (1..500usize, 0..40usize, 1..3usize, 0..MAX_FLOATS / 50, 0..2usize, 0..20usize, 0..99usize)
            .prop_map(|(prompt, reply, loops, floats, family, arrives, cancelled)| Made {
                prompt,
                reply,
                loops,
                floats,
                family,
                arrives,
                cancelled,
            })
    }

    /// What a position's cache entry stands for.
    fn content(id: usize, job: &Made, position: usize) -> u128 {
        let is_common = position < (job.prompt / PAGE).min(5) * PAGE;
        let owner = if is_common { job.family * 4 + job.loops } else { 8 + id };
        (owner << 16 | position) as u128
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

        #[test]
        fn every_sequence_sees_its_own_past_and_every_page_is_freed(jobs in prop::collection::vec(made(), 1..12)) {
            let (mut scheduler, mut cache) = (Scheduler::new([20, 60, 20]), HashMap::new());
            let mut ran = vec![0; jobs.len()];
            for pass in 0.. {
                for (id, job) in jobs.iter().enumerate().filter(|(_, job)| job.arrives == pass) {
                    let opening = (0..job.prompt / PAGE).map(|page| content(id, job, page * PAGE)).collect();
                    let (positions, unread) = (job.prompt + job.reply, job.prompt - 1);
                    let demand = Demand { positions, tables: [1, job.loops, 1], floats: job.floats, opening, unread };
                    scheduler.submit(id, job.prompt, demand);
                }
                let chunks = scheduler.schedule();
                if chunks.is_empty() && pass >= 20 {
                    break;
                }
                prop_assert!(chunks.iter().map(|chunk| chunk.positions.len()).sum::<usize>() <= MAX_ROWS);
                for Chunk { sequence, positions } in chunks {
                    let Sequence { job: id, tables, known, .. } = &mut scheduler.running[sequence];
                    for (section, tables) in tables.iter().enumerate() {
                        for ((in_loop, table), at) in tables.iter().enumerate().flat_map(|table| (0..positions.end).map(move |at| (table, at))) {
                            let (place, own) = ((section, table[at / PAGE], at % PAGE), (in_loop, content(*id, &jobs[*id], at)));
                            if positions.contains(&at) {
                                cache.insert(place, own);
                            }
                            prop_assert_eq!(cache.get(&place), Some(&own));
                        }
                    }
                    (ran[*id], *known) = (positions.end, (*known).max(positions.end + 1));
                }
                scheduler.remove(|&id| ran[id] == jobs[id].prompt + jobs[id].reply || jobs[id].cancelled <= pass);
            }
            prop_assert!(scheduler.len() == 0 && scheduler.shared.is_empty());
            for pool in &scheduler.pools {
                prop_assert!(pool.high_water as usize <= pool.size);
                prop_assert_eq!((pool.reserved, pool.free.len()), (0, pool.high_water as usize));
            }
        }
    }
}
