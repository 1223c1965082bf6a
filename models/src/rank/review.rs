//! Checks each call of a core against the rank's record.

use std::sync::Arc;

use kvferry::internals::proto::{
    Ask, Attempt, Ballot, Decline, Input, Link, Output, Patience, RankId, Stance, Timer, ToCtx,
    ToGen, Want,
};
use kvferry::{Cause, Error, Origin, RequestId, Side};

use super::{Lease, MOST, Open, Turn};
use crate::Property;

type Outputs<'a> = &'a [Output<Lease>];

impl Turn<'_> {
    /// Runs after the call, and before its outputs are carried out. A submission has no input.
    pub(super) fn review(&mut self, input: Option<&Input>, outputs: Outputs) {
        let live = self.rank.open.iter().filter(|(_, open)| open.live);
        let live: Vec<_> = live.map(|(&attempt, open)| (attempt, self.is_held(open))).collect();
        match input {
            Some(&Input::LinkDown(link, _)) => self.review_loss(link, outputs),
            Some(&Input::FromGen(link, ToCtx::Ask(ref ask))) => {
                self.review_late_ask(link, ask.attempt, outputs);
            }
            Some(&Input::FromGen(link, ref frame)) => {
                self.review_bystander(link, frame);
                match *frame {
                    ToCtx::Decline(ref decline) => self.review_decline(link, decline),
                    ToCtx::Withdraw { attempt, .. } => self.review_withdrawal(link, attempt),
                    _ => {}
                }
            }
            Some(&Input::Located { attempt, ref team }) => {
                self.review_located(attempt, &team.links, outputs);
            }
            Some(Input::Tally(ballots)) => self.review_rulings(ballots, outputs),
            _ => {}
        }
        let counts = self.scenario.receivers.is_some();
        input.into_iter().for_each(|input| self.rank.record.heard(input, counts));
        for output in outputs {
            match *output {
                Output::ToGen(link, ToGen::Revoke { attempt, ref reason }) => {
                    self.review_revocation(link, attempt, reason);
                }
                Output::HoldEnded(hold, ref error) => self.review_hold(hold, error, input),
                Output::Warn(..) => self.require(self.scenario.ctx > 1, Property::TrueStatus),
                _ => {}
            }
            self.rank.record.said(output);
        }
        for (attempt, was_held) in live {
            let deadline = Timer::Deadline(attempt);
            if !self.rank.is_live(attempt) {
                let timed_out = input == Some(&Input::Expired(deadline));
                self.require(!(was_held && timed_out), Property::HoldsKeep);
                self.review_ending(attempt, input, outputs);
                self.open(attempt).live = false;
                self.rank.record.flows.retain(|flow, _| flow.attempt != attempt);
            } else if was_held && !self.is_held(&self.rank.open[&attempt]) {
                self.require(outputs.contains(&Output::Arm(deadline)), Property::HoldsKeep);
            }
        }
    }

    fn id(&self, open: &Open) -> RequestId {
        self.scenario.id(self.side(), open.request).expect("it is in the script")
    }

    pub(super) fn is_held(&self, open: &Open) -> bool {
        open.live && self.rank.record.is_held(self.id(open))
    }

    fn review_loss(&mut self, link: Link, outputs: Outputs) {
        let (side, counts) = (self.side(), self.scenario.receivers.is_some());
        for (flow, exchange) in self.rank.record.flows.clone() {
            let last_word =
                if side == Side::Gen { exchange.sealed } else { exchange.confirmed || !counts };
            if flow.link != link || (exchange.read && last_word) {
                continue;
            }
            if side == Side::Ctx && counts {
                let send = self.rank.open[&flow.attempt].request;
                self.concerns |=
                    self.scenario.receives_of(send, self.scenario.ends(link.id as u8)[1]);
                let running = self.rank.engines.get(&flow).is_some_and(|engine| !engine.halted);
                self.require(!running || outputs.contains(&Output::Halt(flow)), Property::LinkLoss);
                self.rank.record.drop_try(flow.link, flow.label);
            } else {
                self.concern(flow.attempt);
                self.require(!self.rank.is_live(flow.attempt), Property::LinkLoss);
            }
        }
        let ended =
            |hold| outputs.iter().any(|it| matches!(*it, Output::HoldEnded(it, _) if it == hold));
        let mut holds = self.rank.holds.iter().filter(|(_, hold)| hold.links.contains(&link));
        let all_ended = holds.all(|(&hold, _)| ended(hold));
        self.require(all_ended, Property::LinkLoss);
    }

    /// An ask for the only send is refused as soon as that has ended here, not at the team's ruling.
    fn review_late_ask(&mut self, link: Link, attempt: Attempt, outputs: Outputs) {
        let closing = self.rank.open.values().any(|open| !open.live);
        let refused = outputs.iter().any(|output| {
            matches!(*output, Output::ToGen(to, ToGen::Revoke { attempt: of, .. })
                if (to, of) == (link, attempt))
        });
        self.require(refused || !closing || self.scenario.sends.len() > 1, Property::Prompt);
    }

    /// One receive's decline or withdrawal does not end a send that another is reading.
    fn review_bystander(&mut self, link: Link, frame: &ToCtx) {
        let (rank, mut broken) = (&self.rank, None);
        for (flow, _) in rank.record.flows.iter().filter(|it| !rank.is_live(it.0.attempt)) {
            let mut flows = rank.record.flows.iter().filter(|it| it.0.attempt == flow.attempt);
            let (own, property) = match *frame {
                ToCtx::Decline(ref decline) => {
                    let team = Some(decline.instance);
                    let own = flows.any(|it| it.1.asker.map(|asker| asker.0) == team);
                    (own, Property::HarmlessDeclines)
                }
                ToCtx::Withdraw { attempt, .. } => (
                    flows.any(|it| (it.0.link, it.0.label) == (link, attempt)),
                    Property::Isolation,
                ),
                _ => return,
            };
            broken = broken.or((!own && self.scenario.receivers.is_none()).then_some(property));
        }
        broken.into_iter().for_each(|property| self.require(false, property));
    }

    /// A rank that declines in place of asking ends an ordinary send that its teammates have claimed.
    fn review_decline(&mut self, link: Link, decline: &Decline) {
        let (record, asker) = (&self.rank.record, Some((decline.instance, decline.receive)));
        let gen_rank = |link: Link| self.scenario.ends(link.id as u8)[1];
        let claim = || record.flows.iter().filter(|it| it.1.asker == asker).map(|it| it.0);
        let has_asked = claim().any(|flow| gen_rank(flow.link) == gen_rank(link));
        let goes_on = claim().any(|flow| self.rank.is_live(flow.attempt));
        // With several sends, the decline may be of another that has the same id.
        let is_ordinary = self.scenario.receivers.is_none() && self.scenario.sends.len() == 1;
        self.require(has_asked || !goes_on || !is_ordinary, Property::Prompt);
    }

    /// If a send outlives a withdrawal, a teammate's ask for that try could still come. A copy of the
    /// core must refuse it, or it would start a claim that can never be whole.
    fn review_withdrawal(&mut self, link: Link, label: Attempt) {
        let Some(flow) = self.rank.record.flow(link, label) else { return };
        let exchange = self.rank.record.flows[&flow];
        let (Some((instance, receive)), false) = (exchange.asker, exchange.confirmed) else {
            return;
        };
        let tokens = self.scenario.tokens;
        let ask = Ask {
            id: self.id(&self.rank.open[&flow.attempt]),
            attempt: Attempt(u64::MAX),
            epoch: None,
            rank_id: RankId { instance, rank: 0, size: self.scenario.gen_size.into() },
            want: Arc::new(Want { tokens, ranges: vec![vec![0..tokens; 1]] }),
            receive,
            prefix: false,
            version_1: false,
        };
        let mut outputs = Vec::new();
        self.rank.core.clone().step(Input::FromGen(link, ToCtx::Ask(ask)), &mut outputs);
        self.require(!outputs.iter().any(|it| matches!(it, Output::Open(..))), Property::Prompt);
    }

    /// A hold goes to every ctx rank as soon as it has its links.
    fn review_located(&mut self, attempt: Attempt, links: &[Link], outputs: Outputs) {
        let sent = |link: &Link| {
            outputs.iter().any(|output| {
                matches!(*output, Output::ToCtx(to, ToCtx::Hold { attempt: of, .. })
                    if (to, of) == (*link, attempt))
            })
        };
        let is_hold = self.rank.holds.contains_key(&attempt);
        self.require(!is_hold || links.iter().all(sent), Property::HoldsKeep);
    }

    /// Notes the ids that end without some rank. A failure must name the rank that began it.
    fn review_rulings(&mut self, ballots: &[Ballot], outputs: Outputs) {
        let votes = |id| {
            let all = (0..).zip(ballots);
            all.filter_map(move |(rank, it)| Some((rank, it.iter().find(|vote| vote.id == id)?)))
        };
        for vote in ballots.iter().flatten().filter(|vote| vote.patience == Patience::Spent) {
            let quiet = votes(vote.id).all(|it| !matches!(it.1.stance, Stance::Draining(_)));
            if quiet && votes(vote.id).count() < ballots.len() {
                self.rank.record.barred.insert(vote.id);
                let scenario = self.scenario;
                for request in 0..MOST as u8 {
                    if scenario.id(self.side(), request) == Some(vote.id) {
                        self.concern_request(request);
                    }
                }
            }
        }
        for output in outputs {
            let Output::Finished(finished) = output else { continue };
            let Err(error) = &finished.result else { continue };
            let original = votes(finished.id).filter_map(|(rank, vote)| match &vote.stance {
                Stance::Failed(it) if !matches!(it.origin(), Origin::Rank(_)) => Some((rank, it)),
                _ => None,
            });
            // A stale ticket may only follow from another rank's failure.
            let mut causes: Vec<_> = original.collect();
            if causes.iter().any(|it| it.1.cause() != Cause::StaleTicket) {
                causes.retain(|it| it.1.cause() != Cause::StaleTicket);
            }
            let own = self.rank.core.rank_id().rank;
            let told = |&(rank, it): &(u32, &Error)| {
                let origin = if rank == own { it.origin() } else { Origin::Rank(rank) };
                (error.cause(), error.origin()) == (it.cause(), origin)
            };
            let late = votes(finished.id).count() < ballots.len();
            self.require(
                late || causes.is_empty() || causes.iter().any(told),
                Property::TrueStatus,
            );
        }
    }

    fn review_revocation(&mut self, link: Link, attempt: Attempt, reason: &Error) {
        let (rank, capacity) = (&self.rank, self.scenario.capacity);
        let waiting = rank.record.asks.keys().filter(|key| key.0 == link).count();
        if let Some(&(id, _)) = rank.record.asks.get(&(link, attempt)) {
            if waiting * self.scenario.ask_weight > capacity && reason.cause() == Cause::Busy {
                let sends = (0..).zip(self.scenario.sends).filter(|it| *it.1 == id);
                self.concerns |= sends.fold(0, |bits, (send, _)| bits | 1 << send);
            }
        } else if let Some(&id) = rank.record.granted.get(&(link, attempt)) {
            let begun = self.scenario.sends[..rank.outcomes.len()].contains(&id);
            let mut holdable = rank.open.iter().filter(|(_, open)| !open.hold_time_spent);
            let holdable = holdable.any(|(&send, open)| self.id(open) == id && rank.is_live(send));
            let justified = (begun && !holdable)
                || rank.record.granted.len() > capacity
                || (!begun && rank.record.barred.contains(&id))
                || rank.is_down()
                || rank.has_restarted(self.scenario);
            self.require(justified, Property::HoldsKeep);
        }
    }

    /// Gen's hold ends well by a call that names it or its ticket, and badly by a cause of its own.
    fn review_hold(&mut self, attempt: Attempt, error: &Option<Error>, input: Option<&Input>) {
        let Some(hold) = self.rank.holds.get(&attempt) else {
            return self.require(false, Property::HoldsEnd);
        };
        let failed = match input {
            Some(&(Input::Fail { attempt: it, .. } | Input::Expired(Timer::HoldLimit(it)))) => {
                it == attempt
            }
            Some(Input::FromCtx(_, frame)) => frame.attempt() == attempt,
            Some(Input::LinkDown(link, _)) => hold.links.contains(link),
            other => matches!(other, Some(Input::Stop(_))),
        };
        let script = self.scenario.script(self.rank.index);
        let own = script[usize::from(hold.request)];
        let mut begun = script[..self.rank.outcomes.len()].iter();
        let used = begun.any(|it| it.send == own.send && own.id.is_none_or(|_| it.id == own.id));
        let released = input == Some(&Input::EndHold(attempt));
        self.require(if error.is_some() { failed } else { used || released }, Property::HoldsKeep);
    }

    /// A request has stopped being live.
    fn review_ending(&mut self, attempt: Attempt, input: Option<&Input>, outputs: Outputs) {
        let id = self.id(&self.rank.open[&attempt]);
        let reported = outputs.iter().find_map(|output| match output {
            Output::Finished(it) if it.attempt == attempt => Some(it.result.clone().err()),
            _ => None,
        });
        let voted = self.rank.core.ballot().into_iter().find(|vote| vote.id == id);
        let voted = voted.map(|vote| match vote.stance {
            Stance::Done(_) => None,
            Stance::Failed(error) | Stance::Draining(error) => Some(error),
        });
        let Some(error) = reported.or(voted) else { return };
        if self.side() == Side::Gen {
            let warned =
                outputs.iter().any(|it| matches!(*it, Output::Warn(it, _) if it == attempt));
            let due = error.is_none() && self.scenario.ctx > 1;
            return self.require(warned || !due, Property::TrueStatus);
        }
        let (record, receivers) = (&self.rank.record, self.scenario.receivers);
        let served = record.served(attempt, self.scenario.gen_size, receivers.is_some());
        let finished = served.union(&record.declined).count() as u32;
        self.require(error.is_some() || !served.is_empty(), Property::FullyRead);
        let counted = error.is_none_or(|error| error.cause() == Cause::Declined);
        if counted && !matches!(input, Some(Input::Tally(_))) {
            self.require(finished >= receivers.unwrap_or(0), Property::HarmlessDeclines);
        }
    }
}
