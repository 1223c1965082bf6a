//! A rank's open connections: their handshakes, their limits and their ends.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use super::dialler::{Dialler, Milestone};
use super::listener::Listener;
use super::teams::Detour;
use super::{Binding, Closure, HandshakeEvent, LinkConfig, LinkId, LinkOutput, LinkOutputs};
use crate::error::error;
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
    /// On ctx, the ticks since gen's last frame. None while the link may not be asked to close.
    idle: Option<u64>,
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
    /// Accepted connections that have not been welcomed. They do not count as links.
    strangers: BTreeSet<LinkId>,
    /// The strangers that have proved the secret, and wait for room.
    queued: BTreeSet<LinkId>,
    /// The links whose gen has yet to answer Vacate, and whether a tick has passed since.
    unanswered: BTreeMap<LinkId, bool>,
}

impl Connections {
    pub fn new(config: Arc<LinkConfig>, next_id: LinkId) -> Self {
        let (open, strangers, queued, unanswered) = Default::default();
        Self { config, next_id, open, strangers, queued, unanswered }
    }

    pub fn ids(&self) -> impl Iterator<Item = LinkId> {
        self.open.keys().copied()
    }

    /// A bound link and its wire version.
    pub fn bound(&self, id: LinkId) -> Option<(Link, u16)> {
        let open = self.open.get(&id)?;
        open.bound().zip(open.version)
    }

    pub fn peer(&self, id: LinkId) -> Option<SocketAddr> {
        self.open.get(&id).map(|open| open.peer)
    }

    pub fn fresh_id(&mut self) -> LinkId {
        self.next_id += 1;
        self.next_id - 1
    }

    fn insert(&mut self, peer: SocketAddr, handshake: Handshake) -> LinkId {
        let id = self.fresh_id();
        self.open.insert(id, OpenLink { peer, version: None, handshake, idle: None });
        id
    }

    pub fn has_room(&self) -> bool {
        self.open.len() - self.strangers.len() < self.config.max_peers
    }

    pub fn no_room(&self) -> Error {
        error!(Busy, "no room for more than {} links (max_peers)", self.config.max_peers)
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

    pub fn dial(&mut self, peer: SocketAddr, out: &mut LinkOutputs) -> LinkId {
        let id = self.insert(peer, Handshake::Gen(Dialler::Greeting));
        out.push_back(LinkOutput::Connect(id, peer));
        id
    }

    /// After an error, the caller closes the link.
    pub fn handle(
        &mut self,
        id: LinkId,
        event: HandshakeEvent,
        out: &mut LinkOutputs,
    ) -> Result<Option<Milestone>> {
        let Some(open) = self.open.get_mut(&id) else { return Ok(None) };
        if let HandshakeEvent::Greeted { version } = event {
            open.version = Some(version);
        }
        match (&mut open.handshake, event) {
            (Handshake::Gen(end), event) => return end.handle(id, event, out),
            (Handshake::Ctx(Listener::Greeting), HandshakeEvent::Greeted { .. }) => {
                self.queued.insert(id);
            }
            (Handshake::Ctx(Listener::Bound(_)), HandshakeEvent::Frame(Frame::InUse)) => {
                self.unanswered.remove(&id);
                open.idle = None;
            }
            (Handshake::Ctx(Listener::Bound(_)), HandshakeEvent::Frame(Frame::Unused)) => {
                open.idle = Some(0);
            }
            (Handshake::Ctx(end), event) => {
                let was_bound = matches!(end, Listener::Bound(_));
                end.handle(id, event, &self.config, out)?;
                // A gen of version 1 cannot be asked, so it keeps its link (R41).
                let may_ask = matches!(end, Listener::Bound(_)) && open.version >= Some(2);
                open.idle = if was_bound { open.idle.and(Some(0)) } else { may_ask.then_some(0) };
            }
        }
        Ok(None)
    }

    pub fn queued(&self) -> usize {
        self.queued.len()
    }

    pub fn welcome_queued(&mut self, out: &mut LinkOutputs) {
        if let Some(id) = self.queued.pop_first()
            && let Some(open) = self.open.get_mut(&id)
        {
            self.strangers.remove(&id);
            let version = open.version.unwrap_or_default();
            open.handshake = Handshake::Ctx(Listener::welcome(id, version, &self.config, out));
        }
    }

    /// Refuses the caller that came last. Says whether there was one.
    pub fn refuse_queued(&mut self, out: &mut LinkOutputs) -> bool {
        self.queued.last().copied().and_then(|id| self.close(id, self.no_room(), out)).is_some()
    }

    pub fn unanswered(&self) -> usize {
        self.unanswered.len()
    }

    /// Asks the gen that has been quiet longest to close its link. Says whether there was one.
    pub fn ask_idlest(&mut self, out: &mut LinkOutputs) -> bool {
        let idle = self.open.iter().filter_map(|(&id, open)| Some((Reverse(open.idle?), id)));
        idle.min().map(|(_, id)| self.ask_to_vacate(id, out)).is_some()
    }

    /// Ctx never closes an idle link itself, since an ask may be on its way (R41).
    fn ask_to_vacate(&mut self, id: LinkId, out: &mut LinkOutputs) {
        self.open.entry(id).and_modify(|open| open.idle = None);
        self.unanswered.insert(id, false);
        out.push_back(LinkOutput::Send(id, Frame::Vacate));
    }

    pub fn tick(&mut self, out: &mut LinkOutputs) {
        // A gen that lets a whole tick pass without an answer is not waited for.
        self.unanswered.retain(|_, ticked| !std::mem::replace(ticked, true));
        let expires = |(&id, open): (&LinkId, &mut OpenLink)| {
            self.config.expires(open.idle.as_mut()?).then_some(id)
        };
        for id in self.open.iter_mut().filter_map(expires).collect::<Vec<_>>() {
            self.ask_to_vacate(id, out);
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

    /// For a trial's link that has just been welcomed.
    pub fn try_out(&mut self, id: LinkId, detour: &Detour, out: &mut LinkOutputs) {
        if let Some(open) = self.open.get_mut(&id) {
            open.handshake = Handshake::Gen(Dialler::try_out(id, detour, &self.config, out));
        }
    }

    /// Returns how the connection ended, unless it was closed already.
    pub fn close(&mut self, id: LinkId, error: Error, out: &mut LinkOutputs) -> Option<Closure> {
        let open = self.open.remove(&id)?;
        self.strangers.remove(&id);
        self.queued.remove(&id);
        self.unanswered.remove(&id);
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

    /// Closes a link that no request has.
    pub fn close_unneeded(&mut self, id: LinkId, out: &mut LinkOutputs) {
        self.close(id, error!(ShutDown, "the link is no longer needed"), out);
    }
}
