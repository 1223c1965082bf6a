//! The threads that move slices over a link's data sockets. Each socket has one while it has work.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use mio::net::TcpStream;
use rustix::net::sockopt::{self, Timeout};

use super::{DataSocket, Wakers};
use crate::Error;
use crate::backend::{CarrierEvent, JobId, lock};
use crate::error::error;

/// How long a thread waits for another slice before it ends.
const LINGER: Duration = Duration::from_millis(200);

/// How long a broken socket waits for the peer's last words on the link, which name the cause.
const GRACE: Duration = Duration::from_millis(250);

/// Data sockets have no heartbeats, so the kernel keeps firewalls from forgetting idle ones.
const KEEPALIVE: Duration = Duration::from_secs(30);

/// Makes a socket block, each time for no longer than `timeout`.
pub(super) fn prepare(socket: &TcpStream, timeout: Option<Duration>) -> io::Result<()> {
    socket.set_nodelay(true)?;
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, KEEPALIVE)?;
    sockopt::set_socket_timeout(socket, Timeout::Recv, timeout)?;
    sockopt::set_socket_timeout(socket, Timeout::Send, timeout)?;
    Ok(rustix::io::ioctl_fionbio(socket, false)?)
}

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Send,
    Receive,
}

/// The bytes of a chunk that one of `count` sockets carries.
fn slice(bytes: u64, index: usize, count: usize) -> Range<u64> {
    let edge = |index: usize| (u128::from(bytes) * index as u128 / count as u128) as u64;
    edge(index)..edge(index + 1)
}

enum Slice {
    Move { job: JobId, address: u64, bytes: usize },
    Skip(u64),
}

#[derive(Default)]
struct Queue {
    slices: VecDeque<Slice>,
    has_thread: bool,
}

#[derive(Default)]
struct State {
    /// By socket.
    queues: Vec<Queue>,
    /// How many slices each job has left.
    jobs: HashMap<JobId, usize>,
    /// Why the sockets were shut down. Every job that ends from then on has failed.
    failure: Option<Error>,
    events: Vec<CarrierEvent>,
}

impl State {
    fn slice_ended(&mut self, slice: &Slice) {
        let Slice::Move { job, .. } = *slice else { return };
        if *self.jobs.entry(job).and_modify(|left| *left -= 1).or_default() == 0 {
            self.jobs.remove(&job);
            let result = self.failure.clone().map_or(Ok(()), Err);
            self.events.push(CarrierEvent::Ended { job, result });
        }
    }
}

struct Shared {
    sockets: Vec<DataSocket>,
    direction: Direction,
    state: Mutex<State>,
    work: Condvar,
    wakers: Wakers,
}

impl Shared {
    /// Ends the slices that wait, and makes those that are under way return.
    fn stop(&self, state: &mut State, error: Error) {
        state.failure.get_or_insert(error);
        self.sockets.iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
        let waiting: Vec<_> = state.queues.iter_mut().flat_map(|it| it.slices.drain(..)).collect();
        waiting.iter().for_each(|slice| state.slice_ended(slice));
        self.work.notify_all();
    }

    fn fail(&self, state: &mut State, error: Error) {
        if state.failure.is_none() {
            state.events.push(CarrierEvent::Broken(error.clone()));
        }
        self.stop(state, error);
    }

