"""One rank's transceiver, and the members that SGLang's schedulers expect of a manager."""

import logging
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVManager
from sglang.srt.disaggregation.utils import DisaggregationMode
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_disagg, get_parallel, get_serving
from sglang.srt.utils.network import NetworkAddress, get_local_ip_auto

from .._ranks import EngineRanks
from .._settings import invalid, rank_config
from .._transceiver import Transceiver
from . import _model, _registry
from ._metadata import Metadata
from ._options import Options
from ._pages import Cache
from ._receiver import Receiver
from ._transfer import Transfer

logger = logging.getLogger("kvferry")

_THREADS = 16
_REMEMBERED_ROOMS = 1 << 16
_DEFAULT_PEER_TIMEOUT = 10


class _AlreadyKnown:
    def get(self, address: str) -> SimpleNamespace:
        return SimpleNamespace(dp_size=1)


class Manager(BaseKVManager):
    """SGLang calls it from the scheduler's thread alone.

    Attributes:
        open: The requests that kvferry has not reported yet, by room.
        timeout: A request's deadline, which covers prefill's queue and its forward passes.
        ask_timeout: How long an open send waits for an ask. The first stage has had its own by
            then, so one that is missing is on a slow link, or has gone with decode.
    """

    supports_role_switch = True

    # For a server that is not in this table, the scheduler would itself wait for the registry.
    prefill_info_table = _AlreadyKnown()

    def __init__(
        self, args: Any, disaggregation_mode: Any, server_args: Any, is_mla_backend: bool = False
    ) -> None:
        self.kv_args, self._is_mla = args, is_mla_backend
        self._is_prefill = disaggregation_mode == DisaggregationMode.PREFILL
        self._lets_memory_go = server_args.enable_memory_saver
        self.open: dict[int, Transfer] = {}
        self._rooms = OrderedDict[int, None]()
        self.threads = ThreadPoolExecutor(_THREADS, "kvferry-http")

    def attach(self, queue: Any) -> None:
        """Starts on the pools of one of the scheduler's queues. All ranks call it together."""
        scheduler, parallel, draft = queue.scheduler, get_parallel(), queue.draft_token_to_kv_pool
        _model.check_features(scheduler, self._is_mla)
        config, draft_cache = Options.from_environment(
            envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get()
        )
        self.timeout = config.kv_transfer_timeout or 0
        # A link's greeting may take one `peer_timeout`, and a dead fabric another.
        self.ask_timeout = 3 * (config.peer_timeout or _DEFAULT_PEER_TIMEOUT)
        model = _model.describe(scheduler, draft is not None)
        state = getattr(scheduler.req_to_token_pool, "mamba_pool", None)
        self.cache = Cache(self.kv_args, model, queue.token_to_kv_pool, draft, state, draft_cache)
        self.metadata = Metadata(queue.metadata_buffers)
        self.overlaps: bool = scheduler.enable_overlap
        runner = scheduler.tp_worker.model_runner
        self.forward_stream = runner.forward_stream if runner.device == "cuda" else None

        ranks = EngineRanks(parallel.attn_tp_group, parallel.attn_cp_group, parallel.pp_group)
        self._ranks = ranks
        # Only the last pipeline stage has a drafter's hidden states.
        self.gives_metadata = ranks.rank == ranks.size - 1
        self._dp_rank = (
            parallel.attn_dp_rank if parallel.attn_dp_size > 1 else parallel.dp_rank or 0
        )
        # One rank reads the checkpoint for all.
        name = "" if ranks.rank else _model.identity(scheduler.model_config, config.model)
        config = replace(config, model=ranks.gather(name)[0])
        place = self._dp_rank * ranks.size + ranks.rank
        self._config = rank_config(config, place, get_local_ip_auto)
        self._registry = _registry_address() if self._is_prefill else ""
        self._start()

    def _start(self) -> None:
        team = self._ranks if self._ranks.size > 1 else None
        self.ferry = Transceiver(self.cache.pool(), self._config, team=team)
        self.directory = _registry.Directory(self.ferry)
        if self._ranks.rank == 0:
            logger.info("kvferry serves at %s: %s", self.ferry.address, self._config.model)
            if self._is_prefill:
                self.register_to_bootstrap()

    def _stop(self) -> None:
        self.directory.close()
        self.ferry.shutdown()
        self.collect()

    def register_to_bootstrap(self) -> None:
        _registry.publish(self._registry, self.ferry, self._dp_rank, self.kv_args.page_size)

    def enter(self, room: int) -> bool:
        """On prefill: whether a room is new. A used one would wait for an ask that is refused."""
        if room in self._rooms:
            return False
        self._rooms[room] = None
        if len(self._rooms) > _REMEMBERED_ROOMS:
            self._rooms.popitem(last=False)
        return True

    def announce(self, room: int) -> None:
        """On prefill: lets decode find this DP rank, where the router has not named it."""
        parallel = get_parallel()
        if parallel.num_dp_ranks == 1:
            return
        must_tell = envs.SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK.get()
        if must_tell or parallel.load_balance_method != "follow_bootstrap_room":
            if self._ranks.rank == 0:
                told = self.threads.submit(
                    _registry.publish_room, self._registry, room, self._dp_rank
                )
                told.add_done_callback(_log_failure)
        elif (expected := room % parallel.num_dp_ranks) != self._dp_rank:
            raise invalid(
                f"decode looks for this room on DP rank {expected}, not {self._dp_rank}: "
                "set SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK=1 on both servers"
            )

    def collect(self) -> None:
        """Gives each request that has ended its outcome."""
        if self.open:
            ferry = self.ferry
            poll = (
                ferry.check_context_transfer_status
                if self._is_prefill
                else ferry.check_gen_transfer_status
            )
            report = poll()
            for room, outcome in (*report.completed.items(), *report.failed.items()):
                self.open.pop(room).ended(outcome)

    def submit_prefill_recompute(self, kv_receiver: Receiver, payload: dict[str, Any]) -> None:
        if self._ranks.rank == 0:
            kv_receiver.recompute(payload)

    def deregister_buffer_to_engine(self) -> None:
        if self._lets_memory_go:
            self._stop()

    def register_buffer_to_engine(self) -> None:
        if self._lets_memory_go:
            self._stop()
            self._start()

    def teardown(self) -> None:
        self._stop()
        self.threads.shutdown(wait=False)


def _registry_address() -> str:
    """That of this prefill server's own registry, which is on its first host."""
    parallel, port = get_parallel(), get_disagg().disaggregation_bootstrap_port
    if parallel.dist_init_addr:
        host = NetworkAddress.parse(parallel.dist_init_addr).resolved().host
        if parallel.nnodes > 1:
            port = parallel.world_group.broadcast_object(port, src=0)
    else:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(get_serving().host, get_serving().host)
    return str(NetworkAddress(host, port).to_host_port_str())


def _log_failure(told: Future[None]) -> None:
    if error := told.exception():
        logger.warning("decode cannot be told a request's DP rank: %s", error)
