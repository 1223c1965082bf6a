"""Stand-ins for a model's layers. Each writes values that follow from the tokens so far, and
checks every value that it would read, so a wrong or missing byte fails the step that needs it.
"""

import zlib
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateShapeCalculator as Shapes
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

HEAD_SIZE = 8


def _values(name, history, *axes):
    """A value for each entry of `history` and each place along the axes."""
    values = history + zlib.crc32(name.encode())
    for prime, axis in zip((7919, 104729), axes, strict=False):
        values = values[..., None] + prime * axis
    return values


def _stored(values, dtype):
    return (values % (251 if dtype.itemsize < 4 else 65521)).to(dtype)


@dataclass
class Attention:
    """`packing` is how a page really lies: as its shape says, or as some kernels repack it."""

    name: str
    heads: int = 4
    kind: type = specs.FullAttentionSpec
    backend: str = "FLASH_ATTN"
    packing: str = "tokens"
    terms: dict = field(default_factory=dict)

    def spec(self, tp, block_size):
        heads = max(1, self.heads // tp)
        terms = dict(block_size=block_size, head_size=HEAD_SIZE, dtype=torch.float32)
        if self.packing == "keys before values":
            terms |= dict(num_head_slots=2, state_content_bytes=heads * HEAD_SIZE * 4)
        return self.kind(num_kv_heads=heads, **terms | self.terms)

    def module(self):
        backend = SimpleNamespace(get_name=lambda: self.backend)
        return SimpleNamespace(get_attn_backend=lambda: backend)

    def _by_token(self, pages):
        """Views as [kernel block, head, token, element]."""
        blocks, _, rows, width = pages.shape
        if self.packing == "tokens":
            return [pages]
        if self.packing == "tokens innermost":
            return [pages.flatten(2).unflatten(2, (width, rows)).transpose(2, 3)]
        halves = pages.flatten(2).unbind(1)
        return [it.view(blocks, -1, HEAD_SIZE, rows).transpose(2, 3) for it in halves]

    def run(self, rank, spec, pages, table, history, start):
        end, per_entry = len(history), spec.tokens_per_state
        first = max(0, start - (getattr(spec, "sliding_window", None) or end) + 1)
        if chunk := getattr(spec, "attention_chunk_size", None):
            first = start // chunk * chunk
        entries = torch.arange(first // per_entry, end // per_entry)
        position, row = entries // spec.num_states, entries % spec.num_states
        ours = position % rank.dcp_size == rank.dcp_rank
        entries, position, row = entries[ours], position[ours] // rank.dcp_size, row[ours]
        block = torch.tensor(table)[position]
        assert block.all(), f"{self.name} has no block for a token that it needs"
        rows = pages.shape[2]
        page, row = block * (spec.num_states // rows) + row // rows, row % rows

        is_old = entries < start // per_entry
        heads = rank.tp_rank * self.heads // rank.tp_size + torch.arange(spec.num_kv_heads)
        for half, view in enumerate(self._by_token(pages)):
            tokens = history[(entries + 1) * per_entry - 1] + half
            due = _stored(
                _values(self.name, tokens, heads, torch.arange(view.shape[3])), view.dtype
            )
            assert torch.equal(view[page[is_old], :, row[is_old]], due[is_old]), self.name
            view[page[~is_old], :, row[~is_old]] = due[~is_old]
        assert not pages[page].isnan().any(), f"a page of {self.name} would spread NaN"


@dataclass
class Ring(Attention):
    """The last few tokens, in one block for each request."""

    def spec(self, tp, block_size):
        terms = dict(num_kv_heads=1, head_size=HEAD_SIZE, dtype=torch.float32, max_tp_shards=1)
        return specs.CircularBufferSpec(block_size=block_size, **terms)

    def run(self, rank, spec, pages, table, history, start):
        ring, size = pages[table[0], 0], spec.block_size
        due = _stored(_values(self.name, history, torch.arange(ring.shape[1])), ring.dtype)
        old, new = (torch.arange(max(0, it - size), it) for it in (start, len(history)))
        assert torch.equal(ring[old % size], due[old]), self.name
        ring[new % size] = due[new]


@dataclass
class Mamba:
    """Recurrent state, sharded as vLLM's layers shard it."""

    name: str
    kind: str = "MAMBA2"
    groups: int = 4
    channels_first: bool = False
    mode: str = "align"
    drafts: int = 0

    def _shapes(self, tp):
        match self.kind:
            case "MAMBA1":
                return Shapes.mamba1_state_shape(tp, 16, 4, 4)
            case "MAMBA2":
                return Shapes.mamba2_state_shape(tp, 16, self.groups, 8, 2, 2, 4, self.drafts)
            case "GDN_ATTN":
                return Shapes.gated_delta_net_state_shape(tp, self.groups, 8, 2, 2, 4)
            case "SHORT_CONV":
                return Shapes.short_conv_state_shape(tp, 16, 3)
        return Shapes.linear_attention_state_shape(8, tp, 2)

    def _channels(self, rank):
        """The model's channels that lie in this rank's convolution state, in order."""
        group = 2 * self.groups
        widths = {"MAMBA2": (16, group, group), "GDN_ATTN": (group, group, 16)}.get(self.kind, [16])
        parts = torch.arange(sum(widths)).split(widths)
        shared = self.kind == "MAMBA2" and self.groups == 1
        return torch.cat(
            [
                it if shared and at else it.chunk(rank.tp_size)[rank.tp_rank]
                for at, it in enumerate(parts)
            ]
        )

    def spec(self, tp, block_size):
        shapes = self._shapes(tp)
        return specs.MambaSpec(
            block_size=block_size if self.mode == "align" else 512,
            shapes=shapes,
            dtypes=(torch.bfloat16, torch.float32)[: len(shapes)],
            page_size_padded=Attention("").spec(tp, block_size).page_size_bytes,
            mamba_type=MambaAttentionBackendEnum[self.kind],
            mamba_cache_mode=self.mode,
            num_speculative_blocks=self.drafts,
        )

    def module(self):
        return SimpleNamespace(norm=SimpleNamespace(n_groups=self.groups))

    def _page(self, rank, spec, history):
        states = []
        for at, (shape, dtype) in enumerate(zip(spec.shapes, spec.dtypes, strict=True)):
            if at == 0 and self.kind != "LINEAR":
                taps = torch.arange(shape[self.channels_first])
                state = _values(self.name, history, self._channels(rank), taps)
                state = state if self.channels_first else state.T
                assert state.shape == shape
            else:
                size = torch.Size(shape).numel()
                state = _values(self.name, history, torch.arange(size) + rank.tp_rank * size)
            states.append(_stored(state, dtype).flatten().view(torch.int8))
        return torch.cat(states)

    def run(self, rank, spec, pages, table, history, start):
        if start:
            page = pages[table[(start - 1) // spec.block_size], 0, 0]
            assert torch.equal(page, self._page(rank, spec, history[start - 1])), self.name
        block = table[(len(history) - 1) // spec.block_size]
        assert block
        pages[block, 0, 0] = self._page(rank, spec, history[-1])


def stack(*kinds):
    """A model with a layer of each of these kinds, each of which is a function of its name."""
    return [kind(f"model.layers.{number}.mixer") for number, kind in enumerate(kinds)]
