//! `ucx` over verbs. `.ci/rdma` runs these one at a time, in a guest that has soft-RoCE.
//!
//! A test's own ranks use the device `rxe_near`, and its children's use `rxe_far`.

mod fabric;
#[allow(dead_code)]
#[path = "../faults/rig/process.rs"]
mod process;
#[path = "../support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use fabric::{Harm, Holdings, messages, registrations};
use kvferry::*;
use process::{Line, Process};
use support::*;

/// Long enough for an emulated processor on a loaded machine.
const PEER_TIMEOUT: Duration = Duration::from_secs(6);
/// The tokens in 1 MiB, which is four chunks.
const LONG: u32 = 64;

fn spec() -> Spec {
    Spec::new(&Geometry::attention(1, 4, 1024, Element::Bf16)).paging(Paging::new(8, 8)).with(
        |it| {
            (it.backends, it.staging_bytes) = (vec![Backend::Ucx, Backend::Tcp], 64 << 20);
        },
    )
}

fn tiny() -> Spec {
    Spec { geometry: Geometry::attention(2, 4, 16, Element::Bf16), ..spec() }
}

fn watchful(spec: Spec) -> Spec {
    spec.with(|config| config.peer_timeout = PEER_TIMEOUT)
}

/// A rank in a child process, which does what it is told.
struct Far {
    process: Process,
    id: u32,
}

impl Far {
    /// A test must start its children before anything else, and all alike.
    fn start(spec: Spec, wrapper: &str) -> Self {
        let wrapper = format!("env UCX_NET_DEVICES=rxe_far:1 {wrapper}");
        let wrapper: Vec<_> = wrapper.split_whitespace().collect();
        let mut process = Process::start_under(&wrapper, |line| Self::obey(&spec.start()[0], line));
        Self { id: process.line.hear().parse().unwrap(), process }
    }

    fn obey(rank: &Rank, line: &mut Line) {
        let (mut sends, mut streams, mut receives) = (Vec::new(), Vec::new(), Vec::new());
        line.say(std::process::id());
        loop {
            let order = line.hear();
            let [verb, name, tokens] = order.split(' ').collect::<Vec<_>>()[..] else { return };
            let tokens = tokens.parse().unwrap();
            match verb {
                "send" => {
                    sends.drain(..).for_each(|send: Sending| drop(send.wait()));
                    sends.push(rank.send(name.parse().unwrap(), tokens));
                    line.say(sends[0].ticket());
                }
                "stream" => {
                    streams.push(send_nearly_all(rank, name.parse().unwrap()));
                    line.say(streams[0].ticket());
                }
                "receive" => {
                    sends.drain(..).for_each(|send: Sending| drop(send.wait()));
                    line.say(fetch(rank, &name.parse().unwrap(), tokens).transport);
                }
                "count" => line.say(rank.metrics().failed_setups[&name.parse().unwrap()]),
                _ => {
                    receives.push(begin_to_receive(rank, &name.parse().unwrap()));
                    line.say("bytes land");
                }
            }
        }
    }

    fn ask(&mut self, verb: &str, name: impl std::fmt::Display, tokens: u32) -> String {
        self.process.line.say(format_args!("{verb} {name} {tokens}"));
        self.process.line.hear()
    }

    fn send(&mut self, id: u64, tokens: u32) -> Ticket {
        self.ask("send", id, tokens).parse().unwrap()
    }
}

/// Receives a request, checks every byte of the pool, and returns the newest link.
fn fetch(decode: &Rank, ticket: &Ticket, tokens: u32) -> LinkStatus {
    let received = decode.receive(ticket, tokens).wait().unwrap();
    decode.expect(received.id(), received.blocks());
    drop(received);
    decode.check();
    decode.status().links.pop().unwrap()
}

/// Such a request cannot complete before a fault.
fn send_nearly_all(ctx: &Rank, id: u64) -> Streaming {
    let mut stream = ctx.respond_and_stream(SendRequest::new(id, ctx.prefill(id, LONG))).unwrap();
    stream.mark_ready(0..1, LONG - 1, None);
    stream
}

/// Returns as soon as the first bytes have landed.
fn begin_to_receive(decode: &Rank, ticket: &Ticket) -> Receiving {
    let lease = decode.lease(0, LONG);
    let block = u64::from(lease.tables()[0][0].unwrap());
    let offset = block * decode.pool().layout().buffers()[0].block_stride;
    let first = decode.pool().regions()[0].address().wrapping_add(offset as usize).cast::<u64>();
    // SAFETY: the word is aligned and inside the pool, and a torn value does no harm.
    let read = || unsafe { first.read_volatile() };
    let (before, request) = (read(), ReceiveRequest::new(ticket.clone(), lease));
    let receive = decode.request_and_receive_async(request).unwrap();
    eventually("bytes land", || read() != before);
    receive
}

