//! Scratch memory for chunks that cannot go straight from or to a pool.
//!
//! A chunk that a stalled peer sits on cannot be taken back. So while such chunks fill an arena, it
//! adds spare host memory for the peers that still answer (R48).

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::cuda::Device;
use super::pages::Mmap;
use super::{Chores, Pieces};
use crate::Result;
use crate::error::error;

const ALIGNMENT: u64 = 256;

/// A part that has been in use for this long is taken to be a stalled peer's.
const STALLED_AFTER: Duration = Duration::from_millis(50);

const SMALLEST_SPARE: u64 = 4 << 20;

/// One allocation.
#[derive(Debug)]
struct Reserve {
    _memory: Box<dyn Any + Send>,
    address: u64,
    bytes: u64,
    on_device: bool,
}

impl Reserve {
    fn host(bytes: u64) -> Result<Self> {
        let pages = Mmap::anonymous(bytes)
            .map_err(|why| error!(Busy, "cannot allocate staging memory: {why}"))?;
        Ok(Self { address: pages.address(), _memory: Box::new(pages), bytes, on_device: false })
    }

    fn cuda(device: &Arc<Device>, bytes: u64, on_device: bool) -> Result<Self> {
        let memory =
            if on_device { device.allocate(bytes) } else { device.allocate_pinned(bytes) }?;
        Ok(Self { address: memory.address(), _memory: Box::new(memory), bytes, on_device })
    }
}

/// A reserve, and the parts of it that are in use.
#[derive(Debug)]
struct Parts {
    reserve: Reserve,
    /// Each part's start and end, and when it was taken.
    used: RefCell<BTreeMap<u64, (u64, Instant)>>,
    /// The smallest size that has found no room since a part was last freed.
    refused: Cell<u64>,
}

impl Parts {
    fn new(reserve: Reserve) -> Rc<Self> {
        Rc::new(Self { reserve, used: RefCell::default(), refused: Cell::new(u64::MAX) })
    }

    /// The lowest free part that is large enough, which is the likeliest to be in cache.
    fn take(self: &Rc<Self>, bytes: u64, now: Instant) -> Option<Staged> {
        if bytes >= self.refused.get() {
            return None;
        }
        let mut used = self.used.borrow_mut();
        let mut offset = 0;
        for (&start, &(end, _)) in used.iter() {
            if offset + bytes <= start {
                break;
            }
            offset = end.next_multiple_of(ALIGNMENT);
        }
        if offset + bytes > self.reserve.bytes {
            self.refused.set(bytes);
            return None;
        }
        used.insert(offset, (offset + bytes, now));
        Some(Staged { parts: self.clone(), offset, bytes })
    }

    fn stalled_bytes(&self, now: Instant) -> u64 {
        let used = self.used.borrow();
        let stalled = used.iter().filter(|(_, (_, since))| *since + STALLED_AFTER <= now);
        stalled.map(|(start, (end, _))| end - start).sum()
    }
}

#[derive(Debug)]
pub struct Arena {
    main: Rc<Parts>,
    spares: RefCell<Vec<Rc<Parts>>>,
    /// The device whose kernels must reach the spares.
    device: Option<Arc<Device>>,
    /// Pinning memory takes milliseconds, so a thread does it.
    pinning: RefCell<Option<JoinHandle<Result<Reserve>>>>,
    /// The last answer of `is_stalled`, which many links ask for at one instant.
    stalled: Cell<Option<(Instant, bool)>>,
}

impl Arena {
    /// Ordinary host memory, which costs nothing until it is used.
    pub fn host(bytes: u64) -> Result<Rc<Self>> {
        Ok(Self::over(Reserve::host(bytes)?, None))
    }

    /// Memory that kernels can reach: on the device, or else pinned on the host.
    pub async fn cuda(
        device: &Arc<Device>,
        bytes: u64,
        on_device: bool,
        chores: &Chores,
    ) -> Result<Rc<Self>> {
        let for_chore = device.clone();
        let reserve = chores.ask(move || Reserve::cuda(&for_chore, bytes, on_device)).await?;
        Ok(Self::over(reserve, Some(device.clone())))
    }

