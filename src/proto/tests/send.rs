use super::*;
use crate::Origin;

fn offered(link: Link) -> Rank {
    Rank::alone().sending().after([ready(Part::ALL), ask(link, asking(0, 1))])
}

#[test]
fn a_mapped_send_seals_only_after_the_read() {
    let mut ctx = Rank::alone().sending();
    assert_eq!((ctx.leases(), ctx.core.rows()), (vec![LEASE], 2));
    assert_eq!(ctx.waits_for(), "the cache to be marked ready");
    ctx.expect(ready(Part::ALL), "").expect(ready(HALF), "stale");
    assert_eq!(ctx.waits_for(), "gen to ask");
    ctx.expect(ask(MAPPED, asking(0, 1)), "open1 offer1:all+tables start1");
    ctx.expect(served(MAPPED, 0), "");
    assert_eq!(ctx.waits_for(), "its read from gen rank 0");
    ctx.expect(read(MAPPED, DIGEST), "seal1:5 -deadline =completed+lease");
    assert_eq!(ctx.core.rows(), 0);
}

#[test]
fn a_seal_waits_for_the_checksum() {
    offered(MAPPED)
        .expect(read(MAPPED, DIGEST), "")
        .expect(served(MAPPED, 0), "seal1:5 -deadline =completed+lease");
}

#[test]
fn a_streamed_send_seals_once_after_its_push() {
    offered(STREAM)
        .expect(served(STREAM, 0), "seal2:5")
        .expect(read(STREAM, DIGEST), "-deadline =completed+lease");
}

#[test]
fn nothing_is_offered_before_it_is_ready() {
    let last = Input::Ready { attempt: FIRST, part: Part::ALL, aux: aux(1) };
    Rank::alone()
        .sending()
        .expect(ask(MAPPED, asking(0, 3)), "open1")
        .expect(ready(HALF), "offer1:part+tables start1")
        .expect(ask(STREAM, asking(1, 3)), "open2 offer2:part start2")
        .expect(last, "offer1:all+aux start1 offer2:all+aux start2")
        .expect(ask(THIRD, asking(2, 3)), "open3 offer3:all+aux start3")
        .expect(served(STREAM, 0), "")
        .expect(served(STREAM, 1), "seal2:10");
}

#[test]
fn parts_past_the_limit_wait_for_the_last() {
    let mut ctx = Rank::alone().sending();
    for _ in 1..MAX_PARTS {
        assert_eq!(ctx.core.step(ready(HALF), &mut Vec::new()), Effect::Applied);
    }
    ctx.expect(ready(HALF), "stale").expect(ready(Part::ALL), "");
    assert_eq!(MAX_PARTS, 65536);
}

#[test]
fn a_send_waits_for_every_rank_of_the_team() {
    let mut ctx = Rank::alone().sending().after([ready(Part::ALL), ask(STREAM, asking(1, 2))]);
    assert_eq!(ctx.waits_for(), "an ask from gen rank 0, its read from gen rank 1");
    ctx.expect(served(STREAM, 0), "seal2:5").expect(read(STREAM, DIGEST), "");
    assert_eq!(ctx.waits_for(), "an ask from gen rank 0");
    let mut ctx = ctx.after([ask(MAPPED, asking(0, 2)), served(MAPPED, 0)]);
    ctx.expect(read(MAPPED, DIGEST), "seal1:5 -deadline =completed+lease");
}

#[test]
fn the_order_of_asks_leaves_no_trace() {
    let asks = [ask(MAPPED, asking(0, 2)), ask(STREAM, asking(1, 2))];
    let forwards = Rank::alone().sending().after(asks.clone());
    let mut backwards = Rank::alone().sending().after(asks.into_iter().rev());
    assert_eq!(forwards.core, backwards.core);
    backwards.expect(ready(HALF), "offer1:part+tables start1 offer2:part start2");
}

#[test]
fn the_first_team_to_ask_claims_the_send() {
    let other_team = RankId { instance: 0xC, rank: 1, size: 2 };
    Rank::alone()
        .sending()
        .expect(ask(MAPPED, asking(0, 2)), "open1")
        .expect(ask(STREAM, Ask { rank_id: other_team, ..asking(1, 2) }), "revoke2:duplicate_id")
        .expect(ask(STREAM, asking(1, 3)), "revoke2:duplicate_id")
        .expect(ask(STREAM, asking(0, 2)), "revoke2:duplicate_id")
        .expect(ask(MAPPED, Ask { attempt: FIRST, ..asking(1, 2) }), "revoke1:duplicate_id")
        .expect(decline(STREAM, Decline { instance: 0xC, ..declining(1) }), "stale")
        .expect(decline(STREAM, declining(1)), "revoke1:declined halt1 -deadline =declined+lease");
}

