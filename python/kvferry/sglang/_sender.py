"""Prefill's half of a request: a stream, to which each chunk adds its pages."""

import contextlib
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sglang.srt.disaggregation.base.conn import BaseKVSender, KVPoll, KVTransferMetric
from sglang.srt.environ import envs

from .._errors import Declined, DuplicateId, Error, TimedOut
from .._handles import Streaming
from ._pages import CHUNKED_LAYERS
from ._transfer import Transfer

if TYPE_CHECKING:
    from ._manager import Manager


class Sender(Transfer, BaseKVSender):
    """It offers the whole prompt, and decode leaves out what it has cached."""

    side = "ctx"

    def __init__(
        self,
        mgr: "Manager",
        bootstrap_addr: str,
        bootstrap_room: int,
        req_has_disagg_prefill_dp_rank: bool = False,
    ) -> None:
        super().__init__(mgr, bootstrap_room)
        self._deadline = time.monotonic() + envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get()
        self._stream: Streaming | None = None
        self._pages: list[int] = []
        self._row = -1
        # SGLang sets this if the last forward pass may still be writing the next pages.
        self._early_send_wait_event: object = None
        if self.error is None and not mgr.enter(bootstrap_room):
            self._refuse(DuplicateId(f"{DuplicateId.cause}: another request has had this room"))
        if self.error is None and not req_has_disagg_prefill_dp_rank:
            try:
                mgr.announce(bootstrap_room)
            except Error as error:
                self._fail(error)

    @property
    def may_touch_pages(self) -> bool:
        return self.is_open and bool(self._pages)

    def poll(self) -> int:
        if not self._is_submitted and self.error is None:
            try:
                if self._is_asked_for():
                    return int(KVPoll.WaitingForInput)
                return int(KVPoll.Bootstrapping)
            except Error as error:
                self._fail(error)
        return self._progress()

    def poll_pp_consensus(self) -> int:
        """The first stage admits for all. Decode asks them all at once, and asks can wait."""
        return self.poll()

    def init(self, num_kv_indices: int, aux_index: int) -> None:
        self._row = aux_index
        if self.error is None:
            try:
                manager, tables = self.kv_mgr, self.kv_mgr.cache.tables([])
                self._stream = manager.ferry.respond_and_stream(
                    self.bootstrap_room, self.tokens, tables, ask_timeout=manager.ask_timeout
                )
                self._submitted()
            except Error as error:
                self._fail(error)

    def should_send_kv_chunk(self, num_pages: int, last_chunk: bool) -> bool:
        return num_pages > 0 or last_chunk

    def send(
        self,
        kv_indices: Any,
        state_indices: Sequence[Any] | None = None,
        num_kv_tokens: int | None = None,
    ) -> None:
        """Only the last chunk has `state_indices`, and only it may end inside a page."""
        manager, stream = self.kv_mgr, self._stream
        is_early, self._early_send_wait_event = self._early_send_wait_event is not None, None
        if stream is None or self.error:
            return
        self._pages += kv_indices.tolist()
        # With overlap, SGLang sends a chunk once it is computed, and the next is under way by then.
        after = manager.forward_stream if is_early or not manager.overlaps else None
        try:
            stream.add_blocks(manager.cache.tables(self._pages, state_indices))
            if state_indices is None:
                tokens = len(self._pages) * manager.kv_args.page_size
                stream.mark_ready(layers=CHUNKED_LAYERS, tokens=tokens, stream=after)
            else:
                aux = manager.metadata.read(self._row) if manager.gives_metadata else None
                stream.finish(aux, stream=after)
        except Error as error:
            self._fail(error)

    def get_transfer_metric(self) -> KVTransferMetric:
        shipments = self.outcome.shipments if self.outcome else ()
        return KVTransferMetric(transfer_total_bytes=sum(it.bytes for it in shipments))

    def _is_asked_for(self) -> bool:
        interest = self.kv_mgr.ferry.prepare_context_requests([self.bootstrap_room])
        if interest.withdrawn:
            raise Declined(f"{Declined.cause}: decode has given the request up")
        if not interest.asked and time.monotonic() > self._deadline:
            variable = "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT"
            raise TimedOut(f"{TimedOut.cause}: decode did not ask within {variable}")
        return bool(interest.asked)

    def _withdraw(self) -> None:
        # It is refused if another request has the room, or has had it.
        with contextlib.suppress(Error):
            self.kv_mgr.ferry.reject(self.bootstrap_room)
