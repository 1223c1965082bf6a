"""Real prefill and decode servers give the tokens of a single one."""

import re

import pytest

from rig.pairs import Pair, failure, prompt, prompts
from rig.servers import until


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
    room = pair.prefill.room()
    with pair.prefill.stopping_after(128) as stopped:
        sent, received = pair.post(prompt(900), room)
        stopped()
        pair.prefill.call("/abort_request", rid=room["rid"])
    assert "abort" in failure(sent)
    assert "cancelled" in failure(received)
    pair.serves(*prompts())
    pair.until_idle()


@pytest.mark.parametrize("balance", ["follow_bootstrap_room", "round_robin"])
def test_attention_dp(fleet, balance):
    ranks = "--tp-size 2 --dp-size 2 --enable-dp-attention --max-total-tokens 768"
    pair = Pair(fleet, "gqa", f"{ranks} --load-balance-method {balance}", ranks)
    for room, tokens in zip((2, 4, 5, 7), prompts(), strict=True):
        pair.check(tokens, pair.post(tokens, pair.prefill.room() | dict(bootstrap_room=room))[1])
    until(
        lambda: [it["metrics"]["sends"]["completed"] for it in pair.prefill.ranks()] == [2, 2],
        "each DP rank has sent two",
    )
    # A request that one side turns away ends on the other, whichever DP rank has it there.
    for full, other in ((pair.prefill, pair.decode), (pair.decode, pair.prefill)):
        room = pair.prefill.room()
        assert "900 tokens" in failure(full.post(prompt(900), **room))
        assert re.search("declined|stale_ticket", failure(other.post(prompt(40), **room)))
    pair.until_idle()
