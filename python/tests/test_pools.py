import gc
import weakref

import numpy as np
import pytest
import torch

import kvferry
from kvferry import Group, InvalidInput, Pool, Tensor
from rig import TCP, eventually, transfer

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NO_GPU, id="gpu")]
KV = "role block token head element"


def config(device):
    return kvferry.Config(backends=["tcp" if device == "cpu" else "cuda"])


def noise(*shape, device="cpu"):
    return torch.randint(1, 256, shape, dtype=torch.uint8).to(device)


def whole(pages):
    return Pool([Tensor(pages, "layer " + KV, layers=range(len(pages)), total_heads=2)])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2", "int8"]
)
def test_each_type_lands_in_its_blocks_alone(device, dtype):
    source = noise(2, 2, 8, 4, 2, 16, device=device)
    target, expected = torch.zeros_like(source), torch.zeros_like(source)
    pools = [whole(it.view(getattr(torch, dtype))) for it in (source, target)]
    transfer(*pools, 8, [5, 1], [2, 7], config(device))
    expected[:, :, [2, 7]] = source[:, :, [5, 1]]
    assert torch.equal(target, expected)


def key_and_value_views(pages):
    axes = "block token head element"
    return [
        Tensor(kv[index], axes, layers=layer, roles=role, total_heads=2)
        for layer, kv in enumerate(pages)
        for index, role in enumerate(["key", "value"])
    ]


def layer_views(pages):
    return [Tensor(kv, KV, layers=layer, total_heads=2) for layer, kv in enumerate(pages)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("views", [key_and_value_views, layer_views])
@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (2, 0, 1, 4, 3), (4, 3, 2, 1, 0)], ids=str)
def test_views_of_one_storage_in_any_physical_order(device, views, order):
    def strided():
        stored = noise(*[(3, 2, 8, 4, 2)[axis] for axis in order], 16, device=device)
        return stored.permute(*[order.index(axis) for axis in range(5)], 5)

    source, target = strided(), strided()
    expected = target.clone()
    expected[:, :, [6, 0]] = source[:, :, [3, 4]]
    transfer(Pool(views(source)), Pool(views(target)), 8, [3, 4], [6, 0], config(device))
    assert torch.equal(target, expected)


def test_keys_beside_values_reach_slots_of_another_block_size():
    source, target = noise(8, 2, 4, 32), np.zeros((2, 20, 2, 16), np.uint8)
    held = {"layers": 0, "roles": ["key", "value"], "total_heads": 2}
    ours = Pool([Tensor(source, "block head token element", **held)])
    theirs = Pool([Tensor(target, "role slot head element", **held)], [Group(tokens_per_block=2)])
    transfer(ours, theirs, 4, torch.tensor([6]), np.array([3, 4]))
    assert np.array_equal(np.concatenate(target[:, 6:10], -1), source[6].transpose(0, 1))


def test_a_window_and_recurrent_state_have_their_own_tables():
    def pool(window, state):
        tensors = [
            Tensor(window, "block token element", layers=0, roles="latent"),
            Tensor(state, "block element", layers=1, roles="state0", group=1),
        ]
        return Pool(tensors, [Group(window=5, sinks=4), Group(recurrent=True)])

    source = noise(8, 4, 16), noise(3, 64)
    window, state = map(torch.zeros_like, source)
    transfer(pool(*source), pool(window, state), 12, ([0, None, 2], [1]), ([4, 5, 6], [2]))
    assert torch.equal(window[[4, 6]], source[0][[0, 2]]) and not window[5].any()
    assert torch.equal(state[2], source[1][1])


def test_a_stated_type_is_the_one_that_must_match():
    def pool(pages, dtype=None):
        return Pool([Tensor(pages, KV, layers=0, total_heads=2, dtype=dtype)])

    source, target = noise(2, 4, 4, 2, 16), np.zeros((2, 4, 4, 2, 16), np.uint8)
    fp8 = source.view(torch.float8_e4m3fn)
    with pytest.raises(kvferry.Incompatible, match="f8_e4m3"):
        transfer(pool(fp8), pool(target), 4, [0], [0])
    transfer(pool(fp8), pool(target, "f8_e4m3"), 4, [0], [0])
    assert np.array_equal(target[:, 0], source[:, 0])


def zeros(*shape):
    return np.zeros(shape or (2, 4, 4, 2, 8), np.float16)


