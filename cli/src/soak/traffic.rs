//! Routes requests between instances as a serving stack's router would, and judges how they end.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use kvferry::{Cause, RequestId, Ticket};

use super::content::{Content, MAX_TOKENS};
use super::fleet::{PAIR_REQUESTS, PAIR_TOKENS, TINY_PAIR_REQUESTS, pairs};
use super::instance::{Instance, News, World};
use super::request::{CTX, End, GEN, Request};
use super::script::{Script, Workflow};
use super::talk::{Fault, Order, Reply, Serial};

/// Ids come from a set of so many for each request that a pair may have open, so that each is soon
/// used again.
const IDS_PER_REQUEST: usize = 12;
const MOST_IDS: usize = IDS_PER_REQUEST * TINY_PAIR_REQUESTS;

/// How many tickets of ended sends are kept for replays.
const OLD_TICKETS: usize = 64;

/// A send has at most this many receives, retries included.
const MAX_RECEIVES: u32 = 6;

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
    /// The pair that gets no new request.
    pub lulled: Option<[usize; 2]>,
    pair_requests: usize,
    steps: u64,
}

/// An id that only this side of this request will ever have.
fn unique_id(serial: Serial, side: usize) -> RequestId {
    (MOST_IDS + side) as RequestId + 2 * serial
}

