//! Host memory for an engine's tensors, which peers on the same host can map.

use std::sync::Arc;

use kvferry::{Memory, Region};
use pyo3::prelude::*;

use crate::arguments::{Object, named};
use crate::error::Result;

#[pyclass(frozen, weakref, module = "kvferry._native")]
pub struct SharedMemory(pub Arc<Region>);

#[pymethods]
impl SharedMemory {
    #[new]
    fn new(py: Python<'_>, size: Object<'_>) -> Result<Self> {
        let size = named("size", &size)?;
        Ok(Self(Arc::new(py.detach(|| Region::allocate(Memory::Host, size))?)))
    }

    pub fn address(&self) -> u64 {
        self.0.address() as u64
    }
}

impl SharedMemory {
    pub fn contains(&self, memory: Memory, start: u64, end: u64) -> bool {
        memory == Memory::Host && self.address() <= start && end <= self.address() + self.0.bytes()
    }
}
