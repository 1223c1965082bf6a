"""The workers of one vLLM engine."""

from vllm.distributed import get_dcp_group, get_pcp_group, get_pp_group, get_tp_group

from .._ranks import EngineRanks


class Ranks(EngineRanks):
    def __init__(self) -> None:
        tp = get_tp_group()
        # Prefill context parallelism adds replicas of each TP rank, unless DCP stripes over them.
        super().__init__(tp, get_pcp_group(), get_pp_group())
        self.tp_rank: int = tp.rank_in_group
        self.tp_size: int = tp.world_size
        self.dcp_rank: int = get_dcp_group().rank_in_group
