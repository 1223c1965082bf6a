//! Asks and declines that came before their send.
//!
//! An ask has no timer here: gen withdraws it at its own deadline, or its link goes down.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::io::Outputs;
use super::{Ask, Attempt, Decline, Link, Output, RequestId, Timer};

/// What gen has said about a request that ctx has not submitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Interest {
    /// Some or all of the askers are missing.
    Pending,
    /// Every rank of one gen team has asked.
    Asked,
    /// Gen has given up.
    Withdrawn,
}

impl Interest {
    /// From each rank's list of the requests that are not pending there, the team's.
    pub fn agreed(ranks: &[Vec<(RequestId, Self)>]) -> Vec<(RequestId, Self)> {
        let mut heard: BTreeMap<RequestId, BTreeMap<usize, Self>> = BTreeMap::new();
        for (rank, list) in ranks.iter().enumerate() {
            for &(id, interest) in list {
                heard.entry(id).or_default().insert(rank, interest);
            }
        }
        let agreed = heard.into_iter().filter_map(|(id, heard)| {
            let count = |wanted| heard.values().filter(|&&interest| interest == wanted).count();
            if count(Self::Withdrawn) > 0 {
                Some((id, Self::Withdrawn))
            } else {
                (count(Self::Asked) == ranks.len()).then_some((id, Self::Asked))
            }
        });
        agreed.collect()
    }
}

/// An ask counts once against its link's quota, and once more for each this many groups and ranges.
const RANGES_PER_UNIT: usize = 64;

fn weight(ask: &Ask) -> usize {
    1 + ask.want.ranges.iter().map(|group| 1 + group.len()).sum::<usize>() / RANGES_PER_UNIT
}

fn every_link(id: RequestId) -> RangeInclusive<(RequestId, Link)> {
    (id, Link { id: 0, streamed: false })..=(id, Link { id: u64::MAX, streamed: true })
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Parked {
    /// The most asks from one link, and the most declines from all.
    limit: usize,
    asks: BTreeMap<(RequestId, Link), Ask>,
    load: BTreeMap<Link, usize>,
    declines: BTreeMap<(RequestId, Link), Decline>,
}

impl Parked {
    pub fn new(limit: usize) -> Self {
        let (asks, load, declines) = Default::default();
        Self { limit, asks, load, declines }
    }

    pub fn len(&self) -> usize {
        self.asks.len() + self.declines.len()
    }

    #[cfg(any(test, feature = "internals"))]
    pub fn rows(&self) -> usize {
        self.len() + self.load.len()
    }

    pub fn attempt(&self, id: RequestId, link: Link) -> Option<Attempt> {
        self.asks.get(&(id, link)).map(|ask| ask.attempt)
    }

    /// Keeps an ask in place of its link's earlier decline. False if the link's quota is full (R7).
    pub fn park<R>(&mut self, link: Link, ask: Ask, out: &mut Outputs<R>) -> bool {
        let load = self.load.get(&link).unwrap_or(&0) + weight(&ask);
        if load > self.limit {
            return false;
        }
        if self.forget(ask.id, link) {
            out.push(Output::Disarm(Timer::Forget(ask.id, link)));
        }
        self.load.insert(link, load);
        self.asks.insert((ask.id, link), ask);
        true
    }

    pub fn unpark(&mut self, id: RequestId, link: Link) -> Option<Ask> {
        let ask = self.asks.remove(&(id, link))?;
        let load = self.load.remove(&link)? - weight(&ask);
        if load > 0 {
            self.load.insert(link, load);
        }
        Some(ask)
    }

    /// Past the limit a decline is dropped, and the send's deadline frees the blocks instead.
    pub fn remember<R>(&mut self, link: Link, decline: Decline, out: &mut Outputs<R>) {
        if self.declines.len() < self.limit {
            out.push(Output::Arm(Timer::Forget(decline.id, link)));
            self.declines.insert((decline.id, link), decline);
        }
    }

    pub fn forget(&mut self, id: RequestId, link: Link) -> bool {
        self.declines.remove(&(id, link)).is_some()
    }

    pub fn take_asks(&mut self, id: RequestId) -> Vec<(Link, Ask)> {
        let links: Vec<Link> = self.asks.range(every_link(id)).map(|(key, _)| key.1).collect();
        links.into_iter().filter_map(|link| Some((link, self.unpark(id, link)?))).collect()
    }

    pub fn take_declines<R>(
        &mut self,
        id: RequestId,
        out: &mut Outputs<R>,
    ) -> Vec<(Link, Decline)> {
        let taken = self.declines.extract_if(every_link(id), |_, _| true);
        taken
            .map(|((id, link), decline)| {
                out.push(Output::Disarm(Timer::Forget(id, link)));
                (link, decline)
            })
            .collect()
    }

    pub fn ids(&self) -> Vec<RequestId> {
        self.asks.keys().chain(self.declines.keys()).map(|key| key.0).collect()
    }

    /// Drops a dead link's asks. Its declines stand.
    pub fn link_down(&mut self, link: Link) -> bool {
        self.asks.retain(|key, _| key.1 != link);
        self.load.remove(&link).is_some()
    }

    pub fn interest(&self, id: RequestId) -> Interest {
        let rank_ids = || self.asks.range(every_link(id)).map(|(_, ask)| ask.rank_id);
        let team =
            |instance| rank_ids().filter(move |rank_id| rank_id.instance == instance).count();
        let mut declines = self.declines.range(every_link(id));
        if rank_ids().any(|rank_id| team(rank_id.instance) == rank_id.size as usize) {
            Interest::Asked
        } else if declines.any(|(_, decline)| team(decline.instance) == rank_ids().count()) {
            Interest::Withdrawn
        } else {
            Interest::Pending
        }
    }
}
