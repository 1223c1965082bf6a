//! What every byte of a pool must be. It reads a layout's fields and calls nothing of the planner.

use std::ops::Range;
use std::sync::LazyLock;

use kvferry::{Buffer, Group, Layout, Lifetime, Role};

/// Every byte of a new pool.
pub const BLANK: u8 = 0xA5;

pub type Tables = Vec<Vec<Option<u32>>>;

/// Rows are cut from this, which keeps large caches fast in a debug build.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; 2 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise
});

/// The value of one head and token in the request numbered `content`.
fn row(content: u64, buffer: &Buffer, head: u32, token: u32) -> &'static [u8] {
    let role = match buffer.role {
        Role::State(section) => 1000 + u64::from(section),
        Role::Other(number) => 100_000 + u64::from(number),
        named => [Role::Key, Role::Value, Role::Latent, Role::KeyScale, Role::ValueScale]
            .iter()
            .take_while(|&&role| role != named)
            .count() as u64,
    };
    let mut hash = content;
    for part in [buffer.layer.into(), role, head.into(), token.into(), 0] {
        hash = (hash ^ (hash >> 29)).wrapping_mul(0x9E37_79B9_7F4A_7C15).wrapping_add(part);
    }
    let bytes = (buffer.head_dim * buffer.element.bits() / 8) as usize;
    &NOISE[(hash >> 44) as usize..][..bytes]
}

/// Some [`entries`] of a buffer, as `Lease::write` takes them.
pub fn dense(content: u64, buffer: &Buffer, tokens: Range<u32>) -> Vec<u8> {
    let mut values = Vec::new();
    for head in buffer.heads.clone() {
        tokens
            .clone()
            .for_each(|token| values.extend_from_slice(row(content, buffer, head, token)));
    }
    values
}

/// The length of a group's token axis.
pub fn extent(group: &Group, tokens: u32) -> u32 {
    if group.lifetime == Lifetime::Recurrent { 1 } else { tokens }
}

/// The tokens of one entry of a buffer's token axis, and of one kernel block.
fn sizes(buffer: &Buffer, group: &Group) -> (u32, u32) {
    let entry = buffer.tokens_per_entry.unwrap_or(group.tokens_per_entry);
    (entry, group.tokens_per_block / buffer.kernel_blocks)
}

/// The tokens that an entry depends on: its own, or those of its opaque page.
pub fn tokens_of(buffer: &Buffer, group: &Group, entry: u32) -> Range<u32> {
    let (each, page) = sizes(buffer, group);
    let unit = if group.whole_blocks { page } else { each };
    let first = entry * each / unit * unit;
    first..first + unit
}

/// The entries that computing some tokens writes.
pub fn entries(buffer: &Buffer, group: &Group, tokens: Range<u32>) -> Range<u32> {
    if group.lifetime == Lifetime::Recurrent {
        return 0..1;
    }
    let (each, page) = sizes(buffer, group);
    let unit = if group.whole_blocks { page } else { 1 };
    tokens.start / unit * unit / each..tokens.end.next_multiple_of(unit) / each
}

/// Whether the token after the request's last one attends to `token`.
pub fn is_kept(group: &Group, tokens: u32, token: u32) -> bool {
    match group.lifetime {
        Lifetime::Window { tokens: window, sinks } => token < sinks || tokens - token < window,
        _ => true,
    }
}

/// The expected contents of a pool's regions.
pub struct Image {
    layout: Layout,
    regions: Vec<Vec<u8>>,
}

impl Image {
    pub fn blank(layout: &Layout, sizes: impl Iterator<Item = u64>) -> Self {
        let regions = sizes.map(|bytes| vec![BLANK; bytes as usize]).collect();
        Self { layout: layout.clone(), regions }
    }

    /// Expects a request's values in its blocks, and nothing new in their unused tokens.
    pub fn paint(&mut self, content: u64, tokens: u32, tables: &[Vec<Option<u32>>]) {
        rows(&self.layout, tokens, tables, |buffer, head, token, at| {
            let row = row(content, buffer, head, token);
            self.regions[buffer.region as usize][at..][..row.len()].copy_from_slice(row);
        });
    }

    /// Accepts whatever a failed receive left where its values would have gone.
    pub fn adopt(&mut self, tokens: u32, tables: &[Vec<Option<u32>>], dump: &[Vec<u8>]) {
        rows(&self.layout, tokens, tables, |buffer, head, token, at| {
            let (region, bytes) = (buffer.region as usize, row(0, buffer, head, token).len());
            self.regions[region][at..][..bytes].copy_from_slice(&dump[region][at..][..bytes]);
        });
    }

    pub fn regions(&self) -> &[Vec<u8>] {
        &self.regions
    }

    /// Names the first byte that differs.
    pub fn compare(&self, dump: &[Vec<u8>]) -> Result<(), String> {
        assert_eq!(dump.len(), self.regions.len());
        for (region, (want, have)) in self.regions.iter().zip(dump).enumerate() {
            if want != have {
                let at = want.iter().zip(have).take_while(|(want, have)| want == have).count();
                let (want, have) = (want.get(at), have.get(at));
                return Err(format!("region {region}, byte {at}: {have:02x?}, not {want:02x?}"));
            }
        }
        Ok(())
    }
}

/// Visits each head and entry of a kept token that the tables have a block for, with its offset.
fn rows(
    layout: &Layout,
    tokens: u32,
    tables: &[Vec<Option<u32>>],
    mut visit: impl FnMut(&Buffer, u32, u32, usize),
) {
    for buffer in layout.buffers() {
        let group = &layout.groups()[buffer.group as usize];
        let (each, page) = sizes(buffer, group);
        let kept = |token| token < tokens && is_kept(group, tokens, token);
        let all = entries(buffer, group, 0..tokens);
        for entry in all.filter(|&entry| tokens_of(buffer, group, entry).any(kept)) {
            let token = entry * each;
            let position = (token / group.tokens_per_block) as usize;
            let Some(block) = tables[buffer.group as usize][position] else { continue };
            for head in buffer.heads.clone() {
                let at = buffer.offset
                    + u64::from(block) * buffer.block_stride
                    + u64::from(head - buffer.heads.start) * buffer.head_stride
                    + u64::from(token % group.tokens_per_block / page) * buffer.kernel_stride
                    + u64::from(token % page / each) * buffer.token_stride;
                visit(buffer, head, entry, at as usize);
            }
        }
    }
}
