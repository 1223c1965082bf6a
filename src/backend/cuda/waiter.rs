//! A thread that sleeps on events, so that nothing else has to.
//!
//! A stream callback would do the same, but it holds up its stream until the host has run it.

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use super::context::{Context, Fault};
use super::stream::Event;
use crate::Result;
use crate::error::error;

/// Waits for events in the order given. Its thread ends after the last, once this is dropped.
#[derive(Debug)]
pub struct EventWaiter<T>(Sender<(Arc<Event>, T)>);

impl<T: Send + 'static> EventWaiter<T> {
    /// `then` gets each event's note and result, when the thread holds the event no more.
    pub fn spawn(
        context: &'static Context,
        then: impl Fn(T, Result<(), Fault>) + Send + 'static,
    ) -> Result<Self> {
        let (sender, events) = mpsc::channel::<(Arc<Event>, T)>();
        let run = move || {
            for (event, note) in events {
                let result = context.enter().and_then(|_entered| event.wait());
                drop(event);
                then(note, result);
            }
        };
        let thread = std::thread::Builder::new().name("kvferry-cuda".into()).spawn(run);
        thread.map_err(|cause| error!(Backend, "no thread to wait for CUDA events: {cause}"))?;
        Ok(Self(sender))
    }

    pub fn watch(&self, event: Arc<Event>, note: T) {
        // The thread outlives its sender unless `then` panics.
        let _ = self.0.send((event, note));
    }
}
