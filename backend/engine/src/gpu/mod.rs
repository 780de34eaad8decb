//! The operations of the forward pass on a GPU. Each adds launches to the pass's queue.

pub mod adapter;
mod kernels;
mod launch;
mod matrix;
mod nvidia;
mod queue;
mod wide;

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    ops::Range,
};

use burn_backend::{DType, Shape};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use cubecl::{bytes::Bytes, client::Client, server::Handle};
use shared::geometry::Geometry;

use crate::{
    Error,
    checkpoint::{Precision, Tensor},
    kernels::{Kernels, Launches, Readings},
    plan::{Action, Draw, Hook, PAGE, ReadoutJob, Step, Target},
};
use kernels::{THREADS, hook, logits};
use launch::Kernel;
pub use launch::cuda_sources;
use matrix::Matrix;
#[cfg(unix)]
pub use nvidia::toolkit_from_wheels;
use queue::{Queue, Word, words};

type Buffer = crate::kernels::Buffer<Gpu>;
type Memory = crate::kernels::Memory<Gpu>;
type Norm = crate::kernels::Norm<Gpu>;

/// Rows of buffers and of weights are padded with zeros to a multiple of this.
const PAD: usize = 8;
/// Attention gives each quad of a head a thread, and keeps its query in shared memory.
pub const MAX_HEAD_DIM: usize = 512;

pub struct Gpu {
    device: cubecl::Device,
    /// Leaked, so that a pending read need not borrow the engine. CubeCL keeps its device anyway.
    client: &'static Client,
    tensor_cores: bool,
    queue: RefCell<Queue>,
    /// For each stride, the f16 copy of a wide matmul's input.
    halves: RefCell<HashMap<usize, Handle>>,
    /// Where the current step's rows stand in the table.
    step: Cell<Word>,
    /// Bound in place of a buffer that a kernel's settings leave unused.
    unused: [Handle; 5],
}

pub struct Pages {
    tensor: CubeTensor,
    precision: Precision,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
}

pub fn cache_folder() -> Option<std::path::PathBuf> {
    Some(dirs::cache_dir()?.join("looplens"))
}

/// The bytes of one page of one layer.
pub fn page_bytes(model: &Geometry, precision: Precision) -> usize {
    model.kv_heads * 2 * PAGE * model.head_dim.next_multiple_of(4) * precision.bytes()
}

/// Grids are rounded up to few sizes, so that few graphs are needed.
fn bucket(rows: usize) -> usize {
    if rows <= 32 { rows.next_power_of_two() } else { rows.next_multiple_of(32) }
}

impl Gpu {
    pub fn new(device: cubecl::Device, tensor_cores: bool) -> Self {
        let client = &*Box::leak(Box::new(device.client()));
        let unused = std::array::from_fn(|_| client.create_from_slice(&[0; 256]));
        Self {
            device,
            client,
            tensor_cores,
            queue: RefCell::default(),
            halves: RefCell::default(),
            step: Word::Plain(0).into(),
            unused,
        }
    }

    /// A flat tensor that lives as long as the model, in memory of its own size.
    fn tensor(&self, bytes: usize, content: Option<Bytes>, dtype: DType) -> CubeTensor {
        let client = self.client;
        let make = |content: Option<Bytes>| {
            content.map_or_else(|| client.empty(bytes), |content| client.create(content))
        };
        let handle = client.memory_persistent_allocation(content, make);
        CubeTensor::new_contiguous(
            client.clone(),
            self.device.clone(),
            Shape::new([bytes / 4]),
            handle,
            dtype,
        )
    }

    fn buffer_of_zeros(&self, words: usize) -> CubeTensor {
        self.tensor(4 * words, Some(Bytes::from_elems(vec![0.0f32; words])), DType::F32)
    }

    fn list(&self, words: impl IntoIterator<Item = Word>) -> Word {
        self.queue.borrow_mut().list(words)
    }

    /// Launches a cube per row, times `across`. The row count is the first argument.
    fn launch(
        &self,
        kernel: Kernel,
        rows: usize,
        across: usize,
        buffers: &[&Handle],
        arguments: &[Word],
    ) {
        if rows > 0 {
            self.queue.borrow_mut().push(
                kernel,
                [bucket(rows), across],
                buffers,
                &[&[rows.into()], arguments].concat(),
            );
        }
    }

    fn blend(
        &self,
        x: &Buffer,
        out: &Buffer,
        moves: impl ExactSizeIterator<Item = (usize, usize, f32)>,
    ) {
        let (rows, moves) =
            (moves.len(), self.list(moves.flat_map(|(from, to, keep)| words![from, to, keep])));
        self.launch(
            Kernel::Blend,
            rows,
            1,
            &[x.handle(), out.handle()],
            &words![x.width, x.stride, out.stride, moves],
        );
    }

