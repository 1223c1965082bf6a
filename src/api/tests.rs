//! Tests of the transceiver that need no peer.

use crate::{
    Backend, Cause, Config, Element, Geometry, Memory, Paging, Pool, Role, SendRequest, Shard,
    Transceiver,
};

fn start() -> (Pool, Transceiver) {
    let layout = Geometry::mla(1, 8, Element::U8).layout(Shard::WHOLE, Paging::new(8, 4)).unwrap();
    let pool = Pool::new(layout, Memory::Host).unwrap();
    let config = Config { backends: vec![Backend::Tcp], ..Config::default() };
    let rank = Transceiver::new(&pool, config).unwrap();
    (pool, rank)
}

#[test]
fn blocks_that_were_never_reported_go_back_to_the_pool_with_their_transceiver() {
    let (pool, rank) = start();
    let mut request = SendRequest::new(1, pool.allocate(4).unwrap());
    request.options.detached = true;
    drop(rank.respond_and_send_async(request).unwrap());
    rank.shutdown().unwrap();
    assert_eq!(pool.usage().held, 1);
    drop(rank);
    assert_eq!(pool.usage().held, 0);
}

#[test]
fn a_stream_refuses_writes_once_it_has_added_blocks() {
    let (pool, rank) = start();
    let first = pool.claim(8, vec![vec![Some(0), None]]).unwrap();
    let mut stream = rank.respond_and_stream(SendRequest::unfilled(1, first)).unwrap();
    stream.write(0, Role::Latent, 0..4, &[1; 32]).unwrap();
    stream.add_blocks(&pool.share(8, vec![vec![None, Some(1)]]).unwrap()).unwrap();
    let refused = stream.write(0, Role::Latent, 4..8, &[1; 32]).unwrap_err();
    assert_eq!(refused.cause(), Cause::BlockInUse);
}
