"""Adds the back end to SGLang's closed list, and gives it what SGLang's interface does not."""

import hashlib
from typing import Any

from sglang.srt.arg_groups.choices import add_disagg_transfer_backend_choices
from sglang.srt.disaggregation.base import KVPoll
from sglang.srt.disaggregation.common.conn import CommonKVBootstrapServer
from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST, KVClassType, TransferBackend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.utils.network import NetworkAddress

from . import _release
from ._manager import Manager
from ._receiver import Receiver
from ._release import Original
from ._sender import Sender

_NAME = "kvferry"
_CLASSES = {
    KVClassType.MANAGER: Manager,
    KVClassType.SENDER: Sender,
    KVClassType.RECEIVER: Receiver,
    KVClassType.BOOTSTRAP_SERVER: CommonKVBootstrapServer,
}


def install() -> None:
    """Servers that name another back end pass through every hook unchanged."""
    add_disagg_transfer_backend_choices([_NAME])
    member = object.__new__(TransferBackend)
    member._name_, member._value_ = _NAME.upper(), _NAME
    TransferBackend._value2member_map_[_NAME] = member

    prefill = "disaggregation.prefill.PrefillBootstrapQueue"
    decode = "disaggregation.decode.DecodePreallocQueue"
    pipeline = "managers.scheduler_pp_mixin.SchedulerPPMixin"
    sending = "disaggregation.prefill.SchedulerDisaggregationPrefillMixin"
    receiving = "disaggregation.decode.DecodeTransferQueue"
    for target, hook in {
        "disaggregation.utils.get_kv_class": _choose_class,
        f"{prefill}._init_kv_manager": _start_manager,
        f"{decode}._init_kv_manager": _start_manager,
        f"{prefill}.add": _add_to_prefill,
        f"{decode}.add": _add_to_decode,
        f"{pipeline}.get_rids": _mark_successes,
        f"{pipeline}.process_decode_transfer_queue": _end_alike_on_all_stages,
        "disaggregation.utils.poll_and_all_reduce_attn_cp_tp_group": _release.poll_stage,
        f"{receiving}._poll_with_metadata_gate": _release.poll_receives,
        "managers.scheduler.Scheduler.process_pending_chunked_abort": _release.abort_between_chunks,
        f"{sending}._retire_aborted_prefill_result": _release.abort_after_a_chunk,
        f"{sending}.send_kv_chunk": _release.send_settled_pages,
    }.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)


def _choose_class(original: Original, transfer_backend: Any, class_type: Any) -> Any:
    if transfer_backend.value == _NAME and class_type in _CLASSES:
        return _CLASSES[class_type]
    return original(transfer_backend, class_type)


def _start_manager(original: Original, queue: Any) -> Any:
    """A manager is given addresses, which say nothing of layers and heads."""
    manager = original(queue)
    if isinstance(manager, Manager):
        manager.attach(queue)
    return manager


def _is_ours(queue: Any, req: Any) -> bool:
    return isinstance(queue.kv_manager, Manager) and req.bootstrap_host != FAKE_BOOTSTRAP_HOST


def _add_to_prefill(original: Original, queue: Any, req: Any, *more: Any, **named: Any) -> None:
    """A sender is not told its request's length, and a request that is turned away gets none."""
    original(queue, req, *more, **named)
    if not _is_ours(queue, req):
        return
    if req.disagg_kv_sender is None:
        has_dp_rank = req.disagg_prefill_dp_rank is not None
        Sender(queue.kv_manager, "", req.bootstrap_room, has_dp_rank).abort()
    else:
        req.disagg_kv_sender.tokens = len(req.origin_input_ids)


def _add_to_decode(
    original: Original,
    queue: Any,
    req: Any,
    is_retracted: bool = False,
    is_rebootstrap: bool = False,
) -> None:
    """The same holds for a receiver."""
    if is_retracted or not _is_ours(queue, req):
        original(queue, req, is_retracted, is_rebootstrap)
        return
    if is_rebootstrap:
        req.bootstrap_room = _next_room(req.bootstrap_room)
    original(queue, req, is_retracted, is_rebootstrap)
    if queue.queue and queue.queue[-1].req is req:
        receiver = queue.queue[-1].kv_receiver
        receiver.find(queue._rebootstrap_prefill_len(req), req.disagg_prefill_dp_rank)
    elif req.bootstrap_host is not None:
        address = NetworkAddress(req.bootstrap_host, req.bootstrap_port).to_host_port_str()
        receiver = Receiver(queue.kv_manager, address, req.bootstrap_room)
        receiver.find(0, req.disagg_prefill_dp_rank)
        receiver.abort()


def _next_room(room: int) -> int:
    """A room serves one send. Every rank derives this one, and prefill is told it."""
    return int.from_bytes(hashlib.sha256(str(room).encode()).digest()[:8], "big") >> 1 or 1


# Decode's pipeline stages agree on which receives have ended, by intersecting lists of ids, but
# not on how. A request that ran on some stages alone would hang them. So each stage also lists
# `(id,)` for a success, which survives only if all do.


def _mark_successes(
    original: Original, scheduler: Any, req_queue: Any, is_send: bool, *states: Any
) -> Any:
    if is_send or not _is_decode_of_ours(scheduler) or KVPoll.Success not in states[0]:
        return original(scheduler, req_queue, is_send, *states)
    ended, completed = original(scheduler, req_queue, is_send, *states, [KVPoll.Success])
    return ended + [(rid,) for rid in completed]


def _end_alike_on_all_stages(original: Original, scheduler: Any, release_rids: Any) -> Any:
    if not release_rids or not _is_decode_of_ours(scheduler):
        return original(scheduler, release_rids)
    transfers, agreed = scheduler.disagg_decode_transfer_queue, set(release_rids)
    ended = [it for it in transfers.queue if it.req.rid in agreed]
    for it in ended:
        if (it.req.rid,) not in agreed and isinstance(it.kv_receiver, Receiver):
            it.kv_receiver.follow()
    completed = original(scheduler, release_rids)
    # The next stage gets this list. SGLang would leave out the failures, which it too must free.
    waiting = {it.req.rid for it in transfers.queue}
    return [it.req.rid for it in ended if it.req.rid not in waiting] + [(it,) for it in completed]


def _is_decode_of_ours(scheduler: Any) -> bool:
    return isinstance(scheduler.disagg_decode_prealloc_queue.kv_manager, Manager)