def read_only():
    array = zeros()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("array", "changes", "why"),
    [
        (read_only(), {}, "read-only"),
        (zeros(2, 3, 4, 2, 8), {}, "3 blocks of 4 tokens, but tensor 0 .* 4 blocks"),
        (zeros(2, 4, 8, 2, 8), {}, "4 blocks of 8 tokens"),
        (zeros(2, 4, 4, 3, 8), {}, "head axis has length 3"),
        (zeros(3, 4, 4, 2, 8), {}, "role axis has length 3"),
        (zeros(2, 0, 4, 2, 8), {}, "length 0|not contiguous"),
        (zeros(4, 4, 2, 8), {}, "5 axis names"),
        (zeros()[:, ::-1], {}, "negative stride"),
        (zeros()[..., ::2], {}, "not contiguous"),
        (zeros().astype(np.complex128), {}, "not supported"),
        (torch.zeros(2, 4, 4, 2, 8, device="meta"), {}, "DLPack"),
        ([1, 2], {}, "DLPack"),
        (zeros(), {"dtype": "f32"}, "cannot hold f32"),
        (zeros(), {"total_heads": None}, "needs total_heads"),
        (zeros(), {"heads": range(0, 4, 2)}, "count up by one"),
        (zeros(), {"group": 1}, "no group 1"),
        (zeros(), {"roles": ["key", "query"]}, "`query`"),
        (zeros(), {"axes": "role page token head element"}, "page"),
        (zeros(), {"axes": "element block token head element"}, "needs roles"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(array, changes, why):
    good = Tensor(zeros(), KV, layers=0, total_heads=2)
    bad = Tensor(array, **{"axes": KV, "layers": 7, "total_heads": 2, **changes})
    with pytest.raises(InvalidInput, match=rf"tensor 1 \(layer 7.*({why})"):
        Pool([good, bad])


def test_overlap_is_refused_by_name():
    pages = zeros(2, 5, 4, 2, 8)
    with pytest.raises(InvalidInput, match="layer 1 key overlaps layer 0 key"):
        Pool(layer_views([pages[:, :4], pages[:, 1:]]))
    with pytest.raises(InvalidInput, match=r"layer 0 key.* overlap itself"):
        Pool(layer_views([torch.zeros(2, 1, 4, 2, 8).expand(2, 4, 4, 2, 8)]))


def test_groups_that_share_blocks_may_share_memory():
    pages = zeros()
    tensors = [Tensor(pages, KV, layers=index, total_heads=2, group=index) for index in (0, 1)]
    with kvferry.Transceiver(Pool(tensors, [Group(), Group(shares_blocks_with=0)]), TCP) as gen:
        with pytest.raises(kvferry.BlockInUse):
            gen.request_and_receive_async(gen.ticket(1), 4, [[2], [2]])
        gen.request_and_receive_async(gen.ticket(1), 4, [[2], [3]])
        assert gen.metrics()["held_blocks"] == 2


def test_a_tensor_lives_as_long_as_its_pool_and_no_longer():
    pages = zeros(1, 2, 4, 4, 2, 8)
    alive, ctx = weakref.ref(pages), kvferry.Transceiver(whole(pages), TCP)
    sending = ctx.respond_and_send_async(1, 4, [0])
    del pages, ctx
    gc.collect()
    assert alive() is not None and sending.state is kvferry.State.IN_PROGRESS
    del sending
    eventually(lambda: alive() is None)


def test_storage_outlives_a_tensor_that_is_pointed_elsewhere():
    source, target = noise(1, 2, 4, 4, 2, 16), noise(1, 2, 4, 4, 2, 16)
    pool, expected, storage = whole(source), source.clone(), weakref.ref(source.untyped_storage())
    source.data = torch.empty(0, dtype=torch.uint8)
    assert storage() is not None
    transfer(pool, whole(target), 16, range(4), range(4))
    assert torch.equal(target, expected)


@NO_GPU
def test_gpu_and_pinned_host_pools_exchange_but_do_not_mix():
    source, target = noise(2, 2, 4, 4, 2, 16, device="cuda"), noise(2, 2, 4, 4, 2, 16).pin_memory()
    transfer(whole(source), whole(target), 16, range(4), range(4))
    assert torch.equal(target, source.cpu())
    with pytest.raises(InvalidInput, match="different devices"):
        Pool(layer_views([source[0], target[1]]))
