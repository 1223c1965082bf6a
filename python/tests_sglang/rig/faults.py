"""Faults that one rank brings on one request, while a file in the folder `RIG_FAULTS` says so."""

import os
import threading
import time
from pathlib import Path

from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import get_parallel

import kvferry
from kvferry import _native
from kvferry.sglang._receiver import Receiver
from kvferry.sglang._sender import Sender


def _file(fault, request):
    parallel = get_parallel()
    rank = parallel.pp_rank * parallel.tp_size + parallel.tp_rank
    return Path(os.environ["RIG_FAULTS"], f"{fault}-{request.bootstrap_room}-{rank}")


def _corrupt(ended):
    """The receive fails when its bytes are in."""

    def end_badly(receiver, outcome):
        is_struck = _file("corrupt", receiver).exists()
        ended(receiver, kvferry.ChecksumMismatch("checksum_mismatch") if is_struck else outcome)

    return end_badly


def _stall(submit):
    """The copy follows work on a stream, as on a hung GPU, so not even a cancel frees its pages."""

    def finish_when_let(stream, file):
        while file.exists():
            time.sleep(0.01)
        stream.finish()

    def submit_behind_work(transfer, *arguments, **more):
        if not (file := _file("stall", transfer)).exists():
            return submit(transfer, *arguments, **more)
        pool, stream = transfer.kv_mgr.ferry.pool, _native.ManualStream()
        threading.Thread(target=finish_when_let, args=(stream, file), daemon=True).start()
        pool._stream = lambda _: stream
        try:
            return submit(transfer, *arguments, **more)
        finally:
            del pool._stream

    return submit_behind_work


def _lag(checkpoint):
    """The prefix cache takes one token too few, as it does with an EAGLE drafter."""

    def take_less(cache, req, *, up_to, **more):
        checkpoint(cache, req, up_to=up_to - _file("lag", req).exists(), **more)

    return take_less


def _late(init):
    """The send opens only once all of decode's asks have gone with their links."""

    def open_unasked(sender, *arguments):
        if (file := _file("late", sender)).exists():
            file.with_suffix(".reached").touch()
            while file.exists() and sender.kv_mgr.ferry.status()["links"]:
                time.sleep(0.01)
        init(sender, *arguments)

    return open_unasked


Sender.init = _late(Sender.init)
Receiver.ended = _corrupt(Receiver.ended)
Receiver.send_metadata, Sender.send = _stall(Receiver.send_metadata), _stall(Sender.send)
UnifiedRadixCache.checkpoint = _lag(UnifiedRadixCache.checkpoint)
