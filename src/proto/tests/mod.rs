//! Direct tests of the core: each gives it inputs and compares its outputs, written as words.

mod candidates;
mod deadlines;
mod declines;
mod events;
mod growth;
mod holds;
mod independent;
mod parking;
mod prefixes;
mod receive;
mod receivers;
mod retries;
mod rounds;
mod send;
mod tables;
mod tickets;
mod votes;

use std::sync::Arc;

use super::*;
use crate::{Cause, Error};

const ID: RequestId = 7;
const TOKENS: u32 = 4;
const LEASE: u8 = 9;
const DIGEST: u64 = 5;
/// The instance under test, and the one that it talks to.
const OURS: u64 = 0xA;
const THEIRS: u64 = 0xB;
/// This core's first attempt, and the peer's.
const FIRST: Attempt = Attempt(1);
const PEER: Attempt = Attempt(50);
/// The peer's number for a hold.
const HOLD: Attempt = Attempt(40);
const MAPPED: Link = Link { id: 1, streamed: false };
const STREAM: Link = Link { id: 2, streamed: true };
const THIRD: Link = Link { id: 3, streamed: true };
const HALF: Part = Part { layers: 0..1, tokens: TOKENS };

fn error(cause: Cause) -> Error {
    Error::new(cause, "test")
}

fn tables() -> Arc<Tables> {
    Arc::new(vec![vec![Some(3)]])
}

fn want(tokens: u32) -> Arc<Want> {
    Arc::new(Want { tokens, ranges: vec![std::iter::once(0..tokens).collect()] })
}

fn aux(token: u32) -> Option<Arc<Aux>> {
    Some(Arc::new(Aux { first_tokens: vec![token], ..Aux::default() }))
}

/// An ask with a ticket that ctx did not issue.
fn asking(rank: u32, size: u32) -> Ask {
    let rank_id = RankId { instance: THEIRS, rank, size };
    let (want, receive, prefix, version_1) = (want(TOKENS), ID.into(), false, false);
    Ask { id: ID, attempt: PEER, epoch: None, rank_id, want, receive, prefix, version_1 }
}

fn ask(link: Link, ask: Ask) -> Input {
    Input::FromGen(link, ToCtx::Ask(ask))
}

fn read(link: Link, digest: u64) -> Input {
    Input::FromGen(link, ToCtx::Read { id: ID, attempt: PEER, digest })
}

fn withdraw(link: Link, attempt: Attempt) -> Input {
    Input::FromGen(link, ToCtx::Withdraw { id: ID, attempt, reason: error(Cause::Cancelled) })
}

/// The caller's own decline, from one rank of the peer team.
fn declining(rank: u32) -> Decline {
    let (reason, receive) = (error(Cause::Declined), ID.into());
    Decline { id: ID, epoch: None, instance: THEIRS, reason, receive, rank: Some(rank) }
}

fn decline(link: Link, decline: Decline) -> Input {
    Input::FromGen(link, ToCtx::Decline(decline))
}

fn confirm(link: Link) -> Input {
    Input::FromGen(link, ToCtx::Confirm { id: ID, attempt: PEER })
}

fn hold(link: Link, epoch: Option<TicketEpoch>) -> Input {
    Input::FromGen(link, ToCtx::Hold { id: ID, attempt: HOLD, epoch })
}

fn release(link: Link) -> Input {
    Input::FromGen(link, ToCtx::Release { id: ID, attempt: HOLD })
}

fn ticket() -> Ticket {
    Ticket::new("ctx:1", ID)
}

fn located(attempt: Attempt, version: u16, links: &[Link]) -> Input {
    Input::Located { attempt, team: CtxTeam { version, ..links.to_vec().into() } }
}

fn ready(part: Part) -> Input {
    Input::Ready { attempt: FIRST, part, aux: None }
}

fn offer(link: Link, part: Part, with_tables: bool, aux: Option<Arc<Aux>>) -> Input {
    let tables = with_tables.then(tables);
    Input::FromCtx(link, ToGen::Offer(Offer { tables, aux, ..Offer::new(FIRST, part) }))
}

fn whole_offer(link: Link) -> Input {
    offer(link, Part::ALL, !link.streamed, None)
}

fn sealed(link: Link, digest: u64) -> Input {
    seal(link, Seal { digest, ..Seal::default() })
}

fn seal(link: Link, seal: Seal) -> Input {
    Input::FromCtx(link, ToGen::Sealed { attempt: FIRST, seal })
}

fn seal_to_confirm(link: Link) -> Input {
    seal(link, Seal { digest: DIGEST, send: 0, confirm: true })
}

