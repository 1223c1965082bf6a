//! Turns the core's operations into tiles, and walks each tile through the back ends.

mod channel;
mod chunk;
mod flow;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};

pub use self::channel::Channel;
use self::channel::MoverShared;
use crate::backend::{Copier, JobId};
use crate::proto::{Attempt, Flow, FlowSpec, Operation};
use crate::shared::DriverEvent;
use crate::{Error, Result};

pub struct Mover {
    channels: BTreeMap<u64, Channel>,
    shared: MoverShared,
    ended: Vec<(JobId, Result<u64>)>,
    /// The link that was served first in the last turn. Links take turns at scarce staging memory.
    first: u64,
}

impl Mover {
    pub fn new(copier: Box<dyn Copier>) -> Self {
        let shared = MoverShared { copier, copying: HashMap::new(), jobs: 0, reports: Vec::new() };
        Self { channels: BTreeMap::new(), shared, ended: Vec::new(), first: 0 }
    }

    pub fn add(&mut self, channel: Channel) {
        self.channels.insert(channel.link().id, channel);
    }

    /// Fails a link's flows. Its channel stays until they have ended.
    pub fn close(&mut self, link: u64, error: &Error) {
        self.with(link, |channel, _| channel.close(error));
    }

    pub fn open(&mut self, flow: Flow, job: FlowSpec) {
        self.with(flow.link.id, |channel, _| channel.open(flow, job));
    }

    pub fn start(&mut self, flow: Flow, operation: Operation) {
        self.with(flow.link.id, |channel, _| channel.start(flow, operation));
    }

    pub fn halt(&mut self, flow: Flow) {
        self.with(flow.link.id, |channel, _| channel.halt(flow));
    }

    fn with(&mut self, link: u64, act: impl FnOnce(&mut Channel, &mut MoverShared)) {
        if let Some(channel) = self.channels.get_mut(&link) {
            act(channel, &mut self.shared);
        }
    }

    /// Does a bounded amount of work on every link, and lists those that have broken. Returns
    /// whether there was any.
    pub fn pump(&mut self, reports: &mut Vec<DriverEvent>, broken: &mut Vec<(u64, Error)>) -> bool {
        let mut busy = self.collect_copies();
        let later = self.channels.range(self.first + 1..).next();
        let first = later.map_or(0, |(&link, _)| link);
        for range in [first..u64::MAX, 0..first] {
            for (&link, channel) in self.channels.range_mut(range) {
                let pumped = channel.pump(&mut self.shared);
                busy |= pumped.unwrap_or_else(|error| {
                    broken.push((link, error));
                    true
                });
            }
        }
        if busy {
            self.first = first;
        }
        // A small copy on the host has ended already.
        busy |= self.collect_copies();
        reports.append(&mut self.shared.reports);
        busy
    }

    /// Polls only once, so that the links refill the copier's queue before it runs dry.
    fn collect_copies(&mut self) -> bool {
        if !self.shared.copying.is_empty() {
            self.shared.copier.poll(&mut self.ended);
        }
        let busy = !self.ended.is_empty();
        for (job, result) in self.ended.drain(..) {
            let link = self.shared.copying.remove(&job);
            if let Some(channel) = link.and_then(|link| self.channels.get_mut(&link)) {
                channel.step_ended(job, result, &mut self.shared);
            }
        }
        busy
    }

    /// Whether the driver may sleep.
    pub fn arm(&mut self) -> bool {
        self.shared.copying.is_empty() || self.shared.copier.arm()
    }

    /// Drops the closed channels that have nothing left in flight, and with them their mappings.
    /// The core must have heard that their links are down, and all its outputs must have been run.
    pub fn reap(&mut self) {
        self.channels.retain(|_, channel| !channel.is_spent());
    }

    pub fn has(&self, link: u64) -> bool {
        self.channels.contains_key(&link)
    }

    #[cfg(test)]
    pub fn has_flows(&self, link: u64) -> bool {
        self.channels.get(&link).is_some_and(Channel::has_flows)
    }

    /// The links on which a halted request's chunks wait for a carrier.
    pub fn stuck_links(&self, attempt: Attempt) -> Vec<u64> {
        self.channels.iter().filter(|(_, it)| it.carries(attempt)).map(|(&link, _)| link).collect()
    }

    /// As [`Channel::age_strays`].
    pub fn age_strays(&mut self, link: u64) -> u32 {
        self.channels.get_mut(&link).map_or(0, Channel::age_strays)
    }

    /// Whether no back end touches any memory.
    pub fn is_idle(&self) -> bool {
        self.channels.values().all(Channel::is_idle)
    }
}
