//! One rank of a model: the real endpoint, and what has really happened to it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use kvferry::internals::proto::{
    Call, CoreConfig, Endpoint, Input, Interest, Interests, Output, RankId,
};
use kvferry::{Cause, Error, RequestId, Side};

use super::requests::Request;
use super::rounds::Round;
use super::{Allow, Case, Line, Model};

/// A request's place among its rank's. It also serves as the request's lease.
pub type Index = usize;

/// Something that happens on one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Act {
    /// The caller makes its script's next call.
    Next,
    Poll(Side, usize),
    /// A poll or prepare that is over returns.
    Return {
        expired: bool,
    },
    Leave,
    AskHandle(Index),
    DropHandle(Index),
    HandBack(Index),
    /// The caller marks a stream ready behind an event.
    Mark(Index),
    Fire(Index),
    Complete(Index),
    Fail(Index),
    FailUnderCopy(Index),
    EndCopy(Index),
    DrainTimeout(Index),
    Deadline(Index),
    /// Gen asks for a request that ctx has not submitted, or gives it up.
    Hear(RequestId, Interest),
    Stop,
    Enter {
        expired: bool,
    },
    Tally,
    /// The all-gather fails, because some rank has stopped.
    LoseTeam,
}

impl Act {
    /// Whether it is bound to happen once it can. Progress may rely on no other act.
    pub fn is_certain(self) -> bool {
        use Act::*;
        matches!(
            self,
            Next | Return { .. }
                | Fire(_)
                | Complete(_)
                | EndCopy(_)
                | Deadline(_)
                | Enter { .. }
                | Tally
                | LoseTeam
        )
    }
}

/// What one act has shown. The search takes it out of the rank, so that it splits no states.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Findings {
    /// The first property that broke, and how.
    pub broken: Option<(&'static str, &'static str)>,
    pub cases: BTreeSet<Case>,
}

impl Findings {
    pub fn require(&mut self, holds: bool, property: &'static str, otherwise: &'static str) {
        self.broken = self.broken.or((!holds).then_some((property, otherwise)));
    }

    pub fn reach(&mut self, case: Case, reached: bool) {
        self.cases.extend(reached.then_some(case));
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rank {
    pub endpoint: Endpoint<Index>,
    /// The next line of the script.
    pub line: usize,
    /// The poll or prepare that the caller is in.
    pub call: Option<Call>,
    /// The calls that have begun and not ended, oldest first.
    pub unended: VecDeque<Call>,
    /// How many calls rounds have ended.
    pub calls_agreed: usize,
    /// The right answer to the caller's prepare, once a round has ended it.
    pub answer: Option<Interests>,
    pub round: Round,
    pub requests: Vec<Request>,
    /// What gen has said about requests that have not been submitted.
    pub interests: BTreeMap<RequestId, Interest>,
    pub findings: Findings,
}

impl Rank {
    pub fn new(model: &Model, rank: usize) -> Self {
        let independent = model.allows(Allow::Independent);
        let size = if independent { 2 } else { model.scripts.len() as u32 };
        let endpoint = Endpoint::new(CoreConfig {
            rank_id: RankId { instance: 0, rank: rank as u32, size },
            independent,
            max_requests: 4,
            max_parked: 4,
            max_holds: 0,
            // Only an independent ctx needs one here, and the order of endings would split states.
            history: if independent { 4 } else { 0 },
        });
        let (line, call, unended, calls_agreed, answer, requests, interests, findings) =
            Default::default();
        let round = Round::Outside;
        Self {
            endpoint,
            line,
            call,
            unended,
            calls_agreed,
            answer,
            round,
            requests,
            interests,
            findings,
        }
    }

    pub fn votes(&self) -> bool {
        self.endpoint.core().votes()
    }

    pub fn has_stopped(&self) -> bool {
        self.endpoint.core().stopped().is_some()
    }

    pub fn next_line(&self, model: &Model) -> Option<Line> {
        let script = model.scripts[self.endpoint.core().rank_id().rank as usize];
        script.get(self.line).copied().filter(|_| self.call.is_none())
    }

    /// What can happen now. The search allows [`Act::LoseTeam`] only once a rank has stopped.
    pub fn acts(&self, model: &Model) -> Vec<Act> {
        let mut acts = Vec::new();
        self.caller_acts(model, &mut acts);
        self.request_acts(model, &mut acts);
        self.round_acts(model, &mut acts);
        acts.extend((model.allows(Allow::Stops) && !self.has_stopped()).then_some(Act::Stop));
        acts
    }

    pub fn apply(&mut self, model: &Model, act: Act) {
        match act {
            Act::Next => self.run_line(model),
            Act::Poll(side, wanted) => self.begin_poll(side, wanted),
            Act::Return { .. } => self.end_call(),
            Act::Leave => self.leave(),
            Act::AskHandle(index) => self.ask_handle(index),
            Act::DropHandle(index) => self.drop_handle(index),
            Act::HandBack(index) => self.hand_back(index),
            Act::Mark(index) => self.mark(index),
            Act::Fire(index) => self.fire(index),
            Act::Complete(index) => self.complete(index),
            Act::Fail(index) => self.fail(index),
            Act::FailUnderCopy(index) => self.fail_under_copy(index),
            Act::EndCopy(index) => self.end_copy(index),
            Act::DrainTimeout(index) => self.give_up_draining(index),
            Act::Deadline(index) => self.pass_deadline(index),
            Act::Hear(id, interest) => self.hear(id, interest),
            Act::Stop => self.stop(),
            Act::Enter { expired } => self.enter(expired),
            Act::Tally => self.tally(),
            Act::LoseTeam => {
                self.round = Round::Outside;
                self.stop();
            }
        }
        self.check_own_timing();
        if self.is_at_rest(model) {
            self.findings = self.clone().audit();
        }
    }

    pub fn step(&mut self, input: Input) {
        let mut outputs = Vec::new();
        self.endpoint.step(input, &mut outputs);
        self.observe(outputs);
    }

    pub fn observe(&mut self, outputs: Vec<Output<Index>>) {
        for output in outputs {
            match output {
                Output::Finished(finished) => self.note_ending(&finished),
                Output::Release(_, lease) => self.note_return(lease),
                Output::Forgotten(attempt) => self.note_forgotten(attempt),
                _ => {}
            }
        }
    }

    pub fn stop(&mut self) {
        self.step(Input::Stop(Error::new(Cause::ShutDown, "injected")));
        self.interests.clear();
    }

    /// Whether the caller has finished, and nothing is bound to happen any more.
    pub fn is_at_rest(&self, model: &Model) -> bool {
        self.call.is_none()
            && self.next_line(model).is_none()
            && self.round == Round::Outside
            && !self.endpoint.needs_rounds()
            && self.endpoint.core().open_requests().len() == 0
            && self.requests.iter().all(Request::is_quiet)
    }
}
