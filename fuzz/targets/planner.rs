//! A peer's layout, head routes, want, tables and parts, into the planner.
//!
//! Each is refused, or else every row of every tile is where the layout's formula puts it, inside
//! its region. All ends cut the same tiles, and those cover each wanted token once.
#![no_main]

use std::ops::Range;
use std::sync::Arc;

use kvferry::internals::layout::{End, HeadCopy, HeadRoute, Pairing, Plan, Span, Tile, route};
use kvferry::internals::proto::{Part, Tables, Want};
use kvferry::limits::{MAX_BUFFERS, MAX_HEAD_BYTES};
use kvferry::{Buffer, Cause, Group, Layout, Lifetime};
use kvferry_fuzz::Dice;

/// The checks cost head routes times spans, so larger requests are not cut into tiles.
const MOST_SPANS: u32 = 256;
const MOST_LEGS: usize = 64;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    run(&mut Dice::new(bytes));
});

fn run(dice: &mut Dice) -> Option<()> {
    let model = dice.model();
    let wanted = Arc::new(dice.layout(&model)?);
    let team: Vec<_> = dice.list(1..=3, |it| it.layout(&model)).into_iter().flatten().collect();
    let size = dice.within(1..=4);
    let routed = route(&wanted, dice.within(0..=size - 1), size, &team.iter().collect::<Vec<_>>());
    match &routed {
        Ok(routes) if routes.iter().any(|it| it.len() > MOST_LEGS) => return None,
        Ok(routes) => assert_one_source(&wanted, &team, routes),
        Err(error) => assert_eq!(error.cause(), Cause::Incompatible),
    }
    for (rank, held) in team.into_iter().enumerate() {
        let honest = routed.as_ref().ok().filter(|_| !dice.rarely()).map(|it| it[rank].clone());
        let routes = honest.clone().unwrap_or_else(|| dice.list(1..=4, Dice::head_route));
        let tokens = dice.number(1..=40);
        let transfer = Transfer {
            src: Rank::new(dice, Arc::new(held), tokens),
            dst: Rank::new(dice, wanted.clone(), tokens),
            want: Arc::new(dice.want(&wanted, tokens)),
            routes,
        };
        assert!(honest.is_none() || transfer.pairing(true, true).is_ok(), "routed routes must fit");
        transfer.check(dice);
    }
    Some(())
}

/// In any one block position, each wanted head comes by exactly one head route.
fn assert_one_source(wanted: &Layout, team: &[Layout], routes: &[Vec<HeadRoute>]) {
    for (dst, buffer) in (0..).zip(wanted.buffers()) {
        for token in [0, 1, 7, 20, 1 << 20] {
            let serves = |held: &Layout, head_route: &HeadRoute| {
                let group = &held.groups()[held.buffers()[head_route.src as usize].group as usize];
                head_route.dst == dst && holds(group, token)
            };
            let heads = team.iter().zip(routes).flat_map(|(held, routes)| {
                routes
                    .iter()
                    .filter(move |head_route| serves(held, head_route))
                    .map(|head_route| head_route.heads.clone())
            });
            assert_eq!(merged(heads.collect()), std::slice::from_ref(&buffer.heads));
        }
    }
}

fn holds(group: &Group, token: u32) -> bool {
    token / group.tokens_per_block % group.stripe.count == group.stripe.index
}

/// Joins ranges that touch. None may overlap.
fn merged(mut ranges: Vec<Range<u32>>) -> Vec<Range<u32>> {
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        assert!(last.end <= next.start, "{last:?} and {next:?} overlap");
        let touches = last.end == next.start;
        last.end = if touches { next.end } else { last.end };
        touches
    });
    ranges
}

struct Rank {
    layout: Arc<Layout>,
    sizes: Vec<u64>,
    bases: Vec<u64>,
    tables: Arc<Tables>,
}

impl Rank {
    fn new(dice: &mut Dice, layout: Arc<Layout>, tokens: u32) -> Self {
        let (sizes, tables) = (layout.region_sizes(), Arc::new(dice.tables(&layout, tokens)));
        assert!(sizes.len() <= MAX_BUFFERS);
        let bases = (1..=sizes.len() as u64).map(|region| region << 48).collect();
        Self { layout, sizes, bases, tables }
    }

