//! Who goes first, and what becomes of a ticket.

use std::time::Duration;

use kvferry::{Aux, Cause, Prepared, ReceiveRequest, SendRequest, Ticket};

use crate::cases::MOMENT;
use crate::support::{PATIENCE, Spec, Team, complete, eventually, together, transfer};
use crate::{failure, models};

fn team(tp: u32, pp: u32) -> Team {
    Spec::new(&models::small()).shape(tp, pp).start()
}

fn prepare(ctx: &Team, ids: &[u64], bound: Duration) -> Prepared {
    let mut all = ctx.each(|rank| rank.prepare_context_requests(ids, bound).unwrap());
    assert!(all.iter().all(|prepared| *prepared == all[0]), "{all:?}");
    all.remove(0)
}

fn receives_fail(decode: &Team, receives: Vec<kvferry::Receiving>, cause: Cause) {
    decode.each_with(receives, |_, receive| drop(failure(receive.wait(), cause)));
    decode.check();
}

fn sends_fail(ctx: &Team, sends: Vec<kvferry::Sending>, cause: Cause) {
    ctx.each_with(sends, |_, send| drop(failure(send.wait(), cause)));
    ctx.check();
}

#[test]
fn ctx_finishes_before_gen_exists_and_any_ranks_ticket_serves() {
    let ctx = team(2, 2);
    let sends = ctx.send(1, 30);
    let ticket: Ticket = sends[3].ticket().to_string().parse().unwrap();
    let decode = team(3, 1);
    let receives = decode.receive(&ticket, 30);
    complete(&ctx, &decode, sends, receives);
}

#[test]
fn gen_first_waits_for_every_asker() {
    for ctx in [team(1, 1), team(2, 2)] {
        let decode = team(1, 2);
        assert_eq!(prepare(&ctx, &[], PATIENCE), Prepared::default());
        // The router needs nothing from ctx but its address.
        let ticket = Ticket::new(ctx[0].address(), 1);
        let mut receives = vec![decode[0].receive(&ticket, 30)];
        eventually("one rank has asked", || ctx.iter().all(|it| it.metrics().unclaimed == 1));
        assert_eq!(prepare(&ctx, &[1, 2], MOMENT), Prepared::default());
        receives.push(decode[1].receive(&ticket, 30));
        assert_eq!(prepare(&ctx, &[1, 2], PATIENCE).asked, [1]);

        let mut aux = Aux::default();
        aux.first_tokens = vec![42];
        let sends = ctx.each(|rank| {
            let request = SendRequest::new(1, rank.prefill(1, 30)).with_aux(aux.clone());
            rank.respond_and_send_async(request).unwrap()
        });
        assert!(decode.received(receives).iter().all(|received| *received.aux() == aux));
        ctx.sent(sends);
        decode.check();
    }
}

#[test]
fn gen_first_learns_that_gen_has_given_up() {
    let (ctx, decode) = (team(2, 1), team(2, 1));
    let receives = decode.receive(&ctx[0].ticket(1), 30);
    assert_eq!(prepare(&ctx, &[1], PATIENCE).asked, [1]);
    receives[1].cancel();
    receives_fail(&decode, receives, Cause::Cancelled);
    eventually("ctx hears", || prepare(&ctx, &[1], MOMENT).withdrawn == [1]);
    sends_fail(&ctx, ctx.send(1, 30), Cause::Cancelled);
}

/// Gen reserves its blocks at once, and asks when ctx's scheduler has chosen a DP group.
#[test]
fn gen_first_when_the_dp_group_is_chosen_later() {
    let (groups, decode) = ([team(1, 2), team(1, 2)], team(2, 1));
    let leases = decode.each(|rank| rank.lease(0, 30));
    let ticket = groups[1][0].ticket(1);
    let receives = decode.each_with(leases, |rank, lease| {
        rank.request_and_receive_async(ReceiveRequest::new(ticket.clone(), lease)).unwrap()
    });
    assert_eq!(prepare(&groups[1], &[1], PATIENCE).asked, [1]);
    complete(&groups[1], &decode, groups[1].send(1, 30), receives);
    assert_eq!(groups[0][0].metrics().unclaimed, 0);
}

#[test]
fn an_ask_outlives_ctxs_own_timeout() {
    let ctx =
        Spec::new(&models::small()).with(|config| config.kv_transfer_timeout = MOMENT).start();
    let decode = team(2, 1);
    let receives = decode.receive(&ctx[0].ticket(1), 30);
    std::thread::sleep(5 * MOMENT);
    let request = SendRequest::new(1, ctx[0].prefill(1, 30)).with_timeout(PATIENCE);
    complete(&ctx, &decode, vec![ctx[0].respond_and_send_async(request).unwrap()], receives);
}

