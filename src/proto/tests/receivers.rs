//! Sends that outlive receives.

use super::*;
use crate::limits::MAX_RECEIVES;

const COMPLETED: &str = "-deadline =completed+lease";

/// The one rank of a gen team asks, under this receive id.
fn ask_as(link: Link, receive: RequestId) -> Input {
    ask(link, Ask { receive: receive.into(), ..asking(0, 1) })
}

fn decline_as(link: Link, receive: RequestId) -> Input {
    decline(link, Decline { receive: receive.into(), ..declining(0) })
}

/// All of a receive but its confirmation.
fn reads(link: Link, receive: RequestId) -> [Input; 3] {
    [ask_as(link, receive), served(link, 0), read(link, DIGEST)]
}

#[test]
fn a_send_ends_when_each_receiver_has_confirmed() {
    let mut ctx = Rank::alone().sending_to(2).after([ask_as(STREAM, 1)]);
    ctx.expect(served(STREAM, 0), "seal2:5+confirm").expect(read(STREAM, DIGEST), "");
    assert_eq!(ctx.waits_for(), "its confirmation from gen rank 0");
    ctx.expect(confirm(STREAM), "").expect(confirm(STREAM), "stale");
    // The same receiver again is served, and counts once.
    let mut ctx = ctx.after(reads(THIRD, 1));
    ctx.expect(confirm(THIRD), "");
    let mut ctx = ctx.after(reads(MAPPED, 2));
    ctx.expect(confirm(MAPPED), COMPLETED);
    assert_eq!(ctx.core.rows(), 0);
}

#[test]
fn a_receiver_counts_only_when_all_its_ranks_have_confirmed() {
    let rank = |link, rank| {
        [ask(link, asking(rank, 2)), served(link, 0), read(link, DIGEST), confirm(link)]
    };
    let ctx = Rank::alone().sending_to(1).after(rank(STREAM, 0));
    assert_eq!(ctx.waits_for(), "an ask from gen rank 1");
    assert_eq!(ctx.after(rank(THIRD, 1)).said(), COMPLETED);
}

#[test]
fn a_failed_receive_leaves_the_send_to_another() {
    let wrong_length = ask(STREAM, Ask { want: want(TOKENS + 1), ..asking(0, 1) });
    let (asked, pushed) = (|| ask_as(STREAM, ID), || served(STREAM, 0));
    for failure in [
        vec![asked(), withdraw(STREAM, PEER), pushed()],
        vec![asked(), broken(pushed())],
        vec![asked(), pushed(), read(STREAM, DIGEST + 1)],
        vec![asked(), pushed(), read(STREAM, DIGEST), link_down(STREAM)],
        vec![asked(), pushed(), read(STREAM, DIGEST), withdraw(STREAM, PEER)],
        vec![decline(STREAM, Decline { reason: error(Cause::Cancelled), ..declining(0) })],
        vec![wrong_length],
    ] {
        let mut ctx = Rank::alone().sending_to(1).after(failure);
        assert_eq!(ctx.waits_for(), "gen to ask");
        ctx.expect(ask_as(MAPPED, ID), "revoke1:stale_ticket");
        ctx.after(reads(THIRD, ID + 1)).expect(confirm(THIRD), COMPLETED);
    }
}

#[test]
fn a_send_waits_for_the_pushes_of_a_failed_receive() {
    let mut ctx = Rank::alone().sending_to(1).after([ask_as(STREAM, 1)]);
    ctx.expect(withdraw(STREAM, PEER), "revoke2:cancelled halt2")
        .expect(ask_as(STREAM, 3), "sever2");
    ctx.after(reads(THIRD, 2)).expect(confirm(THIRD), "").expect(served(STREAM, 0), COMPLETED);
}

#[test]
fn each_receiver_that_declines_counts_once() {
    let mut ctx = Rank::alone().sending_to(2);
    ctx.expect(decline_as(STREAM, 1), "").expect(decline_as(THIRD, 1), "");
    ctx.clone().expect(decline_as(STREAM, 2), "-deadline =declined+lease");
    ctx.after(reads(STREAM, 2)).expect(confirm(STREAM), COMPLETED);
}

