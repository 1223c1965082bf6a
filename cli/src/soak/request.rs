//! One request in the router's eyes: the orders that it leads to, and the verdict on its outcomes.

use std::time::Duration;

use kvferry::{Cause, RequestId, Ticket};

use super::instance::{Instance, World};
use super::script::{Script, Workflow};
use super::talk::{Fault, Feature, Order, Outcome, SendStyle};

pub const CTX: usize = 0;
pub const GEN: usize = 1;

/// No fault of the soak's can lead to these.
const IMPOSSIBLE: [Cause; 9] = [
    Cause::Unknown,
    Cause::InvalidInput,
    Cause::DuplicateId,
    Cause::BlockInUse,
    Cause::Incompatible,
    Cause::Gap,
    Cause::ChecksumMismatch,
    Cause::Unauthenticated,
    Cause::Protocol,
];

/// What gen says when it closes a link that it takes to be idle.
const UNNEEDED: &str = "no longer needed";

/// What gen says of a feature that the first release lacks.
const OLD_CTX: &str = "ctx speaks version 1";

/// One side of a request.
#[derive(Debug)]
pub enum End {
    Unordered,
    /// Gen holds the ticket until this time.
    Held(Duration),
    /// Each outcome so far, with the number of the step that reported it.
    Open(Vec<(u64, Outcome)>),
    Over,
}

pub struct Request {
    pub script: Script,
    pub pair: [usize; 2],
    independent: [bool; 2],
    is_release: [bool; 2],
    pub ends: [End; 2],
    pub ticket: Option<Ticket>,
    pub started: Duration,
    /// Whether every rank of each side has reported a completion.
    pub completed: [bool; 2],
    /// The first failure's cause and text.
    pub failure: Option<(String, String)>,
    /// The cause for which the send failed.
    send_failure: Option<String>,
    /// Its id cannot be used again, or its ticket could name a later send.
    pub spoilt: bool,
    pub holder_killed: bool,
    /// It found that its links had expired in a lull.
    pub redialled: bool,
    /// Further receives of its send that wait for room, each with a gen instance to avoid.
    pub followers: Vec<(Workflow, usize)>,
    /// How many receives of its send have started, its own included.
    pub receives: u32,
}

impl Request {
    pub fn new(script: Script, pair: [usize; 2], instances: &[Instance], now: Duration) -> Self {
        let forks = script.receivers.map_or(0, |receivers| receivers as usize - 1);
        Self {
            script,
            pair,
            independent: pair.map(|place| instances[place].independent),
            is_release: pair.map(|place| instances[place].is_release),
            ends: [if script.has_send() { End::Unordered } else { End::Over }, End::Unordered],
            ticket: None,
            started: now,
            completed: [false; 2],
            failure: None,
            send_failure: None,
            spoilt: false,
            holder_killed: false,
            redialled: false,
            followers: vec![(Workflow::Fork(script.send.serial), pair[GEN]); forks],
            receives: 1,
        }
    }

    /// The ids that it takes up, each with its instance.
    pub fn ids(&self) -> impl Iterator<Item = (usize, RequestId)> + use<> {
        let ids = [self.script.send.id, self.script.receive.id];
        self.pair.into_iter().zip(ids).skip(usize::from(!self.script.has_send()))
    }

    /// Whether a process fault may explain its failure.
    pub fn is_shaken(&self, instances: &[Instance]) -> bool {
        self.pair.iter().any(|&place| instances[place].shaken_until > self.started)
    }

    pub fn order(&mut self, side: usize, order: Order, instances: &mut [Instance]) {
        instances[self.pair[side]].orders.push(order);
        self.ends[side] = End::Open(Vec::new());
    }

