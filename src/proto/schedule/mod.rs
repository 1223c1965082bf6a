//! Decides which flow moves its next tile (R46), and which flows cannot end in time (R47).
//!
//! A *lane* is a path whose flows share one window: a streamed link, or the copier that serves all
//! of a rank's mapped links. A [`Schedule`] has the lanes that may also share a bottleneck.
//!
//! Order and overload concern speed alone. To the request core, a flow that is shed is one whose
//! operation has failed, and the models let that happen at any moment.

mod meter;
mod review;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use foldhash::HashMap;

use self::meter::Meter;
use super::Flow;

pub type LaneId = u64;

/// What a turn may start before it keeps younger requests' lanes waiting.
const TURN_BYTES: u64 = 256 << 10;

/// A turn grows by [`TURN_BYTES`] for this many lanes, so that choosing stays cheap beside moving.
const LANES_PER_STEP: u64 = 16;

/// What a flow has yet to move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    /// Bytes that have been offered and not moved. Those in flight count, as they load the path.
    pub left: u64,
    /// It has a tile that can start as soon as there is room.
    pub ready: bool,
    pub deadline: Option<Instant>,
}

#[derive(Debug)]
struct Queued {
    lane: LaneId,
    demand: Demand,
    since: Instant,
    /// What it had left then.
    size: u64,
    /// A review has found that it can end in time.
    admitted: bool,
}

#[derive(Debug)]
struct Lane {
    /// The ready flows. Requests are numbered as they are submitted, so a team's ranks agree on
    /// their order.
    by_age: BTreeSet<Flow>,
    by_size: BTreeSet<(u64, Flow)>,
    /// Its flows, ready or not.
    queued: usize,
    in_flight: InFlightTiles,
    /// By how many bytes small flows have passed this lane's oldest.
    lead: i64,
    meter: Meter,
}

/// The tiles that have started on a lane and not ended.
#[derive(Clone, Copy, Debug, Default)]
pub struct InFlightTiles {
    pub count: usize,
    pub bytes: u64,
}

/// Who chooses the order in which a schedule's flows move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chooser {
    /// This rank, which may keep a lane waiting that has room.
    ThisRank,
    /// Each lane's peer. A chunk that gen left waiting would block its socket.
    Peers,
}

#[derive(Debug)]
pub struct Schedule {
    flows: HashMap<Flow, Queued>,
    lanes: BTreeMap<LaneId, Lane>,
    /// Measures all lanes together.
    meter: Meter,
    chooser: Chooser,
    next_review: Instant,
    /// The one new lane that a review lets through a crowd, until its own rate is known.
    probe: Option<LaneId>,
    /// When a flow was last shed that would have ended in time with every lane's rate to itself.
    crowded_out_at: Option<Instant>,
}

/// A lane's two candidates.
#[derive(Clone, Copy, Debug)]
struct Candidates {
    lane: LaneId,
    oldest: Flow,
    smallest: (u64, Flow),
}

/// The choices of one turn of the driver.
#[derive(Debug, Default)]
pub struct Turn {
    open: Vec<Candidates>,
    /// The last pick's place in `open`.
    picked: usize,
    /// If the last pick was a contest: the oldest flow's lane, and whether the smallest won.
    contest: Option<(LaneId, bool)>,
    budget: u64,
}

impl Schedule {
    pub fn new(chooser: Chooser, now: Instant) -> Self {
        let (flows, lanes, probe, crowded_out_at) = Default::default();
        Self {
            flows,
            lanes,
            meter: Meter::new(now),
            chooser,
            next_review: now,
            probe,
            crowded_out_at,
        }
    }

    /// Queues a flow, changes its demand, or takes it out if it has nothing left.
    pub fn set(&mut self, flow: Flow, lane_id: LaneId, demand: Option<Demand>, now: Instant) {
        let earlier = self.flows.get_mut(&flow);
        if earlier.as_ref().map(|it| it.demand) == demand {
            return;
        }
        let lane = self.lanes.entry(lane_id).or_insert_with(|| Lane::new(now));
        let was_ready = earlier.as_ref().map(|it| it.demand).filter(|it| it.ready);
        if let Some(earlier) = was_ready {
            lane.by_size.remove(&(earlier.left, flow));
        }
        if let Some(demand) = demand.filter(|it| it.ready) {
            lane.by_age.insert(flow);
            lane.by_size.insert((demand.left, flow));
        } else if was_ready.is_some() {
            lane.by_age.remove(&flow);
        }
        match (earlier, demand) {
            (Some(queued), Some(demand)) => queued.demand = demand,
            (None, Some(demand)) => {
                if lane.queued == 0 {
                    lane.meter.restart(now);
                }
                lane.queued += 1;
                if self.flows.is_empty() {
                    self.meter.restart(now);
                }
                self.flows.insert(
                    flow,
                    Queued {
                        lane: lane_id,
                        demand,
                        since: now,
                        size: demand.left,
                        admitted: false,
                    },
                );
            }
            (_, None) => {
                lane.queued -= 1;
                self.flows.remove(&flow);
            }
        }
    }

