//! The carrier of a link that has data sockets: further connections, each with a thread, which
//! carry a slice of every large chunk. Headers and small chunks stay on the link's socket (R51).

mod crew;
mod dial;
mod lobby;
mod terms;

use std::task::Waker;

use mio::net::TcpStream;

use self::crew::{Crew, Direction};
pub use self::dial::Destination;
use self::dial::Dial;
pub use self::lobby::{Lobby, Seats};
pub use self::terms::{DATA_CHUNK, SocketTerms};
use super::{Connection, SLICED_FROM, dropped};
use crate::Result;
use crate::backend::{Carrier, CarrierEvent, JobId, Label, Pieces};
use crate::socket::Socket;
use crate::wire::Frame;

type DataSocket = Socket<TcpStream>;

/// How far a link's data sockets have come.
enum Stage {
    /// Gen has seen no large chunk yet.
    Unneeded(Destination),
    Dialling(Dial),
    /// Ctx collects the sockets, and waits for gen's word.
    Awaited(Seats),
    Up(Crew),
    /// The link does without them.
    Forgone,
}

/// Other threads must wake both: the link to be visited, and the driver to take a turn.
#[derive(Clone)]
struct Wakers {
    link: Waker,
    driver: Waker,
}

impl Wakers {
    fn wake(&self) {
        self.link.wake_by_ref();
        self.driver.wake_by_ref();
    }
}

pub struct DataCarrier {
    connection: Connection,
    count: u32,
    stage: Stage,
    wakers: Wakers,
}

impl DataCarrier {
    pub fn for_gen(connection: Connection, destination: Destination, driver: Waker) -> Self {
        Self::new(connection, destination.count, Stage::Unneeded(destination), driver)
    }

    pub fn for_ctx(connection: Connection, seats: Seats, driver: Waker) -> Self {
        connection.0.borrow_mut().inbound.awaits_joined = true;
        Self::new(connection, seats.count(), Stage::Awaited(seats), driver)
    }

    fn new(connection: Connection, count: u32, stage: Stage, driver: Waker) -> Self {
        Self { connection, count, stage, wakers: Wakers { link: Waker::noop().clone(), driver } }
    }

    /// Takes the sockets a step towards being up. An error breaks the link.
    fn advance(&mut self, events: &[CarrierEvent]) -> Result<()> {
        let is_large =
            |it: &_| matches!(it, CarrierEvent::Arrived { bytes, .. } if *bytes >= SLICED_FROM);
        match &mut self.stage {
            Stage::Unneeded(destination) if events.iter().any(is_large) => {
                match Dial::start(destination.clone(), self.wakers.clone()) {
                    Ok(dial) => self.stage = Stage::Dialling(dial),
                    Err(error) => self.conclude(Err(error))?,
                }
            }
            Stage::Dialling(dial) => {
                if let Some(dialled) = dial.outcome() {
                    self.conclude(dialled)?;
                }
            }
            Stage::Awaited(seats) => {
                let state = &mut *self.connection.0.borrow_mut();
                match state.inbound.joined.take() {
                    Some(true) => {
                        let crew = Crew::new(seats.take()?, Direction::Send, self.wakers.clone());
                        (self.stage, state.outbound.slices) = (Stage::Up(crew), true);
                    }
                    Some(false) => self.stage = Stage::Forgone,
                    None => {}
                }
            }
            Stage::Unneeded(_) | Stage::Up(_) | Stage::Forgone => {}
        }
        Ok(())
    }

    /// Gen tells ctx how its dial has ended.
    fn conclude(&mut self, dialled: Result<Vec<DataSocket>>) -> Result<()> {
        let joined = dialled.is_ok();
        self.stage = match dialled {
            Ok(sockets) => {
                tracing::debug!(count = self.count, "data sockets up");
                Stage::Up(Crew::new(sockets, Direction::Receive, self.wakers.clone()))
            }
            Err(error) => {
                tracing::warn!(%error, "no data sockets: chunks stay on the link's socket");
                Stage::Forgone
            }
        };
        self.connection.0.borrow_mut().inbound.takes_slices = joined;
        self.connection.queue(&Frame::Joined(joined))
    }

    /// Starts the bodies of the chunks whose headers have gone, so both are in the same order.
    fn send_announced(&mut self) {
        let Stage::Up(crew) = &mut self.stage else { return };
        for (job, run) in self.connection.0.borrow_mut().outbound.announced.drain(..) {
            // SAFETY: `send`'s caller keeps the run readable until the job's event.
            unsafe { crew.start(job, run) };
        }
    }

    /// The size of the chunk that has arrived, if its body comes in slices. Frames then go on.
    fn take_sliced(&mut self) -> Option<(u64, &mut Crew)> {
        let Stage::Up(crew) = &mut self.stage else { return None };
        Some((self.connection.0.borrow_mut().inbound.take_sliced()?, crew))
    }
}

impl Carrier for DataCarrier {
    fn describe(&self) -> String {
        format!("the link's socket and {} data sockets", self.count)
    }

    /// A thread cannot be made to let go of a chunk, so it must never have a pool's memory.
    fn direct_from(&self) -> u64 {
        u64::MAX
    }

    fn detects_stalls(&self) -> bool {
        true
    }

    unsafe fn send(&mut self, job: JobId, label: Label, from: Pieces) {
        // SAFETY: the caller makes the same promise.
        unsafe { self.connection.send(job, label, from) };
    }

    unsafe fn accept(&mut self, job: JobId, label: Label, into: Pieces) {
        match (self.take_sliced(), &into.runs[..]) {
            // SAFETY: the caller makes the same promise.
            (None, _) => unsafe { self.connection.accept(job, label, into) },
            // SAFETY: the same.
            (Some((bytes, crew)), &[run]) if run.1 as u64 == bytes => unsafe {
                crew.start(job, run)
            },
            (Some((bytes, crew)), _) => {
                crew.skip(bytes);
                self.connection.0.borrow_mut().inbound.events.push(dropped(job));
            }
        }
    }

    fn discard(&mut self, label: Label) {
        match self.take_sliced() {
            Some((bytes, crew)) => crew.skip(bytes),
            None => self.connection.discard(label),
        }
    }

    fn let_go(&mut self, job: JobId) -> bool {
        self.send_announced();
        !matches!(&self.stage, Stage::Up(crew) if crew.has(job)) && self.connection.let_go(job)
    }

    fn sever(&mut self) {
        self.connection.sever();
        match &self.stage {
            Stage::Up(crew) => crew.sever(),
            _ => self.stage = Stage::Forgone,
        }
    }

    fn poll(&mut self, events: &mut Vec<CarrierEvent>) {
        self.connection.poll(events);
        if let Err(error) = self.advance(events) {
            self.stage = Stage::Forgone;
            events.push(CarrierEvent::Broken(error));
        }
        self.send_announced();
        if let Stage::Up(crew) = &self.stage {
            crew.poll(events);
        }
    }

    fn wake_with(&mut self, link: Waker) {
        self.wakers.link = link;
    }
}
