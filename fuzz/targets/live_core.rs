//! Any sequence of frames, ballots, completions, timers and calls, into a live core.
//!
//! The driver here keeps the back ends' contract. Peers and teammates keep to nothing.
#![no_main]

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kvferry::internals::proto::{
    Ask, Attempt, Core, CoreConfig, CtxTeam, Direction, Effect, Finished, Flow, Input, Link, Offer,
    Output, Part, RankId, Submission, Tables, Timer, ToCtx, ToGen, Want,
};
use kvferry::internals::wire::Frame;
use kvferry::{Cause, Error, Side};
use kvferry_fuzz::{Dice, SEND_TOKENS, carry};

const MAX_REQUESTS: usize = 4;
const MAX_PARKED: usize = 2;
const MAX_HOLDS: usize = 2;

/// Links that are up at once, on each side.
const LINKS: usize = 3;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut dice = Dice::new(bytes);
    let mut rank = Rank::new(&mut dice);
    while !dice.is_empty() {
        rank.act(&mut dice);
    }
    rank.come_to_rest();
});

/// A flow, as its back end sees it.
#[derive(Default)]
struct Engine {
    started: u32,
    ended: u32,
    last_started: bool,
    failed: bool,
    halted: bool,
    /// Gen has heard ctx's seal, or ctx has heard gen's read.
    vouched: bool,
    confirmed: bool,
    /// On ctx, the ask that opened it.
    ask: Option<Ask>,
}

impl Engine {
    fn is_quiet(&self) -> bool {
        self.ended == self.started
    }

    fn is_whole(&self) -> bool {
        self.last_started && self.is_quiet() && !self.failed
    }
}

struct Rank {
    rank_id: RankId,
    /// The wire version of the ctx team that this rank receives from.
    ctx_version: u16,
    /// A lease is the number of the attempt that it was given to.
    core: Core<u64>,
    attempts: u64,
    lent: BTreeSet<u64>,
    open: BTreeSet<Attempt>,
    holds: BTreeSet<Attempt>,
    /// The sends that count their receivers.
    counting: BTreeSet<Attempt>,
    /// The request of each readiness event that has not fired.
    events: Vec<Attempt>,
    /// How many blocks the longest table has.
    blocks: u32,
    /// Every ask that has come.
    asks: Vec<Ask>,
    /// Every flow that has been opened. A faulty gen may use a label again; the last one is live.
    engines: Vec<(Flow, Engine)>,
    timers: BTreeSet<Timer>,
    /// By side.
    links: [[Link; LINKS]; 2],
}

fn error() -> Error {
    Error::new(Cause::Backend, "injected")
}

fn tables(blocks: u32) -> Arc<Tables> {
    Arc::new(vec![(0..8).map(|at| (at < blocks).then_some(at)).collect()])
}

/// Whether a link is its side's last, which has a version 1 gen or a second ctx team.
fn is_last(link: Link) -> bool {
    link.id as usize % LINKS == LINKS - 1
}

/// The wire version of the gen rank on a link.
fn gen_version(link: Link) -> u16 {
    if is_last(link) { 1 } else { 2 }
}

impl Rank {
    fn new(dice: &mut Dice) -> Self {
        let size = dice.within(1..=2);
        let rank_id = RankId { instance: 0, rank: dice.within(0..=size - 1), size };
        let core = Core::new(CoreConfig {
            rank_id,
            independent: dice.any(),
            max_requests: MAX_REQUESTS,
            max_parked: MAX_PARKED,
            max_holds: MAX_HOLDS,
            history: 2,
        });
        let (ctx_version, streamed) = (dice.pick(&[2, 2, 2, 1]), dice.within(0..=1) as usize);
        let link = |id| Link { id: id as u64, streamed: id % 2 == streamed };
        let links = [0, LINKS].map(|first| std::array::from_fn(|it| link(first + it)));
        let (attempts, lent, open, holds, counting, events, asks, engines, timers) =
            Default::default();
        Self {
            rank_id,
            ctx_version,
            core,
            attempts,
            lent,
            open,
            holds,
            counting,
            events,
            blocks: 1,
            asks,
            engines,
            timers,
            links,
        }
    }

