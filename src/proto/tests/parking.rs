use super::*;

fn for_id(id: RequestId) -> Ask {
    Ask { id, ..asking(0, 1) }
}

#[test]
fn an_early_ask_waits_for_its_send() {
    let mut ctx = Rank::alone();
    assert_eq!(ctx.core.interest(ID), Interest::Pending);
    ctx.expect(ask(MAPPED, asking(0, 2)), "");
    assert_eq!(ctx.core.interest(ID), Interest::Pending);
    ctx.expect(ask(MAPPED, asking(0, 2)), "sever1").expect(read(MAPPED, DIGEST), "sever1");
    ctx.expect(withdraw(MAPPED, FIRST), "stale").expect(ask(STREAM, asking(1, 2)), "");
    assert_eq!((ctx.core.interest(ID), ctx.core.parked()), (Interest::Asked, 2));
    assert_eq!((ctx.core.interest(ID + 1), ctx.core.rows()), (Interest::Pending, 4));
    assert_eq!(ctx.receive(ID), "+deadline");
    assert_eq!(ctx.send(ID), "+deadline open1 open2");
    assert_eq!((ctx.core.parked(), ctx.core.rows()), (0, 5));
}

#[test]
fn an_early_withdrawal_fails_the_send_at_once() {
    let mut ctx = Rank::alone().after([ask(MAPPED, asking(0, 1))]);
    ctx.expect(withdraw(MAPPED, PEER), "+forget1");
    assert_eq!((ctx.core.interest(ID), ctx.core.parked()), (Interest::Withdrawn, 1));
    assert_eq!(ctx.core.rows(), 1);
    assert_eq!(ctx.send(ID), "+deadline -forget1 -deadline =cancelled+lease");
    assert_eq!(ctx.core.rows(), 0);
}

#[test]
fn a_decline_is_forgotten_or_overridden() {
    let forget =
        || Input::Expired(Timer::Forget(ParkingKey { id: ID, link: MAPPED.id, receive: ID }));
    let declined = || Rank::alone().after([decline(MAPPED, declining(0))]);
    declined().expect(link_down(MAPPED), "stale").expect(forget(), "").expect(forget(), "stale");
    declined().expect(ask(MAPPED, asking(0, 1)), "-forget1");
    declined().expect(stop(), "-forget1");
}

#[test]
fn a_decline_counts_only_for_the_team_that_is_asking() {
    let asked = || Rank::alone().after([ask(MAPPED, asking(0, 2))]);
    let interest = |team| {
        asked()
            .after([decline(STREAM, Decline { instance: team, ..declining(1) })])
            .core
            .interest(ID)
    };
    assert_eq!([THEIRS, 0xC].map(interest), [Interest::Withdrawn, Interest::Pending]);
}

#[test]
fn each_link_has_a_quota_of_asks() {
    let mut ctx = Rank::alone().after([ask(MAPPED, for_id(1)), ask(MAPPED, for_id(2))]);
    ctx.expect(ask(MAPPED, for_id(3)), "revoke1:busy").expect(ask(STREAM, for_id(3)), "");
    assert_eq!(ctx.send(1), "+deadline open1");
    ctx.expect(ask(MAPPED, for_id(4)), "").expect(ask(MAPPED, for_id(5)), "revoke1:busy");
    ctx.expect(link_down(STREAM), "").expect(link_down(STREAM), "stale");
    assert_eq!(ctx.core.parked(), 2);
}

#[test]
fn a_long_want_takes_more_of_the_quota() {
    let sized = |groups, ranges| {
        let want = Want { tokens: TOKENS, ranges: vec![vec![0..1; ranges]; groups] };
        Rank::alone().step(ask(MAPPED, Ask { want: Arc::new(want), ..asking(0, 1) }))
    };
    assert_eq!([sized(1, 126), sized(127, 0)], ["", ""]);
    assert_eq!([sized(1, 127), sized(128, 0)], ["revoke1:busy", "revoke1:busy"]);
}

#[test]
fn declines_past_the_limit_are_dropped() {
    let from = |id| decline(Link { id, streamed: true }, declining(0));
    Rank::alone().expect(from(1), "+forget1").expect(from(2), "+forget2").expect(from(3), "");
}

#[test]
fn a_rejection_answers_the_asks() {
    let mut ctx = Rank::alone().after([ask(MAPPED, asking(0, 2)), decline(STREAM, declining(0))]);
    ctx.expect(Input::Reject(ID), "-forget2 revoke1:declined +deadline -deadline =declined");
    assert_eq!(ctx.core.rows(), 0);
}

#[test]
fn asks_behind_one_that_fails_the_send_are_answered() {
    let other = Ask { want: want(TOKENS + 1), ..asking(0, 2) };
    let mut ctx = Rank::alone().after([ask(MAPPED, other), ask(STREAM, asking(1, 2))]);
    let words = "+deadline revoke1:incompatible -deadline =incompatible+lease revoke2:stale_ticket";
    assert_eq!(ctx.send(ID), words);
}
