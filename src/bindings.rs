//! For this repository's Python package. It may change in any release.
//!
//! Python has no ownership to give blocks back through, and an exception may strike between any two
//! steps. So its requests are *detached*: they outlive their handles, and their blocks go back to the
//! pool in the step that reports them. A report that is lost on its way can be handed back, and a
//! poll can be waited for in slices, so that signals are answered without a thread for each.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::config::FOREVER;
use crate::proto::{Call, Collective, Input};
pub use crate::shared::Receipt;
use crate::team::Team;
use crate::{
    Error, Hold, Prepared, ReceiveRequest, Receiving, RequestId, Result, SendRequest, Sending,
    Side, Streaming, Ticket, Transceiver, Wait,
};

/// Detaches a send. Its handle's `wait` must then not be called, nor may the handle be awaited.
pub fn detach_send(mut request: SendRequest) -> SendRequest {
    request.options.detached = true;
    request
}

/// As [`detach_send`].
pub fn detach_receive(mut request: ReceiveRequest) -> ReceiveRequest {
    request.options.detached = true;
    request
}

/// Says that a receive of this ticket is about to be submitted. After a pause, both sides' threads
/// take as long to wake as Python takes to get that far, so they start now.
pub fn expect_receive(transceiver: &Transceiver, ticket: &str) {
    if let Ok(ticket) = transceiver.check_process().and_then(|()| ticket.parse::<Ticket>()) {
        transceiver.team.shared.expect_receive(ticket.address);
    }
}

/// Refuses the id of a detached request that has not been reported, as a submission would.
pub fn check_id(transceiver: &Transceiver, side: Side, id: RequestId) -> Result<()> {
    transceiver.team.shared.read(|state| state.endpoint().check_id(side, id))
}

/// The handle of a detached request.
pub trait Detached {
    /// The final state, if there is one; any number of times. Also whether this call was the
    /// request's one report, which is so unless it has been reported or is in quarantine.
    fn show(&self) -> Option<(Receipt, bool)>;
}

macro_rules! detached {
    ($($handle:ident)*) => {$(
        impl Detached for $handle {
            fn show(&self) -> Option<(Receipt, bool)> {
                self.handle.team.shared.update(|state| state.show(self.handle.attempt))
            }
        }
    )*};
}
detached!(Sending Receiving Streaming);

/// Has the next poll repeat reports that never reached the caller.
pub fn report_again(transceiver: &Transceiver, receipts: Vec<Receipt>) {
    let shared = &transceiver.team.shared;
    shared.update(|state| receipts.into_iter().for_each(|receipt| state.report_again(receipt)));
}

/// A hold that goes on when this is dropped.
pub struct DetachedHold(Hold, Arc<Team>);

impl DetachedHold {
    /// `hold` must be `transceiver`'s.
    pub fn new(transceiver: &Transceiver, mut hold: Hold) -> Self {
        hold.shared = None;
        Self(hold, transceiver.team.clone())
    }

    /// As [`Hold::release`], any number of times.
    pub fn release(&self) {
        self.1.shared.step(Input::EndHold(self.0.attempt));
    }

    /// As [`Hold::error`].
    pub fn error(&self) -> Option<&Error> {
        self.0.error()
    }
}

/// A poll or a prepare that has begun. In a voting team the background thread runs its rounds, to
/// their end even if this is dropped; the next poll then reports what this one would have.
pub struct PendingCall {
    team: Arc<Team>,
    call: Call,
    expires: Instant,
}

impl PendingCall {
    /// Begins a poll.
    pub fn poll(transceiver: &Transceiver, side: Side, wait: Wait) -> Self {
        Self::begin(transceiver, wait.collective(side), wait.until(side, &transceiver.config))
    }

    /// Begins a [`Transceiver::prepare_context_requests`].
    pub fn prepare(transceiver: &Transceiver, ids: &[RequestId], bound: Duration) -> Self {
        Self::begin(
            transceiver,
            Collective::Prepare(ids.into()),
            Instant::now() + bound.min(FOREVER),
        )
    }

    fn begin(transceiver: &Transceiver, collective: Collective, expires: Instant) -> Self {
        let team = transceiver.team.clone();
        let call = team.shared.update(|state| state.begin(collective, expires));
        team.vote_in_background();
        Self { team, call, expires }
    }

    /// Blocks for at most `slice`, and says whether the call is over.
    pub fn wait(&self, slice: Duration) -> bool {
        self.team.shared.wait_for_call(&self.call, self.expires, Instant::now() + slice)
    }

    /// The report of a poll that is over.
    pub fn into_receipts(self) -> Vec<Receipt> {
        self.team.shared.update(|state| state.end_poll(self.call.clone())).0
    }

    /// The answer to a prepare that is over.
    pub fn into_prepared(self) -> Result<Prepared> {
        self.team.shared.update(|state| state.end_prepare(self.call.clone())).map(Prepared::new)
    }
}

impl Drop for PendingCall {
    fn drop(&mut self) {
        if self.call.number.is_some() {
            self.team.shared.update(|state| state.leave(self.call.clone()));
        }
    }
}
