"""The library's events, as records of `logging`."""

import ctypes
import logging
import os
import re
import shlex
import sys
import threading
import time
from pathlib import Path

import pytest

import kvferry
from kvferry import _logging
from rig import LONG, eventually
from test_interpreter import ends_cleanly, launch

# More than the queue holds of debug records.
FLOOD = 4200


def records(caplog, pattern):
    return [record for record in caplog.records if re.search(pattern, record.getMessage())]


def wait_for(caplog, pattern):
    eventually(lambda: records(caplog, pattern))
    [record] = records(caplog, pattern)
    return record


def transfer(ctx, gen, id):
    sending = ctx.respond_and_send_async(id, 4, [0])
    gen.request_and_receive_sync(sending.ticket, 4, [0])
    sending.wait()


def fail(ctx, id):
    sending = ctx.respond_and_send_async(id, 4, [0])
    sending.cancel()
    with pytest.raises(kvferry.Cancelled):
        sending.wait()


def test_a_failure_is_a_warning_that_names_its_request(ctx, caplog):
    fail(ctx, 101)
    record = wait_for(caplog, r"^kv_transfer\{side=Ctx id=101 .*\}: failed .*cancelled")
    assert (record.name, record.levelno) == ("kvferry", logging.WARNING)
    assert record.pathname.endswith(".rs") and record.lineno > 0


@pytest.mark.parametrize("name", ["kvferry", None])
def test_a_change_of_level_counts_at_once_and_disabled_events_stay_in_rust(
    ctx, gen, caplog, monkeypatch, name
):
    queued, emit = [], _logging._emit
    monkeypatch.setattr(_logging, "_emit", lambda *it: (queued.append(it[-1]), emit(*it)))

    # A rank wakes its caller before it logs, but logs before it ends its next request.
    transfer(ctx, gen, 201)
    transfer(ctx, gen, 211)
    with caplog.at_level(logging.DEBUG, name):
        transfer(ctx, gen, 202)
        assert wait_for(caplog, r"side=Gen id=202 .*completed").levelno == logging.DEBUG
    transfer(ctx, gen, 203)
    logging.disable(logging.WARNING)
    try:
        fail(ctx, 204)
        transfer(ctx, gen, 214)
    finally:
        logging.disable(logging.NOTSET)
    fail(ctx, 205)
    wait_for(caplog, "id=205 ")
    assert set(re.findall(r"id=(20\d) ", "\n".join(queued))) == {"202", "205"}


def test_transfers_go_on_while_the_gil_is_held_and_dropped_records_are_counted(ctx, caplog):
    caplog.set_level(logging.DEBUG, "kvferry")
    ids = range(10_000, 10_000 + FLOOD)
    for id in [*ids, 301]:
        ctx.respond_and_send_async(id, 4, [0], timeout=10 * LONG)
    script = f"""
import sys
sys.path[:0] = {[str(Path(__file__).parent), *sys.path]!r}
import kvferry
from rig import Rank
with Rank() as gen:
    for id in {ids}:
        gen.request_and_receive_sync(f"{ctx.address}/{{id}}", 4, [0])
    gen.decline("{ctx.address}/301")
    # Ctx handles a link's frames in order, so it has seen the decline once it has refused this.
    try:
        gen.request_and_receive_sync("{ctx.address}/302", 8, [0, 1])
    except kvferry.Incompatible:
        pass
"""
    ctx.respond_and_send_async(302, 4, [0], timeout=10 * LONG)
    # A call through `PyDLL` keeps the GIL, here for the whole life of the gen process.
    assert ctypes.PyDLL(None).system(shlex.join([sys.executable, "-c", script]).encode()) == 0
    released = time.time()

    dropped = wait_for(caplog, r"^dropped \d+ log records")
    kept, each = len(records(caplog, r"id=1\d{4} ")), len(records(caplog, "id=10000 "))
    # The thread may have taken one batch from the queue before it had to wait for the GIL.
    assert dropped.levelno == logging.WARNING and 4000 < kept <= 2 * 4096
    # A few more may be about the link.
    assert 0 <= int(dropped.getMessage().split()[1]) - (each * FLOOD - kept) < 10
    # The warning came when the queue was full of debug records. It carries the time of its event.
    assert wait_for(caplog, r"id=301 .*failed .*declined").created < released


def test_a_faulty_filter_loses_only_its_own_record(ctx, caplog, capsys):
    def faulty(record):
        if "id=401 " in record.getMessage():
            raise RuntimeError("a faulty filter")
        return True

    _logging.logger.addFilter(faulty)
    try:
        fail(ctx, 401)
        fail(ctx, 402)
        wait_for(caplog, "id=402 ")
    finally:
        _logging.logger.removeFilter(faulty)
    assert "a faulty filter" in capsys.readouterr().err


def test_the_thread_never_wakes_without_a_record(ctx, gen):
    [thread] = [thread for thread in threading.enumerate() if thread.name == "kvferry-log"]
    status = Path(f"/proc/{os.getpid()}/task/{thread.native_id}/status")

    def sleeps_through_a_transfer():
        before = re.findall(r"ctxt_switches:\s*(\d+)", status.read_text())
        transfer(ctx, gen, 501)
        time.sleep(1)
        return before == re.findall(r"ctxt_switches:\s*(\d+)", status.read_text())

    eventually(sleeps_through_a_transfer)


def test_exit_logs_the_requests_that_it_ends(tmp_path):
    script = """
import logging
logging.basicConfig(filename=sys.argv[1])
for id in range(100):
    ctx.respond_and_send_async(id, 4, [0])
"""
    ends_cleanly(launch(script, tmp_path / "log"))
    failed = re.findall(r"id=(\d+) .*failed .*shut_down", (tmp_path / "log").read_text())
    assert sorted(map(int, failed)) == list(range(100))


def test_a_stuck_handler_does_not_stop_exit():
    script = """
import logging
entered = threading.Event()
logging.getLogger("kvferry").addFilter(lambda record: (entered.set(), time.sleep(600)))
kvferry._logging._EXIT_TIMEOUT = 0.1
ctx.respond_and_send_async(1, 4, [0]).cancel()
assert entered.wait(60)
"""
    ends_cleanly(launch(script))


def test_a_forked_child_logs_its_own_requests_and_not_its_parents(tmp_path):
    script = """
import logging
logging.basicConfig(filename=sys.argv[1], format="%(process)d %(message)s")
parent, entered, forked = os.getpid(), threading.Event(), threading.Event()

def stall(record):
    entered.set()
    return os.getpid() != parent or forked.wait(60)
logging.getLogger("kvferry").addFilter(stall)

def fail(rank, id):
    sending = rank.respond_and_send_async(id, 4, [0])
    sending.cancel()
    sending.wait_timeout(60)

# At the fork, the first record is in the filter and the second in the queue.
fail(ctx, 1)
assert entered.wait(60)
fail(ctx, 2)
if (child := os.fork()) == 0:
    fail(Rank(1, slow), 3)
    sys.exit()
forked.set()
assert os.waitpid(child, 0)[1] == 0
"""
    parent = launch(script, tmp_path / "log")
    ends_cleanly(parent)
    logged = re.findall(r"(?m)^(\d+) .*id=(\d+) ", (tmp_path / "log").read_text())
    origins = sorted((id, int(pid) == parent.pid) for pid, id in logged)
    assert origins == [("1", True), ("2", True), ("3", False)]
