//! One request's typestate handles, as a single object.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::task::Context;
use std::time::{Duration, Instant};

use kvferry::bindings::Detached;
use kvferry::limits::MAX_TOKENS;
use kvferry::{Receiving, Sending, State, Streaming, Transceiver};
use pyo3::prelude::*;
use pyo3::types::PyRange;

use crate::arguments::{self, Object, named};
use crate::blocking::SLICE;
use crate::error::Result;
use crate::fork::ProcessLocal;
use crate::notifier::LoopNotifier;
use crate::readiness::{self, Stream};
use crate::receipts::{Receipts, Row};

pub enum Handle {
    Streaming(Streaming),
    Sending(Sending),
    Receiving(Receiving),
}

#[pyclass(frozen, module = "kvferry._native")]
pub struct Request {
    #[pyo3(get)]
    id: u64,
    #[pyo3(get)]
    ticket: String,
    tokens: u32,
    /// No holder of the lock needs the GIL. It is empty only while a stream turns into a send.
    handle: ProcessLocal<RwLock<Option<Handle>>>,
    waited: Arc<AtomicBool>,
    transceiver: Arc<Transceiver>,
}

impl Request {
    pub fn new(
        of: &Arc<Transceiver>,
        id: u64,
        ticket: String,
        tokens: u32,
        handle: Handle,
    ) -> Self {
        let handle = ProcessLocal::new(RwLock::new(Some(handle)));
        Self { id, ticket, tokens, handle, waited: Arc::default(), transceiver: of.clone() }
    }

    fn read(&self) -> RwLockReadGuard<'_, Option<Handle>> {
        self.handle.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Option<Handle>> {
        self.handle.write().unwrap_or_else(PoisonError::into_inner)
    }

    fn current_state(&self) -> State {
        match &*self.read() {
            Some(Handle::Streaming(it)) => it.state(),
            Some(Handle::Sending(it)) => it.state(),
            Some(Handle::Receiving(it)) => it.state(),
            None => State::TransError,
        }
    }

    fn wait_timeout(&self, timeout: Duration) -> State {
        match &*self.read() {
            Some(Handle::Sending(it)) => it.wait_timeout(timeout),
            Some(Handle::Receiving(it)) => it.wait_timeout(timeout),
            _ => unreachable!("only a send or a receive is waited for"),
        }
    }

    fn end_stream(&self, end: impl FnOnce(Streaming) -> Sending) {
        let mut handle = self.write();
        *handle = match handle.take() {
            Some(Handle::Streaming(streaming)) => Some(Handle::Sending(end(streaming))),
            other => other,
        };
    }
}

#[pymethods]
impl Request {
    fn state(&self) -> String {
        self.current_state().to_string()
    }

    pub fn cancel(&self) {
        match &*self.read() {
            Some(Handle::Sending(it)) => it.cancel(),
            Some(Handle::Receiving(it)) => it.cancel(),
            _ => {}
        }
    }

    fn claim(&self, taken: &Receipts) -> bool {
        taken.claim(&self.waited)
    }

    pub fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> Result<()> {
        let (start, bound) = (Instant::now(), arguments::timeout(timeout)?);
        let left = || bound.map_or(SLICE, |bound| bound.saturating_sub(start.elapsed()));
        while py.detach(|| self.wait_timeout(left().min(SLICE))) == State::InProgress
            && !left().is_zero()
        {
            py.check_signals()?;
        }
        Ok(())
    }

    fn watch(&self, notifier: &LoopNotifier, token: u64) -> bool {
        let waker = notifier.waker(token);
        let context = &mut Context::from_waker(&waker);
        match &*self.read() {
            Some(Handle::Sending(it)) => it.poll_state(context).is_pending(),
            Some(Handle::Receiving(it)) => it.poll_state(context).is_pending(),
            _ => false,
        }
    }

    pub fn outcome<'py>(&self, py: Python<'py>, taken: &Receipts) -> Row<'py> {
        let shown = match &*self.read() {
            Some(Handle::Sending(it)) => it.show(),
            Some(Handle::Receiving(it)) => it.show(),
            _ => None,
        };
        let (receipt, is_report) = shown.expect("the request has been waited for");
        let row = Row::new(py, &receipt);
        if is_report {
            taken.keep(&self.transceiver, vec![receipt]);
        }
        row
    }

    fn add_blocks(&self, tables: Object<'_>) -> Result<()> {
        let (pool, mut tables) = (self.transceiver.pool(), arguments::tables(&tables)?);
        arguments::pad(&mut tables, pool.layout(), self.tokens);
        if let Some(Handle::Streaming(it)) = &mut *self.write() {
            it.add_blocks(&pool.share(self.tokens, tables)?)?;
        }
        Ok(())
    }

    fn mark_ready(
        &self,
        layers: Option<Bound<'_, PyRange>>,
        tokens: Object<'_>,
        stream: Option<Stream<'_>>,
    ) -> Result<()> {
        let layers = layers.map_or(Ok(0..u32::MAX), |it| arguments::range("layers", &it))?;
        let (py, tokens) = (tokens.py(), named::<Option<u32>>("tokens", &tokens)?);
        let after = readiness::after(py, stream)?;
        if let Some(Handle::Streaming(it)) = &mut *self.write() {
            it.mark_ready(layers, tokens.unwrap_or(MAX_TOKENS), after);
        }
        Ok(())
    }

    fn finish(
        &self,
        py: Python<'_>,
        aux: Option<Object<'_>>,
        stream: Option<Stream<'_>>,
    ) -> Result<()> {
        let (aux, after) = (arguments::aux(aux)?, readiness::after(py, stream)?);
        self.end_stream(|streaming| streaming.finish(aux, after));
        Ok(())
    }

    fn abort(&self) {
        self.end_stream(Streaming::cancel);
    }
}
