//! What a link's worker leaves for its carrier and its path, from whichever thread has it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;

use crate::backend::{CarrierEvent, lock};
use crate::{Error, Result};

pub struct Mailbox {
    /// Names the link in each of its messages.
    pub token: u64,
    mail: Mutex<Mail>,
    /// Keeps the driver from sleeping.
    news: Arc<AtomicBool>,
}

#[derive(Default)]
pub struct Mail {
    /// Those that the carrier has not reported yet.
    pub events: Vec<CarrierEvent>,
    pub reader: Option<Waker>,
    /// The first thing that went wrong.
    pub failure: Option<Error>,
    /// Whether gen's test bytes have landed, and who waits for that.
    pub proof: Option<Result<()>>,
    pub prover: Option<Waker>,
    /// Whether, since the path last looked, anything came from the peer, and a receive ended.
    pub heard: bool,
    pub received: bool,
    /// The receives that are running.
    pub receiving: usize,
}

impl Mailbox {
    pub fn new(token: u64, news: Arc<AtomicBool>) -> Self {
        Self { token, mail: Mutex::default(), news }
    }

    pub fn open(&self) -> MutexGuard<'_, Mail> {
        lock(&self.mail)
    }

    pub fn report(&self, event: CarrierEvent) {
        let mut mail = self.open();
        mail.events.push(event);
        self.news.store(true, Ordering::Release);
        mail.reader.iter().for_each(Waker::wake_by_ref);
    }

    /// The first outcome counts.
    pub fn settle_proof(&self, outcome: Result<()>) {
        let mut mail = self.open();
        mail.proof.get_or_insert(outcome);
        mail.prover.take().into_iter().for_each(Waker::wake);
    }

    /// Returns whether this is the link's first failure.
    pub fn fail(&self, why: Error) -> bool {
        let mut mail = self.open();
        if mail.failure.is_some() {
            return false;
        }
        mail.failure = Some(why.clone());
        drop(mail);
        self.settle_proof(Err(why.clone()));
        self.report(CarrierEvent::Broken(why));
        true
    }

    pub fn failure(&self) -> Option<Error> {
        self.open().failure.clone()
    }
}
