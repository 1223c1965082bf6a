use super::*;

fn epoch(ctx: &Rank) -> Option<TicketEpoch> {
    ctx.core.ticket("ctx:1".into(), ID).epoch
}

/// What ctx would answer to an ask with this ticket.
fn answer(ctx: &Rank, epoch: Option<TicketEpoch>) -> String {
    ctx.clone().step(ask(MAPPED, Ask { epoch, ..asking(0, 1) }))
}

const STALE: &str = "revoke1:stale_ticket";

#[test]
fn a_ticket_names_the_first_send_to_end_after_it() {
    let mut ctx = Rank::alone();
    let first = epoch(&ctx);
    assert_eq!(answer(&ctx, first), "");
    ctx.send(ID);
    assert_eq!(answer(&ctx, first), "open1");
    ctx.step(cancel());
    let second = epoch(&ctx);
    assert_eq!([first, second, None].map(|it| answer(&ctx, it)), [STALE, "", ""]);
    ctx.expect(decline(MAPPED, Decline { epoch: first, ..declining(0) }), "stale").send(ID);
    assert_eq!([first, second, None].map(|it| answer(&ctx, it)), [STALE, "open1", "open1"]);
}

#[test]
fn an_ended_receive_makes_no_ticket_stale() {
    let before = epoch(&Rank::alone());
    assert_eq!(epoch(&Rank::alone().gated().after([cancel()])), before);
}

#[test]
fn another_instance_s_ticket_is_stale() {
    assert_eq!(
        answer(&Rank::alone().sending(), Some(TicketEpoch { instance: 0xC, stamp: 0 })),
        STALE
    );
}

#[test]
fn a_ticket_older_than_the_history_is_stale() {
    let stamped = |stamp| Some(TicketEpoch { instance: OURS, stamp });
    let stale_below = |ids: &[RequestId]| {
        let ctx = Rank::alone().after(ids.iter().map(|&id| Input::Reject(id)));
        (0..9).find(|&stamp| answer(&ctx, stamped(stamp)) != STALE).unwrap()
    };
    assert_eq!(stale_below(&[1, 2]), 0);
    assert_eq!(stale_below(&[1, 2, 3]), 1);
    assert_eq!(stale_below(&[ID, 2, 3, 4, 5]), 3);
    assert_eq!(stale_below(&[ID, 2, ID]), 3);
}

#[test]
fn a_closing_send_answers_with_its_error() {
    let ctx = Rank::voting(1, 2).sending().after([cancel()]);
    assert_eq!(answer(&ctx, epoch(&ctx)), "revoke1:cancelled");
}

#[test]
fn a_ticket_from_a_rank_that_has_tallied_waits_for_this_one() {
    let ahead = |stamp| Ask { epoch: Some(TicketEpoch { instance: OURS, stamp }), ..asking(0, 1) };
    let mut ctx = Rank::voting(1, 2).sending().after([cancel(), ask(MAPPED, ahead(1))]);
    ctx.expect(Input::Tally(vec![ctx.core.ballot(); 2]), "-deadline =cancelled+lease");
    assert_eq!(ctx.send(ID), "+deadline open1");
}

#[test]
fn tickets_print_and_parse() {
    let stamped = Rank::alone().after([Input::Reject(1)]).core.ticket("[::1]:80".into(), 42);
    for (ticket, text) in
        [(Ticket::new("[::1]:80", 42), "[::1]:80/42"), (stamped, "[::1]:80/42/a.1")]
    {
        assert_eq!(String::from(ticket.clone()), text);
        assert_eq!((ticket.address(), ticket.id()), ("[::1]:80", 42));
        assert_eq!(Ticket::try_from(text.to_owned()), Ok(ticket));
    }
    for text in ["", "h:1", "h/1", "h:x/1", "h:1/x", "h:1/1/", "h:1/1/a", "h:1/1/g.1", "h:1/1/a.b"]
    {
        assert_eq!(text.parse::<Ticket>().unwrap_err().cause(), Cause::InvalidInput, "{text}");
    }
}

#[test]
fn an_unstamped_ticket_names_the_first_send_of_its_id() {
    let unstamped = |instance| Ticket::for_instance("ctx:1", instance, ID).epoch;
    // Other sends have pushed the start of the history past stamp 0.
    let mut ctx = Rank::alone().after([1, 2, 3].map(Input::Reject));
    assert_eq!([OURS, 0xC].map(|it| answer(&ctx, unstamped(it))), ["", STALE]);
    ctx.send(ID);
    assert_eq!(answer(&ctx, unstamped(OURS)), "open1");
    ctx.step(Input::Abandon(ctx.core.attempt(Side::Ctx, ID).unwrap()));
    assert_eq!(answer(&ctx, unstamped(OURS)), STALE);
    ctx.send(ID);
    assert_eq!(answer(&ctx, unstamped(OURS)), STALE);
}

#[test]
fn an_unstamped_ticket_never_waits_behind_a_closing_send() {
    let ticket = Ticket::for_instance("ctx:1", OURS, ID);
    assert_eq!(ticket.to_string().parse(), Ok(ticket.clone()));
    let ctx = Rank::voting(1, 2).sending().after([cancel()]);
    assert_eq!(answer(&ctx, ticket.epoch), "revoke1:cancelled");
}
