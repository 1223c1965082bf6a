//! The kernels against the host's copy and checksum.

use super::tiles::{Case, contiguous};
use super::*;
use crate::backend::cuda::step::{MAX_COPIES, MAX_SPANS};
use crate::backend::host;
use crate::layout::End;

/// The two arenas before a case runs, and what the host makes of them.
struct Expected {
    src: Vec<u8>,
    dst: Vec<u8>,
    after: Vec<u8>,
    checksum: u64,
}

fn expected(case: &Case) -> Expected {
    let (src, dst) = (noise(1, case.arena_bytes), noise(2, case.arena_bytes));
    let mut after = dst.clone();
    let tile = case.at(src.as_ptr() as u64, after.as_mut_ptr() as u64);
    // SAFETY: a case lies inside its arenas.
    let checksum = unsafe {
        host::copy(&tile);
        host::checksum(&tile, End::Src)
    };
    Expected { src, dst, after, checksum }
}

/// Whole arenas are compared, so a byte written outside the tile shows too.
fn check(driver: &mut CopierLoop, case: &Case, [src, dst]: [u64; 2], name: &str) {
    let expected = expected(case);
    write(src, &expected.src);
    write(dst, &expected.dst);
    let tile = case.at(src, dst);
    assert_eq!(driver.run(Task::Copy, &tile), 0);
    assert!(read(dst, case.arena_bytes) == expected.after, "{name} has wrong bytes");
    for end in [End::Src, End::Dst] {
        assert_eq!(driver.run(Task::Digest(end), &tile), expected.checksum, "{name} at {end:?}");
        write(dst, &expected.dst);
        let both = driver.run(Task::CopyAndDigest(end), &tile);
        assert_eq!(both, expected.checksum, "{name} copied and summed at {end:?}");
        assert!(
            read(dst, case.arena_bytes) == expected.after,
            "{name} has wrong bytes when summed"
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn random_tiles_match_the_host() {
    const ARENA: u64 = 8 << 20;
    let mut drivers = [CopierLoop::new(1.0), CopierLoop::new(0.001)];
    let (device, pinned) =
        (gpu().allocate(2 * ARENA).unwrap(), gpu().allocate_pinned(ARENA).unwrap());
    for seed in 0..1000 {
        let case = Case::random(seed);
        assert!(case.arena_bytes as u64 <= ARENA);
        let mut arenas = [device.address(), device.address() + ARENA];
        if let Some((end, _)) = case.packed.filter(|_| seed % 4 < 2) {
            arenas[end as usize] = pinned.address();
        }
        check(&mut drivers[seed as usize % 2], &case, arenas, &format!("seed {seed}"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn tiles_of_extreme_shapes_match_the_host() {
    let mut driver = CopierLoop::new(0.5);
    let shapes =
        [(1, 2 * MAX_SPANS + 5, 2, 16), (2 * MAX_COPIES + 5, 3, 2, 32), (1, 1, 1, 1 << 20)];
    for (seed, (copies, spans, block, widest)) in (0..24).zip(shapes.into_iter().cycle()) {
        let case = Case::shaped(seed, copies, spans, block, widest);
        let arenas = [(); 2].map(|()| gpu().allocate(case.arena_bytes as u64).unwrap());
        let addresses = arenas.each_ref().map(Allocation::address);
        check(&mut driver, &case, addresses, &format!("seed {seed}"));
    }
    let empty = Tile::new(Vec::new(), Vec::new().into(), 0..0);
    assert_eq!(driver.run(Task::Digest(End::Src), &empty), 0);
}

#[test]
#[ignore = "needs a GPU"]
fn more_jobs_than_there_is_room_for_end_in_order() {
    let cases = [(1, 2), (20, 9), (1, MAX_SPANS + 9)];
    let cases = cases.map(|(copies, spans)| Case::shaped(spans as u64, copies, spans, 1, 8));
    let jobs = cases.each_ref().map(|case| {
        let expected = expected(case);
        let src = on_device(&expected.src);
        (case.at(src.address(), 0), expected.checksum, src)
    });
    // Small jobs run out of slots, and then large ones run out of ring.
    let job = |id: JobId| &jobs[id as usize % if id < 2000 { 2 } else { 3 }];
    let mut driver = CopierLoop::new(1.0);
    for id in 0..2200 {
        driver.start(id, Task::Digest(End::Src), &job(id).0).unwrap();
    }
    assert_eq!(driver.finish(2200), Vec::from_iter((0..2200).map(|id| (id, Ok(job(id).1)))));
}

#[test]
#[ignore = "needs a GPU"]
fn exchange_packs_and_unpacks_through_ordinary_host_memory() {
    for seed in 0..60 {
        let mut case = Case::random(seed);
        let end = if seed % 2 == 0 { End::Src } else { End::Dst };
        case.packed = Some((end, 0));
        let Expected { src, mut dst, after, .. } = expected(&case);
        let paged = on_device(if end == End::Src { &dst } else { &src });
        let arenas = match end {
            End::Src => [src.as_ptr() as u64, paged.address()],
            End::Dst => [paged.address(), dst.as_mut_ptr() as u64],
        };
        let tile = case.at(arenas[0], arenas[1]);
        let array = tile.cell(end, &tile.copies()[0], &tile.spans()[0]).address;
        // SAFETY: a case lies inside its arenas.
        unsafe { gpu().exchange(tile, end, array) }.unwrap();
        let landed = if end == End::Src { read(paged.address(), dst.len()) } else { dst };
        assert!(landed == after, "seed {seed} has wrong bytes");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_share_outside_its_range_is_refused() {
    for share in [0.0, -1.0, 1.01, f32::NAN] {
        assert_eq!(
            gpu().copier(share, channel_waker().0).err().unwrap().cause(),
            Cause::InvalidInput
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_failed_context_fails_every_job_and_readiness() {
    if child_input().is_none() {
        return in_child(&[]);
    }
    let (memory, mut driver) = (on_device(&[0; 64]), CopierLoop::new(1.0));
    let gate = readiness::GatedStream::closed();
    // SAFETY: the gate's stream is live.
    let pending = unsafe { Readiness::after_cuda_stream(0, gate.stream()) }.unwrap();
    let sound = contiguous(memory.address(), memory.address() + 32, 1, 32);
    // A read of an unmapped address kills this process's context, as a bug in an engine would.
    driver.start(0, Task::Copy, &contiguous(0, memory.address(), 1, 32)).unwrap();
    let started =
        1 + (1..200).take_while(|&id| driver.start(id, Task::Copy, &sound).is_ok()).count();
    let causes = driver.finish(started).into_iter().map(|(id, end)| (id, end.unwrap_err().cause()));
    assert!(causes.eq((0..started as u64).map(|id| (id, Cause::Backend))));
    assert_eq!(driver.start(0, Task::Copy, &sound).unwrap_err().cause(), Cause::Backend);
    assert_eq!(outcome(&pending).unwrap_err().cause(), Cause::Backend);
}
