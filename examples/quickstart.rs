//! Moves one request from a head-major pool to a token-major one, within a process.

use kvferry::{
    Config, Element, Geometry, Memory, Order, Paging, Pool, ReceiveRequest, Role, SendRequest,
    Shard, Transceiver,
};

fn main() -> kvferry::Result<()> {
    let model = Geometry::attention(2, 4, 64, Element::Bf16); // layers, KV heads, head size
    let pool = |paging| Pool::new(model.layout(Shard::WHOLE, paging)?, Memory::Host);
    let ctx = Transceiver::new(&pool(Paging::new(64, 16))?, Config::default())?;
    let decode =
        Transceiver::new(&pool(Paging::new(32, 32).with_order(Order::Nhd))?, Config::default())?;

    let keys = vec![7; 4 * 100 * 64 * 2]; // [heads, tokens, head size] of bf16
    let mut blocks = ctx.pool().allocate(100)?;
    blocks.write(0, Role::Key, &keys)?;
    let sending = ctx.respond_and_send_async(SendRequest::new(1, blocks))?;

    let request = ReceiveRequest::new(sending.ticket().clone(), decode.pool().allocate(100)?);
    let received = decode.request_and_receive_sync(request)?;
    assert_eq!(received.blocks().read(0, Role::Key)?, keys);
    println!("{:?}", sending.wait()?.shipments());
    Ok(())
}
