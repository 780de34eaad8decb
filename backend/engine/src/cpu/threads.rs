//! Spreads an operation's tasks over the cores.
//!
//! An operation of a small model lasts some 20 µs, which is less than it takes to wake a thread.
//! So for the length of a pass, rayon's threads stand by as helpers of the one that runs it.
//! That thread waits only for tasks that have begun, so a helper that gets no core costs nothing.

use std::{
    cell::RefCell,
    ops::Range,
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicPtr, AtomicU64, AtomicUsize,
            Ordering::{AcqRel, Acquire, Relaxed, Release},
        },
    },
};

use crossbeam_utils::{Backoff, CachePadded};

type Task<'a> = &'a (dyn Fn(usize) + Sync);

thread_local!(static TEAM: RefCell<Option<Arc<Team>>> = const { RefCell::new(None) });

/// Runs `work` with helpers for [`each`].
pub fn enter<T>(work: impl FnOnce() -> T) -> T {
    let team = Arc::new(Team::new(rayon::current_num_threads()));
    for member in 1..team.shares.len() {
        let team = team.clone();
        rayon::spawn(move || team.stand_by(member));
    }
    TEAM.set(Some(team.clone()));
    scopeguard::defer! {
        TEAM.take();
        team.is_over.store(true, Relaxed);
    }
    work()
}

/// Calls `task` with each index below `count`. Within [`enter`], it does so on any thread.
pub fn each(count: usize, task: impl Fn(usize) + Sync) {
    TEAM.with_borrow_mut(|team| match team {
        Some(team) if count > 1 => team.lead(count, &task),
        _ => (0..count).for_each(task),
    });
}

struct Team {
    /// The tasks that no one has begun: one range for each member, so that its reads run on.
    shares: Vec<CachePadded<Share>>,
    /// Valid for whoever has taken a task and has not yet reported it.
    task: AtomicPtr<Task<'static>>,
    operations: AtomicUsize,
    unreported: CachePadded<AtomicUsize>,
    has_panicked: AtomicBool,
    is_over: AtomicBool,
}

impl Team {
    fn new(members: usize) -> Self {
        Self {
            shares: (0..members).map(|_| CachePadded::default()).collect(),
            task: AtomicPtr::default(),
            operations: AtomicUsize::new(0),
            unreported: CachePadded::default(),
            has_panicked: AtomicBool::new(false),
            is_over: AtomicBool::new(false),
        }
    }

    fn lead(&self, count: usize, task: Task) {
        self.task.store((&raw const task).cast_mut().cast(), Relaxed);
        self.unreported.store(count, Relaxed);
        let boundary = |member: usize| (member * count).div_ceil(self.shares.len());
        for (member, share) in self.shares.iter().enumerate() {
            share.fill(boundary(member)..boundary(member + 1));
        }
        self.operations.fetch_add(1, Release);
        self.work(0);
        wait_until(|| self.unreported.load(Acquire) == 0);
        assert!(!self.has_panicked.load(Relaxed), "a kernel has panicked");
    }

    fn stand_by(&self, member: usize) {
        let mut seen = 0;
        while !self.is_over.load(Relaxed) {
            wait_until(|| self.operations.load(Relaxed) != seen || self.is_over.load(Relaxed));
            seen = self.operations.load(Acquire);
            self.work(member);
        }
    }

    /// Does the member's own share from its start, and then the others' from their ends.
    fn work(&self, member: usize) {
        let (before, from_own) = self.shares.split_at(member);
        let mut done = 0;
        for (turn, share) in from_own.iter().chain(before).enumerate() {
            while let Some(index) = share.take(turn == 0) {
                // SAFETY: `lead` keeps the task alive until this index is reported below.
                let task = unsafe { *self.task.load(Relaxed) };
                if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| task(index))).is_err() {
                    self.has_panicked.store(true, Relaxed);
                }
                done += 1;
            }
        }
        self.unreported.fetch_sub(done, Release);
    }
}

fn wait_until(condition: impl Fn() -> bool) {
    let backoff = Backoff::new();
    while !condition() {
        backoff.snooze();
    }
}

/// A range of tasks, with its start in the low half and its end in the high.
#[derive(Default)]
struct Share(AtomicU64);

impl Share {
    fn fill(&self, tasks: Range<usize>) {
        self.0.store((tasks.end as u64) << 32 | tasks.start as u64, Release);
    }

    fn take(&self, first: bool) -> Option<usize> {
        let ends = |range: u64| (range as u32 as usize, (range >> 32) as usize);
        let shrink = |range: u64| {
            let (start, end) = ends(range);
            (start < end).then(|| if first { range + 1 } else { range - (1 << 32) })
        };
        let (start, end) = ends(self.0.fetch_update(AcqRel, Relaxed, shrink).ok()?);
        Some(if first { start } else { end - 1 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_threads(count: usize, work: impl FnOnce() + Send) {
        rayon::ThreadPoolBuilder::new().num_threads(count).build().unwrap().install(|| enter(work));
    }

    #[test]
    fn every_task_runs_once_before_its_operation_ends() {
        for threads in [1, 2, 5] {
            with_threads(threads, || {
                for count in (0..20_000).map(|operation| operation % 23) {
                    let runs = Vec::from_iter((0..count).map(|_| AtomicUsize::new(0)));
                    each(count, |index| _ = runs[index].fetch_add(1, Relaxed));
                    assert!(runs.into_iter().all(|runs| runs.into_inner() == 1));
                }
            });
        }
    }

    #[test]
    #[should_panic = "a kernel has panicked"]
    fn a_panic_on_any_thread_reaches_the_caller() {
        with_threads(3, || each(9, |index| assert!(index != 8)));
    }
}
