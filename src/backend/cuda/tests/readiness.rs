//! Readiness after streams and events, whose work the tests hold back and let go.

use std::mem::ManuallyDrop;

use cudarc::driver::sys;

use super::tiles::contiguous;
use super::*;
use crate::backend::cuda::stream::Event;

/// A stream whose work does not finish until the gate is opened.
pub struct GatedStream {
    stream: Stream,
    /// Never freed, since that would wait for the gates that are still closed.
    flag: ManuallyDrop<Allocation>,
}

impl GatedStream {
    fn unset() -> Self {
        let flag = ManuallyDrop::new(gpu().allocate_pinned(4).unwrap());
        Self { stream: Stream::new(gpu().context).unwrap(), flag }
    }

    pub fn closed() -> Self {
        let gate = Self::unset();
        gate.hold(gate.stream());
        gate
    }

    pub fn stream(&self) -> usize {
        self.stream.raw() as usize
    }

    fn hold(&self, stream: usize) {
        let _entered = gpu().context.enter().unwrap();
        self.set(0);
        // SAFETY: the stream is live, and the flag is never freed.
        unsafe { call!(cuStreamWaitValue32_v2(stream as _, self.flag.address(), 1, 0)) }.unwrap();
    }

    fn set(&self, value: u32) {
        // SAFETY: the flag is pinned host memory.
        unsafe { (self.flag.address() as *mut u32).write_volatile(value) };
    }

    fn after_stream(&self) -> Readiness {
        after_stream(self.stream())
    }

    /// Goes through an event that is recorded again and destroyed straight afterwards.
    fn after_event(&self) -> Readiness {
        let context = gpu().context;
        let _entered = context.enter().unwrap();
        let (event, idle) = (Event::new(context, false).unwrap(), Stream::new(context).unwrap());
        // SAFETY: the streams and the event are live.
        unsafe {
            event.record(self.stream.raw()).unwrap();
            let readiness = Readiness::after_cuda_event(0, event.raw() as usize).unwrap();
            event.record(idle.raw()).unwrap();
            readiness
        }
    }
}

impl Drop for GatedStream {
    fn drop(&mut self) {
        self.set(1);
    }
}

fn after_stream(stream: usize) -> Readiness {
    // SAFETY: tests pass live streams.
    unsafe { Readiness::after_cuda_stream(0, stream) }.unwrap()
}

fn none_fires(all: &[Readiness]) -> bool {
    std::thread::sleep(Duration::from_millis(50));
    all.iter().all(|readiness| readiness.poll(Waker::noop()).is_none())
}

#[test]
#[ignore = "needs a GPU"]
fn finished_work_is_ready_at_once() {
    let (stream, event) =
        (Stream::new(gpu().context).unwrap(), Event::waking(gpu().context).unwrap());
    // SAFETY: the event is live.
    let after_event = unsafe { Readiness::after_cuda_event(0, event.raw() as usize) }.unwrap();
    for readiness in [after_stream(stream.raw() as usize), after_event] {
        assert_eq!(readiness.poll(Waker::noop()), Some(Ok(())));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn readiness_waits_for_earlier_work_only() {
    for legacy in [false, true] {
        let (earlier, later) = (GatedStream::unset(), GatedStream::unset());
        let stream = if legacy { 0 } else { earlier.stream() };
        earlier.hold(stream);
        let readiness = [after_stream(stream)];
        later.hold(stream);
        assert!(none_fires(&readiness));
        drop(earlier);
        assert_eq!(outcome(&readiness[0]), Ok(()));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_long_line_of_marks_fires_one_by_one() {
    let gates: Vec<_> = (0..80).map(|_| GatedStream::unset()).collect();
    let stream = Stream::new(gpu().context).unwrap();
    let mark = |gate: &GatedStream| {
        gate.hold(stream.raw() as usize);
        after_stream(stream.raw() as usize)
    };
    let marks: Vec<_> = gates.iter().map(mark).collect();
    for (gate, mark) in gates.into_iter().zip(marks) {
        std::thread::sleep(Duration::from_millis(2));
        assert_eq!(mark.poll(Waker::noop()), None);
        drop(gate);
        assert_eq!(outcome(&mark), Ok(()));
    }
}

fn holds_nothing_else_up(
    count: usize,
    mark: impl Fn(&GatedStream) -> Readiness,
    other: impl Fn(&GatedStream) -> Readiness,
) {
    let (memory, mut driver) = (on_device(&[0; 64]), CopierLoop::new(1.0));
    let tile = contiguous(memory.address(), memory.address() + 32, 1, 32);
    let (slow, fast) = (GatedStream::unset(), GatedStream::unset());
    slow.hold(slow.stream());
    let pending: Vec<_> = (0..count).map(|_| mark(&slow)).collect();
    driver.run(Task::Copy, &tile);
    fast.hold(fast.stream());
    let other = [other(&fast)];
    assert!(none_fires(&other));
    drop(fast);
    assert_eq!(outcome(&other[0]), Ok(()));
    assert!(none_fires(&pending));
    drop(slow);
    pending.iter().for_each(|readiness| assert_eq!(outcome(readiness), Ok(())));
}

#[test]
#[ignore = "needs a GPU"]
fn unfinished_streams_hold_nothing_else_up() {
    holds_nothing_else_up(500, GatedStream::after_stream, GatedStream::after_stream);
}

#[test]
#[ignore = "needs a GPU"]
fn unfinished_events_hold_nothing_else_up() {
    holds_nothing_else_up(2, GatedStream::after_event, GatedStream::after_event);
    holds_nothing_else_up(500, GatedStream::after_event, GatedStream::after_stream);
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_capture_is_refused_and_not_spoiled() {
    let (memory, mut driver) = (on_device(&[0; 64]), CopierLoop::new(1.0));
    let tile = contiguous(memory.address(), memory.address() + 32, 1, 32);
    let (_entered, stream) = (gpu().context.enter().unwrap(), Stream::new(gpu().context).unwrap());
    let (global, mut graph) =
        (sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL, std::ptr::null_mut());
    // SAFETY: the stream is live, and the graph is a local.
    unsafe {
        call!(cuStreamBeginCapture_v2(stream.raw(), global)).unwrap();
        let refused = Readiness::after_cuda_stream(0, stream.raw() as usize).unwrap_err();
        assert_eq!(refused.cause(), Cause::InvalidInput);
        driver.run(Task::Copy, &tile);
        call!(cuStreamEndCapture(stream.raw(), &mut graph)).unwrap();
        call!(cuGraphDestroy(graph)).unwrap();
    }
}
