use super::*;
use crate::Origin;

fn done(rank: u32) -> Rank {
    let offer = offer(STREAM, Part::ALL, false, aux(1));
    Rank::voting(rank, 2).pulling(&[STREAM]).after([
        offer,
        sealed(STREAM, DIGEST),
        copied(STREAM, 0),
    ])
}

fn copying(rank: u32) -> Rank {
    Rank::voting(rank, 2).pulling(&[STREAM]).after([whole_offer(STREAM)])
}

fn ballots(team: &[Rank; 2]) -> Vec<Ballot> {
    team.iter().map(|rank| rank.core.ballot()).collect()
}

fn tally(team: &mut [Rank; 2], ballots: &[Ballot]) -> [String; 2] {
    team.each_mut().map(|rank| rank.step(Input::Tally(ballots.into())))
}

fn round(team: &mut [Rank; 2]) -> [String; 2] {
    tally(team, &ballots(team))
}

fn origins(team: &[Rank; 2]) -> [Origin; 2] {
    team.each_ref().map(|rank| rank.result().unwrap_err().origin())
}

const COMPLETED: &str = "-deadline =completed+lease";
const CANCELLED: &str = "-deadline =cancelled+lease";

/// A rank that was done has only sent Read, so it tells ctx of a failed ruling.
fn withdrawn(ending: &str) -> String {
    format!("withdraw2 {ending}")
}

#[test]
fn a_request_completes_on_all_ranks_in_one_round() {
    let mut team = [done(0), copying(1)];
    assert_eq!((team[0].waits_for(), team[0].leases()), ("the team's vote".into(), vec![LEASE]));
    assert_eq!((team[0].core.rows(), team[1].core.ballot()), (4, Vec::new()));
    assert_eq!(team.each_ref().map(|rank| rank.core.closing().len()), [1, 0]);
    assert_eq!(round(&mut team), ["", ""]);
    team[1] = done(1);
    assert_eq!([Side::Ctx, Side::Gen].map(|side| vote::ended_by(&ballots(&team), side)), [0, 1]);
    assert_eq!(round(&mut team), [COMPLETED; 2]);
    assert_eq!((team[0].result(), team[0].core.rows()), (Ok(aux(1)), 0));
}

#[test]
fn one_failure_fails_the_team_once_every_rank_is_quiet() {
    let mut team = [copying(0), done(1).after([cancel()])];
    team[1].expect(cancel(), "stale");
    assert_eq!(round(&mut team), ["withdraw2 halt2 +drain", ""]);
    assert_eq!(vote::ended_by(&ballots(&team), Side::Gen), 0);
    assert_eq!(round(&mut team), ["", ""]);
    team[0].expect(broken(copied(STREAM, 0)), "-drain");
    assert_eq!(round(&mut team), [CANCELLED, &withdrawn(CANCELLED)]);
    assert_eq!(origins(&team), [Origin::Rank(1), Origin::Local]);
}

#[test]
fn the_lowest_rank_s_own_failure_is_reported() {
    let mut team = [done(0).after([cancel()]), copying(1).after([broken(copied(STREAM, 0))])];
    assert_eq!(round(&mut team), [&withdrawn(CANCELLED), CANCELLED]);
    assert_eq!(origins(&team), [Origin::Local, Origin::Rank(0)]);
}

#[test]
fn a_stale_ticket_does_not_hide_the_failure_that_ended_the_send() {
    let error = Error::new(Cause::StaleTicket, "");
    let late = copying(0).after([Input::Fail { attempt: FIRST, error }, copied(STREAM, 0)]);
    let mut team = [late, done(1).after([cancel()])];
    assert_eq!(round(&mut team), [CANCELLED, &withdrawn(CANCELLED)]);
    assert_eq!(origins(&team), [Origin::Rank(1), Origin::Local]);
}

#[test]
fn nothing_local_changes_an_outcome_after_the_vote() {
    let mut team = [done(0), done(1)];
    let cast = ballots(&team);
    team[0].expect(cancel(), "");
    team[1].expect(Input::Abandon(FIRST), "release");
    assert_eq!(tally(&mut team, &cast), [COMPLETED, "-deadline =completed"]);
    assert_eq!(team[0].result(), Ok(aux(1)));
}

#[test]
fn a_late_poll_does_not_fail_a_finished_request() {
    assert_eq!(round(&mut [done(0).after([deadline()]), done(1)]), [COMPLETED; 2]);
}

#[test]
fn a_deadline_on_a_finished_rank_fails_a_slow_one() {
    let mut team = [done(0).after([deadline()]), copying(1)];
    assert_eq!(round(&mut team), ["", "withdraw2 halt2 +drain"]);
    team[1].step(broken(copied(STREAM, 0)));
    let timed_out = "-deadline =timed_out+lease";
    assert_eq!(round(&mut team), [&withdrawn(timed_out), timed_out]);
}

#[test]
fn a_rank_that_never_submits_costs_a_deadline_and_two_rounds() {
    let mut team = [done(0), Rank::voting(1, 2)];
    assert_eq!([round(&mut team), round(&mut team)], [["", ""]; 2]);
    team[0].step(deadline());
    assert_eq!(round(&mut team), ["", ""]);
    assert_eq!(round(&mut team), ["withdraw2 -deadline =rank_late+lease", ""]);
    assert_eq!(team.each_mut().map(|rank| rank.receive(ID)), ["rank_late"; 2]);
    assert_eq!(team[1].send(ID), "+deadline");
}