    fn over(reserve: Reserve, device: Option<Arc<Device>>) -> Rc<Self> {
        let (spares, pinning, stalled) = Default::default();
        Rc::new(Self { main: Parts::new(reserve), spares, device, pinning, stalled })
    }

    /// Where the memory that is no spare begins.
    pub fn address(&self) -> u64 {
        self.main.reserve.address
    }

    /// Its size without spares.
    pub fn bytes(&self) -> u64 {
        self.main.reserve.bytes
    }

    pub fn take(&self, bytes: u64, now: Instant) -> Option<Staged> {
        self.main.take(bytes, now)
    }

    /// False if [`take`](Self::take) is known to fail.
    pub fn may_have(&self, bytes: u64) -> bool {
        bytes < self.main.refused.get()
    }

    /// Whether stalled peers hold more than half of it.
    pub fn is_stalled(&self, now: Instant) -> bool {
        let known = self.stalled.get().filter(|known| known.0 == now).map(|known| known.1);
        let stalled = known.unwrap_or_else(|| self.main.stalled_bytes(now) > self.bytes() / 2);
        self.stalled.set(Some((now, stalled)));
        stalled
    }

    /// Takes spare memory. If there is none yet, it starts to add some, and the caller tries again.
    pub fn take_spare(&self, bytes: u64, now: Instant) -> Option<Staged> {
        let mut spares = self.spares.borrow_mut();
        if let Some(staged) = spares.iter().find_map(|parts| parts.take(bytes, now)) {
            return Some(staged);
        }
        // Each spare doubles them, so that few are needed.
        let size = spares.iter().map(|parts| parts.reserve.bytes).sum::<u64>();
        let reserve = self.allocate(size.max(2 * bytes).max(SMALLEST_SPARE))?;
        let reserve = reserve.inspect_err(|error| tracing::debug!(%error, "no spare staging"));
        spares.push(Parts::new(reserve.ok()?));
        spares.last()?.take(bytes, now)
    }

    fn allocate(&self, bytes: u64) -> Option<Result<Reserve>> {
        let Some(device) = self.device.clone() else { return Some(Reserve::host(bytes)) };
        let mut pinning = self.pinning.borrow_mut();
        if pinning.is_none() {
            *pinning = helper().spawn(move || Reserve::cuda(&device, bytes, false)).ok();
        }
        pinning.take_if(|thread| thread.is_finished())?.join().ok()
    }

    /// Frees the spares that are unused, once the stall is over.
    pub fn trim(&self, now: Instant) {
        let (mut spares, mut pinning) = (self.spares.borrow_mut(), self.pinning.borrow_mut());
        if (spares.is_empty() && pinning.is_none()) || self.is_stalled(now) {
            return;
        }
        let unused = spares.extract_if(.., |parts| Rc::strong_count(parts) == 1);
        let unused: Vec<_> = unused.filter_map(Rc::into_inner).map(|it| it.reserve).collect();
        let unclaimed = pinning.take();
        if !unused.is_empty() || unclaimed.is_some() {
            // Freeing pinned memory waits for the device.
            let _ = helper().spawn(move || drop((unused, unclaimed)));
        }
    }
}

fn helper() -> std::thread::Builder {
    std::thread::Builder::new().name("kvferry-staging".into())
}

/// A part of an arena, free again once this is dropped.
#[derive(Debug)]
pub struct Staged {
    parts: Rc<Parts>,
    offset: u64,
    bytes: u64,
}

impl Staged {
    pub fn address(&self) -> u64 {
        self.parts.reserve.address + self.offset
    }

    pub fn pieces(&self) -> Pieces {
        Pieces {
            runs: vec![(self.address(), self.bytes as usize)],
            on_device: self.parts.reserve.on_device,
        }
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        self.parts.used.borrow_mut().remove(&self.offset);
        self.parts.refused.set(u64::MAX);
    }
}
