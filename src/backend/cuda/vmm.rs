//! Shares memory of CUDA's virtual memory management, such as PyTorch's expandable segments.
//!
//! Such a range is mapped from *slabs*: physical allocations, which cross to a peer as descriptors.
//! The peer maps them side by side, in the order of the exporter's addresses.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

use cudarc::driver::sys::{self, CUmemAllocationHandleType, CUpointer_attribute};

use super::connect_info::ExportedSlabs;
use super::context::{Context, Fault, call};
use super::{ipc, memory};
use crate::Result;
use crate::backend::descriptors::{self, DescriptorServer};
use crate::error::error;

const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// How long an exporter may take over one batch of descriptors.
const PATIENCE: Duration = Duration::from_secs(5);

/// One reference to a slab. Its context must be current when it is made and dropped.
struct Slab(sys::CUmemGenericAllocationHandle);

impl Slab {
    fn at(address: u64) -> Result<Self, Fault> {
        let mut handle = 0;
        // SAFETY: the output is a local, and the address is only looked up.
        unsafe { call!(cuMemRetainAllocationHandle(&mut handle, address as *mut c_void)) }?;
        Ok(Self(handle))
    }

    fn export(&self) -> Result<OwnedFd, Fault> {
        let mut raw = -1;
        // SAFETY: this kind of handle is an `int`, and a new descriptor that nothing else owns.
        let descriptor = unsafe {
            call!(cuMemExportToShareableHandle((&raw mut raw).cast(), self.0, DESCRIPTOR, 0))?;
            OwnedFd::from_raw_fd(raw)
        };
        Ok(descriptor)
    }

    fn import(descriptor: &OwnedFd) -> Result<Self, Fault> {
        let (mut handle, raw) = (0, descriptor.as_raw_fd() as usize as *mut c_void);
        // SAFETY: the output is a local, and the driver checks the descriptor.
        unsafe { call!(cuMemImportFromShareableHandle(&mut handle, raw, DESCRIPTOR)) }?;
        Ok(Self(handle))
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        // SAFETY: the reference is ours. A mapping holds one of its own.
        let _ = unsafe { call!(cuMemRelease(self.0)) };
    }
}

/// Whether an address, in the current context, is mapped from a slab.
pub fn is_virtual(address: u64) -> bool {
    Slab::at(address).is_ok()
}

/// The driver's number for the mapping at an address, which it never uses again.
fn mapping_id(address: u64) -> Result<u64, Fault> {
    memory::attribute(address, CUpointer_attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID)
}

/// The slabs under some regions, served to peers until this is dropped.
#[derive(Debug)]
pub struct SlabExport {
    context: &'static Context,
    /// Each slab's address and bytes.
    slabs: BTreeMap<u64, u64>,
    /// The address of each region's first slab, and that mapping's id.
    witnesses: BTreeMap<u64, u64>,
    server: DescriptorServer,
}

impl SlabExport {
    /// The context must be current, and the regions must stay mapped while this lives.
    pub fn new(context: &'static Context, regions: &[(u64, u64)]) -> Result<Self> {
        let (mut slabs, mut witnesses) = (BTreeMap::new(), BTreeMap::new());
        for &(address, bytes) in regions {
            let first = memory::extent(address)?.start;
            witnesses.insert(first, mapping_id(first)?);
            Slab::at(first)?.export().map_err(refused)?;
            let mut at = first;
            while at < address + bytes {
                let slab = memory::extent(at)?;
                slabs.insert(slab.start, slab.end - slab.start);
                at = slab.end;
            }
        }
        let addresses: Vec<_> = slabs.keys().copied().collect();
        let server = DescriptorServer::start(addresses.len(), move |index| {
            let _entered = context.enter()?;
            Slab::at(addresses[index]).and_then(|slab| slab.export()).map_err(refused)
        })?;
        Ok(Self { context, slabs, witnesses, server })
    }

    pub fn describe(&self) -> ExportedSlabs {
        ExportedSlabs { server: self.server.key(), sizes: self.slabs.values().copied().collect() }
    }

    /// An address's place among the slabs, once they lie side by side.
    pub fn offset(&self, address: u64) -> u64 {
        self.slabs.range(..address).map(|(start, bytes)| (address - start).min(*bytes)).sum()
    }

    /// Whether the regions still begin in the slabs that were exported. An engine that sleeps frees
    /// its cache, and later maps new slabs at the same addresses. Peers would go on reading the old.
    pub fn is_current(&self) -> bool {
        let same = |(&address, &id)| mapping_id(address).is_ok_and(|now| now == id);
        self.context.enter().is_ok_and(|_entered| self.witnesses.iter().all(same))
    }
}

fn refused(fault: Fault) -> crate::Error {
    if fault.is(sys::CUresult::CUDA_ERROR_OPERATING_SYSTEM) {
        return error!(Busy, "cannot export GPU memory as a descriptor now: {fault}");
    }
    error!(
        Unavailable,
        "cannot export memory from cuMemCreate, which must allow POSIX file descriptors: {fault}"
    )
}

/// A peer's slabs, mapped read-only until this is dropped. They outlive the peer.
pub struct MappedSlabs {
    context: &'static Context,
    pub address: u64,
    pub bytes: u64,
    /// The sizes of those that are mapped so far.
    mapped: Vec<u64>,
}

impl MappedSlabs {
    /// The context must be current.
    pub fn new(context: &'static Context, slabs: &ExportedSlabs) -> Result<Self> {
        let bytes = slabs.sizes.iter().try_fold(0u64, |sum, &size| sum.checked_add(size));
        let bytes = bytes.ok_or_else(|| error!(Protocol, "the peer's GPU memory is too large"))?;
        let mut address = 0;
        // SAFETY: the output is a local.
        unsafe { call!(cuMemAddressReserve(&mut address, bytes as usize, 0, 0, 0)) }
            .map_err(ipc::unreachable)?;
        let (mut ours, mut at) = (Self { context, address, bytes, mapped: Vec::new() }, address);
        descriptors::fetch(slabs.server, slabs.sizes.len(), PATIENCE, |index, descriptor| {
            let (slab, size) =
                (Slab::import(&descriptor).map_err(ipc::unreachable)?, slabs.sizes[index]);
            // SAFETY: the range is reserved and not mapped. The driver refuses more than the slab has.
            unsafe { call!(cuMemMap(at, size as usize, 0, slab.0, 0)) }
                .map_err(ipc::unreachable)?;
            ours.mapped.push(size);
            at += size;
            Ok(())
        })?;
        // A `CUmemAccessDesc`, whose fields cudarc names differently for each version of CUDA.
        let access = [
            sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as u32,
            context.ordinal,
            sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ as u32,
        ];
        // SAFETY: the whole range is mapped, and `access` has that struct's layout.
        unsafe { call!(cuMemSetAccess(address, bytes as usize, access.as_ptr().cast(), 1)) }
            .map_err(ipc::unreachable)?;
        Ok(ours)
    }
}

impl Drop for MappedSlabs {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and a mapping is dropped only after the kernels that read it.
        self.context.release(|| unsafe {
            let mut at = self.address;
            for &size in &self.mapped {
                call!(cuMemUnmap(at, size as usize))?;
                at += size;
            }
            call!(cuMemAddressFree(self.address, self.bytes as usize))
        });
    }
}
