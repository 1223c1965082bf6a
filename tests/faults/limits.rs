//! Each limit refuses what is past it, by name, and harms nothing that is within it.

use std::sync::Arc;

use kvferry::internals::layout::HeadRoute;
use kvferry::internals::wire::{self, Member};
use kvferry::limits::*;

use crate::rig::*;

fn tcp() -> Spec {
    small(Backend::Tcp)
}

#[test]
fn back_pressure_hands_the_lease_back() {
    let spec = tcp().with(|config| config.max_requests = 1);
    let ((ctx, proxy), decode) = (proxied(&spec), spec.start());
    proxy[0].hold(in_flight);
    let (sends, receives) = begin(&ctx, &decode, 1, FEW);
    let send = ctx[0].respond_and_send_async(SendRequest::new(2, ctx[0].prefill(2, FEW)));
    let receive = decode[0].request_and_receive_async(decode[0].request(&ctx[0].ticket(2), FEW));
    let (send, receive) = (send.unwrap_err(), receive.unwrap_err());
    assert_error(send.error(), Cause::Busy, "max_requests");
    assert_error(receive.error(), Cause::Busy, "max_requests");
    proxy[0].release();
    decode.received(receives);
    ctx.sent(sends);
    let send =
        ctx[0].respond_and_send_async(SendRequest::new(2, send.into_blocks().unwrap())).unwrap();
    let request = ReceiveRequest::new(send.ticket().clone(), receive.into_blocks().unwrap());
    complete(
        &ctx,
        &decode,
        vec![send],
        vec![decode[0].request_and_receive_async(request).unwrap()],
    );
    assert_eq!(ctx[0].metrics().sends.refused, [(Cause::Busy, 1)].into());
}

#[test]
fn clean_up_passes_when_every_limit_is_reached() {
    let spec = tcp().with(|it| (it.max_requests, it.max_unclaimed_asks, it.max_peers) = (2, 1, 1));
    let ((ctx, proxy), decode) = (proxied(&spec), spec.start());
    let parked = decode[0].receive(&ctx[0].ticket(3), FEW);
    eventually("the ask arrives", || ctx[0].metrics().unclaimed == 1);
    proxy[0].hold(in_flight);
    let ((send, receive), unwanted) = (begin_one(&ctx, &decode, 1, FEW), ctx[0].send(2, FEW));
    proxy[0].await_held(1);
    decode[0].decline(unwanted.ticket().clone());
    assert_eq!(send_error(unwanted).cause(), Cause::Declined);
    drop((receive, parked));
    assert_eq!(send_error(send).cause(), Cause::Cancelled);
    assert_eq!(send_error(ctx[0].send(3, FEW)).cause(), Cause::Cancelled);
}

#[test]
fn a_rejection_passes_when_ctx_is_full() {
    let (ctx, decode) = (tcp().with(|config| config.max_requests = 1).start(), tcp().start());
    let (_open, receive) = (ctx[0].send(1, FEW), decode[0].receive(&ctx[0].ticket(2), FEW));
    eventually("the ask arrives", || ctx[0].metrics().unclaimed == 1);
    ctx[0].reject(2);
    assert_eq!(receive_error(&decode[0], receive).cause(), Cause::Declined);
}

#[test]
fn unclaimed_asks_are_limited_for_each_peer() {
    let (ctx, decode) = (tcp().with(|config| config.max_unclaimed_asks = 3).start(), tcp().start());
    let mut eager = Mock::as_gen(&ctx[0], "");
    (1..=4).for_each(|id| eager.say(Mock::ask(id, id, FEW)));
    let Frame::ToGen(ToGen::Revoke { attempt: Attempt(4), reason }) = eager.hear() else {
        panic!("the fourth ask was not refused");
    };
    assert_error(&reason, Cause::Busy, "max_unclaimed_asks");
    let receives = decode.receive(&ctx[0].ticket(9), FEW);
    eventually("another peer's ask is kept", || ctx[0].metrics().unclaimed == 4);
    complete(&ctx, &decode, ctx.send(9, FEW), receives);
}

#[test]
fn ctx_turns_peers_away_until_there_is_room() {
    let (ctx, decode) = (tcp().with(|config| config.max_peers = 2).start(), tcp().start());
    let first = Mock::welcomed(ctx[0].address()).unwrap();
    let _hold = decode[0].hold(ctx[0].ticket(9)).unwrap();
    transfer(&ctx, &decode, 1, FEW);
    assert_error(&Mock::welcomed(ctx[0].address()).err().unwrap(), Cause::Busy, "max_peers");
    transfer(&ctx, &decode, 2, FEW);
    drop(first);
    eventually("the connection closes", || closed(&ctx[0], Cause::PeerLost) == 1);
    transfer(&ctx, &tcp().start(), 3, FEW);
}

#[test]
fn gen_dials_no_more_than_its_limit() {
    let decode = tcp().with(|config| config.max_peers = 2).start();
    let ctx = tcp().shape(4, 1).start();
    let error = receive_error(&decode[0], decode[0].receive(&ctx[0].ticket(1), FEW));
    assert_error(&error, Cause::Busy, "max_peers");
}

#[test]
fn silent_connections_give_way_to_a_real_peer() {
    let ctx = tcp().with(|config| config.max_half_open = 4).start();
    let mut silent: Vec<_> = (0..20).map(|_| Mock::connect(ctx[0].address())).collect();
    eventually("the oldest are closed", || closed(&ctx[0], Cause::Busy) == 16);
    transfer(&ctx, &tcp().start(), 1, FEW);
    assert_error(&silent[16].hear_bye(), Cause::Busy, "max_half_open");
}

