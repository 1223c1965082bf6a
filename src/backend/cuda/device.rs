//! One GPU, and all that the rest of the crate does with it.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::context::{Context, call};
use super::copier::DeviceCopier;
use super::ipc::{self, Export};
use super::launcher::{Kernels, Launcher};
use super::lock;
use super::memory::{self, Allocation};
use super::readiness::StreamWatchers;
use super::step::{self, KernelStep, TileCursor};
use super::stream::Stream;
use crate::Result;
use crate::backend::{Copier, Mapping, Task, Wake};
use crate::error::ensure;
use crate::layout::{End, Tile};

static DEVICES: Mutex<BTreeMap<u32, Arc<Device>>> = Mutex::new(BTreeMap::new());

/// A GPU's primary context, kept until the process ends. Every method works from any thread.
#[derive(Debug)]
pub struct Device {
    pub(super) context: &'static Context,
    pub(super) watchers: StreamWatchers,
    kernels: Mutex<Option<&'static Kernels>>,
    /// Idle launchers. To free one would wait for the whole device.
    launchers: Mutex<Vec<Launcher>>,
    /// Test bytes for peers. They are never freed, since a peer may have them mapped.
    pub(super) sample: Mutex<Option<Export>>,
}

impl Device {
    /// The same device for every caller, or `Unavailable` without a driver or that GPU.
    pub fn open(ordinal: u32) -> Result<Arc<Self>> {
        let mut devices = lock(&DEVICES);
        if let Some(device) = devices.get(&ordinal) {
            return Ok(device.clone());
        }
        let device = Arc::new(Self {
            context: Box::leak(Box::new(Context::retain(ordinal)?)),
            watchers: StreamWatchers::default(),
            kernels: Mutex::default(),
            launchers: Mutex::default(),
            sample: Mutex::default(),
        });
        devices.insert(ordinal, device.clone());
        Ok(device)
    }

    /// The GPU's name and the driver's version.
    pub fn describe(&self) -> String {
        self.context.description.clone()
    }

    /// Makes the context current on this thread, and leaves it so. Only for kvferry's own threads.
    pub(crate) fn bind(&self) -> Result<()> {
        Ok(self.context.bind()?)
    }

    /// Device memory, which is not cleared.
    pub fn allocate(self: &Arc<Self>, bytes: u64) -> Result<Allocation> {
        Allocation::on_device(self.context, bytes)
    }

    /// Pinned host memory, which is not cleared.
    pub fn allocate_pinned(self: &Arc<Self>, bytes: u64) -> Result<Allocation> {
        Allocation::pinned(self.context, bytes)
    }

    /// Refuses a range that is not this device's memory.
    pub fn check_range(&self, address: u64, bytes: u64) -> Result<()> {
        memory::check_range(self.context, address, bytes)
    }

    /// Sets device memory, and waits.
    ///
    /// # Safety
    /// The range must be this device's memory, and not in use.
    pub unsafe fn fill(&self, address: u64, bytes: u64, value: u8) -> Result<()> {
        let (_entered, stream) = (self.context.enter()?, Stream::new(self.context)?);
        // SAFETY: the caller vouches for the range.
        unsafe { call!(cuMemsetD8Async(address, value, bytes as usize, stream.raw())) }?;
        Ok(stream.finish()?)
    }

    /// Copies host memory to the device, and waits.
    ///
    /// # Safety
    /// The range must be this device's memory, and not in use.
    pub unsafe fn write(&self, address: u64, from: &[u8]) -> Result<()> {
        let (_entered, stream) = (self.context.enter()?, Stream::new(self.context)?);
        let host = from.as_ptr().cast();
        // SAFETY: the caller vouches for the range, and the slice outlives the wait.
        unsafe { call!(cuMemcpyHtoDAsync_v2(address, host, from.len(), stream.raw())) }?;
        Ok(stream.finish()?)
    }

    /// Copies device memory to the host, and waits.
    ///
    /// # Safety
    /// The range must be this device's memory.
    pub unsafe fn read(&self, address: u64, into: &mut [u8]) -> Result<()> {
        let (_entered, stream) = (self.context.enter()?, Stream::new(self.context)?);
        let host = into.as_mut_ptr().cast();
        // SAFETY: the caller vouches for the range, and the slice outlives the wait.
        unsafe { call!(cuMemcpyDtoHAsync_v2(host, address, into.len(), stream.raw())) }?;
        Ok(stream.finish()?)
    }

