"""The first token and what goes with it: one row of each of SGLang's metadata buffers."""

from typing import Any

import msgspec
import torch

from .._errors import Incompatible
from .._outcomes import Aux


class Metadata:
    """Rows go by name, since a buffer may be on one side alone, or wider there."""

    def __init__(self, buffers: Any) -> None:
        tensors = {name: it for name, it in vars(buffers).items() if isinstance(it, torch.Tensor)}
        if any(it.device.type != "cpu" for it in tensors.values()):
            raise Incompatible(f"{Incompatible.cause}: the metadata buffers are not on the host")
        self._rows = {name: it.view(torch.uint8).numpy() for name, it in tensors.items()}

    def read(self, index: int) -> Aux:
        rows = {name: it[index].tobytes().rstrip(b"\0") for name, it in self._rows.items()}
        return Aux(opaque=msgspec.msgpack.encode(rows))

    def write(self, index: int, aux: Aux) -> None:
        """Raises `Incompatible` unless `aux` is from `read`, and fits."""
        try:
            given = msgspec.msgpack.decode(aux.opaque, type=dict[str, bytes])
        except msgspec.DecodeError as error:
            raise Incompatible(f"{Incompatible.cause}: prefill's metadata: {error}") from error
        if not given.get("bootstrap_room"):
            # SGLang would wait for it for ever.
            raise Incompatible(f"{Incompatible.cause}: prefill's metadata names no room")
        for name, rows in self._rows.items():
            value, width = given.get(name, b""), rows.shape[1]
            # Only a drafter reads the hidden states, and without one their row is a stub.
            if len(value) > width and name != "output_hidden_states":
                raise Incompatible(f"{Incompatible.cause}: prefill's {name} is wider than decode's")
            rows[index] = memoryview(value[:width].ljust(width, b"\0"))