    /// For a lane that will never be used again.
    pub fn forget(&mut self, lane: LaneId) {
        self.lanes.remove(&lane);
    }

    /// The entries of every map, for checks that nothing leaks.
    #[cfg(feature = "internals")]
    pub fn rows(&self) -> usize {
        self.flows.len() + self.lanes.len()
    }

    pub fn in_flight(&self, lane: LaneId) -> InFlightTiles {
        self.lanes.get(&lane).map(|lane| lane.in_flight).unwrap_or_default()
    }

    fn candidates(&self, id: LaneId) -> Option<Candidates> {
        let lane = self.lanes.get(&id)?;
        Some(Candidates {
            lane: id,
            oldest: *lane.by_age.first()?,
            smallest: *lane.by_size.first()?,
        })
    }

    /// Lets a lane that has room take part in a turn. Returns whether it has a flow that is ready.
    pub fn enter(&self, turn: &mut Turn, lane: LaneId) -> bool {
        let candidates = self.candidates(lane);
        turn.open.extend(candidates);
        turn.budget = TURN_BYTES * (1 + turn.open.len() as u64 / LANES_PER_STEP);
        candidates.is_some()
    }

    /// The flow to move a tile of. The oldest flow and the smallest take turns, byte for byte.
    ///
    /// Each pick is answered with [`started`](Self::started) or [`refused`](Self::refused).
    pub fn pick(&self, turn: &mut Turn) -> Option<Flow> {
        let open = || turn.open.iter().enumerate();
        let (old_place, old) = open().min_by_key(|(_, it)| it.oldest)?;
        let (small_place, small) = open().min_by_key(|(_, it)| it.smallest)?;
        let (oldest, smallest) = (old.oldest, small.smallest.1);
        let passes = self.lanes.get(&old.lane).is_some_and(|lane| lane.lead <= 0);
        turn.contest = (oldest != smallest).then_some((old.lane, passes));
        turn.picked = if passes { small_place } else { old_place };
        Some(if passes { smallest } else { oldest })
    }

    /// The last pick has started a tile, or had none after all, and its demand has been set again.
    pub fn started(&mut self, turn: &mut Turn, bytes: u64) {
        if let Some((id, passed)) = turn.contest
            && let Some(lane) = self.lanes.get_mut(&id)
        {
            lane.lead += if passed { bytes as i64 } else { -(bytes as i64) };
        }
        turn.budget = turn.budget.saturating_sub(bytes);
        match self.candidates(turn.open[turn.picked].lane) {
            Some(candidates) => turn.open[turn.picked] = candidates,
            None => drop(turn.open.swap_remove(turn.picked)),
        }
    }

    /// The last pick's lane has no room.
    ///
    /// If the turn has done its share, other requests' lanes wait for the next. So where this rank
    /// is the bottleneck, requests end one after another across links too.
    pub fn refused(&self, turn: &mut Turn) {
        let full = turn.open.swap_remove(turn.picked);
        if self.chooser == Chooser::ThisRank && turn.budget == 0 {
            let passes = |it: &Candidates| it.smallest < full.smallest;
            turn.open.retain(|it| it.oldest.attempt <= full.oldest.attempt || passes(it));
        }
    }

    pub fn tile_began(&mut self, lane: LaneId, bytes: u64) {
        if let Some(Lane { in_flight, .. }) = self.lanes.get_mut(&lane) {
            (in_flight.count, in_flight.bytes) = (in_flight.count + 1, in_flight.bytes + bytes);
        }
    }

    /// `moved` is false for a tile that was dropped.
    pub fn tile_ended(&mut self, lane: LaneId, bytes: u64, moved: bool, now: Instant) {
        let Some(Lane { in_flight, meter, .. }) = self.lanes.get_mut(&lane) else { return };
        (in_flight.count, in_flight.bytes) = (in_flight.count - 1, in_flight.bytes - bytes);
        if moved {
            meter.record(bytes, now);
            self.meter.record(bytes, now);
        }
    }
}

impl Lane {
    fn new(now: Instant) -> Self {
        let (by_age, by_size, queued, in_flight, lead) = Default::default();
        Self { by_age, by_size, queued, in_flight, lead, meter: Meter::new(now) }
    }
}

impl Turn {
    pub fn clear(&mut self) {
        self.open.clear();
    }
}
