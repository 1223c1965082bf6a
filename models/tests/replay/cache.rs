//! Layouts in which every ctx rank gives every gen rank one row of each layer, and their contents.
//!
//! A request has one token, and a model's part is a layer. On both sides a pool is an array of
//! rows by block, layer and peer.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use kvferry::internals::backend::shm::Segment;
use kvferry::internals::proto::{Attempt, Output, Timer};
use kvferry::internals::wire;
use kvferry::{Buffer, Element, Group, Layout, Role, Side};
use kvferry_models::{Call, Lease, Request, Scenario};

const ROW: u64 = 4;

/// The most layers, and the most ranks in a team.
const MOST: u64 = 3;

const BLOCK: u64 = MOST * MOST * ROW;

/// A rank's number in its team.
pub fn seat_of(scenario: &Scenario, rank: u8) -> u8 {
    rank - scenario.team(rank).start
}

pub fn layout(scenario: &Scenario, rank: u8) -> Arc<Layout> {
    let (own, heads) = (seat_of(scenario, rank), scenario.ctx.into());
    let buffer = |layer: u8, reader: u8| {
        let buffer = Buffer::new(layer.into(), Role::Other(reader.into()), Element::U8, ROW as u32);
        let (held, column) = match scenario.side(rank) {
            Side::Ctx => (own.into()..u32::from(own) + 1, reader),
            Side::Gen => (0..heads, 0),
        };
        buffer.with_heads(held, heads).at(0, offset(0, layer, column)).with_strides(BLOCK, ROW, 0)
    };
    let readers =
        if scenario.side(rank) == Side::Ctx { 0..scenario.gen_size } else { own..own + 1 };
    let layers = 0..scenario.parts;
    let buffers = layers.flat_map(|layer| readers.clone().map(move |it| (layer, it)));
    let buffers = buffers.map(|(layer, reader)| buffer(layer, reader)).collect();
    Arc::new(Layout::new(vec![Group::new(scenario.blocks.into(), 1)], buffers).unwrap())
}

fn offset(block: Lease, layer: u8, peer: u8) -> u64 {
    u64::from(block) * BLOCK + (u64::from(layer) * MOST + u64::from(peer)) * ROW
}

/// The block and the peer of the row at this offset in a pool.
pub fn place(offset: u64) -> (Lease, u8) {
    ((offset / BLOCK) as Lease, (offset / ROW % MOST) as u8)
}

/// What the ctx ranks of a run hold.
pub struct Contents {
    scenario: Scenario,
    /// By ctx rank, the pool that a real gen rank maps.
    pools: Vec<Segment>,
    submitted: u8,
    /// By ctx rank and attempt, the send's place among all that were submitted.
    sends: HashMap<(u8, Attempt), u8>,
    /// By link and gen's attempt, the send that answered.
    answers: HashMap<(u8, Attempt), u8>,
}

impl Contents {
    pub fn new(scenario: Scenario) -> Self {
        let pool = |_| Segment::create(u64::from(scenario.blocks) * BLOCK).unwrap();
        let (pools, (sends, answers)) = ((0..scenario.ctx).map(pool).collect(), Default::default());
        Self { scenario, pools, submitted: 0, sends, answers }
    }

    pub fn connect_info(&self, ctx: u8) -> Vec<u8> {
        wire::encode(&vec![self.pools[usize::from(ctx)].locator()]).unwrap()
    }

    /// Fills a ctx rank's block when it is submitted, and scribbles on it when it comes back.
    pub fn follow(&mut self, call: &Call) {
        for output in &call.outputs {
            match (output, &call.request) {
                (&Output::Arm(Timer::Deadline(attempt)), &Request::Submit(_, block)) => {
                    self.submitted += 1;
                    self.sends.insert((call.rank, attempt), self.submitted);
                    self.fill(call.rank, block, self.submitted);
                }
                (Output::Open(flow, _), _) => {
                    let send = self.sends[&(call.rank, flow.attempt)];
                    self.answers.insert((flow.link.id as u8, flow.label), send);
                }
                (Output::Finished(it), _) if let Some(block) = it.lease => {
                    self.fill(call.rank, block, 0);
                }
                (&Output::Release(_, block), _) => self.fill(call.rank, block, 0),
                _ => {}
            }
        }
    }

    fn fill(&mut self, ctx: u8, block: Lease, send: u8) {
        for layer in 0..self.scenario.parts {
            for reader in 0..self.scenario.gen_size {
                let row = self.pools[usize::from(ctx)].address() + offset(block, layer, reader);
                // SAFETY: the row is inside the segment, and no copy runs between a run's steps.
                unsafe { (row as *mut [u8; ROW as usize]).write([send, ctx, reader, layer]) };
            }
        }
    }

    /// A row of one of a ctx rank's sends.
    pub fn row(&self, ctx: u8, attempt: Attempt, reader: u8, layer: u8) -> [u8; ROW as usize] {
        [self.sends[&(ctx, attempt)], ctx, reader, layer]
    }

    /// The rows that cross a link for one of gen's attempts.
    pub fn rows(&self, link: u8, label: Attempt, layers: Range<u8>) -> Vec<u8> {
        let [ctx, reader] = self.scenario.ends(link);
        let (send, reader) = (self.answers[&(link, label)], seat_of(&self.scenario, reader));
        layers.flat_map(|layer| [send, ctx, reader, layer]).collect()
    }
}
