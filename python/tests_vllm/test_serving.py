"""Real servers behind vllm-router give the tokens of a single server."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import pytest

from rig.servers import Router, Server, kvferry, until
from services import Fleet

WINDOW = 32
ONE_LINE = dict(
    kv_connector="KvferryConnector", kv_connector_module_path="kvferry.vllm", kv_role="kv_producer"
)


class Deployment(NamedTuple):
    single: Server
    prefill: Server
    decode: Server
    router: Router


def side(flags="", connector=None, layout="LBHNC"):
    return dict(flags=flags, connector=connector, VLLM_KV_CACHE_LAYOUT=layout)


def deploy(fleet, kind, prefill, decode):
    model = fleet.model(kind)
    prefill["connector"] = prefill["connector"] or kvferry("kv_producer", kv_transfer_timeout=3600)
    decode["connector"] = decode["connector"] or kvferry("kv_consumer", kv_transfer_timeout=3600)
    sides = dict(single={}, prefill=prefill, decode=decode)
    servers = [fleet.start(Server, name, model, **terms) for name, terms in sides.items()]
    single, prefill, decode = (it.ready() for it in servers)
    return Deployment(
        single, prefill, decode, fleet.start(Router, "router", prefill, decode).ready()
    )


def prompt_of(length, seed=None):
    return random.Random(seed or length).choices(range(512), k=length)


def tokens(reply):
    return reply["choices"][0]["token_ids"]


def assert_same(choice, expected):
    assert choice["token_ids"] == expected["token_ids"]
    ours, theirs = (it["logprobs"]["token_logprobs"] for it in (choice, expected))
    assert ours == pytest.approx(theirs, abs=2e-3)


def assert_served_from_prefills_cache(deployment, prompts):
    single, prefill, decode, router = deployment

    def by_source():
        sources = ("local_compute", "local_cache_hit", "external_kv_transfer")
        return [decode.metric("prompt_tokens_by_source_total", source=it) for it in sources]

    before = by_source()
    with ThreadPoolExecutor(6) as threads:
        replies = list(threads.map(router.complete, prompts))
        for reply, expected in zip(replies, threads.map(single.complete, prompts), strict=True):
            assert_same(reply["choices"][0], expected["choices"][0])
    until(lambda: sum(by_source()) - sum(before) == sum(map(len, prompts)), "decode has counted")
    assert by_source()[0] - before[0] == len(prompts), "decode runs one token of each prompt"
    prefill.until_empty()
    decode.until_empty()


def assert_another_cache_changes_the_output(deployment):
    """The two prompts end alike, so only the loaded cache can make decode continue the other."""
    single, prefill, decode, _ = deployment
    ours, theirs = ([*prompt_of(70, it), 1] for it in (1001, 1002))
    params = prefill.prefill(ours) | {"ticket": prefill.prefill(theirs)["ticket"]}
    reply = decode.complete(ours, params=params)
    assert tokens(reply) != tokens(single.complete(ours))
    assert_same(reply["choices"][0], single.complete(theirs)["choices"][0])


@pytest.fixture
def fleet(tmp_path):
    with Fleet(tmp_path) as fleet:
        yield fleet


class TestTp2Pp2ToTp4:
    @pytest.fixture(scope="class")
    @staticmethod
    def deployment(tmp_path_factory):
        with Fleet(tmp_path_factory.mktemp("gqa")) as fleet:
            prefill = side("-tp 2 -pp 2 --max-num-batched-tokens 48", layout="BLNHC")
            yield deploy(fleet, "gqa", prefill, side("-tp 4 --block-size 32 --async-scheduling"))

    def test_tokens_and_stats(self, deployment):
        _, prefill, decode, _ = deployment
        prompts = [prompt_of(it) for it in (2, 16, 17, 32, 33, 100, 300)]
        assert_served_from_prefills_cache(deployment, prompts)

        # Layers, heads, a key and a value, and four bytes each.
        size = sum(len(it) - 1 for it in prompts) * 4 * 4 * 64 * 4
        for server, name in ((prefill, "send"), (decode, "receive")):
            assert server.metric("kvferry_bytes_total", side=name, backend="shm") == size
            assert server.metric("kvferry_transfers_total", outcome="completed") == 4 * len(prompts)
            assert server.metric("kvferry_transfer_seconds_count", side=name) == 4 * len(prompts)
            until(lambda: f"{name}s completed=" in server.log.read_text(), "it is logged")  # noqa: B023

    def test_prefix_hits(self, deployment):
        shared = prompt_of(128)
        assert_served_from_prefills_cache(deployment, [[*shared, 1, 2, 3]])
        before = deployment.decode.metric("kvferry_bytes_total")
        assert_served_from_prefills_cache(deployment, [[*shared, 4], shared + prompt_of(11)])
        assert deployment.decode.metric("kvferry_bytes_total") - before == 10 * 4096

    def test_several_samples(self, deployment):
        single, prefill, decode, router = deployment
        before = prefill.metric("kvferry_transfers_total", outcome="completed")
        # Sampling that is greedy in effect, since vLLM refuses n > 1 at a temperature of 0.
        reply = router.complete(prompt_of(90), n=3, temperature=1, top_k=1)
        expected = tokens(single.complete(prompt_of(90)))
        assert [it["token_ids"] for it in reply["choices"]] == [expected] * 3
        sends = partial(prefill.metric, "kvferry_transfers_total", outcome="completed")
        until(lambda: sends() == before + 4, "the one send has ended on each rank")
        decode.until_empty()

    def test_another_prompts_cache_changes_the_output(self, deployment):
        assert_another_cache_changes_the_output(deployment)


def test_windows_at_and_around_block_edges(fleet):
    deployment = deploy(fleet, "window", side("--async-scheduling"), side("-tp 4", layout="BLHNC"))
    lengths = [edge + it for edge in (WINDOW, WINDOW + 16, WINDOW + 48) for it in (-1, 0, 1, 2)]
    assert_served_from_prefills_cache(deployment, [prompt_of(it) for it in (2, *lengths, 200)])
    assert_another_cache_changes_the_output(deployment)


class TestMlaWithTheSameOneLineOnBothSides:
    @pytest.fixture(scope="class")
    @staticmethod
    def deployment(tmp_path_factory):
        with Fleet(tmp_path_factory.mktemp("mla")) as fleet:
            cramped = side("-pp 2 --max-model-len 128 --num-gpu-blocks-override 10", ONE_LINE)
            yield deploy(fleet, "mla", side("-tp 2", ONE_LINE), cramped)

    def test_tokens(self, deployment):
        for length in (2, 16, 17, 100):
            assert_served_from_prefills_cache(deployment, [prompt_of(length)])

    def test_preemption_on_decode(self, deployment):
        single, prefill, decode, _ = deployment
        # Any two fit when they are loaded, and no two when they end.
        prompts = [prompt_of(40, seed) for seed in (1, 2, 3)]
        params = [prefill.prefill(it) for it in prompts]
        with ThreadPoolExecutor(3) as threads:
            replies = list(threads.map(decode.complete, prompts, [80] * 3, params))
            expected = list(threads.map(single.complete, prompts, [80] * 3))
        assert list(map(tokens, replies)) == list(map(tokens, expected))
        assert decode.metric("num_preemptions_total")
        prefill.until_empty()
        decode.until_empty()

    def test_another_prompts_cache_changes_the_output(self, deployment):
        assert_another_cache_changes_the_output(deployment)


def test_a_mamba_hybrid(fleet):
    deployment = deploy(fleet, "mamba", side(), side("-tp 2"))
    assert_served_from_prefills_cache(deployment, [prompt_of(it) for it in (3, 16, 17, 33, 100)])
    assert_served_from_prefills_cache(deployment, [prompt_of(100) + prompt_of(20)])
    assert_another_cache_changes_the_output(deployment)


def test_data_parallelism_with_whole_blocks_under_multiconnector(fleet):
    idle = dict(kv_connector="Idle", kv_connector_module_path="rig.idle", kv_role="kv_both")
    multi = dict(
        kv_connector="MultiConnector",
        kv_role="kv_consumer",
        kv_connector_extra_config=dict(connectors=[idle, ONE_LINE]),
    )
    deployment = deploy(fleet, "gqa", side("-dp 2", ONE_LINE), side("-dp 2", multi))
    single, prefill, decode, _ = deployment
    assert_served_from_prefills_cache(deployment, [prompt_of(it) for it in range(20, 28)])
    before = decode.metric("kvferry_transfers_total", outcome="completed")
    for seed, (sender, receiver) in enumerate(((0, 0), (0, 1), (1, 0), (1, 1)), 2000):
        prompt = prompt_of(40, seed)
        reply = decode.complete(prompt, params=prefill.prefill(prompt, rank=sender), rank=receiver)
        assert_same(reply["choices"][0], single.complete(prompt)["choices"][0])
    assert decode.metric("kvferry_transfers_total", outcome="completed") == before + 4
