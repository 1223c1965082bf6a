//! Routes requests between instances as a serving stack's router would, and judges how they end.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::time::Duration;

use kvferry::{Cause, RequestId, Ticket};

use super::fleet::{PAIR_REQUESTS, PAIR_TOKENS};
use super::instance::{Instance, News, World};
use super::script::{Script, Workflow};
use super::talk::{Fault, Order, Outcome, Reply, Serial};

const CTX: usize = 0;
const GEN: usize = 1;

/// Ids come from a set this small, so that each is soon used again.
const IDS: usize = 128;

/// How many tickets of ended sends are kept for replays.
const OLD_TICKETS: usize = 64;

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

/// One side of a request.
#[derive(Debug)]
enum End {
    Unordered,
    /// Each outcome so far, with the number of the step that reported it.
    Open(Vec<(u64, Outcome)>),
    Over,
}

struct Request {
    script: Script,
    pair: [usize; 2],
    ends: [End; 2],
    ticket: Option<Ticket>,
    started: Duration,
    completed: bool,
    /// The first failure's cause and text.
    failure: Option<(String, String)>,
    /// Its id cannot be used again, or its ticket could name a later send.
    spoilt: bool,
}

pub struct Traffic {
    requests: BTreeMap<Serial, Request>,
    /// The requests and tokens open on each pair.
    load: HashMap<[usize; 2], (usize, u32)>,
    ids: Vec<RequestId>,
    /// Each instance with each id that it has open.
    taken: HashSet<(usize, RequestId)>,
    /// By ctx instance, with their requests' lengths.
    old_tickets: HashMap<usize, VecDeque<(Ticket, u32)>>,
    /// The pairs that have completed a request since this was last cleared.
    pub proven: HashSet<[usize; 2]>,
    steps: u64,
}

/// An id that only this request will ever have.
fn unique_id(serial: Serial) -> RequestId {
    IDS as RequestId + serial
}

