"""The class that vLLM loads: in its scheduler, in each worker, and in its API server."""

import logging
from dataclasses import replace
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.platforms import current_platform
from vllm.utils.network_utils import get_ip
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from .._errors import Error
from .._settings import invalid, rank_config
from .._transceiver import Transceiver
from . import _identity, _specs
from ._allocation import SharedAllocation
from ._options import Options
from ._orders import Orders
from ._ranks import Ranks
from ._scheduler import Endpoint, Scheduler
from ._stats import Prometheus, Stats
from ._tables import BlockTables
from ._worker import Worker

logger = logging.getLogger("kvferry")


class KvferryConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """Moves each request's cache from a prefill server to a decode server."""

    _cache_hit_source = CacheHitSource.P2P

    def __init__(
        self, vllm_config: VllmConfig, role: base.KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_as_vllm_does()
        self._options = Options(self._kv_transfer_config.kv_connector_extra_config)
        self._worker: Worker | None = None
        self._stats: Stats | None = None
        if role == base.KVConnectorRole.SCHEDULER:
            self._scheduler = Scheduler(self._options, BlockTables(vllm_config, kv_cache_config))

    # In the scheduler.

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        return self._scheduler.can_complete_any_hit()

    @property
    def requires_kv_delivery(self) -> bool:
        # vLLM would go by `kv_role`, and let a preempted request finish with its blocks gone.
        return True

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any]) -> None:
        if not isinstance(endpoint := metadata.get((0, 0)), Endpoint):
            raise invalid("KvferryConnector cannot run beside another connector with a handshake")
        self._scheduler.workers_started(endpoint)

    def on_new_request(self, request: Request) -> None:
        self._scheduler.arrived(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int, bool]:
        tokens = self._scheduler.loadable_tokens(request, num_computed_tokens)
        return tokens, tokens > 0

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        # vLLM does not zero the blocks of the groups named here. A load leaves the unused end of a
        # block as it was, which in a hybrid model could read as NaN, and it follows the zeroing on
        # the stream. So name only the groups that vLLM would otherwise compute again.
        cache = self._kv_cache_config
        specs = {it: cache.kv_cache_groups[it].kv_cache_spec for it in cache.transfer_group_ids}
        return tuple(number for number, spec in specs.items() if spec.prefix_replay_tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens, self._kv_cache_manager)

    def build_connector_meta(self, scheduler_output: object) -> Orders:
        return self._scheduler.take_orders()

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.reported(connector_output)

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        params = self._scheduler.finished(request, block_ids)
        return params is not None, params

    # In each worker.

    def get_mem_pool_context(self) -> SharedAllocation | None:
        backends = self._options.config.backends
        wants_shm = current_platform.is_cpu() and (backends is None or "shm" in backends)
        return SharedAllocation() if wants_shm else None

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        engine, options, ranks = self._vllm_config, self._options, Ranks()
        cache = _specs.describe(
            engine, self._kv_cache_config, kv_caches, ranks, options.token_axis_backends
        )
        # One rank reads the checkpoint for all.
        weights = "" if ranks.rank else options.config.model or _identity.weights(engine)
        gathered = ranks.gather((weights, cache.layers))
        layers = _identity.in_order(layer for _, stage in gathered for layer in stage)
        config = replace(options.config, model=_identity.identity(engine, gathered[0][0], layers))
        place = engine.parallel_config.data_parallel_index * ranks.size + ranks.rank
        config = rank_config(config, place, get_ip)

        def start() -> Transceiver:
            team = ranks if ranks.size > 1 else None
            transceiver = Transceiver(cache.pool(kv_caches, layers), config, team=team)
            if ranks.rank == 0:
                logger.info("kvferry serves at %s: %s", transceiver.address, config.model)
            return transceiver

        self._worker = Worker(cache, start)

    def get_handshake_metadata(self) -> Endpoint:
        assert self._worker
        return Endpoint(self._worker.transceiver.address, self._worker.transceiver.instance)

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
        super().bind_connector_metadata(connector_metadata)
        # Here, and not in `start_load_kv`, which follows the forward pass. A transfer waits for
        # the work already on the stream, and none of this step's work touches its blocks.
        assert self._worker
        self._worker.carry_out(connector_metadata)

    def get_transfer_results(self, finished_req_ids: set[str]) -> base.KVConnectorTransferResults:
        assert self._worker
        results = base.KVConnectorTransferResults()
        if ended := self._worker.take_ended():
            for request, is_send, outcome in ended:
                (results.finished_sending if is_send else results.finished_recving).add(request)
                if not is_send and isinstance(outcome, Error):
                    results.failed_recving.add(request)
            self._stats = self._stats or Stats()
            self._stats.record(ended)
        return results

    def get_kv_connector_stats(self) -> Stats | None:
        stats, self._stats = self._stats, None
        return stats

    def unregister_kv_caches(self) -> None:
        if self._worker:
            self._worker.stop()

    def restore_kv_caches(self) -> None:
        if self._worker:
            self._worker.restart()

    def shutdown(self) -> None:
        self.unregister_kv_caches()

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        """Loads have started already."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once all its layers have arrived."""

    def save_kv_layer(self, *arguments: Any, **kwargs: Any) -> None:
        """A request is sent only once all its layers are computed."""

    def wait_for_save(self) -> None:
        """vLLM keeps a send's blocks until it is reported."""

    # In the API server.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: dict[type, type],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> Prometheus:
        return Prometheus(vllm_config, metric_types, labelnames, per_engine_labelvalues)


def _log_as_vllm_does() -> None:
    """vLLM sets up only its own logger. An operator's own set-up for this one stays."""
    model = logging.getLogger("vllm")
    if model.handlers and all(isinstance(it, logging.NullHandler) for it in logger.handlers):
        logger.handlers, logger.propagate = list(model.handlers), model.propagate
        logger.setLevel(logger.level or model.level)


base.KVConnectorMetadata.register(Orders)
base.KVConnectorHandshakeMetadata.register(Endpoint)
# MultiConnector finds its children's stats by name alone.
if KvferryConnector.__name__ not in KVConnectorFactory._registry:
    KVConnectorFactory.register_connector(KvferryConnector.__name__, __name__, "KvferryConnector")
