//! One rank's sender and receiver.

#[cfg(any(feature = "internals", all(test, kvferry_loom)))]
mod rigged;

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::handle::{RequestHandle, cancellation};
use super::streaming::check_aux;
use super::{
    Failed, Prepared, ReceiveRequest, Received, Receiving, Report, SendRequest, Sending, Streaming,
    Wait,
};
use crate::config::FOREVER;
use crate::driver::Launch;
use crate::error::{ensure, error};
use crate::limits::MAX_TEAM;
use crate::pool::BlockSet;
use crate::proto::{Attempt, Input, Interest, Part, RankId, Submission};
use crate::shared::State;
use crate::team::{Team, gather};
use crate::wire::{Member, random_id};
use crate::{
    AllGather, Config, Error, Filled, Lease, Metrics, Pool, RequestId, Result, Side, Status, Ticket,
};

/// Sends and receives one pool's blocks, on a thread of its own. Share it freely between threads.
///
/// Submitting never waits for the network. Dropping it shuts it down.
///
/// ```
/// use kvferry::{Config, Element, Geometry, Memory, Paging, Pool, Shard, Transceiver};
///
/// let model = Geometry::attention(2, 4, 64, Element::Bf16);
/// let pool = Pool::new(model.layout(Shard::WHOLE, Paging::new(64, 16))?, Memory::Host)?;
/// let rank = Transceiver::new(&pool, Config::default())?;
/// assert!(rank.address().starts_with("127.0.0.1:"));
/// rank.shutdown()?;
/// # Ok::<(), kvferry::Error>(())
/// ```
pub struct Transceiver {
    team: Arc<Team>,
    pool: Pool,
    config: Config,
    /// Where the team's rank 0 is reached.
    address: Arc<str>,
    driver: Mutex<Option<JoinHandle<Result<()>>>>,
}

impl Transceiver {
    /// Starts a rank that holds its requests whole.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::Cause::InvalidInput) for a setting that is out of range or an
    /// address that cannot be listened on, and [`Backend`](crate::Cause::Backend) if the operating
    /// system fails.
    pub fn new(pool: &Pool, config: Config) -> Result<Self> {
        Self::start(pool, config, None)
    }

    /// Starts one of several ranks that each hold a shard of the same requests. Every rank of the
    /// team must call this at about the same time.
    ///
    /// A request then completes on all of them or on none. They vote while they poll or wait.
    ///
    /// # Errors
    /// Those of [`new`](Self::new), and [`RankLost`](crate::Cause::RankLost) if the first
    /// all-gather fails.
    pub fn in_team(pool: &Pool, config: Config, team: impl AllGather + 'static) -> Result<Self> {
        Self::start(pool, config, Some(Box::new(team)))
    }

    fn start(pool: &Pool, config: Config, mut team: Option<Box<dyn AllGather>>) -> Result<Self> {
        config.validate()?;
        let (rank, size) = team.as_ref().map_or((0, 1), |team| (team.rank(), team.size()));
        ensure!(
            rank < size && size <= MAX_TEAM,
            InvalidInput,
            "no rank {rank} of {size} (at most {MAX_TEAM})"
        );
        let launch = Launch::bind(pool, &config)?;
        let ours =
            (random_id()?, Member { address: launch.address(), layout: pool.shared_layout() });
        let all = match &mut team {
            Some(team) => gather(team.as_mut(), &ours, config.agreement_timeout)?,
            None => vec![ours],
        };
        let (rank_id, address) =
            (RankId { instance: all[0].0, rank, size }, all[0].1.address.as_str().into());
        let (shared, driver) =
            launch.spawn(rank_id, all.into_iter().map(|(_, member)| member).collect())?;
        let team = Arc::new(Team::new(shared, team, config.agreement_timeout));
        Ok(Self { team, pool: pool.clone(), config, address, driver: Mutex::new(Some(driver)) })
    }

    /// The `host:port` at which gen finds this rank's team.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The pool that it serves.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// A ticket for a request that may not have been submitted yet, so that gen can ask first.
    pub fn ticket(&self, id: RequestId) -> Ticket {
        self.team.shared().read(|state| state.core().ticket(self.address.clone(), id))
    }

