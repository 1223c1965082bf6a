//! Which actions can happen in a state.

use kvferry::Side;

use super::Cursor;
use crate::rank::{Event, Gathered, MOST, Round};
use crate::{Act, Action, Fault, TicketKind};

impl Cursor<'_> {
    pub(super) fn enabled(&mut self, actions: &mut Vec<Action>) {
        if self.state.broken.is_some() {
            return;
        }
        let (ranks, before) = (0..self.scenario.ranks(), actions.len());
        for rank in ranks.clone() {
            self.moves(rank, &mut |act| actions.push(Action { rank, act }));
        }
        let idle = actions.len() == before;
        for rank in ranks {
            let mut offer = |act| actions.push(Action { rank, act });
            if idle {
                self.rank(rank).timers.iter().for_each(|&timer| offer(Act::Expire(timer)));
            }
            if self.state.budget > 0 {
                self.faults(rank, &mut offer);
            }
        }
    }

    /// What can happen at a rank, other than timers and faults.
    pub(super) fn moves(&mut self, rank: u8, offer: &mut impl FnMut(Act)) {
        self.rank(rank).moves.iter().copied().for_each(&mut *offer);
        if self.can_begin(rank) && self.rank(rank).block_is_free {
            offer(Act::Submit);
        }
        if self.rank(rank).may_hold && self.can_begin(rank) {
            offer(Act::Hold);
        }
        if self.rank(rank).may_decline
            && self.ticket_of(rank, self.rank(rank).next - 1) != Some(None)
        {
            offer(Act::Decline);
        }
        for (link, end) in self.links(rank) {
            let wire = self.state.wires[usize::from(link)];
            if wire.inbound[end] != 0 {
                offer(Act::Deliver(link));
            }
            if !wire.open[1 - end] {
                offer(Act::Notice(link));
            }
        }
        let team = self.scenario.team(rank);
        let any_down = team.clone().any(|mate| self.rank(mate).down);
        if any_down && !self.rank(rank).down && self.scenario.votes(rank) {
            offer(Act::Lose);
        }
        if rank != team.start {
            return;
        }
        if any_down {
            let mates = || team.clone().map(|mate| self.rank(mate));
            let next = mates().map(|mate| mate.next).max().unwrap_or(0);
            if mates().all(|mate| mate.down && !mate.busy)
                && mates().any(|mate| mate.dead)
                && self.scenario.id(self.scenario.side(rank), next).is_some()
            {
                offer(Act::Restart);
            }
        } else if self.round_matters(rank) {
            offer(if self.scenario.split_rounds { Act::Gather } else { Act::Round });
        }
    }

    fn faults(&self, rank: u8, offer: &mut impl FnMut(Act)) {
        self.rank(rank).faults.iter().copied().for_each(&mut *offer);
        if self.scenario.faults.contains(&Fault::Break) {
            let whole = |link: &u8| self.state.wires[usize::from(*link)].open == [true; 2];
            self.links(rank).map(|it| it.0).filter(whole).for_each(|link| offer(Act::Break(link)));
        }
        // A decline takes no part in the vote, so a team's ranks must all make it.
        let mut team = self.scenario.team(rank);
        let together = self.scenario.side(rank) == Side::Ctx
            || !self.scenario.votes(rank)
            || (rank == team.start
                && team.all(|it| self.can_begin(it) && self.rank(it).next == self.rank(rank).next));
        if self.scenario.faults.contains(&Fault::Refuse) && self.can_begin(rank) && together {
            offer(Act::Refuse);
        }
    }

    fn can_begin(&self, rank: u8) -> bool {
        self.rank(rank).id_is_free && self.ticket(rank) != Some(None)
    }

    /// If a rank's next request needs a ticket from ctx, that ticket once it is issued.
    pub(super) fn ticket(&self, rank: u8) -> Option<Option<u32>> {
        self.ticket_of(rank, self.rank(rank).next)
    }

    pub(super) fn ticket_of(&self, rank: u8, request: u8) -> Option<Option<u32>> {
        let receive = self.scenario.script(rank).get(usize::from(request))?;
        (self.scenario.side(rank) == Side::Gen && receive.ticket != TicketKind::Plain)
            .then(|| self.rank(0).tickets[usize::from(receive.send)])
    }

    /// The ballots of a team's next round, unless a rank has yet to tally the last.
    pub(super) fn ballots(&self, rank: u8) -> Option<Gathered> {
        let mut ballots = [0; MOST];
        for (ballot, mate) in ballots.iter_mut().zip(self.scenario.team(rank)) {
            *ballot = match self.rank(mate).round {
                None => self.rank(mate).ballot,
                Some(Round::Cast(cast)) => cast,
                Some(Round::Gathered(_)) => return None,
            };
        }
        Some(ballots)
    }

    /// Rounds that change no core are left out, so that a cycle needs no excuse of fairness.
    fn round_matters(&mut self, rank: u8) -> bool {
        let team = self.scenario.team(rank);
        let voted = self.scenario.votes(rank) && team.clone().any(|mate| self.rank(mate).has_votes);
        let Some(ballots) = self.ballots(rank).filter(|_| voted) else { return false };
        team.into_iter().any(|mate| {
            let from = self.state.ranks[usize::from(mate)];
            let mut after = |event| self.store.react(self.scenario, (from, event), None);
            let tallied = after(Event::Tally(ballots));
            tallied.rank != after(Event::Cast).rank || tallied.broken.is_some()
        })
    }

    /// A move that the scenario makes at once.
    pub(super) fn urgent(&self) -> Option<Action> {
        if self.scenario.slow {
            return None;
        }
        let local = |rank| Some(Action { rank, act: self.rank(rank).urgent? });
        (0..self.scenario.ranks()).find_map(local).or_else(|| {
            let mut waiting = self.waiting();
            let (link, rank, _) = waiting.find(|it| it.2 || self.scenario.is_instant(it.0))?;
            Some(Action { rank, act: Act::Deliver(link) })
        })
    }

    /// Each link with a frame waiting, the rank that it waits for, and whether it comes too late.
    pub(super) fn waiting(&self) -> impl Iterator<Item = (u8, u8, bool)> {
        let wires = (0..).zip(&self.state.wires).filter(|(_, wire)| wire.inbound != [0; 2]);
        wires.flat_map(move |(link, wire)| {
            let ends = self.scenario.ends(link).into_iter().zip(wire.inbound);
            ends.filter(|&(_, queue)| queue != 0).map(move |(rank, queue)| {
                let addressee = self.store.queues[usize::from(queue)].addressee;
                (link, rank, self.rank(rank).closed & addressee != 0)
            })
        })
    }
}
