//! What the driver needs from a back end. Back ends move bytes; they decide no request's state.
//!
//! All calls come from the driver's thread and must not wait for a peer or a device.

use super::{Chores, Pending};
use crate::layout::{End, Tile};
use crate::wire::Label;
use crate::{Error, Result};

/// Wakes the driver, from any thread.
pub type Wake = std::task::Waker;

/// The caller's name for one step that a back end runs.
pub type JobId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// Copy a tile from its source to its destination.
    Copy,
    /// Checksum one end of a tile.
    Digest(End),
    /// Both in one pass. A destination is summed as it reads after the copy.
    CopyAndDigest(End),
}

/// Reads and writes a pool's memory: the processor for host memory, a kernel for device memory.
pub trait Copier {
    /// Starts a job. After an error nothing was started.
    ///
    /// # Safety
    /// The ends of the tile that the task uses must be mapped for this copier until
    /// [`poll`](Self::poll) reports the job, and nothing else may use a copy's destination. Only
    /// the host's copier takes a source in another process.
    unsafe fn start(&mut self, job: JobId, task: Task, tile: &Tile) -> Result<()>;

    /// A job is likely to come within a round trip, so a device that has gone idle may wake now.
    fn warm_up(&mut self) {}

    /// Reports the jobs that touch memory no more, in any order, with a digest or else 0.
    /// A job that cannot be shown to have ended is never reported.
    fn poll(&mut self, ended: &mut Vec<(JobId, Result<u64>)>);

    /// The driver is about to sleep. Arranges to wake it when a job ends, or returns false if it
    /// should poll again instead.
    fn arm(&mut self) -> bool;
}

/// Where a chunk's bytes are: `(address, length)` runs, in order. Device memory is a single run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pieces {
    pub runs: Vec<(u64, usize)>,
    pub on_device: bool,
}

impl Pieces {
    pub fn bytes(&self) -> usize {
        self.runs.iter().map(|run| run.1).sum()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CarrierEvent {
    /// The peer has a chunk to give. No byte of it lands until it is accepted.
    Arrived { label: Label, bytes: u64 },
    /// A send or an accepted receive touches its memory no more. A sent chunk may still be lost.
    Ended { job: JobId, result: Result<()> },
    /// The carrier can move nothing more. Its jobs still end, each with its own event.
    Broken(Error),
}

/// Carries one link's chunks from ctx to gen.
pub trait Carrier {
    /// The transport in use, for people.
    fn describe(&self) -> String;

    /// Pool runs of at least this many bytes on average go without being packed first.
    fn direct_from(&self) -> u64;

    /// Whether it breaks by itself if a chunk stops moving. Then a slow chunk is left to end.
    fn detects_stalls(&self) -> bool {
        false
    }

    /// Starts sending a chunk. Exactly one [`CarrierEvent::Ended`] follows, unless the memory
    /// cannot be shown to be left alone.
    ///
    /// # Safety
    /// The pieces must stay readable until then, or until [`let_go`](Self::let_go) succeeds.
    unsafe fn send(&mut self, job: JobId, label: Label, from: Pieces);

    /// Starts taking a chunk that has arrived into pieces of its size. It ends as a send does.
    ///
    /// # Safety
    /// The pieces must stay writable, and unused by anything else, for as long as a send's.
    unsafe fn accept(&mut self, job: JobId, label: Label, into: Pieces);

    /// Drops a chunk that has arrived.
    fn discard(&mut self, label: Label);

    /// Tries to stop a job from touching its memory at once. Its event still follows.
    fn let_go(&mut self, job: JobId) -> bool;

    /// Cuts the carrier off from its peer, so that every job ends without the peer's help.
    fn sever(&mut self);

    fn poll(&mut self, events: &mut Vec<CarrierEvent>);

    /// Asks it to wake `link` whenever it gains an event other than in a call of the driver's.
    fn wake_with(&mut self, link: std::task::Waker);
}

/// A carrier's way to its peer, where the link's heartbeats say nothing of it.
pub trait Path {
    /// Ctx starts to send test bytes. Gen's step ends once they have arrived and been checked.
    fn prove(&mut self, chores: &Chores) -> Pending<()>;

    /// A heartbeat period has passed, in which the peer did or did not answer on the link's socket.
    /// Fails if the path has stalled, and so does a proof that is under way.
    fn tick(&mut self, peer_answers: bool) -> Result<()>;
}

/// A peer's regions, mapped into this process until this is dropped.
pub trait Mapping: Send {
    /// Each region's address. Each is at least as large as was asked for.
    fn bases(&self) -> &[u64];

    /// The peer's process, if the regions are not mapped and those addresses are its own.
    fn process(&self) -> Option<u32> {
        None
    }

    /// How the regions are read, for people, if that is not its back end's usual way.
    fn describe(&self) -> Option<&'static str> {
        None
    }
}
