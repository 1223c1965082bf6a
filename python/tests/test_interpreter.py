"""Ctrl-C, exit and fork, each in an interpreter of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rig import LONG

PRELUDE = """
import asyncio, os, signal, sys, threading, time
import numpy as np, kvferry
from rig import Rank
slow = kvferry.Config(
    backends=["tcp"], kv_transfer_timeout=600, agreement_timeout=600, peer_timeout=600
)
ctx, gen = Rank(1, slow), Rank(None, slow)

def interrupted(call):
    # The timer's thread can only run if the call has released the GIL.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        call()
    except KeyboardInterrupt:
        return
    sys.exit("the call returned")

def in_background(call):
    def quietly():
        try:
            call()
        except kvferry.Error:
            pass
    threading.Thread(target=quietly, daemon=True).start()
"""


def launch(script, *arguments):
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    return subprocess.Popen(
        [sys.executable, "-X", "faulthandler", "-c", PRELUDE + script, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path, "PYTHONWARNINGS": "ignore"},
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def ends_cleanly(process):
    try:
        _, errors = process.communicate(timeout=2 * LONG)
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, "")


def test_ctrl_c_ends_each_wait_and_loses_no_request():
    script = """
receiving = gen.request_and_receive_async(ctx.ticket(1), 4, [0])
interrupted(receiving.wait)
interrupted(lambda: receiving.wait_timeout(600))
interrupted(lambda: ctx.prepare_context_requests([9], timeout=600))
interrupted(lambda: kvferry.Rendezvous(config=slow).accept(2))
interrupted(lambda: gen.check_gen_transfer_status(None))
ctx.respond_and_send_async(1, 4, [5])
assert receiving.wait_timeout(60) is kvferry.State.COMPLETED
time.sleep(0.2)
assert list(gen.check_gen_transfer_status().completed) == [1]
assert receiving.wait().id == 1 and np.array_equal(gen.read(0), ctx.read(5))

interrupted(lambda: gen.request_and_receive_sync(ctx.ticket(2), 4, [0]))
assert isinstance(gen.check_gen_transfer_status(None).failed[2], kvferry.Cancelled)
"""
    ends_cleanly(launch(script))


@pytest.mark.parametrize("gather", ["in_python", "built_in"])
def test_ctrl_c_and_exit_do_not_wait_for_a_silent_rank(gather):
    script = """
import test_teams
first, silent = test_teams.start(getattr(test_teams, sys.argv[1])(), slow)
receiving = first.request_and_receive_async(ctx.ticket(1), 4, [0])
interrupted(first.check_gen_transfer_status)
interrupted(receiving.wait)
"""
    ends_cleanly(launch(script, gather))


def test_exit_is_clean_with_copies_waits_and_tasks_in_flight():
    script = """
import torch
def large():
    pages = torch.ones(64, 16, 1 << 16, dtype=torch.uint8)
    tensor = kvferry.Tensor(pages, "block token element", layers=0, roles="latent")
    return kvferry.Transceiver(kvferry.Pool([tensor]), slow)
source, target = large(), large()

async def forever():
    await gen.request_and_receive_async(ctx.ticket(1), 4, [0])
in_background(lambda: asyncio.run(forever()))
in_background(ctx.respond_and_send_async(2, 4, [0]).wait)
in_background(lambda: ctx.check_context_transfer_status(None))
streaming = ctx.respond_and_stream(3, 4, [1])
time.sleep(0.2)
ticket = source.respond_and_send_async(1, 1024, range(64)).ticket
target.request_and_receive_async(ticket, 1024, range(64)).wait_timeout(0.01)
"""
    ends_cleanly(launch(script))


def test_exit_is_clean_inside_a_gloo_collective(tmp_path):
    script = """
import torch.distributed as dist
from kvferry.torch import TorchAllGather
rank = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
gather = TorchAllGather(dist.new_group(backend="gloo"))
time.sleep(0.3 * rank)
assert gather.all_gather(b"x" * 999 * rank, 60) == [b"", b"x" * 999]
member = Rank(None, slow, range(rank, rank + 1), gather)
if rank == 0:
    member.request_and_receive_async(ctx.ticket(1), 4, [0]).wait_timeout(0.5)
else:
    sys.stdin.read()
"""
    voter, silent = (launch(script, rank, tmp_path / "store") for rank in range(2))
    try:
        ends_cleanly(voter)
    finally:
        ends_cleanly(silent)


def test_a_forked_child_leaves_its_parents_transfers_alone():
    script = """
sending = ctx.respond_and_send_async(1, 4, [3])
if (child := os.fork()) == 0:
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
gen.request_and_receive_sync(sending.ticket, 4, [0])
assert np.array_equal(gen.read(0), ctx.read(3))
"""
    ends_cleanly(launch(script))