#[test]
fn one_ranks_decline_frees_ctx() {
    let (ctx, decode) = (team(2, 2), team(2, 1));
    let sends = ctx.send(1, 30);
    decode[1].decline(sends[0].ticket().clone());
    sends_fail(&ctx, sends, Cause::Declined);

    decode[0].decline(ctx[0].ticket(2));
    assert_eq!(prepare(&ctx, &[2], PATIENCE).withdrawn, [2]);
    sends_fail(&ctx, ctx.send(2, 30), Cause::Declined);
    transfer(&ctx, &decode, 3, 30);
}

#[test]
fn a_rejection_fails_early_and_late_askers() {
    for ctx in [team(1, 1), team(2, 1)] {
        let (decode, ticket) = (team(2, 1), ctx[0].ticket(1));
        let receives = decode.receive(&ticket, 30);
        assert_eq!(prepare(&ctx, &[1], PATIENCE).asked, [1]);
        ctx.iter().for_each(|rank| rank.reject(1));
        receives_fail(&decode, receives, Cause::Declined);
        // Any poll lets the team vote on the rejection.
        prepare(&ctx, &[], MOMENT);
        receives_fail(&decode, decode.receive(&ticket, 30), Cause::StaleTicket);
        ctx.check();
    }
}

#[test]
fn a_ticket_never_fetches_a_later_request_with_its_id() {
    let (ctx, decode) = (team(2, 1), team(1, 2));
    let old = ctx[0].ticket(1);
    transfer(&ctx, &decode, 1, 30);
    receives_fail(&decode, decode.receive(&old, 30), Cause::StaleTicket);
    let sends = ctx.send(1, 30);
    decode[0].decline(old.clone());
    decode
        .each_with(decode.receive(&old, 30), |_, it| drop(failure(it.wait(), Cause::StaleTicket)));
    let receives = decode.receive(sends[0].ticket(), 30);
    complete(&ctx, &decode, sends, receives);
}

#[test]
fn a_ticket_does_not_outlive_its_instance() {
    let (ctx, decode) = (team(1, 1), team(1, 1));
    let (old, address) = (ctx[0].ticket(2), ctx[0].address().to_owned());
    transfer(&ctx, &decode, 1, 30);
    drop(ctx);
    let ctx = Spec::new(&models::small()).with(|config| config.listen = address).start();
    eventually("gen has seen the link close", || decode[0].metrics().links == 0);
    let sends = ctx.send(2, 30);
    receives_fail(&decode, decode.receive(&old, 30), Cause::StaleTicket);
    let receives = decode.receive(sends[0].ticket(), 30);
    complete(&ctx, &decode, sends, receives);
}

#[test]
fn only_one_gen_team_gets_a_send() {
    let (ctx, first, second) = (team(1, 1), team(2, 1), team(1, 1));
    let stream = crate::cases::held_back(&ctx[0], 1, 30);
    let receives = first.receive(stream.ticket(), 30);
    eventually("the first team has asked", || ctx[0].metrics().links == 2);
    eventually("its ask has come", || ctx[0].status().requests[0].waits_for.contains("read"));
    receives_fail(&second, second.receive(stream.ticket(), 30), Cause::DuplicateId);
    complete(&ctx, &first, vec![stream.finish(None, None)], receives);
}

#[test]
fn many_instances_talk_at_once_in_both_directions() {
    let teams = [team(1, 1), team(2, 1), team(1, 2), team(3, 1)];
    let id = |from: usize, to: usize| (10 * from + to) as u64;
    let others = |this: usize| (0..teams.len()).filter(move |&other| other != this);
    let tickets: Vec<Vec<_>> =
        (0..4).map(|from| (0..4).map(|to| teams[from][0].ticket(id(from, to))).collect()).collect();
    together(teams.iter().enumerate(), |(this, team)| {
        let receives: Vec<_> =
            others(this).map(|it| team.receive(&tickets[it][this], 40)).collect();
        let sends: Vec<_> = others(this).map(|to| team.send(id(this, to), 40)).collect();
        receives.into_iter().for_each(|receives| drop(team.received(receives)));
        sends.into_iter().for_each(|sends| team.sent(sends));
        team.check();
    });
}

#[test]
fn a_failed_send_is_retried_with_the_same_blocks_and_id() {
    let (ctx, decode) = (team(1, 1), team(2, 1));
    let send = ctx[0].send(1, 30);
    decode[0].decline(send.ticket().clone());
    let blocks = failure(send.wait(), Cause::Declined).into_blocks().unwrap();
    let send = ctx[0].respond_and_send_async(SendRequest::new(1, blocks)).unwrap();
    let receives = decode.receive(send.ticket(), 30);
    complete(&ctx, &decode, vec![send], receives);
}

#[test]
fn layers_that_only_ctx_has_stay_behind() {
    let deeper = kvferry::Geometry::attention(6, 4, 16, kvferry::Element::Bf16);
    let ctx = Spec::new(&deeper).shape(1, 3).start();
    let shipments = transfer(&ctx, &team(1, 1), 1, 30).concat();
    assert_eq!(shipments.iter().map(|it| it.rank).collect::<Vec<_>>(), [0, 1]);
}
