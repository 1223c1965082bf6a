"""Tickets, holds, retries, declines, prefixes and growing tables."""

import pickle
import time

import numpy as np
import pytest

import kvferry
from kvferry import State
from rig import LONG, Rank, eventually, tcp


def ticket_for(ctx, id):
    return kvferry.ticket(ctx.address, ctx.instance, id)


def granted(ctx, count):
    eventually(lambda: ctx.metrics()["granted_holds"] == count)


def test_a_schedulers_ticket_waits_for_its_send_and_is_stale_after_it(ctx, gen):
    receiving = gen.request_and_receive_async(ticket_for(ctx, 1), 4, [0])
    eventually(lambda: ctx.prepare_context_requests([1]).asked)
    ctx.respond_and_send_async(1, 4, [3]).wait()
    receiving.wait()
    assert np.array_equal(gen.read(0), ctx.read(3))
    with pytest.raises(kvferry.StaleTicket):
        gen.request_and_receive_sync(ticket_for(ctx, 1), 4, [0])


def test_both_kinds_of_ticket_are_stale_once_their_send_has_timed_out(ctx, gen):
    sending = ctx.respond_and_send_async(1, 4, [0], timeout=0.01)
    with pytest.raises(kvferry.TimedOut):
        sending.wait()
    for ticket in (sending.ticket, ticket_for(ctx, 1)):
        with pytest.raises(kvferry.StaleTicket):
            gen.request_and_receive_sync(ticket, 4, [0])


def test_a_schedulers_ticket_is_stale_after_a_restart(gen):
    with Rank(1) as old:
        ticket = ticket_for(old, 1)
    with Rank(2, tcp(listen=old.address)) as new:
        new.respond_and_send_async(1, 4, [0])
        with pytest.raises(kvferry.StaleTicket):
            gen.request_and_receive_sync(ticket, 4, [0])
    assert not gen.pages.any()


def test_a_schedulers_ticket_works_after_more_sends_than_ctx_remembers(ctx, gen, caplog):
    caplog.set_level("ERROR", "kvferry")
    ticket = ticket_for(ctx, 0)
    for first in range(1, 66_000, 1000):
        for id in range(first, first + 1000):
            ctx.respond_and_send_async(id, 1, [1]).cancel()
        assert len(ctx.check_context_transfer_status(None).failed) == 1000
    ctx.respond_and_send_async(0, 4, [3])
    gen.request_and_receive_sync(ticket, 4, [0])
    assert np.array_equal(gen.read(0), ctx.read(3))


@pytest.mark.parametrize(
    ("parts", "why"),
    [(("", 1, 1), "not a ticket"), (("a:1", -1, 1), "instance"), (("a:1", 1, 2**64), "id")],
)
def test_a_bad_part_of_a_ticket_is_refused(parts, why):
    with pytest.raises(kvferry.InvalidInput, match=why):
        kvferry.ticket(*parts)


def test_a_hold_keeps_its_send_past_the_deadline_even_if_its_handle_is_dropped(ctx, gen):
    gen.hold(ticket_for(ctx, 1))
    granted(ctx, 1)
    assert (gen.metrics()["holds"], gen.held()) == (1, 0)
    queued, orphan = (ctx.respond_and_send_async(id, 4, [id], timeout=2) for id in (1, 2))
    with pytest.raises(kvferry.TimedOut):
        orphan.wait()
    assert queued.wait_timeout(0.2) is State.IN_PROGRESS
    gen.request_and_receive_sync(queued.ticket, 4, [0])
    assert queued.wait().duration > 2 and np.array_equal(gen.read(0), ctx.read(1))
    assert gen.metrics()["holds"] == ctx.metrics()["granted_holds"] == 0


@pytest.mark.parametrize("end", ["release", "shutdown"])
def test_a_send_has_one_more_timeout_after_its_holder_goes(ctx, gen, end):
    hold = gen.hold(ticket_for(ctx, 1))
    granted(ctx, 1)
    sending = ctx.respond_and_send_async(1, 4, [0], timeout=0.2)
    assert sending.wait_timeout(0.4) is State.IN_PROGRESS and hold.error is None
    began = time.monotonic()
    if end == "shutdown":
        gen.shutdown()
    hold.release()
    hold.release()
    with pytest.raises(kvferry.TimedOut):
        sending.wait()
    assert time.monotonic() - began >= 0.2
    assert isinstance(hold.error, kvferry.ShutDown) if end == "shutdown" else hold.error is None


def test_a_hold_says_why_it_ended(ctx, gen):
    stale = gen.hold(kvferry.ticket(ctx.address, ctx.instance ^ 1, 1))
    lost = gen.hold(ticket_for(ctx, 2))
    granted(ctx, 1)
    eventually(lambda: stale.error)
    ctx.shutdown()
    eventually(lambda: lost.error)
    assert isinstance(stale.error, kvferry.StaleTicket)
    assert isinstance(lost.error, kvferry.PeerLost | kvferry.ShutDown)


