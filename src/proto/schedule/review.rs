//! Finds the flows that cannot end by their deadlines, so that the others can (R47).

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::meter::Meter;
use super::{Chooser, LaneId, Queued, Schedule};
use crate::Error;
use crate::error::error;
use crate::proto::Flow;

/// Reviews are this far apart, or further if so many flows wait that they would cost much.
const REVIEW_INTERVAL: Duration = Duration::from_millis(10);
const REVIEW_INTERVAL_PER_FLOW: Duration = Duration::from_micros(10);

/// A meter's window is this part of the oldest flow's patience, within these bounds.
const WINDOWS_PER_PATIENCE: u32 = 16;
const SHORTEST_WINDOW: Duration = Duration::from_millis(20);
const LONGEST_WINDOW: Duration = Duration::from_secs(1);

/// Where peers choose the order, windows are this much longer, so that the peers shed first. The two
/// ends may number the same requests differently, and would then each shed what the other has kept.
const DEFERENCE: u32 = 2;

/// A lane that has moved nothing for this many windows has stalled, and has no rate to go by.
const STALLED_WINDOWS: u32 = 2;

/// This many busy lanes are taken to share a bottleneck, until a probe shows otherwise.
const CROWD: usize = 4;

// How much of its remaining time a flow may be predicted to need.
/// Nobody gains if the only flow fails, so it must be hopeless.
const ALONE: f64 = 2.0;
const FIRST: f64 = 1.0;
const BEHIND: f64 = 0.9;
/// While flows are being shed, a new one may spend only this much of it waiting. The short queue
/// leaves large flows as good a chance as small ones.
const WAIT_IN_OVERLOAD: f64 = 0.4;

/// Bytes that go before a flow: on its lane, and on all lanes.
#[derive(Clone, Copy, Default)]
struct Ahead {
    lane: u64,
    all: u64,
}

/// The flows that a review has let stay so far, on all lanes.
#[derive(Default)]
struct Kept {
    left: u64,
    sizes: u64,
    lanes: u64,
}

impl Kept {
    /// The bytes that move before a younger flow on `lane` has moved its `own`.
    ///
    /// Where more arrivals are expected, they take the places of these flows, and a network gives
    /// each other lane as much as this one. A lane that waits for this rank is served in order.
    fn ahead_of(&self, own: u64, lane: &LaneLoad, expects_more: bool) -> u64 {
        let other_lanes = self.lanes - u64::from(lane.kept > 0);
        let rivals = if expects_more && !lane.held_back { other_lanes } else { 0 };
        self.left.max(self.sizes.min(rivals * own))
    }
}

/// What a review knows of a lane that moves.
struct LaneLoad {
    rate: Option<f64>,
    overloaded_at: Option<Instant>,
    /// It has room and a tile to start, so it waits for this rank.
    held_back: bool,
    kept: u64,
}

/// When a flow will end, in seconds from now.
#[derive(Clone, Copy)]
struct Forecast {
    ends: f64,
    /// The part of that which it spends behind other flows.
    waits: f64,
    /// Whether it was made for all lanes together.
    pooled: bool,
}

impl Forecast {
    /// As one of the oldest it waits for `older` bytes. As one of the smallest it has half of the
    /// path, behind `smaller` bytes.
    fn new(own: u64, older: u64, smaller: Option<u64>, rate: f64, pooled: bool) -> Self {
        let others = smaller.map_or(older, |smaller| older.min(2 * smaller + own));
        Self { ends: (others + own) as f64 / rate, waits: others as f64 / rate, pooled }
    }
}

impl Queued {
    fn patience(&self) -> Option<Duration> {
        Some(self.demand.deadline?.saturating_duration_since(self.since))
    }

    fn fits_alone(&self, rate: Option<f64>) -> bool {
        let bytes = rate.zip(self.patience()).map(|(rate, time)| rate * time.as_secs_f64());
        bytes.is_some_and(|bytes| self.size as f64 <= bytes)
    }

