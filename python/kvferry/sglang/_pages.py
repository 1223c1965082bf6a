"""Makes a `Pool` of SGLang's memory pools, and block tables of its page lists."""

import enum
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.mem_cache import memory_pool as pools
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from .._pool import Group, Pool, Tensor
from .._settings import invalid

# SGLang names the pages of windows and of state only with the last chunk. Their layers are
# numbered from here and from twice this, so that one range marks all the others ready.
_LATE = 10_000
CHUNKED_LAYERS = range(_LATE)


class Section(NamedTuple):
    """Channels of a convolution state: `units` of `width` each, which TP deals out as heads."""

    units: int
    width: int = 1


@dataclass(frozen=True, kw_only=True)
class Model:
    """What the pools do not say. Counts are of the whole model.

    Attributes:
        window: How many tokens before itself a token sees in a sliding-window layer.
        convolution: The sections of a convolution state, if they are known.
    """

    tp_rank: int
    tp_size: int
    layers: int
    heads: int
    window_heads: int = 0
    draft_heads: int = 0
    window: int | None = None
    convolution: Sequence[Section] = ()

    def share(self, units: int) -> range:
        """This rank's heads. With fewer heads than ranks, neighbours hold the same one."""
        first = self.tp_rank * units // self.tp_size
        return range(first, first + max(1, units // self.tp_size))


class _Table(enum.Enum):
    """The list of pages that a tensor goes by."""

    PROMPT = None
    WINDOW = StateType.SWA
    STATE = StateType.MAMBA


class _Piece(NamedTuple):
    """A tensor, and the address by which SGLang lists the buffer that it is cut from."""

    address: int
    table: _Table
    tensor: Tensor
    whole_blocks: bool = False

    @property
    def group(self) -> tuple[_Table, bool]:
        return self.table, self.whole_blocks


class Cache:
    """One rank's cache: every buffer that SGLang lists for transfer, and no other."""

    def __init__(
        self, args: Any, model: Model, target: Any, draft: Any, state: Any, draft_cache: bool = True
    ) -> None:
        """Takes SGLang's `KVArgs`, its KV pool, and any drafter's pool and Mamba pool."""
        self._model, self._page_size, self._state_types = model, args.page_size, args.state_types
        pieces = list(self._pool(target, model.heads))
        if StateType.MAMBA in args.state_types:
            pieces += self._state(state)
        drafts = list(self._pool(draft, model.draft_heads, model.layers)) if draft else []
        listed = _listed(args)
        if unknown := listed.keys() - {it.address for it in pieces + drafts}:
            raise invalid(f"kvferry cannot describe this model's {listed[unknown.pop()]} buffers")
        self._pieces = [it for it in pieces + drafts * draft_cache if it.address in listed]
        self._groups = list(dict.fromkeys(it.group for it in self._pieces))

    def pool(self) -> Pool:
        groups = []
        for number, (table, whole_blocks) in enumerate(self._groups):
            tensors = [it.tensor for it in self._pieces if it.group == (table, whole_blocks)]
            for tensor in tensors:
                tensor.group = number
            arrays: list[Any] = [it.array for it in tensors]
            groups.append(
                Group(
                    # kvferry's window counts the next token too.
                    window=(self._model.window or 0) + 1 if table == _Table.WINDOW else None,
                    recurrent=table == _Table.STATE,
                    whole_blocks=whole_blocks,
                    tokens_per_block=None if table == _Table.STATE else self._page_size,
                    blocks=min(map(len, arrays)),
                )
            )
        return Pool([it.tensor for it in self._pieces], groups)

    def tables(
        self, pages: Sequence[int | None], state_indices: Sequence[Any] | None = None
    ) -> list[Sequence[int | None]]:
        """One table for each group.

        Args:
            pages: The prompt's, from its start.
            state_indices: SGLang's, which come only once `pages` is complete.
        """
        tables: list[Sequence[int | None]] = []
        for table, _ in self._groups:
            if table == _Table.PROMPT:
                tables.append(pages)
            elif state_indices is None:
                tables.append([])
            else:
                given = np.ravel(state_indices[self._state_types.index(table.value)]).tolist()
                skipped = len(pages) - len(given) if table == _Table.WINDOW else 0
                tables.append([None] * skipped + given)
        return tables

    def _pool(self, pool: Any, heads: int, first: int | None = None) -> Iterator[_Piece]:
        """A drafter's layers are numbered from `first`."""
        if type(pool) is pools.HybridLinearKVPool:
            full = list(pool.full_attention_layer_id_mapping)
            parts = [(pool.full_kv_pool, full, heads, _Table.PROMPT)]
        elif type(pool) is SWAKVPool:
            kinds = pool.layers_mapping.items()
            full = [layer for layer, (_, has_window) in kinds if not has_window]
            parts = [(pool.full_kv_pool, full, heads, _Table.PROMPT)]
            if first is None:
                late = [_LATE + layer for layer, (_, has_window) in kinds if has_window]
                parts.append((pool.swa_kv_pool, late, self._model.window_heads, _Table.WINDOW))
        else:
            _require(pool, *_ATTENTION, *_LATENT)
            full = list(range(pool.start_layer, pool.start_layer + pool.layer_num))
            parts = [(pool, full, heads, _Table.PROMPT)]
        for part, layers, total_heads, table in parts:
            _require(part, *_ATTENTION, *_LATENT)
            for index, layer in enumerate(layers):
                number = layer if first is None else first + index
                if type(part) in _ATTENTION:
                    yield from self._attention(part, index, number, total_heads, table)
                else:
                    yield from self._latent(part, index, number, table)

    def _paged(self, pool: Any, slots: torch.Tensor) -> torch.Tensor:
        """Splits the slot axis. A pool that was sized late has no memory behind its last slots."""
        blocks = min(len(slots), pool.size + self._page_size) // self._page_size
        return slots[: blocks * self._page_size].unflatten(0, (blocks, self._page_size))

    def _attention(
        self, pool: Any, index: int, layer: int, total_heads: int, table: _Table
    ) -> Iterator[_Piece]:
        if pool.kv_cache_layout != "nhd":
            raise invalid(f"kvferry does not support the {pool.kv_cache_layout} cache layout")
        scaled = type(pool) is pools.MHATokenToKVPoolMXFP8
        if not scaled and pool.is_quantized_kv_cache:
            raise invalid(f"kvferry does not support {type(pool.quant_method).__name__} caches")
        heads = self._model.share(total_heads)
        if len(heads) != pool.head_num:
            raise invalid(f"the cache has {pool.head_num} heads, not {len(heads)} of {total_heads}")

        def piece(pages: torch.Tensor, axes: str, role: str, whole: bool = False) -> _Piece:
            tensor = Tensor(
                pages, axes, layers=layer, roles=role, heads=heads, total_heads=total_heads
            )
            return _Piece(pages.data_ptr(), table, tensor, whole)

        rows = "block token head element"
        for role, buffers in (("key", pool.k_buffer), ("value", pool.v_buffer)):
            # Plain fp8 is stored as bytes, which would hide a difference of format.
            values = buffers[index] if scaled else buffers[index].view(pool.dtype)
            yield piece(self._paged(pool, values), rows, role)
            if scaled:
                scales = (pool.k_scale_buffer if role == "key" else pool.v_scale_buffer)[index]
                if pool.mxfp8_sf_interleaved:
                    yield piece(scales.flatten(2), "block head element", f"{role}_scale", True)
                else:
                    yield piece(self._paged(pool, scales), rows, f"{role}_scale")

    def _latent(self, pool: Any, index: int, layer: int, table: _Table) -> Iterator[_Piece]:
        pages = self._paged(pool, pool.kv_buffer[index][:, 0].view(pool.dtype))
        tensor = Tensor(pages, "block token element", layers=layer, roles="latent")
        yield _Piece(pages.data_ptr(), table, tensor)
        if type(pool) is pools.DSATokenToKVPool:
            # All keys, then all scales. SGLang lists them as state, but the pages are the same.
            keys = pool.index_key_cache.buffer[index]
            tensor = Tensor(keys, "block element", layers=layer, roles="indexer")
            yield _Piece(keys.data_ptr(), table, tensor, whole_blocks=True)

    def _state(self, pool: Any) -> Iterator[_Piece]:
        _require(pool, pools.MambaPool)
        roles = Counter[int]()
        for field, state, axis, layer in pool._iter_transfer_state_entries():
            # State that belongs to no layer has the highest number.
            number = 2 * _LATE + min(layer, _LATE)
            if axis is None:
                parts = [(_as_one_head(state).view(torch.uint8), range(1), 1)]
            elif field == "conv":
                parts = list(self._convolution(state, axis))
            else:
                total = state.shape[1] * self._model.tp_size
                parts = [(state.view(*state.shape[:2], -1), self._model.share(total), total)]
            for part, heads, total in parts:
                held: dict[str, Any] = {"heads": heads, "total_heads": total}
                role = f"state{roles[number]}"
                tensor = Tensor(part, "block head element", layers=number, roles=role, **held)
                yield _Piece(state.data_ptr(), _Table.STATE, tensor)
                roles[number] += 1

    def _convolution(
        self, state: torch.Tensor, axis: int
    ) -> Iterator[tuple[torch.Tensor, range, int]]:
        """Each section, with its channels as heads: those of this rank, and how many there are."""
        model = self._model
        shares = [model.share(it.units) for it in model.convolution]
        widths = [
            len(share) * it.width for share, it in zip(shares, model.convolution, strict=True)
        ]
        if state.dim() != 3 or sum(widths) != state.shape[1 + axis]:
            # With one head for each rank, a peer of another TP size is refused.
            yield _as_one_head(state), model.share(model.tp_size), model.tp_size
            return
        sections = state.movedim(1 + axis, 1).split(widths, dim=1)
        for section, share, (units, width) in zip(sections, shares, model.convolution, strict=True):
            for taps in [section] if section.stride(2) == 1 else section.split(1, dim=2):
                yield taps, range(share.start * width, share.stop * width), units * width


_ATTENTION = (pools.MHATokenToKVPool, pools.MHATokenToKVPoolMXFP8)
_LATENT = (pools.MLATokenToKVPool, pools.DSATokenToKVPool)


def _require(pool: object, *kinds: type) -> None:
    """Subclasses keep the members of their bases, and lay their pages out in other ways."""
    if type(pool) not in kinds:
        raise invalid(f"kvferry does not support SGLang's {type(pool).__name__}")


def _as_one_head(state: torch.Tensor) -> torch.Tensor:
    size = state[0].numel()
    return state.as_strided((len(state), 1, size), (state.stride(0), size, 1))


def _listed(args: Any) -> dict[int, str]:
    """The kind of each buffer that SGLang's own back ends would move, by its address."""
    states = zip(args.state_types, args.state_data_ptrs, args.state_data_lens, strict=True)
    kinds = [
        ("KV", args.kv_data_ptrs, args.kv_data_lens),
        *((it.value, *rest) for it, *rest in states),
    ]
    return {
        address: kind
        for kind, addresses, lengths in kinds
        for address, length in zip(addresses, lengths, strict=True)
        if length
    }
