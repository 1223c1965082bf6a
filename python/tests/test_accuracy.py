"""A model prefills in one set of processes and decodes in another, to exactly the same tokens.

The models themselves are not sharded. Ctx rank 0 computes the whole cache, and each ctx rank pages
its shard of it. Gen rank 0 decodes from the shards that the gen ranks have received. Between the
two sides, the cache and the first token travel only through kvferry. Ctx ranks agree over gloo,
and gen ranks over the built-in all-gather.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

import ranks

RANKS = 4
SHAPES = {
    "sync": {"grouped": False, "ctx": (1, 1), "gen": (1, 1)},
    "groups": {"grouped": True, "ctx": (1, 1), "gen": (1, 1)},
    "tp2pp2_to_tp4": {"grouped": False, "ctx": (2, 2), "gen": (4, 1)},
}
PRETRAINED = [("smollm2", "sync"), ("smollm2+window", "groups"), ("distilgpt2", "tp2pp2_to_tp4")]
RANDOM = [("llama", "sync"), ("llama+window", "groups"), ("llama", "tp2pp2_to_tp4")]
RANDOM += [("mla", shape) for shape in SHAPES]


def on_each(processes, call):
    """Runs `call(rank)`'s function and arguments on every process at once."""
    futures = [process.submit(*call(rank)) for rank, process in enumerate(processes)]
    return [future.result(timeout=600) for future in futures]


class Cluster:
    """Long-lived ctx and gen processes, which start up side by side."""

    def __init__(self, device, folder, **environment):
        # A fork server saves importing PyTorch in each, but would fix the allocator's settings.
        context = multiprocessing.get_context("forkserver" if device == "cpu" else "spawn")
        multiprocessing.set_forkserver_preload(["torch"])
        self.device, processes = device, [ProcessPoolExecutor(1, context) for _ in range(2 * RANKS)]
        self.ctx, self.gen = processes[:RANKS], processes[RANKS:]
        with mock.patch.dict(os.environ, environment):
            self.starting = [
                process.submit(ranks.start, device, index % RANKS == 0)
                for index, process in enumerate(processes)
            ]
        for rank, process in enumerate(self.ctx):
            self.starting.append(process.submit(ranks.join_gloo, folder / "store", rank, RANKS))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.ctx + self.gen:
            process.shutdown(wait=False, cancel_futures=True)

    def check(self, model, shape, folder):
        """Checks one model and its control, and returns the back ends that were used."""
        for future in self.starting:
            future.result(timeout=600)
        job = ranks.Job(model, self.device, folder, **SHAPES[shape])
        ctx, gen = self.ctx[: job.ctx[0] * job.ctx[1]], self.gen[: job.gen[0] * job.gen[1]]
        *form, expected = ctx[0].submit(ranks.prefill, job).result()
        assert len(set(expected)) >= 32
        address = gen[0].submit(ranks.listen).result()
        on_each(ctx, lambda rank: (ranks.start_ctx, job, rank))
        on_each(gen, lambda rank: (ranks.start_gen, job, rank, *form, address))

        def serve(id, corrupt):
            ticket = on_each(ctx, lambda rank: (ranks.send, job, rank, id, corrupt))[-1]
            sent = [process.submit(ranks.sent) for process in ctx]
            got = on_each(gen, lambda rank: (ranks.receive, job, rank, ticket, shape == "sync"))
            assert all(list(report.result().completed) == [id] for report in sent)
            backends.update(shipment.backend for it in got for shipment in it.shipments)
            return gen[0].submit(ranks.decode, job, *form, *got[0].aux.first_tokens).result()

        backends = set()
        try:
            assert serve(1, corrupt=False) == expected
            assert serve(2, corrupt=True) != expected
        finally:
            on_each(gen + ctx, lambda _: (ranks.stop,))
        return backends


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    with Cluster("cpu", tmp_path_factory.mktemp("cpu")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def on_gpu(tmp_path_factory):
    def cluster(expandable):
        setting = f"expandable_segments:{expandable}"
        folder = tmp_path_factory.mktemp("gpu")
        return Cluster("cuda", folder, PYTORCH_ALLOC_CONF=setting, PYTORCH_CUDA_ALLOC_CONF=setting)

    with cluster(False) as off, cluster(True) as on:
        yield {False: off, True: on}


@pytest.mark.parametrize(("model", "shape"), PRETRAINED + RANDOM)
def test_on_the_host(on_cpu, model, shape, tmp_path):
    assert on_cpu.check(model, shape, tmp_path) == {"tcp"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize(("model", "shape"), RANDOM)
@pytest.mark.parametrize("expandable", [False, True], ids=["plain", "expandable"])
def test_on_a_gpu(on_gpu, expandable, model, shape, tmp_path):
    backends = on_gpu[expandable].check(model, shape, tmp_path)
    assert backends == {"cuda"}
