//! The transceiver's calls, one for one.

use std::sync::Arc;
use std::time::Duration;

use kvferry::bindings::{self, DetachedHold, PendingCall};
use kvferry::{Error, ReceiveRequest, SendRequest, Side, Ticket, Wait};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arguments::{self, Object, named};
use crate::blocking::{SLICE, interruptibly};
use crate::error::Result;
use crate::hold::Hold;
use crate::observe;
use crate::pool::Pool;
use crate::readiness::{self, Stream};
use crate::receipts::{Receipts, Row};
use crate::request::{Handle, Request};
use crate::team::{Communicator, Gatherer};

fn side(sends: bool) -> Side {
    if sends { Side::Ctx } else { Side::Gen }
}

/// Blocks until a poll or a prepare is over. One that is over at once keeps the GIL.
fn wait_for(py: Python<'_>, call: &PendingCall) -> PyResult<()> {
    if !call.wait(Duration::ZERO) {
        while !py.detach(|| call.wait(SLICE)) {
            py.check_signals()?;
        }
    }
    Ok(())
}

#[pyclass(frozen, module = "kvferry._native")]
pub struct Transceiver {
    inner: Arc<kvferry::Transceiver>,
    on_device: bool,
}

/// What every submission has: its token count, block tables, timeout and stream.
type Terms<'py> = (Object<'py>, Object<'py>, Option<f64>, Option<Stream<'py>>);

impl Transceiver {
    /// A request that is submitted twice is a duplicate, though its blocks are refused first.
    fn refusal(&self, side: Side, id: u64, by_pool: Error) -> Error {
        bindings::check_id(&self.inner, side, id).err().unwrap_or(by_pool)
    }
}

#[pymethods]
impl Transceiver {
    #[new]
    fn new(pool: &Pool, config: Object<'_>, team: Option<&Communicator>) -> Result<Self> {
        let (py, on_device) = (config.py(), pool.device().is_some());
        let (pool, config) = (pool.0.clone(), arguments::config(&config)?);
        let gatherer = team.map(Communicator::take).transpose()?;
        let inner = interruptibly(py, move || match gatherer {
            None => kvferry::Transceiver::new(&pool, config),
            Some(Gatherer::Tcp(it)) => kvferry::Transceiver::in_team(&pool, config, it),
            Some(Gatherer::Relayed(it)) => kvferry::Transceiver::in_team(&pool, config, it),
        })?;
        Ok(Self { inner: Arc::new(inner), on_device })
    }

    fn address(&self) -> &str {
        self.inner.address()
    }

    fn instance(&self) -> u64 {
        self.inner.instance()
    }

    fn ticket(&self, id: Object<'_>) -> Result<String> {
        Ok(self.inner.ticket(named("id", &id)?).to_string())
    }

    fn send(
        &self,
        id: Object<'_>,
        terms: Terms<'_>,
        aux: Option<Object<'_>>,
        receivers: Object<'_>,
        ask_timeout: Option<f64>,
        streamed: bool,
    ) -> Result<Request> {
        let (py, id, (tokens, tables, timeout, stream)) = (id.py(), named("id", &id)?, terms);
        let (mut tables, tokens) = (arguments::tables(&tables)?, named("tokens", &tokens)?);
        let pool = self.inner.pool();
        if streamed {
            arguments::pad(&mut tables, pool.layout(), tokens);
        }
        let blocks = pool.share(tokens, tables).map_err(|why| self.refusal(Side::Ctx, id, why))?;
        let mut request = bindings::detach_send(SendRequest::new(id, blocks));
        if let Some(aux) = arguments::aux(aux)? {
            request = request.with_aux(aux);
        }
        if let Some(count) = named("receivers", &receivers)? {
            request = request.with_receivers(count);
        }
        if let Some(seconds) = ask_timeout {
            request = request.with_ask_timeout(arguments::duration("ask_timeout", seconds)?);
        }
        if let Some(timeout) = arguments::timeout(timeout)? {
            request = request.with_timeout(timeout);
        }
        if let Some(readiness) = readiness::after(py, stream)? {
            request = request.after(readiness);
        }
        let (ticket, handle) = if streamed {
            let streaming = self.inner.respond_and_stream(request)?;
            (streaming.ticket().to_string(), Handle::Streaming(streaming))
        } else {
            let sending = self.inner.respond_and_send_async(request)?;
            (sending.ticket().to_string(), Handle::Sending(sending))
        };
        Ok(Request::new(&self.inner, id, ticket, tokens, handle))
    }

