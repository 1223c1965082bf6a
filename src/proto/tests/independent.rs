//! Ranks that share an instance and do not vote.

use super::*;

fn independent() -> Rank {
    Rank::new(1, 2, true)
}

#[test]
fn an_independent_rank_ends_its_requests_without_a_round() {
    let mut rank = independent().pulling(&[STREAM]).after([whole_offer(STREAM), copied(STREAM, 0)]);
    rank.expect(Input::Tally(vec![Ballot::new(); 2]), "stale");
    rank.expect(sealed(STREAM, DIGEST), "-deadline =completed+lease");
    assert_eq!((rank.core.votes(), rank.core.rows()), (false, 0));
    independent().sending().expect(deadline(), "-deadline =timed_out+lease");
}

#[test]
fn an_independent_ctx_never_takes_an_id_twice() {
    for mut ctx in
        [independent().sending().after([cancel()]), independent().after([Input::Reject(ID)])]
    {
        assert_eq!(ctx.send(ID), "duplicate_id");
        ctx.expect(Input::Reject(ID), "stale");
        ctx.expect(ask(MAPPED, asking(0, 1)), "revoke1:stale_ticket");
        assert_eq!([ctx.send(ID + 1), ctx.receive(ID)], ["+deadline"; 2]);
    }
}

#[test]
fn independent_ranks_issue_one_ticket_whatever_each_has_ended() {
    let ahead = Rank::new(0, 2, true).after([1, 2, 3].map(Input::Reject));
    let ticket = ahead.core.ticket("ctx:1".into(), ID);
    assert_eq!(ticket, Ticket::for_instance("ctx:1", OURS, ID));
    for mut ctx in [ahead, independent()] {
        ctx.expect(ask(MAPPED, Ask { epoch: ticket.epoch, ..asking(0, 1) }), "");
        assert_eq!(ctx.send(ID), "+deadline open1");
    }
}

#[test]
fn an_independent_gen_counts_no_retries() {
    assert_eq!(independent().gated().after([cancel()]).next_ask().receive, ID.into());
}