#[test]
fn a_greeting_that_trickles_is_cut_off() {
    let ctx = tcp().with(|config| config.peer_timeout = SOON).start();
    let mut slow = Mock::connect(ctx[0].address());
    slow.write(&1000u32.to_le_bytes());
    for _ in 0..999 {
        slow.write(&[0]);
        std::thread::sleep(SOON / 10);
        if closed(&ctx[0], Cause::PeerLost) == 1 {
            return;
        }
    }
    panic!("the connection outlasted its time");
}

#[test]
fn a_long_frame_is_refused_by_its_prefix_alone() {
    let ctx = tcp().start();
    let peers = [Mock::connect(ctx[0].address()), Mock::welcomed(ctx[0].address()).unwrap()];
    for (mut peer, limit) in peers.into_iter().zip([MAX_GREETING_BYTES, MAX_FRAME_BYTES]) {
        peer.write(&(limit as u32 + 1).to_le_bytes());
        assert_error(&peer.hear_bye(), Cause::Protocol, &format!("the limit of {limit}"));
    }
}

/// An empty list is one byte on the wire and 24 in memory, so the frame limit is not enough.
#[test]
fn each_list_in_a_frame_has_a_limit() {
    let layout = Arc::new(tcp().layouts().remove(0));
    let offer = |tables, aux| {
        Frame::ToGen(ToGen::Offer(Offer { tables, aux, ..Offer::new(Attempt(1), Part::ALL) }))
    };
    let aux = |fill: &dyn Fn(&mut Aux)| {
        let mut aux = Aux::default();
        fill(&mut aux);
        offer(None, Some(aux.into()))
    };
    let ask = |groups| {
        let want = Arc::new(Want { tokens: 1, ranges: vec![Vec::new(); groups] });
        let rank_id = RankId { instance: 1, rank: 0, size: 1 };
        Frame::ToCtx(ToCtx::Ask(Ask {
            id: 1,
            attempt: Attempt(1),
            epoch: None,
            rank_id,
            want,
            receive: 1.into(),
            prefix: false,
            version_1: false,
        }))
    };
    let member = Member { address: String::new(), layout: layout.clone() };
    let head_route = HeadRoute { src: 0, dst: 0, heads: 0..1 };
    let lists: [(usize, &dyn Fn(usize) -> Frame); 8] = [
        (MAX_GROUPS, &ask),
        (MAX_GROUPS, &|n| offer(Some(vec![Vec::new(); n].into()), None)),
        (MAX_TEAM as usize, &|n| Frame::Gather(vec![Vec::new(); n])),
        (MAX_TEAM as usize, &|n| Frame::Directory(vec![member.clone(); n].into())),
        (MAX_LEGS, &|n| Frame::Bind {
            rank: 0,
            layout: layout.clone(),
            routes: vec![head_route.clone(); n],
        }),
        (MAX_AUX_BYTES / 4, &|n| aux(&|aux| aux.first_tokens = vec![0; n])),
        (MAX_AUX_BYTES / 4, &|n| aux(&|aux| aux.draft_tokens = vec![0; n])),
        (MAX_AUX_BYTES, &|n| aux(&|aux| aux.opaque = vec![0; n])),
    ];
    for (limit, frame) in lists {
        let decoded = |n| wire::decode::<Frame>(&wire::encode(&frame(n)).unwrap()).map(drop);
        assert_eq!(decoded(limit), Ok(()));
        assert_eq!(decoded(limit + 1).unwrap_err().cause(), Cause::Protocol);
    }
}

#[test]
fn a_peers_layout_is_held_to_the_same_limits() {
    let decoded = |groups: usize, buffers: usize| {
        let buffer = |layer| Buffer::new(layer as u32, Role::Key, Element::U8, 1);
        let lists = (vec![Group::new(1, 1); groups], Vec::from_iter((0..buffers).map(buffer)));
        wire::decode::<Layout>(&wire::encode(&lists).unwrap()).is_ok()
    };
    assert!(decoded(MAX_GROUPS, MAX_BUFFERS));
    assert!(!decoded(MAX_GROUPS + 1, 1) && !decoded(1, MAX_BUFFERS + 1) && !decoded(0, 0));
}

#[test]
fn a_peer_that_does_not_read_loses_only_its_own_link() {
    let (ctx, decode) = (tcp().with(|it| it.peer_timeout = SILENCE).start(), tcp().start());
    let (mut deaf, mut aux) = (Mock::as_gen(&ctx[0], ""), Aux::default());
    aux.first_tokens = vec![u32::MAX; MAX_AUX_BYTES / 4];
    let blocks = ctx[0].prefill(0, 1);
    let send = |id| {
        deaf.say(Frame::Pong);
        ctx[0].respond_and_send_async(SendRequest::new(id, blocks.clone()).with_aux(aux.clone()))
    };
    let ids = 0..(MAX_BACKLOG_BYTES / MAX_AUX_BYTES + 32) as u64;
    let mut sends: Vec<_> = ids.clone().map(send).collect();
    deaf.write(&ids.flat_map(|id| framed(&Mock::ask(id, id, 1))).collect::<Vec<_>>());
    assert_error(&send_error(sends.pop().unwrap().unwrap()), Cause::PeerLost, "does not read");
    drop((sends, blocks));
    transfer(&ctx, &decode, 9999, FEW);
}

#[test]
fn a_timeout_of_zero_is_refused_by_name() {
    let spec = tcp().with(|config| config.kv_transfer_timeout = Default::default());
    let refused = Transceiver::new(&pool(spec.layouts().remove(0), Storage::Host), spec.config);
    assert_error(&refused.unwrap_err(), Cause::InvalidInput, "kv_transfer_timeout");
    assert_eq!(Config::default().validate(), Ok(()));
}
