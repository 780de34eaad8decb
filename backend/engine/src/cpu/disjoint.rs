//! Shared writing of one slice.

/// A slice that several threads write, each in parts that no other touches.
pub struct Disjoint<'a, T> {
    start: *mut T,
    length: usize,
    borrow: std::marker::PhantomData<&'a mut [T]>,
}

// SAFETY: `part` makes its callers keep out of each other's way.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), length: values.len(), borrow: std::marker::PhantomData }
    }

    /// # Safety
    /// No other live part may overlap this one.
    #[inline(always)]
    #[expect(clippy::mut_from_ref)]
    pub unsafe fn part(&self, start: usize, length: usize) -> &mut [T] {
        assert!(start + length <= self.length);
        // SAFETY: in bounds as asserted, and unshared by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), length) }
    }
}