impl Traffic {
    pub fn new(pair_requests: usize) -> Self {
        let (requests, load, taken, old_tickets, proven) = Default::default();
        let ids = (0..(IDS_PER_REQUEST * pair_requests) as RequestId).collect();
        Self {
            requests,
            load,
            ids,
            taken,
            old_tickets,
            proven,
            lulled: None,
            pair_requests,
            steps: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// The gen instances that hold a ticket now.
    pub fn holders(&self) -> impl Iterator<Item = usize> {
        let held = self.requests.values().filter(|it| matches!(it.ends[GEN], End::Held(_)));
        held.map(|request| request.pair[GEN])
    }

    pub fn has_surge(&self) -> bool {
        self.requests.values().any(|request| request.script.in_surge)
    }

    pub fn is_open(&self, pair: [usize; 2]) -> bool {
        self.load.get(&pair).is_some_and(|load| load.0 > 0)
    }

    pub fn has_room(&self, pair: [usize; 2], instances: &[Instance]) -> bool {
        let (requests, tokens) = self.load.get(&pair).copied().unwrap_or_default();
        // The first release sizes its own pools.
        let has_release = pair.iter().any(|&at| instances[at].is_release);
        requests < if has_release { PAIR_REQUESTS } else { self.pair_requests }
            && tokens + MAX_TOKENS <= PAIR_TOKENS
            && self.lulled != Some(pair)
            && pair.iter().all(|&at| instances[at].is_serving())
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
        let Some((id, ticket)) = self.name(&mut script, pair, instances, world) else { return };
        script.send.id = id;
        script.receive.id = if script.chooses_id { unique_id(serial, GEN) } else { id };
        let mut request = Request::new(script, pair, instances, world.now);
        if script.workflow == Workflow::GenFirst {
            instances[pair[CTX]].orders.push(Order::Issue(serial, id));
        } else if script.has_send() {
            request.order(CTX, Order::Send(script.send, script.receivers), instances);
        }
        if let Some(ticket) = ticket {
            request.pass_ticket(ticket, instances, world.now);
        }
        self.taken.extend(request.ids());
        let load = self.load.entry(pair).or_default();
        *load = (load.0 + 1, load.1 + script.tokens());
        self.requests.insert(serial, request);
        world.tally.requests += 1;
        // Ranks count the others, as they strike.
        if script.send.mishap.or(script.receive.mishap).is_none() {
            script.fault.into_iter().for_each(|fault| world.tally.fault(fault));
        }
    }

    /// Chooses the send's id, and its ticket unless ctx is to give that.
    fn name(
        &self,
        script: &mut Script,
        pair: [usize; 2],
        instances: &[Instance],
        world: &mut World,
    ) -> Option<(RequestId, Option<Ticket>)> {
        let (ctx, unique) = (&instances[pair[CTX]], unique_id(script.send.serial, CTX));
        let is_free = |side: usize, id| {
            (side == GEN && script.chooses_id) || !self.taken.contains(&(pair[side], id))
        };
        let ticket = match script.workflow {
            Workflow::Replay => {
                let old = world.rng.choice(self.old_tickets.get(&pair[CTX])?);
                let (ticket, tokens) = old.filter(|old| is_free(GEN, old.0.id()))?;
                // With the same length, only the ticket's age stands in the way.
                script.receive.content = Content::new(script.receive.serial, *tokens);
                ticket.clone()
            }
            Workflow::Fork(sender) | Workflow::Retry(sender) => {
                self.requests.get(&sender)?.ticket.clone()?
            }
            Workflow::Racing => Ticket::new(&ctx.address, unique),
            Workflow::Scheduled => Ticket::for_instance(&ctx.address, ctx.number, unique),
            _ if ctx.independent => return Some((unique, None)),
            Workflow::CtxFirst | Workflow::GenFirst => {
                let mut ids = self.ids.iter().cycle().skip(world.rng.usize(..self.ids.len()));
                let id = ids.find(|&&id| is_free(CTX, id) && is_free(GEN, id));
                return Some((*id.expect("there are more ids than open requests"), None));
            }
        };
        Some((ticket.id(), Some(ticket)))
    }

    /// Ends the holds that are due, and starts further receives where there is room.
    pub fn follow_up(&mut self, instances: &mut [Instance], world: &mut World) {
        let waits = |it: &Request| matches!(it.ends[GEN], End::Held(_)) || !it.followers.is_empty();
        let serials: Vec<_> =
            self.requests.iter().filter(|it| waits(it.1)).map(|it| *it.0).collect();
        for serial in serials {
            self.end_hold(serial, instances, world);
            while self.start_follower(serial, instances, world).is_some() {}
        }
    }

    fn end_hold(&mut self, serial: Serial, instances: &mut [Instance], world: &mut World) {
        if let Some(request) = self.requests.get_mut(&serial)
            && matches!(request.ends[GEN], End::Held(until) if until <= world.now)
            && instances[request.pair[GEN]].is_serving()
        {
            request.use_ticket(instances);
            self.retire_if_over(serial, instances, world);
        }
    }

    fn start_follower(
        &mut self,
        serial: Serial,
        instances: &mut [Instance],
        world: &mut World,
    ) -> Option<()> {
        let sends = |it: &&Request| it.ticket.is_some() && matches!(it.ends[CTX], End::Open(_));
        let sender = self.requests.get(&serial).filter(sends)?;
        let &(workflow, avoided) = sender.followers.last()?;
        let fits = |pair: &[usize; 2]| {
            let is_fit = pair[GEN] != avoided && !instances[pair[GEN]].is_release;
            pair[CTX] == sender.pair[CTX] && is_fit && self.has_room(*pair, instances)
        };
        let pair = if sender.script.in_surge { sender.pair } else { pairs().find(fits)? };
        let script = sender.script.follower(&mut world.rng, world.tally.requests, workflow);
        self.start(script, pair, instances, world);
        let sender = self.requests.get_mut(&serial)?;
        sender.receives += 1;
        sender.followers.pop().map(drop)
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
                    if let (End::Held(_), Some(hold)) =
                        (&request.ends[side], request.script.holding)
                    {
                        request.holder_killed =
                            instances[place].killed.contains(&hold.rank.unwrap_or(0));
                    }
                    over.push(serial);
                }
            }
            // The outcomes of a broken team need not agree, and its requests end when it is down.
            News::Stepped { whole: false, .. } => {}
            News::Stepped { mut replies, whole: true } => {
                self.steps += 1;
                let votes = !instances[place].independent;
                if votes && replies.iter().any(|reply| reply.heard != replies[0].heard) {
                    world.tally.violation("ranks disagree on what gen has asked for".into());
                }
                // Any rank's ticket should do.
                world.rng.shuffle(&mut replies);
                self.pass_on(place, &mut replies, instances, world);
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
    fn pass_on(
        &mut self,
        place: usize,
        replies: &mut [Reply],
        instances: &mut [Instance],
        world: &World,
    ) {
        for (serial, ticket) in replies.iter_mut().flat_map(|reply| reply.tickets.drain(..)) {
            if let Some(request) = self.requests.get_mut(&serial).filter(|it| it.ticket.is_none()) {
                request.pass_ticket(ticket, instances, world.now);
            }
        }
        for serial in &replies[0].redials {
            // After a fault the link may have been lost instead.
            let request = self.requests.get_mut(serial);
            request.into_iter().for_each(|it| it.redialled = !it.is_shaken(instances));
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
        let (shaken, spec) = (request.is_shaken(instances), instances[request.pair[side]].spec);
        if let End::Open(outcomes) = std::mem::replace(&mut request.ends[side], End::Over)
            && let Some(what) = request.judge(side, &outcomes, spec.size(), shaken)
        {
            let (name, script) = (spec.name(), request.script);
            world.tally.violation(format!("{name}: {what}: {outcomes:?} of {script:?}"));
        }
        // A send that is held or waits for receivers must end unaided.
        let Script { holding, receivers, .. } = request.script;
        let is_patient = side == GEN && (holding.is_some() || receivers.is_some());
        let is_lost = shaken && request.failure.is_some() && !is_patient;
        match (&request.ends[1 - side], side) {
            (End::Unordered, CTX) => request.ends[GEN] = End::Over,
            (End::Unordered, _) => request.answer(false, instances),
            // The other side may never hear from this one. Some are left to their deadlines.
            (End::Open(_), _) if is_lost && world.rng.u32(..16) > 0 => {
                instances[request.pair[1 - side]].orders.push(Order::Abort(serial));
            }
            _ => {}
        }
        if side == GEN && !request.completed[GEN] && holding.is_none() {
            self.replace_receiver(serial, instances, world);
        }
        self.retire_if_over(serial, instances, world);
    }

    /// If a failed receive's send outlives it, retries on another gen or declines in its name.
    fn replace_receiver(&mut self, serial: Serial, instances: &mut [Instance], world: &mut World) {
        let failed = &self.requests[&serial];
        if failed.script.in_surge {
            return failed.decline(instances);
        }
        let (sender, place) = (failed.script.sender(), failed.pair[GEN]);
        let waits = |it: &&Request| it.script.receivers.is_some() && it.receives < MAX_RECEIVES;
        if self.requests.get(&sender).filter(waits).is_none() {
            return;
        }
        if instances[place].is_serving() && world.rng.u32(..4) == 0 {
            failed.decline(instances);
        } else {
            let retry = (Workflow::Retry(sender), place);
            self.requests.entry(sender).and_modify(|sender| sender.followers.push(retry));
        }
    }

    fn retire_if_over(&mut self, serial: Serial, instances: &mut [Instance], world: &mut World) {
        let Entry::Occupied(entry) = self.requests.entry(serial) else { return };
        if !entry.get().ends.iter().all(|end| matches!(end, End::Over)) {
            return;
        }
        let request = entry.remove();
        let script @ Script { send, workflow, fault, .. } = request.script;
        for id in request.ids() {
            self.taken.remove(&id);
        }
        self.load.entry(request.pair).and_modify(|it| *it = (it.0 - 1, it.1 - script.tokens()));
        if script.holding.is_some() {
            // Only now, so that a hold which a receive or decline has failed to end shows as a hang.
            instances[request.pair[GEN]].orders.push(Order::Release(serial));
        }
        if request.spoilt {
            let spoilt = self.ids.iter_mut().filter(|id| **id == send.id);
            spoilt.for_each(|id| *id = unique_id(serial, CTX));
        } else if let Some(ticket) = request.ticket.clone()
            && script.has_send()
            && workflow != Workflow::Racing
        {
            let old = self.old_tickets.entry(request.pair[CTX]).or_default();
            old.push_front((ticket, send.content.tokens));
            old.truncate(OLD_TICKETS);
        }
        request.count_features(world);
        if request.completed[GEN] {
            world.tally.completed += 1;
            self.proven.insert(request.pair);
            return;
        }
        let is_provoked = fault.is_some() || script.in_surge || request.is_shaken(instances);
        let (cause, text) = request.failure.unwrap_or(("unseen".into(), String::new()));
        // A receiver may count as complete on ctx and then fail, which leaves a follower too late.
        let is_surplus = !script.has_send() && cause == Cause::StaleTicket.name();
        // An id that a late rank has spoilt fails its next user too.
        if !is_provoked && !is_surplus && !request.spoilt {
            tracing::info!(?script, pair = ?request.pair, text, "unprovoked failure");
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
