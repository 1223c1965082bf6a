//! Races between callers and the driver, under loom. A lost wake-up shows as a deadlock.

mod rig;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use self::rig::{ID, LINK, Outcome, Rig, RigOptions, explore, outcome};
use crate::bindings::{PendingCall, detach_receive};
use crate::proto::{Ask, Attempt, Input, RankId, Timer, ToCtx};
use crate::shared::SharedState;
use crate::sync::DriverWaker;
use crate::{
    Cause, Readiness, ReceiveFuture, ReceiveRequest, SendRequest, Side, State, Ticket, Wait,
};

const ALONE: RigOptions = RigOptions { spin: Duration::ZERO, teammates: 0 };

/// No wait this long ends by the clock.
const LONG: Duration = Duration::from_secs(3600);

fn block_on(mut future: ReceiveFuture) -> Outcome {
    let parked = Arc::<DriverWaker>::default();
    let waker = Waker::from(parked.clone());
    loop {
        match Pin::new(&mut future).poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(ended) => return outcome(ended),
            Poll::Pending => parked.sleep(),
        }
    }
}

#[test]
fn a_submission_wakes_the_driver() {
    explore(ALONE, &[Ok(())], |rig| {
        rig.driven(None, || outcome(rig.transceiver.request_and_receive_sync(rig.request())))
    });
}

#[test]
fn a_cancel_meets_every_stage() {
    explore(ALONE, &[Ok(()), Err(Cause::Cancelled)], |rig| {
        rig.driven(None, || {
            let receiving = rig.transceiver.request_and_receive_async(rig.request()).unwrap();
            receiving.cancel();
            outcome(receiving.wait())
        })
    });
}

#[test]
fn completion_against_a_cancel_by_id() {
    explore(ALONE, &[(false, Ok(())), (true, Err(Cause::Cancelled))], |rig| {
        let (receiving, flow) = rig.copying();
        let ends = rig.meanwhile(move |rig| rig.shared.step(rig.end_copy(flow)));
        let cancels = rig.meanwhile(|rig| rig.transceiver.cancel_request(Side::Gen, ID));
        let ended = outcome(receiving.wait());
        ends.join().unwrap();
        (cancels.join().unwrap(), ended)
    });
}

#[test]
fn completion_against_the_deadline_and_the_drain_timeout() {
    let timed_out = Err(Cause::TimedOut);
    explore(ALONE, &[(Ok(()), false), (timed_out, false), (timed_out, true)], |rig| {
        let (receiving, flow) = rig.copying();
        let ends = rig.meanwhile(move |rig| rig.shared.step(rig.end_copy(flow)));
        let expires = rig.meanwhile(move |rig| {
            rig.shared.step(Input::Expired(Timer::Deadline(flow.attempt)));
            rig.shared.step(Input::Expired(Timer::Drain(flow.attempt)));
        });
        let ended = receiving.wait();
        let quarantined = ended.as_ref().is_err_and(|failed| failed.is_quarantined());
        let ended = outcome(ended);
        ends.join().and(expires.join()).unwrap();
        (ended, quarantined)
    });
}

#[test]
fn completion_against_a_wait_that_times_out() {
    explore(ALONE, &[false, true], |rig| {
        let (receiving, flow) = rig.copying();
        rig.driven(Some(flow), || {
            let in_time = receiving.wait_timeout(Duration::ZERO) == State::Completed;
            assert_eq!(receiving.wait_timeout(LONG), State::Completed);
            assert_eq!(outcome(receiving.wait()), Ok(()));
            in_time
        })
    });
}

#[test]
fn completion_against_a_drop() {
    explore(ALONE, &[0, 1], |rig| {
        let (receiving, flow) = rig.copying();
        rig.driven(Some(flow), || drop(receiving));
        let receives = rig.transceiver.metrics().receives;
        assert_eq!(receives.completed + receives.failed.values().sum::<u64>(), 1);
        receives.completed
    });
}

#[test]
fn completion_against_shutdown() {
    explore(ALONE, &[Ok(()), Err(Cause::ShutDown)], |rig| {
        let (receiving, flow) = rig.copying();
        let waits = rig.meanwhile(|_| outcome(receiving.wait()));
        rig.driven(Some(flow), || {});
        waits.join().unwrap()
    });
}

