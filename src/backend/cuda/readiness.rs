//! Turns a caller's stream or event into a [`Readiness`].
//!
//! An event of our own marks the work, and a thread sleeps on it. Marks on one stream fire in
//! order and share a thread; others get their own, so that none waits behind another.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use cudarc::driver::sys::{self, CUstreamCaptureStatus};

use super::context::{Context, call};
use super::stream::{Event, Stream, finished};
use super::waiter::EventWaiter;
use super::{Device, lock};
use crate::error::ensure;
use crate::{Readiness, Result, Trigger};

/// Threads for one GPU. Beyond this, marks share them and may be seen late, but never early.
const MAX_WATCHERS: usize = 128;

/// A stream's unfired marks that are waking [`Event`]s. With many more its owner would block.
const MAX_WAKING_MARKS: usize = 24;

/// Streams that follow callers' events. Each one that waits holds one of the context's eight
/// hardware queues, and when those run out, unrelated streams wait too.
const MAX_FOLLOWERS: usize = 3;

/// `CU_STREAM_PER_THREAD`, which is another stream on each thread.
const PER_THREAD_STREAM: usize = 2;

impl Readiness {
    /// Fires when the work queued so far on a CUDA stream has finished, and fails if that work
    /// fails. It does not wait, and does not hold the stream up.
    ///
    /// `stream` is a `CUstream` or `cudaStream_t`; 0 is the legacy default stream.
    ///
    /// # Errors
    /// [`Unavailable`](crate::Cause::Unavailable) without that GPU,
    /// [`InvalidInput`](crate::Cause::InvalidInput) while the stream is capturing a graph, and
    /// [`Backend`](crate::Cause::Backend) if the driver reports a failure.
    ///
    /// # Safety
    /// During this call, `stream` must be a live stream of the primary context of GPU `device`.
    pub unsafe fn after_cuda_stream(device: u32, stream: usize) -> Result<Self> {
        let (device, raw) = (Device::open(device)?, stream as sys::CUstream);
        let _entered = device.context.enter()?;
        let not_capturing = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = not_capturing;
        // SAFETY: the caller vouches for the stream.
        unsafe { call!(cuStreamIsCapturing(raw, &mut status)) }?;
        ensure!(status == not_capturing, InvalidInput, "the stream is capturing a CUDA graph");
        // SAFETY: as above.
        if finished(unsafe { call!(cuStreamQuery(raw)) })? {
            return Ok(fired());
        }
        // SAFETY: as above.
        unsafe { device.watchers.mark(device.context, raw) }
    }

    /// Fires when the work last recorded in a CUDA event has finished, and fails if that work
    /// fails. It does not wait. The event may be recorded again or destroyed after this call.
    ///
    /// `event` is a `CUevent` or `cudaEvent_t`. One that was never recorded counts as finished.
    ///
    /// Three unfinished events on a GPU are followed independently. A further one is seen only
    /// after one of those, so prefer [`after_cuda_stream`](Self::after_cuda_stream) for work that
    /// finishes out of order.
    ///
    /// # Errors
    /// [`Unavailable`](crate::Cause::Unavailable) without that GPU,
    /// [`InvalidInput`](crate::Cause::InvalidInput) for a null event, and
    /// [`Backend`](crate::Cause::Backend) if the driver reports a failure.
    ///
    /// # Safety
    /// During this call, `event` must be a live event or null.
    pub unsafe fn after_cuda_event(device: u32, event: usize) -> Result<Self> {
        ensure!(event != 0, InvalidInput, "the CUDA event is null: record it first");
        let (device, raw) = (Device::open(device)?, event as sys::CUevent);
        let _entered = device.context.enter()?;
        // SAFETY: the caller vouches for the event.
        if finished(unsafe { call!(cuEventQuery(raw)) })? {
            return Ok(fired());
        }
        // SAFETY: as above.
        unsafe { device.watchers.follow(device.context, raw) }
    }
}

fn fired() -> Readiness {
    let (readiness, trigger) = Readiness::manual();
    trigger.fire();
    readiness
}

/// Names a stream.
type StreamId = (usize, Option<ThreadId>);

#[derive(Debug)]
struct StreamWatcher {
    waiter: EventWaiter<(Trigger, Arc<()>)>,
    /// Cloned for each mark that has not fired.
    load: Arc<()>,
    /// The stream of its latest mark.
    stream_id: Option<StreamId>,
}

impl StreamWatcher {
    fn spawn(context: &'static Context) -> Result<Self> {
        let waiter = EventWaiter::spawn(context, |(trigger, load): (Trigger, Arc<()>), result| {
            drop(load);
            match result {
                Ok(()) => trigger.fire(),
                Err(fault) => trigger.fail(fault.into()),
            }
        })?;
        Ok(Self { waiter, load: Arc::default(), stream_id: None })
    }

    fn pending(&self) -> usize {
        Arc::strong_count(&self.load) - 1
    }
}

#[derive(Debug, Default)]
pub struct StreamWatchers {
    all: Mutex<Vec<StreamWatcher>>,
    /// The least recently used is first.
    followers: Mutex<VecDeque<Stream>>,
}

impl StreamWatchers {
    /// # Safety
    /// The stream must be live, and the context current.
    unsafe fn mark(&self, context: &'static Context, stream: sys::CUstream) -> Result<Readiness> {
        let thread = (stream as usize == PER_THREAD_STREAM).then(|| thread::current().id());
        let (stream_id, mut all) = (Some((stream as usize, thread)), lock(&self.all));
        let ahead =
            |it: &StreamWatcher| if it.stream_id == stream_id { 0 } else { 1 + it.pending() };
        let index = match all.iter().map(ahead).zip(0..).min() {
            Some((ahead, index)) if ahead <= 1 || all.len() == MAX_WATCHERS => index,
            _ => {
                all.push(StreamWatcher::spawn(context)?);
                all.len() - 1
            }
        };
        let watcher = &mut all[index];
        let mark = Event::new(context, watcher.pending() < MAX_WAKING_MARKS)?;
        // SAFETY: the caller vouches for the stream.
        unsafe { mark.record(stream) }?;
        watcher.stream_id = stream_id;
        let (readiness, trigger) = Readiness::manual();
        watcher.waiter.watch(Arc::new(mark), (trigger, watcher.load.clone()));
        Ok(readiness)
    }

    /// Only a stream's wait keeps what an event stands for now, so this marks such a stream.
    ///
    /// # Safety
    /// The event must be live, and the context current.
    unsafe fn follow(&self, context: &'static Context, event: sys::CUevent) -> Result<Readiness> {
        let mut followers = lock(&self.followers);
        // SAFETY: the stream is ours.
        let is_idle = |stream: &Stream| unsafe { call!(cuStreamQuery(stream.raw())) }.is_ok();
        let full = followers.len() == MAX_FOLLOWERS;
        let reused = followers.iter().position(is_idle).or(full.then_some(0));
        let reused = reused.and_then(|index| followers.remove(index));
        let follower = followers.push_back_mut(reused.map_or_else(|| Stream::new(context), Ok)?);
        // SAFETY: the stream is ours, and the caller vouches for the event.
        unsafe {
            follower.follow(event)?;
            self.mark(context, follower.raw())
        }
    }
}
