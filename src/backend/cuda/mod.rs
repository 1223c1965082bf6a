//! Device memory: allocation, the gather kernel, CUDA IPC and readiness events.

use std::any::Any;
use std::sync::Arc;

use super::{Copier, Mapping, Wake};
use crate::Result;
use crate::error::error;

/// A GPU's primary context. Every method works from any thread.
#[derive(Debug)]
pub struct Device;

/// Device memory that CUDA IPC can export, or pinned host memory that kernels can address. It is
/// aligned to 256 bytes at least, and freed on drop.
#[derive(Debug)]
pub struct Allocation;

impl Allocation {
    pub fn address(&self) -> u64 {
        0
    }
}

/// An offer of a pool's regions to peers on this host, valid until it is dropped.
#[derive(Debug)]
pub struct Export;

impl Export {
    /// What a peer passes to [`Device::import`].
    pub fn card(&self) -> &[u8] {
        &[]
    }
}

fn missing<T>() -> Result<T> {
    Err(error!(Unavailable, "CUDA is not built yet"))
}

impl Device {
    pub fn open(_ordinal: u32) -> Result<Arc<Self>> {
        missing()
    }

    /// The GPU's name and the driver's version.
    pub fn describe(&self) -> String {
        String::new()
    }

    /// Makes the context current on this thread, and leaves it so. Only for kvferry's own threads.
    pub(crate) fn bind(&self) -> Result<()> {
        missing()
    }

    pub fn allocate(self: &Arc<Self>, _bytes: u64) -> Result<Allocation> {
        missing()
    }

    pub fn allocate_pinned(self: &Arc<Self>, _bytes: u64) -> Result<Allocation> {
        missing()
    }

    /// Refuses a range that is not this device's memory.
    pub fn check_range(&self, _address: u64, _bytes: u64) -> Result<()> {
        missing()
    }

    /// Sets device memory, and waits.
    ///
    /// # Safety
    /// The range must be this device's memory, and not in use.
    pub unsafe fn fill(&self, _address: u64, _bytes: u64, _value: u8) -> Result<()> {
        missing()
    }

    /// Copies device memory to the host, and waits.
    ///
    /// # Safety
    /// The range must be this device's memory.
    pub unsafe fn read(&self, _address: u64, _into: &mut [u8]) -> Result<()> {
        missing()
    }

    /// Runs a tile between device memory and a packed host array, and waits. `host` is the
    /// array's address, and the tile's `end` is packed onto it by this call.
    ///
    /// # Safety
    /// The tile's other end must be this device's memory, and `host` must hold the tile's bytes.
    pub unsafe fn exchange(
        self: &Arc<Self>,
        _tile: crate::layout::Tile,
        _end: crate::layout::End,
        _host: u64,
    ) -> Result<()> {
        missing()
    }

    /// A copier whose kernels use at most `share` of the GPU's multiprocessors, in (0, 1].
    pub fn copier(self: &Arc<Self>, _share: f32, _wake: Wake) -> Result<Box<dyn Copier>> {
        missing()
    }

    /// Exports `(address, bytes)` regions. A peer in this same process holds `owner` instead of
    /// a mapping.
    pub fn export(
        &self,
        _regions: &[(u64, u64)],
        _owner: Arc<dyn Any + Send + Sync>,
    ) -> Result<Export> {
        missing()
    }

    /// Maps the regions of a peer's card, which must have at least these sizes.
    pub fn import(self: &Arc<Self>, _card: &[u8], _sizes: &[u64]) -> Result<Box<dyn Mapping>> {
        missing()
    }
}

impl crate::readiness::Readiness {
    /// Fires when the work queued so far on a raw `CUstream` has finished. 0 is the legacy default
    /// stream.
    ///
    /// # Safety
    /// `stream` must be a live stream of the primary context of GPU `device`.
    pub unsafe fn after_cuda_stream(_device: u32, _stream: usize) -> Result<Self> {
        missing()
    }

    /// Fires when the work last recorded in a raw `CUevent` has finished.
    ///
    /// # Safety
    /// `event` must be a live event during this call.
    pub unsafe fn after_cuda_event(_device: u32, _event: usize) -> Result<Self> {
        missing()
    }
}