#[test]
fn a_missed_request_still_waits_for_its_copies() {
    let mut team = [copying(0).after([deadline()]), Rank::voting(1, 2)];
    assert_eq!([round(&mut team), round(&mut team)], [["", ""]; 2]);
    assert_eq!(team[1].receive(ID), "+deadline");
}

#[test]
fn a_submission_after_the_last_ballot_fails_too() {
    let mut team = [Rank::voting(0, 2).sending().after([deadline()]), Rank::voting(1, 2)];
    round(&mut team);
    let cast = ballots(&team);
    team[1].send(ID);
    assert_eq!(tally(&mut team, &cast), ["-deadline =rank_late+lease", ""]);
    assert!(matches!(team[1].core.ballot()[..], [Vote { stance: Stance::Failed(_), .. }]));
    let [ours, theirs] = team.map(|rank| rank.core.ticket("ctx:1".into(), ID));
    assert_eq!(ours, theirs);
}

#[test]
fn a_missed_send_makes_a_parked_ask_stale() {
    let epoch = Some(TicketEpoch { instance: OURS, stamp: 0 });
    let late = Rank::voting(1, 2).after([ask(MAPPED, Ask { epoch, ..asking(0, 1) })]);
    let mut team = [Rank::voting(0, 2).sending().after([deadline()]), late];
    round(&mut team);
    assert_eq!(round(&mut team)[1], "revoke1:stale_ticket");
}

#[test]
fn altered_ballots_complete_nothing_that_is_unfinished() {
    let forged = || Input::Tally(ballots(&[done(0), done(1)]));
    let mut rank = copying(0);
    rank.expect(forged(), "").expect(broken(copied(STREAM, 0)), "withdraw2 halt2");
    rank.expect(forged(), "-deadline =backend+lease");
    done(1).expect(Input::Tally(vec![Ballot::new()]), "stale");
    copying(0).after([stop()]).expect(forged(), "stale");
}

#[test]
fn ranks_that_read_different_caches_fail_and_say_so() {
    let having_read = |instance, id, send, tokens| {
        let (mut rank, ticket) = (Rank::voting(1, 2), Ticket::new("ctx:1", id));
        let receive = Submission::receive(ticket, want(tokens), tables());
        rank.submit(Submission { id: ID, ..receive });
        let team = CtxTeam { instance, version: 2, links: vec![STREAM] };
        rank.after([
            Input::Writable(FIRST),
            Input::Located { attempt: FIRST, team },
            whole_offer(STREAM),
            seal(STREAM, Seal { digest: DIGEST, send, confirm: false }),
            copied(STREAM, 0),
        ])
    };
    assert_eq!(round(&mut [done(0), having_read(0, ID, 0, TOKENS)]), [COMPLETED; 2]);
    for other in [
        having_read(0xC, ID, 0, TOKENS),
        having_read(0, ID + 1, 0, TOKENS),
        having_read(0, ID, 1, TOKENS),
        having_read(0, ID, 0, TOKENS - 1),
    ] {
        let mut team = [done(0), other];
        assert_eq!(round(&mut team), ["withdraw2 -deadline =incompatible+lease"; 2]);
        assert!(team[0].result().unwrap_err().detail().contains("disagree on ticket or length"));
    }
}

#[test]
fn ranks_that_sent_different_lengths_fail() {
    let mut team = [0, 1].map(|rank| {
        let (mut ctx, tokens) = (Rank::voting(rank, 2), TOKENS + rank);
        ctx.submit(Submission::send(ID, tokens, tables()));
        let asked = ask(STREAM, Ask { prefix: true, ..asking(0, 1) });
        ctx.after([ready(Part::ALL), asked, served(STREAM, 0), read(STREAM, DIGEST)])
    });
    assert_eq!(round(&mut team), ["-deadline =incompatible+lease"; 2]);
}

#[test]
fn a_confirmation_waits_for_the_ruling() {
    let confirming = |rank| {
        let mut rank = copying(rank).after([seal_to_confirm(STREAM)]);
        rank.expect(copied(STREAM, 0), "read2:5");
        rank
    };
    let mut team = [confirming(0), confirming(1)];
    assert_eq!(round(&mut team), ["confirm2 -deadline =completed+lease"; 2]);
    let mut team = [confirming(0), confirming(1).after([cancel()])];
    assert_eq!(round(&mut team), ["withdraw2 -deadline =cancelled+lease"; 2]);
}

#[test]
fn every_rank_counts_a_retry_even_one_that_never_asked() {
    let unreachable = Input::Fail { attempt: FIRST, error: error(Cause::Unreachable) };
    let mut team = [done(0), Rank::voting(1, 2).gated().after([unreachable])];
    let failed = "-deadline =unreachable+lease";
    assert_eq!(round(&mut team), [&withdrawn(failed), failed]);
    for rank in &mut team {
        assert_eq!(rank.next_ask().receive, ReceiveName { id: ID, retry: 1 });
    }
}
