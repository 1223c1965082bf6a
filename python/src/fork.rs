//! A forked child has its parent's locks, but not the threads that would release them.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::atomic::{AtomicU32, Ordering};

use pyo3::prelude::*;

/// How many forks lie between this process and the one that loaded the package.
static DEPTH: AtomicU32 = AtomicU32::new(0);

#[pyfunction]
pub fn note_fork() {
    DEPTH.fetch_add(1, Ordering::Relaxed);
}

/// A value whose destructor runs only in the process that made it.
pub struct ProcessLocal<T>(ManuallyDrop<T>, u32);

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self(ManuallyDrop::new(value), DEPTH.load(Ordering::Relaxed))
    }
}

impl<T> Deref for ProcessLocal<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.1 == DEPTH.load(Ordering::Relaxed) {
            // SAFETY: the value is dropped only here, and never used afterwards.
            unsafe { ManuallyDrop::drop(&mut self.0) }
        }
    }
}
