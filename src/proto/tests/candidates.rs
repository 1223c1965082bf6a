//! Tickets that name several ctx teams.

use super::*;
use crate::limits::MAX_CANDIDATES;

const BOTH: &str = "a:1/7/a.3,b:1/7";

fn team(instance: u64, links: &[Link]) -> Input {
    Input::Located { attempt: FIRST, team: CtxTeam { instance, ..links.to_vec().into() } }
}

/// It has links to the first team's two ranks, and none to the second team.
fn half_located() -> Rank {
    let mut rank = Rank::alone();
    rank.submit(Submission::receive(BOTH.parse().unwrap(), want(TOKENS), tables()));
    rank.expect(Input::Writable(FIRST), "locate").expect(team(0xA, &[MAPPED, STREAM]), "locate");
    assert!(matches!(&rank.outputs[0], Output::Locate { address, .. } if &**address == "b:1"));
    rank
}

fn asked() -> Rank {
    half_located().after([team(0xB, &[THIRD])])
}

#[test]
fn every_rank_of_every_team_is_asked_with_its_own_epoch() {
    let rank = asked();
    assert_eq!(rank.said(), "open1 ask1 open2 ask2 open3 ask3");
    let stamps = rank.outputs.iter().filter_map(|output| match output {
        Output::ToCtx(_, ToCtx::Ask(ask)) => Some(ask.epoch.map(|it| it.stamp)),
        _ => None,
    });
    assert_eq!(Vec::from_iter(stamps), [Some(3), Some(3), None]);
    assert_eq!(rank.waits_for(), "an offer from ctx rank 0, an offer from ctx rank 1");
}

#[test]
fn the_first_team_to_offer_serves_and_the_others_matter_no_more() {
    asked()
        .expect(sealed(MAPPED, DIGEST), "sever1")
        .expect(whole_offer(THIRD), "start3 withdraw1 halt1 withdraw2 halt2")
        .expect(whole_offer(MAPPED), "stale")
        .expect(revoked(STREAM), "stale")
        .expect(link_down(STREAM), "stale")
        .expect(copied(THIRD, 0), "read3:5")
        .expect(sealed(THIRD, DIGEST), "-deadline =completed+lease");
    let served = asked().after([whole_offer(STREAM), copied(STREAM, 0), sealed(STREAM, DIGEST)]);
    assert_eq!(served.waits_for(), "an offer from ctx rank 0");
}

#[test]
fn until_an_offer_any_team_s_failure_fails_the_receive() {
    let withdrawn = "withdraw1 withdraw2 withdraw3 halt1 halt2 halt3 -deadline";
    asked().expect(revoked(THIRD), &format!("{withdrawn} =cancelled+lease"));
    asked().expect(link_down(MAPPED), &format!("{withdrawn} =peer_lost+lease"));
    let declined = "decline:peer_lost decline:peer_lost -deadline =peer_lost+lease";
    half_located().expect(link_down(THIRD), "stale").expect(link_down(STREAM), declined);
}

#[test]
fn one_team_at_two_addresses_is_refused() {
    let rank = half_located().after([team(0xA, &[THIRD])]);
    assert_eq!(rank.result().unwrap_err().cause(), Cause::InvalidInput);
}

#[test]
fn a_decline_goes_to_every_team_and_a_hold_to_none() {
    let (mut rank, both) = (Rank::alone(), BOTH.parse::<Ticket>().unwrap());
    rank.expect(Input::Decline(both.clone(), ID), "decline:declined decline:declined");
    let refusal = rank.core.hold(both, None, &mut Vec::new()).unwrap_err();
    assert_eq!(refusal.cause(), Cause::InvalidInput);
    // It waits for the receive, which may be of the same send.
    asked().expect(Input::Decline(Ticket::new("b:1", ID), ID), "");
}

#[test]
fn a_ticket_s_teams_have_one_id_and_different_addresses() {
    let both: Ticket = BOTH.parse().unwrap();
    assert_eq!((both.to_string().as_str(), both.address()), (BOTH, "a:1"));
    let three = Ticket::any_of([Ticket::new("c:1", ID), both]).unwrap();
    assert_eq!(three.to_string(), format!("c:1/7,{BOTH}"));
    let many = |count| Vec::from_iter((0..count).map(|port| format!("a:{port}/7"))).join(",");
    assert!(many(MAX_CANDIDATES).parse::<Ticket>().is_ok());
    for (text, reason) in [
        (many(MAX_CANDIDATES + 1).as_str(), "at most 1024"),
        ("a:1/7,b:1/8", "7 and 8"),
        ("a:1/7,b:1/7,a:1/7/a.3", "a:1 twice"),
        ("a:1/7,b:1/7,b:1/7", "b:1 twice"),
        ("a:1/7,", "not a ticket"),
    ] {
        let error = text.parse::<Ticket>().unwrap_err();
        assert!(error.cause() == Cause::InvalidInput && error.detail().contains(reason), "{error}");
    }
    assert_eq!(Ticket::any_of([]).unwrap_err().cause(), Cause::InvalidInput);
}
