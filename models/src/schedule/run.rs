//! One workload's run: the real schedule, a stand-in for the driver, and a path.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use kvferry::internals::proto::schedule::{Chooser, Demand, LaneId, Schedule, Turn};
use kvferry::internals::proto::{Attempt, Flow, Link};

use super::workload::{Path, Transfer, Workload};
use super::{Broken, EMPTIES, NO_IDLE_PATH, PATIENCE, TURNS, require};

const STEP: Duration = Duration::from_millis(10);

/// One tile uses up a turn's share.
const TILE_BYTES: u64 = 256 << 10;

/// The tiles that a lane may have in flight.
pub const WINDOW: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Completed,
    Shed,
    ShedByGen,
    TimedOut,
}

/// How a transfer ended.
#[derive(Clone, Copy, Debug)]
pub struct End {
    pub transfer: Transfer,
    pub fate: Fate,
    pub step: u32,
}

#[derive(Clone, Copy)]
struct Progress {
    unstarted: u32,
    unmoved: u32,
    end: Option<End>,
}

#[derive(Default)]
struct Lane {
    /// The transfer of each tile in flight.
    tiles: VecDeque<usize>,
    /// When its oldest and smallest flows differed, how many more tiles went to the smallest.
    lead: i32,
}

pub struct Run<'a> {
    workload: &'a Workload,
    script: Option<&'a [Option<u32>]>,
    ctx: Schedule,
    /// Gen's schedule of the same flows, where one rank receives them all.
    decode: Option<Schedule>,
    progress: Vec<Progress>,
    lanes: BTreeMap<LaneId, Lane>,
    /// On a shared path, the lane that moved last.
    moved: LaneId,
    epoch: Instant,
    step: u32,
}

impl<'a> Run<'a> {
    /// A script takes the place of reviews. It has the step at which each transfer is shed, if any.
    pub fn new(workload: &'a Workload, script: Option<&'a [Option<u32>]>) -> Self {
        let epoch = Instant::now();
        let begin = |it: &Transfer| Progress { unstarted: it.tiles, unmoved: it.tiles, end: None };
        Self {
            workload,
            script,
            ctx: Schedule::new(Chooser::ThisRank, epoch),
            decode: workload.gen_sheds.then(|| Schedule::new(Chooser::Peers, epoch)),
            progress: workload.transfers.iter().map(begin).collect(),
            lanes: workload.transfers.iter().map(|it| (it.lane, Lane::default())).collect(),
            moved: 0,
            epoch,
            step: 0,
        }
    }

    pub fn finish(mut self) -> Result<Vec<End>, Broken> {
        loop {
            if let Some(ends) = self.progress.iter().map(|it| it.end).collect() {
                return self.close().map(|()| ends);
            }
            for (index, transfer) in self.workload.transfers.iter().enumerate() {
                if self.step == transfer.arrives {
                    self.set_demand(index);
                } else if self.step == transfer.arrives + PATIENCE {
                    self.end(index, Fate::TimedOut);
                }
            }
            self.serve()?;
            self.step += 1;
            self.carry()?;
            match self.script {
                Some(script) => self.follow(script),
                None => self.review(),
            }
        }
    }

    fn close(mut self) -> Result<(), Broken> {
        let lanes = std::mem::take(&mut self.lanes);
        self.schedules().try_for_each(|schedule| {
            lanes.keys().for_each(|&lane| schedule.forget(lane));
            require(schedule.rows() == 0, EMPTIES, "a flow or a lane is never removed")
        })
    }

    fn now(&self) -> Instant {
        self.epoch + STEP * self.step
    }

    fn schedules(&mut self) -> impl Iterator<Item = &mut Schedule> {
        [&mut self.ctx].into_iter().chain(&mut self.decode)
    }

    fn set_demand(&mut self, index: usize) {
        let Transfer { lane, arrives, .. } = self.workload.transfers[index];
        let Progress { unstarted, unmoved, end } = self.progress[index];
        let demand = end.is_none().then(|| Demand {
            left: u64::from(unmoved) * TILE_BYTES,
            ready: unstarted > 0,
            deadline: Some(self.epoch + STEP * (arrives + PATIENCE)),
        });
        let flow = Flow::of_receive(Attempt(index as u64), Link { id: lane, streamed: true });
        let now = self.now();
        self.ctx.set(flow, lane, demand, now);
        // Gen has a tile to start only once its chunk has come.
        let demand = demand.map(|it| Demand { ready: false, ..it });
        self.decode.iter_mut().for_each(|it| it.set(flow, lane, demand, now));
    }

    fn end(&mut self, index: usize, fate: Fate) {
        let end = End { transfer: self.workload.transfers[index], fate, step: self.step };
        self.progress[index].end.get_or_insert(end);
        self.set_demand(index);
    }