    fn window(&self) -> Duration {
        let part = self.patience().map_or(LONGEST_WINDOW, |it| it / WINDOWS_PER_PATIENCE);
        part.clamp(SHORTEST_WINDOW, LONGEST_WINDOW)
    }
}

impl Schedule {
    /// Returns the flows to fail, if a review is due. Call it when tiles have ended.
    ///
    /// `is_stuck` names the lanes that cannot start a tile because stalled peers hold the memory.
    pub fn review(
        &mut self,
        now: Instant,
        is_stuck: impl Fn(LaneId) -> bool,
    ) -> Vec<(Flow, Error)> {
        if now < self.next_review || self.flows.is_empty() {
            return Vec::new();
        }
        let interval = REVIEW_INTERVAL.max(REVIEW_INTERVAL_PER_FLOW * self.flows.len() as u32);
        self.next_review = now + interval;
        let mut lanes = self.survey(now, is_stuck);
        let pooled_rate = self.meter.rate();
        self.probe = self.probe.filter(|it| lanes.get(it).is_some_and(|lane| lane.rate.is_none()));
        if pooled_rate.is_none() && lanes.values().all(|lane| lane.rate.is_none()) {
            return Vec::new();
        }

        let (mut shed, mut admitted, mut kept) = (Vec::new(), Vec::new(), Kept::default());
        let (crowded, moving) = (lanes.len() > CROWD, lanes.keys().copied().collect::<Vec<_>>());
        let smaller = LazyCell::new(|| smaller_ahead(&self.flows, &moving));
        let mut by_age: Vec<_> = self.flows.iter().collect();
        by_age.sort_unstable_by_key(|(flow, _)| *flow);
        for (&flow, queued) in by_age {
            let Some(lane) = lanes.get_mut(&queued.lane) else { continue };
            let own = queued.demand.left;
            let since_crowding = self.crowded_out_at.map(|at| now - at);
            let expects_more = since_crowding.is_some_and(|it| Some(it) < queued.patience());
            let older = Ahead { lane: lane.kept, all: kept.ahead_of(own, lane, expects_more) };
            let shares = lane.rate.is_some() || lane.held_back || crowded;
            let forecast = |smaller: Option<Ahead>| {
                let by_lane =
                    |rate| Forecast::new(own, older.lane, smaller.map(|it| it.lane), rate, false);
                let by_all =
                    |rate| Forecast::new(own, older.all, smaller.map(|it| it.all), rate, true);
                match (lane.rate.map(by_lane), pooled_rate.filter(|_| shares).map(by_all)) {
                    // A lane's first flow speeds up as other lanes are shed. Those behind it must
                    // fit either way, since the bottleneck may be the lane's or the rank's.
                    (Some(a), Some(b)) if older.lane == 0 => {
                        Some(if a.ends <= b.ends { a } else { b })
                    }
                    (Some(a), Some(b)) => Some(if a.ends >= b.ends { a } else { b }),
                    (a, b) => a.or(b),
                }
            };
            let left = queued.demand.deadline.and_then(|it| it.checked_duration_since(now));
            let too_late = |forecast: &Forecast| {
                let Some((left, patience)) = left.zip(queued.patience()) else { return false };
                let shed_at = if forecast.pooled { self.meter.shed_at } else { lane.overloaded_at };
                let overloaded = shed_at.is_some_and(|at| now < at + patience / 2);
                let share = match (self.flows.len(), forecast.waits > 0.0) {
                    (1, _) => ALONE,
                    (_, false) => FIRST,
                    (_, true) => BEHIND,
                };
                let left = left.as_secs_f64();
                forecast.ends > share * left
                    || (overloaded && !queued.admitted && forecast.waits > WAIT_IN_OVERLOAD * left)
            };
            let plain = forecast(None);
            let late = plain.filter(too_late).and_then(|_| forecast(Some(smaller[&flow])));
            let unmeasured = lane.rate.is_none() && !lane.held_back && older.lane == 0;
            match late.filter(too_late).zip(left) {
                Some(_) if unmeasured && *self.probe.get_or_insert(queued.lane) == queued.lane => {
                    // It has a path of its own or will be shed, so it delays no other lane.
                    (lane.kept, kept.lanes) = (own, kept.lanes + 1);
                    continue;
                }
                Some((forecast, left)) => {
                    shed.push((flow, queued.lane, forecast, left));
                    continue;
                }
                None => admitted.extend((plain.is_some() && !queued.admitted).then_some(flow)),
            }
            kept.lanes += u64::from(lane.kept == 0);
            (lane.kept, kept.left, kept.sizes) =
                (lane.kept + own, kept.left + own, kept.sizes + queued.size);
        }

        if shed.iter().any(|(flow, ..)| self.flows[flow].fits_alone(pooled_rate)) {
            self.crowded_out_at = Some(now);
        }
        for flow in admitted {
            self.flows.entry(flow).and_modify(|queued| queued.admitted = true);
        }
        let fail = |(flow, lane, forecast, left): (Flow, LaneId, Forecast, Duration)| {
            // A flow that is too large by itself says nothing about the load.
            if forecast.waits > 0.0 {
                self.meter_of(lane, forecast.pooled).shed_at = Some(now);
            }
            let (ends, left) = (forecast.ends, left.as_secs_f64());
            let error = error!(
                Overloaded,
                "at the present load the transfer would take {ends:.2} s, and has {left:.2} s left"
            );
            (flow, error)
        };
        shed.into_iter().map(fail).collect()
    }

