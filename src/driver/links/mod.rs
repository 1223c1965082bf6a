//! The link core's driver. It tells the core what happens on the sockets, and carries out its
//! outputs.

mod accept;
mod join;
mod linger;
mod peer;
mod resolve;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Token};

use self::accept::Acceptor;
use self::linger::Lingering;
use self::peer::Peer;
use self::resolve::Resolver;
use super::backends::Backends;
use super::mover::Mover;
use super::{FIRST_LINK, LISTENER, UCX};
use crate::backend::Copier;
use crate::backend::tcp::Connection;
use crate::error::{ensure, error, from_os};
use crate::proto::link::{
    Closure, HandshakeEvent, LinkConfig, LinkCore, LinkId, LinkInput, LinkOutput, TICKS_PER_TIMEOUT,
};
use crate::proto::{Attempt, Decline, Flow, FlowSpec};
use crate::shared::DriverEvent;
use crate::socket::Socket;
use crate::wire::{Frame, Greeting, Purpose};
use crate::{Cause, Error, Result, Side};

/// The most connections taken in one turn, so that each is read before a later one displaces it.
const ACCEPTS_PER_TURN: usize = 16;

/// With more active links than this, a second system call for each costs more than it overlaps.
const CROWD: usize = 16;

pub struct Links {
    pub mover: Mover,
    /// For the shared state, in order.
    pub reports: Vec<DriverEvent>,
    core: LinkCore,
    /// Empty between calls.
    outputs: VecDeque<LinkOutput>,
    /// A dial among those outputs has run out of descriptors or memory.
    short: bool,
    peers: HashMap<LinkId, Peer>,
    /// The links whose back end owes an answer.
    setting_up: Vec<LinkId>,
    lingering: Lingering,
    acceptor: Acceptor,
    resolver: Resolver,
    backends: Backends,
    next_tick: Instant,
}

impl Links {
    pub fn new(
        config: LinkConfig,
        backends: Backends,
        listener: Socket<TcpListener>,
        copier: Box<dyn Copier>,
        waker: Waker,
    ) -> Self {
        Self {
            mover: Mover::new(copier),
            reports: Vec::new(),
            core: LinkCore::new(config, FIRST_LINK),
            outputs: VecDeque::new(),
            short: false,
            peers: HashMap::default(),
            setting_up: Vec::new(),
            lingering: Lingering::default(),
            acceptor: Acceptor::new(listener),
            resolver: Resolver::new(waker),
            backends,
            next_tick: Instant::now(),
        }
    }

    pub fn locate(&mut self, attempt: Attempt, address: Arc<str>) {
        self.step(LinkInput::Locate { attempt, address });
    }

    pub fn decline(&mut self, decline: Decline, address: Arc<str>) {
        self.step(LinkInput::Decline { address, decline });
    }

    /// Wakes the ranks of a ctx team, if it has links.
    #[cfg(feature = "bindings")]
    pub fn ping(&mut self, address: &str) {
        for id in Vec::from_iter(self.core.links_to(address)) {
            self.send(id, &Frame::Ping);
        }
    }

    pub fn ended(&mut self, attempt: Attempt, failed: bool) {
        self.step(LinkInput::Ended { attempt, failed });
    }

    pub fn send(&mut self, id: LinkId, frame: &Frame) {
        self.mover.active.wake(id);
        if let Some(Err(error)) = self.peers.get(&id).map(|peer| peer.connection.queue(frame)) {
            self.close(id, error);
        }
    }

    /// Gen alone sees the queue of a mapped link, so ctx tells it the send's deadline (R47).
    pub fn open_flow(&mut self, flow: Flow, spec: FlowSpec, deadline: Option<Instant>) {
        let id = flow.link.id;
        self.mover.open(flow, spec, deadline);
        if let Some(deadline) = deadline.filter(|_| self.mover.is_mapped_by_peer(id))
            && self.peers.get(&id).is_some_and(|peer| peer.version > 1)
        {
            let left = deadline.saturating_duration_since(Instant::now()).as_millis();
            let millis = left.try_into().unwrap_or(u32::MAX);
            self.send(id, &Frame::Deadline { attempt: flow.label, millis });
        }
    }

