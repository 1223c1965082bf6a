//! A rank's process: one pool, and one transceiver after another.

use std::time::Instant;

use anyhow::{Context, Result, bail};
use kvferry::{Config, Rendezvous, TcpAllGather, Transceiver};

use super::blocks::Blocks;
use super::engine::Engine;
use super::fleet::RankSpec;
use super::talk::{Call, Reply};
use crate::children::Parent;

struct Rank {
    spec: RankSpec,
    blocks: Blocks,
    rendezvous: Option<Rendezvous>,
    engine: Option<Engine>,
}

/// Answers calls until the process is killed.
pub fn run() -> Result<crate::exit::Summary> {
    let mut parent = Parent::connect()?;
    let Call::Start(spec) = parent.hear()? else { bail!("the first call must be to start") };
    // The kernel hangs up on a process group that has a stopped member when its shell exits.
    rustix::process::setpgid(None, None)?;
    let blocks = Blocks::new(spec.pool()?, spec.plant());
    let mut rank = Rank { spec: *spec, blocks, rendezvous: None, engine: None };
    parent.tell(&Reply::default())?;
    loop {
        let call = parent.hear()?;
        parent.tell(&rank.answer(call)?)?;
    }
}

impl Rank {
    fn answer(&mut self, call: Call) -> Result<Reply> {
        let mut reply = Reply::default();
        match call {
            Call::Start(_) => bail!("the rank has started already"),
            Call::Host => {
                let host = self.spec.fleet.host(self.spec.place, self.spec.rank);
                let rendezvous = Rendezvous::bind(&format!("{host}:0"), &self.spec.config()?)?;
                reply.address = Some(self.rendezvous.insert(rendezvous).address().to_string());
            }
            Call::Join { rendezvous, listen, independent } => {
                let mut config = self.spec.config()?;
                (config.listen, config.independent_ranks) = (listen, independent);
                match self.join(&rendezvous, config) {
                    Ok(transceiver) => {
                        reply.address = Some(transceiver.address().into());
                        reply.instance = transceiver.instance();
                        self.engine = Some(Engine::new(transceiver, &self.spec));
                    }
                    Err(error) => reply.error = Some(error.to_string()),
                }
            }
            Call::Step { orders, prepare } => {
                let engine = self.engine.as_mut().context("a step before a join")?;
                reply = engine.step(orders, &prepare, &mut self.blocks)?;
                self.blocks.reuse_owned(&mut reply)?;
                while self.blocks.end_watch(Some(Instant::now()))? {}
            }
            Call::Leave => {
                if let Some(engine) = self.engine.take() {
                    reply = engine.shut_down(&mut self.blocks)?;
                }
                self.blocks.reuse_owned(&mut reply)?;
                while self.blocks.end_watch(None)? {}
            }
        }
        reply.wrong.append(&mut self.blocks.wrong);
        reply.balance.pending += self.blocks.pending();
        // Read last: with nothing open or pending before, nothing can free a block meanwhile.
        reply.balance.held = self.blocks.pool.usage().held;
        Ok(reply)
    }

    fn join(&mut self, rendezvous: &str, config: Config) -> kvferry::Result<Transceiver> {
        let size = self.spec.instance().size();
        let team = match self.rendezvous.take() {
            Some(rendezvous) => rendezvous.accept(size)?,
            None => TcpAllGather::join(rendezvous, self.spec.rank, size, &config)?,
        };
        Transceiver::in_team(&self.blocks.pool, config, team)
    }
}
