//! One link's frames, from its greeting to a back end that both ends have agreed on.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use super::Host;
use crate::backend::tcp::Connection;
use crate::config::is_loopback;
use crate::driver::backends::{Proposal, Transport, TransportKind};
use crate::driver::mover::Channel;
use crate::error::{ensure, error, printable};
use crate::layout::{HeadRoute, Layout, Pairing};
use crate::proto::{Input, Link, RankId, ToCtx};
use crate::wire::{Frame, Greeting, Member, Purpose, Terms};
use crate::{Backend, Cause, Error, LinkStatus, Origin, Result, Side};

/// Leaves room for back ends that only a later release knows.
const MAX_PROPOSALS: usize = 8;

/// The peer's rank and layout, and the head routes between it and this rank.
pub struct Binding {
    pub rank: u32,
    pub layout: Arc<Layout>,
    pub routes: Vec<HeadRoute>,
}

/// Gen's search for a back end.
struct Search {
    binding: Binding,
    untried: VecDeque<Backend>,
    /// Why each back end tried so far was passed over.
    refusals: Vec<String>,
    /// A back end that could not attach has been put last in line again.
    retried: bool,
}

enum Stage {
    Greeting(Box<Greeting>),
    /// Gen waits to hear who ctx is.
    Unwelcomed,
    /// Only discovery and declines can cross.
    Unbound,
    /// Gen waits for ctx's answer.
    Proposing(Search, Proposal),
    /// Ctx waits for a proposal, or for gen to commit to the one that it has accepted.
    Answering(Binding, Option<Transport>),
    Bound(Link),
}

/// What a frame means to the link's owner.
pub enum Heard {
    Nothing,
    Input(Input),
    Authenticated,
    Welcome(RankId),
    Directory(Arc<Vec<Member>>),
    NoBackend(Error),
    Bound(Box<Channel>, LinkStatus),
}

pub struct Setup {
    side: Side,
    stage: Stage,
    pub version: u16,
    exported: bool,
    discovered: bool,
    /// How many back ends gen has proposed. Each may cost ctx a UCX worker.
    proposals: usize,
}

/// The link that a frame came on.
pub struct Ends<'a> {
    pub id: u64,
    pub connection: &'a Connection,
    pub peer: SocketAddr,
    pub host: &'a mut Host,
}

impl Setup {
    fn new(side: Side, greeting: Greeting) -> Self {
        Self {
            side,
            stage: Stage::Greeting(Box::new(greeting)),
            version: 0,
            exported: false,
            discovered: false,
            proposals: 0,
        }
    }

    pub fn listen(host: &Host) -> Self {
        Self::new(Side::Ctx, Greeting::listen(Purpose::Link, host.config.secret.as_ref()))
    }

    /// Also returns the first frame to send.
    pub fn dial(host: &Host) -> Result<(Self, Frame)> {
        let (greeting, hello) = Greeting::dial(Purpose::Link, host.config.secret.as_ref())?;
        Ok((Self::new(Side::Gen, greeting), hello))
    }

    pub fn is_authenticated(&self) -> bool {
        !matches!(self.stage, Stage::Greeting(_))
    }

    /// An accepted connection that has proved nothing yet.
    pub fn is_stranger(&self) -> bool {
        self.side == Side::Ctx && !self.is_authenticated()
    }

    /// An accepted connection that is no link yet.
    pub fn is_unbound_caller(&self) -> bool {
        self.side == Side::Ctx && self.link().is_none()
    }

    /// Whether the peer may have this rank's device pool mapped.
    pub fn has_exported(&self) -> bool {
        self.exported
    }

    pub fn link(&self) -> Option<Link> {
        if let Stage::Bound(link) = self.stage { Some(link) } else { None }
    }

    /// Names the peer in the error that ends its link.
    pub fn blame(&self, error: Error, peer: SocketAddr) -> Error {
        let never_reached = self.side == Side::Gen && !self.is_authenticated();
        let cause = match (error.cause(), error.origin()) {
            (Cause::PeerLost, _) if never_reached => Cause::Unreachable,
            (Cause::ShutDown, Origin::Peer) => Cause::PeerLost,
            (cause, _) => cause,
        };
        Error::new(cause, format!("{} (link with {peer})", error.detail())).at(error.origin())
    }