#[test]
fn a_submission_against_shutdown() {
    let shut_down = Err(Cause::ShutDown);
    explore(ALONE, &[(false, shut_down), (true, shut_down), (true, Ok(()))], |rig| {
        let submits = rig.meanwhile(|rig| {
            let opened = rig.transceiver.request_and_receive_async(rig.request());
            (opened.is_ok(), outcome(opened.and_then(|receiving| receiving.wait())))
        });
        rig.driven(None, || {});
        submits.join().unwrap()
    });
}

#[test]
fn completion_wakes_a_task_that_has_moved() {
    explore(ALONE, &[false, true], |rig| {
        let (receiving, flow) = rig.copying();
        rig.driven(Some(flow), || {
            let mut future = receiving.into_future();
            let first = Pin::new(&mut future).poll(&mut Context::from_waker(Waker::noop()));
            let at_once = first.is_ready();
            let ended = if let Poll::Ready(it) = first { outcome(it) } else { block_on(future) };
            assert_eq!(ended, Ok(()));
            at_once
        })
    });
}

#[test]
fn completion_ends_a_spin() {
    explore(RigOptions { spin: LONG, ..ALONE }, &[Ok(())], |rig| {
        let (receiving, flow) = rig.copying();
        let ends = rig.meanwhile(move |rig| rig.shared.step(rig.end_copy(flow)));
        let ended = outcome(receiving.wait());
        ends.join().map(|()| ended).unwrap()
    });
}

#[test]
fn a_poll_and_a_handle_both_wake() {
    explore(ALONE, &[vec![], vec![ID]], |rig| {
        let (receiving, flow) = rig.copying();
        let ends = rig.meanwhile(move |rig| rig.shared.step(rig.end_copy(flow)));
        let polls = rig.meanwhile(|rig| rig.transceiver.check_gen_transfer_status(Wait::ALL));
        assert_eq!(outcome(receiving.wait()), Ok(()));
        ends.join().and(polls.join()).unwrap().completed
    });
}

#[test]
fn completion_wakes_only_the_calls_that_it_ends() {
    explore(ALONE, &[(vec![ID], Cause::ShutDown)], |rig| {
        let (receiving, flow) = rig.copying();
        let polls = rig.meanwhile(|rig| rig.transceiver.check_gen_transfer_status(Wait::ALL));
        let prepares = rig.meanwhile(|rig| rig.transceiver.prepare_context_requests(&[ID], LONG));
        rig.shared.step(rig.end_copy(flow));
        let completed = polls.join().unwrap().completed;
        drop(receiving);
        rig.shared.update(SharedState::shut_down);
        (completed, prepares.join().unwrap().unwrap_err().cause())
    });
}

#[test]
fn a_tally_or_a_stop_wakes_a_teams_poll() {
    explore(RigOptions { teammates: 1, ..ALONE }, &[false, true], |rig| {
        let poll = PendingCall::poll(&rig.transceiver, Side::Gen, Wait::NONE);
        let stops = rig.meanwhile(|rig| rig.shared.update(SharedState::shut_down));
        let tallies = rig.meanwhile(|rig| {
            let entry = rig.shared.read(|state| state.entry(true));
            entry.map(|it| rig.shared.update(|state| state.tally(vec![it; 2]))).is_some()
        });
        assert!(poll.wait(LONG));
        stops.join().and(tallies.join()).unwrap()
    });
}

#[test]
fn an_ask_wakes_a_scheduler() {
    explore(ALONE, &[vec![ID]], |rig| {
        let asks = rig.meanwhile(|rig| {
            let (rank_id, want) = (RankId { instance: 1, rank: 0, size: 1 }, Arc::default());
            let ask = Ask {
                id: ID,
                attempt: Attempt(1),
                epoch: None,
                rank_id,
                want,
                receive: ID.into(),
                prefix: false,
                version_1: false,
            };
            rig.shared.step(Input::FromGen(LINK, ToCtx::Ask(ask)));
        });
        let prepared = rig.transceiver.prepare_context_requests(&[ID], LONG).unwrap();
        rig.transceiver.reject(ID);
        asks.join().map(|()| prepared.asked).unwrap()
    });
}

#[test]
fn the_end_of_a_drain_wakes_a_voter() {
    explore(RigOptions { teammates: 1, ..ALONE }, &[Err(Cause::Cancelled)], |rig| {
        let (receiving, flow) = rig.copying();
        receiving.cancel();
        let ends = rig.meanwhile(move |rig| rig.shared.step(rig.end_copy(flow)));
        rig.shared.wait(None, move |state| state.endpoint().ended_here(flow.attempt));
        rig.shared.step(Input::Tally(vec![rig.shared.read(|state| state.core().ballot()); 2]));
        ends.join().map(|()| outcome(receiving.wait())).unwrap()
    });
}

