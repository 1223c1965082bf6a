//! `tcp` links whose large chunks cross further sockets, in slices.

use std::time::Duration;

use kvferry::internals::backend::Label;
use kvferry::internals::wire::{self, Greeting, Purpose};
use libc::{SIGKILL, SIGSTOP};

use crate::rig::*;

/// A request to a [`large`] rank that is one chunk, of 2 MiB.
const ONE_CHUNK: u32 = 16;
/// One that is more chunks than a link has in flight: 16 MiB.
const SOME: u32 = 128;

fn with_sockets(count: u32) -> Spec {
    large(Backend::Tcp).with(|config| config.tcp_sockets = Some(count))
}

fn count(proxy: &Proxy, wanted: impl Fn(&Frame) -> bool) -> usize {
    proxy.seen().iter().filter(|it| wanted(it)).count()
}

/// Has gen dial the data sockets, and waits until it says how that went.
#[track_caller]
fn dial(ctx: &Team, decode: &Team, proxy: &Proxy, id: u64, joined: bool) {
    let verdicts = || count(proxy, |it| *it == Frame::Joined(joined));
    let before = verdicts();
    transfer(ctx, decode, id, ONE_CHUNK);
    eventually("gen has dialled", || verdicts() > before);
}

/// Two ranks whose data sockets are up.
fn joined(spec: &Spec) -> (Team, Team, Proxy) {
    let ((ctx, mut proxy), decode) = (proxied(spec), spec.start());
    dial(&ctx, &decode, &proxy[0], 100, true);
    (ctx, decode, proxy.remove(0))
}

/// Opens a request, and holds one data socket inside the first chunk.
fn stall(ctx: &Team, decode: &Team, proxy: &Proxy) -> (Sending, Receiving) {
    proxy.stall_a_data_socket(100_000);
    let ends = begin_one(ctx, decode, 1, SOME);
    proxy.await_held(1);
    ends
}

/// Moves a request, and checks that the data sockets carried all of it.
#[track_caller]
fn transfer_in_slices(ctx: &Team, decode: &Team, proxy: &Proxy, id: u64) {
    let carried = || proxy.sliced().iter().sum::<usize>() as u64;
    let before = carried();
    let bytes = transfer(ctx, decode, id, SOME)[0][0].bytes;
    assert!(carried() - before >= bytes);
}

#[test]
fn data_sockets_are_dialled_at_the_first_large_chunk_and_share_it_equally() {
    let ((ctx, proxy), decode) = (proxied(&with_sockets(8)), with_sockets(4).start());
    transfer(&ctx, &decode, 1, 4);
    assert_eq!(count(&proxy[0], |it| matches!(it, Frame::Hello { .. })), 1);
    dial(&ctx, &decode, &proxy[0], 2, true);
    transfer(&ctx, &decode, 3, MANY);
    assert_eq!(proxy[0].sliced(), [8 << 20; 4]);
    transfer(&ctx, &decode, 4, 4);
    assert_eq!(proxy[0].sliced(), [8 << 20; 4], "a small chunk stays on the link's socket");
    for rank in [&ctx[0], &decode[0]] {
        assert!(rank.status().links[0].transport.contains("4 data sockets"));
        assert_eq!((rank.metrics().links, rank.metrics().closed_connections.len()), (1, 0));
    }
}

#[test]
fn host_pools_have_no_data_sockets_unless_asked() {
    for (ctx, decode) in [(None, None), (Some(4), Some(1))] {
        let spec = |wish| large(Backend::Tcp).with(|config| config.tcp_sockets = wish);
        let ((ctx, proxy), decode) = (proxied(&spec(ctx)), spec(decode).start());
        transfer(&ctx, &decode, 1, ONE_CHUNK);
        assert_eq!(decode[0].status().links[0].transport, "the link's socket");
        assert_eq!(count(&proxy[0], |it| matches!(it, Frame::Chunk { .. })), 8);
    }
}

