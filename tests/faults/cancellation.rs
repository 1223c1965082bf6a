//! Giving a request up at any moment harms neither the engine's blocks nor its team.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Waker};

use crate::rig::*;

on_tcp_and_shm!(no_byte_lands_after_the_owner_is_dropped);

/// An engine's guard on its blocks.
struct Owner<F: FnMut()>(F);

impl<F: FnMut()> Drop for Owner<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

fn counted() -> (Arc<()>, impl Fn() -> bool) {
    let owner = Arc::new(());
    let weak = Arc::downgrade(&owner);
    (owner, move || weak.strong_count() == 0)
}

fn poll_once(future: impl Future) {
    assert!(pin!(future).poll(&mut Context::from_waker(Waker::noop())).is_pending());
}

fn no_byte_lands_after_the_owner_is_dropped(backend: Backend) {
    let (ctx, decode) = (large(backend).start(), large(backend).start());
    transfer(&ctx, &decode, 0, 1);
    for id in 1..4 {
        let (send, (dropped, dump)) = (ctx[0].send(id, MANY), mpsc::channel());
        let pool = decode[0].pool().clone();
        // The dump is refused while the ledger still gives any block a writer.
        let owner = Owner(move || dropped.send(pool.dump(0).unwrap()).unwrap());
        let request =
            ReceiveRequest::new(send.ticket().clone(), decode[0].lease(0, MANY).with_owner(owner));
        let receive = decode[0].request_and_receive_async(request).unwrap();
        receive.wait_timeout(std::time::Duration::from_millis(id));
        drop(receive.into_future());
        let at_the_drop = dump.recv_timeout(PATIENCE).unwrap();
        drop(send.wait());
        assert!(decode[0].pool().dump(0).unwrap() == at_the_drop);
    }
}

#[test]
fn blocks_come_back_only_after_their_readiness_event() {
    let (ctx, decode) = (small(Backend::Tcp).start(), small(Backend::Tcp).start());
    let (cleared, clear) = Readiness::manual();
    let request = decode[0].request(&ctx[0].ticket(1), FEW).after(cleared);
    let receive = decode[0].request_and_receive_async(request).unwrap();
    receive.cancel();
    // The decline waits on ctx, so this send fails within its submission.
    eventually("the decline waits", || ctx[0].metrics().unclaimed == 1);
    let (filled, fill) = Readiness::manual();
    let request = SendRequest::new(1, ctx[0].prefill(1, FEW)).after(filled);
    let send = ctx[0].respond_and_send_async(request).unwrap();
    assert_eq!((send.wait_timeout(SOON), receive.state()), (State::InProgress, State::InProgress));

    fill.fire();
    clear.fail(Error::new(Cause::Backend, "the kernel failed"));
    assert_eq!(send_error(send).cause(), Cause::Cancelled);
    assert_eq!(receive_error(&decode[0], receive).cause(), Cause::Cancelled);
    ctx.check();
    decode.check();
}

#[test]
fn a_refusal_hands_its_blocks_back_without_waiting_for_their_event() {
    let (ctx, (owner, is_dropped)) = (small(Backend::Tcp).start(), counted());
    let (_open, (filled, fill)) = (ctx[0].send(1, FEW), Readiness::manual());
    let request = SendRequest::new(1, ctx[0].prefill(1, FEW).with_owner(owner)).after(filled);
    let refused = ctx[0].respond_and_send_async(request).unwrap_err();
    assert_eq!(refused.error().cause(), Cause::DuplicateId);
    let blocks = refused.into_blocks().unwrap();
    fill.fire();
    assert!(!is_dropped());
    drop(blocks);
    assert!(is_dropped());
}

