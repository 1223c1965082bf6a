"""The peers' memory: a pool whose every word holds its own number, and scattered slots in it."""

import importlib
import mmap
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

WORD = 8


@dataclass(frozen=True)
class Workload:
    fragment: int
    count: int
    seed: int

    @property
    def total(self) -> int:
        return self.fragment * self.count

    def slots(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Where each fragment comes from, and where it goes."""
        random = np.random.default_rng(self.seed)
        source = random.permutation(2 * self.count)[: self.count].astype(np.int32)
        return source, random.permutation(2 * self.count)[: self.count].astype(np.int32)


class Pool:
    def __init__(self, on_gpu: bool, size: int) -> None:
        self.on_gpu, self.size = on_gpu, size
        self.arrays: Any = importlib.import_module("cupy") if on_gpu else np
        if on_gpu:
            self.words = self.arrays.zeros(size // WORD, np.int64)
            self.address: int = self.words.data.ptr
        else:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            memory.madvise(mmap.MADV_HUGEPAGE)
            self.words = np.frombuffer(memory, np.int64)
            self.address = self.words.ctypes.data

    def settle(self) -> None:
        if self.on_gpu:
            self.arrays.cuda.get_current_stream().synchronize()

    def number_words(self) -> None:
        self.words[:] = self.arrays.arange(self.words.size)
        self.settle()

    def clear(self, workload: Workload) -> None:
        self.words[: 2 * workload.total // WORD] = -1
        self.settle()

    def holds(self, workload: Workload) -> bool:
        width = workload.fragment // WORD
        source, destination = (self.arrays.asarray(slots) for slots in workload.slots())
        landed = self.words[: 2 * workload.count * width].reshape(-1, width)[destination]
        landed -= self.arrays.arange(width)
        return bool((landed == source.astype(np.int64)[:, None] * width).all())
