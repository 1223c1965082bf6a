//! The link core's answers to what the models leave out: limits, settings and faulty peers.

use super::*;
use crate::layout::route;
use crate::proto::{Attempt, Decline, Input, Link, RankId, ToCtx};
use crate::wire::{Frame, Member, Terms};
use crate::{Backend, Cause, Config, Element, Geometry, Layout, Paging, Shard};

const TEAM: &str = "ctx:1";
const PEER: &str = "10.0.0.1:1";

fn layout() -> Arc<Layout> {
    let geometry = Geometry::attention(1, 1, 1, Element::U8);
    Arc::new(geometry.layout(Shard::WHOLE, Paging::new(1, 1)).unwrap())
}

fn terms() -> Terms {
    Terms { connect_info: Vec::new(), checksums: false, preferred_chunk: 1, largest_chunk: 1 }
}

fn decline() -> Decline {
    let reason = error!(Declined, "no");
    Decline { id: 7, epoch: None, instance: 1, reason, receive: 7.into(), rank: Some(0) }
}

fn directory(addresses: &[&str]) -> Frame {
    let member = |address: &&str| Member { address: (*address).into(), layout: layout() };
    Frame::Directory(Arc::new(addresses.iter().map(member).collect()))
}

/// The receives that these outputs fail.
fn failures(outputs: &[LinkOutput]) -> Vec<(u64, Error)> {
    let failure = |output: &LinkOutput| match output {
        LinkOutput::Deliver(Input::Fail { attempt, error }) => Some((attempt.0, error.clone())),
        _ => None,
    };
    outputs.iter().filter_map(failure).collect()
}

fn closure(outputs: &[LinkOutput]) -> Option<(LinkId, Cause)> {
    outputs.iter().find_map(|output| match output {
        LinkOutput::Close(link, closure) => Some((*link, closure.error.cause())),
        _ => None,
    })
}

struct Rank(LinkCore);

impl Rank {
    fn new(change: impl FnOnce(&mut Config)) -> Self {
        let mut config = Config { backends: vec![Backend::Tcp], ..Config::default() };
        change(&mut config);
        let rank_id = RankId { instance: 1, rank: 0, size: 1 };
        let members = vec![Member { address: PEER.into(), layout: layout() }];
        Self(LinkCore::new(LinkConfig::new(rank_id, layout(), members, &config).unwrap(), 0))
    }

    fn step(&mut self, input: LinkInput) -> Vec<LinkOutput> {
        let mut out = LinkOutputs::new();
        self.0.step(input, &mut out);
        out.into()
    }

    fn event(&mut self, link: LinkId, event: HandshakeEvent) -> Vec<LinkOutput> {
        self.step(LinkInput::Handshake(link, event))
    }

    fn hear(&mut self, link: LinkId, frame: Frame) -> Vec<LinkOutput> {
        self.event(link, HandshakeEvent::Frame(frame))
    }

    fn locate(&mut self, attempt: u64) -> Vec<LinkOutput> {
        self.step(LinkInput::Locate { attempt: Attempt(attempt), address: TEAM.into() })
    }

    /// Answers the lookup with which these outputs end.
    fn resolve(&mut self, outputs: &[LinkOutput], addresses: &[&str]) -> Vec<LinkOutput> {
        let Some(&LinkOutput::Resolve { lookup, .. }) = outputs.last() else {
            panic!("{outputs:?}")
        };
        let result = Ok(addresses.iter().map(|address| address.parse().unwrap()).collect());
        self.step(LinkInput::Resolved { lookup, result })
    }

    /// Takes the dial with which these outputs end through its greeting.
    fn greet(&mut self, outputs: &[LinkOutput]) -> LinkId {
        let [LinkOutput::Connect(link, _)] = self.resolve(outputs, &[PEER])[..] else { panic!() };
        self.event(link, HandshakeEvent::Greeted { version: 2 });
        link
    }

    /// Starts a receive, and is welcomed by rank 0 of a team.
    fn contact(&mut self, size: u32) -> LinkId {
        let lookup = self.locate(1);
        let link = self.greet(&lookup);
        self.hear(link, Frame::Welcome(RankId { instance: 9, rank: 0, size }));
        link
    }

    fn commit(&mut self, link: LinkId) -> Vec<LinkOutput> {
        self.event(link, HandshakeEvent::Prepared(Ok(terms())));
        self.hear(link, Frame::Accept(terms()));
        self.event(link, HandshakeEvent::Attached(Ok(true)))
    }

