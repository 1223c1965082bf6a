"""A vLLM engine in this process: its scheduler, cache manager and cache tensors, with a connector
for the scheduler and for each worker. Only the model and the processes are stand-ins.
"""

import contextlib
import itertools
import pickle
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import msgspec
import torch
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

import kvferry
from kvferry.vllm import _connector

from . import kernels  # noqa: F401
from .layers import Mamba

PATIENCE = 300
SAMPLED = 7
_names = (f"request-{it}" for it in itertools.count())


class Rank(kvferry.AllGather):
    """A worker. While it starts, it runs on a thread of its own."""

    current = threading.local()

    def __init__(self, rank, tp, dcp, board, barrier):
        self.rank, self.size = rank, len(board)
        self.tp_rank, self.tp_size = rank % tp, tp
        self.dcp_rank, self.dcp_size = rank % dcp, dcp
        self._board, self.barrier = board, barrier

    def gather(self, value):
        self._board[self.rank] = value
        self.barrier.wait(PATIENCE)
        values = list(self._board)
        self.barrier.wait(PATIENCE)
        return values

    def all_gather(self, value, timeout):
        return self.gather(value)


class Engine:
    """Attributes:
    computed: How many tokens the model has run for each request.
    outputs: The last output of each finished request.
    stats: What the API server would be given in each step.
    """

    def __init__(
        self,
        folder,
        layers,
        connector,
        *,
        tp=1,
        pp=1,
        pcp=1,
        dcp=1,
        layout="LBHNC",
        block_size=16,
        kernel_block_size=None,
        blocks=128,
        adjust=lambda config: None,
        **arguments,
    ):
        self.computed, self.outputs, self.stats = Counter(), {}, []
        self._layers, self._in_flight = {it.name: it for it in layers}, deque()
        defaults = dict(async_scheduling=False, max_num_seqs=8, max_num_batched_tokens=512)
        self.config = config = EngineArgs(
            model=str(folder),
            skip_tokenizer_init=True,
            enforce_eager=True,
            dtype="float32",
            max_model_len=512,
            tensor_parallel_size=tp,
            pipeline_parallel_size=pp,
            block_size=block_size,
            num_gpu_blocks_override=blocks,
            kv_transfer_config=KVTransferConfig(**connector),
            **defaults | arguments,
        ).create_engine_config()
        # The CPU platform turns these off.
        config.scheduler_config.async_scheduling = arguments.get("async_scheduling", False)
        config.parallel_config.prefill_context_parallel_size = pcp
        config.parallel_config.decode_context_parallel_size = dcp
        config.parallel_config.cp_kv_cache_interleave_size = block_size if dcp > 1 else 1
        config.cache_config.kv_cache_layout = layout
        for layer in layers:
            config.compilation_config.static_forward_context[layer.name] = layer.module()
            if isinstance(layer, Mamba):
                config.cache_config.mamba_cache_mode = layer.mode
        adjust(config)

        register_all_kvcache_specs(config)
        stages = [layers[len(layers) * it // pp : len(layers) * (it + 1) // pp] for it in range(pp)]
        specs = [{it.name: it.spec(tp, block_size) for it in stage} for stage in stages]
        specs = [dict(stage) for stage in specs for _ in range(pcp * tp)]
        groups = kv_cache_planning.get_global_kv_cache_groups(config, specs)
        caches = kv_cache_planning.get_kv_cache_configs(
            config, specs, [1 << 30] * len(specs), groups
        )
        cache = kv_cache_utils.generate_scheduler_kv_cache_config(caches)
        config.cache_config.num_gpu_blocks = cache.num_blocks
        sizes = kv_cache_utils.resolve_kv_cache_block_sizes(cache, config)
        kv_cache_utils.init_none_hash(sha256)
        self._hasher = kv_cache_utils.get_request_block_hasher(sizes[1], sha256)
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            config, cache, StructuredOutputManager(config), *sizes, log_stats=True
        )

        shared = ([None] * len(caches), threading.Barrier(len(caches)))
        self.ranks = [Rank(it, tp, dcp, *shared) for it in range(len(caches))]
        self._merge = KVOutputAggregator(len(self.ranks))
        for rank, rank.cache in zip(self.ranks, caches, strict=True):
            kernel_sizes = [
                kernel_block_size if isinstance(it.kv_cache_spec, AttentionSpec) else None
                for it in rank.cache.kv_cache_groups
            ]
            role = KVConnectorRole.WORKER
            rank.connector = KVConnectorFactory.create_connector(config, role, rank.cache)
            with rank.connector.get_mem_pool_context() or contextlib.nullcontext():
                order = KVCacheLayout[layout]
                rank.pages = allocate_kv_cache(rank.cache, "cpu", order, kernel_sizes)
            if cache.needs_kv_cache_zeroing:
                # Another group's bytes may read as NaN.
                next(iter(rank.pages.values())).untyped_storage().fill_(255)
        self._start(lambda rank: rank.connector.register_kv_caches(rank.pages))

    def _start(self, call):
        def on(rank):
            Rank.current.rank = rank
            call(rank)

        threads = ThreadPoolExecutor(len(self.ranks))
        with mock.patch.object(_connector, "Ranks", lambda: Rank.current.rank), threads:
            list(threads.map(on, self.ranks))
        metadata = {
            divmod(it.rank, it.tp_size): it.connector.get_handshake_metadata() for it in self.ranks
        }
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(_sent(metadata))

    def sleep(self):
        for rank in self.ranks:
            rank.connector.unregister_kv_caches()
            next(iter(rank.pages.values())).untyped_storage().fill_(0)
        assert self.scheduler.reset_prefix_cache(reset_connector=True)

    def wake(self):
        self._start(lambda rank: rank.connector.restore_kv_caches())

    def shutdown(self):
        for rank in self.ranks:
            rank.connector.shutdown()
        self.scheduler.shutdown()

    def add(self, prompt, params=None, tokens=3, name=None, lora=None, **sampling):
        name = name or next(_names)
        extra = None if params is None else {"kv_transfer_params": params}
        sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, extra_args=extra, **sampling)
        ids, embeddings = (None, prompt) if torch.is_tensor(prompt) else (list(prompt), None)
        more = dict(prompt_embeds=embeddings, block_hasher=self._hasher, lora_request=lora)
        self.scheduler.add_request(Request(name, ids, sampling, None, **more))
        return name

    def abort(self, name):
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    @property
    def used_blocks(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    @property
    def is_idle(self):
        return not (self.scheduler.has_requests() or self._in_flight)

    def transfers(self, side, outcome="completed"):
        """The bytes of each rank's transfers that have ended so."""
        ended = (it for step in self.stats for it in step.get("KvferryConnector", step)["ended"])
        return [sum(it[3].values()) for it in ended if it[:2] == [side, outcome]]

    def step(self):
        """As in vLLM, a step's result is read late if steps overlap, and an idle engine rests."""
        if has_requests := self.scheduler.has_requests():
            plan = self.scheduler.schedule()
            results = [self._execute(rank, plan) for rank in self.ranks]
            self._in_flight.append((plan, self._merge.aggregate(results)))
            for name, count in plan.num_scheduled_tokens.items():
                self.computed[name] += count - len(plan.scheduled_spec_decode_tokens.get(name, ()))
        if len(self._in_flight) >= (self.config.max_concurrent_batches if has_requests else 1):
            for reply in self.scheduler.update_from_output(*self._in_flight.popleft()).values():
                self.outputs |= {it.request_id: it for it in reply.outputs if it.finished}
                if reply.scheduler_stats and (stats := reply.scheduler_stats.kv_connector_stats):
                    self.stats.append(msgspec.msgpack.decode(msgspec.msgpack.encode(stats)))

    def _execute(self, rank, plan):
        connector = rank.connector
        for group in rank.cache.kv_cache_groups if plan.new_block_ids_to_zero else ():
            for name in group.layer_names:
                if not isinstance(self._layers[name], Mamba):
                    pages = rank.pages[name].unflatten(0, (rank.cache.num_blocks, -1))
                    pages[plan.new_block_ids_to_zero] = 0
        connector.bind_connector_metadata(_sent(plan.kv_connector_metadata))
        names = list(plan.num_scheduled_tokens)
        sampled = [self._forward(rank, plan, name) for name in names]
        connector.start_load_kv(None)
        connector.wait_for_save()
        ended = connector.get_transfer_results(plan.finished_req_ids)
        report = KVConnectorOutput(
            **vars(ended), kv_connector_stats=connector.get_kv_connector_stats()
        )
        connector.clear_connector_metadata()
        index = {name: at for at, name in enumerate(names)}
        return ModelRunnerOutput(names, index, sampled, kv_connector_output=_sent(report))

    def _forward(self, rank, plan, name):
        request = self.scheduler.requests[name]
        start = request.num_computed_tokens - plan.num_scheduled_tokens[name]
        end = request.num_computed_tokens - len(plan.scheduled_spec_decode_tokens.get(name, ()))
        tokens = torch.tensor([*request.all_token_ids, *[SAMPLED] * end][:end])
        history = ((tokens + 1) * torch.arange(1, end + 1)).cumsum(0)
        tables = self.scheduler.kv_cache_manager.get_block_ids(name)
        for group, table in zip(rank.cache.kv_cache_groups, tables, strict=True):
            for layer in group.layer_names:
                spec = getattr(group.kv_cache_spec, "kv_cache_specs", {}).get(
                    layer, group.kv_cache_spec
                )
                self._layers[layer].run(rank, spec, rank.pages[layer], table, history, start)
        return [SAMPLED] if end >= request.num_tokens else []


def _sent(value):
    return pickle.loads(pickle.dumps(value))


def run(*engines, until=None):
    """Steps the engines until a condition holds, or else until none has a request or block."""
    deadline = time.monotonic() + PATIENCE
    while not (until() if until else all(it.is_idle for it in engines)):
        assert time.monotonic() < deadline, [list(it.scheduler.requests) for it in engines]
        for engine in engines:
            engine.step()
        time.sleep(0.0005)
    assert until or not any(it.used_blocks for it in engines)


def prefill(engine, prompt, params=None, **more):
    """Does the first half of a router's work, and returns what decode is to be given."""
    name = engine.add(prompt, params or {"do_remote_decode": True}, **{"tokens": 1} | more)
    run(engine, until=lambda: name in engine.outputs)
    return engine.outputs[name].kv_transfer_params