/// The rank expects no byte to land from now on.
#[track_caller]
fn failure(decode: &Rank, receive: Receiving) -> Error {
    let failed = receive.wait().unwrap_err();
    let error = failed.error().clone();
    decode.write_off(failed.into_blocks().expect("no quarantine"));
    error
}

#[track_caller]
fn assert_on_verbs(transport: &str) {
    assert!(transport.starts_with("rc_verbs/rxe_"), "{transport}");
}

#[track_caller]
fn assert_gave_way(link: &LinkStatus, words: &str) {
    assert!(link.backend == Some(Backend::Tcp) && link.why.contains(words), "{link:?}");
}

fn own_holdings() -> Holdings {
    Holdings::of(std::process::id(), "rxe_near")
}

#[test]
#[ignore = "needs soft-RoCE"]
fn resharding_registers_nothing_after_the_first_request() {
    let (ctx, decode) = (spec().shape(2, 1).start(), spec().paging(Paging::new(2, 32)).start());
    let cold = registrations();
    transfer(&ctx, &decode, 0, LONG);
    let warm = registrations();
    for (id, tokens) in (1..).zip([LONG, 1, 17, 63, 40]) {
        assert_eq!(transfer(&ctx, &decode, id, tokens)[0].len(), 2);
    }
    decode[0].status().links.iter().for_each(|link| assert_on_verbs(&link.transport));
    assert!(cold < warm && warm == registrations(), "{cold}, {warm}, {}", registrations());
}

#[test]
#[ignore = "needs soft-RoCE"]
fn gen_fetches_chunks_by_rdma_reads() {
    let (mut ctx, decode) = (Far::start(spec(), ""), spec().start());
    let before = messages("rxe_near");
    assert_on_verbs(&fetch(&decode[0], &ctx.send(1, LONG), LONG).transport);
    // The request alone would take 128 of UCX's messages.
    let received = messages("rxe_near") - before;
    assert!((1..64).contains(&received), "{received} messages");
}

/// UCX would release them on an event that soft-RoCE repeats, and so now and then crash.
#[test]
#[ignore = "needs soft-RoCE"]
fn plain_soft_roce_keeps_closed_queue_pairs() {
    let mut ctx = Far::start(tiny(), "env -u LD_PRELOAD -u UCX_IB_ASYNC_EVENTS");
    for id in 0..3 {
        assert_on_verbs(&fetch(&tiny().start()[0], &ctx.send(id, 8), 8).transport);
    }
    assert_eq!(Holdings::of(ctx.id, "rxe_far").queue_pairs, 3);
}

#[test]
#[ignore = "needs soft-RoCE"]
fn a_further_link_costs_little() {
    const PEERS: usize = 9;
    // The hub has UCX's own queue sizes, and a link in each direction with each peer.
    let mut hub = Far::start(tiny(), "env -u UCX_CONFIG_DIR");
    let join = |id| {
        let peer = tiny().start();
        assert_on_verbs(&fetch(&peer[0], &hub.send(id, 8), 8).transport);
        let sends = peer.send(id, 8);
        assert_on_verbs(&hub.ask("receive", sends[0].ticket(), 8));
        peer.sent(sends);
        (peer, [0, PEERS as u64 - 1].contains(&id).then(|| Holdings::of(hub.id, "rxe_far")))
    };
    let peers: Vec<_> = (0..PEERS as u64).map(join).collect();
    let (first, last, links) = (peers[0].1.unwrap(), peers[PEERS - 1].1.unwrap(), 2 * (PEERS - 1));
    println!("2 links: {first:?}; {} links: {last:?}", links + 2);
    assert_eq!((first.contexts, last.contexts), (1, 1));
    assert!(first.pinned_kib > 0 && last.pinned_kib <= first.pinned_kib + links * 4096);
    assert!(last.descriptors <= first.descriptors + links * 3);
}

