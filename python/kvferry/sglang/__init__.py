"""SGLang's transfer back end. Set `KVFERRY_SGLANG=1`, and name it on both servers:

--disaggregation-transfer-backend kvferry
"""

import os
import re
from importlib import metadata

from .._errors import Error
from ._options import VARIABLE, Options

__all__ = ["register"]

# The back end relies on members that SGLang may change in any release.
RELEASE = "0.5.23"


def register() -> None:
    """SGLang's plug-in entry point. It does nothing unless `KVFERRY_SGLANG` is set."""
    if os.environ.get(VARIABLE, "") in ("", "0"):
        return
    # SGLang would log any other exception, and go on.
    if not re.fullmatch(rf"{re.escape(RELEASE)}(\.post\d+)?(\+.*)?", metadata.version("sglang")):
        raise SystemExit(f"kvferry fits SGLang {RELEASE}, not {metadata.version('sglang')}")
    try:
        Options.from_environment()
    except Error as error:
        raise SystemExit(f"{VARIABLE}: {error}") from error

    from ._hooks import install

    install()
