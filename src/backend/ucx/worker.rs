//! Lets the driver and the set-up thread take turns at a worker, so that the driver never waits.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::Duration;

use super::connect_info::UcxConnectInfo;
use super::context::UcpContext;
use super::end::WorkerOrder;
use super::engine::Engine;
use super::lanes::Lanes;
use super::mailbox::Mailbox;
use super::scheduler::Scheduler;
use crate::backend::lock;
use crate::error::{ensure, error};
use crate::{Result, Side, wire};

/// How long set-up stands back for a driver that has found the worker taken.
const COURTESY: (Duration, u32) = (Duration::from_micros(200), 100);

pub struct Worker {
    pub id: u64,
    pub is_shared: bool,
    pub address: Vec<u8>,
    /// Whether it is on the scheduler's list.
    pub is_awake: AtomicBool,
    scheduler: Arc<Scheduler>,
    /// Gone once it is retired.
    engine: Mutex<Option<Engine>>,
    /// Those given while set-up had the engine.
    orders: Mutex<VecDeque<(Arc<Mailbox>, WorkerOrder)>>,
    driver_waits: AtomicBool,
}

impl Worker {
    pub fn open(
        context: Arc<UcpContext>,
        scheduler: &Arc<Scheduler>,
        is_shared: bool,
    ) -> Result<Arc<Self>> {
        let (id, engine) = (wire::random_id()?, Engine::open(context, is_shared)?);
        let address = engine.address()?;
        scheduler.watch(id, &engine)?;
        let worker = Arc::new(Self {
            id,
            is_shared,
            address,
            is_awake: AtomicBool::new(false),
            scheduler: scheduler.clone(),
            engine: Mutex::new(Some(engine)),
            orders: Mutex::default(),
            driver_waits: AtomicBool::new(false),
        });
        scheduler.add(worker.clone());
        Ok(worker)
    }

    /// Makes a link's endpoint, and returns its lanes and its number. It may block.
    pub fn connect(
        self: &Arc<Self>,
        peer: &UcxConnectInfo,
        side: Side,
        mailbox: &Arc<Mailbox>,
    ) -> Result<(Lanes, u64)> {
        let waits = (0..COURTESY.1).take_while(|_| self.driver_waits.load(Ordering::Relaxed));
        waits.for_each(|_| std::thread::sleep(COURTESY.0));
        let connect = || {
            let mut engine = lock(&self.engine);
            let engine = engine.as_mut().ok_or_else(|| error!(ShutDown, "UCX has stopped"))?;
            ensure!(!engine.has(mailbox.token), Protocol, "the peer chose another link's token");
            let mut number = 0;
            if let Some(traits) = peer.traits.as_ref().filter(|_| self.is_shared)
                && let Some(id) = traits.shared_worker
            {
                let wanted = (side == Side::Gen).then_some(traits.ordinal);
                number = engine.number(id, &peer.address, wanted)?;
            }
            Ok((engine.connect(&peer.address, mailbox)?, number))
        };
        let connected = connect();
        self.give_back();
        connected
    }

    /// For a thread that has had the engine, and may not be the driver.
    pub fn give_back(self: &Arc<Self>) {
        self.scheduler.rouse(self);
        self.scheduler.wake_driver();
    }

    /// # Safety
    /// The order's pieces must stay until its job is reported.
    pub unsafe fn submit(self: &Arc<Self>, mailbox: &Arc<Mailbox>, order: WorkerOrder) {
        lock(&self.orders).push_back((mailbox.clone(), order));
        self.scheduler.rouse(self);
        // A request that ended at once wakes nobody.
        self.with(Engine::settle);
    }

    /// Carries out the waiting orders and then runs `act`, unless the engine is taken or gone.
    /// Whoever has it calls [`give_back`](Self::give_back) afterwards.
    pub fn with<T>(&self, act: impl FnOnce(&mut Engine) -> T) -> Option<T> {
        let mut engine = match self.engine.try_lock() {
            Ok(engine) => engine,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => {
                self.driver_waits.store(true, Ordering::Relaxed);
                return None;
            }
        };
        self.driver_waits.store(false, Ordering::Relaxed);
        let next = || lock(&self.orders).pop_front();
        while let Some((mailbox, order)) = next() {
            match &mut *engine {
                // SAFETY: whoever submitted it has promised that.
                Some(engine) => unsafe { engine.obey(&mailbox, order) },
                None => order.refuse(&mailbox),
            }
        }
        let result = act(engine.as_mut()?);
        if engine.as_ref().is_some_and(Engine::is_spent) {
            self.hand_over(engine);
        }
        Some(result)
    }

    /// Ends the worker, on another thread. It waits for a connect that is under way.
    pub fn retire(&self) {
        self.hand_over(lock(&self.engine));
    }

    fn hand_over(&self, mut engine: MutexGuard<Option<Engine>>) {
        if let Some(engine) = engine.take() {
            self.scheduler.dispose(self.id, engine);
        }
    }
}
