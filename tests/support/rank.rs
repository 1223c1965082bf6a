//! One rank: a transceiver, an engine's block allocator, and the image that its pool must match.

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::{Mutex, MutexGuard};

use kvferry::{
    Filled, Layout, Lease, Lifetime, Memory, Pool, ReceiveRequest, Receiving, Region, RequestId,
    SendRequest, Sending, Ticket, Transceiver,
};

use super::oracle::{BLANK, Image, Tables, dense, entries, extent, is_kept};

/// Where a pool's memory comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// Host memory that kvferry allocates.
    Host,
    /// Host memory that the engine owns, at an odd address. Peers cannot map it.
    Engine,
    /// GPU 0.
    Cuda,
}

/// Bytes after each region's last value, which catch an overrun.
const MARGIN: u64 = 64;

/// A pool that is [`BLANK`] all over.
pub fn pool(layout: Layout, storage: Storage) -> Pool {
    let region = |bytes: u64| {
        let mut region = match storage {
            Storage::Host => Region::allocate(Memory::Host, bytes),
            Storage::Cuda => Region::allocate(Memory::Cuda(0), bytes),
            Storage::Engine => {
                let mut memory = vec![0u8; bytes as usize + 1];
                // SAFETY: the region owns the vector, whose bytes stay where they are.
                unsafe { Region::from_raw(Memory::Host, memory.as_mut_ptr().add(1), bytes, memory) }
            }
        }?;
        region.fill(BLANK).map(|()| region)
    };
    let regions = layout.region_sizes().into_iter().map(|bytes| region(bytes + MARGIN).unwrap());
    Pool::from_regions(layout, regions.collect()).unwrap()
}

pub struct Rank {
    pub index: usize,
    transceiver: Transceiver,
    image: Mutex<Image>,
    /// Each group's blocks, shuffled. They are handed out in turn, round and round.
    blocks: Mutex<Vec<VecDeque<u32>>>,
}

impl Deref for Rank {
    type Target = Transceiver;

    fn deref(&self) -> &Transceiver {
        &self.transceiver
    }
}

impl Rank {
    /// The transceiver's pool must be as [`pool`] made it.
    pub fn new(index: usize, transceiver: Transceiver) -> Self {
        let pool = transceiver.pool();
        let image = Image::blank(pool.layout(), pool.regions().iter().map(Region::bytes));
        let mut random = fastrand::Rng::with_seed(index as u64 + pool.regions()[0].bytes());
        let shuffled = |group: &kvferry::Group| {
            let mut blocks: Vec<u32> = (0..group.blocks).collect();
            random.shuffle(&mut blocks);
            blocks.into()
        };
        let blocks = Mutex::new(pool.layout().groups().iter().map(shuffled).collect());
        Self { index, transceiver, image: Mutex::new(image), blocks }
    }

    pub fn image(&self) -> MutexGuard<'_, Image> {
        self.image.lock().unwrap()
    }

    /// Chooses blocks for a request whose first `cached` tokens this rank already has.
    pub fn tables(&self, cached: u32, tokens: u32) -> Tables {
        let mut blocks = self.blocks.lock().unwrap();
        let table = |(index, group): (u32, &kvferry::Group)| {
            let blocks = &mut blocks[group.shares_blocks_with.unwrap_or(index) as usize];
            let (size, end) = (group.tokens_per_block, extent(group, tokens));
            let entry = |position: u32| {
                let (first, last) = (position * size, (position + 1) * size);
                let needed = position % group.stripe.count == group.stripe.index
                    && (last > cached || group.lifetime == Lifetime::Recurrent)
                    && (first..last.min(end)).any(|token| is_kept(group, tokens, token));
                needed.then(|| {
                    blocks.rotate_right(1);
                    blocks[0]
                })
            };
            (0..end.div_ceil(size)).map(entry).collect()
        };
        (0..).zip(self.pool().layout().groups()).map(table).collect()
    }

    /// Blocks of which the image expects nothing yet.
    pub fn lease(&self, cached: u32, tokens: u32) -> Lease {
        self.pool().claim(tokens, self.tables(cached, tokens)).unwrap()
    }

    /// Blocks that hold the values of the request numbered `content`.
    pub fn prefill(&self, content: u64, tokens: u32) -> Filled {
        let (mut lease, layout) = (self.lease(0, tokens), self.pool().layout());
        for buffer in layout.buffers() {
            let all = entries(buffer, &layout.groups()[buffer.group as usize], 0..tokens);
            lease.write(buffer.layer, buffer.role, &dense(content, buffer, all)).unwrap();
        }
        self.image().paint(content, tokens, lease.tables());
        lease.into_filled()
    }

    /// Prefills and sends a request whose content is numbered by its id.
    pub fn send(&self, id: RequestId, tokens: u32) -> Sending {
        self.respond_and_send_async(SendRequest::new(id, self.prefill(id, tokens))).unwrap()
    }

    pub fn request(&self, ticket: &Ticket, tokens: u32) -> ReceiveRequest {
        ReceiveRequest::new(ticket.clone(), self.lease(0, tokens))
    }

    pub fn receive(&self, ticket: &Ticket, tokens: u32) -> Receiving {
        self.request_and_receive_async(self.request(ticket, tokens)).unwrap()
    }

    /// Expects these blocks to hold the request numbered `content`.
    pub fn expect(&self, content: u64, blocks: &Filled) {
        self.image().paint(content, blocks.tokens(), blocks.tables());
    }

    /// Frees a failed receive's blocks, and expects them to stay as they are from now on.
    pub fn write_off(&self, lease: Lease) {
        let blocks = lease.into_filled();
        self.image().adopt(blocks.tokens(), blocks.tables(), &self.dump());
    }

    /// Every region's bytes. No lease or receive may be open.
    pub fn dump(&self) -> Vec<Vec<u8>> {
        (0..self.pool().regions().len()).map(|region| self.pool().dump(region).unwrap()).collect()
    }

    /// Checks every byte of the pool.
    #[track_caller]
    pub fn check(&self) {
        let compared = self.image().compare(&self.dump());
        assert_eq!(compared, Ok(()), "rank {} has a wrong byte", self.index);
    }

    /// Checks that no request is open and no block is held.
    #[track_caller]
    pub fn assert_idle(&self) {
        let (status, held) = (self.status(), self.pool().usage().held);
        let idle = status.requests.is_empty() && status.quarantined.is_empty() && held == 0;
        assert!(idle, "rank {} holds {held} blocks, and has {status}", self.index);
    }
}
