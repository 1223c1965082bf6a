//! Runs what may block, such as set-up and teardown, away from the driver's thread.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::thread::JoinHandle;

use super::lock;
use crate::Result;
use crate::error::error;

/// A step that the driver polls. Dropping it gives the step up.
pub type Pending<T> = Pin<Box<dyn Future<Output = Result<T>>>>;

type Chore = Box<dyn FnOnce() + Send>;

/// A queue of chores that run in order. It has a thread only while it has work.
#[derive(Clone, Default)]
pub struct Chores(Arc<Mutex<ChoreQueue>>);

#[derive(Default)]
struct ChoreQueue {
    waiting: VecDeque<Chore>,
    running: bool,
    thread: Option<JoinHandle<()>>,
}

impl Chores {
    /// For teardown, which must happen: if no thread can be started, this one does the work.
    pub fn post(&self, chore: impl FnOnce() + Send + 'static) {
        if let Err((chore, _)) = self.push(Box::new(chore)) {
            chore();
        }
    }

    /// Queues `work`, which is skipped if its answer is no longer wanted by then.
    pub fn ask<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Pending<T> {
        let slot = Arc::new(Mutex::new((None, Waker::noop().clone())));
        let wanted = Arc::downgrade(&slot);
        let chore = move || {
            if wanted.strong_count() == 0 {
                return;
            }
            let answer = catch_unwind(AssertUnwindSafe(work))
                .unwrap_or_else(|_| Err(error!(Backend, "a back end's set-up panicked")));
            let Some(slot) = wanted.upgrade() else { return };
            let mut slot = lock(&slot);
            slot.0 = Some(answer);
            slot.1.wake_by_ref();
        };
        if let Err((_, why)) = self.push(Box::new(chore)) {
            lock(&slot).0 = Some(Err(error!(Busy, "cannot start a thread: {why}")));
        }
        Box::pin(std::future::poll_fn(move |context| {
            let mut slot = lock(&slot);
            slot.1.clone_from(context.waker());
            slot.0.take().map_or(Poll::Pending, Poll::Ready)
        }))
    }

    /// Waits until every chore so far has run. No chore of this queue may call it.
    pub fn finish(&self) {
        let thread = lock(&self.0).thread.take();
        if thread.is_some_and(|thread| thread.join().is_err()) {
            tracing::error!("a back end's teardown panicked");
        }
    }

    fn push(&self, chore: Chore) -> Result<(), (Chore, std::io::Error)> {
        let mut queue = lock(&self.0);
        if !queue.running {
            let chores = self.clone();
            let builder = std::thread::Builder::new().name("kvferry-chores".into());
            match builder.spawn(move || chores.work()) {
                Ok(thread) => (queue.running, queue.thread) = (true, Some(thread)),
                Err(why) => return Err((chore, why)),
            }
        }
        queue.waiting.push_back(chore);
        Ok(())
    }

    fn work(&self) {
        loop {
            let mut queue = lock(&self.0);
            let Some(chore) = queue.waiting.pop_front() else { return queue.running = false };
            drop(queue);
            chore();
        }
    }
}

#[test]
fn chores_run_in_order_elsewhere_and_only_if_wanted() {
    let (chores, log) = (Chores::default(), Arc::new(Mutex::new(Vec::new())));
    let (open, gate) = std::sync::mpsc::channel();
    chores.post(move || gate.recv().unwrap());
    let [first, unwanted, last] = [1, 2, 3].map(|number| {
        let log = log.clone();
        chores.ask(move || {
            lock(&log).push(number);
            Ok(std::thread::current().id())
        })
    });
    drop(unwanted);
    open.send(()).unwrap();
    for answer in [last, first] {
        assert_ne!(pollster::block_on(answer).unwrap(), std::thread::current().id());
    }
    chores.finish();
    assert_eq!(*lock(&log), [1, 3]);
}
