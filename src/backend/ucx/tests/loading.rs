//! Finding the library, its settings, and what loading it does to the process.

use std::ffi::c_int;
use std::mem::offset_of;
use std::net::TcpListener;
use std::os::fd::{BorrowedFd, RawFd};
use std::task::Waker;

use super::rig::*;
use crate::backend::Carrier;
use crate::backend::cuda::Device;
use crate::backend::ucx::lanes::Lanes;
use crate::backend::ucx::library::{Ucp, check_version};
use crate::backend::ucx::{Ucx, UcxOptions, settings};
use crate::{Cause, Side};

#[test]
fn an_unusable_library_says_what_to_install() {
    let missing = Ucp::load("/nowhere/libucp.so.0".as_ref()).err().unwrap();
    let wrong = Ucp::load("libc.so.6".as_ref()).err().unwrap();
    let old = check_version(1, 12).unwrap_err();
    for (why, named) in [(missing, "/nowhere"), (wrong, "ucs_status_string"), (old, "1.12")] {
        assert_eq!(why.cause(), Cause::Unavailable);
        assert!(why.detail().contains(named) && why.detail().contains("libucx0"), "{why}");
    }
    assert_eq!([check_version(1, 13), check_version(2, 0)], [Ok(()), Ok(())]);
}

#[test]
fn a_users_variable_displaces_only_its_own_defaults() {
    let all = settings::defaults((1, 22), true, |_| false);
    let displaced = |variable: &str| {
        let kept = settings::defaults((1, 22), true, |name| name == variable);
        all.iter().filter(|each| !kept.contains(each)).map(|each| each.0).collect::<Vec<_>>()
    };
    for (key, _) in &all {
        assert_eq!(displaced(&format!("UCX_{key}")).contains(key), *key != "RCACHE_ENABLE");
    }
    assert_eq!(displaced("UCX_NET_DEVICES"), ["NET_DEVICES"]);
    assert_eq!(displaced("UCX_POSIX_ERROR_HANDLING"), ["MM_ERROR_HANDLING"]);
    assert!(displaced("UCX_TCP_RX_SEG_SIZE").contains(&"TCP_TX_SEG_SIZE"));
    assert!(
        settings::defaults((1, 22), false, |_| false).iter().all(|each| each.0 != "NET_DEVICES")
    );
}

#[test]
fn only_lanes_that_carry_data_are_named() {
    let report = "# lane[0]: 3:rc_mlx5/mlx5_0:1.0 md[2] -> md[2]/ib am rma_bw#0\n\
        # lane[1]: 3:rc_mlx5/mlx5_0:1.1 md[2] -> md[2]/ib rma_bw#1\n\
        # lane[2]: 1:tcp/eth0.0 md[1] -> md[1]/tcp keepalive wireup\n\
        # lane[3]: 9:cuda_ipc/cuda.0 md[5] -> md[5]/cuda_ipc rma_bw#2";
    assert_eq!(Lanes::parse(report).to_string(), "rc_mlx5/mlx5_0:1 + cuda_ipc/cuda");
    assert_eq!(Lanes::parse("lane[").to_string(), "unknown transports");
}

#[test]
fn a_pool_meets_no_transport_that_has_keys() {
    let direct_from = |names: &[&str]| {
        let lane = |name| format!("# lane[0]: 3:{name}.0 md[2] -> md[2]/x am\n");
        Lanes::parse(&names.iter().map(lane).collect::<String>()).direct_from()
    };
    assert_eq!(direct_from(&["sysv/memory", "cuda_ipc/cuda"]), 4 << 10);
    for keyed in [&["rc_mlx5/mlx5_0:1"][..], &["tcp/eth0", "srd/efa0:1"], &["xpmem/memory"], &[]] {
        assert_eq!(direct_from(keyed), u64::MAX, "{keyed:?}");
    }
}

#[test]
fn a_lane_that_only_carries_messages_fetches_no_device_memory() {
    let lanes =
        |roles| Lanes::parse(&format!("# lane[0]: 3:rc_verbs/x:1.0 md[2] -> md[2]/ib {roles}"));
    assert!(lanes("am rma_bw#0").fetch_device_memory());
    assert!(!lanes("am am_bw#0").fetch_device_memory());
}

