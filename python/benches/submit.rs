//! The baseline of `submit.py`: the median microseconds of a send's and a receive's submission.

use std::error::Error;
use std::time::{Duration, Instant};

use kvferry::{
    Backend, Config, Element, Geometry, Memory, Paging, Pool, ReceiveRequest, SendRequest, Shard,
    Transceiver,
};

fn median(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1e6
}

fn main() -> Result<(), Box<dyn Error>> {
    let numbers = std::env::args().skip(1).map(|it| it.parse()).collect::<Result<Vec<u32>, _>>()?;
    let [rounds, layers, blocks, block_tokens] = numbers[..] else {
        return Err("usage: submit ROUNDS LAYERS BLOCKS BLOCK_TOKENS".into());
    };
    let start = || {
        let model = Geometry::attention(layers, 1, 8, Element::U8);
        let layout = model.layout(Shard::WHOLE, Paging::new(blocks, block_tokens))?;
        let mut config = Config::default();
        config.backends = vec![Backend::Tcp];
        Transceiver::new(&Pool::new(layout, Memory::Host)?, config)
    };
    let (ctx, decode, tokens) = (start()?, start()?, blocks * block_tokens);
    let buffers = ctx.pool().layout().buffers();
    let values: Vec<_> = (1..=251).cycle().take(tokens as usize * 8).collect();
    let table = vec![(0..blocks).rev().map(Some).collect::<Vec<_>>()];
    let fill = |pool: &Pool, values: &[u8]| {
        let mut lease = pool.claim(tokens, table.clone())?;
        buffers.iter().try_for_each(|it| lease.write(it.layer, it.role, values))
    };
    fill(ctx.pool(), &values)?;

    let (mut sends, mut receives, zeros) = (Vec::new(), Vec::new(), vec![0; values.len()]);
    for id in 0..rounds.into() {
        let (ours, theirs) = (table.clone(), table.clone());

        let began = Instant::now();
        let request = SendRequest::new(id, ctx.pool().share(tokens, ours)?);
        let sending = ctx.respond_and_send_async(request)?;
        sends.push(began.elapsed());

        let (ticket, began) = (sending.ticket().clone(), Instant::now());
        let request = ReceiveRequest::new(ticket, decode.pool().claim(tokens, theirs)?);
        let receiving = decode.request_and_receive_async(request)?;
        receives.push(began.elapsed());

        let landed = receiving.wait()?.into_blocks();
        sending.wait()?;
        if !buffers.iter().all(|it| landed.read(it.layer, it.role).is_ok_and(|it| it == values)) {
            return Err(format!("request {id} has wrong bytes").into());
        }
        drop(landed);
        fill(decode.pool(), &zeros)?;
    }
    println!("{} {}", median(sends), median(receives));
    Ok(())
}