    pub fn pass_ticket(&mut self, ticket: Ticket, instances: &mut [Instance], now: Duration) {
        self.ticket = Some(ticket.clone());
        if matches!(self.ends[CTX], End::Unordered) {
            instances[self.pair[CTX]].preparing.push(ticket.id());
        }
        match (&self.ends[GEN], self.script.holding) {
            (End::Unordered, Some(holding)) => {
                let (job, rank) = (self.script.receive, holding.rank);
                let hold = Order::Hold { serial: job.serial, ticket, id: job.id, rank };
                instances[self.pair[GEN]].orders.push(hold);
                self.ends[GEN] = End::Held(now + holding.length);
            }
            (End::Unordered, None) => self.use_ticket(instances),
            _ => {}
        }
    }

    /// Has gen receive, decline or let go, as the script says.
    pub fn use_ticket(&mut self, instances: &mut [Instance]) {
        let Some(ticket) = self.ticket.clone() else { return };
        let Script { receive, fault, repeats_decline, .. } = self.script;
        match fault {
            Some(Fault::ReleasedHold) => {
                instances[self.pair[GEN]].orders.push(Order::Release(receive.serial));
                self.ends[GEN] = End::Over;
            }
            Some(Fault::Decline) => {
                self.decline(instances);
                self.ends[GEN] = End::Over;
                self.failure = Some((Cause::Declined.name().into(), String::new()));
                // A decline that is lost with its link would leave ctx preparing for ever.
                if matches!(self.ends[CTX], End::Unordered) {
                    self.answer(true, instances);
                }
            }
            _ => {
                self.order(GEN, Order::Receive(receive, ticket), instances);
                if repeats_decline {
                    self.decline(instances);
                }
            }
        }
    }

    pub fn decline(&self, instances: &mut [Instance]) {
        let Some(ticket) = self.ticket.clone() else { return };
        let Script { receive, repeats_decline, holding, .. } = self.script;
        // A decline ends a hold only on the rank that has it.
        let rank = holding.map_or((!repeats_decline).then_some(0), |holding| holding.rank);
        let order = Order::Decline { ticket, id: receive.id, rank };
        let orders = std::iter::repeat_n(order, 1 + usize::from(repeats_decline));
        instances[self.pair[GEN]].orders.extend(orders);
    }

    /// Sends or rejects a request that gen has started.
    pub fn answer(&mut self, sends: bool, instances: &mut [Instance]) {
        let Script { send, receivers, .. } = self.script;
        instances[self.pair[CTX]].preparing.retain(|&id| id != send.id);
        let order =
            if sends { Order::Send(send, receivers) } else { Order::Reject(send.serial, send.id) };
        self.order(CTX, order, instances);
    }