#[test]
fn a_send_that_has_its_count_still_serves_receives_and_holds_under_way() {
    let mut ctx = Rank::alone().sending_to(1).after(reads(STREAM, 1)).after(reads(THIRD, 2));
    ctx.expect(confirm(STREAM), "");
    ctx.clone().expect(withdraw(THIRD, PEER), COMPLETED);
    ctx.expect(hold(MAPPED, None), "+limit").expect(confirm(THIRD), "");
    ctx.expect(release(MAPPED), "+deadline -limit +deadline -deadline =completed+lease");
}

#[test]
fn a_send_that_lacks_a_receiver_times_out() {
    let ctx = Rank::alone().sending_to(2).after(reads(STREAM, 1));
    ctx.after([confirm(STREAM)]).expect(deadline(), "-deadline =timed_out+lease");
}

#[test]
fn a_version_1_receiver_counts_at_its_read_and_retries_under_its_name() {
    let old = |link| ask(link, Ask { version_1: true, ..asking(0, 1) });
    Rank::alone()
        .sending_to(1)
        .after([old(THIRD), broken(served(THIRD, 0)), old(STREAM)])
        .expect(served(STREAM, 0), "seal2:5")
        .expect(read(STREAM, DIGEST), COMPLETED);
}

#[test]
fn a_confirmation_out_of_turn_is_severed() {
    Rank::alone().after([ask_as(STREAM, 1)]).expect(confirm(STREAM), "sever2");
    let asked = || Rank::alone().sending_to(1).after([ask(STREAM, asking(0, 2))]);
    asked().after([served(STREAM, 0)]).expect(confirm(STREAM), "sever2");
    asked().after([read(STREAM, DIGEST)]).expect(confirm(STREAM), "sever2");
    let all_read = [served(STREAM, 0), read(STREAM, DIGEST)];
    let mut ctx = asked().after(all_read.clone());
    ctx.expect(confirm(THIRD), "stale")
        .expect(confirm(STREAM), "")
        .expect(confirm(STREAM), "sever2");
    let ordinary = Rank::alone().sending().after([ready(Part::ALL), ask(STREAM, asking(0, 2))]);
    ordinary.after(all_read).expect(confirm(STREAM), "sever2");
}

#[test]
fn gen_confirms_to_the_ranks_whose_seals_ask_for_it() {
    Rank::alone()
        .pulling(&[STREAM, THIRD])
        .after([STREAM, THIRD].into_iter().flat_map(|link| [whole_offer(link), copied(link, 0)]))
        .expect(seal_to_confirm(STREAM), "")
        .expect(sealed(THIRD, DIGEST), "confirm2 -deadline =completed+lease");
}

#[test]
fn the_failed_receives_of_a_send_are_limited() {
    let mut ctx = Rank::alone().sending_to(1);
    for receive in 1..MAX_RECEIVES as u64 {
        let (receive, reason) = (receive.into(), error(Cause::Cancelled));
        ctx.core
            .step(decline(STREAM, Decline { receive, reason, ..declining(0) }), &mut Vec::new());
    }
    ctx.expect(ask_as(STREAM, 0), "open2 offer2:all start2");
    ctx.expect(ask_as(THIRD, u64::MAX), "revoke3:busy");
}

#[test]
fn a_version_1_ctx_is_not_asked_twice_for_one_send() {
    let second = Attempt(2);
    let mut rank = Rank::alone().pulling(&[STREAM]);
    rank.submit(Submission { id: 8, ..Submission::receive(ticket(), want(TOKENS), tables()) });
    rank.expect(Input::Writable(second), "locate");
    rank.clone().expect(located(second, 2, &[STREAM]), "open2 ask2");
    rank.clone().expect(located(second, 1, &[THIRD]), "open3 ask3");
    rank.clone().after([cancel()]).expect(located(second, 1, &[STREAM]), "open2 ask2");
    rank.expect(located(second, 1, &[STREAM]), "-deadline =incompatible+lease");
    assert!(rank.result().unwrap_err().detail().contains("several receives"));
}
