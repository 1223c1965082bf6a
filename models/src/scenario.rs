//! The bounds of one model: its teams, its requests, and what may go wrong.

use std::fmt;
use std::ops::Range;

use kvferry::{RequestId, Side};

use crate::Case;

/// Something that may go wrong. Each occurrence spends one unit of a scenario's budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fault {
    /// The caller cancels a request, or its readiness event fails.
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

/// One receive in each gen rank's script.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receive {
    /// The index of the send whose content is wanted.
    pub send: u8,
    /// Ctx issued the ticket. Otherwise it comes from `Ticket::new`.
    pub stamped: bool,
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
    /// The core's limits on parked asks and on remembered sends.
    pub capacity: usize,
    /// The most faults in one run.
    pub budget: u8,
    /// The kinds that they are drawn from.
    pub faults: &'static [Fault],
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

    pub(crate) fn is_instant(&self, link: u8) -> bool {
        !self.instant.is_empty() && self.instant.contains(&(link % self.pairs()))
    }

    /// The id of a request in one side's script, unless the script is shorter.
    pub fn id(&self, side: Side, request: u8) -> Option<RequestId> {
        let send = match side {
            Side::Ctx => request,
            Side::Gen => self.receives.get(usize::from(request))?.send,
        };
        self.sends.get(usize::from(send)).copied()
    }

    /// Each send has exactly one receive, so nothing but a fault can fail a request.
    pub(crate) fn is_matched(&self) -> bool {
        let wanted = self.receives.iter().map(|receive| usize::from(receive.send));
        self.gen_teams == 1 && wanted.eq(0..self.sends.len()) && self.capacity >= self.sends.len()
    }

    /// Every failure reaches the other side as a frame.
    pub(crate) fn is_announced(&self) -> bool {
        self.is_matched()
            && self.receives.iter().all(|receive| receive.stamped)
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