    fn fused_norm(&self, rows: usize, like: &Buffer, eps: f32, buffers: [Option<&Buffer>; 5]) {
        let [branch, branch_weight, h, weight, _] = buffers.map(|buffer| buffer.is_some());
        let kernel =
            Kernel::AddNorm { norms_branch: branch_weight, adds: branch && h, norms_sum: weight };
        let buffers: [_; 5] =
            std::array::from_fn(|i| buffers[i].map_or(&self.unused[i], Buffer::handle));
        self.launch(kernel, rows, 1, &buffers, &words![like.width, like.stride / 4, eps]);
    }

    fn attention(
        &self,
        items: usize,
        qkv: &Buffer,
        cache: &Pages,
        out: &Buffer,
        probs: Option<Word>,
    ) {
        let &Pages { precision, heads, kv_heads, head_dim, .. } = cache;
        let kernel = Kernel::Attend { precision, head_dim, probs: probs.is_some() };
        let arguments = words![
            heads,
            kv_heads,
            qkv.stride,
            self.step.get(),
            probs.unwrap_or(out.stride.into())
        ];
        self.launch(
            kernel,
            items,
            heads,
            &[qkv.handle(), &cache.tensor.handle, out.handle()],
            &arguments,
        );
    }
}

impl Buffer {
    fn handle(&self) -> &Handle {
        &self.tensor.handle
    }
}

impl Kernels for Gpu {
    type Backend = CubeBackend;
    type Matrix = Matrix;
    type Pages = Pages;

    const IS_ASYNCHRONOUS: bool = true;

    /// More would take the wide matmul, whose sums differ from plain decoding's in their last bits.
    fn rows_per_read(&self) -> usize {
        matrix::SKINNY_ROWS
    }

    fn buffer(&self, capacity: usize, width: usize) -> Buffer {
        self.queue.borrow_mut().forget_graphs();
        let stride = width.next_multiple_of(PAD);
        Buffer { tensor: self.buffer_of_zeros(capacity * stride), capacity, width, stride }
    }

    fn matrix(&self, parts: &[Tensor], inputs: usize, precision: Precision) -> Matrix {
        self.upload(parts, inputs, precision)
    }

    fn pages(&self, count: usize, model: &Geometry, precision: Precision) -> Pages {
        let &Geometry { heads, kv_heads, head_dim, .. } = model;
        let tensor = self.tensor(count.max(1) * page_bytes(model, precision), None, DType::U32);
        Pages { tensor, precision, heads, kv_heads, head_dim }
    }

    fn write(&self, buffer: &mut Buffer, values: &[f32]) {
        assert!(values.len() <= buffer.width);
        if !values.is_empty() {
            self.client.write(buffer.handle(), Bytes::from_elems(values.to_vec()));
        }
    }

    fn begin(&self, step: &Step) {
        let mut rows = Vec::new();
        let mut rotations = step.rotations.chunks(step.rotations.len() / step.rows.len());
        for sequence in step.rows.chunk_by(|a, b| a.table == b.table) {
            let pages = self.list(
                step.pages_of(&sequence[sequence.len() - 1]).iter().copied().map(Word::Plain),
            );
            for (row, rotations) in sequence.iter().zip(&mut rotations) {
                rows.extend(words![
                    row.position,
                    pages,
                    self.list(rotations.iter().copied().map(Word::from))
                ]);
            }
        }
        self.step.set(self.list(rows));
    }

    fn finish(&self, buffer: &Buffer, length: usize) -> Readings {
        let submitted = self.queue.borrow_mut().submit(self.client);
        // Even a pass with no readings is read, since that is where its errors come out.
        let wanted = buffer
            .handle()
            .clone()
            .offset_end(4 * (buffer.capacity * buffer.stride - length.max(1)) as u64);
        let read = self.client.read_async(vec![wanted]);
        Box::new(move || {
            let bytes = submitted
                .and_then(|()| cubecl::future::block_on(read).map_err(|error| error.to_string()));
            let bytes = adapter::last_panic().map_or(bytes, Err).map_err(Error::Device)?;
            Ok(bytemuck::pod_collect_to_vec(&bytes[0][..4 * length]))
        })
    }

    fn launches(&self) -> Launches {
        self.queue.borrow().counts
    }

    fn embed(&self, table: &Matrix, tokens: &[u32], out: &mut Buffer) {
        self.look_up(table, tokens, out);
    }

    fn gather(&self, states: &Buffer, slots: &[usize], out: &mut Buffer) {
        self.blend(states, out, slots.iter().enumerate().map(|(row, &slot)| (slot, row, 0.0)));
    }

    fn scatter(&self, x: &Buffer, slots: &[usize], states: &mut Buffer) {
        self.blend(x, states, slots.iter().enumerate().map(|(row, &slot)| (row, slot, 0.0)));
    }

    fn damp(&self, step: &Step, states: &Buffer, h: &mut Buffer) {
        self.blend(
            states,
            h,
            step.rows.iter().enumerate().map(|(index, row)| (row.origin, index, row.damping)),
        );
    }

