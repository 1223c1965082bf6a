"""The memory behind a tensor: a DLPack capsule, or an address that the caller vouches for."""

import ctypes
import sys
import weakref
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from . import _native

_DLPACK_CUDA, _DLPACK_PINNED = 2, 3

# Older PyTorch cannot export these, so they always go as bytes.
_TORCH_FLOAT8 = {
    "torch.float8_e4m3fn": "f8_e4m3",
    "torch.float8_e4m3fnuz": "f8_e4m3fnuz",
    "torch.float8_e5m2": "f8_e5m2",
    "torch.float8_e5m2fnuz": "f8_e5m2fnuz",
    "torch.float8_e8m0fnu": "f8_e8m0",
}


# A tensor does not say who allocated it, so pools look its address up here.
SHARED: weakref.WeakSet[_native.SharedMemory] = weakref.WeakSet()


def shared_memory(size: int) -> memoryview:
    """Allocates `size` zeroed bytes of host memory that the `shm` back end can map.

    Make ctx's tensors of it with `torch.frombuffer` or `numpy.frombuffer`. It is freed with the
    last of them and of their pools.
    """
    memory = _native.SharedMemory(size)
    SHARED.add(memory)
    array = (ctypes.c_ubyte * size).from_address(memory.address())
    vars(array)["owner"] = memory
    return memoryview(array).cast("B")


@dataclass(frozen=True, eq=False)
class UnsafeMemory:
    """An array known only by its address, for engines that give no tensors.

    Nothing checks that host memory exists. A wrong description, or memory that is freed while a
    transceiver on its pool is open, corrupts or crashes the process.

    Attributes:
        address: That of its first element.
        shape: The length of each axis. For types smaller than a byte, the last counts bytes.
        dtype: The type of its elements, such as "bf16" or "u8".
        strides: In bytes. Default: dense, with the last axis innermost.
        device: The CUDA ordinal of the GPU that it is on, or None for the host.
        pinned_for: For pinned host memory, the GPU whose streams write or read it.
        owner: Anything that must stay alive for as long as the memory may be touched.
    """

    address: int
    shape: Sequence[int]
    dtype: str
    _: KW_ONLY
    strides: Sequence[int] | None = None
    device: int | None = None
    pinned_for: int | None = None
    owner: object = None


class Exported(NamedTuple):
    """An array as the extension reads it."""

    memory: object
    """A capsule or an `UnsafeMemory`. Either keeps the memory alive."""
    dtype: str | None
    """The type of its elements, if `memory` calls them bytes."""
    pinned: bool


def export(array: Any) -> Exported:
    """Shares an array without a copy, and without waiting for a stream."""
    if isinstance(array, UnsafeMemory):
        return Exported(array, None, array.pinned_for is not None)
    device = array.__dlpack_device__()[0]
    pinned = device == _DLPACK_PINNED
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        # A view of our own keeps the storage even if the engine points its tensor elsewhere.
        view = array.detach()
        if dtype := _TORCH_FLOAT8.get(str(view.dtype)):
            view = view.view(torch.uint8)
        # Unlike `__dlpack__`, this takes a tensor on another than the current GPU.
        return Exported(torch.utils.dlpack.to_dlpack(view), dtype, pinned)
    stream = -1 if device == _DLPACK_CUDA else None
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
    except TypeError:
        # This is how DLPack says to meet a producer from before version 1.
        capsule = array.__dlpack__(stream=stream)
    return Exported(capsule, None, pinned)
