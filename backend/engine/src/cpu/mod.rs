//! The kernels for burn's CPU backend: threaded, and written once over the vector width.

mod attention;
mod bandwidth;
mod disjoint;
mod logits;
mod math;
mod matrix;
mod pairs;
mod product;
mod simd;
mod storage;
mod stored;
mod threads;

use std::ops::Range;

use burn_flex::Flex;
use shared::geometry::Geometry;

use crate::{
    checkpoint::{Precision, Tensor},
    kernels::{self, Kernels, Readings},
    plan::{Action, Draw, Hook, ReadoutJob, Step, Target},
};
use attention::{Layout, Pages};
pub use bandwidth::read_bandwidth;
use disjoint::Disjoint;
pub use logits::sample;
use matrix::Matrix;
use simd::{Isa, with_simd};

type Buffer = kernels::Buffer<Cpu>;
type Memory = kernels::Memory<Cpu>;
type Norm = kernels::Norm<Cpu>;

pub struct Cpu;

impl Cpu {
    pub fn describe() -> String {
        format!("cpu ({}, {} threads)", Isa::best().name(), rayon::current_num_threads())
    }

    /// How much of a cache of this size holds numbers.
    pub fn less_padding(bytes: usize, model: &Geometry) -> usize {
        Layout::new(Isa::best(), model).less_padding(bytes)
    }
}

/// Calls `work` with each of the first rows and its index, in parallel if there are enough.
fn each_row(rows: usize, buffer: &mut Buffer, work: impl Fn(usize, &mut [f32]) + Sync) {
    let (width, stride, per_task) = (buffer.width, buffer.stride, 8192usize.div_ceil(buffer.width));
    let values = Disjoint::new(buffer.all_mut());
    threads::each(rows.div_ceil(per_task), |task| {
        for row in task * per_task..rows.min((task + 1) * per_task) {
            // SAFETY: each task has rows of its own.
            work(row, unsafe { values.part(row * stride, width) });
        }
    });
}

impl Kernels for Cpu {
    type Backend = Flex;
    type Matrix = Matrix;
    type Pages = Pages;

    const IS_ASYNCHRONOUS: bool = false;

    /// A thread's arithmetic keeps up with its reading for about a row per four lanes.
    fn rows_per_read(&self) -> usize {
        (rayon::current_num_threads() * Isa::best().panel() / 8).min(16)
    }

    fn enter<T>(work: impl FnOnce() -> T) -> T {
        threads::enter(work)
    }

    fn buffer(&self, rows: usize, width: usize) -> Buffer {
        Buffer::new(rows, width)
    }

    fn matrix(&self, parts: &[Tensor], inputs: usize, precision: Precision) -> Matrix {
        // 16-bit weights widen exactly, so they stay as they are.
        let stored = parts[0].precision;
        let keep = stored != Precision::F32 && parts.iter().all(|part| part.precision == stored);
        let matrix =
            Matrix::pack(Isa::best(), parts, inputs, if keep { stored } else { precision });
        // Pairs round the inputs too, so they are only for a user who asks for bf16.
        if precision == Precision::Bf16 && Isa::best().has_bf16() {
            matrix.paired()
        } else {
            matrix
        }
    }

    fn pages(&self, count: usize, model: &Geometry, precision: Precision) -> Pages {
        Pages::new(Isa::best(), count, model, precision)
    }

    fn write(&self, buffer: &mut Buffer, values: &[f32]) {
        buffer.row_mut(0)[..values.len()].copy_from_slice(values);
    }

    fn finish(&self, buffer: &Buffer, length: usize) -> Readings {
        let numbers = buffer.row(0)[..length].to_vec();
        Box::new(|| Ok(numbers))
    }

    fn embed(&self, table: &Matrix, tokens: &[u32], out: &mut Buffer) {
        each_row(tokens.len(), out, |row, out| table.read_row(tokens[row] as usize, out));
    }

    fn gather(&self, states: &Buffer, slots: &[usize], out: &mut Buffer) {
        each_row(slots.len(), out, |row, out| out.copy_from_slice(states.row(slots[row])));
    }

    fn scatter(&self, x: &Buffer, slots: &[usize], states: &mut Buffer) {
        for (row, &slot) in slots.iter().enumerate() {
            states.row_mut(slot).copy_from_slice(x.row(row));
        }
    }

    fn damp(&self, step: &Step, states: &Buffer, h: &mut Buffer) {
        for (index, row) in step.rows.iter().enumerate().filter(|(_, row)| row.damping != 1.0) {
            for (h, start) in h.row_mut(index).iter_mut().zip(states.row(row.origin)) {
                *h = start + row.damping * (*h - start);
            }
        }
    }

    fn matmul(&self, rows: usize, x: &Buffer, matrix: &Matrix, out: &mut Buffer) {
        matrix.multiply(rows, x, out);
    }