    fn act(&mut self, dice: &mut Dice) {
        let [to_gen, to_ctx] = self.links;
        let input = match dice.within(0..=23) {
            0 => return self.submit(dice),
            1 => Input::Ready { attempt: dice.attempt(), part: dice.part(), aux: dice.aux() },
            2 => Input::Writable(dice.attempt()),
            3 => {
                // The last link leads to a second team.
                let instance = u64::from(dice.any::<bool>());
                let (first, second) = to_ctx.split_at(LINKS - 1);
                let links = [first, second][instance as usize];
                let links = links[..links.len() - usize::from(dice.rarely())].to_vec();
                let team = CtxTeam { instance, version: self.ctx_version, links };
                Input::Located { attempt: dice.attempt(), team }
            }
            4 => return self.hear(dice.pick(&to_gen), Frame::ToCtx(ToCtx::Ask(dice.ask()))),
            5 | 6 => return self.hear(dice.pick(&to_gen), Frame::ToCtx(dice.for_ctx())),
            7 => return self.hear(dice.pick(&to_ctx), Frame::ToGen(dice.for_gen())),
            8 | 9 if let running @ [_, ..] = &self.running()[..] => {
                let result = if dice.rarely() { Err(error()) } else { Ok(dice.digest()) };
                return self.end(dice.pick(running), result);
            }
            10 if !self.timers.is_empty() => {
                return self.expire(dice.pick(&Vec::from_iter(self.timers.clone())));
            }
            11 if self.rank_id.size > 1 => {
                let theirs = dice.maybe(|dice| dice.list(0..=3, Dice::vote));
                let mut ballots = vec![theirs.unwrap_or_else(|| self.core.ballot()); 2];
                ballots[self.rank_id.rank as usize] = self.core.ballot();
                Input::Tally(ballots)
            }
            12 => return self.cut(dice.pick(self.links.as_flattened())),
            13 => Input::Fail { attempt: dice.attempt(), error: dice.error() },
            14 => Input::Abandon(dice.attempt()),
            15 => return self.hold(dice),
            16 => Input::EndHold(dice.attempt()),
            17 => Input::Await(dice.attempt()),
            18 => return self.fire(dice.attempt()),
            19 => {
                self.blocks += 1;
                Input::AddBlocks { attempt: dice.attempt(), tables: tables(self.blocks) }
            }
            20..=22 if !self.engines.is_empty() => return self.play_along(dice),
            _ if dice.rarely() => Input::Stop(error()),
            _ if dice.any() => Input::Reject(dice.id()),
            _ => Input::Decline(dice.ticket(), dice.id()),
        };
        self.step(input);
    }

    fn submit(&mut self, dice: &mut Dice) {
        let receivers = dice.maybe(|dice| dice.within(1..=2));
        let direction = if dice.any() {
            let want = Arc::new(Want { tokens: SEND_TOKENS, ranges: Vec::new() });
            Direction::Receive { ticket: dice.ticket(), want, prefix: dice.any() }
        } else {
            Direction::Send { tokens: SEND_TOKENS, receivers, restarts_deadline: dice.any() }
        };
        let awaits = dice.any();
        let submission = Submission { id: dice.id(), tables: tables(1), awaits, direction };
        let (before, lease, mut outputs) = (self.core.clone(), self.attempts + 1, Vec::new());
        match self.core.submit(submission, lease, &mut outputs) {
            Ok(attempt) => {
                assert!(attempt.0 == lease && self.lent.insert(lease));
                self.events.extend(awaits.then_some(attempt));
                self.counting.extend(receivers.map(|_| attempt));
            }
            Err((_, back)) => assert!(back == lease && self.core == before && outputs.is_empty()),
        }
        self.carry_out(outputs);
    }

