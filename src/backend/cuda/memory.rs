//! Allocates memory, and finds out what an address is.

use std::ops::Range;
use std::ptr;

use cudarc::driver::sys::{self, CUpointer_attribute, CUresult};

use super::context::{Context, Fault, call};
use crate::Result;
use crate::error::{ensure, error};

/// The driver packs smaller allocations into one page, and CUDA IPC shares whole pages.
const IPC_PAGE: u64 = 2 << 20;

/// Device memory that CUDA IPC can export, or pinned host memory that kernels can address. It is
/// aligned to 256 bytes at least, and freed on drop, which may wait for the whole device.
#[derive(Debug)]
pub struct Allocation {
    context: &'static Context,
    address: u64,
    pinned: bool,
}

impl Allocation {
    pub(super) fn on_device(context: &'static Context, bytes: u64) -> Result<Self> {
        let _entered = context.enter()?;
        let padded = bytes.max(1).checked_next_multiple_of(IPC_PAGE).unwrap_or(bytes);
        let mut address = 0;
        // SAFETY: the output is a local.
        unsafe { call!(cuMemAlloc_v2(&mut address, padded as usize)) }.map_err(|fault| {
            error!(Backend, "cannot allocate {bytes} bytes on GPU {}: {fault}", context.ordinal)
        })?;
        Ok(Self { context, address, pinned: false })
    }

    pub(super) fn pinned(context: &'static Context, bytes: u64) -> Result<Self> {
        let _entered = context.enter()?;
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        let mut address = ptr::null_mut();
        // SAFETY: the output is a local.
        unsafe { call!(cuMemHostAlloc(&mut address, bytes.max(1) as usize, flags)) }
            .map_err(|fault| error!(Backend, "cannot pin {bytes} bytes of host memory: {fault}"))?;
        Ok(Self { context, address: address as u64, pinned: true })
    }

    /// The first byte. Pinned memory has the same address on the host and on the device.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and goes back the way that it came.
        self.context.release(|| unsafe {
            if self.pinned {
                call!(cuMemFreeHost(self.address as *mut _))
            } else {
                call!(cuMemFree_v2(self.address))
            }
        });
    }
}

/// The allocation or mapping that holds an address, in the current context.
pub fn extent(address: u64) -> Result<Range<u64>, Fault> {
    let (mut base, mut bytes) = (0, 0);
    // SAFETY: the outputs are locals, and the address is only looked up.
    unsafe { call!(cuMemGetAddressRange_v2(&mut base, &mut bytes, address)) }?;
    Ok(base..base + bytes as u64)
}

/// One of an address's attributes, of up to 64 bits.
pub fn attribute(address: u64, name: CUpointer_attribute) -> Result<u64, Fault> {
    let mut value = 0u64;
    // SAFETY: the output is wide enough, and the address is only looked up.
    unsafe { call!(cuPointerGetAttribute((&raw mut value).cast(), name, address)) }?;
    Ok(value)
}

/// The end of the mapping at `address`, if that is the context's own device memory.
fn end_of_own(context: &Context, address: u64) -> Result<Option<u64>, Fault> {
    use CUpointer_attribute::*;
    let device = sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u64;
    let own = attribute(address, CU_POINTER_ATTRIBUTE_MEMORY_TYPE)? == device
        && attribute(address, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)? == u64::from(context.ordinal)
        && attribute(address, CU_POINTER_ATTRIBUTE_IS_MANAGED)? == 0;
    Ok(if own { Some(extent(address)?.end) } else { None })
}

/// Walks the range, since virtual memory management builds one from many mappings.
pub fn check_range(context: &Context, address: u64, bytes: u64) -> Result<()> {
    let end = address.checked_add(bytes);
    let end = end.ok_or_else(|| error!(InvalidInput, "{bytes} bytes at {address:#x} overflow"))?;
    let _entered = context.enter()?;
    let mut at = address;
    while at < end {
        let next = match end_of_own(context, at) {
            Ok(next) => next.unwrap_or(at),
            Err(fault) if fault.is(CUresult::CUDA_ERROR_INVALID_VALUE) => at,
            Err(fault) if fault.is(CUresult::CUDA_ERROR_NOT_FOUND) => at,
            Err(fault) => return Err(fault.into()),
        };
        ensure!(
            next > at,
            InvalidInput,
            "byte {} of the {bytes} at {address:#x} is not device memory of GPU {}",
            at - address,
            context.ordinal
        );
        at = next;
    }
    Ok(())
}
