//! The router: it makes up requests, gives each to both teams, and retries receives.

use std::collections::VecDeque;

use kvferry::{Cause, RequestId, Ticket};

use super::*;

/// Gen's own ids lie above every id of a send.
const OWN_IDS: RequestId = 1 << 32;

/// A send, and one receive of it.
#[derive(Clone)]
pub(super) struct Request {
    pub number: u64,
    pub ticket: Ticket,
    pub unstamped: bool,
    pub tokens: u32,
    pub parts: Vec<Part>,
    /// Ctx's table gains each part's blocks just before that part.
    pub grows: bool,
    pub receivers: Option<u32>,
    pub receive: Receive,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Receive {
    pub id: RequestId,
    /// Fewer than the send's, in a receive of a prefix.
    pub tokens: u32,
    /// Gen has whole blocks of a prefix this long already.
    pub cached: u32,
    /// Gen holds the ticket, and queues the receive for longer than ctx's deadline.
    held: bool,
    retried: bool,
}

/// A team's work on one request.
struct Turn {
    request: Request,
    outcomes: Vec<Result<(), Cause>>,
}

/// Ctx sends one request after another, under one id where it may, and does not wait for gen to
/// keep up.
pub(super) struct Lane {
    id: RequestId,
    turns: [Option<Turn>; 2],
    routed: VecDeque<Request>,
}

impl Lane {
    pub fn new(id: RequestId) -> Self {
        Self { id, turns: [None, None], routed: VecDeque::new() }
    }

    pub fn is_idle(&self) -> bool {
        self.turns.iter().all(Option::is_none) && self.routed.is_empty()
    }
}

impl Simulation {
    pub(super) fn request(&self, rank: usize, lane: usize) -> Request {
        self.lanes[lane].turns[rank / TEAM].as_ref().expect("the team is at work").request.clone()
    }

    /// Gives each idle team of a lane its next request.
    pub(super) fn advance(&mut self, lane: usize) {
        let Lane { turns, routed, .. } = &self.lanes[lane];
        if turns[0].is_none() && routed.is_empty() && self.begun < self.limit {
            let request = self.new_send(lane);
            for _ in 0..request.receivers.unwrap_or(1) {
                let receive = self.new_receive(&request);
                self.lanes[lane].routed.push_back(Request { receive, ..request.clone() });
            }
            self.begin(0, lane, request, 0);
        }
        if self.lanes[lane].turns[1].is_none()
            && let Some(request) = self.lanes[lane].routed.pop_front()
        {
            self.begin_receive(lane, request);
            self.advance(lane);
        }
    }

    fn new_send(&mut self, lane: usize) -> Request {
        self.begun += 1;
        let rng = &mut self.rng;
        let (tokens, count) = (rng.u32(1..=MAX_TOKENS), rng.usize(..3));
        let part =
            || Part { layers: rng.u32(..2)..rng.u32(2..=LAYERS), tokens: rng.u32(..=tokens) };
        let parts = std::iter::repeat_with(part).take(count).chain([Part::ALL]).collect();
        let core = &self.ranks[rng.usize(..TEAM)].core;
        let (id, unstamped) = (&mut self.lanes[lane].id, self.independent[0] || rng.u8(..8) == 0);
        let ticket = if unstamped {
            // The id between is used for this send alone.
            *id += 2 * LANES as u64;
            Ticket::for_instance("ctx:1", core.rank_id().instance, *id - LANES as u64)
        } else {
            core.ticket("ctx:1".into(), *id)
        };
        let (grows, receivers) = (rng.bool(), (rng.u8(..6) == 0).then(|| rng.u32(1..=3)));
        let (number, receive) = (self.begun, Receive::default());
        Request { number, ticket, unstamped, tokens, parts, grows, receivers, receive }
    }

