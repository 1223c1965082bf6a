//! A back end that ctx accepts, and that gen then cannot attach.

use kvferry::internals::backend::shm::Segment;
use kvferry::internals::wire;

use crate::rig::*;

/// Has a ctx accept `shm` with the connect info of a pool that is gone, at most `answers` times.
fn receive_from_vanished_pool(answers: usize) -> Error {
    let (decode, (listener, address)) = (small(Backend::Shm).start(), listener());
    let connect_info = wire::encode(&vec![Segment::create(1).unwrap().locator()]).unwrap();
    let receive = decode[0].receive(&Ticket::new(&address, 1), FEW);
    let mut ctx = Mock::discovered(&listener);
    ctx.say(Frame::Directory(vec![Mock::member(&listener, &decode[0])].into()));
    assert!(matches!(ctx.hear(), Frame::Bind { .. }));
    let mut frame = ctx.hear();
    for _ in 0..answers {
        if matches!(frame, Frame::Propose { .. }) {
            ctx.say(Frame::Accept(Mock::terms(connect_info.clone())));
            frame = ctx.hear();
        }
    }
    drop(ctx);
    let error = receive_error(&decode[0], receive);
    decode.check();
    error
}

#[test]
fn a_ctx_that_dies_after_accepting_is_lost_and_not_incompatible() {
    assert_eq!(receive_from_vanished_pool(1).cause(), Cause::PeerLost);
}

#[test]
fn a_live_ctx_whose_pool_cannot_be_mapped_is_incompatible() {
    let error = receive_from_vanished_pool(100);
    assert_error(&error, Cause::Incompatible, "share none");
    assert_eq!(error.detail().matches("shm:").count(), 1, "{error}");
}

#[test]
fn an_engine_s_memory_is_read_only_where_its_runs_are_long() {
    let link = |tokens_per_block, order| {
        let model = Geometry::attention(1, 4, 128, Element::Bf16);
        let spec = spec(&model, Backend::Shm).with(|config| config.backends.push(Backend::Tcp));
        let paging = Paging::new(32, tokens_per_block);
        let ctx = spec.clone().paging(paging).storage(Storage::Engine).start();
        let decode = spec.paging(paging.with_order(order)).start();
        transfer(&ctx, &decode, 1, FEW);
        let link = decode[0].status().links.remove(0);
        assert_eq!(ctx[0].status().links[0].transport, link.transport);
        link
    };
    let read = link(16, Order::Hnd);
    assert_eq!((read.backend, &*read.transport), (Some(Backend::Shm), "reads of ctx's memory"));
    for (packed, run) in [(link(32, Order::Nhd), 256), (link(8, Order::Hnd), 8192)] {
        assert_eq!(packed.backend, Some(Backend::Tcp));
        assert!(packed.why.contains(&format!("runs of {run} bytes")), "{}", packed.why);
    }
}

#[test]
fn a_link_whose_reads_of_ctx_s_memory_fail_is_closed() {
    use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};

    let decode = small(Backend::Shm).start();
    let layout = decode[0].pool().layout().clone();
    let (bytes, access) = (layout.region_sizes()[0], ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the kernel chooses a free range, which is never unmapped.
    let (address, region) = unsafe {
        let address =
            mmap_anonymous(std::ptr::null_mut(), bytes as usize, access, MapFlags::PRIVATE)
                .unwrap();
        (address, Region::from_raw(Memory::Host, address.cast(), bytes, ()).unwrap())
    };
    let pool = Pool::from_regions(layout, vec![region]).unwrap();
    let ctx = Transceiver::new(&pool, Config::default()).unwrap();
    let fetch = |id| {
        let send = ctx.respond_and_send_async(SendRequest::new(id, pool.allocate(FEW).unwrap()));
        let request = ReceiveRequest::new(
            send.as_ref().unwrap().ticket().clone(),
            decode[0].pool().allocate(FEW).unwrap(),
        );
        decode[0].request_and_receive_sync(request).map(drop).map_err(|it| it.error().clone())
    };
    fetch(1).unwrap();
    // SAFETY: only the kernel reads the pool from now on, and it checks.
    unsafe { mprotect(address, bytes as usize, MprotectFlags::empty()) }.unwrap();
    assert_error(&fetch(2).unwrap_err(), Cause::PeerLost, "cannot read ctx's memory");
    eventually("the link closes", || decode[0].metrics().links == 0);
    assert_error(
        &fetch(3).unwrap_err(),
        Cause::Incompatible,
        "cannot read the engine's own memory",
    );
}