    /// Links to a team of one at this address, for a receive that stays open.
    fn link_to(&mut self, team: &str, attempt: u64, version: u16) -> LinkId {
        let lookup =
            self.step(LinkInput::Locate { attempt: Attempt(attempt), address: team.into() });
        let Some(&LinkOutput::Connect(link, _)) = self.resolve(&lookup, &[PEER]).last() else {
            panic!()
        };
        self.event(link, HandshakeEvent::Greeted { version });
        self.hear(link, Frame::Welcome(RankId { instance: 9, rank: 0, size: 1 }));
        self.hear(link, directory(&[PEER]));
        self.commit(link);
        link
    }

    fn end(&mut self, attempt: u64, failed: bool) -> Vec<LinkOutput> {
        self.step(LinkInput::Ended { attempt: Attempt(attempt), failed })
    }

    /// How many ticks it takes until one does something, and what that one does.
    fn tick_until_output(&mut self) -> Option<(u32, Vec<LinkOutput>)> {
        (1..100).map(|ticks| (ticks, self.step(LinkInput::Tick))).find(|it| !it.1.is_empty())
    }

    fn accept_bound(&mut self, version: u16) -> LinkId {
        let (link, _) = self.accept(version);
        self.hear(link, Frame::Bind { rank: 0, layout: layout(), routes: Vec::new() });
        link
    }

    fn accept(&mut self, version: u16) -> (LinkId, Vec<LinkOutput>) {
        let link = self.0.accept(PEER.parse().unwrap(), &mut LinkOutputs::new());
        (link, self.event(link, HandshakeEvent::Greeted { version }))
    }
}

#[test]
fn only_allowed_addresses_are_dialled() {
    let allowing = |networks: &[&str]| {
        Rank::new(|it| it.allowed_peers = Some(networks.iter().map(|&it| it.into()).collect()))
    };
    for (networks, addresses, dialled) in [
        (&["10.0.0.0/8"][..], &["11.0.0.1:1", "10.0.0.1:1"][..], Some("10.0.0.1:1")),
        (&["fd00::/8", "10.0.0.1"], &["[::ffff:10.0.0.1]:1"], Some("[::ffff:10.0.0.1]:1")),
        (&["::/0"], &["[::ffff:10.0.0.1]:1"], None),
        (&["10.0.0.1"], &["10.0.0.2:1"], None),
        (&[], &["10.0.0.1:1"], None),
    ] {
        let mut rank = allowing(networks);
        let lookup = rank.locate(1);
        let outputs = rank.resolve(&lookup, addresses);
        match dialled {
            Some(address) => {
                assert_eq!(outputs, [LinkOutput::Connect(1, address.parse().unwrap())])
            }
            None => {
                assert!(failures(&outputs)[0].1.detail().contains("allowed_peers"));
                rank.end(1, true);
                assert!(outputs.len() == 1 && rank.0.is_empty());
            }
        }
    }
}

#[test]
fn a_model_is_named_only_to_a_peer_that_knows_the_frame() {
    let mut ctx = Rank::new(|config| config.model = Some("m".into()));
    for (version, named) in [(1, false), (2, true)] {
        let (link, outputs) = ctx.accept(version);
        assert_eq!(outputs[0] == LinkOutput::Send(link, Frame::Model("m".into())), named);
        assert!(matches!(outputs.last(), Some(LinkOutput::Send(_, Frame::Welcome(_)))));
    }
}

#[test]
fn every_ranks_model_is_compared() {
    let mut decode = Rank::new(|config| config.model = Some("m@1".into()));
    let first = decode.contact(2);
    let lookup = decode.hear(first, directory(&["a:1", "b:1"]));
    let second = decode.greet(&lookup);
    decode.hear(second, Frame::Model("m@2\n".into()));
    let outputs = decode.hear(second, Frame::Welcome(RankId { instance: 9, rank: 1, size: 2 }));
    assert_eq!(
        failures(&outputs),
        [(1, error!(Incompatible, "model: ctx has `m@2?`, gen has `m@1`"))]
    );
    assert_eq!(outputs.len(), 1, "it must not bind: {outputs:?}");
}

