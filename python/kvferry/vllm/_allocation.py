"""Puts a host cache where a decode server on the same host can map it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._arrays import shared_memory


class SharedAllocation(TorchFunctionMode):
    """vLLM makes its whole cache with one `torch.zeros`, and PyTorch has no pools on the host."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        match args, kwargs:
            case (int(size),), {"dtype": torch.int8} if function is torch.zeros:
                return torch.frombuffer(shared_memory(size), dtype=torch.int8)
        return function(*args, **kwargs or {})
