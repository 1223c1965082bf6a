"""SGLang's own pools, for the caches whose models do not run on a CPU.

A whole pool of random bytes goes to the second of two TP ranks, through the back end's layouts.
"""

from types import SimpleNamespace

import pytest
import torch

import rig

rig.allow_sglang()

from sglang.srt.configs import mamba_utils  # noqa: E402
from sglang.srt.disaggregation.base.conn import KVArgs, StateType  # noqa: E402
from sglang.srt.disaggregation.utils import setup_state_kv_args  # noqa: E402
from sglang.srt.mem_cache import memory_pool as pools  # noqa: E402

import kvferry  # noqa: E402
from kvferry.sglang._model import sections  # noqa: E402
from kvferry.sglang._pages import Cache, Model  # noqa: E402

HEADS, LAYERS = 4, 2
SOURCE, TARGET = [3, 1], [2, 4]
COMMON = dict(layer_num=LAYERS, device="cpu", enable_memory_saver=False)


def attention(tp, page=16, dtype=torch.bfloat16, kind=pools.MHATokenToKVPool, **more):
    return kind(6 * page, page, dtype, HEADS // tp, 64, enable_alt_stream=False, **COMMON, **more)


def cache(tp, pool, draft=None, state=None, convolution=(), draft_cache=True):
    """Lists the buffers as SGLang's schedulers do."""
    args = KVArgs()
    args.page_size = pool.page_size
    lists = [it.get_contiguous_buf_infos() for it in (pool, draft) if it]
    args.kv_data_ptrs, args.kv_data_lens = ([x for it in lists for x in it[at]] for at in (0, 1))
    setup_state_kv_args(args, pool, draft)
    counts = dict(layers=LAYERS, heads=HEADS, draft_heads=HEADS, convolution=convolution)
    model = Model(tp_rank=tp - 1, tp_size=tp, **counts)
    return Cache(args, model, pool, draft, state, draft_cache)


def move(source, target, tokens):
    """The prompt goes from pages `SOURCE` to pages `TARGET`, and state from slot 3 to slot 2."""
    with kvferry.Transceiver(source.pool()) as ctx, kvferry.Transceiver(target.pool()) as gen:
        sending = ctx.respond_and_send_async(1, tokens, source.tables(SOURCE, [[3]]))
        gen.request_and_receive_sync(sending.ticket, tokens, target.tables(TARGET, [[2]]))


def raw(buffer):
    return buffer.view(torch.uint8)


def scramble(buffers):
    for it in buffers:
        raw(it).random_()


def check_pages(sources, targets, page, share=lambda it: it[:, HEADS // 2 :]):
    """`page` is how many rows of a buffer make a page. No other page may have changed."""
    assert sources
    for source, target in zip(sources, targets, strict=True):
        expected = torch.zeros_like(raw(target))
        for a, b in zip(SOURCE, TARGET, strict=True):
            expected[b * page : (b + 1) * page] = share(raw(source))[a * page : (a + 1) * page]
        assert torch.equal(raw(target), expected)


def values(pool):
    return [*pool.k_buffer, *pool.v_buffer]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_attention_whose_values_are_narrower_than_its_keys(dtype):
    whole, half = (attention(tp, dtype=dtype, v_head_dim=32) for tp in (1, 2))
    scramble(values(whole))
    move(cache(1, whole), cache(2, half), 32)
    check_pages(values(whole), values(half), 16)


def test_two_formats_of_fp8_are_refused():
    formats = (torch.float8_e4m3fn, torch.float8_e5m2)
    with pytest.raises(kvferry.Incompatible):
        move(*(cache(1, attention(1, dtype=it)) for it in formats), 32)


@pytest.mark.parametrize(("page", "rows"), [(16, 16), (128, 1)], ids=["plain", "interleaved"])
def test_mxfp8_with_its_scales(page, rows):
    kind = pools.MHATokenToKVPoolMXFP8
    whole, half = (attention(tp, page, torch.float8_e4m3fn, kind) for tp in (1, 2))
    scales = [[*it.k_scale_buffer, *it.v_scale_buffer] for it in (whole, half)]
    scramble(values(whole) + scales[0])
    move(cache(1, whole), cache(2, half), 2 * page)
    check_pages(values(whole), values(half), page)
    check_pages(*scales, rows)


def test_sparse_mla_with_its_indexer():
    sizes = dict(kv_lora_rank=64, qk_rope_head_dim=32, index_head_dim=128, kv_cache_dim=96)
    source, target = (
        pools.DSATokenToKVPool(384, 64, dtype=torch.bfloat16, index_buf_size=384, **sizes, **COMMON)
        for _ in range(2)
    )
    keys = [it.index_key_cache.buffer for it in (source, target)]
    scramble([*source.kv_buffer, *keys[0]])
    move(cache(1, source), cache(2, target), 128)
    check_pages(source.kv_buffer, target.kv_buffer, 64, lambda it: it)
    check_pages(*keys, 1, lambda it: it)


def test_a_drafter_s_cache_moves_unless_it_is_left_out():
    (whole, draft), (half, half_draft) = ([attention(tp), attention(tp)] for tp in (1, 2))
    scramble(values(whole) + values(draft))
    move(cache(1, whole), cache(2, half, half_draft, draft_cache=False), 32)
    check_pages(values(whole), values(half), 16)
    assert not any(raw(it).any() for it in values(half_draft))
    with pytest.raises(kvferry.Incompatible):
        move(cache(1, whole), cache(2, half, half_draft), 32)
    move(cache(1, whole, draft), cache(2, half, half_draft), 32)
    check_pages(values(draft), values(half_draft), 16)


def mamba2(tp, groups, **more):
    sizes = dict(intermediate_size=64, num_heads=4, head_dim=16, state_size=8, conv_kernel=4)
    shape = mamba_utils.Mamba2StateShape.create(tp_world_size=tp, n_groups=groups, **sizes, **more)
    return mamba_utils.Mamba2CacheParams(shape=shape, layers=[1])


def kimi(tp):
    shape = mamba_utils.KimiLinearStateShape.create(tp_world_size=tp, num_heads=4, head_dim=8)
    return mamba_utils.KimiLinearCacheParams(shape=shape, layers=[1])


@pytest.mark.parametrize(
    ("parameters", "axis", "channels"),
    [
        (lambda tp: mamba2(tp, 2), 0, [*range(32, 64), *range(72, 80), *range(88, 96)]),
        (
            lambda tp: mamba2(tp, 2, conv_shard_groups=[16, 16, 64]),
            0,
            [*range(8, 16), *range(24, 32), *range(64, 96)],
        ),
        (kimi, 1, [*range(16, 32), *range(48, 64), *range(80, 96)]),
    ],
    ids=["mamba2", "gated-delta-net", "kimi"],
)
def test_recurrent_state_is_resharded(parameters, axis, channels):
    def rank(tp):
        given = parameters(tp)
        state = pools.MambaPool(
            size=4, spec_state_size=0, cache_params=given, mamba_layer_ids=[1], device="cpu"
        )
        pool = pools.HybridLinearKVPool(96, torch.bfloat16, 16, HEADS // tp, 64, [0], "cpu", state)
        cuts = sections(given.shape, SimpleNamespace(n_groups=2))
        return state.mamba_cache, cache(tp, pool, state=state, convolution=cuts)

    (whole, source), (half, target) = rank(1), rank(2)
    for it in (whole.conv[0], whole.temporal):
        it.normal_()
    move(source, target, 32)
    expected = whole.conv[0][0, 3].index_select(axis, torch.tensor(channels))
    assert torch.equal(half.conv[0][0, 2], expected)
    assert torch.equal(half.temporal[0, 2], whole.temporal[0, 3, 2:])
    assert not half.conv[0][0, [0, 1, 3]].any() and not half.temporal[0, [0, 1, 3]].any()


def test_a_pool_or_a_buffer_that_is_not_known_is_refused():
    with pytest.raises(kvferry.InvalidInput, match="SGLang's Repacked"):
        cache(1, attention(1, kind=type("Repacked", (pools.MHATokenToKVPool,), {})))
    args = SimpleNamespace(page_size=16, kv_data_ptrs=[], kv_data_lens=[])
    args.state_types, args.state_data_ptrs, args.state_data_lens = (
        [StateType.DSA_TAIL],
        [[8]],
        [[8]],
    )
    with pytest.raises(kvferry.InvalidInput, match="dsa_tail buffers"):
        Cache(
            args, Model(tp_rank=0, tp_size=1, layers=LAYERS, heads=HEADS), attention(1), None, None
        )
