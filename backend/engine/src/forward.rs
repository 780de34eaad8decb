//! The forward pass, written once for every device and for both kinds of model.

use std::ops::Range;

use shared::{
    geometry::{Geometry, Section},
    site::{Part, Point},
};

use crate::{
    checkpoint::Precision,
    kernels::{Buffer, Kernels, Launches, Memory, Norm, Readings},
    plan::{Action, HEAD_ROWS, HeadStep, Hook, MAX_ROWS, Plan, Step, Transfer},
    weights::{Layer, Weights},
};

/// A model on some device.
pub trait Executor: Send {
    /// Starts a pass.
    fn run(&mut self, plan: &Plan) -> Readings;
    /// The head's weights for one token. No pass may be under way.
    fn head_row(&mut self, token: u32) -> Readings;
    fn is_asynchronous(&self) -> bool;
    fn rows_per_read(&self) -> usize;
    fn launches(&self) -> Launches;
}

pub struct Model<K: Kernels> {
    kernels: K,
    geometry: Geometry,

    weights: Weights<K>,
    /// Per layer.
    cache: Vec<K::Pages>,
    scratch: Scratch<K>,
    memory: Memory<K>,
    /// The logits of the last output step, and those of any other readout.
    output: Buffer<K>,
    logits: Buffer<K>,
}

/// A step's activations, a row each. No step allocates on the device.
struct Scratch<K: Kernels> {
    /// The residual stream.
    h: Buffer<K>,
    normed: Buffer<K>,
    /// What attention or the MLP adds to the stream.
    branch: Buffer<K>,

    qkv: Buffer<K>,
    heads: Buffer<K>,
    gate_up: Buffer<K>,
    act: Buffer<K>,
}

impl<K: Kernels> Executor for Model<K> {
    fn run(&mut self, plan: &Plan) -> Readings {
        K::enter(|| {
            self.reserve(plan);
            self.kernels.write(&mut self.memory.operands, &plan.operands);
            self.kernels.embed(&self.weights.embedding, &plan.tokens, &mut self.memory.states);
            plan.imports.chunks(MAX_ROWS).for_each(|imports| self.import(imports));
            plan.steps.iter().for_each(|step| self.step(step));
            plan.heads.iter().for_each(|step| self.head(step));
            plan.exports.chunks(MAX_ROWS).for_each(|exports| self.export(exports));
        });
        self.kernels.finish(&self.memory.readings, plan.readings)
    }

    fn head_row(&mut self, token: u32) -> Readings {
        let Self { kernels, weights, scratch: Scratch { h, .. }, .. } = self;
        kernels.embed(weights.head.as_ref().unwrap_or(&weights.embedding), &[token], h);
        kernels.finish(h, h.width)
    }

    fn is_asynchronous(&self) -> bool {
        K::IS_ASYNCHRONOUS
    }

    fn rows_per_read(&self) -> usize {
        self.kernels.rows_per_read()
    }

    fn launches(&self) -> Launches {
        self.kernels.launches()
    }
}

impl<K: Kernels> Model<K> {
    /// `pages` is the size of each section's pool.
    pub fn new(
        kernels: K,
        geometry: Geometry,

        weights: Weights<K>,
        pages: [usize; 3],
        precision: Precision,
    ) -> Self {
        let &Geometry { hidden, intermediate, heads, kv_heads, head_dim, vocab, .. } = &geometry;
        let rows = |width| kernels.buffer(MAX_ROWS, width);
        let per_layer = Section::ALL.into_iter().zip(pages);
        let per_layer =
            per_layer.flat_map(|(section, count)| geometry.layers_of(section).map(move |_| count));
        Self {
            cache: per_layer.map(|count| kernels.pages(count, &geometry, precision)).collect(),
            scratch: Scratch {
                h: rows(hidden),
                normed: rows(hidden),
                branch: rows(hidden),

                qkv: rows((heads + 2 * kv_heads) * head_dim),
                heads: rows(heads * head_dim),
                gate_up: rows(2 * intermediate),
                act: rows(intermediate),
            },
            memory: Memory {
                states: kernels.buffer(1, hidden),
                // Room for a vector per sequence from the start, as growing discards captured graphs.
                operands: kernels.buffer(1, HEAD_ROWS * hidden),
                readings: kernels.buffer(1, 1),
            },
            output: kernels.buffer(HEAD_ROWS, vocab),
            logits: kernels.buffer(HEAD_ROWS, vocab),
            kernels,
            geometry,
            weights,
        }
    }

