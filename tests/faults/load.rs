//! Many requests, many peers and long prompts. These check outcomes, and not speed.

use std::sync::Arc;

use kvferry::internals::layout::{Pairing, Plan, route};

use crate::rig::*;

on_tcp_and_shm!(
    ten_thousand_open_requests_from_64_peers,
    one_rank_receives_from_64_peers,
    a_128k_token_prompt_moves_through_80_layers,
    small_requests_overtake_a_huge_one,
);

fn ten_thousand_open_requests_from_64_peers(backend: Backend) {
    const EACH: u64 = 157;
    let spec = spec(&Geometry::mla(1, 8, Element::Bf16), backend);
    let ctx = spec.clone().paging(Paging::new(64 * EACH as u32, 1)).start();
    let spec = spec.paging(Paging::new(EACH as u32, 1));
    let peers: Vec<_> = (0..64).map(|_| spec.start()).collect();
    let sends: Vec<_> = (0..64 * EACH).map(|id| ctx[0].send(id, 1)).collect();
    assert_eq!(ctx[0].status().requests.len(), 10_048);
    let ask = |(send, peer): (&Sending, &Team)| peer[0].receive(send.ticket(), 1);
    let receives: Vec<_> = sends.iter().zip(peers.iter().cycle()).map(ask).collect();
    for (receive, peer) in receives.into_iter().zip(peers.iter().cycle()) {
        let received = receive.wait().unwrap();
        peer[0].expect(received.id(), received.blocks());
    }
    assert_eq!(ctx[0].check_context_transfer_status(Wait::ALL).completed.len(), 10_048);
    assert_eq!(ctx[0].metrics().links, 64);
    drop(sends);
    peers.iter().chain([&ctx]).for_each(Team::check);
}

fn one_rank_receives_from_64_peers(backend: Backend) {
    const EACH: u64 = 157;
    let spec = spec(&Geometry::mla(1, 8, Element::Bf16), backend);
    let decode = spec.clone().paging(Paging::new(64 * EACH as u32, 1)).start();
    let spec = spec.paging(Paging::new(EACH as u32, 1));
    let peers: Vec<_> = (0..64).map(|_| spec.start()).collect();
    let requests = || (0..64 * EACH).zip(peers.iter().cycle());
    let receives: Vec<_> =
        requests().map(|(id, ctx)| decode[0].receive(&ctx[0].ticket(id), 1)).collect();
    eventually("all have asked", || peers.iter().all(|ctx| ctx[0].metrics().unclaimed == EACH));
    assert_eq!((decode[0].metrics().receives.open, decode[0].metrics().links), (10_048, 64));
    let sends: Vec<_> = requests().map(|(id, ctx)| ctx[0].send(id, 1)).collect();
    for (send, receive) in sends.into_iter().zip(receives) {
        let received = receive.wait().unwrap();
        decode[0].expect(received.id(), received.blocks());
        send.wait().unwrap();
    }
    peers.iter().chain([&decode]).for_each(Team::check);
}

const PROMPT: u32 = 128 << 10;

#[test]
fn a_128k_token_llama_3_70b_plan_covers_40_gib() {
    let llama = Geometry::attention(80, 8, 128, Element::Bf16);
    let side = |tp, tokens_per_block| {
        let blocks = PROMPT / tokens_per_block;
        let tables = Arc::new(vec![(0..blocks).rev().map(Some).collect()]);
        (
            Spec::new(&llama).shape(tp, 1).paging(Paging::new(blocks, tokens_per_block)).layouts(),
            tables,
        )
    };
    let ((ctx, src), (decode, dst)) = (side(4, 16), side(8, 64));
    let want = Arc::new(Want { tokens: PROMPT, ranges: vec![Vec::from_iter(Some(0..PROMPT))] });
    let mut bytes = 0;
    for (rank, to) in (0..).zip(&decode) {
        for (from, routes) in ctx.iter().zip(route(to, rank, 8, &Vec::from_iter(&ctx)).unwrap()) {
            let pairing =
                Pairing::new((from.clone().into(), &[]), (to.clone().into(), &[]), &routes);
            let plan = Plan::new(
                pairing.unwrap().into(),
                want.clone(),
                PROMPT,
                Some(src.clone()),
                Some(dst.clone()),
            );
            let mut tiles = plan.unwrap().advance([&Part::ALL]).unwrap();
            while let Some(tile) = tiles.cut(1 << 20) {
                assert!(tile.bytes() <= 1 << 20);
                bytes += tile.bytes();
            }
        }
    }
    assert_eq!(bytes, 40 << 30);
}

