//! Which round ends a team's poll or prepare.

use super::*;
use crate::proto::rounds::{Conclusion, conclude};

/// Whether a round that completes `ended` receives ends the collective.
fn ends(intents: [Intent; 2], ended: u64) -> Result<bool, Cause> {
    let stance = Stance::Done(Content { tokens: TOKENS, source: None });
    let vote = |id| Vote {
        side: Side::Gen,
        id,
        stance: stance.clone(),
        echo: false,
        patience: Patience::Waiting,
    };
    let ballots = vec![(0..ended).map(vote).collect(); 2];
    conclude(&intents, &ballots).map(|it| it.is_some()).map_err(|it| it.cause())
}

#[test]
fn a_poll_ends_when_all_ranks_are_in_it_and_one_is_satisfied() {
    let poll = |remaining, expired| Intent::Poll { side: Side::Gen, remaining, expired };
    let of_sends = || Intent::Poll { side: Side::Ctx, remaining: 1, expired: false };
    assert_eq!(ends([poll(2, false), poll(2, false)], 1), Ok(false));
    assert_eq!(ends([poll(2, false), poll(1, false)], 1), Ok(true));
    assert_eq!(ends([poll(2, false), poll(2, true)], 0), Ok(true));
    assert_eq!(ends([poll(0, true), Intent::Vote], 1), Ok(false));
    assert_eq!(ends([of_sends(), of_sends()], 1), Ok(false));
    assert_eq!(ends([poll(0, true), of_sends()], 1), Err(Cause::RankLost));
}

#[test]
fn a_team_is_asked_when_all_ranks_are_and_withdrawn_when_any_is() {
    use Interest::{Asked, Withdrawn};
    let prepare =
        |interests: &[_], expired| Intent::Prepare { interests: interests.into(), expired };
    let intents = [
        prepare(&[(1, Asked), (2, Asked), (3, Asked), (4, Withdrawn), (5, Withdrawn)], false),
        prepare(&[(1, Asked), (3, Withdrawn), (5, Withdrawn)], false),
    ];
    let Ok(Some(Conclusion::Prepare(agreed))) = conclude(&intents, &[]) else { panic!() };
    assert_eq!(agreed, [(1, Asked), (3, Withdrawn), (4, Withdrawn), (5, Withdrawn)]);
    for expired in [false, true] {
        assert_eq!(ends([prepare(&[(2, Asked)], false), prepare(&[], expired)], 0), Ok(expired));
    }
}

#[test]
fn a_rank_in_a_call_awaits_only_a_teammate_that_has_nothing_to_do() {
    let entry = |intent, has_requests| Entry::new(intent, false, has_requests, Ballot::new());
    let polling = entry(Intent::Poll { side: Side::Gen, remaining: 1, expired: true }, false);
    let (busy, at_rest) = (entry(Intent::Vote, true), entry(Intent::Vote, false));
    let all = [polling.clone(), busy.clone(), at_rest];
    assert_eq!(awaited_teammate(&polling, &all), Some(2));
    assert_eq!(awaited_teammate(&polling, &all[..2]), None);
    assert_eq!(awaited_teammate(&busy, &all), None);
}