    /// Offers a request's blocks to whichever gen team asks with its ticket.
    ///
    /// # Errors
    /// A refusal hands the blocks back: [`DuplicateId`](crate::Cause::DuplicateId),
    /// [`Busy`](crate::Cause::Busy), [`InvalidInput`](crate::Cause::InvalidInput) for another
    /// pool's blocks or too much aux data, [`RankLate`](crate::Cause::RankLate) for an id that the
    /// team has given up, or the cause for which the transceiver has stopped. Later failures come
    /// through the handle.
    ///
    /// ```
    #[doc = include_str!("two_ranks.txt")]
    /// let sending = ctx.respond_and_send_async(SendRequest::new(7, ctx.pool().allocate(100)?))?;
    /// let ticket = sending.ticket().to_string(); // for the router
    ///
    /// // No gen asks here, so take the blocks back.
    /// sending.cancel();
    /// let failed = sending.wait().unwrap_err();
    /// assert_eq!(failed.error().cause(), Cause::Cancelled);
    /// assert_eq!(failed.into_blocks().unwrap().tokens(), 100);
    /// # Ok::<(), kvferry::Error>(())
    /// ```
    pub fn respond_and_send_async(
        &self,
        mut request: SendRequest,
    ) -> Result<Sending, Failed<Filled>> {
        let (aux, readiness) = (request.aux.take(), request.readiness.take());
        let checked = check_aux(aux.as_ref());
        let (handle, ticket) = self.open_send(request, checked, |state, attempt| {
            let ready = Input::Ready { attempt, part: Part::ALL, aux: aux.map(Arc::new) };
            state.step_after(attempt, readiness, ready);
        })?;
        Ok(Sending { handle, ticket })
    }

    /// Opens a send whose layers or tokens are marked ready as prefill produces them.
    ///
    /// # Errors
    /// It refuses as [`respond_and_send_async`](Self::respond_and_send_async) does.
    pub fn respond_and_stream(
        &self,
        mut request: SendRequest,
    ) -> Result<Streaming, Failed<Filled>> {
        let (aux, readiness) = (request.aux.take(), request.readiness.take());
        let writer = request.writable.then(|| request.set.clone());
        let (handle, ticket) = self.open_send(request, check_aux(aux.as_ref()), |_, _| {})?;
        let marks = self.pool.layout().buffers().iter().map(|buffer| (buffer.layer, 0)).collect();
        let mut streaming = Streaming { handle, ticket, aux, writer, marks };
        streaming.mark_ready(0..0, 0, readiness);
        Ok(streaming)
    }

    fn open_send(
        &self,
        SendRequest { id, set, timeout, .. }: SendRequest,
        checked: Result<()>,
        then: impl FnOnce(&mut State, Attempt),
    ) -> Result<(RequestHandle, Ticket), Failed<Filled>> {
        let submission = Submission::Send { id, tokens: set.tokens, tables: set.tables.clone() };
        // Issued first, because a decline that was waiting ends the send within its submission.
        let opened = self.team.shared().update(|state| {
            let ticket = state.core().ticket(self.address.clone(), id);
            let handle = self.open(state, submission, set, timeout, checked)?;
            then(state, handle.attempt);
            Ok((handle, ticket))
        });
        opened.map_err(|(error, set): (_, Option<_>)| Failed {
            id,
            error,
            blocks: set.map(BlockSet::into_filled),
        })
    }

    /// Starts receiving a ticket's request.
    ///
    /// # Errors
    /// It refuses as [`respond_and_send_async`](Self::respond_and_send_async) does.
    ///
    /// ```
    #[doc = include_str!("two_ranks.txt")]
    /// let request = ReceiveRequest::new(ctx.ticket(7), decode.pool().allocate(100)?);
    /// let receiving = decode.request_and_receive_async(request)?;
    /// let sending = ctx.respond_and_send_async(SendRequest::new(7, ctx.pool().allocate(100)?))?;
    ///
    /// assert_eq!(decode.check_gen_transfer_status(Wait::ALL).completed, [7]);
    /// assert_eq!(receiving.wait()?.blocks().tokens(), 100);
    /// # Ok::<(), kvferry::Error>(())
    /// ```
    pub fn request_and_receive_async(
        &self,
        request: ReceiveRequest,
    ) -> Result<Receiving, Failed<Lease>> {
        let ReceiveRequest { ticket, lease: Lease(set), readiness, timeout } = request;
        let want = Arc::new(set.pool.layout().want(set.tokens, &set.tables));
        let id = ticket.id();
        let submission = Submission::Receive { ticket, want, tables: set.tables.clone() };
        let opened = self.team.shared().update(|state| {
            let handle = self.open(state, submission, set, timeout, Ok(()))?;
            state.step_after(handle.attempt, readiness, Input::Writable(handle.attempt));
            Ok(Receiving { handle })
        });
        opened.map_err(|(error, set): (_, Option<_>)| Failed { id, error, blocks: set.map(Lease) })
    }

