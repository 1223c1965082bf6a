//! The two all-gathers: the built-in one, and a relay to one written in Python.

use std::error::Error;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::time::Duration;

use kvferry::{AllGather, TcpAllGather};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::arguments::{self, Object, named};
use crate::blocking::{interruptibly, lock};
use crate::error::{Result, invalid};

type Answer = std::result::Result<Vec<Vec<u8>>, Box<dyn Error + Send + Sync>>;

/// `None` ends the relay.
type Question = Option<(Vec<u8>, Duration)>;

/// Rust's end of a relay. It keeps to the timeout even if the Python all-gather does not.
pub struct Relayed {
    rank: u32,
    size: u32,
    questions: Sender<Question>,
    answers: Receiver<Answer>,
    interrupter: Waker,
}

const LEFT: &str = "this rank has left its team";

/// Answers in Python's place, so that shutdown never waits for a Python all-gather.
struct Interrupter(Sender<Answer>);

impl Wake for Interrupter {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(Err(LEFT.into()));
    }
}

impl AllGather for Relayed {
    fn rank(&self) -> u32 {
        self.rank
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn all_gather(&mut self, value: &[u8], timeout: Duration) -> Answer {
        self.questions.send(Some((value.to_vec(), timeout))).map_err(|_| LEFT)?;
        self.answers.recv_timeout(timeout).map_err(|why| match why {
            RecvTimeoutError::Timeout => "no answer in time",
            RecvTimeoutError::Disconnected => LEFT,
        })?
    }

    fn interrupter(&self) -> Option<Waker> {
        Some(self.interrupter.clone())
    }
}

impl Drop for Relayed {
    fn drop(&mut self) {
        let _ = self.questions.send(None);
    }
}

/// Python's end of a relay, which one Python thread serves.
#[pyclass(frozen, module = "kvferry._native")]
pub struct Relay {
    questions: Mutex<Receiver<Question>>,
    closer: Sender<Question>,
    answers: Sender<Answer>,
}

#[pymethods]
impl Relay {
    #[staticmethod]
    fn open(rank: Object<'_>, size: Object<'_>) -> Result<(Self, Communicator)> {
        let (rank, size) = (named("rank", &rank)?, named("size", &size)?);
        let ((closer, questions), (answers, answered)) = (channel(), channel());
        let interrupter = Arc::new(Interrupter(answers.clone())).into();
        let far = Relayed { rank, size, questions: closer.clone(), answers: answered, interrupter };
        let near = Self { questions: Mutex::new(questions), closer, answers };
        Ok((near, Communicator::of(Gatherer::Relayed(far))))
    }

    fn next(&self, py: Python<'_>) -> Option<(Vec<u8>, f64)> {
        let (value, timeout) = py.detach(|| lock(&self.questions).recv().ok())??;
        Some((value, timeout.as_secs_f64()))
    }

    fn answer(&self, values: Vec<PyBackedBytes>) {
        let _ = self.answers.send(Ok(values.iter().map(|value| value.to_vec()).collect()));
    }

    fn close(&self, why: String) {
        let _ = self.answers.send(Err(why.into()));
        let _ = self.closer.send(None);
    }
}

pub enum Gatherer {
    Tcp(TcpAllGather),
    Relayed(Relayed),
}

/// An all-gather, until a transceiver takes it.
#[pyclass(frozen, module = "kvferry._native")]
pub struct Communicator(Mutex<Option<Gatherer>>);

impl Communicator {
    fn of(gatherer: Gatherer) -> Self {
        Self(Mutex::new(Some(gatherer)))
    }

    pub fn take(&self) -> Result<Gatherer> {
        lock(&self.0).take().ok_or_else(|| invalid("another transceiver has this team".into()))
    }
}

#[pymethods]
impl Communicator {
    #[staticmethod]
    fn join(
        address: String,
        rank: Object<'_>,
        size: Object<'_>,
        config: Object<'_>,
    ) -> Result<Self> {
        let (py, config) = (config.py(), arguments::config(&config)?);
        let (rank, size) = (named("rank", &rank)?, named("size", &size)?);
        let joined = interruptibly(py, move || TcpAllGather::join(&address, rank, size, &config))?;
        Ok(Self::of(Gatherer::Tcp(joined)))
    }
}

#[pyclass(frozen, module = "kvferry._native")]
pub struct Rendezvous {
    #[pyo3(get)]
    address: String,
    listener: Mutex<Option<kvferry::Rendezvous>>,
}

#[pymethods]
impl Rendezvous {
    #[new]
    fn new(address: String, config: Object<'_>) -> Result<Self> {
        let (py, config) = (config.py(), arguments::config(&config)?);
        let bound = interruptibly(py, move || kvferry::Rendezvous::bind(&address, &config))?;
        Ok(Self { address: bound.address().to_string(), listener: Mutex::new(Some(bound)) })
    }

    fn accept(&self, size: Object<'_>) -> Result<Communicator> {
        let (py, size) = (size.py(), named("size", &size)?);
        let used = || invalid("this rendezvous has already accepted its team".into());
        let listener = lock(&self.listener).take().ok_or_else(used)?;
        Ok(Communicator::of(Gatherer::Tcp(interruptibly(py, move || listener.accept(size))?)))
    }
}
