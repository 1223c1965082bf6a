//! The real rank, and what the model says it has to do.

mod follow;
mod schedule;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use kvferry::internals::backend::Label;
use kvferry::internals::proto::{Attempt, Decline, Finished, Flow, Input};
use kvferry::internals::shared::Shared;
use kvferry::internals::wire::Frame;
use kvferry::{Backend, Cause, Config, Error, Memory, Pool, Side, Transceiver};
use kvferry_models::{Lease, Scenario};

use crate::cache::{self, Contents};
use crate::caller::Caller;
use crate::copier::{Place, Scripted};
use crate::peers::{self, Peers};
use crate::{eventually, likeness};

/// Hard cases that the runs of each side must reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Seen {
    Completed,
    CopyFailed,
    CopyAfterHalt,
    Quarantined,
    LeftQuarantine,
    Abandoned,
    LinkDown,
    Expired,
    Tallied,
    Stopped,
}

impl Seen {
    pub const ALL: [Self; 10] = [
        Self::Completed,
        Self::CopyFailed,
        Self::CopyAfterHalt,
        Self::Quarantined,
        Self::LeftQuarantine,
        Self::Abandoned,
        Self::LinkDown,
        Self::Expired,
        Self::Tallied,
        Self::Stopped,
    ];
}

/// One of the subject's flows.
struct Engine {
    place: Place,
    label: Attempt,
    /// The layers below this belong to operations that have started.
    mark: u8,
    /// The layers of each operation that has not ended.
    running: VecDeque<Range<u8>>,
    ended: u64,
    /// The oldest of them is with the copier.
    copying: bool,
    /// The driver fails every operation from here on.
    failed: bool,
    halted: bool,
}

/// What the product owes since it last caught up with the model.
#[derive(Default)]
struct Owed {
    inputs: Vec<Input>,
    frames: Vec<(u8, Frame, Vec<u8>)>,
    endings: Vec<Finished<Lease>>,
    holds: Vec<(Attempt, Option<Error>)>,
    locating: Option<Attempt>,
    /// Those that the model has yet to send. Over links that are up, the driver has sent them.
    declines: VecDeque<Option<Decline>>,
}

pub struct Subject {
    scenario: Scenario,
    rank: u8,
    side: Side,
    shared: Arc<Shared>,
    peers: Peers,
    copier: Scripted,
    caller: Caller,
    contents: Contents,
    engines: BTreeMap<Flow, Engine>,
    owed: Owed,
    /// Blocks that the product must hold.
    lent: BTreeSet<Lease>,
    /// Those that left quarantine before their request ended. The product keeps them for its handle.
    kept: BTreeMap<Attempt, Lease>,
    dead: BTreeSet<u8>,
    seen: BTreeSet<Seen>,
}

impl Subject {
    pub fn new(scenario: Scenario, rank: u8) -> Self {
        let layout = Arc::unwrap_or_clone(cache::layout(&scenario, rank));
        let (pool, side) = (Pool::new(layout, Memory::Host).unwrap(), scenario.side(rank));
        let (mut config, never) = (Config::default(), Duration::from_secs(86_400));
        (config.kv_transfer_timeout, config.drain_timeout, config.peer_timeout) =
            (never, never, never);
        config.backends = vec![Backend::Shm, Backend::Tcp];
        config.max_requests = usize::from(scenario.blocks) + 1;
        (config.max_unclaimed_asks, config.max_holds) = (scenario.capacity, scenario.capacity);
        (config.max_hold_time, config.independent_ranks) =
            (never, scenario.independent.contains(&side));
        let (copier, rank_id) = (Scripted::new(&pool, side), peers::rank_id(&scenario, rank));
        let (transceiver, shared) =
            Transceiver::scripted(&pool, config, rank_id, Box::new(copier.clone())).unwrap();
        shared.update(|state| state.journal = Some(Vec::new()));
        let (peers, caller) =
            (Peers::new(scenario, rank, shared.clone()), Caller::new(transceiver));
        let (engines, owed, lent, kept, dead, seen) = Default::default();
        let contents = Contents::new(scenario);
        Self {
            scenario,
            rank,
            side,
            shared,
            peers,
            copier,
            caller,
            contents,
            engines,
            owed,
            lent,
            kept,
            dead,
            seen,
        }
    }

