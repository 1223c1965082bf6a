//! What the model and the product must agree on: everything but the words of an error.

use kvferry::internals::proto::{Ballot, Decline, Input, Link, Stance, Timer, ToCtx, ToGen};
use kvferry::internals::wire::Frame;
use kvferry::{Cause, Error, Ticket};

/// The models inject one error for a cancel, a lost link and a failed copy.
pub fn cause(error: &Error) -> Cause {
    match error.cause() {
        Cause::PeerLost | Cause::Backend => Cause::Cancelled,
        cause => cause,
    }
}

fn blank(error: &mut Error) {
    *error = Error::new(cause(error), "");
}

fn blank_to_ctx(message: &mut ToCtx) {
    if let ToCtx::Withdraw { reason, .. } | ToCtx::Decline(Decline { reason, .. }) = message {
        blank(reason);
    }
}

fn blank_to_gen(message: &mut ToGen) {
    if let ToGen::Revoke { reason, .. } = message {
        blank(reason);
    }
}

pub fn frame(mut frame: Frame) -> Frame {
    match &mut frame {
        Frame::ToCtx(message) => blank_to_ctx(message),
        Frame::ToGen(message) => blank_to_gen(message),
        _ => {}
    }
    frame
}

/// Also puts each link's id through `new_name`.
pub fn input(mut input: Input, new_name: impl Fn(u64) -> u64) -> Input {
    let rename = |link: &mut Link| link.id = new_name(link.id);
    match &mut input {
        Input::Located { team, .. } => team.links.iter_mut().for_each(rename),
        Input::Fail { error, .. } => blank(error),
        Input::Decline(ticket, _) => *ticket = readdress(ticket, "ctx:1"),
        Input::FromGen(link, message) => {
            rename(link);
            blank_to_ctx(message);
        }
        Input::FromCtx(link, message) => {
            rename(link);
            blank_to_gen(message);
        }
        Input::LinkDown(link, error) => {
            rename(link);
            blank(error);
        }
        Input::Ended { flow, result, .. } => {
            rename(&mut flow.link);
            result.as_mut().err().into_iter().for_each(blank);
        }
        Input::Expired(expired) => *expired = timer(*expired, new_name),
        _ => {}
    }
    input
}

pub fn timer(mut timer: Timer, new_name: impl Fn(u64) -> u64) -> Timer {
    if let Timer::Forget(key) = &mut timer {
        key.link = new_name(key.link);
    }
    timer
}

pub fn readdress(ticket: &Ticket, address: &str) -> Ticket {
    ticket.to_string().replacen(ticket.address(), address, 1).parse().unwrap()
}

pub fn ballot(mut ballot: Ballot) -> Ballot {
    for vote in &mut ballot {
        if let Stance::Failed(error) | Stance::Draining(error) = &mut vote.stance {
            blank(error);
        }
    }
    ballot
}
