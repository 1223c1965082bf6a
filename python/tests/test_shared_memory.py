"""Tensors in memory from `kvferry.shared_memory`."""

import gc
import os
from pathlib import Path

import numpy as np
import pytest

import kvferry
from rig import eventually

SHAPE = (4, 8, 16)
BYTES = 4 * 8 * 16


def start(layers, backends=("shm", "tcp")):
    tensors = [
        kvferry.Tensor(it, "block token element", layers=number, roles="latent")
        for number, it in enumerate(layers)
    ]
    return kvferry.Transceiver(kvferry.Pool(tensors), kvferry.Config(backends=backends))


def layers_in(memory, *offsets):
    return [np.frombuffer(memory, np.uint8, BYTES, it).reshape(SHAPE) for it in offsets]


def move(source):
    """The back ends that moved block 1, which arrived whole."""
    target = [np.zeros_like(layer) for layer in source]
    for seed, layer in enumerate(source):
        layer[...] = np.random.default_rng(seed).integers(1, 256, layer.shape)
    with start(source) as ctx, start(target) as gen:
        received = gen.request_and_receive_sync(
            ctx.respond_and_send_async(1, 8, [1]).ticket, 8, [2]
        )
    for ours, theirs in zip(target, source, strict=True):
        assert np.array_equal(ours[2], theirs[1]) and not ours[[0, 1, 3]].any()
    return {it.backend for it in received.shipments}


def test_tensors_anywhere_in_it_are_mapped_by_each_pool_that_has_them():
    first, second = kvferry.shared_memory(10 * BYTES), kvferry.shared_memory(BYTES)
    assert len(first) == 10 * BYTES and not any(first)
    layers = layers_in(first, 9 * BYTES, 100) + layers_in(second, 0)
    assert move(layers) == move(layers[:1]) == {"shm"}


def test_a_pool_that_lies_only_partly_in_it_uses_another_back_end():
    layers = [*layers_in(kvferry.shared_memory(BYTES), 0), np.zeros(SHAPE, np.uint8)]
    assert move(layers) == {"tcp"}


def test_other_memory_is_read_by_the_kernel_if_its_runs_are_long():
    assert move([np.zeros((4, 8, 2048), np.uint8)]) == {"shm"}


def test_it_lasts_as_long_as_a_tensor_or_a_pool_has_it():
    def segments():
        lines = Path(f"/proc/{os.getpid()}/maps").read_text().splitlines()
        return {it.split()[-2] for it in lines if "memfd:kvferry" in it}

    before = segments()
    layers = layers_in(kvferry.shared_memory(BYTES), 0)
    gc.collect()
    [ours] = segments() - before
    ctx = start(layers, ["tcp"])
    del layers
    gc.collect()
    assert ours in segments()
    ctx.shutdown()
    del ctx
    eventually(lambda: ours not in segments())


@pytest.mark.parametrize("size", [0, -1, 2**62, 2**64])
def test_a_size_that_cannot_be_had_is_refused(size):
    with pytest.raises(kvferry.InvalidInput):
        kvferry.shared_memory(size)
