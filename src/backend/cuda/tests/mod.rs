//! Tests of the whole back end. Run those that need a GPU with `--ignored --test-threads 1`.

mod copier;
mod memory;
mod readiness;
mod tiles;
mod vmm;

use std::process::Command;
use std::sync::{Arc, mpsc};
use std::task::Waker;
use std::time::Duration;

use super::Device;
use super::context::call;
use super::memory::Allocation;
use super::stream::Stream;
use crate::backend::{Copier, JobId, Task};
use crate::layout::Tile;
use crate::{Cause, Readiness, Result};

const PATIENCE: Duration = Duration::from_secs(20);

fn gpu() -> Arc<Device> {
    Device::open(0).unwrap()
}

fn noise(seed: u64, bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    fastrand::Rng::with_seed(seed).fill(&mut noise);
    noise
}

fn write(address: u64, bytes: &[u8]) {
    let context = gpu().context;
    let (_entered, stream) = (context.enter().unwrap(), Stream::new(context).unwrap());
    // SAFETY: tests pass memory of theirs, and the bytes outlive the wait.
    unsafe {
        call!(cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), stream.raw()))
    }
    .unwrap();
    stream.finish().unwrap();
}

fn read(address: u64, bytes: usize) -> Vec<u8> {
    let mut into = vec![0; bytes];
    // SAFETY: tests pass memory of theirs.
    unsafe { gpu().read(address, &mut into) }.unwrap();
    into
}

fn on_device(bytes: &[u8]) -> Allocation {
    let memory = gpu().allocate(bytes.len() as u64).unwrap();
    write(memory.address(), bytes);
    memory
}

struct ChannelWaker(mpsc::Sender<()>);

impl std::task::Wake for ChannelWaker {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

fn channel_waker() -> (Waker, mpsc::Receiver<()>) {
    let (sender, woken) = mpsc::channel();
    (Arc::new(ChannelWaker(sender)).into(), woken)
}

/// Drives a copier without spinning, so that a lost wake fails the test.
struct CopierLoop {
    copier: Box<dyn Copier>,
    woken: mpsc::Receiver<()>,
}

impl CopierLoop {
    fn new(share: f32) -> Self {
        let (wake, woken) = channel_waker();
        Self { copier: gpu().copier(share, wake).unwrap(), woken }
    }

    fn start(&mut self, job: JobId, task: Task, tile: &Tile) -> Result<()> {
        // SAFETY: tests keep a tile's memory until its job is reported.
        unsafe { self.copier.start(job, task, tile) }
    }

    fn finish(&mut self, jobs: usize) -> Vec<(JobId, Result<u64>)> {
        let mut ended = Vec::new();
        while ended.len() < jobs {
            if self.copier.arm() {
                self.woken.recv_timeout(PATIENCE).expect("the copier did not wake its driver");
            }
            self.copier.poll(&mut ended);
        }
        ended
    }

    fn run(&mut self, task: Task, tile: &Tile) -> u64 {
        self.start(0, task, tile).unwrap();
        self.finish(1).remove(0).1.unwrap()
    }
}

fn outcome(readiness: &Readiness) -> Result<()> {
    let (waker, woken) = channel_waker();
    loop {
        match readiness.poll(&waker) {
            Some(result) => return result,
            None => woken.recv_timeout(PATIENCE).expect("the readiness did not fire"),
        }
    }
}

const CHILD_INPUT: &str = "KVFERRY_TEST_CHILD";

/// Runs the current test again in a new process, where [`child_input`] gives `input`.
fn in_child(input: &[u8]) {
    let input: Vec<_> = input.iter().map(u8::to_string).collect();
    let output = Command::new(std::env::current_exe().unwrap())
        .args([std::thread::current().name().unwrap(), "--exact", "--ignored"])
        .env(CHILD_INPUT, input.join(" "))
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains(" 1 passed"), "the child said:\n{text}");
}

fn child_input() -> Option<Vec<u8>> {
    let input = std::env::var(CHILD_INPUT).ok()?;
    Some(input.split_whitespace().map(|byte| byte.parse().unwrap()).collect())
}

#[test]
fn a_missing_driver_or_gpu_is_an_error() {
    for ordinal in [4096, u32::MAX] {
        let error = Device::open(ordinal).unwrap_err();
        assert!(error.cause() == Cause::Unavailable && error.detail().contains("CUDA"), "{error}");
        // SAFETY: no handle is used when there is no such GPU.
        let (stream, event) = unsafe {
            (Readiness::after_cuda_stream(ordinal, 0), Readiness::after_cuda_event(ordinal, 8))
        };
        assert_eq!((stream.unwrap_err(), event.unwrap_err()), (error.clone(), error));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_callers_current_context_is_left_alone() {
    let current = || {
        let mut context = std::ptr::null_mut();
        // SAFETY: the output is a local.
        unsafe { call!(cuCtxGetCurrent(&mut context)) }.unwrap();
        context as usize
    };
    let (device, caller) = (gpu(), move || {
        drop((on_device(&[1]), CopierLoop::new(1.0)));
        let untouched = current();
        gpu().bind().unwrap();
        drop(on_device(&[1]));
        (untouched, current())
    });
    assert_eq!(std::thread::spawn(caller).join().unwrap(), (0, device.context.raw.0 as usize));
}
