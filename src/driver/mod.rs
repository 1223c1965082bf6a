//! A transceiver's main thread. It carries out the core's outputs and reports what happens.
//!
//! Each turn does a bounded amount of work for every active link, so a large transfer delays neither a
//! small one nor a heartbeat.

mod alarms;
mod backends;
mod launch;
mod links;
mod mover;

use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};

use self::alarms::{Alarm, Alarms};
pub use self::backends::probe;
pub use self::launch::Launch;
use self::links::Links;
use crate::error::{ensure, error};
use crate::proto::{Input, Output, Timer};
use crate::shared::{DriverCommand, DriverEvent, InFlight, Shared};
use crate::wire::Frame;
use crate::{Pool, Result};

/// Links' sockets take the tokens from here up, and are known by them.
const FIRST_LINK: u64 = 3;
const WAKER: Token = Token(0);
const LISTENER: Token = Token(1);
const UCX: Token = Token(2);

/// How far shutdown has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Running,
    /// Waits for failed requests' operations.
    Draining,
    /// Waits for peers to close their ends, until the instant.
    Closing(Instant),
}

/// What a turn did.
struct Activity {
    busy: bool,
    /// It did something for a request. A heartbeat alone is not worth spinning after.
    worked: bool,
}

struct Driver {
    shared: Arc<Shared>,
    pool: Pool,
    poll: Poll,
    links: Links,
    alarms: Alarms,
    /// Empty between calls.
    commands: Vec<DriverCommand>,
    life: Life,
    spin: Duration,
    drain_timeout: Duration,
}

impl Driver {
    fn run(&mut self) -> Result<()> {
        let mut events = Events::with_capacity(256);
        let mut worked_at = Instant::now();
        loop {
            let Activity { busy, worked } = self.turn();
            let now = Instant::now();
            if worked {
                worked_at = now;
            }
            if self.has_ended(now) {
                return Ok(());
            }
            let timeout = if busy {
                Some(Duration::ZERO)
            } else if now < worked_at + self.spin {
                std::thread::yield_now();
                Some(Duration::ZERO)
            } else if self.links.arm() && self.shared.try_sleep() {
                self.next_alarm().map(|at| at.saturating_duration_since(now))
            } else {
                self.sync();
                Some(Duration::ZERO)
            };
            match self.poll.poll(&mut events, timeout) {
                Err(why) if why.kind() == std::io::ErrorKind::Interrupted => continue,
                polled => polled.map_err(|why| error!(Backend, "cannot poll: {why}"))?,
            }
            events.iter().for_each(|event| self.links.notice(event));
        }
    }

    /// Frames go out between the steps, because the peer's work can overlap ours.
    fn turn(&mut self) -> Activity {
        let mut talked = self.links.read();
        let mut worked = self.sync();
        talked |= self.links.write_early();
        worked |= self.links.pump();
        // After reading, so that a pause of this process is not taken for a peer's silence.
        self.ring_alarms();
        worked |= self.sync();
        talked |= self.links.write();
        worked |= self.sync();
        self.links.reap();
        Activity { busy: talked || worked, worked }
    }

    /// Trades reports for work until the core has heard everything.
    fn sync(&mut self) -> bool {
        let busy = self.shared.may_have_work() || !self.links.reports.is_empty();
        let (mut again, mut commands) = (busy, std::mem::take(&mut self.commands));
        while again {
            self.shared.exchange(&mut self.links.reports, &mut commands);
            commands.drain(..).for_each(|work| self.execute(work));
            again = !self.links.reports.is_empty();
        }
        self.commands = commands;
        busy
    }

    fn execute(&mut self, work: DriverCommand) {
        match work {
            DriverCommand::Core(output) => self.carry_out(output),
            DriverCommand::Arm(timer, at) => {
                self.alarms.set(Alarm::Core(timer), at);
                if let Timer::Drain(attempt) = timer {
                    self.alarms.set(Alarm::Stuck(attempt), at - self.drain_timeout / 2);
                }
            }
            DriverCommand::OpenUntil(flow, spec, deadline) => {
                self.links.open_flow(flow, spec, deadline);
            }
            DriverCommand::Ended { attempt, failed } => self.links.ended(attempt, failed),
            #[cfg(feature = "bindings")]
            DriverCommand::Expect(address) => self.links.ping(&address),
            DriverCommand::Exit => self.life = Life::Draining,
            #[cfg(feature = "internals")]
            DriverCommand::Ring(timer) => self.alarms.hasten(Alarm::Core(timer)),
        }
    }

    fn carry_out(&mut self, output: Output<InFlight>) {
        match output {
            Output::Locate { attempt, address } => self.links.locate(attempt, address),
            Output::Decline { address, decline } => self.links.decline(decline, address),
            Output::ToCtx(link, message) => self.links.send(link.id, &Frame::ToCtx(message)),
            Output::ToGen(link, message) => self.links.send(link.id, &Frame::ToGen(message)),
            Output::Open(flow, spec) => {
                let deadline = self.alarms.get(Alarm::Core(Timer::Deadline(flow.attempt)));
                self.links.open_flow(flow, spec, deadline);
            }
            Output::Start(flow, operation) => self.links.mover.start(flow, operation),
            Output::Halt(flow) => self.links.mover.halt(flow),
            Output::Sever(link, error) => self.links.close(link.id, error),
            Output::Disarm(timer) => {
                self.alarms.clear(Alarm::Core(timer));
                if let Timer::Drain(attempt) = timer {
                    self.alarms.clear(Alarm::Stuck(attempt));
                }
            }
            Output::Arm(_)
            | Output::Finished(_)
            | Output::Release(..)
            | Output::HoldEnded(..)
            | Output::Warn(..)
            | Output::Forgotten(_) => {
                unreachable!("the shared state carries these out itself")
            }
        }
    }

    fn ring_alarms(&mut self) {
        let now = Instant::now();
        while let Some(alarm) = self.alarms.pop_due(now) {
            match alarm {
                Alarm::Core(timer) => {
                    self.links.reports.push(DriverEvent::Input(Input::Expired(timer)))
                }
                // Only closing its link can end a chunk that the peer sits on.
                Alarm::Stuck(attempt) => {
                    for link in self.links.mover.stuck_links(attempt) {
                        self.links
                            .close(link, error!(PeerLost, "the peer left a chunk unfinished"));
                    }
                }
            }
        }
        self.links.tick(now);
    }

    fn next_alarm(&self) -> Option<Instant> {
        let closing = if let Life::Closing(until) = self.life { Some(until) } else { None };
        [self.alarms.next(), self.links.next_tick(), closing].into_iter().flatten().min()
    }

    fn has_ended(&mut self, now: Instant) -> bool {
        if self.life == Life::Draining
            && self.shared.read(|state| state.core().open_requests().len() == 0)
        {
            self.life = Life::Closing(now + self.drain_timeout);
            self.links.shut_down();
            while self.turn().busy {}
        }
        matches!(self.life, Life::Closing(until) if until <= now || self.links.is_empty())
    }

    /// Frees what nothing can touch any more, and leaks the rest.
    fn dismantle(self) -> Result<()> {
        let (copying, mapped) = (!self.links.mover.is_idle(), self.links.pool_is_mapped());
        if copying || mapped {
            std::mem::forget(self.pool);
        }
        if copying {
            self.links.abandon();
        }
        ensure!(!copying, Backend, "a copy could not be shown to have stopped");
        ensure!(!mapped, PeerLost, "a peer has not unmapped the pool");
        Ok(())
    }
}
