"""An exception may strike anywhere in a call. Each request must still be reported exactly once."""

import asyncio
import contextlib
import dis
import gc
import itertools
import random
import signal
import sys
import weakref
from pathlib import Path

import pytest

import kvferry
from rig import LONG, Rank, eventually, together
from test_teams import built_in, start

PACKAGE = str(Path(kvferry.__file__).parent)


class Interrupt(BaseException):
    pass


class Tracer:
    """Numbers the opcodes, calls and returns under the package's frames, and raises at one."""

    def __init__(self, strike_at=None):
        self.strike_at, self.steps, self.outermost = strike_at, 0, None
        # After its last call a method only returns or raises, and there Python runs no handler.
        self.last_call = 0

    def __enter__(self):
        # Python 3.12 gives opcode events only if some frame asks before tracing starts.
        sys._getframe().f_trace_opcodes = True
        gc.disable()
        sys.setprofile(self.profile)
        sys.settrace(self.trace)
        return self

    def __exit__(self, kind, *_):
        sys.settrace(None)
        sys.setprofile(None)
        gc.enable()
        self.outermost = None
        return kind is Interrupt

    def step(self, is_call):
        self.steps += 1
        if is_call:
            self.last_call = self.steps
        if self.steps == self.strike_at:
            raise Interrupt

    def profile(self, frame, event, _):
        if frame is self.outermost and event == "return":
            self.outermost = None
        elif self.outermost:
            self.step(True)

    def trace(self, frame, event, _):
        if event == "call" and not self.outermost and frame.f_code.co_filename.startswith(PACKAGE):
            self.outermost = frame
        if not self.outermost:
            return None
        frame.f_trace_opcodes = True
        if event == "opcode":
            name = dis.opname[frame.f_code.co_code[frame.f_lasti]]
            self.step(name.startswith(("CALL", "JUMP_BACKWARD")) and "INTRINSIC" not in name)
        return self.trace


def ids(report):
    return [*report.completed, *report.failed]


def attempt(call, id, tracer):
    """The ids that a call reported."""
    with tracer:
        try:
            result = call()
        except kvferry.Error:
            return [id]
        return ids(result) if isinstance(result, kvferry.Report) else [result.id]
    return []


def at_every_step(scenario):
    """Runs a scenario whole, and then once for each step at which it could be interrupted."""
    scenario(0, Tracer())
    scenario(1, whole := Tracer())
    assert whole.last_call > 40
    for step in range(1, whole.last_call + 1):
        scenario(1 + step, tracer := Tracer(step))
        assert tracer.steps >= step


def offer(ctx, id, completes):
    return ctx.respond_and_send_async(id, 4 if completes else 3, [0], aux=kvferry.Aux([id]))


def await_ended(handle):
    """Awaits a request that has ended, on a loop that is running already."""
    try:
        next(handle.__await__())
    except StopIteration as stop:
        return stop.value
    pytest.fail("it waited")


@pytest.mark.parametrize("side", ["ctx", "gen"])
def test_a_poll_interrupted_at_any_step_loses_and_repeats_nothing(ctx, gen, side):
    def scenario(round, tracer):
        good, bad = 2 * round, 2 * round + 1
        for block, id in enumerate([good, bad]):
            sending = offer(ctx, id, id == good)
            gen.request_and_receive_async(sending.ticket, 4, [block]).wait_timeout(LONG)
            sending.wait_timeout(LONG)
        del sending
        reported = attempt(polls[side], None, tracer)
        later = {name: poll() for name, poll in polls.items()}
        assert reported + ids(later[side]) == [good, bad] and ctx.held() == gen.held() == 0
        for received in later["gen"].completed.values():
            assert received.aux.first_tokens == (good,)
            assert received.shipments and received.duration > 0

    polls = {"ctx": ctx.check_context_transfer_status, "gen": gen.check_gen_transfer_status}
    at_every_step(scenario)


