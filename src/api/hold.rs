//! Keeping a send alive while its request waits in gen's queue.

use std::fmt;
use std::sync::{Arc, OnceLock};

use crate::proto::{Attempt, Input};
use crate::shared::Shared;
use crate::{Error, RequestId, Result, Ticket, Transceiver};

/// Keeps a ticket's send from reaching its deadline. It needs no blocks. Dropping it releases it.
///
/// It also ends when this rank receives or declines the ticket, when its link to ctx is lost, and
/// after either side's [`max_hold_time`](crate::Config::max_hold_time). Once a send's last hold has
/// ended, the send has one more transfer timeout.
///
/// ```
#[doc = include_str!("two_ranks.txt")]
/// let sending = ctx.respond_and_send_async(SendRequest::new(7, ctx.pool().allocate(100)?))?;
/// let hold = decode.hold(sending.ticket().clone())?; // as the request joins the queue
///
/// // Minutes later, when there are blocks:
/// let request = ReceiveRequest::new(sending.ticket().clone(), decode.pool().allocate(100)?);
/// decode.request_and_receive_sync(request)?;
/// assert!(hold.error().is_none());
/// # Ok::<(), kvferry::Error>(())
/// ```
#[must_use = "dropping a hold releases it"]
pub struct Hold {
    /// Absent once the hold no longer ends with this handle.
    pub(crate) shared: Option<Arc<Shared>>,
    pub(crate) attempt: Attempt,
    pub(crate) error: Arc<OnceLock<Error>>,
}

impl Hold {
    /// Lets go. Ctx keeps the send for one more transfer timeout; [`decline`](Transceiver::decline)
    /// ends it at once.
    pub fn release(self) {}

    /// Why the hold has ended, unless it lasts or this rank ended it.
    pub fn error(&self) -> Option<&Error> {
        self.error.get()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.shared.iter().for_each(|shared| shared.step(Input::EndHold(self.attempt)));
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hold").field("error", &self.error()).finish_non_exhaustive()
    }
}

impl Transceiver {
    /// On gen: keeps a ticket's send alive until this rank is ready to receive it. The send need
    /// not have begun. One rank's hold serves its team, and any receive of the ticket ends it.
    ///
    /// # Errors
    /// [`Busy`](crate::Cause::Busy) beyond [`max_holds`](crate::Config::max_holds),
    /// [`InvalidInput`](crate::Cause::InvalidInput) for a ticket of several teams, or the cause for
    /// which the transceiver has stopped. Later failures show in [`Hold::error`].
    pub fn hold(&self, ticket: Ticket) -> Result<Hold> {
        self.start_hold(ticket, None)
    }

    /// As [`hold`](Self::hold), for one of several receives of a ticket: only the receive or
    /// decline [with this id](crate::ReceiveRequest::with_id) ends it.
    pub fn hold_as(&self, ticket: Ticket, id: RequestId) -> Result<Hold> {
        self.start_hold(ticket, Some(id))
    }

    fn start_hold(&self, ticket: Ticket, id: Option<RequestId>) -> Result<Hold> {
        self.check_process()?;
        let (attempt, error) = self.team.shared.update(|state| state.hold(ticket, id))?;
        Ok(Hold { shared: Some(self.team.shared.clone()), attempt, error })
    }
}