    fn meter_of(&mut self, lane: LaneId, pooled: bool) -> &mut Meter {
        let own = self.lanes.get_mut(&lane).filter(|_| !pooled);
        own.map_or(&mut self.meter, |lane| &mut lane.meter)
    }

    /// Brings the meters up to date, and lists the lanes that have flows and are not stalled.
    fn survey(
        &mut self,
        now: Instant,
        is_stuck: impl Fn(LaneId) -> bool,
    ) -> BTreeMap<LaneId, LaneLoad> {
        let mut longest_waiting: BTreeMap<LaneId, &Queued> = BTreeMap::new();
        for queued in self.flows.values() {
            let longest = longest_waiting.entry(queued.lane).or_insert(queued);
            if (queued.since, queued.window()) < (longest.since, longest.window()) {
                *longest = queued;
            }
        }
        let stretch = if self.chooser == Chooser::Peers { DEFERENCE } else { 1 };
        let mut lanes = BTreeMap::new();
        longest_waiting.retain(|&id, queued| {
            let Some(lane) = self.lanes.get_mut(&id) else { return false };
            let held_back = lane.in_flight.count == 0 && !lane.by_age.is_empty() && !is_stuck(id);
            let moves = now < lane.meter.last_tile() + queued.window() * STALLED_WINDOWS;
            if moves || held_back {
                lane.meter.roll(queued.window() * stretch, queued.since);
                let (rate, overloaded_at) = (lane.meter.rate(), lane.meter.shed_at);
                lanes.insert(id, LaneLoad { rate, overloaded_at, held_back, kept: 0 });
            }
            moves || held_back
        });
        if let Some(queued) = longest_waiting.values().min_by_key(|queued| queued.since) {
            self.meter.roll(queued.window() * stretch, queued.since);
        }
        lanes
    }
}

/// For each flow of these lanes, the bytes of the flows that are smaller.
fn smaller_ahead(flows: &HashMap<Flow, Queued>, lanes: &[LaneId]) -> HashMap<Flow, Ahead> {
    let moving = flows.iter().filter(|(_, it)| lanes.binary_search(&it.lane).is_ok());
    let mut by_size: Vec<_> = moving.map(|(&flow, it)| (it.demand.left, flow, it.lane)).collect();
    by_size.sort_unstable();
    let (mut all, mut by_lane) = (0, HashMap::<LaneId, u64>::default());
    let count = |(left, flow, lane)| {
        let lane = by_lane.entry(lane).or_default();
        let ahead = Ahead { lane: *lane, all };
        (*lane, all) = (*lane + left, all + left);
        (flow, ahead)
    };
    by_size.into_iter().map(count).collect()
}
