//! Holds, first as ctx grants them and then as gen makes them.

use super::*;

fn time_is_up() -> Input {
    Input::Expired(Timer::HoldLimit(FIRST))
}

fn held() -> Rank {
    let mut ctx = Rank::alone().sending().after([ready(Part::ALL)]);
    ctx.expect(hold(MAPPED, None), "+limit");
    ctx
}

#[test]
fn a_held_send_outlives_its_deadline_which_restarts_after_the_last_hold() {
    let mut ctx = held();
    assert_eq!(ctx.waits_for(), "gen, which holds it, to ask");
    ctx.expect(hold(STREAM, None), "").expect(deadline(), "stale");
    assert_eq!(ctx.core.holds(), (0, 2));
    ctx.expect(release(MAPPED), "").expect(release(MAPPED), "stale").expect(deadline(), "stale");
    ctx.expect(release(STREAM), "+deadline");
    ctx.expect(deadline(), "-limit +deadline -deadline =timed_out+lease");
    assert_eq!(ctx.core.rows(), 0);
}

#[test]
fn a_lost_link_ends_its_holds() {
    held().expect(link_down(STREAM), "stale").expect(link_down(MAPPED), "+deadline");
    let mut early = Rank::alone().after([hold(MAPPED, None), link_down(MAPPED)]);
    assert_eq!((early.core.rows(), early.send(ID)), (0, "+deadline".into()));
}

#[test]
fn new_holds_do_not_extend_the_time_that_a_send_may_be_held() {
    let mut ctx = held();
    ctx.expect(release(MAPPED), "+deadline").expect(hold(STREAM, None), "");
    ctx.expect(time_is_up(), "revoke2:timed_out +deadline").expect(time_is_up(), "stale");
    ctx.expect(hold(MAPPED, None), "revoke1:timed_out");
    ctx.clone().expect(ask(STREAM, asking(0, 1)), "open2 offer2:all start2");
    ctx.expect(deadline(), "-deadline =timed_out+lease");
}

#[test]
fn a_hold_may_come_before_its_send() {
    let early = || Rank::alone().after([hold(MAPPED, None)]);
    assert_eq!(early().core.interest(ID), Interest::Pending);
    assert_eq!(early().send(ID), "+deadline +limit");
    assert_eq!(early().send(ID + 1), "+deadline");
    early().expect(Input::Reject(ID), "revoke1:declined +deadline -deadline =declined");
    early().expect(stop(), "revoke1:shut_down");
}

#[test]
fn a_send_that_ends_revokes_its_holds() {
    let mut ctx = held();
    ctx.expect(cancel(), "-limit +deadline revoke1:cancelled -deadline =cancelled+lease");
    assert_eq!(ctx.core.rows(), 0);
    let mut ctx = held().after([ask(STREAM, asking(0, 1)), served(STREAM, 0)]);
    let words = "-limit +deadline revoke1:stale_ticket -deadline =completed+lease";
    ctx.expect(read(STREAM, DIGEST), words);
    held().expect(stop(), "revoke1:shut_down -limit +deadline -deadline =shut_down+lease");
}

#[test]
fn a_voting_send_gets_back_the_deadline_that_passed_under_a_hold() {
    let mut ctx = Rank::voting(0, 2).sending().after([hold(MAPPED, None)]);
    ctx.expect(deadline(), "stale").expect(cancel(), "-limit +deadline revoke1:cancelled");
    ctx.expect(hold(STREAM, None), "revoke2:cancelled").expect(deadline(), "");
    assert_eq!(ctx.core.ballot()[0].patience, Patience::Overdue);
}

#[test]
fn a_stale_ticket_holds_nothing() {
    let epoch = |instance| Some(TicketEpoch { instance, stamp: 0 });
    Rank::alone().sending().expect(hold(MAPPED, epoch(0xC)), "revoke1:stale_ticket");
    let reused = Rank::alone().sending().after([cancel()]);
    reused.sending().expect(hold(MAPPED, epoch(OURS)), "revoke1:stale_ticket");
}

#[test]
fn ctx_limits_the_holds_that_it_grants() {
    held()
        .expect(hold(MAPPED, None), "sever1")
        .expect(hold(STREAM, None), "")
        .expect(hold(THIRD, None), "revoke3:busy")
        .expect(release(STREAM), "")
        .expect(hold(THIRD, None), "");
}

const ENDED: &str = "release1 release2 -limit unheld";

