//! A small disaggregated engine on tokio, which checks its answers against one process.
//!
//! ```text
//! cargo run -p kvferry-engine
//! ```
//!
//! `connector.rs` has the calls to kvferry, and `cache.rs` describes the engine's memory to it.

mod cache;
mod connector;
mod model;
mod router;
mod worker;

use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use kvferry::Ticket;

use crate::cache::{Cache, Sequence};
use crate::connector::{Handoff, SEND_TIMEOUT};
use crate::model::Model;
use crate::router::{ANSWER, Remote, Router};
use crate::worker::{PATIENCE, Reply, SYSTEM_PROMPT, WorkItem};

/// Prefill has room for every conversation. If both workers could be full, each could wait for the
/// other to take a cache off its hands.
const PREFILL_TOKENS: usize = 2048;
const DECODE_TOKENS: usize = 192;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match std::env::args().nth(1).as_deref() {
        Some("prefill") => worker::run(Cache::new(PREFILL_TOKENS / 16, 16)).await,
        Some("decode") => worker::run(Cache::new(DECODE_TOKENS / 8, 8)).await,
        _ => demonstrate().await,
    }
}

async fn demonstrate() -> Result<()> {
    let (prefill, decode) = tokio::try_join!(Remote::start("prefill"), Remote::start("decode"))?;
    let router = Router { prefill, decode };

    println!("Decode is full for longer than prefill's deadline, and one client gives up:");
    let (stall, patient) = (stall_decode(&router), (0..4).map(|n| client(&router, n, PATIENCE)));
    let ((), _, answered) =
        tokio::try_join!(stall, try_join_all(patient), client(&router, 4, Duration::ZERO))?;
    ensure!(!answered, "a client with no patience got an answer");

    println!("Clients give up in mid-flight, and others get their blocks:");
    for (number, milliseconds) in (10..).step_by(2).zip([0, 1, 2, 4, 8]) {
        let hasty = client(&router, number, Duration::from_millis(milliseconds));
        tokio::try_join!(hasty, client(&router, number + 1, PATIENCE))?;
    }

    tokio::try_join!(router.prefill.stop(), router.decode.stop())?;
    println!("Every answer equals that of one process, and every block is free.");
    Ok(())
}

/// Takes all of decode's blocks for a cache that prefill never sends, until a timeout aborts it.
async fn stall_decode(router: &Router) -> Result<()> {
    let ticket = Ticket::new(&router.prefill.address, u64::MAX);
    let resume = Some(Handoff { ticket, tokens: DECODE_TOKENS - 2 });
    let item = WorkItem {
        resume,
        input: vec![b'.'],
        count: 1,
        hand_on: false,
        patience: 2 * SEND_TIMEOUT,
    };
    let reply = router.decode.call(item).await?;
    ensure!(matches!(reply, Reply::Aborted), "the stalled request ended as {reply:?}");
    Ok(())
}

/// Holds a conversation of two turns, checks it, and says whether it got its answers.
async fn client(router: &Router, number: usize, patience: Duration) -> Result<bool> {
    let prompts = [format!("What follows {number}{}", "?".repeat(number)), "And then?".into()];
    let Some(answers) = router.converse(&prompts, patience).await? else {
        ensure!(patience < PATIENCE, "client {number} got no answer");
        println!("  client {number:2}: aborted after {patience:?}");
        return Ok(false);
    };
    let text = String::from_utf8(answers.join(&b' '))?;
    ensure!(answers == in_one_process(&prompts).await, "client {number} got wrong tokens: {text}");
    println!("  client {number:2}: {text}");
    Ok(true)
}

async fn in_one_process(prompts: &[String]) -> Vec<Vec<u8>> {
    let (model, mut sequence) = (Model::new(), Sequence::new(&Cache::new(1, DECODE_TOKENS)));
    sequence.reserve(DECODE_TOKENS).await;
    let (mut uncached, mut answers) = (SYSTEM_PROMPT.to_vec(), Vec::new());
    for prompt in prompts {
        uncached.extend(prompt.bytes());
        let answer = model.generate(&mut sequence, &uncached, ANSWER).await;
        uncached = vec![answer[ANSWER - 1]];
        answers.push(answer);
    }
    answers
}
