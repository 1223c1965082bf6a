//! Everything that the engine asks of kvferry. Start reading here.
//!
//! Each transfer carries a reference to the engine's blocks as its owner. kvferry drops that only
//! when no copy can touch them, so any of these futures may be dropped at any moment.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use kvferry::{Config, ReceiveRequest, RequestId, SendRequest, Sending, Ticket, Transceiver};
use serde::{Deserialize, Serialize};

use crate::cache::{Cache, Sequence};

/// How long a send keeps its blocks while nobody holds it.
pub const SEND_TIMEOUT: Duration = Duration::from_secs(3);

/// What the router carries from one worker to the next.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Handoff {
    pub ticket: Ticket,
    pub tokens: usize,
}

pub struct Connector(Transceiver);

impl Connector {
    pub fn new(cache: &Arc<Cache>) -> Result<Self> {
        // SAFETY: a worker has one connector. `receive` takes away the only sequence that has the
        // claimed blocks, and a shared block has a second reference, which rules out writing it.
        let pool = unsafe { cache.register()? };
        let mut config = Config::default();
        config.model = Some("letters, seed 1".into());
        config.backends = vec![kvferry::Backend::Tcp];
        Ok(Self(Transceiver::new(&pool, config)?))
    }

    pub fn address(&self) -> &str {
        self.0.address()
    }

    /// Offers a sequence to whoever brings the handoff. Dropping the handle cancels the send.
    pub fn send(&self, id: RequestId, mut sequence: Sequence) -> Result<(Handoff, Sending)> {
        let tokens = sequence.tokens;
        sequence.blocks.truncate(sequence.blocks_for(tokens));
        let table = sequence.blocks.iter().map(|block| Some(block.number)).collect();
        let blocks = self.0.pool().share(tokens as u32, vec![table])?.with_owner(sequence.blocks);
        let request = SendRequest::new(id, blocks).with_timeout(SEND_TIMEOUT);
        let sending = self.0.respond_and_send_async(request)?;
        Ok((Handoff { ticket: sending.ticket().clone(), tokens }, sending))
    }

    /// Queues for blocks for `room` tokens, then receives what follows the cached `prefix`, which
    /// must end with a whole block.
    pub async fn receive(
        &self,
        id: RequestId,
        handoff: &Handoff,
        prefix: &Sequence,
        room: usize,
    ) -> Result<Sequence> {
        // The queue may be longer than the sender's deadline. The receive ends this hold.
        let _hold = self.0.hold(handoff.ticket.clone())?;
        let mut sequence = prefix.clone();
        sequence.reserve(room).await;

        let wanted = &sequence.blocks[prefix.blocks.len()..sequence.blocks_for(handoff.tokens)];
        let cached = prefix.blocks.iter().map(|_| None);
        let table = cached.chain(wanted.iter().map(|block| Some(block.number))).collect();
        let lease = self.0.pool().claim(handoff.tokens as u32, vec![table])?;
        // With an id of its own, the receive cannot collide with another sender's choice.
        let request =
            ReceiveRequest::new(handoff.ticket.clone(), lease.with_owner(wanted.to_vec()))
                .with_id(id);
        let received = self.0.request_and_receive_async(request)?.await?;

        // This gives the blocks back to the engine alone, which can then append to them.
        drop(received);
        sequence.tokens = handoff.tokens;
        Ok(sequence)
    }

    /// Frees the sender's blocks now, not at its deadline. It is harmless if the send has ended.
    pub fn decline(&self, handoff: &Handoff) {
        self.0.decline(handoff.ticket.clone());
    }

    pub fn shut_down(&self) -> Result<()> {
        let held = self.0.pool().usage().held;
        ensure!(held == 0, "kvferry still holds {held} blocks");
        Ok(self.0.shutdown()?)
    }
}
