//! The transceiver's calls, one for one.

use std::sync::{Arc, RwLock};

use kvferry::{ReceiveRequest, SendRequest, Side, Ticket, Wait};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arguments::{self, Object, Stream, named};
use crate::blocking::interruptibly;
use crate::error::Result;
use crate::observe;
use crate::pool::Pool;
use crate::request::{Handle, Request};
use crate::team::{Communicator, Gatherer};

fn side(sends: bool) -> Side {
    if sends { Side::Ctx } else { Side::Gen }
}

#[pyclass(frozen, module = "kvferry._native")]
pub struct Transceiver {
    inner: Arc<kvferry::Transceiver>,
    in_team: bool,
}

/// What every submission has: its token count, block tables, timeout and stream.
type Terms<'py> = (Object<'py>, Object<'py>, Option<f64>, Stream);

#[pymethods]
impl Transceiver {
    #[new]
    fn new(pool: &Pool, config: Object<'_>, team: Option<&Communicator>) -> Result<Self> {
        let (py, pool, config) = (config.py(), pool.0.clone(), arguments::config(&config)?);
        let gatherer = team.map(Communicator::take).transpose()?;
        let inner = interruptibly(py, move || match gatherer {
            None => kvferry::Transceiver::new(&pool, config),
            Some(Gatherer::Tcp(it)) => kvferry::Transceiver::in_team(&pool, config, it),
            Some(Gatherer::Relayed(it)) => kvferry::Transceiver::in_team(&pool, config, it),
        })?;
        Ok(Self { inner: Arc::new(inner), in_team: team.is_some() })
    }

    fn address(&self) -> &str {
        self.inner.address()
    }

    fn ticket(&self, id: Object<'_>) -> Result<String> {
        Ok(self.inner.ticket(named("id", &id)?).to_string())
    }

    #[staticmethod]
    fn id_of(ticket: &str) -> Result<u64> {
        Ok(ticket.parse::<Ticket>()?.id())
    }

    fn send(
        &self,
        id: Object<'_>,
        terms: Terms<'_>,
        aux: Option<Object<'_>>,
        streamed: bool,
    ) -> Result<Request> {
        let (py, id, (tokens, tables, timeout, stream)) = (id.py(), named("id", &id)?, terms);
        let tables = arguments::tables(&tables)?;
        let blocks = self.inner.pool().share(named("tokens", &tokens)?, tables.clone())?;
        let mut request = SendRequest::new(id, blocks);
        if let Some(aux) = arguments::aux(aux)? {
            request = request.with_aux(aux);
        }
        if let Some(timeout) = arguments::timeout(timeout)? {
            request = request.with_timeout(timeout);
        }
        if let Some(readiness) = arguments::readiness(py, stream)? {
            request = request.after(readiness);
        }
        let (ticket, handle) = if streamed {
            let streaming = self.inner.respond_and_stream(request)?;
            (streaming.ticket().to_string(), Handle::Streaming(streaming))
        } else {
            let sending = self.inner.respond_and_send_async(request)?;
            (sending.ticket().to_string(), Handle::Sending(sending))
        };
        Ok(Request { id, ticket, tables, handle: RwLock::new(handle) })
    }

    fn receive(&self, py: Python<'_>, ticket: String, terms: Terms<'_>) -> Result<Request> {
        let (tokens, tables, timeout, stream) = terms;
        let tables = arguments::tables(&tables)?;
        let lease = self.inner.pool().claim(named("tokens", &tokens)?, tables.clone())?;
        let mut request = ReceiveRequest::new(ticket.parse()?, lease);
        if let Some(timeout) = arguments::timeout(timeout)? {
            request = request.with_timeout(timeout);
        }
        if let Some(readiness) = arguments::readiness(py, stream)? {
            request = request.after(readiness);
        }
        let receiving = self.inner.request_and_receive_async(request)?;
        let (id, handle) = (receiving.id(), RwLock::new(Handle::Receiving(receiving)));
        Ok(Request { id, ticket, tables, handle })
    }

    fn poll(&self, sends: bool, at_least: Object<'_>, timeout: Option<f64>) -> Result<Vec<u64>> {
        let (py, at_least) = (at_least.py(), named::<Option<usize>>("at_least", &at_least)?);
        let wait = at_least.map_or(Wait::ALL, Wait::at_least);
        let wait = arguments::timeout(timeout)?.map_or(wait, |bound| wait.within(bound));
        let inner = self.inner.clone();
        let poll = move || match side(sends) {
            Side::Ctx => inner.check_context_transfer_status(wait),
            Side::Gen => inner.check_gen_transfer_status(wait),
        };
        let may_block = self.in_team || at_least != Some(0);
        let report = if may_block { interruptibly(py, move || Ok(poll()))? } else { poll() };
        Ok(report.completed.into_iter().chain(report.failed.into_iter().map(|it| it.0)).collect())
    }

    fn prepare(&self, ids: Object<'_>, timeout: f64) -> Result<(Vec<u64>, Vec<u64>)> {
        let (py, ids) = (ids.py(), named::<Vec<u64>>("ids", &ids)?);
        let (inner, bound) = (self.inner.clone(), arguments::duration("timeout", timeout)?);
        let prepared = interruptibly(py, move || inner.prepare_context_requests(&ids, bound))?;
        Ok((prepared.asked, prepared.withdrawn))
    }

    fn cancel(&self, sends: bool, id: Object<'_>) -> Result<bool> {
        Ok(self.inner.cancel_request(side(sends), named("id", &id)?))
    }

    fn decline(&self, ticket: &str) -> Result<()> {
        self.inner.decline(ticket.parse()?);
        Ok(())
    }

    fn reject(&self, id: Object<'_>) -> Result<()> {
        self.inner.reject(named("id", &id)?);
        Ok(())
    }

    fn quarantined(&self) -> Vec<(u32, u32)> {
        self.inner.status().quarantined
    }

    fn status<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        observe::status(py, self.inner.status())
    }

    fn metrics<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        observe::metrics(py, self.inner.metrics())
    }

    fn shutdown(&self, py: Python<'_>) -> Result<()> {
        let inner = self.inner.clone();
        interruptibly(py, move || inner.shutdown())
    }
}
