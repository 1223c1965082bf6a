"""The workers of one engine. Each data-parallel rank is an engine of its own."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch.distributed as dist
from vllm.distributed import get_dcp_group, get_pp_group, get_tp_group

from .._team import AllGather

Value = TypeVar("Value")


class Ranks(AllGather):
    """Gathers over vLLM's own groups, which are idle while workers start or wake."""

    def __init__(self) -> None:
        tp, pp = get_tp_group(), get_pp_group()
        self.tp_rank: int = tp.rank_in_group
        self.tp_size: int = tp.world_size
        self.dcp_rank: int = get_dcp_group().rank_in_group
        self.rank = pp.rank_in_group * tp.world_size + tp.rank_in_group
        self.size = pp.world_size * tp.world_size
        self._groups = [it for it in (tp, pp) if it.world_size > 1]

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
