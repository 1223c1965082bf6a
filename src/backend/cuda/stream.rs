//! Streams and events that kvferry owns.

use std::ptr;

use cudarc::driver::sys::{self, CUevent_flags, CUresult};

use super::context::{Context, DriverObject, Fault, call};

/// A stream that does not wait for the legacy default stream.
#[derive(Debug)]
pub struct Stream {
    context: &'static Context,
    raw: DriverObject<sys::CUstream_st>,
}

impl Stream {
    /// A stream of the default priority.
    pub fn new(context: &'static Context) -> Result<Self, Fault> {
        Self::with_priority(context, 0)
    }

    /// A stream whose kernels go ahead of queued ones. The driver clamps the priority.
    pub fn urgent(context: &'static Context) -> Result<Self, Fault> {
        Self::with_priority(context, i16::MIN.into())
    }

    fn with_priority(context: &'static Context, priority: i32) -> Result<Self, Fault> {
        let _entered = context.enter()?;
        let (mut raw, flags) = (ptr::null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING);
        // SAFETY: the output is a local.
        unsafe { call!(cuStreamCreateWithPriority(&mut raw, flags as u32, priority)) }?;
        Ok(Self { context, raw: DriverObject(raw) })
    }

    pub fn raw(&self) -> sys::CUstream {
        self.raw.0
    }

    /// Holds later work back until what the event now stands for has ended.
    ///
    /// # Safety
    /// The event must be live, and the stream's context current.
    pub unsafe fn follow(&self, event: sys::CUevent) -> Result<(), Fault> {
        // SAFETY: both handles are live.
        unsafe { call!(cuStreamWaitEvent(self.raw(), event, 0)) }
    }

    /// Sleeps until the work queued so far has ended.
    pub fn finish(&self) -> Result<(), Fault> {
        let _entered = self.context.enter()?;
        let event = Event::waking(self.context)?;
        // SAFETY: the stream is live.
        unsafe { event.record(self.raw()) }?;
        event.wait()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours. The driver lets its queued work finish.
        self.context.release(|| unsafe { call!(cuStreamDestroy_v2(self.raw.0)) });
    }
}

/// Its context must be current when it is used.
///
/// Only a waking event can be waited for without spinning. But a hardware queue holds 56 of those
/// unfired (on driver 580), and to record one more blocks the thread.
#[derive(Debug)]
pub struct Event {
    context: &'static Context,
    raw: DriverObject<sys::CUevent_st>,
    wakes: bool,
}

impl Event {
    pub fn waking(context: &'static Context) -> Result<Self, Fault> {
        Self::new(context, true)
    }

    pub fn new(context: &'static Context, wakes: bool) -> Result<Self, Fault> {
        let _entered = context.enter()?;
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32
            | if wakes { CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32 } else { 0 };
        let mut raw = ptr::null_mut();
        // SAFETY: the output is a local.
        unsafe { call!(cuEventCreate(&mut raw, flags)) }?;
        Ok(Self { context, raw: DriverObject(raw), wakes })
    }

    pub fn raw(&self) -> sys::CUevent {
        self.raw.0
    }

    /// # Safety
    /// `stream` must be live.
    pub unsafe fn record(&self, stream: sys::CUstream) -> Result<(), Fault> {
        // SAFETY: both handles are live.
        unsafe { call!(cuEventRecord(self.raw(), stream)) }
    }

    pub fn has_fired(&self) -> Result<bool, Fault> {
        // SAFETY: the event is live.
        finished(unsafe { call!(cuEventQuery(self.raw())) })
    }

    /// Sleeps until the event has fired. One that cannot wake is relayed through a stream.
    pub fn wait(&self) -> Result<(), Fault> {
        if self.wakes {
            // SAFETY: the event is live.
            return unsafe { call!(cuEventSynchronize(self.raw())) };
        }
        if self.has_fired()? {
            return Ok(());
        }
        let relay = Stream::new(self.context)?;
        // SAFETY: the event is live.
        unsafe { relay.follow(self.raw()) }?;
        relay.finish()
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours.
        self.context.release(|| unsafe { call!(cuEventDestroy_v2(self.raw.0)) });
    }
}

/// Reads the answer to a query of a stream or an event.
pub fn finished(query: Result<(), Fault>) -> Result<bool, Fault> {
    match query {
        Err(fault) if fault.is(CUresult::CUDA_ERROR_NOT_READY) => Ok(false),
        other => other.map(|()| true),
    }
}
