//! How large frames may be. Only block tables and wants outgrow [`MAX_FRAME_BYTES`] (R1).

use serde::Serialize;

use super::Frame;
use crate::Result;
use crate::error::ensure;
use crate::layout::Layout;
use crate::limits::{MAX_AUX_BYTES, MAX_FRAME_BYTES, MAX_TOKENS};
use crate::proto::{Offer, Tables, ToCtx, ToGen, Want};

/// What a frame's length can count.
const LONGEST_FRAME: usize = u32::MAX as usize;

/// The most that a table's entry and a wanted range take.
const ENTRY_BYTES: usize = 6;
const RANGE_BYTES: usize = 10;

/// Room for a frame's other fields, and for aux data, whose tokens may take five bytes each.
const FIELD_BYTES: usize = 64;
const BESIDE_TABLES: usize = MAX_AUX_BYTES / 4 * 5 + 4096;

/// The largest frame that a bound peer with this layout can have reason to send.
pub fn frame_limit(version: u16, sender: &Layout) -> usize {
    let group = |group: &crate::Group| {
        let positions = MAX_TOKENS.div_ceil(group.tokens_per_block) as usize;
        // A position without a block takes one byte, and each block can begin a wanted range.
        positions + RANGE_BYTES * positions.min(group.blocks as usize)
    };
    let lists: usize = sender.groups().iter().map(group).sum();
    (lists + BESIDE_TABLES).clamp(MAX_FRAME_BYTES, longest(version))
}

fn longest(version: u16) -> usize {
    if version == 1 { MAX_FRAME_BYTES } else { LONGEST_FRAME }
}

/// Fails if no frame of this wire version can hold an offer with these tables.
pub fn check_tables(version: u16, tables: &Tables) -> Result<()> {
    check(version, "block tables", tables, ENTRY_BYTES * entries(tables))
}

/// Fails if no frame of this wire version can hold an ask with this want.
pub fn check_want(version: u16, want: &Want) -> Result<()> {
    check(version, "wanted ranges", want, RANGE_BYTES * entries(&want.ranges))
}

fn entries<T>(lists: &[Vec<T>]) -> usize {
    lists.iter().map(Vec::len).sum()
}

/// `bound` spares all but the very largest values the exact count.
fn check(version: u16, what: &str, value: &impl Serialize, bound: usize) -> Result<()> {
    let room = longest(version) - BESIDE_TABLES;
    let size = || postcard::serialize_with_flavor(value, postcard::ser_flavors::Size::default());
    ensure!(
        bound <= room || size().is_ok_and(|size| size <= room),
        Incompatible,
        "the {what} take more than the {room} bytes that wire version {version} has for them"
    );
    Ok(())
}

impl Frame {
    pub(super) fn limit(&self, version: u16) -> usize {
        match self {
            Self::ToCtx(ToCtx::Ask(_)) | Self::ToGen(ToGen::Offer(_)) => longest(version),
            _ => MAX_FRAME_BYTES,
        }
    }

    /// Roughly its size, at no cost. It counts the lists that make a request's frames large.
    pub fn estimated_bytes(&self) -> usize {
        let lists = match self {
            Self::ToCtx(ToCtx::Ask(ask)) => RANGE_BYTES * entries(&ask.want.ranges),
            Self::ToGen(ToGen::Offer(Offer { tables, aux, updates, .. })) => {
                let updated: usize = updates.iter().map(|update| update.blocks.len()).sum();
                let listed = tables.as_deref().map_or(0, |tables| entries(tables));
                ENTRY_BYTES * (listed + updated) + aux.as_ref().map_or(0, |aux| aux.bytes())
            }
            _ => 0,
        };
        FIELD_BYTES + lists
    }
}
