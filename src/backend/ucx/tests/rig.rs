//! A small driver for the tests, which sleeps whenever the real one would.

use std::process::Command;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

use crate::backend::ucx::carrier::UcxCarrier;
use crate::backend::ucx::library::Ucp;
use crate::backend::ucx::{HalfLink, Worker, settings};
use crate::backend::{Carrier, CarrierEvent, JobId, Label, Pieces};
use crate::proto::Attempt;
use crate::{Cause, Result};

pub const PATIENCE: Duration = Duration::from_secs(60);
pub const UNTOUCHED: u8 = 0xA5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    /// What the defaults choose on one host.
    SharedMemory,
    Tcp,
}

pub fn label(index: u64) -> Label {
    Label { attempt: Attempt(7), index }
}

pub fn pattern(bytes: usize) -> Vec<u8> {
    // A prime period, so that no misplaced run or segment looks right.
    let mut period = vec![0; 100_003];
    fastrand::Rng::with_seed(1).fill(&mut period);
    let mut whole = period.repeat(bytes.div_ceil(period.len()));
    whole.truncate(bytes);
    whole
}

/// All of `memory`, in runs of this length.
pub fn runs(memory: &mut [u8], length: usize) -> Pieces {
    let runs = memory.chunks_mut(length).map(|run| (run.as_mut_ptr() as u64, run.len())).collect();
    Pieces { runs, on_device: false }
}

/// Runs one test of this binary in a process of its own.
pub fn rerun(test: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([test, "--exact", "--ignored", "--nocapture"]);
    command
}

pub fn this_test() -> String {
    std::thread::current().name().unwrap().to_owned()
}

/// One end of a link, and all that it has reported.
pub struct End {
    pub carrier: UcxCarrier,
    pub events: Vec<CarrierEvent>,
}

impl End {
    pub fn join(half: HalfLink, connect_info: &[u8]) -> Self {
        Self { carrier: half.connect(connect_info).unwrap(), events: Vec::new() }
    }

    /// Sends chunk `job`. Tests declare their memory before their ends, so that it outlives them.
    pub fn send(&mut self, job: JobId, from: Pieces) {
        // SAFETY: see above.
        unsafe { self.carrier.send(job, label(job), from) };
    }

    pub fn accept(&mut self, job: JobId, into: Pieces) {
        // SAFETY: as for `send`.
        unsafe { self.carrier.accept(job, label(job), into) };
    }

    pub fn arrived(&self) -> Vec<(Label, u64)> {
        let arrival = |event: &CarrierEvent| match *event {
            CarrierEvent::Arrived { label, bytes } => Some((label, bytes)),
            _ => None,
        };
        self.events.iter().filter_map(arrival).collect()
    }

    pub fn ended(&self, wanted: JobId) -> Option<Result<(), Cause>> {
        self.only(|event| match event {
            CarrierEvent::Ended { job, result } if *job == wanted => {
                Some(result.clone().map_err(|why| why.cause()))
            }
            _ => None,
        })
    }

    pub fn broken(&self) -> Option<Cause> {
        self.only(|event| match event {
            CarrierEvent::Broken(why) => Some(why.cause()),
            _ => None,
        })
    }

    fn only<T>(&self, pick: impl Fn(&CarrierEvent) -> Option<T>) -> Option<T> {
        let mut picked = self.events.iter().filter_map(pick);
        let first = picked.next();
        assert!(picked.next().is_none(), "an event came twice: {:?}", self.events);
        first
    }
}

pub struct Rig {
    pub worker: Worker,
    poll: Poll,
}

impl Rig {
    pub fn new(transport: Transport) -> Self {
        let mut settings = settings::defaults(Ucp::get().unwrap().version, true, |_| false);
        settings.extend((transport == Transport::Tcp).then_some(("TLS", "tcp")));
        Self::around(Worker::with(&settings).unwrap())
    }

    pub fn around(worker: Worker) -> Self {
        let poll = Poll::new().unwrap();
        let source = &mut SourceFd(&worker.descriptor());
        poll.registry().register(source, Token(0), Interest::READABLE).unwrap();
        Self { worker, poll }
    }

    /// Ctx's end and gen's end of a new link.
    pub fn link(&self) -> [End; 2] {
        let [first, second] = [(); 2].map(|()| self.worker.half_link().unwrap());
        let infos = [first.connect_info(), second.connect_info()];
        [End::join(first, &infos[1]), End::join(second, &infos[0])]
    }

    pub fn turn(&self, ends: &mut [End]) -> bool {
        let worked = self.worker.progress();
        ends.iter_mut().for_each(|end| end.carrier.poll(&mut end.events));
        worked
    }

    fn sleep(&mut self, deadline: Instant) {
        if self.worker.arm() {
            let left = deadline.saturating_duration_since(Instant::now());
            // A signal may cut the sleep short.
            let _ = self.poll.poll(&mut Events::with_capacity(1), Some(left));
        }
    }

    /// A lost wake-up sleeps to the deadline, and so fails.
    #[track_caller]
    pub fn until(&mut self, ends: &mut [End], done: impl Fn(&[End]) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let worked = self.turn(ends);
            if done(ends) {
                return;
            }
            if !worked {
                self.sleep(deadline);
            }
            let events = || ends.iter().map(|end| &end.events).collect::<Vec<_>>();
            assert!(Instant::now() < deadline, "stuck after {:?}", events());
        }
    }

    /// Drives the ends for a while, and counts the turns.
    pub fn linger(&mut self, ends: &mut [End], time: Duration) -> usize {
        let (deadline, mut turns) = (Instant::now() + time, 0);
        while Instant::now() < deadline {
            turns += 1;
            if !self.turn(ends) {
                self.sleep(deadline);
            }
        }
        turns
    }

    /// Moves chunk `job` from the first end to the second.
    #[track_caller]
    pub fn ferry(&mut self, ends: &mut [End], job: JobId, from: Pieces, into: Pieces) {
        let arrival = (label(job), from.bytes() as u64);
        ends[0].send(job, from);
        self.until(ends, |ends| ends[1].arrived().contains(&arrival));
        ends[1].accept(job, into);
        self.until(ends, |ends| ends[..2].iter().all(|end| end.ended(job).is_some()));
        assert_eq!([ends[0].ended(job), ends[1].ended(job)], [Some(Ok(())); 2]);
    }

    #[track_caller]
    pub fn assert_works(&mut self, ends: &mut [End], job: JobId) {
        let (mut from, mut into) = (pattern(50_000), vec![UNTOUCHED; 50_000]);
        self.ferry(ends, job, runs(&mut from, 50_000), runs(&mut into, 50_000));
        assert!(from == into);
    }
}
