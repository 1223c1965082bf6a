//! Any sequence of frames, ballots, completions, timers and calls, into a live core.
//!
//! The driver here keeps the back ends' contract. Peers and teammates keep to nothing.
#![no_main]

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kvferry::internals::proto::{
    Attempt, Core, CoreConfig, Effect, Finished, Flow, Input, Link, Output, Part, RankId,
    Submission, Timer, ToCtx, ToGen, Want,
};
use kvferry::{Cause, Error, Side};
use kvferry_fuzz::Dice;

const MAX_REQUESTS: usize = 4;
const MAX_PARKED: usize = 2;

/// Links that are up at once, on each side.
const LINKS: usize = 3;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut dice = Dice::new(bytes);
    let size = dice.within(1..=2);
    let mut rank = Rank::new(RankId { instance: 0, rank: dice.within(0..=size - 1), size });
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
    label: Option<Attempt>,
}

struct Rank {
    rank_id: RankId,
    /// A lease is the number of the attempt that it was given to.
    core: Core<u64>,
    attempts: u64,
    lent: BTreeSet<u64>,
    open: BTreeSet<Attempt>,
    engines: BTreeMap<Flow, Engine>,
    timers: BTreeSet<Timer>,
    /// By side.
    links: [[Link; LINKS]; 2],
}

fn error() -> Error {
    Error::new(Cause::Backend, "injected")
}

impl Rank {
    fn new(rank_id: RankId) -> Self {
        let setup =
            CoreConfig { rank_id, max_requests: MAX_REQUESTS, max_parked: MAX_PARKED, history: 2 };
        let link = |id| Link { id: id as u64, streamed: id % 2 == 0 };
        let links = [0, LINKS].map(|first| std::array::from_fn(|it| link(first + it)));
        let (lent, open, engines, timers) = Default::default();
        Self { rank_id, core: Core::new(setup), attempts: 0, lent, open, engines, timers, links }
    }

    fn act(&mut self, dice: &mut Dice) {
        let [to_gen, to_ctx] = self.links;
        let input = match dice.within(0..=15) {
            0 => return self.submit(dice),
            1 => Input::Ready { attempt: dice.attempt(), part: dice.part(), aux: dice.aux() },
            2 => Input::Writable(dice.attempt()),
            3 => {
                let links = to_ctx[..dice.within(0..=LINKS as u32) as usize].to_vec();
                Input::Located { attempt: dice.attempt(), team: links.into() }
            }
            4 | 5 => Input::FromGen(dice.pick(&to_gen), dice.for_ctx()),
            6 | 7 => Input::FromCtx(dice.pick(&to_ctx), dice.for_gen()),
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
            _ if dice.rarely() => Input::Stop(error()),
            _ if dice.any() => Input::Reject(dice.id()),
            _ => Input::Decline(dice.ticket()),
        };
        self.step(input);
    }

    fn submit(&mut self, dice: &mut Dice) {
        let tables = Arc::new(vec![vec![Some(0)]]);
        let submission = if dice.any() {
            let want = Arc::new(Want { tokens: 1, ranges: Vec::new() });
            Submission::Receive { ticket: dice.ticket(), want, tables }
        } else {
            Submission::Send { id: dice.id(), tokens: 1, tables }
        };
        let (before, lease, mut outputs) = (self.core.clone(), self.attempts + 1, Vec::new());
        match self.core.submit(submission, lease, &mut outputs) {
            Ok(attempt) => assert!(attempt.0 == lease && self.lent.insert(lease)),
            Err((_, back)) => assert!(back == lease && self.core == before && outputs.is_empty()),
        }
        self.carry_out(outputs);
    }

    fn running(&self) -> Vec<Flow> {
        self.engines.iter().filter(|(_, it)| it.ended < it.started).map(|(&flow, _)| flow).collect()
    }

    fn end(&mut self, flow: Flow, result: Result<u64, Error>) {
        let engine = self.engines.get_mut(&flow).unwrap();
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
        let vouched = match input {
            Input::FromCtx(link, ToGen::Sealed { attempt, .. }) => Some((link, attempt, None)),
            Input::FromGen(link, ToCtx::Read { id, attempt, .. }) => {
                Some((link, attempt, self.core.attempt(Side::Ctx, id)))
            }
            _ => None,
        };
        let (before, mut outputs) = (self.core.clone(), Vec::new());
        let effect = self.core.step(input, &mut outputs);
        match (effect, &outputs[..], vouched) {
            (Effect::Applied, _, None) => {}
            (Effect::Applied, _, Some((link, label, send))) => {
                let engine = self.engines.get_mut(&Flow { attempt: send.unwrap_or(label), link });
                engine.filter(|it| it.label == Some(label)).expect("it names a flow").vouched =
                    true;
            }
            (Effect::Stale, [], _) | (Effect::Violation, [Output::Sever(..)], _) => {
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
                Output::Open(flow, job) => {
                    let engine = Engine { label: Some(job.label), ..Engine::default() };
                    assert!(self.engines.insert(flow, engine).is_none(), "a flow opens twice");
                }
                Output::Start { flow, part, .. } => {
                    let engine = self.engines.get_mut(&flow).expect("the flow is open");
                    assert!(!engine.halted && !engine.last_started);
                    assert!(self.lent.contains(&flow.attempt.0), "a copy starts on free blocks");
                    (engine.started, engine.last_started) = (engine.started + 1, part == Part::ALL);
                }
                Output::Halt(flow) => self.engines.get_mut(&flow).unwrap().halted = true,
                Output::Arm(timer) => {
                    if let Timer::Deadline(attempt) = timer {
                        self.attempts += 1;
                        assert!(attempt.0 == self.attempts && self.open.insert(attempt));
                    }
                    self.timers.insert(timer);
                }
                Output::Disarm(timer) => drop(self.timers.remove(&timer)),
                Output::Finished(finished) => self.finish(finished),
                Output::Release(lease) => self.release(lease),
                Output::Sever(link, _) => drop(severed.insert(link)),
                Output::Locate { .. }
                | Output::Decline { .. }
                | Output::ToCtx(..)
                | Output::ToGen(..) => {}
            }
        }
        self.audit();
        severed.into_iter().for_each(|link| self.cut(link));
    }

    fn flows(&self, attempt: Attempt) -> impl Iterator<Item = &Engine> {
        self.engines.iter().filter(move |(flow, _)| flow.attempt == attempt).map(|it| it.1)
    }

    fn finish(&mut self, Finished { attempt, result, lease, .. }: Finished<u64>) {
        assert!(self.open.remove(&attempt), "a second final state");
        let whole = |it: &Engine| it.last_started && it.ended == it.started && !it.failed;
        if result.is_ok() {
            assert!(self.flows(attempt).count() > 0);
            assert!(self.flows(attempt).all(|it| whole(it) && it.vouched), "completed too soon");
        }
        assert!(self.flows(attempt).all(|it| it.halted || whole(it)), "a flow is left open");
        if let Some(lease) = lease {
            assert_eq!(lease, attempt.0, "another request's lease");
            self.release(lease);
        }
    }

    fn release(&mut self, lease: u64) {
        assert!(self.lent.remove(&lease), "a lease comes back twice");
        assert!(self.flows(Attempt(lease)).all(|it| it.ended == it.started), "still in use");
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
        assert_eq!(self.open.len(), 0, "a request hangs");
        while let Some(&flow) = self.running().first() {
            self.end(flow, Err(error()));
        }
        while let Some(&timer) = self.timers.first() {
            self.expire(timer);
        }
        assert_eq!((self.core.rows(), self.lent.len()), (0, 0));
    }
}
