//! Who is told of each request's final state, and when its lease is given back (R31).
//!
//! A request is *attached* or *detached*. An attached request's lease goes to its handle, and a poll
//! only names it. A detached request lives on without its handle; it is reported once, by a poll or
//! to its handle, only when its blocks are quiet, and its lease is released in the same step.
//!
//! A lease that leaves quarantine before the caller has been told of it comes back here, since the
//! caller may still be filling its blocks.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::io::Outputs;
use super::{Attempt, AttemptMap, Output, RequestId, RequestResult, Side};

/// Releases that wait for a poll. A caller who never polls loses the oldest.
const MAX_RELEASES: usize = 1 << 16;

/// One request, from its submission until nobody can ask about it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Record<R> {
    side: Side,
    id: RequestId,
    detached: bool,
    has_handle: bool,
    /// Absent while the request is open.
    result: Option<RequestResult>,
    lease: Option<R>,
    /// Its lease is in the core's quarantine.
    in_quarantine: bool,
    /// A poll has reported it, or the handle of a detached request has.
    reported: bool,
}

impl<R> Record<R> {
    /// Whether a poll would report it, now or once it has ended.
    fn is_reportable(&self) -> bool {
        (self.detached || self.has_handle) && !self.reported
    }
}

/// A final state, as a caller learns of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Reported {
    pub attempt: Attempt,
    pub side: Side,
    pub id: RequestId,
    pub result: RequestResult,
    /// The caller must not reuse the blocks yet. A later poll says when it may.
    pub quarantined: bool,
}

/// What one poll reports.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PollReport {
    pub ended: Vec<Reported>,
    /// Attached requests, reported earlier as quarantined, whose blocks are quiet now.
    pub released: Vec<RequestId>,
}

/// One side's requests, as polls see them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct PollQueue {
    open: usize,
    /// Ended since the last poll ended. That poll's caller may not have taken its report yet, and
    /// must not get these in it: its teammates' reports lack them.
    fresh: BTreeSet<Attempt>,
    /// To be reported by the next poll that returns.
    due: BTreeSet<Attempt>,
    released: VecDeque<RequestId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Outcomes<R> {
    records: AttemptMap<Record<R>>,
    /// By side.
    queues: [PollQueue; 2],
    /// Detached requests keep their ids until they are reported, since reports go by id.
    reserved: BTreeMap<(Side, RequestId), Attempt>,
    /// Attached requests that the caller knows to be in quarantine.
    awaiting_release: BTreeMap<Attempt, (Side, RequestId)>,
}

impl<R> Default for Outcomes<R> {
    fn default() -> Self {
        let (records, queues, reserved, awaiting_release) = Default::default();
        Self { records, queues, reserved, awaiting_release }
    }
}

impl<R> Outcomes<R> {
    /// A request's final state, if it has one.
    pub fn result(&self, attempt: Attempt) -> Option<&RequestResult> {
        self.records.get(&attempt)?.result.as_ref()
    }

    pub fn is_open(&self, attempt: Attempt) -> bool {
        self.records.get(&attempt).is_some_and(|record| record.result.is_none())
    }

    /// How many requests of a side are open.
    pub fn open(&self, side: Side) -> usize {
        self.queues[side as usize].open
    }

    /// How many more of a side's requests must end before a poll has `wanted` of them, or all.
    pub fn remaining(&self, side: Side, wanted: usize) -> usize {
        let PollQueue { open, fresh, due, .. } = &self.queues[side as usize];
        wanted.saturating_sub(fresh.len() + due.len()).min(*open)
    }

    /// The entries of every map, for checks that nothing leaks.
    #[cfg(any(test, feature = "internals"))]
    pub fn rows(&self) -> usize {
        let queued = self.queues.iter().map(|it| it.open + it.fresh.len() + it.due.len());
        self.records.len()
            + self.reserved.len()
            + self.awaiting_release.len()
            + queued.sum::<usize>()
    }

    pub(super) fn is_reportable(&self, attempt: Attempt) -> bool {
        self.records.get(&attempt).is_some_and(Record::is_reportable)
    }

    pub(super) fn is_reserved(&self, side: Side, id: RequestId) -> bool {
        self.reserved.contains_key(&(side, id))
    }

    pub(super) fn lease_mut(&mut self, attempt: Attempt) -> Option<&mut R> {
        self.records.get_mut(&attempt)?.lease.as_mut()
    }

    pub(super) fn take_leases(&mut self) -> impl Iterator<Item = R> {
        self.records.values_mut().filter_map(|record| record.lease.take())
    }

    pub(super) fn submitted(
        &mut self,
        attempt: Attempt,
        side: Side,
        id: RequestId,
        detached: bool,
    ) {
        let (result, lease, in_quarantine, reported) = Default::default();
        let record =
            Record { side, id, detached, has_handle: true, result, lease, in_quarantine, reported };
        self.records.insert(attempt, record);
        self.queues[side as usize].open += 1;
        self.reserved.extend(detached.then_some(((side, id), attempt)));
    }

    /// Keeps a final state and its lease. A rejection has neither a record nor a lease.
    pub(super) fn finished(
        &mut self,
        attempt: Attempt,
        result: RequestResult,
        lease: Option<R>,
        in_quarantine: bool,
        out: &mut Outputs<R>,
    ) {
        let Some(record) = self.records.get_mut(&attempt) else { return };
        let queue = &mut self.queues[record.side as usize];
        queue.open -= 1;
        record.result = Some(result);
        record.lease = lease.or(record.lease.take());
        record.in_quarantine = in_quarantine;
        if record.is_reportable() {
            queue.fresh.insert(attempt);
        } else {
            self.forget(attempt, out);
        }
    }

