"""Each failure ends its request on both servers, long before its deadline, and leaks no page."""

import re

import pytest

from rig.pairs import Pair, failure, prompt
from rig.servers import Server, free_port
from services import Fleet

CHUNK = 32


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("failures")) as fleet:
        prefill = f"--chunked-prefill-size {CHUNK} --max-total-tokens 768"
        decode = "--tp-size 2 --pp-size 2 --max-total-tokens 896"
        yield Pair(fleet, "gqa", prefill, decode, "--page-size 16")


@pytest.fixture
def pair(servers):
    yield servers
    servers.until_idle()
    tokens, room = prompt(50, "afterwards"), servers.prefill.room()
    servers.prefill.post(tokens, 2, **room)
    servers.check(tokens, servers.decode.post(tokens, 2, **room))


def test_chunks_land_before_the_prompt_is_computed(pair):
    tokens, before = prompt(100, "chunks"), pair.decode.slots()
    # The overlap scheduler sends a chunk once it has launched the next.
    with pair.prefill.stopping_after(3 * CHUNK):
        _, received = pair.post(tokens)
        pair.decode.until_written(before, 2 * CHUNK)
        assert not received.done()
    pair.check(tokens, received)


def test_a_page_that_the_prefix_cache_may_yet_free_moves_later(pair):
    room, tokens, before = pair.prefill.room(), prompt(100, "lag"), pair.decode.slots()
    with pair.prefill.suffering("lag", room), pair.prefill.stopping_after(3 * CHUNK) as stopped:
        _, received = pair.post(tokens, room)
        stopped()
        pair.decode.until_written(before, 2 * CHUNK - 16)
    pair.check(tokens, received)


def test_prefill_aborts_in_mid_prompt_while_a_copy_is_stuck(pair):
    room = pair.prefill.room()
    with pair.prefill.suffering("stall", room):
        with pair.prefill.stopping_after(2 * CHUNK) as stopped:
            sent, received = pair.post(prompt(700), room)
            stopped()
            pair.prefill.call("/abort_request", rid=room["rid"])
        assert "cancelled" in failure(received)
        pair.serves(prompt(20, "beside a stuck send"))
        [rank] = pair.prefill.ranks()
        assert 3 * CHUNK <= rank["taken"] < 700 and not sent.done()
    assert "abort" in failure(sent)


def test_decode_aborts_while_a_copy_is_stuck_on_one_rank(pair):
    room = pair.prefill.room()
    with pair.decode.suffering("stall", room, rank=3):
        sent, received = pair.post(prompt(64), room)
        pair.decode.until_holding(64)
        pair.decode.call("/abort_request", rid=room["rid"])
        pair.serves(prompt(20, "beside a stuck receive"))
        pair.decode.until_holding(64)
        assert not received.done()
    assert "abort" in failure(received)
    failure(sent)


def test_decode_aborts_in_mid_prompt(pair):
    room = pair.prefill.room()
    with pair.prefill.stopping_after(2 * CHUNK) as stopped:
        sent, received = pair.post(prompt(100), room)
        stopped()
        pair.decode.call("/abort_request", rid=room["rid"])
        assert "abort" in failure(received)
        pair.decode.until_idle()
    assert "cancelled" in failure(sent)


@pytest.mark.parametrize("first", ["prefill", "decode"])
def test_one_side_aborts_before_the_other_has_the_request(pair, first):
    early, late = (pair.prefill, pair.decode)[:: 1 if first == "prefill" else -1]
    room, tokens = pair.prefill.room(), prompt(40)
    aborted = early.post(tokens, **room)
    early.until_queued()
    early.call("/abort_request", rid=room["rid"])
    assert "abort" in failure(aborted).lower()
    early.until_idle()
    failure(late.post(tokens, **room))


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_a_request_that_one_side_turns_away_ends_on_the_other(pair, side):
    full, other = (pair.prefill, pair.decode)[:: 1 if side == "prefill" else -1]
    room = pair.prefill.room()
    waiting = other.post(prompt(40), **room)
    other.until_queued()
    assert "900 tokens" in failure(full.post(prompt(900), **room))
    # An ask that comes after the refusal finds that its send has ended.
    assert re.search("declined|stale_ticket", failure(waiting))


@pytest.mark.parametrize(
    ("rank", "reason"), [(1, "checksum_mismatch"), (2, "transfer failed")], ids=["rank", "stage"]
)
def test_a_receive_that_fails_on_one_rank_fails_on_all(pair, rank, reason):
    room = pair.prefill.room()
    with pair.decode.suffering("corrupt", room, rank):
        assert reason in failure(pair.post(prompt(40), room)[1])


def test_a_room_serves_one_request(pair):
    room, tokens = pair.prefill.room(), prompt(40, "once")
    pair.check(tokens, pair.post(tokens, room)[1])
    sent, received = pair.post(prompt(40), room | dict(rid="again"))
    assert "duplicate_id" in failure(sent)
    assert "stale_ticket" in failure(received)


def test_prompts_of_two_lengths_are_refused(pair):
    room = pair.prefill.room()
    sent, received = pair.prefill.post(prompt(40), **room), pair.decode.post(prompt(39), **room)
    assert "ctx has 40, gen has 39" in failure(sent)
    # A rank that asks after the refusal finds that its send has ended.
    assert re.search("ctx has 40, gen has 39|stale_ticket", failure(received))


def test_a_room_out_of_range_is_refused(pair):
    for room in (0, -5, 1 << 64):
        for reply in pair.post(prompt(40), pair.prefill.room() | dict(bootstrap_room=room)):
            assert "bootstrap_room" in failure(reply)


def test_a_prefill_that_is_not_there(pair):
    room = pair.prefill.room() | dict(bootstrap_port=free_port())
    assert "unreachable" in failure(pair.decode.post(prompt(40), **room))


def test_other_weights_are_refused(pair):
    other = pair.fleet.start(Server, "other", pair.fleet.model("gqa", 1), "prefill").ready()
    room, tokens = other.room(), prompt(40)
    sent, received = other.post(tokens, **room), pair.decode.post(tokens, **room)
    assert "incompatible" in failure(received)
    failure(sent)
    other.until_idle()
    other.kill()


def test_decode_is_lost_between_its_ask_and_the_send(pair):
    model, settings = pair.fleet.model("gqa"), dict(peer_timeout=5)
    hasty = pair.fleet.start(Server, "hasty", model, "prefill", settings=settings).ready()
    room, tokens = hasty.room(), prompt(40)
    with hasty.suffering("late", room) as asked:
        sent, received = hasty.post(tokens, **room), pair.decode.post(tokens, **room)
        asked()
        with pair.decode.frozen():
            assert "timed_out" in failure(sent)
            hasty.until_idle()
    failure(received)
    hasty.kill()


def test_decode_aborts_while_prefill_is_frozen(pair):
    room, before = pair.prefill.room(), pair.decode.slots()
    with pair.prefill.stopping_after(2 * CHUNK):
        sent, received = pair.post(prompt(100), room)
        pair.decode.until_written(before, CHUNK)
        with pair.prefill.frozen():
            pair.decode.call("/abort_request", rid=room["rid"])
            assert "abort" in failure(received)
            pair.decode.until_idle()
    assert "cancelled" in failure(sent)


def test_prefill_is_killed_in_mid_prompt_and_restarts(pair):
    with pair.prefill.stopping_after(2 * CHUNK) as stopped:
        _, received = pair.post(prompt(100))
        stopped()
        pair.prefill.kill()
    assert "peer_lost" in failure(received)
    pair.decode.until_idle()
    pair.prefill.start()
    pair.prefill.ready()
