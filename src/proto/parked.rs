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

/// Where an ask or a decline waits. A later one with the same key replaces a decline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ParkingKey {
    /// The send's id.
    pub id: RequestId,
    /// The link's id alone, since a decline may come before the link is mapped or streamed.
    pub link: u64,
    /// Gen's id for the receive.
    pub receive: RequestId,
}

impl ParkingKey {
    pub fn of_ask(link: Link, ask: &Ask) -> Self {
        Self { id: ask.id, link: link.id, receive: ask.receive.id }
    }

    fn range(id: RequestId, links: RangeInclusive<u64>) -> RangeInclusive<Self> {
        let (first, last) = links.into_inner();
        Self { id, link: first, receive: 0 }..=Self { id, link: last, receive: RequestId::MAX }
    }

    fn all(id: RequestId) -> RangeInclusive<Self> {
        Self::range(id, 0..=u64::MAX)
    }
}

/// An ask counts once against its link's quota, and once more for each this many groups and ranges.
const RANGES_PER_UNIT: usize = 64;

fn weight(ask: &Ask) -> usize {
    1 + ask.want.ranges.iter().map(|group| 1 + group.len()).sum::<usize>() / RANGES_PER_UNIT
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Parked {
    /// The most asks from one link, and the most declines from all.
    limit: usize,
    asks: BTreeMap<ParkingKey, (Link, Ask)>,
    /// The weight of each link's asks.
    load: BTreeMap<u64, usize>,
    declines: BTreeMap<ParkingKey, (Link, Decline)>,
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

    pub fn has_ask(&self, key: ParkingKey) -> bool {
        self.asks.contains_key(&key)
    }

    /// Where the ask with this attempt waits, if it does.
    pub fn find(&self, id: RequestId, link: Link, attempt: Attempt) -> Option<ParkingKey> {
        let mut asks = self.asks.range(ParkingKey::range(id, link.id..=link.id));
        asks.find(|(_, (_, ask))| ask.attempt == attempt).map(|(&key, _)| key)
    }

    /// Keeps an ask in place of its receive's earlier decline. False if the quota is full (R7).
    pub fn park<R>(&mut self, link: Link, ask: Ask, out: &mut Outputs<R>) -> bool {
        let load = self.load.get(&link.id).unwrap_or(&0) + weight(&ask);
        if load > self.limit {
            return false;
        }
        let key = ParkingKey::of_ask(link, &ask);
        if self.forget(key) {
            out.push(Output::Disarm(Timer::Forget(key)));
        }
        self.load.insert(link.id, load);
        self.asks.insert(key, (link, ask));
        true
    }

    pub fn unpark(&mut self, key: ParkingKey) -> Option<(Link, Ask)> {
        let (link, ask) = self.asks.remove(&key)?;
        let load = self.load.remove(&link.id)? - weight(&ask);
        if load > 0 {
            self.load.insert(link.id, load);
        }
        Some((link, ask))
    }

    /// Past the limit a decline is dropped, and the send's deadline frees the blocks instead.
    pub fn remember<R>(&mut self, link: Link, decline: Decline, out: &mut Outputs<R>) {
        let key = ParkingKey { id: decline.id, link: link.id, receive: decline.receive.id };
        if self.declines.len() < self.limit || self.declines.contains_key(&key) {
            out.push(Output::Arm(Timer::Forget(key)));
            self.declines.insert(key, (link, decline));
        }
    }

    pub fn forget(&mut self, key: ParkingKey) -> bool {
        self.declines.remove(&key).is_some()
    }

    pub fn take_asks(&mut self, id: RequestId) -> Vec<(Link, Ask)> {
        let keys: Vec<_> = self.asks.range(ParkingKey::all(id)).map(|(&key, _)| key).collect();
        keys.into_iter().filter_map(|key| self.unpark(key)).collect()
    }

    pub fn take_declines<R>(
        &mut self,
        id: RequestId,
        out: &mut Outputs<R>,
    ) -> Vec<(Link, Decline)> {
        let taken = self.declines.extract_if(ParkingKey::all(id), |_, _| true);
        taken
            .map(|(key, decline)| {
                out.push(Output::Disarm(Timer::Forget(key)));
                decline
            })
            .collect()
    }

    pub fn ids(&self) -> Vec<RequestId> {
        self.asks.keys().chain(self.declines.keys()).map(|key| key.id).collect()
    }

    /// Drops a lost link's asks, and says whether it had any. Its declines still count.
    pub fn link_down(&mut self, link: Link) -> bool {
        let had_asks = self.load.remove(&link.id).is_some();
        if had_asks {
            self.asks.retain(|key, _| key.link != link.id);
        }
        had_asks
    }

    pub fn interest(&self, id: RequestId) -> Interest {
        let asks = || self.asks.range(ParkingKey::all(id)).map(|(_, (_, ask))| ask);
        let askers = |instance, receive| {
            asks().filter(|ask| (ask.rank_id.instance, ask.receive) == (instance, receive)).count()
        };
        let whole_team =
            |ask: &Ask| askers(ask.rank_id.instance, ask.receive) == ask.rank_id.size as usize;
        // A decline counts only if no other receive, or other try of its own, has begun to ask.
        let unopposed = |it: &Decline| askers(it.instance, it.receive) == asks().count();
        if asks().any(whole_team) {
            Interest::Asked
        } else if self.declines.range(ParkingKey::all(id)).any(|(_, (_, it))| unopposed(it)) {
            Interest::Withdrawn
        } else {
            Interest::Pending
        }
    }
}