    /// Takes back the lease of a failed request, because the caller has more work on its blocks.
    pub(super) fn reclaim(&mut self, attempt: Attempt) -> Option<R> {
        let record =
            self.records.get_mut(&attempt).filter(|it| !matches!(it.result, Some(Ok(_))))?;
        let lease = record.lease.take()?;
        record.in_quarantine = true;
        Some(lease)
    }

    /// Takes a lease that the core has released. Returns it unless its request's report is to
    /// carry it.
    pub(super) fn released(&mut self, attempt: Attempt, lease: R) -> Option<R> {
        let announced = self.awaiting_release.remove(&attempt);
        announced.inspect(|&(side, id)| self.queue_release(side, id));
        let Some(record) = self.records.get_mut(&attempt) else { return Some(lease) };
        record.in_quarantine = false;
        if announced.is_some() || !(record.detached || record.has_handle) {
            return Some(lease);
        }
        record.lease = Some(lease);
        let queue = &mut self.queues[record.side as usize];
        if record.detached && record.result.is_some() && !queue.fresh.contains(&attempt) {
            queue.due.insert(attempt);
        }
        None
    }

    /// A poll has ended, so what has ended up to now belongs in its report.
    pub(super) fn poll_ended(&mut self, side: Side) {
        let PollQueue { fresh, due, .. } = &mut self.queues[side as usize];
        due.append(fresh);
    }

    pub(super) fn take_report(&mut self, side: Side, out: &mut Outputs<R>) -> PollReport {
        let due = std::mem::take(&mut self.queues[side as usize].due);
        let ended = due.into_iter().filter_map(|attempt| {
            let (reported, detached) = self.view(attempt)?;
            // Its release queues it again.
            if detached && reported.quarantined {
                return None;
            }
            self.mark_reported(attempt, out);
            Some(reported)
        });
        let ended = ended.collect();
        PollReport {
            ended,
            released: std::mem::take(&mut self.queues[side as usize].released).into(),
        }
    }

    /// Gives an attached request's final state and lease to its handle, which is then spent.
    pub(super) fn take(
        &mut self,
        attempt: Attempt,
        out: &mut Outputs<R>,
    ) -> Option<(RequestResult, Option<R>)> {
        let (reported, _) = self.view(attempt)?;
        self.mark_reported(attempt, out);
        let lease = self.records.get_mut(&attempt)?.lease.take();
        self.forget(attempt, out);
        Some((reported.result, lease))
    }

    /// Shows a detached request's final state to its handle, any number of times. Also says whether
    /// this was its report, which no poll will then repeat.
    pub(super) fn show(
        &mut self,
        attempt: Attempt,
        out: &mut Outputs<R>,
    ) -> Option<(Reported, bool)> {
        let (reported, _) = self.view(attempt)?;
        let reports = self.is_reportable(attempt) && !reported.quarantined;
        self.dequeue(attempt, reported.side);
        if reports {
            self.mark_reported(attempt, out);
        }
        Some((reported, reports))
    }

    /// Takes back a detached request's report that never reached the caller.
    pub(super) fn report_again(&mut self, Reported { attempt, side, id, result, .. }: Reported) {
        let (has_handle, lease, in_quarantine, reported) = Default::default();
        let result = Some(result);
        let record =
            Record { side, id, detached: true, has_handle, result, lease, in_quarantine, reported };
        self.records.get_or_insert(attempt, record).reported = false;
        self.reserved.entry((side, id)).or_insert(attempt);
        self.queues[side as usize].due.insert(attempt);
    }

    /// Returns whether that cancels the request.
    pub(super) fn drop_handle(&mut self, attempt: Attempt, out: &mut Outputs<R>) -> bool {
        let Some(record) = self.records.get_mut(&attempt) else { return false };
        record.has_handle = false;
        let (open, wanted) = (record.result.is_none(), record.is_reportable());
        if !open && !wanted {
            self.forget(attempt, out);
        }
        open && !wanted
    }

    /// An ended request's report, and whether the request is detached.
    fn view(&self, attempt: Attempt) -> Option<(Reported, bool)> {
        let record @ &Record { side, id, detached, .. } = self.records.get(&attempt)?;
        let quarantined = if detached { record.in_quarantine } else { record.lease.is_none() };
        Some((
            Reported { attempt, side, id, result: record.result.clone()?, quarantined },
            detached,
        ))
    }

    fn mark_reported(&mut self, attempt: Attempt, out: &mut Outputs<R>) {
        let Some(record) = self.records.get_mut(&attempt) else { return };
        record.reported = true;
        if !record.detached {
            // The caller learns of the quarantine, so a poll must report its end.
            if record.in_quarantine {
                self.awaiting_release.insert(attempt, (record.side, record.id));
            }
            return;
        }
        out.extend(record.lease.take().map(|lease| Output::Release(attempt, lease)));
        if self.reserved.get(&(record.side, record.id)) == Some(&attempt) {
            self.reserved.remove(&(record.side, record.id));
        }
        if !record.has_handle {
            self.forget(attempt, out);
        }
    }

    fn queue_release(&mut self, side: Side, id: RequestId) {
        let released = &mut self.queues[side as usize].released;
        if released.len() == MAX_RELEASES {
            released.pop_front();
        }
        released.push_back(id);
    }

    fn dequeue(&mut self, attempt: Attempt, side: Side) {
        let PollQueue { fresh, due, .. } = &mut self.queues[side as usize];
        fresh.remove(&attempt);
        due.remove(&attempt);
    }

    fn forget(&mut self, attempt: Attempt, out: &mut Outputs<R>) {
        let Some(record) = self.records.remove(&attempt) else { return };
        self.dequeue(attempt, record.side);
        out.extend(record.lease.map(|lease| Output::Release(attempt, lease)));
        out.push(Output::Forgotten(attempt));
    }
}
