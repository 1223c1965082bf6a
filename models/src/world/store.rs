//! Remembers how each state of a rank answers each event. The core is a pure function, so it
//! runs once for each pair however many states of the world hold that rank.

use std::panic::{AssertUnwindSafe, catch_unwind};

use kvferry::Cause;
use kvferry::internals::proto::{ToCtx, ToGen};
use rustc_hash::FxHashMap;

use crate::rank::{Emitted, Event, Frame, Rank, Summary, Turn, Values};
use crate::table::Table;
use crate::{Call, Case, Property, Scenario};

#[derive(Clone, Copy)]
pub(super) struct Reaction {
    pub rank: u32,
    pub broken: Option<Property>,
    pub concerns: u16,
    /// A range of [`Store::emitted`].
    pub emitted: (u32, u32),
}

/// The frames in one direction of a link, oldest first. Number 0 is empty.
pub(super) struct Queue {
    pub head: u32,
    pub rest: u16,
    pub cases: u32,
    /// The bit of [`Summary::closed`] that says that the head comes too late.
    pub addressee: u8,
}

pub(super) struct Store {
    pub values: Values,
    pub ranks: Table<Rank>,
    pub summaries: Vec<Summary>,
    pub emitted: Vec<Emitted>,
    pub queues: Vec<Queue>,
    pushes: FxHashMap<(u16, u32), u16>,
    reactions: FxHashMap<(u32, Event), Reaction>,
}

impl Store {
    pub fn new() -> Self {
        let (values, ranks, summaries, emitted, pushes, reactions) = Default::default();
        let queues = vec![Queue { head: 0, rest: 0, cases: 0, addressee: 0 }];
        Self { values, ranks, summaries, emitted, queues, pushes, reactions }
    }

    pub fn number(&mut self, scenario: &Scenario, rank: Rank) -> u32 {
        let number = self.ranks.number(rank);
        if number as usize == self.summaries.len() {
            self.summaries.push(self.ranks[number].summary(scenario, &mut self.values));
        }
        number
    }

    pub fn react(
        &mut self,
        scenario: &Scenario,
        (from, event): (u32, Event),
        calls: Option<&mut Vec<Call>>,
    ) -> Reaction {
        if let (Some(known), None) = (self.reactions.get(&(from, event)), &calls) {
            return *known;
        }
        let (values, rank) = (&mut self.values, self.ranks[from].clone());
        let (emitted, broken, concerns) = Default::default();
        let mut turn = Turn { scenario, values, rank, emitted, broken, concerns, calls };
        if catch_unwind(AssertUnwindSafe(|| turn.handle(event))).is_err() {
            return Reaction {
                rank: from,
                broken: Some(Property::Orderly),
                concerns,
                emitted: (0, 0),
            };
        }
        let Turn { rank, emitted, broken, concerns, .. } = turn;
        let rank = self.number(scenario, rank);
        let first = self.emitted.len() as u32;
        self.emitted.extend(emitted);
        let reaction = Reaction {
            rank,
            broken: broken.or(self.summaries[rank as usize].broken),
            concerns,
            emitted: (first, self.emitted.len() as u32),
        };
        self.reactions.insert((from, event), reaction);
        reaction
    }

    /// Every queue is built by pushes from the empty one, so equal queues get equal numbers.
    pub fn push(&mut self, queue: u16, frame: u32) -> u16 {
        if let Some(&known) = self.pushes.get(&(queue, frame)) {
            return known;
        }
        let (cause, addressee) = match &self.values.frames[frame] {
            Frame::ToGen(ToGen::Revoke { attempt, reason }) => {
                (Some(reason.cause()), 1 << attempt.0)
            }
            Frame::ToGen(ToGen::Sealed { attempt, .. }) => (None, 1 << attempt.0),
            Frame::ToGen(ToGen::Offer(offer)) => (None, 1 << offer.attempt.0),
            Frame::ToCtx(ToCtx::Withdraw { reason, .. }) => (Some(reason.cause()), 1),
            Frame::ToCtx(ToCtx::Read { .. } | ToCtx::Confirm { .. }) => (None, 1),
            Frame::ToCtx(_) => (None, 0),
        };
        let cases = Case::StaleTicket.bit_if(cause == Some(Cause::StaleTicket))
            | Case::Rival.bit_if(cause == Some(Cause::DuplicateId))
            | Case::Busy.bit_if(cause == Some(Cause::Busy))
            | Case::Mismatch.bit_if(cause == Some(Cause::ChecksumMismatch));
        let longer = match self.queues[usize::from(queue)] {
            _ if queue == 0 => Queue { head: frame, rest: 0, cases, addressee },
            Queue { head, rest, cases: earlier, addressee } => {
                Queue { head, rest: self.push(rest, frame), cases: cases | earlier, addressee }
            }
        };
        let number = u16::try_from(self.queues.len()).expect("at most 65536 distinct queues");
        self.queues.push(longer);
        self.pushes.insert((queue, frame), number);
        number
    }
}
