"""vLLM's KV connector. Name it in `--kv-transfer-config`:

{"kv_connector": "KvferryConnector", "kv_connector_module_path": "kvferry.vllm",
 "kv_role": "kv_producer"}
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._connector import KvferryConnector

__all__ = ["KvferryConnector"]


def __getattr__(name: str) -> object:
    # Late, so that the modules which move the bytes can be imported without vLLM.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._connector import KvferryConnector

    return KvferryConnector
