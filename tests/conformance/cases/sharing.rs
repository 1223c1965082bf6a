//! One prompt that serves more than one whole receive: prefixes, forks and later turns.

use kvferry::{Cause, Order, Paging, ReceiveRequest, SendRequest};

use crate::route::Route;
use crate::support::{Team, complete, dense};
use crate::{failure, models};

fn receive_prefix(decode: &Team, ticket: &kvferry::Ticket, tokens: u32) -> Vec<kvferry::Receiving> {
    let request = |rank: &crate::support::Rank| rank.request(ticket, tokens).prefix();
    decode.iter().map(|rank| rank.request_and_receive_async(request(rank)).unwrap()).collect()
}

pub fn a_prefix_of_a_send(route: Route) {
    let model = models::small();
    let ctx = route.ctx(&model).shape(2, 1).start();
    let decode =
        route.decode(&model).shape(1, 2).paging(Paging::new(32, 6).with_order(Order::Nhd)).start();
    for (id, tokens) in (0..).zip([1, 16, 29, 45]) {
        let sends = ctx.send(id, 45);
        let receives = receive_prefix(&decode, sends[0].ticket(), tokens);
        complete(&ctx, &decode, sends, receives);
    }
}

pub fn state_and_dropped_windows_have_no_prefix(route: Route) {
    for (model, tokens, cause) in [
        (models::hybrid_mamba(), 44, Cause::Incompatible),
        (models::windowed(), 20, Cause::Gap),
        (models::small(), 46, Cause::Incompatible),
    ] {
        let (ctx, decode) = route.pair(&model);
        let send = ctx[0].send(1, 45);
        let receive = receive_prefix(&decode, send.ticket(), tokens).remove(0);
        decode[0].write_off(failure(receive.wait(), cause).into_blocks().unwrap());
        failure(send.wait(), cause);
        ctx.check();
        decode.check();
    }
}

pub fn several_receives_of_one_send(route: Route) {
    let model = models::small();
    let ctx = route.ctx(&model).shape(2, 1).start();
    let (forking, other) = (route.decode(&model).shape(1, 2).start(), route.decode(&model).start());
    let sends = ctx.each(|rank| {
        rank.respond_and_send_async(SendRequest::new(7, rank.prefill(7, 45)).with_receivers(4))
            .unwrap()
    });
    for (team, ids) in [(&forking, 1..4), (&other, 1..2)] {
        team.each(|rank| {
            let request = |id| rank.request(sends[0].ticket(), 45).with_id(id);
            let receives: Vec<_> =
                ids.clone().map(|id| rank.request_and_receive_async(request(id))).collect();
            receives
                .into_iter()
                .for_each(|it| rank.expect(7, it.unwrap().wait().unwrap().blocks()));
        });
        team.check();
    }
    ctx.sent(sends);
    ctx.check();
}

pub fn decode_appends_and_sends_on(route: Route) {
    // The middle rank also sends, so it needs the memory of the route's ctx.
    let [ctx, decode] = [(); 2].map(|()| route.ctx(&models::small()).start());
    let next = route.decode(&models::small()).start();
    let send = ctx[0].send(1, 30);
    let blocks = decode[0].receive(send.ticket(), 30).wait().unwrap().into_blocks();

    let shared = blocks.clone();
    let blocks = blocks.try_into_lease().expect_err("a clone reads the blocks");
    drop(shared);
    let mut lease = blocks.try_into_lease().unwrap();
    let mut tables = lease.tables().to_vec();
    assert_eq!(lease.allocate_more(29).unwrap_err().cause(), Cause::InvalidInput);
    tables[0].extend_from_within(..1);
    assert_eq!(lease.claim_more(37, tables.clone()).unwrap_err().cause(), Cause::BlockInUse);
    tables[0][4] = decode[0].tables(0, 1)[0][0];
    lease.claim_more(37, tables).unwrap();
    lease.allocate_more(50).unwrap();
    assert_eq!(decode[0].pool().usage().held, 7);
    for buffer in decode[0].pool().layout().buffers() {
        lease.write_tokens(buffer.layer, buffer.role, 30..50, &dense(1, buffer, 30..50)).unwrap();
    }

    let onward = decode[0].respond_and_send_async(SendRequest::new(1, lease)).unwrap();
    let request = ReceiveRequest::new(onward.ticket().clone(), next[0].lease(0, 50));
    next[0].expect(1, next[0].request_and_receive_sync(request).unwrap().blocks());
    drop((onward.wait().unwrap(), send.wait().unwrap()));
    decode[0].assert_idle();
    next.check();
}
