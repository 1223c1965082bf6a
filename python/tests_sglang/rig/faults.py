"""Faults that a server brings on itself. `RIG_HOOK` names one."""

from sglang.srt.runtime_context import get_parallel

import kvferry
from kvferry.sglang._receiver import Receiver


def fail_one_stage():
    """The receive of room n, below 10, fails on pipeline stage n - 1 when its bytes are in."""
    ended = Receiver.ended

    def end_badly(receiver, outcome):
        is_struck = receiver.bootstrap_room == get_parallel().pp_rank + 1
        ended(receiver, kvferry.ChecksumMismatch("a planted fault") if is_struck else outcome)

    Receiver.ended = end_badly
