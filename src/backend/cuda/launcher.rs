//! Queues steps on one stream, with buffers and events that are made once.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;

use super::context::{Context, DriverObject, Fault, call};
use super::memory::Allocation;
use super::ring::Ring;
use super::step::{self, KernelStep, MAX_DESCRIPTION};
use super::stream::{Event, Stream};
use crate::Result;
use crate::backend::Task;
use crate::error::error;

const PTX: &str = concat!(include_str!("kernels/kernels.ptx"), "\0");

/// Steps in flight. Even three launchers that share a hardware queue stay below its limit of
/// [`Event`]s that wake.
const SLOTS: usize = 16;
const RING_BYTES: u64 = 4 << 20;
const _: () = assert!(2 * MAX_DESCRIPTION as u64 <= RING_BYTES);

type Function = DriverObject<sys::CUfunc_st>;

/// The functions of kernels.cu, loaded until the process ends.
#[derive(Debug)]
pub struct Kernels {
    gather: Function,
    digest: Function,
    collect: Function,
    upload: Function,
}

impl Kernels {
    pub fn load(context: &Context) -> Result<Self> {
        let load = || {
            let _entered = context.enter()?;
            let mut module = ptr::null_mut();
            // SAFETY: the text ends in a NUL.
            unsafe { call!(cuModuleLoadData(&mut module, PTX.as_ptr().cast())) }?;
            let find = |name: &CStr| {
                let mut function = ptr::null_mut();
                // SAFETY: the module is loaded, and the output is a local.
                unsafe { call!(cuModuleGetFunction(&mut function, module, name.as_ptr())) }
                    .map(|()| DriverObject(function))
            };
            Ok(Self {
                gather: find(c"gather")?,
                digest: find(c"digest")?,
                collect: find(c"collect")?,
                upload: find(c"upload")?,
            })
        };
        load().map_err(|fault: Fault| {
            let gpu = &context.description;
            error!(Unavailable, "cannot load kernels for compute capability 7.0 on {gpu}: {fault}")
        })
    }
}

/// A step that was queued, or that failed to be.
#[derive(Debug)]
pub struct Flight {
    slot: usize,
    ring_mark: u64,
    task: Task,
    launched: Result<(), Fault>,
    /// An event that was not recorded would read as fired.
    recorded: Result<(), Fault>,
}

/// Its context must be current when it is used.
#[derive(Debug)]
pub struct Launcher {
    context: &'static Context,
    kernels: &'static Kernels,
    stream: Stream,
    /// The ring of descriptions, and then each slot's checksum.
    pinned: Allocation,
    ring: Ring,
    /// The running step's description, and then its checksum. Steps run one after another.
    scratch: Allocation,
    events: Vec<Arc<Event>>,
    launched: usize,
    retired: usize,
}

