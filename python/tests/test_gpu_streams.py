"""A transfer follows the work on the current CUDA stream, which a slow kernel holds back."""

import pytest
import torch

import kvferry

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

# About a second.
SLOW_CYCLES = 2_000_000_000
OLD, NEW, CLEARED = 1, 2, 3


@pytest.fixture(params=["cuda", "tcp"])
def link(request):
    source = torch.full((1, 16, 256), OLD, dtype=torch.uint8, device="cuda")
    target = torch.zeros_like(source)
    config = kvferry.Config(backends=[request.param])
    tensors = [
        kvferry.Tensor(pages, "block token element", layers=0, roles="latent")
        for pages in (source, target)
    ]
    ctx, gen = (kvferry.Transceiver(kvferry.Pool([tensor]), config) for tensor in tensors)
    with ctx, gen:
        # Loading a kernel waits for the device, which would order the transfer by accident.
        gen.request_and_receive_sync(ctx.respond_and_send_async(0, 16, [0]).ticket, 16, [0])
        fill_slowly(target, 0, cycles=1)
        torch.cuda.synchronize()
        yield source, target, ctx, gen


def fill_slowly(pages, value, cycles=SLOW_CYCLES):
    torch.cuda._sleep(cycles)
    pages.fill_(value)


def settled(pages):
    torch.cuda.synchronize()
    return set(pages.cpu().flatten().tolist())


@pytest.mark.parametrize("streamed", [False, True])
def test_a_send_follows_the_kernel_that_fills_its_blocks(link, streamed):
    source, target, ctx, gen = link
    receiving = gen.request_and_receive_async(ctx.ticket(1), 16, [0])
    with torch.cuda.stream(busy := torch.cuda.Stream()):
        fill_slowly(source, NEW)
        if streamed:
            streaming = ctx.respond_and_stream(1, 16, [0])
            streaming.mark_ready()
        else:
            ctx.respond_and_send_async(1, 16, [0])
    if streamed:
        streaming.finish()
    assert not busy.query()
    receiving.wait()
    assert settled(target) == {NEW}


@pytest.mark.parametrize("default_stream", [False, True])
def test_a_receive_follows_the_kernel_that_clears_its_blocks(link, default_stream):
    _, target, ctx, gen = link
    ticket = ctx.respond_and_send_async(1, 16, [0]).ticket
    busy = torch.cuda.default_stream() if default_stream else torch.cuda.Stream()
    with torch.cuda.stream(busy):
        fill_slowly(target, CLEARED)
        receiving = gen.request_and_receive_async(ticket, 16, [0])
    assert not busy.query()
    receiving.wait()
    assert settled(target) == {OLD}


def test_control_a_send_told_to_follow_an_idle_stream_overtakes_the_kernel(link):
    source, target, ctx, gen = link
    with torch.cuda.stream(torch.cuda.Stream()):
        fill_slowly(source, NEW)
        sending = ctx.respond_and_send_async(1, 16, [0], stream=torch.cuda.default_stream())
    gen.request_and_receive_sync(sending.ticket, 16, [0])
    assert settled(target) == {OLD}
