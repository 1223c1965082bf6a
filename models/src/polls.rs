//! The model of polls and waits: when ranks enter rounds, and when they leave them.
//!
//! The other models let a round happen whenever it matters. Here a rank takes part only from
//! inside a call, as in the product, so a rank that leaves too soon strands the others.

use std::sync::Arc;

use kvferry::internals::proto::{
    Ask, Attempt, Ballot, Call, Core, CoreConfig, Flow, Input, Link, Output, Part, RankId, Stage,
    Submission, ToCtx, Want,
};
use kvferry::{Cause, Error, RequestId, Side};
use stateright::{Checker, HasDiscoveries, Model, Property};

use crate::{Report, Violation};

/// Its name on the command line.
pub const NAME: &str = "polls";
/// Its bounds, in words.
pub const BOUNDS: &str = "2 ranks, 2 sends that finish or fail on each at any moment, \
    2 polls whose bounds expire at any moment, waits in different orders";
/// Ranks leave each poll after the same round, and no rank enters a round that another never will.
pub const TOGETHER: &str = "polls-end-together";
/// A poll ends when it has enough or its bound has expired, and not before.
pub const ON_TIME: &str = "polls-end-on-time";
const APART: &str = "one-outcome-in-each-poll";
const STATES: usize = 22_162;

const IDS: [RequestId; 2] = [1, 2];

#[derive(Clone, Copy)]
enum Line {
    Wait(RequestId),
    Poll { at_least: u64 },
}

/// Each rank makes the same polls, and waits on each request at some time.
const SCRIPTS: [[Line; 4]; 2] = [
    [Line::Wait(1), Line::Poll { at_least: 1 }, Line::Poll { at_least: 2 }, Line::Wait(2)],
    [Line::Poll { at_least: 1 }, Line::Poll { at_least: 2 }, Line::Wait(2), Line::Wait(1)],
];

type Entry = (Call, Ballot);

#[derive(Clone, Debug, PartialEq, Hash)]
enum Round {
    Outside,
    Cast(Entry),
    Gathered([Entry; 2]),
}

#[derive(Clone, Debug, PartialEq, Hash)]
struct Rank {
    core: Core<()>,
    line: usize,
    expired: bool,
    round: Round,
    unreported: Vec<(RequestId, bool)>,
    reports: Vec<Vec<(RequestId, bool)>>,
    mistimed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Act {
    Finish(RequestId),
    Fail(RequestId),
    Expire,
    /// Enters a round, or returns from a wait that needs none.
    Call,
    Tally,
}

impl Rank {
    fn new(rank: u32) -> Self {
        let rank_id = RankId { instance: 0, rank, size: 2 };
        let mut core =
            Core::new(CoreConfig { rank_id, max_requests: 2, max_parked: 1, history: 0 });
        for id in IDS {
            let send = Submission::Send { id, tokens: 0, tables: Arc::default() };
            core.submit(send, (), &mut Vec::new()).expect("there is room");
        }
        let (line, expired, unreported, reports, mistimed) = Default::default();
        Self { core, line, expired, round: Round::Outside, unreported, reports, mistimed }
    }

    fn step(&mut self, input: Input) {
        let mut outputs = Vec::new();
        self.core.step(input, &mut outputs);
        self.unreported.extend(outputs.iter().filter_map(|output| match output {
            Output::Finished(finished) => Some((finished.id, finished.result.is_ok())),
            _ => None,
        }));
    }

    fn finish(&mut self, id: RequestId) {
        let (attempt, link) = (Attempt(id), Link { id: 0, streamed: true });
        let (rank_id, want) = (RankId { instance: 1, rank: 0, size: 1 }, Arc::new(Want::default()));
        self.step(Input::Ready { attempt, part: Part::ALL, aux: None });
        self.step(Input::FromGen(
            link,
            ToCtx::Ask(Ask { id, attempt, epoch: None, rank_id, want }),
        ));
        self.step(Input::Ended { flow: Flow { attempt, link }, index: 0, result: Ok(0) });
        self.step(Input::FromGen(link, ToCtx::Read { id, attempt, digest: 0 }));
    }

    fn short_of(&self, at_least: u64) -> u64 {
        let open = self.core.open_requests().len() as u64;
        open.min(at_least.saturating_sub(self.unreported.len() as u64))
    }

    fn call(&mut self, line: Line) {
        let call = match line {
            Line::Wait(id) if self.core.attempt(Side::Ctx, id).is_none() => return self.line += 1,
            Line::Wait(_) => Call::Wait,
            Line::Poll { at_least } => Call::Poll {
                side: Side::Ctx,
                short: self.short_of(at_least),
                expired: self.expired,
            },
        };
        self.round = Round::Cast((call, self.core.ballot()));
    }

