//! Receives that ask every DP group, and sends that time the wait for gen apart.

use kvferry::{Backend, Cause, SendRequest, State, Ticket};

use crate::cases::MOMENT;
use crate::support::{PATIENCE, Spec, Team, complete, eventually};
use crate::{failure, models};

fn spec() -> Spec {
    Spec::new(&models::small())
}

/// The groups differ in shape and in back end. Each can talk to [`spec`]'s teams.
fn dp_groups() -> [Team; 3] {
    let shapes = [(1, 1, Backend::Shm), (1, 2, Backend::Tcp), (2, 1, Backend::Shm)];
    shapes.map(|(tp, pp, backend)| spec().shape(tp, pp).over(backend).start())
}

fn decode() -> Team {
    spec().shape(2, 1).with(|config| config.backends = vec![Backend::Shm, Backend::Tcp]).start()
}

/// As a router would carry it.
fn ticket(groups: &[Team], id: u64) -> Ticket {
    let ticket = Ticket::any_of(groups.iter().map(|group| group[0].ticket(id))).unwrap();
    ticket.to_string().parse().unwrap()
}

fn await_asks(group: &Team, id: u64) {
    for prepared in group.each(|rank| rank.prepare_context_requests(&[id], PATIENCE).unwrap()) {
        assert_eq!(prepared.asked, [id]);
    }
}

#[test]
fn any_dp_group_may_serve_and_the_others_forget() {
    let (groups, decode) = (dp_groups(), decode());
    // One id serves every time, which it could not if a group remembered an earlier receive.
    for chosen in &groups {
        let receives = decode.receive(&ticket(&groups, 1), 30);
        groups.iter().for_each(|group| await_asks(group, 1));
        complete(chosen, &decode, chosen.send(1, 30), receives);
        let ranks = || groups.iter().flat_map(|group| group.iter());
        eventually("every group forgets", || ranks().all(|rank| rank.metrics().unclaimed == 0));
    }
    let sends = groups[1].send(2, 30);
    complete(&groups[1], &decode, sends, decode.receive(&ticket(&groups, 2), 30));
}

#[test]
fn whichever_group_prefills_learns_that_gen_has_given_up() {
    let (groups, decode) = (dp_groups(), decode());
    let receives = decode.receive(&ticket(&groups, 1), 30);
    await_asks(&groups[2], 1);
    receives[0].cancel();
    decode.each_with(receives, |_, it| drop(failure(it.wait(), Cause::Cancelled)));
    decode[1].decline(ticket(&groups, 2));
    for (id, cause) in [(1, Cause::Cancelled), (2, Cause::Declined)] {
        groups[2].each_with(groups[2].send(id, 30), |_, it| drop(failure(it.wait(), cause)));
    }
    groups[2].check();
    decode.check();
}

#[test]
fn one_group_s_rejection_fails_the_receive() {
    let (groups, decode) = (dp_groups(), decode());
    let receives = decode.receive(&ticket(&groups, 1), 30);
    await_asks(&groups[0], 1);
    groups[0][0].reject(1);
    decode.each_with(receives, |_, it| drop(failure(it.wait(), Cause::Declined)));
    decode.check();
}

#[test]
fn a_send_s_timeout_starts_when_its_last_asker_is_in() {
    let (ctx, decode) = (spec().start(), spec().shape(2, 1).start());
    let request = SendRequest::new(1, ctx[0].prefill(1, 30));
    let request = request.with_ask_timeout(10 * PATIENCE).with_timeout(MOMENT);
    // It is never finished, so only a deadline can end it.
    let stream = ctx[0].respond_and_stream(request).unwrap();
    let mut receives = vec![decode[0].receive(stream.ticket(), 30)];
    std::thread::sleep(5 * MOMENT);
    assert_eq!(stream.state(), State::InProgress);
    receives.push(decode[1].receive(stream.ticket(), 30));
    eventually("the deadline passes", || stream.state() == State::TransError);
    failure(stream.cancel().wait(), Cause::TimedOut);
    decode.each_with(receives, |_, it| drop(failure(it.wait(), Cause::TimedOut)));
}

#[test]
fn a_send_that_nobody_asks_for_ends_at_its_ask_timeout() {
    let ctx = spec().start();
    let request = SendRequest::new(1, ctx[0].prefill(1, 30));
    let request = request.with_ask_timeout(MOMENT).with_timeout(10 * PATIENCE);
    let sending = ctx[0].respond_and_send_async(request).unwrap();
    assert_eq!(sending.wait_timeout(PATIENCE), State::TransError);
    let failed = failure(sending.wait(), Cause::TimedOut);
    assert!(failed.error().detail().contains("gen to ask"), "{}", failed.error());
}

#[test]
fn a_released_hold_leaves_the_ask_timeout_whole() {
    let (ctx, decode) = (spec().start(), spec().start());
    let request = SendRequest::new(1, ctx[0].prefill(1, 30));
    let request = request.with_ask_timeout(10 * PATIENCE).with_timeout(MOMENT);
    let sending = ctx[0].respond_and_send_async(request).unwrap();
    let hold = decode[0].hold(sending.ticket().clone()).unwrap();
    eventually("ctx has the hold", || ctx[0].metrics().granted_holds == 1);
    drop(hold);
    eventually("the hold has ended", || ctx[0].metrics().granted_holds == 0);
    assert_eq!(sending.wait_timeout(5 * MOMENT), State::InProgress);
}