    fn add_norm(
        &self,
        rows: usize,
        branch: Option<(&mut Buffer, Option<&Norm>)>,
        h: &mut Buffer,
        next: Option<(&Norm, &mut Buffer)>,
    ) {
        // A CPU pays nothing to start an operation, so here the parts simply follow each other.
        if let Some((branch, norm)) = branch {
            if let Some(norm) = norm {
                self.norm(rows, norm, branch);
            }
            each_row(rows, h, |row, h| {
                with_simd!(Isa::best(), |_| math::add_scaled(h, 1.0, branch.row(row)))
            });
        }
        if let Some((norm, out)) = next {
            each_row(rows, out, |row, out| norm.apply(h.row(row), out));
        }
    }

    fn norm(&self, rows: usize, norm: &Norm, x: &mut Buffer) {
        each_row(rows, x, |_, x| norm.apply_in_place(x));
    }

    fn swiglu(&self, rows: usize, gate_up: &Buffer, out: &mut Buffer) {
        each_row(rows, out, |row, out| {
            let (gate, up) = gate_up.row(row).split_at(out.len());
            with_simd!(Isa::best(), |_| {
                for ((out, gate), up) in out.iter_mut().zip(gate).zip(up) {
                    *out = gate / (1.0 + math::exp(-gate)) * up;
                }
            });
        });
    }

    fn rope_and_cache(&self, step: &Step, qkv: &mut Buffer, cache: &mut Pages) {
        cache.rope_and_write(step, qkv);
    }

    fn attend(&self, step: &Step, qkv: &Buffer, cache: &Pages, out: &mut Buffer) {
        cache.attend(step, qkv, out);
    }

    fn attention_probs(
        &self,
        step: &Step,
        hooks: &[Hook],
        qkv: &Buffer,
        cache: &Pages,
        readings: &mut Buffer,
    ) {
        cache.probabilities(step, hooks, qkv, readings.row_mut(0));
    }

    fn hook(
        &self,
        _: usize,
        hooks: &[Hook],
        x: &mut Buffer,
        columns: Range<usize>,
        final_norm: &Norm,
        memory: &mut Memory,
    ) {
        let Memory { states, operands, readings } = memory;
        let operand = |offset: usize| &operands.row(0)[offset..][..columns.len()];
        let readings = readings.row_mut(0);
        with_simd!(Isa::best(), |_| for hook in hooks {
            let h = &mut x.row_mut(hook.row)[columns.clone()];
            match hook.action {
                Action::Add { v } => math::add_scaled(h, 1.0, operand(v)),
                Action::AddScaled { v } => math::add_scaled(h, math::dot(h, h).sqrt(), operand(v)),
                Action::ProjectOut { v } => {
                    let v = operand(v);
                    math::add_scaled(h, -math::dot(h, v) / math::dot(v, v), v);
                }
                Action::Replace { v } => h.copy_from_slice(operand(v)),
                Action::Zero => h.fill(0.0),
                Action::Copy { to } => readings[to..][..h.len()].copy_from_slice(h),
                Action::Norm { to } => readings[to] = math::dot(h, h).sqrt(),
                Action::Project { v, bias, to } => readings[to] = math::dot(h, operand(v)) + bias,
                Action::Stash { slot } => final_norm.apply(h, states.row_mut(slot)),
            }
        });
    }

    fn sample(&self, draws: &[Draw], logits: &Buffer, readings: &mut Buffer) {
        let readings = Disjoint::new(readings.row_mut(0));
        threads::each(draws.len(), |index| {
            let draw = &draws[index];
            let token = logits::sample(logits.row(draw.row), draw).map_or(f32::NAN, |id| id as f32);
            // SAFETY: the planner gives each draw a reading of its own.
            unsafe { readings.part(draw.to, 1)[0] = token };
        });
    }

    fn readout(
        &self,
        jobs: &[ReadoutJob],
        logits: &Buffer,
        output: &Buffer,
        readings: &mut Buffer,
    ) {
        let target = |job: &ReadoutJob| match job.target {
            Target::None => None,
            Target::Token(id) => Some(id as usize),
            Target::Drawn(offset) => Some(readings.row(0)[offset] as usize),
        };
        let targets: Vec<_> = jobs.iter().map(target).collect();
        let readings = Disjoint::new(readings.row_mut(0));
        threads::each(jobs.len(), |index| {
            let job = &jobs[index];
            // SAFETY: the planner gives each readout a reading of its own.
            let out = unsafe { readings.part(job.to, ReadoutJob::length(job.top)) };
            logits::readout(logits.row(job.row), output.row(job.output_row), targets[index], out);
        });
    }
}

impl Norm {
    fn apply(&self, x: &[f32], out: &mut [f32]) {
        out.copy_from_slice(x);
        self.apply_in_place(out);
    }

    fn apply_in_place(&self, x: &mut [f32]) {
        with_simd!(Isa::best(), |_| math::rms_norm(x, self.weight.row(0), self.eps));
    }
}
