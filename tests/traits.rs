//! Traits that users rely on and that a private field could take away. It fails by not compiling.

use std::fmt::Debug;
use std::hash::Hash;

use kvferry::*;

macro_rules! require {
    ($bound:ident: $($type:ty),*) => { const _: () = { $($bound::<$type>();)* }; };
}

const fn shared<T: Send + Sync + Unpin + Debug + 'static>() {}
const fn key<T: Send + Sync + Clone + Eq + Hash + Debug + 'static>() {}
const fn error<T: std::error::Error + Send + Sync + 'static>() {}

require!(shared: Transceiver, Config, Secret, Pool, Region, Lease, Filled, Readiness, Trigger);
require!(shared: SendRequest, Sending, Streaming, SendFuture, Sent);
require!(shared: ReceiveRequest, Receiving, ReceiveFuture, Received);
require!(shared: Report, Prepared, Status, Metrics, Rendezvous, TcpAllGather);
require!(key: Layout, Group, Buffer, Geometry, Tensor, Shard, Paging, View, Memory, Usage);
require!(key: Ticket, Aux, Wait, State, Side, Backend, Shipment, Cause, Origin, Error);
require!(error: Error, Failed<Lease>, Failed<Filled>);
