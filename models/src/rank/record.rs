//! A record of what a rank has heard and said, kept apart from its core. The core's decisions are
//! checked against it.

use std::collections::{BTreeMap, BTreeSet};

use kvferry::internals::proto::{Attempt, Flow, Input, Link, Output, ReceiveName, ToCtx, ToGen};
use kvferry::{Cause, RequestId};

use super::Lease;

/// A gen team's instance, and its name for one try of a receive.
pub(super) type Try = (u64, ReceiveName);

/// What has crossed one flow of a live request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Exchange {
    /// On ctx, who asked.
    pub asker: Option<Try>,
    pub read: bool,
    /// Noted on gen alone.
    pub sealed: bool,
    pub confirmed: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Record {
    pub flows: BTreeMap<Flow, Exchange>,
    /// The asks that have had no answer, each with its send's id.
    pub asks: BTreeMap<(Link, Attempt), (RequestId, Try)>,
    /// The holds that ctx has heard and not revoked, each with its send's id.
    pub granted: BTreeMap<(Link, Attempt), RequestId>,
    /// The receivers that have declined a send which counts them.
    pub declined: BTreeSet<(u64, RequestId)>,
    /// The ids that must be refused: the team ended them without some rank, or this independent
    /// ctx has taken them.
    pub barred: BTreeSet<RequestId>,
}

impl Record {
    pub fn is_held(&self, id: RequestId) -> bool {
        self.granted.values().any(|&held| held == id)
    }

    pub fn flows_of(&self, attempt: Attempt) -> impl Iterator<Item = (Link, Exchange)> + Clone {
        let own = self.flows.iter().filter(move |(flow, _)| flow.attempt == attempt);
        own.map(|(flow, &exchange)| (flow.link, exchange))
    }

    /// The flow that a frame names.
    pub fn flow(&self, link: Link, label: Attempt) -> Option<Flow> {
        self.flows.keys().copied().find(|flow| (flow.link, flow.label) == (link, label))
    }

    pub fn exchange(&mut self, link: Link, label: Attempt) -> Option<&mut Exchange> {
        self.flows.get_mut(&self.flow(link, label)?)
    }

    /// Forgets one of ctx's flows, and those of the same try of the same send.
    pub fn drop_try(&mut self, link: Link, label: Attempt) {
        let own = self.flow(link, label).map(|flow| (flow.attempt, self.flows[&flow].asker));
        self.flows.retain(|flow, exchange| Some((flow.attempt, exchange.asker)) != own);
    }

    /// The receivers of a send with one try that all `size` ranks have read, and confirmed if they
    /// must.
    pub fn served(&self, send: Attempt, size: u8, confirms: bool) -> BTreeSet<(u64, RequestId)> {
        let finished = self.flows_of(send).filter(|(_, it)| it.read && (it.confirmed || !confirms));
        let tries = finished.filter_map(|(_, exchange)| exchange.asker);
        let whole =
            |one: &Try| tries.clone().filter(|other| other == one).count() == usize::from(size);
        tries.clone().filter(whole).map(|(instance, name)| (instance, name.id)).collect()
    }

    pub fn heard(&mut self, input: &Input, counts_receivers: bool) {
        match *input {
            Input::FromGen(link, ref frame) => self.heard_gen(link, frame, counts_receivers),
            Input::FromCtx(link, ToGen::Sealed { attempt, .. }) => {
                self.exchange(link, attempt).into_iter().for_each(|it| it.sealed = true);
            }
            Input::LinkDown(link, _) => {
                self.asks.retain(|key, _| key.0 != link);
                self.granted.retain(|key, _| key.0 != link);
            }
            _ => {}
        }
    }

    fn heard_gen(&mut self, link: Link, frame: &ToCtx, counts_receivers: bool) {
        match *frame {
            ToCtx::Ask(ref ask) => {
                let asker = (ask.rank_id.instance, ask.receive);
                self.asks.insert((link, ask.attempt), (ask.id, asker));
            }
            ToCtx::Read { attempt, .. } => {
                self.exchange(link, attempt).into_iter().for_each(|it| it.read = true);
            }
            ToCtx::Confirm { attempt, .. } => {
                self.exchange(link, attempt).into_iter().for_each(|it| it.confirmed = true);
            }
            ToCtx::Withdraw { attempt, .. } => {
                self.asks.remove(&(link, attempt));
                self.drop_try(link, attempt);
            }
            ToCtx::Decline(ref decline) => {
                if counts_receivers && decline.reason.cause() == Cause::Declined {
                    self.declined.insert((decline.instance, decline.receive.id));
                }
            }
            ToCtx::Hold { id, attempt, .. } => drop(self.granted.insert((link, attempt), id)),
            ToCtx::Release { attempt, .. } => drop(self.granted.remove(&(link, attempt))),
        }
    }

    pub fn said(&mut self, output: &Output<Lease>) {
        match *output {
            Output::Open(flow, _) => {
                let asker = self.asks.remove(&(flow.link, flow.label)).map(|ask| ask.1);
                let replaces = |(old, new): (Try, Try)| {
                    (old.0, old.1.id) == (new.0, new.1.id) && old.1.retry < new.1.retry
                };
                self.flows.retain(|other, it| {
                    other.attempt != flow.attempt || !it.asker.zip(asker).is_some_and(replaces)
                });
                self.flows.insert(flow, Exchange { asker, ..Exchange::default() });
            }
            Output::ToCtx(link, ToCtx::Read { attempt, .. }) => {
                self.exchange(link, attempt).into_iter().for_each(|it| it.read = true);
            }
            Output::ToGen(link, ToGen::Revoke { attempt, .. }) => {
                self.asks.remove(&(link, attempt));
                self.granted.remove(&(link, attempt));
            }
            _ => {}
        }
    }
}
