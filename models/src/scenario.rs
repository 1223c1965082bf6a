//! The bounds of one model: its teams, its requests, and what may go wrong.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;

use kvferry::{RequestId, Side};

use crate::rank::MOST;
use crate::{Case, Property};

/// Something that may go wrong. Each occurrence spends one unit of a scenario's budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fault {
    /// The caller cancels a request or ends a hold, or a readiness event fails.
    Cancel,
    /// The caller drops a handle.
    Abandon,
    /// A ctx rank rejects a request, or a gen team declines its ticket.
    Refuse,
    /// A rank's caller submits nothing more, though it still polls.
    Quit,
    /// A rank shuts down.
    Stop,
    /// A rank dies. Its team restarts as a new instance once the other ranks have stopped.
    Crash,
    /// One end finds a link broken. The other end finds out later.
    Break,
    /// Gen cannot connect.
    Unreachable,
    /// A timer fires although something else could still happen.
    Timer,
    /// An operation fails.
    Error,
    /// An operation never ends.
    Stall,
    /// An operation lands wrong bytes and reports success. It needs checksums.
    Corrupt,
}

impl Fault {
    /// Every kind.
    pub const ALL: &[Self] = &[
        Self::Cancel,
        Self::Abandon,
        Self::Refuse,
        Self::Quit,
        Self::Stop,
        Self::Crash,
        Self::Break,
        Self::Unreachable,
        Self::Timer,
        Self::Error,
        Self::Stall,
        Self::Corrupt,
    ];

    /// The kinds that the peer is told about, so that nobody has to wait for a deadline.
    pub const ANNOUNCED: &[Self] = &[Self::Cancel, Self::Abandon, Self::Refuse, Self::Error];
}

/// How bytes cross links.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Links {
    /// Gen reads ctx's blocks.
    Mapped,
    /// Ctx pushes chunks.
    Streamed,
    /// Mapped between ranks of equal parity, and streamed between the others.
    Mixed,
}

/// Where a ticket comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TicketKind {
    /// Ctx issues it.
    Issued,
    /// `Ticket::for_instance`.
    Unstamped,
    /// `Ticket::new`.
    Plain,
}

/// One entry in a gen rank's script.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receive {
    /// The index of the send whose content is wanted.
    pub send: u8,
    /// Where its ticket comes from.
    pub ticket: TicketKind,
    /// Its own id, if that is not the ticket's.
    pub id: Option<RequestId>,
    /// Its length.
    pub tokens: u32,
    /// The send may be longer.
    pub prefix: bool,
    /// The caller declines in place of receiving, and that is no fault.
    pub declines: bool,
}

impl Receive {
    /// A receive of one token, under the ticket's id.
    pub const fn of(send: u8, ticket: TicketKind) -> Self {
        Self { send, ticket, id: None, tokens: 1, prefix: false, declines: false }
    }

    /// Whether a send of this length can serve it.
    pub(crate) fn fits(&self, tokens: u32) -> bool {
        self.tokens == tokens || (self.prefix && self.tokens < tokens)
    }
}

/// One model.
#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    /// Its name on the command line.
    pub name: &'static str,
    /// Ranks in the ctx team. They are numbered first.
    pub ctx: u8,
    /// Ranks in each gen team.
    pub gen_size: u8,
    /// Gen teams, which all run the same script.
    pub gen_teams: u8,
    /// How bytes cross links.
    pub links: Links,
    /// The id of each send, in order. Each has its own content.
    pub sends: &'static [RequestId],
    /// The receives, in order.
    pub receives: &'static [Receive],
    /// If there are any, the receives of every gen rank but a team's first. The ids are the same.
    pub other_receives: &'static [Receive],
    /// The sides whose ranks do not vote.
    pub independent: &'static [Side],
    /// Each send's length.
    pub tokens: u32,
    /// How many receivers each send counts, if it outlives receives.
    pub receivers: Option<u32>,
    /// The gen ranks, by their place in a team, that may hold a ticket before they use it.
    pub holders: &'static [u8],
    /// How many times a gen rank may decline the ticket of its latest receive.
    pub declines: u8,
    /// A send's table has an entry for each part, and starts with only the first.
    pub grows: bool,
    /// Blocks in each pool. A request takes one, as soon as one is free.
    pub blocks: u8,
    /// Parts that each send is marked ready in.
    pub parts: u8,
    /// Tickets are issued as early as they can be, so asks may come before sends. Otherwise they
    /// are issued with the send.
    pub gen_first: bool,
    /// Operations report a digest of what they moved. Otherwise safety gets no help from it.
    pub checksums: bool,
    /// Readiness events, connecting, ctx's idle operations and frames for ended requests take
    /// time. Otherwise each happens at once.
    pub slow: bool,
    /// The pairs whose frames and copies take no time. Pair `n` is ctx rank `n % ctx` and gen rank
    /// `n / ctx`.
    pub instant: &'static [u8],
    /// Ranks cast and tally at moments of their own. Otherwise a round is one step.
    pub split_rounds: bool,
    /// The core's limits on parked asks, holds and remembered sends.
    pub capacity: usize,
    /// How much of that limit each ask takes up, by the number of its ranges.
    pub ask_weight: usize,
    /// The most faults in one run.
    pub budget: u8,
    /// The kinds that they are drawn from.
    pub faults: &'static [Fault],
    /// If set, no other property is checked, so that none can hide this one by breaking first.
    pub only: Option<Property>,
    /// Hard cases that some run must reach.
    pub reaches: &'static [Case],
    /// How many states there are. A model that shrinks by accident fails on this.
    pub states: usize,
}