    fn import(&mut self, imports: &[Transfer]) {
        let slots = Vec::from_iter(imports.iter().map(|import| import.slot));
        self.transfer(imports, |v| Action::Replace { v });
        self.kernels.scatter(&self.scratch.h, &slots, &mut self.memory.states);
    }

    fn export(&mut self, exports: &[Transfer]) {
        let slots = Vec::from_iter(exports.iter().map(|export| export.slot));
        self.kernels.gather(&self.memory.states, &slots, &mut self.scratch.h);
        self.transfer(exports, |to| Action::Copy { to });
    }

    fn transfer(&mut self, transfers: &[Transfer], action: fn(usize) -> Action) {
        let Self { kernels, weights, scratch: Scratch { h, .. }, memory, .. } = self;
        let hooks = transfers
            .iter()
            .enumerate()
            .map(|(row, transfer)| Hook { row, action: action(transfer.offset) });
        kernels.hook(
            transfers.len(),
            &Vec::from_iter(hooks),
            h,
            0..h.width,
            &weights.final_norm,
            memory,
        );
    }

    fn step(&mut self, step: &Step) {
        let Self { kernels, geometry, weights, cache, scratch, memory, .. } = self;
        let (from, to): (Vec<_>, Vec<_>) = step.rows.iter().map(|row| (row.from, row.to)).unzip();
        kernels.begin(step);
        kernels.gather(&memory.states, &from, &mut scratch.h);

        let mut hooks = Hooks { kernels, step, final_norm: &weights.final_norm, memory };

        let mut pending = None;
        for index in step.layers.clone() {
            let layer = &weights.layers[index];
            let input = (&layer.attn_in_norm, Part::AttnInNorm.at(index));
            scratch.add_norm(&mut hooks, pending, Part::Resid.at(index), Some(input));
            pending = Some(scratch.layer(&mut hooks, geometry, index, layer, &mut cache[index]));
        }
        scratch.add_norm(&mut hooks, pending, Part::Resid.at(step.layers.end), None);

        // Ouro's final norm closes every loop. A replayed model's closes the coda.
        match (step.section, geometry.is_ouro()) {
            _ if !step.closes => {}
            (Section::Core, true) | (Section::Coda, false) => {
                kernels.norm(step.rows.len(), &weights.final_norm, &mut scratch.h);
            }
            (Section::Core, false) => kernels.damp(step, &hooks.memory.states, &mut scratch.h),
            (Section::Prelude, _) | (Section::Coda, true) => {}
        }
        hooks.run(Point::LoopOut, &mut scratch.h);
        hooks.run(Point::ExitGate, &mut scratch.h);
        kernels.scatter(&scratch.h, &to, &mut memory.states);
    }

    fn head(&mut self, step: &HeadStep) {
        let Self { kernels, weights, scratch, memory, output, logits, .. } = self;
        let head = weights.head.as_ref().unwrap_or(&weights.embedding);
        let target = if step.is_output { &mut *output } else { &mut *logits };
        kernels.gather(&memory.states, &step.slots, &mut scratch.h);
        kernels.matmul(step.slots.len(), &scratch.h, head, target);
        if !step.hooks.is_empty() {
            kernels.hook(
                step.slots.len(),
                &step.hooks,
                target,
                0..target.width,
                &weights.final_norm,
                memory,
            );
        }
        kernels.sample(&step.draws, target, &mut memory.readings);
        let target = if step.is_output { &*output } else { &*logits };
        kernels.readout(&step.readouts, target, output, &mut memory.readings);
    }

    /// Grows the buffers that a plan points into. The scheduler bounds them, so they soon settle.
    fn reserve(&mut self, plan: &Plan) {
        let Memory { states, operands, readings } = &mut self.memory;
        if states.capacity < plan.slots {
            *states = self.kernels.buffer(plan.slots.next_power_of_two(), states.width);
        }
        for (buffer, length) in [(operands, plan.operands.len()), (readings, plan.readings)] {
            if buffer.width < length {
                *buffer = self.kernels.buffer(1, length.next_power_of_two());
            }
        }
    }
}

/// A branch's output that has yet to be added to the stream, with the norm that it first takes.
struct Pending<'a, K: Kernels> {
    norm: Option<&'a Norm<K>>,
    normed_at: Point,
}