#[test]
#[ignore = "needs soft-RoCE"]
fn a_dead_fabric_gives_way_leaks_nothing_and_is_tried_again() {
    let (mut ctx, cut) = (Far::start(tiny(), ""), Harm::cut());
    let decode = watchful(tiny()).start();
    let failures = || decode[0].metrics().failed_setups[&Backend::Ucx];
    assert_gave_way(&fetch(&decode[0], &ctx.send(1, 8), 8), "test bytes did not arrive");
    assert_eq!(failures(), 1);
    let holdings = |ctx: &Far| [own_holdings(), Holdings::of(ctx.id, "rxe_far")];
    eventually("the endpoints go", || holdings(&ctx).iter().all(|it| it.queue_pairs == 0));
    let before = holdings(&ctx);
    assert_eq!(before.map(|it| it.contexts), [1, 1]);
    eventually("a trial fails", || failures() == 2);
    eventually("the trial leaves nothing", || holdings(&ctx) == before);
    drop(cut);
    eventually("the link on tcp is retired", || decode[0].metrics().links == 0);
    assert_on_verbs(&fetch(&decode[0], &ctx.send(2, 8), 8).transport);
}

#[test]
#[ignore = "needs soft-RoCE"]
fn a_fabric_that_dies_is_noticed_within_the_peer_timeout() {
    let mut ctx = Far::start(spec(), "");
    let (decode, slow) = (watchful(spec()).start(), Harm::slow());
    let receive = begin_to_receive(&decode[0], &ctx.ask("stream", 1, LONG).parse().unwrap());
    std::mem::forget(slow);
    let (cut, began) = (Harm::cut(), Instant::now());
    let error = failure(&decode[0], receive);
    let took = began.elapsed();
    println!("after {took:?}: {error}");
    // UCX itself gives up after half a minute or more. The slack is for the emulator.
    assert!(error.detail().contains("nothing crosses") && took < 2 * PEER_TIMEOUT);
    drop(cut);
    // What was on its way must not land now.
    let mut ctx = Far::start(spec(), "");
    assert_on_verbs(&fetch(&decode[0], &ctx.send(2, 8), 8).transport);
}

#[test]
#[ignore = "needs soft-RoCE"]
fn gen_outlives_ctx_killed_in_set_up_and_in_mid_transfer() {
    let [mut early, mut late, mut last] = [(); 3].map(|()| Far::start(spec(), ""));
    let (decode, cut) = (spec().start(), Harm::cut());
    let receive = decode[0].receive(&early.send(1, 8), 8);
    eventually("both ends connect", || own_holdings().queue_pairs > 0);
    drop(early);
    let cause = failure(&decode[0], receive).cause();
    assert!(matches!(cause, Cause::PeerLost | Cause::Unreachable), "{cause}");
    drop(cut);

    let slow = Harm::slow();
    let receive = begin_to_receive(&decode[0], &late.ask("stream", 2, LONG).parse().unwrap());
    drop(late);
    assert_eq!(failure(&decode[0], receive).cause(), Cause::PeerLost);
    drop(slow);
    eventually("the endpoints go", || own_holdings().queue_pairs == 0);
    assert_on_verbs(&fetch(&decode[0], &last.send(3, 8), 8).transport);
}

#[test]
#[ignore = "needs soft-RoCE"]
fn ctx_outlives_gen_killed_in_set_up_and_in_mid_transfer() {
    let [mut early, mut late, mut last] = [(); 3].map(|()| Far::start(spec(), ""));
    let (ctx, cut) = (spec().start(), Harm::cut());
    let stream = send_nearly_all(&ctx[0], 1);
    early.process.line.say(format_args!("begin {} {LONG}", stream.ticket()));
    eventually("ctx connects", || own_holdings().queue_pairs > 0);
    drop((early, cut));

    let slow = Harm::slow();
    late.ask("begin", stream.ticket(), LONG);
    drop(late);
    eventually("the send fails", || stream.state() == State::TransError);
    assert!(!stream.cancel().wait().unwrap_err().is_quarantined());
    drop(slow);
    eventually("the endpoints go", || own_holdings().queue_pairs == 0);
    let sends = ctx.send(2, 8);
    assert_on_verbs(&last.ask("receive", sends[0].ticket(), 8));
    ctx.sent(sends);
    ctx.check();
}

#[test]
#[ignore = "needs soft-RoCE"]
fn a_low_memlock_limit_gives_way_and_says_so() {
    let mut ctx = Far::start(tiny(), "prlimit --memlock=65536 setpriv --bounding-set=-ipc_lock");
    assert_gave_way(&fetch(&tiny().start()[0], &ctx.send(1, 8), 8), "`ulimit -l` allows 64 KiB");
    assert_ne!(ctx.ask("count", Backend::Ucx, 0), "0");
}

#[test]
#[ignore = "needs soft-RoCE"]
fn ucx_1_13_gives_way_and_says_why() {
    let mut ctx = Far::start(tiny(), "env -u KVFERRY_UCX_LIBRARY");
    assert_gave_way(&fetch(&tiny().start()[0], &ctx.send(1, 8), 8), "UCX 1.13 is not used with");
}
