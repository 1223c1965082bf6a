//! Starts the workers, and passes each conversation between them.

use std::collections::HashMap;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, Command};
use tokio::sync::{Mutex, oneshot};

use crate::worker::{PATIENCE, Reply, WorkItem};

/// Tokens in an answer.
pub const ANSWER: usize = 16;

/// A worker's process. A real router would call it over HTTP.
pub struct Remote {
    /// Its transceiver's.
    pub address: String,
    child: Child,
    jobs: Mutex<ChildStdin>,
    waiting: Arc<Mutex<HashMap<u64, oneshot::Sender<Reply>>>>,
    next_id: AtomicU64,
}

impl Remote {
    pub async fn start(role: &str) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(role).stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut child = command.spawn()?;
        let (jobs, replies) = child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
        let mut lines = BufReader::new(replies).lines();
        let address = lines.next_line().await?.context("the worker did not start")?;
        let (waiting, next_id) = Default::default();
        let remote = Self { address, child, jobs: jobs.into(), waiting, next_id };
        let waiting = remote.waiting.clone();
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await
                && let Ok((id, reply)) = serde_json::from_str::<(u64, Reply)>(&line)
            {
                waiting.lock().await.remove(&id).map(|caller| caller.send(reply));
            }
            waiting.lock().await.clear();
        });
        Ok(remote)
    }

    pub async fn call(&self, item: WorkItem) -> Result<Reply> {
        let (id, (caller, reply)) =
            (self.next_id.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        self.waiting.lock().await.insert(id, caller);
        let line = serde_json::to_string(&(id, item))? + "\n";
        self.jobs.lock().await.write_all(line.as_bytes()).await?;
        reply.await.context("the worker has ended")
    }

    pub async fn stop(mut self) -> Result<()> {
        drop(self.jobs);
        ensure!(self.child.wait().await?.success(), "a worker has failed");
        Ok(())
    }
}

pub struct Router {
    pub prefill: Remote,
    pub decode: Remote,
}

impl Router {
    /// Answers each prompt in turn. Gives `None` if decode takes longer than `patience` for one.
    pub async fn converse(
        &self,
        prompts: &[String],
        patience: Duration,
    ) -> Result<Option<Vec<Vec<u8>>>> {
        let (mut answers, mut resume) = (Vec::<Vec<u8>>::new(), None);
        for (turn, prompt) in prompts.iter().enumerate() {
            // After the first turn, prefill takes the grown cache back from decode.
            let uncached = answers.last().and_then(|answer| answer.last().copied());
            let input = uncached.into_iter().chain(prompt.bytes()).collect();
            let item = WorkItem { resume, input, count: 1, hand_on: true, patience: PATIENCE };
            let (first, handoff) = match self.prefill.call(item).await? {
                Reply::Said(first, handoff) => (first, handoff),
                other => bail!("prefill: {other:?}"),
            };

            let (input, hand_on) = (first.clone(), turn + 1 < prompts.len());
            let item = WorkItem { resume: handoff, input, count: ANSWER - 1, hand_on, patience };
            match self.decode.call(item).await? {
                Reply::Said(rest, handoff) => {
                    answers.push([first, rest].concat());
                    resume = handoff;
                }
                Reply::Aborted => return Ok(None),
                Reply::Failed(why) => bail!("decode: {why}"),
            }
        }
        Ok(Some(answers))
    }
}
