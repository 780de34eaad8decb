//! The fused operations that a device supplies to the forward pass.

use std::ops::Range;

use burn_backend::{Backend, tensor::FloatTensor};
use shared::geometry::Geometry;

use crate::{
    Result,
    checkpoint::{Precision, Tensor},
    plan::{Draw, Hook, ReadoutJob, Step},
};

/// Preallocated rows of f32. Operations work on the first `rows` of its `capacity`.
pub struct Buffer<K: Kernels> {
    pub tensor: FloatTensor<K::Backend>,
    pub capacity: usize,
    pub width: usize,
    /// From one row to the next. The padding is the device's own.
    pub stride: usize,
}

/// The buffers that a plan's tables point into.
pub struct Memory<K: Kernels> {
    pub states: Buffer<K>,
    pub operands: Buffer<K>,
    pub readings: Buffer<K>,
}

/// An RMS norm: `weight · x / √(mean(x²) + eps)`.
pub struct Norm<K: Kernels> {
    pub weight: Buffer<K>,
    pub eps: f32,
}

/// Waits for a pass to end, and gives its readings.
pub type Readings = Box<dyn FnOnce() -> Result<Vec<f32>>>;

pub trait Kernels: Sized + Send {
    type Backend: Backend;
    /// Weights of [outputs, inputs], in the layout that this device's matmul wants.
    type Matrix: Send;
    /// One layer's pool of cache pages.
    type Pages: Send;

    /// Whether the host is free while a pass runs.
    const IS_ASYNCHRONOUS: bool;

    /// How many rows a step takes for little more than the price of one.
    fn rows_per_read(&self) -> usize;

    /// Runs a pass wherever this device's operations are started fastest.
    fn enter<T>(work: impl FnOnce() -> T) -> T {
        work()
    }

    fn buffer(&self, rows: usize, width: usize) -> Buffer<Self>;
    /// Stacks tensors of `inputs` columns each. `precision` is the most that they need to keep.
    fn matrix(&self, parts: &[Tensor], inputs: usize, precision: Precision) -> Self::Matrix;
    fn pages(&self, count: usize, model: &Geometry, precision: Precision) -> Self::Pages;

    /// Overwrites the start of the first row, before any operation of this pass.
    fn write(&self, buffer: &mut Buffer<Self>, values: &[f32]);
    /// Announces the step that the following operations belong to.
    fn begin(&self, _step: &Step) {}
    /// Ends a pass. Its result is the start of the first row.
    fn finish(&self, buffer: &Buffer<Self>, length: usize) -> Readings;
    /// How operations have reached the device so far.
    fn launches(&self) -> Launches {
        Launches::default()
    }

    /// `out[i] = table[tokens[i]]`
    fn embed(&self, table: &Self::Matrix, tokens: &[u32], out: &mut Buffer<Self>);
    /// `out[i] = states[slots[i]]`
    fn gather(&self, states: &Buffer<Self>, slots: &[usize], out: &mut Buffer<Self>);
    /// `states[slots[i]] = x[i]`
    fn scatter(&self, x: &Buffer<Self>, slots: &[usize], states: &mut Buffer<Self>);
    /// `h = start + damping · (h - start)`, where `start` is the input of the row's loop.
    fn damp(&self, step: &Step, states: &Buffer<Self>, h: &mut Buffer<Self>);

    /// `out = x · matrixᵀ`
    fn matmul(&self, rows: usize, x: &Buffer<Self>, matrix: &Self::Matrix, out: &mut Buffer<Self>);
    /// Each part that is given, in order: `branch = norm(branch)`, `h += branch`, `out = norm(h)`.
    fn add_norm(
        &self,
        rows: usize,
        branch: Option<(&mut Buffer<Self>, Option<&Norm<Self>>)>,
        h: &mut Buffer<Self>,
        next: Option<(&Norm<Self>, &mut Buffer<Self>)>,
    );
    /// `x = norm(x)`
    fn norm(&self, rows: usize, norm: &Norm<Self>, x: &mut Buffer<Self>);
    /// `out = silu(gate) · up`, from rows of [gate, up].
    fn swiglu(&self, rows: usize, gate_up: &Buffer<Self>, out: &mut Buffer<Self>);

    /// Rotates q and k in rows of [q, k, v], and caches k and v.
    fn rope_and_cache(&self, step: &Step, qkv: &mut Buffer<Self>, cache: &mut Self::Pages);
    /// `out = softmax(q kᵀ / √head_dim) v`, over each row's pages up to its position.
    fn attend(&self, step: &Step, qkv: &Buffer<Self>, cache: &Self::Pages, out: &mut Buffer<Self>);
    /// Recomputes that softmax for hooks that copy it, as [heads, position + 1].
    fn attention_probs(
        &self,
        step: &Step,
        hooks: &[Hook],
        qkv: &Buffer<Self>,
        cache: &Self::Pages,
        readings: &mut Buffer<Self>,
    );

    /// Does every edit and tap of one site, which is some columns of `x`.
    fn hook(
        &self,
        rows: usize,
        hooks: &[Hook],
        x: &mut Buffer<Self>,
        columns: Range<usize>,
        final_norm: &Norm<Self>,
        memory: &mut Memory<Self>,
    );
    fn sample(&self, draws: &[Draw], logits: &Buffer<Self>, readings: &mut Buffer<Self>);
    fn readout(
        &self,
        jobs: &[ReadoutJob],
        logits: &Buffer<Self>,
        output: &Buffer<Self>,
        readings: &mut Buffer<Self>,
    );
}

/// Counts since a GPU's engine was loaded. A CPU has none.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Launches {
    /// Whether started one by one or within a graph.
    pub kernels: usize,
    pub passes: usize,
    /// Passes that were one replay of a captured graph.
    pub replays: usize,
}