    pub fn close(&mut self, id: LinkId, error: Error) {
        self.step(LinkInput::Close(id, error));
    }

    pub fn shut_down(&mut self) {
        self.acceptor.close();
        self.step(LinkInput::Stop);
    }

    fn step(&mut self, input: LinkInput) {
        self.core.step(input, &mut self.outputs);
        self.run_outputs();
    }

    /// Carries out the core's outputs, and those that their answers bring, until none is left.
    fn run_outputs(&mut self) {
        while let Some(output) = self.outputs.pop_front() {
            if let Some(answer) = self.carry_out(output) {
                self.core.step(answer, &mut self.outputs);
            }
        }
        if std::mem::take(&mut self.short) {
            self.step(LinkInput::Shortage);
        }
    }

    /// Returns the output's answer, if it has one now. It never steps the core itself.
    fn carry_out(&mut self, output: LinkOutput) -> Option<LinkInput> {
        let (link, done) = match output {
            LinkOutput::Deliver(input) => {
                self.reports.push(DriverEvent::Input(input));
                return None;
            }
            LinkOutput::Resolve { lookup, name } => return self.resolver.look_up(lookup, name),
            LinkOutput::Connect(link, address) => {
                let connected = self.connect(link, address);
                self.short |= connected.as_ref().is_err_and(|error| error.cause() == Cause::Busy);
                (link, connected)
            }
            LinkOutput::Send(link, frame) => {
                self.mover.active.wake(link);
                (link, self.peers.get(&link)?.connection.queue(&frame))
            }
            LinkOutput::Prepare(link, backend) => {
                self.peers.get_mut(&link)?.prepare(link, backend, &mut self.backends);
                return self.answer(link);
            }
            LinkOutput::Attach { link, theirs, source } => {
                self.peers.get_mut(&link)?.setup.attach(theirs, source, &self.backends);
                return self.answer(link);
            }
            LinkOutput::Prove(link) => {
                self.peers.get_mut(&link)?.prove(&self.backends);
                return self.answer(link);
            }
            LinkOutput::Open { link, binding, why } => {
                let pool = &self.backends.resources.pool;
                let opened = self.peers.get_mut(&link)?.open(link, binding, why, pool);
                let add = |(channel, status)| {
                    tracing::debug!(?status, "link up");
                    self.mover.add(channel);
                    self.reports.push(DriverEvent::LinkUp(link, status));
                };
                (link, opened.map(add))
            }
            LinkOutput::Close(link, closure) => {
                self.remove(link, closure);
                return None;
            }
        };
        done.err().map(|error| LinkInput::Close(link, error))
    }

    /// A back end's answer. If that has to wait, the link is asked again in later turns.
    fn answer(&mut self, link: LinkId) -> Option<LinkInput> {
        let peer = self.peers.get_mut(&link)?;
        let answer = peer.answer(&self.backends, &mut self.reports);
        if peer.setup.is_pending() {
            self.setting_up.push(link);
        }
        answer.map(|event| LinkInput::Handshake(link, event))
    }

    fn watch(&self, id: LinkId, socket: &mut TcpStream) -> std::io::Result<()> {
        socket.set_nodelay(true)?;
        let (token, interest) = (Token(id as usize), Interest::READABLE | Interest::WRITABLE);
        self.backends.resources.registry.register(socket, token, interest)
    }

    fn connect(&mut self, id: LinkId, address: SocketAddr) -> Result<()> {
        let secret = self.backends.resources.config.secret.as_ref();
        let (greeting, hello) = Greeting::dial(Purpose::Link, secret)?;
        let failed = |why| from_os(Cause::PeerLost, "cannot connect", &why);
        let mut socket = Socket::open(|| TcpStream::connect(address)).map_err(failed)?;
        self.watch(id, &mut socket).map_err(failed)?;
        let connection = Connection::new(socket);
        connection.queue(&hello)?;
        self.peers.insert(id, Peer::new(Side::Gen, address, connection, greeting));
        Ok(())
    }

