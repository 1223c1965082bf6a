//! Shares regions with peers on this host: by CUDA IPC, as [slabs](super::vmm), or by address
//! inside one process.

use std::any::Any;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::mem;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::sys::{self, CUresult};

use super::connect_info::{CudaConnectInfo, ExportedRegion, IpcHandle, check_size};
use super::context::{Context, Fault, call};
use super::vmm::{self, MappedSlabs, SlabExport};
use super::{lock, memory};
use crate::backend::Mapping;
use crate::error::{ensure, error, from_os};
use crate::{Cause, Result, wire};

/// This host's and this process's names on a connect info.
pub fn identity() -> Result<(String, u64)> {
    static IDENTITY: OnceLock<(String, u64)> = OnceLock::new();
    if let Some(known) = IDENTITY.get() {
        return Ok(known.clone());
    }
    let host = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .map_err(|why| from_os(Cause::Unavailable, "CUDA IPC needs the host's boot id", &why))?;
    let process = wire::random_id()?;
    Ok(IDENTITY.get_or_init(|| (host, process)).clone())
}

/// Live exports, since a process cannot open its own handles.
static OFFERS: Mutex<BTreeMap<u64, ExportRecord>> = Mutex::new(BTreeMap::new());

/// Each open handle's range and users. A context opens a handle once, whoever asks.
static OPEN: Mutex<BTreeMap<OpenKey, (Range<u64>, usize)>> = Mutex::new(BTreeMap::new());

const NO_HANDLE: IpcHandle = [[0; 32]; 2];

/// The importing GPU, the exporting process and its handle.
type OpenKey = (u32, u64, IpcHandle);

#[derive(Clone)]
struct ExportRecord {
    context: &'static Context,
    regions: Vec<(u64, u64)>,
    owner: Arc<dyn Any + Send + Sync>,
}

/// An offer of a pool's regions to peers on this host, valid until it is dropped.
#[derive(Debug)]
pub struct Export {
    number: u64,
    connect_info: Vec<u8>,
    slabs: Option<SlabExport>,
}

impl Export {
    /// What a peer passes to [`Device::import`](super::Device::import).
    pub fn connect_info(&self) -> &[u8] {
        &self.connect_info
    }

    /// Whether any region is memory from `cuMemMap`, which wire version 1 cannot share.
    pub fn has_slabs(&self) -> bool {
        self.slabs.is_some()
    }

    /// False once the regions' addresses have other memory behind them than peers have mapped.
    pub fn is_current(&self) -> bool {
        self.slabs.as_ref().is_none_or(SlabExport::is_current)
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        self.slabs = None;
        // The owner's destructor is the caller's code, so it runs outside the lock.
        let offer = lock(&OFFERS).remove(&self.number);
        drop(offer);
    }
}

pub fn export(
    context: &'static Context,
    regions: &[(u64, u64)],
    owner: Arc<dyn Any + Send + Sync>,
) -> Result<Export> {
    static EXPORTS: AtomicU64 = AtomicU64::new(0);
    let (_entered, (host, process)) = (context.enter()?, identity()?);
    let number = EXPORTS.fetch_add(1, Ordering::Relaxed);
    let is_virtual = |&(address, bytes): &(u64, u64)| bytes > 0 && vmm::is_virtual(address);
    let in_slabs: Vec<_> = regions.iter().copied().filter(is_virtual).collect();
    let slabs = (!in_slabs.is_empty()).then(|| SlabExport::new(context, &in_slabs)).transpose()?;
    let described =
        regions.iter().enumerate().map(|(index, region @ &(address, bytes))| {
            match slabs.as_ref().filter(|_| is_virtual(region)) {
                Some(slabs) => {
                    Ok(ExportedRegion { handle: NO_HANDLE, offset: slabs.offset(address), bytes })
                }
                None => describe(index, *region),
            }
        });
    let connect_info = CudaConnectInfo {
        host,
        process,
        export: number,
        regions: described.collect::<Result<_>>()?,
        slabs: slabs.as_ref().map(SlabExport::describe),
    }
    .encode()?;
    lock(&OFFERS).insert(number, ExportRecord { context, regions: regions.to_vec(), owner });
    Ok(Export { number, connect_info, slabs })
}

fn describe(index: usize, (address, bytes): (u64, u64)) -> Result<ExportedRegion> {
    if bytes == 0 {
        return Ok(ExportedRegion { handle: NO_HANDLE, offset: 0, bytes });
    }
    let refused = |fault| {
        error!(
            Unavailable,
            "CUDA IPC cannot export region {index}; it takes memory from cudaMalloc or cuMemMap, but \
             not from cudaMallocAsync: {fault}"
        )
    };
    // An engine that sleeps has unmapped its cache, and a later try may pass.
    let unmapped = |fault| error!(Busy, "region {index} is not mapped now: {fault}");
    let allocation = memory::extent(address).map_err(unmapped)?;
    let mut handle = IpcHandle::default();
    // SAFETY: the output has a handle's size, and the address is only looked up.
    unsafe { call!(cuIpcGetMemHandle((&raw mut handle).cast(), allocation.start)) }
        .map_err(refused)?;
    let inside = bytes <= allocation.end - address;
    ensure!(inside, Unavailable, "CUDA IPC cannot export region {index}: it spans allocations");
    Ok(ExportedRegion { handle, offset: address - allocation.start, bytes })
}

