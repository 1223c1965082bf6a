//! The engine's own paged memory and its reference-counted blocks. kvferry only borrows them.

use std::cell::UnsafeCell;
use std::sync::{Arc, Mutex};

use kvferry::{Axis, Element, Layout, Memory, Pool, Region, Role, View};
use tokio::sync::Semaphore;

use crate::model::{HEAD_DIM, HEADS, LAYERS, WIDTH};

/// One token's keys and values, as `[layer][role][head * element]`.
pub type Entry = [[[f32; WIDTH]; 2]; LAYERS];

/// What a free block holds, so that reading one spoils the answer.
const POISON: Entry = [[[f32::NAN; WIDTH]; 2]; LAYERS];

pub struct Cache {
    entries: Box<[UnsafeCell<Entry>]>,
    pub block_tokens: usize,
    free: Mutex<Vec<u32>>,
    /// One permit for each free block. Requests queue here, in order of arrival.
    permits: Semaphore,
}

// SAFETY: entries are reached only through their one `Block`, by Rust's rules for references.
unsafe impl Sync for Cache {}

impl Cache {
    pub fn new(blocks: usize, block_tokens: usize) -> Arc<Self> {
        Arc::new(Self {
            entries: (0..blocks * block_tokens).map(|_| UnsafeCell::new(POISON)).collect(),
            block_tokens,
            free: Mutex::new((0..blocks as u32).collect()),
            permits: Semaphore::new(blocks),
        })
    }

    /// Describes this memory to kvferry. The pool keeps it alive.
    ///
    /// # Safety
    /// Call it once. A block must not be touched while it is claimed from the pool, nor written
    /// while it is shared with the pool.
    pub unsafe fn register(self: &Arc<Self>) -> kvferry::Result<Pool> {
        let axes = [Axis::Slot, Axis::Layer, Axis::Role, Axis::Head, Axis::Element];
        let shape = [self.entries.len(), LAYERS, 2, HEADS, HEAD_DIM].map(|length| length as u64);
        let strides = [LAYERS * 2 * WIDTH, 2 * WIDTH, WIDTH, HEAD_DIM, 1];
        let strides = strides.map(|stride| (stride * size_of::<f32>()) as u64);
        let view = View::new(Element::F32, &axes, &shape, &strides)?
            .holding(0..LAYERS as u32, [Role::Key, Role::Value])
            .with_heads(0..HEADS as u32, HEADS as u32);
        let group = view.group(Some(self.block_tokens as u32))?;
        let buffers = view.buffers(0, &group)?;

        let address = UnsafeCell::raw_get(self.entries.as_ptr()).cast();
        let bytes = size_of_val(&*self.entries) as u64;
        // SAFETY: the entries are initialised and live as long as this clone. The caller keeps
        // the engine away from blocks in flight.
        let region = unsafe { Region::from_raw(Memory::Host, address, bytes, self.clone())? };
        Pool::from_regions(Layout::new(vec![group], buffers)?, vec![region])
    }

    /// Waits until this many blocks are free, and takes them all at once.
    async fn allocate(self: &Arc<Self>, count: usize) -> Vec<Arc<Block>> {
        self.permits.acquire_many(count as u32).await.expect("it is never closed").forget();
        let mut free = self.free.lock().unwrap();
        let rest = free.len() - count;
        free.drain(rest..).map(|number| Arc::new(Block { cache: self.clone(), number })).collect()
    }

    /// Waits until every block is free.
    pub async fn emptied(self: &Arc<Self>) {
        self.allocate(self.entries.len() / self.block_tokens).await;
    }
}

/// It goes back to the free list when its last reference is dropped, on whichever thread.
pub struct Block {
    cache: Arc<Cache>,
    pub number: u32,
}

impl Block {
    fn cell(&self, slot: usize) -> &UnsafeCell<Entry> {
        let tokens = self.cache.block_tokens;
        &self.cache.entries[self.number as usize * tokens..][..tokens][slot]
    }

    fn entry(&self, slot: usize) -> &Entry {
        // SAFETY: the engine writes through `&mut self`, and kvferry only to a claimed block.
        unsafe { &*self.cell(slot).get() }
    }

    fn entry_mut(&mut self, slot: usize) -> &mut Entry {
        // SAFETY: this is the only reference, and a block that kvferry uses has another.
        unsafe { &mut *self.cell(slot).get() }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        (0..self.cache.block_tokens).for_each(|slot| *self.entry_mut(slot) = POISON);
        self.cache.free.lock().unwrap().push(self.number);
        self.cache.permits.add_permits(1);
    }
}

/// The cache of a run of tokens. A clone shares its blocks.
#[derive(Clone)]
pub struct Sequence {
    cache: Arc<Cache>,
    pub blocks: Vec<Arc<Block>>,
    pub tokens: usize,
}

impl Sequence {
    pub fn new(cache: &Arc<Cache>) -> Self {
        Self { cache: cache.clone(), blocks: Vec::new(), tokens: 0 }
    }

    /// Waits for blocks, until there is room for this many tokens in all.
    pub async fn reserve(&mut self, tokens: usize) {
        let missing = self.blocks_for(tokens).saturating_sub(self.blocks.len());
        self.blocks.extend(self.cache.allocate(missing).await);
    }

    pub fn blocks_for(&self, tokens: usize) -> usize {
        tokens.div_ceil(self.cache.block_tokens)
    }

    pub fn entry(&self, token: usize) -> &Entry {
        self.blocks[token / self.cache.block_tokens].entry(token % self.cache.block_tokens)
    }

    pub fn entry_mut(&mut self, token: usize) -> &mut Entry {
        let block = Arc::get_mut(&mut self.blocks[token / self.cache.block_tokens]);
        block.expect("a shared block is never written").entry_mut(token % self.cache.block_tokens)
    }
}
