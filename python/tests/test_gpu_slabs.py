"""Ctx's pool is memory from cuMemMap, in a process of its own."""

import multiprocessing
import os
import time

import pytest
import torch

import kvferry
from rig import LONG, eventually

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

BLOCKS, BLOCK_TOKENS, TOKEN_BYTES = 2048, 16, 1 << 16
SHAPE, POOL_BYTES = (BLOCKS, BLOCK_TOKENS, TOKEN_BYTES), BLOCKS * BLOCK_TOKENS * TOKEN_BYTES
TOKENS, TABLE = BLOCKS * BLOCK_TOKENS, list(range(BLOCKS))


def start(pages, **config):
    tensor = kvferry.Tensor(pages, "block token element", layers=0, roles="latent")
    return kvferry.Transceiver(kvferry.Pool([tensor]), kvferry.Config(**config))


def content(seed):
    seeded = torch.Generator("cuda").manual_seed(seed)
    return torch.randint(256, SHAPE, generator=seeded, dtype=torch.uint8, device="cuda")


def replace_memory(pages):
    """Maps new memory at the same addresses, as an engine does when it wakes from sleep."""
    from cuda.bindings import driver

    def call(function, *arguments):
        status, *values = function(*arguments)
        assert status == driver.CUresult.CUDA_SUCCESS, function
        return values

    at = pages.data_ptr()
    while at < pages.data_ptr() + pages.nbytes:
        base, size = call(driver.cuMemGetAddressRange, at)
        [old] = call(driver.cuMemRetainAllocationHandle, at)
        [kind] = call(driver.cuMemGetAllocationPropertiesFromHandle, old)
        access = driver.CUmemAccessDesc()
        access.location = kind.location
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        call(driver.cuMemUnmap, base, size)
        call(driver.cuMemMap, base, size, 0, *call(driver.cuMemCreate, size, kind, 0), 0)
        call(driver.cuMemSetAccess, base, size, [access], 1)
        at = int(base) + size


def prefill(pipe, peer_timeout):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    pages = torch.zeros(SHAPE, dtype=torch.uint8, device="cuda")
    ctx = start(pages, peer_timeout=peer_timeout)
    while True:
        id, remap = pipe.recv()
        if remap:
            replace_memory(pages)
        pages.copy_(content(id))
        torch.cuda.synchronize()
        sending = ctx.respond_and_send_async(id, TOKENS, TABLE)
        pipe.send(sending.ticket)
        sending.wait_timeout(LONG)
        ctx.check_context_transfer_status()


class Ctx:
    def __init__(self, peer_timeout):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=prefill, args=(theirs, peer_timeout), daemon=True)
        self.process.start()
        theirs.close()

    def offer(self, id, remap=False):
        self.pipe.send((id, remap))
        return self.pipe.recv()


@pytest.fixture
def ctx(request):
    """By default its heartbeats are too far apart to come during a test."""
    ctx = Ctx(getattr(request, "param", 100 * LONG))
    yield ctx
    ctx.process.kill()
    ctx.process.join()


@pytest.fixture
def pages():
    return torch.zeros(SHAPE, dtype=torch.uint8, device="cuda")


def check_receive(gen, pages, ctx, id):
    received = gen.request_and_receive_sync(ctx.offer(id), TOKENS, TABLE)
    assert received.shipments[0].backend == "cuda"
    assert torch.equal(pages, content(id))


def test_a_copy_outlives_its_exporter_whose_memory_then_comes_free(ctx, pages):
    # One multiprocessor makes the copy last.
    with start(pages, gpu_share=0.001) as gen:
        check_receive(gen, pages, ctx, 1)
        ticket = ctx.offer(2)
        free = torch.cuda.mem_get_info()[0]
        receiving = gen.request_and_receive_async(ticket, TOKENS, TABLE)
        time.sleep(0.005)
        ctx.process.kill()
        with pytest.raises(kvferry.PeerLost) as raised:
            receiving.wait()
        assert not raised.value.quarantined
        ctx.process.join()
        # Ctx held its pool, and as much again for the content.
        eventually(lambda: torch.cuda.mem_get_info()[0] >= free + 2 * POOL_BYTES)
        assert torch.equal(pages[0], content(2)[0])


def test_memory_that_ctx_has_replaced_is_never_taken_for_its_pool(ctx, pages):
    pytest.importorskip("cuda.bindings")
    with start(pages) as gen:
        check_receive(gen, pages, ctx, 1)
        with pytest.raises(kvferry.PeerLost, match="other GPU memory"):
            gen.request_and_receive_sync(ctx.offer(2, remap=True), TOKENS, TABLE)
        check_receive(gen, pages, ctx, 3)


@pytest.mark.parametrize("ctx", [2], indirect=True)
def test_a_link_to_replaced_memory_closes_with_no_request(ctx, pages):
    pytest.importorskip("cuda.bindings")
    with start(pages) as gen:
        check_receive(gen, pages, ctx, 1)
        ticket = ctx.offer(2, remap=True)
        eventually(lambda: not gen.status()["links"])
        gen.request_and_receive_sync(ticket, TOKENS, TABLE)
        assert torch.equal(pages, content(2))
