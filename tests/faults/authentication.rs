//! Who may connect, and what they learn before they have proved it.

use kvferry::internals::wire::{Greeting, Purpose};

use crate::rig::*;

on_tcp_and_shm!(only_the_same_secret_is_served);

fn knowing(backend: Backend, secret: Option<Secret>) -> Spec {
    small(backend).with(|config| config.secret = secret)
}

#[test]
fn the_default_is_loopback_and_any_other_address_needs_a_choice() {
    let pool = pool(small(Backend::Tcp).layouts().remove(0), Storage::Host);
    assert!(
        Transceiver::new(&pool, Config::default()).unwrap().address().starts_with("127.0.0.1:")
    );
    for address in ["0.0.0.0:0", "[::]:0"] {
        let config = small(Backend::Tcp).with(|config| config.listen = address.into()).config;
        assert_error(
            &Rendezvous::bind(address, &config).unwrap_err(),
            Cause::InvalidInput,
            "secret",
        );
        assert_error(&Transceiver::new(&pool, config).unwrap_err(), Cause::InvalidInput, "secret");
    }
}

#[test]
fn a_weak_secret_is_refused_and_none_is_printed() {
    assert_error(&Secret::new([1; 15]).unwrap_err(), Cause::InvalidInput, "16 bytes");
    assert_error(&Secret::new([0; 32]).unwrap_err(), Cause::InvalidInput, "zeros");
    assert_eq!(format!("{:?}", secret("a").unwrap()), "Secret(..)");
}

fn only_the_same_secret_is_served(backend: Backend) {
    for (ours, theirs) in [(secret("a"), secret("b")), (secret("a"), None), (None, secret("b"))] {
        let (ctx, proxy) = proxied(&knowing(backend, ours.clone()));
        let stranger = knowing(backend, theirs).start();
        let (sends, receives) = begin(&ctx, &stranger, 1, FEW);
        let error = receives.into_iter().next().unwrap().wait().unwrap_err().into();
        assert_error(&error, Cause::Unauthenticated, "secret");
        stranger.check();
        drop(stranger);
        use Frame::{Bye, Challenge, Hello, Pong, Proof};
        let greets =
            |it: &_| matches!(it, Hello { .. } | Challenge { .. } | Proof(_) | Bye(_) | Pong);
        assert!(proxy[0].seen().iter().all(greets), "{:?}", proxy[0].seen());
        // The stranger's failure has not touched the send.
        let decode = knowing(backend, ours).start();
        let receives = decode.receive(sends[0].ticket(), FEW);
        complete(&ctx, &decode, sends, receives);
    }
}

#[test]
fn nothing_but_the_greeting_is_answered_before_it_is_over() {
    let ctx = knowing(Backend::Shm, secret("a")).start();
    let send = ctx[0].send(1, FEW);
    let propose = Frame::Propose { backend: "shm".into(), terms: Mock::terms(Vec::new()) };
    for frame in
        [Frame::Discover, Mock::binding(&ctx[0]), propose, Mock::ask(1, 1, FEW), Frame::Ping]
    {
        for after_hello in [false, true] {
            let mut stranger = Mock::connect(ctx[0].address());
            if after_hello {
                stranger.say(Greeting::dial(Purpose::Link, None).unwrap().1);
                assert!(matches!(stranger.hear(), Frame::Challenge { .. }));
            }
            stranger.say(frame.clone());
            assert_error(&stranger.hear_bye(), Cause::Protocol, "greeting");
        }
    }
    assert_eq!(send.state(), State::InProgress);
}

#[test]
fn a_recorded_greeting_convinces_neither_side() {
    let spec = knowing(Backend::Tcp, secret("a"));
    let ((ctx, proxy), decode) = (proxied(&spec), spec.start());
    transfer(&ctx, &decode, 1, FEW);
    let [hello, challenge, gens_proof, ctxs_proof] =
        proxy[0].seen().first_chunk().cloned().unwrap();

    let mut caller = Mock::connect(&proxy[0].behind);
    caller.say(hello);
    assert_ne!(caller.hear(), challenge);
    caller.say(gens_proof);
    assert_eq!(caller.hear_bye().cause(), Cause::Unauthenticated);

    // Nor does gen take its own proof, sent back.
    for proof in [Some(ctxs_proof), None] {
        let (listener, address) = listener();
        let receive = decode[0].receive(&Ticket::new(&address, 2), FEW);
        let mut called = Mock::accept(&listener);
        called.hear();
        called.say(challenge.clone());
        let its_own = called.hear();
        called.say(proof.unwrap_or(its_own));
        assert_eq!(receive_error(&decode[0], receive).cause(), Cause::Unauthenticated);
    }
}

#[test]
fn another_wire_version_or_service_is_named() {
    let ctx = small(Backend::Tcp).start();
    let answer = |magic, oldest, newest, purpose| {
        let mut caller = Mock::connect(ctx[0].address());
        caller.say(Frame::Hello { magic, oldest, newest, purpose, nonce: [0; 32] });
        match caller.hear() {
            Frame::Challenge { version, .. } => Ok(version),
            other => Err(other.out_of_turn("a challenge")),
        }
    };
    assert_eq!(answer(*b"KVFY", 1, 9, Purpose::Link), Ok(2));
    assert_eq!(answer(*b"KVFY", 1, 1, Purpose::Link), Ok(1));
    assert_error(
        &answer(*b"KVFY", 3, 9, Purpose::Link).unwrap_err(),
        Cause::Incompatible,
        "3 to 9",
    );
    assert_error(&answer(*b"KVFY", 1, 1, Purpose::Team).unwrap_err(), Cause::Incompatible, "port");
    assert_error(&answer(*b"HTTP", 1, 1, Purpose::Link).unwrap_err(), Cause::Protocol, "greeting");
}

#[test]
fn a_team_is_joined_only_with_its_secret() {
    let config = |word| knowing(Backend::Tcp, secret(word)).config;
    let rendezvous = Rendezvous::bind("127.0.0.1:0", &config("a")).unwrap();
    let address = rendezvous.address().to_string();
    let first = std::thread::spawn(|| rendezvous.accept(2));
    let join = |word| TcpAllGather::join(&address, 1, 2, &config(word));
    assert_eq!(join("b").unwrap_err().cause(), Cause::Unauthenticated);
    join("a").unwrap();
    first.join().unwrap().unwrap();
}
