//! What one gen rank spends on planning a 128k-token llama-3-70b request, tp2pp2 to tp4: from
//! block tables to the tiles that the `cuda` back end is given.

use std::sync::Arc;
use std::time::Instant;

use kvferry::internals::layout::{Pairing, Plan, route, want};
use kvferry::internals::proto::Part;
use kvferry::{Element, Geometry, Paging, Shard};

mod support;
use support::{Outcome, Spread};

const TOKENS: u32 = 128 << 10;
const BLOCKS: u32 = TOKENS / 16;
const RANK_BYTES: u64 = 80 * 2 * 2 * 256 * TOKENS as u64;

fn main() -> Outcome {
    let model = Geometry::attention(80, 8, 128, Element::Bf16);
    let layout = |tp, pp, rank| {
        model.layout(Shard::new(tp, pp, rank)?, Paging::new(2 * BLOCKS, 16)).map(Arc::new)
    };
    let ctx = (0..4).map(|rank| layout(2, 2, rank)).collect::<Result<Vec<_>, _>>()?;
    let ours = layout(4, 1, 0)?;
    let routes = route(&ours, 0, 4, &ctx.iter().map(Arc::as_ref).collect::<Vec<_>>())?;
    let sources = ctx.iter().zip(&routes).filter(|(_, routes)| !routes.is_empty());
    let pairings = sources.map(|(theirs, routes)| {
        Pairing::new((theirs.clone(), &[]), (ours.clone(), &[]), routes).map(Arc::new)
    });
    let pairings = pairings.collect::<Result<Vec<_>, _>>()?;
    let shuffled = || {
        let mut blocks: Vec<_> = (0..2 * BLOCKS).map(Some).collect();
        fastrand::shuffle(&mut blocks);
        Arc::new(vec![blocks[..BLOCKS as usize].to_vec()])
    };
    let plan_once = |_| -> Outcome<f64> {
        let (src, dst) = (shuffled(), shuffled());
        let start = Instant::now();
        let (want, mut bytes) = (Arc::new(want(&ours, TOKENS, &dst)), 0);
        for pairing in &pairings {
            let mut plan = Plan::new(
                pairing.clone(),
                want.clone(),
                want.tokens,
                Some(src.clone()),
                Some(dst.clone()),
            )?;
            let mut tiles = plan.advance([&Part::ALL])?;
            bytes +=
                std::iter::from_fn(|| tiles.cut(512 << 20)).map(|tile| tile.bytes()).sum::<u64>();
        }
        let elapsed = start.elapsed();
        support::check(bytes == RANK_BYTES)?;
        Ok(elapsed.as_secs_f64() * 1e6)
    };
    println!("{:.0} µs", Spread::of((0..101).map(plan_once).collect::<Outcome<_>>()?));
    Ok(())
}
