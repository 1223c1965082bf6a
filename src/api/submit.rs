//! Submitting sends and receives.

use std::sync::Arc;
use std::time::Duration;

use super::handle::RequestHandle;
use super::request::RequestOptions;
use super::streaming::check_aux;
use super::{
    Failed, ReceiveRequest, Received, Receiving, SendRequest, Sending, Streaming, Transceiver,
};
use crate::error::ensure;
use crate::limits::MAX_RECEIVERS;
use crate::pool::BlockSet;
use crate::proto::{Attempt, Direction, Input, Part, Submission};
use crate::shared::{NewRequest, RequestSpan, SharedState};
use crate::{Filled, Lease, RequestId, Result, Ticket};

fn check_send(request: &SendRequest) -> Result<()> {
    let receivers = request.receivers.unwrap_or(1);
    ensure!(
        (1..=MAX_RECEIVERS).contains(&receivers),
        InvalidInput,
        "{receivers} receivers: a send has 1 to {MAX_RECEIVERS}"
    );
    check_aux(request.aux.as_ref())
}

/// A request of either side, on its way to the core.
struct Opening {
    id: RequestId,
    set: Arc<BlockSet>,
    direction: Direction,
    options: RequestOptions,
    /// The result of the checks that are particular to its side.
    checked: Result<()>,
}

impl Transceiver {
    /// Offers a request's blocks to whichever gen team asks with its ticket.
    ///
    /// # Errors
    /// A refusal hands the blocks back: [`DuplicateId`](crate::Cause::DuplicateId),
    /// [`Busy`](crate::Cause::Busy), [`InvalidInput`](crate::Cause::InvalidInput) for another
    /// pool's blocks, too much aux data or too many receivers,
    /// [`RankLate`](crate::Cause::RankLate) for an id that the
    /// team has given up, or the cause for which the transceiver has stopped. Later failures come
    /// through the handle. A refusal does not wait for the request's readiness event.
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
        let checked = check_send(&request);
        let aux = request.aux.take().map(Arc::new);
        let ready = |attempt| Some(Input::Ready { attempt, part: Part::ALL, aux });
        let (handle, ticket) = self.open_send(request, checked, ready)?;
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
        let checked = check_send(&request);
        let aux = request.aux.take();
        let writer = request.writable.then(|| request.set.clone());
        let (handle, ticket) = self.open_send(request, checked, |_| None)?;
        let marks = self.pool().layout().buffers().iter().map(|buffer| (buffer.layer, 0)).collect();
        Ok(Streaming { handle, ticket, aux, writer, marks })
    }

    fn open_send(
        &self,
        SendRequest { id, set, receivers, options, .. }: SendRequest,
        checked: Result<()>,
        first: impl FnOnce(Attempt) -> Option<Input>,
    ) -> Result<(RequestHandle, Ticket), Failed<Filled>> {
        let restarts_deadline = options.ask_timeout.is_some();
        let direction = Direction::Send { tokens: set.tokens, receivers, restarts_deadline };
        // Issued before the submission, which a decline that was waiting ends at once.
        let issue = |state: &SharedState| state.core().ticket(self.address.clone(), id);
        self.open(
            Opening { id, set, direction, options, checked },
            issue,
            first,
            BlockSet::into_filled,
        )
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
        let ReceiveRequest { id, ticket, lease: Lease(set), prefix, options } = request;
        let want = Arc::new(set.pool.layout().want(set.tokens, &set.tables));
        let direction = Direction::Receive { ticket, want, prefix };
        let opening = Opening { id, set, direction, options, checked: Ok(()) };
        let (handle, ()) = self.open(opening, |_| (), |it| Some(Input::Writable(it)), Lease)?;
        Ok(Receiving { handle })
    }

    /// Receives a ticket's request, and returns with its final state.
    ///
    /// An id that is already open is refused, and that request is left alone. On every path the
    /// request has left the session table, and no poll reports it. In a voting team, every rank must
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

    /// Runs `before` and the submission under one lock. `first` gives the input that follows the
    /// request's readiness event, and `hand_back` types the blocks of a refusal.
    fn open<T, B>(
        &self,
        Opening { id, set, direction, options, checked }: Opening,
        before: impl FnOnce(&SharedState) -> T,
        first: impl FnOnce(Attempt) -> Option<Input>,
        hand_back: fn(Arc<BlockSet>) -> B,
    ) -> Result<(RequestHandle, T), Failed<B>> {
        let checked = checked.and(self.check_process()).and_then(|()| set.check_pool(self.pool()));
        let RequestOptions { readiness, timeout, ask_timeout, detached } = options;
        let submission =
            Submission { id, tables: set.tables.clone(), awaits: readiness.is_some(), direction };
        let side = submission.side();
        // Made and dropped outside the lock, because both call the subscriber.
        let span =
            RequestSpan::new(tracing::info_span!("kv_transfer", ?side, id, tokens = set.tokens));
        let request = NewRequest {
            submission,
            set,
            readiness,
            timeout,
            ask_timeout,
            detached,
            span: span.clone(),
        };
        let opened = self.team.shared.update(|state| {
            let seen = before(state);
            let submitted = match checked {
                Ok(()) => state.submit(request, first),
                Err(error) => Err((error, Some(request.set))),
            };
            submitted
                .map(|attempt| (attempt, seen))
                .inspect_err(|(error, _)| state.count_refusal(side, error.cause()))
        });
        match opened {
            Ok((attempt, seen)) => Ok((RequestHandle::new(self.team.clone(), id, attempt), seen)),
            Err((error, set)) => {
                Err(Failed { id, error, blocks: set.map(hand_back), duration: Duration::ZERO })
            }
        }
    }
}