fn seeking(receive: Option<RequestId>) -> Rank {
    let mut rank = Rank::alone();
    assert_eq!(rank.core.hold(ticket(), receive, &mut rank.outputs), Ok(FIRST));
    assert_eq!(rank.said(), "+limit locate");
    rank
}

fn holding(receive: Option<RequestId>) -> Rank {
    let mut rank = seeking(receive);
    rank.expect(located(FIRST, 2, &[MAPPED, STREAM]), "hold1 hold2");
    rank
}

#[test]
fn a_hold_ends_once_on_every_ctx_rank_and_says_why() {
    for (input, why) in [
        (Input::EndHold(FIRST), ""),
        (revoked(MAPPED), ":cancelled"),
        (link_down(STREAM), ":peer_lost"),
        (time_is_up(), ":timed_out"),
        (stop(), ":shut_down"),
    ] {
        let mut rank = holding(None);
        assert_eq!(rank.core.holds(), (1, 0));
        rank.expect(input.clone(), &format!("{ENDED}{why}")).expect(input, "stale");
        assert_eq!(rank.core.rows(), 0);
    }
}

#[test]
fn a_hold_that_reaches_no_suitable_ctx_sends_nothing() {
    let unreachable = Input::Fail { attempt: FIRST, error: error(Cause::Unreachable) };
    seeking(None).expect(unreachable, "-limit unheld:unreachable");
    seeking(None).expect(located(FIRST, 1, &[MAPPED]), "-limit unheld:incompatible");
    seeking(None)
        .expect(Input::EndHold(FIRST), "-limit unheld")
        .expect(located(FIRST, 2, &[MAPPED]), "stale");
}

#[test]
fn ctx_may_only_revoke_a_hold() {
    holding(None)
        .expect(whole_offer(MAPPED), "sever1")
        .expect(sealed(STREAM, DIGEST), "sever2")
        .expect(revoked(THIRD), "stale")
        .expect(link_down(THIRD), "stale")
        .expect(located(FIRST, 2, &[THIRD]), "stale");
}

#[test]
fn a_receive_ends_its_hold_only_after_it_has_asked() {
    for (receive, ends) in [(None, true), (Some(ID), true), (Some(ID + 1), false)] {
        let mut rank = holding(receive);
        rank.next_ask();
        assert_eq!(
            rank.said(),
            if ends { format!("open2 ask2 {ENDED}") } else { "open2 ask2".into() }
        );
    }
}

#[test]
fn a_decline_or_a_receive_that_never_asks_ends_its_hold() {
    holding(Some(ID))
        .expect(Input::Decline(ticket(), ID + 1), "decline:declined")
        .expect(Input::Decline(Ticket::new("other:1", ID), ID), "decline:declined")
        .expect(Input::Decline(ticket(), ID), &format!("decline:declined {ENDED}"));
    let cancel = Input::Fail { attempt: Attempt(2), error: error(Cause::Cancelled) };
    let words = format!("decline:cancelled {ENDED} -deadline =cancelled+lease");
    holding(None).gated().expect(cancel, &words);
}

#[test]
fn gen_limits_the_holds_that_it_makes() {
    let another = |rank: &mut Rank| {
        rank.core.hold(ticket(), None, &mut Vec::new()).map(drop).map_err(|it| it.cause())
    };
    let mut rank = holding(None);
    assert_eq!([another(&mut rank), another(&mut rank)], [Ok(()), Err(Cause::Busy)]);
    rank.step(Input::EndHold(FIRST));
    assert_eq!(another(&mut rank), Ok(()));
    assert_eq!(another(&mut rank.after([stop()])), Err(Cause::ShutDown));
}

#[test]
fn a_scheduler_s_ticket_and_the_send_s_own_are_one_to_a_hold() {
    let stamped = |instance: u64, stamp: u64| format!("ctx:1/{ID}/{instance:x}.{stamp}");
    let [made, issued, later, foreign] =
        [(THEIRS, TicketEpoch::UNSTAMPED), (THEIRS, 3), (THEIRS, 4), (OURS, 3)]
            .map(|(instance, stamp)| stamped(instance, stamp).parse::<Ticket>().unwrap());
    for (held, declined, ends) in [
        (&made, &issued, true),
        (&issued, &made, true),
        (&issued, &later, false),
        (&made, &foreign, false),
    ] {
        let mut rank = Rank::alone();
        rank.core.hold(held.clone(), None, &mut Vec::new()).unwrap();
        let said = rank.step(Input::Decline(declined.clone(), ID));
        assert_eq!(said.ends_with("unheld"), ends, "{held} and {declined}: {said}");
    }
}
