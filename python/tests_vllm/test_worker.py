"""The worker's half between two processes, on the host and on a GPU. It needs no vLLM."""

import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch

import kvferry
from kvferry.vllm._orders import Orders, Receive, Send
from kvferry.vllm._pages import Attention, Axes, Cache, LayerGroup, Section, State
from kvferry.vllm._worker import Worker

BLOCKS, HEADS, WIDTH, TOKENS, WINDOW, STATE = 24, 4, 64, 150, 40, 1024
ATTENTION, WINDOWED, RECURRENT = range(3)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Side(NamedTuple):
    """A hybrid model with two layers in each of three groups, which overlay one allocation."""

    device: str
    backend: str
    axes: Axes
    layout: str
    tp: int
    block_size: int
    kernel_size: int
    dtype: torch.dtype = torch.bfloat16

    @property
    def has_state(self):
        """vLLM puts state only in pages that lie in one piece."""
        return self.layout[1] != "H"

    def tables(self, first):
        count = -(-TOKENS // self.block_size)
        ids = list(range(BLOCKS - 1, 0, -1))[first:]
        skipped = (TOKENS - WINDOW + 1) // self.block_size
        window = [None] * skipped + ids[count : 2 * count - skipped]
        return [ids[:count], window, [1]][: 2 + self.has_state]


class Rank:
    def __init__(self, side, rank, team):
        self.side, self.rank = side, rank
        ratio = side.block_size // side.kernel_size
        sizes = dict(L=2, B=BLOCKS * ratio, H=HEADS // side.tp, N=side.kernel_size, C=WIDTH)
        self.memory = torch.zeros([sizes[it] for it in side.layout], device=side.device)
        self.pages = self.memory.permute([side.layout.index(it) for it in "LBHNC"])
        # The test itself sees every page as float32.
        stored, tensors, groups = self.pages.view(side.dtype), {}, []
        heads = side.tp if side.axes == Axes.NONE else HEADS
        for group, window in ((ATTENTION, None), (WINDOWED, WINDOW)):
            layers = [Attention(f"{group}.{it}", "", side.axes, heads) for it in range(2)]
            tensors |= {it.name: pages for it, pages in zip(layers, stored, strict=True)}
            groups.append(LayerGroup(layers, side.block_size, window))
        if side.has_state:
            sections = [Section(torch.float32, STATE // side.tp), Section(torch.float32, 8, True)]
            layers = [State(f"{RECURRENT}.{it}", "", sections) for it in range(2)]
            shape, strides = (BLOCKS, STATE // side.tp + 8), (self.pages.stride(1) * ratio, 1)
            self.states = [it.as_strided(shape, strides) for it in self.pages]
            for layer, state in zip(layers, self.states, strict=True):
                tensors[layer.name] = state.view(torch.int8)[:, None, None]
            groups.append(LayerGroup(layers, side.block_size))
        cache = Cache(groups, BLOCKS, rank, side.tp)
        config = kvferry.Config(backends=[side.backend], independent_ranks=True)
        self.worker = Worker(
            cache, lambda: kvferry.Transceiver(cache.pool(tensors, cache.layers), config, team=team)
        )

    def parts(self, tables):
        """Each tensor, the index of the request's part of it, and the values that belong there."""
        side, device = self.side, self.side.device
        for group, first in ((ATTENTION, 0), (WINDOWED, TOKENS - WINDOW + 1)):
            tokens = torch.arange(first, TOKENS)
            block = torch.tensor([it or 0 for it in tables[group]])[tokens // side.block_size]
            slot = (block * side.block_size + tokens % side.block_size).to(device)
            whole = torch.randn(2, len(tokens), HEADS, WIDTH, generator=torch.manual_seed(group))
            for pages, values in zip(self.pages, whole.chunk(side.tp, 2)[self.rank], strict=True):
                at = (slot // side.kernel_size, slice(None), slot % side.kernel_size)
                yield pages, at, values.to(device)
        if side.has_state:
            whole = torch.randn(2, STATE + 8, generator=torch.manual_seed(RECURRENT))
            for state, values in zip(self.states, whole, strict=True):
                shard = values[:STATE].chunk(side.tp)[self.rank]
                yield state, tables[RECURRENT][0], torch.cat([shard, values[STATE:]]).to(device)

    def lag(self):
        """Keeps the stream busy, so that a transfer which did not follow it would go wrong."""
        if self.side.device == "cuda":
            torch.cuda._sleep(200_000_000)

    def outcome(self):
        deadline = time.monotonic() + 120
        while not (ended := self.worker.take_ended()):
            assert time.monotonic() < deadline
            time.sleep(0.001)
        return ended[0].outcome


def start(side):
    rendezvous = kvferry.Rendezvous()
    address = rendezvous.address

    def join(rank):
        team = (
            kvferry.TcpAllGather.join(address, rank, side.tp)
            if rank
            else rendezvous.accept(side.tp)
        )
        return Rank(side, rank, team)

    with ThreadPoolExecutor(side.tp) as threads:
        return list(threads.map(join, range(side.tp)))


_prefill = []


def offer(side):
    _prefill[:], tables = start(side), side.tables(0)
    for rank in _prefill:
        parts = list(rank.parts(tables))
        rank.lag()
        for tensor, at, values in parts:
            tensor[at] = values
        rank.worker.carry_out(Orders(sends=[Send("request", 1, TOKENS, tables, 1, None)]))
    ferry = _prefill[0].worker.transceiver
    return kvferry.ticket(ferry.address, ferry.instance, 1)


def finish():
    outcomes = [it.outcome() for it in _prefill]
    for rank in _prefill:
        rank.worker.stop()
    return all(isinstance(it, kvferry.Sent) for it in outcomes)


@pytest.fixture(scope="module")
def prefill():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield process


@pytest.mark.parametrize(
    "device, backend",
    [
        ("cpu", "tcp"),
        pytest.param("cuda", "cuda", marks=needs_gpu, id="gpu-cuda"),
        pytest.param("cuda", "tcp", marks=needs_gpu, id="gpu-tcp"),
    ],
)
@pytest.mark.parametrize(
    "axes, sender, receiver",
    [
        (Axes.HEADS_AND_TOKENS, ("LBHNC", 2, 16, 16), ("LBNHC", 4, 32, 32)),
        (Axes.HEADS_AND_TOKENS, ("LBNHC", 1, 64, 16), ("BLHNC", 2, 16, 16)),
        (Axes.HEADS_AND_TOKENS, ("BLHNC", 4, 32, 32), ("BLNHC", 1, 16, 16)),
        (Axes.HEADS_AND_TOKENS, ("BLNHC", 2, 16, 16), ("LBHNC", 2, 96, 32)),
        (Axes.HEADS_AND_TOKENS, ("LHBNC", 1, 16, 16), ("BHLNC", 2, 32, 32)),
        (Axes.HEADS_AND_TOKENS, ("BHLNC", 2, 32, 32), ("LHBNC", 1, 16, 16)),
        (Axes.HEADS, ("LBHNC", 1, 64, 16), ("BLHNC", 2, 16, 16)),
        (Axes.NONE, ("LBNHC", 2, 16, 16, torch.uint8), ("BLNHC", 2, 32, 16, torch.uint8)),
    ],
    ids=lambda it: it.name if isinstance(it, Axes) else "-".join(map(str, it)),
)
def test_a_hybrid_cache_arrives_in_stream_order(prefill, device, backend, axes, sender, receiver):
    side = Side(device, backend, axes, *receiver)
    ranks, tables = start(side), side.tables(1)
    ticket = prefill.submit(offer, Side(device, backend, axes, *sender)).result()
    for rank in ranks:
        # As vLLM zeroes a request's new blocks, in the step that starts their load.
        rank.lag()
        rank.memory.zero_()
        rank.worker.carry_out(Orders(receives=[Receive("request", 5, ticket, TOKENS, tables)]))
    for rank in ranks:
        assert {it.backend for it in rank.outcome().shipments} == {backend}
        for tensor, at, values in rank.parts(tables):
            assert torch.equal(tensor[at], values)
            tensor[at] = 0
        assert not rank.memory.any(), "it wrote outside the request"
    for rank in ranks:
        rank.worker.stop()
    assert prefill.submit(finish).result()


def test_the_package_imports_without_vllm_or_pytorch():
    program = "import sys, kvferry.vllm; assert not {'vllm', 'torch'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True)
