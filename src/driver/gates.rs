//! Holds inputs back until their readiness events have fired.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};

use crate::Readiness;
use crate::proto::{Attempt, Input};
use crate::shared::DriverEvent;

/// Tells the driver whose event has fired, so that it looks at no other.
struct Fired {
    attempt: Attempt,
    queue: mpsc::Sender<Attempt>,
    driver: Waker,
}

impl Wake for Fired {
    fn wake(self: Arc<Self>) {
        if self.queue.send(self.attempt).is_ok() {
            self.driver.wake_by_ref();
        }
    }
}

pub struct Gates {
    waiting: HashMap<Attempt, VecDeque<(Option<Readiness>, Input)>>,
    queue: mpsc::Sender<Attempt>,
    fired: mpsc::Receiver<Attempt>,
    driver: Waker,
}

impl Gates {
    pub fn new(driver: Waker) -> Self {
        let (queue, fired) = mpsc::channel();
        Self { waiting: HashMap::new(), queue, fired, driver }
    }

    pub fn add(
        &mut self,
        attempt: Attempt,
        event: Option<Readiness>,
        input: Input,
        reports: &mut Vec<DriverEvent>,
    ) {
        self.waiting.entry(attempt).or_default().push_back((event, input));
        self.open(attempt, reports);
    }

    pub fn forget(&mut self, attempt: Attempt) {
        self.waiting.remove(&attempt);
    }

    pub fn open_fired(&mut self, reports: &mut Vec<DriverEvent>) -> bool {
        let before = reports.len();
        while let Ok(attempt) = self.fired.try_recv() {
            self.open(attempt, reports);
        }
        reports.len() > before
    }

    fn open(&mut self, attempt: Attempt, reports: &mut Vec<DriverEvent>) {
        let Some(mut inputs) = self.waiting.remove(&attempt) else { return };
        let fired = Fired { attempt, queue: self.queue.clone(), driver: self.driver.clone() };
        let waker = Waker::from(Arc::new(fired));
        while let Some((event, input)) = inputs.pop_front() {
            match event.as_ref().map_or(Some(Ok(())), |event| event.poll(&waker)) {
                Some(Ok(())) => reports.push(DriverEvent::Input(input)),
                Some(Err(error)) => {
                    return reports.push(DriverEvent::Input(Input::Fail { attempt, error }));
                }
                None => {
                    inputs.push_front((event, input));
                    self.waiting.insert(attempt, inputs);
                    return;
                }
            }
        }
    }
}
