"""Each kind of cache arrives whole. The stand-in layers check every value that decode reads."""

import random
from functools import partial
from itertools import pairwise

import pytest
import torch
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.engine import FinishReason
from vllm.v1.kv_cache_layout import KVCacheLayout

from kvferry.vllm import _specs
from rig.engine import prefill, run
from rig.layers import HEAD_SIZE, Attention, Mamba, Ring, stack

LAYOUTS = [it.name for it in KVCacheLayout]


def window(tokens, **more):
    return partial(
        Attention, kind=specs.SlidingWindowSpec, terms=dict(sliding_window=tokens) | more
    )


def latent(backend="FLASHMLA", packing="tokens", kind=specs.MLAAttentionSpec, **more):
    terms = dict(max_tp_shards=1) | more
    return partial(Attention, heads=1, kind=kind, backend=backend, packing=packing, terms=terms)


def hand_over(p, d, lengths=(2, 17, 50, 64), recomputed=1):
    """Decode must run only the prompt's last tokens, and then all but the last of its own three."""
    prompts = [random.choices(range(500), k=it) for it in lengths]
    names = [d.add(it, prefill(p, it)) for it in prompts]
    run(p, d)
    assert [d.outputs[it].finish_reason for it in names] == [FinishReason.LENGTH] * len(names)
    assert [d.computed[it] for it in names] == [recomputed + 2] * len(names)


@pytest.fixture
def conv_order(monkeypatch):
    def choose(order):
        monkeypatch.setattr(mamba_utils, "get_conv_state_layout", lambda: order)

    choose("SD")
    return choose


@pytest.mark.parametrize("ours, theirs", list(pairwise([*LAYOUTS, LAYOUTS[0]])))
@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_every_layout_with_unequal_shards_and_blocks(start, backend, ours, theirs):
    settings = dict(backends=[backend])
    p = start(tp=2, pp=2, layout=ours, settings=settings)
    hand_over(p, start(tp=4, layout=theirs, block_size=32, settings=settings))


@pytest.mark.parametrize(
    "heads, sender, receiver",
    [(4, (4, 1), (1, 3)), (2, (1, 1), (8, 1)), (2, (4, 1), (2, 2)), (1, (2, 1), (4, 1))],
)
def test_any_tp_and_pp_also_with_replicated_heads(start, heads, sender, receiver):
    model = stack(*[partial(Attention, heads=heads)] * 4)
    p, d = (start(model, tp=tp, pp=pp) for tp, pp in (sender, receiver))
    hand_over(p, d)


def test_layers_with_unequal_head_counts_are_not_taken_for_replicas(start):
    model = stack(partial(Attention, heads=2), partial(Attention, heads=4))
    p, d = (start(model, tp=4, model=dict(swa_num_key_value_heads=4)) for _ in range(2))
    hand_over(p, d)


def test_back_ends_with_a_true_token_axis_read_each_others_pages(start):
    hand_over(
        start(), start(stack(*[partial(Attention, backend="FLASHINFER")] * 4), layout="LBNHC")
    )


@pytest.mark.parametrize("sender, receiver", [(1, 2), (2, 1), (2, 4)])
def test_decode_context_parallelism(start, sender, receiver):
    model = stack(*[latent()] * 2)
    p, d = (start(model, tp=it, dcp=it) for it in (sender, receiver))
    hand_over(p, d, (2, 17, 33, 50, 129))


@pytest.mark.parametrize("dcp", [1, 2])
def test_prefill_context_parallelism_on_either_side(start, dcp):
    model = stack(*[latent()] * 2)
    parallel, plain = start(model, pcp=2, dcp=dcp), start(model, tp=2)
    hand_over(parallel, plain, (2, 33, 129))
    hand_over(plain, parallel, (2, 33, 129))


@pytest.mark.parametrize("size, block_size", [(32, 16), (33, 16), (20, 32), (5, 16)])
def test_windows_at_every_offset_in_a_block(start, size, block_size):
    model = stack(Attention, window(size), window(size), Attention)
    p = start(model, blocks=512, max_num_batched_tokens=24, async_scheduling=True)
    d = start(model, tp=2, layout="BLNHC", block_size=block_size, blocks=512)
    hand_over(p, d, [2, size - 1, size, size + 1, *range(size + 30, size + 50)])


def test_a_pipeline_stage_may_have_no_layer_of_a_group(start):
    model = stack(window(20), Attention)
    hand_over(start(model, pp=2), start(model, pp=2))


def test_a_window_moves_only_the_tokens_that_it_keeps(start):
    model = stack(window(20))
    p, d = start(model), start(model)
    hand_over(p, d, [200])
    assert d.transfers("receive") == [19 * 4 * 2 * HEAD_SIZE * 4]


