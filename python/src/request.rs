//! One request's typestate handles, as a single object.

use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::task::Context;
use std::time::{Duration, Instant};

use kvferry::{Aux, Failed, Receiving, Sending, Shipment, State, Streaming};
use pyo3::prelude::*;
use pyo3::types::PyRange;

use crate::arguments::{self, Object, Stream, named};
use crate::bell::Bell;
use crate::blocking::SLICE;
use crate::error::{Result, exception};

pub enum Handle {
    Streaming(Streaming),
    Sending(Sending),
    Receiving(Receiving),
    /// The final state, after its outcome has been taken.
    Taken(State),
}

impl Handle {
    fn state(&self) -> State {
        match self {
            Self::Streaming(it) => it.state(),
            Self::Sending(it) => it.state(),
            Self::Receiving(it) => it.state(),
            Self::Taken(state) => *state,
        }
    }

    fn take(&mut self) -> Self {
        let state = self.state();
        std::mem::replace(self, Self::Taken(state))
    }

    fn end_stream(&mut self, end: impl FnOnce(Streaming) -> Sending) {
        *self = match self.take() {
            Self::Streaming(streaming) => Self::Sending(end(streaming)),
            other => other,
        };
    }
}

/// The blocks of each group, by position.
pub type Tables = Vec<Vec<Option<u32>>>;

#[derive(IntoPyObject)]
enum Outcome<'py> {
    /// The aux fields, and each shipment's rank, back end and bytes.
    Completed((Vec<u32>, Vec<u32>, Vec<u8>), Vec<(u32, &'static str, u64)>),
    /// The exception, and the blocks if they are in quarantine.
    Failed(Object<'py>, Option<Tables>),
}

fn completed<'py>(aux: Aux, shipments: &[Shipment]) -> Outcome<'py> {
    let shipments = shipments.iter().map(|it| (it.rank, it.backend.name(), it.bytes));
    Outcome::Completed((aux.first_tokens, aux.draft_tokens, aux.opaque), shipments.collect())
}

/// No holder of the lock needs the GIL, and none writes while another can block on reading.
#[pyclass(frozen, module = "kvferry._native")]
pub struct Request {
    #[pyo3(get)]
    pub id: u64,
    #[pyo3(get)]
    pub ticket: String,
    pub tables: Tables,
    pub handle: RwLock<Handle>,
}

impl Request {
    fn read(&self) -> RwLockReadGuard<'_, Handle> {
        self.handle.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Handle> {
        self.handle.write().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_timeout(&self, timeout: Duration) -> State {
        match &*self.read() {
            Handle::Sending(it) => it.wait_timeout(timeout),
            Handle::Receiving(it) => it.wait_timeout(timeout),
            other => other.state(),
        }
    }

    fn failed<'py, B>(&self, py: Python<'py>, failed: Failed<B>) -> PyResult<Outcome<'py>> {
        let quarantined = failed.is_quarantined().then(|| self.tables.clone());
        Ok(Outcome::Failed(exception(py, failed.error())?, quarantined))
    }
}

#[pymethods]
impl Request {
    fn state(&self) -> String {
        self.read().state().to_string()
    }

    fn cancel(&self) {
        match &*self.read() {
            Handle::Sending(it) => it.cancel(),
            Handle::Receiving(it) => it.cancel(),
            Handle::Streaming(_) | Handle::Taken(_) => {}
        }
    }

    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> Result<()> {
        let (start, bound) = (Instant::now(), arguments::timeout(timeout)?);
        let left = || bound.map_or(SLICE, |bound| bound.saturating_sub(start.elapsed()));
        while py.detach(|| self.wait_timeout(left().min(SLICE))) == State::InProgress
            && !left().is_zero()
        {
            py.check_signals()?;
        }
        Ok(())
    }

    fn watch(&self, bell: &Bell, token: u64) -> bool {
        let waker = bell.waker(token);
        let context = &mut Context::from_waker(&waker);
        match &*self.read() {
            Handle::Sending(it) => it.poll_state(context).is_pending(),
            Handle::Receiving(it) => it.poll_state(context).is_pending(),
            Handle::Streaming(_) | Handle::Taken(_) => false,
        }
    }

    fn take<'py>(&self, py: Python<'py>) -> PyResult<Option<Outcome<'py>>> {
        if self.read().state() == State::InProgress {
            return Ok(None);
        }
        let ended = {
            let mut handle = self.write();
            handle.end_stream(Streaming::cancel);
            handle.take()
        };
        let outcome = match ended {
            Handle::Sending(it) => match it.wait() {
                Ok(sent) => completed(Aux::default(), sent.shipments()),
                Err(failed) => self.failed(py, failed)?,
            },
            Handle::Receiving(it) => match it.wait() {
                Ok(received) => completed(received.aux().clone(), received.shipments()),
                Err(failed) => self.failed(py, failed)?,
            },
            Handle::Streaming(_) | Handle::Taken(_) => return Ok(None),
        };
        Ok(Some(outcome))
    }

    fn mark_ready(
        &self,
        layers: Option<Bound<'_, PyRange>>,
        tokens: Object<'_>,
        stream: Stream,
    ) -> Result<()> {
        let layers = layers.map_or(Ok(0..u32::MAX), |it| arguments::range("layers", &it))?;
        let (py, tokens) = (tokens.py(), named::<Option<u32>>("tokens", &tokens)?);
        let after = arguments::readiness(py, stream)?;
        if let Handle::Streaming(it) = &mut *self.write() {
            it.mark_ready(layers, tokens.unwrap_or(kvferry::limits::MAX_TOKENS), after);
        }
        Ok(())
    }

    fn finish(&self, py: Python<'_>, aux: Option<Object<'_>>, stream: Stream) -> Result<()> {
        let (aux, after) = (arguments::aux(aux)?, arguments::readiness(py, stream)?);
        self.write().end_stream(|streaming| streaming.finish(aux, after));
        Ok(())
    }

    fn abort(&self) {
        self.write().end_stream(Streaming::cancel);
    }
}
