//! The lookups and connections between gen and the ctx team.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;

use kvferry::Backend;
use kvferry::internals::proto::Attempt;
use kvferry::internals::proto::link::LinkId;
use kvferry::internals::wire::Frame;

/// A lookup or a dial.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub address: SocketAddr,
    /// The attempts that were waiting for links when it began. Only they may get its failure.
    pub waiting: BTreeSet<Attempt>,
}

/// One direction of a connection.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stream {
    pub frames: VecDeque<Frame>,
    /// Nothing follows these frames but the end of the stream.
    pub ended: bool,
    /// The reader has closed the connection.
    pub abandoned: bool,
}

impl Stream {
    pub fn push(&mut self, frame: Frame) {
        if !self.ended && !self.abandoned {
            self.frames.push_back(frame);
        }
    }

    pub fn is_readable(&self) -> bool {
        !self.abandoned && (self.ended || !self.frames.is_empty())
    }

    pub fn abandon(&mut self) {
        *self = Self { frames: VecDeque::new(), ended: true, abandoned: true };
    }
}

/// The ctx rank that has accepted a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Callee {
    pub rank: usize,
    pub instance: u64,
    pub link: LinkId,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Wire {
    pub target: Target,
    /// Absent until the greeting, which is one step.
    pub callee: Option<Callee>,
    pub to_ctx: Stream,
    pub to_gen: Stream,
    /// The back end that gen has opened it with.
    pub backend: Option<Backend>,
    /// How many frames gen has sent.
    pub sent: u8,
}

impl Wire {
    pub fn new(target: Target) -> Self {
        let (to_ctx, to_gen) = Default::default();
        Self { target, callee: None, to_ctx, to_gen, backend: None, sent: 0 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Network {
    pub lookups: BTreeMap<u64, Target>,
    /// By gen's number for the link.
    pub wires: BTreeMap<LinkId, Wire>,
}

impl Network {
    /// The connection that a running ctx rank knows by this number.
    pub fn accepted_as(&mut self, callee: Callee) -> Option<&mut Wire> {
        self.wires.values_mut().find(|wire| wire.callee == Some(callee))
    }

    pub fn is_quiet(&self) -> bool {
        self.wires.values().all(|wire| !wire.to_ctx.is_readable() && !wire.to_gen.is_readable())
    }

    /// Forgets the connections that no end has open.
    pub fn sweep(&mut self) {
        let ctx_has = |wire: &Wire| wire.callee.is_some() && !wire.to_ctx.abandoned;
        self.wires.retain(|_, wire| !wire.to_gen.abandoned || ctx_has(wire));
    }
}
