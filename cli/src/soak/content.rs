//! The model that a soak moves, and the bytes that each request should have.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::LazyLock;

use kvferry::{
    Buffer, Element, Filled, Geometry, Layout, Lease, Lifetime, Result, Role, Streaming, Tensor,
};
use serde::{Deserialize, Serialize};

pub const LAYERS: u32 = 4;
pub const MAX_TOKENS: u32 = 1536;
const HEADS: u32 = 4;
const HEAD_DIM: u32 = 64;

/// How many places a tensor may start at in [`NOISE`].
const STARTS: usize = 1 << 20;

/// The most bytes in one head of a request.
const HEAD_BYTES: usize = (MAX_TOKENS * HEAD_DIM * 2) as usize;

/// Every head is a stretch of this, so that making and checking one is a plain copy or compare.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; STARTS + HEADS as usize * HEAD_BYTES];
    fastrand::Rng::with_seed(0).fill(&mut noise);
    noise
});

/// Two full layers, a sliding window with sinks, and a replicated latent beside recurrent state.
pub fn model() -> Geometry {
    let window = |role| {
        Tensor::new(1, role, Element::Bf16, HEADS, HEAD_DIM)
            .with_lifetime(Lifetime::Window { tokens: 40, sinks: 3 })
    };
    Geometry::attention(3, HEADS, HEAD_DIM, Element::Bf16).with([
        window(Role::Key),
        window(Role::Value),
        Tensor::new(3, Role::Latent, Element::Bf16, 1, 72),
        Tensor::new(3, Role::State(0), Element::Bf16, HEADS, 100)
            .with_lifetime(Lifetime::Recurrent),
    ])
}

/// One request's bytes, on a rank that already has the first `cached` tokens.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Content {
    pub seed: u64,
    pub tokens: u32,
    pub cached: u32,
    /// The send's tokens, which set how far apart the heads lie in [`NOISE`].
    sent: u32,
    /// The send is longer. A prefix has no window or state, since ctx keeps only their last values.
    pub is_prefix: bool,
}

impl Content {
    pub fn new(seed: u64, tokens: u32) -> Self {
        Self { seed, tokens, cached: 0, sent: tokens, is_prefix: false }
    }

    /// Other bytes of the same shape, to overwrite released blocks with.
    pub fn scribble(self) -> Self {
        Self { seed: !self.seed, sent: self.tokens, ..self }
    }

    /// A buffer's heads of the whole send, as `[heads, tokens, head_dim]`.
    pub fn values(self, layout: &Layout, buffer: &Buffer) -> &'static [u8] {
        let mut hasher = DefaultHasher::new();
        (self.seed, buffer.layer, buffer.role).hash(&mut hasher);
        let head = head_bytes(layout, buffer, self.sent);
        let start = hasher.finish() as usize % STARTS + buffer.heads.start as usize * head;
        &NOISE[start..][..buffer.heads.len() * head]
    }

    fn heads(self, layout: &Layout, buffer: &Buffer) -> impl Iterator<Item = &'static [u8]> {
        self.values(layout, buffer).chunks(head_bytes(layout, buffer, self.sent))
    }

    /// Not for a prefix.
    pub fn write(self, layout: &Layout, lease: &mut Lease) -> Result<()> {
        let write = |it: &Buffer| lease.write(it.layer, it.role, self.values(layout, it));
        layout.buffers().iter().try_for_each(write)
    }

    /// Writes some layers' tokens. Recurrent state goes with the last token.
    pub fn write_part(
        self,
        layout: &Layout,
        stream: &mut Streaming,
        layers: Range<u32>,
        tokens: Range<u32>,
    ) -> Result<()> {
        for buffer in layout.buffers().iter().filter(|it| layers.contains(&it.layer)) {
            let tokens = match layout.groups()[buffer.group as usize].lifetime {
                Lifetime::Recurrent if tokens.end < self.tokens || tokens.is_empty() => continue,
                Lifetime::Recurrent => 0..1,
                _ => tokens.clone(),
            };
            let heads = self.heads(layout, buffer);
            let parts: Vec<_> = heads.map(|head| &head[bytes(buffer, &tokens)]).collect();
            stream.write(buffer.layer, buffer.role, tokens, &parts.concat())?;
        }
        Ok(())
    }

    /// The tokens that must arrive, worked out without the library's planner.
    fn kept(self, layout: &Layout, buffer: &Buffer) -> [Range<u32>; 2] {
        let group = &layout.groups()[buffer.group as usize];
        let first = self.cached - self.cached % group.tokens_per_block;
        match group.lifetime {
            Lifetime::Recurrent | Lifetime::Window { .. } if self.is_prefix => [0..0, 0..0],
            Lifetime::Recurrent => [0..1, 0..0],
            Lifetime::Window { tokens: window, sinks } => {
                let sinks = sinks.min(self.tokens);
                let recent = self.tokens.saturating_sub(window - 1).max(sinks).max(first);
                [first.min(sinks)..sinks, recent..self.tokens]
            }
            _ => [first..self.tokens, 0..0],
        }
    }

    /// Counts the bytes that differ.
    pub fn count_wrong(self, layout: &Layout, blocks: &Filled) -> Result<u64> {
        let mut wrong = 0;
        for buffer in layout.buffers() {
            let found = blocks.read(buffer.layer, buffer.role)?;
            let head = head_bytes(layout, buffer, self.tokens);
            wrong += found.len().abs_diff(buffer.heads.len() * head);
            for (found, expected) in found.chunks_exact(head).zip(self.heads(layout, buffer)) {
                for range in self.kept(layout, buffer).map(|tokens| bytes(buffer, &tokens)) {
                    let (found, expected) = (&found[range.clone()], &expected[range]);
                    if found != expected {
                        wrong += found.iter().zip(expected).filter(|(a, b)| a != b).count();
                    }
                }
            }
        }
        Ok(wrong as u64)
    }
}

fn head_bytes(layout: &Layout, buffer: &Buffer, tokens: u32) -> usize {
    let recurrent = layout.groups()[buffer.group as usize].lifetime == Lifetime::Recurrent;
    buffer.head_bytes() as usize * if recurrent { 1 } else { tokens as usize }
}

fn bytes(buffer: &Buffer, tokens: &Range<u32>) -> Range<usize> {
    let row = buffer.head_bytes() as usize;
    tokens.start as usize * row..tokens.end as usize * row
}
