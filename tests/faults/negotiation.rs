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
        decode[0].status().links.remove(0)
    };
    let read = link(4, Order::Hnd);
    assert_eq!((read.backend, &*read.transport), (Some(Backend::Shm), "reads of ctx's memory"));
    for (packed, run) in [(link(32, Order::Nhd), 256), (link(2, Order::Hnd), 2048)] {
        assert_eq!(packed.backend, Some(Backend::Tcp));
        assert!(packed.why.contains(&format!("runs of {run} bytes")), "{}", packed.why);
    }
}
