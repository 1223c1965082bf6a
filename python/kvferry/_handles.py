"""Requests in progress, and holds.

A signal handler may raise whenever the interpreter enters or leaves a call, or loops. So each
method that gives a report, here and on `Transceiver`, has one shape. It makes its `Receipts` first,
does everything else inside one `try` that hands them back, and after that only returns or raises.
A `finally`, a `with` or a wrapper around it would add a call that nothing guards.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Generic, cast

from . import _asyncio, _native
from ._errors import Error, UsageError, from_native
from ._outcomes import Aux, Done, Received, Sent, State, build_outcome
from ._pool import Blocks, Stream, tables

if TYPE_CHECKING:
    from ._transceiver import Transceiver


class _Handle(Generic[Done]):
    def __init__(self, owner: Transceiver, request: _native.Request) -> None:
        # A transceiver shuts down when nothing refers to it.
        self._owner = owner
        self._request = request

    @property
    def id(self) -> int:
        """The request's id."""
        return self._request.id

    @property
    def ticket(self) -> str:
        """What gen needs to receive this request. Any rank's ticket serves the whole team."""
        return self._request.ticket

    @property
    def state(self) -> State:
        """The state now. In a voting team, it changes only through a poll or a wait."""
        return State(self._request.state())

    def __repr__(self) -> str:
        return f"<kvferry.{type(self).__name__} {self.id} {self.state.name}>"


class _Waitable(_Handle[Done]):
    def cancel(self) -> None:
        """Asks for the request to fail. Its blocks stay in use until a wait or poll reports it."""
        self._request.cancel()

    def wait(self) -> Done:
        """Blocks until the final state, and returns the outcome or raises its `Error`, once.

        It can be called again after Ctrl-C. In a voting team, every rank must wait or poll
        meanwhile.
        """
        taken = _native.Receipts()
        try:
            self._claim(taken)
            self._request.wait(None)
            outcome = build_outcome(self._request.outcome(taken))
            if not isinstance(outcome, Error):
                return cast("Done", outcome)
        except BaseException:
            taken.hand_back()
            raise
        try:
            raise outcome
        finally:
            # The traceback refers to this frame, and the cycle would keep the transceiver open.
            del outcome

    def wait_timeout(self, timeout: float) -> State:
        """Blocks until the final state or for `timeout` seconds, and returns the state."""
        self._request.wait(timeout)
        return self.state

    def __await__(self) -> Generator[Any, None, Done]:
        """As `wait`. Cancelling the task cancels the request, which can then be awaited again."""
        taken = _native.Receipts()
        try:
            self._claim(taken)
            yield from _asyncio.ended(self._request)
            outcome = build_outcome(self._request.outcome(taken))
            if not isinstance(outcome, Error):
                return cast("Done", outcome)
        except UsageError:
            # The request is another waiter's, and must not be cancelled.
            raise
        except BaseException:
            taken.hand_back()
            self._request.cancel()
            raise
        try:
            raise outcome
        finally:
            del outcome

    def _claim(self, taken: _native.Receipts) -> None:
        if not self._request.claim(taken):
            raise UsageError(
                f"request {self.id} has already been waited for: its outcome is given once"
            )


class Sending(_Waitable[Sent]):
    """A send in progress. Wait on it, await it, or drop it and poll for its id."""


class Receiving(_Waitable[Received]):
    """A receive in progress. Wait on it, await it, or drop it and poll for its id."""


class Streaming(_Handle[Sent]):
    """A send that is marked ready piece by piece, so that gen copies while prefill goes on.

    It can fail before it is finished, for example if gen cancels. Marks then do nothing.
    """

    _ended = False

    def add_blocks(self, blocks: Blocks) -> None:
        """Gives the send the blocks that prefill has allocated since, before they are marked ready.

        Args:
            blocks: The table so far, or one for each group. Entries that were given before stay,
                and may be repeated or None, but not changed.
        """
        self._check_open()
        self._request.add_blocks(tables(blocks))

    def mark_ready(
        self, *, layers: range | None = None, tokens: int | None = None, stream: Stream = None
    ) -> None:
        """Says that some of the cache is final once the work queued on `stream` has finished.

        Args:
            layers: By their numbers in the whole model. Default: all.
            tokens: How many leading tokens. Default: all.
            stream: Default: the current one.
        """
        self._check_open()
        self._request.mark_ready(layers, tokens, self._owner.pool._stream(stream))

    def finish(self, aux: Aux | None = None, *, stream: Stream = None) -> Sending:
        """Says that everything is final once the work queued on `stream` has finished."""
        self._check_open()
        self._request.finish(aux, self._owner.pool._stream(stream))
        return self._end()

    def cancel(self) -> Sending:
        """Fails the send, and returns a handle that says when its blocks are free."""
        self._check_open()
        self._request.abort()
        return self._end()

    def _check_open(self) -> None:
        if self._ended:
            raise UsageError(f"request {self.id} has already been finished or cancelled")

    def _end(self) -> Sending:
        sending = Sending(self._owner, self._request)
        self._ended = True
        return sending


class Hold:
    """Keeps a ticket's send from reaching its deadline. Dropping it does not release it.

    It ends when this rank receives or declines the ticket, when its link to ctx is lost, and after
    either side's `max_hold_time`.
    """

    def __init__(self, owner: Transceiver, hold: _native.Hold) -> None:
        self._owner = owner
        self._native = hold

    def release(self) -> None:
        """Lets go. After its last hold, a send has one more transfer timeout."""
        self._native.release()

    @property
    def error(self) -> Error | None:
        """Why it has ended. None while it lasts, and if this rank ended it."""
        parts = self._native.error()
        return from_native(parts) if parts else None
