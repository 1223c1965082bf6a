//! A claim: one receive of a send, as ctx sees it. It has an asker for each gen rank that has asked.

use std::sync::Arc;

use super::{SendData, revoke};
use crate::Error;
use crate::proto::io::Outputs;
use crate::proto::ops::Ops;
use crate::proto::{
    Ask, Attempt, Flow, FlowSpec, Link, Offer, Operation, Output, Part, ReceiveName, RequestId,
    Seal, Tables, ToGen, updates,
};

/// A gen team's instance, and its id for a receive. Retries have the same.
pub(super) type Receiver = (u64, RequestId);

/// Tells one claim from the send's others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct ClaimName {
    pub instance: u64,
    pub receive: ReceiveName,
}

impl ClaimName {
    pub fn receiver(self) -> Receiver {
        (self.instance, self.receive.id)
    }

    /// Whether this is a later try of the same receive.
    pub fn supersedes(self, other: Self) -> bool {
        self.receiver() == other.receiver() && self.receive.retry > other.receive.retry
    }
}

/// One gen rank's part in a claim.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Asker {
    rank: u32,
    pub ops: Ops,
    /// It wants fewer tokens than the send has.
    prefix: bool,
    /// The send's blocks, as its flow knows them.
    tables: Arc<Tables>,
    /// The digest in its Read.
    pub read: Option<u64>,
    pub sealed: bool,
    /// It has yet to say that the receive completed.
    pub unconfirmed: bool,
}

impl Asker {
    /// Opens the flow of an ask.
    pub fn open<R>(
        flow: Flow,
        ask: Ask,
        data: &SendData,
        confirms: bool,
        out: &mut Outputs<R>,
    ) -> Self {
        let (prefix, tables) = (ask.want.tokens < data.tokens, data.tables.clone());
        out.push(Output::Open(flow, FlowSpec { want: ask.want, tables: tables.clone() }));
        let (rank, ops) = (ask.rank_id.rank, Ops::new(flow));
        Self { rank, ops, prefix, tables, read: None, sealed: false, unconfirmed: confirms }
    }

    /// Whether gen's frames with this attempt on this link are this asker's.
    pub fn is(&self, link: Link, attempt: Attempt) -> bool {
        (self.ops.link(), self.ops.flow().label) == (link, attempt)
    }

    /// Whether the whole flow has been moved and read. An error if the digests differ.
    fn check(&self) -> Result<bool, Error> {
        self.ops.agrees_with(self.read)
    }

    /// Whether gen has copies of the send's tables, which growth would leave out of date.
    pub fn has_tables(&self) -> bool {
        !self.ops.link().streamed && self.ops.started() > 0
    }

    /// Offers a part that is ready (R10).
    pub fn offer<R>(&mut self, part: &Part, data: &SendData, out: &mut Outputs<R>) {
        let Flow { link, label, .. } = self.ops.flow();
        let known = std::mem::replace(&mut self.tables, data.tables.clone());
        let grown = known != data.tables;
        let mut offer = Offer::new(label, part.clone());
        offer.aux = data.aux.clone();
        offer.send_tokens = self.prefix.then_some(data.tokens);
        if !self.has_tables() {
            offer.tables = (!link.streamed).then(|| data.tables.clone());
        } else if grown {
            offer.updates = updates::between(&known, &data.tables);
        }
        out.push(Output::ToGen(link, ToGen::Offer(offer)));
        let source = grown.then(|| data.tables.clone());
        self.ops.start(Operation { part: part.clone(), send_tokens: data.tokens, source }, out);
    }

    /// Seals once the blocks have been read for the last time: by ctx's own push, or by gen (R12).
    fn seal_if_due<R>(&mut self, out: &mut Outputs<R>) {
        let Flow { attempt, link, label } = self.ops.flow();
        if let Some(digest) = self.ops.finished()
            && (link.streamed || self.read.is_some())
            && !self.sealed
        {
            self.sealed = true;
            let seal = Seal { digest, send: attempt.0, confirm: self.unconfirmed };
            out.push(Output::ToGen(link, ToGen::Sealed { attempt: label, seal }));
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Claim {
    pub name: ClaimName,
    /// Ranks in the gen team.
    size: u32,
    pub version_1: bool,
    /// In rank order.
    pub askers: Vec<Asker>,
}

impl Claim {
    pub fn new(name: ClaimName, ask: &Ask) -> Self {
        Self {
            name,
            size: ask.rank_id.size,
            version_1: ask.version_1,
            askers: Vec::with_capacity(ask.rank_id.size as usize),
        }
    }

    /// Whether a gen rank has asked already. Version 1 declines name no rank, only their link.
    pub fn has_asker(&self, rank: Option<u32>, link: Link) -> bool {
        self.askers.iter().any(|asker| Some(asker.rank) == rank || asker.ops.link().id == link.id)
    }

    /// Whether an ask with this claim's name is one of those that it lacks.
    pub fn has_room_for(&self, link: Link, ask: &Ask) -> bool {
        self.size == ask.rank_id.size && !self.has_asker(Some(ask.rank_id.rank), link)
    }

    /// Whether every rank of the gen team has asked.
    pub fn is_whole(&self) -> bool {
        self.askers.len() == self.size as usize
    }

    pub fn add(&mut self, asker: Asker) {
        let place = self.askers.partition_point(|other| other.rank < asker.rank);
        self.askers.insert(place, asker);
    }

    pub fn depends_on(&self, link: Link) -> bool {
        let waited_for = |asker: &&Asker| asker.read.is_none() || asker.unconfirmed;
        self.askers.iter().filter(waited_for).any(|asker| asker.ops.link() == link)
    }

    /// Each rank of the gen team that has not finished, and what is awaited from it.
    pub fn awaited(&self) -> impl Iterator<Item = (u32, &'static str)> {
        (0..self.size).filter_map(|rank| match self.askers.iter().find(|it| it.rank == rank) {
            None => Some((rank, "an ask")),
            Some(asker) if asker.check() != Ok(true) => Some((rank, "its read")),
            Some(asker) => asker.unconfirmed.then_some((rank, "its confirmation")),
        })
    }

    /// Whether a rank that has asked is still at work. The other ranks of an independent team may
    /// never ask, and nobody tells ctx if they could not reach it.
    pub fn is_under_way(&self) -> bool {
        self.askers.iter().any(|asker| asker.check() != Ok(true) || asker.unconfirmed)
    }

    pub fn seal_what_is_due<R>(&mut self, out: &mut Outputs<R>) {
        self.askers.iter_mut().for_each(|asker| asker.seal_if_due(out));
    }

    /// Whether every rank of the gen team has read its share, and confirmed if it has to (R14). An
    /// error if one saw other bytes than ctx did.
    pub fn is_served(&self) -> Result<bool, Error> {
        let all_asked = self.is_whole();
        let mut askers = self.askers.iter();
        askers.try_fold(all_asked, |all, asker| Ok(asker.check()? && !asker.unconfirmed && all))
    }

    /// Tells each asker that still waits for a seal (R16), and gives up the flows.
    pub fn revoke<R>(self, reason: &Error, out: &mut Outputs<R>) -> Vec<Ops> {
        for asker in self.askers.iter().filter(|asker| !asker.sealed) {
            out.push(revoke(asker.ops.link(), asker.ops.flow().label, reason.clone()));
        }
        self.askers.into_iter().map(|asker| asker.ops).collect()
    }
}
