//! Jobs that the driver and its helper threads all take from.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::PoisonError;

use crate::backend::{JobId, Wake};
use crate::sync::{Condvar, Mutex, MutexGuard};

struct Queue<T, R> {
    waiting: VecDeque<(JobId, T)>,
    /// Jobs that the helpers have finished.
    finished: Vec<(JobId, R)>,
    driver_asleep: bool,
    /// At least as many as sleep and have not been woken.
    helpers_asleep: usize,
    closed: bool,
}

pub struct Backlog<T, R> {
    state: Mutex<Queue<T, R>>,
    filled: Condvar,
    driver: Wake,
}

impl<T, R> Backlog<T, R> {
    pub fn new(driver: Wake) -> Self {
        let state = Queue {
            waiting: VecDeque::new(),
            finished: Vec::new(),
            driver_asleep: false,
            helpers_asleep: 0,
            closed: false,
        };
        Self { state: Mutex::new(state), filled: Condvar::new(), driver }
    }

    fn lock(&self) -> MutexGuard<'_, Queue<T, R>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn push(&self, job: JobId, work: T) {
        let mut state = self.lock();
        state.waiting.push_back((job, work));
        // The driver is done with a lone job before a helper could wake.
        let wanted = state.waiting.len() > 1 && state.helpers_asleep > 0;
        state.helpers_asleep -= usize::from(wanted);
        drop(state);
        if wanted {
            self.filled.notify_one();
        }
    }

    /// For the driver: runs one waiting job, and returns every job that has finished.
    pub fn work(&self, run: impl FnOnce(T) -> R) -> Vec<(JobId, R)> {
        let next = self.lock().waiting.pop_front();
        let own = next.map(|(job, work)| (job, run(work)));
        let mut state = self.lock();
        state.driver_asleep = false;
        state.finished.drain(..).chain(own).collect()
    }

    /// For the driver: whether it may sleep until a helper wakes it.
    pub fn rest(&self) -> bool {
        let mut state = self.lock();
        state.driver_asleep = state.waiting.is_empty() && state.finished.is_empty();
        state.driver_asleep
    }

    /// For a helper: runs jobs until [`close`](Self::close).
    pub fn help(&self, run: impl Fn(T) -> R) {
        let mut state = self.lock();
        while !state.closed {
            let Some((job, work)) = state.waiting.pop_front() else {
                state.helpers_asleep += 1;
                state = self.filled.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            drop(state);
            let result = run(work);
            state = self.lock();
            state.finished.push((job, result));
            if std::mem::take(&mut state.driver_asleep) {
                self.driver.wake_by_ref();
            }
        }
    }

    pub fn close(&self) {
        self.lock().closed = true;
        self.filled.notify_all();
    }
}

#[cfg(all(test, not(kvferry_loom)))]
mod tests {
    use super::{Backlog, Wake};

    #[test]
    fn the_driver_needs_no_helper() {
        let backlog = Backlog::new(Wake::noop().clone());
        (0..3).for_each(|job| backlog.push(job, ()));
        let mut reported = Vec::new();
        while !backlog.rest() {
            reported.extend(backlog.work(|()| {}).into_iter().map(|(job, ())| job));
        }
        assert_eq!(reported, [0, 1, 2]);
    }
}

#[cfg(all(test, kvferry_loom))]
mod races {
    use std::sync::Arc;

    use loom::cell::UnsafeCell;

    use super::Backlog;
    use crate::sync::DriverWaker;

    /// Loom reports a write to the cell that is not ordered before the driver's read of it.
    #[test]
    fn each_job_runs_once_and_before_it_is_reported() {
        static HELPED: std::sync::Once = std::sync::Once::new();
        loom::model(|| {
            let waker = Arc::<DriverWaker>::default();
            let backlog = Arc::new(Backlog::new(waker.clone().into()));
            let memory = Arc::new([(); 3].map(|()| UnsafeCell::new(())));
            let (shared, helpers_memory) = (backlog.clone(), memory.clone());
            let helper = loom::thread::spawn(move || {
                shared.help(|index: usize| {
                    HELPED.call_once(|| {});
                    helpers_memory[index].with_mut(|_| {});
                });
            });
            (0..3).for_each(|index| backlog.push(index as u64, index));
            let mut reported = Vec::new();
            while reported.len() < 3 {
                if backlog.rest() {
                    waker.sleep();
                }
                for (job, ()) in backlog.work(|index| memory[index].with_mut(|_| {})) {
                    memory[job as usize].with(|_| reported.push(job));
                }
            }
            backlog.close();
            helper.join().unwrap();
            reported.sort_unstable();
            assert_eq!(reported, [0, 1, 2]);
        });
        assert!(HELPED.is_completed());
    }
}
