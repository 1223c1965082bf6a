"""What capping the copy kernel's share of the GPU costs a transfer, and saves decoding.

Decoding is simulated by small-batch products with weights that do not fit in the cache, while
1 GiB requests run back to back. Both ranks are in this process, so nothing is time-sliced.
"""

import statistics
import threading
import time
from typing import Any

import torch

import kvferry

LAYERS, BLOCKS, BLOCK_TOKENS, HEADS = 32, 512, 16, 8
SHARES = [0.02, 0.05, 0.1, 0.25, 1.0]
STEPS = 60


def decode_step() -> tuple[Any, Any]:
    """A graph of one step, and the tensors that it uses."""
    weights = torch.randn(16, 8192, 28672, dtype=torch.bfloat16, device="cuda")
    batch = torch.randn(16, 8192, dtype=torch.bfloat16, device="cuda")
    batch @ weights[0]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [batch @ layer for layer in weights]
    return graph, (weights, batch, outputs)


def step_times(graph: Any) -> list[float]:
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        graph.replay()
        torch.cuda.current_stream().synchronize()
        times.append(time.perf_counter() - start)
    return times


def start(pages: Any, share: float) -> kvferry.Transceiver:
    axes = "layer role block head token element"
    pool = kvferry.Pool([kvferry.Tensor(pages, axes, layers=range(LAYERS), total_heads=HEADS)])
    return kvferry.Transceiver(pool, kvferry.Config(backends=["cuda"], gpu_share=share))


def measure(graph: Any, source: Any, share: float) -> tuple[float, float]:
    """The median time of a request and of a decode step, while both run."""
    target, idle, tokens = torch.zeros_like(source), torch.cuda.Stream(), BLOCKS * BLOCK_TOKENS
    ours, theirs = (torch.randperm(2 * BLOCKS)[:BLOCKS].tolist() for _ in range(2))
    torch.cuda.synchronize()
    requests: list[float] = []
    stop = threading.Event()
    with start(source, share) as ctx, start(target, share) as gen:

        def transfer() -> None:
            while not stop.is_set():
                sending = ctx.respond_and_send_async(len(requests), tokens, theirs, stream=idle)
                began = time.perf_counter()
                gen.request_and_receive_sync(sending.ticket, tokens, ours, stream=idle)
                requests.append(time.perf_counter() - began)
                sending.wait()

        thread = threading.Thread(target=transfer)
        thread.start()
        steps = step_times(graph)
        stop.set()
        thread.join()
    if not torch.equal(target[:, :, ours], source[:, :, theirs]):
        raise SystemExit("wrong bytes")
    return statistics.median(requests), statistics.median(steps)


def main() -> None:
    graph, _tensors = decode_step()
    shape = (LAYERS, 2, 2 * BLOCKS, HEADS, BLOCK_TOKENS, 128)
    source = torch.randint(-(2**15), 2**15, shape, dtype=torch.int16, device="cuda")
    alone = statistics.median(step_times(graph))
    print(f"A decode step alone takes {alone * 1e3:.2f} ms.\n")
    print("| `gpu_share` | GB/s | Step, times its time alone | Decoding lost to a request, µs |")
    print("|---" * 4 + "|")
    for share in SHARES:
        request, step = measure(graph, source, share)
        rate, lost = source.nbytes / 2 / request / 1e9, request * (1 - alone / step)
        print(f"| {share} | {rate:.0f} | {step / alone:.2f} | {lost * 1e6:,.0f} |")


if __name__ == "__main__":
    main()
