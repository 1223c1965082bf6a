//! Judges a run by how its transfers ended, and by how they would have with less shedding.

use super::run::{End, Fate, Run, WINDOW};
use super::workload::{Path, Transfer, Workload};
use super::{
    Broken, CTX_SHEDS_FIRST, NO_NEEDLESS_SHEDDING, OVERLOAD_COMPLETES, PATIENCE, SHEDS_EARLY,
    TURNS, require,
};

/// Steps that the tiles in flight may add to a bound.
const SLACK: u32 = 6;

/// The most tiles of a transfer that must pass a queue.
const SMALL: u32 = 4;

/// More busy lanes than this are taken to share a path, until each has a rate.
const CROWD: usize = 4;

/// By this step, every lane of the first burst has a rate or has stalled.
const MEASURED: u32 = 70;

impl End {
    fn took(&self) -> u32 {
        self.step - self.transfer.arrives
    }

    fn is_completed(&self) -> bool {
        self.fate == Fate::Completed
    }

    fn has_time_to_spare(&self) -> bool {
        self.is_completed() && self.took() <= PATIENCE * 4 / 5
    }

    fn is_hopeless(&self) -> bool {
        self.transfer.tiles >= PATIENCE * 5 / 2
    }

    fn shed_at(&self) -> Option<u32> {
        (self.fate == Fate::Shed).then_some(self.step)
    }
}

/// Whether five transfers or more are shed, and a fifth of all.
fn is_overload(ends: &[End]) -> bool {
    ends.iter().filter_map(End::shed_at).count() >= 5.max(ends.len() / 5)
}

fn is_lull(pair: &[End]) -> bool {
    pair[1].transfer.arrives >= pair[0].transfer.arrives + 2 * PATIENCE
}

pub fn judge(workload: &Workload, ends: &[End]) -> Result<(), Broken> {
    let by_gen = ends.iter().any(|end| end.fate == Fate::ShedByGen);
    require(!by_gen, CTX_SHEDS_FIRST, "gen sheds a transfer")?;
    if let Some(lull) = ends.windows(2).position(is_lull) {
        // What came before must not count against what comes after.
        let transfers = workload.transfers[lull + 1..].to_vec();
        return judge(&Workload { transfers, ..workload.clone() }, &ends[lull + 1..]);
    }
    sheds_only_at_need(workload, ends)?;
    if workload.lanes() == 1 {
        sheds_each_at_need(workload, ends)?;
    }
    let times_out = |end: &End| end.fate == Fate::TimedOut && !workload.stalls(end.transfer.lane);
    require(!ends.iter().any(times_out), SHEDS_EARLY, "a transfer waits for its deadline")?;
    if matches!(workload.path, Path::Separate(_)) || !workload.pause.is_empty() {
        return Ok(());
    }
    // A network that shares lanes out makes the first forecasts of an overload rough.
    let is_foreseeable = workload.rank_decides() || workload.span() > 2 * PATIENCE;
    sheds_early(ends, is_foreseeable)?;
    let is_held_up = |end: &End| !end.is_completed() || end.took() > PATIENCE / 4;
    let small_waits = ends.iter().any(|end| end.transfer.tiles <= SMALL && is_held_up(end));
    require(!small_waits, TURNS, "a small transfer does not pass the large ones")?;
    if workload.transfers.iter().all(|it| it.tiles == workload.transfers[0].tiles) {
        if is_foreseeable {
            completes_in_overload(workload, ends)?;
        }
        if workload.rank_decides() {
            queues_in_order(ends)?;
        }
    }
    Ok(())
}

