"""What requests carry, and what waits and polls return."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from ._errors import Error


class State(enum.Enum):
    """The states of a submitted request."""

    IN_PROGRESS = "IN_PROGRESS"
    COMPLETED = "COMPLETED"
    TRANS_ERROR = "TRANS_ERROR"


@dataclass(frozen=True)
class Aux:
    """Values that arrive with the cache, up to 1 MiB. Gen gets the lowest ctx rank's.

    Attributes:
        first_tokens: The first generated token of each beam.
        draft_tokens: Draft tokens for speculative decoding.
        opaque: Anything else.
    """

    first_tokens: Sequence[int] = ()
    draft_tokens: Sequence[int] = ()
    opaque: bytes = b""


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


@dataclass(frozen=True)
class Received:
    """A completed receive: its blocks hold valid data, which work on any stream can read."""

    id: int
    aux: Aux
    shipments: tuple[Shipment, ...]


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
        withdrawn: Gen has cancelled or declined, so a send would fail.
    """

    asked: list[int]
    withdrawn: list[int]
