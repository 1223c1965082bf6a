//! A hold on a ticket, which outlives its handle.

use kvferry::bindings::DetachedHold;
use pyo3::prelude::*;

use crate::error::ErrorParts;

#[pyclass(frozen, module = "kvferry._native")]
pub struct Hold(pub DetachedHold);

#[pymethods]
impl Hold {
    fn release(&self) {
        self.0.release();
    }

    fn error(&self) -> Option<ErrorParts> {
        self.0.error().map(ErrorParts::new)
    }
}
