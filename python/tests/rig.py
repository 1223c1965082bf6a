"""Small NumPy pools, and what the tests share."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import kvferry

TCP = kvferry.Config(backends=["tcp"])
AXES = "layer role block head token element"
LONG = 60


def tcp(**settings):
    return kvferry.Config(backends=["tcp"], **settings)


class Rank(kvferry.Transceiver):
    """2 layers and 16 blocks of 4 tokens. Random with a seed, or else zero."""

    def __init__(self, seed=None, config=TCP, heads=range(2), team=None):
        self.pages = np.zeros((2, 2, 16, len(heads), 4, 8), np.uint16)
        if seed is not None:
            self.pages[...] = np.random.default_rng(seed).integers(1, 1 << 16, self.pages.shape)
        tensor = kvferry.Tensor(self.pages, AXES, layers=range(2), heads=heads, total_heads=2)
        super().__init__(kvferry.Pool([tensor]), config, team=team)

    def read(self, blocks):
        return self.pages[:, :, blocks]

    def held(self):
        return self.metrics()["held_blocks"]


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as threads:
        return [future.result() for future in [threads.submit(call) for call in calls]]


def eventually(condition):
    deadline = time.monotonic() + LONG
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def transfer(source, target, tokens, source_blocks, target_blocks, config=TCP):
    """Moves one request between two pools."""
    with kvferry.Transceiver(source, config) as ctx, kvferry.Transceiver(target, config) as gen:
        sending = ctx.respond_and_send_async(1, tokens, source_blocks)
        gen.request_and_receive_sync(sending.ticket, tokens, target_blocks)
        sending.wait()