impl Launcher {
    pub fn new(context: &'static Context, kernels: &'static Kernels) -> Result<Self> {
        let _entered = context.enter()?;
        let launcher = Self {
            context,
            kernels,
            stream: Stream::urgent(context)?,
            pinned: Allocation::pinned(context, RING_BYTES + 8 * SLOTS as u64)?,
            ring: Ring::new(RING_BYTES),
            scratch: Allocation::on_device(context, MAX_DESCRIPTION as u64 + 8)?,
            events: (0..SLOTS)
                .map(|_| Event::waking(context).map(Arc::new))
                .collect::<Result<_, _>>()?,
            launched: 0,
            retired: 0,
        };
        // SAFETY: the checksum lies in the scratch memory.
        unsafe { call!(cuMemsetD8Async(launcher.total(), 0, 8, launcher.stream.raw())) }?;
        Ok(launcher)
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    pub fn is_idle(&self) -> bool {
        self.launched == self.retired
    }

    fn total(&self) -> u64 {
        self.scratch.address() + MAX_DESCRIPTION as u64
    }

    fn checksum(&self, slot: usize) -> u64 {
        self.pinned.address() + RING_BYTES + 8 * slot as u64
    }

    /// Queues a step on at most this many multiprocessors, unless an earlier one must retire first.
    ///
    /// # Safety
    /// As for [`Copier::start`](crate::backend::Copier::start).
    pub unsafe fn launch(&mut self, task: Task, step: &KernelStep, width: u32) -> Option<Flight> {
        if self.launched - self.retired == SLOTS {
            return None;
        }
        let staged = self.pinned.address() + self.ring.take(step.room())?;
        let slot = self.launched % SLOTS;
        self.launched += 1;
        // SAFETY: the ring gave the room, and the caller vouches for the tile.
        let launched = unsafe { self.enqueue(task, step, width, staged, slot) };
        let recorded = self.record(slot);
        Some(Flight { slot, ring_mark: self.ring.mark(), task, launched, recorded })
    }

    /// Runs a kernel that does nothing, and is not waited for.
    pub fn warm_up(&self) -> Result<(), Fault> {
        let (nowhere, vectors) = (0u64, 0u32);
        // SAFETY: these are the kernel's arguments, and with no vectors it touches no memory.
        unsafe {
            self.run(&self.kernels.upload, (1, 1), [arg(&nowhere), arg(&nowhere), arg(&vectors)])
        }
    }

    fn record(&mut self, slot: usize) -> Result<(), Fault> {
        // A waiter that has yet to see the slot's last step end must not wait for this one instead.
        if Arc::strong_count(&self.events[slot]) > 1 {
            self.events[slot] = Arc::new(Event::waking(self.context)?);
        }
        // SAFETY: the stream is live.
        unsafe { self.events[slot].record(self.stream.raw()) }
    }

    /// # Safety
    /// As for [`launch`](Self::launch), and `staged` must be pinned room for the description.
    unsafe fn enqueue(
        &self,
        task: Task,
        step: &KernelStep,
        width: u32,
        staged: u64,
        slot: usize,
    ) -> Result<(), Fault> {
        let (kernels, scratch) = (self.kernels, self.scratch.address());
        // SAFETY: each kernel gets the arguments that kernels.cu declares, and the scratch memory
        // holds any step's description.
        unsafe {
            let params = step.describe(staged, scratch);
            let vectors = (step.room() / 16) as u32;
            if vectors > 0 {
                let shape = (vectors.div_ceil(256).min(width), 256);
                self.run(&kernels.upload, shape, [arg(&staged), arg(&scratch), arg(&vectors)])?;
            }
            let shape = self.shape(params.bundles, width);
            match task {
                Task::Copy => self.run(&kernels.gather, shape, [arg(&params)]),
                Task::Digest(end) | Task::CopyAndDigest(end) => {
                    let (end, copies) = (step::end_code(end), u32::from(task != Task::Digest(end)));
                    let (total, host) = (self.total(), self.checksum(slot));
                    let arguments = [arg(&params), arg(&end), arg(&copies), arg(&total)];
                    self.run(&kernels.digest, shape, arguments)?;
                    self.run(&kernels.collect, (1, 1), [arg(&total), arg(&host)])
                }
            }
        }
    }

    /// Blocks, and threads in each. A block stays on one multiprocessor, so their number caps the
    /// kernel's share. Without a cap, small blocks let the GPU even out the load.
    fn shape(&self, bundles: u32, width: u32) -> (u32, u32) {
        let (most_blocks, most_warps) =
            if width < self.context.multiprocessors { (width, 32) } else { (u32::MAX, 8) };
        let warps = bundles.div_ceil(width).clamp(1, most_warps);
        (bundles.div_ceil(warps).clamp(1, most_blocks), warps * 32)
    }

    /// # Safety
    /// The arguments must be the function's, and the memory that they name must stay valid.
    unsafe fn run<const N: usize>(
        &self,
        function: &Function,
        (blocks, threads): (u32, u32),
        mut arguments: [*mut c_void; N],
    ) -> Result<(), Fault> {
        let (stream, arguments, none) =
            (self.stream.raw(), arguments.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the driver copies the arguments before it returns.
        unsafe {
            call!(cuLaunchKernel(
                function.0, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, none
            ))
        }
    }

    /// The event that follows a step.
    pub fn event(&self, flight: &Flight) -> Result<&Arc<Event>, Fault> {
        flight.recorded.map(|()| &self.events[flight.slot])
    }

    /// Frees the oldest step's room once it has ended, and returns its checksum or else 0.
    pub fn retire(&mut self, flight: &Flight) -> Result<u64, Fault> {
        self.retired += 1;
        self.ring.give_back(flight.ring_mark);
        if self.is_idle() {
            // The ring's start is likelier to be in the processor's cache.
            self.ring = Ring::new(RING_BYTES);
        }
        flight.launched.map(|()| match flight.task {
            Task::Copy => 0,
            // SAFETY: the slot lies in the pinned memory, and no kernel is writing it.
            Task::Digest(_) | Task::CopyAndDigest(_) => unsafe {
                (self.checksum(flight.slot) as *const u64).read_volatile()
            },
        })
    }
}

fn arg<T>(value: &T) -> *mut c_void {
    ptr::from_ref(value).cast_mut().cast()
}