    /// Runs a tile between device memory and a packed host array, and waits. `host` is the
    /// array's address, and the tile's `end` is packed onto it by this call. It borrows as many
    /// bytes of device memory as the tile has.
    ///
    /// # Safety
    /// The tile's other end must be this device's memory, and `host` must hold the tile's bytes.
    pub unsafe fn exchange(self: &Arc<Self>, mut tile: Tile, end: End, host: u64) -> Result<()> {
        step::check_size(&tile)?;
        let bytes = tile.bytes() as usize;
        if bytes == 0 {
            return Ok(());
        }
        let (_entered, mut launcher) = (self.context.enter()?, self.take_launcher()?);
        let (stream, mut bounce) = (launcher.stream().raw(), 0);
        // SAFETY: the stream orders the bounce buffer's life, and the caller vouches for the rest.
        let mut run = || unsafe {
            call!(cuMemAllocAsync(&mut bounce, bytes, stream))?;
            tile.pack(end, bounce);
            if end == End::Src {
                call!(cuMemcpyHtoDAsync_v2(bounce, host as *const _, bytes, stream))?;
            }
            let mut next = Some(TileCursor::default());
            while let Some(step) = next.map(|cursor| KernelStep::at(&tile, cursor, false)) {
                next = step.next;
                let flight = launcher.launch(Task::Copy, &step, self.context.multiprocessors);
                let flight = flight.expect("an idle launcher has room for any step");
                launcher.event(&flight)?.wait()?;
                launcher.retire(&flight)?;
            }
            if end == End::Dst {
                call!(cuMemcpyDtoHAsync_v2(host as *mut _, bounce, bytes, stream))?;
            }
            Ok(())
        };
        let ran = run();
        let freed = match bounce {
            0 => Ok(()),
            // SAFETY: the buffer is freed after the work that uses it.
            _ => unsafe { call!(cuMemFreeAsync(bounce, stream)) },
        };
        let finished = launcher.stream().finish();
        self.put_launcher(launcher);
        Ok(ran.and(freed).and(finished)?)
    }

    /// A copier whose kernels use at most `share` of the GPU's multiprocessors, in (0, 1].
    pub fn copier(self: &Arc<Self>, share: f32, wake: Wake) -> Result<Box<dyn Copier>> {
        ensure!(share > 0.0 && share <= 1.0, InvalidInput, "GPU share {share} is not in (0, 1]");
        let multiprocessors = ((self.context.multiprocessors as f32 * share) as u32).max(1);
        Ok(Box::new(DeviceCopier::new(self.clone(), multiprocessors, wake)?))
    }

    /// Exports `(address, bytes)` regions. A peer in this same process holds `owner` instead of
    /// a mapping. The export holds it too, so `owner` must not hold the export.
    pub fn export(
        &self,
        regions: &[(u64, u64)],
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Result<Export> {
        ipc::export(self.context, regions, owner)
    }

    /// Maps the regions of a peer's connect info, which must have at least these sizes.
    pub fn import(
        self: &Arc<Self>,
        connect_info: &[u8],
        sizes: &[u64],
    ) -> Result<Box<dyn Mapping>> {
        ipc::import(self.context, connect_info, sizes)
    }

    pub(super) fn take_launcher(&self) -> Result<Launcher> {
        let idle = lock(&self.launchers).pop();
        idle.map_or_else(|| Launcher::new(self.context, self.kernels()?), Ok)
    }

    pub(super) fn put_launcher(&self, launcher: Launcher) {
        if launcher.is_idle() {
            lock(&self.launchers).push(launcher);
        } else {
            // Its kernels may still use its buffers.
            std::mem::forget(launcher);
        }
    }

    fn kernels(&self) -> Result<&'static Kernels> {
        let mut kernels = lock(&self.kernels);
        match *kernels {
            Some(loaded) => Ok(loaded),
            None => Ok(kernels.insert(Box::leak(Box::new(Kernels::load(self.context)?)))),
        }
    }
}
