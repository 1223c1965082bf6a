//! Wakes an event loop from any thread, without the GIL.

use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use pyo3::prelude::*;

use crate::blocking::lock;

/// `reader` has one byte to read exactly when `woken` is not empty.
struct Tokens {
    woken: Mutex<Vec<u64>>,
    reader: UnixStream,
    writer: UnixStream,
}

struct TokenWaker(Arc<Tokens>, u64);

impl Wake for TokenWaker {
    fn wake(self: Arc<Self>) {
        let mut woken = lock(&self.0.woken);
        if woken.is_empty() {
            // Both ends are open and the socket is empty, so this neither blocks nor fails.
            let _ = (&self.0.writer).write_all(&[0]);
        }
        woken.push(self.1);
    }
}

#[pyclass(frozen, module = "kvferry._native")]
pub struct LoopNotifier(Arc<Tokens>);

impl LoopNotifier {
    pub fn waker(&self, token: u64) -> Waker {
        Arc::new(TokenWaker(self.0.clone(), token)).into()
    }
}

#[pymethods]
impl LoopNotifier {
    #[new]
    fn new() -> PyResult<Self> {
        let (reader, writer) = UnixStream::pair()?;
        Ok(Self(Arc::new(Tokens { woken: Mutex::default(), reader, writer })))
    }

    fn fileno(&self) -> RawFd {
        self.0.reader.as_raw_fd()
    }

    fn take(&self) -> PyResult<Vec<u64>> {
        let mut woken = lock(&self.0.woken);
        if !woken.is_empty() {
            (&self.0.reader).read_exact(&mut [0])?;
        }
        Ok(std::mem::take(&mut woken))
    }
}
