"""The scheduler's half: turns what happens to requests into orders for the workers."""

import itertools
import logging
import re
import secrets
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.utils import tensor_data

from .. import ticket
from .._errors import InvalidInput
from .._settings import invalid
from ._options import Options
from ._orders import Orders, Receive, Send
from ._params import Offer, digest_of
from ._tables import BlockTables

logger = logging.getLogger("kvferry")

# vLLM runs a request with n > 1 as n requests, whose ids differ in this prefix.
_SAMPLE_NUMBER = re.compile(r"^\d+_")
_MAX_RECEIVERS = 1024
_SUCCESSES = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


class Endpoint(NamedTuple):
    """Where an engine's workers are found."""

    address: str
    instance: int


@dataclass
class _Load:
    """A cache that a request wants. It has a ticket, or else the reason why it must fail."""

    id: int
    tokens: int
    ticket: str | None = None
    refusal: str = ""
    cached_tokens: int = 0
    has_started: bool = False


class _Prompt(NamedTuple):
    """A cache that is to be sent. The samples of one request share it."""

    parent: str
    tokens: int
    digest: str


@dataclass
class _Samples:
    arrived: int = 0
    finished: int = 0


class Scheduler:
    def __init__(self, options: Options, tables: BlockTables) -> None:
        if options.next_turn_timeout and not tables.keeps_every_token:
            raise invalid("next_turn_timeout needs a model without windows or recurrent state")
        self._options, self._tables = options, tables
        self._endpoint: Endpoint | None = None
        self._orders = Orders()
        self._receive_ids = itertools.count()
        self._loads: dict[str, _Load] = {}
        # The tickets of loads that will never start, by receive id.
        self._unused: dict[int, str] = {}
        self._prompts: dict[str, _Prompt] = {}
        self._samples: dict[_Prompt, _Samples] = {}

    def workers_started(self, endpoint: Endpoint) -> None:
        """They have started or woken. Either way they hold nothing yet."""
        if endpoint != self._endpoint:
            self._endpoint = endpoint
            waiting = (it for it in self._loads.values() if not it.has_started)
            self._orders.holds = {it.id: it.ticket for it in waiting if it.ticket is not None}

    def take_orders(self) -> Orders:
        if self._unused:
            # A decline counts as a receiver, so it could end a send that another request wants
            # before that request's slowest rank has reached it.
            wanted = {it.ticket for it in self._loads.values()}
            for id in [id for id, it in self._unused.items() if it not in wanted]:
                self._orders.declines[id] = self._unused.pop(id)
        orders, self._orders = self._orders, Orders()
        return orders

    def arrived(self, request: Request) -> None:
        params = request.kv_transfer_params
        if not isinstance(params, dict):
            # vLLM's scheduler is about to use it as a dictionary.
            request.kv_transfer_params = None
            return
        if params.get("do_remote_prefill") or params.get("ticket") is not None:
            self._expect_load(request, params)
        if params.get("do_remote_decode"):
            self._expect_send(request)

    def can_complete_any_hit(self) -> bool:
        """Whether vLLM may take a prefix hit for attention alone, and load the state after it.

        A hit that reached a load's last token would leave nothing to load, and so no state. vLLM
        would then compute the whole prompt.
        """
        unit = self._tables.hit_unit
        waiting = (it for it in self._loads.values() if not it.has_started)
        return self._tables.has_state and all(it.tokens % unit for it in waiting)

    def loadable_tokens(self, request: Request, cached_tokens: int) -> int:
        load = self._loads.get(request.request_id)
        if load is None or load.has_started:
            return 0
        load.cached_tokens = cached_tokens
        return max(0, load.tokens - cached_tokens)

    def allocated(
        self, request: Request, blocks: KVCacheBlocks, loaded_tokens: int, manager: KVCacheManager
    ) -> None:
        name = request.request_id
        load = self._loads.get(name)
        if load is None:
            return
        if load.has_started or not loaded_tokens:
            # The request goes on without the cache: the load has failed, or is not needed.
            self._decline(self._loads.pop(name))
            return
        load.has_started = True
        if load.ticket is None:
            self._orders.refusals[name] = load.refusal
            return
        tokens = load.cached_tokens + loaded_tokens
        tables = self._tables.to_receive(blocks, tokens)
        self._tables.keep_uncached(manager, name, tokens)
        self._orders.receives.append(Receive(name, load.id, load.ticket, tokens, tables))

    def reported(self, output: KVConnectorOutput) -> None:
        for name in output.finished_recving or ():
            if name not in output.failed_recving:
                self._loads.pop(name, None)

    def finished(self, request: Request, block_ids: tuple[list[int], ...]) -> dict[str, Any] | None:
        """Returns the parameters for the router, if the request's blocks are now being sent."""
        load = self._loads.pop(request.request_id, None)
        # After a failed load the send stays, so that the router can try another server.
        if load and not (load.has_started and request.status == RequestStatus.FINISHED_ERROR):
            self._decline(load)
        if prompt := self._prompts.pop(request.request_id, None):
            return self._send_prompt(request, block_ids, prompt)
        if self._options.next_turn_timeout and request.status in _SUCCESSES:
            return self._send_conversation(request, block_ids)
        return None

    def _expect_load(self, request: Request, params: dict[str, Any]) -> None:
        most = request.num_prompt_tokens - max(1, self._tables.left_to_decode)
        load = _Load(next(self._receive_ids), most)
        try:
            offer = Offer.from_params(params, self._options.config.secret)
            if offer.tokens > request.num_tokens or offer.digest != _digest(request, offer.tokens):
                self._unused[load.id] = offer.ticket
                raise invalid("kv_transfer_params is for another prompt or LoRA adapter")
        except InvalidInput as error:
            if not params.get("do_remote_prefill"):
                # The cache of an earlier turn is only a saving.
                return
            # Only a load that fails brings vLLM's failure policy to bear.
            load.refusal = str(error)
        else:
            load.tokens, load.ticket = min(offer.tokens, most), offer.ticket
            self._orders.holds[load.id] = offer.ticket
        self._loads[request.request_id] = load

    def _decline(self, load: _Load) -> None:
        if load.ticket is not None:
            # A load that has started cannot wait, since its decline is what frees its blocks.
            declines = self._orders.declines if load.has_started else self._unused
            declines[load.id] = load.ticket

    def _expect_send(self, request: Request) -> None:
        tokens = request.num_prompt_tokens - self._tables.left_to_decode
        cuts_media = any(
            it.mm_position.offset + it.mm_position.length > tokens for it in request.mm_features
        )
        # Decode loads nothing for a request that skips the prefix cache, as for prompt logprobs.
        if tokens < 1 or cuts_media or request.skip_reading_prefix_cache:
            return
        if self._tables.left_to_decode:
            _truncate(request, tokens)
            if load := self._loads.get(request.request_id):
                load.tokens = min(load.tokens, tokens - 1)
        parent = _SAMPLE_NUMBER.sub("", request.request_id)
        prompt = _Prompt(parent, tokens, _digest(request, tokens))
        self._prompts[request.request_id] = prompt
        self._samples.setdefault(prompt, _Samples()).arrived += 1

    def _send_prompt(
        self, request: Request, block_ids: tuple[list[int], ...], prompt: _Prompt
    ) -> dict[str, Any] | None:
        # The reply carries the parameters of the last sample to finish, so only that one sends.
        samples = self._samples[prompt]
        samples.finished += 1
        if samples.finished < samples.arrived:
            return None
        del self._samples[prompt]
        if request.status not in _SUCCESSES:
            return None
        extra = request.num_computed_tokens - prompt.tokens
        if extra < 0 or (extra > 0 and not self._tables.keeps_every_token):
            name = request.request_id
            logger.warning("request %r did not stop at its prompt, so decode must compute it", name)
            return None
        receivers = min(samples.arrived, _MAX_RECEIVERS)
        params = self._send(request, block_ids, prompt.tokens, prompt.digest, receivers)
        return {"do_remote_prefill": True, "do_remote_decode": False} | params

    def _send_conversation(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> dict[str, Any] | None:
        settled = request.num_computed_tokens - request.num_in_flight_tokens
        tokens = min(settled, request.num_tokens - 1)
        if tokens < 1 or not (request.kv_transfer_params or {}).get("do_remote_prefill"):
            return None
        timeout = self._options.next_turn_timeout
        params = self._send(request, block_ids, tokens, _digest(request, tokens), 1, timeout)
        return {"do_remote_prefill": False, "do_remote_decode": True} | params

    def _send(
        self,
        request: Request,
        block_ids: tuple[list[int], ...],
        tokens: int,
        digest: str,
        receivers: int,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        assert self._endpoint, "vLLM gives the workers' address before the first request"
        id, tables = secrets.randbits(64), self._tables.to_send(block_ids, tokens)
        self._orders.sends.append(Send(request.request_id, id, tokens, tables, receivers, timeout))
        offer = Offer(ticket(*self._endpoint, id), tokens, digest)
        return offer.to_params(self._options.config.secret)


def _digest(request: Request, tokens: int) -> str:
    adapter = request.lora_request.lora_name if request.lora_request else ""
    embeddings = (
        b"" if request.prompt_embeds is None else tensor_data(request.prompt_embeds[:tokens])
    )
    return digest_of(request.all_token_ids[:tokens], embeddings, adapter)


def _truncate(request: Request, tokens: int) -> None:
    """Makes prefill compute exactly the first `tokens` tokens."""
    for name in ("prompt_token_ids", "prompt_embeds", "prompt_is_token_ids"):
        # Copies, since the samples of one request may share these.
        if (whole := getattr(request, name)) is not None:
            setattr(request, name, whole[:tokens])
    del request._all_token_ids[tokens:]
    request.num_prompt_tokens, request.max_tokens = tokens, 1
