//! Chunks as UCX active messages that the receiver accepts.
//!
//! A rank has one context, with its staging memory registered once and no cache of registrations:
//! a failed send would wait in that cache, and later call into its worker, destroyed or not.
//!
//! On RDMA, each side's links share one worker, which holds the adapters' queues. Any other link has
//! a worker of its own, which is destroyed with it. In shared memory, a peer that stops in mid-write
//! blocks its worker's queue. Over TCP, a worker that outlives a cut link can crash when the network
//! comes back. So a context that has RDMA has neither.

mod carrier;
mod connect_info;
mod context;
mod end;
mod engine;
mod environment;
mod inbox;
mod lanes;
mod library;
mod mailbox;
mod path;
mod request;
mod samples;
mod scheduler;
mod settings;
mod sys;
#[cfg(test)]
mod tests;
mod worker;

use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};
use std::task::Waker;

pub use self::carrier::UcxCarrier;
use self::connect_info::{Gpu, Traits, UcxConnectInfo};
use self::context::UcpContext;
pub use self::context::UcxOptions;
use self::mailbox::Mailbox;
pub use self::path::UcxPath;
use self::samples::Samples;
use self::scheduler::Scheduler;
use self::worker::Worker;
use super::cuda::Device;
use super::{lock, scarcity};
use crate::error::ensure;
use crate::{Result, Side, wire};

/// Where the kernel lists them.
pub const RDMA_DEVICES: &str = "/sys/class/infiniband";

/// A rank's UCX. Only [`progress`](Self::progress), [`arm`](Self::arm) and
/// [`notice`](Self::notice) never block.
pub struct Ucx {
    context: Arc<UcpContext>,
    scheduler: Arc<Scheduler>,
    samples: Arc<Samples>,
    gpu: Option<Gpu>,
    shares_workers: bool,
    /// Ctx's and gen's, once a link has needed them. UCX pairs two workers' endpoints by their
    /// order, which only links of one direction agree on.
    shared: Mutex<[Option<Arc<Worker>>; 2]>,
}

/// What one end of a link is like.
#[derive(Clone, Copy, Debug)]
pub struct LinkOptions {
    pub side: Side,
    /// The link's wire version. In version 1 the ends say nothing of themselves and prove nothing.
    pub version: u16,
    /// The largest chunk that this end can stage on the host.
    pub host_chunk: u32,
}

/// One end of a link that has not met the other yet.
pub struct HalfLink {
    ucx: Arc<Ucx>,
    side: Side,
    /// Taken by the join.
    worker: Option<Arc<Worker>>,
    ours: UcxConnectInfo,
}

/// One end of a link that is connecting to the other.
pub struct JoinedLink {
    pub carrier: UcxCarrier,
    /// Absent in wire version 1.
    pub path: Option<UcxPath>,
    /// In place of the half's. It is what ctx must send.
    pub connect_info: Vec<u8>,
    /// Whether this end's chunks are to be staged in device memory.
    pub on_device: bool,
    /// The peer's limit on a chunk, if it stages on the host.
    pub peer_chunk: Option<u32>,
}

impl Ucx {
    /// Loads UCX and starts a context. `driver` is woken when another thread leaves it work.
    pub fn open(options: &UcxOptions, device: Option<Arc<Device>>, driver: Waker) -> Result<Self> {
        scarcity::check_descriptors()?;
        device.as_deref().map_or(Ok(()), Device::bind)?;
        let context = Arc::new(UcpContext::start(options)?);
        let device = device.filter(|_| context.takes_device_memory);
        let samples = Arc::new(Samples::new(context.clone(), device.clone()));
        let describe = |device: &Device| -> Result<Gpu> {
            Ok(Gpu {
                id: device.uuid()?,
                process: device.process()?,
                readable: device.readable_gpus()?,
                ipc: context.has("cuda_ipc"),
                direct: context.reaches_adapter(samples.source(true)?)?,
            })
        };
        let gpu = device.as_deref().map(describe).transpose()?;
        let scheduler = Arc::new(Scheduler::new(device, driver)?);
        let shares_workers = context.has_verbs();
        Ok(Self { context, scheduler, samples, gpu, shares_workers, shared: Mutex::default() })
    }

    /// The library's version and path.
    pub fn describe(&self) -> String {
        self.context.ucp.describe()
    }

    /// Each `transport/device` that links may use.
    pub fn transports(&self) -> Vec<String> {
        self.context.transports.iter().map(|it| it.name.clone()).collect()
    }

    pub fn has_verbs(&self) -> bool {
        self.context.has_verbs()
    }

    /// Whether chunks may be in device memory.
    pub fn takes_device_memory(&self) -> bool {
        self.gpu.is_some()
    }

    /// Whether an RDMA adapter can reach the GPU's memory.
    pub fn has_gpu_direct(&self) -> bool {
        self.gpu.as_ref().is_some_and(|gpu| gpu.direct)
    }

