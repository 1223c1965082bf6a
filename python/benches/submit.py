"""Measures what Python adds to a submission of 256 blocks, and what an idle poll costs.

It needs a release build, and cargo.
"""

import os
import subprocess
import time
import timeit
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import kvferry

ROUNDS, LAYERS, BLOCKS, BLOCK_TOKENS = 1000, 4, 256, 16


def start(pages: Any) -> kvferry.Transceiver:
    tensor = kvferry.Tensor(pages, "layer role block token element", layers=range(LAYERS))
    return kvferry.Transceiver(kvferry.Pool([tensor]), kvferry.Config(backends=["tcp"]))


def in_python() -> list[float]:
    source = np.random.default_rng(0).integers(
        1, 256, (LAYERS, 2, BLOCKS, BLOCK_TOKENS, 8), np.uint8
    )
    landed = np.zeros_like(source)
    tokens, table = BLOCKS * BLOCK_TOKENS, list(reversed(range(BLOCKS)))
    sends, receives = [], []
    with start(source) as ctx, start(landed) as gen:
        for id in range(ROUNDS):
            began = time.perf_counter()
            sending = ctx.respond_and_send_async(id, tokens, table)
            sends.append(time.perf_counter() - began)

            ticket, began = sending.ticket, time.perf_counter()
            receiving = gen.request_and_receive_async(ticket, tokens, table)
            receives.append(time.perf_counter() - began)

            receiving.wait()
            sending.wait()
            if not np.array_equal(source, landed):
                raise SystemExit(f"request {id} has wrong bytes")
            landed.fill(0)
    return [median(sends) * 1e6, median(receives) * 1e6]


def idle_poll() -> float:
    with start(np.zeros((LAYERS, 2, BLOCKS, BLOCK_TOKENS, 8), np.uint8)) as ctx:
        for id in range(ROUNDS):
            ctx.respond_and_send_async(id, BLOCK_TOKENS, [0])
        seconds = timeit.repeat(ctx.check_context_transfer_status, number=ROUNDS, repeat=101)
    return median(seconds) / ROUNDS * 1e6


def in_rust() -> list[float]:
    command = ["cargo", "run", "--quiet", "--release", "--example", "submit", "--"]
    printed = subprocess.check_output(
        [*command, *map(str, (ROUNDS, LAYERS, BLOCKS, BLOCK_TOKENS))],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYO3_BUILD_EXTENSION_MODULE": "1"},
    )
    return [float(word) for word in printed.split()]


if __name__ == "__main__":
    for name, rust, python in zip(("send", "receive"), in_rust(), in_python(), strict=True):
        print(f"{name:8} Rust {rust:5.1f} us, Python {python:5.1f} us: {python - rust:+.1f} us")
    print(f"An idle poll with {ROUNDS} requests open: {idle_poll():.1f} us")
