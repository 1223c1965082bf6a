//! Calls at the edge of what the types allow end in an error or a result, and harm no other call.

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use kvferry::limits::{MAX_FRAME_BYTES, MAX_HEAD_BYTES, MAX_TOKENS};
use kvferry::*;

const PATIENCE: Duration = Duration::from_secs(60);

#[test]
fn a_read_too_large_for_the_host_is_an_error() -> Result<()> {
    // The window keeps one token, but the dense array is more than an address space.
    let window = Lifetime::Window { tokens: 2, sinks: 0 };
    let keys = Tensor::new(0, Role::Key, Element::U8, 16, MAX_HEAD_BYTES).with_lifetime(window);
    let layout = Geometry::from_iter([keys]).layout(Shard::WHOLE, Paging::new(1, 1))?;
    let mut table = vec![None; MAX_TOKENS as usize];
    table[MAX_TOKENS as usize - 1] = Some(0);
    let blocks = Pool::new(layout, Memory::Host)?.share(MAX_TOKENS, vec![table])?;
    let error = blocks.read(0, Role::Key).unwrap_err();
    assert!(error.detail().contains("cannot allocate"), "{error}");
    Ok(())
}

#[test]
fn a_tensor_with_the_largest_layer_number_is_refused_and_not_left_out() {
    let last = Tensor::new(u32::MAX, Role::Key, Element::U8, 1, 8);
    let model = Geometry::attention(1, 1, 8, Element::U8).with([last]);
    let error = model.layout(Shard::WHOLE, Paging::new(1, 1)).unwrap_err();
    assert!(error.detail().contains("layer number"), "{error}");
}

#[test]
fn a_gather_too_large_to_hand_out_fails_on_every_rank() -> Result<()> {
    let config = Config::default();
    let rendezvous = Rendezvous::bind("127.0.0.1:0", &config)?;
    let address = rendezvous.address().to_string();
    let gather = |team: Result<TcpAllGather>| {
        let gathered = team.unwrap().all_gather(&vec![0; MAX_FRAME_BYTES / 2], PATIENCE);
        gathered.map(drop).map_err(|why| why.to_string())
    };
    let results = std::thread::scope(|scope| {
        let other = scope.spawn(|| gather(TcpAllGather::join(&address, 1, 2, &config)));
        [gather(rendezvous.accept(2)), other.join().unwrap()]
    });
    for result in &results {
        assert!(result.as_ref().is_err_and(|why| why.contains("over the limit")), "{results:?}");
    }
    Ok(())
}

struct Panics(Sender<()>);

impl Wake for Panics {
    fn wake(self: Arc<Self>) {
        self.0.send(()).unwrap();
        panic!("the task's runtime is gone");
    }
}

#[test]
fn a_waker_that_panics_stops_neither_the_driver_nor_other_wakes() -> Result<()> {
    let layout =
        Geometry::attention(1, 1, 8, Element::U8).layout(Shard::WHOLE, Paging::new(4, 4))?;
    let start = || Transceiver::new(&Pool::new(layout.clone(), Memory::Host)?, Config::default());
    let (ctx, decode, (task, woken)) = (start()?, start()?, channel());
    let waker = Waker::from(Arc::new(Panics(task)));
    let send = |id| -> Result<Sending> {
        let sending = ctx.respond_and_send_async(SendRequest::new(id, ctx.pool().allocate(4)?))?;
        assert!(sending.poll_state(&mut Context::from_waker(&waker)).is_pending());
        Ok(sending)
    };
    // The driver wakes these one at a time, and shutdown wakes the next two together.
    for id in 0..2 {
        let sending = send(id)?;
        let request = ReceiveRequest::new(sending.ticket().clone(), decode.pool().allocate(4)?);
        decode.request_and_receive_sync(request)?;
        woken.recv_timeout(PATIENCE).unwrap();
    }
    let _open = [send(2)?, send(3)?];
    ctx.shutdown()?;
    assert_eq!(woken.try_iter().count(), 2);
    Ok(())
}
