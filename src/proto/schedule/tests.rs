//! The schedule over a simulated network, in simulated time.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::{Chooser, Demand, LaneId, Schedule, Turn};
use crate::Cause;
use crate::proto::{Attempt, Flow, Link};

const MIB: u64 = 1 << 20;
const TILE: u64 = 256 << 10;
const WINDOW: usize = 8;
const STEP: Duration = Duration::from_millis(1);
/// Bytes a step, which is 50 MiB in about a second.
const CAPACITY: u64 = 50 << 10;
const PATIENCE: u32 = 2000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    Completed,
    Shed,
    TimedOut,
}

/// Times are in steps.
#[derive(Clone, Copy, Debug)]
struct SimRequest {
    lane: LaneId,
    bytes: u64,
    arrives: u32,
    fate: Option<(Fate, u32)>,
    unstarted: u64,
    unmoved: u64,
}

fn request(lane: LaneId, bytes: u64, arrives: u32) -> SimRequest {
    SimRequest { lane, bytes, arrives, fate: None, unstarted: bytes, unmoved: bytes }
}

fn flow(index: usize, lane: LaneId) -> Flow {
    Flow::of_receive(Attempt(index as u64), Link { id: lane, streamed: true })
}

/// The bytes that a lane moves in a step, given the step and how many lanes are busy.
type Network = fn(LaneId, u32, u64) -> u64;

const SHARED: Network = |_, _, busy| CAPACITY / busy;

struct Simulation {
    schedule: Schedule,
    /// Gen's schedule for the same flows, and gen's number for each request.
    receiver: Option<(Schedule, Vec<usize>)>,
    requests: Vec<SimRequest>,
    /// Each lane's tiles: the request, the tile's bytes, and how many of them have moved.
    wires: BTreeMap<LaneId, VecDeque<(usize, u64, u64)>>,
    epoch: Instant,
    step: u32,
}

impl Simulation {
    fn now(&self) -> Instant {
        self.epoch + STEP * self.step
    }

    fn update(&mut self, index: usize) {
        let SimRequest { lane, arrives, fate, unstarted, unmoved: left, .. } = self.requests[index];
        let deadline = Some(self.epoch + STEP * (arrives + PATIENCE));
        let ready = unstarted > 0;
        let demand = (fate.is_none() && left > 0).then_some(Demand { left, ready, deadline });
        let now = self.now();
        self.schedule.set(flow(index, lane), lane, demand, now);
        if let Some((schedule, numbers)) = &mut self.receiver {
            let demand = demand.map(|it| Demand { ready: false, ..it });
            schedule.set(flow(numbers[index], lane), lane, demand, now);
        }
    }

    /// The requests that either end sheds now.
    fn review(&mut self) -> Vec<usize> {
        let now = self.now();
        let shed_by = |schedule: &mut Schedule| {
            schedule.review(now, |_| false).into_iter().map(|(flow, error)| {
                assert_eq!(error.cause(), Cause::Overloaded);
                flow.attempt.0 as usize
            })
        };
        let mut shed: Vec<_> = shed_by(&mut self.schedule).collect();
        if let Some((schedule, numbers)) = &mut self.receiver {
            shed.extend(shed_by(schedule).flat_map(|own| numbers.iter().position(|&it| it == own)));
        }
        shed
    }

    fn end(&mut self, index: usize, fate: Fate) {
        self.requests[index].fate.get_or_insert((fate, self.step));
        self.update(index);
    }

    /// Returns whether a tile started.
    fn turn(&mut self) -> bool {
        let (mut turn, mut any) = (Turn::default(), false);
        for (&lane, _) in self.wires.iter().filter(|(_, wire)| wire.len() < WINDOW) {
            self.schedule.enter(&mut turn, lane);
        }
        while let Some(Flow { attempt, link, .. }) = self.schedule.pick(&mut turn) {
            let (index, wire) = (attempt.0 as usize, self.wires.entry(link.id).or_default());
            if wire.len() == WINDOW {
                self.schedule.refused(&mut turn);
                continue;
            }
            let bytes = self.requests[index].unstarted.min(TILE);
            wire.push_back((index, bytes, 0));
            self.requests[index].unstarted -= bytes;
            self.schedule.tile_began(link.id, bytes);
            self.update(index);
            self.schedule.started(&mut turn, bytes);
            any = true;
        }
        any
    }

    fn carry(&mut self, network: Network) {
        let busy = self.wires.values().filter(|wire| !wire.is_empty()).count().max(1) as u64;
        let (now, mut moved_by) = (self.now(), Vec::new());
        for (&lane, wire) in &mut self.wires {
            let mut room = network(lane, self.step, busy);
            while let Some((index, bytes, moved)) = wire.front_mut() {
                let request = &mut self.requests[*index];
                let live = request.fate.is_none();
                let more = if live { room.min(*bytes - *moved) } else { 0 };
                (room, *moved) = (room - more, *moved + more);
                if live && *moved < *bytes {
                    break;
                }
                request.unmoved -= *bytes;
                moved_by.push(*index);
                self.schedule.tile_ended(lane, *bytes, live, now);
                if let Some((schedule, _)) = &mut self.receiver {
                    schedule.tile_began(lane, *bytes);
                    schedule.tile_ended(lane, *bytes, live, now);
                }
                wire.pop_front();
            }
        }
        for index in moved_by {
            match self.requests[index].unmoved {
                0 => self.end(index, Fate::Completed),
                _ => self.update(index),
            }
        }
    }
}