    fn hold(&mut self, dice: &mut Dice) {
        let (before, mut outputs) = (self.core.clone(), Vec::new());
        match self.core.hold(dice.ticket(), dice.maybe(Dice::id), &mut outputs) {
            Ok(attempt) => {
                self.attempts += 1;
                assert!(attempt.0 == self.attempts && self.holds.insert(attempt));
            }
            Err(_) => assert!(self.core == before && outputs.is_empty()),
        }
        self.carry_out(outputs);
    }

    fn fire(&mut self, attempt: Attempt) {
        let place = self.events.iter().position(|&it| it == attempt);
        let awaited = place.map(|place| self.events.remove(place)).is_some();
        assert_eq!(self.step(Input::Fired(attempt)) == Effect::Applied, awaited);
    }

    /// Sends what a correct peer might send next on some flow. Chance alone seldom ends one.
    fn play_along(&mut self, dice: &mut Dice) {
        let place = dice.within(0..=self.engines.len() as u32 - 1) as usize;
        let (Flow { link, label: attempt, .. }, ref engine) = self.engines[place];
        let frame = match engine.ask {
            Some(Ask { id, .. }) => Frame::ToCtx(match dice.within(0..=3) {
                3 => {
                    let reason = Error::new(dice.pick(&[Cause::Cancelled, Cause::Unreachable]), "");
                    ToCtx::Withdraw { id, attempt, reason }
                }
                _ if engine.vouched => ToCtx::Confirm { id, attempt },
                _ => ToCtx::Read { id, attempt, digest: dice.digest() },
            }),
            None if engine.last_started => {
                Frame::ToGen(ToGen::Sealed { attempt, seal: dice.seal() })
            }
            None => {
                let tables = (engine.started == 0 && !link.streamed).then(|| tables(1));
                Frame::ToGen(ToGen::Offer(Offer { attempt, tables, ..dice.offer() }))
            }
        };
        if self.links.as_flattened().contains(&link) {
            self.hear(link, frame);
        }
    }

    /// Takes a frame as its link's wire version delivers it.
    fn hear(&mut self, link: Link, frame: Frame) {
        let from_gen = matches!(frame, Frame::ToCtx(_));
        let input = match carry(if from_gen { gen_version(link) } else { self.ctx_version }, &frame)
        {
            Ok(Frame::ToCtx(ToCtx::Ask(mut ask))) => {
                // The ranks of a team run one release, so each version has instances of its own.
                ask.rank_id.instance = ask.rank_id.instance & !1 | u64::from(ask.version_1);
                self.asks.push(ask.clone());
                Input::FromGen(link, ToCtx::Ask(ask))
            }
            Ok(Frame::ToCtx(message)) => Input::FromGen(link, message),
            Ok(Frame::ToGen(message)) => Input::FromCtx(link, message),
            _ => return,
        };
        self.step(input);
    }

    fn engine(&mut self, flow: Flow) -> &mut Engine {
        &mut self.engines.iter_mut().rfind(|it| it.0 == flow).expect("the flow is open").1
    }

    fn running(&self) -> Vec<Flow> {
        self.engines.iter().filter(|it| !it.1.is_quiet()).map(|it| it.0).collect()
    }

    fn end(&mut self, flow: Flow, result: Result<u64, Error>) {
        let engine = self.engine(flow);
        engine.failed |= result.is_err();
        engine.ended += 1;
        let index = engine.ended - 1;
        assert_eq!(self.step(Input::Ended { flow, index, result }), Effect::Applied);
    }

    fn expire(&mut self, timer: Timer) {
        self.timers.remove(&timer);
        self.step(Input::Expired(timer));
    }

    /// A new link takes the place of the one that goes down.
    fn cut(&mut self, link: Link) {
        let slot = self.links.as_flattened_mut().iter_mut().find(|it| **it == link);
        slot.expect("the link is up").id += 2 * LINKS as u64;
        self.step(Input::LinkDown(link, error()));
    }

