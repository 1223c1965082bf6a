//! Random tiles, and how they are cut into steps.

use fastrand::Rng;

use crate::Cause;
use crate::backend::cuda::step::{
    self, KernelStep, MAX_COPIES, MAX_DESCRIPTION, MAX_SPANS, TileCursor,
};
use crate::layout::{End, HeadCopy, Place, Span, Tile};

const GUARD: u64 = 256;

/// A tile whose addresses are offsets into two arenas, with gaps all round its rows.
#[derive(Debug)]
pub struct Case {
    copies: Vec<HeadCopy>,
    spans: Vec<Span>,
    pub packed: Option<(End, u64)>,
    pub arena_bytes: usize,
}

impl Case {
    pub fn random(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (copies, spans, block, widest) = match rng.u8(..5) {
            0 => (1, 1, 2, 70_000),
            1 => (rng.usize(1..40), rng.usize(1..6), 4, 300),
            2 => (1, rng.usize(1..400), 3, 300),
            3 => (rng.usize(1..4), rng.usize(1..20), 70, 20),
            _ => (rng.usize(1..4), rng.usize(1..8), 16, 1200),
        };
        Self::shaped(seed, copies, spans, block, widest)
    }

    /// Blocks have `block` tokens, and rows have up to about `widest` bytes.
    pub fn shaped(seed: u64, copies: usize, spans: usize, block: u32, widest: u32) -> Self {
        let mut rng = Rng::with_seed(!seed);
        let align =
            rng.choice([1, 2, 4, 8, 16, 16, 16, 256]).unwrap().min(widest.next_power_of_two());
        // The tile leaves out the batch's first span.
        let spans = random_spans(&mut rng, spans + 1, block);
        let mut ends = [GUARD; 2];
        let head_copy = |number| {
            let (heads, head_bytes) = (rng.u32(1..=5), rng.u32(1..=widest).next_multiple_of(align));
            let [src, dst] = ends.each_mut().map(|end| {
                let mut gap = || u64::from(align * rng.u32(0..2));
                let (address, row, after) = (*end + gap(), u64::from(head_bytes) + gap(), gap());
                let (heads, block) = (u64::from(heads), u64::from(block));
                let (head, token) =
                    if rng.bool() { (row, row * heads) } else { (row * block, row) };
                let block = row * heads * block + after;
                *end = address + block * spans.len() as u64;
                Place { address, block, head, token }
            });
            HeadCopy { src, dst, heads, head_bytes, number, token_major: rng.bool() }
        };
        let copies = (7..).take(copies).map(head_copy).collect();
        let packed = rng.choice([None, None, Some(End::Src), Some(End::Dst)]).unwrap();
        let packed = packed.map(|end| (end, u64::from(align * rng.u32(0..2))));
        Self { copies, spans, packed, arena_bytes: (ends[0].max(ends[1]) + 2 * GUARD) as usize }
    }

    pub fn at(&self, src: u64, dst: u64) -> Tile {
        let mut copies = self.copies.clone();
        for head_copy in &mut copies {
            head_copy.src.address += src;
            head_copy.dst.address += dst;
        }
        let mut tile = Tile::new(copies, self.spans.clone().into(), 1..self.spans.len());
        if let Some((end, offset)) = self.packed {
            tile.pack(end, GUARD + offset + if end == End::Src { src } else { dst });
        }
        tile
    }
}

fn random_spans(rng: &mut Rng, count: usize, block: u32) -> Vec<Span> {
    let mut dst_blocks: Vec<u32> = (0..count as u32).collect();
    rng.shuffle(&mut dst_blocks);
    let (ragged, mut before, mut position) = (rng.choice([0, 0, 20, 255]).unwrap(), 0, 0);
    let span = |dst_block| {
        let short = rng.u8(..) < ragged || before / block == count as u32 - 1;
        let tokens = if short { rng.u32(1..=block) } else { block };
        let slack = if ragged == 0 { 0 } else { block - tokens };
        let span = Span {
            src_block: rng.u32(..count as u32),
            dst_block,
            src_token: rng.u32(..=slack),
            dst_token: rng.u32(..=slack),
            tokens,
            position,
            before,
        };
        before += tokens;
        position += tokens + u32::from(rng.u8(..) < ragged);
        span
    };
    dst_blocks.into_iter().map(span).collect()
}

/// Rows of `head_bytes`, one after another on both sides.
pub fn contiguous(src: u64, dst: u64, tokens: u32, head_bytes: u32) -> Tile {
    let place = |address| Place { address, block: 0, head: 0, token: head_bytes.into() };
    let (src, dst) = (place(src), place(dst));
    let head_copy = HeadCopy { src, dst, heads: 1, head_bytes, number: 0, token_major: false };
    let span = Span {
        src_block: 0,
        dst_block: 0,
        src_token: 0,
        dst_token: 0,
        tokens,
        position: 0,
        before: 0,
    };
    Tile::new(vec![head_copy], vec![span].into(), 0..1)
}

#[test]
fn a_description_stays_inside_the_room_that_it_asks_for() {
    let shapes =
        [(1, 1, 1), (8, 9, 1), (10, 10, 1), (10, 11, 1), (MAX_COPIES + 1, MAX_SPANS + 1, 4)];
    for (seed, (copies, spans, steps)) in (0..40).zip(shapes.into_iter().cycle()) {
        let tile = Case::shaped(seed, copies, spans, 1, 1).at(0, 0);
        let at = |cursor| KernelStep::at(&tile, cursor, false);
        let all =
            || std::iter::successors(Some(at(TileCursor::default())), |step| step.next.map(at));
        assert_eq!(all().count(), steps);
        for step in all() {
            let asked = step.room() as usize;
            let mut room = vec![u64::MAX; MAX_DESCRIPTION / 8 + 1];
            // SAFETY: the room is larger than any description.
            let params = unsafe { step.describe(room.as_mut_ptr() as u64, 16) };
            let written = room.iter().rposition(|&word| word != u64::MAX).map_or(0, |at| at + 1);
            assert_eq!((written * 8).next_multiple_of(16), asked);
            assert!(asked <= MAX_DESCRIPTION && params.bundles > 0);
        }
    }
}

#[test]
fn a_tile_that_would_overflow_the_kernels_counters_is_refused() {
    assert_eq!(step::check_size(&contiguous(0, 0, 1 << 19, 1 << 20)), Ok(()));
    let error = step::check_size(&contiguous(0, 0, (1 << 19) + 1, 1 << 20)).unwrap_err();
    assert_eq!(error.cause(), Cause::InvalidInput);
}
