//! One rank's sender and receiver.

#[cfg(any(feature = "internals", all(test, kvferry_loom)))]
mod rigged;

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{JoinHandle, ThreadId};
use std::time::{Duration, Instant};

use super::handle::cancellation;
use super::{Prepared, Report, Wait};
use crate::config::FOREVER;
use crate::driver::Launch;
use crate::error::{ensure, error};
use crate::limits::MAX_TEAM;
use crate::proto::{Call, Collective, Input, RankId};
use crate::shared::SharedState;
use crate::team::{Team, Voter, gather};
use crate::wire::{Member, random_id};
use crate::{AllGather, Config, Metrics, Pool, RequestId, Result, Side, Status, Ticket};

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
    pub(crate) team: Arc<Team>,
    pool: Pool,
    pub(crate) config: Config,
    /// Where the team's rank 0 is reached.
    pub(super) address: Arc<str>,
    /// Absent only where a test plays the driver.
    driver: Option<DriverThread>,
}

struct DriverThread {
    /// The count in the process that has the thread. A forked child does not.
    forks: u32,
    id: ThreadId,
    handle: Mutex<Option<JoinHandle<Result<()>>>>,
}

impl DriverThread {
    fn new(handle: JoinHandle<Result<()>>) -> Self {
        Self {
            forks: crate::socket::forks(),
            id: handle.thread().id(),
            handle: Mutex::new(Some(handle)),
        }
    }

