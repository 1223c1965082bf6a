//! The ranks of a team reach the same outcome at the same time, over either all-gather.

mod losses;
mod outcomes;
mod pacing;

use kvferry::{Cause, Report, RequestId};

use crate::models;
use crate::support::{Spec, Team};

fn spec(size: u32) -> Spec {
    Spec::new(&models::small()).shape(size, 1)
}

/// The team over a caller's all-gather, and then over the built-in one.
fn both(spec: Spec) -> impl Iterator<Item = Team> {
    [Spec::start, Spec::start_builtin].into_iter().map(move |start| start(&spec))
}

/// A report without the origins of its errors, which differ by rank.
type Outline = (Vec<RequestId>, Vec<(RequestId, Cause)>);

fn outline(report: Report) -> Outline {
    (report.completed, report.failed.iter().map(|(id, error)| (*id, error.cause())).collect())
}

#[track_caller]
fn unanimous<T: PartialEq + std::fmt::Debug>(mut answers: Vec<T>) -> T {
    assert!(answers.iter().all(|answer| *answer == answers[0]), "{answers:#?}");
    answers.remove(0)
}
