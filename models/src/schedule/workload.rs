//! The workloads of a schedule model. Times are in steps, and a path moves a tile in one.

use std::collections::BTreeSet;
use std::ops::Range;

use kvferry::internals::proto::schedule::LaneId;

use super::ScheduleScenario;

/// The steps that a tile takes on a network that moves nothing.
pub const STALLED: u32 = u32::MAX;

/// What limits the lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// One network, which gives the busy lanes equal shares.
    Shared,
    /// The rank itself. It takes a turn only when the last turn's tiles have ended.
    Rank,
    /// Each lane has a network of its own, which takes so many steps for a tile.
    Separate(&'static [u32]),
}

#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub lane: LaneId,
    pub tiles: u32,
    pub arrives: u32,
}

#[derive(Clone, Debug)]
pub struct Workload {
    pub path: Path,
    /// In order of arrival.
    pub transfers: Vec<Transfer>,
    /// The steps in which nothing moves.
    pub pause: Range<u32>,
    pub gen_sheds: bool,
}

impl Workload {
    pub fn lanes(&self) -> usize {
        self.transfers.iter().map(|it| it.lane).collect::<BTreeSet<_>>().len()
    }

    /// The steps from the first arrival to the last.
    pub fn span(&self) -> u32 {
        self.transfers[self.transfers.len() - 1].arrives - self.transfers[0].arrives
    }

    /// Whether the rank alone decides the order of the transfers, and no network shares lanes out.
    pub fn rank_decides(&self) -> bool {
        self.lanes() == 1 || self.path == Path::Rank
    }

    pub fn stalls(&self, lane: LaneId) -> bool {
        matches!(self.path, Path::Separate(periods) if periods[lane as usize] == STALLED)
    }
}

/// The choices for some equal transfers, which take these lanes in rotation.
#[derive(Clone, Copy, Debug)]
pub struct Burst {
    pub lanes: &'static [LaneId],
    pub counts: &'static [u32],
    pub tiles: &'static [u32],
    /// The steps before each, counted from the transfer before it.
    pub gaps: &'static [u32],
}

impl Burst {
    /// Every way to go on from `earlier`.
    fn follow(self, earlier: &Workload) -> Vec<Workload> {
        let last = earlier.transfers.last().map_or(0, |it| it.arrives);
        let mut all = Vec::new();
        for &count in self.counts {
            for &tiles in self.tiles {
                for &gap in self.gaps {
                    let places = (1..=count).zip(self.lanes.iter().cycle());
                    let mut workload = earlier.clone();
                    workload.transfers.extend(places.map(|(nth, &lane)| Transfer {
                        lane,
                        tiles,
                        arrives: last + nth * gap,
                    }));
                    all.push(workload);
                }
            }
        }
        all
    }
}

impl ScheduleScenario {
    /// Every combination of its bursts' choices and its pauses.
    pub(super) fn workloads(&self) -> Vec<Workload> {
        let Self { path, gen_sheds, .. } = *self;
        let empty = |pause: &Range<u32>| Workload {
            path,
            transfers: Vec::new(),
            pause: pause.clone(),
            gen_sheds,
        };
        let begun = self.pauses.iter().map(empty).collect();
        self.bursts.iter().fold(begun, |all: Vec<_>, burst| {
            all.iter().flat_map(|earlier| burst.follow(earlier)).collect()
        })
    }
}