    fn tally(&mut self, line: Line, entries: [Entry; 2]) {
        let (calls, ballots): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
        let over = Call::poll_is_over(&calls, Side::Ctx, Call::ruled(&ballots, Side::Ctx));
        self.step(Input::Tally(ballots));
        self.round = Round::Outside;
        let Line::Poll { at_least } = line else { return };
        let expired = calls.iter().any(|call| matches!(call, Call::Poll { expired: true, .. }));
        let due = expired || self.short_of(at_least) == 0;
        self.mistimed |= !calls.contains(&Call::Wait) && over != due;
        if over {
            self.reports.push(std::mem::take(&mut self.unreported));
            (self.line, self.expired) = (self.line + 1, false);
        }
    }
}

struct Polls;

impl Model for Polls {
    type State = [Rank; 2];
    type Action = (usize, Act);

    fn init_states(&self) -> Vec<Self::State> {
        vec![[0, 1].map(Rank::new)]
    }

    fn actions(&self, ranks: &Self::State, actions: &mut Vec<Self::Action>) {
        for (index, rank) in ranks.iter().enumerate() {
            let Some(line) = SCRIPTS[index].get(rank.line) else { continue };
            let live = |&id: &_| rank.core.stage(Attempt(id)) == Some(Stage::Offering);
            let local =
                IDS.into_iter().filter(live).flat_map(|id| [Act::Finish(id), Act::Fail(id)]);
            // A rank reads its clock only as it enters a round.
            let polls = matches!((line, &rank.round), (Line::Poll { .. }, Round::Outside));
            let expire = polls.then_some(Act::Expire);
            let round = match rank.round {
                Round::Outside => Some(Act::Call),
                Round::Cast(_) => None,
                Round::Gathered(_) => Some(Act::Tally),
            };
            actions.extend(local.chain(expire).chain(round).map(|act| (index, act)));
        }
    }

    fn next_state(&self, ranks: &Self::State, (index, act): Self::Action) -> Option<Self::State> {
        let mut ranks = ranks.clone();
        let rank = &mut ranks[index];
        let line = SCRIPTS[index][rank.line];
        match (act, rank.round.clone()) {
            (Act::Finish(id), _) => rank.finish(id),
            (Act::Fail(id), _) => {
                let error = Error::new(Cause::Cancelled, "injected");
                rank.step(Input::Fail { attempt: Attempt(id), error });
            }
            (Act::Expire, _) => rank.expired = true,
            (Act::Tally, Round::Gathered(entries)) => rank.tally(line, entries),
            (Act::Call | Act::Tally, _) => rank.call(line),
        }
        if let [Round::Cast(first), Round::Cast(second)] = [&ranks[0].round, &ranks[1].round] {
            let gathered = Round::Gathered([first.clone(), second.clone()]);
            ranks.iter_mut().for_each(|rank| rank.round = gathered.clone());
        }
        Some(ranks)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::<Self>::always(TOGETHER, |_, ranks| {
                let tallying = ranks.iter().any(|rank| matches!(rank.round, Round::Gathered(_)));
                let gone = ranks.iter().any(|rank| rank.line == SCRIPTS[0].len());
                let entered = ranks.iter().any(|rank| matches!(rank.round, Round::Cast(_)));
                (tallying || ranks[0].reports == ranks[1].reports) && !(gone && entered)
            }),
            Property::<Self>::always(ON_TIME, |_, ranks| ranks.iter().all(|rank| !rank.mistimed)),
            Property::<Self>::sometimes(APART, |_, ranks| {
                let reported = |rank: &Rank| rank.reports == [[(1, true)], [(2, false)]];
                ranks.iter().all(|rank| rank.line == SCRIPTS[0].len() && reported(rank))
            }),
        ]
    }
}

/// Checks every state.
pub fn check() -> Report {
    let checker = Polls.checker().finish_when(HasDiscoveries::AnyFailures).spawn_bfs().join();
    let (states, mut found) = (checker.unique_state_count(), checker.discoveries());
    let broken = [TOGETHER, ON_TIME].into_iter().filter_map(|name| {
        let steps = found.remove(name)?.into_actions().into_iter();
        let evidence = steps.map(|(rank, act)| format!("rank {rank}: {act:?}\n")).collect();
        Some(Violation { name, evidence })
    });
    let mut violations: Vec<_> = broken.collect();
    let exhausted = violations.is_empty();
    if exhausted && !found.contains_key(APART) {
        violations.push(Violation { name: APART, evidence: "no run reaches this case".into() });
    }
    if exhausted && states != STATES {
        let evidence = format!("stateright saw {states}; {STATES} are pinned");
        violations.push(Violation { name: "state-count", evidence });
    }
    Report { states, exhausted, violations }
}
