//! Reports on their way from the core to the caller, which an exception may cut short.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use kvferry::bindings::{Receipt, report_again};
use kvferry::{Side, Transceiver};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::blocking::lock;
use crate::error::ErrorParts;

type AuxParts<'py> = (Vec<u32>, Vec<u32>, Bound<'py, PyBytes>);

/// A final state in built-in types, from which `_outcomes.py` builds the package's. Building them
/// here would run Python code under a Rust frame, which a daemon thread cannot survive at exit.
#[derive(IntoPyObject)]
pub struct Row<'py>(u64, f64, Option<Failure>, Option<AuxParts<'py>>, Vec<ShipmentParts>);

/// The error, and whether the blocks are in quarantine.
type Failure = (ErrorParts, bool);
type ShipmentParts = (u32, &'static str, u64);

impl<'py> Row<'py> {
    pub fn new(py: Python<'py>, Receipt { reported, shipments, duration }: &Receipt) -> Self {
        let error = reported.result.as_ref().err();
        let failure = error.map(|error| (ErrorParts::new(error), reported.quarantined));
        let aux = (reported.side == Side::Gen && error.is_none()).then(|| {
            let aux = reported.result.clone().ok().flatten().unwrap_or_default();
            (aux.first_tokens.clone(), aux.draft_tokens.clone(), PyBytes::new(py, &aux.opaque))
        });
        let shipments = shipments.iter().map(|it| (it.rank, it.backend.name(), it.bytes));
        Self(reported.id, duration.as_secs_f64(), failure, aux, shipments.collect())
    }
}

#[derive(Default)]
struct Taken {
    reports: Option<(Arc<Transceiver>, Vec<Receipt>)>,
    /// The flag by which this call has used up a handle's one wait.
    waited: Option<Arc<AtomicBool>>,
}

/// What one call has taken from the core. The caller makes it before the call, so it can undo the
/// call even if the return value never arrives.
#[pyclass(frozen, module = "kvferry._native")]
#[derive(Default)]
pub struct Receipts(Mutex<Taken>);

impl Receipts {
    pub fn keep(&self, from: &Arc<Transceiver>, receipts: Vec<Receipt>) {
        lock(&self.0).reports = Some((from.clone(), receipts));
    }

    /// Uses up a handle's one wait, unless another call has.
    pub fn claim(&self, waited: &Arc<AtomicBool>) -> bool {
        let first = !waited.swap(true, Ordering::AcqRel);
        lock(&self.0).waited = first.then(|| waited.clone());
        first
    }
}

#[pymethods]
impl Receipts {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn hand_back(&self) {
        let Taken { reports, waited } = std::mem::take(&mut *lock(&self.0));
        if let Some((transceiver, receipts)) = reports {
            report_again(&transceiver, receipts);
        }
        if let Some(waited) = waited {
            waited.store(false, Ordering::Release);
        }
    }
}