def test_holds_are_limited_in_number_and_time():
    with Rank(1, tcp(max_hold_time=0.1)) as ctx, Rank(None, tcp(max_holds=1)) as gen:
        hold = gen.hold(ticket_for(ctx, 1))
        with pytest.raises(kvferry.Busy, match="max_holds"):
            gen.hold(ticket_for(ctx, 2))
        granted(ctx, 1)
        with pytest.raises(kvferry.TimedOut):
            ctx.respond_and_send_async(1, 4, [0], timeout=0.01).wait()
        eventually(lambda: hold.error)
        assert isinstance(hold.error, kvferry.TimedOut) and "max_hold_time" in str(hold.error)


def test_a_hold_with_an_id_outlasts_other_receives(ctx, gen):
    sending = ctx.respond_and_send_async(1, 4, [0], receivers=1)
    hold = gen.hold(sending.ticket, id=11)
    granted(ctx, 1)
    gen.request_and_receive_sync(sending.ticket, 4, [0], id=10)
    assert sending.wait_timeout(0.1) is State.IN_PROGRESS and gen.metrics()["holds"] == 1
    gen.request_and_receive_sync(sending.ticket, 4, [1], id=11)
    assert sending.wait().id == 1 and hold.error is None


def test_a_send_with_receivers_outlives_a_failed_receive(ctx, gen):
    streaming = ctx.respond_and_stream(1, 8, [2, 3], receivers=1)
    streaming.mark_ready(tokens=4)
    with Rank() as first:
        first.request_and_receive_async(streaming.ticket, 8, [0, 1])
        eventually(first.pages.any)
    sending = streaming.finish()
    gen.request_and_receive_sync(sending.ticket, 8, [0, 1])
    assert sending.wait().id == 1 and np.array_equal(gen.read([0, 1]), ctx.read([2, 3]))


def test_each_receiver_counts_once_whether_it_receives_or_declines(ctx, gen):
    sending = ctx.respond_and_send_async(1, 4, [3], receivers=3)
    gen.decline(sending.ticket, id=10)
    gen.decline(sending.ticket, id=10)
    gen.request_and_receive_sync(sending.ticket, 4, [0], id=11)
    assert sending.wait_timeout(0.1) is State.IN_PROGRESS
    gen.request_and_receive_sync(sending.ticket, 4, [1], id=12)
    assert sending.wait().id == 1 and np.array_equal(gen.read([0, 1]), ctx.read([3, 3]))


def test_a_send_that_every_receiver_declines_fails(ctx, gen):
    sending = ctx.respond_and_send_async(1, 4, [3], receivers=2)
    for id in (10, 11):
        gen.decline(sending.ticket, id=id)
    with pytest.raises(kvferry.Declined):
        sending.wait()


@pytest.mark.parametrize("receivers", [-1, 0, 1025])
def test_a_bad_count_of_receivers_is_refused(ctx, receivers):
    with pytest.raises(kvferry.InvalidInput, match="receivers"):
        ctx.respond_and_send_async(1, 4, [0], receivers=receivers)
    assert ctx.held() == 0


def test_a_decline_never_ends_a_receive_that_is_under_way(ctx, gen):
    streaming = ctx.respond_and_stream(1, 8, [2, 3])
    receiving = gen.request_and_receive_async(streaming.ticket, 8, [0, 1])
    streaming.mark_ready(tokens=4)
    eventually(gen.pages.any)
    gen.decline(streaming.ticket)
    gen.decline(streaming.ticket, id=2)
    assert receiving.wait_timeout(0.1) is State.IN_PROGRESS
    assert streaming.finish().wait().id == receiving.wait().id == 1
    assert np.array_equal(gen.read([0, 1]), ctx.read([2, 3]))


def test_gens_own_ids_tell_two_prefills_apart(ctx, gen):
    with Rank(2) as other:
        for id, source in enumerate([ctx, other]):
            ticket = source.respond_and_send_async(7, 4, [0]).ticket
            assert gen.request_and_receive_async(ticket, 4, [id], id=id).id == id
        gen.request_and_receive_async(ctx.ticket(8), 4, [2], id=2)
        assert not gen.cancel_request("gen", 8) and gen.cancel_request("gen", 2)
        report = gen.check_gen_transfer_status(None)
    assert (list(report.completed), list(report.failed)) == ([0, 1], [2])
    assert np.array_equal(gen.read(0), ctx.read(0)) and np.array_equal(gen.read(1), other.read(0))


def test_a_request_submitted_twice_is_a_duplicate_before_its_blocks_are_in_use(ctx, gen):
    gen.request_and_receive_async(ctx.ticket(1), 4, [0])
    with pytest.raises(kvferry.DuplicateId):
        gen.request_and_receive_async(ctx.ticket(1), 4, [0])