    fn accept(&mut self) -> bool {
        let most = ACCEPTS_PER_TURN.min(self.backends.resources.config.max_half_open);
        for taken in 0..most {
            let (mut socket, address) = match self.acceptor.accept() {
                None => return taken > 0,
                Some(Ok(caller)) => caller,
                Some(Err(error)) => {
                    self.turn_away(error);
                    continue;
                }
            };
            let id = self.core.accept(address, &mut self.outputs);
            match self.watch(id, &mut socket) {
                Ok(()) => {
                    let connection = Connection::new(socket);
                    let secret = self.backends.resources.config.secret.as_ref();
                    let greeting = Greeting::listen(Purpose::Link, secret);
                    self.peers.insert(id, Peer::new(Side::Ctx, address, connection, greeting));
                    self.run_outputs();
                }
                Err(why) => {
                    let error = from_os(Cause::Backend, "cannot watch a connection", &why);
                    accept::refuse(socket, &error);
                    self.close(id, error.clone());
                    self.turn_away(error);
                }
            }
        }
        true
    }

    /// Notes a caller that could not be given a connection.
    fn turn_away(&mut self, error: Error) {
        self.reports.push(DriverEvent::Closed(LISTENER.0 as LinkId, error.cause()));
        if error.cause() == Cause::Busy {
            self.step(LinkInput::Shortage);
        }
        self.acceptor.turn_away(error);
    }

    fn remove(&mut self, id: LinkId, Closure { error, counted_as, greeted }: Closure) {
        let Some(peer) = self.peers.remove(&id) else { return };
        self.mover.close(id, &error);
        self.reports.push(DriverEvent::Closed(id, counted_as));
        if counted_as == Cause::ShutDown {
            tracing::debug!(%error, "link closed");
        } else if peer.is_unbound_caller() {
            self.acceptor.turn_away(error);
        } else {
            tracing::warn!(%error, "link closed");
        }
        if greeted {
            self.lingering.add(id, peer.connection, peer.setup.pins_pool);
        } else {
            // A stranger gets one write, for its Bye, and is not waited for.
            let _ = peer.connection.write();
        }
    }

    pub fn notice(&mut self, event: &mio::event::Event) {
        if event.token() == LISTENER {
            return self.acceptor.notice();
        }
        if event.token() == UCX {
            return self.backends.notice();
        }
        let id = event.token().0 as LinkId;
        let open = self.peers.get(&id).map(|peer| &peer.connection);
        if let Some(connection) = open.or_else(|| self.lingering.connection(id)) {
            connection.notice(event);
            self.mover.active.wake(id);
        }
    }

    /// Runs `act` on each active link, and closes those on which it fails. A link stays active
    /// while `act` returns true.
    fn for_each_active(&mut self, mut act: impl FnMut(&mut Self, LinkId) -> Result<bool>) -> bool {
        let (mut busy, mut cursor) = (false, 0);
        while let Some(id) = self.mover.active.next(&mut cursor) {
            let acted = act(self, id).unwrap_or_else(|error| {
                self.close(id, error);
                true
            });
            if acted {
                self.mover.active.wake(id);
                busy = true;
            }
        }
        busy
    }

    pub fn read(&mut self) -> bool {
        let mut busy = self.accept();
        for link in std::mem::take(&mut self.setting_up) {
            if let Some(answer) = self.answer(link) {
                self.step(answer);
                busy = true;
            }
        }
        while let Some(answer) = self.resolver.answer() {
            self.step(answer);
            busy = true;
        }
        busy |= self.for_each_active(|links, id| {
            // Frames that came with the end of a chunk go before any end of the stream.
            let buffered = links.handle_frames(id)?;
            if !links.peers.get_mut(&id).map_or(Ok(false), Peer::read)? {
                return Ok(buffered);
            }
            links.mover.heard(id);
            links.handle_frames(id).map(|_| true)
        });
        self.lingering.read() | busy
    }