#[test]
fn a_users_transports_are_only_narrowed() {
    for (chosen, narrowed, listens) in [
        (None, "^mm,tcp", true),
        (Some("^ud"), "^ud,mm,tcp", true),
        (Some("rc,sm,cuda_ipc,\\posix"), "rc,cuda_ipc", false),
        (Some("rc,tcp"), "rc", true),
    ] {
        assert_eq!(settings::for_shared_workers(chosen), narrowed);
        assert_eq!(settings::allows_tcp(chosen), listens);
    }
}

fn handler(signal: c_int) -> libc::sighandler_t {
    // SAFETY: zeros are a valid `sigaction`, and the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction
    }
}

/// Has the kernel kill the process if this thread moves the program break. Its own allocations do
/// not, since only the main thread's heap lies there.
fn forbid_moving_the_break() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};
    let statement = |code: u32, k| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let load = |offset: usize| statement(BPF_LD | BPF_W | BPF_ABS, offset as u32);
    let if_equal = |k, jt, jf| sock_filter { jt, jf, ..statement(BPF_JMP | BPF_JEQ, k) };
    let mut filter = [
        load(offset_of!(libc::seccomp_data, nr)),
        if_equal(libc::SYS_brk as u32, 0, 3),
        // A call with no address only asks where the break is.
        load(offset_of!(libc::seccomp_data, args)),
        if_equal(0, 1, 0),
        statement(BPF_RET, libc::SECCOMP_RET_KILL_PROCESS),
        statement(BPF_RET, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program outlives the call, which copies it.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
}

#[test]
#[ignore = "needs UCX"]
fn loading_leaves_the_heap_and_libc_alone() {
    // SAFETY: a function's first bytes are readable.
    let munmap = || unsafe { (libc::munmap as *const [u8; 8]).read_volatile() };
    let run = move || {
        let unpatched = munmap();
        forbid_moving_the_break();
        Ucp::get().unwrap();
        assert_eq!(munmap(), unpatched);
        let mut rig = UcxRig::open(None).unwrap();
        let mut ends = rig.link();
        rig.assert_works(&mut ends, 0);
        assert_eq!(munmap(), unpatched);
    };
    in_a_new_process(&[], || std::thread::spawn(run).join().unwrap());
}

/// The cache is what patches the CUDA driver, and any lookup makes it.
#[test]
#[ignore = "needs UCX"]
fn ucx_keeps_no_cache_of_memory_types() {
    const UCS_ERR_UNSUPPORTED: i8 = -22;
    type Lookup = unsafe extern "C" fn(*const u8, usize, *mut [u64; 16]) -> i8;
    in_a_new_process(&[], || {
        Ucp::get().unwrap();
        // SAFETY: it is loaded already, and `memtype_cache.h` declares the function so. Its answer
        // is smaller than the array.
        let status = unsafe {
            let ucs = libloading::Library::new("libucs.so.0").unwrap();
            ucs.get::<Lookup>(c"ucs_memtype_cache_lookup").unwrap()(&0, 1, &mut [0; 16])
        };
        assert_eq!(status, UCS_ERR_UNSUPPORTED);
    });
}

#[test]
#[ignore = "needs a GPU and UCX"]
fn the_gpus_driver_is_not_patched() {
    in_a_new_process(&[], || {
        let device = Device::open(0).unwrap();
        // SAFETY: the driver is loaded already, and a function's first bytes are readable.
        let code = || unsafe {
            let driver = libloading::Library::new("libcuda.so.1").unwrap();
            [c"cuMemAlloc_v2", c"cuMemFree_v2", c"cuMemFreeHost"]
                .map(|name| driver.get::<*const [u8; 16]>(name).unwrap().read_volatile())
        };
        let unpatched = code();
        let options = UcxOptions { loopback_only: true, ..UcxOptions::default() };
        let ucx = Ucx::open(&options, Some(device), Waker::noop().clone()).unwrap();
        assert!(ucx.takes_device_memory());
        assert_eq!(code(), unpatched);
    });
}

#[test]
#[ignore = "needs UCX"]
fn the_host_keeps_its_signal_handlers_and_environment() {
    extern "C" fn hang_up(_: c_int) {}
    in_a_new_process(&[], || {
        // SAFETY: the handler does nothing.
        unsafe { libc::signal(libc::SIGHUP, hang_up as *const () as usize) };
        let state = || {
            let handlers: Vec<_> = (1..32).map(handler).collect();
            (handlers, std::env::vars_os().collect::<Vec<_>>())
        };
        let before = state();
        let mut rig = UcxRig::open(None).unwrap();
        let mut ends = rig.link();
        rig.assert_works(&mut ends, 0);
        assert!(state() == before);
        drop((ends, rig));
        assert!(state() == before);
    });
}

#[test]
#[ignore = "needs UCX"]
fn loopback_only_listens_nowhere_else() {
    in_a_new_process(&[], || {
        let rig = UcxRig::open(None).unwrap();
        let _half = rig.half(Side::Ctx);
        let bound = |entry: std::io::Result<std::fs::DirEntry>| {
            let number: RawFd = entry.ok()?.file_name().to_str()?.parse().ok()?;
            // SAFETY: nothing closes a descriptor while they are being listed.
            let copy = unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned().ok()?;
            TcpListener::from(copy).local_addr().ok()
        };
        let addresses: Vec<_> =
            std::fs::read_dir("/proc/self/fd").unwrap().filter_map(bound).collect();
        assert!(!addresses.is_empty());
        assert!(addresses.iter().all(|address| address.ip().is_loopback()), "{addresses:?}");
    });
}

#[test]
#[ignore = "needs UCX"]
fn a_users_setting_wins_and_shows() {
    in_a_new_process(&[("UCX_MM_ERROR_HANDLING", "n")], || {
        let [end, _] = UcxRig::open(None).unwrap().link();
        assert_eq!(end.carrier.describe(), "tcp/lo");
    });
}

#[test]
#[ignore = "needs UCX"]
fn without_cuda_transports_it_takes_no_device_memory() {
    in_a_new_process(&[("UCX_TLS", "tcp"), ("CUDA_VISIBLE_DEVICES", "")], || {
        let rig = UcxRig::open(None).unwrap();
        // Making a link is what warns of a setting that no transport took.
        rig.half(Side::Ctx);
        assert!(!rig.ucx.takes_device_memory());
        assert!(rig.ucx.describe().starts_with("UCX 1.") && rig.ucx.describe().contains("/libucp"));
    });
}

#[test]
#[ignore = "needs UCX"]
fn a_setting_that_ucx_refuses_is_an_error() {
    in_a_new_process(&[("UCX_RNDV_SCHEME", "sideways")], || {
        assert_eq!(UcxRig::open(None).err().unwrap().cause(), Cause::Unavailable);
    });
}

#[test]
#[ignore = "needs UCX"]
fn severed_links_leave_no_descriptor_or_shared_memory() {
    // UCX warns of a request that only its worker's destruction ended.
    in_a_new_process(&[("UCX_LOG_LEVEL", "error")], || {
        let (mut from, mut into) = (pattern(32 << 20), vec![UNTOUCHED; 32 << 20]);
        for transport in [UcxTransport::SharedMemory, UcxTransport::Tcp] {
            let mut rig = UcxRig::new(transport);
            let mut held_after_a_cut = || {
                let mut ends = rig.link();
                ends[0].send(0, runs(&mut from, 1 << 20));
                ends[0].send(1, runs(&mut from, 1 << 20));
                rig.until(&mut ends, |ends| ends[1].arrived().len() == 2);
                ends[1].accept(0, runs(&mut into, 1 << 20));
                rig.turn(&mut ends);
                ends.iter_mut().for_each(|end| end.carrier.sever());
                rig.until(&mut ends, |ends| ends.iter().all(|end| end.ended(0).is_some()));
                rig.linger(&mut ends, std::time::Duration::from_millis(200));
                let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
                let shared = maps.lines().filter(|line| line.contains(" rw-s ")).count();
                (std::fs::read_dir("/proc/self/fd").unwrap().count(), shared)
            };
            let first = held_after_a_cut();
            (0..3).for_each(|_| assert_eq!(held_after_a_cut(), first, "{transport:?}"));
        }
    });
}
