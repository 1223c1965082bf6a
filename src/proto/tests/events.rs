//! Readiness events: until one fires, the caller's own kernels may touch the blocks.

use super::*;

fn awaiting(mut rank: Rank, submission: Submission) -> Rank {
    assert_eq!(rank.submit(Submission { awaits: true, ..submission }), "+deadline");
    rank
}

fn send(rank: Rank) -> Rank {
    awaiting(rank, Submission::send(ID, TOKENS, tables()))
}

fn receive(rank: Rank) -> Rank {
    awaiting(rank, Submission::receive(ticket(), want(TOKENS), tables()))
}

#[test]
fn a_request_that_fails_before_its_event_keeps_its_blocks_until_it_fires() {
    for (mut rank, words) in
        [(send(Rank::alone()), "+drain"), (receive(Rank::alone()), "decline:cancelled +drain")]
    {
        rank.expect(cancel(), words);
        assert_eq!(rank.leases(), [LEASE]);
        rank.clone().expect(Input::Fired(FIRST), "-drain -deadline =cancelled+lease");
        rank.expect(Input::Expired(Timer::Drain(FIRST)), "-deadline =cancelled");
        assert!(rank.core.is_quarantined(FIRST));
        rank.expect(Input::Fired(FIRST), "release").expect(Input::Fired(FIRST), "stale");
        assert_eq!(rank.core.rows(), 0);
    }
}

#[test]
fn a_receive_does_not_ask_before_its_event() {
    receive(Rank::alone())
        .expect(Input::Writable(FIRST), "stale")
        .expect(Input::Fired(FIRST), "")
        .expect(Input::Fired(FIRST), "stale")
        .expect(Input::Writable(FIRST), "locate")
        .expect(Input::Await(FIRST), "stale");
}

#[test]
fn blocks_wait_for_every_event_and_every_operation() {
    send(Rank::alone())
        .after([Input::Await(FIRST), ready(HALF), ask(STREAM, asking(0, 1)), cancel()])
        .expect(Input::Await(FIRST), "")
        .expect(Input::Fired(FIRST), "")
        .expect(Input::Fired(FIRST), "")
        .expect(served(STREAM, 0), "")
        .expect(Input::Fired(FIRST), "-drain -deadline =cancelled+lease");
}

#[test]
fn a_served_send_waits_for_its_last_event() {
    send(Rank::alone())
        .after([ready(Part::ALL), ask(STREAM, asking(0, 1)), served(STREAM, 0)])
        .expect(read(STREAM, DIGEST), "")
        .expect(Input::Fired(FIRST), "-deadline =completed+lease");
}

#[test]
fn an_event_after_a_failed_vote_puts_the_blocks_in_quarantine() {
    let mut ctx = Rank::voting(0, 2).sending().after([cancel()]);
    let cast = ctx.core.ballot();
    ctx.expect(Input::Await(FIRST), "").expect(Input::Await(FIRST), "");
    assert_eq!(ctx.core.ballot(), cast);
    ctx.expect(Input::Tally(vec![cast; 2]), "-deadline =cancelled");
    ctx.expect(Input::Fired(FIRST), "").expect(Input::Fired(FIRST), "release");
}
