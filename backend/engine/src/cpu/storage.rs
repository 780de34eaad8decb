//! Borrows the bytes of burn's CPU tensors, from their first cache line on.

use burn_backend::{Bytes, Element, Shape};
use burn_flex::{FlexTensor, Layout};
use bytemuck::Pod;

use super::Cpu;
use crate::kernels::Buffer;

const LINE: usize = 64;

/// A flat tensor of zeros. The system backs its pages only as they are written.
pub fn zeros<E: Element>(length: usize) -> FlexTensor {
    // `FlexTensor::zeros` copies its bytes to align them, which would touch every page.
    let words = vec![0u32; (length + LINE).next_multiple_of(2) * size_of::<E>() / size_of::<u32>()];
    let layout = Layout::contiguous(Shape::new([size_of_val(&words[..]) / size_of::<E>()]));
    FlexTensor::new(Bytes::from_elems(words), layout, E::dtype())
}

pub fn values<E: Element + Pod>(tensor: &FlexTensor) -> &[E] {
    let all = tensor.storage::<E>();
    &all[all.as_ptr().align_offset(LINE)..][..all.len() - LINE]
}

pub fn values_mut<E: Element + Pod>(tensor: &mut FlexTensor) -> &mut [E] {
    let all = tensor.try_storage_mut::<E>().expect("the engine never shares a tensor");
    let (start, length) = (all.as_ptr().align_offset(LINE), all.len() - LINE);
    &mut all[start..][..length]
}

/// Asks Linux for huge pages, which spare a stream of weights most of its TLB misses.
pub fn prefer_huge_pages<E>(_values: &mut [E]) {
    #[cfg(target_os = "linux")]
    {
        let skip = _values.as_ptr().addr() % 4096;
        let start = _values.as_mut_ptr().wrapping_byte_sub(skip);
        // SAFETY: the advice covers mapped pages and changes none of their contents.
        unsafe { libc::madvise(start.cast(), size_of_val(_values) + skip, libc::MADV_HUGEPAGE) };
    }
}

impl Buffer<Cpu> {
    pub(super) fn new(capacity: usize, width: usize) -> Self {
        // Room for the widest panel, and one more line so that rows fall into different cache sets.
        let stride = width.next_multiple_of(32) + LINE / size_of::<f32>();
        Self { tensor: zeros::<f32>(capacity * stride), capacity, width, stride }
    }

    pub(super) fn all(&self) -> &[f32] {
        values(&self.tensor)
    }

    pub(super) fn all_mut(&mut self) -> &mut [f32] {
        values_mut(&mut self.tensor)
    }

    pub(super) fn row(&self, index: usize) -> &[f32] {
        &self.all()[index * self.stride..][..self.width]
    }

    pub(super) fn row_mut(&mut self, index: usize) -> &mut [f32] {
        let (stride, width) = (self.stride, self.width);
        &mut self.all_mut()[index * stride..][..width]
    }
}
