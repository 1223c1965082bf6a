"""A prefill and a decode server for each connector and its settings."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from rig.servers import Server, free_port
from services import Fleet, forks

forks.set_forkserver_preload(["nixl_first", "rig.launcher"])


class Setup(NamedTuple):
    connector: str
    settings: dict[str, Any]
    environment: dict[str, str]


# vLLM gives NIXL a progress thread and four more, all of which spin. That is slowest on few cores.
_ONE_THREAD, _NO_THREAD = {"num_threads": 0}, {"PROBE_NO_PROGRESS_THREAD": "1"}
_POSIX = {"UCX_TLS": "posix,self", "UCX_MM_ERROR_HANDLING": "y"}
# One copy. UCX allows it beside error handling only on a promise that it does not keep: a read
# can still succeed after prefill has reused the blocks.
_CMA = _POSIX | {"UCX_TLS": "posix,cma,self", "UCX_CMA_MEMORY_INVALIDATE": "y"}
SETUPS = {
    "kvferry": Setup("Kvferry", {}, {}),
    "kvferry tcp": Setup("Kvferry", {"backends": ["tcp"]}, {}),
    "NIXL": Setup("Nixl", {}, {}),
    "NIXL tcp": Setup("Nixl", _ONE_THREAD, {}),
    "NIXL posix": Setup("Nixl", _ONE_THREAD, _POSIX),
    "NIXL posix, no thread": Setup("Nixl", _ONE_THREAD, _POSIX | _NO_THREAD),
    "NIXL cma, no thread": Setup("Nixl", _ONE_THREAD, _CMA | _NO_THREAD),
}


class Side:
    """A server, and the figures of its steps."""

    def __init__(self, fleet: Fleet, name: str, role: str, model: Path, flags: str) -> None:
        setup, file = SETUPS[name], fleet.folder / f"{name} {role}.steps"
        file.touch()
        self._steps = file.open()
        fleet.callback(self._steps.close)
        connector = dict(
            kv_connector=setup.connector,
            kv_connector_module_path="probes",
            kv_role=role,
            kv_connector_extra_config=setup.settings,
        )
        environment = setup.environment | dict(
            PROBE_FILE=str(file),
            VLLM_NIXL_SIDE_CHANNEL_HOST="127.0.0.1",
            VLLM_NIXL_SIDE_CHANNEL_PORT=str(free_port()),
            VLLM_KV_CACHE_LAYOUT="LBHNC",
            # Keeps the worker in the scheduler's process, as with one GPU.
            VLLM_ENABLE_V1_MULTIPROCESSING="0",
        )
        self.server = fleet.start(Server, f"{name} {role}", model, flags, connector, **environment)

    def new_steps(self) -> list[tuple[float, float | None]]:
        """The connector's CPU time in each, and how long a load that ended in it had taken."""
        return [json.loads(line) for line in self._steps.readlines()]


class Pair:
    def __init__(self, fleet: Fleet, name: str, model: Path, flags: str, decode: str = "") -> None:
        self.prefill = Side(fleet, name, "kv_producer", model, flags)
        # With no prefix cache, decode loads all of every prompt.
        decode = f"{flags} --no-enable-prefix-caching {decode}"
        self.decode = Side(fleet, name, "kv_consumer", model, decode)
        self.prefill.server.ready()
        self.decode.server.ready()

    def signal(self, number: int) -> None:
        self.prefill.server.signal(number)
        self.decode.server.signal(number)


def tokens(reply: dict[str, Any]) -> list[int]:
    return list(reply["choices"][0]["token_ids"])
