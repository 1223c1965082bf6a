"""The contents of `kv_connector_extra_config`."""

from collections.abc import Mapping
from typing import Any

from .._settings import engine_config, invalid


class Options:
    """Checked settings.

    Attributes:
        config: The transceiver's, but for each rank's addresses and the model's identity.
        token_axis_backends: Further attention back ends whose token axis is true.
        next_turn_timeout: How long decode offers a finished request's cache to prefill, if at all.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.config = engine_config(settings, ("token_axis_backends", "next_turn_timeout"))

        names = settings.get("token_axis_backends", [])
        if not (isinstance(names, list) and all(isinstance(it, str) for it in names)):
            raise invalid(f"token_axis_backends is {names!r}, not a list of names")
        self.token_axis_backends: frozenset[str] = frozenset(names)

        timeout = settings.get("next_turn_timeout")
        if timeout is not None and not (type(timeout) in (int, float) and timeout > 0):
            raise invalid(f"next_turn_timeout is {timeout!r}, not a number of seconds")
        self.next_turn_timeout: float | None = timeout
