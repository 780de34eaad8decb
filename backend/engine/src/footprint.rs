//! What a model costs in memory and in reading, from its geometry alone.

use shared::{
    geometry::{Geometry, Section},
    study::Dtype,
};
use sysinfo::{
    MemoryRefreshKind, Pid, Process, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System,
};

use crate::{Checkpoint, checkpoint::Precision, plan::PAGE};

/// Sizes in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub weights: usize,
    /// What plain decoding reads for each token, whatever the batch.
    pub weights_per_token: usize,
    /// The cache of one token, with no early exit read.
    pub cache_per_token: usize,
    /// A page of each section, over all its layers.
    page: [usize; 3],
    core: usize,
    head: usize,
    loops: usize,
}

impl Footprint {
    /// From the config alone, before any weights are fetched.
    pub fn estimate(checkpoint: &Checkpoint, model: &Geometry, dtype: Dtype) -> Self {
        let config = &checkpoint.config;
        Self::new(model, config.tied_head, config.stored, Precision::choose(dtype, config.stored).1)
    }

    pub(crate) fn new(
        model: &Geometry,
        tied_head: bool,
        stored: Precision,
        cache: Precision,
    ) -> Self {
        let (weight_size, cache_size) = (stored.bytes().min(cache.bytes()), cache.bytes());
        let &Geometry { hidden, intermediate, heads, kv_heads, head_dim, vocab, loops, .. } = model;
        let layer = hidden * (2 * (heads + kv_heads) * head_dim + 3 * intermediate) * weight_size;
        let table = vocab * hidden * weight_size;
        let passes = model.layers + (loops - 1) * model.core.len();
        let keys_and_values = 2 * kv_heads * head_dim * cache_size;
        Self {
            weights: model.layers * layer + if tied_head { table } else { 2 * table },
            weights_per_token: passes * layer + table,
            cache_per_token: passes * keys_and_values,
            page: Section::ALL
                .map(|section| model.layers_of(section).len() * PAGE * keys_and_values),
            core: model.core.len() * layer,
            head: table,
            loops,
        }
    }

    /// The head's weights, and one position of one loop's cache, as shares of the core's weights.
    pub(crate) fn beside_a_loop(&self) -> (f32, f32) {
        let position = self.page[Section::Core as usize] / PAGE;
        (self.head as f32 / self.core as f32, position as f32 / self.core as f32)
    }

    pub(crate) fn of_pages(&self, pages: [usize; 3]) -> usize {
        pages.iter().zip(self.page).map(|(count, bytes)| count * bytes).sum()
    }

    /// Each section's pages for this many tokens, with an exit after every loop.
    pub(crate) fn pages_for(&self, tokens: usize) -> [usize; 3] {
        [1, self.loops, self.loops].map(|tables| tables * tokens.div_ceil(PAGE))
    }
}

/// The memory that this process may still take, within the limits of its container, job and shell.
pub fn free_memory() -> usize {
    let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    let Ok(mut system) = System::new_with_specifics(memory) else { return 0 };
    let own = Pid::from_u32(std::process::id());
    let sizes = ProcessRefreshKind::nothing().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, sizes);
    let process = system.process(own);
    // Its own group, and the root one, which is the container's.
    let groups = process.and_then(Process::cgroup_limits).into_iter().chain(system.cgroup_limits());
    let groups = groups.map(|limits| (limits.total_memory, limits.rss));
    let limits = groups.chain(process.into_iter().flat_map(ulimits));
    let rooms = limits.map(|(limit, used)| limit.saturating_sub(used));
    rooms.fold(system.available_memory(), u64::min) as usize
}

/// `ulimit -v` and `ulimit -d`, each with what is used of it. Both count pages that are never touched.
#[cfg(target_os = "linux")]
fn ulimits(process: &Process) -> [(u64, u64); 2] {
    let uses = [(libc::RLIMIT_AS, process.virtual_memory()), (libc::RLIMIT_DATA, process.memory())];
    uses.map(|(resource, used)| {
        let mut limit = libc::rlimit { rlim_cur: u64::MAX, rlim_max: u64::MAX };
        // SAFETY: the pointer is valid.
        unsafe { libc::getrlimit(resource, &raw mut limit) };
        (limit.rlim_cur, used)
    })
}

#[cfg(not(target_os = "linux"))]
fn ulimits(_: &Process) -> [(u64, u64); 0] {
    []
}
