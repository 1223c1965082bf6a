"""The ranks of one serving engine. Each data-parallel rank is an engine of its own."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import torch.distributed as dist

from ._team import AllGather

Value = TypeVar("Value")


class Coordinator(Protocol):
    """One axis of an engine's parallelism, as vLLM and SGLang both describe it."""

    rank_in_group: int
    world_size: int
    cpu_group: Any


class EngineRanks(AllGather):
    """Gathers over the engine's own groups, which are idle while its ranks start or wake."""

    def __init__(self, *axes: Coordinator) -> None:
        """The first axis is the one along which neighbouring ranks differ."""
        self.rank, self.size = 0, 1
        for axis in axes:
            self.rank += axis.rank_in_group * self.size
            self.size *= axis.world_size
        self._groups = [it for it in axes if it.world_size > 1]

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, in rank order."""
        values = [value]
        for group in self._groups:
            parts: list[Any] = [None] * group.world_size
            dist.all_gather_object(parts, values, group=group.cpu_group)
            values = [it for part in parts for it in part]
        return values

    def all_gather(self, value: bytes, timeout: float) -> Sequence[bytes]:
        return self.gather(value)
