//! Block tables that grow while a send is streamed.

use super::*;

/// Two groups of four positions. The second has blocks for its first `known`.
fn grown(known: u32) -> Arc<Tables> {
    let table = |known| (0..4).map(|block| (block < known).then_some(block)).collect();
    Arc::new(vec![table(4), table(known)])
}

fn grow(known: u32) -> Input {
    Input::AddBlocks { attempt: FIRST, tables: grown(known) }
}

fn growing() -> Rank {
    let mut ctx = Rank::alone();
    ctx.submit(Submission::send(ID, TOKENS, grown(1)));
    ctx
}

fn update(group: u32, first: u32, blocks: &[u32]) -> TableUpdate {
    TableUpdate { group, first, blocks: blocks.iter().copied().map(Some).collect() }
}

fn updating(link: Link, update: TableUpdate) -> Input {
    Input::FromCtx(link, ToGen::Offer(Offer { updates: vec![update], ..Offer::new(FIRST, HALF) }))
}

#[test]
fn new_blocks_go_with_the_next_offer() {
    let mut ctx = growing().after([ask(MAPPED, asking(0, 3)), ready(HALF)]);
    ctx.expect(grow(1), "stale").expect(grow(2), "").expect(grow(3), "");
    ctx.expect(ready(HALF), "offer1:part+updates start1");
    assert_eq!(ctx.last_offer().updates, [update(1, 1, &[1, 2])]);
    assert_eq!(ctx.last_operation().source, Some(grown(3)));
    ctx.expect(ready(Part::ALL), "offer1:all start1");
    assert_eq!(ctx.last_operation().source, None);
    ctx.expect(grow(4), "stale");
}

#[test]
fn a_first_offer_has_the_tables_as_they_are_then() {
    for order in [
        [ask(MAPPED, asking(0, 1)), grow(2), ready(HALF)],
        [ready(HALF), grow(2), ask(MAPPED, asking(0, 1))],
    ] {
        let offer = growing().after(order).last_offer();
        assert_eq!((offer.tables, offer.updates), (Some(grown(2)), Vec::new()));
    }
}

#[test]
fn a_streamed_link_carries_no_updates() {
    let mut ctx = growing().after([ask(STREAM, asking(0, 1)), ready(HALF), grow(2)]);
    ctx.expect(ready(Part::ALL), "offer2:all start2");
    assert_eq!(ctx.last_operation().source, Some(grown(2)));
}

#[test]
fn growth_fails_only_a_version_1_gen_that_has_the_old_tables() {
    let old = |link| growing().after([ask(link, Ask { version_1: true, ..asking(0, 1) })]);
    old(STREAM).after([ready(HALF)]).expect(grow(2), "");
    let mut ctx = old(MAPPED);
    ctx.expect(grow(2), "").expect(ready(HALF), "offer1:part+tables start1");
    ctx.expect(grow(3), "revoke1:incompatible halt1 +drain").step(served(MAPPED, 0));
    assert!(ctx.result().unwrap_err().detail().contains("block tables that grow"));
}

fn with_tables() -> Rank {
    let first = Offer { tables: Some(grown(1)), ..Offer::new(FIRST, HALF) };
    Rank::alone().pulling(&[MAPPED, STREAM]).after([Input::FromCtx(MAPPED, ToGen::Offer(first))])
}

#[test]
fn gen_adds_each_update_to_ctx_s_tables() {
    let mut rank = with_tables();
    for (input, source) in [
        (updating(MAPPED, update(1, 1, &[1])), Some(grown(2))),
        (offer(MAPPED, HALF, false, None), None),
        (updating(MAPPED, update(1, 2, &[2, 3])), Some(grown(4))),
    ] {
        assert_eq!(rank.expect(input, "start1").last_operation().source, source);
    }
}

#[test]
fn an_update_outside_the_tables_is_severed() {
    with_tables()
        .expect(updating(MAPPED, update(2, 0, &[0])), "sever1")
        .expect(updating(MAPPED, update(1, 3, &[3, 4])), "sever1")
        .expect(updating(MAPPED, update(1, u32::MAX, &[])), "sever1")
        .expect(updating(STREAM, update(1, 1, &[1])), "sever2");
    Rank::alone().pulling(&[MAPPED]).expect(updating(MAPPED, update(0, 0, &[1])), "sever1");
}