#[test]
fn a_frame_out_of_turn_ends_its_link_alone() {
    let routes = route(&layout(), 0, 1, &[&layout()]).unwrap().remove(0);
    let bind = Frame::Bind { rank: 0, layout: layout(), routes };
    let commit = Frame::Commit { why: String::new() };
    let unknown = Frame::Propose { backend: "pigeon".into(), terms: terms() };
    let mut ctx = Rank::new(|_| {});
    let (bystander, _) = ctx.accept(2);
    for script in [
        vec![Frame::Discover, Frame::Discover],
        vec![unknown.clone()],
        vec![bind.clone(), Frame::Discover],
        vec![bind.clone(), bind.clone()],
        vec![bind.clone(), unknown, commit],
        vec![Frame::Model("m".into())],
    ] {
        let (link, _) = ctx.accept(2);
        let closures: Vec<_> = script.into_iter().map(|it| closure(&ctx.hear(link, it))).collect();
        let (last, earlier) = closures.split_last().unwrap();
        assert!(*last == Some((link, Cause::Protocol)) && earlier.iter().all(Option::is_none));
        assert_eq!(ctx.hear(link, Frame::Discover), []);
    }
    assert_eq!(ctx.0.connections.ids().collect::<Vec<_>>(), [bystander]);

    let model = |bytes| Frame::Model("m".repeat(bytes));
    for script in [vec![model(1), model(1)], vec![model(513)], vec![directory(&[PEER])]] {
        let mut decode = Rank::new(|_| {});
        let lookup = decode.locate(1);
        let link = decode.greet(&lookup);
        let outputs = script.into_iter().map(|frame| decode.hear(link, frame)).last().unwrap();
        decode.end(1, true);
        assert!(failures(&outputs)[0].1.cause() == Cause::Protocol && decode.0.is_empty());
    }
}

#[test]
fn the_ranks_that_were_reached_get_a_decline_although_another_was_not() {
    let mut decode = Rank::new(|_| {});
    let lookup = decode.step(LinkInput::Decline { address: TEAM.into(), decline: decline() });
    let link = decode.greet(&lookup);
    decode.hear(link, Frame::Welcome(RankId { instance: 9, rank: 0, size: 2 }));
    let lookup = decode.hear(link, directory(&["a:1", "b:1"]));
    let outputs = decode.resolve(&lookup, &[]);
    assert_eq!(outputs[0], LinkOutput::Send(link, Frame::ToCtx(ToCtx::Decline(decline()))));
    assert!(decode.0.is_empty());
}

#[test]
fn a_retired_link_closes_with_its_last_user() {
    let mut decode = Rank::new(|_| {});
    let first = decode.contact(2);
    let lookup = decode.hear(first, directory(&["a:1", "b:1"]));
    let second = decode.greet(&lookup);
    decode.hear(second, Frame::Welcome(RankId { instance: 9, rank: 1, size: 2 }));
    // This rank's one head comes from ctx's first rank.
    let Some(LinkOutput::Deliver(Input::Located { team, .. })) = decode.commit(first).pop() else {
        panic!("the team was not located");
    };
    let links = [first, second].map(|id| Link { id, streamed: true });
    assert_eq!((team.instance, team.version, &team.links[..]), (9, 2, &links[..]));
    decode.locate(2);
    decode.step(LinkInput::Close(second, error!(PeerLost, "gone")));
    decode.locate(3);
    assert_eq!(decode.hear(first, Frame::Vacate), [LinkOutput::Send(first, Frame::InUse)]);
    assert_eq!(decode.tick_until_output(), None);
    assert_eq!(decode.end(2, true), []);
    assert_eq!(closure(&decode.end(1, false)), Some((first, Cause::ShutDown)));
}

#[test]
fn a_link_expires_after_whole_idle_ticks_on_either_side() {
    let expiring = || Rank::new(|config| config.idle_timeout = config.peer_timeout);
    let mut decode = expiring();
    let link = decode.link_to(TEAM, 1, 2);
    assert_eq!(decode.tick_until_output(), None);
    decode.end(1, false);
    decode.step(LinkInput::Tick);
    decode.locate(2);
    decode.end(2, true);
    let (ticks, outputs) = decode.tick_until_output().unwrap();
    assert_eq!((ticks, closure(&outputs)), (5, Some((link, Cause::ShutDown))));
    assert!(decode.0.is_empty());

    let mut ctx = expiring();
    let (_old, link) = (ctx.accept_bound(1), ctx.accept_bound(2));
    let vacate = Some((5, vec![LinkOutput::Send(link, Frame::Vacate)]));
    ctx.step(LinkInput::Tick);
    ctx.hear(link, Frame::ToCtx(ToCtx::Decline(decline())));
    assert_eq!(ctx.tick_until_output(), vacate);
    ctx.hear(link, Frame::InUse);
    assert_eq!(ctx.tick_until_output(), None);
    ctx.hear(link, Frame::Unused);
    assert_eq!(ctx.tick_until_output(), vacate);
}

