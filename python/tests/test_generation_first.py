"""Receives that ask every DP group, and sends that time the wait for gen apart."""

import time

import numpy as np
import pytest

import kvferry
from rig import LONG, Rank, eventually


@pytest.mark.parametrize("chosen", [0, 1])
def test_any_group_may_serve_and_the_other_forgets(ctx, gen, chosen):
    with Rank(seed=2) as second:
        groups = [ctx, second]
        ticket = kvferry.any_of(kvferry.ticket(it.address, it.instance, 7) for it in groups)
        receiving = gen.request_and_receive_async(ticket, 8, [0, 1])
        for group in groups:
            eventually(lambda group=group: list(group.prepare_context_requests([7]).asked) == [7])
        groups[chosen].respond_and_send_async(7, 8, [5, 3]).wait()
        receiving.wait()
        assert np.array_equal(gen.read([0, 1]), groups[chosen].read([5, 3]))
        eventually(lambda: groups[1 - chosen].metrics()["unclaimed"] == 0)


@pytest.mark.parametrize(
    ("tickets", "reason"),
    [
        ([], "needs a ticket"),
        (["a:1/7", "b:1/8"], "one id"),
        (["a:1/7", "a:1/7"], "twice"),
        (["a:1/7", "b"], "not a ticket"),
    ],
)
def test_tickets_that_cannot_be_joined_are_refused(tickets, reason):
    with pytest.raises(kvferry.InvalidInput, match=reason):
        kvferry.any_of(tickets)


def test_a_ticket_of_several_groups_cannot_be_held(ctx, gen):
    with pytest.raises(kvferry.InvalidInput, match="team that has the send"):
        gen.hold(kvferry.any_of([ctx.ticket(7), gen.ticket(7)]))


def test_a_timeout_starts_when_gen_has_asked(ctx, gen):
    stream = ctx.respond_and_stream(7, 8, [0, 1], ask_timeout=10 * LONG, timeout=0.02)
    time.sleep(0.2)
    assert stream.state == kvferry.State.IN_PROGRESS
    with pytest.raises(kvferry.TimedOut, match="marked ready"):
        gen.request_and_receive_sync(stream.ticket, 8, [0, 1])


def test_a_send_that_nobody_asks_for_ends_at_its_ask_timeout(ctx):
    with pytest.raises(kvferry.InvalidInput, match="ask_timeout"):
        ctx.respond_and_send_async(7, 8, [0, 1], ask_timeout=-1)
    sending = ctx.respond_and_send_async(7, 8, [0, 1], ask_timeout=0.02, timeout=10 * LONG)
    assert sending.wait_timeout(LONG) == kvferry.State.TRANS_ERROR
    with pytest.raises(kvferry.TimedOut, match="gen to ask"):
        sending.wait()