impl<K: Kernels> Scratch<K> {
    /// One layer, from its normed input up to the last addition, which the next norm fuses with.
    fn layer<'a>(
        &mut self,
        hooks: &mut Hooks<K>,
        model: &Geometry,
        index: usize,
        layer: &'a Layer<K>,
        cache: &mut K::Pages,
    ) -> Pending<'a, K> {
        let (kernels, step, rows, at) =
            (hooks.kernels, hooks.step, hooks.step.rows.len(), |part: Part| part.at(index));
        let (q, kv, mlp) = (model.width(at(Part::Q)), model.width(at(Part::K)), model.intermediate);

        kernels.matmul(rows, &self.normed, &layer.qkv, &mut self.qkv);
        hooks.run_on(at(Part::Q), &mut self.qkv, 0..q);
        hooks.run_on(at(Part::K), &mut self.qkv, q..q + kv);
        hooks.run_on(at(Part::V), &mut self.qkv, q + kv..q + 2 * kv);
        kernels.rope_and_cache(step, &mut self.qkv, cache);
        hooks.run_on(at(Part::QRope), &mut self.qkv, 0..q);
        hooks.run_on(at(Part::KRope), &mut self.qkv, q..q + kv);
        if let Some(taps) = step.hooks.get(&at(Part::AttnProbs)) {
            kernels.attention_probs(step, taps, &self.qkv, cache, &mut hooks.memory.readings);
        }
        kernels.attend(step, &self.qkv, cache, &mut self.heads);
        hooks.run(at(Part::AttnHeads), &mut self.heads);
        kernels.matmul(rows, &self.heads, &layer.o, &mut self.branch);
        hooks.run(at(Part::AttnOut), &mut self.branch);

        let attended =
            Pending { norm: layer.attn_out_norm.as_ref(), normed_at: at(Part::AttnOutNorm) };
        let input = (&layer.mlp_in_norm, at(Part::MlpInNorm));
        self.add_norm(hooks, Some(attended), at(Part::ResidMid), Some(input));

        kernels.matmul(rows, &self.normed, &layer.gate_up, &mut self.gate_up);
        hooks.run_on(at(Part::Gate), &mut self.gate_up, 0..mlp);
        hooks.run_on(at(Part::Up), &mut self.gate_up, mlp..2 * mlp);
        kernels.swiglu(rows, &self.gate_up, &mut self.act);
        hooks.run(at(Part::Act), &mut self.act);
        kernels.matmul(rows, &self.act, &layer.down, &mut self.branch);
        hooks.run(at(Part::MlpOut), &mut self.branch);
        Pending { norm: layer.mlp_out_norm.as_ref(), normed_at: at(Part::MlpOutNorm) }
    }

    /// Adds a pending branch to the stream, which is then the site `sum`, and norms it for what
    /// is next. This is one operation, which splits only where a hook needs a value inside it.
    fn add_norm(
        &mut self,
        hooks: &mut Hooks<K>,
        pending: Option<Pending<K>>,
        sum: Point,
        next: Option<(&Norm<K>, Point)>,
    ) {
        let (kernels, rows) = (hooks.kernels, hooks.step.rows.len());
        let mut branch = pending.map(|Pending { mut norm, normed_at }| {
            if let Some(norm) = norm.take_if(|_| hooks.has(normed_at)) {
                kernels.norm(rows, norm, &mut self.branch);
                hooks.run(normed_at, &mut self.branch);
            }
            (&mut self.branch, norm)
        });
        if hooks.has(sum) {
            kernels.add_norm(rows, branch.take(), &mut self.h, None);
            hooks.run(sum, &mut self.h);
        }
        kernels.add_norm(rows, branch, &mut self.h, next.map(|(norm, _)| (norm, &mut self.normed)));
        if let Some((_, normed_at)) = next {
            hooks.run(normed_at, &mut self.normed);
        }
    }
}

/// A step's edits and taps. A site that no row hooks costs nothing on the device.
struct Hooks<'a, K: Kernels> {
    kernels: &'a K,
    step: &'a Step,
    final_norm: &'a Norm<K>,
    memory: &'a mut Memory<K>,
}

impl<K: Kernels> Hooks<'_, K> {
    fn has(&self, point: Point) -> bool {
        self.step.hooks.contains_key(&point)
    }

    fn run(&mut self, point: Point, x: &mut Buffer<K>) {
        self.run_on(point, x, 0..x.width);
    }

    fn run_on(&mut self, point: Point, x: &mut Buffer<K>, columns: Range<usize>) {
        if let Some(hooks) = self.step.hooks.get(&point) {
            self.kernels.hook(
                self.step.rows.len(),
                hooks,
                x,
                columns,
                self.final_norm,
                self.memory,
            );
        }
    }
}