#[test]
fn uneven_slices_are_resharded_and_pass_their_checksums() {
    let model = Geometry::attention(3, 4, 4099, Element::Bf16);
    let spec = spec(&model, Backend::Tcp).with(|config| config.secret = secret("right"));
    let (ctx, proxies) = proxied(&spec.clone().shape(2, 1).paging(Paging::new(16, 8)));
    let decode = spec.shape(1, 2).paging(Paging::new(24, 5));
    let decode = decode.with(|it| (it.tcp_sockets, it.checksums) = (Some(7), true)).start();
    transfer(&ctx, &decode, 1, 41);
    for proxy in &proxies {
        eventually("both gens join", || count(proxy, |it| *it == Frame::Joined(true)) == 2);
    }
    let shipped: u64 = transfer(&ctx, &decode, 2, 43).iter().flatten().map(|it| it.bytes).sum();
    assert_eq!(proxies.iter().flat_map(Proxy::sliced).sum::<usize>() as u64, shipped);
}

#[test]
fn sliced_and_inline_chunks_of_many_requests_keep_their_order() {
    let (ctx, decode, proxy) = joined(&with_sockets(3));
    let open = |(id, tokens)| begin(&ctx, &decode, id, tokens);
    let requests: Vec<_> = (1..).zip([33, 1, 70, 7, 8, 35, 2, 65]).map(open).collect();
    for (sends, receives) in requests {
        decode.received(receives);
        ctx.sent(sends);
    }
    decode.check();
    assert!(count(&proxy, |it| matches!(it, Frame::SlicedChunk { .. })) >= 7);
}

#[test]
fn checksums_find_a_bit_that_a_data_socket_flips() {
    let (ctx, decode, proxy) = joined(&with_sockets(4).with(|config| config.checksums = true));
    proxy.corrupt();
    let (_send, receive) = begin_one(&ctx, &decode, 1, ONE_CHUNK);
    assert_eq!(receive_error(&decode[0], receive).cause(), Cause::ChecksumMismatch);
    assert_eq!(proxy.sliced(), [512 << 10; 4]);
}

#[test]
fn a_cancel_inside_a_slice_waits_for_nobody_and_keeps_the_link() {
    for side in [Side::Gen, Side::Ctx] {
        let (ctx, decode, proxy) = joined(&with_sockets(4));
        let (send, receive) = stall(&ctx, &decode, &proxy);
        let rank = if side == Side::Gen { &decode[0] } else { &ctx[0] };
        rank.cancel_request(side, 1);
        assert_eq!(send_error(send).cause(), Cause::Cancelled);
        // Ctx's word may be behind a chunk that gen has no room for.
        if side == Side::Ctx {
            proxy.release();
        }
        assert_eq!(receive_error(&decode[0], receive).cause(), Cause::Cancelled);
        proxy.release();
        transfer_in_slices(&ctx, &decode, &proxy, 2);
        assert!(decode[0].metrics().closed_connections.is_empty());
    }
}

/// Both ends fail, and the next link gets data sockets of its own.
fn loses_its_link(spec: &Spec, fault: impl FnOnce(&Proxy), words: &str) {
    let ((ctx, proxy), decode) = (proxied(&with_sockets(4)), spec.start());
    dial(&ctx, &decode, &proxy[0], 100, true);
    let (send, receive) = stall(&ctx, &decode, &proxy[0]);
    fault(&proxy[0]);
    assert_error(&receive_error(&decode[0], receive), Cause::PeerLost, words);
    assert_eq!(send_error(send).cause(), Cause::PeerLost);
    eventually("the link goes", || ctx[0].metrics().links + decode[0].metrics().links == 0);
    proxy[0].release();
    dial(&ctx, &decode, &proxy[0], 2, true);
    transfer_in_slices(&ctx, &decode, &proxy[0], 3);
}

#[test]
fn a_data_socket_that_is_cut_loses_its_link() {
    loses_its_link(&with_sockets(4), Proxy::cut_a_data_socket, "data socket");
}

#[test]
fn a_data_socket_that_stalls_loses_its_link() {
    let spec = with_sockets(4).with(|config| config.peer_timeout = SILENCE);
    loses_its_link(&spec, |_| (), "a data socket was silent");
}

