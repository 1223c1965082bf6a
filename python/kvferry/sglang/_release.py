"""Hooks by which SGLang frees no page that a copy can touch, though no scheduler waits for one.

A failed request stays in its queue of transfers until its copies have stopped on every rank. SGLang
itself then frees it, in the same step on all ranks and pipeline stages.
"""

from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt.disaggregation.base import KVPoll
from sglang.srt.disaggregation.utils import prepare_abort
from sglang.srt.managers.schedule_batch import FINISH_ABORT
from sglang.srt.runtime_context import get_parallel

from .._ranks import Coordinator, EngineRanks
from ._sender import Sender
from ._transfer import Transfer

Original = Callable[..., Any]


def poll_stage(original: Original, pollers: Sequence[Any], *groups: Any, **named: Any) -> list[int]:
    """Prefill's polls, and those on which either side's pipeline stages agree."""
    states, parallel = original(pollers, *groups, **named), get_parallel()
    return _delay_failures(pollers, states, parallel.attn_tp_group, parallel.attn_cp_group)


def poll_receives(original: Original, transfers: Any) -> list[int]:
    receivers = [it.kv_receiver for it in transfers.queue]
    return _delay_failures(receivers, original(transfers), get_parallel().attn_tp_group)


def _delay_failures(pollers: Sequence[Any], states: list[int], *axes: Coordinator) -> list[int]:
    """SGLang's merged state is `Failed` as soon as one rank's is, while the others still copy."""
    failed = {
        at: it
        for at, it in enumerate(pollers)
        if states[at] == KVPoll.Failed and isinstance(it, Transfer)
    }
    if not failed:
        return states
    ranks = EngineRanks(*axes).gather(
        {at: (it.may_touch_pages, it.error and str(it.error)) for at, it in failed.items()}
    )
    for at, transfer in failed.items():
        touches, reasons = zip(*(rank[at] for rank in ranks), strict=True)
        transfer.follow(next(filter(None, reasons), None))
        if any(touches):
            states[at] = KVPoll.Transferring
    return states


# Prefill has two ways to abort a request whose earlier chunks may be moving. Both free its pages
# with no poll.


def abort_between_chunks(original: Original, scheduler: Any) -> None:
    req = scheduler._pending_chunked_abort_req
    if req is None or req is not scheduler.chunked_req or not _may_be_sending(req):
        original(scheduler)
        return
    scheduler.chunked_req = scheduler._pending_chunked_abort_req = None
    _abort_in_flight(scheduler, req)


def abort_after_a_chunk(original: Original, scheduler: Any, req: Any) -> bool:
    """Returns whether the request is to be answered now."""
    if not _may_be_sending(req):
        return bool(original(scheduler, req))
    # With overlap, the result of a chunk can follow an abort between chunks.
    if req not in scheduler.disagg_prefill_inflight_queue:
        _abort_in_flight(scheduler, req)
    return False


def _may_be_sending(req: Any) -> bool:
    """All ranks must answer alike, so the state of this rank's send plays no part."""
    is_ours = isinstance(req.disagg_kv_sender, Sender)
    return is_ours and not req.pending_bootstrap and bool(req.kv.holds_kv)


def _abort_in_flight(scheduler: Any, req: Any) -> None:
    reason = req.finished_reason or req.discard_output_reason or req.to_finish or FINISH_ABORT()
    prepare_abort(req, reason.message, reason.status_code)
    req.to_finish = None
    # A failed transfer's pages would enter the prefix cache, and these may not all be computed.
    req.skip_radix_cache_insert = True
    req.disagg_kv_sender.abort()
    scheduler.clear_pending_chunk_send(req)
    scheduler.disagg_prefill_inflight_queue.append(req)


def send_settled_pages(
    original: Original,
    scheduler: Any,
    req: Any,
    last_chunk: bool = False,
    end_idx: int | None = None,
) -> None:
    """Leaves for a later chunk the pages that the prefix cache has not taken yet.

    It lags with a drafter or with Mamba state. When it catches up, it frees those of the request's
    pages whose tokens it has had from another request.
    """
    is_cached = scheduler.tree_cache.supports_prefix_sharing() and not req.skip_radix_cache_insert
    if is_cached and not last_chunk and isinstance(req.disagg_kv_sender, Sender):
        end_idx = min(req.extend_end if end_idx is None else end_idx, req.kv.cache_protected_len)
    original(scheduler, req, last_chunk, end_idx)
