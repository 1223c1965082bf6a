"""Real servers whose clients leave, and whose peers die, freeze or restart."""

import contextlib
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import requests

from rig.servers import Router, Server, kvferry, until
from services import Fleet

DEADLINE = 10
SECRET = dict(KVFERRY_SECRET="0123456789abcdef")


class Servers(NamedTuple):
    """Each runs one request at a time. `strict` fails a failed load, and `lenient` computes it.

    `strict` maps prefill's cache, and `lenient` loads over TCP, as from another host.
    """

    fleet: Fleet
    prefill: Server
    strict: Server
    lenient: Server


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("failures")) as fleet:
        model = fleet.model("gqa")
        flags = f"--max-num-seqs 1 --max-model-len 8192 --kv-cache-memory-bytes {64 << 20}"
        connectors = dict(
            prefill=kvferry("kv_producer", kv_transfer_timeout=DEADLINE),
            strict=kvferry("kv_consumer", "fail", peer_timeout=600),
            lenient=kvferry("kv_consumer", "recompute", backends=["tcp"]),
        )
        servers = [
            fleet.start(Server, it, model, flags, connectors[it], **SECRET) for it in connectors
        ]
        yield Servers(fleet, *servers)


@pytest.fixture
def servers(started):
    """Each test leaves every server up, and empty."""
    for server in started[1:]:
        server.ready()
    yield started
    for server in started[1:]:
        server.ready().until_empty()


def fresh():
    return random.choices(range(512), k=50)


def first_logprob(reply):
    return pytest.approx(reply["choices"][0]["logprobs"]["token_logprobs"][0], abs=2e-3)


def ended(server, outcome):
    return server.metric("kvferry_transfers_total", outcome=outcome)


@contextlib.contextmanager
def one_more(server, outcome):
    before = ended(server, outcome)
    yield
    until(lambda: ended(server, outcome) > before, f"a transfer has ended as {outcome}")


def assert_right(servers, prompt, reply):
    expected = servers.prefill.complete(prompt, 1)["choices"][0]["logprobs"]["token_logprobs"][0]
    assert expected == first_logprob(reply)


def assert_loads(servers, decode):
    with one_more(decode, "completed"):
        prompt = fresh()
        assert_right(servers, prompt, decode.complete(prompt, 2, servers.prefill.prefill(prompt)))


@contextlib.contextmanager
def busy(decode):
    with decode.post(fresh(), 8000, stream=True):
        until(lambda: decode.metric("num_requests_running"), "decode is busy")
        yield


def until_queued(decode):
    until(lambda: decode.metric("num_requests_waiting"), "the request is queued")


def test_a_queued_request_keeps_its_cache_past_prefills_deadline(servers):
    _, prefill, decode, _ = servers
    with ThreadPoolExecutor(1) as thread, busy(decode):
        reply = thread.submit(decode.complete, prompt := fresh(), 2, prefill.prefill(prompt))
        until_queued(decode)
        # A later send that nobody holds shows when the deadline has passed.
        with one_more(prefill, "timed_out"):
            prefill.prefill(fresh())
        assert not reply.done()
        thread.shutdown(wait=False)
    assert_right(servers, prompt, reply.result())


def test_a_client_that_leaves_decodes_queue_frees_prefill(servers):
    _, prefill, decode, _ = servers
    with busy(decode), one_more(prefill, "declined"):
        params = prefill.prefill(prompt := fresh())
        with decode.post(prompt, 2, params, stream=True):
            until_queued(decode)


def test_a_request_that_decode_rejects_frees_prefill(servers):
    _, prefill, decode, _ = servers
    with one_more(prefill, "declined"):
        params = prefill.prefill(prompt := fresh())
        assert decode.post(prompt, 10**6, params).status_code == 400


def test_decode_serves_others_during_a_stalled_load_whose_client_then_leaves(servers):
    _, prefill, decode, _ = servers
    params = prefill.prefill(prompt := fresh())
    prefill.signal(signal.SIGSTOP)
    try:
        with decode.post(prompt, 2, params, stream=True):
            until(lambda: decode.metric("kv_cache_usage_perc"), "the load has blocks")
            lost = ended(decode, "peer_lost")
            decode.complete(fresh(), 2)
            assert ended(decode, "peer_lost") == lost
        decode.until_empty()
    finally:
        prefill.signal(signal.SIGCONT)
    assert_loads(servers, decode)