struct Imported {
    bases: Vec<u64>,
    /// Whatever keeps the bases valid.
    _held: Box<dyn Any + Send>,
}

impl Mapping for Imported {
    fn bases(&self) -> &[u64] {
        &self.bases
    }
}

pub fn import(
    context: &'static Context,
    connect_info: &[u8],
    sizes: &[u64],
) -> Result<Box<dyn Mapping>> {
    let (_entered, (host, process)) = (context.enter()?, identity()?);
    let connect_info = CudaConnectInfo::decode(connect_info, &host, sizes)?;
    if connect_info.process == process {
        return Ok(Box::new(borrow(context, connect_info.export, sizes)?));
    }
    let (mut bases, mut held) = (Vec::new(), Vec::new());
    let slabs = connect_info.slabs.as_ref().map(|it| MappedSlabs::new(context, it)).transpose()?;
    for (index, (region, &size)) in connect_info.regions.iter().zip(sizes).enumerate() {
        if size == 0 {
            bases.push(0);
            continue;
        }
        let range = match slabs.as_ref().filter(|_| region.handle == NO_HANDLE) {
            Some(slabs) => slabs.address..slabs.address + slabs.bytes,
            None => {
                let opened = Opened::new(context, connect_info.process, region.handle);
                held.push_mut(opened.map_err(unreachable)?).range.clone()
            }
        };
        let base = range.start.saturating_add(region.offset);
        check_size(index, range.end.saturating_sub(base), size)?;
        bases.push(base);
    }
    Ok(Box::new(Imported { bases, _held: Box::new((held, slabs)) }))
}

pub fn unreachable(fault: Fault) -> crate::Error {
    if fault.is(CUresult::CUDA_ERROR_OUT_OF_MEMORY) {
        return error!(Busy, "cannot map the peer's GPU memory now: {fault}");
    }
    error!(Unavailable, "cannot map the peer's GPU memory, which needs peer access to it: {fault}")
}

/// Takes an export of this same process.
fn borrow(context: &Context, export: u64, sizes: &[u64]) -> Result<Imported> {
    let offer = lock(&OFFERS).get(&export).cloned();
    let offer =
        offer.ok_or_else(|| error!(Unavailable, "the peer has withdrawn its GPU memory"))?;
    for (index, &size) in sizes.iter().enumerate() {
        check_size(index, offer.regions.get(index).map_or(0, |region| region.1), size)?;
    }
    if offer.context.ordinal != context.ordinal
        // SAFETY: contexts are never released.
        && let Err(fault) = unsafe { call!(cuCtxEnablePeerAccess(offer.context.raw.0, 0)) }
        && !fault.is(CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
    {
        return Err(unreachable(fault));
    }
    let base = |index| offer.regions.get(index).map_or(0, |region: &(u64, u64)| region.0);
    Ok(Imported { bases: (0..sizes.len()).map(base).collect(), _held: Box::new(offer.owner) })
}

/// One use of an open handle.
struct Opened {
    context: &'static Context,
    key: OpenKey,
    range: Range<u64>,
}

impl Opened {
    fn new(context: &'static Context, process: u64, handle: IpcHandle) -> Result<Self, Fault> {
        let (key, mut open) = ((context.ordinal, process, handle), lock(&OPEN));
        let (range, users) = match open.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert((Self::map(handle)?, 0)),
        };
        *users += 1;
        Ok(Self { context, key, range: range.clone() })
    }

    /// The range's end is the driver's word, not the peer's.
    fn map(handle: IpcHandle) -> Result<Range<u64>, Fault> {
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let mut base = 0;
        // SAFETY: a handle is 64 plain bytes, which the driver checks. Nothing else has `base` yet.
        unsafe {
            let handle = mem::transmute::<IpcHandle, sys::CUipcMemHandle>(handle);
            call!(cuIpcOpenMemHandle_v2(&mut base, handle, flags))?;
            memory::extent(base).map(|mapped| base..mapped.end).inspect_err(|_| {
                let _ = call!(cuIpcCloseMemHandle(base));
            })
        }
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        // The lock is held through the close, so that an open of the same handle waits for it.
        let mut open = lock(&OPEN);
        let Entry::Occupied(mut entry) = open.entry(self.key) else { return };
        entry.get_mut().1 -= 1;
        if entry.get().1 == 0 {
            entry.remove();
            // SAFETY: this was the mapping's last user.
            self.context.release(|| unsafe { call!(cuIpcCloseMemHandle(self.range.start)) });
        }
    }
}