/// One TP rank of that model, with heads of one byte so that it fits in memory.
fn a_128k_token_prompt_moves_through_80_layers(backend: Backend) {
    let spec = spec(&Geometry::attention(80, 1, 1, Element::U8), backend);
    let start = |block| spec.clone().paging(Paging::new(PROMPT / block, block)).start();
    let (ctx, decode) = (start(64), start(128));
    let mut noise = vec![0; PROMPT as usize + 160];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let buffers = || ctx[0].pool().layout().buffers().iter().zip(noise.windows(PROMPT as usize));
    let whole = |team: &Team| {
        let blocks = team[0].pool().layout().groups()[0].blocks;
        team[0].pool().claim(PROMPT, vec![(0..blocks).rev().map(Some).collect()]).unwrap()
    };
    let mut lease = whole(&ctx);
    buffers().for_each(|(buffer, values)| lease.write(buffer.layer, buffer.role, values).unwrap());
    let send = ctx[0].respond_and_send_async(SendRequest::new(1, lease)).unwrap();
    let request = ReceiveRequest::new(send.ticket().clone(), whole(&decode));
    let blocks = decode[0].request_and_receive_sync(request).unwrap().into_blocks();
    assert!(buffers().all(|(it, values)| blocks.read(it.layer, it.role).unwrap() == values));
}

/// A byte at a time, with checksums, makes the huge request long without making it large.
fn small_requests_overtake_a_huge_one(backend: Backend) {
    const TOKENS: u32 = 1 << 20;
    let spec = spec(&Geometry::attention(32, 2, 2, Element::U8), backend);
    let start = |order| {
        let paging = Paging::new(TOKENS / 1024 + 8, 1024).with_order(order);
        let pool =
            Pool::new(spec.clone().paging(paging).layouts().remove(0), Memory::Host).unwrap();
        let config = spec.clone().with(|it| (it.checksums, it.peer_timeout) = (true, 2 * SILENCE));
        Transceiver::new(&pool, config.config).unwrap()
    };
    let (ctx, decode) = (start(Order::Hnd), start(Order::Nhd));
    let begin = |id, tokens, keys: Option<[u8; 4]>| {
        let mut lease = ctx.pool().allocate(tokens).unwrap();
        keys.inspect(|keys| lease.write(31, Role::Key, keys).unwrap());
        let send = ctx.respond_and_send_async(SendRequest::new(id, lease)).unwrap();
        let request =
            ReceiveRequest::new(send.ticket().clone(), decode.pool().allocate(tokens).unwrap());
        (send, decode.request_and_receive_async(request).unwrap())
    };
    let (_send, huge) = begin(0, TOKENS, None);
    for id in 1..=3 {
        let (_send, small) = begin(id, 1, Some([id as u8; 4]));
        assert_eq!(small.wait().unwrap().blocks().read(31, Role::Key).unwrap(), [id as u8; 4]);
    }
    let mut caller = Mock::welcomed(ctx.address()).unwrap();
    caller.say(Frame::Discover);
    assert!(matches!(caller.hear(), Frame::Directory(_)));
    assert_eq!(huge.state(), State::InProgress);
    huge.cancel();
    assert!(!huge.wait().unwrap_err().is_quarantined());
}
