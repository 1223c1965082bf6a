//! The planner alone, with no timing to hide behind: prefixes of sends whose tables grow.

use std::sync::Arc;

use kvferry::internals::layout::{Pairing, Plan, route, want};
use kvferry::internals::proto::Part;
use kvferry::{Buffer, Cause, Error, Group, Layout, Lifetime};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::properties::{cases, cut, model};
use crate::support::{Image, Tables, entries, is_kept, tokens_of};

#[derive(Clone, Copy)]
struct Request {
    sent: u32,
    wanted: u32,
    cached: u32,
}

/// Blocks in falling order, for the positions that the first `allocated` tokens reach.
fn tables(layout: &Layout, cached: u32, tokens: u32, allocated: u32) -> Tables {
    let table = |group: &Group| {
        let has = |at| at < group.positions(allocated) && group.needs(at, tokens, cached);
        (0..group.positions(tokens)).map(|at| has(at).then(|| group.blocks - 1 - at)).collect()
    };
    layout.groups().iter().map(table).collect()
}

fn blank(layout: &Layout) -> Image {
    Image::blank(layout, layout.region_sizes().into_iter())
}

fn painted(layout: &Layout, cached: u32, tokens: u32) -> Image {
    let mut image = blank(layout);
    image.paint(1, tokens, &tables(layout, cached, tokens, tokens));
    image
}

/// Runs each part's tiles as soon as it is planned, and returns gen's memory.
fn receive(
    ctx: &[Layout],
    to: &Layout,
    request: Request,
    parts: &[Part],
) -> Result<Vec<u8>, Error> {
    let Request { sent, wanted, cached } = request;
    let dst = Arc::new(tables(to, cached, wanted, wanted));
    let mut memory = blank(to).regions()[0].clone();
    for (from, routes) in ctx.iter().zip(route(to, 0, 1, &Vec::from_iter(ctx))?) {
        let source = painted(from, 0, sent);
        let pairing = Pairing::new((from.clone().into(), &[]), (to.clone().into(), &[]), &routes)?;
        let (want, src) = (want(to, wanted, &dst).into(), tables(from, 0, sent, 0).into());
        let mut plan = Plan::new(pairing.into(), want, sent, Some(src), Some(dst.clone()))?;
        let mut allocated = 0;
        for part in parts {
            allocated = part.tokens.max(allocated);
            plan.update_source(tables(from, 0, sent, allocated).into())?;
            let mut tiles = plan.advance([part])?;
            while let Some(tile) = tiles.cut(500) {
                for copy in tile.copies() {
                    let buffer = &from.buffers()[routes[copy.number as usize].src as usize];
                    let group = &from.groups()[buffer.group as usize];
                    let last = tile.spans().last().unwrap();
                    let finished_at = match group.lifetime {
                        Lifetime::Recurrent => sent,
                        _ => tokens_of(buffer, group, last.position + last.tokens - 1).end,
                    };
                    let ready = part.layers.contains(&buffer.layer) && finished_at <= part.tokens;
                    assert!(ready, "{buffer} moves before it is final");
                }
                for runs in tile.all_runs() {
                    runs.for_each(|src, dst| {
                        let run = &source.regions()[0][src as usize..][..runs.bytes as usize];
                        memory[dst as usize..][..run.len()].copy_from_slice(run);
                    });
                }
            }
        }
    }
    Ok(memory)
}

/// Why ctx cannot serve a prefix, if it cannot.
fn refusals(to: &Layout, Request { sent, wanted, cached }: Request) -> Vec<Cause> {
    let refusal = |buffer: &Buffer| {
        let group = &to.groups()[buffer.group as usize];
        if group.lifetime == Lifetime::Recurrent {
            return (wanted < sent).then_some(Cause::Incompatible);
        }
        let lost = |token: u32| {
            token < wanted
                && group.needs(token / group.tokens_per_block, wanted, cached)
                && is_kept(group, wanted, token)
                && !is_kept(group, sent, token)
        };
        let mut all = entries(buffer, group, 0..wanted);
        all.any(|entry| tokens_of(buffer, group, entry).any(lost)).then_some(Cause::Gap)
    };
    to.buffers().iter().filter_map(refusal).collect()
}

proptest! {
    #![proptest_config(cases(1000))]

    #[test]
    fn a_prefix_of_a_growing_send_lands_or_is_refused(
        model in model(),
        (from, to, rank) in (cut(), cut(), any::<prop::sample::Index>()),
        (sent, less, cached) in (1..50u32, prop_oneof![Just(0), 0..20u32], prop_oneof![Just(0), 0..50u32]),
        marks in vec((0..4u32, 1..5u32, 0..60u32), 0..6),
    ) {
        let wanted = sent.saturating_sub(less).max(1);
        let request = Request { sent, wanted, cached: cached.min(wanted) };
        let part = |(first, count, tokens)| Part { layers: first..first + count, tokens };
        let parts: Vec<_> = marks.into_iter().map(part).chain([Part::ALL]).collect();
        let to = rank.get(&to.layouts(&model)).clone();
        let refusals = refusals(&to, request);
        match receive(&from.layouts(&model), &to, request, &parts) {
            Ok(memory) => {
                prop_assert_eq!(refusals, []);
                prop_assert_eq!(painted(&to, request.cached, wanted).compare(&[memory]), Ok(()));
            }
            Err(error) => prop_assert!(refusals.contains(&error.cause()), "{}", error),
        }
    }
}
