//! A peer's layout, head routes, want, tables and parts, into the planner.
//!
//! Each is refused, or else every row of every tile is where the layout's formula puts it, inside
//! its region. All ends cut the same tiles, also where gen wants a prefix or ctx's tables grow.
//! Those cover each wanted token once, and none before it is computed.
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
const MOST_ROUTES: usize = 64;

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
        Ok(routes) if routes.iter().any(|it| it.len() > MOST_ROUTES) => return None,
        Ok(routes) => assert_one_source(&wanted, &team, routes),
        Err(error) => assert_eq!(error.cause(), Cause::Incompatible),
    }
    for (rank, held) in team.into_iter().enumerate() {
        let honest = routed.as_ref().ok().filter(|_| !dice.rarely()).map(|it| it[rank].clone());
        let routes = honest.clone().unwrap_or_else(|| dice.list(1..=4, Dice::head_route));
        let tokens = dice.number(1..=40);
        let send_tokens = tokens.saturating_add(dice.maybe(|it| it.number(0..=20)).unwrap_or(0));
        let transfer = Transfer {
            send_tokens,
            src: Rank::new(dice, Arc::new(held), send_tokens),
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
            let serves = |held: &Layout, route: &HeadRoute| {
                let group = &held.groups()[held.buffers()[route.src as usize].group as usize];
                route.dst == dst && holds(group, token)
            };
            let heads = team.iter().zip(routes).flat_map(|(held, routes)| {
                routes
                    .iter()
                    .filter(move |route| serves(held, route))
                    .map(|route| route.heads.clone())
            });
            assert_eq!(merged(heads.collect()), std::slice::from_ref(&buffer.heads));
        }
    }
}

fn holds(group: &Group, token: u32) -> bool {
    token / group.tokens_per_block % group.stripe.count == group.stripe.index
}

fn entry_tokens(buffer: &Buffer, group: &Group) -> u32 {
    buffer.tokens_per_entry.unwrap_or(group.tokens_per_entry)
}

fn page_tokens(buffer: &Buffer, group: &Group) -> u32 {
    group.tokens_per_block / buffer.kernel_blocks
}

/// How many tokens move together or not at all.
fn unit_tokens(buffer: &Buffer, group: &Group) -> u32 {
    if group.whole_blocks { page_tokens(buffer, group) } else { entry_tokens(buffer, group) }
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
    fn row(&self, index: u32, head: u32, entry: u32) -> u64 {
        let (buffer, group) = self.buffer(index);
        let (each, page) = (entry_tokens(buffer, group), page_tokens(buffer, group));
        let token = entry * each;
        let table = &self.tables[buffer.group as usize];
        let block = table[(token / group.tokens_per_block) as usize].expect("a gap was planned");
        assert!(block < group.blocks && buffer.heads.contains(&head));
        let offset = buffer.offset
            + u64::from(block) * buffer.block_stride
            + u64::from(head - buffer.heads.start) * buffer.head_stride
            + u64::from(token % group.tokens_per_block / page) * buffer.kernel_stride
            + u64::from(token % page / each) * buffer.token_stride;
        assert!(offset + buffer.head_bytes() <= self.sizes[buffer.region as usize]);
        self.bases[buffer.region as usize] + offset
    }

    /// The tables of a stream that has allocated blocks for its first `tokens` tokens alone.
    fn grown_to(&self, tokens: u32) -> Arc<Tables> {
        let mut tables = Tables::clone(&self.tables);
        for (table, group) in tables.iter_mut().zip(self.layout.groups()) {
            table.iter_mut().skip(group.positions(tokens) as usize).for_each(|it| *it = None);
        }
        Arc::new(tables)
    }
}

