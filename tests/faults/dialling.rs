//! Whom gen dials, what it checks there, and who shares a dial's failure.

use crate::rig::*;

fn tcp() -> Spec {
    small(Backend::Tcp)
}

fn serving(model: Option<&str>) -> Spec {
    tcp().with(|config| config.model = model.map(Into::into))
}

fn allowing(networks: &[&str]) -> Spec {
    tcp().with(|config| config.allowed_peers = Some(networks.iter().map(|&it| it.into()).collect()))
}

fn refusal(spec: Spec) -> Error {
    Transceiver::new(&pool(spec.layouts().remove(0), Storage::Host), spec.config).unwrap_err()
}

#[test]
fn a_receive_does_not_inherit_the_failure_of_an_older_dial() {
    let ((ctx, proxy), decode) = (proxied(&tcp()), tcp().start());
    proxy[0].hold(|frame| matches!(frame, Frame::Challenge { .. }));
    let old = decode[0].receive(&ctx[0].ticket(1), FEW);
    proxy[0].await_held(1);
    let (sends, receives) = begin(&ctx, &decode, 2, FEW);
    // The driver takes requests in order, so once this fails the second has joined the dial.
    decode[0].receive(&Ticket::new(&vacant_address(), 3), FEW).wait().unwrap_err();
    proxy[0].cut();
    assert_eq!(old.wait().unwrap_err().error().cause(), Cause::Unreachable);
    complete(&ctx, &decode, sends, receives);
}

#[test]
fn models_are_compared_when_both_sides_name_one() {
    let ctx = serving(Some("m@2")).shape(2, 1).start();
    let stale = serving(Some("m@1")).start();
    let (sends, mut receives) = begin(&ctx, &stale, 1, FEW);
    let errors = ctx.each_with(sends, |_, send| send_error(send));
    for error in errors.iter().chain([&receive_error(&stale[0], receives.remove(0))]) {
        assert_error(error, Cause::Incompatible, "model: ctx has `m@2`, gen has `m@1`");
    }
    transfer(&ctx, &serving(Some("m@2")).start(), 2, FEW);
    transfer(&ctx, &serving(None).start(), 3, FEW);
    transfer(&serving(None).start(), &stale, 4, FEW);
}

#[test]
fn a_model_has_a_limit() {
    let longest = "é".repeat(limits::MAX_MODEL_BYTES / 2);
    transfer(&serving(Some(&longest)).start(), &serving(Some(&longest)).start(), 1, FEW);
    for model in [String::new(), longest + "x"] {
        assert_error(&refusal(serving(Some(&model))), Cause::InvalidInput, "1 to 512");
    }
}

#[test]
fn a_wildcard_is_not_advertised() {
    let advertising = |name: &str| tcp().with(|config| config.advertise = Some(name.into()));
    for name in
        ["0.0.0.0", "0.0.0.0:56", "::", "[::]", "[::]:56", "[0::0]:56", "::ffff:0.0.0.0", "0"]
    {
        assert_error(&refusal(advertising(name)), Cause::InvalidInput, "wildcard");
    }
    for name in ["10.0.0.0:56", "[::1]:56", "node0:56"] {
        assert_eq!(advertising(name).start()[0].address(), name);
    }
}

#[test]
fn a_ticket_outside_allowed_peers_is_not_dialled() {
    let (ctx, decode) = (tcp().start(), allowing(&["127.0.0.2", "fd00::/8"]).start());
    for host in ["127.0.0.1", "localhost"] {
        let ticket = Ticket::new(&ctx[0].address().replace("127.0.0.1", host), 1);
        let error = receive_error(&decode[0], decode[0].receive(&ticket, FEW));
        assert_error(&error, Cause::Unreachable, "outside allowed_peers");
    }
    let named = Ticket::new(&ctx[0].address().replace("127.0.0.1", "localhost"), 2);
    let decode = allowing(&["127.0.0.0/24"]).start();
    complete(&ctx, &decode, ctx.send(2, FEW), decode.receive(&named, FEW));
    let metrics = ctx[0].metrics();
    assert!(metrics.links == 1 && metrics.closed_connections.is_empty(), "{metrics:?}");
}

#[test]
fn a_directory_cannot_send_gen_outside_allowed_peers() {
    let (ctx, proxy) = proxied(&tcp().shape(2, 1));
    let ticket = ctx[0].ticket(1);
    let decode = allowing(&[ticket.address().rsplit_once(':').unwrap().0]).start();
    let error = receive_error(&decode[0], decode[0].receive(&ticket, FEW));
    assert_error(&error, Cause::Unreachable, "outside allowed_peers");
    assert!(!proxy[0].seen().is_empty() && proxy[1].seen().is_empty());
}

#[test]
fn allowed_peers_takes_only_addresses_and_networks() {
    for entry in ["", "localhost", "10.0.0.0/33", "10.0.0.1:56"] {
        assert_error(&refusal(allowing(&["::1", entry])), Cause::InvalidInput, "allowed_peers");
    }
}

#[test]
#[ignore = "needs UCX"]
fn ucx_is_loaded_only_when_a_link_needs_it() {
    alone(|| {
        let is_loaded = || std::fs::read_to_string("/proc/self/maps").unwrap().contains("/libucp");
        let with = |backends: &[Backend]| tcp().with(|it| it.backends = backends.into()).start();
        let ctx = with(Backend::ALL);
        transfer(&ctx, &with(Backend::ALL), 1, FEW);
        let decode = with(&[Backend::Ucx, Backend::Tcp]);
        assert!(!is_loaded());
        assert_eq!(transfer(&ctx, &decode, 2, FEW)[0][0].backend, Backend::Ucx);
        assert!(is_loaded());
    });
}
