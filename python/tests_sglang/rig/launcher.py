"""The process from which servers fork, so that SGLang is imported once."""

import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import time
from pathlib import Path

from . import allow_sglang

allow_sglang()

from sglang.launch_server import run_server  # noqa: E402
from sglang.srt.managers.scheduler import Scheduler  # noqa: E402
from sglang.srt.plugins import load_plugins  # noqa: E402
from sglang.srt.server_args import prepare_server_args  # noqa: E402

for module in ("entrypoints.http_server", "models.registry"):
    importlib.import_module(f"sglang.srt.{module}")

_set_start_method = multiprocessing.set_start_method
multiprocessing.set_start_method = lambda method, force: _set_start_method("fork", force)

_ingest_requests, _run_batch = Scheduler.ingest_requests, Scheduler.run_batch


def _report(scheduler):
    """Each rank puts one account of itself into the probe's folder, if there is one."""
    file = Path(os.environ["RIG_PROBE"], f"{os.getpid()}.json")
    if not file.parent.exists() or file.exists():
        return
    queue = scheduler.disagg_prefill_bootstrap_queue or scheduler.disagg_decode_prealloc_queue
    pages, rows = scheduler.token_to_kv_pool_allocator, queue.req_to_metadata_buffer_idx_allocator
    queue.kv_manager.collect()
    pool = getattr(queue.token_to_kv_pool, "full_kv_pool", queue.token_to_kv_pool)
    # In the first layer, a slot that gets the same token at the same position would look unwritten.
    slots = (pool.kv_buffer if queue.is_mla_backend else pool.k_buffer)[-1]
    account = dict(
        metrics=queue.kv_manager.ferry.metrics(),
        slots=slots.flatten(1).sum(1).tolist(),
        is_idle=scheduler.is_fully_idle()
        and not queue.kv_manager.open
        and rows.available_size() == rows.size,
        taken=pages.size - pages.available_size() - scheduler.tree_cache.evictable_size(),
    )
    # The folder may have gone meanwhile, if this rank had answered.
    with contextlib.suppress(FileNotFoundError):
        file.with_suffix(".draft").write_text(json.dumps(account))
        file.with_suffix(".draft").rename(file)


def _ingest_after_a_nap(scheduler, *arguments, **more):
    """An idle scheduler spins, and the tests run a dozen on two cores."""
    is_busy, scheduler.has_run = getattr(scheduler, "has_run", False), False
    if not is_busy:
        time.sleep(0.01)
    _report(scheduler)
    return _ingest_requests(scheduler, *arguments, **more)


def _run_when_let(scheduler, batch, *arguments, **more):
    """While the gate's file exists, no request goes past the number of tokens in it."""
    gate, scheduler.has_run = Path(os.environ["RIG_GATE"]), True
    while True:
        try:
            limit = int(gate.read_text())
        except FileNotFoundError:
            break
        if batch.is_empty() or batch.seq_lens.max() <= limit:
            break
        gate.with_suffix(".reached").touch()
        time.sleep(0.01)
    return _run_batch(scheduler, batch, *arguments, **more)


Scheduler.ingest_requests, Scheduler.run_batch = _ingest_after_a_nap, _run_when_let
gc.freeze()


def serve(arguments):
    """As `python -m sglang.launch_server`."""
    importlib.import_module("rig.kernels")
    load_plugins()
    if "RIG_FAULTS" in os.environ:
        importlib.import_module("rig.faults")
    run_server(prepare_server_args(arguments))
