"""Lets asyncio tasks wait for requests, with one descriptor for each event loop and no thread."""

import asyncio
import itertools
import weakref
from collections.abc import Generator
from typing import Any

from . import _native


class _Sleepers:
    """The tasks of one event loop that wait for requests. The loop owns it, as a reader."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.notifier = _native.LoopNotifier()
        self.tokens = itertools.count()
        self.futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.notifier.fileno(), self.wake)

    def wake(self) -> None:
        for token in self.notifier.take():
            if (future := self.futures.get(token)) is not None and not future.done():
                future.set_result(None)


_BY_LOOP: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, _Sleepers]
_BY_LOOP = weakref.WeakValueDictionary()


def ended(request: _native.Request) -> Generator[Any, None, None]:
    """Suspends a task until the request has its final state."""
    loop = asyncio.get_running_loop()
    if (sleepers := _BY_LOOP.get(loop)) is None:
        sleepers = _BY_LOOP[loop] = _Sleepers(loop)
    token = next(sleepers.tokens)
    if request.watch(sleepers.notifier, token):
        sleepers.futures[token] = loop.create_future()
        try:
            yield from sleepers.futures[token]
        finally:
            del sleepers.futures[token]
