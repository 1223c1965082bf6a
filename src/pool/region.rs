//! One stretch of host or device memory, and whatever keeps it alive.

use std::alloc::{Layout, alloc_zeroed};
use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::Result;
use crate::backend::cuda::Device;
use crate::backend::shm::{Locator, Segment};
use crate::error::{ensure, error};

/// A kind of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Memory {
    /// The host's.
    Host,
    /// That of the GPU with this CUDA ordinal.
    Cuda(u32),
}

/// Contiguous memory that a [`Pool`](crate::Pool)'s buffers lie in.
#[derive(Debug)]
pub struct Region {
    owner: Box<dyn Any + Send + Sync>,
    memory: Memory,
    device: Option<Arc<Device>>,
    address: u64,
    bytes: u64,
}

fn open(memory: Memory) -> Result<Option<Arc<Device>>> {
    match memory {
        Memory::Host => Ok(None),
        Memory::Cuda(ordinal) => Device::open(ordinal).map(Some),
    }
}

/// An array of a size that the caller chose. `vec!` would abort the process if it is too large.
pub(super) fn zeros(bytes: usize) -> Result<Vec<u8>> {
    let refused = || error!(Backend, "cannot allocate {bytes} bytes of host memory");
    if bytes == 0 {
        return Ok(Vec::new());
    }
    let layout = Layout::array::<u8>(bytes).map_err(|_| refused())?;
    // SAFETY: the layout is not empty.
    let first = NonNull::new(unsafe { alloc_zeroed(layout) }).ok_or_else(refused)?;
    // SAFETY: the global allocator has just given these bytes, all set, with a vector's layout.
    Ok(unsafe { Vec::from_raw_parts(first.as_ptr(), bytes, bytes) })
}

impl Region {
    /// Allocates zeroed memory that peers on this host can map.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::Cause::InvalidInput) for no bytes or more than the host has,
    /// [`Unavailable`](crate::Cause::Unavailable) without that GPU, and
    /// [`Backend`](crate::Cause::Backend) if the system cannot give the memory.
    pub fn allocate(memory: Memory, bytes: u64) -> Result<Self> {
        ensure!(bytes > 0, InvalidInput, "a region cannot be empty");
        let Some(device) = open(memory)? else {
            let segment = Segment::create(bytes)?;
            let address = segment.address();
            return Ok(Self { owner: Box::new(segment), memory, device: None, address, bytes });
        };
        let allocation = device.allocate(bytes)?;
        let (address, owner) = (allocation.address(), Box::new(allocation));
        let mut region = Self { owner, memory, device: Some(device), address, bytes };
        region.fill(0)?;
        Ok(region)
    }

    /// Wraps memory that the engine owns. `owner` is dropped once neither this process nor a peer
    /// can touch the memory, and never if that cannot be shown. If it is the `Arc<Region>` that was
    /// [allocated](Self::allocate) at this address, peers can map this region too.
    ///
    /// # Safety
    /// The memory must be initialised, valid for reads and writes until `owner` is dropped, and in
    /// no other region but `owner`. The engine must not write a block that a send may read, nor
    /// touch one that a receive may write: from the request's readiness event until its lease comes
    /// back. Nor may it race with the calls that read or write blocks, such as
    /// [`Pool::dump`](crate::Pool::dump).
    ///
    /// # Errors
    /// [`InvalidInput`](crate::Cause::InvalidInput) for a range that is null, empty or not on that
    /// GPU, and [`Unavailable`](crate::Cause::Unavailable) without the GPU.
    pub unsafe fn from_raw(
        memory: Memory,
        address: *mut u8,
        bytes: u64,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        let address = address as u64;
        let plausible = address != 0 && bytes > 0 && address.checked_add(bytes).is_some();
        ensure!(plausible, InvalidInput, "no region has {bytes} bytes at {address:#x}");
        let device = open(memory)?;
        if let Some(device) = &device {
            device.check_range(address, bytes)?;
        }
        Ok(Self { owner: Box::new(owner), memory, device, address, bytes })
    }

    /// Sets every byte.
    pub fn fill(&mut self, value: u8) -> Result<()> {
        // SAFETY: the region is borrowed alone, so it is in no pool and nothing uses it.
        unsafe {
            match &self.device {
                Some(device) => device.fill(self.address, self.bytes, value)?,
                None => self.address().write_bytes(value, self.bytes as usize),
            }
        }
        Ok(())
    }

    /// Its kind of memory.
    pub fn memory(&self) -> Memory {
        self.memory
    }

    /// Its first byte: a device pointer, if it is on a GPU.
    pub fn address(&self) -> *mut u8 {
        self.address as *mut u8
    }

    /// Its size.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// # Safety
    /// Nothing may write the region meanwhile.
    pub(super) unsafe fn to_vec(&self) -> Result<Vec<u8>> {
        let mut copy = zeros(self.bytes as usize)?;
        // SAFETY: the region is valid for its size, and the caller rules out writers.
        unsafe {
            match &self.device {
                Some(device) => device.read(self.address, &mut copy)?,
                None => self.address().copy_to_nonoverlapping(copy.as_mut_ptr(), copy.len()),
            }
        }
        Ok(copy)
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.address < other.address + other.bytes && other.address < self.address + self.bytes
    }

    pub(super) fn device(&self) -> Option<&Arc<Device>> {
        self.device.as_ref()
    }

    /// Where a peer finds the region, if it is host memory that kvferry allocated.
    pub(crate) fn locator(&self) -> Option<Locator> {
        match self.owner.downcast_ref::<Arc<Self>>() {
            Some(whole) if whole.address == self.address => whole.locator(),
            _ => self.owner.downcast_ref().map(Segment::locator),
        }
    }
}