def test_clients_that_leave_the_router_at_any_moment_leak_no_block(servers):
    fleet, prefill, decode, _ = servers
    router = fleet.start(Router, "leaving", prefill, decode).ready()
    router.complete(fresh(), 2)
    began = time.monotonic()
    router.complete(fresh(), 2)
    whole = time.monotonic() - began
    for moment in range(1, 21):
        with contextlib.suppress(requests.Timeout):
            router.post(fresh(), 20, timeout=whole * moment / 16)
    prefill.until_empty()
    decode.until_empty()
    assert_right(servers, prompt := fresh(), router.complete(prompt, 2))
    router.kill()


def test_malformed_and_forged_params_follow_the_policy(servers):
    _, prefill, strict, lenient = servers
    params = prefill.prefill(prompt := fresh())
    wrong = [dict(ticket="nonsense"), dict(ticket=[]), dict(tokens="50"), dict(signature=None)]
    for case in [{"do_remote_prefill": True}, *(params | it for it in wrong)]:
        assert strict.post(prompt, 2, case).status_code == 500
        assert_right(servers, prompt, lenient.complete(prompt, 2, case))
    assert "was not signed with this server's secret" in strict.log.read_text()


def test_params_that_are_used_again_follow_the_policy(servers):
    _, prefill, strict, lenient = servers
    for first, second in ((strict, lenient), (lenient, strict)):
        with one_more(prefill, "completed"):
            first.complete(prompt := fresh(), 2, params := prefill.prefill(prompt))
        with one_more(second, "stale_ticket"):
            reply = second.post(prompt, 2, params)
        assert reply.status_code == (500 if second is strict else 200)


def test_a_decode_that_is_killed_and_a_retry_on_another(servers):
    _, prefill, strict, lenient = servers
    with busy(lenient):
        params = prefill.prefill(prompt := fresh())
        with lenient.post(prompt, 2, params, stream=True):
            until_queued(lenient)
            lenient.kill()
    assert_right(servers, prompt, strict.complete(prompt, 2, params))
    lenient.start()
    assert_loads(servers, lenient.ready())


def test_a_decode_that_freezes_with_a_request_queued_does_not_hold_prefill(servers):
    _, prefill, decode, _ = servers
    with busy(decode), decode.post(prompt := fresh(), 2, prefill.prefill(prompt), stream=True):
        until_queued(decode)
        decode.signal(signal.SIGSTOP)
        try:
            prefill.until_empty()
        finally:
            decode.signal(signal.SIGCONT)
    assert_loads(servers, decode)


def test_a_prefill_that_freezes(servers):
    _, prefill, _, decode = servers
    params = prefill.prefill(prompt := fresh())
    prefill.signal(signal.SIGSTOP)
    try:
        with one_more(decode, "peer_lost"):
            reply = decode.complete(prompt, 2, params)
    finally:
        prefill.signal(signal.SIGCONT)
    assert_right(servers, prompt, reply)
    assert_loads(servers, decode)


def test_a_prefill_that_is_killed_and_restarted_behind_the_router(servers):
    fleet, prefill, strict, lenient = servers
    router = fleet.start(Router, "router", prefill, strict).ready()
    params = prefill.prefill(prompt := fresh())
    prefill.kill()
    assert strict.post(prompt, 2, params).status_code == 500
    reply = lenient.complete(prompt, 2, params)
    prefill.start()
    prefill.ready()
    assert_right(servers, prompt, reply)
    with one_more(strict, "completed"):
        until(lambda: router.post(fresh(), 2).ok, "the router uses prefill again")


def test_other_weights_are_refused(servers):
    fleet, _, decode, _ = servers
    connector = kvferry("kv_producer")
    other = fleet.start(
        Server, "other", fleet.model("gqa", seed=1), "", connector, **SECRET
    ).ready()
    with one_more(decode, "incompatible"):
        params = other.prefill(prompt := fresh())
        assert decode.post(prompt, 2, params).status_code == 500
    other.kill()