    fn matmul(&self, rows: usize, x: &Buffer, matrix: &Matrix, out: &mut Buffer) {
        self.multiply(rows, x, matrix, out);
    }

    fn add_norm(
        &self,
        rows: usize,
        branch: Option<(&mut Buffer, Option<&Norm>)>,
        h: &mut Buffer,
        next: Option<(&Norm, &mut Buffer)>,
    ) {
        let ((branch, branch_norm), (norm, out)) = (branch.unzip(), next.unzip());
        let (branch, branch_norm) = (branch.as_deref(), branch_norm.flatten());
        if branch.is_some() || norm.is_some() {
            let [branch_weight, weight] = [branch_norm, norm].map(|norm| Some(&norm?.weight));
            let eps = norm.or(branch_norm).map_or(0.0, |norm| norm.eps);
            self.fused_norm(rows, h, eps, [branch, branch_weight, Some(h), weight, out.as_deref()]);
        }
    }

    fn norm(&self, rows: usize, norm: &Norm, x: &mut Buffer) {
        self.fused_norm(rows, x, norm.eps, [Some(x), Some(&norm.weight), None, None, None]);
    }

    fn swiglu(&self, rows: usize, gate_up: &Buffer, out: &mut Buffer) {
        let arguments = words![out.width, gate_up.stride, out.stride];
        self.launch(
            Kernel::Swiglu,
            rows,
            out.width.div_ceil(THREADS),
            &[gate_up.handle(), out.handle()],
            &arguments,
        );
    }

    fn rope_and_cache(&self, step: &Step, qkv: &mut Buffer, cache: &mut Pages) {
        let Pages { precision, heads, kv_heads, head_dim, .. } = *cache;
        let (buffers, arguments) = (
            [qkv.handle(), &cache.tensor.handle],
            words![heads, kv_heads, qkv.stride, self.step.get()],
        );
        self.launch(
            Kernel::Rope { precision, head_dim },
            step.rows.len(),
            heads + 2 * kv_heads,
            &buffers,
            &arguments,
        );
    }

    fn attend(&self, step: &Step, qkv: &Buffer, cache: &Pages, out: &mut Buffer) {
        self.attention(step.rows.len(), qkv, cache, out, None);
    }

    fn attention_probs(
        &self,
        _: &Step,
        hooks: &[Hook],
        qkv: &Buffer,
        cache: &Pages,
        readings: &mut Buffer,
    ) {
        let items = self.list(hooks.iter().flat_map(|hook| match hook.action {
            Action::Copy { to } => words![hook.row, to],
            _ => unreachable!("attention is only read whole"),
        }));
        self.attention(hooks.len(), qkv, cache, readings, Some(items));
    }

    fn hook(
        &self,
        rows: usize,
        hooks: &[Hook],
        x: &mut Buffer,
        columns: Range<usize>,
        final_norm: &Norm,
        memory: &mut Memory,
    ) {
        let Memory { states, operands, readings } = memory;
        let actions =
            self.list(hooks.iter().flat_map(|hook| hook::encode(hook.action)).map(Word::Plain));
        let bounds =
            self.list((0..=rows).map(|row| hooks.partition_point(|hook| hook.row < row).into()));
        let arguments = words![
            x.stride,
            columns.start,
            columns.len(),
            states.stride,
            final_norm.eps,
            actions,
            bounds
        ];
        self.launch(
            Kernel::Hook,
            rows,
            1,
            &[&*x, &final_norm.weight, states, operands, readings].map(Buffer::handle),
            &arguments,
        );
    }

    fn sample(&self, draws: &[Draw], logits: &Buffer, readings: &mut Buffer) {
        let jobs =
            self.list(draws.iter().flat_map(|&Draw { row, temperature, top_p, key, to }| {
                words![
                    row,
                    temperature,
                    top_p,
                    Word::Plain(key as u32),
                    Word::Plain((key >> 32) as u32),
                    to
                ]
            }));
        self.launch(
            Kernel::Sample,
            draws.len(),
            1,
            &[logits.handle(), readings.handle()],
            &words![logits.width, logits.stride, jobs],
        );
    }

    fn readout(
        &self,
        jobs: &[ReadoutJob],
        logits: &Buffer,
        output: &Buffer,
        readings: &mut Buffer,
    ) {
        let list = self.list(jobs.iter().flat_map(|job| {
            let (kind, value) = match job.target {
                Target::None => (logits::NO_TARGET, 0),
                Target::Token(id) => (logits::TOKEN, id as usize),
                Target::Drawn(offset) => (logits::DRAWN, offset),
            };
            words![job.row, job.output_row, Word::Plain(kind), value, job.top, job.to]
        }));
        let buffers = [logits.handle(), output.handle(), readings.handle()];
        self.launch(
            Kernel::Readout,
            jobs.len(),
            1,
            &buffers,
            &words![logits.width, logits.stride, list],
        );
    }
}
