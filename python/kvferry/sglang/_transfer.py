"""What a sender and a receiver have in common."""

import reprlib
from typing import TYPE_CHECKING, Literal

from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common.conn import KVTransferError

from .._errors import Cancelled, Error
from .._outcomes import Received, Sent
from .._settings import invalid

if TYPE_CHECKING:
    from ._manager import Manager


class Transfer:
    """One request on one rank. SGLang merges its ranks' states, and fails all if one fails.

    Attributes:
        tokens: The request's length.
        error: The first reason why it has failed.
        outcome: Set once kvferry has completed it.
    """

    side: Literal["ctx", "gen"]

    def __init__(self, manager: "Manager", room: int) -> None:
        self.kv_mgr, self.bootstrap_room = manager, room
        self.tokens = 0
        self.error: Error | None = None
        self.outcome: Sent | Received | None = None
        self._is_submitted = self._is_aborted = self._has_followed = False
        # Decode takes room 0 in its metadata to mean that nothing has arrived.
        if not (isinstance(room, int) and 0 < room < 1 << 64):
            self._refuse(invalid(f"bootstrap_room is {reprlib.repr(room)}, not 1 to 2**64 - 1"))

    @property
    def is_open(self) -> bool:
        """Whether kvferry has yet to report it, which it does once its copies have stopped."""
        self.kv_mgr.collect()
        return self._is_submitted and self.kv_mgr.open.get(self.bootstrap_room) is self

    @property
    def may_touch_pages(self) -> bool:
        return self.is_open

    def ended(self, outcome: Sent | Received | Error) -> None:
        if isinstance(outcome, Error):
            self.error = self.error or outcome
        else:
            self.outcome = outcome

    def abort(self) -> None:
        self._fail(Cancelled(f"{Cancelled.cause}: the request was aborted"))

    def follow(self, reason: str | None = None) -> None:
        """Fails because the ranks' merged state has, for another rank's reason if that is known."""
        self._has_followed |= self.error is None
        detail = "the request failed on another rank" + (f": {reason}" if reason else "")
        self._fail(Cancelled(f"{Cancelled.cause}: {detail}"))

    def failure_exception(self) -> None:
        self.follow()
        raise KVTransferError(self.bootstrap_room, str(self.error), self._has_followed)

    def clear(self) -> None:
        """SGLang's last call, also for a request that it drops before any transfer."""
        if self.outcome is None:
            self.abort()

    def _progress(self) -> int:
        """A failure shows at once, so that other ranks stop too. `_release` keeps its pages."""
        is_open = self.is_open
        if self.error:
            return int(KVPoll.Failed)
        return int(KVPoll.Transferring if is_open else KVPoll.Success)

    def _refuse(self, error: Error) -> None:
        """Fails a request whose room is not its own, so the other side is told nothing."""
        self.error, self._is_aborted = error, True

    def _submitted(self) -> None:
        self._is_submitted = True
        self.kv_mgr.open[self.bootstrap_room] = self

    def _fail(self, error: Error) -> None:
        """Also tells the other side, once."""
        self.error = self.error or error
        if not self._is_aborted:
            self._is_aborted = True
            if self.is_open:
                self.kv_mgr.ferry.cancel_request(self.side, self.bootstrap_room)
            elif not self._is_submitted:
                self._withdraw()

    def _withdraw(self) -> None:
        """Tells the other side that this request will not be submitted."""
        raise NotImplementedError