def test_chunked_local_attention(start, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE", "1")
    local = partial(
        Attention, kind=specs.ChunkedLocalAttentionSpec, terms=dict(attention_chunk_size=32)
    )
    model = stack(Attention, local)
    hand_over(start(model), start(model, tp=2, block_size=32), (31, 32, 33, 34, 64, 65, 90))


def test_mla_is_replicated_over_tp(start):
    model = stack(*[latent()] * 2)
    hand_over(start(model, tp=2), start(model, tp=4, block_size=32))


def test_mla_with_an_indexer_whose_pages_are_repacked(start):
    indexer = latent("DEEPSEEK_V32_INDEXER", "tokens innermost", dtype=torch.uint8, head_size=12)
    model = stack(latent(), latent(), latent(), indexer)
    hand_over(start(model, pp=2), start(model, tp=2))


def test_compressed_entries_beside_a_window_and_a_ring(start):
    compressed = [latent("DSV4", "tokens innermost", tokens_per_state=it) for it in (4, 16)]
    recent = latent("DSV4", kind=specs.SlidingWindowMLASpec, sliding_window=20)
    model = stack(*compressed, recent, Ring)
    p, d = (start(model, tp=it, layout="BLHNC", block_size=32) for it in (1, 2))
    hand_over(p, d, (2, 5, 17, 33, 50, 67))


@pytest.mark.parametrize("layout", ["LBHNC", "LHBNC", "BLHNC"])
def test_an_unknown_back_end_gets_whole_blocks_and_still_reshards(start, layout):
    repacked = dict(backend="NEW", packing="tokens innermost")
    model = stack(partial(Attention, **repacked), partial(window(20), **repacked))
    hand_over(start(model, layout=layout), start(model, tp=2))


@pytest.mark.parametrize("layout", ["LBHNC", "LHBNC"])
def test_pages_with_no_true_head_axis_move_between_equal_tp_sizes(start, layout):
    model = stack(*[partial(Attention, backend="ROCM_ATTN", packing="keys before values")] * 2)
    hand_over(start(model, tp=2, pp=2, layout=layout), start(model, tp=2, layout=layout))


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC"])
def test_kernel_blocks_under_mamba_pages(start, conv_order, layout):
    model = stack(Attention, Mamba)
    p = start(model, layout=layout, block_size=64, kernel_block_size=16)
    d = start(model, tp=2, block_size=96, kernel_block_size=32)
    hand_over(p, d, (2, 17, 65, 97, 150))


def test_repacked_kernel_blocks_under_unequal_block_sizes(start, conv_order):
    model = stack(partial(Attention, backend="NEW", packing="tokens innermost"), Mamba)
    p, d = (start(model, block_size=it, kernel_block_size=16) for it in (64, 48))
    hand_over(p, d, (2, 17, 65, 97, 150))


@pytest.mark.parametrize("order", ["SD", "DS"])
@pytest.mark.parametrize(
    "kind, groups",
    [
        ("MAMBA1", 1),
        ("MAMBA2", 1),
        ("MAMBA2", 4),
        ("GDN_ATTN", 4),
        ("SHORT_CONV", 1),
        ("LINEAR", 1),
    ],
)
def test_recurrent_state_is_resharded(start, conv_order, monkeypatch, order, kind, groups):
    conv_order(order)
    monkeypatch.setattr(_specs, "_device", lambda: "cuda")
    state = partial(Mamba, kind=kind, groups=groups, channels_first=order == "DS")
    model = stack(Attention, state, state, Attention)
    two, four = start(model, tp=2, pp=2), start(model, tp=4, block_size=32)
    hand_over(two, four, (2, 16, 17, 50))
    hand_over(four, two, (33,))


def test_state_of_an_unknown_order_moves_between_equal_tp_sizes(start, conv_order):
    model = stack(Attention, partial(Mamba, kind="GDN_ATTN"))
    hand_over(start(model, tp=2), start(model, tp=2))


def test_recurrent_state_without_prefix_caching(start, conv_order):
    model = stack(Attention, partial(Mamba, mode="none"))
    p = start(model, enable_prefix_caching=False, max_num_batched_tokens=24)
    hand_over(p, start(model, tp=2, enable_prefix_caching=False))


@pytest.mark.parametrize("other", [Attention, window(17), Mamba])
def test_a_prefix_hit_on_either_side_is_not_moved_or_computed_again(start, conv_order, other):
    model = stack(Attention, other)
    p, d = start(model), start(model, async_scheduling=True)
    shared = random.choices(range(500), k=96)
    for length in (0, 1, 2, 40):
        prompt = shared + random.choices(range(500), k=length)
        name = d.add(prompt, prefill(p, prompt))
        run(p, d)
        assert d.computed[name] == 3
    first, *later = d.transfers("receive")
    assert later[-1] < 0.75 * first
    assert sum(p.computed.values()) < 3 * len(shared)


@pytest.mark.parametrize("size, block_size", [(20, 16), (32, 16), (32, 32)])
def test_a_shorter_prompt_does_not_hit_what_a_window_left_out(start, size, block_size):
    model = stack(Attention, window(size))
    p, d = start(model), start(model, block_size=block_size)
    shared = random.choices(range(500), k=96)
    for length in (10, 2, 1):
        prompt = shared + random.choices(range(500), k=length)
        name = d.add(prompt, prefill(p, prompt))
        run(p, d)
        assert d.computed[name] == 3


def drafter(folder):
    return dict(method="eagle", model=str(folder), num_speculative_tokens=2)


@pytest.mark.parametrize("other", [Attention, window(20), partial(Mamba, drafts=2)])
def test_a_drafters_layers_move_too(start, conv_order, tmp_path, other):
    model = [*stack(Attention, other), Attention("draft.layers.0.mixer", terms=dict(is_draft=True))]
    p, d = (start(model, tp=it, speculative_config=drafter(tmp_path)) for it in (1, 2))
    hand_over(p, d)


def test_decode_computes_what_a_deep_drafter_reads_ahead(start, monkeypatch, tmp_path):
    monkeypatch.setattr("vllm.config.SpeculativeConfig.use_multi_module_mtp", lambda _: True)
    deep = drafter(tmp_path) | dict(num_speculative_tokens=4)
    model = stack(Attention, window(20, extra_retained_tokens=3))
    p, d = (start(model, speculative_config=deep) for _ in range(2))
    hand_over(p, d, (17, 50, 64), recomputed=3)


def test_only_decode_need_speculate_if_its_drafter_has_no_cache(start):
    ngram = dict(method="ngram", num_speculative_tokens=2, prompt_lookup_max=3)
    hand_over(start(), start(speculative_config=ngram))
