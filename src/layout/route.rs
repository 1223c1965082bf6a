//! The part of a plan that is the same for every request: which ctx rank gives which heads.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Buffer, HeadCopy, Layout, Lifetime, Pages, Place, Span, Tile};
use crate::Result;
use crate::error::{ensure, error};
use crate::limits::{MAX_HEAD_BYTES, MAX_LEGS};

/// Some heads of one of gen's buffers, and the ctx buffer that they come from.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HeadRoute {
    pub src: u32,
    pub dst: u32,
    pub heads: Range<u32>,
}

/// A ctx rank's buffer for some layer and role.
#[derive(Clone, Copy)]
struct Holder<'a> {
    rank: usize,
    index: u32,
    layout: &'a Layout,
    buffer: &'a Buffer,
}

/// Chooses one source for every byte that gen rank `rank` of `size` can want, and returns the
/// head routes of each ctx rank.
pub fn route(
    wanted: &Layout,
    rank: u32,
    size: u32,
    ctx: &[&Layout],
) -> Result<Vec<Vec<HeadRoute>>> {
    let mut holders: HashMap<_, Vec<Holder>> = HashMap::new();
    for (rank, &layout) in ctx.iter().enumerate() {
        for (index, buffer) in (0..).zip(layout.buffers()) {
            let holder = Holder { rank, index, layout, buffer };
            holders.entry((buffer.layer, buffer.role)).or_default().push(holder);
        }
    }
    let mut routes = vec![Vec::new(); ctx.len()];
    for (dst, buffer) in (0..).zip(wanted.buffers()) {
        let holders = holders.get(&(buffer.layer, buffer.role)).map_or(&[][..], Vec::as_slice);
        for holder in holders {
            check_match(holder.layout, holder.buffer, wanted, buffer)?;
        }
        let mut head = buffer.heads.start;
        while head < buffer.heads.end {
            let sources = choose(holders, buffer, head, rank as usize, size as usize)?;
            // One token of a head route must fit in a chunk.
            let most = head + (u64::from(MAX_HEAD_BYTES) / buffer.head_bytes()) as u32;
            let ends = sources.iter().map(|source| source.buffer.heads.end);
            let end = ends.fold(buffer.heads.end.min(most), u32::min);
            for source in sources {
                let routes = &mut routes[source.rank];
                ensure!(routes.len() < MAX_LEGS, Incompatible, "more than {MAX_LEGS} head ranges");
                routes.push(HeadRoute { src: source.index, dst, heads: head..end });
            }
            head = end;
        }
    }
    check_roles(wanted, ctx)?;
    Ok(routes)
}

/// One holder of `head` for each stripe. Gen's ranks, and then layers, take turns over replicas.
fn choose<'a>(
    holders: &[Holder<'a>],
    wanted: &Buffer,
    head: u32,
    rank: usize,
    size: usize,
) -> Result<Vec<Holder<'a>>> {
    let having = || holders.iter().filter(|holder| holder.buffer.heads.contains(&head));
    let paging = |holder: &Holder| {
        let group = holder.layout.group_of(holder.buffer);
        (group.stripe.index, group.stripe.count, group.tokens_per_block)
    };
    let missing = || error!(Incompatible, "coverage: no ctx rank holds head {head} of {wanted}");
    let (_, stripes, block) = paging(having().next().ok_or_else(missing)?);
    let one_for = |stripe| {
        let replicas: Vec<_> =
            having().filter(|it| paging(it) == (stripe, stripes, block)).collect();
        let count = replicas.len();
        ensure!(count > 0, Incompatible, "coverage: no ctx rank holds stripe {stripe} of {wanted}");
        let turn = wanted.layer as usize % count.div_ceil(size);
        Ok(*replicas[(rank * count / size + turn) % count])
    };
    (0..stripes).map(one_for).collect()
}

fn check_match(ctx: &Layout, src: &Buffer, wanted: &Layout, dst: &Buffer) -> Result<()> {
    macro_rules! same {
        ($field:literal, $ours:expr, $theirs:expr) => {
            let (ctx, wanted) = ($ours, $theirs);
            ensure!(
                ctx == wanted,
                Incompatible,
                "{} of {dst}: ctx has {ctx}, gen has {wanted}",
                $field
            );
        };
    }
    let kind = |layout: &Layout, buffer| match layout.group_of(buffer).lifetime {
        Lifetime::Recurrent => "recurrent state",
        Lifetime::Full | Lifetime::Window { .. } => "tokens",
    };
    same!("element type", src.element, dst.element);
    same!("head_dim", src.head_dim, dst.head_dim);
    same!("total_heads", src.total_heads, dst.total_heads);
    same!("lifetime", kind(ctx, src), kind(wanted, dst));
    let (from, to) = (Pages::of(src, ctx.group_of(src)), Pages::of(dst, wanted.group_of(dst)));
    same!("whole_blocks", from.whole, to.whole);
    if from.whole {
        same!("with whole_blocks, the block size", from.tokens(), to.tokens());
    }
    same!("tokens_per_entry", from.tokens_per_row, to.tokens_per_row);
    Ok(())
}

