//! Idle links expire and give way, and no request notices.

use std::time::Duration;

use crate::rig::*;

on_tcp_and_shm!(either_sides_timeout_closes_a_teams_links, idle_links_give_way_on_either_side);

/// Links expire after one or two ticks.
fn expiring(spec: &Spec) -> Spec {
    spec.clone().with(|it| (it.peer_timeout, it.idle_timeout) = (SILENCE, Duration::from_millis(1)))
}

fn links(team: &Team) -> u64 {
    team.iter().map(|rank| rank.metrics().links).sum()
}

fn either_sides_timeout_closes_a_teams_links(backend: Backend) {
    let patient = small(backend).shape(2, 1);
    for (ctx, decode) in [(&expiring(&patient), &patient), (&patient, &expiring(&patient))] {
        let (ctx, decode) = (ctx.start(), decode.start());
        for id in 1..3 {
            transfer(&ctx, &decode, id, FEW);
            eventually("the links close", || links(&ctx) + links(&decode) == 0);
        }
        assert_eq!(closed(&ctx[0], Cause::PeerLost), 0);
    }
}

#[test]
fn a_hold_a_parked_ask_and_a_stalled_transfer_keep_their_links() {
    let spec = expiring(&small(Backend::Tcp));
    let (ctx, [holder, asker, reader, idler]) = (spec.start(), [(); 4].map(|()| spec.start()));
    let held = ctx[0].send(1, FEW);
    let hold = holder[0].hold(held.ticket().clone()).unwrap();
    let parked = asker.receive(&ctx[0].ticket(2), FEW);
    let stream = ctx[0].respond_and_stream(SendRequest::new(3, ctx[0].prefill(3, FEW))).unwrap();
    let stalled = reader.receive(stream.ticket(), FEW);
    eventually("all three arrive", || links(&ctx) == 3);
    for id in 4..6 {
        transfer_beside(&ctx, &idler, id);
        eventually("the idle link closes", || links(&idler) == 0);
    }
    assert!(hold.error().is_none());
    holder.received(holder.receive(held.ticket(), FEW));
    let sends = [held, ctx[0].send(2, FEW), stream.finish(None, None)];
    asker.received(parked);
    reader.received(stalled);
    sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
    [holder, asker, reader, idler, ctx].iter().for_each(Team::check);
}

/// A transfer that does not expect ctx to be otherwise at rest.
fn transfer_beside(ctx: &Team, decode: &Team, id: u64) {
    let (send, receive) = begin_one(ctx, decode, id, FEW);
    decode.received(vec![receive]);
    send.wait().unwrap();
}

fn idle_links_give_way_on_either_side(backend: Backend) {
    let (roomy, full) = (small(backend), small(backend).with(|config| config.max_peers = 2));
    let (ctx, decode, others) = (full.start(), full.start(), [(); 5].map(|()| roomy.start()));
    for (id, other) in (0..).zip(others.iter().cycle().take(15)) {
        transfer(other, &decode, id, FEW);
        transfer(&ctx, other, id, FEW);
        assert!(links(&ctx) <= 2 && links(&decode) <= 2);
    }
}

#[test]
fn requests_that_race_with_vacate_complete_or_find_no_room() {
    let ctx = small(Backend::Tcp).paging(Paging::new(256, 8));
    let ctx = ctx.with(|config| config.max_peers = 2).start();
    together(0..3, |peer| {
        let decode = small(Backend::Tcp).start();
        let mut completed = 0;
        for id in (peer..).step_by(3) {
            // The send follows the ask, so that a refused receive leaves none behind.
            let receive = decode[0].receive(&ctx[0].ticket(id), FEW);
            let asked = || ctx[0].prepare_context_requests(&[id], Duration::ZERO).unwrap().asked;
            eventually("an answer", || !asked().is_empty() || receive.state() == State::TransError);
            if receive.state() == State::TransError {
                assert_error(&receive_error(&decode[0], receive), Cause::Busy, "max_peers");
                continue;
            }
            let send = ctx[0].send(id, FEW);
            decode.received(vec![receive]);
            send.wait().unwrap();
            completed += 1;
            if completed == 40 {
                break;
            }
        }
        decode.check();
    });
}

#[test]
fn an_ask_that_crosses_vacate_is_served() {
    let ctx = small(Backend::Tcp).with(|config| config.max_peers = 1).start();
    let (mut first, _send) = (Mock::as_gen(&ctx[0], ""), ctx[0].send(1, FEW));
    eventually("the link is up", || links(&ctx) == 1);
    let address = ctx[0].address().to_owned();
    let second = std::thread::spawn(move || Mock::welcomed(&address).err());
    assert_eq!(first.hear(), Frame::Vacate);
    first.say(Mock::ask(1, 1, FEW));
    first.say(Frame::InUse);
    assert!(matches!(first.hear(), Frame::ToGen(ToGen::Offer(_))));
    assert_error(&second.join().unwrap().unwrap(), Cause::Busy, "max_peers");
}
