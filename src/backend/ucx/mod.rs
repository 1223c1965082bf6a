//! Chunks as UCX active messages that the receiver accepts.
//!
//! Each link has a UCX worker of its own. On shared memory all of a worker's peers write to one
//! queue, which a peer that dies in mid-write blocks for good. And only a destroyed worker is sure
//! to take no more bytes from a peer.
//!
//! Each worker has a context of its own too. A failed send waits in the context's cache until
//! every other send of that memory has ended, and then calls into its worker, destroyed or not.

mod carrier;
mod connect_info;
mod context;
mod environment;
mod inbox;
mod lanes;
mod library;
mod port;
mod request;
mod settings;
mod sys;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::os::fd::{AsRawFd, RawFd};
use std::rc::{Rc, Weak};

use self::carrier::UcxCarrier;
use self::connect_info::UcxConnectInfo;
use self::context::UcxOptions;
use self::library::Ucp;
use self::port::Port;
use self::settings::Setting;
use super::Carrier;
use super::cuda::Device;
use crate::Result;
use crate::error::{ensure, error};

/// A rank's UCX: drives all of its links. It stays on the thread that opened it.
pub struct Worker {
    options: Rc<UcxOptions>,
    ports: RefCell<Vec<Weak<Port>>>,
}

/// One end of a link that has not met the other yet.
pub struct HalfLink {
    port: Rc<Port>,
    connect_info: UcxConnectInfo,
}

impl Worker {
    /// Loads UCX. With `loopback_only`, it uses no other network device unless the user names one.
    /// A device's context is left current on this thread.
    pub fn open(loopback_only: bool, device: Option<&Device>) -> Result<Self> {
        if let Some(device) = device {
            device.bind()?;
        }
        let is_set = |name: &str| std::env::var_os(name).is_some();
        Self::with(&settings::defaults(Ucp::get()?.version, loopback_only, is_set))
    }

    fn with(settings: &[Setting]) -> Result<Self> {
        Ok(Self { options: Rc::new(UcxOptions::new(settings)?), ports: RefCell::default() })
    }

    /// The library's version and path.
    pub fn describe(&self) -> String {
        self.options.ucp.describe()
    }

    /// Whether chunks may be in device memory.
    pub fn takes_device_memory(&self) -> bool {
        self.options.takes_device_memory
    }

    /// Becomes readable, after [`arm`](Self::arm), when there is work.
    pub fn descriptor(&self) -> RawFd {
        self.options.wakeups.as_raw_fd()
    }

    /// Does a bounded amount of work. Returns whether there was any.
    pub fn progress(&self) -> bool {
        let ports = self.ports.borrow();
        ports.iter().filter_map(Weak::upgrade).fold(false, |any, port| port.progress() | any)
    }

    /// The driver is about to sleep. Returns false if it should call `progress` again instead.
    pub fn arm(&self) -> bool {
        self.ports.borrow().iter().filter_map(Weak::upgrade).all(|port| port.arm())
    }

    /// Makes a context and a worker for a new link, which takes some milliseconds.
    pub fn half_link(&self) -> Result<HalfLink> {
        let token = getrandom::u64().map_err(|why| error!(Backend, "no random token: {why}"))?;
        let port = Rc::new(Port::open(self.options.clone())?);
        let connect_info = UcxConnectInfo { token, address: port.address()? };
        let mut ports = self.ports.borrow_mut();
        ports.retain(|port| port.strong_count() > 0);
        ports.push(Rc::downgrade(&port));
        Ok(HalfLink { port, connect_info })
    }
}

impl HalfLink {
    /// What the other end passes to [`join`](Self::join).
    pub fn connect_info(&self) -> Vec<u8> {
        self.connect_info.encode()
    }

    /// Starts connecting, without waiting for the peer.
    pub fn join(self, theirs: &[u8]) -> Result<Box<dyn Carrier>> {
        Ok(Box::new(self.connect(theirs)?))
    }

    fn connect(self, theirs: &[u8]) -> Result<UcxCarrier> {
        let peer = UcxConnectInfo::decode(theirs)?;
        ensure!(
            peer.token != self.connect_info.token,
            Protocol,
            "the peer sent our own UCX connect info back"
        );
        // Made of both ends, so a third party that joined one of them does not match.
        let token = self.connect_info.token ^ peer.token;
        let lanes = self.port.connect(&peer.address, token)?;
        Ok(UcxCarrier::new(self.port, token, lanes))
    }
}
