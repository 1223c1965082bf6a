//! The parent's end: starts ranks, waits for their replies, and notices when one fails.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow, ensure};
use kvferry::Side;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Assignment, Blame, Event, HEARTBEAT};
use crate::children::Children;
use crate::exit::{BadInput, note};
use crate::job::{Job, RankId};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

/// How long a rank's complaint waits for word of a death or failure that would explain it.
const CAUSE_WAIT: Duration = Duration::from_millis(100);

/// How long a dismissed rank has before it is killed.
const EXIT_WAIT: Duration = Duration::from_secs(5);

/// Rank processes. Dropping it kills them.
pub struct Ranks {
    children: Children<Event>,
    job: Job,
    rank_ids: Vec<RankId>,
    /// For each rank. One with nothing to wait for can be a step ahead.
    replies: Vec<VecDeque<serde_json::Value>>,
    /// For each rank, how long this process has listened without hearing from it.
    silences: Vec<Duration>,
    started: Instant,
    last_note: Instant,
}

impl Ranks {
    /// Starts `subcommand` for each assignment, and sends it `task` too.
    pub fn start(
        subcommand: &str,
        assignments: &[Assignment],
        task: &impl Serialize,
    ) -> Result<Self> {
        let mut children = Children::new();
        for assignment in assignments {
            let index = children.spawn(&[subcommand])?;
            tracing::info!("{} is process {}", assignment.rank_id, children.pid(index));
            children.tell(index, &(assignment, task))?;
        }
        Ok(Self {
            children,
            job: assignments[0].job.clone(),
            rank_ids: assignments.iter().map(|it| it.rank_id).collect(),
            replies: vec![VecDeque::new(); assignments.len()],
            silences: vec![Duration::ZERO; assignments.len()],
            started: Instant::now(),
            last_note: Instant::now(),
        })
    }

    /// The other half of [`Rank::join`](super::Rank::join). Returns each rank's team's address.
    pub fn form_teams(&mut self) -> Result<Vec<(RankId, String)>> {
        let meetings: Vec<(RankId, Option<String>)> = self.gather(None, "filling pools")?;
        let team = |rank_id: RankId| (rank_id.side, self.job.group(rank_id));
        self.tell(None, |rank_id| {
            let mates = meetings.iter().filter(|(mate, _)| team(*mate) == team(rank_id));
            mates.filter_map(|(_, meeting)| meeting.as_ref()).next()
        });
        self.gather(None, "forming teams")
    }

    pub fn runs(&self, side: Side) -> bool {
        !self.on(Some(side)).is_empty()
    }

    /// Gives an order to each rank of one side, or of both.
    pub fn tell<M: Serialize>(&self, side: Option<Side>, order: impl Fn(RankId) -> M) {
        for index in self.on(side) {
            // A rank that cannot be told is dead or stopped, which the next gather reports.
            let _ = self.children.tell(index, &order(self.rank_ids[index]));
        }
    }

    /// Waits for a reply from each rank of one side, or of both, for as long as all are alive.
    pub fn gather<R: DeserializeOwned>(
        &mut self,
        side: Option<Side>,
        step: &str,
    ) -> Result<Vec<(RankId, R)>> {
        let asked = self.on(side);
        loop {
            let done = asked.iter().filter(|&&index| !self.replies[index].is_empty()).count();
            if done == asked.len() {
                break;
            }
            self.listen()?;
            if self.last_note.elapsed() >= PROGRESS_INTERVAL {
                let (seconds, ranks) = (self.started.elapsed().as_secs(), asked.len());
                note(&format!("[{seconds:3} s] {step}: {done} of {ranks} ranks are done"));
                self.last_note = Instant::now();
            }
        }
        let take = |index: usize| {
            let reply = self.replies[index].pop_front().unwrap_or_default();
            Ok((self.rank_ids[index], serde_json::from_value(reply)?))
        };
        asked.into_iter().map(take).collect()
    }

    /// Lets ranks that have done their work exit by themselves, as profilers and sanitizers need.
    pub fn dismiss(self) {
        self.tell(None, |_| ());
        let until = Instant::now() + EXIT_WAIT;
        let events =
            std::iter::from_fn(|| self.children.next(until).filter(|_| Instant::now() < until));
        events.filter(|(_, event)| event.is_none()).take(self.rank_ids.len()).for_each(drop);
    }

    fn on(&self, side: Option<Side>) -> Vec<usize> {
        let chosen = |&index: &usize| side.is_none_or(|side| self.rank_ids[index].side == side);
        (0..self.rank_ids.len()).filter(chosen).collect()
    }

    /// Takes one event, if one comes soon.
    fn listen(&mut self) -> Result<()> {
        let since = Instant::now();
        let heard = self.children.next(since + HEARTBEAT);
        // Time for which the whole command was suspended is no rank's silence.
        let listened = since.elapsed().min(HEARTBEAT);
        self.silences.iter_mut().for_each(|silence| *silence += listened);
        if let Some((index, event)) = heard {
            self.silences[index] = Duration::ZERO;
            match event {
                Some(Event::Alive) => {}
                Some(Event::Reply(reply)) => self.replies[index].push_back(reply),
                Some(Event::Failed { blame, why }) => {
                    return Err(self.root_cause((index, blame, why)));
                }
                None => return Err(self.death(index)),
            }
        }
        let limit = self.job.timeout.clamp(8 * HEARTBEAT, 40 * HEARTBEAT);
        for (rank_id, &silence) in self.rank_ids.iter().zip(&self.silences) {
            ensure!(silence < limit, "{rank_id} has been silent for {limit:?}");
        }
        Ok(())
    }

    fn root_cause(&mut self, mut complaint: (usize, Blame, String)) -> Error {
        let until = Instant::now() + CAUSE_WAIT;
        while let Some((index, event)) = self.children.next(until) {
            match event {
                None => return self.death(index),
                Some(Event::Failed { blame, why }) if blame > complaint.1 => {
                    complaint = (index, blame, why);
                }
                Some(_) => {}
            }
        }
        let (index, blame, why) = complaint;
        let why = format!("{}: {why}", self.rank_ids[index]);
        if blame == Blame::BadInput { BadInput(why).into() } else { anyhow!(why) }
    }

    fn death(&mut self, index: usize) -> Error {
        let how = self.children.kill(index).map_or_else(|why| why.to_string(), |it| it.to_string());
        anyhow!("{} died ({how})", self.rank_ids[index])
    }
}
