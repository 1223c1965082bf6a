//! How a command ends: what it prints, and its exit code.

use std::io::{Write, stderr, stdout};
use std::process::ExitCode;

use kvferry::State;
use serde_json::{Value, json};

const FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;

/// What a command that ran to its end has to say.
#[derive(Debug, Default)]
pub struct Summary {
    /// Lines for people.
    pub text: String,
    /// The object that `--json` prints instead.
    pub json: Value,
    /// Why the exit code is 1.
    pub failure: Option<String>,
}

/// The user asked for something impossible. An error that wraps this exits with 2, others with 1.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadInput(pub String);

/// Returns [`BadInput`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($why:tt)*) => {
        if !$condition {
            return Err($crate::exit::BadInput(format!($($why)*)).into());
        }
    };
}
pub(crate) use require;

pub fn conclude(outcome: anyhow::Result<Summary>, as_json: bool) -> ExitCode {
    let (summary, code) = match outcome {
        Ok(summary) => (summary, FAILED),
        Err(error) if error.is::<BadInput>() => (stopped(format!("{error:#}")), BAD_INPUT),
        Err(error) => (stopped(format!("{error:#}")), FAILED),
    };
    let output = if as_json { format!("{}\n", summary.json) } else { summary.text };
    let unprinted = stdout().write_all(output.as_bytes()).err();
    let unprinted = unprinted.map(|error| format!("cannot write to standard output: {error}"));
    let Some(failure) = summary.failure.or(unprinted) else { return ExitCode::SUCCESS };
    note(&format!("error: {failure}"));
    code.into()
}

/// Ends on arguments that did not parse, or that ask for help.
pub fn bad_usage(error: &clap::Error) -> ExitCode {
    if error.use_stderr() && std::env::args_os().any(|argument| argument == "--json") {
        let text = error.to_string();
        let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
        return conclude(Err(BadInput(cause.into()).into()), true);
    }
    error.exit()
}

/// Writes a line to standard error in one piece, so that ranks' lines do not mix.
pub fn note(line: &str) {
    // A closed standard error is no reason to stop.
    let _ = stderr().write_all(format!("{line}\n").as_bytes());
}

fn stopped(why: String) -> Summary {
    let json = json!({ "state": State::TransError.to_string(), "error": why });
    Summary { text: String::new(), json, failure: Some(why) }
}
