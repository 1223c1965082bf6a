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
