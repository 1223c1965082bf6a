//! A link's use of staging memory, and of the spare memory that only live peers get (R48).

use std::time::{Duration, Instant};

use crate::backend::staging::{Arena, Staged};
use crate::proto::Side;

/// A link gets no more spare memory once it holds this much staging.
const SPARE_PER_LINK: u64 = 1 << 20;

/// A peer counts as alive for this long after bytes came from it.
const ALIVE_FOR: Duration = Duration::from_millis(100);

/// Whether the peer has been asked for a sign of life since its last one.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ping {
    NotNeeded,
    Due,
    Sent,
}

pub struct Stager {
    side: Side,
    held: u64,
    /// The size of the chunk that found no memory.
    wanted: Option<u64>,
    heard_at: Instant,
    ping: Ping,
}

impl Stager {
    pub fn new(side: Side) -> Self {
        Self { side, held: 0, wanted: None, heard_at: Instant::now(), ping: Ping::NotNeeded }
    }

    pub fn take(&mut self, arena: &Arena, bytes: u64, now: Instant) -> Option<Staged> {
        let staged = arena.take(bytes, now).or_else(|| self.take_spare(arena, bytes, now));
        match staged {
            Some(_) => self.held += bytes,
            None => self.wanted = Some(bytes),
        }
        staged
    }

    fn take_spare(&mut self, arena: &Arena, bytes: u64, now: Instant) -> Option<Staged> {
        if self.held >= SPARE_PER_LINK || !arena.is_stalled(now) {
            return None;
        }
        // Early, so that a live peer's answer comes before its last sign of life runs out.
        if self.ping == Ping::NotNeeded && !self.is_alive(now + ALIVE_FOR / 2) {
            self.ping = Ping::Due;
        }
        self.is_alive(now).then(|| arena.take_spare(bytes, now))?
    }

    /// Gen stages only a chunk that has just arrived, which is a sign of life itself.
    fn is_alive(&self, at: Instant) -> bool {
        self.side == Side::Gen || at < self.heard_at + ALIVE_FOR
    }

    /// Whether another try would be in vain.
    pub fn must_wait(&self, arena: &Arena, now: Instant) -> bool {
        let may_ask = self.is_alive(now) || self.ping == Ping::NotNeeded;
        let may_spare = || self.held < SPARE_PER_LINK && may_ask && arena.is_stalled(now);
        self.wanted.is_some_and(|bytes| !arena.may_have(bytes) && !may_spare())
    }

    pub fn is_starved(&self) -> bool {
        self.wanted.is_some()
    }

    pub fn stop_waiting(&mut self) {
        self.wanted = None;
    }

    pub fn freed(&mut self, bytes: u64) {
        self.held -= bytes;
    }

    pub fn heard(&mut self, now: Instant) {
        (self.heard_at, self.ping) = (now, Ping::NotNeeded);
    }

    /// Whether to ping the peer now.
    pub fn take_ping(&mut self) -> bool {
        let due = self.ping == Ping::Due;
        if due {
            self.ping = Ping::Sent;
        }
        due
    }
}
