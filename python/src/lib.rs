//! The native half of the `kvferry` Python package. `kvferry/_native.pyi` describes it.
//!
//! No thread that Rust starts ever enters the interpreter, which may be exiting. Such threads
//! reach Python through queues (`bell`, `logging`, `team`), and PyO3 defers the references that
//! they drop.

mod arguments;
mod array;
mod bell;
mod blocking;
mod dlpack;
mod error;
mod logging;
mod observe;
mod pool;
mod request;
mod team;
mod transceiver;

use pyo3::prelude::*;

/// Keeps an object until the process ends.
#[pyfunction]
fn leak(object: Py<PyAny>) {
    std::mem::forget(object);
}

#[pyfunction]
fn probe(py: Python<'_>, backend: &str) -> error::Result<String> {
    Ok(py.detach(|| kvferry::probe(backend.parse()?))?)
}

#[pyfunction]
fn causes() -> Vec<&'static str> {
    kvferry::Cause::ALL.iter().map(|cause| cause.name()).collect()
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        bell::Bell,
        causes, leak,
        logging::LogQueue,
        pool::Pool,
        probe,
        request::Request,
        team::{Communicator, Relay, Rendezvous},
        transceiver::Transceiver,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