    /// An error ends the link.
    pub fn hear(&mut self, frame: Frame, ends: Ends) -> Result<Heard> {
        let connection = ends.connection;
        match (self.side, &mut self.stage, frame) {
            (side, Stage::Greeting(greeting), frame) => {
                greeting.hear(frame)?.map(|reply| connection.queue(&reply)).transpose()?;
                if greeting.is_complete() {
                    self.version = greeting.version();
                    connection.trust(self.version);
                    self.stage = if side == Side::Ctx { Stage::Unbound } else { Stage::Unwelcomed };
                    return Ok(if side == Side::Ctx {
                        Heard::Authenticated
                    } else {
                        Heard::Nothing
                    });
                }
            }
            (Side::Ctx, Stage::Bound(link), Frame::ToCtx(message)) => {
                return Ok(Heard::Input(Input::FromGen(*link, message)));
            }
            (Side::Gen, Stage::Bound(link), Frame::ToGen(message)) => {
                return Ok(Heard::Input(Input::FromCtx(*link, message)));
            }
            (Side::Ctx, _, Frame::ToCtx(decline @ ToCtx::Decline(_))) => {
                return Ok(Heard::Input(Input::FromGen(
                    Link { id: ends.id, streamed: true },
                    decline,
                )));
            }
            // Whatever is still queued will do as an answer.
            (_, _, Frame::Ping) if connection.flushed() => connection.queue(&Frame::Pong)?,
            (_, _, Frame::Ping | Frame::Pong) => {}
            (Side::Gen, Stage::Unwelcomed, Frame::Welcome(rank_id)) => {
                self.stage = Stage::Unbound;
                return Ok(Heard::Welcome(rank_id));
            }
            (Side::Ctx, Stage::Unbound, Frame::Discover) if !self.discovered => {
                self.discovered = true;
                connection.queue(&Frame::Directory(ends.host.members.clone()))?;
            }
            (Side::Gen, Stage::Unbound, Frame::Directory(members)) => {
                return Ok(Heard::Directory(members));
            }
            (_, _, frame) => return self.negotiate(frame, ends),
        }
        Ok(Heard::Nothing)
    }

    fn negotiate(&mut self, frame: Frame, mut ends: Ends) -> Result<Heard> {
        match (self.side, std::mem::replace(&mut self.stage, Stage::Unbound), frame) {
            (Side::Ctx, Stage::Unbound, Frame::Bind { rank, layout, routes }) => {
                // With no byte wanted twice, an ask costs no more than its send's size.
                let ascend =
                    |a: &HeadRoute, b: &HeadRoute| (a.dst, a.heads.end) <= (b.dst, b.heads.start);
                ensure!(
                    routes.is_sorted_by(ascend),
                    Protocol,
                    "routes overlap or are out of order"
                );
                let binding = Binding { rank, layout, routes };
                if binding.routes.is_empty() {
                    return self.open_idle(binding, ends);
                }
                self.stage = Stage::Answering(binding, None);
                Ok(Heard::Nothing)
            }
            (_, Stage::Answering(binding, _), Frame::Propose { backend, terms }) => {
                self.proposals += 1;
                ensure!(self.proposals <= MAX_PROPOSALS, Protocol, "too many proposals");
                let (reply, transport) = match Self::answer(&backend, &terms, &mut ends) {
                    Ok((terms, transport)) => (Frame::Accept(terms), Some(transport)),
                    Err(why) => (Frame::Reject(why), None),
                };
                self.exported = transport
                    .as_ref()
                    .is_some_and(|transport| transport.backend == Some(Backend::Cuda));
                self.stage = Stage::Answering(binding, transport);
                ends.connection.queue(&reply).map(|()| Heard::Nothing)
            }
            (_, Stage::Answering(binding, Some(transport)), Frame::Commit { why }) => {
                self.open(binding, transport, printable(&why), ends)
            }
            (_, Stage::Proposing(mut search, proposal), Frame::Accept(terms)) => {
                let (backend, source) = (proposal.backend, Some(&*search.binding.layout));
                match ends.host.backends.attach(proposal, &terms, source, ends.connection) {
                    Ok(transport) => self.commit(search, transport, ends),
                    Err(why) => {
                        // Ctx may have died since it accepted. Then asking again gets no answer,
                        // and it is reported as lost rather than as incompatible.
                        if !std::mem::replace(&mut search.retried, true) {
                            search.untried.push_back(backend);
                        }
                        let refusal = format!("{backend}: {}", why.detail());
                        if !search.refusals.contains(&refusal) {
                            search.refusals.push(refusal);
                        }
                        self.propose(search, ends)
                    }
                }
            }
            (_, Stage::Proposing(mut search, proposal), Frame::Reject(why)) => {
                search.refusals.push(format!("{} on ctx: {}", proposal.backend, why.detail()));
                self.propose(search, ends)
            }
            (_, stage, frame) => {
                self.stage = stage;
                Err(frame.out_of_turn("the link's next step"))
            }
        }
    }

