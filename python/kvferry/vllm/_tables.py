"""Which tokens of a request move, and which of the scheduler's blocks hold them."""

from collections.abc import Sequence

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.kv_cache_interface import (
    CircularBufferSpec,
    FullAttentionSpec,
    KVCacheConfig,
    MambaSpec,
    SlidingWindowSpec,
)

from ._orders import Tables


class BlockTables:
    """Reads the block tables of one engine.

    Attributes:
        keeps_every_token: No layer has a window or recurrent state, so any prefix can be sent.
        has_state: Some layer has Mamba's kind of state.
        hit_unit: The length of every prefix hit is a multiple of this.
        left_to_decode: How many of a prompt's last tokens prefill must not compute.
    """

    def __init__(self, config: VllmConfig, cache: KVCacheConfig) -> None:
        self._groups = [
            (it, cache.kv_cache_groups[it].kv_cache_spec) for it in cache.transfer_group_ids
        ]
        self._stripes: int = config.parallel_config.decode_context_parallel_size
        self.keeps_every_token = all(isinstance(it, FullAttentionSpec) for _, it in self._groups)
        self.has_state: bool = cache.has_mamba_layers
        self.hit_unit: int = cache.hash_block_size or config.cache_config.block_size
        # Decode runs the last token itself, to get its logits. A window or a state that had moved
        # past that token would be wrong for it. A drafter that reads further ahead than one token
        # would fill its cache from prefill's guesses.
        self.left_to_decode: int = max(
            0 if self.keeps_every_token else 1, config.num_prefill_lookahead_tokens - 1
        )

    def to_send(self, block_ids: Sequence[Sequence[int]], tokens: int) -> Tables:
        # Block 0 stands for no block.
        return [[it or None for it in block_ids[at][span]] for at, span in self._spans(tokens)]

    def to_receive(self, blocks: KVCacheBlocks, tokens: int) -> Tables:
        # A block with a hash came from the prefix cache, and other requests may be reading it.
        return [
            [
                it.block_id or None if it.block_hash is None else None
                for it in blocks.blocks[at][span]
            ]
            for at, span in self._spans(tokens)
        ]

    def keep_uncached(self, manager: KVCacheManager, request: str, tokens: int) -> None:
        """Keeps the block in which a loaded window starts out of the prefix cache.

        The load leaves its first tokens unwritten, and a shorter prompt's window would read them.
        """
        for number, spec in self._groups:
            if isinstance(spec, SlidingWindowSpec) and tokens > spec.num_retained_tokens:
                first_whole = -(-(tokens - spec.num_retained_tokens) // spec.block_size)
                # vLLM caches only the blocks from this position on.
                positions = manager.coordinator.single_type_managers[number].num_cached_block
                positions[request] = max(positions.get(request, 0), first_whole)

    def _spans(self, tokens: int) -> list[tuple[int, slice]]:
        """Each group's number, and the part of its table that holds the first `tokens` tokens."""
        spans = []
        for number, spec in self._groups:
            stripes = self._stripes if spec.dcp_sharded else 1
            end = -(-tokens // (spec.block_size * stripes))
            if isinstance(spec, CircularBufferSpec):
                spans.append((number, slice(1)))
            elif isinstance(spec, MambaSpec):
                # Checkpoints lie before the running state, and scratch blocks for drafts after it.
                spans.append((number, slice(end - 1, end)))
            else:
                spans.append((number, slice(end)))
        return spans
