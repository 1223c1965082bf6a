//! The ranks that share a request, and the all-gather over which they agree on its outcome.
#![forbid(unsafe_code)]

mod calls;
mod tcp;
mod voter;

use std::task::Waker;
use std::time::Duration;

pub(crate) use calls::Team;
pub use tcp::{Rendezvous, TcpAllGather};
pub(crate) use voter::Voter;

/// The one collective that a team of ranks needs.
///
/// A team is the ranks that each hold a shard of the same requests: a whole TP x PP instance, or
/// one DP group of it under attention DP. Give kvferry a communicator that nothing else uses.
/// Calls never overlap. They come from the threads that poll or [`wait`](crate::Receiving::wait),
/// and from a background thread: when a handle is awaited, waited on with a timeout or dropped,
/// when several threads block at once, and after a quarter of the agreement timeout with no call.
///
/// ```
/// use kvferry::*;
/// use std::time::Duration;
///
/// /// A team of one. An engine would call its MPI or Gloo communicator.
/// struct Alone;
///
/// impl AllGather for Alone {
///     fn rank(&self) -> u32 { 0 }
///     fn size(&self) -> u32 { 1 }
///     fn all_gather(
///         &mut self,
///         value: &[u8],
///         _: Duration,
///     ) -> Result<Vec<Vec<u8>>, Box<dyn std::error::Error + Send + Sync>> {
///         Ok(vec![value.to_vec()])
///     }
/// }
///
/// let layout = Geometry::mla(2, 576, Element::Bf16).layout(Shard::WHOLE, Paging::new(8, 16))?;
/// let team: Box<dyn AllGather> = Box::new(Alone); // boxed, if it is chosen at run time
/// let rank = Transceiver::in_team(&Pool::new(layout, Memory::Host)?, Config::default(), team)?;
/// assert!(rank.check_gen_transfer_status(Wait::NONE).completed.is_empty());
/// # Ok::<(), kvferry::Error>(())
/// ```
pub trait AllGather: Send {
    /// This rank's number in the team, from 0.
    fn rank(&self) -> u32;

    /// How many ranks the team has.
    fn size(&self) -> u32;

    /// Returns every rank's value in rank order, or fails within about `timeout`. Values differ in
    /// length. After a failure it is not called again.
    fn all_gather(
        &mut self,
        value: &[u8],
        timeout: Duration,
    ) -> Result<Vec<Vec<u8>>, Box<dyn std::error::Error + Send + Sync>>;

    /// A waker that makes a call of [`all_gather`](Self::all_gather) on another thread fail soon.
    /// Shutdown wakes it. Without one, shutdown waits for that call to end by itself.
    fn interrupter(&self) -> Option<Waker> {
        None
    }
}

impl<T: AllGather + ?Sized> AllGather for Box<T> {
    fn rank(&self) -> u32 {
        (**self).rank()
    }

    fn size(&self) -> u32 {
        (**self).size()
    }

    fn all_gather(
        &mut self,
        value: &[u8],
        timeout: Duration,
    ) -> Result<Vec<Vec<u8>>, Box<dyn std::error::Error + Send + Sync>> {
        (**self).all_gather(value, timeout)
    }

    fn interrupter(&self) -> Option<Waker> {
        (**self).interrupter()
    }
}

/// Gathers a value of each rank's.
pub(crate) fn gather<T: serde::Serialize + serde::de::DeserializeOwned>(
    over: &mut dyn AllGather,
    value: &T,
    timeout: Duration,
) -> crate::Result<Vec<T>> {
    use crate::error::{ensure, error, printable};
    let lost = |why: &dyn std::fmt::Display| {
        error!(RankLost, "the team's all-gather failed: {}", printable(&why.to_string()))
    };
    let ours = crate::wire::encode(value)?;
    let all = over.all_gather(&ours, timeout).map_err(|why| lost(&why))?;
    ensure!(
        all.len() == over.size() as usize && all.get(over.rank() as usize) == Some(&ours),
        RankLost,
        "the team's all-gather did not return every rank's value in rank order"
    );
    all.iter().map(|value| crate::wire::decode(value).map_err(|why| lost(&why))).collect()
}
