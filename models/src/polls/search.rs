//! Visits every state of a model, breadth first, and compares whole states.
//!
//! Rounds that change nothing make cycles, so progress is checked backwards: a state of rest must
//! be within reach of every state, by acts that are bound to happen.

use std::collections::BTreeSet;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::rank::{Act, Rank};
use super::rounds::Round;
use super::{Case, Model, NOT_STRANDED, TOGETHER};
use crate::table::Table;
use crate::{Report, Violation};

const MOST_RANKS: usize = 3;

/// The number of each rank's state. Those past the team's size are 0.
type Team = [u32; MOST_RANKS];

/// A property, and how it broke.
type Breach = (&'static str, &'static str);

/// An act, and the rank's state after it.
type Move = (Act, Result<u32, Breach>);

/// The earlier state, the rank and the act that first led to a state.
type Parent = (u32, u8, Act);

struct Search<'a> {
    model: &'a Model,
    ranks: Table<Rank>,
    /// A rank's moves do not depend on its teammates, so they are worked out once.
    moves: FxHashMap<u32, Rc<[Move]>>,
    reached: BTreeSet<Case>,
    teams: Vec<(Team, Option<Parent>)>,
    numbers: FxHashMap<Team, u32>,
    /// The steps that are bound to happen, as pairs of states.
    certain: Vec<(u32, u32)>,
}

impl Search<'_> {
    fn members(&self, team: Team) -> impl Iterator<Item = &Rank> {
        team.into_iter().take(self.model.scripts.len()).map(|number| &self.ranks[number])
    }

    fn moves(&mut self, from: u32) -> Rc<[Move]> {
        let Self { model, ranks, moves, reached, .. } = self;
        let known = moves.entry(from).or_insert_with(|| {
            let acts = ranks[from].acts(model).into_iter();
            acts.map(|act| {
                let mut rank = ranks[from].clone();
                rank.apply(model, act);
                let findings = std::mem::take(&mut rank.findings);
                reached.extend(findings.cases);
                (act, findings.broken.map_or_else(|| Ok(ranks.number(rank)), Err))
            })
            .collect()
        });
        known.clone()
    }

    /// Lets the all-gather return, if every rank is in it.
    fn gather(&mut self, mut team: Team) -> Team {
        let entered = self.members(team).map(|rank| match &rank.round {
            Round::Entered(contribution) => Some(contribution.clone()),
            Round::Outside | Round::Gathered(_) => None,
        });
        if let Some(all) = entered.collect::<Option<Vec<_>>>() {
            for number in &mut team[..all.len()] {
                let round = Round::Gathered(all.clone());
                *number = self.ranks.number(Rank { round, ..self.ranks[*number].clone() });
            }
        }
        team
    }

    /// Ranks that have tallied the same rounds have ended the same calls.
    fn is_in_step(&self, team: Team) -> bool {
        let excused = |rank: &Rank| rank.has_stopped() || matches!(rank.round, Round::Gathered(_));
        self.members(team).any(excused)
            || self.members(team).all(|rank| rank.calls_agreed == self.ranks[team[0]].calls_agreed)
    }

    fn add(&mut self, team: Team, origin: Option<(u32, u8, Act)>) -> u32 {
        *self.numbers.entry(team).or_insert_with(|| {
            self.teams.push((team, origin));
            self.teams.len() as u32 - 1
        })
    }

    fn expand(&mut self, from: u32) -> Result<(), Violation> {
        let team = self.teams[from as usize].0;
        if !self.is_in_step(team) {
            return Err(self.violation(from, None, (TOGETHER, "ranks have ended different calls")));
        }
        let intact = !self.members(team).any(Rank::has_stopped);
        for rank in 0..self.model.scripts.len() {
            for &(act, after) in self.moves(team[rank]).iter() {
                if act == Act::LoseTeam && intact {
                    continue;
                }
                let (mut next, step) = (team, (rank as u8, act));
                next[rank] = after.map_err(|breach| self.violation(from, Some(step), breach))?;
                if matches!(act, Act::Enter { .. }) {
                    next = self.gather(next);
                }
                let to = self.add(next, Some((from, step.0, act)));
                self.certain.extend(act.is_certain().then_some((from, to)));
            }
        }
        Ok(())
    }

    fn run(&mut self) -> Result<(), Violation> {
        let mut start = Team::default();
        for (rank, number) in start.iter_mut().enumerate().take(self.model.scripts.len()) {
            *number = self.ranks.number(Rank::new(self.model, rank));
        }
        self.add(start, None);
        let mut next = 0;
        while next < self.teams.len() {
            self.expand(next as u32)?;
            next += 1;
        }
        let breach = (NOT_STRANDED, "the team cannot come to rest from here");
        self.stranded().map_or(Ok(()), |state| Err(self.violation(state, None, breach)))
    }

    /// The first state from which no state of rest can be reached.
    fn stranded(&self) -> Option<u32> {
        let at_rest = |team| self.members(team).all(|rank| rank.is_at_rest(self.model));
        let mut can_rest: Vec<bool> = self.teams.iter().map(|(team, _)| at_rest(*team)).collect();
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for &(from, to) in self.certain.iter().rev() {
                if can_rest[to as usize] && !can_rest[from as usize] {
                    (can_rest[from as usize], changed) = (true, true);
                }
            }
        }
        can_rest.iter().position(|can| !can).map(|state| state as u32)
    }

    /// A shortest run to a state, and perhaps one step more.
    fn violation(&self, state: u32, last: Option<(u8, Act)>, (name, how): Breach) -> Violation {
        let origin = |state: u32| self.teams[state as usize].1;
        let last = last.map(|(rank, act)| (state, rank, act)).or(origin(state));
        let steps = std::iter::successors(last, |&(from, ..)| origin(from));
        let lines = steps.map(|(from, rank, act)| {
            let before = &self.ranks[self.teams[from as usize].0[usize::from(rank)]];
            match before.next_line(self.model).filter(|_| act == Act::Next) {
                Some(line) => format!("rank {rank}: {line:?}\n"),
                None => format!("rank {rank}: {act:?}\n"),
            }
        });
        Violation { name, evidence: lines.fold(format!("{how}\n"), |later, line| line + &later) }
    }
}

/// Checks every property in every state, and that the hard cases and the pinned count are reached.
pub fn check(model: &Model) -> Report {
    let (ranks, moves, reached, teams, numbers, certain) = Default::default();
    let mut search = Search { model, ranks, moves, reached, teams, numbers, certain };
    let (broken, states) = (search.run().err(), search.teams.len());
    if let Some(violation) = broken {
        let exhausted = violation.name == NOT_STRANDED;
        return Report { states, exhausted, violations: vec![violation] };
    }
    let missed = model.reaches.iter().filter(|case| !search.reached.contains(case));
    let mut violations: Vec<_> = missed
        .map(|case| Violation { name: "hard-case", evidence: format!("no run reaches {case:?}") })
        .collect();
    if states != model.states {
        let evidence = format!("the search saw {states}; {} are pinned", model.states);
        violations.push(Violation { name: "state-count", evidence });
    }
    Report { states, exhausted: true, violations }
}