    fn take_journal(&self) -> Vec<Input> {
        let mut journal = self.shared.update(|state| state.journal.replace(Vec::new())).unwrap();
        let retired = |input: &Input| matches!(input, Input::LinkDown(_, why) if why.cause() == Cause::ShutDown);
        journal.retain(|input| !(self.retires_links() && retired(input)));
        journal
    }

    /// Waits until the product has done what it owes, and requires that it has done no more.
    pub fn catch_up(&mut self) {
        let Owed { mut inputs, frames, endings, holds, .. } = std::mem::take(&mut self.owed);
        inputs =
            inputs.into_iter().map(|it| likeness::input(it, |it| self.peers.rename(it))).collect();
        let what = format!("the core to hear {inputs:?}");
        eventually(&what, || {
            // Flows that fail together end in no set order.
            for heard in self.take_journal().into_iter().map(|it| likeness::input(it, |it| it)) {
                let owed = inputs.iter().position(|owed| *owed == heard);
                inputs.remove(owed.unwrap_or_else(|| panic!("{heard:?} is none of {inputs:?}")));
            }
            inputs.is_empty().then_some(())
        });
        for (link, frame, payload) in frames {
            self.peers.sockets.get_mut(&link).unwrap().expect(frame, &payload);
        }
        endings.iter().for_each(|ending| self.conclude(ending));
        for (hold, error) in holds {
            self.caller.assert_hold_ended(hold, error.as_ref());
        }
        self.await_copies();
        self.caller.assert_in_progress();
        assert_eq!(self.caller.transceiver.pool().usage().held, self.lent.len() as u64);
    }

    fn conclude(&mut self, ending: &Finished<Lease>) {
        let layers = self.caller.conclude(ending);
        // Only a cancel turns an unfinished stream into a handle.
        assert!(self.take_journal().iter().all(|input| matches!(input, Input::Fail { .. })));
        let mut links: Vec<u8> = self
            .engines
            .keys()
            .filter(|it| it.attempt == ending.attempt)
            .map(|it| it.link.id as u8)
            .collect();
        links.sort_by_key(|&link| self.scenario.ends(link));
        for (layer, landed) in (0..).zip(layers.unwrap_or_default()) {
            let rows = |&link| self.contents.rows(link, ending.attempt, layer..layer + 1);
            assert_eq!(landed, links.iter().flat_map(rows).collect::<Vec<_>>());
        }
    }

    /// Each live flow's oldest operation reaches the copier, and nothing else does.
    fn await_copies(&mut self) {
        for (flow, engine) in self.engines.iter_mut().filter(|(_, engine)| !engine.copying) {
            let Some(layers) = engine.running.front() else { continue };
            // A chunk that came sooner would hold back the frames behind it.
            if self.side == Side::Gen && flow.link.streamed {
                let (link, label) = (flow.link.id as u8, engine.label);
                let rows = self.contents.rows(link, label, layers.clone());
                self.peers.sockets.get_mut(&link).unwrap().send(&engine.chunk(&rows), &rows);
            }
            eventually("a copy to start", || self.copier.holds(engine.place).then_some(()));
            engine.copying = true;
        }
        assert_eq!(self.copier.held(), self.engines.values().filter(|it| it.copying).count());
    }

    pub fn assert_silent(&mut self) {
        self.peers.sockets.values_mut().for_each(peers::Socket::assert_silent);
        assert_eq!(self.take_journal(), []);
    }

    /// Even copies that never ended in the run now do, and then every block is free.
    pub fn shut_down(mut self) -> BTreeSet<Seen> {
        let (pool, seen) = (self.caller.transceiver.pool().clone(), std::mem::take(&mut self.seen));
        drop(self);
        assert_eq!(pool.usage().held, 0);
        seen
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        self.peers.leave();
        self.copier.close();
        self.shared.wake_driver();
        self.caller.abandon_all();
        // A faulty driver may never end, so it is waited for on another thread.
        let transceiver = self.caller.transceiver.clone();
        let ending = std::thread::spawn(move || transceiver.shutdown());
        if !std::thread::panicking() {
            eventually("the shutdown", || ending.is_finished().then_some(()));
            ending.join().unwrap().unwrap();
        }
    }
}

impl Engine {
    /// The header of the oldest operation's chunk.
    fn chunk(&self, rows: &[u8]) -> Frame {
        let label = Label { attempt: self.label, index: self.ended };
        Frame::Chunk { label, bytes: rows.len() as u64 }
    }
}