impl Traffic {
    pub fn new() -> Self {
        let (requests, load, taken, old_tickets, proven) = Default::default();
        let ids = (0..IDS as RequestId).collect();
        Self { requests, load, ids, taken, old_tickets, proven, steps: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn has_room(&self, pair: [usize; 2]) -> bool {
        let (requests, tokens) = self.load.get(&pair).copied().unwrap_or_default();
        requests < PAIR_REQUESTS && tokens + super::content::MAX_TOKENS <= PAIR_TOKENS
    }

    /// Starts a request, unless it is a replay and there is no old ticket that gen can take.
    pub fn start(
        &mut self,
        mut script: Script,
        pair: [usize; 2],
        instances: &mut [Instance],
        world: &mut World,
    ) {
        let serial = script.send.serial;
        let (id, ticket) = match script.workflow {
            Workflow::Replay => {
                let old = self.old_tickets.get(&pair[CTX]).and_then(|all| world.rng.choice(all));
                let free = old.filter(|old| !self.taken.contains(&(pair[GEN], old.0.id())));
                let Some((ticket, tokens)) = free else { return };
                // With the same length, only the ticket's age stands in the way.
                (script.receive.tokens, script.receive.cached) = (*tokens, 0);
                (ticket.id(), Some(ticket.clone()))
            }
            Workflow::Racing => {
                let id = unique_id(serial);
                (id, Some(Ticket::new(&instances[pair[CTX]].address, id)))
            }
            Workflow::CtxFirst | Workflow::GenFirst => {
                let free =
                    |id: &&RequestId| pair.iter().all(|&at| !self.taken.contains(&(at, **id)));
                let mut ids = self.ids.iter().cycle().skip(world.rng.usize(..IDS));
                (*ids.find(free).expect("there are more ids than open requests"), None)
            }
        };
        script.set_id(id);
        let mut request = Request {
            script,
            pair,
            ends: [End::Unordered, End::Unordered],
            ticket: None,
            started: world.now,
            completed: false,
            failure: None,
            spoilt: false,
        };
        match script.workflow {
            Workflow::Replay => request.ends[CTX] = End::Over,
            Workflow::GenFirst => instances[pair[CTX]].orders.push(Order::Issue(serial, id)),
            _ => request.order(CTX, Order::Send(script.send), instances),
        }
        if let Some(ticket) = ticket {
            request.pass_ticket(ticket, instances);
        }
        self.taken.extend(request.places().map(|place| (place, id)));
        let load = self.load.entry(pair).or_default();
        *load = (load.0 + 1, load.1 + script.receive.tokens);
        self.requests.insert(serial, request);
        world.tally.requests += 1;
        // Ranks count the others, as they strike.
        if script.send.mishap.or(script.receive.mishap).is_none() {
            script.fault.into_iter().for_each(|fault| world.tally.fault(fault));
        }
    }

    pub fn hear(
        &mut self,
        place: usize,
        news: News,
        instances: &mut [Instance],
        world: &mut World,
    ) {
        let side = instances[place].spec.side as usize;
        let mut over = Vec::new();
        match news {
            News::Down => {
                let here = self.requests.iter_mut().filter(|it| it.1.pair[side] == place);
                for (&serial, request) in here.filter(|it| !matches!(it.1.ends[side], End::Over)) {
                    request.failure.get_or_insert(("instance_lost".into(), String::new()));
                    over.push(serial);
                }
            }
            // The outcomes of a broken team need not agree, and its requests end when it is down.
            News::Stepped { whole: false, .. } => {}
            News::Stepped { mut replies, whole: true } => {
                self.steps += 1;
                if replies.iter().any(|reply| reply.heard != replies[0].heard) {
                    world.tally.violation("ranks disagree on what gen has asked for".into());
                }
                // Any rank's ticket should do.
                world.rng.shuffle(&mut replies);
                self.follow_up(place, &mut replies, instances);
                for (serial, outcome) in replies.into_iter().flat_map(|reply| reply.ended) {
                    let end = self.requests.get_mut(&serial).map(|it| &mut it.ends[side]);
                    let Some(End::Open(outcomes)) = end else {
                        world.tally.violation(format!("request {serial} ended twice"));
                        continue;
                    };
                    outcomes.push((self.steps, outcome));
                    let all = outcomes.len() == instances[place].spec.size() as usize;
                    over.extend(all.then_some(serial));
                }
            }
        }
        for serial in over {
            self.end(serial, side, instances, world);
        }
    }

    /// Passes tickets on, and sends what gen has asked for.
    fn follow_up(&mut self, place: usize, replies: &mut [Reply], instances: &mut [Instance]) {
        for (serial, ticket) in replies.iter_mut().flat_map(|reply| reply.tickets.drain(..)) {
            if let Some(request) = self.requests.get_mut(&serial).filter(|it| it.ticket.is_none()) {
                request.pass_ticket(ticket, instances);
            }
        }
        for &(id, asked) in &replies[0].heard {
            let waits = |it: &&mut Request| {
                (it.pair[CTX], it.script.send.id) == (place, id)
                    && matches!(it.ends[CTX], End::Unordered)
            };
            if let Some(request) = self.requests.values_mut().find(waits) {
                request.answer(asked && request.script.fault != Some(Fault::Reject), instances);
            }
        }
    }

    fn end(&mut self, serial: Serial, side: usize, instances: &mut [Instance], world: &mut World) {
        let Some(request) = self.requests.get_mut(&serial) else { return };
        let shaken = request.pair.iter().any(|&at| instances[at].shaken_until > request.started);
        if let End::Open(outcomes) = std::mem::replace(&mut request.ends[side], End::Over) {
            request.judge(side, &outcomes, &instances[request.pair[side]], shaken, world);
        }
        match (&request.ends[1 - side], side) {
            (End::Unordered, CTX) => request.ends[GEN] = End::Over,
            (End::Unordered, _) => request.answer(false, instances),
            // The other side may never hear from this one. Some are left to their deadlines.
            (End::Open(_), _) if shaken && request.failure.is_some() && world.rng.u32(..16) > 0 => {
                instances[request.pair[1 - side]].orders.push(Order::Abort(serial));
            }
            _ => {}
        }
        if request.ends.iter().all(|end| matches!(end, End::Over))
            && let Some(request) = self.requests.remove(&serial)
        {
            self.retire(request, shaken, world);
        }
    }

    fn retire(&mut self, request: Request, shaken: bool, world: &mut World) {
        let Script { send, receive, workflow, fault } = request.script;
        for place in request.places() {
            self.taken.remove(&(place, send.id));
        }
        self.load.entry(request.pair).and_modify(|it| *it = (it.0 - 1, it.1 - receive.tokens));
        if request.spoilt {
            self.ids
                .iter_mut()
                .filter(|id| **id == send.id)
                .for_each(|id| *id = unique_id(send.serial));
        } else if let Some(ticket) = request.ticket
            && matches!(workflow, Workflow::CtxFirst | Workflow::GenFirst)
        {
            let old = self.old_tickets.entry(request.pair[CTX]).or_default();
            old.push_front((ticket, send.tokens));
            old.truncate(OLD_TICKETS);
        }
        if request.completed {
            world.tally.completed += 1;
            self.proven.insert(request.pair);
            return;
        }
        let (cause, text) = request.failure.unwrap_or(("unseen".into(), String::new()));
        // An id that a late rank has spoilt fails its next user too.
        if fault.is_none() && !shaken && !request.spoilt {
            tracing::info!(script = ?request.script, pair = ?request.pair, text, "unprovoked failure");
            world.tally.unprovoked_failures += 1;
        }
        *world.tally.failures_by_cause.entry(cause).or_default() += 1;
    }

    /// Each side may take its whole deadline, one after the other, and then drain.
    pub fn watch_for_hangs(&self, instances: &[Instance], world: &mut World) {
        let bound = 3 * world.fleet.timing.deadline + world.fleet.timing.patience;
        for request in self.requests.values().take_while(|it| it.started + bound < world.now) {
            let Request { script, ends, pair, .. } = request;
            let dumps = pair.map(|place| instances[place].dump()).concat();
            world.tally.hang(format!("open for {bound:?}: {script:?}, {ends:?}{dumps}"));
        }
    }
}

impl Request {
    /// The instances on which it takes up its id.
    fn places(&self) -> impl Iterator<Item = usize> {
        self.pair.into_iter().skip(usize::from(self.script.workflow == Workflow::Replay))
    }

    fn order(&mut self, side: usize, order: Order, instances: &mut [Instance]) {
        instances[self.pair[side]].orders.push(order);
        self.ends[side] = End::Open(Vec::new());
    }

    fn pass_ticket(&mut self, ticket: Ticket, instances: &mut [Instance]) {
        self.ticket = Some(ticket.clone());
        if matches!(self.ends[CTX], End::Unordered) {
            instances[self.pair[CTX]].preparing.push(ticket.id());
        }
        match self.ends[GEN] {
            End::Unordered if self.script.fault == Some(Fault::Decline) => {
                instances[self.pair[GEN]].orders.push(Order::Decline(ticket));
                self.ends[GEN] = End::Over;
                self.failure = Some((Cause::Declined.name().into(), String::new()));
                // A decline that is lost with its link would leave ctx preparing for ever.
                if matches!(self.ends[CTX], End::Unordered) {
                    self.answer(true, instances);
                }
            }
            End::Unordered => {
                self.order(GEN, Order::Receive(self.script.receive, ticket), instances)
            }
            _ => {}
        }
    }

    /// Sends or rejects a request that gen has started.
    fn answer(&mut self, sends: bool, instances: &mut [Instance]) {
        let job = self.script.send;
        instances[self.pair[CTX]].preparing.retain(|&id| id != job.id);
        let order = if sends { Order::Send(job) } else { Order::Reject(job.serial, job.id) };
        self.order(CTX, order, instances);
    }

    fn judge(
        &mut self,
        side: usize,
        outcomes: &[(u64, Outcome)],
        instance: &Instance,
        shaken: bool,
        world: &mut World,
    ) {
        let mut broken = Vec::new();
        let seen = || outcomes.iter().filter(|it| it.1 != Outcome::Unseen);
        if let Some(first) = seen().find(|it| it.1 == Outcome::Completed) {
            broken.extend(seen().any(|other| other != first).then_some("ranks disagree"));
            let unwanted =
                [Fault::StaleTicket, Fault::Decline, Fault::Reject, Fault::FailedReadiness];
            let unwanted = self.script.fault.is_some_and(|fault| unwanted.contains(&fault));
            broken.extend(unwanted.then_some("it should not have completed"));
            self.completed |= side == GEN && seen().count() == instance.spec.size() as usize;
        }
        for (_, outcome) in outcomes {
            let Outcome::Failed { cause, text, refused } = outcome else { continue };
            self.spoilt |= *refused || cause == Cause::RankLate.name();
            let impossible = IMPOSSIBLE.iter().any(|it| it.name() == cause);
            broken.extend(impossible.then_some("no fault explains its cause"));
            let timeout = self.script.send.timeout.min(self.script.receive.timeout);
            if cause == Cause::TimedOut.name() && !shaken && timeout == world.fleet.timing.deadline
            {
                tracing::info!(script = ?self.script, pair = ?self.pair, text, "left to its deadline");
            }
            self.failure.get_or_insert_with(|| (cause.clone(), text.clone()));
        }
        if let Some(what) = broken.first() {
            let name = instance.spec.name();
            world.tally.violation(format!("{name}: {what}: {outcomes:?} of {:?}", self.script));
        }
    }
}
