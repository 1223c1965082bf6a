//! The native half of the `kvferry` Python package. `kvferry/_native.pyi` describes it.
//!
//! No thread that Rust starts ever enters the interpreter, which may be exiting. Such threads
//! reach Python through queues (`notifier`, `logging`, `team`), and PyO3 defers the references that
//! they drop.

mod arguments;
mod array;
mod blocking;
mod dlpack;
mod error;
mod fork;
mod hold;
mod logging;
mod notifier;
mod observe;
mod pool;
mod readiness;
mod receipts;
mod request;
mod shared_memory;
mod team;
mod transceiver;

use kvferry::Ticket;
use pyo3::prelude::*;

use crate::arguments::{Object, named};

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
fn ticket(address: &str, instance: Object<'_>, id: Object<'_>) -> error::Result<String> {
    let ticket = Ticket::for_instance(address, named("instance", &instance)?, named("id", &id)?);
    // A bad address is refused here, where it was given, and not later on gen.
    Ok(ticket.to_string().parse::<Ticket>()?.to_string())
}

#[pyfunction]
fn any_of(tickets: Vec<String>) -> error::Result<String> {
    let tickets = tickets.iter().map(|text| text.parse()).collect::<Result<Vec<_>, _>>()?;
    Ok(Ticket::any_of(tickets)?.to_string())
}

#[pyfunction]
fn causes() -> Vec<&'static str> {
    kvferry::Cause::ALL.iter().map(|cause| cause.name()).collect()
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        any_of, causes,
        fork::note_fork,
        hold::Hold,
        leak,
        logging::LogQueue,
        notifier::LoopNotifier,
        pool::Pool,
        probe,
        readiness::ManualStream,
        receipts::Receipts,
        request::Request,
        shared_memory::SharedMemory,
        team::{Communicator, Relay, Rendezvous},
        ticket,
        transceiver::Transceiver,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
