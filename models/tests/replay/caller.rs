//! The subject's caller, which uses the public interface alone.

use std::collections::HashMap;
use std::sync::Arc;

use kvferry::internals::proto::{Attempt, Finished, Part, Submission};
use kvferry::{
    Aux, Error, Failed, Readiness, ReceiveRequest, Receiving, RequestId, Role, SendRequest,
    Sending, Side, State, Streaming, Transceiver, Trigger,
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
    triggers: HashMap<Attempt, Trigger>,
    pub transceiver: Arc<Transceiver>,
}

fn failure<B>(failed: Failed<B>) -> (Error, bool) {
    (failed.error().clone(), failed.is_quarantined())
}

impl Caller {
    pub fn new(transceiver: Transceiver) -> Self {
        Self { handles: HashMap::new(), triggers: HashMap::new(), transceiver: transceiver.into() }
    }

    /// The model refused the request if it has no `attempt`.
    pub fn submit(&mut self, submission: &Submission, attempt: Option<Attempt>, ctx: &str) {
        let (Submission::Send { tables, .. } | Submission::Receive { tables, .. }) = submission;
        let lease = self.transceiver.pool().claim(1, tables.to_vec()).expect("the block is free");
        let (readiness, trigger) = Readiness::manual();
        let opened = match submission {
            &Submission::Send { id, .. } => {
                let opened = self.transceiver.respond_and_stream(SendRequest::unfilled(id, lease));
                opened.map(Handle::Streaming).map_err(failure)
            }
            Submission::Receive { ticket, .. } => {
                let request = ReceiveRequest::new(likeness::readdress(ticket, ctx), lease);
                let opened = self.transceiver.request_and_receive_async(request.after(readiness));
                opened.map(Handle::Receiving).map_err(failure)
            }
        };
        assert_eq!(opened.is_ok(), attempt.is_some(), "{:?}", opened.err());
        if let Some((attempt, handle)) = attempt.zip(opened.ok()) {
            self.handles.insert(attempt, (submission.key().1, handle));
            self.triggers.insert(attempt, trigger);
        }
    }

    pub fn fire(&mut self, attempt: Attempt) {
        self.triggers.remove(&attempt).unwrap().fire();
    }

    /// Writes one layer's row for each gen rank, and marks it ready through an event.
    pub fn produce(&mut self, attempt: Attempt, ready: (&Part, Option<Aux>), rows: &[[u8; 4]]) {
        let Some((id, Handle::Streaming(mut stream))) = self.handles.remove(&attempt) else {
            panic!("{attempt:?} is no open stream");
        };
        for row @ &[_, _, reader, layer] in rows {
            stream.write(layer.into(), Role::Other(reader.into()), 0..1, row).unwrap();
        }
        let ((part, aux), (readiness, trigger)) = (ready, Readiness::manual());
        let handle = if *part == Part::ALL {
            Handle::Sending(stream.finish(aux, Some(readiness)))
        } else {
            stream.mark_ready(part.layers.clone(), part.tokens, Some(readiness));
            Handle::Streaming(stream)
        };
        trigger.fire();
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
