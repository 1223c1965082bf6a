"""Reads what vLLM says of its cache, and refuses one that cannot be described rightly."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform
from vllm.v1 import kv_cache_interface as specs

from .._errors import InvalidInput
from .._settings import invalid
from ._pages import Attention, Axes, Cache, LayerGroup, Section, State
from ._ranks import Ranks

# These store each token's head as one run, keys then values or one latent vector, exactly where
# the tensor's strides say. They can therefore read each other's pages.
_TOKEN_AXIS_BACKENDS = frozenset(
    {
        "CPU_MLA",
        "CUTLASS_MLA",
        "FLASHINFER",
        "FLASHINFER_MLA",
        "FLASHMLA",
        "FLASH_ATTN",
        "FLASH_ATTN_MLA",
        "FLEX_ATTENTION",
        "TRITON_ATTN",
        "TRITON_MLA",
    }
)
_PLAIN_ELEMENTS = (specs.KVQuantMode.NONE, specs.KVQuantMode.FP8_PER_TENSOR)

# By exact type, since a subclass may keep other tokens.
_ATTENTION_KINDS = {
    specs.FullAttentionSpec: "attention",
    specs.RSWASpec: "attention",
    specs.MLAAttentionSpec: "MLA",
    specs.SlidingWindowSpec: "window of {0.sliding_window}",
    specs.SlidingWindowMLASpec: "MLA window of {0.sliding_window}",
    specs.ChunkedLocalAttentionSpec: "chunks of {0.attention_chunk_size}",
}
_KV_HEADS_KEY = re.compile("key_value_head|kv_head|head_kv|query_group|attention_group")


def describe(
    config: VllmConfig,
    cache: specs.KVCacheConfig,
    pages: Mapping[str, torch.Tensor],
    ranks: Ranks,
    token_axis_backends: Collection[str],
) -> Cache:
    """This rank's cache, or `InvalidInput` with the name of what is not supported."""
    parallel = config.parallel_config
    if cache.host_group_ids:
        raise _unsupported("a cache that is partly in host memory (HiSparse)")
    if config.aux_output_config.enabled:
        raise _unsupported("--enable-return-routed-experts, whose records stay on prefill")
    if not cache.transfer_groups:
        raise _unsupported("a model with no KV cache")

    reader = _Reader(config, ranks, _TOKEN_AXIS_BACKENDS.union(token_axis_backends))
    groups = []
    for group in cache.transfer_groups:
        shared = group.kv_cache_spec
        by_name = getattr(shared, "kv_cache_specs", dict.fromkeys(group.layer_names, shared))
        layers = [
            reader.layer(name, by_name[name], pages[name], cache.num_blocks)
            for name in group.layer_names
        ]
        first = next(iter(specs.iter_layer_specs(shared)))
        window = (
            first.num_retained_tokens + 1 if isinstance(first, specs.SlidingWindowSpec) else None
        )
        stripe = (0, 1)
        if shared.dcp_sharded and parallel.decode_context_parallel_size > 1:
            if parallel.cp_kv_cache_interleave_size != shared.block_size:
                fix = f"--cp-kv-cache-interleave-size {shared.block_size}"
                raise _unsupported(f"decode context parallelism without {fix}")
            stripe = (ranks.dcp_rank, parallel.decode_context_parallel_size)
        groups.append(LayerGroup(layers, shared.block_size, window, stripe))
    return Cache(groups, cache.num_blocks, ranks.tp_rank, ranks.tp_size)


