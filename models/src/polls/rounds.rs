//! When a rank enters a round, and whether its calls end in the right one.

use std::collections::BTreeSet;
use std::sync::Arc;

use kvferry::RequestId;
use kvferry::internals::proto::{
    Collective, Entry, Interest, Interests, Patience, awaited_teammate,
};

use super::rank::{Act, Rank};
use super::{ABSENCE, Allow, Case, Model, ON_TIME, TOGETHER};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Round {
    Outside,
    /// In the all-gather, which returns once every rank is.
    Entered(Arc<Contribution>),
    /// It has every rank's entry, and has not tallied them.
    Gathered(Vec<Arc<Contribution>>),
}

/// A rank's entry, with the truth behind it.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Contribution {
    entry: Entry,
    /// Absent if the rank is in no call.
    demand: Option<Demand>,
    /// It has no call and no request.
    at_rest: bool,
}

/// What one rank's call waits for.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
struct Demand {
    /// The side of a poll, or none for a prepare.
    side: Option<kvferry::Side>,
    expired: bool,
    /// How many more requests a poll needs. One that ended in quarantine may count although it is
    /// detached and cannot be reported yet, so there is a least and a most.
    lacks: [usize; 2],
    /// The open requests of the side, and those of them that a poll would report.
    open: BTreeSet<RequestId>,
    owed: BTreeSet<RequestId>,
    /// Those of the side that have finished or failed here. No round can end any other.
    closing: BTreeSet<RequestId>,
    /// A rejection or an abandoned request of the side is open. The poll may then need one more round.
    has_unreportable: bool,
    interests: Interests,
}

impl Demand {
    fn is_met(&self, lacks: usize, ended: &BTreeSet<RequestId>) -> bool {
        let own = ended & &self.closing;
        self.expired || self.owed.intersection(&own).count() >= lacks || self.open.is_subset(&own)
    }

    /// Whether a poll may end if these requests do.
    fn may_end(&self, ended: &BTreeSet<RequestId>) -> bool {
        self.is_met(self.lacks[0], ended)
    }

    fn must_end(&self, ended: &BTreeSet<RequestId>) -> bool {
        self.is_met(self.lacks[1], if self.has_unreportable { &NONE } else { ended })
    }
}

static NONE: BTreeSet<RequestId> = BTreeSet::new();

/// The right answer to a prepare of which these are the ranks' parts.
fn answer(demands: &[&Demand]) -> Interests {
    let heard: BTreeSet<_> = demands.iter().flat_map(|it| &it.interests).map(|it| it.0).collect();
    let agreed = heard.into_iter().filter_map(|id| {
        let said =
            |interest| demands.iter().filter(move |it| it.interests.contains(&(id, interest)));
        match (said(Interest::Withdrawn).count(), said(Interest::Asked).count()) {
            (0, asked) => (asked == demands.len()).then_some((id, Interest::Asked)),
            _ => Some((id, Interest::Withdrawn)),
        }
    });
    agreed.collect()
}

impl Rank {
    pub fn round_acts(&self, model: &Model, acts: &mut Vec<Act>) {
        match self.round {
            Round::Outside if self.votes() => {
                let unasked = model.allows(Allow::UnaskedRounds);
                if self.endpoint.needs_rounds() || self.is_blocked_on_a_handle(model) || unasked {
                    acts.push(Act::Enter { expired: false });
                    acts.extend(self.unended.front().map(|_| Act::Enter { expired: true }));
                }
            }
            Round::Outside => {}
            Round::Entered(_) => acts.push(Act::LoseTeam),
            Round::Gathered(_) => acts.push(Act::Tally),
        }
    }

    pub fn interests_in(&self, ids: &[RequestId]) -> Interests {
        ids.iter().filter_map(|&id| Some((id, *self.interests.get(&id)?))).collect()
    }

    fn demand(&self, call: &Collective, expired: bool) -> Demand {
        let (side, wanted) = match call {
            Collective::Poll { side, wanted } => (*side, *wanted),
            Collective::Prepare(ids) => {
                return Demand { expired, interests: self.interests_in(ids), ..Demand::default() };
            }
        };
        let requests = || self.requests.iter().filter(|request| request.spec.side == side);
        let open = || requests().filter(|request| !request.has_ended());
        let owed: BTreeSet<_> = open().filter(|it| it.is_owed()).map(|it| it.spec.id).collect();
        let ended = requests().filter(|request| request.has_ended() && request.is_owed()).count();
        let ripe = requests().filter(|request| request.is_ripe()).count();
        let in_table = self.endpoint.core().open_requests().filter(|it| it.side == side).count();
        let closing = self.endpoint.core().closing();
        Demand {
            side: Some(side),
            expired,
            lacks: [ended, ripe].map(|has| wanted.saturating_sub(has)),
            open: open().map(|request| request.spec.id).collect(),
            closing: open()
                .filter(|it| closing.contains(&it.attempt))
                .map(|it| it.spec.id)
                .collect(),
            has_unreportable: in_table > owed.len(),
            owed,
            interests: Interests::new(),
        }
    }

