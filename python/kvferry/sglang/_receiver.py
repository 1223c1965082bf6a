"""Decode's half of a request: find its prefill, and ask as soon as it has pages."""

import contextlib
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from sglang.srt.disaggregation.base.conn import BaseKVReceiver, KVPoll
from sglang.srt.environ import envs
from sglang.srt.utils.network import NetworkAddress

from .._errors import Error, TimedOut
from .._outcomes import Received, Sent
from .._settings import invalid
from .._transceiver import ticket
from ._registry import Prefill, call
from ._transfer import Transfer

if TYPE_CHECKING:
    from ._manager import Manager

_QUERY_INTERVAL = 0.01


class Receiver(Transfer, BaseKVReceiver):
    side = "gen"

    def __init__(self, mgr: "Manager", bootstrap_addr: str, bootstrap_room: int) -> None:
        super().__init__(mgr, bootstrap_room)
        self._registry = bootstrap_addr
        self._prefill = mgr.directory.find(bootstrap_addr)
        self._dp_rank: int | None = None
        self._query: Future[int | None] | None = None
        self._next_query = 0.0
        self._deadline = time.monotonic() + mgr.timeout
        self._recompute: Future[Any] | None = None
        self._row = -1

    def init(self, prefill_dp_rank: int) -> None:
        """The rank is a placeholder: see `Manager.prefill_info_table`."""

    def find(self, tokens: int, dp_rank: int | None) -> None:
        """Takes the request's length, and prefill's DP rank if the router has named it."""
        self.tokens, self._dp_rank = tokens, dp_rank

    def poll(self) -> int:
        try:
            if not self._is_submitted and self.error is None:
                return int(KVPoll.WaitingForInput if self._is_found() else KVPoll.Bootstrapping)
            if self._recompute and self._recompute.done() and self.is_open:
                self._recompute.result()
        except Error as error:
            self._fail(error)
        return self._progress()

    def send_metadata(
        self,
        kv_indices: Any,
        aux_index: int,
        state_indices: Sequence[Any] | None = None,
        decode_prefix_len: int | None = None,
    ) -> None:
        if self.error:
            return
        manager, self._row = self.kv_mgr, aux_index
        cached: list[int | None] = [None] * ((decode_prefix_len or 0) // manager.kv_args.page_size)
        tables = manager.cache.tables(cached + kv_indices.tolist(), state_indices or ())
        try:
            # The last step of a finished request may still be writing these pages.
            manager.ferry.request_and_receive_async(
                self._ticket(), self.tokens, tables, stream=manager.forward_stream
            )
            self._submitted()
        except Error as error:
            self._fail(error)

    def recompute(self, request: dict[str, Any]) -> None:
        """Has prefill compute a retracted request again. No router is there to do so."""
        if self.error is None:
            host = NetworkAddress.parse(self._registry).host
            url = NetworkAddress(host, self._prefill.result().http_port).to_url() + "/generate"
            timeout = self.kv_mgr.timeout
            self._recompute = self.kv_mgr.threads.submit(call, "POST", url, timeout, json=request)

    def ended(self, outcome: Sent | Received | Error) -> None:
        if isinstance(outcome, Received) and self.error is None:
            try:
                self.kv_mgr.metadata.write(self._row, outcome.aux)
            except Error as error:
                outcome = error
        super().ended(outcome)

    def _is_found(self) -> bool:
        if self._prefill.done() and (self._ticket_if_known() or self._ask_for_dp_rank()):
            return True
        if time.monotonic() > self._deadline:
            raise TimedOut(f"{TimedOut.cause}: no DP rank of {self._registry} has the request")
        return False

    def _ask_for_dp_rank(self) -> bool:
        if self._query and self._query.done():
            self._dp_rank, self._query = self._query.result(), None
            self._next_query = time.monotonic() + _QUERY_INTERVAL
            return self._ticket_if_known() is not None
        if self._query is None and time.monotonic() >= self._next_query:
            self._query = self.kv_mgr.directory.find_dp_rank(self._registry, self.bootstrap_room)
        return False

    def _ticket_if_known(self) -> str | None:
        prefill, dp_rank = self._prefill.result(), self._dp_rank
        size = len(prefill.teams)
        if dp_rank is None:
            must_ask = envs.SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK.get()
            if size > 1 and (must_ask or not prefill.follows_rooms):
                return None
            dp_rank = self.bootstrap_room % size
        if not 0 <= dp_rank < size:
            raise invalid(f"prefill has {size} DP ranks, and none is number {dp_rank}")
        return ticket(*prefill.teams[dp_rank], self.bootstrap_room)

    def _ticket(self) -> str:
        found = self._ticket_if_known()
        assert found, "SGLang allocates only once every rank has found prefill"
        return found

    def _withdraw(self) -> None:
        ferry = self.kv_mgr.ferry

        def decline(prefill: Future[Prefill]) -> None:
            # If prefill cannot be told, its own timeout ends a request that has no pages yet.
            with contextlib.suppress(Error):
                if found := self._ticket_if_known():
                    ferry.decline(found)
                else:
                    # The request may yet come to any DP rank.
                    for team in prefill.result().teams:
                        ferry.decline(ticket(*team, self.bootstrap_room))

        self._prefill.add_done_callback(decline)