    /// Notes how one side has ended, and returns a promise that this breaks, if any.
    pub fn judge(
        &mut self,
        side: usize,
        outcomes: &[(u64, Outcome)],
        ranks: u32,
        shaken: bool,
    ) -> Option<&'static str> {
        let completions = outcomes.iter().filter(|it| it.1 == Outcome::Completed).count();
        self.completed[side] = completions == ranks as usize;
        let mut broken = (completions > 0).then(|| self.judge_completion(side, outcomes)).flatten();
        for (_, outcome) in outcomes {
            let Outcome::Failed { cause, text, refused } = outcome else { continue };
            self.spoilt |= *refused || cause == Cause::RankLate.name();
            self.failure.get_or_insert_with(|| (cause.clone(), text.clone()));
            if side == CTX {
                self.send_failure.get_or_insert_with(|| cause.clone());
            }
            // The first release does not know the causes that came after it.
            let is_newer = cause == Cause::Unknown.name() && self.is_release.contains(&true);
            // The first release may have taken ctx's address since the request was drawn.
            let is_replaced = shaken && met_old_ctx(cause, outcomes);
            if IMPOSSIBLE.iter().any(|it| it.name() == cause) && !is_newer && !is_replaced {
                broken = Some("no fault explains its cause");
            }
            if text.contains(UNNEEDED) && !self.is_release[GEN] {
                broken = Some("its link was closed as idle");
            }
            let is_stray = self.script.repeats_decline && self.script.fault.is_none();
            if is_stray && side == GEN && !shaken && cause == Cause::Declined.name() {
                broken = Some("a decline ended a live receive");
            }
        }
        broken
    }

    fn judge_completion(&self, side: usize, outcomes: &[(u64, Outcome)]) -> Option<&'static str> {
        let mut seen = outcomes.iter().filter(|it| it.1 != Outcome::Unseen);
        let first = seen.next()?;
        if !self.independent[side] && seen.any(|other| other != first) {
            return Some("ranks disagree");
        }
        if let (CTX, Some(receivers)) = (side, self.script.receivers) {
            return (self.receives < receivers).then_some("it did not wait for its receivers");
        }
        let is_doomed = match self.script.fault? {
            Fault::StaleTicket | Fault::Decline | Fault::Reject | Fault::ReleasedHold => true,
            // Independent ranks that the failed one has no dealings with may complete.
            Fault::FailedReadiness => self.completed[side] || !self.independent[side],
            _ => false,
        };
        is_doomed.then_some("it should not have completed")
    }

    /// Counts the features that this request, now over, has shown to work.
    pub fn count_features(&self, world: &mut World) {
        let Script { workflow, send, receive, fault, holding, repeats_decline, .. } = self.script;
        let [sent, received] = self.completed;
        let send_failed = |cause: Cause| self.send_failure.as_deref() == Some(cause.name());
        let (timed_out, declined) = (send_failed(Cause::TimedOut), send_failed(Cause::Declined));
        let is_shed = self.failure.as_ref().is_some_and(|it| it.0 == Cause::Overloaded.name());
        let is_long = holding.is_some_and(|holding| holding.length > send.timeout);
        let shown = [
            (Feature::IndependentCtx, received && self.independent[CTX]),
            (Feature::IndependentGen, received && self.independent[GEN]),
            (Feature::ScheduledTicket, received && workflow == Workflow::Scheduled),
            (Feature::ChosenId, received && self.script.chooses_id),
            (Feature::Prefix, received && receive.content.is_prefix),
            (Feature::GrowingStream, received && sent && send.style == SendStyle::Growing),
            (Feature::HoldReceived, received && holding.is_some()),
            (Feature::HoldPastDeadline, received && is_long && workflow == Workflow::CtxFirst),
            (Feature::HoldReleased, timed_out && fault == Some(Fault::ReleasedHold)),
            (Feature::HoldDeclined, declined && holding.is_some()),
            (Feature::HolderKilled, timed_out && self.holder_killed),
            (Feature::FurtherReceiver, received && matches!(workflow, Workflow::Fork(_))),
            (Feature::Retry, received && matches!(workflow, Workflow::Retry(_))),
            (Feature::RepeatedDecline, declined && repeats_decline),
            (Feature::DeclineDuringReceive, received && repeats_decline),
            (Feature::IdleExpiry, received && self.redialled),
            (Feature::Overload, is_shed && self.script.in_surge),
            (Feature::ReleaseCtx, received && self.is_release == [true, false]),
            (Feature::ReleaseGen, received && self.is_release == [false, true]),
        ];
        shown.into_iter().filter(|it| it.1).for_each(|(feature, _)| world.tally.feature(feature));
    }
}

/// Whether some rank failed with `cause` because ctx runs the first release. A full ballot carries
/// no details, so the other ranks may know only the cause.
fn met_old_ctx(cause: &str, outcomes: &[(u64, Outcome)]) -> bool {
    outcomes.iter().any(|(_, outcome)| {
        matches!(outcome, Outcome::Failed { cause: its, text, .. }
            if its == cause && text.contains(OLD_CTX))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failed(text: &str) -> (u64, Outcome) {
        (1, Outcome::Failed { cause: "incompatible".into(), text: text.into(), refused: false })
    }

    #[test]
    fn one_ranks_detail_explains_its_teammates_bare_cause() {
        let outcomes = [failed("incompatible (on rank 0): "), failed(OLD_CTX)];
        assert!(met_old_ctx("incompatible", &outcomes));
        assert!(!met_old_ctx("incompatible", &outcomes[..1]));
        assert!(!met_old_ctx("protocol", &outcomes));
    }
}