def test_fewer_tokens_arrive_only_as_a_prefix(ctx, gen):
    ticket = ctx.respond_and_send_async(1, 8, [2, 3], receivers=1).ticket
    with pytest.raises(kvferry.Incompatible):
        gen.request_and_receive_sync(ticket, 7, [0, 1])
    with pytest.raises(kvferry.Incompatible):
        gen.request_and_receive_sync(ticket, 9, [0, 1, 2], prefix=True)
    gen.request_and_receive_sync(ticket, 7, [0, 1], prefix=True)
    expected = ctx.read([2, 3])
    expected[:, :, 1, :, 3] = 0
    assert np.array_equal(gen.read([0, 1]), expected)


def test_a_streams_table_grows(ctx, gen):
    streaming = ctx.respond_and_stream(1, 14, [])
    receiving = gen.request_and_receive_async(streaming.ticket, 14, range(4))
    streaming.add_blocks([9, 8])
    streaming.mark_ready(tokens=8)
    eventually(lambda: np.array_equal(gen.read([0, 1]), ctx.read([9, 8])))
    for wrong, why in [([9, 5], "has block 8"), (range(5), "4 entries"), ([9, 8, 16], "no block")]:
        with pytest.raises(kvferry.InvalidInput, match=why):
            streaming.add_blocks(wrong)
    assert ctx.held() == 2
    streaming.add_blocks(np.array([9, 8, 7]))
    streaming.add_blocks([None, None, None, 6])
    streaming.finish().wait()
    receiving.wait()
    assert np.array_equal(gen.read([0, 1, 2]), ctx.read([9, 8, 7])) and ctx.held() == 0
    assert np.array_equal(gen.read(3)[..., :2, :], ctx.read(6)[..., :2, :])
    with pytest.raises(kvferry.UsageError):
        streaming.add_blocks([9])


def test_a_stream_finished_with_a_short_table_is_a_gap(ctx, gen):
    sending = ctx.respond_and_stream(1, 8, [0]).finish()
    with pytest.raises(kvferry.Gap):
        gen.request_and_receive_sync(sending.ticket, 8, [0, 1])


def test_blocks_added_to_a_reported_stream_stay_the_engines(ctx):
    streaming = ctx.respond_and_stream(1, 8, [0], timeout=0.01)
    assert list(ctx.check_context_transfer_status(1, timeout=LONG).failed) == [1]
    streaming.add_blocks([0, 1])
    assert ctx.held() == 0 and streaming.state is State.TRANS_ERROR


def test_outcomes_carry_their_duration(ctx, gen):
    began = time.monotonic()
    sending = ctx.respond_and_send_async(1, 4, [0])
    time.sleep(0.05)
    received, sent = gen.request_and_receive_sync(sending.ticket, 4, [0]), sending.wait()
    elapsed = time.monotonic() - began
    assert 0 < received.duration < elapsed - 0.05 and 0.05 < sent.duration < elapsed
    assert sent == kvferry.Sent(1, sent.shipments)
    with pytest.raises(kvferry.TimedOut) as raised:
        ctx.respond_and_send_async(2, 4, [0], timeout=0.05).wait()
    assert pickle.loads(pickle.dumps(raised.value)).duration >= 0.05


@pytest.mark.parametrize("model", ["m@2", None])
def test_a_model_is_accepted_if_it_is_equal_or_not_given(model):
    with Rank(1, tcp(model="m@2")) as ctx, Rank(None, tcp(model=model)) as gen:
        gen.request_and_receive_sync(ctx.respond_and_send_async(1, 4, [0]).ticket, 4, [0])
        assert np.array_equal(gen.read(0), ctx.read(0))


def test_another_model_is_incompatible_and_the_error_shows_both():
    with Rank(1, tcp(model="m@2")) as ctx, Rank(None, tcp(model="m@1")) as gen:
        with pytest.raises(kvferry.Incompatible, match=r"(?=.*m@1)(?=.*m@2)"):
            gen.request_and_receive_sync(ctx.respond_and_send_async(1, 4, [0]).ticket, 4, [0])
        assert not gen.pages.any()


def test_gen_dials_only_allowed_peers(ctx):
    ticket = ctx.respond_and_send_async(1, 4, [0]).ticket
    with Rank(None, tcp(allowed_peers=["127.0.0.2"])) as gen:
        with pytest.raises(kvferry.Unreachable, match="allowed_peers"):
            gen.request_and_receive_sync(ticket, 4, [0])
        assert not ctx.status()["links"]
    with Rank(None, tcp(allowed_peers=["127.0.0.0/8"])) as gen:
        assert gen.request_and_receive_sync(ticket, 4, [0]).id == 1