/// Runs requests, which are in order of arrival, to their ends.
fn simulate(requests: Vec<SimRequest>, network: Network) -> Vec<SimRequest> {
    simulate_with_gen(requests, network, None)
}

/// Given its `numbers` for the requests, one gen rank receives them all and sheds too.
fn simulate_with_gen(
    requests: Vec<SimRequest>,
    network: Network,
    numbers: Option<Vec<usize>>,
) -> Vec<SimRequest> {
    let (epoch, wires) = (Instant::now(), requests.iter().map(|it| (it.lane, [].into())).collect());
    let schedule = Schedule::new(Chooser::ThisRank, epoch);
    let receiver = numbers.map(|numbers| (Schedule::new(Chooser::Peers, epoch), numbers));
    let mut world = Simulation { schedule, receiver, requests, wires, epoch, step: 0 };
    let (mut arrived, mut expired) = (0, 0);
    while expired < world.requests.len() {
        while world.requests.get(arrived).is_some_and(|it| it.arrives <= world.step) {
            world.update(arrived);
            arrived += 1;
        }
        while world.turn() {}
        for index in world.review() {
            world.end(index, Fate::Shed);
        }
        world.step += 1;
        world.carry(network);
        while world.requests.get(expired).is_some_and(|it| it.arrives + PATIENCE <= world.step) {
            world.end(expired, Fate::TimedOut);
            expired += 1;
        }
    }
    world.requests
}

const RUN: u32 = 24_000;

/// Random arrivals at `load` times the capacity.
fn arrivals(load: f64, lanes: u64, sizes: &[u64]) -> Vec<SimRequest> {
    let mut random = fastrand::Rng::with_seed(7);
    let gap = sizes.iter().sum::<u64>() as f64 / sizes.len() as f64 / CAPACITY as f64 / load;
    let mut at = 0.0;
    let next = || {
        at -= gap * (1.0 - random.f64()).ln();
        request(random.u64(..lanes), sizes[random.usize(..sizes.len())], at as u32)
    };
    std::iter::repeat_with(next).take_while(|it| it.arrives < RUN).collect()
}

/// The bytes that completed in the second half of a run, as a share of the capacity.
fn goodput(requests: &[SimRequest]) -> f64 {
    let counts = |it: &&SimRequest| matches!(it.fate, Some((Fate::Completed, at)) if (RUN / 2..RUN).contains(&at));
    let bytes = requests.iter().filter(counts).map(|it| it.bytes).sum::<u64>();
    bytes as f64 / (CAPACITY * u64::from(RUN / 2)) as f64
}

fn latencies(requests: &[SimRequest], fate: Fate) -> Vec<u32> {
    let ended = |it: &SimRequest| it.fate.filter(|end| end.0 == fate).map(|end| end.1 - it.arrives);
    requests.iter().filter_map(ended).collect()
}

fn mean(values: &[u32]) -> f64 {
    f64::from(values.iter().sum::<u32>()) / values.len() as f64
}

#[test]
fn past_capacity_nine_tenths_of_it_complete_and_the_rest_fail_early() {
    for lanes in [1, 2, 8, 64] {
        for load in [1.3, 2.0, 5.0] {
            let ended = simulate(arrivals(load, lanes, &[4 * MIB]), SHARED);
            let (goodput, shed) = (goodput(&ended), mean(&latencies(&ended, Fate::Shed)));
            println!("{lanes} lanes, load {load}: goodput {goodput:.2}, shed after {shed:.0} ms");
            assert!(goodput >= 0.9 && shed < f64::from(PATIENCE) / 4.0);
        }
    }
}

#[test]
fn past_capacity_large_requests_still_get_their_share() {
    for load in [1.3, 2.0, 5.0] {
        let sizes = [MIB / 4, MIB / 4, MIB, MIB, 2 * MIB, 4 * MIB, 12 * MIB];
        let ended = simulate(arrivals(load, 1, &sizes), SHARED);
        let large: Vec<_> = ended.iter().copied().filter(|it| it.bytes == 12 * MIB).collect();
        println!("load {load}: goodput {:.2}, large {:.2}", goodput(&ended), goodput(&large));
        assert!(goodput(&ended) >= 0.9 && goodput(&large) >= 0.15);
    }
}

