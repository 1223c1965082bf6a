"""Real prefill and decode servers give the tokens of a single one."""

import pytest

from rig.pairs import Pair, prompt
from rig.servers import Router, until
from services import Fleet

LENGTHS = (1, 16, 33, 150)


def prompts():
    return [prompt(length, length) for length in LENGTHS]


def received_bytes(server):
    return sum(it["metrics"]["receives"]["bytes"] for it in server.ranks())


@pytest.fixture(scope="class")
def pair(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("serving")) as fleet:
        prefill = "--tp-size 2 --pp-size 2 --page-size 16 --chunked-prefill-size 32"
        decode = "--page-size 4 --disaggregation-decode-enable-radix-cache"
        yield Pair(fleet, "gqa", prefill, decode)


class TestPipelinedPrefill:
    def test_behind_sglang_s_router(self, pair):
        router = pair.fleet.start(Router, "router", pair.prefill, pair.decode).ready()
        replies = [router.post(it) for it in prompts()]
        outputs = [pair.check(*it) for it in zip(prompts(), replies, strict=True)]
        assert len({tuple(it) for it in outputs}) == len(LENGTHS)
        router.kill()
        pair.until_idle()

    def test_what_decode_has_cached_does_not_move(self, pair):
        shared, moved = prompt(96, "shared"), [received_bytes(pair.decode)]
        for ending in ("first", "second"):
            pair.serves(shared + prompt(32, ending))
            moved.append(received_bytes(pair.decode))
        # Four layers, keys and values, four heads of 32 floats.
        token = 4 * 2 * 4 * 32 * 4
        assert [moved[1] - moved[0], moved[2] - moved[1]] == [128 * token, 32 * token]
        pair.serves(shared)
        pair.until_idle()

    def test_the_first_token_comes_with_its_alternatives(self, pair):
        tokens = prompt(40, "alternatives")
        replies = [pair.post(tokens, top_logprobs_num=3)[1]]
        replies.append(pair.single.post(tokens, top_logprobs_num=3))
        got, expected = (
            it.result().json()["meta_info"]["output_top_logprobs"][0] for it in replies
        )
        assert len(got) == 3 and [it[1] for it in got] == [it[1] for it in expected]


@pytest.mark.parametrize(
    ("kind", "prefill", "decode", "both"),
    [
        ("window", "--tp-size 2", "", "--page-size 16"),
        ("mla", "", "--tp-size 2", "--page-size 16"),
        ("mamba", "--tp-size 2", "", "--disable-radix-cache"),
    ],
    ids=["window", "mla", "mamba"],
)
def test_each_kind_of_cache(fleet, kind, prefill, decode, both):
    pair = Pair(fleet, kind, f"{prefill} --chunked-prefill-size 64", decode, both)
    pair.serves(*prompts())
    pair.until_idle()


@pytest.mark.parametrize("balance", ["follow_bootstrap_room", "round_robin"])
def test_attention_dp(fleet, balance):
    ranks = "--tp-size 2 --dp-size 2 --enable-dp-attention"
    pair = Pair(fleet, "gqa", f"{ranks} --load-balance-method {balance}", ranks)
    for room, tokens in zip((2, 4, 5, 7), prompts(), strict=True):
        pair.check(tokens, pair.post(tokens, pair.prefill.room() | dict(bootstrap_room=room))[1])
    until(
        lambda: [it["metrics"]["sends"]["completed"] for it in pair.prefill.ranks()] == [2, 2],
        "each DP rank has sent two",
    )
    pair.until_idle()