#[test]
fn a_receive_that_asked_several_teams_lets_go_of_them_all() {
    let mut decode = Rank::new(|config| config.idle_timeout = config.peer_timeout);
    for team in ["a:1", "b:1", "c:1"] {
        decode.link_to(team, 1, 2);
    }
    assert_eq!(decode.tick_until_output(), None);
    decode.end(1, false);
    decode.tick_until_output();
    assert!(decode.0.is_empty());
}

#[test]
fn a_version_1_link_stays_while_ctx_may_keep_its_decline() {
    for declines in [false, true] {
        let mut decode = Rank::new(|config| {
            (config.idle_timeout, config.max_peers) = (config.peer_timeout / 4, 1);
            config.kv_transfer_timeout = 2 * config.peer_timeout;
        });
        decode.link_to(TEAM, 1, 1);
        decode.end(1, !declines);
        if declines {
            decode.step(LinkInput::Decline { address: TEAM.into(), decline: decline() });
        }
        let other = decode.step(LinkInput::Locate { attempt: Attempt(2), address: "b:1".into() });
        assert_eq!(failures(&other)[0].1.cause(), Cause::Busy);
        assert_eq!(decode.tick_until_output().unwrap().0, 10);
    }
}

#[test]
fn the_idlest_link_gives_way_first() {
    let mut ctx = Rank::new(|config| config.max_peers = 4);
    let [_old, recent, kept, silent] = [1, 2, 2, 2].map(|version| ctx.accept_bound(version));
    let ask = |link| [LinkOutput::Send(link, Frame::Vacate)];
    ctx.step(LinkInput::Tick);
    ctx.hear(recent, Frame::ToCtx(ToCtx::Decline(decline())));
    let (caller, outputs) = ctx.accept(2);
    assert_eq!(outputs, ask(kept));
    assert_eq!(ctx.hear(kept, Frame::InUse), ask(silent));
    assert_eq!(ctx.tick_until_output(), Some((2, ask(recent).into())));
    let outputs = ctx.hear(recent, Frame::Bye(error!(ShutDown, "idle")));
    assert!(
        matches!(outputs.last(), Some(&LinkOutput::Send(to, Frame::Welcome(_))) if to == caller)
    );
    let (last, outputs) = ctx.accept(2);
    assert_eq!(closure(&outputs), Some((last, Cause::Busy)));
}

#[test]
fn dialled_and_accepted_links_give_way_to_each_other() {
    let mut rank = Rank::new(|config| config.max_peers = 1);
    let dialled = rank.link_to(TEAM, 1, 2);
    rank.end(1, false);
    let (accepted, outputs) = rank.accept(2);
    assert_eq!(closure(&outputs), Some((dialled, Cause::ShutDown)));
    rank.hear(accepted, Frame::Bind { rank: 0, layout: layout(), routes: Vec::new() });
    let lookup = rank.locate(2);
    assert_eq!(rank.resolve(&lookup, &[PEER]), [LinkOutput::Send(accepted, Frame::Vacate)]);
    let outputs = rank.hear(accepted, Frame::Bye(error!(ShutDown, "idle")));
    assert!(matches!(outputs.last(), Some(LinkOutput::Connect(..))));
}

#[test]
fn a_shortage_is_busy_and_not_incompatible_or_unreachable() {
    let short = || error!(Busy, "too many open files");
    let mut decode = Rank::new(|config| config.backends = vec![Backend::Ucx, Backend::Tcp]);
    let link = decode.contact(1);
    decode.hear(link, directory(&[PEER]));
    decode.event(link, HandshakeEvent::Prepared(Ok(terms())));
    decode.hear(link, Frame::Reject(short()));
    let outputs = decode.event(link, HandshakeEvent::Prepared(Err(error!(Unavailable, "no"))));
    assert_eq!(failures(&outputs)[0].1.cause(), Cause::Busy);

    let mut decode = Rank::new(|_| {});
    let [LinkOutput::Resolve { lookup, .. }] = decode.locate(1)[..] else { panic!() };
    let outputs = decode.step(LinkInput::Resolved { lookup, result: Err(short()) });
    assert_eq!(failures(&outputs), [(1, short())]);
}

