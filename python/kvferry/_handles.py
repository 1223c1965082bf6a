"""Requests in progress."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Generic

from . import _asyncio
from ._book import Book, Entry
from ._errors import UsageError
from ._outcomes import Aux, Done, Received, Sent, State
from ._pool import Stream

if TYPE_CHECKING:
    from ._transceiver import Transceiver


class _Handle(Generic[Done]):
    def __init__(self, owner: Transceiver, book: Book[Done], entry: Entry[Done]) -> None:
        # A transceiver shuts down when nothing refers to it.
        self._owner = owner
        self._book: Book[Done] = book
        self._entry: Entry[Done] = entry
        # Held during the call that uses the handle up, and for good once that has succeeded.
        self._spent = threading.Lock()

    @property
    def id(self) -> int:
        """The request's id."""
        return self._entry.request.id

    @property
    def ticket(self) -> str:
        """What gen needs to receive this request. Any rank's ticket serves the whole team."""
        return self._entry.request.ticket

    @property
    def state(self) -> State:
        """The state now. In a team, it changes only through a poll or a wait."""
        return State(self._entry.request.state())

    def __repr__(self) -> str:
        return f"<kvferry.{type(self).__name__} {self.id} {self.state.name}>"

    @contextmanager
    def _spending(self, misuse: str) -> Iterator[None]:
        if not self._spent.acquire(blocking=False):
            raise UsageError(f"request {self.id} {misuse}")
        try:
            yield
        except BaseException:
            self._spent.release()
            raise


class _Waitable(_Handle[Done]):
    _WAITED = "has already been waited for: its outcome is given once"

    def cancel(self) -> None:
        """Asks for the request to fail. Its blocks stay in use until a wait or poll reports it."""
        self._entry.request.cancel()

    def wait(self) -> Done:
        """Blocks until the final state, and returns the outcome or raises its `Error`, once.

        It can be called again after Ctrl-C. In a team, every rank must wait or poll meanwhile.
        """
        with self._spending(self._WAITED):
            self._entry.request.wait(None)
        return self._book.hand_over(self._entry)

    def wait_timeout(self, timeout: float) -> State:
        """Blocks until the final state or for `timeout` seconds, and returns the state."""
        self._entry.request.wait(timeout)
        return self.state

    def __await__(self) -> Generator[Any, None, Done]:
        """As `wait`. Cancelling the task cancels the request, which can then be awaited again."""
        with self._spending(self._WAITED):
            try:
                yield from _asyncio.ended(self._entry.request).__await__()
            except BaseException:
                self.cancel()
                raise
        return self._book.hand_over(self._entry)


class Sending(_Waitable[Sent]):
    """A send in progress. Wait on it, await it, or drop it and poll for its id."""


class Receiving(_Waitable[Received]):
    """A receive in progress. Wait on it, await it, or drop it and poll for its id."""


class Streaming(_Handle[Sent]):
    """A send that is marked ready piece by piece, so that gen copies while prefill goes on.

    It can fail before it is finished, for example if gen cancels. Marks then do nothing.
    """

    _ENDED = "has already been finished or cancelled"

    def mark_ready(
        self, *, layers: range | None = None, tokens: int | None = None, stream: Stream = None
    ) -> None:
        """Says that some of the cache is final once the work queued on `stream` has finished.

        Args:
            layers: By their numbers in the whole model. Default: all.
            tokens: How many leading tokens. Default: all.
            stream: Default: the current one.
        """
        if self._spent.locked():
            raise UsageError(f"request {self.id} {self._ENDED}")
        self._entry.request.mark_ready(layers, tokens, self._owner.pool._stream(stream))

    def finish(self, aux: Aux | None = None, *, stream: Stream = None) -> Sending:
        """Says that everything is final once the work queued on `stream` has finished."""
        with self._spending(self._ENDED):
            self._entry.request.finish(aux, self._owner.pool._stream(stream))
        return Sending(self._owner, self._book, self._entry)

    def cancel(self) -> Sending:
        """Fails the send, and returns a handle that says when its blocks are free."""
        with self._spending(self._ENDED):
            self._entry.request.abort()
        return Sending(self._owner, self._book, self._entry)