    /// Receives a ticket's request, and returns with its final state.
    ///
    /// An id that is already open is refused, and that request is left alone. On every path the
    /// request has left the session table, and no poll reports it. In a team, every rank must
    /// call this, and all get the same outcome.
    ///
    /// # Errors
    /// A refusal or a failed transfer, with any [`Cause`](crate::Cause), and with the lease.
    pub fn request_and_receive_sync(
        &self,
        request: ReceiveRequest,
    ) -> Result<Received, Failed<Lease>> {
        self.request_and_receive_async(request)?.wait()
    }

    fn open(
        &self,
        state: &mut State,
        submission: Submission,
        set: Arc<BlockSet>,
        timeout: Option<Duration>,
        checked: Result<()>,
    ) -> Result<RequestHandle, (Error, Option<Arc<BlockSet>>)> {
        let (side, id) = submission.key();
        let foreign = || error!(InvalidInput, "the blocks belong to another pool");
        let submitted = match checked
            .and_then(|()| set.pool.is(&self.pool).then_some(()).ok_or_else(foreign))
        {
            Ok(()) => state.submit(submission, set, timeout),
            Err(error) => Err((error, Some(set))),
        };
        let attempt =
            submitted.inspect_err(|(error, _)| state.count_refusal(side, error.cause()))?;
        Ok(RequestHandle::new(self.team.clone(), id, attempt))
    }

    /// Reports the sends that have ended. In a team, every rank must make the same polls in the
    /// same order, and all get the same ids.
    pub fn check_context_transfer_status(&self, wait: Wait) -> Report {
        self.poll(Side::Ctx, wait)
    }

    /// Reports the receives that have ended, on the same terms.
    pub fn check_gen_transfer_status(&self, wait: Wait) -> Report {
        self.poll(Side::Gen, wait)
    }

    fn poll(&self, side: Side, wait: Wait) -> Report {
        Report::new(self.team.poll(side, wait.at_least, wait.until(side, &self.config)))
    }

    /// For generation-first scheduling: says which of these unsubmitted requests gen has asked
    /// for or given up, waiting up to `bound` for the first. In a team it is a poll too.
    pub fn prepare_context_requests(&self, ids: &[RequestId], bound: Duration) -> Result<Prepared> {
        let heard = self.team.prepare(ids, Instant::now() + bound.min(FOREVER))?;
        let with = |wanted| heard.iter().filter(|it| it.1 == wanted).map(|it| it.0).collect();
        Ok(Prepared { asked: with(Interest::Asked), withdrawn: with(Interest::Withdrawn) })
    }

    /// Cancels an open request by its id, and says whether there was one. Its blocks come back
    /// through its handle. In a team, one rank's cancel fails it on all.
    pub fn cancel_request(&self, side: Side, id: RequestId) -> bool {
        self.team.shared().update(|state| {
            let open = state.core().attempt(side, id);
            open.map(|attempt| state.step(cancellation(attempt))).is_some()
        })
    }

    /// On gen: tells ctx that this ticket will never be received, which frees its blocks. One
    /// rank's word is enough, but no rank of its team may then receive the ticket.
    pub fn decline(&self, ticket: Ticket) {
        self.team.shared().step(Input::Decline(ticket));
    }

    /// On ctx: says that this id's tickets will get no send, which fails their receives. Every
    /// rank of a team must call it. It does nothing to a send that is open.
    pub fn reject(&self, id: RequestId) {
        self.team.shared().step(Input::Reject(id));
    }

    /// What each open request waits for, and which back end each link uses and why.
    pub fn status(&self) -> Status {
        self.team.shared().read(State::status)
    }

    /// Counters and gauges.
    pub fn metrics(&self) -> Metrics {
        Metrics { usage: self.pool.usage(), ..self.team.shared().read(State::metrics) }
    }

    /// Fails every open request, waits until no copy or peer touches the pool, and unregisters it.
    ///
    /// It takes at most twice the drain timeout. An error says that something may still touch the
    /// pool, whose memory is then never freed. Later calls do nothing.
    pub fn shutdown(&self) -> Result<()> {
        let mut driver = self.driver.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(thread) = driver.take() else { return Ok(()) };
        self.team.shared().update(State::shut_down);
        self.team.leave();
        // A task's waker runs on the driver's thread, and may drop the last owner of this.
        if thread.thread().id() == std::thread::current().id() {
            return Ok(());
        }
        thread.join().unwrap_or_else(|_| Err(error!(Backend, "the driver's thread panicked")))
    }
}

impl Drop for Transceiver {
    fn drop(&mut self) {
        if let Err(error) = self.shutdown() {
            tracing::warn!(%error, "shutdown left the pool in use");
        }
    }
}

impl fmt::Debug for Transceiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transceiver").field("address", &self.address).finish_non_exhaustive()
    }
}