    /// On gen: says what this rank takes from the peer, and starts looking for a back end.
    pub fn bind(&mut self, binding: Binding, ends: Ends) -> Result<Heard> {
        let (rank, layout) = (ends.host.rank_id.rank, ends.host.backends.pool().shared_layout());
        ends.connection.queue(&Frame::Bind { rank, layout, routes: binding.routes.clone() })?;
        if binding.routes.is_empty() {
            return self.open_idle(binding, ends);
        }
        let untried = ends.host.config.backends.iter().copied().collect();
        self.propose(Search { binding, untried, refusals: Vec::new(), retried: false }, ends)
    }

    fn propose(&mut self, mut search: Search, ends: Ends) -> Result<Heard> {
        while let Some(backend) = search.untried.pop_front() {
            search.untried.retain(|&later| later != backend);
            match ends.host.backends.propose(Side::Gen, backend, is_loopback(&ends.peer)) {
                Err(why) => search.refusals.push(format!("{backend}: {}", why.detail())),
                Ok(proposal) => {
                    let terms = proposal.terms.clone();
                    self.stage = Stage::Proposing(search, proposal);
                    ends.connection
                        .queue(&Frame::Propose { backend: backend.name().into(), terms })?;
                    return Ok(Heard::Nothing);
                }
            }
        }
        let refusals = search.refusals.join("; ");
        Ok(Heard::NoBackend(error!(
            Incompatible,
            "backends: the two sides share none ({refusals})"
        )))
    }

    fn answer(backend: &str, theirs: &Terms, ends: &mut Ends) -> Result<(Terms, Transport)> {
        let proposal =
            ends.host.backends.propose(Side::Ctx, backend.parse()?, is_loopback(&ends.peer))?;
        Ok((
            proposal.terms.clone(),
            ends.host.backends.attach(proposal, theirs, None, ends.connection)?,
        ))
    }

    fn commit(&mut self, search: Search, transport: Transport, ends: Ends) -> Result<Heard> {
        let why = if search.refusals.is_empty() {
            "gen's first choice".into()
        } else {
            search.refusals.join("; ")
        };
        if transport.backend == Some(Backend::Tcp) {
            ends.connection.expect_chunks();
        }
        ends.connection.queue(&Frame::Commit { why: why.clone() })?;
        self.open(search.binding, transport, why, ends)
    }

    fn open_idle(&mut self, binding: Binding, ends: Ends) -> Result<Heard> {
        self.open(binding, Transport::IDLE, "the two ranks share no bytes".into(), ends)
    }

    fn open(
        &mut self,
        binding: Binding,
        transport: Transport,
        why: String,
        ends: Ends,
    ) -> Result<Heard> {
        let (pool, side, rank) = (ends.host.backends.pool(), self.side, binding.rank);
        let mapped = if let TransportKind::Mapped(Some(mapping)) = &transport.kind {
            mapping.bases()
        } else {
            &[]
        };
        let (ours, theirs) = ((pool.shared_layout(), &pool.bases()[..]), (binding.layout, mapped));
        let pairing = match side {
            Side::Ctx => Pairing::new(ours, theirs, &binding.routes),
            Side::Gen => Pairing::new(theirs, ours, &binding.routes),
        }?;
        let (address, backend, description) =
            (ends.peer.to_string(), transport.backend, transport.describe());
        let channel = Channel::new(ends.id, side, rank, pairing, transport);
        self.stage = Stage::Bound(channel.link());
        Ok(Heard::Bound(
            Box::new(channel),
            LinkStatus { side, address, rank, backend, transport: description, why },
        ))
    }
}