    /// Returns once the thread has ended. Only the first caller gets its result.
    fn join(&self) -> Result<()> {
        // Wakers and the owners of blocks run on the driver's thread, and may shut the rank down.
        if self.id == std::thread::current().id() {
            return Ok(());
        }
        let mut handle = self.handle.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(thread) = handle.take() else { return Ok(()) };
        thread.join().unwrap_or_else(|_| Err(error!(Backend, "the driver's thread panicked")))
    }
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
    /// With [`independent_ranks`](Config::independent_ranks) they use the all-gather only here, and
    /// each has its own outcome.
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
        let member = Member { address: launch.address(), layout: pool.shared_layout() };
        let ours = (random_id()?, config.independent_ranks, member);
        let all = match &mut team {
            Some(team) => gather(team.as_mut(), &ours, config.agreement_timeout)?,
            None => vec![ours],
        };
        let alike = all.iter().all(|(_, independent, _)| *independent == config.independent_ranks);
        ensure!(alike, InvalidInput, "independent_ranks is set on some of the team's ranks only");
        let (rank_id, address) =
            (RankId { instance: all[0].0, rank, size }, all[0].2.address.as_str().into());
        let (shared, driver) =
            launch.spawn(rank_id, all.into_iter().map(|(.., member)| member).collect())?;
        let communicator = team.filter(|_| size > 1 && !config.independent_ranks);
        let voter =
            communicator.map(|it| Voter::start(shared.clone(), it, config.agreement_timeout));
        let voter = voter.transpose().inspect_err(|_| shared.update(SharedState::shut_down))?;
        let team = Arc::new(Team { shared, voter });
        Ok(Self {
            team,
            pool: pool.clone(),
            config,
            address,
            driver: Some(DriverThread::new(driver)),
        })
    }

    /// A random number that the team's ranks share, new at every start. With the
    /// [`address`](Self::address), it is all that [`Ticket::for_instance`] needs.
    pub fn instance(&self) -> u64 {
        self.team.shared.read(|state| state.core().rank_id().instance)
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
        self.team.shared.read(|state| state.core().ticket(self.address.clone(), id))
    }

    /// Reports the sends that have ended. In a voting team, every rank must make the same polls in the
    /// same order, and all get the same ids.
    pub fn check_context_transfer_status(&self, wait: Wait) -> Report {
        self.poll(Side::Ctx, wait)
    }

    /// Reports the receives that have ended, on the same terms.
    pub fn check_gen_transfer_status(&self, wait: Wait) -> Report {
        self.poll(Side::Gen, wait)
    }

    fn poll(&self, side: Side, wait: Wait) -> Report {
        let call = self.run(wait.collective(side), wait.until(side, &self.config));
        let (ended, released) = self.team.shared.update(|state| state.end_poll(call));
        Report::new(ended, released)
    }

    /// Begins a poll or a prepare, and blocks until it is over.
    fn run(&self, collective: Collective, expires: Instant) -> Call {
        let call = self.team.shared.update(|state| state.begin(collective, expires));
        self.team.run_call(&call, expires);
        call
    }

    /// For generation-first scheduling: says which of these unsubmitted requests gen has asked
    /// for or given up, waiting up to `bound` for the first. In a voting team it is a poll too.
    pub fn prepare_context_requests(&self, ids: &[RequestId], bound: Duration) -> Result<Prepared> {
        let call = self.run(Collective::Prepare(ids.into()), Instant::now() + bound.min(FOREVER));
        self.team.shared.update(|state| state.end_prepare(call)).map(Prepared::new)
    }

    /// Cancels an open request by its id, and says whether there was one. Its blocks come back
    /// through its handle. In a voting team, one rank's cancel fails it on all.
    pub fn cancel_request(&self, side: Side, id: RequestId) -> bool {
        self.team.shared.update(|state| {
            let open = state.core().attempt(side, id);
            open.map(|attempt| state.step(cancellation(attempt))).is_some()
        })
    }

    /// On gen: tells ctx that this team will not receive the ticket, which frees ctx's blocks. One
    /// rank's word is enough, but no rank of its team may then submit the receive.
    ///
    /// Repeating it is harmless. It never ends a receive: while this rank has one of the ticket
    /// open, the decline waits.
    pub fn decline(&self, ticket: Ticket) {
        let id = ticket.id();
        self.decline_as(ticket, id);
    }

    /// As [`decline`](Self::decline), on behalf of the receive that would have had
    /// [this id](crate::ReceiveRequest::with_id). A send with
    /// [receivers](crate::SendRequest::with_receivers) counts each id once.
    pub fn decline_as(&self, ticket: Ticket, id: RequestId) {
        self.team.shared.step(Input::Decline(ticket, id));
    }

    /// On ctx: says that this id's tickets will get no send, which fails their receives. Every
    /// rank of a team must call it. It does nothing to a send that is open.
    pub fn reject(&self, id: RequestId) {
        self.team.shared.step(Input::Reject(id));
    }

    /// What each open request waits for, and which back end each link uses and why.
    pub fn status(&self) -> Status {
        self.team.shared.read(SharedState::status)
    }

    /// Counters and gauges.
    pub fn metrics(&self) -> Metrics {
        Metrics { usage: self.pool.usage(), ..self.team.shared.read(SharedState::metrics) }
    }

    /// Fails every open request, waits until no copy or peer touches the pool, and unregisters it.
    ///
    /// It takes at most twice the drain timeout. It also waits for a call of the team's all-gather
    /// that is under way and cannot be [interrupted](AllGather::interrupter). An error says that
    /// something may still touch the pool, whose memory is then never freed. Later calls do nothing.
    pub fn shutdown(&self) -> Result<()> {
        let Some(driver) = self.driver.as_ref().filter(|_| !self.is_inherited()) else {
            return Ok(());
        };
        // This runs the caller's code, which may call here again. So no lock is held yet.
        self.team.shared.update(SharedState::shut_down);
        self.team.leave();
        driver.join()
    }

    fn is_inherited(&self) -> bool {
        self.driver.as_ref().is_some_and(|driver| driver.forks != crate::socket::forks())
    }

    /// Fails in a forked child, where no driver would ever end a request.
    pub(crate) fn check_process(&self) -> Result<()> {
        ensure!(!self.is_inherited(), InvalidInput, "the transceiver was started before a fork");
        Ok(())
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