    fn buffer(&self, index: u32) -> (&Buffer, &Group) {
        let buffer = &self.layout.buffers()[index as usize];
        (buffer, &self.layout.groups()[buffer.group as usize])
    }

    /// A row's address, by the formula that `Buffer` documents. The row must be inside its region.
    fn row(&self, index: u32, head: u32, token: u32) -> u64 {
        let (buffer, group) = self.buffer(index);
        let table = &self.tables[buffer.group as usize];
        let block = table[(token / group.tokens_per_block) as usize].expect("a gap was planned");
        assert!(block < group.blocks && buffer.heads.contains(&head));
        let offset = buffer.offset
            + u64::from(block) * buffer.block_stride
            + u64::from(head - buffer.heads.start) * buffer.head_stride
            + u64::from(token % group.tokens_per_block) * buffer.token_stride;
        assert!(offset + buffer.head_bytes() <= self.sizes[buffer.region as usize]);
        self.bases[buffer.region as usize] + offset
    }
}

struct Transfer {
    src: Rank,
    dst: Rank,
    routes: Vec<HeadRoute>,
    want: Arc<Want>,
}

impl Transfer {
    fn pairing(&self, knows_src: bool, knows_dst: bool) -> kvferry::Result<Pairing> {
        let [src, dst] = [(&self.src, knows_src), (&self.dst, knows_dst)]
            .map(|(it, known)| (it.layout.clone(), if known { &it.bases[..] } else { &[] }));
        Pairing::new(src, dst, &self.routes)
    }

    fn plan(&self, knows_src: bool, knows_dst: bool) -> Option<Plan> {
        let src = knows_src.then(|| self.src.tables.clone());
        let dst = knows_dst.then(|| self.dst.tables.clone());
        let pairing = self.pairing(knows_src, knows_dst);
        let plan = pairing
            .and_then(|it| Plan::new(Arc::new(it), self.want.clone(), self.want.tokens, src, dst));
        plan.inspect_err(|it| assert!(matches!(it.cause(), Cause::Protocol | Cause::Incompatible)))
            .ok()
    }

    fn check(&self, dice: &mut Dice) {
        let mut parts = dice.list(0..=3, Dice::part);
        parts.push(Part::ALL);
        let limit = dice.wide(1..=255).max(1);
        // Ctx, gen on a stream, and gen with ctx's pool mapped.
        let [ctx, streamed, mapped] = [(true, false), (false, true), (true, true)]
            .map(|(src, dst)| self.tiles(src, dst, &parts, limit));
        let shapes = |tiles: &Vec<Tile>| tiles.iter().map(shape).collect::<Vec<_>>();
        let (ctx, streamed) = (ctx.as_ref().map(shapes), streamed.as_ref().map(shapes));
        assert_eq!(mapped.is_some(), ctx.is_some() && streamed.is_some());
        if let Some(mapped) = mapped {
            assert_eq!((&ctx, &streamed), (&Some(shapes(&mapped)), &ctx));
            self.assert_covered(&mapped);
        }
    }

    /// Every tile that one end cuts, each checked, unless that end refuses something.
    fn tiles(&self, src: bool, dst: bool, parts: &[Part], limit: u64) -> Option<Vec<Tile>> {
        let (mut plan, mut all) = (self.plan(src, dst)?, Vec::new());
        let cost = |head_route: &HeadRoute| {
            let ((_, from), (buffer, to)) =
                (self.src.buffer(head_route.src), self.dst.buffer(head_route.dst));
            let longest =
                u64::from(MAX_HEAD_BYTES) / (head_route.heads.len() as u64 * buffer.head_bytes());
            self.want.tokens / from.tokens_per_block.min(to.tokens_per_block).min(longest as u32)
        };
        if self.routes.iter().any(|head_route| cost(head_route) > MOST_SPANS) {
            return None;
        }
        for part in parts {
            let advanced = plan.advance([part]);
            let mut tiles = advanced.inspect_err(|it| assert_eq!(it.cause(), Cause::Gap)).ok()?;
            let mut left = tiles.bytes();
            while let Some(tile) = tiles.cut(limit) {
                assert!((1..=limit.max(MAX_HEAD_BYTES.into())).contains(&tile.bytes()));
                left -= tile.bytes();
                for (head_copy, span) in cells(&tile) {
                    self.assert_ready(part, head_copy, span);
                    let known = [(End::Src, src), (End::Dst, dst)].into_iter().filter(|it| it.1);
                    known.for_each(|(end, _)| self.assert_placed(&tile, end, head_copy, span));
                }
                assert_packs(&tile, if src { End::Dst } else { End::Src });
                all.push(tile);
            }
            assert_eq!(left, 0);
        }
        Some(all)
    }

