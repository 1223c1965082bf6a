//! The ranks of one instance, or of one DP group.

use std::ops::Deref;

use kvferry::{
    AllGather, Backend, Config, Geometry, Layout, Paging, Received, Receiving, Rendezvous,
    RequestId, Sending, Shard, Shipment, TcpAllGather, Ticket, Transceiver,
};

use super::{PATIENCE, Rank, Storage, ThreadGather, pool, together};

/// How to start a team. The default is one rank with 64 head-major blocks of 8 tokens.
#[derive(Clone)]
pub struct Spec {
    pub geometry: Geometry,
    pub tp: u32,
    pub pp: u32,
    pub cp: u32,
    pub paging: Paging,
    pub storage: Storage,
    pub config: Config,
}

impl Spec {
    pub fn new(geometry: &Geometry) -> Self {
        let mut config = Config::default();
        // A loaded machine must not look like a lost peer or a stuck copy.
        (config.peer_timeout, config.drain_timeout) = (PATIENCE, PATIENCE / 2);
        config.backends.retain(|&backend| backend != Backend::Ucx);
        let (geometry, paging) = (geometry.clone(), Paging::new(64, 8));
        Self { geometry, tp: 1, pp: 1, cp: 1, paging, storage: Storage::Host, config }
    }

    pub fn shape(self, tp: u32, pp: u32) -> Self {
        Self { tp, pp, ..self }
    }

    pub fn cp(self, cp: u32) -> Self {
        Self { cp, ..self }
    }

    pub fn paging(self, paging: Paging) -> Self {
        Self { paging, ..self }
    }

    pub fn storage(self, storage: Storage) -> Self {
        Self { storage, ..self }
    }

    pub fn over(self, backend: Backend) -> Self {
        self.with(|config| config.backends = vec![backend])
    }

    pub fn with(mut self, change: impl FnOnce(&mut Config)) -> Self {
        change(&mut self.config);
        self
    }

    pub fn size(&self) -> u32 {
        self.tp * self.pp * self.cp
    }

    pub fn shards(&self) -> impl Iterator<Item = Shard> {
        (0..self.size()).map(|rank| Shard::with_cp(self.tp, self.pp, self.cp, rank).unwrap())
    }

    pub fn layouts(&self) -> Vec<Layout> {
        self.shards().map(|shard| self.geometry.layout(shard, self.paging).unwrap()).collect()
    }

    /// Starts the ranks, which agree over a [`ThreadGather`].
    pub fn start(&self) -> Team {
        self.start_layouts(self.layouts())
    }

    /// Starts a rank for each of these layouts, in place of the geometry's.
    pub fn start_layouts(&self, layouts: Vec<Layout>) -> Team {
        let gathers = ThreadGather::team(layouts.len() as u32);
        self.start_with(layouts, gathers)
    }

    /// Starts the ranks, which agree over kvferry's own all-gather.
    pub fn start_builtin(&self) -> Team {
        self.start_with(self.layouts(), self.builtin_gathers())
    }

    pub fn builtin_gathers(&self) -> Vec<TcpAllGather> {
        let (size, config) = (self.size(), &self.config);
        let rendezvous = Rendezvous::bind("127.0.0.1:0", config).unwrap();
        let address = rendezvous.address().to_string();
        let listeners = std::iter::once(Some(rendezvous)).chain(std::iter::repeat_with(|| None));
        together((0..size).zip(listeners), |(rank, listener)| match listener {
            Some(rendezvous) => rendezvous.accept(size).unwrap(),
            None => TcpAllGather::join(&address, rank, size, config).unwrap(),
        })
    }

    pub fn start_with(&self, layouts: Vec<Layout>, gathers: Vec<impl AllGather + 'static>) -> Team {
        Team(together(layouts.into_iter().zip(gathers), |(layout, gather)| {
            let (index, pool) = (gather.rank() as usize, pool(layout, self.storage));
            Rank::new(index, Transceiver::in_team(&pool, self.config.clone(), gather).unwrap())
        }))
    }
}

pub struct Team(pub Vec<Rank>);

impl Deref for Team {
    type Target = [Rank];

    fn deref(&self) -> &[Rank] {
        &self.0
    }
}

impl Team {
    /// Runs `work` on every rank at once.
    pub fn each<T: Send>(&self, work: impl Fn(&Rank) -> T + Sync) -> Vec<T> {
        together(self.iter(), work)
    }

    /// Runs `work` on every rank at once, each with its own item.
    pub fn each_with<I: Send, T: Send>(
        &self,
        items: Vec<I>,
        work: impl Fn(&Rank, I) -> T + Sync,
    ) -> Vec<T> {
        assert_eq!(items.len(), self.len());
        together(self.iter().zip(items), |(rank, item)| work(rank, item))
    }

    pub fn send(&self, id: RequestId, tokens: u32) -> Vec<Sending> {
        self.iter().map(|rank| rank.send(id, tokens)).collect()
    }

    pub fn receive(&self, ticket: &Ticket, tokens: u32) -> Vec<Receiving> {
        self.iter().map(|rank| rank.receive(ticket, tokens)).collect()
    }

    /// Waits for a send to complete on every rank, and frees its blocks.
    pub fn sent(&self, sends: Vec<Sending>) {
        self.each_with(sends, |_, send| drop(send.wait().unwrap()));
    }

    /// Waits for a receive to complete on every rank, and expects the content that its id numbers.
    pub fn received(&self, receives: Vec<Receiving>) -> Vec<Received> {
        self.each_with(receives, |rank, receive| {
            let received = receive.wait().unwrap();
            rank.expect(received.id(), received.blocks());
            received
        })
    }

    /// Checks every byte of every pool, and that nothing is open or held.
    #[track_caller]
    pub fn check(&self) {
        for rank in self.iter() {
            rank.assert_idle();
            rank.check();
        }
    }
}

/// Waits for both ends of a request, checks both teams, and returns each gen rank's shipments.
#[track_caller]
pub fn complete(
    ctx: &Team,
    decode: &Team,
    sends: Vec<Sending>,
    receives: Vec<Receiving>,
) -> Vec<Vec<Shipment>> {
    let shipments = decode.received(receives).iter().map(|it| it.shipments().to_vec()).collect();
    ctx.sent(sends);
    ctx.check();
    decode.check();
    shipments
}

/// Moves one request, context first, and checks it as [`complete`] does.
#[track_caller]
pub fn transfer(ctx: &Team, decode: &Team, id: RequestId, tokens: u32) -> Vec<Vec<Shipment>> {
    let sends = ctx.send(id, tokens);
    let receives = decode.receive(sends[0].ticket(), tokens);
    complete(ctx, decode, sends, receives)
}

impl Drop for Team {
    fn drop(&mut self) {
        together(std::mem::take(&mut self.0), drop);
    }
}
