"""Rank agreement on a `torch.distributed` group."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist

from . import _native
from ._errors import InvalidInput
from ._team import AllGather

__all__ = ["TorchAllGather"]

_LENGTH_BYTES = 4
# Enough for the usual vote, which then takes one collective.
_FIRST_BYTES = 256
_SLICE = timedelta(milliseconds=100)


class TorchAllGather(AllGather):
    """An all-gather on a gloo group that nothing else uses: `dist.new_group(backend="gloo")`."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise InvalidInput(f"{InvalidInput.cause}: this process is not in the group")
        self._group = group
        self._closed = False

    def all_gather(self, value: bytes, timeout: float) -> list[bytes]:
        """See `AllGather.all_gather`."""
        deadline = time.monotonic() + timeout
        framed = len(value).to_bytes(_LENGTH_BYTES, "little") + value
        frames = self._gather(framed, _FIRST_BYTES, deadline)
        ends = [_LENGTH_BYTES + int.from_bytes(it[:_LENGTH_BYTES], "little") for it in frames]
        if max(ends) > _FIRST_BYTES:
            frames = self._gather(framed, max(ends), deadline)
        return [bytes(frame[_LENGTH_BYTES:end]) for frame, end in zip(frames, ends, strict=True)]

    def close(self) -> None:
        """Ends a call that is under way. The group stays the caller's."""
        self._closed = True

    def _gather(self, value: bytes, width: int, deadline: float) -> list[bytearray]:
        """Gathers each value, cut or padded to `width`."""
        frames = [bytearray(width) for _ in range(self.size)]
        padded = bytearray(value[:width].ljust(width, b"\0"))
        ours, *everyone = (torch.frombuffer(it, dtype=torch.uint8) for it in [padded, *frames])
        work = dist.all_gather(everyone, ours, group=self._group, async_op=True)
        while not self._closed and time.monotonic() < deadline:
            try:
                work.wait(_SLICE)
            except RuntimeError:
                # The slice has passed, or the collective has failed.
                if not work.is_completed():
                    continue
                work.wait()
            return frames
        # A collective cannot be recalled. Destroying its group would wait for the missing rank,
        # and gloo's thread aborts the process if it frees these tensors while Python exits.
        _native.leak((work, self._group, ours, everyone))
        raise TimeoutError("the other ranks did not answer")
