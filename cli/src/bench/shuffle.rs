//! Each round's block tables.
//!
//! Ctx fills every block once, as if its whole pool were one long request. A round's request is a
//! fresh choice of those blocks, which gen can work out, so it expects other bytes in every round.

use kvferry::{Layout, Lifetime, Side};

use crate::cache::{Values, mix};
use crate::image::{self, Grid, Table};
use crate::job::{Job, Sharding};

/// These take opposite halves of each pool, so that every page has been touched after them.
pub const WARM_UP_ROUNDS: u32 = 2;

fn order(job: &Job, side: Side, round: u32, blocks: u32, lifetime: Lifetime) -> Vec<u32> {
    let seed = mix(job.seed, u64::from(round.max(1)) * 2 + side as u64);
    let mut order = image::shuffled(blocks, lifetime, seed);
    if round == 0 {
        order.reverse();
    }
    order
}

pub fn tables(job: &Job, side: Side, round: u32, layout: &Layout, tokens: u32) -> Vec<Table> {
    image::tables(layout, tokens, 0, |group| order(job, side, round, group.blocks, group.lifetime))
}

/// How ctx pages the tensors of one lifetime.
#[derive(Clone, Copy)]
pub struct Paged {
    pub blocks: u32,
    pub block_tokens: u32,
    pub stripes: u32,
}

impl Paged {
    pub fn of(job: &Job, lifetime: Lifetime, tokens: u32) -> Self {
        let sharding = job.sharding(Side::Ctx);
        match lifetime {
            Lifetime::Recurrent => Self { blocks: Sharding::SLOTS, block_tokens: 1, stripes: 1 },
            _ => Self {
                blocks: sharding.blocks(tokens),
                block_tokens: sharding.block_tokens,
                stripes: sharding.shape.cp,
            },
        }
    }

    /// The token of the long request that lies at a place.
    fn token(self, Place { stripe, block, token }: Place) -> u32 {
        (block * self.stripes + stripe) * self.block_tokens + token
    }

    /// Writes every block of one ctx buffer.
    pub fn fill(self, grid: &Grid, stripe: u32, values: &Values, buffer: &mut [u8]) {
        for (block, bytes) in (0..).zip(buffer.chunks_mut(grid.block_bytes())) {
            grid.render(values, |token| Some(self.token(Place { stripe, block, token })), bytes);
        }
    }
}

/// Where a token lies on ctx.
#[derive(Clone, Copy)]
pub struct Place {
    pub stripe: u32,
    pub block: u32,
    pub token: u32,
}

/// Gen's knowledge of one round's ctx table.
pub struct Origins {
    paged: Paged,
    order: Vec<u32>,
    lifetime: Lifetime,
    tokens: u32,
}

impl Origins {
    pub fn new(job: &Job, round: u32, lifetime: Lifetime, tokens: u32) -> Self {
        let paged = Paged::of(job, lifetime, tokens);
        Self {
            paged,
            order: order(job, Side::Ctx, round, paged.blocks, lifetime),
            lifetime,
            tokens,
        }
    }

    /// Where a token of the request comes from, if it moves at all.
    pub fn place(&self, token: u32) -> Option<Place> {
        let Paged { block_tokens, stripes, .. } = self.paged;
        let position = token / block_tokens;
        image::is_kept(self.lifetime, token, self.tokens).then(|| Place {
            stripe: position % stripes,
            block: self.order[(position / stripes) as usize],
            token: token % block_tokens,
        })
    }

    /// The token of the long request whose values it has.
    pub fn source(&self, token: u32) -> Option<u32> {
        self.place(token).map(|place| self.paged.token(place))
    }
}
