"""What requests carry, and what waits and polls return."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar

from ._errors import Error, ErrorParts, from_native


class State(enum.Enum):
    """The states of a submitted request."""

    IN_PROGRESS = "IN_PROGRESS"
    COMPLETED = "COMPLETED"
    TRANS_ERROR = "TRANS_ERROR"


@dataclass(frozen=True)
class Aux:
    """Values that arrive with the cache, up to 1 MiB. An empty one counts as none.

    Gen gets that of the lowest ctx rank that gives one.

    Attributes:
        first_tokens: The first generated token of each beam.
        draft_tokens: Draft tokens for speculative decoding.
        opaque: Anything else.
    """

    first_tokens: Sequence[int] = ()
    draft_tokens: Sequence[int] = ()
    opaque: bytes = b""


_NO_AUX = Aux()


@dataclass(frozen=True)
class Shipment:
    """The bytes that a request exchanged with one rank of the other side, and what moved them."""

    rank: int
    backend: str
    bytes: int


@dataclass(frozen=True)
class Sent:
    """A completed send: its bytes have landed on every gen rank."""

    id: int
    shipments: tuple[Shipment, ...]
    duration: float = field(default=0.0, compare=False, kw_only=True)
    """Seconds from its submission to its final state."""


@dataclass(frozen=True)
class Received:
    """A completed receive: its blocks hold valid data, which work on any stream can read."""

    id: int
    aux: Aux
    shipments: tuple[Shipment, ...]
    duration: float = field(default=0.0, compare=False, kw_only=True)
    """Seconds from its submission to its final state."""


Done = TypeVar("Done", Sent, Received)


@dataclass(frozen=True)
class Report(Generic[Done]):
    """The requests that have ended since the last poll, by id.

    Each is reported once, and only when kvferry has let go of its blocks. The blocks of a failed
    receive hold garbage.
    """

    completed: dict[int, Done]
    failed: dict[int, Error]


@dataclass(frozen=True)
class Prepared:
    """What gen has said about requests that ctx has not submitted.

    Attributes:
        asked: Every gen rank has asked every ctx rank, so prefill can be scheduled.
        withdrawn: Gen has cancelled or declined, so a send without `receivers` would fail.
    """

    asked: list[int]
    withdrawn: list[int]


Row: TypeAlias = tuple[
    int,
    float,
    tuple[ErrorParts, bool] | None,
    tuple[list[int], list[int], bytes] | None,
    list[tuple[int, str, int]],
]
"""A final state as the extension gives it: id, duration, failure, a receive's aux, shipments."""


def build_outcome(row: Row) -> Sent | Received | Error:
    id, duration, failure, aux, moved = row
    if failure:
        error = from_native(failure[0])
        error.quarantined, error.duration = failure[1], duration
        return error
    shipments = tuple([Shipment(*shipment) for shipment in moved])
    if aux is None:
        return Sent(id, shipments, duration=duration)
    values = Aux(tuple(aux[0]), tuple(aux[1]), aux[2]) if any(aux) else _NO_AUX
    return Received(id, values, shipments, duration=duration)


def build_report(rows: list[Row]) -> Report[Any]:
    completed: dict[int, Any] = {}
    failed: dict[int, Any] = {}
    for row in rows:
        (failed if row[2] else completed)[row[0]] = build_outcome(row)
    return Report(completed, failed)
