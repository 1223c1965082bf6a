//! One open connection: its greeting, its heartbeats, and the back end that is being set up on it.
//!
//! Time is counted in ticks that this rank was there for, so a pause of its own is never taken for
//! a peer's silence.

use std::net::SocketAddr;
use std::time::Duration;

use crate::backend::tcp::Connection;
use crate::driver::backends::{Attachment, Backends, LinkEnd, Setup, TransportKind};
use crate::driver::mover::Channel;
use crate::error::ensure;
use crate::layout::Pairing;
use crate::proto::link::{Binding, HandshakeEvent, LinkId, TICKS_PER_TIMEOUT};
use crate::shared::DriverEvent;
use crate::wire::{self, Frame, Greeting, Purpose};
use crate::{Backend, LinkStatus, Pool, Result, Side};

/// How many peer timeouts a link's whole set-up may take. Starting a back end can be slow.
const SETUP_TIMEOUTS: u32 = 6;

pub struct Peer {
    pub connection: Connection,
    pub setup: Setup,
    side: Side,
    address: SocketAddr,
    /// Until it is complete.
    greeting: Option<Box<Greeting>>,
    /// The wire version, or 0 until then.
    pub version: u16,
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
        let (greeting, setup) = (Some(Box::new(greeting)), Setup::default());
        Self {
            connection,
            setup,
            side,
            address,
            greeting,
            version: 0,
            age: 0,
            silence: 0,
            deafness: 0,
            answered: false,
        }
    }

    /// An accepted connection that is no link yet.
    pub fn is_unbound_caller(&self) -> bool {
        self.side == Side::Ctx && !self.setup.is_bound()
    }

    pub fn is_data_socket(&self) -> bool {
        self.greeting.as_ref().is_some_and(|it| it.purpose() == Purpose::Data)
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
            match (&mut self.greeting, frame) {
                // Only a data socket keeps a greeting that is complete. It stays half open.
                (Some(greeting), frame) if greeting.is_complete() => {
                    return match frame {
                        Frame::Join { .. } => Ok(Some(HandshakeEvent::Frame(frame))),
                        _ => Err(frame.out_of_turn("Join")),
                    };
                }
                (Some(greeting), frame) => {
                    if let Some(reply) = greeting.hear(frame)? {
                        self.connection.queue(&reply)?;
                    }
                    if greeting.is_complete() && greeting.purpose() == Purpose::Link {
                        let version = greeting.version();
                        self.connection.trust(version);
                        (self.greeting, self.version) = (None, version);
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
        let greeted = self.greeting.is_none();
        self.setup.tick(self.silence == 0)?;
        self.age = self.age.saturating_add(1);
        let listens = !self.connection.paused() && !self.holds_back();
        self.silence = if listens { self.silence + 1 } else { 0 };
        let stuck = !self.connection.take_progress() && self.connection.is_congested();
        self.deafness = if stuck { self.deafness + 1 } else { 0 };
        ensure!(self.deafness <= TICKS_PER_TIMEOUT, PeerLost, "the peer does not read its frames");
        let timeouts = if greeted { SETUP_TIMEOUTS } else { 1 };
        ensure!(
            self.setup.is_bound() || self.age <= timeouts * TICKS_PER_TIMEOUT,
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

    pub fn prepare(&mut self, id: LinkId, backend: Backend, backends: &mut Backends) {
        let (side, peer, connection) = (self.side, self.address, self.connection.clone());
        let version = self.version;
        self.setup.prepare(backend, LinkEnd { id, side, peer, version, connection }, backends);
    }

    pub fn prove(&mut self, backends: &Backends) {
        self.setup.prove(self.side, backends);
    }

    /// The back end's answer to the link core, once it has one.
    pub fn answer(
        &mut self,
        backends: &Backends,
        reports: &mut Vec<DriverEvent>,
    ) -> Option<HandshakeEvent> {
        use HandshakeEvent::{Attached, Prepared, Proved};
        let answer = self.setup.poll(backends)?;
        if let Prepared(Err(error)) | Attached(Err(error)) | Proved(Err(error)) = &answer
            && let Some(backend) = self.setup.backend
            && backends.is_missed(backend, error.cause())
        {
            tracing::warn!(%backend, peer = %self.address, %error, "a back end is passed over");
            reports.push(DriverEvent::PassedOver(backend));
        }
        Some(answer)
    }

    /// Makes the bound link's channel. It fails if the peer's head routes do not fit the layouts.
    pub fn open(
        &mut self,
        id: LinkId,
        Binding { rank, layout, routes }: Binding,
        why: String,
        pool: &Pool,
    ) -> Result<(Channel, LinkStatus)> {
        let Attachment { transport, description, .. } = self.setup.bind();
        self.connection.allow_frames(wire::frame_limit(self.version, &layout));
        let mapped = match &transport.kind {
            TransportKind::Mapped(Some(mapping)) => mapping.bases(),
            _ => &[],
        };
        let (ours, theirs) = ((pool.shared_layout(), &pool.bases()[..]), (layout, mapped));
        let pairing = match self.side {
            Side::Ctx => Pairing::new(ours, theirs, &routes),
            Side::Gen => Pairing::new(theirs, ours, &routes),
        }?;
        let (side, address, backend) = (self.side, self.address.to_string(), transport.backend);
        let status = LinkStatus { side, address, rank, backend, transport: description, why };
        Ok((Channel::new(id, side, rank, pairing, transport), status))
    }
}