fn revoked(link: Link) -> Input {
    Input::FromCtx(link, ToGen::Revoke { attempt: FIRST, reason: error(Cause::Cancelled) })
}

/// One of a receive's operations ends well.
fn copied(link: Link, index: u32) -> Input {
    Input::Ended { flow: Flow::of_receive(FIRST, link), index, result: Ok(DIGEST) }
}

/// One of a send's operations, a push or a checksum, ends well.
fn served(link: Link, index: u32) -> Input {
    Input::Ended { flow: Flow { attempt: FIRST, link, label: PEER }, index, result: Ok(DIGEST) }
}

/// The same operation, ending badly.
fn broken(mut ended: Input) -> Input {
    let Input::Ended { result, .. } = &mut ended else { panic!("{ended:?}") };
    *result = Err(error(Cause::Backend));
    ended
}

fn link_down(link: Link) -> Input {
    Input::LinkDown(link, error(Cause::PeerLost))
}

fn cancel() -> Input {
    Input::Fail { attempt: FIRST, error: error(Cause::Cancelled) }
}

fn deadline() -> Input {
    Input::Expired(Timer::Deadline(FIRST))
}

fn stop() -> Input {
    Input::Stop(error(Cause::ShutDown))
}

/// An output in a word. A number after a name is a link's.
fn word(output: &Output<u8>) -> String {
    let flag = |on: bool, name: &'static str| if on { name } else { "" };
    let part = |part: &Part| if *part == Part::ALL { "all" } else { "part" };
    let timer = |timer: &Timer| match timer {
        Timer::Deadline(_) => "deadline".into(),
        Timer::Drain(_) => "drain".into(),
        Timer::Forget(key) => format!("forget{}", key.link),
        Timer::HoldLimit(_) => "limit".into(),
    };
    match output {
        Output::Locate { .. } => "locate".into(),
        Output::Decline { decline, .. } => format!("decline:{}", decline.reason.cause()),
        Output::ToCtx(link, message) => match message {
            ToCtx::Ask(_) => format!("ask{}", link.id),
            ToCtx::Read { digest, .. } => format!("read{}:{digest}", link.id),
            ToCtx::Withdraw { .. } => format!("withdraw{}", link.id),
            ToCtx::Confirm { .. } => format!("confirm{}", link.id),
            ToCtx::Hold { .. } => format!("hold{}", link.id),
            ToCtx::Release { .. } => format!("release{}", link.id),
            ToCtx::Decline(_) => unreachable!("declines go by address"),
        },
        Output::ToGen(link, message) => match message {
            ToGen::Offer(it) => {
                let extras = [
                    flag(it.tables.is_some(), "+tables"),
                    flag(!it.updates.is_empty(), "+updates"),
                    flag(it.aux.is_some(), "+aux"),
                    flag(it.send_tokens.is_some(), "+length"),
                ];
                format!("offer{}:{}{}", link.id, part(&it.part), extras.concat())
            }
            ToGen::Sealed { seal, .. } => {
                format!("seal{}:{}{}", link.id, seal.digest, flag(seal.confirm, "+confirm"))
            }
            ToGen::Revoke { reason, .. } => format!("revoke{}:{}", link.id, reason.cause()),
        },
        Output::Open(flow, _) => format!("open{}", flow.link.id),
        Output::Start(flow, _) => format!("start{}", flow.link.id),
        Output::Halt(flow) => format!("halt{}", flow.link.id),
        Output::Arm(it) => format!("+{}", timer(it)),
        Output::Disarm(it) => format!("-{}", timer(it)),
        Output::Finished(it) => {
            let state = it.result.as_ref().map_or_else(|it| it.cause().name(), |_| "completed");
            format!("={state}{}", flag(it.lease.is_some(), "+lease"))
        }
        Output::Release(..) => "release".into(),
        Output::HoldEnded(_, None) => "unheld".into(),
        Output::HoldEnded(_, Some(error)) => format!("unheld:{}", error.cause()),
        Output::Warn(..) => "warn".into(),
        Output::Forgotten(_) => unreachable!("only an endpoint forgets"),
        Output::Sever(link, _) => format!("sever{}", link.id),
    }
}

#[derive(Clone)]
struct Rank {
    core: Core<u8>,
    /// What the last call gave.
    outputs: Vec<Output<u8>>,
}

impl Rank {
    fn new(rank: u32, size: u32, independent: bool) -> Self {
        let rank_id = RankId { instance: OURS, rank, size };
        let (max_requests, max_parked, max_holds, history) = (2, 2, 2, 2);
        let config =
            CoreConfig { rank_id, independent, max_requests, max_parked, max_holds, history };
        Self { core: Core::new(config), outputs: Vec::new() }
    }