    fn step(&mut self, input: Input) -> Effect {
        let (before, mut outputs) = (self.core.clone(), Vec::new());
        let effect = self.core.step(input.clone(), &mut outputs);
        let flow_of_send = |id, link, label| Flow {
            attempt: before.attempt(Side::Ctx, id).expect("the send is open"),
            link,
            label,
        };
        match (effect, &outputs[..]) {
            (Effect::Applied, _) => match input {
                Input::FromCtx(link, ToGen::Sealed { attempt, .. }) => {
                    self.engine(Flow::of_receive(attempt, link)).vouched = true;
                }
                Input::FromGen(link, ToCtx::Read { id, attempt, .. }) => {
                    self.engine(flow_of_send(id, link, attempt)).vouched = true;
                }
                Input::FromGen(link, ToCtx::Confirm { id, attempt }) => {
                    self.engine(flow_of_send(id, link, attempt)).confirmed = true;
                }
                Input::Await(attempt) => self.events.push(attempt),
                _ => {}
            },
            (Effect::Stale, []) | (Effect::Violation, [Output::Sever(..)]) => {
                assert_eq!(self.core, before);
            }
            _ => panic!("{effect:?} with {outputs:?}"),
        }
        self.carry_out(outputs);
        effect
    }

    fn carry_out(&mut self, outputs: Vec<Output<u64>>) {
        let mut severed = BTreeSet::new();
        for output in outputs {
            match output {
                Output::Open(flow, spec) => {
                    let over = |it: &Engine| it.is_whole() || (it.halted && it.is_quiet());
                    let mut earlier = self.engines.iter().filter(|it| it.0 == flow);
                    assert!(earlier.all(|it| over(&it.1)), "a flow is open twice");
                    let ask = self.asks.iter().find(|it| Arc::ptr_eq(&it.want, &spec.want));
                    let writable = ask.is_some() || !self.events.contains(&flow.attempt);
                    assert!(writable, "a receive asks before its readiness event");
                    self.engines.push((flow, Engine { ask: ask.cloned(), ..Engine::default() }));
                }
                Output::Start(flow, operation) => {
                    assert!(self.lent.contains(&flow.attempt.0), "a copy starts on free blocks");
                    let engine = self.engine(flow);
                    assert!(!engine.halted && !engine.last_started);
                    engine.started += 1;
                    engine.last_started = operation.part == Part::ALL;
                }
                Output::Halt(flow) => self.engine(flow).halted = true,
                Output::Arm(timer) => {
                    // A send's deadline starts again after its holds or asks. Any other is a new request's.
                    if let Timer::Deadline(attempt) = timer
                        && self.open.insert(attempt)
                    {
                        self.attempts += 1;
                        assert_eq!(attempt.0, self.attempts);
                    }
                    self.timers.insert(timer);
                }
                Output::Disarm(timer) => drop(self.timers.remove(&timer)),
                Output::Finished(finished) => self.finish(finished),
                Output::Release(attempt, lease) => self.release(attempt, lease),
                Output::HoldEnded(hold, _) => assert!(self.holds.remove(&hold), "a second end"),
                Output::Sever(link, _) => drop(severed.insert(link)),
                // A frame that its link's version lacks would close the link.
                Output::ToCtx(_, it) => drop(carry(self.ctx_version, &Frame::ToCtx(it)).unwrap()),
                Output::ToGen(to, it) => drop(carry(gen_version(to), &Frame::ToGen(it)).unwrap()),
                Output::Forgotten(_) => panic!("only an endpoint says this"),
                Output::Locate { .. } | Output::Decline { .. } | Output::Warn(..) => {}
            }
        }
        self.audit();
        severed.into_iter().for_each(|link| self.cut(link));
    }

    fn flows(&self, attempt: Attempt) -> impl Iterator<Item = &Engine> {
        self.engines.iter().filter(move |it| it.0.attempt == attempt).map(|it| &it.1)
    }

