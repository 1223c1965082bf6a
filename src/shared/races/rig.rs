//! A real transceiver, hub and gates, with a stand-in for the driver's sockets and copies.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use loom::thread::JoinHandle;

use crate::proto::{Flow, Input, Link, Offer, Output, Part, RankId, Seal, ToCtx, ToGen};
use crate::shared::{DriverCommand, DriverEvent, InFlight, Shared, SharedState};
use crate::sync::DriverWaker;
use crate::{
    Cause, Config, Element, Failed, Geometry, Lease, Memory, Paging, Pool, ReceiveRequest,
    Received, Receiving, Shard, Ticket, Transceiver,
};

/// `LOOM_MAX_PREEMPTIONS` overrides it.
const PREEMPTIONS: usize = 3;

pub const ID: u64 = 7;
pub const LINK: Link = Link { id: 3, streamed: true };

/// Loom's default stack is too small for an unoptimised build.
pub fn spawn<T: Send + 'static>(run: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    loom::thread::Builder::new().stack_size(1 << 15).spawn(run).unwrap()
}

/// How a request ended.
pub type Outcome = Result<(), Cause>;

/// Frees the blocks, as a caller that reuses them would.
pub fn outcome(ended: Result<Received, Failed<Lease>>) -> Outcome {
    ended.map(drop).map_err(|failed| failed.error().cause())
}

pub struct Rig {
    pub transceiver: Transceiver,
    pub shared: Arc<Shared>,
    waker: Arc<DriverWaker>,
}

/// What differs from a lone rank that does not spin.
#[derive(Clone, Copy, Default)]
pub struct RigOptions {
    pub spin: Duration,
    pub teammates: u32,
}

/// Runs `race` in every interleaving, which must give exactly the `expected` results. Each must end
/// with no thread stuck, every block free and the table empty.
pub fn explore<T>(setting: RigOptions, expected: &[T], race: fn(&Arc<Rig>) -> T)
where
    T: Clone + Ord + Send + std::fmt::Debug + 'static,
{
    let layout = Geometry::mla(2, 1, Element::U8).layout(Shard::WHOLE, Paging::new(1, 1));
    let pool = Pool::new(layout.unwrap(), Memory::Host).unwrap();
    let config = Config { spin: setting.spin, ..Config::default() };
    let results = Arc::new(std::sync::Mutex::new(Vec::new()));
    let (mut model, shared) = (loom::model::Builder::new(), results.clone());
    model.preemption_bound.get_or_insert(PREEMPTIONS);
    model.check(move || {
        let (pool, config) = (pool.clone(), config.clone());
        let run = spawn(move || {
            let rank_id = RankId { instance: 0, rank: 0, size: 1 + setting.teammates };
            let waker = Arc::<DriverWaker>::default();
            let shared = Shared::new(rank_id, &config, waker.clone().into());
            let transceiver = Transceiver::around(shared.clone(), &pool, config, "ctx:1");
            let rig = Arc::new(Rig { transceiver, shared, waker });
            let result = race(&rig);
            assert_eq!(pool.usage().held, 0, "a block has leaked");
            rig.shared.read(|state| assert!(state.is_empty()));
            result
        });
        let result = run.join().unwrap();
        shared.lock().unwrap().push(result);
    });
    let results = results.lock().unwrap();
    println!("{} interleavings", results.len());
    assert_eq!(BTreeSet::from_iter(&*results), BTreeSet::from_iter(expected));
}

impl Rig {
    pub fn request(&self) -> ReceiveRequest {
        ReceiveRequest::new(Ticket::new("ctx:1", ID), self.transceiver.pool().allocate(1).unwrap())
    }

    /// A receive that has its seal, and whose one copy is running.
    pub fn copying(&self) -> (Receiving, Flow) {
        self.copying_for(self.request())
    }

    pub fn copying_for(&self, request: ReceiveRequest) -> (Receiving, Flow) {
        let receiving = self.transceiver.request_and_receive_async(request).unwrap();
        let attempt = self.shared.read(|state| state.core().attempt(crate::Side::Gen, ID)).unwrap();
        let offer = Offer::new(attempt, Part::ALL);
        let inputs = [
            Input::Located { attempt, team: vec![LINK].into() },
            Input::FromCtx(LINK, ToGen::Offer(offer)),
            Input::FromCtx(LINK, ToGen::Sealed { attempt, seal: Seal::default() }),
        ];
        self.shared.exchange(&mut inputs.map(DriverEvent::Input).into(), &mut Vec::new());
        (receiving, Flow::of_receive(attempt, LINK))
    }

    /// The report that a copy has ended. Its block must have been held until now.
    pub fn end_copy(&self, flow: Flow) -> Input {
        assert_eq!(self.transceiver.pool().usage().held, 1, "a block was freed under a copy");
        Input::Ended { flow, index: 0, result: Ok(0) }
    }

    /// Runs `act` on another thread.
    pub fn meanwhile<T: Send + 'static>(
        self: &Arc<Self>,
        act: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> JoinHandle<T> {
        let rig = self.clone();
        spawn(move || act(&rig))
    }

    /// Runs `body` beside a driver, then shuts down. A copy that is `running` ends at some moment.
    pub fn driven<T>(self: &Arc<Self>, running: Option<Flow>, body: impl FnOnce() -> T) -> T {
        let driver = self.meanwhile(move |rig| rig.drive(running));
        let result = body();
        self.shared.update(SharedState::shut_down);
        driver.join().unwrap();
        result
    }

    /// Calls the shared state as the driver's loop does. Every peer answers at once.
    fn drive(&self, running: Option<Flow>) {
        let mut exits = false;
        let mut events =
            Vec::from_iter(running.map(|flow| DriverEvent::Input(self.end_copy(flow))));
        loop {
            let busy = self.shared.may_have_work() || !events.is_empty();
            let mut commands = Vec::new();
            if busy {
                self.shared.exchange(&mut events, &mut commands);
            }
            for command in commands {
                match command {
                    DriverCommand::Core(output) => {
                        events.extend(self.answer(output).map(DriverEvent::Input))
                    }
                    command => exits |= matches!(command, DriverCommand::Exit),
                }
            }
            if exits && self.shared.read(|state| state.core().open_requests().len() == 0) {
                return;
            }
            if !busy && self.shared.try_sleep() {
                self.waker.sleep();
            }
        }
    }

    fn answer(&self, output: Output<InFlight>) -> Option<Input> {
        let from_ctx = |message| Some(Input::FromCtx(LINK, message));
        match output {
            Output::Locate { attempt, .. } => {
                Some(Input::Located { attempt, team: vec![LINK].into() })
            }
            Output::ToCtx(_, ToCtx::Ask(ask)) => {
                let attempt = ask.attempt;
                from_ctx(ToGen::Offer(Offer::new(attempt, Part::ALL)))
            }
            Output::Start(flow, _) => Some(self.end_copy(flow)),
            Output::ToCtx(_, ToCtx::Read { attempt, digest, .. }) => {
                from_ctx(ToGen::Sealed { attempt, seal: Seal { digest, ..Seal::default() } })
            }
            _ => None,
        }
    }
}
