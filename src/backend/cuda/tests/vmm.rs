//! Memory that is mapped from slabs, as PyTorch's expandable segments are.

use cudarc::driver::sys::{self, CUmemAllocationHandleType};

use super::tiles::contiguous;
use super::*;
use crate::backend::cuda::connect_info::CudaConnectInfo;

const SLAB: u64 = 2 << 20;

/// More than one batch of descriptors.
const SLABS: u64 = 70;

/// Offsets and bytes. Two share a slab, and some slabs are in none.
const REGIONS: [(u64, u64); 3] =
    [(4 * SLAB + 16, 65 * SLAB), (SLAB + 512, 4096), (2 * SLAB - 100, 200)];

const SHAREABLE: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// Addresses for one slab more than are ever mapped. They are never freed.
fn reserve() -> u64 {
    let (_entered, mut base) = (gpu().context.enter().unwrap(), 0);
    // SAFETY: the output is a local.
    unsafe { call!(cuMemAddressReserve(&mut base, ((SLABS + 1) * SLAB) as usize, 0, 0, 0)) }
        .unwrap();
    base
}

fn contents() -> Vec<u8> {
    noise(5, (SLABS * SLAB) as usize)
}

fn map(base: u64, handles: CUmemAllocationHandleType) {
    let _entered = gpu().context.enter().unwrap();
    // SAFETY: zeros are valid in the struct, and each call uses what the earlier ones made.
    unsafe {
        let mut kind = std::mem::zeroed::<sys::CUmemAllocationProp>();
        kind.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        kind.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        kind.requestedHandleTypes = handles;
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: kind.location, flags };
        for address in (0..SLABS).map(|index| base + index * SLAB) {
            let mut memory = 0;
            call!(cuMemCreate(&mut memory, SLAB as usize, &kind, 0)).unwrap();
            call!(cuMemMap(address, SLAB as usize, 0, memory, 0)).unwrap();
            call!(cuMemRelease(memory)).unwrap();
        }
        call!(cuMemSetAccess(base, (SLABS * SLAB) as usize, &access, 1)).unwrap();
    }
    write(base, &contents());
}

fn unmap(base: u64) {
    let _entered = gpu().context.enter().unwrap();
    // SAFETY: `map` made the mappings, and nothing uses them.
    unsafe { call!(cuMemUnmap(base, (SLABS * SLAB) as usize)) }.unwrap();
}

/// The regions, and after them one of ordinary memory.
fn export(base: u64) -> Result<super::super::Export> {
    let plain = Arc::new(on_device(&contents()[..100]));
    let regions = REGIONS.map(|(offset, bytes)| (base + offset, bytes));
    gpu().export(&[&regions[..], &[(plain.address(), 100)]].concat(), plain)
}

fn sizes() -> Vec<u64> {
    REGIONS.iter().map(|region| region.1).chain([100]).collect()
}

fn check_regions(bases: &[u64]) {
    let (into, mut driver) = (gpu().allocate(SLABS * SLAB).unwrap(), CopierLoop::new(1.0));
    let contents = contents();
    assert_eq!(bases.len(), REGIONS.len() + 1);
    for (&base, (offset, bytes)) in bases.iter().zip(REGIONS.into_iter().chain([(0, 100)])) {
        driver.run(Task::Copy, &contiguous(base, into.address(), 1, bytes as u32));
        let wanted = &contents[offset as usize..][..bytes as usize];
        assert!(read(into.address(), wanted.len()) == wanted);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn another_process_reads_regions_in_slabs() {
    let Some(connect_info) = child_input() else {
        let base = reserve();
        map(base, SHAREABLE);
        let export = export(base).unwrap();
        check_regions(gpu().import(export.connect_info(), &sizes()).unwrap().bases());
        return in_child(export.connect_info());
    };
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    check_regions(gpu().import(&connect_info, &sizes()).unwrap().bases());
    let before = descriptors();
    let [first, second] = [(); 2].map(|()| gpu().import(&connect_info, &sizes()).unwrap());
    drop(first);
    check_regions(second.bases());

    let altered = |alter: fn(&mut CudaConnectInfo)| {
        let host = crate::backend::cuda::ipc::identity().unwrap().0;
        let mut connect_info = CudaConnectInfo::decode(&connect_info, &host, &sizes()).unwrap();
        alter(&mut connect_info);
        gpu().import(&connect_info.encode().unwrap(), &sizes()).err().map(|error| error.cause())
    };
    fn slabs(connect_info: &mut CudaConnectInfo) -> &mut Vec<u64> {
        &mut connect_info.slabs.as_mut().unwrap().sizes
    }
    assert_eq!(altered(|it| it.regions[0].offset += SLAB), Some(Cause::Protocol));
    assert_eq!(altered(|it| slabs(it)[0] = u64::MAX), Some(Cause::Protocol));
    assert_eq!(altered(|it| slabs(it)[1] = 2 * SLAB), Some(Cause::Unavailable));
    assert_eq!(altered(|it| slabs(it).clear()), Some(Cause::Unavailable));
    assert_eq!(altered(|it| it.slabs = None), Some(Cause::Unavailable));
    drop(second);
    assert_eq!(descriptors(), before);
}

#[test]
#[ignore = "needs a GPU"]
fn an_export_is_out_of_date_once_its_addresses_have_other_slabs() {
    let base = reserve();
    map(base, SHAREABLE);
    let first = export(base).unwrap();
    assert!(first.is_current());
    unmap(base);
    assert!(!first.is_current());
    assert_eq!(export(base).unwrap_err().cause(), Cause::Busy);
    map(base, SHAREABLE);
    assert!(!first.is_current() && export(base).unwrap().is_current());
}

#[test]
#[ignore = "needs a GPU"]
fn slabs_that_allow_no_descriptors_are_in_range_but_cannot_be_exported() {
    let (base, bytes) = (reserve(), SLABS * SLAB);
    map(base, CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE);
    gpu().check_range(base + 1, bytes - 1).unwrap();
    assert_eq!(gpu().check_range(base + 1, bytes).unwrap_err().cause(), Cause::InvalidInput);
    let error = export(base).unwrap_err();
    assert!(error.cause() == Cause::Unavailable && error.detail().contains("POSIX"), "{error}");
}
