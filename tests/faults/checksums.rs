//! Checksums catch bytes that change on their way, and the whole team hears of it.

use crate::rig::*;

on_tcp_and_shm!(resharding_raises_no_false_alarm, a_source_that_changes_in_flight_is_caught);

fn checked(spec: Spec) -> Spec {
    spec.with(|config| config.checksums = true)
}

fn resharding_raises_no_false_alarm(backend: Backend) {
    let ctx = checked(small(backend)).shape(4, 1).start();
    let paging = Paging::new(64, 5).with_order(Order::Nhd);
    transfer(&ctx, &small(backend).shape(3, 2).paging(paging).start(), 1, FEW);
}

#[test]
fn a_flipped_bit_fails_every_rank_of_both_teams() {
    for ctx_asks_for_them in [true, false] {
        let spec = |checksums| small(Backend::Tcp).shape(2, 1).with(|it| it.checksums = checksums);
        let ((ctx, proxies), decode) =
            (proxied(&spec(ctx_asks_for_them)), spec(!ctx_asks_for_them).start());
        proxies[1].corrupt();
        let (sends, receives) = begin(&ctx, &decode, 1, FEW);
        assert_eq!(receive_causes(&decode, receives), [Cause::ChecksumMismatch; 2]);
        assert_eq!(send_causes(&ctx, sends), [Cause::ChecksumMismatch; 2]);
        transfer(&ctx, &decode, 2, FEW);
    }
}

/// Shows that the proxy's fault is real, and that it is the checksum that catches it.
#[test]
fn a_flipped_bit_lands_without_them() {
    let ((ctx, proxy), decode) = (proxied(&small(Backend::Tcp)), small(Backend::Tcp).start());
    proxy[0].corrupt();
    let (_sends, receives) = begin(&ctx, &decode, 1, FEW);
    decode.received(receives);
    assert!(decode[0].image().compare(&decode[0].dump()).is_err());
}

fn a_source_that_changes_in_flight_is_caught(backend: Backend) {
    // On a stream, only chunks that the socket had no room for are still read from the pool.
    let (spec, tokens) =
        if backend == Backend::Tcp { (large(backend), MANY) } else { (small(backend), FEW) };
    let ((ctx, proxy), decode) = (proxied(&checked(spec.clone())), spec.shape(2, 1).start());
    proxy[0].hold(in_flight);
    let (sends, receives) = begin(&ctx, &decode, 1, tokens);
    proxy[0].await_held(2);
    // Each greeting takes ctx two turns, which is time to checksum two more chunks of each link.
    (0..40).for_each(|_| drop(Mock::welcomed(&proxy[0].behind).unwrap()));
    let region = &ctx[0].pool().regions()[0];
    // SAFETY: the region is valid. This is the engine's bug, which kvferry reads only as raw bytes.
    unsafe { region.address().write_bytes(0, region.bytes() as usize) };
    proxy[0].release();
    assert_eq!(receive_causes(&decode, receives), [Cause::ChecksumMismatch; 2]);
    assert_eq!(send_causes(&ctx, sends), [Cause::ChecksumMismatch]);
}
