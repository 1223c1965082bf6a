//! Shutdown ends every request, tells the peers, and lets go of the pool.

use std::sync::Arc;

use crate::rig::*;

on_tcp_and_shm!(
    gen_shuts_down_with_bytes_in_flight,
    ctx_shuts_down_with_bytes_in_flight,
    a_receive_that_has_not_asked_yet_is_declined,
    shutdown_races_submissions_from_other_threads,
);

fn gen_shuts_down_with_bytes_in_flight(backend: Backend) {
    let ((ctx, proxy), decode) = (proxied(&large(backend)), large(backend).start());
    proxy[0].hold(in_flight);
    let (sends, receives) = begin(&ctx, &decode, 1, MANY);
    proxy[0].await_held(1);
    decode[0].shutdown().unwrap();
    assert_eq!(receives[0].state(), State::TransError);
    assert_eq!(receive_causes(&decode, receives), [Cause::ShutDown]);
    assert_eq!(send_causes(&ctx, sends), [Cause::ShutDown]);
    proxy[0].release();
    transfer(&ctx, &large(backend).start(), 2, FEW);
    decode.check();
}

fn ctx_shuts_down_with_bytes_in_flight(backend: Backend) {
    let ((ctx, proxy), decode) = (proxied(&large(backend)), large(backend).start());
    proxy[0].hold(in_flight);
    let (sends, receives) = begin(&ctx, &decode, 1, MANY);
    proxy[0].await_held(1);
    ctx[0].shutdown().unwrap();
    assert_eq!(send_causes(&ctx, sends), [Cause::ShutDown]);
    // Its pool is freed before gen reads it.
    drop(ctx);
    proxy[0].release();
    let error = receive_error(&decode[0], receives.into_iter().next().unwrap());
    assert!(matches!(error.cause(), Cause::ShutDown | Cause::PeerLost), "{error}");
    assert!(error.detail().matches("link with").count() <= 1, "{error}");
    transfer(&large(backend).start(), &decode, 2, FEW);
}

fn a_receive_that_has_not_asked_yet_is_declined(backend: Backend) {
    let (ctx, decode) = (small(backend).shape(2, 1).start(), small(backend).start());
    let (sends, (readiness, _trigger)) = (ctx.send(1, FEW), Readiness::manual());
    let request = decode[0].request(sends[0].ticket(), FEW).after(readiness);
    let _receive = decode[0].request_and_receive_async(request).unwrap();
    decode[0].shutdown().unwrap();
    assert_eq!(send_causes(&ctx, sends), [Cause::ShutDown; 2]);
}

fn shutdown_races_submissions_from_other_threads(backend: Backend) {
    for round in 0..20 {
        let teams = [small(backend).start(), small(backend).start()];
        let [ctx, decode] = [&teams[0][0], &teams[1][0]];
        let serve = |id| -> Result<()> {
            let send =
                ctx.respond_and_send_async(SendRequest::new(id, ctx.pool().allocate(FEW)?))?;
            let request = ReceiveRequest::new(send.ticket().clone(), decode.pool().allocate(FEW)?);
            decode.request_and_receive_sync(request)?;
            Ok(send.wait().map(drop)?)
        };
        together(0..3, |thread| match thread {
            0 => {
                eventually("requests flow", || decode.metrics().receives.completed >= round / 2);
                teams[round as usize % 2][0].shutdown().unwrap();
            }
            _ => {
                let error = (thread << 32..).find_map(|id| serve(id).err()).unwrap();
                let expected = [Cause::ShutDown, Cause::PeerLost, Cause::Unreachable];
                assert!(expected.contains(&error.cause()), "{error}");
            }
        });
        eventually("all blocks are free", || {
            ctx.pool().usage().held + decode.pool().usage().held == 0
        });
    }
}

#[test]
fn shutdown_does_not_wait_for_a_frozen_peer() {
    let spec = small(Backend::Tcp).with(|it| (it.peer_timeout, it.drain_timeout) = (NEVER, SOON));
    let (decode, (_frozen, address)) = (spec.start(), listener());
    let receives = decode.receive(&Ticket::new(&address, 1), FEW);
    decode[0].shutdown().unwrap();
    assert_eq!(receive_causes(&decode, receives), [Cause::ShutDown]);
}

#[test]
fn the_engines_memory_is_let_go_and_later_requests_are_refused() {
    let layout = small(Backend::Tcp).layouts().remove(0);
    let (mut memory, watch) = (vec![0u8; layout.region_sizes()[0] as usize], Arc::new(()));
    let (address, bytes) = (memory.as_mut_ptr(), memory.len() as u64);
    // SAFETY: the region owns the vector, whose bytes stay where they are.
    let region = unsafe { Region::from_raw(Memory::Host, address, bytes, (memory, watch.clone())) };
    let pool = Pool::from_regions(layout, vec![region.unwrap()]).unwrap();
    let ctx = Transceiver::new(&pool, small(Backend::Tcp).config).unwrap();
    let send = |id| ctx.respond_and_send_async(SendRequest::new(id, pool.allocate(FEW).unwrap()));
    let (decode, first) = (small(Backend::Tcp).start(), send(1).unwrap());
    decode[0].receive(first.ticket(), FEW).wait().unwrap();
    let open = send(2).unwrap();
    ctx.shutdown().unwrap();
    let refused = send(3).unwrap_err();
    assert_eq!((refused.error().cause(), refused.is_quarantined()), (Cause::ShutDown, false));
    drop((first, open, refused, ctx, pool));
    assert_eq!(Arc::strong_count(&watch), 1);
    // A peer that leaves in good order is not counted as lost.
    eventually("gen hears of it", || closed(&decode[0], Cause::ShutDown) == 1);
}
