"""A poll starts no thread, and does no work for requests that are still open."""

import sys

import pytest

import kvferry
from rig import Rank
from test_interpreter import ends_cleanly, launch


def test_polls_and_prepares_start_no_thread():
    script = """
import test_teams
from rig import eventually
team = test_teams.start(test_teams.built_in(), slow)
gen.request_and_receive_async(ctx.ticket(1), 4, [0])
eventually(lambda: ctx.prepare_context_requests([1]).asked)
calls = [
    lambda: gen.check_gen_transfer_status(1, timeout=600),
    lambda: ctx.prepare_context_requests([2], timeout=600),
    team[0].check_gen_transfer_status,
    lambda: team[0].prepare_context_requests([2]),
]
def look(*_):
    during.update(os.listdir("/proc/self/task"))
    raise KeyboardInterrupt
signal.signal(signal.SIGALRM, look)
for call in calls:
    before, during = set(os.listdir("/proc/self/task")), set()
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        call()
    except KeyboardInterrupt:
        pass
    assert during and during <= before
"""
    ends_cleanly(launch(script))


def calls_made_by(call):
    events = []
    sys.setprofile(lambda _, event, __: events.append(event))
    call()
    sys.setprofile(None)
    return len(events)


def test_an_idle_poll_does_no_more_after_a_refused_one_with_many_requests_open():
    with Rank() as ctx:
        idle = calls_made_by(ctx.check_context_transfer_status)
        for id in range(1000):
            ctx.respond_and_send_async(id, 4, [0])
        with pytest.raises(kvferry.InvalidInput, match="timeout"):
            ctx.check_context_transfer_status(1, timeout=-1e-6)
        assert calls_made_by(ctx.check_context_transfer_status) == idle