    /// The transfers on a lane that have a tile to start, oldest first.
    fn ready(&self, lane: LaneId) -> impl Iterator<Item = usize> + Clone {
        (0..self.progress.len()).filter(move |&index| {
            let (transfer, progress) = (self.workload.transfers[index], self.progress[index]);
            let is_open = transfer.arrives <= self.step && progress.end.is_none();
            transfer.lane == lane && is_open && progress.unstarted > 0
        })
    }

    fn has_room(&self, lane: LaneId) -> bool {
        self.lanes[&lane].tiles.len() < WINDOW
    }

    fn serve(&mut self) -> Result<(), Broken> {
        if self.workload.path != Path::Rank {
            while self.turn()? {}
        } else if self.lanes.values().all(|lane| lane.tiles.is_empty()) {
            self.turn()?;
        }
        Ok(())
    }

    /// Returns whether a tile started.
    fn turn(&mut self) -> Result<bool, Broken> {
        let (mut turn, mut could_start, mut started) = (Turn::default(), false, false);
        for &lane in self.lanes.keys().filter(|&&lane| self.has_room(lane)) {
            let is_ready = self.ready(lane).next().is_some();
            let entered = self.ctx.enter(&mut turn, lane);
            require(
                entered == is_ready,
                NO_IDLE_PATH,
                "a lane is wrongly said to be ready, or not",
            )?;
            could_start |= is_ready;
        }
        let mut refused = Vec::new();
        while let Some(Flow { attempt, link, .. }) = self.ctx.pick(&mut turn) {
            require(!refused.contains(&link.id), NO_IDLE_PATH, "a full lane is picked again")?;
            if self.has_room(link.id) {
                self.start_tile(attempt.0 as usize, link.id)?;
                self.ctx.started(&mut turn, TILE_BYTES);
                started = true;
            } else {
                refused.push(link.id);
                self.ctx.refused(&mut turn);
            }
        }
        require(started == could_start, NO_IDLE_PATH, "a turn starts nothing, though it could")?;
        Ok(started)
    }

    fn start_tile(&mut self, index: usize, id: LaneId) -> Result<(), Broken> {
        let oldest = self.ready(id).next() == Some(index);
        let smallest = self.ready(id).min_by_key(|&it| self.progress[it].unmoved) == Some(index);
        require(oldest || smallest, TURNS, "a tile is of neither the oldest nor the smallest")?;
        let is_only_lane = self.lanes.len() == 1;
        let lane = self.lanes.entry(id).or_default();
        lane.lead += i32::from(smallest) - i32::from(oldest);
        require(!is_only_lane || lane.lead.abs() <= 1, TURNS, "one of them gets two turns")?;
        lane.tiles.push_back(index);
        self.progress[index].unstarted -= 1;
        self.ctx.tile_began(id, TILE_BYTES);
        self.set_demand(index);
        Ok(())
    }

    /// Ends the tiles that the path moves in one step.
    fn carry(&mut self) -> Result<(), Broken> {
        if self.workload.pause.contains(&self.step) {
            return Ok(());
        }
        let busy = self.lanes.iter().filter(|(_, lane)| !lane.tiles.is_empty()).map(|it| *it.0);
        let moving: Vec<_> = match self.workload.path {
            Path::Shared | Path::Rank => {
                busy.min_by_key(|&lane| (lane <= self.moved, lane)).into_iter().collect()
            }
            Path::Separate(periods) => {
                busy.filter(|&lane| self.step.is_multiple_of(periods[lane as usize])).collect()
            }
        };
        moving.into_iter().try_for_each(|lane| self.end_tile(lane))
    }

    fn end_tile(&mut self, lane: LaneId) -> Result<(), Broken> {
        let tiles = &mut self.lanes.entry(lane).or_default().tiles;
        let (count, now) = (tiles.len(), self.epoch + STEP * self.step);
        let index = tiles.pop_front().expect("the lane is busy");
        let counted = self.ctx.in_flight(lane);
        let agrees = (counted.count, counted.bytes) == (count, count as u64 * TILE_BYTES);
        require(agrees, NO_IDLE_PATH, "a lane's tiles in flight are miscounted")?;
        self.decode.iter_mut().for_each(|it| it.tile_began(lane, TILE_BYTES));
        let is_open = self.progress[index].end.is_none();
        self.schedules().for_each(|it| it.tile_ended(lane, TILE_BYTES, is_open, now));
        self.moved = lane;
        self.progress[index].unmoved -= 1;
        match self.progress[index].unmoved {
            0 => self.end(index, Fate::Completed),
            _ => self.set_demand(index),
        }
        Ok(())
    }

    fn follow(&mut self, script: &[Option<u32>]) {
        for (index, &step) in script.iter().enumerate() {
            if step == Some(self.step) {
                self.end(index, Fate::Shed);
            }
        }
    }

    fn review(&mut self) {
        let now = self.now();
        let shed: Vec<_> = self.schedules().map(|it| it.review(now, |_| false)).collect();
        for (flows, fate) in shed.into_iter().zip([Fate::Shed, Fate::ShedByGen]) {
            flows.into_iter().for_each(|(flow, _)| self.end(flow.attempt.0 as usize, fate));
        }
    }
}