    /// A host's copy takes far longer than a wake-up. The submission refuses a bad ticket.
    fn expect_receive(&self, ticket: Object<'_>) {
        if self.on_device
            && let Ok(ticket) = ticket.extract()
        {
            bindings::expect_receive(&self.inner, ticket);
        }
    }

    fn receive(
        &self,
        text: String,
        terms: Terms<'_>,
        id: Object<'_>,
        prefix: bool,
    ) -> Result<Request> {
        let (py, ticket) = (id.py(), text.parse::<Ticket>()?);
        let id = named::<Option<u64>>("id", &id)?.unwrap_or(ticket.id());
        let (tokens, tables, timeout, stream) = terms;
        let (tables, tokens) = (arguments::tables(&tables)?, named("tokens", &tokens)?);
        let lease = self.inner.pool().claim(tokens, tables);
        let lease = lease.map_err(|why| self.refusal(Side::Gen, id, why))?;
        let mut request = bindings::detach_receive(ReceiveRequest::new(ticket, lease).with_id(id));
        if prefix {
            request = request.prefix();
        }
        if let Some(timeout) = arguments::timeout(timeout)? {
            request = request.with_timeout(timeout);
        }
        if let Some(readiness) = readiness::after(py, stream)? {
            request = request.after(readiness);
        }
        let handle = Handle::Receiving(self.inner.request_and_receive_async(request)?);
        Ok(Request::new(&self.inner, id, text, tokens, handle))
    }

    /// It is one call so that no exception can come between the submission and the wait.
    fn receive_and_wait<'py>(
        &self,
        ticket: String,
        terms: Terms<'py>,
        id: Object<'py>,
        prefix: bool,
        taken: &Receipts,
    ) -> Result<Row<'py>> {
        let (py, request) = (id.py(), self.receive(ticket, terms, id, prefix)?);
        request.wait(py, None).inspect_err(|_| request.cancel())?;
        Ok(request.outcome(py, taken))
    }

    fn poll<'py>(
        &self,
        sends: bool,
        at_least: Object<'py>,
        timeout: Option<f64>,
        taken: &Receipts,
    ) -> Result<Vec<Row<'py>>> {
        let (py, at_least) = (at_least.py(), named::<Option<usize>>("at_least", &at_least)?);
        let wait = at_least.map_or(Wait::ALL, Wait::at_least);
        let wait = arguments::timeout(timeout)?.map_or(wait, |bound| wait.within(bound));
        let call = PendingCall::poll(&self.inner, side(sends), wait);
        wait_for(py, &call)?;
        let mut receipts = call.into_receipts();
        receipts.sort_by_key(|receipt| receipt.reported.id);
        let rows = receipts.iter().map(|receipt| Row::new(py, receipt)).collect();
        taken.keep(&self.inner, receipts);
        Ok(rows)
    }

    fn prepare(&self, ids: Object<'_>, timeout: f64) -> Result<(Vec<u64>, Vec<u64>)> {
        let (py, ids) = (ids.py(), named::<Vec<u64>>("ids", &ids)?);
        let call =
            PendingCall::prepare(&self.inner, &ids, arguments::duration("timeout", timeout)?);
        wait_for(py, &call)?;
        let prepared = call.into_prepared()?;
        Ok((prepared.asked, prepared.withdrawn))
    }

    fn hold(&self, ticket: &str, id: Object<'_>) -> Result<Hold> {
        let hold = match named("id", &id)? {
            Some(id) => self.inner.hold_as(ticket.parse()?, id)?,
            None => self.inner.hold(ticket.parse()?)?,
        };
        Ok(Hold(DetachedHold::new(&self.inner, hold)))
    }

    fn cancel(&self, sends: bool, id: Object<'_>) -> Result<bool> {
        Ok(self.inner.cancel_request(side(sends), named("id", &id)?))
    }

    fn decline(&self, ticket: &str, id: Object<'_>) -> Result<()> {
        match named("id", &id)? {
            Some(id) => self.inner.decline_as(ticket.parse()?, id),
            None => self.inner.decline(ticket.parse()?),
        }
        Ok(())
    }

    fn reject(&self, id: Object<'_>) -> Result<()> {
        self.inner.reject(named("id", &id)?);
        Ok(())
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
