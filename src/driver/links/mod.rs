//! The table of connections: their frames, heartbeats and ends.

mod accept;
mod dial;
mod resolve;
mod setup;
mod tick;

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Registry, Token};

use self::dial::{Dial, Remote};
use self::resolve::Resolver;
use self::setup::{Ends, Heard, Setup};
use super::backends::Backends;
use super::mover::Mover;
use super::{FIRST_LINK, LISTENER};
use crate::backend::Copier;
use crate::backend::tcp::Connection;
use crate::error::error;
use crate::proto::{Input, RankId};
use crate::shared::DriverEvent;
use crate::wire::{Frame, Member};
use crate::{Cause, Config, Error, Origin, Result};

/// How long a closed connection waits for the peer's end, so that its last frames are not reset.
const LINGER: Duration = Duration::from_secs(1);

/// This rank, as its links need to know it.
pub struct Host {
    pub rank_id: RankId,
    pub members: Arc<Vec<Member>>,
    pub config: Config,
    pub backends: Backends,
}

struct Peer {
    connection: Connection,
    address: SocketAddr,
    setup: Setup,
    /// Present while this is one of a ctx team's links.
    dial: Option<Dial>,
    /// The tick in which its team was given up. A tick later, it closes as soon as it is idle.
    retired: Option<u64>,
    /// The ticks in which it was opened and last heard from.
    opened: u64,
    heard: u64,
}

/// A closed link, whose socket stays until both ends have let go of the pool.
struct Closing {
    connection: Connection,
    /// The peer may have the pool mapped, and then only the end of its stream says otherwise.
    exported: bool,
    until: Instant,
    finished: bool,
    peer_gone: bool,
}

pub struct Links {
    pub mover: Mover,
    /// For the shared state, in order.
    pub reports: Vec<DriverEvent>,
    peers: BTreeMap<u64, Peer>,
    closing: BTreeMap<u64, Closing>,
    remotes: HashMap<Arc<str>, Remote>,
    host: Host,
    resolver: Resolver<Dial>,
    listener: Option<TcpListener>,
    may_accept: bool,
    registry: Registry,
    next_id: u64,
    next_tick: Instant,
    ticks: u64,
    /// How many callers this tick has lost before their set-up, and the last one's error. Anybody
    /// can cause these, so they share one line of the log.
    turned_away: Option<(u64, Error)>,
}

impl Links {
    pub fn new(
        host: Host,
        listener: TcpListener,
        registry: Registry,
        copier: Box<dyn Copier>,
        waker: Waker,
    ) -> Self {
        Self {
            mover: Mover::new(copier),
            reports: Vec::new(),
            peers: BTreeMap::new(),
            closing: BTreeMap::new(),
            remotes: HashMap::new(),
            host,
            resolver: Resolver::new(waker),
            listener: Some(listener),
            may_accept: true,
            registry,
            next_id: FIRST_LINK,
            next_tick: Instant::now(),
            ticks: 0,
            turned_away: None,
        }
    }