#[test]
fn a_trigger_wakes_the_driver() {
    explore(ALONE, &[Ok(())], |rig| {
        let (readiness, trigger) = Readiness::manual();
        let receiving = rig.transceiver.request_and_receive_async(rig.request().after(readiness));
        rig.driven(None, || {
            trigger.fire();
            outcome(receiving.unwrap().wait())
        })
    });
}

#[test]
fn a_dropped_trigger_fails_a_stream_that_was_finished_behind_it() {
    explore(ALONE, &[Cause::Cancelled], |rig| {
        let request = SendRequest::unfilled(ID, rig.transceiver.pool().allocate(1).unwrap());
        let mut streaming = rig.transceiver.respond_and_stream(request).unwrap();
        let (readiness, trigger) = Readiness::manual();
        rig.driven(None, || {
            streaming.mark_ready(0..1, 1, Some(readiness));
            let sending = streaming.finish(None, None);
            let mut open = rig.transceiver.status().requests;
            assert_eq!(open.remove(0).waits_for, "the cache to be marked ready");
            drop(trigger);
            sending.wait().unwrap_err().error().cause()
        })
    });
}

/// A task that calls the shared state when it is dropped, as one that owns a handle does.
struct Owner(Arc<Rig>);

impl Wake for Owner {
    fn wake(self: Arc<Self>) {}
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.transceiver.cancel_request(Side::Ctx, ID);
    }
}

#[test]
fn a_task_is_never_dropped_under_the_lock() {
    explore(ALONE, &[false, true], |rig| {
        let (receiving, flow) = rig.copying();
        let ends = rig.meanwhile(move |rig| rig.shared.step(rig.end_copy(flow)));
        let mut future = receiving.into_future();
        let ended = (0..2).any(|_| {
            let task = Waker::from(Arc::new(Owner(rig.clone())));
            Pin::new(&mut future).poll(&mut Context::from_waker(&task)).is_ready()
        });
        drop(future);
        ends.join().map(|()| ended).unwrap()
    });
}

#[test]
fn an_event_against_a_cancel_and_the_drain_timeout() {
    explore(ALONE, &[false, true], |rig| {
        let (readiness, trigger) = Readiness::manual();
        let receiving = rig.transceiver.request_and_receive_async(rig.request().after(readiness));
        let fires = rig.meanwhile(|rig| {
            assert_eq!(rig.transceiver.pool().usage().held, 1, "freed before its event");
            trigger.fire();
        });
        rig.transceiver.cancel_request(Side::Gen, ID);
        rig.shared.step(Input::Expired(Timer::Drain(Attempt(1))));
        let quarantined = receiving.unwrap().wait().unwrap_err().is_quarantined();
        fires.join().unwrap();
        let released = rig.transceiver.check_gen_transfer_status(Wait::NONE).released;
        assert_eq!(released.len(), usize::from(quarantined));
        quarantined
    });
}

#[test]
fn an_owner_is_never_dropped_under_the_lock() {
    explore(ALONE, &[()], |rig| {
        let lease = rig.transceiver.pool().allocate(1).unwrap().with_owner(Owner(rig.clone()));
        let (readiness, trigger) = Readiness::manual();
        let request = ReceiveRequest::new(Ticket::new("ctx:1", ID), lease).after(readiness);
        let receiving = rig.transceiver.request_and_receive_async(request).unwrap();
        let fires = rig.meanwhile(|_| trigger.fire());
        drop(receiving);
        fires.join().unwrap();
    });
}

#[test]
fn completion_against_a_poll_that_is_waited_for_in_slices() {
    explore(ALONE, &[false, true], |rig| {
        let (receiving, flow) = rig.copying_for(detach_receive(rig.request()));
        drop(receiving);
        let ends = rig.meanwhile(move |rig| rig.shared.step(rig.end_copy(flow)));
        let poll = PendingCall::poll(&rig.transceiver, Side::Gen, Wait::ALL);
        let at_once = poll.wait(Duration::ZERO);
        assert!(poll.wait(LONG));
        assert_eq!(poll.into_receipts().len(), 1);
        assert_eq!(rig.transceiver.pool().usage().held, 0, "reported before it was free");
        ends.join().map(|()| at_once).unwrap()
    });
}
