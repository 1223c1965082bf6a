//! Closed links, whose sockets stay until both ends have let go of the pool.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::backend::tcp::Connection;
use crate::proto::link::LinkId;

/// How long a closed connection waits for the peer's end, so that its last frames are not reset.
const LINGER: Duration = Duration::from_secs(1);

struct ClosedLink {
    connection: Connection,
    /// The peer may have the pool mapped, and only the end of its stream says otherwise.
    pins_pool: bool,
    until: Instant,
    finished: bool,
    peer_gone: bool,
}

#[derive(Default)]
pub struct Lingering(BTreeMap<LinkId, ClosedLink>);

impl Lingering {
    pub fn add(&mut self, id: LinkId, connection: Connection, pins_pool: bool) {
        let until = Instant::now() + LINGER;
        self.0.insert(
            id,
            ClosedLink { connection, pins_pool, until, finished: false, peer_gone: false },
        );
    }

    pub fn connection(&self, id: LinkId) -> Option<&Connection> {
        self.0.get(&id).map(|closed| &closed.connection)
    }

    pub fn read(&mut self) -> bool {
        let mut busy = false;
        for closed in self.0.values_mut().filter(|closed| !closed.peer_gone) {
            let drained = closed.connection.drain();
            closed.peer_gone = drained.is_err();
            busy |= drained.unwrap_or(true);
        }
        busy
    }

    pub fn write(&self) -> bool {
        let open = self.0.values().filter(|closed| !closed.peer_gone);
        open.fold(false, |busy, closed| closed.connection.write().unwrap_or(false) | busy)
    }

    /// Ends this side's stream of each link that the mover has finished with, and drops those that
    /// are over. So gen ends its stream only after it has unmapped ctx's pool.
    pub fn reap(&mut self, mover_has: impl Fn(LinkId) -> bool) {
        self.0.retain(|&id, closed| {
            if mover_has(id) {
                return true;
            }
            if closed.connection.flushed() && !std::mem::replace(&mut closed.finished, true) {
                closed.connection.finish();
            }
            !closed.peer_gone && (closed.pins_pool || Instant::now() < closed.until)
        });
    }

    pub fn next_expiry(&self) -> Option<Instant> {
        self.0.values().map(|closed| closed.until).filter(|&until| until > Instant::now()).min()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn pins_pool(&self) -> bool {
        self.0.values().any(|closed| closed.pins_pool && !closed.peer_gone)
    }
}