    fn fresh_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id - 1
    }

    fn add(
        &mut self,
        mut socket: TcpStream,
        address: SocketAddr,
        setup: Setup,
    ) -> std::io::Result<u64> {
        let (id, now) = (self.fresh_id(), self.ticks);
        socket.set_nodelay(true)?;
        self.registry.register(
            &mut socket,
            Token(id as usize),
            Interest::READABLE | Interest::WRITABLE,
        )?;
        let connection = Connection::new(socket);
        let peer =
            Peer { connection, address, setup, dial: None, retired: None, opened: now, heard: now };
        self.peers.insert(id, peer);
        Ok(id)
    }

    pub fn notice(&mut self, event: &mio::event::Event) {
        self.may_accept |= event.token() == LISTENER;
        let id = event.token().0 as u64;
        let open = self.peers.get(&id).map(|peer| &peer.connection);
        if let Some(connection) = open.or(self.closing.get(&id).map(|it| &it.connection)) {
            connection.notice(event);
        }
    }

    pub fn send(&mut self, id: u64, frame: &Frame) {
        if let Some(Err(error)) = self.peers.get(&id).map(|peer| peer.connection.queue(frame)) {
            self.close(id, error);
        }
    }

    /// Runs `act` on each open link, and closes those on which it fails.
    fn for_each(&mut self, mut act: impl FnMut(&mut Self, u64) -> Result<bool>) -> bool {
        let (mut busy, mut next) = (false, 0);
        while let Some((&id, _)) = self.peers.range(next..).next() {
            busy |= act(self, id).unwrap_or_else(|error| {
                self.close(id, error);
                true
            });
            next = id + 1;
        }
        busy
    }

    pub fn read(&mut self) -> bool {
        let mut busy = self.accept() | self.collect_resolved();
        busy |= self.for_each(|links, id| {
            let connection = links.peers[&id].connection.clone();
            // Frames that came with the end of a chunk go before any end of the stream.
            let buffered = links.hear_frames(id, &connection)?;
            if !connection.read()? {
                return Ok(buffered);
            }
            links.peers.entry(id).and_modify(|peer| peer.heard = links.ticks);
            links.hear_frames(id, &connection).map(|_| true)
        });
        for closing in self.closing.values_mut().filter(|closing| !closing.peer_gone) {
            let drained = closing.connection.drain();
            closing.peer_gone = drained.is_err();
            busy |= drained.unwrap_or(true);
        }
        busy
    }

    fn hear_frames(&mut self, id: u64, connection: &Connection) -> Result<bool> {
        let mut any = false;
        while let Some(peer) = self.peers.get_mut(&id)
            && let Some(frame) = connection.frame()?
        {
            any = true;
            let ends = Ends { id, connection, peer: peer.address, host: &mut self.host };
            let heard = peer.setup.hear(frame, ends)?;
            self.act_on(id, heard)?;
        }
        Ok(any)
    }

    fn act_on(&mut self, id: u64, heard: Heard) -> Result<()> {
        match heard {
            Heard::Nothing => {}
            Heard::Input(input) => self.reports.push(DriverEvent::Input(input)),
            Heard::Authenticated => self.admit(id)?,
            Heard::Welcome(rank_id) => self.welcomed(id, rank_id)?,
            Heard::Directory(members) => self.discovered(id, &members)?,
            Heard::NoBackend(error) => self.progressed(id, Some(error)),
            Heard::Bound(channel, status) => {
                tracing::debug!(?status, "link up");
                self.mover.add(*channel);
                self.reports.push(DriverEvent::LinkUp(id, status));
                self.progressed(id, None);
            }
        }
        Ok(())
    }

    pub fn write(&mut self) -> bool {
        let mut busy = self.for_each(|links, id| {
            // A failed write is left for the reader to find, after the peer's last words.
            Ok(links.peers[&id].connection.write().unwrap_or(false))
        });
        for closing in self.closing.values().filter(|closing| !closing.peer_gone) {
            busy |= closing.connection.write().unwrap_or(false);
        }
        busy
    }

    pub fn pump(&mut self) -> bool {
        let mut broken = Vec::new();
        let progressed = self.host.backends.worker().is_some_and(|worker| worker.progress());
        let busy = self.mover.pump(&mut self.reports, &mut broken);
        broken.into_iter().for_each(|(id, error)| self.close(id, error));
        busy || progressed
    }

    /// Whether the driver may sleep.
    pub fn arm(&mut self) -> bool {
        self.mover.arm() && self.host.backends.worker().is_none_or(|worker| worker.arm())
    }

    pub fn close(&mut self, id: u64, error: Error) {
        let Some(peer) = self.peers.remove(&id) else { return };
        let orderly = error.cause() == Cause::ShutDown;
        if error.origin() == Origin::Local {
            // A peer that cannot be told finds the connection closed.
            let _ = peer.connection.queue(&Frame::Bye(error.clone()));
        }
        let error = peer.setup.blame(error, peer.address);
        if orderly {
            tracing::debug!(%error, "link closed");
        } else if peer.setup.is_unbound_caller() {
            self.turn_away(error.clone());
        } else {
            tracing::warn!(%error, "link closed");
        }
        self.mover.close(id, &error);
        if let Some(link) = peer.setup.link() {
            self.reports.push(DriverEvent::Input(Input::LinkDown(link, error.clone())));
        }
        self.reports
            .push(DriverEvent::Closed(id, if orderly { Cause::ShutDown } else { error.cause() }));
        let Peer { connection, setup, dial, .. } = peer;
        if setup.is_authenticated() {
            let (exported, until) = (setup.has_exported(), Instant::now() + LINGER);
            self.closing.insert(
                id,
                Closing { connection, exported, until, finished: false, peer_gone: false },
            );
        } else {
            // A stranger is not waited for.
            let _ = connection.write();
        }
        if let Some(dial) = dial {
            self.lost(dial, setup.is_authenticated(), error);
        }
    }

    /// Frees what closed links have finished with. Gen ends its stream only after it has unmapped.
    pub fn reap(&mut self) {
        self.mover.reap();
        self.closing.retain(|&id, closing| {
            if self.mover.has(id) {
                return true;
            }
            if closing.connection.flushed() && !std::mem::replace(&mut closing.finished, true) {
                closing.connection.finish();
            }
            !closing.peer_gone && (closing.exported || Instant::now() < closing.until)
        });
    }

    pub fn shut_down(&mut self) {
        self.listener = None;
        self.close_all_but_decliners();
    }

    pub fn is_empty(&self) -> bool {
        self.peers.is_empty() && self.closing.is_empty() && self.remotes.is_empty()
    }

    pub fn pool_is_mapped(&self) -> bool {
        self.peers.values().any(|peer| peer.setup.has_exported())
            || self.closing.values().any(|closing| closing.exported && !closing.peer_gone)
    }

    /// Leaks all that a running copy may use, and tells the peers as much as is true.
    pub fn abandon(self) {
        for peer in self.peers.values() {
            let _ = peer.connection.queue(&Frame::Bye(error!(Backend, "the driver has stopped")));
            let _ = peer.connection.write();
        }
        // The sockets stay open too, since their ends would say that ctx's pool is unmapped.
        std::mem::forget((self.mover, self.host, self.peers, self.closing));
    }
}
