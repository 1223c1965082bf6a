"""A prefill of TP2 x PP2 serves decodes of one rank, which retract, freeze and die."""

import contextlib

import pytest

from rig.pairs import Pair, failure, prompt, prompts
from rig.servers import Router, Server, until
from services import Fleet

CHUNK = 64
# Four layers, keys and values, eight heads of 256 floats.
TOKEN_BYTES = 4 * 2 * 8 * 256 * 4


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("pipelined")) as fleet:
        prefill = f"--tp-size 2 --pp-size 2 --page-size 16 --chunked-prefill-size {CHUNK}"
        decode = "--page-size 4 --disaggregation-decode-enable-radix-cache"
        # Prefill never gives a frozen decode up, so a scheduler that waited for one would hang.
        patient = dict(peer_timeout=3600, drain_timeout=3600)
        yield Pair(fleet, "wide", prefill, decode, settings=patient)


@pytest.fixture
def pair(servers):
    yield servers
    servers.until_idle()


def another_decode(pair, name, flags="", **settings):
    model = pair.fleet.model("wide")
    decode = pair.fleet.start(Server, name, model, "decode", f"--page-size 16 {flags}", settings)
    return pair.with_decode(decode.ready())


def received_bytes(server):
    return sum(it["metrics"]["receives"]["bytes"] for it in server.ranks())


def retractions(reply):
    return reply.result().json()["meta_info"]["num_retractions"]


def test_behind_sglang_s_router(pair):
    router = pair.fleet.start(Router, "router", pair.prefill, pair.decode).ready()
    replies = [router.post(it) for it in prompts()]
    outputs = [pair.check(*it) for it in zip(prompts(), replies, strict=True)]
    assert len({tuple(it) for it in outputs}) == len(replies)
    router.kill()


def test_what_decode_has_cached_does_not_move(pair):
    shared, moved = prompt(96, "shared"), [received_bytes(pair.decode)]
    for ending in ("first", "second"):
        pair.serves(shared + prompt(32, ending))
        moved.append(received_bytes(pair.decode))
    assert [moved[1] - moved[0], moved[2] - moved[1]] == [128 * TOKEN_BYTES, 32 * TOKEN_BYTES]
    pair.serves(shared)


def test_the_first_token_comes_with_its_alternatives(pair):
    tokens = prompt(40, "alternatives")
    replies = [pair.post(tokens, top_logprobs_num=3)[1]]
    replies.append(pair.single.post(tokens, top_logprobs_num=3))
    got, expected = (it.result().json()["meta_info"]["output_top_logprobs"][0] for it in replies)
    assert len(got) == 3 and [it[1] for it in got] == [it[1] for it in expected]


def test_a_request_that_a_pause_retracts_is_prefilled_again(pair):
    tokens, before = prompt(40, "paused"), received_bytes(pair.decode)
    with pair.decode.stopping_after(45) as stopped:
        _, received = pair.post(tokens, tokens=40)
        stopped()
        pair.decode.call("/pause_generation", mode="retract")
    pair.decode.until_idle()
    pair.decode.call("/flush_cache")
    pair.decode.call("/continue_generation")
    assert len(pair.check(tokens, received)) == 40
    assert retractions(received) == 1
    assert received_bytes(pair.decode) - before >= (40 + 45) * TOKEN_BYTES


def test_a_request_that_a_full_pool_retracts_resumes(pair):
    flags = "--max-total-tokens 192 --disaggregation-decode-retraction-backup cpu_tensor"
    small, both = another_decode(pair, "small", flags), [prompt(40, it) for it in "ab"]
    # Both have their prompts before either grows, and they do not fit when grown.
    with small.decode.stopping_after(0):
        with pair.prefill.stopping_after(0):
            sent, received = zip(*(small.post(it, tokens=70) for it in both), strict=True)
            small.decode.until_holding(2 * 48)
        assert all(it.result().ok for it in sent)
    for tokens, reply in zip(both, received, strict=True):
        assert len(small.check(tokens, reply)) == 70
    assert sum(map(retractions, received)) > 0
    small.until_idle()
    small.decode.kill()


def test_prefill_aborts_while_a_decode_is_frozen(pair):
    # A new one, since the kernel enlarges the buffers of a socket that has carried much.
    other, room = another_decode(pair, "frozen"), pair.prefill.room()
    before = other.decode.slots()
    with contextlib.ExitStack() as freezer:
        with pair.prefill.stopping_after(3 * CHUNK) as stopped:
            sent, received = other.post(prompt(896), room)
            stopped()
            until(lambda: other.decode.slots() != before, "the first bytes have landed")
            freezer.enter_context(other.decode.frozen())
            pair.prefill.call("/abort_request", rid=room["rid"])
        pair.serves(prompt(70, "beside a frozen decode"))
        pair.prefill.until_holding(896)
        assert not sent.done()
    assert "abort" in failure(sent)
    assert "cancelled" in failure(received)
    other.until_idle()
    other.decode.kill()


def test_decode_gives_a_frozen_prefill_up_and_finds_it_again(pair):
    hasty = another_decode(pair, "hasty", peer_timeout=5)
    with pair.prefill.stopping_after(CHUNK) as stopped:
        sent, received = hasty.post(prompt(200))
        stopped()
        with pair.prefill.frozen():
            assert "peer_lost" in failure(received)
            hasty.decode.until_idle()
    failure(sent)
    hasty.serves(prompt(40, "thawed"))
    hasty.until_idle()
    hasty.decode.kill()


def test_decode_is_killed_in_mid_prompt_and_restarts(pair):
    with pair.prefill.stopping_after(CHUNK) as stopped:
        sent, _ = pair.post(prompt(200))
        stopped()
        pair.decode.kill()
    assert "peer_lost" in failure(sent)
    pair.prefill.until_idle()
    pair.decode.start()
    pair.decode.ready()
    pair.serves(prompt(40, "restarted"))
