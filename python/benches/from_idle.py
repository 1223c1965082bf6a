"""A request as an engine meets it: from Python, between two processes, after a pause.

The cache is llama-3-8b's, in PyTorch tensors on one GPU. The ceiling is a contiguous copy of as
many bytes, timed after the same pause. First contact is the first request's time.
"""

import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

import kvferry

LAYERS, BLOCKS, BLOCK_TOKENS, HEADS, HEAD_DIM = 32, 1024, 16, 8, 128
PAUSE, RUNS = 0.02, 15


@dataclass(frozen=True)
class Case:
    name: str
    lengths: tuple[int, ...]
    config: dict[str, Any] = field(default_factory=dict)
    ctx_allocator: str = ""


CASES = [
    Case("Defaults", (128, 2048, 8192)),
    Case("Threads that never sleep", (128, 8192), {"spin": 0.5}),
    Case("Checksums", (8192,), {"checksums": True}),
    Case("Ctx in expandable segments", (8192,), ctx_allocator="expandable_segments:True"),
    Case("`tcp` alone", (2048,), {"backends": ["tcp"]}),
]


def start(case: Case) -> tuple[Any, kvferry.Transceiver]:
    shape = (LAYERS, 2, BLOCKS, BLOCK_TOKENS, HEADS, HEAD_DIM)
    pages = torch.zeros(shape, dtype=torch.int16, device="cuda")
    axes = "layer role block token head element"
    pool = kvferry.Pool([kvferry.Tensor(pages, axes, layers=range(LAYERS), total_heads=HEADS)])
    return pages, kvferry.Transceiver(pool, kvferry.Config(**case.config))


def cache(request: int, tokens: int) -> Any:
    """The same values in both processes, and others for each request."""
    shape = (LAYERS, 2, tokens // BLOCK_TOKENS, BLOCK_TOKENS, HEADS, HEAD_DIM)
    seeded = torch.Generator("cuda").manual_seed(request)
    return torch.randint(-(2**15), 2**15, shape, generator=seeded, dtype=torch.int16, device="cuda")


def scattered(tokens: int) -> list[int]:
    return random.sample(range(BLOCKS), tokens // BLOCK_TOKENS)


def requests(case: Case) -> list[tuple[int, int]]:
    """Ids and lengths. Each length's first run is not counted."""
    return list(enumerate(tokens for tokens in case.lengths for _ in range(RUNS + 1)))


def prefill(case: Case, router: Connection) -> None:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = case.ctx_allocator
    pages, ctx = start(case)
    with ctx:
        for request, tokens in requests(case):
            router.recv()
            blocks = scattered(tokens)
            pages[:, :, blocks] = cache(request, tokens)
            torch.cuda.synchronize()
            sending = ctx.respond_and_send_async(request, tokens, blocks)
            router.send(sending.ticket)
            sending.wait()
        router.recv()


def after_pause(call: Callable[[], Any]) -> tuple[float, Any]:
    torch.cuda.synchronize()
    time.sleep(PAUSE)
    began = time.perf_counter()
    result = call()
    return time.perf_counter() - began, result


def copy(target: Any, source: Any) -> None:
    target.copy_(source)
    torch.cuda.synchronize()


def measure(case: Case) -> None:
    context = multiprocessing.get_context("spawn")
    router, theirs = context.Pipe()
    ctx = context.Process(target=prefill, args=(case, theirs), daemon=True)
    ctx.start()
    theirs.close()
    pages, gen = start(case)
    times: dict[int, list[tuple[float, float]]] = {tokens: [] for tokens in case.lengths}
    with gen:
        for request, tokens in requests(case):
            router.send(None)
            ticket, blocks = router.recv(), scattered(tokens)
            receive = partial(gen.request_and_receive_sync, ticket, tokens, blocks)
            took, received = after_pause(receive)
            landed, expected = pages[:, :, blocks].contiguous(), cache(request, tokens)
            if not torch.equal(landed, expected):
                raise SystemExit("wrong bytes")
            times[tokens].append((took, after_pause(partial(copy, landed, expected))[0]))
    router.send(None)
    ctx.join()
    first_contact = times[case.lengths[0]][0][0]
    for tokens, runs in times.items():
        took, ceiling = (statistics.median(column) for column in zip(*runs[1:], strict=True))
        rate = pages.nbytes / (BLOCKS * BLOCK_TOKENS) * tokens / took / 1e9
        print(
            f"| {case.name} | `{received.shipments[0].backend}` | {tokens:,} "
            f"| {took * 1e6:,.0f} | {rate:,.1f} | {ceiling * 1e6:,.0f} | {ceiling / took:.1%} "
            f"| {first_contact * 1e3:,.0f} |"
        )


if __name__ == "__main__":
    print("| Case | Back end | Tokens | µs | GB/s | Ceiling, µs | Of it | First contact, ms |")
    print("|---" * 8 + "|")
    for case in CASES:
        measure(case)
