//! Waiting from a task without giving up the handle.

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use kvferry::{
    Config, Element, Geometry, Memory, Paging, Pool, SendRequest, Shard, State, Transceiver,
};

struct Task(Sender<()>);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

#[test]
fn a_task_is_woken_even_after_a_bounded_wait_and_keeps_its_handle() -> kvferry::Result<()> {
    let layout =
        Geometry::attention(1, 1, 8, Element::U8).layout(Shard::WHOLE, Paging::new(4, 4))?;
    let ctx = Transceiver::new(&Pool::new(layout, Memory::Host)?, Config::default())?;
    let sending = ctx.respond_and_send_async(SendRequest::new(1, ctx.pool().allocate(4)?))?;
    let (task, woken) = channel();
    let waker = Waker::from(Arc::new(Task(task)));
    let context = &mut Context::from_waker(&waker);

    assert_eq!(sending.poll_state(context), Poll::Pending);
    assert_eq!(sending.wait_timeout(Duration::ZERO), State::InProgress);
    sending.cancel();
    woken.recv_timeout(Duration::from_secs(30)).expect("the task is woken");
    assert_eq!(sending.poll_state(context), Poll::Ready(State::TransError));
    assert!(sending.wait().unwrap_err().into_blocks().is_some());
    Ok(())
}
