"""Each connector with a clock around its hooks. The file that PROBE_FILE names gets the figures."""

import json
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.nixl import NixlConnector, base_worker

from kvferry.vllm import KvferryConnector

_HOOKS = """
    on_new_request get_num_new_matched_tokens get_loaded_kv_cache_group_ids update_state_after_alloc
    build_connector_meta update_connector_output request_finished_all_groups bind_connector_metadata
    start_load_kv wait_for_save get_transfer_results get_block_ids_with_load_errors
    get_kv_connector_stats clear_connector_metadata
"""


class _Step:
    """The scheduler and the one worker share a thread, and so this."""

    cpu = 0.0
    admitted = 0.0
    loaded: float | None = None


def _timed(name: str, hook: Callable[..., Any]) -> Callable[..., Any]:
    def timed(connector: Any, *arguments: Any, **more: Any) -> Any:
        if name == "update_state_after_alloc" and arguments[2]:
            _Step.admitted = time.perf_counter()
        if name == "update_connector_output" and arguments[0].finished_recving:
            _Step.loaded = time.perf_counter() - _Step.admitted
        began = time.thread_time()
        result = hook(connector, *arguments, **more)
        _Step.cpu += time.thread_time() - began
        # The last hook of a step.
        if name == "get_kv_connector_stats" and connector.role.name == "SCHEDULER":
            os.write(_file, json.dumps([_Step.cpu, _Step.loaded]).encode() + b"\n")
            _Step.cpu, _Step.loaded = 0.0, None
        return result

    return timed


def _probed(connector: type) -> type:
    hooks = {name: _timed(name, getattr(connector, name)) for name in _HOOKS.split()}
    return type(connector.__name__, (connector,), hooks)


if "PROBE_NO_PROGRESS_THREAD" in os.environ:
    # vLLM has no setting for this.
    base_worker.nixl_agent_config = partial(base_worker.nixl_agent_config, enable_prog_thread=False)
_file = os.open(os.environ["PROBE_FILE"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
Kvferry, Nixl = _probed(KvferryConnector), _probed(NixlConnector)
