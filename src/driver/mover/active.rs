//! The links that may have work, so that a turn costs nothing for the others.

use std::cmp::Reverse;
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use crate::backend::lock;

/// A link that is woken takes part in the rest of this turn and in all of the next.
#[derive(Default)]
pub struct ActiveLinks {
    /// Each one and the last turn in which it was woken, in ascending order.
    links: Vec<(u64, u64)>,
    turn: u64,
    /// The links that their carriers have woken.
    signalled: Arc<Mutex<Vec<u64>>>,
}

struct LinkWaker(u64, Arc<Mutex<Vec<u64>>>);

impl Wake for LinkWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        lock(&self.1).push(self.0);
    }
}

impl ActiveLinks {
    pub fn wake(&mut self, link: u64) {
        match self.links.binary_search_by_key(&link, |it| it.0) {
            Ok(place) => self.links[place].1 = self.turn,
            Err(place) => self.links.insert(place, (link, self.turn)),
        }
    }

    pub fn wake_all(&mut self, links: impl Iterator<Item = u64>) {
        self.links.extend(links.map(|link| (link, self.turn)));
        self.links.sort_unstable_by_key(|&(link, last)| (link, Reverse(last)));
        self.links.dedup_by_key(|it| it.0);
    }

    pub fn remove(&mut self, link: u64) {
        self.links.retain(|it| it.0 != link);
    }

    pub fn count(&self) -> usize {
        self.links.len()
    }

    /// For a carrier. It does not wake the driver.
    pub fn waker(&self, link: u64) -> Waker {
        Arc::new(LinkWaker(link, self.signalled.clone())).into()
    }

    pub fn collect_signals(&mut self) {
        let links = std::mem::take(&mut *lock(&self.signalled));
        links.into_iter().for_each(|link| self.wake(link));
    }

    /// The first active link from `cursor` on, which then moves past it. So a walk may wake links.
    pub fn next(&self, cursor: &mut u64) -> Option<u64> {
        let &(link, _) = self.links.get(self.links.partition_point(|it| it.0 < *cursor))?;
        *cursor = link + 1;
        Some(link)
    }

    pub fn end_turn(&mut self) {
        self.links.retain(|&(_, last)| last >= self.turn);
        self.turn += 1;
    }
}
