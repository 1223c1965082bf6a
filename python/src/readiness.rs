//! The work that a request must follow.

use std::sync::Mutex;

use kvferry::{Readiness, Trigger};
use pyo3::prelude::*;

use crate::blocking::lock;
use crate::error::Result;

#[derive(FromPyObject)]
pub enum Stream<'py> {
    /// A GPU's ordinal, and the handle of one of its streams.
    Cuda(u32, usize),
    Manual(Bound<'py, ManualStream>),
}

/// An event that fires once the work now queued on the stream has finished.
pub fn after(py: Python<'_>, stream: Option<Stream<'_>>) -> Result<Option<Readiness>> {
    Ok(match stream {
        None => None,
        Some(Stream::Cuda(device, raw)) => {
            // SAFETY: the package takes the handle from a stream object of that GPU, which it holds
            // during the call, or from a caller who vouches for it.
            Some(py.detach(|| unsafe { Readiness::after_cuda_stream(device, raw) })?)
        }
        Some(Stream::Manual(stream)) => {
            let (readiness, trigger) = Readiness::manual();
            lock(&stream.get().0).push(trigger);
            Some(readiness)
        }
    })
}

/// For tests without a GPU: a stream whose work lasts until `finish` is called.
#[pyclass(frozen, module = "kvferry._native")]
#[derive(Default)]
pub struct ManualStream(Mutex<Vec<Trigger>>);

#[pymethods]
impl ManualStream {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn finish(&self) {
        lock(&self.0).drain(..).for_each(Trigger::fire);
    }
}