    fn new_receive(&mut self, send: &Request) -> Receive {
        let own_id = send.receivers.is_some() || self.rng.u8(..8) == 0;
        let id = if own_id { self.own_id() } else { send.ticket.id() };
        let rng = &mut self.rng;
        let tokens = if rng.u8(..4) == 0 { rng.u32(1..=send.tokens) } else { send.tokens };
        let held = rng.u8(..32) == 0;
        Receive { id, tokens, cached: rng.u32(..tokens), held, retried: false }
    }

    fn own_id(&mut self) -> RequestId {
        self.numbered += 1;
        OWN_IDS + self.numbered
    }

    fn begin_receive(&mut self, lane: usize, request: Request) {
        let (ticket, Receive { id, held, .. }) = (request.ticket.clone(), request.receive);
        self.summary.receives += 1;
        if self.strikes(20) {
            for rank in team(1).cycle().take(TEAM * self.rng.usize(1..=2)) {
                self.soon(rank, Event::Step(Input::Decline(ticket.clone(), id)));
            }
            return *self.summary.failed.entry(Cause::Declined.name()).or_default() += 1;
        }
        if held {
            let holder = self.rng.usize(team(1));
            self.soon(holder, Event::Hold(ticket, id));
        }
        self.begin(1, lane, request, if held { QUEUE } else { 0 });
    }

    fn begin(&mut self, side: usize, lane: usize, request: Request, queued: u64) {
        self.lanes[lane].turns[side] = Some(Turn { request, outcomes: Vec::new() });
        let lag = queued + self.rng.u64(..8 * STEP);
        for rank in team(side) {
            let late = if self.strikes(400) { self.rng.u64(..2 * DEADLINE) } else { 0 };
            let time = self.shortly() + lag + late;
            self.at(time, rank, Event::Submit { lane, tries: 0 });
        }
    }

    /// Takes one rank's outcome.
    pub(super) fn report(
        &mut self,
        rank: usize,
        lane: usize,
        outcome: Result<(), Cause>,
    ) -> Checked {
        let (side, Lane { id, turns, .. }) = (rank / TEAM, &mut self.lanes[lane]);
        let turn = turns[side].as_mut().expect("the team is at work");
        turn.outcomes.push(outcome);
        let agrees = turn.outcomes[0].is_ok() == outcome.is_ok();
        require(agrees || self.independent[side], "the ranks disagree")?;
        if let (Err(cause), None) = (outcome, self.rarity) {
            return Err(format!("a request failed with {cause} after the faults had stopped"));
        }
        if outcome == Err(Cause::RankLate) && *id == turn.request.ticket.id() {
            *id += LANES as u64;
        }
        if turn.outcomes.len() == TEAM {
            let merged = turn.outcomes.iter().copied().collect();
            self.conclude(side, lane, merged);
        }
        Ok(())
    }

    /// Ends a team's turn, if it has one.
    pub(super) fn conclude(&mut self, side: usize, lane: usize, outcome: Result<(), Cause>) {
        let Some(Turn { mut request, .. }) = self.lanes[lane].turns[side].take() else { return };
        match outcome {
            _ if side == 0 => {}
            Ok(()) => self.count_completion(&request),
            Err(cause) => {
                *self.summary.failed.entry(cause.name()).or_default() += 1;
                if request.receivers.is_some() && !request.receive.retried {
                    if self.independent[1] || cause == Cause::RankLate {
                        request.receive.id = self.own_id();
                    }
                    request.receive.retried = true;
                    self.lanes[lane].routed.push_front(request);
                }
            }
        }
        self.advance(lane);
    }

    fn count_completion(&mut self, request: &Request) {
        let Receive { id, tokens, held, retried, .. } = request.receive;
        self.summary.completed += 1;
        for (feature, used) in [
            ("growing table", request.grows && request.parts.len() > 1),
            ("hold", held),
            ("independent ctx", self.independent[0]),
            ("independent gen", self.independent[1]),
            ("own id", id >= OWN_IDS),
            ("prefix", tokens < request.tokens),
            ("retry", retried),
            ("several receivers", request.receivers > Some(1)),
            ("unstamped ticket", request.unstamped),
        ] {
            *self.summary.completed_with.entry(feature).or_default() += u64::from(used);
        }
    }
}