#[test]
fn polls_report_a_quarantine_and_its_end_and_the_owner_outlasts_it() {
    let decode = small(Backend::Tcp).with(|config| config.drain_timeout = SOON).start();
    let ((cleared, clear), (owner, is_dropped)) = (Readiness::manual(), counted());
    let lease = decode[0].lease(0, FEW).with_owner(owner);
    let request = ReceiveRequest::new(Ticket::new(&vacant_address(), 1), lease).after(cleared);
    let receive = decode[0].request_and_receive_async(request).unwrap();
    receive.cancel();
    let report = decode[0].check_gen_transfer_status(Wait::ALL);
    assert_eq!((report.failed.len(), report.quarantined, report.released), (1, vec![1], vec![]));
    let failed = receive.wait().unwrap_err();
    assert!(failed.is_quarantined() && failed.duration() >= SOON && !is_dropped());
    assert_eq!(decode[0].status().quarantined.len(), 4);

    clear.fire();
    assert!(is_dropped());
    assert_eq!(decode[0].check_gen_transfer_status(Wait::NONE).released, [1]);
    assert_eq!(decode[0].check_gen_transfer_status(Wait::NONE), Report::default());
    decode.check();
}

#[test]
fn a_stream_that_has_failed_still_waits_for_a_later_event() {
    let (ctx, decode) = (small(Backend::Tcp).start(), small(Backend::Tcp).start());
    let ((filled, fill), (owner, is_dropped)) = (Readiness::manual(), counted());
    let request = SendRequest::new(1, ctx[0].prefill(1, FEW).with_owner(owner));
    let stream = ctx[0].respond_and_stream(request).unwrap();
    decode[0].decline(stream.ticket().clone());
    eventually("the stream fails", || stream.state() == State::TransError);
    assert!(stream.finish(None, Some(filled)).wait().unwrap_err().is_quarantined());
    ctx[0].shutdown().unwrap();
    assert!(!is_dropped());
    fill.fire();
    assert!(is_dropped());
    assert_eq!(ctx[0].check_context_transfer_status(Wait::NONE).released, [1]);
}

#[test]
fn a_wait_by_reference_can_be_dropped() {
    let (ctx, decode) = (small(Backend::Tcp).start(), small(Backend::Tcp).start());
    let mut receive = decode[0].receive(&ctx[0].ticket(1), FEW);
    poll_once(receive.ended());
    let send = ctx[0].send(1, FEW);
    assert_eq!(pollster::block_on(receive.ended()), State::Completed);
    let (received, sent) = (decode.received(vec![receive]), send.wait().unwrap());
    assert!(!received[0].duration().is_zero() && !sent.duration().is_zero());
}

#[test]
fn handles_dropped_in_any_order_harm_no_team() {
    let timeout = 2 * SILENCE;
    let ctx =
        small(Backend::Tcp).shape(2, 1).with(|it| it.agreement_timeout = timeout).start_builtin();
    let decode = small(Backend::Tcp).start();
    let all_end =
        || eventually("the request ends", || ctx.iter().all(|it| it.status().requests.is_empty()));
    for (id, polled) in (0..).zip([[false, false], [true, false], [false, true]]) {
        for (mut send, polled) in ctx.send(id, FEW).into_iter().zip(polled) {
            polled.then(|| poll_once(send.ended()));
        }
        all_end();
    }
    // One rank drops its handle, and the other keeps its own for longer than a round may take.
    let mut sends = ctx.send(3, FEW);
    drop(sends.remove(0));
    all_end();
    assert_eq!(send_error(sends.remove(0)).cause(), Cause::Cancelled);
    transfer(&ctx, &decode, 4, FEW);
}

#[test]
fn shutdown_interrupts_the_built_in_all_gather() {
    for rank in 0..2 {
        let ctx =
            small(Backend::Tcp).shape(2, 1).with(|it| it.agreement_timeout = NEVER).start_builtin();
        let send = ctx[rank].send(1, FEW);
        assert_eq!(send.wait_timeout(3 * SOON), State::InProgress);
        ctx[rank].shutdown().unwrap();
        assert_eq!(send_error(send).cause(), Cause::ShutDown);
    }
}
