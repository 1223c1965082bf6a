//! Heartbeats, and the end of links whose time is up.
//!
//! Time is counted in ticks that this rank was there for, so a pause of its own is never taken for
//! a peer's silence.

use std::time::Instant;

use super::Links;
use crate::Result;
use crate::error::{ensure, error};
use crate::wire::Frame;

const TICKS_PER_TIMEOUT: u32 = 4;

/// How many peer timeouts a link's whole set-up may take. Starting a back end can be slow.
const SETUP_TIMEOUTS: u32 = 6;

impl Links {
    pub fn next_tick(&self) -> Option<Instant> {
        let lingering =
            self.closing.values().map(|it| it.until).filter(|&until| until > Instant::now());
        lingering.chain([self.next_tick]).min()
    }

    pub fn tick(&mut self, now: Instant) {
        if now < self.next_tick {
            return;
        }
        self.next_tick = now + self.host.config.peer_timeout / TICKS_PER_TIMEOUT;
        self.ticks += 1;
        // Accepting may have failed for want of descriptors.
        self.may_accept = true;
        self.forget_failed_remotes();
        self.for_each(|links, id| links.check(id).map(|()| false));
        if let Some((count, last)) = self.turned_away.take() {
            tracing::warn!(count, %last, "connections ended before they were set up");
        }
    }

    fn check(&mut self, id: u64) -> Result<()> {
        let (now, timeout) = (self.ticks, self.host.config.peer_timeout);
        let Some(peer) = self.peers.get_mut(&id) else { return Ok(()) };
        let within =
            |since: u64, timeouts: u32| now - since <= (timeouts * TICKS_PER_TIMEOUT).into();
        let allowed = if peer.setup.is_authenticated() { SETUP_TIMEOUTS } else { 1 };
        ensure!(
            peer.setup.link().is_some() || within(peer.opened, allowed),
            PeerLost,
            "the link was not set up within {:?}",
            timeout * allowed
        );
        if peer.connection.paused() {
            peer.heard = now;
        }
        ensure!(within(peer.heard, 1), PeerLost, "the peer was silent for {timeout:?}");
        // Heartbeats say nothing of a carrier that has a path of its own.
        ensure!(
            self.mover.age_strays(id) <= TICKS_PER_TIMEOUT,
            PeerLost,
            "a failed request's chunk did not end within {timeout:?}"
        );
        if peer.retired.is_some_and(|since| now - since > 1) && !self.mover.has_flows(id) {
            return Err(error!(ShutDown, "the link is no longer needed"));
        }
        // Even a rank that hears its peer must speak: the peer's own ping may be far behind chunks.
        if peer.setup.is_authenticated() && peer.connection.flushed() {
            peer.connection.queue(&Frame::Ping)?;
        }
        Ok(())
    }
}
