//! Registered memory for the test bytes, of the same kind as a link's staging.

use std::sync::{Arc, Mutex};

use super::context::UcpContext;
use crate::backend::cuda::Device;
use crate::backend::pages::Mmap;
use crate::backend::{Pieces, lock, sample};
use crate::error::error;
use crate::{Result, Side};

/// Slots are allocated this many bytes at a time, and kept until the context ends.
const BLOCK: u64 = 2 << 20;

pub struct Samples {
    context: Arc<UcpContext>,
    device: Option<Arc<Device>>,
    /// On the host, and on the device.
    free: Mutex<[Vec<u64>; 2]>,
    sources: Mutex<[Option<u64>; 2]>,
}

/// On ctx the test bytes, which all links share. On gen a cleared place for them.
pub struct Sample {
    samples: Arc<Samples>,
    address: u64,
    on_device: bool,
    is_lent: bool,
}

impl Samples {
    pub fn new(context: Arc<UcpContext>, device: Option<Arc<Device>>) -> Self {
        Self { context, device, free: Mutex::default(), sources: Mutex::default() }
    }

    /// It may wait for the device.
    pub fn take(self: &Arc<Self>, side: Side, on_device: bool) -> Result<Sample> {
        let is_lent = side == Side::Gen;
        let address = match is_lent {
            true => self.filled(on_device, &vec![0; sample::BYTES])?,
            false => self.source(on_device)?,
        };
        Ok(Sample { samples: self.clone(), address, on_device, is_lent })
    }

    /// The address of the test bytes.
    pub fn source(&self, on_device: bool) -> Result<u64> {
        match &mut lock(&self.sources)[usize::from(on_device)] {
            Some(address) => Ok(*address),
            none => Ok(*none.insert(self.filled(on_device, &sample::bytes())?)),
        }
    }

    fn device(&self, on_device: bool) -> Option<&Arc<Device>> {
        self.device.as_ref().filter(|_| on_device)
    }

    fn filled(&self, on_device: bool, bytes: &[u8]) -> Result<u64> {
        let free = lock(&self.free)[usize::from(on_device)].pop();
        let address = free.map_or_else(|| self.grow(on_device), Ok)?;
        // SAFETY: the slot has a sample's size, and was free.
        unsafe {
            match self.device(on_device) {
                Some(device) => device.write(address, bytes)?,
                None => (address as *mut u8).copy_from(bytes.as_ptr(), bytes.len()),
            }
        }
        Ok(address)
    }

    /// Adds a block, and returns its first slot.
    fn grow(&self, on_device: bool) -> Result<u64> {
        let (address, owner): (_, Box<dyn Send>) = match self.device(on_device) {
            Some(device) => device.allocate(BLOCK).map(|it| (it.address(), Box::new(it) as _)),
            None => Mmap::anonymous(BLOCK)
                .map(|it| (it.address(), Box::new(it) as _))
                .map_err(|why| error!(Backend, "{why}")),
        }
        .map_err(|why| error!(Busy, "no memory for test bytes: {}", why.detail()))?;
        // SAFETY: the context keeps the owner.
        unsafe { self.context.register(address, BLOCK, on_device, owner) }?;
        let others = (address..address + BLOCK).step_by(sample::BYTES).skip(1);
        lock(&self.free)[usize::from(on_device)].extend(others);
        Ok(address)
    }
}

impl Sample {
    pub fn pieces(&self) -> Pieces {
        Pieces { runs: vec![(self.address, sample::BYTES)], on_device: self.on_device }
    }

    /// For after the receive has ended. It may wait for the device.
    pub fn check(&self) -> Result<()> {
        let mut landed = vec![0; sample::BYTES];
        // SAFETY: the slot has that size, and nothing writes it any more.
        unsafe {
            match self.samples.device(self.on_device) {
                Some(device) => device.read(self.address, &mut landed)?,
                None => landed.as_mut_ptr().copy_from(self.address as *const u8, landed.len()),
            }
        }
        sample::check(&landed)
    }
}

impl Drop for Sample {
    fn drop(&mut self) {
        if self.is_lent {
            lock(&self.samples.free)[usize::from(self.on_device)].push(self.address);
        }
    }
}
