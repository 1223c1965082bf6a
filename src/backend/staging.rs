//! Bounded scratch memory for chunks that cannot go straight from or to a pool.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use super::Pieces;
use super::cuda::Device;
use super::pages::Pages;
use crate::Result;
use crate::error::error;

const ALIGNMENT: u64 = 256;

#[derive(Debug)]
pub struct Arena {
    _memory: Box<dyn std::any::Any>,
    address: u64,
    bytes: u64,
    on_device: bool,
    /// The start and end of each part in use.
    used: RefCell<BTreeMap<u64, u64>>,
}

impl Arena {
    /// Ordinary host memory, which costs nothing until it is used.
    pub fn host(bytes: u64) -> Result<Rc<Self>> {
        let pages = Pages::anonymous(bytes)
            .map_err(|why| error!(Backend, "cannot allocate staging memory: {why}"))?;
        Ok(Self::over(pages.address(), pages, bytes, false))
    }

    /// Memory that kernels can reach: on the device, or else pinned on the host.
    pub fn cuda(device: &Arc<Device>, bytes: u64, on_device: bool) -> Result<Rc<Self>> {
        let memory =
            if on_device { device.allocate(bytes) } else { device.allocate_pinned(bytes) }?;
        Ok(Self::over(memory.address(), memory, bytes, on_device))
    }

    fn over(address: u64, memory: impl std::any::Any, bytes: u64, on_device: bool) -> Rc<Self> {
        let used = RefCell::default();
        Rc::new(Self { _memory: Box::new(memory), address, bytes, on_device, used })
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The lowest free part that is large enough, which is the likeliest to be in cache.
    pub fn take(self: &Rc<Self>, bytes: u64) -> Option<Staged> {
        let mut used = self.used.borrow_mut();
        let mut offset = 0;
        for (&start, &end) in used.iter() {
            if offset + bytes <= start {
                break;
            }
            offset = end.next_multiple_of(ALIGNMENT);
        }
        (offset + bytes <= self.bytes).then(|| {
            used.insert(offset, offset + bytes);
            Staged { arena: self.clone(), offset, bytes }
        })
    }
}

/// A part of an arena, free again once this is dropped.
#[derive(Debug)]
pub struct Staged {
    arena: Rc<Arena>,
    offset: u64,
    bytes: u64,
}

impl Staged {
    pub fn address(&self) -> u64 {
        self.arena.address + self.offset
    }

    pub fn pieces(&self) -> Pieces {
        Pieces {
            runs: vec![(self.address(), self.bytes as usize)],
            on_device: self.arena.on_device,
        }
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        self.arena.used.borrow_mut().remove(&self.offset);
    }
}