impl Scenario {
    /// How many ranks there are.
    pub fn ranks(&self) -> u8 {
        self.ctx + self.gen_size * self.gen_teams
    }

    /// Which end of the transfers a rank is.
    pub fn side(&self, rank: u8) -> Side {
        if rank < self.ctx { Side::Ctx } else { Side::Gen }
    }

    /// The ranks of a rank's team.
    pub fn team(&self, rank: u8) -> Range<u8> {
        let Some(offset) = rank.checked_sub(self.ctx) else { return 0..self.ctx };
        let first = rank - offset % self.gen_size;
        first..first + self.gen_size
    }

    /// A rank's name in diagrams.
    pub fn label(&self, rank: u8) -> String {
        rank.checked_sub(self.ctx).map_or(format!("ctx{rank}"), |rank| format!("gen{rank}"))
    }

    /// How many ctx and gen pairs there are. Link `n` is connection `n / pairs` of its pair.
    pub fn pairs(&self) -> u8 {
        self.ctx * (self.ranks() - self.ctx)
    }

    /// The ctx rank and the gen rank that a link joins.
    pub fn ends(&self, link: u8) -> [u8; 2] {
        let pair = link % self.pairs();
        [pair % self.ctx, self.ctx + pair / self.ctx]
    }

    /// The core's name for a link.
    pub fn link(&self, link: u8) -> kvferry::internals::proto::Link {
        let [from, to] = self.ends(link);
        let streamed = match self.links {
            Links::Mixed => (from + to - self.ctx) % 2 == 1,
            links => links == Links::Streamed,
        };
        kvferry::internals::proto::Link { id: link.into(), streamed }
    }

    pub(crate) fn checks(&self, property: Property) -> bool {
        self.only.is_none_or(|only| only == property)
    }

    pub(crate) fn is_instant(&self, link: u8) -> bool {
        !self.instant.is_empty() && self.instant.contains(&(link % self.pairs()))
    }

    /// The id of a request in one side's script, unless the script is shorter.
    pub fn id(&self, side: Side, request: u8) -> Option<RequestId> {
        let send = match side {
            Side::Ctx => request,
            Side::Gen => match *self.receives.get(usize::from(request))? {
                Receive { id: Some(id), .. } => return Some(id),
                Receive { send, .. } => send,
            },
        };
        self.sends.get(usize::from(send)).copied()
    }

    /// A gen rank's receives.
    pub(crate) fn script(&self, rank: u8) -> &'static [Receive] {
        let first = rank == self.team(rank).start;
        if first || self.other_receives.is_empty() { self.receives } else { self.other_receives }
    }

    /// Whether a rank's team votes.
    pub(crate) fn votes(&self, rank: u8) -> bool {
        self.team(rank).len() > 1 && !self.independent.contains(&self.side(rank))
    }

    /// The bit that stands for a request of a rank's team. Send `n` has bit `n`.
    pub(crate) fn bit(&self, rank: u8, request: u8) -> u16 {
        let team = rank.checked_sub(self.ctx).map_or(0, |offset| 1 + offset / self.gen_size);
        1 << (team * MOST as u8 + request)
    }

    /// The bits of a gen rank's receives of one send.
    pub(crate) fn receives_of(&self, send: u8, rank: u8) -> u16 {
        let own = (0..).zip(self.script(rank)).filter(|(_, receive)| receive.send == send);
        own.map(|(request, _)| self.bit(rank, request)).sum()
    }

    /// Each send has as many receivers as it waits for, so without a fault none needs its deadline.
    pub(crate) fn is_supplied(&self) -> bool {
        (0..self.sends.len() as u8).all(|send| {
            let own = self.receives.iter().filter(|receive| receive.send == send);
            let ids: BTreeSet<_> = own.map(|receive| receive.id).collect();
            ids.len() as u32 * u32::from(self.gen_teams) >= self.receivers.unwrap_or(1)
        })
    }

    /// Each send has one receive, and every failure reaches the other side as a frame.
    pub(crate) fn is_announced(&self) -> bool {
        let wanted = self.receives.iter().map(|receive| usize::from(receive.send));
        wanted.eq(0..self.sends.len())
            && (self.gen_teams, self.receivers) == (1, None)
            && self.other_receives.is_empty()
            && self.receives.iter().all(|receive| receive.ticket != TicketKind::Plain)
            && self.faults.iter().all(|fault| Fault::ANNOUNCED.contains(fault))
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ctx, gen_size, gen_teams, links, sends, blocks, parts, budget, .. } = self;
        write!(f, "{ctx} ctx x {gen_teams} team(s) of {gen_size} gen, {links:?} links, ")?;
        write!(f, "send ids {sends:?}, {} receive(s), ", self.receives.len())?;
        write!(f, "{blocks} block(s), {parts} part(s), ")?;
        for (on, feature) in [
            (self.gen_first, "gen first"),
            (self.checksums, "checksums"),
            (self.independent.contains(&Side::Ctx), "independent ctx"),
            (self.independent.contains(&Side::Gen), "independent gen"),
            (self.receivers.is_some(), "receivers"),
            (!self.holders.is_empty(), "holds"),
            (self.declines > 0, "further declines"),
            (self.grows, "growing tables"),
            (self.slow, "slow gates"),
            (self.split_rounds, "split rounds"),
        ] {
            if on {
                write!(f, "{feature}, ")?;
            }
        }
        if !self.instant.is_empty() {
            write!(f, "no delay on pairs {:?}, ", self.instant)?;
        }
        if self.faults == Fault::ALL {
            write!(f, "up to {budget} fault(s) of any kind")
        } else {
            write!(f, "up to {budget} fault(s) of {:?}", self.faults)
        }
    }
}
