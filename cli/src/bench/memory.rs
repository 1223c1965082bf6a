//! Reads and writes a pool's bytes behind the library's back, as an engine does.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::{CudaContext, result as cuda};
use kvferry::{Layout, Memory, Pool, Region};

use crate::image::POISON;

const PAGE: usize = 4096;

/// A pool's only region, while no request is open. Device work has ended when a call returns.
pub struct Raw<'a> {
    address: usize,
    bytes: usize,
    device: Option<&'a Arc<CudaContext>>,
    pool: PhantomData<&'a Pool>,
}

/// The context of the pool's GPU, if it is on one.
pub fn device_of(pool: &Pool) -> Result<Option<Arc<CudaContext>>> {
    let Memory::Cuda(ordinal) = pool.regions()[0].memory() else { return Ok(None) };
    Ok(Some(CudaContext::new(ordinal as usize)?))
}

/// A pool on the heap, full of poison.
pub fn heap_pool(layout: Layout) -> Result<Pool> {
    let bytes = layout.region_sizes()[0];
    let mut memory = vec![POISON; bytes as usize + PAGE];
    let start = memory.as_mut_ptr().map_addr(|address| address.next_multiple_of(PAGE));
    // SAFETY: the region owns the vector, whose bytes stay where they are.
    let region = unsafe { Region::from_raw(Memory::Host, start, bytes, memory) }?;
    Ok(Pool::from_regions(layout, vec![region])?)
}

fn finish() -> Result<()> {
    // SAFETY: the default stream always exists.
    Ok(unsafe { cuda::stream::synchronize(std::ptr::null_mut()) }?)
}

impl<'a> Raw<'a> {
    /// # Safety
    /// `device` must be the pool's, and nothing else may touch the pool while this is used.
    pub unsafe fn new(pool: &'a Pool, device: Option<&'a Arc<CudaContext>>) -> Self {
        let region = &pool.regions()[0];
        let (address, bytes) = (region.address() as usize, region.bytes() as usize);
        Self { address, bytes, device, pool: PhantomData }
    }

    /// Binds the thread to the device, if there is one, and returns the range's device address.
    fn on_device(&self, range: &Range<usize>) -> Result<Option<u64>> {
        assert!(range.start <= range.end && range.end <= self.bytes);
        let Some(device) = self.device else { return Ok(None) };
        device.bind_to_thread()?;
        Ok(Some((self.address + range.start) as u64))
    }

    /// The bytes of a pool on the host.
    pub fn host(&mut self) -> &mut [u8] {
        assert!(self.device.is_none());
        // SAFETY: this is the whole region, and nothing else touches it.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.bytes) }
    }

    pub fn poison(&mut self) -> Result<()> {
        let Some(address) = self.on_device(&(0..self.bytes))? else {
            self.host().fill(POISON);
            return Ok(());
        };
        // SAFETY: this is the whole region, and nothing else touches it.
        unsafe { cuda::memset_d8_sync(address, POISON, self.bytes) }?;
        finish()
    }

    /// Has `produce` write a range, in place or by way of `scratch`.
    pub fn write(
        &mut self,
        range: Range<usize>,
        scratch: &mut Vec<u8>,
        produce: impl FnOnce(&mut [u8]),
    ) -> Result<()> {
        let Some(address) = self.on_device(&range)? else {
            produce(&mut self.host()[range]);
            return Ok(());
        };
        scratch.resize(range.len(), 0);
        produce(scratch);
        // SAFETY: the range is inside the region, and nothing else touches it.
        unsafe { cuda::memcpy_htod_sync(address, &scratch[..]) }?;
        finish()
    }

    /// A range's bytes, in place or copied to `scratch`.
    pub fn read<'b>(&'b self, range: Range<usize>, scratch: &'b mut Vec<u8>) -> Result<&'b [u8]> {
        let Some(address) = self.on_device(&range)? else {
            let start = (self.address + range.start) as *const u8;
            // SAFETY: the range is inside the region, and nothing writes it.
            return Ok(unsafe { std::slice::from_raw_parts(start, range.len()) });
        };
        scratch.resize(range.len(), 0);
        // SAFETY: the range is inside the region, and nothing writes it.
        unsafe { cuda::memcpy_dtoh_sync(&mut scratch[..], address) }?;
        Ok(scratch)
    }

    /// Copies a device pool's first `bytes` to its end, with one call of the driver.
    pub fn copy_within_device(&mut self, bytes: usize) -> Result<()> {
        let start = self.on_device(&(0..2 * bytes))?.expect("the pool is on a device");
        // SAFETY: both ranges are inside the region and apart, and nothing else touches them.
        unsafe { cuda::memcpy_dtod_sync(start + (self.bytes - bytes) as u64, start, bytes) }?;
        finish()
    }
}
