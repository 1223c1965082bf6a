//! A streamed send, which becomes ready a piece in each step.

use kvferry::{Filled, Lifetime, Pool, Result, Streaming};

use super::content::{Content, LAYERS};

const PIECES: u32 = LAYERS;

pub enum Pieces {
    Layers,
    Tokens,
    /// Tokens again. These blocks are written already, and the send learns of them as it goes.
    Blocks(Filled),
}

pub struct StreamedSend {
    pub handle: Streaming,
    pieces: Pieces,
    done: u32,
}

/// Shares those of a request's blocks that exist once `tokens` of its tokens are computed.
pub fn blocks_so_far(pool: &Pool, all: &Filled, tokens: u32) -> Result<Filled> {
    let mut tables = all.tables().to_vec();
    for (table, group) in tables.iter_mut().zip(pool.layout().groups()) {
        let known = match group.lifetime {
            Lifetime::Recurrent => u32::from(tokens == all.tokens()),
            _ => tokens.div_ceil(group.tokens_per_block),
        };
        table[known as usize..].fill(None);
    }
    pool.share(all.tokens(), tables)
}

impl StreamedSend {
    pub fn new(handle: Streaming, pieces: Pieces) -> Self {
        Self { handle, pieces, done: 0 }
    }

    /// Supplies the next piece, and says whether it is the last, which `finish` marks ready.
    pub fn advance(&mut self, pool: &Pool, content: Content) -> Result<bool> {
        let edge = |piece| piece * content.tokens / PIECES;
        let (layers, tokens) = match self.pieces {
            Pieces::Layers => (self.done..self.done + 1, 0..content.tokens),
            _ => (0..LAYERS, edge(self.done)..edge(self.done + 1)),
        };
        match &self.pieces {
            Pieces::Blocks(all) => {
                self.handle.add_blocks(&blocks_so_far(pool, all, tokens.end)?)?
            }
            _ => content.write_part(
                pool.layout(),
                &mut self.handle,
                layers.clone(),
                tokens.clone(),
            )?,
        }
        self.done += 1;
        if self.done < PIECES {
            self.handle.mark_ready(layers, tokens.end, None);
        }
        Ok(self.done == PIECES)
    }
}
