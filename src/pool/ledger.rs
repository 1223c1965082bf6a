//! Who holds each block: nobody, one writer, or any number of readers.

use super::Usage;
use crate::Result;
use crate::error::{ensure, error};
use crate::layout::Group;
use crate::proto::Tables;

const WRITER: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// The blocks of one group, and of the groups that share them.
#[derive(Debug, Default)]
struct Blocks {
    /// Each block's reader count, or [`WRITER`].
    holders: Vec<u32>,
    held: usize,
    /// Where the search for a free block goes on.
    hand: usize,
}

impl Blocks {
    /// There must be one.
    fn next_free(&mut self) -> u32 {
        while self.holders[self.hand] != 0 {
            self.hand = (self.hand + 1) % self.holders.len();
        }
        self.hand as u32
    }
}

#[derive(Debug)]
pub struct Ledger {
    /// By group. Empty for one that shares another's.
    blocks: Vec<Blocks>,
    owners: Vec<usize>,
    written: usize,
}

fn entries(tables: &Tables) -> impl Iterator<Item = (usize, u32)> {
    let groups = tables.iter().enumerate();
    groups.flat_map(|(group, table)| table.iter().flatten().map(move |&block| (group, block)))
}

impl Ledger {
    pub fn new(groups: &[Group]) -> Self {
        let owner = |(index, group): (usize, &Group)| {
            group.shares_blocks_with.map_or(index, |it| it as usize)
        };
        let blocks = |group: &Group| match group.shares_blocks_with {
            Some(_) => Blocks::default(),
            None => Blocks { holders: vec![0; group.blocks as usize], ..Blocks::default() },
        };
        let owners = groups.iter().enumerate().map(owner).collect();
        Self { blocks: groups.iter().map(blocks).collect(), owners, written: 0 }
    }

    pub fn usage(&self) -> Usage {
        let sum = |count: fn(&Blocks) -> usize| self.blocks.iter().map(count).sum::<usize>() as u64;
        Usage { blocks: sum(|it| it.holders.len()), held: sum(|it| it.held) }
    }

    pub fn has_writers(&self) -> bool {
        self.written > 0
    }

    /// Takes every block that a request needs besides those that it has, or none. Returns its tables.
    pub fn allocate(
        &mut self,
        groups: &[Group],
        cached: u32,
        tokens: u32,
        has: &Tables,
    ) -> Result<Tables> {
        let own = |group: usize, position: usize| *has.get(group)?.get(position)?;
        let needs = |group: usize, position: u32| {
            own(group, position as usize).is_none() && groups[group].needs(position, tokens, cached)
        };
        let mut needed = vec![0; groups.len()];
        for (group, &owner) in self.owners.iter().enumerate() {
            needed[owner] +=
                (0..groups[group].positions(tokens)).filter(|&it| needs(group, it)).count();
        }
        for (group, (blocks, need)) in self.blocks.iter().zip(needed).enumerate() {
            let free = blocks.holders.len() - blocks.held;
            ensure!(need <= free, OutOfBlocks, "group {group} has {free} free blocks, not {need}");
        }
        let table = |group: usize| {
            let mut take = || {
                let block = self.blocks[self.owners[group]].next_free();
                self.set(group, block, WRITER);
                block
            };
            let entry = |at| needs(group, at).then(&mut take).or(own(group, at as usize));
            (0..groups[group].positions(tokens)).map(entry).collect()
        };
        Ok((0..groups.len()).map(table).collect())
    }

    /// Takes every block of checked tables, or none.
    pub fn acquire(&mut self, tables: &Tables, access: Access) -> Result<()> {
        for (taken, (group, block)) in entries(tables).enumerate() {
            match (access, self.get(group, block)) {
                (Access::Write, 0) => self.set(group, block, WRITER),
                (Access::Read, readers) if readers < WRITER - 1 => {
                    self.set(group, block, readers + 1)
                }
                (_, holders) => {
                    entries(tables)
                        .take(taken)
                        .for_each(|(group, block)| self.let_go(group, block));
                    let how = match (self.get(group, block), holders) {
                        (0, _) => "listed twice",
                        (_, WRITER) => "held for writing",
                        _ => "held for reading",
                    };
                    return Err(error!(BlockInUse, "block {block} of group {group} is {how}"));
                }
            }
        }
        Ok(())
    }

    /// Turns a holder into a reader, if it is the writer.
    pub fn freeze(&mut self, tables: &Tables) {
        for (group, block) in entries(tables) {
            if self.get(group, block) == WRITER {
                self.set(group, block, 1);
            }
        }
    }

    /// Turns a reader into the writer, if it is the only holder of every block.
    pub fn thaw(&mut self, tables: &Tables) -> bool {
        let alone = entries(tables).all(|(group, block)| self.get(group, block) == 1);
        if alone {
            entries(tables).for_each(|(group, block)| self.set(group, block, WRITER));
        }
        alone
    }

    pub fn release(&mut self, tables: &Tables) {
        entries(tables).for_each(|(group, block)| self.let_go(group, block));
    }

    fn let_go(&mut self, group: usize, block: u32) {
        let holders = self.get(group, block);
        self.set(group, block, if holders == WRITER { 0 } else { holders - 1 });
    }

    fn get(&self, group: usize, block: u32) -> u32 {
        self.blocks[self.owners[group]].holders[block as usize]
    }

    fn set(&mut self, group: usize, block: u32, holders: u32) {
        let blocks = &mut self.blocks[self.owners[group]];
        let before = std::mem::replace(&mut blocks.holders[block as usize], holders);
        blocks.held = blocks.held + usize::from(holders != 0) - usize::from(before != 0);
        self.written =
            self.written + usize::from(holders == WRITER) - usize::from(before == WRITER);
    }
}
