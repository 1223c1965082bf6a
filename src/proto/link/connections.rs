//! A rank's open connections: their handshakes, their limits and their ends.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use super::dialler::{Dialler, Milestone};
use super::listener::Listener;
use super::{Binding, Closure, HandshakeEvent, LinkConfig, LinkId, LinkOutput, LinkOutputs};
use crate::error::{ensure, error};
use crate::proto::{Input, Link};
use crate::wire::Frame;
use crate::{Cause, Error, Origin, Result};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Handshake {
    Ctx(Listener),
    Gen(Dialler),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct OpenLink {
    peer: SocketAddr,
    /// The wire version, once the greeting is complete.
    version: Option<u16>,
    handshake: Handshake,
}

impl OpenLink {
    fn bound(&self) -> Option<Link> {
        match self.handshake {
            Handshake::Ctx(Listener::Bound(link)) | Handshake::Gen(Dialler::Bound(link)) => {
                Some(link)
            }
            _ => None,
        }
    }

    fn closure(&self, error: &Error) -> Closure {
        let never_reached = self.handshake == Handshake::Gen(Dialler::Greeting);
        let (cause, counted_as) = match (error.cause(), error.origin()) {
            (Cause::PeerLost, _) if never_reached => (Cause::Unreachable, Cause::Unreachable),
            (Cause::ShutDown, Origin::Peer) => (Cause::PeerLost, Cause::ShutDown),
            (cause, _) => (cause, cause),
        };
        let detail = format!("{} (link with {})", error.detail(), self.peer);
        let error = Error::new(cause, detail).at(error.origin());
        Closure { error, counted_as, greeted: self.version.is_some() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Connections {
    config: Arc<LinkConfig>,
    next_id: LinkId,
    open: BTreeMap<LinkId, OpenLink>,
    /// Accepted connections that have not proved the secret yet.
    strangers: BTreeSet<LinkId>,
    /// Links that get no new request, and whether each had no flow at the last tick.
    retired: BTreeMap<LinkId, bool>,
}

impl Connections {
    pub fn new(config: Arc<LinkConfig>, next_id: LinkId) -> Self {
        let (open, strangers, retired) = Default::default();
        Self { config, next_id, open, strangers, retired }
    }

    pub fn ids(&self) -> impl Iterator<Item = LinkId> {
        self.open.keys().copied()
    }

    /// A bound link and its wire version.
    pub fn bound(&self, id: LinkId) -> Option<(Link, u16)> {
        let open = self.open.get(&id)?;
        open.bound().zip(open.version)
    }

    pub fn fresh_id(&mut self) -> LinkId {
        self.next_id += 1;
        self.next_id - 1
    }

    fn insert(&mut self, peer: SocketAddr, handshake: Handshake) -> LinkId {
        let id = self.fresh_id();
        self.open.insert(id, OpenLink { peer, version: None, handshake });
        id
    }

    pub fn check_room(&self, more: usize) -> Result<()> {
        let (links, limit) = (self.open.len() - self.strangers.len(), self.config.max_peers);
        ensure!(links + more <= limit, Busy, "no room for more than {limit} links (max_peers)");
        Ok(())
    }

    /// The oldest stranger makes way, so that silent connections cannot keep a real peer out.
    pub fn accept(&mut self, peer: SocketAddr, out: &mut LinkOutputs) -> LinkId {
        let limit = self.config.max_half_open;
        if let Some(&oldest) = self.strangers.first().filter(|_| self.strangers.len() >= limit) {
            let error = error!(Busy, "{limit} connections are half open (max_half_open)");
            self.close(oldest, error, out);
        }
        let id = self.insert(peer, Handshake::Ctx(Listener::Greeting));
        self.strangers.insert(id);
        id
    }

    pub fn dial(&mut self, peer: SocketAddr, out: &mut LinkOutputs) -> Result<LinkId> {
        self.check_room(1)?;
        let id = self.insert(peer, Handshake::Gen(Dialler::Greeting));
        out.push_back(LinkOutput::Connect(id, peer));
        Ok(id)
    }

    /// After an error, the caller closes the link.
    pub fn handle(
        &mut self,
        id: LinkId,
        event: HandshakeEvent,
        out: &mut LinkOutputs,
    ) -> Result<Option<Milestone>> {
        if let HandshakeEvent::Greeted { version } = event {
            self.open.entry(id).and_modify(|open| open.version = Some(version));
            if self.strangers.remove(&id) {
                self.check_room(0)?;
            }
        }
        match self.open.get_mut(&id).map(|open| &mut open.handshake) {
            Some(Handshake::Ctx(end)) => end.handle(id, event, &self.config, out).map(|()| None),
            Some(Handshake::Gen(end)) => end.handle(id, event, out),
            None => Ok(None),
        }
    }

    /// For a dialled link that has just been welcomed.
    pub fn discover(&mut self, id: LinkId, out: &mut LinkOutputs) {
        if let Some(open) = self.open.get_mut(&id) {
            open.handshake = Handshake::Gen(Dialler::discover(id, out));
        }
    }

    /// For a dialled link whose peer is known to be the right rank.
    pub fn bind(&mut self, id: LinkId, binding: Binding, out: &mut LinkOutputs) {
        if let Some(open) = self.open.get_mut(&id) {
            open.handshake = Handshake::Gen(Dialler::bind(id, binding, &self.config, out));
        }
    }

    /// Returns how the connection ended, unless it was closed already.
    pub fn close(&mut self, id: LinkId, error: Error, out: &mut LinkOutputs) -> Option<Closure> {
        let open = self.open.remove(&id)?;
        self.strangers.remove(&id);
        self.retired.remove(&id);
        let closure = open.closure(&error);
        if error.origin() == Origin::Local {
            out.push_back(LinkOutput::Send(id, Frame::Bye(error)));
        }
        out.push_back(LinkOutput::Close(id, closure.clone()));
        if let Some(link) = open.bound() {
            out.push_back(LinkOutput::Deliver(Input::LinkDown(link, closure.error.clone())));
        }
        Some(closure)
    }

    /// Closes a link that no request has been given.
    pub fn close_unneeded(&mut self, id: LinkId, out: &mut LinkOutputs) {
        self.close(id, error!(ShutDown, "the link is no longer needed"), out);
    }

    /// Keeps a link open only for the requests that already use it.
    pub fn retire(&mut self, id: LinkId) {
        if self.open.contains_key(&id) {
            self.retired.insert(id, false);
        }
    }

    /// A retired link closes at the second tick in a row that finds it with no flow. The wait is
    /// for a seal, which may follow the end of its flow (R39).
    pub fn close_retired(&mut self, busy: &[LinkId], out: &mut LinkOutputs) {
        let mut spent = Vec::new();
        for (&id, waited) in &mut self.retired {
            let idle = busy.binary_search(&id).is_err();
            if std::mem::replace(waited, idle) && idle {
                spent.push(id);
            }
        }
        spent.into_iter().for_each(|id| self.close_unneeded(id, out));
    }
}
