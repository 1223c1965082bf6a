//! The ways in which these tests cause faults, and the ranks that suffer them.

mod mock;
mod process;
mod proxy;

use std::net::{Ipv4Addr, TcpListener};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

pub use kvferry::internals::proto::{Ask, Attempt, Offer, Part, RankId, ToCtx, ToGen, Want};
pub use kvferry::internals::wire::Frame;
pub use kvferry::*;
pub use mock::{Mock, framed, read_frame};
pub use process::{Line, Process, alone};
pub use proxy::{Proxy, in_flight, proxied};

pub use crate::support::*;

/// The length of a request to a [`small`] rank.
pub const FEW: u32 = 30;
/// The length of a request to a [`large`] rank: 32 MiB, more than socket buffers hold.
pub const MANY: u32 = 256;

pub const NEVER: Duration = Duration::from_secs(3600);
/// A deadline that is meant to pass.
pub const SOON: Duration = Duration::from_millis(100);
/// A peer timeout that is meant to pass, but not for a live peer on a loaded machine.
pub const SILENCE: Duration = Duration::from_millis(1500);

pub fn spec(model: &Geometry, backend: Backend) -> Spec {
    Spec::new(model).over(backend).with(|config| config.kv_transfer_timeout = NEVER)
}

pub fn small(backend: Backend) -> Spec {
    spec(&Geometry::attention(2, 4, 16, Element::Bf16), backend)
}

pub fn large(backend: Backend) -> Spec {
    spec(&Geometry::attention(2, 4, 4096, Element::Bf16), backend).paging(Paging::new(36, 8))
}

/// Listens on a loopback address of this test's own, so that nobody else takes the port later.
pub fn listener() -> (TcpListener, String) {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let [.., high, low] = std::process::id().to_be_bytes();
    let count = TAKEN.fetch_add(1, Ordering::Relaxed) % 250 + 2;
    let listener = TcpListener::bind((Ipv4Addr::new(127, high, low, count as u8), 0)).unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

/// An address at which nothing listens.
pub fn vacant_address() -> String {
    let (_, address) = listener();
    await_vacancy(&address);
    address
}

/// A process that another test is starting holds copies of our sockets for a moment.
pub fn await_vacancy(address: &str) {
    let refuses = || std::net::TcpStream::connect(address).is_err();
    eventually("the listener is gone", refuses);
}

/// Waits for a send to fail, and frees its blocks.
#[track_caller]
pub fn send_error(send: Sending) -> Error {
    assert_eq!(send.wait_timeout(PATIENCE), State::TransError);
    let failed = send.wait().unwrap_err();
    assert!(!failed.is_quarantined());
    failed.into()
}

/// Waits for a receive to fail. The rank expects no byte to land from now on.
#[track_caller]
pub fn receive_error(rank: &Rank, receive: Receiving) -> Error {
    assert_eq!(receive.wait_timeout(PATIENCE), State::TransError);
    let failed = receive.wait().unwrap_err();
    let error = failed.error().clone();
    rank.write_off(failed.into_blocks().expect("no quarantine"));
    error
}

pub fn send_causes(team: &Team, sends: Vec<Sending>) -> Vec<Cause> {
    team.each_with(sends, |_, send| send_error(send).cause())
}

pub fn receive_causes(team: &Team, receives: Vec<Receiving>) -> Vec<Cause> {
    team.each_with(receives, |rank, receive| receive_error(rank, receive).cause())
}

/// Opens both ends of a request.
pub fn begin(ctx: &Team, decode: &Team, id: u64, tokens: u32) -> (Vec<Sending>, Vec<Receiving>) {
    let sends = ctx.send(id, tokens);
    let receives = decode.receive(sends[0].ticket(), tokens);
    (sends, receives)
}

/// The same, between two teams of one.
pub fn begin_one(ctx: &Team, decode: &Team, id: u64, tokens: u32) -> (Sending, Receiving) {
    let (mut sends, mut receives) = begin(ctx, decode, id, tokens);
    (sends.remove(0), receives.remove(0))
}

#[track_caller]
pub fn await_status(rank: &Rank, waits_for: &str) {
    eventually(waits_for, || rank.status().requests.iter().any(|it| it.waits_for == waits_for));
}

#[track_caller]
pub fn assert_error(error: &Error, cause: Cause, words: &str) {
    assert!(error.cause() == cause && error.detail().contains(words), "{error}");
}

pub fn closed(rank: &Rank, cause: Cause) -> u64 {
    rank.metrics().closed_connections.get(&cause).copied().unwrap_or(0)
}

pub fn secret(word: &str) -> Option<Secret> {
    Some(Secret::new(word.repeat(16)).unwrap())
}