#[test]
fn a_link_whose_data_sockets_are_refused_does_without() {
    let faults: [fn(&Proxy); 4] = [
        |proxy| proxy.hold(|it| matches!(it, Frame::Join { index: 2, .. })),
        |proxy| {
            proxy.edit(|frame| {
                if let Frame::Join { token, .. } = frame {
                    *token ^= 1;
                }
            })
        },
        |proxy| {
            proxy.edit(|frame| {
                if let Frame::Join { index: index @ 3, .. } = frame {
                    *index = 4;
                }
            })
        },
        |proxy| {
            proxy.edit(|frame| {
                if let Frame::Hello { purpose: Purpose::Data, nonce, .. } = frame {
                    nonce[0] ^= 1;
                }
            })
        },
    ];
    for fault in faults {
        let decode = with_sockets(4).with(|config| config.peer_timeout = SILENCE).start();
        let (ctx, proxy) = proxied(&with_sockets(4));
        fault(&proxy[0]);
        dial(&ctx, &decode, &proxy[0], 1, false);
        transfer(&ctx, &decode, 2, ONE_CHUNK);
        assert_eq!(proxy[0].sliced(), []);
        assert!(decode[0].metrics().closed_connections.is_empty());
    }
}

/// The connect info of an end on the host that wants two sockets.
fn connect_info(token: u64) -> Vec<u8> {
    wire::encode(&(Some(2u32), false, token)).unwrap()
}

/// A gen whose link may have two data sockets, and the link's token.
fn mock_gen(ctx: &Rank) -> (Mock, u64) {
    let mut mock = Mock::welcomed(ctx.address()).unwrap();
    mock.say(Mock::binding(ctx));
    mock.say(Frame::Propose { backend: "tcp".into(), terms: Mock::terms(connect_info(0)) });
    let Frame::Accept(terms) = mock.hear() else { panic!("ctx takes tcp") };
    mock.say(Frame::Commit { why: String::new() });
    (mock, wire::decode::<(Option<u32>, bool, u64)>(&terms.connect_info).unwrap().2)
}

fn greeted(ctx: &Rank, secret: Option<Secret>) -> Result<Mock> {
    let (greeting, hello) = Greeting::dial(Purpose::Data, secret.as_ref())?;
    let mut mock = Mock::connect(ctx.address());
    mock.say(hello);
    mock.greet(greeting).map(|()| mock)
}

#[test]
fn a_data_socket_needs_the_secret_the_token_and_a_free_place() {
    let ctx = small(Backend::Tcp).start();
    let (mut link, token) = mock_gen(&ctx[0]);
    let answer = |frame| {
        let mut socket = greeted(&ctx[0], None).unwrap();
        socket.say(frame);
        socket.hear()
    };
    let refusal = |frame| answer(frame).out_of_turn("Bye");
    assert_eq!(greeted(&ctx[0], secret("other")).err().unwrap().cause(), Cause::Unauthenticated);
    assert_eq!(answer(Frame::Join { token, index: 0 }), Frame::Join { token, index: 0 });
    for (token, index) in [(token ^ 1, 1), (token, 0), (token, 2), (token, u32::MAX)] {
        assert_error(&refusal(Frame::Join { token, index }), Cause::Protocol, "no link waits");
    }
    assert_error(&refusal(Frame::Discover), Cause::Protocol, "expected Join");
    link.say(Frame::Joined(true));
    assert_error(&link.hear_bye(), Cause::Protocol, "has not joined");
    assert_error(&refusal(Frame::Join { token, index: 1 }), Cause::Protocol, "no link waits");
}

#[test]
fn a_caller_without_the_secret_cannot_join() {
    let ctx = small(Backend::Tcp).with(|config| config.secret = secret("right")).start();
    assert_eq!(greeted(&ctx[0], None).err().unwrap().cause(), Cause::Unauthenticated);
    let mut hasty = Mock::connect(ctx[0].address());
    hasty.say(Greeting::dial(Purpose::Data, None).unwrap().1);
    assert!(matches!(hasty.hear(), Frame::Challenge { .. }));
    hasty.say(Frame::Join { token: 0, index: 0 });
    assert!(!hasty.hear_bye().detail().contains("no link waits"));
}

#[test]
fn the_frames_of_data_sockets_end_a_link_out_of_turn() {
    let (rank, label) = (small(Backend::Tcp).start(), Label { attempt: Attempt(1), index: 0 });
    let sliced = Frame::SlicedChunk { label, bytes: u64::MAX };
    for last in [Frame::Joined(false), Frame::Join { token: 0, index: 0 }, sliced.clone()] {
        let (mut link, _) = mock_gen(&rank[0]);
        link.say(Frame::Joined(false));
        link.say(last);
        assert_error(&link.hear_bye(), Cause::Protocol, "out of turn");
    }
    let (listener, address) = listener();
    let receive = rank[0].receive(&Ticket::new(&address, 1), FEW);
    Mock::as_ctx(&listener, &rank[0], connect_info(7)).say(sliced);
    assert_eq!(receive_error(&rank[0], receive).cause(), Cause::Protocol);
}

