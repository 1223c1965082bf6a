"""Each kind of array that a pool takes. `.ci/oldest` also runs this on the oldest libraries."""

import ctypes
import gc
import weakref

import numpy as np
import pytest
import torch

import kvferry
from kvferry import InvalidInput, Pool, Tensor, UnsafeMemory
from rig import TCP, eventually, transfer

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
SHAPE = (4, 8, 16)
# About a second.
SLOW_CYCLES = 2_000_000_000


def pool(array, **named):
    return Pool([Tensor(array, "block token element", layers=0, roles="latent", **named)])


def noise():
    return torch.randint(1, 256, SHAPE, dtype=torch.uint8)


def raw(tensor, **named):
    return UnsafeMemory(tensor.data_ptr(), SHAPE, "u8", owner=tensor, **named)


class Legacy:
    """A producer from before DLPack 1, whichever NumPy is installed."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize(
    "wrap",
    [lambda it: it, torch.Tensor.numpy, lambda it: Legacy(it.numpy()), raw],
    ids=["torch", "numpy", "legacy", "raw"],
)
def test_each_kind_sends_and_receives_in_place(wrap):
    source, target = noise(), torch.zeros(SHAPE, dtype=torch.uint8)
    transfer(pool(wrap(source)), pool(wrap(target)), 11, [3, 1], [0, 2])
    assert torch.equal(target[0], source[3]) and torch.equal(target[2, :3], source[1, :3])
    assert target.count_nonzero() == 11 * 16


@pytest.mark.parametrize(
    ("dtype", "name"), [("bfloat16", "bf16"), ("float8_e4m3fn", "f8_e4m3"), ("float16", "f16")]
)
def test_a_tensor_keeps_its_type_and_strides(dtype, name):
    source, target = noise(), noise().transpose(0, 1).contiguous().transpose(0, 1)
    typed = source.view(getattr(torch, dtype))
    shape, strides = typed.shape, (16, 64, typed.element_size())
    theirs = UnsafeMemory(target.data_ptr(), shape, name, strides=strides)
    transfer(pool(theirs), pool(typed), 8, [1], [0])
    assert torch.equal(source[0], target[1])
    transfer(pool(typed), pool(target.view(typed.dtype)), 8, [3], [2])
    assert torch.equal(source[3], target[2])


def test_a_read_only_array_is_refused_by_either_protocol():
    array = noise().numpy()
    array.flags.writeable = False
    for it in (array, Legacy(array)):
        with pytest.raises(InvalidInput, match=r"read-?only|writeable"):
            pool(it)


@pytest.mark.parametrize(
    "wrap", [Legacy, lambda it: UnsafeMemory(it.ctypes.data, SHAPE, "u8", owner=it)]
)
def test_memory_lives_as_long_as_its_pool_and_no_longer(wrap):
    array = np.zeros(SHAPE, np.uint8)
    alive, held = weakref.ref(array), pool(wrap(array))
    del array
    gc.collect()
    assert alive() is not None
    del held
    eventually(lambda: alive() is None)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"address": 0}, "no region has 512 bytes at 0x0"),
        ({"address": -1}, "address: a number is negative"),
        ({"shape": (4, 8)}, "3 axis names"),
        ({"shape": (4, 0, 16)}, "length 0"),
        ({"shape": (1 << 40,) * 3}, "length"),
        ({"strides": (128, 16)}, "2 strides"),
        ({"strides": (1 << 62, 16, 1)}, "too large"),
        ({"strides": (16, 16, 1)}, "overlap itself"),
        ({"dtype": "uint8"}, "`uint8` is none of"),
        ({"device": 0, "pinned_for": 0}, "cannot be pinned"),
    ],
)
def test_raw_memory_that_cannot_be_right_is_refused(changes, why):
    memory = ctypes.create_string_buffer(512)
    fields = {"address": ctypes.addressof(memory), "shape": SHAPE, "dtype": "u8", **changes}
    with pytest.raises(InvalidInput, match=why):
        pool(UnsafeMemory(**fields))


def test_a_stream_is_refused_for_memory_that_is_not_pinned(ctx):
    with pytest.raises(InvalidInput, match="unpinned host memory"):
        ctx.respond_and_send_async(1, 4, [0], stream=0)


@NO_GPU
def test_gpu_raw_memory_moves_and_must_be_on_that_gpu():
    source, target, host = noise().cuda(), noise().cuda(), noise()
    pools = pool(raw(source, device=0)), pool(raw(target, device=0))
    transfer(*pools, 32, range(4), range(4), kvferry.Config(backends=["cuda"]))
    assert torch.equal(source, target)
    with pytest.raises(InvalidInput):
        pool(raw(host, device=0))


@NO_GPU
def test_gpu_tensors_need_not_be_on_the_current_device(monkeypatch):
    last = torch.cuda.device_count() - 1
    source, target = noise().cuda(last), noise().cuda(last)
    with monkeypatch.context() as patch:
        if last == 0:
            # With one GPU, PyTorch can only be made to believe that another is current.
            patch.setattr(torch.cuda, "current_device", lambda: 1)
        pools = pool(source), pool(target)
    transfer(*pools, 32, range(4), range(4))
    assert torch.equal(source, target)


@NO_GPU
@pytest.mark.parametrize("wrap", [lambda it: it, lambda it: raw(it, pinned_for=0)])
@pytest.mark.parametrize("follows", ["current", "object", "handle", "another"])
def test_gpu_copies_into_a_pinned_pool_are_followed(wrap, follows):
    stale, fresh, target = noise(), noise().cuda(), noise()
    source, busy = stale.pin_memory(), torch.cuda.Stream()
    streams = {"object": busy, "handle": busy.cuda_stream, "another": torch.cuda.Stream()}
    ctx, gen = (kvferry.Transceiver(pool(it), TCP) for it in (wrap(source), target))
    with ctx, gen:
        # Opening the device and loading a kernel wait for it, which would order things by accident.
        gen.request_and_receive_sync(ctx.respond_and_send_async(0, 8, [0]).ticket, 8, [0])
        torch.cuda._sleep(1)
        torch.cuda.synchronize()
        with torch.cuda.stream(busy):
            torch.cuda._sleep(SLOW_CYCLES)
            source.copy_(fresh, non_blocking=True)
            sending = ctx.respond_and_send_async(1, 32, range(4), stream=streams.get(follows))
        assert not busy.query()
        gen.request_and_receive_sync(sending.ticket, 32, range(4))
        # The last case is the control: it shows that the copy can be overtaken.
        assert torch.equal(target, stale if follows == "another" else fresh.cpu())
        busy.synchronize()
