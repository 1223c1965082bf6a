//! Carries out the schedules' choices: which tiles start, and which flows are shed.

use std::time::Instant;

use super::channel::COPIER_LANE;
use super::{Channel, Mover};
use crate::proto::Side;
use crate::proto::schedule::{Chooser, Schedule, Turn};

/// The most tiles that a schedule starts in one turn.
const TILES_PER_TURN: usize = 1024;

/// A schedule for each side's streamed links, and one for each side's mapped links.
pub struct Schedules {
    all: [Schedule; 4],
    /// Empty between turns.
    turns: [Turn; 4],
}

const CTX_STREAMED: usize = 0;
const GEN_STREAMED: usize = 1;
const CTX_MAPPED: usize = 2;
const GEN_MAPPED: usize = 3;

fn place(channel: &Channel) -> usize {
    match (channel.side(), channel.link().streamed) {
        (Side::Ctx, true) => CTX_STREAMED,
        (Side::Gen, true) => GEN_STREAMED,
        (Side::Ctx, false) => CTX_MAPPED,
        (Side::Gen, false) => GEN_MAPPED,
    }
}

impl Schedules {
    pub fn new(now: Instant) -> Self {
        let chooser =
            |place| if place == GEN_STREAMED { Chooser::Peers } else { Chooser::ThisRank };
        let all = std::array::from_fn(|place| Schedule::new(chooser(place), now));
        Self { all, turns: Default::default() }
    }

    pub fn of(&mut self, channel: &Channel) -> &mut Schedule {
        &mut self.all[place(channel)]
    }
}

impl Mover {
    /// Starts tiles wherever there is room. Returns whether any started.
    pub(super) fn serve(&mut self) -> bool {
        let mut turns = std::mem::take(&mut self.shared.schedules.turns);
        // A lane that takes part stays active, in case the turn leaves it waiting.
        self.for_each_active(|channel, shared| {
            if !(channel.link().streamed && channel.has_flows() && channel.has_room(shared)) {
                return false;
            }
            if channel.lacks_staging(shared) {
                shared.starved.insert(channel.link().id);
                return false;
            }
            shared.schedules.of(channel).enter(&mut turns[place(channel)], channel.lane())
        });
        for place in [CTX_MAPPED, GEN_MAPPED] {
            self.shared.schedules.all[place].enter(&mut turns[place], COPIER_LANE);
        }
        let mut busy = false;
        for (place, turn) in turns.iter_mut().enumerate() {
            busy |= self.take_turn(place, turn);
            turn.clear();
        }
        self.shared.schedules.turns = turns;
        busy
    }

    fn take_turn(&mut self, place: usize, turn: &mut Turn) -> bool {
        let mut started = 0;
        while started < TILES_PER_TURN
            && let Some(flow) = self.shared.schedules.all[place].pick(turn)
        {
            let link = flow.link.id;
            let bytes = self.channels.get_mut(&link).and_then(|channel| {
                let bytes = channel.start_tile(flow, &mut self.shared);
                self.pings.extend(channel.stager.take_ping().then_some(link));
                self.shared.starved.extend(channel.stager.is_starved().then_some(link));
                bytes
            });
            let schedule = &mut self.shared.schedules.all[place];
            match bytes {
                Some(bytes) => {
                    schedule.started(turn, bytes);
                    self.active.wake(link);
                    started += 1;
                }
                None => schedule.refused(turn),
            }
        }
        started > 0
    }

    /// Fails the flows that cannot end in time. Returns whether there were any.
    pub(super) fn shed(&mut self) -> bool {
        let (now, schedules) = (self.shared.now, self.shared.schedules.all.iter_mut());
        let is_stuck = |lane| self.channels.get(&lane).is_some_and(|it| it.is_stuck(now));
        let late: Vec<_> = schedules.flat_map(|schedule| schedule.review(now, is_stuck)).collect();
        for (flow, error) in &late {
            self.with(flow.link.id, |channel| channel.fail(*flow, error));
        }
        !late.is_empty()
    }
}
