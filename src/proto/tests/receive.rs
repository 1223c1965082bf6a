use super::*;
use crate::Origin;

fn copying(link: Link) -> Rank {
    Rank::alone().pulling(&[link]).after([whole_offer(link)])
}

#[test]
fn a_mapped_receive_asks_copies_and_waits_for_the_seal() {
    let located = || Input::Located { attempt: FIRST, team: vec![MAPPED].into() };
    let mut rank = Rank::alone().gated();
    for (awaited, input, words) in [
        ("its readiness event", located(), "stale"),
        ("its readiness event", Input::Writable(FIRST), "locate"),
        ("a connection to ctx", Input::Writable(FIRST), "stale"),
        ("a connection to ctx", located(), "open1 ask1"),
        ("an offer from ctx rank 0", offer(MAPPED, HALF, true, None), "start1"),
        ("bytes from ctx rank 0", copied(MAPPED, 0), ""),
        ("an offer from ctx rank 0", offer(MAPPED, Part::ALL, false, aux(1)), "start1"),
        ("bytes from ctx rank 0", copied(MAPPED, 1), "read1:10"),
        ("the seal from ctx rank 0", sealed(MAPPED, 10), "-deadline =completed+lease"),
    ] {
        assert_eq!((rank.waits_for(), rank.leases()), (awaited.into(), vec![LEASE]));
        rank.expect(input, words);
    }
    assert_eq!((rank.result(), rank.core.rows()), (Ok(aux(1)), 0));
}

#[test]
fn a_seal_may_overtake_a_stream() {
    copying(STREAM)
        .expect(sealed(STREAM, DIGEST), "")
        .expect(copied(STREAM, 0), "read2:5 -deadline =completed+lease");
}

#[test]
fn every_source_must_seal_and_the_lowest_aux_wins() {
    let mut rank = Rank::alone().pulling(&[MAPPED, STREAM]).after([
        offer(STREAM, Part::ALL, false, aux(2)),
        copied(STREAM, 0),
        sealed(STREAM, DIGEST),
        offer(MAPPED, Part::ALL, true, aux(1)),
        copied(MAPPED, 0),
    ]);
    assert_eq!(rank.waits_for(), "the seal from ctx rank 0");
    rank.expect(link_down(STREAM), "stale");
    rank.clone().expect(link_down(MAPPED), "withdraw1 withdraw2 -deadline =peer_lost+lease");
    rank.expect(sealed(MAPPED, DIGEST), "warn -deadline =completed+lease");
    assert_eq!(rank.result(), Ok(aux(1)));
}

#[test]
fn empty_aux_counts_as_none_and_only_differing_aux_warns() {
    let empty = || Some(Arc::default());
    for (given, taken, warns) in [
        ([empty(), aux(2)], aux(2), false),
        ([empty(), empty()], None, false),
        ([aux(1), None], aux(1), false),
        ([aux(1), aux(1)], aux(1), false),
        ([aux(2), aux(1)], aux(2), true),
    ] {
        let mut rank = Rank::alone().pulling(&[STREAM, THIRD]);
        for (link, aux) in [STREAM, THIRD].into_iter().zip(given) {
            let whole = offer(link, Part::ALL, false, aux);
            rank = rank.after([whole, sealed(link, DIGEST), copied(link, 0)]);
        }
        assert_eq!((rank.result(), rank.said().contains("warn")), (Ok(taken), warns));
    }
}

#[test]
fn giving_up_before_asking_declines_the_ticket() {
    let unreachable = Input::Fail { attempt: FIRST, error: error(Cause::Unreachable) };
    let locating = || Rank::alone().gated().after([Input::Writable(FIRST)]);
    Rank::alone().gated().expect(cancel(), "decline:cancelled -deadline =cancelled+lease");
    locating().expect(unreachable, "-deadline =unreachable+lease");
    let nobody = Input::Located { attempt: FIRST, team: Vec::new().into() };
    locating().expect(nobody, "decline:protocol -deadline =protocol+lease");
    Rank::alone().expect(Input::Decline(Ticket::new("ctx:1", ID), ID), "decline:declined");
}

