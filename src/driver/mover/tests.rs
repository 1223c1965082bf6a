//! The mover over a carrier whose path has gone dead.

use std::sync::Arc;
use std::time::Instant;

use super::{Channel, Mover};
use crate::backend::host::HostCopier;
use crate::backend::staging::Arena;
use crate::backend::{Carrier, CarrierEvent, JobId, Label, Pieces};
use crate::driver::backends::{Transport, TransportKind};
use crate::error::error;
use crate::layout::{Pairing, route};
use crate::proto::{Attempt, Flow, FlowSpec, Operation, Part};
use crate::{Element, Geometry, Memory, Paging, Pool, Result, Shard, Side};

/// Ends no job until it is severed.
#[derive(Default)]
struct Wedged {
    jobs: Vec<JobId>,
    severed: bool,
}

impl Carrier for Wedged {
    fn wake_with(&mut self, _: std::task::Waker) {}

    fn describe(&self) -> String {
        "a dead path".into()
    }

    fn direct_from(&self) -> u64 {
        u64::MAX
    }

    unsafe fn send(&mut self, job: JobId, _: Label, _: Pieces) {
        self.jobs.push(job);
    }

    unsafe fn accept(&mut self, job: JobId, _: Label, _: Pieces) {
        self.jobs.push(job);
    }

    fn discard(&mut self, _: Label) {}

    fn let_go(&mut self, _: JobId) -> bool {
        false
    }

    fn sever(&mut self) {
        self.severed = true;
    }

    fn poll(&mut self, events: &mut Vec<CarrierEvent>) {
        if self.severed {
            let ended = |job| CarrierEvent::Ended { job, result: Err(error!(PeerLost, "cut")) };
            events.extend(self.jobs.drain(..).map(ended));
        }
    }
}

#[test]
fn a_staged_chunk_that_outlives_its_request_ages_until_its_link_is_closed() -> Result<()> {
    let model = Geometry::mla(1, 64, Element::U8);
    let pool = Pool::new(model.layout(Shard::WHOLE, Paging::new(1, 4))?, Memory::Host)?;
    let (layout, blocks, arena) = (pool.shared_layout(), pool.allocate(4)?, Arena::host(256)?);
    let routes = route(&layout, 0, 1, &[&layout])?.remove(0);
    let pairing = Pairing::new((layout.clone(), &pool.bases()), (layout.clone(), &[]), &routes)?;
    let kind = TransportKind::Carried(Box::new(Wedged::default()), arena.clone());
    let channel = Channel::new(
        7,
        Side::Ctx,
        0,
        pairing,
        Transport { kind, tile_bytes: 256, ..Transport::IDLE },
    );
    let (flow, tables) = (Flow::of_receive(Attempt(1), channel.link()), &blocks.0.tables);
    let job = FlowSpec { want: Arc::new(layout.want(4, tables)), tables: tables.clone() };
    let settle = |mover: &mut Mover| while mover.pump(&mut Vec::new(), &mut Vec::new()) {};

    let mut mover = Mover::new(Box::new(HostCopier::new(std::task::Waker::noop().clone())));
    mover.add(channel);
    mover.open(flow, job, None);
    mover.start(flow, Operation { part: Part::ALL, send_tokens: 4, source: None });
    settle(&mut mover);
    assert_eq!(mover.age_strays(7), 0, "an open request has its own deadline");

    mover.halt(flow);
    settle(&mut mover);
    // The request has drained, so no drain timer will close the link.
    assert!(!mover.has_flows(7) && mover.stuck_links(flow.attempt).is_empty());
    assert!(arena.take(1, Instant::now()).is_none());
    assert_eq!([mover.age_strays(7), mover.age_strays(7)], [1, 2]);

    mover.close(7, &error!(PeerLost, "too old"));
    settle(&mut mover);
    assert!(mover.is_idle() && arena.take(256, Instant::now()).is_some());
    Ok(())
}
