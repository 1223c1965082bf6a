"""Turns the settings that a serving engine passes on into each rank's `Config`."""

import ipaddress
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ._config import Config
from ._errors import InvalidInput

_SECRET_VARIABLE = "KVFERRY_SECRET"
_LOOPBACK = ("127.0.0.0/8", "::1")
_MAX_SECRET_BYTES = 1 << 16
# Shorter than the library's, since holds cover the time that a request spends in decode's queue.
_TRANSFER_TIMEOUT = 30


def invalid(detail: str) -> InvalidInput:
    return InvalidInput(f"{InvalidInput.cause}: {detail}")


def engine_config(settings: Mapping[str, Any], others: Collection[str] = ()) -> Config:
    """The settings that all ranks of an engine share.

    Args:
        settings: `Config`'s fields and `secret_file`. The secret itself may not be among them.
        others: Further names that are allowed, which the caller reads.
    """
    if "secret" in settings:
        raise invalid(f"engines log their settings, so use {_SECRET_VARIABLE} or secret_file")
    names = {it.name for it in fields(Config)} - {"secret", "independent_ranks"}
    known = sorted({*names, *others, "secret_file"})
    if unknown := sorted(settings.keys() - known):
        raise invalid(f"there is no setting {unknown[0]!r}, only {', '.join(known)}")
    given = {name: value for name, value in settings.items() if name in names}
    given.setdefault("kv_transfer_timeout", _TRANSFER_TIMEOUT)
    config = Config(**given, secret=_secret(settings.get("secret_file")), independent_ranks=True)
    if config.secret is None and config.allowed_peers is None:
        # Tickets come from outside, and with no secret nothing shows who made them.
        return replace(config, allowed_peers=_LOOPBACK)
    return config


def rank_config(config: Config, rank: int, host: Callable[[], str]) -> Config:
    """Gives one rank its addresses. Its number is added to any fixed port.

    Args:
        config: From `engine_config`.
        rank: Its place among all the engine's ranks.
        host: Finds the address at which other hosts reach this one. It is called only if needed.
    """
    listen, advertise = config.listen, config.advertise
    if listen is None:
        if config.secret is None and not config.allow_unauthenticated:
            listen = "127.0.0.1"
        elif advertise is None:
            listen = host()
        else:
            listen = "::" if ":" in _split("advertise", advertise)[0] else "0.0.0.0"
    name, port = _split("listen", listen)
    if advertise is None and name in ("0.0.0.0", "::"):
        advertise = host()
    if advertise is not None:
        public_name, public_port = _split("advertise", advertise)
        if public_port:
            advertise = _join(public_name, public_port + rank)
    return replace(config, listen=_join(name, port and port + rank), advertise=advertise)


def _secret(file: str | None) -> bytes | None:
    if file is None:
        secret = os.environb.get(_SECRET_VARIABLE.encode())
        return secret and secret.rstrip()
    try:
        with Path(file).open("rb") as opened:
            return opened.read(_MAX_SECRET_BYTES).rstrip()
    except (OSError, TypeError) as error:
        raise invalid(f"cannot read secret_file: {error}") from error


def _split(setting: str, address: object) -> tuple[str, int]:
    """The host and the port, which is 0 if there is none."""
    if isinstance(address, str):
        try:
            return str(ipaddress.ip_address(address.strip("[]"))), 0
        except ValueError:
            name, port = address.rsplit(":", 1) if ":" in address else (address, "0")
        if name and port.isdecimal():
            return name.strip("[]"), int(port)
    raise invalid(f"{setting} is {address!r}, not HOST or HOST:PORT")


def _join(name: str, port: int) -> str:
    return f"[{name}]:{port}" if ":" in name else f"{name}:{port}"