#[test]
fn a_misbehaving_ctx_is_severed() {
    Rank::alone()
        .pulling(&[MAPPED, STREAM])
        .expect(offer(MAPPED, HALF, false, None), "sever1")
        .expect(offer(STREAM, HALF, true, None), "sever2")
        .expect(offer(STREAM, HALF, false, aux(1)), "sever2")
        .expect(sealed(STREAM, DIGEST), "sever2")
        .expect(offer(MAPPED, HALF, true, None), "start1")
        .expect(offer(MAPPED, HALF, true, None), "sever1");
    copying(MAPPED).expect(sealed(MAPPED, DIGEST), "sever1");
    copying(STREAM)
        .expect(whole_offer(STREAM), "sever2")
        .expect(sealed(STREAM, DIGEST), "")
        .expect(sealed(STREAM, DIGEST), "sever2")
        .expect(revoked(STREAM), "sever2");
}

#[test]
fn aux_data_is_limited() {
    let with = |opaque| {
        let (first_tokens, draft_tokens) = (vec![0; 2], vec![0; 3]);
        let aux = Aux { first_tokens, draft_tokens, opaque: vec![0; opaque] };
        Rank::alone().pulling(&[STREAM]).step(offer(STREAM, Part::ALL, false, Some(aux.into())))
    };
    assert_eq!([with(1_048_556), with(1_048_557)], ["start2", "sever2"]);
}

#[test]
fn offers_are_limited() {
    let mut rank = Rank::alone().pulling(&[STREAM]);
    for _ in 0..MAX_PARTS {
        rank.core.step(offer(STREAM, HALF, false, None), &mut Vec::new());
    }
    rank.expect(offer(STREAM, HALF, false, None), "sever2");
}

#[test]
fn only_the_completion_that_is_due_counts() {
    Rank::alone()
        .pulling(&[MAPPED])
        .expect(copied(MAPPED, 0), "stale")
        .expect(whole_offer(STREAM), "stale")
        .expect(link_down(STREAM), "stale")
        .expect(whole_offer(MAPPED), "start1")
        .expect(copied(MAPPED, 1), "stale")
        .expect(copied(STREAM, 0), "stale")
        .expect(copied(MAPPED, 0), "read1:5")
        .expect(copied(MAPPED, 0), "stale")
        .expect(copied(MAPPED, 1), "stale");
}

#[test]
fn a_failed_copy_or_a_wrong_digest_fails_the_receive() {
    copying(MAPPED).expect(broken(copied(MAPPED, 0)), "withdraw1 halt1 -deadline =backend+lease");
    copying(MAPPED)
        .after([copied(MAPPED, 0)])
        .expect(sealed(MAPPED, DIGEST + 1), "withdraw1 -deadline =checksum_mismatch+lease");
}

#[test]
fn blocks_come_back_only_when_every_copy_has_ended() {
    let mut rank =
        Rank::alone().pulling(&[MAPPED, STREAM]).after([whole_offer(MAPPED), whole_offer(STREAM)]);
    rank.expect(revoked(MAPPED), "withdraw1 withdraw2 halt1 halt2 +drain");
    assert_eq!(
        (rank.waits_for(), rank.leases()),
        ("its own copies to stop and its readiness events to fire".into(), vec![LEASE])
    );
    rank.expect(cancel(), "stale").expect(deadline(), "").expect(copied(MAPPED, 1), "stale");
    rank.expect(copied(MAPPED, 0), "")
        .expect(broken(copied(STREAM, 0)), "-drain -deadline =cancelled+lease");
    assert_eq!(rank.result().unwrap_err().origin(), Origin::Peer);
}

#[test]
fn a_copy_that_does_not_end_keeps_its_blocks_in_quarantine() {
    let drain = || Input::Expired(Timer::Drain(FIRST));
    let mut rank =
        Rank::alone().pulling(&[MAPPED, STREAM]).after([whole_offer(MAPPED), whole_offer(STREAM)]);
    rank.expect(drain(), "stale");
    let mut rank = rank.after([cancel()]);
    rank.expect(drain(), "-deadline =cancelled").expect(copied(MAPPED, 0), "");
    rank.expect(copied(MAPPED, 0), "stale");
    assert_eq!((rank.core.quarantined().collect(), rank.core.rows()), (vec![&LEASE], 1));
    rank.expect(copied(STREAM, 0), "release");
    assert_eq!(rank.core.rows(), 0);
}

#[test]
fn a_dropped_handle_cancels_and_releases() {
    copying(MAPPED)
        .expect(Input::Abandon(FIRST), "withdraw1 halt1 +drain")
        .expect(copied(MAPPED, 0), "-drain release -deadline =cancelled")
        .expect(Input::Abandon(FIRST), "stale");
}