    /// One socket's thread.
    fn serve(&self, index: usize) {
        loop {
            let idle = |it: &mut State| it.queues[index].slices.is_empty() && it.failure.is_none();
            let waited = self.work.wait_timeout_while(lock(&self.state), LINGER, idle);
            let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
            let queue = &mut state.queues[index];
            let Some(slice) = queue.slices.pop_front() else { return queue.has_thread = false };
            drop(state);
            let carried = self.carry(&self.sockets[index], &slice);
            let mut state = lock(&self.state);
            if let Err(why) = carried {
                let waited = self.work.wait_timeout_while(state, GRACE, |it| it.failure.is_none());
                (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
                self.fail(&mut state, lost(why));
            }
            state.slice_ended(&slice);
            let has_news = !state.events.is_empty();
            drop(state);
            if has_news {
                self.wakers.wake();
            }
        }
    }

    fn carry(&self, mut socket: &TcpStream, slice: &Slice) -> io::Result<()> {
        match (slice, self.direction) {
            (&Slice::Move { address, bytes, .. }, Direction::Send) => {
                // SAFETY: `start`'s caller keeps the run readable until the job has ended.
                socket.write_all(unsafe { std::slice::from_raw_parts(address as _, bytes) })
            }
            (&Slice::Move { address, bytes, .. }, Direction::Receive) => {
                // SAFETY: `start`'s caller keeps the run for this job, whose slices are disjoint.
                socket.read_exact(unsafe { std::slice::from_raw_parts_mut(address as _, bytes) })
            }
            (&Slice::Skip(bytes), _) => {
                let mut rest = io::BufReader::with_capacity(256 << 10, socket.take(bytes));
                let whole = io::copy(&mut rest, &mut io::sink())? == bytes;
                whole.then_some(()).ok_or(ErrorKind::UnexpectedEof.into())
            }
        }
    }
}

fn lost(why: io::Error) -> Error {
    match why.kind() {
        // Ctx sends a chunk's slices with its header, so they are overdue (R51).
        ErrorKind::WouldBlock => error!(PeerLost, "a data socket was silent for a peer timeout"),
        ErrorKind::UnexpectedEof => error!(PeerLost, "the peer closed a data socket"),
        _ => error!(PeerLost, "a data socket broke: {why}"),
    }
}

/// Dropping it closes the sockets and joins the threads.
pub(super) struct Crew {
    shared: Arc<Shared>,
    /// The last thread of each socket.
    threads: Vec<Option<JoinHandle<()>>>,
}

impl Crew {
    pub fn new(sockets: Vec<DataSocket>, direction: Direction, wakers: Wakers) -> Self {
        let threads = sockets.iter().map(|_| None).collect();
        let queues = sockets.iter().map(|_| Queue::default()).collect();
        let state = Mutex::new(State { queues, ..State::default() });
        let shared = Shared { sockets, direction, state, work: Condvar::new(), wakers };
        Self { shared: Arc::new(shared), threads }
    }

    /// Sends or receives the next chunk. The job ends once every thread has left the run.
    ///
    /// # Safety
    /// The run must be as the pieces of [`Carrier::send`](crate::backend::Carrier::send) or
    /// [`Carrier::accept`](crate::backend::Carrier::accept), whichever is this crew's direction.
    pub unsafe fn start(&mut self, job: JobId, (address, bytes): (u64, usize)) {
        let count = self.threads.len();
        self.assign(|state| {
            state.jobs.insert(job, count);
            for (index, queue) in state.queues.iter_mut().enumerate() {
                let Range { start, end } = slice(bytes as u64, index, count);
                let (address, bytes) = (address + start, (end - start) as usize);
                queue.slices.push_back(Slice::Move { job, address, bytes });
            }
        });
    }

    /// Reads the next chunk and drops it.
    pub fn skip(&mut self, bytes: u64) {
        let count = self.threads.len();
        self.assign(|state| {
            for (index, queue) in state.queues.iter_mut().enumerate() {
                let Range { start, end } = slice(bytes, index, count);
                // No window limits skips, so they are merged to keep the queue short.
                match queue.slices.back_mut() {
                    Some(Slice::Skip(earlier)) => *earlier = earlier.saturating_add(end - start),
                    _ => queue.slices.push_back(Slice::Skip(end - start)),
                }
            }
        });
    }

    /// Has `add` queue slices, and sees to it that each is taken up or ended.
    fn assign(&mut self, add: impl FnOnce(&mut State)) {
        let mut state = lock(&self.shared.state);
        add(&mut state);
        for (index, thread) in self.threads.iter_mut().enumerate() {
            if state.failure.is_some() || state.queues[index].has_thread {
                continue;
            }
            // The last one needs the lock no more.
            let _ = thread.take().map(JoinHandle::join);
            let (builder, shared) = (std::thread::Builder::new(), self.shared.clone());
            match builder.name("kvferry-data".into()).spawn(move || shared.serve(index)) {
                Ok(new) => (*thread, state.queues[index].has_thread) = (Some(new), true),
                Err(why) => {
                    self.shared.fail(&mut state, error!(Busy, "cannot start a thread: {why}"))
                }
            }
        }
        if let Some(error) = state.failure.clone() {
            self.shared.stop(&mut state, error);
            self.shared.wakers.wake();
        }
        drop(state);
        self.shared.work.notify_all();
    }

    pub fn has(&self, job: JobId) -> bool {
        lock(&self.shared.state).jobs.contains_key(&job)
    }

    pub fn sever(&self) {
        let error = error!(Cancelled, "the chunk was dropped");
        self.shared.stop(&mut lock(&self.shared.state), error);
    }

    pub fn poll(&self, events: &mut Vec<CarrierEvent>) {
        events.append(&mut lock(&self.shared.state).events);
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.sever();
        self.threads.drain(..).flatten().for_each(|thread| drop(thread.join()));
    }
}
