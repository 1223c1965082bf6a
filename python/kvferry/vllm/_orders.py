"""What the scheduler tells its workers in one step."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

# For each of vLLM's cache groups, the block at each position, or None.
Tables: TypeAlias = list[list[int | None]]


class Send(NamedTuple):
    request: str
    id: int
    tokens: int
    tables: Tables
    receivers: int
    timeout: float | None


class Receive(NamedTuple):
    request: str
    id: int
    ticket: str
    tokens: int
    tables: Tables


@dataclass
class Orders:
    """Orders for every worker.

    Attributes:
        sends: Caches to offer.
        holds: The ticket of each request that waits for blocks, by receive id.
        receives: Caches to load.
        refusals: Loads that are to be reported as failed, with the reason, by request.
        declines: The ticket of each load that is no longer wanted, by receive id.
    """

    sends: list[Send] = field(default_factory=list)
    holds: dict[int, str] = field(default_factory=dict)
    receives: list[Receive] = field(default_factory=list)
    refusals: dict[str, str] = field(default_factory=dict)
    declines: dict[int, str] = field(default_factory=dict)
