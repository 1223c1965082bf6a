"""The contents of `KVFERRY_SGLANG`: `1`, or a JSON object of settings."""

import json
import os
from dataclasses import replace
from typing import NamedTuple

from .._config import Config
from .._settings import engine_config, invalid

VARIABLE = "KVFERRY_SGLANG"


class Options(NamedTuple):
    """Checked settings.

    Attributes:
        config: The transceiver's, but for each rank's addresses and the model's identity.
        draft_cache: Whether a drafter's cache moves too.
    """

    config: Config
    draft_cache: bool

    @classmethod
    def from_environment(cls, timeout: float | None = None) -> "Options":
        """`timeout` is the default for `kv_transfer_timeout`."""
        text = os.environ[VARIABLE]
        try:
            settings = {} if text == "1" else json.loads(text)
        except ValueError as error:
            raise invalid(f"it is neither 1 nor JSON: {error}") from error
        if not isinstance(settings, dict):
            raise invalid("it is neither 1 nor a JSON object")
        config = engine_config(settings, ("draft_cache",))
        if settings.get("kv_transfer_timeout") is None:
            config = replace(config, kv_transfer_timeout=timeout)
        if not isinstance(draft_cache := settings.get("draft_cache", True), bool):
            raise invalid(f"draft_cache is {draft_cache!r}, not true or false")
        return cls(config, draft_cache)