#[test]
fn another_length_fails_both_sides() {
    let other = Ask { want: want(TOKENS + 1), ..asking(0, 1) };
    Rank::alone()
        .sending()
        .expect(ask(MAPPED, other), "revoke1:incompatible -deadline =incompatible+lease");
}

#[test]
fn a_misbehaving_gen_is_severed() {
    Rank::alone()
        .sending()
        .expect(ask(MAPPED, asking(1, 1)), "sever1")
        .expect(ask(MAPPED, asking(0, MAX_TEAM + 1)), "sever1")
        .expect(ask(MAPPED, asking(0, MAX_TEAM)), "open1")
        .expect(ask(MAPPED, asking(0, MAX_TEAM)), "sever1")
        .expect(ready(HALF), "offer1:part+tables start1")
        .expect(read(MAPPED, DIGEST), "sever1");
    offered(MAPPED).expect(read(MAPPED, DIGEST), "").expect(read(MAPPED, DIGEST), "sever1");
}

#[test]
fn frames_of_other_attempts_and_links_are_stale() {
    offered(MAPPED)
        .expect(read(STREAM, DIGEST), "stale")
        .expect(withdraw(STREAM, PEER), "stale")
        .expect(withdraw(MAPPED, FIRST), "stale")
        .expect(served(STREAM, 0), "stale")
        .expect(served(MAPPED, 1), "stale")
        .expect(link_down(STREAM), "stale")
        .expect(Input::Writable(FIRST), "stale");
    Rank::alone().expect(read(MAPPED, DIGEST), "stale").expect(withdraw(MAPPED, PEER), "stale");
}

#[test]
fn a_withdrawal_ends_the_send_once_it_is_quiet() {
    let mut ctx = offered(STREAM);
    ctx.expect(withdraw(STREAM, PEER), "revoke2:cancelled halt2 +drain");
    ctx.expect(broken(served(STREAM, 0)), "-drain -deadline =cancelled+lease");
    assert_eq!(ctx.result().unwrap_err().origin(), Origin::Peer);
}

#[test]
fn a_seal_is_never_revoked() {
    offered(STREAM).after([served(STREAM, 0)]).expect(cancel(), "-deadline =cancelled+lease");
}

#[test]
fn ctx_takes_mapped_blocks_back_without_waiting_for_gen() {
    let mut ctx = offered(MAPPED).after([served(MAPPED, 0)]);
    ctx.expect(deadline(), "revoke1:timed_out -deadline =timed_out+lease");
    assert!(ctx.result().unwrap_err().detail().ends_with("its read from gen rank 0"));
    ctx.expect(read(MAPPED, DIGEST), "stale").expect(deadline(), "stale");
}

#[test]
fn a_lost_link_matters_until_its_read() {
    offered(MAPPED).expect(link_down(MAPPED), "revoke1:peer_lost halt1 +drain");
    offered(MAPPED).after([read(MAPPED, DIGEST)]).expect(link_down(MAPPED), "stale");
}

#[test]
fn a_failed_push_or_a_wrong_digest_fails_the_send() {
    offered(STREAM)
        .expect(broken(served(STREAM, 0)), "revoke2:backend halt2 -deadline =backend+lease");
    offered(STREAM)
        .after([served(STREAM, 0)])
        .expect(read(STREAM, DIGEST + 1), "-deadline =checksum_mismatch+lease");
}

#[test]
fn admission_refuses_duplicates_and_excess() {
    let mut rank = Rank::alone().sending();
    assert_eq!(rank.send(ID), "duplicate_id");
    rank.expect(Input::Reject(ID), "stale");
    assert_eq!(rank.receive(ID), "+deadline");
    assert_eq!(rank.send(ID + 1), "busy");
    assert_eq!(rank.core.attempt(Side::Gen, ID), Some(Attempt(2)));
    assert_eq!(rank.core.stage(FIRST), Some(Stage::Offering));
}

#[test]
fn a_stop_fails_everything_without_a_vote() {
    let mut rank = Rank::voting(0, 2).sending();
    assert_eq!(rank.core.stopped(), None);
    rank.expect(ask(MAPPED, Ask { id: ID + 1, ..asking(0, 1) }), "");
    rank.expect(stop(), "revoke1:shut_down -deadline =shut_down+lease").expect(stop(), "stale");
    rank.expect(ask(MAPPED, asking(0, 1)), "revoke1:shut_down");
    assert_eq!(rank.send(ID), "shut_down");
    assert_eq!((rank.core.stopped(), rank.core.rows()), (Some(&error(Cause::ShutDown)), 0));
}
