//! More work than a link can carry, and peers that take none of theirs.

use std::time::Duration;

use kvferry::limits::{MAX_AUX_BYTES, MAX_BACKLOG_BYTES, MAX_TOKENS};

use crate::rig::*;

const DEADLINE: Duration = Duration::from_secs(4);

/// Opens `count` requests for one prompt, and returns the cause of each that fails.
fn flood(
    ctx: &Transceiver,
    decode: &Transceiver,
    prompt: &Filled,
    count: u64,
    adjust: fn(SendRequest) -> SendRequest,
) -> Vec<Option<Cause>> {
    let begin = |id| {
        let send =
            ctx.respond_and_send_async(adjust(SendRequest::new(id, prompt.clone()))).unwrap();
        let lease = decode.pool().allocate(prompt.tokens()).unwrap();
        let request = ReceiveRequest::new(send.ticket().clone(), lease);
        (send, decode.request_and_receive_async(request).unwrap())
    };
    let keys = prompt.read(0, Role::Key).unwrap();
    let end = |(send, receive): (Sending, Receiving)| {
        let (sent, received) = (send.wait(), receive.wait());
        match received {
            Ok(received) => {
                assert!(received.blocks().read(0, Role::Key).unwrap() == keys);
                // A streamed link's seal comes before gen's Read, which can miss ctx's deadline.
                if let Err(failed) = sent {
                    assert_eq!(failed.error().cause(), Cause::TimedOut);
                    assert!(matches!(received.shipments()[0].backend, Backend::Tcp | Backend::Ucx));
                }
                None
            }
            Err(failed) => Some(failed.error().cause()),
        }
    };
    let causes = (0..count).map(begin).collect::<Vec<_>>().into_iter().map(end).collect();
    assert_eq!(decode.pool().usage().held, 0);
    causes
}

#[track_caller]
fn assert_shed(ctx: &Transceiver, causes: &[Option<Cause>]) {
    let shed = causes.iter().filter(|&&cause| cause == Some(Cause::Overloaded)).count();
    assert!(causes[0].is_none() && shed > 0, "{causes:?}");
    assert!(ctx.metrics().sends.failed.contains_key(&Cause::Overloaded));
}

/// A rank whose pool is not filled. On the host it costs nothing until it is used.
fn lazy(spec: &Spec, paging: Paging) -> Transceiver {
    let layout = spec.clone().paging(paging).layouts().remove(0);
    let memory = if spec.storage == Storage::Cuda { Memory::Cuda(0) } else { Memory::Host };
    Transceiver::new(&Pool::new(layout, memory).unwrap(), spec.config.clone()).unwrap()
}

fn random_prompt(ctx: &Transceiver, tokens: u32, token_bytes: usize) -> Filled {
    let mut lease = ctx.pool().allocate(tokens).unwrap();
    let mut keys = vec![0; tokens as usize * token_bytes];
    fastrand::Rng::with_seed(1).fill(&mut keys);
    lease.write(0, Role::Key, &keys).unwrap();
    lease.into_filled()
}

#[test]
fn a_slow_link_completes_its_oldest_requests_and_sheds_the_rest() {
    let spec = large(Backend::Tcp).with(|config| config.kv_transfer_timeout = DEADLINE);
    let ((ctx, proxy), decode) = (proxied(&spec), lazy(&spec, Paging::new(400, 8)));
    // A request is 1 MiB, which takes at least 40 ms.
    proxy[0].pause_at_each_chunk(Duration::from_millis(10));
    assert_shed(
        &ctx[0],
        &flood(&ctx[0], &decode, &random_prompt(&ctx[0], 8, 32 << 10), 400, |it| it),
    );
}

/// Unlike orders make gen copy a byte at a time.
fn flood_the_host(backend: Backend, adjust: fn(SendRequest) -> SendRequest) {
    let spec = spec(&Geometry::attention(1, 512, 1, Element::U8), backend);
    let tokens = if cfg!(debug_assertions) { 128 } else { 1024 };
    let hasty = spec.clone().with(|config| config.kv_transfer_timeout = DEADLINE);
    let ctx = lazy(&hasty, Paging::new(1, tokens).with_order(Order::Hnd));
    let decode = lazy(&spec, Paging::new(4000, tokens).with_order(Order::Nhd));
    assert_shed(&ctx, &flood(&ctx, &decode, &random_prompt(&ctx, tokens, 512), 4000, adjust));
}

#[test]
fn a_mapped_link_sheds_by_the_deadline_of_ctx() {
    flood_the_host(Backend::Shm, |it| it);
}

#[test]
#[ignore = "needs UCX"]
fn a_ucx_link_sheds_by_the_deadline_of_ctx() {
    flood_the_host(Backend::Ucx, |it| it);
}

#[test]
fn a_send_with_an_ask_timeout_is_shed_by_its_transfer_timeout() {
    flood_the_host(Backend::Shm, |it| it.with_ask_timeout(1000 * DEADLINE));
}

