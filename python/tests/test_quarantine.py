"""Blocks that work on a stream may still touch. A manual stream stands in for a GPU's."""

import numpy as np
import pytest

import kvferry
from kvferry import State, _native
from rig import LONG, Rank, tcp

NOTHING = kvferry.Report({}, {})


def stall(rank):
    """Makes the rank's requests follow a stream whose work goes on until `finish`."""
    stream = _native.ManualStream()
    rank.pool._stream = lambda _: stream
    return stream


@pytest.fixture
def hasty():
    with Rank(1, tcp(drain_timeout=0.05)) as rank:
        yield rank


def test_nothing_is_written_before_the_streams_work_ends(ctx, gen):
    stream = stall(gen)
    receiving = gen.request_and_receive_async(ctx.respond_and_send_async(1, 4, [3]).ticket, 4, [0])
    assert receiving.wait_timeout(0.2) is State.IN_PROGRESS and not gen.pages.any()
    stream.finish()
    receiving.wait()
    assert np.array_equal(gen.read(0), ctx.read(3))


def test_a_cancelled_request_waits_for_its_stream():
    with Rank(1, tcp(drain_timeout=LONG)) as ctx:
        stream = stall(ctx)
        sending = ctx.respond_and_send_async(1, 4, [0])
        sending.cancel()
        assert sending.wait_timeout(0.2) is State.IN_PROGRESS
        stream.finish()
        with pytest.raises(kvferry.Cancelled) as raised:
            sending.wait()
        assert not raised.value.quarantined and ctx.held() == 0


@pytest.mark.parametrize("waits", [True, False])
def test_a_poll_holds_a_quarantined_request_back_until_its_blocks_are_free(ctx, hasty, waits):
    stream = stall(hasty)
    receiving = hasty.request_and_receive_async(ctx.ticket(5), 8, [None, 3])
    receiving.cancel()
    assert receiving.wait_timeout(LONG) is State.TRANS_ERROR
    if waits:
        with pytest.raises(kvferry.Cancelled) as raised:
            receiving.wait()
        assert raised.value.quarantined
    del receiving
    assert hasty.check_gen_transfer_status(None) == NOTHING
    assert hasty.status()["quarantined"] == [(0, 3)] and hasty.metrics()["quarantined_blocks"] == 1
    with pytest.raises(kvferry.BlockInUse):
        hasty.request_and_receive_async(ctx.ticket(6), 4, [3])
    with pytest.raises(kvferry.DuplicateId):
        hasty.request_and_receive_async(ctx.ticket(5), 4, [4])

    stream.finish()
    error = hasty.check_gen_transfer_status().failed[5]
    assert isinstance(error, kvferry.Cancelled) and not error.quarantined and error.duration >= 0.05
    assert hasty.check_gen_transfer_status() == NOTHING and hasty.held() == 0


def test_a_synchronous_receive_leaves_a_quarantined_request_to_a_poll(ctx, hasty):
    stream = stall(hasty)
    with pytest.raises(kvferry.TimedOut) as raised:
        hasty.request_and_receive_sync(ctx.ticket(1), 4, [0], timeout=0.01)
    assert raised.value.quarantined and hasty.check_gen_transfer_status() == NOTHING
    stream.finish()
    assert list(hasty.check_gen_transfer_status().failed) == [1] and hasty.held() == 0


def test_a_failed_stream_is_not_reported_while_prefill_still_writes_it(hasty):
    streaming = hasty.respond_and_stream(1, 8, [0])
    hasty.cancel_request("ctx", 1)
    stream = stall(hasty)
    streaming.add_blocks([0, 1])
    streaming.mark_ready()
    assert hasty.check_context_transfer_status(None) == NOTHING and hasty.held() == 2
    stream.finish()
    assert list(hasty.check_context_transfer_status().failed) == [1] and hasty.held() == 0