    pub fn enter(&mut self, expired: bool) {
        let entry = self.endpoint.entry(false, expired).expect("the rank votes");
        let served = self.endpoint.current_call() == self.unended.front().and_then(|it| it.number);
        self.findings.require(served, ON_TIME, "a round takes its bound from the wrong call");
        let demand = self.unended.front().map(|call| self.demand(&call.collective, expired));
        let at_rest = demand.is_none() && self.open_ids().is_empty();
        self.round = Round::Entered(Arc::new(Contribution { entry, demand, at_rest }));
    }

    fn open_ids(&self) -> BTreeSet<RequestId> {
        self.endpoint.core().open_requests().map(|open| open.id).collect()
    }

    pub fn tally(&mut self) {
        let Round::Gathered(all) = std::mem::replace(&mut self.round, Round::Outside) else {
            unreachable!("only a round that has been gathered is tallied");
        };
        let (voted, open, mut outputs) = (self.votes(), self.open_ids(), Vec::new());
        let entries: Vec<_> = all.iter().map(|it| it.entry.clone()).collect();
        let own = &all[self.endpoint.core().rank_id().rank as usize];
        let right = match awaited_teammate(&own.entry, &entries) {
            Some(rank) => own.demand.is_some() && all[rank].at_rest,
            None => own.demand.is_none() || all.iter().all(|it| !it.at_rest),
        };
        self.findings.require(right, ABSENCE, "a teammate is wrongly awaited, or not");
        self.endpoint.tally(entries, &mut outputs);
        self.observe(outputs);
        if !voted {
            return;
        }
        let demands: Vec<_> = all.iter().filter_map(|it| it.demand.as_ref()).collect();
        let out_of_step = demands.iter().any(|it| it.side != demands[0].side);
        self.findings.reach(Case::OutOfStep, out_of_step);
        let stopped = self.has_stopped();
        self.findings.require(stopped || !out_of_step, TOGETHER, "ranks go on in different calls");
        self.findings.require(out_of_step || !stopped, TOGETHER, "a round stops a rank in step");
        if stopped {
            return self.interests.clear();
        }
        let over = self.unended.front().is_some_and(|call| self.endpoint.is_over(call, false));
        if demands.len() < all.len() {
            self.findings.require(!over, TOGETHER, "a call ends before every rank has made it");
            return self.findings.reach(Case::PollAwaitsARank, !demands.is_empty());
        }
        // What the team gives up ends on the ranks that have it, of which this may not be one.
        let votes = all.iter().flat_map(|it| &it.entry.ballot);
        let missed: BTreeSet<_> =
            votes.filter(|it| it.patience == Patience::Spent).map(|it| it.id).collect();
        self.findings.reach(Case::MissedHere, !missed.is_subset(&open));
        self.check_round(&demands, &(&(&open - &self.open_ids()) | &missed), over);
        if over {
            self.agree(&demands);
        }
    }

    /// For a round that had every rank in its call, and that ended these requests.
    fn check_round(&mut self, demands: &[&Demand], ended: &BTreeSet<RequestId>, over: bool) {
        let own = demands[self.endpoint.core().rank_id().rank as usize];
        let any = |holds: &dyn Fn(&Demand) -> bool| demands.iter().any(|demand| holds(demand));
        let (may, must) = if own.side.is_some() {
            self.findings.reach(Case::EndedByATeammate, over && !own.may_end(ended));
            self.findings.reach(Case::UnreportableEnded, !ended.is_subset(&own.owed));
            (any(&|it| it.may_end(ended)), any(&|it| it.must_end(ended)))
        } else {
            let due = any(&|it| it.expired) || !answer(demands).is_empty();
            (due, due)
        };
        self.findings.require(may || !over, ON_TIME, "a call ends too soon");
        self.findings.require(over || !must, ON_TIME, "a call goes on after it has enough");
    }

    /// A round has ended the oldest call.
    fn agree(&mut self, demands: &[&Demand]) {
        let left = self.unended.pop_front() != self.call;
        self.calls_agreed += 1;
        self.findings.reach(Case::LeftCallEnded, left);
        if let Some(side) = demands[0].side {
            self.note_poll_end(side);
        } else if !left {
            let answer = answer(demands);
            let omitted = |id: &RequestId| answer.iter().all(|it| it.0 != *id);
            let unheard = answer.iter().any(|(id, _)| !self.interests.contains_key(id));
            self.findings.reach(Case::AskedSomeRanks, self.interests.keys().any(omitted));
            self.findings.reach(Case::WithdrawnElsewhere, unheard);
            self.answer = Some(answer);
        }
    }

    /// A rank that does not vote ends its calls by itself, at any moment.
    pub fn check_own_timing(&mut self) {
        let Some(call) = self.call.as_ref().filter(|it| !self.votes() && self.unended.contains(it))
        else {
            return;
        };
        let demand = self.demand(&call.collective, false);
        let (may, must) = if demand.side.is_some() {
            (demand.may_end(&NONE), demand.must_end(&NONE))
        } else {
            let due = self.has_stopped() || !demand.interests.is_empty();
            (due, due)
        };
        let [over, expires] = [false, true].map(|expired| self.endpoint.is_over(call, expired));
        self.findings.require(may || !over, ON_TIME, "a call ends too soon");
        self.findings.require(over || !must, ON_TIME, "a call goes on after it has enough");
        self.findings.require(expires, ON_TIME, "a call outlasts its bound");
    }
}
