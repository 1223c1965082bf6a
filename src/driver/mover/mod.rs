//! Turns the core's operations into tiles, and walks each tile through the back ends.

mod active;
mod channel;
mod chunk;
mod flow;
mod serve;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use self::active::ActiveLinks;
pub use self::channel::Channel;
use self::serve::Schedules;
use crate::backend::{Copier, JobId};
use crate::proto::{Attempt, Flow, FlowSpec, Operation, Side};
use crate::shared::DriverEvent;
use crate::{Error, Result};

/// How often links that found no staging memory look again, though none has been freed.
const STAGING_RETRY: Duration = Duration::from_millis(5);

/// What all channels share.
pub struct MoverShared {
    copier: Box<dyn Copier>,
    /// The link of each job that the copier has.
    copying: HashMap<JobId, u64>,
    jobs: JobId,
    reports: Vec<DriverEvent>,
    schedules: Schedules,
    /// The links whose last tile found no staging memory.
    starved: BTreeSet<u64>,
    /// A tile has ended since the last turn looked.
    tile_ended: bool,
    /// A flow that will need the copier has opened since the last turn.
    expects_job: bool,
    /// When this turn's pump began.
    now: Instant,
}

pub struct Mover {
    pub active: ActiveLinks,
    /// The links whose peers must be pinged.
    pub pings: Vec<u64>,
    channels: HashMap<u64, Channel>,
    /// The channels that wait to be dropped.
    closed: Vec<u64>,
    shared: MoverShared,
    ended: Vec<(JobId, Result<u64>)>,
    staging_retry: Instant,
}

impl Mover {
    pub fn new(copier: Box<dyn Copier>) -> Self {
        let (now, (copying, jobs, reports, starved, tile_ended, expects_job)) =
            (Instant::now(), Default::default());
        let schedules = Schedules::new(now);
        let shared = MoverShared {
            copier,
            copying,
            jobs,
            reports,
            schedules,
            starved,
            tile_ended,
            expects_job,
            now,
        };
        let (active, pings, channels, closed, ended) = Default::default();
        Self { active, pings, channels, closed, shared, ended, staging_retry: now }
    }

    pub fn add(&mut self, mut channel: Channel) {
        let link = channel.link().id;
        channel.wake_with(self.active.waker(link));
        self.active.wake(link);
        self.channels.insert(link, channel);
    }

    /// Fails a link's flows. Its channel stays until they have ended.
    pub fn close(&mut self, link: u64, error: &Error) {
        self.with(link, |channel| channel.close(error));
        self.closed.push(link);
    }

    pub fn open(&mut self, flow: Flow, job: FlowSpec, deadline: Option<Instant>) {
        self.shared.expects_job |=
            self.channels.get(&flow.link.id).is_some_and(Channel::copies_first);
        self.with(flow.link.id, |channel| channel.open(flow, job, deadline));
    }

    /// As [`Channel::limit`].
    pub fn limit(&mut self, link: u64, attempt: Attempt, deadline: Instant) {
        self.with(link, |channel| channel.limit(attempt, deadline));
    }

    pub fn start(&mut self, flow: Flow, operation: Operation) {
        self.with(flow.link.id, |channel| channel.start(flow, operation));
    }

    pub fn halt(&mut self, flow: Flow) {
        self.with(flow.link.id, |channel| channel.halt(flow));
    }

    /// Bytes have come from a link's peer.
    pub fn heard(&mut self, link: u64) {
        self.with(link, |channel| channel.stager.heard(Instant::now()));
    }

    fn with(&mut self, link: u64, act: impl FnOnce(&mut Channel)) {
        if let Some(channel) = self.channels.get_mut(&link) {
            act(channel);
            self.active.wake(link);
        }
    }

    /// Does a bounded amount of work on every active link, and lists those that have broken.
    /// Returns whether there was any.
    pub fn pump(&mut self, reports: &mut Vec<DriverEvent>, broken: &mut Vec<(u64, Error)>) -> bool {
        self.shared.now = Instant::now();
        self.active.collect_signals();
        // Only now, so that the ask has been written and ctx wakes at the same time.
        if std::mem::take(&mut self.shared.expects_job) {
            self.shared.copier.warm_up();
        }
        let mut busy = self.collect_copies();
        busy |= self.for_each_active(|channel, shared| {
            channel.pump(shared).unwrap_or_else(|error| {
                broken.push((channel.link().id, error));
                true
            })
        });
        let tile_ended = std::mem::take(&mut self.shared.tile_ended);
        self.wake_starved(tile_ended);
        busy |= self.serve();
        busy |= self.for_each_active(Channel::send_outgoing);
        busy |= tile_ended && self.shed();
        // A small copy on the host has ended already.
        busy |= self.collect_copies();
        reports.append(&mut self.shared.reports);
        busy
    }

    /// Keeps each link active for which `act` returns true, and returns whether any did.
    fn for_each_active(
        &mut self,
        mut act: impl FnMut(&mut Channel, &mut MoverShared) -> bool,
    ) -> bool {
        let (mut busy, mut cursor) = (false, 0);
        while let Some(link) = self.active.next(&mut cursor) {
            if self.channels.get_mut(&link).is_some_and(|channel| act(channel, &mut self.shared)) {
                self.active.wake(link);
                busy = true;
            }
        }
        busy
    }

    fn wake_starved(&mut self, tile_ended: bool) {
        if self.shared.starved.is_empty() || !(tile_ended || self.staging_retry <= self.shared.now)
        {
            return;
        }
        self.staging_retry = self.shared.now + STAGING_RETRY;
        let mut starved = std::mem::take(&mut self.shared.starved);
        starved.retain(|link| {
            let Some(channel) = self.channels.get(link).filter(|it| it.has_flows()) else {
                return false;
            };
            if !channel.lacks_staging(&self.shared) {
                self.active.wake(*link);
            }
            channel.stager.is_starved()
        });
        self.shared.starved = starved;
    }

    /// When the driver must take a turn although nothing has happened.
    pub fn next_alarm(&self) -> Option<Instant> {
        (!self.shared.starved.is_empty()).then_some(self.staging_retry)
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
                self.active.wake(channel.link().id);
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
        self.closed.retain(|&link| match self.channels.get(&link) {
            Some(channel) if !channel.is_spent() => true,
            channel => {
                channel.into_iter().for_each(|it| self.shared.schedules.of(it).forget(link));
                self.channels.remove(&link);
                self.active.remove(link);
                false
            }
        });
        self.active.end_turn();
    }

    /// Whether this rank is ctx on a link through which gen maps its pool.
    pub fn is_mapped_by_peer(&self, link: u64) -> bool {
        self.channels.get(&link).is_some_and(|it| it.side() == Side::Ctx && !it.link().streamed)
    }

    /// Whether a link is bound, and its socket carries nothing but frames.
    pub fn is_mapped(&self, link: u64) -> bool {
        self.channels.get(&link).is_some_and(|it| !it.link().streamed)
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

    /// As [`Channel::check_export`].
    pub fn check_export(&self, link: u64) -> Result<()> {
        self.channels.get(&link).map_or(Ok(()), Channel::check_export)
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
