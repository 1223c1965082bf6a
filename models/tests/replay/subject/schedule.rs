//! Which of the model's next actions the real driver can take.

use kvferry::Side;
use kvferry::internals::proto::Flow;
use kvferry_models::{Act, Action, Ending};

use super::{Engine, Seen, Subject};

/// The model has this many links, which its pairs take in turn.
const MODEL_LINKS: u8 = 8;

impl Subject {
    /// On a mapped link without checksums, ctx's operations have nothing to run.
    pub(super) fn has_jobs(&self, flow: Flow) -> bool {
        self.side == Side::Gen || flow.link.streamed || self.scenario.checksums
    }

    fn ends_at_once(&self, flow: Flow, engine: &Engine) -> bool {
        !engine.running.is_empty() && !engine.copying && (engine.failed || !self.has_jobs(flow))
    }

    /// Whether the driver goes on from here without being told.
    pub fn is_eager(&self) -> bool {
        self.owed.locating.is_some()
            || !self.owed.declines.is_empty()
            || self.engines.iter().any(|(&flow, engine)| self.ends_at_once(flow, engine))
    }

    /// After losing one of a team's links the driver closes the others, and the model keeps them.
    pub fn retires_links(&self) -> bool {
        self.side == Side::Gen && self.scenario.ctx > 1 && self.seen.contains(&Seen::LinkDown)
    }

    pub fn takes_at_once(&self, Action { rank, act }: Action) -> bool {
        rank == self.rank
            && match act {
                Act::Locate(_) | Act::Dial => !self.retires_links(),
                Act::Unreachable(_) => self.peers.sockets.is_empty(),
                Act::End(flow, ending) => {
                    let engine = &self.engines[&flow];
                    let fails = matches!(ending, Ending::Aborted | Ending::Failed);
                    self.ends_at_once(flow, engine) && fails == engine.failed
                }
                _ => false,
            }
    }

    pub fn allows(&self, Action { rank, act }: Action) -> bool {
        match act {
            Act::Crash => rank != self.rank,
            // The model would reuse the block.
            Act::Submit if rank == self.rank => self.kept.is_empty(),
            Act::Restart => !self.scenario.team(rank).contains(&self.rank),
            Act::End(flow, Ending::Done) if rank == self.rank => {
                !self.engines[&flow].failed || self.engines[&flow].halted
            }
            _ => true,
        }
    }

    /// The links that a gen subject has or makes, one to each ctx rank, if it can reach them all.
    pub(super) fn links_to_ctx(&self) -> Option<Vec<u8>> {
        let link = |ctx| {
            let mut own = (0..MODEL_LINKS).filter(|&it| self.scenario.ends(it) == [ctx, self.rank]);
            let fresh = |link| !self.peers.has_used(link) && !self.dead.contains(&ctx);
            own.find(|&link| self.peers.sockets.contains_key(&link) || fresh(link))
        };
        (0..self.scenario.ctx).map(link).collect()
    }
}
