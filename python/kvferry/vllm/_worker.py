"""A worker's half: carries out the scheduler's orders, and says which requests have ended."""

import contextlib
import logging
from collections.abc import Callable
from typing import NamedTuple

from .._errors import Error, InvalidInput
from .._handles import Hold
from .._outcomes import Received, Sent
from .._transceiver import Transceiver
from ._orders import Orders
from ._pages import Cache

logger = logging.getLogger("kvferry")


class Ended(NamedTuple):
    """A request whose blocks kvferry no longer touches on this rank."""

    request: str
    is_send: bool
    outcome: Sent | Received | Error


class Worker:
    """No call waits for the network or for another rank, except to start and to stop."""

    def __init__(self, cache: Cache, start: Callable[[], Transceiver]) -> None:
        self._cache, self._start = cache, start
        self.transceiver = start()
        self._is_stopped = False
        # vLLM's name for each open request, by kvferry's id.
        self._sends: dict[int, str] = {}
        self._receives: dict[int, str] = {}
        self._holds: dict[int, Hold] = {}
        # These wait here only while the engine sleeps.
        self._declines: dict[int, str] = {}
        self._ended: list[Ended] = []

    def carry_out(self, orders: Orders) -> None:
        ferry = self.transceiver
        for request, id, tokens, tables, receivers, timeout in orders.sends:
            blocks = self._cache.tables(tables, tokens)
            try:
                ferry.respond_and_send_async(
                    id, tokens, blocks, receivers=receivers, timeout=timeout
                )
                self._sends[id] = request
            except Error as error:
                self._refuse(request, True, error)

        # Holds go first, so that a send outlives the first of several receives that share it.
        for id, ticket in orders.holds.items():
            # If the ticket is bad, its receive will say so.
            with contextlib.suppress(Error):
                self._holds[id] = ferry.hold(ticket, id=id)

        for request, id, ticket, tokens, tables in orders.receives:
            blocks = self._cache.tables(tables, tokens)
            hold = self._holds.pop(id, None)
            try:
                ferry.request_and_receive_async(ticket, tokens, blocks, id=id, prefix=True)
                self._receives[id] = request
            except Error as error:
                self._refuse(request, False, error)
                if hold:
                    hold.release()

        for request, reason in orders.refusals.items():
            self._refuse(request, False, InvalidInput(reason))

        self._declines |= orders.declines
        if self._declines and not self._is_stopped:
            self._decline()

    def take_ended(self) -> list[Ended]:
        """Gives each send and receive that was ordered exactly once."""
        self._poll()
        ended, self._ended = self._ended, []
        return ended

    def stop(self) -> None:
        """Lets go of the cache. Open requests fail, as do later ones until `restart`."""
        self._is_stopped = True
        self.transceiver.shutdown()
        self._holds.clear()
        self._poll()

    def restart(self) -> None:
        """Starts a new instance, to which the tickets of the last are stale. All ranks call it."""
        if self._is_stopped:
            self.transceiver = self._start()
            self._is_stopped = False
            self._decline()

    def _decline(self) -> None:
        ferry, declines, self._declines = self.transceiver, self._declines, {}
        for id, ticket in declines.items():
            if id in self._receives:
                ferry.cancel_request("gen", id)
            # If ctx cannot be told, its deadline ends the send.
            with contextlib.suppress(Error):
                ferry.decline(ticket, id=id)
            if hold := self._holds.pop(id, None):
                hold.release()

    def _poll(self) -> None:
        if self._sends:
            sends = self.transceiver.check_context_transfer_status()
            for id, sent in (sends.completed | sends.failed).items():
                self._ended.append(Ended(self._sends.pop(id), True, sent))
        if self._receives:
            receives = self.transceiver.check_gen_transfer_status()
            for id, received in (receives.completed | receives.failed).items():
                request = self._receives.pop(id)
                self._ended.append(Ended(request, False, received))
                if isinstance(received, Error) and received.cause != "cancelled":
                    logger.warning("the load for request %r failed: %s", request, received)

    def _refuse(self, request: str, is_send: bool, error: Error) -> None:
        what = "send" if is_send else "load"
        logger.warning("the %s for request %r was refused: %s", what, request, error)
        self._ended.append(Ended(request, is_send, error))