/// One multiprocessor copies a byte at a time.
fn flood_a_gpu(backend: Backend) {
    const TOKENS: u32 = 4096;
    let spec = spec(&Geometry::attention(1, 512, 1, Element::U8), backend)
        .storage(Storage::Cuda)
        .with(|config| (config.kv_transfer_timeout, config.gpu_share) = (DEADLINE, 0.001));
    let ctx = lazy(&spec, Paging::new(1, TOKENS).with_order(Order::Hnd));
    let decode = lazy(&spec, Paging::new(2000, TOKENS).with_order(Order::Nhd));
    let causes = flood(&ctx, &decode, &random_prompt(&ctx, TOKENS, 512), 2000, |it| it);
    assert_shed(&ctx, &causes);
    let failures = || causes.iter().flatten();
    let [shed, late] =
        [Cause::Overloaded, Cause::TimedOut].map(|it| failures().filter(|&&by| by == it).count());
    assert!(shed > late && shed + late == failures().count(), "{causes:?}");
}

#[test]
#[ignore = "needs a GPU with 8 GiB free"]
fn gpu_pools_shed_on_cuda() {
    flood_a_gpu(Backend::Cuda);
}

#[test]
#[ignore = "needs a GPU with 8 GiB free"]
fn gpu_pools_shed_on_tcp() {
    flood_a_gpu(Backend::Tcp);
}

#[test]
fn a_backlog_of_aux_data_waits_for_its_link() {
    let count = (MAX_BACKLOG_BYTES / MAX_AUX_BYTES + 16) as u64;
    let spec = small(Backend::Tcp).paging(Paging::new(count as u32, 1));
    let ((ctx, decode), mut aux) = ((spec.start(), spec.start()), Aux::default());
    // Tokens are quicker to encode than opaque bytes.
    aux.first_tokens = vec![1; MAX_AUX_BYTES / 4];
    let send = |id| SendRequest::new(id, ctx[0].prefill(id, 1)).with_aux(aux.clone());
    let sends: Vec<_> =
        (0..count).map(|id| ctx[0].respond_and_send_async(send(id)).unwrap()).collect();
    let receives: Vec<_> = sends.iter().map(|send| decode[0].receive(send.ticket(), 1)).collect();
    for (send, receive) in sends.into_iter().zip(receives) {
        let received = receive.wait().unwrap();
        assert!(received.aux() == &aux && send.wait().is_ok());
        decode[0].expect(received.id(), received.blocks());
    }
    decode.check();
}

/// Gen wants the last token alone, which keeps the copy short. Ctx offers its whole table.
#[test]
fn the_longest_prompt_moves_at_one_token_a_block() {
    let spec = spec(&Geometry::mla(1, 1, Element::U8), Backend::Shm);
    let layout = spec.clone().paging(Paging::new(MAX_TOKENS, 1)).layouts().remove(0);
    let ctx = Transceiver::new(&pool(layout, Storage::Host), spec.config.clone()).unwrap();
    let decode = lazy(&spec, Paging::new(1, 1));
    let table = (0..MAX_TOKENS).map(Some).collect();
    let blocks = ctx.pool().claim(MAX_TOKENS, vec![table]).unwrap().into_filled();
    let send = ctx.respond_and_send_async(SendRequest::new(1, blocks)).unwrap();
    let mut table = vec![None; MAX_TOKENS as usize];
    table[MAX_TOKENS as usize - 1] = Some(0);
    let lease = decode.pool().claim(MAX_TOKENS, vec![table]).unwrap();
    drop(
        decode.request_and_receive_sync(ReceiveRequest::new(send.ticket().clone(), lease)).unwrap(),
    );
    assert_eq!(decode.pool().dump(0).unwrap(), [BLANK]);
}

#[test]
fn stalled_peers_leave_staging_memory_for_a_live_one() {
    serve_past_stalled_peers(Storage::Host);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_stalled_peers_leave_staging_memory_for_a_live_one() {
    serve_past_stalled_peers(Storage::Cuda);
}

/// No timeout frees the stalled peers' chunks, so the live request ends only by spare memory.
fn serve_past_stalled_peers(storage: Storage) {
    const TOKENS: u32 = 1 << 16;
    // Scattered blocks of 128 bytes must be packed.
    let spec = spec(&Geometry::attention(1, 1, 64, Element::Bf16), Backend::Tcp)
        .paging(Paging::new(TOKENS + FEW, 1))
        .storage(storage)
        .with(|config| (config.peer_timeout, config.staging_bytes) = (NEVER, 64 << 20));
    let (ctx, decode) = (spec.start(), spec.start());
    let blocks = ctx[0].prefill(0, TOKENS);
    let stall = |id| {
        let mut peer = Mock::as_gen(&ctx[0], "");
        peer.say(Mock::ask(id, id, TOKENS));
        (ctx[0].respond_and_send_async(SendRequest::new(id, blocks.clone())).unwrap(), peer)
    };
    let stalled: Vec<_> = (1..=32).map(stall).collect();
    std::thread::sleep(SILENCE);
    let (send, receive) = begin_one(&ctx, &decode, 99, FEW);
    assert_eq!(receive.wait_timeout(PATIENCE), State::Completed);
    decode.received(vec![receive]);
    decode.check();
    assert!(send.wait().is_ok() && stalled.iter().all(|(it, _)| it.state() == State::InProgress));
}
