//! Sends whose deadline starts again when their askers are in.

use super::*;

fn submit(ctx: &mut Rank, receivers: Option<u32>) -> String {
    let direction = Direction::Send { tokens: TOKENS, receivers, restarts_deadline: true };
    ctx.submit(Submission { direction, ..Submission::send(ID, TOKENS, tables()) })
}

fn sending(receivers: Option<u32>) -> Rank {
    let mut ctx = Rank::alone();
    assert_eq!(submit(&mut ctx, receivers), "+deadline");
    ctx
}

#[test]
fn the_deadline_starts_again_with_the_last_rank_s_ask() {
    sending(None)
        .expect(ask(MAPPED, asking(0, 2)), "open1")
        .expect(ask(STREAM, asking(1, 2)), "open2 +deadline");
    let mut asked_first = Rank::alone().after([ask(MAPPED, asking(0, 1))]);
    assert_eq!(submit(&mut asked_first, None), "+deadline open1 +deadline");
}

#[test]
fn a_retry_does_not_start_the_deadline_again() {
    let retry = Ask { receive: ReceiveName { id: ID, retry: 1 }, ..asking(0, 1) };
    sending(Some(1))
        .expect(ask(MAPPED, asking(0, 1)), "open1 +deadline")
        .expect(withdraw(MAPPED, PEER), "revoke1:cancelled halt1")
        .expect(ask(STREAM, retry), "open2");
}

#[test]
fn the_deadline_waits_for_every_receiver_to_ask_or_decline() {
    let other = || Decline { receive: 8.into(), ..declining(0) };
    sending(Some(2))
        .expect(ask(MAPPED, asking(0, 1)), "open1")
        .expect(decline(MAPPED, declining(0)), "")
        .expect(decline(STREAM, other()), "+deadline");
    sending(Some(2))
        .expect(decline(STREAM, other()), "")
        .expect(ask(MAPPED, asking(0, 1)), "open1 +deadline");
}

#[test]
fn a_flow_is_not_shed_by_a_timer_that_will_start_again() {
    let deadline = |ctx: &Rank| ctx.core.flow_deadline(ctx.core.attempt(Side::Ctx, ID).unwrap());
    let half_asked = sending(None).after([ask(MAPPED, asking(0, 2))]);
    assert_eq!(deadline(&half_asked), FlowDeadline::Unknown);
    let asked = half_asked.after([ask(STREAM, asking(1, 2))]);
    assert_eq!(deadline(&asked), FlowDeadline::WholeTimeout);

    let mut plain = Rank::alone();
    plain.submit(Submission::send(ID, TOKENS, tables()));
    assert_eq!(deadline(&plain), FlowDeadline::Timer);
    let hold = Input::FromGen(MAPPED, ToCtx::Hold { id: ID, attempt: PEER, epoch: None });
    assert_eq!(deadline(&plain.after([hold])), FlowDeadline::WholeTimeout);
}