class _Reader:
    def __init__(self, config: VllmConfig, ranks: Ranks, token_axis: Collection[str]) -> None:
        self._config, self._tp_size, self._token_axis = config, ranks.tp_size, token_axis
        self._modules = config.compilation_config.static_forward_context
        self._kv_head_counts = set(_kv_head_counts(config))

    def layer(self, name: str, spec: Any, pages: torch.Tensor, blocks: int) -> Attention | State:
        if type(spec) in _ATTENTION_KINDS:
            return self._attention(name, spec, pages, spec.block_size * blocks // len(pages))
        if type(spec) is specs.MambaSpec:
            return self._mamba(name, spec)
        if type(spec) is specs.CircularBufferSpec:
            ring = Section(spec.dtype, pages[0].numel(), spec.max_tp_shards == 1)
            shards = "" if ring.replicated else f" for TP {self._tp_size}"
            return State(name, f"ring of {spec.block_size}{shards}", [ring])
        raise _unsupported(f"{type(spec).__name__}, the cache of {name}")

    def _attention(self, name: str, spec: Any, pages: torch.Tensor, page_tokens: int) -> Attention:
        if not (isinstance(spec.tokens_per_state, int) and spec.tokens_per_state >= 1):
            raise _unsupported(f"{spec.tokens_per_state} tokens for each entry of {name}")
        backend = self._modules[name].get_attn_backend().get_name()
        words = [_ATTENTION_KINDS[type(spec)].format(spec), _dtype_name(spec.dtype)]
        if spec.kv_quant_mode != specs.KVQuantMode.NONE:
            # Eight-bit formats are all stored as bytes, and "fp8" depends on the platform.
            stored = getattr(self._modules[name], "kv_cache_dtype", spec.kv_quant_mode.name)
            fp8 = stored in ("fp8", "fp8_e4m3")
            words.append(_dtype_name(current_platform.fp8_dtype()) if fp8 else stored)

        shards = self._shards(spec)
        repacked = spec.num_head_slots is not None
        if backend in self._token_axis and not (
            repacked
            or spec.state_content_bytes is not None
            or spec.kv_quant_mode not in _PLAIN_ELEMENTS
        ):
            axes = Axes.HEADS_AND_TOKENS
        else:
            heads_lie_apart = pages.shape[1] == 1 or pages[0, 0].is_contiguous()
            axes = Axes.HEADS if heads_lie_apart and not repacked else Axes.NONE
            words.append(f"in {backend} pages of {page_tokens}")
        if axes == Axes.NONE:
            order = "head" if pages[0, 0].is_contiguous() else "token"
            words.append(f"{order}-major in {shards} shards")
        heads = shards if axes == Axes.NONE else shards * spec.num_kv_heads
        return Attention(name, " ".join(words), axes, heads, spec.tokens_per_state)

    def _shards(self, spec: Any) -> int:
        """How many of the TP ranks hold different heads.

        In doubt it is all of them. Replicas then pass for distinct heads, which is right between
        equal TP sizes, and is refused between unequal ones.
        """
        if spec.max_tp_shards is not None:
            return min(self._tp_size, int(spec.max_tp_shards))
        if spec.num_kv_heads == 1 and len(self._kv_head_counts) == 1:
            return min(self._tp_size, *self._kv_head_counts)
        return self._tp_size

    def _mamba(self, name: str, spec: Any) -> State:
        if self._config.cache_config.use_replayssm:
            raise _unsupported("ReplaySSM, which keeps part of its state outside the cache")
        kind = spec.mamba_type.name
        whole = [
            Section(dtype, math.prod(shape), spec.tp_replicated)
            for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True)
        ]
        order = "DS" if is_conv_state_dim_first() else "SD"
        words = f"{kind} {order} {'+'.join(map(_dtype_name, spec.dtypes))}"
        if spec.tp_replicated or (kind, len(whole)) == ("LINEAR", 1):
            return State(name, words, whole)

        channels, taps = spec.shapes[0][:: 1 if order == "DS" else -1][:2]
        parts = self._convolution_parts(name, spec, channels)
        if parts is None:
            return State(name, f"{words} for TP {self._tp_size} on {_device()}", whole)
        if order == "DS":
            convolution = [it._replace(elements=it.elements * taps) for it in parts]
        else:
            convolution = parts * taps
        return State(name, f"{words} with {taps} taps", convolution + whole[1:])

    def _convolution_parts(self, name: str, spec: Any, channels: int) -> list[Section] | None:
        """The projections that lie side by side in the channels, each sharded by itself."""
        dtype = spec.dtypes[0]
        match spec.mamba_type.name, spec.shapes[1:]:
            case ("SHORT_CONV", ()) | ("MAMBA1", ((_, _),)):
                return [Section(dtype, channels)]
            case "MAMBA2", ((heads, head_size, _),):
                # x, B and C. If the model has one group, every rank has all of B and C.
                one_group = self._modules[name].norm.n_groups == 1
                group = Section(dtype, (channels - heads * head_size) // 2, one_group)
                return [Section(dtype, heads * head_size), group, group]
            # The CPU's kernels may store these states in another order than their shapes say.
            case "GDN_ATTN", ((heads, head_size, _),) if _device() != "cpu":
                key = Section(dtype, (channels - heads * head_size) // 2)
                return [key, key, Section(dtype, heads * head_size)]
        return None


def _kv_head_counts(config: VllmConfig) -> Iterator[int]:
    """Each number of KV heads that some layer may have. A layer knows only its own share."""
    models = [config.model_config]
    if config.speculative_config and config.speculative_config.draft_model_config:
        models.append(config.speculative_config.draft_model_config)
    for model in models:
        yield model.get_total_num_kv_heads()
        yield from _counts_in(model.hf_text_config.to_dict())
        yield from _counts_in(model.model_arch_config.per_layer_overrides)


def _counts_in(value: object, is_count: bool = False) -> Iterator[int]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _counts_in(inner, bool(_KV_HEADS_KEY.search(str(key))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _counts_in(inner, is_count)
    elif is_count and type(value) is int and value > 0:
        yield value


def _device() -> str:
    return str(current_platform.device_type)


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _unsupported(what: str) -> InvalidInput:
    return invalid(f"KvferryConnector does not support {what}")