    fn assert_ready(&self, part: &Part, head_copy: &HeadCopy, span: &Span) {
        let (buffer, group) = self.dst.buffer(self.routes[head_copy.number as usize].dst);
        let recurrent = group.lifetime == Lifetime::Recurrent;
        let needs = if recurrent { self.want.tokens } else { span.position + span.tokens };
        assert!(part.layers.contains(&buffer.layer) && needs <= part.tokens, "not computed yet");
    }

    /// Addresses are linear within a cell, so its corners stand for all its rows.
    fn assert_placed(&self, tile: &Tile, end: End, head_copy: &HeadCopy, span: &Span) {
        let (head_route, cell) =
            (&self.routes[head_copy.number as usize], tile.cell(end, head_copy, span));
        let (rank, index) =
            if end == End::Src { (&self.src, head_route.src) } else { (&self.dst, head_route.dst) };
        assert_eq!(head_copy.heads as usize, head_route.heads.len());
        assert_eq!(u64::from(head_copy.head_bytes), rank.buffer(index).0.head_bytes());
        for head in [0, head_copy.heads - 1] {
            for token in [0, span.tokens - 1] {
                let row =
                    cell.address + u64::from(head) * cell.head + u64::from(token) * cell.token;
                assert_eq!(
                    row,
                    rank.row(index, head_route.heads.start + head, span.position + token)
                );
            }
        }
    }

    fn assert_covered(&self, tiles: &[Tile]) {
        let mut moved = vec![Vec::new(); self.routes.len()];
        for (head_copy, span) in tiles.iter().flat_map(cells) {
            moved[head_copy.number as usize].push(span.position..span.position + span.tokens);
        }
        for (head_route, moved) in self.routes.iter().zip(moved) {
            let (group, mut due) = (self.src.buffer(head_route.src).1, Vec::new());
            let block = group.tokens_per_block;
            for range in &self.want.ranges[self.dst.buffer(head_route.dst).0.group as usize] {
                let firsts = (range.start / block * block..range.end).step_by(block as usize);
                let held = firsts.filter(|&first| holds(group, first));
                due.extend(held.map(|first| first.max(range.start)..range.end.min(first + block)));
            }
            assert_eq!(merged(moved), merged(due));
        }
    }
}

fn cells(tile: &Tile) -> impl Iterator<Item = (&HeadCopy, &Span)> {
    tile.copies()
        .iter()
        .flat_map(|head_copy| tile.spans().iter().map(move |span| (head_copy, span)))
}

/// What the two ends of a stream must agree on.
fn shape(tile: &Tile) -> Vec<(u32, bool, u32, u32)> {
    cells(tile).map(|(it, span)| (it.number, it.token_major, span.position, span.tokens)).collect()
}

/// The runs of a packed end fill its staging memory exactly, in order.
fn assert_packs(tile: &Tile, end: End) {
    let (mut tile, mut next) = (tile.clone(), 0);
    tile.pack(end, 0);
    for runs in tile.all_runs() {
        let pick = |src, dst| if end == End::Src { src } else { dst };
        assert_eq!(pick(runs.src, runs.dst), next);
        let mut dense = runs.bytes;
        for (count, src, dst) in runs.loops.into_iter().rev() {
            assert!(count == 1 || pick(src, dst) == dense);
            dense *= count;
        }
        next += dense;
    }
    assert_eq!(next, tile.bytes());
}