#[test]
fn below_capacity_nothing_is_shed() {
    for lanes in [1, 8] {
        let ended = simulate(arrivals(0.7, lanes, &[MIB / 16, MIB, 4 * MIB]), SHARED);
        assert_eq!(latencies(&ended, Fate::Completed).len(), ended.len());
    }
}

#[test]
fn a_burst_that_fits_ends_one_by_one() {
    let ended = simulate(vec![request(0, 5 * MIB / 4, 0); 64], SHARED);
    let latencies = latencies(&ended, Fate::Completed);
    assert!(latencies.len() == 64 && latencies.is_sorted());
    assert!(mean(&latencies) <= 0.52 * f64::from(latencies[63]));
}

#[test]
fn large_requests_that_fit_together_all_complete() {
    let one_lane = vec![request(0, 40 * MIB, 0); 2];
    let three_lanes =
        vec![request(0, 18 * MIB, 0), request(1, 18 * MIB, 0), request(2, 40 * MIB, 200)];
    for requests in [one_lane, three_lanes] {
        let ended = simulate(requests, SHARED);
        assert_eq!(latencies(&ended, Fate::Completed).len(), ended.len());
    }
}

#[test]
fn of_a_burst_that_does_not_fit_the_oldest_complete() {
    let ended = simulate(vec![request(0, 4 * MIB, 0); 64], SHARED);
    let completed = latencies(&ended[..24], Fate::Completed).len();
    assert!(completed >= 21 && latencies(&ended, Fate::Shed).len() == 64 - completed);
}

#[test]
fn ends_that_number_a_burst_differently_do_not_shed_all_of_it() {
    for step in [1, 27, 63] {
        let numbers = (0..64).map(|index| index * step % 64).collect();
        let ended = simulate_with_gen(vec![request(0, 4 * MIB, 0); 64], SHARED, Some(numbers));
        let completed = latencies(&ended, Fate::Completed).len();
        println!("numbered in steps of {step}: {completed} completed");
        assert!(completed >= 21);
    }
}

#[test]
fn a_small_request_waits_for_one_window_behind_any_number_of_large_ones() {
    let mut requests = vec![request(0, 8 * MIB, 0); 8];
    requests.push(request(0, TILE, 100));
    let window = (WINDOW as u64 + 2) * TILE / CAPACITY;
    assert!(u64::from(latencies(&simulate(requests, SHARED)[8..], Fate::Completed)[0]) <= window);
}

#[test]
fn small_requests_leave_a_large_one_half_of_the_path() {
    let small = (1..PATIENCE).map(|at| request(0, TILE, at));
    let ended = simulate([request(0, 32 * MIB, 0)].into_iter().chain(small).collect(), SHARED);
    let alone = 32 * MIB / CAPACITY;
    assert!(u64::from(latencies(&ended[..1], Fate::Completed)[0]) <= 2 * alone + 10);
}

#[test]
fn a_pause_is_not_taken_for_overload() {
    let paused: Network = |_, step, _| if (100..1100).contains(&step) { 0 } else { CAPACITY };
    let ended = simulate(vec![request(0, 4 * MIB, 0); 10], paused);
    assert_eq!(latencies(&ended, Fate::Completed).len(), 10);
}

#[test]
fn a_request_that_is_alone_is_shed_only_if_it_is_hopeless() {
    let fate = |bytes| simulate(vec![request(0, bytes, 0)], SHARED)[0].fate.map(|end| end.0);
    assert_eq!(fate(96 * MIB), Some(Fate::Completed));
    assert_eq!(fate(400 * MIB), Some(Fate::Shed));
}

#[test]
fn slow_and_stalled_lanes_cost_a_fast_one_nothing() {
    let network: Network =
        |lane, _, _| [0, CAPACITY / 10][lane as usize % 2] + u64::from(lane == 99) * CAPACITY;
    let mut requests = arrivals(2.0, 16, &[MIB]);
    requests.extend((1..20).map(|second| request(99, 16 * MIB, second * 1000)));
    requests.sort_by_key(|it| it.arrives);
    let fast: Vec<_> = simulate(requests, network).into_iter().filter(|it| it.lane == 99).collect();
    assert_eq!(latencies(&fast, Fate::Completed).len(), 19);
}

#[test]
fn a_turn_that_has_done_its_share_keeps_younger_lanes_waiting() {
    let now = Instant::now();
    let mut schedule = Schedule::new(Chooser::ThisRank, now);
    let mut turn = Turn::default();
    // Request 1 has flows on two links.
    for (index, lane) in [(1, 7), (1, 8), (2, 9)] {
        let demand = Demand { left: MIB, ready: true, deadline: None };
        schedule.set(flow(index, lane), lane, Some(demand), now);
        schedule.enter(&mut turn, lane);
    }
    let mut served = Vec::new();
    while let Some(flow) = schedule.pick(&mut turn) {
        if served.contains(&flow.link.id) {
            schedule.refused(&mut turn);
        } else {
            served.push(flow.link.id);
            schedule.started(&mut turn, TILE);
        }
    }
    assert_eq!(served, [7, 8]);
}
