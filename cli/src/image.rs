//! What every byte of a pool should be. It uses neither the library's planner nor its strides.

use std::ops::Range;

use anyhow::{Result, bail};
use kvferry::{Buffer, Group, Layout, Lifetime};

use crate::cache::{Values, mix};
use crate::job::Axes;

/// Every byte of a new pool.
pub const POISON: u8 = 0xA5;

pub type Table = Vec<Option<u32>>;

/// Every block number of a group, in the order in which a request takes them.
pub fn shuffled(blocks: u32, lifetime: Lifetime, seed: u64) -> Vec<u32> {
    let kind = match lifetime {
        Lifetime::Full => 0,
        Lifetime::Recurrent => 1,
        _ => 2,
    };
    let mut order: Vec<u32> = (0..blocks).collect();
    fastrand::Rng::with_seed(mix(seed, kind)).shuffle(&mut order);
    order
}

/// A request's table for each group, with blocks taken in the given order.
pub fn tables(
    layout: &Layout,
    tokens: u32,
    cached: u32,
    order: impl Fn(&Group) -> Vec<u32>,
) -> Vec<Table> {
    let table = |group: &Group| {
        let order = order(group);
        let block = |position: u32| order[(position / group.stripe.count) as usize];
        let entry = |position| group.needs(position, tokens, cached).then(|| block(position));
        (0..group.positions(tokens)).map(entry).collect()
    };
    layout.groups().iter().map(table).collect()
}

/// Whether a request of `tokens` tokens still holds this one.
pub fn is_kept(lifetime: Lifetime, token: u32, tokens: u32) -> bool {
    match lifetime {
        Lifetime::Recurrent => token == 0,
        Lifetime::Window { tokens: window, sinks } => {
            token < tokens && (token < sinks || token + window > tokens)
        }
        _ => token < tokens,
    }
}

/// One buffer as a dense array of blocks.
#[derive(Clone, Debug)]
pub struct Grid {
    pub blocks: u32,
    pub heads: Range<u32>,
    pub block_tokens: u32,
    pub row_bytes: usize,
    pub axes: Axes,
}

impl Grid {
    pub fn of(layout: &Layout, buffer: &Buffer, axes: Axes) -> Self {
        let Group { blocks, tokens_per_block, .. } = layout.groups()[buffer.group as usize];
        let (heads, row_bytes) = (buffer.heads.clone(), buffer.head_bytes() as usize);
        Self { blocks, heads, block_tokens: tokens_per_block, row_bytes, axes }
    }

    pub fn block_bytes(&self) -> usize {
        self.heads.len() * self.block_tokens as usize * self.row_bytes
    }

    pub fn bytes(&self) -> usize {
        self.blocks as usize * self.block_bytes()
    }

    /// Where a row starts in its block.
    pub fn offset(&self, head: u32, token: u32) -> usize {
        let (head, token) = ((head - self.heads.start) as usize, token as usize);
        self.row_bytes
            * match self.axes {
                Axes::Hnd => head * self.block_tokens as usize + token,
                Axes::Nhd => token * self.heads.len() + head,
            }
    }

    /// Writes a block. `source` gives the token whose values each of its places holds, if any.
    pub fn render(&self, values: &Values, source: impl Fn(u32) -> Option<u32>, block: &mut [u8]) {
        for place in 0..self.block_tokens {
            let token = source(place);
            for head in self.heads.clone() {
                let row = &mut block[self.offset(head, place)..][..self.row_bytes];
                match token {
                    Some(token) => values.row(head, token, row),
                    None => row.fill(POISON),
                }
            }
        }
    }

    /// Checks a whole buffer. `source` maps a token of the request to the token whose values it
    /// should have. Where it gives none, and in blocks outside the table, the poison must remain.
    pub fn check(
        &self,
        actual: &[u8],
        table: &Table,
        values: &Values,
        source: impl Fn(u32) -> Option<u32>,
    ) -> Result<()> {
        let mut positions = vec![None; self.blocks as usize];
        for (position, block) in (0..).zip(table) {
            block.inspect(|&block| positions[block as usize] = Some(position));
        }
        let (unused, mut used) = (vec![POISON; self.block_bytes()], vec![0; self.block_bytes()]);
        for (block, position) in positions.into_iter().enumerate() {
            let expected = position.map_or(&unused, |position: u32| {
                self.render(
                    values,
                    |place| source(position * self.block_tokens + place),
                    &mut used,
                );
                &used
            });
            let actual = &actual[block * expected.len()..][..expected.len()];
            if actual != expected {
                let byte = actual.iter().zip(expected).take_while(|(a, b)| a == b).count();
                let (found, wanted) = (actual[byte], expected[byte]);
                let role = position.map_or("unused".into(), |it| format!("position {it}"));
                bail!("byte {byte} of block {block} ({role}) is {found:#04x}, not {wanted:#04x}");
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_one_wrong_byte_fails_the_check() {
        let grid = Grid { blocks: 2, heads: 1..3, block_tokens: 2, row_bytes: 1, axes: Axes::Nhd };
        let values = Values::Stored { bytes: &[10, 20, 30], tokens: 0..1 };
        let check =
            |pool: &[u8]| grid.check(pool, &vec![Some(1)], &values, |t| (t < 1).then_some(t));
        let right = [POISON, POISON, POISON, POISON, 20, 30, POISON, POISON];
        check(&right).unwrap();
        for byte in 0..right.len() {
            let mut wrong = right;
            wrong[byte] ^= 1;
            let place = format!("byte {} of block {}", byte % 4, byte / 4);
            assert!(check(&wrong).unwrap_err().to_string().starts_with(&place));
        }
    }
}
