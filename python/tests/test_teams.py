import asyncio
import threading

import numpy as np
import pytest

import kvferry
from rig import LONG, TCP, Rank, eventually, tcp, together


class Threads(kvferry.AllGather):
    size = 2

    def __init__(self, rank, barrier, values):
        self.rank, self.barrier, self.values = rank, barrier, values

    def all_gather(self, value, timeout):
        self.values[self.rank] = value
        self.barrier.wait(timeout)
        gathered = list(self.values)
        self.barrier.wait(timeout)
        return gathered

    def close(self):
        self.barrier.abort()


def in_python():
    shared = threading.Barrier(2), [None, None]
    return [Threads(rank, *shared) for rank in range(2)]


def built_in():
    rendezvous = kvferry.Rendezvous()
    return together(
        lambda: rendezvous.accept(2), lambda: kvferry.TcpAllGather.join(rendezvous.address, 1, 2)
    )


def start(gathers, config=TCP):
    return together(
        *(lambda r=r: Rank(None, config, range(r, r + 1), gathers[r]) for r in range(2))
    )


@pytest.fixture(params=[in_python, built_in])
def team(request):
    first, second = start(request.param())
    with first, second:
        yield first, second


def test_every_rank_gets_the_same_report(ctx, team):
    good = ctx.respond_and_send_async(1, 4, [7]).ticket
    for rank in team:
        rank.request_and_receive_async(good, 4, [0])
        rank.request_and_receive_async(ctx.ticket(2), 4, [1])
    team[1].cancel_request("gen", 2)
    reports = together(*(lambda it=it: it.check_gen_transfer_status(None) for it in team))
    for report in reports:
        assert (list(report.completed), list(report.failed)) == ([1], [2])
        assert isinstance(report.failed[2], kvferry.Cancelled)
    assert (reports[0].failed[2].origin, reports[0].failed[2].rank) in [("rank", 0), ("rank", 1)]
    assert np.array_equal(np.concatenate([rank.read(0) for rank in team], 2), ctx.read(7))


def test_awaiting_votes(ctx, team):
    async def main():
        ticket = ctx.respond_and_send_async(1, 4, [7]).ticket
        handles = [rank.request_and_receive_async(ticket, 4, [0]) for rank in team]
        return await asyncio.wait_for(asyncio.gather(*handles), LONG)

    assert [received.id for received in asyncio.run(main())] == [1, 1]


def test_a_rank_that_leaves_fails_the_others(ctx, team):
    receiving = team[0].request_and_receive_async(ctx.ticket(1), 4, [0])
    team[1].shutdown()
    with pytest.raises(kvferry.RankLost):
        receiving.wait()
    assert team[0].held() == 0


@pytest.mark.parametrize(
    ("broken", "why"),
    [
        (lambda value, timeout: 1 / 0, "ZeroDivisionError"),
        (lambda value, timeout: None, "TypeError"),
        (lambda value, timeout: [value], "every rank's value"),
        (lambda value, timeout: threading.Event().wait(timeout + 1), "no answer in time"),
    ],
)
def test_a_broken_all_gather_is_a_lost_rank(broken, why):
    gather = in_python()[0]
    gather.all_gather = broken
    config = kvferry.Config(agreement_timeout=0.5 if "time" in why else LONG)
    with pytest.raises(kvferry.RankLost, match=why):
        Rank(config=config, team=gather)


def test_a_team_serves_one_transceiver():
    team = kvferry.Rendezvous().accept(1)
    with Rank(team=team), pytest.raises(kvferry.InvalidInput, match="another transceiver"):
        Rank(team=team)


@pytest.mark.parametrize("differs", ["ticket", "length"])
def test_ranks_that_were_given_different_requests_fail_and_say_so(ctx, team, differs):
    def receive(rank, ticket, tokens):
        with pytest.raises(kvferry.Incompatible, match="disagree on ticket or length"):
            rank.request_and_receive_sync(ticket, tokens, [0], prefix=True)

    with Rank(2) as other:
        first, second = (it.respond_and_send_async(7, 4, [0]).ticket for it in (ctx, other))
        theirs = (second, 4) if differs == "ticket" else (first, 3)
        together(lambda: receive(team[0], first, 4), lambda: receive(team[1], *theirs))


@pytest.mark.parametrize(("first", "expected"), [((), (42,)), ((7,), (7,))])
def test_gen_gets_the_first_aux_that_is_not_empty(team, gen, caplog, first, expected):
    def warned(id):
        return any(f"id={id} " in it and "different aux" in it for it in caplog.messages)

    for id, lowest in [(1, first), (2, [9])]:
        for rank, tokens in zip(team, [lowest, [42]], strict=True):
            ticket = rank.respond_and_send_async(id, 4, [0], aux=kvferry.Aux(tokens)).ticket
        received = gen.request_and_receive_sync(ticket, 4, [0])
        assert received.aux.first_tokens == (expected if id == 1 else (9,))
    # Records keep their order, so the second request's warning shows that the first's has had time.
    eventually(lambda: warned(2))
    assert warned(1) == bool(first)


def test_shutdown_does_not_wait_for_an_all_gather_that_only_close_can_end(ctx):
    gathers = in_python()
    first, second = start(gathers, tcp(agreement_timeout=100 * LONG))
    with second:
        first.request_and_receive_async(ctx.ticket(1), 4, [0]).wait_timeout(0)
        eventually(lambda: gathers[0].barrier.n_waiting)
        stopping = threading.Thread(target=first.shutdown, daemon=True)
        stopping.start()
        eventually(lambda: not stopping.is_alive())
        assert isinstance(first.check_gen_transfer_status().failed[1], kvferry.ShutDown)
