//! Draws a run as a sequence diagram, with one column for each rank.

use std::fmt::Write;

use kvferry::internals::proto::{Effect, Input, Output, Part, Timer, ToCtx, ToGen};

use crate::{Act, Call, Lease, Request, Scenario, Step};

const COLUMN: usize = 40;

fn part(part: &Part) -> String {
    if *part == Part::ALL { "all".into() } else { format!("layers {:?}", part.layers) }
}

pub(crate) fn act(act: Act) -> String {
    let timer = |timer| match timer {
        Timer::Deadline(attempt) => format!("deadline of #{}", attempt.0),
        Timer::Drain(attempt) => format!("drain timer of #{}", attempt.0),
        Timer::Forget(key) => format!("decline timer of id {}", key.id),
        Timer::HoldLimit(attempt) => format!("hold limit of #{}", attempt.0),
    };
    let text = match act {
        Act::Gate(attempt) => format!("readiness event of #{}", attempt.0),
        Act::Locate(attempt) => format!("connect for #{}", attempt.0),
        Act::Unreachable(attempt) => format!("cannot connect for #{}", attempt.0),
        Act::Cancel(attempt) => format!("cancel #{}", attempt.0),
        Act::Abandon(attempt) => format!("drop the handle of #{}", attempt.0),
        Act::Deliver(link) => format!("read link {link}"),
        Act::Break(link) => format!("link {link} breaks"),
        Act::Notice(link) => format!("link {link} is found closed"),
        Act::End(flow, how) => {
            format!("op of #{} on link {}: {how:?}", flow.attempt.0, flow.link.id)
        }
        Act::Stall(flow) => format!("op of #{} on link {} stalls", flow.attempt.0, flow.link.id),
        Act::Expire(which) | Act::ExpireEarly(which) => timer(which),
        Act::Release(attempt) => format!("release hold #{}", attempt.0),
        Act::Grow(attempt) => format!("add blocks to #{}", attempt.0),
        Act::Dial => "send the decline".into(),
        Act::Lose => "all-gather fails".into(),
        other => format!("{other:?}").to_lowercase(),
    };
    if act.fault().is_some() { format!("!! {text}") } else { text }
}

fn to_ctx(message: &ToCtx) -> String {
    match message {
        ToCtx::Ask(ask) => format!("Ask(id {}, #{})", ask.id, ask.attempt.0),
        ToCtx::Read { attempt, .. } => format!("Read(#{})", attempt.0),
        ToCtx::Withdraw { attempt, .. } => format!("Withdraw(#{})", attempt.0),
        ToCtx::Decline(decline) => format!("Decline(id {})", decline.id),
        ToCtx::Confirm { attempt, .. } => format!("Confirm(#{})", attempt.0),
        ToCtx::Hold { id, attempt, .. } => format!("Hold(id {id}, #{})", attempt.0),
        ToCtx::Release { attempt, .. } => format!("Release(#{})", attempt.0),
    }
}

fn to_gen(message: &ToGen) -> String {
    match message {
        ToGen::Offer(offer) => format!("Offer(#{}, {})", offer.attempt.0, part(&offer.part)),
        ToGen::Sealed { attempt, .. } => format!("Sealed(#{})", attempt.0),
        ToGen::Revoke { attempt, reason } => format!("Revoke(#{}, {})", attempt.0, reason.cause()),
    }
}

fn output(output: &Output<Lease>) -> Option<String> {
    Some(match output {
        Output::ToCtx(_, message) => format!("sends {}", to_ctx(message)),
        Output::ToGen(_, message) => format!("sends {}", to_gen(message)),
        Output::Start(flow, operation) => {
            format!("starts {} on link {}", part(&operation.part), flow.link.id)
        }
        Output::Halt(flow) => format!("halts link {}", flow.link.id),
        Output::Finished(finished) => {
            let state =
                finished.result.as_ref().map_or_else(|it| it.cause().name(), |_| "COMPLETED");
            let block = finished.lease.map_or("no block".into(), |it| format!("block {it} back"));
            format!("#{} {state}, {block}", finished.attempt.0)
        }
        Output::Release(_, block) => format!("releases block {block}"),
        Output::HoldEnded(hold, error) => {
            format!(
                "hold #{} ends: {}",
                hold.0,
                error.as_ref().map_or("ok", |it| it.cause().name())
            )
        }
        Output::Sever(_, error) => format!("severs: {}", error.detail()),
        _ => return None,
    })
}

struct Diagram<'a> {
    scenario: &'a Scenario,
    text: String,
}

impl Diagram<'_> {
    /// Writes a row of lifelines, with some text laid over it from a rank's line on.
    fn row(&mut self, rank: u8, over: &str) {
        let mut row = format!("{:COLUMN$}", "|").repeat(self.scenario.ranks().into());
        let from = usize::from(rank) * COLUMN + 1;
        row.replace_range(from..row.len().min(from + over.len()), over);
        writeln!(self.text, "{}", row.trim_end()).expect("strings take any text");
    }

    /// Draws a frame as it arrives.
    fn arrow(&mut self, call: &Call) {
        let (link, name) = match &call.request {
            Request::Step(Input::FromGen(link, message)) => (link, to_ctx(message)),
            Request::Step(Input::FromCtx(link, message)) => (link, to_gen(message)),
            _ => return,
        };
        let [left, right] = self.scenario.ends(link.id as u8);
        let width = usize::from(right - left) * COLUMN - 3;
        let shaft = format!("{:-^width$}", format!(" {name} "));
        self.row(
            left,
            &if call.rank == left { format!("<{shaft}-") } else { format!("-{shaft}>") },
        );
    }
}

/// Frames are drawn where they arrive, `#n` is an attempt, and `!!` marks a fault.
pub fn draw(scenario: &Scenario, steps: &[Step]) -> String {
    let head = (0..scenario.ranks()).map(|rank| format!("{:COLUMN$}", scenario.label(rank)));
    let text = format!("{}\n", head.collect::<String>().trim_end());
    let mut diagram = Diagram { scenario, text };
    for Step { action, calls } in steps {
        if !matches!(action.act, Act::Deliver(_)) {
            diagram.row(action.rank, &format!(" {}", act(action.act)));
        }
        for call in calls {
            diagram.arrow(call);
            let ignored = (call.effect == Effect::Stale).then(|| "no effect".into());
            for note in call.outputs.iter().filter_map(output).chain(ignored) {
                diagram.row(call.rank, &format!("   {note}"));
            }
        }
    }
    diagram.text
}
