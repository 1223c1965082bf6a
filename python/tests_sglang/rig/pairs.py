"""A prefill and a decode server, and the single server whose answers they must give."""

import copy
import random

import pytest

from .servers import Server


def prompt(length, seed=None):
    """A new one each time, unless `seed` is given."""
    return random.Random(seed).choices(range(3, 512), k=length)


def prompts():
    """One token, whole pages, a page and a bit, and several chunks."""
    return [prompt(length, length) for length in (1, 16, 33, 150)]


def answer(reply):
    reply = reply.result()
    assert reply.ok, reply.text
    scores = reply.json()["meta_info"]["output_token_logprobs"]
    return reply.json()["output_ids"], [it[0] for it in scores]


def failure(reply):
    """The text of a reply that has no tokens from decode."""
    reply = reply.result()
    assert not reply.ok or reply.json()["meta_info"]["finish_reason"]["type"] == "abort", reply.text
    return reply.text


class Pair:
    def __init__(self, fleet, kind, prefill="", decode="", both="", settings=None):
        """`settings` are kvferry's, on prefill."""
        self.fleet, model = fleet, fleet.model(kind)
        self.single = fleet.start(Server, f"{kind}-single", model, flags=both)
        self.prefill = fleet.start(
            Server, f"{kind}-prefill", model, "prefill", f"{both} {prefill}", settings
        )
        self.decode = fleet.start(Server, f"{kind}-decode", model, "decode", f"{both} {decode}")
        for server in (self.single, self.prefill, self.decode):
            server.ready()

    def with_decode(self, decode):
        other = copy.copy(self)
        other.decode = decode
        return other

    def post(self, tokens, /, room=None, **more):
        """Does what a router does, and returns the futures of prefill's reply and decode's."""
        room = room or self.prefill.room()
        return [it.post(tokens, **room, **more) for it in (self.prefill, self.decode)]

    def check(self, tokens, reply):
        """Decode computes no token of a prompt, so its answer comes from the cache that it got."""
        output, scores = answer(reply)
        expected, expected_scores = answer(self.single.post(tokens, len(output)))
        assert output == expected
        assert scores == pytest.approx(expected_scores, abs=2e-3)
        return output

    def serves(self, *prompts):
        """Sends them all at once."""
        replies = [self.post(it) for it in prompts]
        for tokens, (sent, received) in zip(prompts, replies, strict=True):
            assert len(self.check(tokens, received)) == 8
            assert sent.result().ok

    def until_idle(self):
        self.prefill.until_idle()
        self.decode.until_idle()
