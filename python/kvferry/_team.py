"""The all-gather over which a team of ranks agrees on each request's outcome."""

import abc
import threading
from collections.abc import Sequence

from . import _logging, _native
from ._config import Config

# How long shutdown waits for an all-gather that has been closed to return, in seconds.
_CLOSE_TIMEOUT = 5.0


class AllGather(abc.ABC):
    """An engine's own all-gather. Give kvferry a communicator that nothing else uses.

    Attributes:
        rank: This rank's number in the team, from 0.
        size: How many ranks the team has.
    """

    rank: int
    size: int

    @abc.abstractmethod
    def all_gather(self, value: bytes, timeout: float) -> Sequence[bytes]:
        """Returns every rank's value in rank order, or raises within about `timeout` seconds.

        Values differ in length. All calls come from one daemon thread, and none follows a failure.
        """

    def close(self) -> None:  # noqa: B027 (optional)
        """Called at shutdown, from another thread. It should end a call that is under way."""


class TcpAllGather:
    """The built-in all-gather. It serves one transceiver."""

    def __init__(self, communicator: _native.Communicator) -> None:
        self._communicator = communicator

    @staticmethod
    def join(address: str, rank: int, size: int, config: Config | None = None) -> "TcpAllGather":
        """Joins the team whose rank 0 listens on `host:port`, under `config`'s secret and timeouts.

        Rank 0 listens by this same call, or by a `Rendezvous`.
        """
        _logging.start()
        return TcpAllGather(_native.Communicator.join(address, rank, size, config or Config()))


class Rendezvous:
    """Rank 0's listening socket, for a team that does not know its port in advance."""

    def __init__(self, address: str = "127.0.0.1:0", config: Config | None = None) -> None:
        _logging.start()
        self._native = _native.Rendezvous(address, config or Config())

    @property
    def address(self) -> str:
        """What the other ranks pass to `TcpAllGather.join`."""
        return self._native.address

    def accept(self, size: int) -> TcpAllGather:
        """Waits for the team's other ranks, for at most the agreement timeout."""
        return TcpAllGather(self._native.accept(size))


class Relay:
    """Runs an `AllGather` on a Python thread, since the library's threads never take the GIL."""

    def __init__(self, team: AllGather) -> None:
        self._team = team
        self._native, self.communicator = _native.Relay.open(team.rank, team.size)
        self._thread = threading.Thread(target=self._serve, name="kvferry-gather", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        try:
            while question := self._native.next():
                self._native.answer(self._team.all_gather(*question))
        except BaseException as error:
            self._native.close(repr(error))

    def close(self) -> None:
        self._native.close("this rank has left its team")
        self._team.close()
        if self._thread is not threading.current_thread():
            self._thread.join(_CLOSE_TIMEOUT)