    /// Whether every rank of one try of one receive has read a send, and confirmed if it had to.
    fn was_served(&self, send: Attempt) -> bool {
        let mut readers = BTreeMap::<_, BTreeSet<u32>>::new();
        for engine in self.flows(send).filter(|it| it.is_whole() && it.vouched) {
            let Ask { rank_id, receive, version_1, .. } = *engine.ask.as_ref().expect("gen asked");
            if engine.confirmed || version_1 || !self.counting.contains(&send) {
                let RankId { instance, rank, size } = rank_id;
                readers.entry((size, instance, receive)).or_default().insert(rank);
            }
        }
        readers.iter().any(|(&(size, ..), ranks)| ranks.len() == size as usize)
    }

    fn finish(&mut self, Finished { attempt, side, result, lease, .. }: Finished<u64>) {
        assert!(self.open.remove(&attempt), "a second final state");
        let done = match side {
            Side::Ctx => self.was_served(attempt),
            Side::Gen => {
                let served_by = |second| {
                    let flows = self.engines.iter().filter(|it| it.0.attempt == attempt);
                    let (own, other): (Vec<_>, Vec<_>) =
                        flows.partition(|it| is_last(it.0.link) == second);
                    !own.is_empty()
                        && own.iter().all(|it| it.1.is_whole() && it.1.vouched)
                        && other.iter().all(|it| it.1.started == 0)
                };
                served_by(false) || served_by(true)
            }
        };
        assert!(done || result.is_err(), "completed too soon");
        assert!(self.flows(attempt).all(|it| it.halted || it.is_whole()), "a flow is left open");
        if let Some(lease) = lease {
            self.release(attempt, lease);
        }
    }

    fn release(&mut self, attempt: Attempt, lease: u64) {
        assert_eq!(lease, attempt.0, "another request's lease");
        assert!(self.lent.remove(&lease), "a lease comes back twice");
        assert!(self.flows(attempt).all(Engine::is_quiet), "a copy still runs");
        assert!(!self.events.contains(&attempt), "a readiness event has not fired");
    }

    fn audit(&self) {
        let open = self.core.open_requests().filter_map(|request| request.lease);
        let mut held: Vec<_> = open.chain(self.core.quarantined()).collect();
        held.sort_unstable();
        assert!(held.into_iter().eq(&self.lent), "a lease is lost or in two places");
        assert!(self.core.open_requests().map(|it| it.attempt).eq(self.open.iter().copied()));
        // A rejection holds no blocks, and passes a full table.
        assert!(self.core.open_requests().filter(|it| it.lease.is_some()).count() <= MAX_REQUESTS);
        assert!(self.core.parked() <= MAX_PARKED * (LINKS + 1));
        let (made, granted) = self.core.holds();
        assert!(made == self.holds.len() && made.max(granted) <= MAX_HOLDS);
    }

    /// Peers leave and any teammate falls silent. Timers alone must then empty the table.
    fn come_to_rest(mut self) {
        self.links.into_iter().flatten().for_each(|link| self.cut(link));
        while let Some(&timer) = self.timers.first() {
            self.expire(timer);
        }
        // One round to hear that a request is overdue, and one to give up on the silent rank.
        for _ in 1..self.rank_id.size * 2 - 1 {
            let mut ballots = vec![Vec::new(); 2];
            ballots[self.rank_id.rank as usize] = self.core.ballot();
            self.step(Input::Tally(ballots));
        }
        assert_eq!((self.open.len(), self.holds.len()), (0, 0), "a request or a hold hangs");
        while let Some(&attempt) = self.events.first() {
            self.fire(attempt);
        }
        while let Some(&flow) = self.running().first() {
            self.end(flow, Err(error()));
        }
        while let Some(&timer) = self.timers.first() {
            self.expire(timer);
        }
        assert_eq!((self.core.rows(), self.lent.len()), (0, 0));
    }
}
