//! The subject's caller, which uses the public interface alone.

use std::collections::HashMap;
use std::sync::Arc;

use kvferry::internals::proto::{Attempt, Direction, Finished, Part, Submission};
use kvferry::{
    Aux, Error, Failed, Hold, Readiness, ReceiveRequest, Receiving, RequestId, Role, SendRequest,
    Sending, Side, State, Streaming, Ticket, Transceiver, Trigger,
};
use kvferry_models::Lease;

use crate::likeness;

enum Handle {
    Receiving(Receiving),
    Streaming(Streaming),
    Sending(Sending),
}

impl Handle {
    fn state(&self) -> State {
        match self {
            Self::Receiving(it) => it.state(),
            Self::Streaming(it) => it.state(),
            Self::Sending(it) => it.state(),
        }
    }
}

pub struct Caller {
    handles: HashMap<Attempt, (RequestId, Handle)>,
    /// Each request's readiness event, until it has fired.
    triggers: HashMap<Attempt, Trigger>,
    holds: HashMap<Attempt, Hold>,
    pub transceiver: Arc<Transceiver>,
}

fn failure<B>(failed: Failed<B>) -> (Error, bool) {
    (failed.error().clone(), failed.is_quarantined())
}

impl Caller {
    pub fn new(transceiver: Transceiver) -> Self {
        let (handles, triggers, holds) = Default::default();
        Self { handles, triggers, holds, transceiver: transceiver.into() }
    }

    pub fn has_handle(&self, attempt: Attempt) -> bool {
        self.handles.contains_key(&attempt)
    }

    /// The model refused the request if it has no `attempt`.
    pub fn submit(&mut self, submission: &Submission, attempt: Option<Attempt>, ctx: &str) {
        let Submission { id, tables, direction, .. } = submission;
        let lease = self.transceiver.pool().claim(1, tables.to_vec()).expect("the block is free");
        let (readiness, trigger) = Readiness::manual();
        let opened = match direction {
            Direction::Send { receivers, .. } => {
                let request = SendRequest::unfilled(*id, lease).after(readiness);
                let request = receivers.iter().copied().fold(request, SendRequest::with_receivers);
                self.transceiver.respond_and_stream(request).map(Handle::Streaming).map_err(failure)
            }
            Direction::Receive { ticket, .. } => {
                let request = ReceiveRequest::new(likeness::readdress(ticket, ctx), lease);
                let request = request.with_id(*id).after(readiness);
                let opened = self.transceiver.request_and_receive_async(request);
                opened.map(Handle::Receiving).map_err(failure)
            }
        };
        assert_eq!(opened.is_ok(), attempt.is_some(), "{:?}", opened.err());
        if let Some((attempt, handle)) = attempt.zip(opened.ok()) {
            self.handles.insert(attempt, (*id, handle));
            self.triggers.insert(attempt, trigger);
        }
    }

    /// The model refused the hold if it has no `attempt`.
    pub fn hold(&mut self, ticket: Ticket, receive: Option<RequestId>, attempt: Option<Attempt>) {
        let held = match receive {
            Some(id) => self.transceiver.hold_as(ticket, id),
            None => self.transceiver.hold(ticket),
        };
        assert_eq!(held.is_ok(), attempt.is_some(), "{held:?}");
        self.holds.extend(attempt.zip(held.ok()));
    }

    pub fn release(&mut self, hold: Attempt) {
        self.holds.remove(&hold).unwrap().release();
    }

    /// A hold that the caller has not released shows the model's reason for its end.
    pub fn assert_hold_ended(&self, hold: Attempt, model: Option<&Error>) {
        if let Some(hold) = self.holds.get(&hold) {
            assert_eq!(hold.error().map(likeness::cause), model.map(likeness::cause));
        }
    }

    fn take_stream(&mut self, attempt: Attempt) -> (RequestId, Streaming) {
        let Some((id, Handle::Streaming(stream))) = self.handles.remove(&attempt) else {
            panic!("{attempt:?} is no open stream");
        };
        (id, stream)
    }

    /// Gives a stream a further event.
    pub fn await_event(&mut self, attempt: Attempt) {
        let ((id, mut stream), (event, trigger)) = (self.take_stream(attempt), Readiness::manual());
        stream.mark_ready(0..0, 0, Some(event));
        self.handles.insert(attempt, (id, Handle::Streaming(stream)));
        self.triggers.insert(attempt, trigger);
    }

    pub fn fire(&mut self, attempt: Attempt) {
        self.triggers.remove(&attempt).unwrap().fire();
    }

    /// Writes one layer's row for each gen rank, and marks it ready.
    pub fn produce(&mut self, attempt: Attempt, part: &Part, aux: Option<Aux>, rows: &[[u8; 4]]) {
        let (id, mut stream) = self.take_stream(attempt);
        for row @ &[_, _, reader, layer] in rows {
            stream.write(layer.into(), Role::Other(reader.into()), 0..1, row).unwrap();
        }
        let handle = if *part == Part::ALL {
            Handle::Sending(stream.finish(aux, None))
        } else {
            stream.mark_ready(part.layers.clone(), part.tokens, None);
            Handle::Streaming(stream)
        };
        self.handles.insert(attempt, (id, handle));
    }

    pub fn cancel(&self, side: Side, attempt: Attempt) {
        assert!(self.transceiver.cancel_request(side, self.handles[&attempt].0));
    }

    pub fn abandon(&mut self, attempt: Attempt) {
        self.handles.remove(&attempt).unwrap();
    }

    pub fn abandon_all(&mut self) {
        self.handles.clear();
        self.triggers.clear();
        self.holds.clear();
    }

    /// Takes a final state, which must be the model's, and frees its block. Returns the layers of a
    /// completed receive.
    pub fn conclude(&mut self, model: &Finished<Lease>) -> Option<Vec<Vec<u8>>> {
        let (_, handle) = self.handles.remove(&model.attempt)?;
        assert_ne!(handle.state(), State::InProgress);
        let sent = |sending: Sending| sending.wait().map(|_| None).map_err(failure);
        let ended = match handle {
            Handle::Receiving(it) => it.wait().map(Some).map_err(failure),
            Handle::Streaming(it) => sent(it.cancel()),
            Handle::Sending(it) => sent(it),
        };
        let like = |error: &Error, lost| (likeness::cause(error), error.origin(), lost);
        assert_eq!(
            ended.as_ref().err().map(|(error, quarantined)| like(error, *quarantined)),
            model.result.as_ref().err().map(|error| like(error, model.lease.is_none())),
        );
        let received = ended.ok()??;
        let aux = model.result.clone().unwrap();
        assert_eq!(received.aux(), &*aux.unwrap_or_default());
        let buffers = self.transceiver.pool().layout().buffers().iter();
        Some(buffers.map(|it| received.blocks().read(it.layer, it.role).unwrap()).collect())
    }

    pub fn assert_in_progress(&self) {
        assert!(self.handles.values().all(|(_, handle)| handle.state() == State::InProgress));
    }
}
