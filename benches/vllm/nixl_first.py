"""Loads NIXL before PyTorch does its own protobuf, with which NIXL's would otherwise clash."""

import ctypes
import importlib.util
from pathlib import Path

_package = importlib.util.find_spec("nixl_cu12")
assert _package and _package.origin, "pip install --no-deps nixl nixl-cu12"
ctypes.CDLL(str(next(Path(_package.origin).parent.glob("_bindings*.so"))))
