//! A peer that breaks the protocol loses its own connection, and nothing else happens.

use std::sync::Arc;

use kvferry::internals::backend::{Label, shm};
use kvferry::internals::wire;

use crate::rig::*;

type Script<'a> = &'a dyn Fn(&mut Mock);

#[test]
fn ctx_drops_the_sender_of_a_bad_frame_and_serves_the_others() {
    let ((ctx, proxy), decode) = (proxied(&small(Backend::Tcp)), small(Backend::Tcp).start());
    proxy[0].hold(in_flight);
    let (sends, receives) = begin(&ctx, &decode, 1, FEW);
    proxy[0].await_held(1);
    let direct = || Mock::welcomed(&proxy[0].behind).unwrap();
    let propose = || Frame::Propose { backend: "tcp".into(), terms: Mock::terms(Vec::new()) };
    let bind = |change: &dyn Fn(&mut Vec<_>)| {
        let mut frame = Mock::binding(&ctx[0]);
        if let Frame::Bind { routes, .. } = &mut frame {
            change(routes);
        }
        frame
    };
    let link = |peer: &mut Mock, bind| {
        peer.say(bind);
        peer.say(propose());
        peer.hear();
        peer.say(Frame::Commit { why: String::new() });
    };
    let label = Label { attempt: Attempt(1), index: 0 };
    let read = Frame::ToCtx(ToCtx::Read { id: 5, attempt: Attempt(1), digest: 0 });
    let scripts: [(Script, &str); 12] = [
        (&|peer| peer.write(&[0, 0, 0, 0]), "malformed"),
        (&|peer| peer.write(&[1, 0, 0, 0, 99]), "malformed"),
        (&|peer| peer.write(&[2, 0, 0, 0, 5, 5]), "stray bytes"),
        (&|peer| peer.say(Mock::ask(1, 1, FEW)), "out of turn"),
        (&|peer| peer.say(Frame::Commit { why: String::new() }), "out of turn"),
        (&|peer| peer.say(Frame::Chunk { label, bytes: u64::MAX }), "carries none"),
        (&|peer| peer.say(bind(&|routes| routes.insert(0, routes[0].clone()))), "routes overlap"),
        (&|peer| link(peer, bind(&|routes| routes[0].src = 99)), "names no buffer"),
        (&|peer| link(peer, bind(&|routes| routes[0].heads.end = 99)), "does not fit"),
        (
            &|peer| {
                peer.say(bind(&|_| {}));
                (0..9).for_each(|_| peer.say(propose()));
                (0..8).for_each(|_| drop(peer.hear()));
            },
            "too many proposals",
        ),
        (
            &|peer| {
                link(peer, bind(&|_| {}));
                (0..2).for_each(|_| peer.say(Mock::ask(5, 1, FEW)));
            },
            "a second ask",
        ),
        (
            &|peer| {
                link(peer, bind(&|_| {}));
                peer.say(Mock::ask(5, 1, FEW));
                peer.say(read.clone());
            },
            "before any offer",
        ),
    ];
    for (script, words) in scripts {
        let mut peer = direct();
        script(&mut peer);
        assert_error(&peer.hear_bye(), Cause::Protocol, words);
    }
    eventually("each is counted", || closed(&ctx[0], Cause::Protocol) == 12);
    proxy[0].release();
    complete(&ctx, &decode, sends, receives);
    assert_eq!((ctx[0].status().stopped, ctx[0].metrics().unclaimed), (None, 0));
}

#[test]
fn an_ask_for_tokens_outside_the_request_is_refused() {
    let ctx = small(Backend::Tcp).start();
    let (send, mut peer) = (ctx[0].send(1, FEW), Mock::as_gen(&ctx[0], ""));
    let mut ask = Mock::ask(1, 1, FEW);
    if let Frame::ToCtx(ToCtx::Ask(ask)) = &mut ask {
        Arc::make_mut(&mut ask.want).ranges[0][0].end = u32::MAX;
    }
    peer.say(ask);
    assert_error(&send_error(send), Cause::Protocol, "out of range");
    assert!(matches!(peer.hear(), Frame::ToGen(ToGen::Offer(_))));
    assert!(matches!(peer.hear(), Frame::ToGen(ToGen::Revoke { .. })));
}

