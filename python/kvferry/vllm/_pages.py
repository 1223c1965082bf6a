"""Makes a `Pool` of vLLM's cache tensors, each of which is [block, head, token, content]."""

import enum
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._pool import Group, Pool, Tensor
from .._settings import invalid
from ._orders import Tables

# A section of state is cut into as many heads as divide both it and this. The number then does
# not depend on the TP size, and every usual TP size divides it.
_STATE_HEADS = 64 * 3 * 5


class Axes(enum.Enum):
    """Which axes of a page mean what they say. Kernels may repack what lies within the rest."""

    HEADS_AND_TOKENS = enum.auto()
    HEADS = enum.auto()
    NONE = enum.auto()


class Section(NamedTuple):
    """A run of elements in a page of state: this rank's equal share of the whole, or a replica."""

    dtype: torch.dtype
    elements: int
    replicated: bool = False


@dataclass(frozen=True)
class Layer:
    """One layer's cache.

    Attributes:
        name: vLLM's name for it.
        format: All that must be equal on the other side, beyond the shape.
    """

    name: str
    format: str


@dataclass(frozen=True)
class Attention(Layer):
    """A cache of tokens. With `Axes.NONE`, each distinct TP shard counts as one head."""

    axes: Axes
    total_heads: int
    tokens_per_entry: int = 1


@dataclass(frozen=True)
class State(Layer):
    """One page for a request, with these sections end to end."""

    sections: Sequence[Section]


@dataclass(frozen=True)
class LayerGroup:
    """This rank's layers of one of vLLM's cache groups. A pipeline stage may have none."""

    layers: Sequence[Attention | State]
    tokens_per_block: int
    window: int | None = None
    stripe: tuple[int, int] = (0, 1)


@dataclass(frozen=True)
class Cache:
    """One rank's cache."""

    groups: Sequence[LayerGroup]
    blocks: int
    tp_rank: int
    tp_size: int

    @property
    def layers(self) -> list[Attention | State]:
        return [layer for group in self.groups for layer in group.layers]

    def pool(self, pages: Mapping[str, torch.Tensor], model: Sequence[Attention | State]) -> Pool:
        """Describes the tensors.

        Args:
            pages: Each layer's tensor, by name.
            model: The layers of all pipeline stages, in an order that the other side shares.
        """
        numbers = {layer.name: number for number, layer in enumerate(model)}
        # For the whole model, since the two sides may group its layers differently.
        whole = any(isinstance(it, Attention) and it.axes != Axes.HEADS_AND_TOKENS for it in model)
        tensors: list[Tensor] = []
        groups: list[Group] = []
        for number, group in enumerate(it for it in self.groups if it.layers):
            for layer in group.layers:
                place = (pages[layer.name], numbers[layer.name], number)
                if isinstance(layer, State):
                    tensors += self._state(layer, *place)
                else:
                    tensors += self._attention(layer, *place)
            recurrent = isinstance(group.layers[0], State)
            groups.append(
                Group(
                    window=group.window,
                    recurrent=recurrent,
                    stripe=group.stripe,
                    shares_blocks_with=0 if number else None,
                    whole_blocks=whole and not recurrent,
                )
            )
        return Pool(tensors, groups)

    def tables(self, tables: Tables, tokens: int) -> Tables:
        """This rank's part of the scheduler's tables."""
        ours = []
        for group, table in zip(self.groups, tables, strict=True):
            index, count = group.stripe
            if count > 1:
                # Under context parallelism, one of the scheduler's blocks is a block on each rank.
                striped: list[int | None] = [None] * (len(table) * count)
                striped[index::count] = table
                table = striped[: -(-tokens // group.tokens_per_block)]
            if group.layers:
                ours.append(table)
        return ours

    def _attention(
        self, layer: Attention, pages: torch.Tensor, number: int, group: int
    ) -> Iterator[Tensor]:
        # vLLM's first axis counts kernel blocks, of which a block may have several.
        pages = pages.unflatten(0, (self.blocks, -1))
        parts = [pages]
        if layer.axes == Axes.NONE:
            _, _, heads, rows, width = pages.shape
            if _is_dense(pages[0, 0]):
                shape = (*pages.shape[:2], 1, rows, heads * width)
                strides = (*pages.stride()[:2], rows * heads * width, heads * width, 1)
                parts = [pages.as_strided(shape, strides)]
            else:
                parts = list(pages.split(1, dim=2))
        first = self.tp_rank * layer.total_heads // self.tp_size
        for role, part in enumerate(parts):
            yield Tensor(
                part,
                "block token head token element",
                layers=number,
                # Not key and value, so that the two move as one run of bytes.
                roles=f"other{role}",
                heads=range(first, first + part.shape[2]),
                total_heads=layer.total_heads,
                group=group,
                tokens_per_entry=layer.tokens_per_entry,
            )

    def _state(
        self, layer: State, pages: torch.Tensor, number: int, group: int
    ) -> Iterator[Tensor]:
        if len(pages) != self.blocks or not pages[0].is_contiguous():
            raise invalid(f"the state of {layer.name} does not lie in one piece in each block")
        rest = pages.flatten(1).view(torch.uint8)
        for role, (dtype, elements, replicated) in enumerate(layer.sections):
            size = elements * dtype.itemsize
            section, rest = rest[:, :size].view(dtype), rest[:, size:]
            rank, shards = (0, 1) if replicated else (self.tp_rank, self.tp_size)
            heads = math.lcm(math.gcd(elements * shards, _STATE_HEADS), shards) // shards
            yield Tensor(
                section.unflatten(1, (heads, -1)),
                "block head element",
                layers=number,
                roles=f"state{role}",
                heads=range(rank * heads, (rank + 1) * heads),
                total_heads=heads * shards,
                group=group,
            )


def _is_dense(page: torch.Tensor) -> bool:
    """Whether a [head, token, content] page is one piece of memory, in either order."""
    return bool(page.is_contiguous() or page.transpose(0, 1).is_contiguous())
