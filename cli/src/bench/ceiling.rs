//! The plain copies that a receive is measured against.

use anyhow::{Context, Result};
use kvferry::{Buffer, Layout, Memory, Region, Shard, Side};

use super::memory::Raw;
use super::shuffle::{Origins, Paged};
use crate::cache::Cache;
use crate::image::{Grid, Table};
use crate::job::{Axes, Job, MemoryKind, RankId};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    DeviceCopy,
    /// As many as a link has.
    Sockets(u32),
    Fragments,
}

impl Kind {
    pub fn of(job: &Job) -> Self {
        match job.memory {
            MemoryKind::Cuda if job.backend == "tcp" => Self::Sockets(job.tcp_sockets.unwrap_or(6)),
            MemoryKind::Host if job.backend == "tcp" => Self::Sockets(job.tcp_sockets.unwrap_or(1)),
            MemoryKind::Cuda => Self::DeviceCopy,
            MemoryKind::Host => Self::Fragments,
        }
    }

    pub fn describe(self) -> String {
        match self {
            Self::DeviceCopy => "a contiguous device copy".into(),
            Self::Sockets(1) => "a plain socket stream".into(),
            Self::Sockets(count) => format!("{count} plain socket streams"),
            Self::Fragments => "a one-thread copy of the same fragments".into(),
        }
    }
}

/// The host memory that a rank's ceiling needs.
pub fn scratch_bytes(job: &Job, cache: &Cache, rank_id: RankId) -> Result<u64> {
    match (rank_id.side, Kind::of(job), job.memory) {
        (Side::Gen, Kind::Fragments, _) => {
            Ok(slabs(job, cache, &job.layout(cache, rank_id)?)?.1 as u64)
        }
        (Side::Gen, Kind::Sockets(_), MemoryKind::Cuda) => job.pool_bytes(cache, rank_id),
        _ => Ok(0),
    }
}

/// One ctx rank's buffer, within a [`Replica`].
struct Slab {
    grid: Grid,
    stripe: u32,
    start: usize,
}

/// For each of gen's buffers, the ctx buffers that it draws on. Also returns their total size.
fn slabs(job: &Job, cache: &Cache, layout: &Layout) -> Result<(Vec<Vec<Slab>>, usize)> {
    let (sharding, mut all, mut end) = (job.sharding(Side::Ctx), Vec::new(), 0usize);
    for buffer in layout.buffers() {
        let lifetime = layout.groups()[buffer.group as usize].lifetime;
        let Paged { blocks, block_tokens, stripes } = Paged::of(job, lifetime, cache.tokens);
        let (mut slabs, mut covered) = (Vec::new(), buffer.heads.start);
        for t in 0..sharding.shape.tp {
            let heads = Shard::new(sharding.shape.tp, 1, t)?.heads(buffer.total_heads);
            if covered >= buffer.heads.end || !heads.contains(&covered) {
                continue;
            }
            covered = heads.end;
            let row_bytes = buffer.head_bytes() as usize;
            let grid = Grid { blocks, heads, block_tokens, row_bytes, axes: sharding.axes };
            for stripe in 0..stripes {
                slabs.push(Slab { grid: grid.clone(), stripe, start: end });
                end = end.saturating_add(grid.bytes());
            }
        }
        all.push(slabs);
    }
    Ok((all, end))
}

/// Fragments of one size, evenly spaced at both ends.
#[derive(Clone, Copy)]
pub struct Series {
    from: usize,
    to: usize,
    bytes: usize,
    count: usize,
    strides: (usize, usize),
}

/// Joins rows into fragments, and fragments into series, so that the list costs the copy little.
#[derive(Default)]
struct Planner {
    series: Vec<Series>,
    open: Option<Series>,
}

impl Planner {
    fn row(&mut self, from: usize, to: usize, bytes: usize) {
        match &mut self.open {
            Some(open) if (open.from + open.bytes, open.to + open.bytes) == (from, to) => {
                open.bytes += bytes;
            }
            _ => {
                self.close();
                self.open = Some(Series { from, to, bytes, count: 1, strides: (0, 0) });
            }
        }
    }

