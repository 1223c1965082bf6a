//! Describes a tile to the kernels, in steps of a bounded size. kernels.cu mirrors the structs.

use crate::Result;
use crate::error::ensure;
use crate::layout::{End, HeadCopy, Span, Tile};

const SEGMENT: u32 = 256;
const BUNDLE: u64 = 32;
const INLINE_WORDS: usize = 120;

pub const MAX_COPIES: usize = 1024;
pub const MAX_SPANS: usize = 16_384;
const LEADING_SPANS: usize = 3072;
pub const MAX_DESCRIPTION: usize =
    MAX_COPIES * size_of::<KernelHeadCopy>() + MAX_SPANS * size_of::<Span>();

/// The kernels count segments in 32 bits.
const MAX_SEGMENTS: u64 = 1 << 31;

#[repr(C)]
struct KernelHeadCopy {
    /// Each end's address, and its block, head and token strides.
    places: [[u64; 4]; 2],
    heads: u32,
    head_bytes: u32,
    number: u32,
    token_major: u32,
    row_segments: u32,
    first_bundle: u32,
}

#[repr(C)]
pub struct Params {
    /// The description's address on the device, or 0 if it is in `words`.
    uploaded: u64,
    copies: u32,
    spans: u32,
    tokens: u32,
    /// The units of work, of which a warp takes one at a time.
    pub bundles: u32,
    usual_tokens: u32,
    packed: u32,
    regular: u32,
    first_position: u32,
    words: [u64; INLINE_WORDS],
}

const _: () = assert!(
    size_of::<KernelHeadCopy>() == 88 && size_of::<Span>() == 28 && size_of::<Params>() == 1000
);

pub fn end_code(end: End) -> u32 {
    match end {
        End::Src => 1,
        End::Dst => 2,
    }
}

fn token_segments(copy: &HeadCopy) -> u64 {
    u64::from(copy.heads) * u64::from(copy.head_bytes.div_ceil(SEGMENT))
}

pub fn check_size(tile: &Tile) -> Result<()> {
    let width: u64 = tile.copies().iter().map(token_segments).sum();
    let segments = width.saturating_mul(Span::total(tile.spans()));
    ensure!(segments <= MAX_SEGMENTS, InvalidInput, "a tile has too many rows for one CUDA job");
    Ok(())
}

/// Whether spans are whole blocks in a row, of which the last may stop short. Then their block
/// numbers say everything, in a third of the bytes.
fn are_regular(spans: &[Span]) -> bool {
    let [first, .., last] = spans else { return false };
    let follows = |[span, next]: &[Span; 2]| {
        span.tokens == first.tokens
            && span.position + span.tokens == next.position
            && (next.src_token | next.dst_token) == 0
    };
    (first.src_token | first.dst_token) == 0
        && last.tokens <= first.tokens
        && spans.array_windows().all(follows)
}

/// A step's first head copy and span.
#[derive(Clone, Copy, Debug, Default)]
pub struct TileCursor {
    copy: usize,
    span: usize,
}

/// The head copies and spans of one launch. An empty tile has one too, so that it ends in its turn.
pub struct KernelStep<'a> {
    tile: &'a Tile,
    copies: &'a [HeadCopy],
    spans: &'a [Span],
    regular: bool,
    pub next: Option<TileCursor>,
}

impl<'a> KernelStep<'a> {
    /// An `idle` GPU gets a short step, and runs it while the next one is being described.
    pub fn at(tile: &'a Tile, TileCursor { copy, span }: TileCursor, idle: bool) -> Self {
        let (copies, spans) = (&tile.copies()[copy..], &tile.spans()[span..]);
        if copies.is_empty() || spans.is_empty() {
            return Self { tile, copies: &[], spans: &[], regular: false, next: None };
        }
        let most = if idle && spans.len() >= 2 * LEADING_SPANS { LEADING_SPANS } else { MAX_SPANS };
        let next = if spans.len() > most {
            Some(TileCursor { copy, span: span + most })
        } else {
            (copies.len() > MAX_COPIES).then_some(TileCursor { copy: copy + MAX_COPIES, span: 0 })
        };
        let (copies, spans) =
            (&copies[..copies.len().min(MAX_COPIES)], &spans[..spans.len().min(most)]);
        Self { tile, copies, spans, regular: are_regular(spans), next }
    }

    /// The room that the description needs, or 0 if it fits in the kernel's parameters.
    pub fn room(&self) -> u64 {
        let span = if self.regular { size_of::<[u32; 2]>() } else { size_of::<Span>() };
        let bytes = self.copies.len() * size_of::<KernelHeadCopy>() + self.spans.len() * span;
        if bytes <= INLINE_WORDS * 8 { 0 } else { bytes.next_multiple_of(16) as u64 }
    }

    /// Writes the description into the parameters, or else at `host`, on its way to `device`.
    ///
    /// # Safety
    /// `host` must be aligned to 8 bytes and writable for [`room`](Self::room).
    pub unsafe fn describe(&self, host: u64, device: u64) -> Params {
        let (inline, tokens) = (self.room() == 0, Span::total(self.spans));
        let middle = self.spans.get(self.spans.len().saturating_sub(1) / 2);
        let mut params = Params {
            uploaded: if inline { 0 } else { device },
            copies: self.copies.len() as u32,
            spans: self.spans.len() as u32,
            tokens: tokens as u32,
            bundles: 0,
            usual_tokens: middle.map_or(1, |span| span.tokens.max(1)),
            packed: self.tile.packed().map_or(0, end_code),
            regular: self.regular.into(),
            first_position: self.spans.first().map_or(0, |span| span.position),
            words: [0; INLINE_WORDS],
        };
        let to =
            if inline { params.words.as_mut_ptr().cast() } else { host as *mut KernelHeadCopy };
        for (index, copy) in self.copies.iter().enumerate() {
            // SAFETY: either place has room for the head copies and then the spans.
            unsafe { to.add(index).write(self.kernel_copy(copy, params.bundles)) };
            params.bundles += (token_segments(copy) * tokens).div_ceil(BUNDLE) as u32;
        }
        // SAFETY: as above.
        unsafe {
            let to = to.add(self.copies.len());
            if self.regular {
                for (index, span) in self.spans.iter().enumerate() {
                    to.cast::<[u32; 2]>().add(index).write([span.src_block, span.dst_block]);
                }
            } else {
                to.cast::<Span>().copy_from_nonoverlapping(self.spans.as_ptr(), self.spans.len());
            }
        }
        params
    }

    fn kernel_copy(&self, copy: &HeadCopy, first_bundle: u32) -> KernelHeadCopy {
        let places = [(End::Src, copy.src), (End::Dst, copy.dst)].map(|(end, place)| {
            if self.tile.packed() == Some(end) {
                [self.tile.cell(end, copy, &self.spans[0]).address, 0, 0, 0]
            } else {
                [place.address, place.block, place.head, place.token]
            }
        });
        KernelHeadCopy {
            places,
            heads: copy.heads,
            head_bytes: copy.head_bytes,
            number: copy.number,
            token_major: copy.token_major.into(),
            row_segments: copy.head_bytes.div_ceil(SEGMENT),
            first_bundle,
        }
    }
}
