//! Ranges, and their export to this process and to another.

use super::tiles::contiguous;
use super::*;
use crate::backend::cuda::connect_info::CudaConnectInfo;

const MIB: u64 = 1 << 20;

/// Two regions of one allocation, and one of another: allocation, offset and bytes.
const REGIONS: [(usize, u64, u64); 3] = [(0, 512, 4096), (0, 3 * MIB + 1, MIB - 1), (1, 0, 100)];
const SIZES: [u64; 3] = [REGIONS[0].2, REGIONS[1].2, REGIONS[2].2];

fn contents(allocation: usize) -> Vec<u8> {
    noise(allocation as u64, 4 * MIB as usize)
}

fn exported() -> (super::super::Export, std::sync::Weak<[Allocation; 2]>) {
    let owner = Arc::new([0, 1].map(|allocation| on_device(&contents(allocation))));
    let regions = REGIONS.map(|(index, offset, bytes)| (owner[index].address() + offset, bytes));
    let weak = Arc::downgrade(&owner);
    (gpu().export(&regions, owner).unwrap(), weak)
}

fn check_regions(bases: &[u64]) {
    let (into, mut driver) = (gpu().allocate(MIB).unwrap(), CopierLoop::new(1.0));
    assert_eq!(bases.len(), REGIONS.len());
    for (&base, (allocation, offset, bytes)) in bases.iter().zip(REGIONS) {
        driver.run(Task::Copy, &contiguous(base, into.address(), 1, bytes as u32));
        let wanted = &contents(allocation)[offset as usize..][..bytes as usize];
        assert!(read(into.address(), wanted.len()) == wanted);
    }
}

fn refusal(connect_info: &[u8], sizes: &[u64]) -> Cause {
    gpu().import(connect_info, sizes).err().expect("the connect info was accepted").cause()
}

#[test]
#[ignore = "needs a GPU"]
fn another_process_reads_exported_regions() {
    let Some(connect_info) = child_input() else { return in_child(exported().0.connect_info()) };
    let [first, second] = [(); 2].map(|()| gpu().import(&connect_info, &SIZES).unwrap());
    drop(first);
    check_regions(second.bases());
    drop(second);
    check_regions(gpu().import(&connect_info, &SIZES).unwrap().bases());

    let altered = |alter: fn(&mut CudaConnectInfo)| {
        let mut connect_info: CudaConnectInfo = postcard::from_bytes(&connect_info).unwrap();
        alter(&mut connect_info);
        refusal(&connect_info.encode().unwrap(), &SIZES)
    };
    assert_eq!(altered(|connect_info| connect_info.regions[1].offset += 1), Cause::Protocol);
    assert_eq!(altered(|connect_info| connect_info.regions[1].offset = u64::MAX), Cause::Protocol);
    assert_eq!(
        altered(|connect_info| connect_info.regions[2].handle = Default::default()),
        Cause::Unavailable
    );
}

#[test]
#[ignore = "needs a GPU"]
fn a_mapping_in_the_same_process_keeps_the_owner() {
    let (export, owner) = exported();
    let (connect_info, mapping) =
        (export.connect_info().to_vec(), gpu().import(export.connect_info(), &SIZES).unwrap());
    assert_eq!(refusal(&connect_info, &[4097, 1, 1]), Cause::Protocol);
    drop(export);
    assert_eq!(refusal(&connect_info, &SIZES), Cause::Unavailable);
    assert_eq!(owner.strong_count(), 1);
    check_regions(mapping.bases());
    drop(mapping);
    assert_eq!(owner.strong_count(), 0);
}

#[test]
#[ignore = "needs a GPU"]
fn only_device_memory_is_in_range() {
    let device = gpu();
    let (memory, pinned) = (device.allocate(MIB).unwrap(), device.allocate_pinned(MIB).unwrap());
    device.check_range(memory.address() + 1, MIB - 1).unwrap();
    // SAFETY: the range is inside the allocation.
    unsafe { device.fill(memory.address() + 1, 3, 0xA5) }.unwrap();
    assert_eq!(read(memory.address() + 1, 3), [0xA5; 3]);
    let (host, own) = (&raw const device as u64, memory.address());
    for (address, bytes) in [(0, 1), (host, 1), (pinned.address(), 1), (own, 1 << 42), (own, !0)] {
        assert_eq!(device.check_range(address, bytes).unwrap_err().cause(), Cause::InvalidInput);
    }
    assert_eq!(device.allocate(u64::MAX).unwrap_err().cause(), Cause::Backend);
}
