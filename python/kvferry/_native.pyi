"""The Rust half of the package. It is private: use the classes in `kvferry`."""

from collections.abc import Sequence
from typing import Any, TypeAlias, final

from ._arrays import Exported
from ._config import Config
from ._errors import ErrorParts
from ._outcomes import Aux, Row
from ._pool import Group, Tensor

__all__ = [
    "VERSION",
    "Communicator",
    "Hold",
    "LogQueue",
    "LoopNotifier",
    "ManualStream",
    "Pool",
    "Receipts",
    "Relay",
    "Rendezvous",
    "Request",
    "Transceiver",
    "any_of",
    "causes",
    "leak",
    "note_fork",
    "probe",
    "ticket",
]

_Stream: TypeAlias = tuple[int, int] | ManualStream | None
_Tables: TypeAlias = Sequence[Sequence[int | None]]
_Terms: TypeAlias = tuple[int, _Tables, float | None, _Stream]

VERSION: str

def causes() -> list[str]: ...
def leak(object: object) -> None: ...
def note_fork() -> None: ...
def probe(backend: str) -> str: ...
def any_of(tickets: list[str]) -> str: ...
def ticket(address: str, instance: int, id: int) -> str: ...

@final
class SharedMemory:
    def __new__(cls, size: int) -> SharedMemory: ...
    def address(self) -> int: ...

@final
class Pool:
    def __new__(
        cls,
        tensors: Sequence[tuple[str, Tensor, Exported]],
        groups: Sequence[Group],
        shared: Sequence[SharedMemory],
    ) -> Pool: ...
    def device(self) -> int | None: ...

@final
class LoopNotifier:
    def __new__(cls) -> LoopNotifier: ...
    def fileno(self) -> int: ...
    def take(self) -> list[int]:
        """The tokens that were woken. The descriptor is readable while there are any."""

@final
class LogQueue:
    def __new__(cls) -> LogQueue: ...
    def set_level(self, level: int) -> None: ...
    def take(self) -> tuple[list[tuple[int, float, str, int, str]], int] | None:
        """Blocks for records, and says how many were dropped. None once closed and empty."""
    def close(self) -> None: ...
    def reset_after_fork(self) -> None: ...

@final
class Communicator:
    @staticmethod
    def join(address: str, rank: int, size: int, config: Config) -> Communicator: ...

@final
class Rendezvous:
    def __new__(cls, address: str, config: Config) -> Rendezvous: ...
    @property
    def address(self) -> str: ...
    def accept(self, size: int) -> Communicator: ...

@final
class Relay:
    @staticmethod
    def open(rank: int, size: int) -> tuple[Relay, Communicator]: ...
    def next(self) -> tuple[bytes, float] | None:
        """Blocks for the next value to gather and its timeout. None once it is closed."""
    def answer(self, values: Sequence[bytes]) -> None: ...
    def close(self, why: str) -> None:
        """Fails the present all-gather, or else the next."""

@final
class ManualStream:
    """For tests without a GPU: a stream whose work lasts until `finish` is called."""

    def __new__(cls) -> ManualStream: ...
    def finish(self) -> None: ...

@final
class Receipts:
    """What one call has taken from the library."""

    def __new__(cls) -> Receipts: ...
    def hand_back(self) -> None:
        """Undoes the call, whose result never reached its caller."""

@final
class Hold:
    def release(self) -> None: ...
    def error(self) -> ErrorParts | None: ...

@final
class Request:
    @property
    def id(self) -> int: ...
    @property
    def ticket(self) -> str: ...
    def state(self) -> str: ...
    def cancel(self) -> None: ...
    def claim(self, taken: Receipts) -> bool:
        """Uses up the handle's one wait, unless another call has."""
    def wait(self, timeout: float | None) -> None: ...
    def watch(self, notifier: LoopNotifier, token: int) -> bool:
        """Whether it is in progress. If so, the notifier gets the token when it ends."""
    def outcome(self, taken: Receipts) -> Row:
        """The final state, which it must have."""
    def add_blocks(self, tables: _Tables) -> None: ...
    def mark_ready(self, layers: range | None, tokens: int | None, stream: _Stream) -> None: ...
    def finish(self, aux: Aux | None, stream: _Stream) -> None: ...
    def abort(self) -> None:
        """Cancels a stream, which can then be waited on."""

@final
class Transceiver:
    def __new__(cls, pool: Pool, config: Config, team: Communicator | None) -> Transceiver: ...
    def address(self) -> str: ...
    def instance(self) -> int: ...
    def ticket(self, id: int) -> str: ...
    def send(
        self,
        id: int,
        terms: _Terms,
        aux: Aux | None,
        receivers: int | None,
        ask_timeout: float | None,
        streamed: bool,
    ) -> Request: ...
    def expect_receive(self, ticket: str) -> None: ...
    def receive(self, text: str, terms: _Terms, id: int | None, prefix: bool) -> Request: ...
    def receive_and_wait(
        self, ticket: str, terms: _Terms, id: int | None, prefix: bool, taken: Receipts
    ) -> Row:
        """An exception during the wait cancels the request."""
    def poll(
        self, sends: bool, at_least: int | None, timeout: float | None, taken: Receipts
    ) -> list[Row]: ...
    def prepare(self, ids: Sequence[int], timeout: float) -> tuple[list[int], list[int]]: ...
    def cancel(self, sends: bool, id: int) -> bool: ...
    def hold(self, ticket: str, id: int | None) -> Hold: ...
    def decline(self, ticket: str, id: int | None) -> None: ...
    def reject(self, id: int) -> None: ...
    def status(self) -> dict[str, Any]: ...
    def metrics(self) -> dict[str, Any]: ...
    def shutdown(self) -> None: ...
