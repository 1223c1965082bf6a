"""Teams whose ranks never vote. Each test drives all ranks from one thread, so none may block."""

import time

import numpy as np
import pytest

import kvferry
from rig import LONG, Rank, eventually, tcp, together
from test_teams import built_in, in_python, start

NOTHING = kvferry.Report({}, {})


@pytest.fixture(params=[in_python, built_in])
def team(request):
    first, second = start(request.param(), tcp(independent_ranks=True))
    for seed, rank in enumerate([first, second]):
        rank.pages[...] = np.random.default_rng(seed).integers(1, 1 << 16, rank.pages.shape)
    with first, second:
        yield first, second


def whole(team, block):
    return np.concatenate([rank.read(block) for rank in team], 2)


def test_shards_that_are_no_team_cannot_serve_a_whole_cache(gen):
    with Rank(1, heads=range(1)) as half, pytest.raises(kvferry.Incompatible, match="head 1"):
        gen.request_and_receive_sync(half.respond_and_send_async(1, 4, [0]).ticket, 4, [0])


def test_one_ticket_serves_all_ranks_and_each_reports_its_own_outcome(team, gen):
    assert len({(rank.address, rank.instance) for rank in team}) == 1
    for rank in team:
        rank.respond_and_send_async(1, 4, [3])
    gen.request_and_receive_sync(kvferry.ticket(team[1].address, team[1].instance, 1), 4, [0])
    assert np.array_equal(gen.read(0), whole(team, 3))
    for rank in team:
        assert list(rank.check_context_transfer_status(None).completed) == [1]


def test_a_late_rank_ends_nothing(team, gen):
    early = team[0].respond_and_send_async(1, 4, [3])
    receiving = gen.request_and_receive_async(early.ticket, 4, [0])
    early.wait_timeout(0)
    time.sleep(0.3)
    late = team[1].respond_and_send_async(1, 4, [3])
    assert receiving.wait().id == early.wait().id == late.wait().id == 1
    assert np.array_equal(gen.read(0), whole(team, 3))


def test_a_rank_that_refuses_a_submission_ends_only_that_request(ctx, team):
    sending = ctx.respond_and_send_async(1, 4, [3])
    accepted = team[0].request_and_receive_async(sending.ticket, 4, [0])
    with pytest.raises(kvferry.InvalidInput):
        team[1].request_and_receive_async(sending.ticket, 4, [99])
    accepted.wait()
    team[1].decline(sending.ticket)
    with pytest.raises(kvferry.Declined):
        sending.wait()

    ticket = ctx.respond_and_send_async(2, 4, [5]).ticket
    for rank in team:
        rank.request_and_receive_sync(ticket, 4, [1])
    assert np.array_equal(whole(team, 1), ctx.read(5))


def test_the_all_gather_is_used_only_at_the_start(ctx):
    gathers = in_python()
    first, second = start(gathers, tcp(independent_ranks=True, agreement_timeout=LONG))
    gathers[0].barrier.abort()
    second.shutdown()
    with first:
        assert first.check_context_transfer_status() == first.check_gen_transfer_status() == NOTHING
        assert first.prepare_context_requests([1]) == kvferry.Prepared([], [])
        first.request_and_receive_sync(ctx.respond_and_send_async(1, 4, [3]).ticket, 4, [0])
        assert np.array_equal(first.read(0), ctx.read(3)[:, :, :1])


def test_ranks_retry_under_a_new_id_while_one_holds(ctx, team):
    streaming = ctx.respond_and_stream(1, 4, [3], receivers=1)
    team[1].hold(streaming.ticket, id=11)
    eventually(lambda: ctx.metrics()["granted_holds"] == 1)
    # Ctx may have heard of the first rank's failure by the time the second asks.
    for rank, errors in zip(team, [(), (kvferry.StaleTicket,)], strict=True):
        with pytest.raises((kvferry.TimedOut, *errors)):
            rank.request_and_receive_sync(streaming.ticket, 4, [0], id=10, timeout=0.1)
    sending = streaming.finish()
    for rank in team:
        rank.request_and_receive_sync(sending.ticket, 4, [0], id=11)
    assert sending.wait().id == 1 and np.array_equal(whole(team, 0), ctx.read(3))


def test_a_ctx_rank_never_takes_an_id_twice(team):
    team[0].respond_and_send_async(1, 4, [0]).cancel()
    assert list(team[0].check_context_transfer_status(None).failed) == [1]
    with pytest.raises(kvferry.DuplicateId):
        team[0].respond_and_send_async(1, 4, [0])


def test_ranks_must_agree_on_being_independent():
    def join(rank):
        with pytest.raises(kvferry.InvalidInput, match="independent_ranks"):
            Rank(None, tcp(independent_ranks=rank == 0), range(rank, rank + 1), gathers[rank])

    gathers = built_in()
    together(lambda: join(0), lambda: join(1))
