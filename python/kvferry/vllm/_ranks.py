"""The workers of one engine. Each data-parallel rank is an engine of its own."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch.distributed as dist
from vllm.distributed import get_dcp_group, get_pcp_group, get_pp_group, get_tp_group

from .._team import AllGather

Value = TypeVar("Value")


class Ranks(AllGather):
    """Gathers over vLLM's own groups, which are idle while workers start or wake."""

    def __init__(self) -> None:
        tp = get_tp_group()
        self.tp_rank: int = tp.rank_in_group
        self.tp_size: int = tp.world_size
        self.dcp_rank: int = get_dcp_group().rank_in_group
        # Prefill context parallelism adds replicas of each TP rank, unless DCP stripes over them.
        self._groups = [it for it in (tp, get_pcp_group(), get_pp_group()) if it.world_size > 1]
        self.rank, self.size = 0, 1
        for group in self._groups:
            self.rank += group.rank_in_group * self.size
            self.size *= group.world_size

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