struct Transfer {
    src: Rank,
    dst: Rank,
    routes: Vec<HeadRoute>,
    want: Arc<Want>,
    send_tokens: u32,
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
            .and_then(|it| Plan::new(Arc::new(it), self.want.clone(), self.send_tokens, src, dst));
        plan.inspect_err(|it| assert!(matches!(it.cause(), Cause::Protocol | Cause::Incompatible)))
            .ok()
    }

    fn check(&self, dice: &mut Dice) {
        let mut parts = dice.list(0..=3, Dice::part);
        parts.push(Part::ALL);
        let limit = dice.wide(1..=255).max(1);
        // Ctx, gen on a stream, and gen with ctx's pool mapped.
        let [ctx, streamed, mapped] = [(true, false), (false, true), (true, true)]
            .map(|(src, dst)| self.tiles(src, dst, false, &parts, limit));
        let grown = self.tiles(true, true, true, &parts, limit);
        let shapes = |tiles: &Vec<Tile>| tiles.iter().map(shape).collect::<Vec<_>>();
        let (ctx, streamed) = (ctx.as_ref().map(shapes), streamed.as_ref().map(shapes));
        assert_eq!(grown.as_ref().map(shapes), mapped.as_ref().map(shapes));
        assert_eq!(mapped.is_some(), ctx.is_some() && streamed.is_some());
        if let Some(mapped) = mapped {
            assert_eq!((&ctx, &streamed), (&Some(shapes(&mapped)), &ctx));
            self.assert_covered(&mapped);
        }
    }

    /// Every tile that one end cuts, each checked, unless that end refuses something.
    fn tiles(
        &self,
        src: bool,
        dst: bool,
        grows: bool,
        parts: &[Part],
        limit: u64,
    ) -> Option<Vec<Tile>> {
        let (mut plan, mut all) = (self.plan(src, dst)?, Vec::new());
        let cost = |route: &HeadRoute| {
            let ((source, from), (buffer, to)) =
                (self.src.buffer(route.src), self.dst.buffer(route.dst));
            let longest =
                u64::from(MAX_HEAD_BYTES) / (route.heads.len() as u64 * buffer.head_bytes());
            let page = page_tokens(source, from).min(page_tokens(buffer, to));
            self.want.tokens.next_multiple_of(unit_tokens(buffer, to)) / page.min(longest as u32)
        };
        if self.routes.iter().any(|route| cost(route) > MOST_SPANS) {
            return None;
        }
        for part in parts {
            if grows {
                plan.update_source(self.src.grown_to(part.tokens)).unwrap();
            }
            let advanced = plan.advance([part]);
            let mut tiles = advanced.inspect_err(|it| assert_eq!(it.cause(), Cause::Gap)).ok()?;
            let mut left = tiles.bytes();
            while let Some(tile) = tiles.cut(limit) {
                assert!((1..=limit.max(MAX_HEAD_BYTES.into())).contains(&tile.bytes()));
                left -= tile.bytes();
                for (copy, span) in cells(&tile) {
                    self.assert_ready(part, copy, span);
                    let known = [(End::Src, src), (End::Dst, dst)].into_iter().filter(|it| it.1);
                    known.for_each(|(end, _)| self.assert_placed(&tile, end, copy, span));
                }
                assert_packs(&tile, if src { End::Dst } else { End::Src });
                all.push(tile);
            }
            assert_eq!(left, 0);
        }
        Some(all)
    }

    fn assert_ready(&self, part: &Part, copy: &HeadCopy, span: &Span) {
        let (buffer, group) = self.dst.buffer(self.routes[copy.number as usize].dst);
        let recurrent = group.lifetime == Lifetime::Recurrent;
        let end = (span.position + span.tokens) * entry_tokens(buffer, group);
        let needs = if recurrent {
            self.send_tokens
        } else {
            end.next_multiple_of(unit_tokens(buffer, group))
        };
        assert!(!recurrent || self.want.tokens == self.send_tokens, "state of another length");
        assert!(part.layers.contains(&buffer.layer) && needs <= part.tokens, "not computed yet");
    }

    /// Addresses are linear within a cell, so its corners stand for all its rows.
    fn assert_placed(&self, tile: &Tile, end: End, copy: &HeadCopy, span: &Span) {
        let (route, cell) = (&self.routes[copy.number as usize], tile.cell(end, copy, span));
        let (rank, index) =
            if end == End::Src { (&self.src, route.src) } else { (&self.dst, route.dst) };
        assert_eq!(copy.heads as usize, route.heads.len());
        assert_eq!(u64::from(copy.head_bytes), rank.buffer(index).0.head_bytes());
        for head in [0, copy.heads - 1] {
            for token in [0, span.tokens - 1] {
                let row =
                    cell.address + u64::from(head) * cell.head + u64::from(token) * cell.token;
                assert_eq!(row, rank.row(index, route.heads.start + head, span.position + token));
            }
        }
    }

    fn assert_covered(&self, tiles: &[Tile]) {
        let mut moved = vec![Vec::new(); self.routes.len()];
        for (copy, span) in tiles.iter().flat_map(cells) {
            moved[copy.number as usize].push(span.position..span.position + span.tokens);
        }
        for (route, moved) in self.routes.iter().zip(moved) {
            let (buffer, group) = self.src.buffer(route.src);
            let (entry, block) = (entry_tokens(buffer, group), group.tokens_per_block);
            let (unit, tokens) = (unit_tokens(buffer, group), self.want.tokens);
            let existing = if group.whole_blocks { tokens } else { tokens - tokens % entry };
            let mut due: Vec<Range<u32>> = Vec::new();
            for range in &self.want.ranges[self.dst.buffer(route.dst).0.group as usize] {
                let firsts = (range.start / block * block..range.end).step_by(block as usize);
                for first in firsts.filter(|&first| holds(group, first)) {
                    let part = first.max(range.start)..range.end.min(first + block).min(existing);
                    if !part.is_empty() {
                        self.assert_kept(group, &part);
                        let start =
                            (part.start / unit * unit).max(due.last().map_or(0, |it| it.end));
                        due.push(start..part.end.next_multiple_of(unit));
                    }
                }
            }
            let moved = moved.iter().map(|rows| rows.start * entry..rows.end * entry).collect();
            due.retain(|range| !range.is_empty());
            assert_eq!(merged(moved), merged(due));
        }
    }

    fn assert_kept(&self, ctx: &Group, wanted: &Range<u32>) {
        if let Lifetime::Window { tokens, sinks } = ctx.lifetime {
            let oldest = wanted.start.max(sinks);
            assert!(oldest >= wanted.end || self.send_tokens - oldest < tokens, "a dropped token");
        }
    }
}

fn cells(tile: &Tile) -> impl Iterator<Item = (&HeadCopy, &Span)> {
    tile.copies().iter().flat_map(|copy| tile.spans().iter().map(move |span| (copy, span)))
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
