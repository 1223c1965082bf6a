//! One open connection: its greeting, its heartbeats, and the back end that is being set up on it.
//!
//! Time is counted in ticks that this rank was there for, so a pause of its own is never taken for
//! a peer's silence.

use std::net::SocketAddr;
use std::time::Duration;

use crate::backend::tcp::Connection;
use crate::driver::backends::{Attachment, Backends, LinkEnd, Proposal, TransportKind};
use crate::driver::mover::Channel;
use crate::error::{ensure, error};
use crate::layout::{Layout, Pairing};
use crate::proto::link::{Binding, HandshakeEvent, LinkId, TICKS_PER_TIMEOUT};
use crate::wire::{self, Frame, Greeting, Terms};
use crate::{Backend, LinkStatus, Pool, Result, Side};

/// How many peer timeouts a link's whole set-up may take. Starting a back end can be slow.
const SETUP_TIMEOUTS: u32 = 6;

/// What the driver holds for each stage of a link's set-up.
enum Held {
    Greeting(Box<Greeting>),
    Nothing,
    Prepared(Proposal),
    Attached(Attachment),
    /// The mover has the back end.
    Bound,
}

pub struct Peer {
    pub connection: Connection,
    /// The peer may have this rank's pool mapped, which must then not be freed.
    pub pins_pool: bool,
    side: Side,
    address: SocketAddr,
    held: Held,
    /// Ticks since the connection was made, and since bytes last came.
    age: u32,
    silence: u32,
    /// Ticks for which a congested connection has written nothing.
    deafness: u32,
    /// It has answered a ping since the last tick.
    answered: bool,
}

impl Peer {
    pub fn new(
        side: Side,
        address: SocketAddr,
        connection: Connection,
        greeting: Greeting,
    ) -> Self {
        let held = Held::Greeting(Box::new(greeting));
        Self {
            connection,
            pins_pool: false,
            side,
            address,
            held,
            age: 0,
            silence: 0,
            deafness: 0,
            answered: false,
        }
    }

    /// An accepted connection that is no link yet.
    pub fn is_unbound_caller(&self) -> bool {
        self.side == Side::Ctx && !matches!(self.held, Held::Bound)
    }

    /// Ctx's frames answer gen's, so it takes no more while its answers pile up. Gen always reads,
    /// or each could wait for the other.
    fn holds_back(&self) -> bool {
        self.side == Side::Ctx && self.connection.is_congested()
    }

    /// Does one read. Returns whether bytes came.
    pub fn read(&mut self) -> Result<bool> {
        if self.holds_back() {
            return Ok(false);
        }
        let any = self.connection.read()?;
        if any {
            self.silence = 0;
        }
        Ok(any)
    }

    /// The next event for the link core among the bytes read. It answers greetings and pings.
    pub fn next_event(&mut self) -> Result<Option<HandshakeEvent>> {
        while let Some(frame) = self.connection.frame()? {
            match (&mut self.held, frame) {
                (Held::Greeting(greeting), frame) => {
                    if let Some(reply) = greeting.hear(frame)? {
                        self.connection.queue(&reply)?;
                    }
                    if greeting.is_complete() {
                        let version = greeting.version();
                        self.connection.trust(version);
                        self.held = Held::Nothing;
                        return Ok(Some(HandshakeEvent::Greeted { version }));
                    }
                }
                // Whatever is still queued will do as an answer.
                (_, Frame::Ping) if self.connection.flushed() => {
                    self.connection.queue(&Frame::Pong)?;
                    self.answered = true;
                }
                (_, Frame::Ping | Frame::Pong) => {}
                (_, frame) => return Ok(Some(HandshakeEvent::Frame(frame))),
            }
        }
        Ok(None)
    }

    /// Sends a heartbeat, or fails if the set-up or the peer's silence has lasted too long.
    pub fn tick(&mut self, timeout: Duration) -> Result<()> {
        let greeted = !matches!(self.held, Held::Greeting(_));
        self.age = self.age.saturating_add(1);
        let listens = !self.connection.paused() && !self.holds_back();
        self.silence = if listens { self.silence + 1 } else { 0 };
        let stuck = !self.connection.take_progress() && self.connection.is_congested();
        self.deafness = if stuck { self.deafness + 1 } else { 0 };
        ensure!(self.deafness <= TICKS_PER_TIMEOUT, PeerLost, "the peer does not read its frames");
        let timeouts = if greeted { SETUP_TIMEOUTS } else { 1 };
        ensure!(
            matches!(self.held, Held::Bound) || self.age <= timeouts * TICKS_PER_TIMEOUT,
            PeerLost,
            "the link was not set up within {:?}",
            timeout * timeouts
        );
        ensure!(self.silence <= TICKS_PER_TIMEOUT, PeerLost, "the peer was silent for {timeout:?}");
        // Even a rank that hears its peer must speak: the peer's own ping may be far behind chunks.
        if greeted && !std::mem::take(&mut self.answered) && self.connection.flushed() {
            self.connection.queue(&Frame::Ping)?;
        }
        Ok(())
    }

    pub fn prepare(&mut self, backend: Backend, backends: &mut Backends) -> Result<Terms> {
        // Gen proposes again only if it could not attach, so it has mapped nothing.
        (self.held, self.pins_pool) = (Held::Nothing, false);
        let end = LinkEnd { side: self.side, peer: self.address, connection: &self.connection };
        let proposal = backends.prepare(backend, &end)?;
        let terms = proposal.terms.clone();
        self.held = Held::Prepared(proposal);
        Ok(terms)
    }

    /// Returns whether the link is streamed.
    pub fn attach(&mut self, theirs: &Terms, source: Option<&Layout>) -> Result<bool> {
        let Held::Prepared(proposal) = std::mem::replace(&mut self.held, Held::Nothing) else {
            return Err(error!(Backend, "no back end was prepared"));
        };
        let attachment = proposal.attach(theirs, source)?;
        let streamed = attachment.is_streamed();
        self.pins_pool = attachment.pins_pool;
        self.held = Held::Attached(attachment);
        Ok(streamed)
    }

    /// Makes the bound link's channel. It fails if the peer's head routes do not fit the layouts.
    pub fn open(
        &mut self,
        id: LinkId,
        Binding { rank, layout, routes }: Binding,
        why: String,
        pool: &Pool,
    ) -> Result<(Channel, LinkStatus)> {
        let Attachment { transport, description, .. } =
            match std::mem::replace(&mut self.held, Held::Nothing) {
                Held::Attached(attachment) => attachment,
                _ => Attachment::IDLE,
            };
        let version = self.connection.version().unwrap_or(wire::VERSION);
        self.connection.allow_frames(wire::frame_limit(version, &layout));
        let mapped = match &transport.kind {
            TransportKind::Mapped(Some(mapping)) => mapping.bases(),
            _ => &[],
        };
        let (ours, theirs) = ((pool.shared_layout(), &pool.bases()[..]), (layout, mapped));
        let pairing = match self.side {
            Side::Ctx => Pairing::new(ours, theirs, &routes),
            Side::Gen => Pairing::new(theirs, ours, &routes),
        }?;
        self.held = Held::Bound;
        let (side, address, backend) = (self.side, self.address.to_string(), transport.backend);
        let status = LinkStatus { side, address, rank, backend, transport: description, why };
        Ok((Channel::new(id, side, rank, pairing, transport), status))
    }
}
