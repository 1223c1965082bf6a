"""An engine's cache tensors, described by the names of their axes."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from . import _native
from ._arrays import SHARED, Exported, UnsafeMemory, export
from ._errors import InvalidInput


class _HasStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


class _HasList(Protocol):
    def tolist(self) -> Any: ...


Stream: TypeAlias = _HasStream | int | None
Table: TypeAlias = Sequence[int | None]
Blocks: TypeAlias = Table | Sequence[Table | _HasList] | _HasList


def _invalid(detail: str) -> InvalidInput:
    return InvalidInput(f"{InvalidInput.cause}: {detail}")


class Tensor:
    """One of an engine's cache tensors, and what it holds. Strides come from the tensor."""

    def __init__(
        self,
        array: object,
        axes: str,
        *,
        layers: int | Sequence[int],
        roles: str | Sequence[str] | None = None,
        heads: range | None = None,
        total_heads: int | None = None,
        group: int = 0,
        dtype: str | None = None,
        tokens_per_entry: int | None = None,
    ) -> None:
        """Describes a tensor. `Pool` checks the description.

        Args:
            array: A PyTorch tensor, a NumPy array, anything else that exports DLPack, or an
                `UnsafeMemory`.
            axes: A name for each axis, such as "role block token head element". The names are
                layer, role, block, head, token, slot (block and token as one) and element. Of two
                token axes, the first counts the kernel blocks that make up a block.
            layers: Its layer's number in the whole model, or those along its layer axis.
            roles: What it holds: key, value, latent, key_scale, value_scale, indexer, stateN or
                otherN. Several lie along the role axis, where the default is key and value, or
                else side by side in the element axis.
            heads: The model's KV heads that lie along its head axis. Default: all of them.
            total_heads: How many the model has. A tensor with no head axis needs none, and is
                taken to be the same on every rank that holds its layer.
            group: Its place among the pool's groups.
            dtype: What its elements really are, such as "f8_e4m3" for a uint8 tensor.
            tokens_per_entry: Replaces its group's, where layers of unequal compression share one.
        """
        if roles is None:
            roles = ("key", "value") if "role" in axes.split() else ()
        self.array, self.axes, self.group, self.dtype = array, axes, group, dtype
        self.layers = layers if isinstance(layers, Sequence) else (layers,)
        self.roles = (roles,) if isinstance(roles, str) else roles
        self.heads, self.total_heads = heads, total_heads
        self.tokens_per_entry = tokens_per_entry


@dataclass(frozen=True, kw_only=True)
class Group:
    """Layers that share a block table. The default keeps every token.

    Attributes:
        window: The length of a sliding window, whose last `window - 1` tokens are kept.
        sinks: Leading tokens that stay outside the window.
        recurrent: The layers have one block of state for a whole request, and no token axis.
        stripe: Context parallelism, as (index, count): this rank holds the blocks at positions
            index, index + count, and so on.
        shares_blocks_with: An earlier group whose block numbers and memory this one draws on.
        tokens_per_block: Needed only by tensors with a slot axis, or with no token axis.
        blocks: How many blocks to use, if the group's tensors have more, or differ.
        whole_blocks: The token axis is untrue, so a head of a block (or of a kernel block) moves
            whole or not at all. Both sides must say so, and have the same size of it.
        tokens_per_entry: The token axis counts compressed entries of this many tokens. Blocks,
            windows, requests and marks still count tokens.
    """

    window: int | None = None
    sinks: int = 0
    recurrent: bool = False
    stripe: tuple[int, int] = (0, 1)
    shares_blocks_with: int | None = None
    tokens_per_block: int | None = None
    blocks: int | None = None
    whole_blocks: bool = False
    tokens_per_entry: int = 1


class Pool:
    """A rank's paged KV cache, in the engine's own tensors, which it keeps alive and never copies.

    The engine allocates the blocks. From a submission until its report, the engine must not write
    a block that is being sent, or touch one that is being received. It must not resize a tensor's
    storage while the pool exists.
    """

    def __init__(self, tensors: Iterable[Tensor], groups: Sequence[Group] = (Group(),)) -> None:
        """Registers tensors that are all on the host, or all on one GPU. They may share storage.

        Raises:
            InvalidInput: It names the tensor that is read-only, overlapping or of the wrong size.
        """
        named = [_export(*it) for it in enumerate(tensors)]
        self._native = _native.Pool(named, groups, list(SHARED))
        self._pinned = any(exported.pinned for _, _, exported in named)
        raw = [it.array for _, it, _ in named if isinstance(it.array, UnsafeMemory)]
        devices = {self._native.device(), *(memory.pinned_for for memory in raw)} - {None}
        if len(devices) > 1:
            raise _invalid("the tensors are pinned for different GPUs")
        self._device = devices.pop() if devices else None

    def _stream(self, stream: Stream) -> tuple[int, int] | None:
        """The GPU and raw stream whose queued work a request must follow."""
        torch, device = sys.modules.get("torch"), self._device
        if device is None:
            if not self._pinned:
                if stream is not None:
                    raise _invalid("a stream was given, but the pool is in unpinned host memory")
                return None
            # A pinned tensor belongs to no GPU.
            current = torch.cuda.current_device() if torch and torch.cuda.is_initialized() else None
            if current is None and stream is None:
                return None
            device = getattr(stream, "device_index", current or 0)
        if isinstance(stream, int):
            return device, stream
        if stream is None:
            if torch is None or not torch.cuda.is_initialized():
                return device, 0
            # As in Triton: after a pause, a `Stream` object takes 60 µs to make.
            return device, torch._C._cuda_getCurrentRawStream(device)
        if (other := getattr(stream, "device_index", device)) != device:
            raise _invalid(f"the stream is on GPU {other}, and the pool on GPU {device}")
        return device, stream.cuda_stream


def _export(index: int, tensor: Tensor) -> tuple[str, Tensor, Exported]:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor {index} is a {type(tensor).__name__}, not a kvferry.Tensor")
    layers = "layer " + ", ".join(map(str, tensor.layers[:3])) + ", ..." * (len(tensor.layers) > 3)
    name = f"tensor {index} ({layers} {' and '.join(tensor.roles)}".rstrip() + ")"
    if not tensor.roles:
        raise _invalid(f"{name}: it has no role axis, so it needs roles")
    try:
        return name, tensor, export(tensor.array)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise _invalid(f"{name}: it cannot be shared through DLPack: {error}") from error


def tables(blocks: Any) -> Sequence[Table]:
    """One table for each group, from a table or from several, any of which may be an array."""
    if hasattr(blocks, "tolist"):
        blocks = blocks.tolist()
    if len(blocks) == 0 or not hasattr(blocks[0], "__iter__"):
        return (blocks,)
    return [table.tolist() if hasattr(table, "tolist") else table for table in blocks]
