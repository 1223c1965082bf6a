"""Hands the library's log records to `logging`, on a thread that sleeps while there are none."""

import logging
import os
import threading
import traceback
import weakref

from . import _native

# How long exit waits for handlers to take the last records, in seconds.
_EXIT_TIMEOUT = 5.0

logger = logging.getLogger("kvferry")
logger.addHandler(logging.NullHandler())

_queue = _native.LogQueue()
_threads: dict[int, threading.Thread] = {}  # by process id


def start() -> None:
    """Starts this process's thread, once. An import must not, since the process may yet fork."""
    thread = threading.Thread(target=_forward, name="kvferry-log", daemon=True)
    if _threads.setdefault(os.getpid(), thread) is thread:
        thread.start()
        # Finalizers run newest first, so at exit this one follows those of the transceivers.
        weakref.finalize(logger, _stop)


def _stop() -> None:
    if thread := _threads.get(os.getpid()):
        _queue.close()
        thread.join(_EXIT_TIMEOUT)


def _forward() -> None:
    while batch := _queue.take():
        records, dropped = batch
        for record in records:
            _emit(*record)
        if dropped:
            message = f"dropped {dropped} log records, which came faster than Python took them"
            _emit(logging.WARNING, records[-1][1], __file__, 0, message)


def _emit(level: int, created: float, file: str, line: int, message: str) -> None:
    if not logger.isEnabledFor(level):
        return
    try:
        record = logger.makeRecord(logger.name, level, file, line, message, (), None)
        record.relativeCreated -= 1000 * (record.created - created)
        record.created, record.msecs = created, created % 1 * 1000 // 1
        logger.handle(record)
    except Exception:
        # A faulty filter or handler must not end the thread.
        traceback.print_exc()


class _LevelCache(dict[int, bool]):
    """Tells Rust the logger's level, so that it need not format what would be thrown away.

    `logging` has no hook for a change of level, but it clears each logger's cache on every one.
    """

    def clear(self) -> None:
        super().clear()
        _queue.set_level(max(logger.getEffectiveLevel(), logger.manager.disable + 1))


_cache = vars(logger)["_cache"] = _LevelCache()
_cache.clear()
os.register_at_fork(after_in_child=_queue.reset_after_fork)
