//! A prefill or decode process. It reads jobs from standard input, and answers on standard output.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use kvferry::{RequestId, Sending};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::cache::{Cache, Sequence};
use crate::connector::{Connector, Handoff};
use crate::model::Model;

/// Every conversation starts with this. It fills whole blocks, which all sequences share.
pub const SYSTEM_PROMPT: &[u8; 16] = b"Answer briefly. ";

/// Longer than anything here takes on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// One worker's part of a conversation.
#[derive(Debug, Serialize, Deserialize)]
pub struct WorkItem {
    /// The conversation so far, if another worker has it.
    pub resume: Option<Handoff>,
    pub input: Vec<u8>,
    /// How many tokens to say.
    pub count: usize,
    /// Whether another worker will go on from here.
    pub hand_on: bool,
    /// When the client gives up.
    pub patience: Duration,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Said(Vec<u8>, Option<Handoff>),
    Aborted,
    Failed(String),
}

struct Worker {
    model: Model,
    connector: Connector,
    system_prompt: Sequence,
}

impl Worker {
    async fn run(&self, id: RequestId, item: &WorkItem) -> Result<(Reply, Option<Sending>)> {
        let known = item.resume.as_ref().map_or(SYSTEM_PROMPT.len(), |handoff| handoff.tokens);
        let room = known + item.input.len() + item.count;
        let mut sequence = match &item.resume {
            Some(handoff) => self.connector.receive(id, handoff, &self.system_prompt, room).await?,
            None => self.system_prompt.clone(),
        };
        sequence.reserve(room).await;
        let said = self.model.generate(&mut sequence, &item.input, item.count).await;
        let sent = item.hand_on.then(|| self.connector.send(id, sequence)).transpose()?;
        let (handoff, sending) = sent.unzip();
        Ok((Reply::Said(said, handoff), sending))
    }

    async fn serve(self: Arc<Self>, id: RequestId, item: WorkItem) -> Result<()> {
        // The timeout drops the future wherever it is: queued, in mid-copy, or decoding.
        let (reply, sending) = match timeout(item.patience, self.run(id, &item)).await {
            Ok(Ok(done)) => done,
            Ok(Err(error)) => (Reply::Failed(error.to_string()), None),
            Err(_) => (Reply::Aborted, None),
        };
        if let (Reply::Aborted | Reply::Failed(_), Some(handoff)) = (&reply, &item.resume) {
            self.connector.decline(handoff);
        }
        println!("{}", serde_json::to_string(&(id, reply))?);
        if let Some(sending) = sending {
            // The receiver tells the router of a failure. Here, either outcome frees the blocks.
            let _ = sending.await;
        }
        Ok(())
    }
}

/// Serves until standard input closes, and then checks that no block has leaked.
pub async fn run(cache: Arc<Cache>) -> Result<()> {
    let (model, mut system_prompt) = (Model::new(), Sequence::new(&cache));
    system_prompt.reserve(SYSTEM_PROMPT.len()).await;
    model.generate(&mut system_prompt, SYSTEM_PROMPT, 1).await;
    let worker = Arc::new(Worker { model, connector: Connector::new(&cache)?, system_prompt });
    println!("{}", worker.connector.address());

    let (mut lines, mut tasks) = (BufReader::new(tokio::io::stdin()).lines(), JoinSet::new());
    while let Some(line) = lines.next_line().await? {
        let (id, item) = serde_json::from_str(&line)?;
        tasks.spawn(worker.clone().serve(id, item));
        while let Some(ended) = tasks.try_join_next() {
            ended??;
        }
    }
    tasks.join_all().await.into_iter().collect::<Result<()>>()?;

    let connector = Arc::into_inner(worker).context("a task is left")?.connector;
    timeout(PATIENCE, cache.emptied()).await.context("blocks have leaked")?;
    connector.shut_down()
}
