//! Looks names up on short-lived threads, because the system's resolver blocks.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, mpsc};
use std::task::Waker;

use crate::Cause;
use crate::error::from_os;
use crate::proto::link::LinkInput;

pub struct Resolver {
    answers: mpsc::Receiver<LinkInput>,
    sender: mpsc::Sender<LinkInput>,
    driver: Waker,
}

fn resolved(lookup: u64, result: io::Result<Vec<SocketAddr>>) -> LinkInput {
    LinkInput::Resolved {
        lookup,
        result: result.map_err(|why| from_os(Cause::Unreachable, "the lookup failed", &why)),
    }
}

impl Resolver {
    pub fn new(driver: Waker) -> Self {
        let (sender, answers) = mpsc::channel();
        Self { answers, sender, driver }
    }

    /// Returns the answer if it is known at once. Otherwise [`answer`](Self::answer) gives it.
    pub fn look_up(&self, lookup: u64, name: Arc<str>) -> Option<LinkInput> {
        if let Ok(literal) = name.parse() {
            return Some(resolved(lookup, Ok(vec![literal])));
        }
        let (sender, driver) = (self.sender.clone(), self.driver.clone());
        let look_up = move || {
            // The driver may have ended meanwhile.
            let _ = sender.send(resolved(lookup, name.to_socket_addrs().map(Iterator::collect)));
            driver.wake();
        };
        let spawned = std::thread::Builder::new().name("kvferry-resolve".into()).spawn(look_up);
        spawned.err().map(|why| resolved(lookup, Err(why)))
    }

    pub fn answer(&self) -> Option<LinkInput> {
        self.answers.try_recv().ok()
    }
}
