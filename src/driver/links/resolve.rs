//! Looks names up on short-lived threads, because the system's resolver blocks.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::mpsc;
use std::task::Waker;

type Answer<T> = (T, io::Result<Vec<SocketAddr>>);

/// Each lookup's `T` comes back with its answer.
pub struct Resolver<T> {
    answers: mpsc::Receiver<Answer<T>>,
    sender: mpsc::Sender<Answer<T>>,
    driver: Waker,
}

impl<T: Send + 'static> Resolver<T> {
    pub fn new(driver: Waker) -> Self {
        let (sender, answers) = mpsc::channel();
        Self { answers, sender, driver }
    }

    pub fn look_up(&self, name: &str, asker: T) -> io::Result<()> {
        let (name, sender, driver) = (name.to_owned(), self.sender.clone(), self.driver.clone());
        let is_literal = name.parse::<SocketAddr>().is_ok();
        let look_up = move || {
            let _ = sender.send((asker, name.to_socket_addrs().map(Iterator::collect)));
            driver.wake();
        };
        if is_literal {
            look_up();
            return Ok(());
        }
        std::thread::Builder::new().name("kvferry-resolve".into()).spawn(look_up).map(drop)
    }

    pub fn answer(&self) -> Option<Answer<T>> {
        self.answers.try_recv().ok()
    }
}