/// Has a scripted ctx answer a receive, which must fail and leave the pool as it was.
fn answered(backend: Backend, script: impl FnOnce(&mut Mock, Attempt)) -> Error {
    let (decode, (listener, address)) = (small(backend).start(), listener());
    let segment = shm::Segment::create(decode[0].pool().regions()[0].bytes()).unwrap();
    let receive = decode[0].receive(&Ticket::new(&address, 1), FEW);
    let locators = wire::encode(&vec![segment.locator()]).unwrap();
    let connect_info = if backend == Backend::Shm { locators } else { Vec::new() };
    let mut ctx = Mock::as_ctx(&listener, &decode[0], connect_info);
    let attempt = ctx.hear_ask();
    script(&mut ctx, attempt);
    assert_eq!(receive.wait_timeout(PATIENCE), State::TransError);
    let error = receive.wait().unwrap_err().into();
    transfer(&small(backend).start(), &decode, 2, FEW);
    error
}

#[test]
fn block_numbers_from_ctx_are_checked_against_its_pool() {
    for (table, words) in [(vec![0, 1, 2, 64], "no block 64"), (vec![0, 1, 2], "not 3")] {
        let tables = vec![table.into_iter().map(Some).collect()];
        let error = answered(Backend::Shm, |ctx, attempt| ctx.offer(attempt, Some(tables)));
        assert_error(&error, Cause::Protocol, words);
    }
}

#[test]
fn a_chunk_of_the_wrong_size_does_not_land() {
    for bytes in [0, 1, 1 << 20] {
        let error = answered(Backend::Tcp, |ctx, attempt| {
            ctx.offer(attempt, None);
            ctx.chunk(attempt, bytes, 1);
        });
        assert_error(&error, Cause::Protocol, "size");
    }
}

#[test]
fn a_seal_without_bytes_completes_nothing() {
    for backend in [Backend::Tcp, Backend::Shm] {
        assert_error(&answered(backend, Mock::seal), Cause::Protocol, "a seal out of turn");
    }
    let error = answered(Backend::Tcp, |ctx, attempt| {
        ctx.offer(attempt, None);
        ctx.seal(attempt);
        ctx.say(Frame::Bye(Error::new(Cause::ShutDown, "done")));
    });
    assert_eq!(error.cause(), Cause::PeerLost);
}

#[test]
fn a_segment_smaller_than_its_layout_is_not_mapped() {
    let model = Geometry::attention(2, 4, 4096, Element::Bf16);
    let (decode, (listener, address)) =
        (spec(&model, Backend::Shm).paging(Paging::new(8, 8)).start(), listener());
    let receive = decode[0].receive(&Ticket::new(&address, 1), FEW);
    let (mut ctx, segment) = (Mock::discovered(&listener), shm::Segment::create(1).unwrap());
    ctx.say(Frame::Directory(vec![Mock::member(&listener, &decode[0])].into()));
    let terms = Mock::terms(wire::encode(&vec![segment.locator()]).unwrap());
    loop {
        match ctx.hear() {
            Frame::Bind { .. } => {}
            Frame::Propose { .. } => ctx.say(Frame::Accept(terms.clone())),
            Frame::ToCtx(ToCtx::Decline(_)) => break,
            other => panic!("gen went on with {other:?}"),
        }
    }
    assert_error(&receive_error(&decode[0], receive), Cause::Incompatible, "not what its layout");
}

#[test]
fn a_directory_must_fit_its_sender() {
    for members in [0, 2] {
        let (decode, (listener, address)) = (small(Backend::Tcp).start(), listener());
        let receive = decode[0].receive(&Ticket::new(&address, 1), FEW);
        let mut ctx = Mock::discovered(&listener);
        ctx.say(Frame::Directory(vec![Mock::member(&listener, &decode[0]); members].into()));
        assert_error(&receive_error(&decode[0], receive), Cause::Protocol, "directory");
    }
}

#[test]
fn a_peers_text_stays_one_short_printable_line() {
    let text = format!("a\n\u{1b}[2J\u{202e}{{}}%s{}", "x".repeat(100_000));
    let is_tame = |shown: &str| shown.starts_with("a??[2J?{}%sxx") && shown.len() == 512;
    // Encoded by hand, because the codec would clean it on the way out too.
    let error = answered(Backend::Tcp, |ctx, attempt| {
        let (to_gen, revoke, unknown_cause) = (15u8, 2u8, 200u8);
        let body = wire::encode(&(to_gen, revoke, attempt, unknown_cause, &text)).unwrap();
        ctx.write(&[&(body.len() as u32).to_le_bytes()[..], &body].concat());
    });
    assert!(error.cause() == Cause::Unknown && is_tame(error.detail()), "{error}");
    let ctx = small(Backend::Tcp).start();
    let _peer = Mock::as_gen(&ctx[0], &text);
    eventually("the link is up", || ctx[0].metrics().links == 1);
    assert!(is_tame(&ctx[0].status().links[0].why));
}
