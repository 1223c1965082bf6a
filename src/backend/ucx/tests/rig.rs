//! A small driver for the tests, which sleeps whenever the real one would.

use std::process::Command;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

use crate::backend::ucx::{
    HalfLink, JoinedLink, LinkOptions, Ucx, UcxCarrier, UcxOptions, UcxPath,
};
use crate::backend::{Carrier, CarrierEvent, JobId, Label, Pieces};
use crate::proto::Attempt;
use crate::{Cause, Result, Side};

pub const PATIENCE: Duration = Duration::from_secs(60);
pub const UNTOUCHED: u8 = 0xA5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UcxTransport {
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

/// Runs `test` in a process that has not loaded UCX, with these variables set.
pub fn in_a_new_process(variables: &[(&str, &str)], test: impl FnOnce()) {
    const MARK: &str = "KVFERRY_TEST_UCX_ALONE";
    if std::env::var_os(MARK).is_some() {
        return test();
    }
    let mut command = rerun(&this_test());
    command.env_remove("UCX_NET_DEVICES").env(MARK, "1").envs(variables.iter().copied());
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && said.contains("1 passed"), "{said}");
    assert!(!said.contains("UCX  WARN"), "{said}");
}

/// One end of a link, and all that it has reported.
pub struct RigEnd {
    pub carrier: UcxCarrier,
    path: Option<UcxPath>,
    pub connect_info: Vec<u8>,
    pub events: Vec<CarrierEvent>,
}

impl RigEnd {
    pub fn join(half: HalfLink, connect_info: &[u8]) -> Self {
        Self::new(half.join(connect_info).unwrap())
    }

    pub fn new(JoinedLink { carrier, path, connect_info, .. }: JoinedLink) -> Self {
        Self { carrier, path, connect_info, events: Vec::new() }
    }

    pub fn path(&mut self) -> &mut UcxPath {
        self.path.as_mut().expect("wire version 1 has none")
    }

    /// Sends chunk `job`. Tests declare their memory before their rig, so that it outlives it.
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

struct WakeRig(mio::Waker);

impl Wake for WakeRig {
    fn wake(self: Arc<Self>) {
        self.0.wake().unwrap();
    }
}

pub struct UcxRig {
    pub ucx: Arc<Ucx>,
    /// The wire version of its next links.
    pub version: u16,
    poll: Poll,
}

impl UcxRig {
    pub fn new(transport: UcxTransport) -> Self {
        Self::open((transport == UcxTransport::Tcp).then_some("tcp")).unwrap()
    }

    pub fn open(transports: Option<&str>) -> Result<Self> {
        let poll = Poll::new().unwrap();
        let waker = Arc::new(WakeRig(mio::Waker::new(poll.registry(), Token(1)).unwrap()));
        let transports = transports.map(Into::into);
        let options = UcxOptions { loopback_only: true, staging_bytes: 0, transports };
        let ucx = Arc::new(Ucx::open(&options, None, Waker::from(waker))?);
        let source = &mut SourceFd(&ucx.descriptor());
        poll.registry().register(source, Token(0), Interest::READABLE).unwrap();
        Ok(Self { ucx, version: 2, poll })
    }

    pub fn half(&self, side: Side) -> HalfLink {
        let options = LinkOptions { side, version: self.version, host_chunk: 1 << 20 };
        self.ucx.half_link(options).unwrap()
    }

    /// Ctx's end and gen's end of a new link.
    pub fn link(&self) -> [RigEnd; 2] {
        let decode = self.half(Side::Gen);
        let sender = RigEnd::join(self.half(Side::Ctx), &decode.connect_info().unwrap());
        let receiver = RigEnd::join(decode, &sender.connect_info);
        [sender, receiver]
    }

    pub fn turn(&self, ends: &mut [RigEnd]) -> bool {
        self.ucx.notice();
        let worked = self.ucx.progress();
        ends.iter_mut().for_each(|end| end.carrier.poll(&mut end.events));
        worked
    }

    fn sleep(&mut self, deadline: Instant) {
        if self.ucx.arm() {
            let left = deadline.saturating_duration_since(Instant::now());
            // A signal may cut the sleep short.
            let _ = self.poll.poll(&mut Events::with_capacity(1), Some(left));
        }
    }

    /// A lost wake-up sleeps to the deadline, and so fails.
    #[track_caller]
    pub fn until(&mut self, ends: &mut [RigEnd], done: impl Fn(&[RigEnd]) -> bool) {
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
    pub fn linger(&mut self, ends: &mut [RigEnd], time: Duration) -> usize {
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
    pub fn ferry(&mut self, ends: &mut [RigEnd], job: JobId, from: Pieces, into: Pieces) {
        let arrival = (label(job), from.bytes() as u64);
        ends[0].send(job, from);
        self.until(ends, |ends| ends[1].arrived().contains(&arrival));
        ends[1].accept(job, into);
        self.until(ends, |ends| ends[..2].iter().all(|end| end.ended(job).is_some()));
        assert_eq!([ends[0].ended(job), ends[1].ended(job)], [Some(Ok(())); 2]);
    }

    #[track_caller]
    pub fn assert_works(&mut self, ends: &mut [RigEnd], job: JobId) {
        let (mut from, mut into) = (pattern(50_000), vec![UNTOUCHED; 50_000]);
        self.ferry(ends, job, runs(&mut from, 50_000), runs(&mut into, 50_000));
        assert!(from == into);
    }
}