/// Where all transfers on a path would have had time to spare with no shedding, none is shed.
/// A hopeless transfer is shed in both runs.
fn sheds_only_at_need(workload: &Workload, ends: &[End]) -> Result<(), Broken> {
    let stays_shed = |end: &End| end.shed_at().filter(|_| end.is_hopeless());
    let script: Vec<_> = ends.iter().map(stays_shed).collect();
    let mut unshed = Run::new(workload, Some(&script)).finish()?;
    unshed.retain(|end| end.fate != Fate::Shed);
    let is_separate = matches!(workload.path, Path::Separate(_));
    let is_needless = |Transfer { lane, arrives, .. }| {
        let mut on_path = unshed.iter().filter(|it| !is_separate || it.transfer.lane == lane);
        let is_unknown = is_separate && workload.lanes() > CROWD && arrives < MEASURED;
        let fits_alone = ends.len() == 1 && unshed.iter().all(End::is_completed);
        fits_alone || (!is_unknown && on_path.all(End::has_time_to_spare))
    };
    let mut shed = ends.iter().filter(|end| end.fate == Fate::Shed && !end.is_hopeless());
    let any = shed.any(|end| is_needless(end.transfer));
    require(!any, NO_NEEDLESS_SHEDDING, "a transfer is shed, though all would have had time")
}

/// On one lane, sparing any one transfer would have left it or another short of time. Those that
/// arrive after a shedding are held to a stricter rule, and are left out.
fn sheds_each_at_need(workload: &Workload, ends: &[End]) -> Result<(), Broken> {
    let script: Vec<_> = ends.iter().map(End::shed_at).collect();
    let Some(&first) = script.iter().flatten().min() else { return Ok(()) };
    let early = |&index: &usize| script[index].is_some() && ends[index].transfer.arrives < first;
    for index in (0..ends.len()).filter(early) {
        let so_far = |step: &Option<u32>| step.filter(|_| *step <= script[index]);
        let mut sparing: Vec<_> = script.iter().map(so_far).collect();
        sparing[index] = None;
        let spared = Run::new(workload, Some(&sparing)).finish()?;
        let all_fit = spared.iter().all(|it| it.fate == Fate::Shed || it.has_time_to_spare());
        require(!all_fit, NO_NEEDLESS_SHEDDING, "a transfer is shed that would have fitted in")?;
    }
    Ok(())
}

fn sheds_early(ends: &[End], is_foreseeable: bool) -> Result<(), Broken> {
    let lingers = ends.iter().any(|end| end.is_hopeless() && end.took() > PATIENCE / 3);
    require(!lingers, SHEDS_EARLY, "a hopeless transfer stays for a third of its time")?;
    let shed = ends.iter().filter(|end| end.fate == Fate::Shed);
    let (count, late) = (shed.clone().count(), shed.filter(|it| it.took() > PATIENCE / 4).count());
    require(
        !is_foreseeable || !is_overload(ends) || 2 * late <= count,
        SHEDS_EARLY,
        "most are shed late",
    )
}

/// For transfers of one size. The path should be full to the last end, and for a whole patience.
fn completes_in_overload(workload: &Workload, ends: &[End]) -> Result<(), Broken> {
    let completed = ends.iter().filter(|end| end.is_completed()).count();
    let began = workload.transfers[0].arrives;
    let steps = ends.iter().map(|end| end.step - began).fold(PATIENCE, u32::max);
    // A transfer on an idle lane of a network starts its first tiles before any review.
    let spent = if workload.rank_decides() { 0 } else { (ends.len() - completed) * WINDOW };
    let capacity = steps.saturating_sub(spent as u32);
    // The last place may be too short for a whole transfer.
    let enough = (completed as u32 + 1) * workload.transfers[0].tiles >= capacity * 9 / 10;
    require(!is_overload(ends) || enough, OVERLOAD_COMPLETES, "too little completes")
}

/// For transfers of one size, where the rank alone decides their order.
fn queues_in_order(ends: &[End]) -> Result<(), Broken> {
    let mut free_at = 0;
    for end in ends.iter().filter(|end| end.is_completed()) {
        let Transfer { tiles, arrives, .. } = end.transfer;
        free_at = arrives.max(free_at) + tiles;
        require(end.step <= free_at + SLACK, TURNS, "equal transfers do not end one by one")?;
        let is_recent = |shed_at| (shed_at..shed_at + PATIENCE / 2).contains(&arrives);
        let in_overload = ends.iter().filter_map(End::shed_at).any(is_recent);
        let waits_long = end.took() > tiles + PATIENCE * 2 / 5 + SLACK;
        require(!(in_overload && waits_long), OVERLOAD_COMPLETES, "a long queue admits more")?;
    }
    Ok(())
}