#[test]
fn a_version_1_gen_is_offered_no_data_sockets() {
    let ctx = small(Backend::Tcp).with(|config| config.tcp_sockets = Some(4)).start();
    let dial = |purpose| {
        let (greeting, hello) = Greeting::listen(purpose, None).only_version(1).into_dialler()?;
        let mut mock = Mock::connect(ctx[0].address());
        mock.say(hello);
        mock.greet(greeting).map(|()| mock)
    };
    assert_error(&dial(Purpose::Data).err().unwrap(), Cause::Incompatible, "wire version");
    let (mut mock, mut bind) = (dial(Purpose::Link).unwrap(), Vec::new());
    assert!(matches!(mock.hear(), Frame::Welcome(_)));
    wire::append_frame_in(1, &Mock::binding(&ctx[0]), &mut bind).unwrap();
    mock.write(&bind);
    mock.say(Frame::Propose { backend: "tcp".into(), terms: Mock::terms(Vec::new()) });
    assert!(matches!(mock.hear(), Frame::Accept(terms) if terms.connect_info.is_empty()));
    mock.say(Frame::Commit { why: String::new() });
    eventually("the link is up", || ctx[0].metrics().links == 1);
    assert_eq!(ctx[0].status().links[0].transport, "the link's socket");
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// This process's threads that dial or serve data sockets.
fn threads() -> usize {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = tasks.flat_map(|task| std::fs::read_to_string(task.path().join("comm")));
    names.filter(|name| ["kvferry-data", "kvferry-dial"].contains(&name.trim())).count()
}

#[test]
fn idle_data_sockets_have_no_threads_and_close_with_their_link() {
    alone(|| {
        let (ctx, proxy) = proxied(&with_sockets(4));
        let decode = with_sockets(4).start();
        dial(&ctx, &decode, &proxy[0], 100, true);
        let ends = stall(&ctx, &decode, &proxy[0]);
        assert!(threads() > 0);
        proxy[0].release();
        complete(&ctx, &decode, vec![ends.0], vec![ends.1]);
        eventually("the threads end", || threads() == 0);
        transfer_in_slices(&ctx, &decode, &proxy[0], 2);

        let (ctx, before) = (with_sockets(4).start(), descriptors());
        let decode = with_sockets(4).start();
        let unlinked = descriptors();
        transfer(&ctx, &decode, 1, ONE_CHUNK);
        eventually("each end has five sockets", || descriptors() == unlinked + 10);
        drop(decode);
        eventually("all is closed", || (descriptors(), threads()) == (before, 0));
    });
}

#[test]
fn shutdown_waits_neither_for_a_dial_nor_for_a_slice() {
    alone(|| {
        let spec = with_sockets(4).with(|config| config.peer_timeout = NEVER);
        let ((ctx, proxy), decode) = (proxied(&spec), spec.start());
        proxy[0].hold(|it| matches!(it, Frame::Hello { purpose: Purpose::Data, .. }));
        transfer(&ctx, &decode, 1, ONE_CHUNK);
        proxy[0].await_held(1);
        assert_eq!((threads(), decode[0].shutdown()), (1, Ok(())));

        let (ctx, decode, proxy) = joined(&spec);
        let _ends = stall(&ctx, &decode, &proxy);
        assert_eq!([decode[0].shutdown(), ctx[0].shutdown()], [Ok(()), Ok(())]);
        eventually("the threads end", || threads() == 0);
    });
}

/// Ctx offers all but the last token, so that the request cannot complete before the signal.
fn send_nearly_all(ctx: &Team, line: &mut Line) -> Streaming {
    let sends = ctx.send(100, ONE_CHUNK);
    line.say(sends[0].ticket());
    ctx.sent(sends);
    let request = SendRequest::new(1, ctx[0].prefill(1, MANY));
    let mut stream = ctx[0].respond_and_stream(request).unwrap();
    stream.mark_ready(0..2, MANY - 1, None);
    line.say(stream.ticket());
    stream
}

fn receive_nearly_all(decode: &Team, line: &mut Line) -> Receiving {
    let before = descriptors();
    decode.received(decode.receive(&line.hear().parse().unwrap(), ONE_CHUNK));
    eventually("the dial ends", || (descriptors(), threads()) == (before + 5, 0));
    decode[0].receive(&line.hear().parse().unwrap(), MANY)
}

/// The peer, in another process, gets the signal as soon as this side moves slices.
fn outlives(side: Side, signal: i32) {
    let mut peer = Process::start(|line| {
        let rank = with_sockets(4).start();
        let _send = (side == Side::Gen).then(|| send_nearly_all(&rank, line));
        let _receive = (side == Side::Ctx).then(|| receive_nearly_all(&rank, line));
        line.hear();
    });
    let timeout = if signal == SIGKILL { NEVER } else { SILENCE };
    let rank = with_sockets(4).with(|config| config.peer_timeout = timeout).start();
    let before = descriptors();
    let send = (side == Side::Ctx).then(|| send_nearly_all(&rank, &mut peer.line));
    let receive = (side == Side::Gen).then(|| receive_nearly_all(&rank, &mut peer.line));
    eventually("slices move", || threads() > 0);
    peer.signal(signal);
    if let Some(stream) = send {
        eventually("the send fails", || stream.state() == State::TransError);
        assert_eq!(send_error(stream.cancel()).cause(), Cause::PeerLost);
    }
    if let Some(receive) = receive {
        assert_eq!(receive_error(&rank[0], receive).cause(), Cause::PeerLost);
    }
    eventually("all of the peer is gone", || (descriptors(), threads()) == (before, 0));
    rank.check();
}

#[test]
fn gen_outlives_a_ctx_that_is_killed_among_slices() {
    alone(|| outlives(Side::Gen, SIGKILL));
}

#[test]
fn gen_outlives_a_ctx_that_is_stopped_among_slices() {
    alone(|| outlives(Side::Gen, SIGSTOP));
}

#[test]
fn ctx_outlives_a_gen_that_is_killed_among_slices() {
    alone(|| outlives(Side::Ctx, SIGKILL));
}

#[test]
fn ctx_outlives_a_gen_that_is_stopped_among_slices() {
    alone(|| outlives(Side::Ctx, SIGSTOP));
}

#[test]
fn a_cancel_on_a_slow_link_fails_no_other_request() {
    for sockets in [1, 4] {
        let spec = with_sockets(sockets).with(|config| config.peer_timeout = SILENCE);
        let ((ctx, proxy), decode) = (proxied(&spec), spec.start());
        if sockets > 1 {
            dial(&ctx, &decode, &proxy[0], 100, true);
        }
        let is_chunk = |it: &_| matches!(it, Frame::Chunk { .. } | Frame::SlicedChunk { .. });
        let before = count(&proxy[0], is_chunk);
        proxy[0].pause_at_each_chunk(SILENCE / 12);
        let (send, receive) = begin_one(&ctx, &decode, 1, SOME);
        eventually("chunks move", || count(&proxy[0], is_chunk) > before + 1);
        std::thread::sleep(SILENCE / 12);
        let (sends, receives) = begin(&ctx, &decode, 2, ONE_CHUNK);
        decode[0].cancel_request(Side::Gen, 1);
        receives[0].wait_timeout(2 * SILENCE);
        proxy[0].pause_at_each_chunk(Duration::ZERO);
        decode.received(receives);
        ctx.sent(sends);
        assert_eq!(receive_error(&decode[0], receive).cause(), Cause::Cancelled);
        assert_eq!(send_error(send).cause(), Cause::Cancelled);
    }
}

#[test]
fn a_shutdown_among_slices_is_not_a_lost_peer() {
    for _ in 0..30 {
        let (ctx, decode) = (with_sockets(4).start(), with_sockets(4).start());
        transfer(&ctx, &decode, 100, SOME);
        let (send, _receive) = begin_one(&ctx, &decode, 1, MANY);
        std::thread::sleep(Duration::from_millis(4));
        decode[0].shutdown().unwrap();
        assert_ne!(send.wait().err().map(|it| it.error().cause()), Some(Cause::PeerLost));
    }
}