/// Quantised values without their scales would land whole and still mean something else.
fn check_roles(wanted: &Layout, ctx: &[&Layout]) -> Result<()> {
    use super::Role::{Key, KeyScale, Value, ValueScale};
    for buffer in ctx.iter().flat_map(|layout| layout.buffers()) {
        let scaled = match buffer.role {
            KeyScale => Key,
            ValueScale => Value,
            _ => continue,
        };
        let holds = |role| wanted.buffer(buffer.layer, role).is_some();
        ensure!(holds(buffer.role) || !holds(scaled), Incompatible, "coverage: gen lacks {buffer}");
    }
    Ok(())
}

/// The head routes that move between two groups with the same pages, and so share their spans.
#[derive(Debug)]
pub(super) struct Class {
    pub src_group: usize,
    pub dst_group: usize,
    pub src_pages: Pages,
    pub dst_pages: Pages,
    /// Each head route's layer and head copy.
    pub copies: Vec<(u32, HeadCopy)>,
}

/// Two ranks' layouts and the checked head routes between them. Both ends of a link build the same
/// one, but for the addresses.
#[derive(Debug)]
pub struct Pairing {
    pub(super) src: Arc<Layout>,
    pub(super) dst: Arc<Layout>,
    pub(super) classes: Vec<Class>,
}

impl Pairing {
    /// `src_bases` and `dst_bases` are the addresses of each side's regions in this process. A
    /// side that is not mapped here has none, and its end of a tile must not be touched.
    pub fn new(
        (src, src_bases): (Arc<Layout>, &[u64]),
        (dst, dst_bases): (Arc<Layout>, &[u64]),
        routes: &[HeadRoute],
    ) -> Result<Self> {
        ensure!(routes.len() <= MAX_LEGS, Protocol, "more than {MAX_LEGS} routes");
        let (mut classes, mut indices) = (Vec::new(), HashMap::new());
        for (number, route) in (0..).zip(routes) {
            let (from, to) = (src.buffers().get(route.src as usize))
                .zip(dst.buffers().get(route.dst as usize))
                .ok_or_else(|| error!(Protocol, "{route:?} names no buffer"))?;
            let heads = &route.heads;
            let holds = |it: &Buffer| it.heads.start <= heads.start && heads.end <= it.heads.end;
            ensure!(
                (from.layer, from.role) == (to.layer, to.role)
                    && holds(from)
                    && holds(to)
                    && (1..=MAX_HEAD_BYTES.into())
                        .contains(&(heads.len() as u64 * to.head_bytes())),
                Protocol,
                "{route:?} does not fit {from} and {to}"
            );
            check_match(&src, from, &dst, to)?;
            let copy = head_copy((from, src_bases), (to, dst_bases), heads, number);
            let (src_group, src_pages) = (from.group as usize, Pages::of(from, src.group_of(from)));
            let (dst_group, dst_pages) = (to.group as usize, Pages::of(to, dst.group_of(to)));
            let key = (src_group, dst_group, src_pages, dst_pages);
            let index = *indices.entry(key).or_insert_with(|| {
                classes.push(Class { src_group, dst_group, src_pages, dst_pages, copies: vec![] });
                classes.len() - 1
            });
            classes[index].copies.push((to.layer, copy));
        }
        // The sort is stable, so classes of the same groups stay in the order of their first routes.
        classes.sort_by_key(|class| (class.src_group, class.dst_group));
        Ok(Self { src, dst, classes })
    }
}

fn head_copy(
    src: (&Buffer, &[u64]),
    dst: (&Buffer, &[u64]),
    heads: &Range<u32>,
    number: u32,
) -> HeadCopy {
    let place = |(buffer, bases): (&Buffer, &[u64])| {
        Place::of(buffer, bases.get(buffer.region as usize).copied().unwrap_or(0), heads.start)
    };
    HeadCopy {
        src: place(src),
        dst: place(dst),
        heads: heads.len() as u32,
        head_bytes: dst.0.head_bytes() as u32,
        number,
        token_major: src.0.token_stride > src.0.head_stride,
    }
}

/// The mean length of the runs that are contiguous on both sides, if gen took full pages of every
/// head that the two ranks share.
pub fn mean_run(src: &Layout, dst: &Layout) -> u64 {
    let sources: HashMap<_, _> = src.buffers().iter().map(|it| ((it.layer, it.role), it)).collect();
    let (mut bytes, mut runs) = (0.0, 0.0);
    for to in dst.buffers() {
        let Some(&from) = sources.get(&(to.layer, to.role)) else { continue };
        let heads = from.heads.start.max(to.heads.start)..from.heads.end.min(to.heads.end);
        if heads.is_empty() {
            continue;
        }
        let rows = |layout: &Layout, buffer| Pages::of(buffer, layout.group_of(buffer)).rows;
        let tokens = rows(src, from).min(rows(dst, to));
        let span = Span { tokens, ..Span::default() };
        let copy = head_copy((from, &[]), (to, &[]), &heads, 0);
        for page in Tile::new(vec![copy], vec![span].into(), 0..1).all_runs() {
            bytes += page.bytes as f64 * page.count() as f64;
            runs += page.count() as f64;
        }
    }
    (bytes / runs) as u64
}