    fn handle_frames(&mut self, id: LinkId) -> Result<bool> {
        let mut any = false;
        while let Some(peer) = self.peers.get_mut(&id)
            && let Some(event) = peer.next_event()?
        {
            match event {
                HandshakeEvent::Frame(Frame::Deadline { attempt, millis })
                    if self.mover.has(id) =>
                {
                    let left = Duration::from_millis(millis.into());
                    self.mover.limit(id, attempt, Instant::now() + left);
                }
                HandshakeEvent::Frame(Frame::Join { token, index }) if peer.is_data_socket() => {
                    self.join(id, token, index)?;
                }
                event => self.step(LinkInput::Handshake(id, event)),
            }
            any = true;
        }
        Ok(any)
    }

    /// The write before the pump. In a crowd, mapped links wait for the one after it.
    pub fn write_early(&mut self) -> bool {
        let crowded = self.mover.active.count() > CROWD;
        self.write_unless(|links, id| crowded && links.mover.is_mapped(id))
    }

    pub fn write(&mut self) -> bool {
        self.write_unless(|_, _| false)
    }

    fn write_unless(&mut self, waits: impl Fn(&Self, LinkId) -> bool) -> bool {
        // A failed write is left for the reader to find, after the peer's last words.
        let write = |links: &mut Self, id| {
            Ok(!waits(links, id)
                && links.peers.get(&id).is_some_and(|it| it.connection.write().unwrap_or(false)))
        };
        self.for_each_active(write) | self.lingering.write()
    }

    pub fn pump(&mut self) -> bool {
        let mut broken = Vec::new();
        let busy = self.backends.progress() | self.mover.pump(&mut self.reports, &mut broken);
        broken.into_iter().for_each(|(id, error)| self.close(id, error));
        while let Some(id) = self.mover.pings.pop() {
            self.send(id, &Frame::Ping);
        }
        busy
    }

    /// Whether the driver may sleep.
    pub fn arm(&mut self) -> bool {
        self.mover.arm() && self.backends.arm()
    }

    pub fn next_tick(&self) -> Option<Instant> {
        let alarms = [self.lingering.next_expiry(), self.mover.next_alarm(), Some(self.next_tick)];
        alarms.into_iter().flatten().min()
    }

    pub fn tick(&mut self, now: Instant) {
        if now < self.next_tick {
            return;
        }
        let timeout = self.backends.resources.config.peer_timeout;
        self.next_tick = now + timeout / TICKS_PER_TIMEOUT;
        self.step(LinkInput::Tick);
        self.backends.resources.trim_staging(now);
        self.mover.active.wake_all(self.peers.keys().copied());
        self.for_each_active(|links, id| {
            links.peers.get_mut(&id).map_or(Ok(()), |peer| peer.tick(timeout))?;
            // Gen's mapping would keep memory that ctx has freed.
            links.mover.check_export(id)?;
            // Heartbeats say nothing of a carrier that has a path of its own.
            ensure!(
                links.mover.age_strays(id) <= TICKS_PER_TIMEOUT,
                PeerLost,
                "a failed request's chunk did not end within {timeout:?}"
            );
            Ok(false)
        });
        self.acceptor.tick();
    }

    /// Frees what closed links have finished with.
    pub fn reap(&mut self) {
        self.mover.reap();
        self.lingering.reap(|id| self.mover.has(id) || self.backends.maps(id));
    }

    pub fn is_empty(&self) -> bool {
        self.core.is_empty() && self.lingering.is_empty()
    }

    pub fn pool_is_mapped(&self) -> bool {
        self.peers.values().any(|peer| peer.setup.pins_pool) || self.lingering.pins_pool()
    }

    /// Leaks all that a running copy may use, and tells the peers as much as is true.
    pub fn abandon(self) {
        for peer in self.peers.values() {
            let _ = peer.connection.queue(&Frame::Bye(error!(Backend, "the driver has stopped")));
            let _ = peer.connection.write();
        }
        // The sockets stay open too, since their ends would say that ctx's pool is unmapped.
        std::mem::forget((self.mover, self.backends, self.peers, self.lingering));
    }
}