@pytest.mark.parametrize("then", ["wait", "poll"])
@pytest.mark.parametrize("completes", [True, False])
@pytest.mark.parametrize("wait", [kvferry.Receiving.wait, await_ended])
def test_a_wait_interrupted_at_any_step_leaves_its_one_report(ctx, gen, wait, completes, then):
    def scenario(id, tracer):
        receiving = gen.request_and_receive_async(offer(ctx, id, completes).ticket, 4, [0])
        receiving.wait_timeout(LONG)
        reported = attempt(lambda: wait(receiving), id, tracer)
        if not reported and then == "wait":
            reported = attempt(receiving.wait, id, Tracer())
        assert reported + ids(gen.check_gen_transfer_status()) == [id] and gen.held() == 0

    async def main():
        at_every_step(scenario)

    asyncio.run(main())


def test_an_interrupted_wait_does_not_repeat_what_a_poll_has_reported(ctx):
    def scenario(id, tracer):
        sending = offer(ctx, id, True)
        sending.cancel()
        assert ids(ctx.check_context_transfer_status(None)) == [id]
        attempt(sending.wait, id, tracer)
        assert not ids(ctx.check_context_transfer_status())

    at_every_step(scenario)


@pytest.mark.parametrize("completes", [True, False])
def test_a_synchronous_receive_interrupted_at_any_step_is_reported_if_it_began(ctx, gen, completes):
    def ended():
        receives = gen.metrics()["receives"]
        return receives["completed"] + sum(receives["failed"].values())

    def scenario(id, tracer):
        ticket, before = offer(ctx, id, completes).ticket, ended()
        reported = attempt(lambda: gen.request_and_receive_sync(ticket, 4, [0]), id, tracer)
        reported += ids(gen.check_gen_transfer_status(None))
        assert reported == [id] * (ended() - before) and gen.held() == 0

    at_every_step(scenario)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="3.10 runs handlers as a function returns")
def test_timer_signals_during_polls_lose_and_repeat_nothing(ctx):
    def handler(_, frame):
        # Once a report is in this test's hands, it is no longer the package's to guard.
        if frame.f_code.co_filename != __file__:
            raise Interrupt

    previous = signal.signal(signal.SIGALRM, handler)
    delays, new_ids, strikes = random.Random(1), itertools.count(), 0

    def round():
        nonlocal strikes
        submitted = list(itertools.islice(new_ids, delays.choice([1, 500])))
        for id in submitted:
            ctx.respond_and_send_async(id, 4, [0]).cancel()
        report = kvferry.Report({}, {})
        try:
            signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-6, 2e-5 * len(submitted)))
            report = ctx.check_context_transfer_status(None)
        except Interrupt:
            strikes += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert ids(report) + ids(ctx.check_context_transfer_status(None)) == submitted
        return strikes >= 30

    try:
        eventually(round)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert ctx.held() == 0


def test_an_interrupted_poll_keeps_a_team_in_step(ctx):
    def handler(*_):
        raise Interrupt

    first, second = start(built_in())
    previous = signal.signal(signal.SIGALRM, handler)
    with first, second:
        ticket = offer(ctx, 1, True).ticket
        for rank in (first, second):
            rank.request_and_receive_async(ticket, 4, [0])
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            with pytest.raises(Interrupt):
                first.check_gen_transfer_status(None)
        finally:
            signal.signal(signal.SIGALRM, previous)
        assert ids(second.check_gen_transfer_status(None)) == [1]
        reports = together(first.check_gen_transfer_status, second.check_gen_transfer_status)
        assert [ids(report) for report in reports] == [[1], []]


def test_a_raised_failure_does_not_keep_its_transceiver_open():
    rank = Rank()
    sending, alive = rank.respond_and_stream(1, 4, [0]).cancel(), weakref.ref(rank)
    gc.disable()
    try:
        with contextlib.suppress(kvferry.Cancelled):
            sending.wait()
        del rank, sending
        assert alive() is None
    finally:
        gc.enable()