    fn voting(rank: u32, size: u32) -> Self {
        Self::new(rank, size, false)
    }

    fn alone() -> Self {
        Self::voting(0, 1)
    }

    fn said(&self) -> String {
        self.outputs.iter().map(word).collect::<Vec<_>>().join(" ")
    }

    /// Returns the outputs in words, `stale`, or the refusal's cause.
    fn submit(&mut self, submission: Submission) -> String {
        let before = self.core.clone();
        self.outputs.clear();
        match self.core.submit(submission, LEASE, &mut self.outputs) {
            Ok(_) => self.said(),
            Err((error, lease)) => {
                assert!(lease == LEASE && self.core == before && self.outputs.is_empty());
                error.cause().to_string()
            }
        }
    }

    fn send(&mut self, id: RequestId) -> String {
        self.submit(Submission::send(id, TOKENS, tables()))
    }

    fn receive(&mut self, id: RequestId) -> String {
        self.submit(Submission::receive(Ticket::new("ctx:1", id), want(TOKENS), tables()))
    }

    /// Returns the outputs in words, or `stale`. Also holds each effect to its meaning.
    #[track_caller]
    fn step(&mut self, input: Input) -> String {
        let before = self.core.clone();
        self.outputs.clear();
        let effect = self.core.step(input, &mut self.outputs);
        let severed = matches!(self.outputs[..], [Output::Sever(..)]);
        assert_eq!(effect == Effect::Violation, severed);
        assert!(effect == Effect::Applied || self.core == before, "{effect:?} changed the core");
        assert!(effect != Effect::Stale || self.outputs.is_empty());
        if effect == Effect::Stale { "stale".into() } else { self.said() }
    }

    #[track_caller]
    fn expect(&mut self, input: Input, words: &str) -> &mut Self {
        assert_eq!(self.step(input), words);
        self
    }

    #[track_caller]
    fn after(mut self, inputs: impl IntoIterator<Item = Input>) -> Self {
        for input in inputs {
            let said = self.step(input);
            assert!(said != "stale" && !said.starts_with("sever"), "{said}");
        }
        self
    }

    fn sending(mut self) -> Self {
        assert_eq!(self.send(ID), "+deadline");
        self
    }

    /// With a send that outlives receives, and is all ready.
    fn sending_to(mut self, receivers: u32) -> Self {
        let direction = Direction::Send {
            tokens: TOKENS,
            receivers: Some(receivers),
            restarts_deadline: false,
        };
        self.submit(Submission { direction, ..Submission::send(ID, TOKENS, tables()) });
        self.after([ready(Part::ALL)])
    }

    /// Takes a new receive as far as its ask.
    fn next_ask(&mut self) -> Ask {
        assert_eq!(self.receive(ID), "+deadline");
        let attempt = self.core.attempt(Side::Gen, ID).unwrap();
        self.expect(Input::Writable(attempt), "locate").step(located(attempt, 2, &[STREAM]));
        self.last_ask()
    }

    fn last_ask(&self) -> Ask {
        self.find(|output| match output {
            Output::ToCtx(_, ToCtx::Ask(ask)) => Some(ask.clone()),
            _ => None,
        })
    }

    fn last_offer(&self) -> Offer {
        self.find(|output| match output {
            Output::ToGen(_, ToGen::Offer(offer)) => Some(offer.clone()),
            _ => None,
        })
    }

    fn last_operation(&self) -> Operation {
        self.find(|output| match output {
            Output::Start(_, operation) => Some(operation.clone()),
            _ => None,
        })
    }

    #[track_caller]
    fn find<T>(&self, pick: impl FnMut(&Output<u8>) -> Option<T>) -> T {
        self.outputs.iter().find_map(pick).expect("the last call gave such an output")
    }

    fn gated(mut self) -> Self {
        assert_eq!(self.receive(ID), "+deadline");
        self
    }

    fn pulling(self, links: &[Link]) -> Self {
        self.gated().after([Input::Writable(FIRST), located(FIRST, 2, links)])
    }

    fn result(&self) -> Result<Option<Arc<Aux>>, Error> {
        let finished = self.outputs.iter().find_map(|output| match output {
            Output::Finished(finished) => Some(finished.result.clone()),
            _ => None,
        });
        finished.expect("the last call ended a request")
    }

    fn waits_for(&self) -> String {
        self.core.open_requests().next().expect("a request is open").describe()
    }

    fn leases(&self) -> Vec<u8> {
        self.core.open_requests().filter_map(|request| request.lease.copied()).collect()
    }
}
