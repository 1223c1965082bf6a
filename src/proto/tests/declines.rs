use super::*;

#[test]
fn a_decline_from_a_rank_that_has_asked_is_ignored() {
    let old = || Decline { rank: None, ..declining(0) };
    let asked = || Rank::alone().sending().after([ask(MAPPED, asking(0, 2))]);
    asked()
        .expect(decline(MAPPED, declining(0)), "stale")
        .expect(decline(STREAM, declining(0)), "stale")
        .expect(decline(MAPPED, old()), "stale")
        .expect(decline(STREAM, Decline { receive: 8.into(), ..declining(1) }), "stale");
    for other_rank in [declining(1), old()] {
        let words = "revoke1:declined halt1 -deadline =declined+lease";
        asked().expect(decline(STREAM, other_rank), words);
    }
}

#[test]
fn an_ask_replaces_a_decline_that_came_before_its_link_was_bound() {
    let unbound = Link { streamed: true, ..MAPPED };
    let mut ctx = Rank::alone().after([decline(unbound, declining(0))]);
    ctx.expect(ask(MAPPED, asking(0, 1)), "-forget1");
    assert_eq!(ctx.send(ID), "+deadline open1");
}

#[test]
fn a_repeated_decline_is_harmless() {
    let epoch = Some(TicketEpoch { instance: OURS, stamp: 0 });
    let again = || decline(MAPPED, Decline { epoch, ..declining(0) });
    let mut ctx = Rank::alone().after([again(), again()]);
    assert_eq!(ctx.core.parked(), 1);
    assert_eq!(ctx.send(ID), "+deadline -forget1 -deadline =declined+lease");
    ctx.expect(again(), "stale");
    ctx.sending().expect(again(), "stale");
}

#[test]
fn a_later_decline_replaces_a_parked_one_even_at_the_limit() {
    let failure = || Decline { reason: error(Cause::Cancelled), ..declining(0) };
    let mut ctx = Rank::alone().after([decline(MAPPED, failure()), decline(STREAM, failure())]);
    ctx.expect(decline(MAPPED, declining(0)), "+forget1");
    let direction =
        Direction::Send { tokens: TOKENS, receivers: Some(1), restarts_deadline: false };
    ctx.submit(Submission { direction, ..Submission::send(ID, TOKENS, tables()) });
    assert_eq!(ctx.result().unwrap_err().cause(), Cause::Declined);
}

#[test]
fn a_decline_waits_for_this_rank_s_receives_of_the_ticket() {
    let mut rank = Rank::alone().pulling(&[STREAM]).after([whole_offer(STREAM), copied(STREAM, 0)]);
    rank.expect(Input::Decline(ticket(), 8), "").expect(Input::Decline(ticket(), 8), "");
    rank.expect(Input::Decline(Ticket::new("other:1", ID), ID), "decline:declined");
    rank.expect(sealed(STREAM, DIGEST), "decline:declined -deadline =completed+lease");
    assert!(matches!(&rank.outputs[0], Output::Decline { decline, .. } if decline.receive.id == 8));
    assert_eq!(rank.core.rows(), 0);
}

#[test]
fn a_decline_waits_for_the_last_of_several_receives() {
    let mut rank = Rank::alone().pulling(&[STREAM]);
    rank.submit(Submission { id: 8, ..Submission::receive(ticket(), want(TOKENS), tables()) });
    rank.expect(Input::Decline(ticket(), ID), "");
    rank.expect(cancel(), "withdraw2 halt2 -deadline =cancelled+lease");
    let words = "decline:cancelled release decline:declined -deadline =cancelled";
    rank.expect(Input::Abandon(Attempt(2)), words);
}
