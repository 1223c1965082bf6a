use super::*;

fn locating() -> Rank {
    let direction = Direction::Receive { ticket: ticket(), want: want(TOKENS), prefix: true };
    let mut rank = Rank::alone();
    rank.submit(Submission { id: ID, tables: tables(), awaits: false, direction });
    rank.after([Input::Writable(FIRST)])
}

fn offer_of(send_tokens: Option<u32>) -> Input {
    Input::FromCtx(STREAM, ToGen::Offer(Offer { send_tokens, ..Offer::new(FIRST, HALF) }))
}

#[test]
fn only_an_ask_for_a_prefix_may_be_shorter_than_the_send() {
    let refused = "revoke2:incompatible -deadline =incompatible+lease";
    for (tokens, prefix, words) in [
        (TOKENS - 1, true, "open2 offer2:all+length start2"),
        (TOKENS, true, "open2 offer2:all start2"),
        (TOKENS + 1, true, refused),
        (TOKENS - 1, false, refused),
    ] {
        let asked = ask(STREAM, Ask { want: want(tokens), prefix, ..asking(0, 1) });
        Rank::alone().sending().after([ready(Part::ALL)]).expect(asked, words);
    }
}

#[test]
fn both_ends_of_a_prefix_plan_with_the_send_s_length() {
    let asked = ask(STREAM, Ask { want: want(1), prefix: true, ..asking(0, 1) });
    let ctx = Rank::alone().sending().after([ready(Part::ALL), asked]);
    assert_eq!(
        (ctx.last_offer().send_tokens, ctx.last_operation().send_tokens),
        (Some(TOKENS), TOKENS)
    );
    for (said, planned) in [(Some(9), 9), (None, TOKENS)] {
        let mut rank = locating().after([located(FIRST, 2, &[STREAM])]);
        assert!(rank.last_ask().prefix);
        assert_eq!(rank.expect(offer_of(said), "start2").last_operation().send_tokens, planned);
    }
}

#[test]
fn a_send_s_length_that_does_not_exceed_the_prefix_is_severed() {
    locating()
        .after([located(FIRST, 2, &[STREAM])])
        .expect(offer_of(Some(TOKENS - 1)), "sever2")
        .expect(offer_of(Some(TOKENS)), "sever2");
}

#[test]
fn a_version_1_ctx_is_not_asked_for_a_prefix() {
    let mut rank = locating();
    rank.expect(located(FIRST, 1, &[STREAM]), "decline:incompatible -deadline =incompatible+lease");
    assert!(rank.result().unwrap_err().detail().contains("prefix"));
}
