//! Receive ids, and second tries of one receive.

use super::*;

const SECOND: Attempt = Attempt(51);

fn retry(link: Link, rank: u32) -> Input {
    let receive = ReceiveName { id: ID, retry: 1 };
    ask(link, Ask { attempt: SECOND, receive, ..asking(rank, 2) })
}

fn retry_reads(link: Link) -> [Input; 2] {
    let flow = Flow { attempt: FIRST, link, label: SECOND };
    [
        Input::Ended { flow, index: 0, result: Ok(DIGEST) },
        Input::FromGen(link, ToCtx::Read { id: ID, attempt: SECOND, digest: DIGEST }),
    ]
}

fn unreachable(link: Link) -> Input {
    Input::FromGen(
        link,
        ToCtx::Withdraw { id: ID, attempt: PEER, reason: error(Cause::Unreachable) },
    )
}

/// Gen's rank 0 has read its share, and its rank 1 has not reached ctx.
fn half_read(first_try: Ask) -> Rank {
    let reads = [ask(STREAM, first_try), served(STREAM, 0), read(STREAM, DIGEST)];
    Rank::alone().sending().after([ready(Part::ALL)]).after(reads)
}

#[test]
fn a_retry_after_unreachable_is_served_and_counts_only_its_own_reads() {
    // Rank 1's retry has another link than rank 0's withdrawal, so either may come first.
    for withdrawal_first in [true, false] {
        let mut ctx = half_read(asking(0, 2));
        if withdrawal_first {
            ctx.expect(unreachable(STREAM), "");
        }
        ctx.expect(retry(THIRD, 1), "open3 offer3:all start3").expect(unreachable(STREAM), "stale");
        let mut ctx = ctx.after(retry_reads(THIRD));
        assert_eq!(ctx.waits_for(), "an ask from gen rank 0");
        ctx.expect(retry(STREAM, 0), "open2 offer2:all start2");
        assert_eq!(ctx.after(retry_reads(STREAM)).said(), "-deadline =completed+lease");
    }
}

#[test]
fn what_comes_late_from_an_earlier_try_does_no_harm() {
    let gave_up = Decline { reason: error(Cause::TimedOut), ..declining(1) };
    Rank::alone()
        .sending()
        .after([retry(STREAM, 0)])
        .expect(ask(THIRD, asking(1, 2)), "revoke3:stale_ticket")
        .expect(decline(THIRD, gave_up), "stale");
    half_read(asking(0, 2))
        .after([unreachable(STREAM)])
        .expect(ask(THIRD, asking(1, 2)), "revoke3:stale_ticket");
}

#[test]
fn a_retry_revokes_what_is_left_of_the_earlier_try() {
    let mut ctx = Rank::alone().sending().after([ready(Part::ALL), ask(STREAM, asking(0, 2))]);
    ctx.expect(retry(THIRD, 1), "revoke2:stale_ticket halt2 open3 offer3:all start3");
}

#[test]
fn another_team_may_take_a_send_that_the_first_could_not_reach() {
    let rival = Ask { rank_id: RankId { instance: 0xC, rank: 0, size: 1 }, ..asking(0, 1) };
    half_read(asking(0, 2))
        .expect(ask(THIRD, rival.clone()), "revoke3:duplicate_id")
        .expect(unreachable(STREAM), "")
        .expect(ask(THIRD, rival), "open3 offer3:all start3");
}

#[test]
fn unreachable_fails_the_send_if_gen_cannot_number_its_retry() {
    half_read(Ask { version_1: true, ..asking(0, 2) })
        .expect(unreachable(STREAM), "-deadline =unreachable+lease");
}

#[test]
fn an_early_ask_that_is_withdrawn_as_unreachable_leaves_nothing() {
    let mut ctx = Rank::alone().after([ask(STREAM, asking(0, 2))]);
    assert_eq!(ctx.expect(unreachable(STREAM), "").core.rows(), 0);
}

#[test]
fn a_parked_retry_outweighs_a_teammate_s_earlier_withdrawal() {
    let first_try = [STREAM, THIRD].into_iter().zip(0..);
    let first_try =
        first_try.flat_map(|(link, rank)| [ask(link, asking(rank, 2)), withdraw(link, PEER)]);
    let mut ctx = Rank::alone().after(first_try).after([retry(STREAM, 0)]);
    assert_eq!(ctx.core.interest(ID), Interest::Pending);
    assert_eq!(ctx.send(ID), "+deadline -forget3 open2");
}

#[test]
fn parked_asks_of_two_tries_are_no_whole_team() {
    let ctx = Rank::alone().after([ask(STREAM, asking(0, 2)), retry(THIRD, 1)]);
    assert_eq!(ctx.core.interest(ID), Interest::Pending);
    assert_eq!(
        ctx.after([unreachable(STREAM), retry(STREAM, 0)]).core.interest(ID),
        Interest::Asked
    );
}

#[test]
fn gen_counts_failures_in_a_row() {
    let mut rank = Rank::alone();
    for retry in 0..2 {
        let Ask { receive, attempt, .. } = rank.next_ask();
        assert_eq!(receive, ReceiveName { id: ID, retry });
        rank.step(Input::Abandon(attempt));
    }
    let attempt = rank.next_ask().attempt;
    let seal = Seal { digest: DIGEST, ..Seal::default() };
    let mut rank = rank.after([
        Input::FromCtx(STREAM, ToGen::Offer(Offer::new(attempt, Part::ALL))),
        Input::FromCtx(STREAM, ToGen::Sealed { attempt, seal }),
        Input::Ended { flow: Flow::of_receive(attempt, STREAM), index: 0, result: Ok(DIGEST) },
    ]);
    assert_eq!(rank.next_ask().receive.retry, 0);
}

#[test]
fn receive_ids_tell_apart_tickets_with_one_id() {
    let mut rank = Rank::alone().gated();
    let other = Submission::receive(Ticket::new("other:1", ID), want(TOKENS), tables());
    assert_eq!(rank.submit(other.clone()), "duplicate_id");
    assert_eq!(rank.submit(Submission { id: 8, ..other }), "+deadline");
    let attempt = Attempt(2);
    let mut rank = rank.after([Input::Writable(attempt), located(attempt, 2, &[STREAM])]);
    assert_eq!((rank.last_ask().id, rank.last_ask().receive), (ID, 8.into()));
    rank.step(Input::Abandon(attempt));
    assert!(matches!(rank.outputs[0], Output::ToCtx(_, ToCtx::Withdraw { id: ID, .. })));
    assert!(matches!(rank.outputs.last(), Some(Output::Finished(Finished { id: 8, .. }))));
}

#[test]
fn an_ordinary_send_serves_one_of_a_team_s_receives() {
    let second = Ask { attempt: SECOND, receive: 8.into(), ..asking(0, 1) };
    let mut ctx = Rank::alone().after([ask(STREAM, asking(0, 1)), ask(STREAM, second)]);
    assert_eq!(ctx.send(ID), "+deadline open2 revoke2:duplicate_id");
}