    /// Registers staging memory, unless that has been done. A peer that gets a chunk from there can
    /// reach all of it.
    ///
    /// # Safety
    /// The memory must stay allocated until [`shut_down`](Self::shut_down).
    pub unsafe fn register(&self, address: u64, bytes: u64, on_device: bool) -> Result<()> {
        self.scheduler.bind()?;
        // SAFETY: the caller's promise.
        unsafe { self.context.register(address, bytes, on_device, Box::new(())) }
    }

    /// Becomes readable, after [`arm`](Self::arm), when [`notice`](Self::notice) is due.
    pub fn descriptor(&self) -> RawFd {
        self.scheduler.descriptor()
    }

    pub fn notice(&self) {
        self.scheduler.notice();
    }

    /// Does a bounded amount of work. Returns whether there was any.
    pub fn progress(&self) -> bool {
        self.scheduler.progress()
    }

    /// The driver is about to sleep. Returns false if it should call `progress` again instead.
    pub fn arm(&self) -> bool {
        self.scheduler.arm()
    }

    /// Ends every link, and waits until UCX touches no host memory of theirs.
    pub fn shut_down(&self) {
        self.scheduler.shut_down();
    }

    /// Finds or makes the worker of a new link.
    pub fn half_link(self: &Arc<Self>, options: LinkOptions) -> Result<HalfLink> {
        let LinkOptions { side, version, host_chunk } = options;
        scarcity::check_descriptors()?;
        self.scheduler.bind()?;
        let token = wire::random_id()?;
        let open = |shared| Worker::open(self.context.clone(), &self.scheduler, shared);
        let worker = if !self.shares_workers {
            open(false)?
        } else {
            match &mut lock(&self.shared)[usize::from(side == Side::Gen)] {
                Some(worker) => worker.clone(),
                none => none.insert(open(true)?).clone(),
            }
        };
        let traits = (version >= 2).then(|| Traits {
            shared_worker: worker.is_shared.then_some(worker.id),
            ordinal: 0,
            verbs: self.context.has_verbs(),
            gpu: self.gpu.clone(),
            host_chunk,
        });
        let ours = UcxConnectInfo { token, traits, address: worker.address.clone() };
        Ok(HalfLink { ucx: self.clone(), side, worker: Some(worker), ours })
    }
}

impl Drop for Ucx {
    fn drop(&mut self) {
        self.shut_down();
    }
}

impl HalfLink {
    /// What the other end passes to [`join`](Self::join).
    pub fn connect_info(&self) -> Result<Vec<u8>> {
        self.ours.encode()
    }

    /// Starts connecting. It does not wait for the peer, but may for the network's neighbours.
    /// Ctx joins first.
    pub fn join(mut self, theirs: &[u8]) -> Result<JoinedLink> {
        let (ucx, side) = (self.ucx.clone(), self.side);
        let theirs = UcxConnectInfo::decode(theirs, self.ours.traits.is_some())?;
        let reflected = theirs.token == self.ours.token;
        ensure!(!reflected, Protocol, "the peer sent our own UCX connect info back");
        scarcity::check_descriptors()?;
        ucx.scheduler.bind()?;
        let (on_device, peer_chunk) = match (&self.ours.traits, &theirs.traits) {
            (Some(ours), Some(theirs)) => (
                ours.stages_on_device(side, theirs),
                (!theirs.stages_on_device(other(side), ours)).then_some(theirs.host_chunk),
            ),
            _ => (ucx.takes_device_memory(), None),
        };
        let sample = self.ours.traits.as_ref().map(|_| ucx.samples.take(side, on_device));
        let sample = sample.transpose()?;
        // Made of both ends, so a third party that joined one of them does not match.
        let mailbox = Arc::new(Mailbox::new(self.ours.token ^ theirs.token, ucx.scheduler.news()));
        let worker = self.worker.clone().expect("a half is joined once");
        let (lanes, ordinal) = worker.connect(&theirs, side, &mailbox)?;
        self.worker = None;
        let path = sample.map(|it| UcxPath::new(worker.clone(), mailbox.clone(), &lanes, side, it));
        let mut carrier =
            UcxCarrier::new(worker, mailbox, lanes, ucx.gpu.as_ref().map(|_| on_device));
        carrier.check_lanes(path.is_some() && on_device)?;
        if side == Side::Gen && theirs.traits.is_none() {
            carrier.keep_writes_out();
        }
        self.ours.traits.iter_mut().for_each(|traits| traits.ordinal = ordinal);
        Ok(JoinedLink { carrier, path, connect_info: self.ours.encode()?, on_device, peer_chunk })
    }
}

impl Drop for HalfLink {
    fn drop(&mut self) {
        if let Some(worker) = self.worker.take().filter(|worker| !worker.is_shared) {
            worker.retire();
        }
    }
}

fn other(side: Side) -> Side {
    if side == Side::Ctx { Side::Gen } else { Side::Ctx }
}
