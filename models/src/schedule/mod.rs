//! Models of the schedule, which orders flows and sheds those that cannot end in time.
//!
//! Its state has times and rates, which seldom repeat, so there is no graph to search. A model
//! runs every workload within its bounds to the end instead, in virtual time.

mod catalog;
mod faults;
mod judge;
mod run;
mod workload;

use std::ops::Range;

pub use self::catalog::MODELS;
pub use self::faults::FAULTS;
use self::judge::judge;
use self::run::{End, Fate, Run};
use self::workload::{Burst, Path, Workload};
use crate::{Report, Violation};

/// A turn starts a tile whenever a lane has room and a ready flow.
const NO_IDLE_PATH: &str = "no-idle-path";
/// The oldest flow and the smallest take turns, and a busy rank ends equal requests one by one.
const TURNS: &str = "flows-take-turns";
/// Nothing is shed that had time to spare, and no other lane's trouble counts against it.
const NO_NEEDLESS_SHEDDING: &str = "no-needless-shedding";
/// On a path that moves, a hopeless flow is shed long before its deadline.
const SHEDS_EARLY: &str = "sheds-early";
/// Under steady overload most of the path's capacity completes, behind a short queue.
const OVERLOAD_COMPLETES: &str = "overload-completes";
/// Gen sheds nothing from a burst that ctx thins out.
const CTX_SHEDS_FIRST: &str = "ctx-sheds-first";
/// Nothing is left once every flow has ended and every lane is forgotten.
const EMPTIES: &str = "schedule-empties";

/// The names of the properties that every one of these models checks.
pub const PROPERTIES: &[&str] = &[
    NO_IDLE_PATH,
    TURNS,
    NO_NEEDLESS_SHEDDING,
    SHEDS_EARLY,
    OVERLOAD_COMPLETES,
    CTX_SHEDS_FIRST,
    EMPTIES,
];

/// Each transfer's deadline is this many steps after its arrival.
const PATIENCE: u32 = 160;

/// A path, and the workloads on it.
#[derive(Clone, Copy, Debug)]
pub struct ScheduleScenario {
    /// Its name on the command line.
    pub name: &'static str,
    /// Its bounds, in words.
    pub bounds: &'static str,
    /// How many workloads it has.
    pub states: usize,
    path: Path,
    /// One after another.
    bursts: &'static [Burst],
    /// The path makes any one of these.
    pauses: &'static [Range<u32>],
    /// One gen rank receives everything, and has a schedule too.
    gen_sheds: bool,
}

/// A property, and what is wrong.
type Broken = (&'static str, &'static str);

fn require(holds: bool, property: &'static str, what: &'static str) -> Result<(), Broken> {
    if holds { Ok(()) } else { Err((property, what)) }
}

/// Checks every property of every workload, and that some is shed and the pinned count is reached.
pub fn check(scenario: &ScheduleScenario) -> Report {
    let (workloads, mut sheds) = (scenario.workloads(), false);
    for (states, workload) in (1..).zip(&workloads) {
        let run = Run::new(workload, None).finish();
        let ends = run.clone().unwrap_or_default();
        if let Err((name, what)) = run.and_then(|ends| judge(workload, &ends)) {
            let violations = vec![Violation { name, evidence: evidence(what, workload, &ends) }];
            return Report { states, exhausted: false, violations };
        }
        sheds |= ends.iter().any(|end| end.fate == Fate::Shed);
    }
    let (states, mut violations) = (workloads.len(), Vec::new());
    if !sheds {
        violations.push(Violation { name: "shed", evidence: "no run reaches this case".into() });
    }
    if states != scenario.states {
        let evidence = format!("there are {states} workloads; {} are pinned", scenario.states);
        violations.push(Violation { name: "state-count", evidence });
    }
    Report { states, exhausted: true, violations }
}

/// A run that broke off has no ends.
fn evidence(what: &str, workload: &Workload, ends: &[End]) -> String {
    let mut text = format!("{what}\n{:?}, paused in {:?}\n", workload.path, workload.pause);
    for (index, transfer) in workload.transfers.iter().enumerate() {
        let end = ends.get(index).map(|end| format!(": {:?} at {}", end.fate, end.step));
        text += &format!("{transfer:?}{}\n", end.unwrap_or_default());
    }
    text
}