    fn close(&mut self) {
        let Some(fragment) = self.open.take() else { return };
        if let Some(last) = self.series.last_mut().filter(|last| last.bytes == fragment.bytes) {
            let gap = (fragment.from.wrapping_sub(last.from), fragment.to.wrapping_sub(last.to));
            last.strides = if last.count == 1 { gap } else { last.strides };
            let (from, to) = last.strides;
            if gap == (from.wrapping_mul(last.count), to.wrapping_mul(last.count)) {
                last.count += 1;
                return;
            }
        }
        self.series.push(fragment);
    }
}

/// A gen rank's own copy of the ctx buffers that it reads, in the same kind of memory.
pub struct Replica {
    region: Region,
    slabs: Vec<Vec<Slab>>,
    axes: Axes,
}

impl Replica {
    pub fn new(job: &Job, cache: &Cache, layout: &Layout) -> Result<Self> {
        let (slabs, bytes) = slabs(job, cache, layout)?;
        let region = Region::allocate(Memory::Host, bytes as u64)?;
        // SAFETY: the region is host memory of this size, and nothing else knows of it.
        let memory = unsafe { std::slice::from_raw_parts_mut(region.address(), bytes) };
        for (buffer, slabs) in layout.buffers().iter().zip(&slabs) {
            let paged =
                Paged::of(job, layout.groups()[buffer.group as usize].lifetime, cache.tokens);
            let values = cache.values(buffer.layer, buffer.role);
            for Slab { grid, stripe, start } in slabs {
                paged.fill(grid, *stripe, &values, &mut memory[*start..][..grid.bytes()]);
            }
        }
        Ok(Self { region, slabs, axes: job.sharding(Side::Gen).axes })
    }

    /// Lists a round's fragments. `tables` and `origins` are by group.
    pub fn plan(
        &self,
        layout: &Layout,
        tables: &[Table],
        origins: &[Origins],
    ) -> Result<Vec<Series>> {
        let mut planner = Planner::default();
        for (buffer, slabs) in layout.buffers().iter().zip(&self.slabs) {
            let (grid, group) = (Grid::of(layout, buffer, self.axes), buffer.group as usize);
            plan_buffer(&mut planner, buffer, &grid, slabs, &tables[group], &origins[group])?;
        }
        planner.close();
        Ok(planner.series)
    }

    pub fn copy(&self, plan: &[Series], raw: &mut Raw) {
        let (address, bytes) = (self.region.address(), self.region.bytes() as usize);
        // SAFETY: the region is host memory of this size, and nothing writes it any more.
        let (source, destination) =
            (unsafe { std::slice::from_raw_parts(address, bytes) }, raw.host());
        for &Series { mut from, mut to, bytes, count, strides } in plan {
            for _ in 0..count {
                destination[to..to + bytes].copy_from_slice(&source[from..from + bytes]);
                (from, to) = (from.wrapping_add(strides.0), to.wrapping_add(strides.1));
            }
        }
    }
}

/// Goes through each block in the order of its addresses on gen.
fn plan_buffer(
    planner: &mut Planner,
    buffer: &Buffer,
    grid: &Grid,
    slabs: &[Slab],
    table: &Table,
    origins: &Origins,
) -> Result<()> {
    let heads = grid.heads.clone();
    let mut rows: Vec<_> =
        heads.flat_map(|head| (0..grid.block_tokens).map(move |it| (head, it))).collect();
    rows.sort_by_key(|&(head, token)| grid.offset(head, token));
    for (position, block) in (0..).zip(table) {
        let Some(block) = *block else { continue };
        let start = buffer.offset as usize + block as usize * grid.block_bytes();
        for &(head, token) in &rows {
            let Some(place) = origins.place(position * grid.block_tokens + token) else { continue };
            let holds = |it: &&Slab| it.stripe == place.stripe && it.grid.heads.contains(&head);
            let slab = slabs.iter().find(holds).context("no ctx rank holds a head")?;
            let from = slab.start + place.block as usize * slab.grid.block_bytes();
            let (from, to) =
                (from + slab.grid.offset(head, place.token), start + grid.offset(head, token));
            planner.row(from, to, grid.row_bytes);
        }
    }
    Ok(())
}