#[test]
fn teams_and_their_waiting_declines_are_limited() {
    let mut decode = Rank::new(|config| (config.max_peers, config.max_requests) = (1, 2));
    let link = decode.contact(1);
    let other = decode.step(LinkInput::Locate { attempt: Attempt(2), address: "other:1".into() });
    assert!(failures(&other)[0].1.detail().contains("max_peers"));
    for _ in 0..3 {
        decode.step(LinkInput::Decline { address: TEAM.into(), decline: decline() });
    }
    let outputs = decode.hear(link, directory(&[PEER]));
    let is_decline = |it: &&LinkOutput| matches!(it, LinkOutput::Send(_, Frame::ToCtx(_)));
    assert_eq!(outputs.iter().filter(is_decline).count(), 2);
}

impl Rank {
    fn with_fabric() -> Self {
        Self::new(|config| config.backends = vec![Backend::Ucx, Backend::Tcp])
    }

    /// Takes a link from Prepare to the outcome of its proof.
    fn prove(&mut self, link: LinkId, outcome: crate::Result<()>) -> Vec<LinkOutput> {
        self.event(link, HandshakeEvent::Prepared(Ok(terms())));
        self.hear(link, Frame::Accept(terms()));
        let asked = self.event(link, HandshakeEvent::Unproven(terms()));
        assert_eq!(asked, [LinkOutput::Prove(link), LinkOutput::Send(link, Frame::Prove)]);
        self.event(link, HandshakeEvent::Proved(outcome))
    }
}

#[test]
fn a_path_is_proved_before_commit_or_gives_way() {
    let dead = || Err(error!(Unreachable, "dead"));
    let mut decode = Rank::with_fabric();
    let link = decode.contact(1);
    decode.hear(link, directory(&[PEER]));
    assert_eq!(decode.prove(link, dead()), [LinkOutput::Prepare(link, Backend::Tcp)]);
    let commit = Frame::Commit { why: "ucx: dead".into() };
    assert_eq!(decode.commit(link)[0], LinkOutput::Send(link, commit.clone()));

    let mut decode = Rank::new(|config| config.backends = vec![Backend::Ucx]);
    let link = decode.contact(1);
    decode.hear(link, directory(&[PEER]));
    assert_eq!(failures(&decode.prove(link, dead()))[0].1.cause(), Cause::Unreachable);

    let mut ctx = Rank::with_fabric();
    let (link, _) = ctx.accept(2);
    let routes = route(&layout(), 0, 1, &[&layout()]).unwrap().remove(0);
    ctx.hear(link, Frame::Bind { rank: 0, layout: layout(), routes });
    ctx.hear(link, Frame::Propose { backend: "ucx".into(), terms: terms() });
    ctx.event(link, HandshakeEvent::Prepared(Ok(terms())));
    ctx.event(link, HandshakeEvent::Unproven(terms()));
    assert_eq!(closure(&ctx.hear(link, commit)), Some((link, Cause::Protocol)));
}

#[test]
fn a_back_end_that_failed_is_tried_again_ever_more_seldom() {
    let mut decode = Rank::with_fabric();
    let link = decode.contact(1);
    decode.hear(link, directory(&[PEER]));
    decode.prove(link, Err(error!(Unreachable, "dead")));
    decode.commit(link);
    for (pause, outcome) in [4, 8, 16, 32, 64, 128, 128].into_iter().zip(1..) {
        assert!((1..pause).all(|_| decode.step(LinkInput::Tick).is_empty()));
        let [LinkOutput::Connect(trial, _)] = decode.step(LinkInput::Tick)[..] else { panic!() };
        decode.event(trial, HandshakeEvent::Greeted { version: 2 });
        decode.hear(trial, Frame::Welcome(RankId { instance: 9, rank: 0, size: 1 }));
        let outcome = if outcome < 7 { Err(error!(Unreachable, "dead")) } else { Ok(()) };
        let outputs = decode.prove(trial, outcome);
        assert_eq!((outputs.len(), closure(&outputs)), (2, Some((trial, Cause::ShutDown))));
    }
    // The receive keeps its link, and the next one searches anew.
    assert_eq!(decode.step(LinkInput::Tick), []);
    assert!(matches!(decode.locate(2)[..], [LinkOutput::Resolve { .. }]));
    let ended = decode.step(LinkInput::Ended { attempt: Attempt(1), failed: false });
    assert_eq!(closure(&ended), Some((link, Cause::ShutDown)));
}
