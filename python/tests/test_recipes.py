"""Runs the recipes of docs/layouts.md against imitations of the engines' kernels.

An imitation gives the flat indices that hold a token. Whatever ctx has there must reach gen's.
"""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import kvferry
from kvferry import Group, Pool, Tensor
from rig import transfer

MANUAL = (Path(__file__).parents[2] / "docs/layouts.md").read_text()
recipes = SimpleNamespace()
exec("\n".join(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)), vars(recipes))

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_GPU, id="gpu")], autouse=True)
def device(request):
    with torch.device(request.param):
        yield


def noise(*shape):
    return torch.randint(1, 256, shape, dtype=torch.uint8)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


def move(ctx, gen, tokens, source, target):
    """Each side is some tensors and their groups."""
    pools = [Pool(tensors, groups) for tensors, *groups in (ctx, gen)]
    backend = "cuda" if torch.empty(0).is_cuda else "tcp"
    transfer(*pools, tokens, source, target, kvferry.Config(backends=[backend], checksums=True))


def read(cache, blocks, size, tokens, indices):
    """For each token, the values at `indices(place in its block)` of its page."""
    pages = cache.view(len(cache), -1)
    return torch.stack([pages[blocks[token // size], indices(token % size)] for token in tokens])


def planes(size, values, scales, tile=1):
    """A page of all values and then all scales. ROCm tiles the values by 16 tokens and 16 bytes."""
    value = torch.arange(values)
    return lambda token: torch.cat(
        [
            token // tile * tile * values
            + value // 16 * tile * 16
            + token % tile * 16
            + value % 16,
            size * values + token * scales + torch.arange(scales),
        ]
    )


def test_the_check_tells_a_true_token_axis_from_an_untrue_one():
    true, untrue = zeros(64, 132), zeros(64, 132)
    assert not recipes.only_wrote(true, 0, 30)
    true[30] = 1
    untrue.view(-1)[planes(64, 128, 4)(30)] = 1
    assert recipes.only_wrote(true, 0, 30) and not recipes.only_wrote(untrue, 0, 30)


def by_shape_alone(cache, layer):
    return recipes.indexer(cache, layer)[0], Group()


@pytest.mark.parametrize(
    ("recipe", "size", "tile", "right"),
    [
        (recipes.indexer, 64, 1, True),
        (recipes.indexer, 64, 16, True),
        (recipes.indexer_planes, 32, 1, True),
        (by_shape_alone, 64, 1, False),
    ],
)
def test_the_indexer(recipe, size, tile, right):
    source, target, blocks = noise(8, 64, 132), zeros(8, size, 132), [4, 0, 7, 2][: 128 // size]
    move(recipe(source, 0), recipe(target, 0), 100, [3, 5], blocks)
    sent = read(source, [3, 5], 64, range(100), planes(64, 128, 4, tile))
    landed = read(target, blocks, size, range(100), planes(size, 128, 4, tile))
    assert torch.equal(sent, landed) == right


def test_shuffled_keys_reshard_by_head():
    size, dim, x = 16, 32, 8

    def indices(heads, head):
        element, first = torch.arange(dim), head * size * dim
        return lambda token: torch.cat(
            [
                first + element // x * size * x + token * x + element % x,
                first + heads * size * dim + token // x * dim * x + element * x + token % x,
            ]
        )

    source, target = noise(6, 2, size, 4 * dim), zeros(6, 2, size, 2 * dim)
    ctx, gen = recipes.shuffled(source, 0, range(4), 4), recipes.shuffled(target, 0, range(2, 4), 4)
    move(ctx, gen, 21, [3, 5], [1, 0])
    for head in range(2):
        sent = read(source, [3, 5], size, range(21), indices(4, 2 + head))
        assert torch.equal(sent, read(target, [1, 0], size, range(21), indices(2, head)))


def test_opaque_heads_move_whole_and_refuse_unequal_tp():
    # A page's bytes need not be a multiple of its tokens.
    source, target = noise(6, 1001), zeros(6, 1001)
    ctx = recipes.opaque(source, 0, 16, 1, 2)
    move(ctx, recipes.opaque(target, 0, 16, 1, 2), 17, [3, 5], [1, 0])
    assert torch.equal(target[[1, 0]], source[[3, 5]]) and not target[2:].any()
    with pytest.raises(kvferry.Incompatible, match="total_heads"):
        move(ctx, recipes.opaque(target, 0, 16, 1, 4), 17, [3, 5], [1, 0])


@pytest.mark.parametrize(("fp8", "size"), [(True, 256), (False, 128)])
def test_compressed_entries_of_two_sizes_share_a_table(fp8, size):
    ratios, tokens = (4, 128), 256 + 128 + 7
    source = [noise(6, 256 // ratio, 584) for ratio in ratios]
    target = [zeros(6, size // ratio, 584) for ratio in ratios]
    blocks = [4, 0, 1, 2][: 512 // size]
    ctx, gen = (recipes.compressed(caches, ratios, fp8) for caches in (source, target))
    move(ctx, gen, tokens, [3, 5], blocks)

    def entries(cache, blocks, count):
        rows = cache.shape[1]
        indices = planes(rows, 576, 8) if fp8 else lambda row: row * 584 + torch.arange(584)
        return read(cache, blocks, rows, range(count), indices)

    for ours, theirs, ratio in zip(source, target, ratios, strict=True):
        count = tokens // ratio
        assert torch.equal(entries(ours, [3, 5], count), entries(theirs, blocks, count))
        assert fp8 or theirs.count_nonzero() == count * 584


@pytest.mark.parametrize("head_major", [True, False])
def test_kernel_blocks_under_mamba_pages(head_major):
    def rank(raw, kernel, head_major):
        shape = (-1, 2, kernel, 8) if head_major else (-1, kernel, 2, 8)
        cache = raw.view(shape) if head_major else raw.view(shape).transpose(1, 2)
        tensors, attention = recipes.in_kernel_blocks(cache, 0, 6, range(2), 2)
        state = Tensor(raw[:, :100], "block element", layers=1, roles="state0", group=1)
        return cache, ([*tensors, state], attention, Group(recurrent=True, shares_blocks_with=0))

    def rows(cache, blocks):
        by_token = cache.transpose(1, 2).reshape(6, -1, 2, 8)
        return by_token[blocks].flatten(0, 1)[:29]

    source, target = noise(6, 16 * 2 * 8), zeros(6, 24 * 2 * 8)
    (ours, ctx), (theirs, gen) = rank(source, 4, True), rank(target, 8, head_major)
    move(ctx, gen, 29, [[3, 5], [4]], [[1, 0], [2]])
    assert torch.equal(rows(ours, [3, 5]), rows(theirs, [1, 0]))
    assert torch.equal(target[2, :100], source[4, :100])
    assert target.count_nonzero() == 29 * 2 * 8 + 100


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("taps_innermost", [(a, b) for a in (False, True) for b in (False, True)])
def test_convolution_state_in_either_order_under_unequal_tp(groups, taps_innermost):
    totals = [48, groups * 8, groups * 8]
    model = [noise(3, total) for total in totals]

    def rank(index, tp, innermost):
        shares = [range(index * total // tp, (index + 1) * total // tp) for total in totals]
        held = shares if groups > 1 else [shares[0], range(8), range(8)]
        values = torch.cat([model[n][:, it.start : it.stop] for n, it in enumerate(held)], dim=1)
        channels = values.shape[1]
        state = zeros(2, channels, 3).transpose(1, 2) if innermost else zeros(2, 3, channels)
        return state, values, recipes.convolution(state, 0, list(zip(held, totals, strict=True)))

    source, values, ctx = rank(1, 2, taps_innermost[0])
    source[1] = values
    for index in (2, 3):
        target, expected, gen = rank(index, 4, taps_innermost[1])
        move(ctx, gen, 10, [1], [0])
        assert torch.equal(target[0], expected) and not target[1].any()


@pytest.mark.parametrize("run", [1, 2, 8])
def test_token_interleaved_context_parallelism(run):
    tokens, size, ranks, blocks = 53, 8, 3, [4, 0, 2]
    source = noise(6, 16, 12)
    ctx = [Tensor(source, "block token element", layers=0, roles="latent")], Group()
    for rank in range(ranks):
        target, expected = zeros(6, size, 12), zeros(6, size, 12)
        table = recipes.interleaved_table(blocks, size, tokens, run, rank, ranks)
        move(ctx, recipes.interleaved(target, 0, run, rank, ranks), tokens, range(4), table)
        mine = [token for token in range(tokens) if token // run % ranks == rank]
        for slot, token in enumerate(mine):
            expected[blocks[slot // size], slot % size] = source[token // 16, token % 16]
        assert torch.equal(target, expected)


@pytest.mark.parametrize("prompt", [17, 25, 27])
def test_a_window_where_decode_runs_the_last_token_again(prompt):
    window, source = 10, noise(8, 4, 12)
    table = list(range(-(-prompt // 4)))

    def is_right(tokens, blocks, **group):
        target = zeros(8, 4, 12)
        ctx, gen = (
            ([Tensor(it, "block token element", layers=0, roles="latent")], Group(**group))
            for it in (source, target)
        )
        move(ctx, gen, tokens, blocks, blocks)
        attended = slice(prompt - window, prompt - 1)
        return torch.equal(source.view(-1, 12)[attended], target.view(-1, 12)[attended])

    assert is_right(*recipes.without_last_token(prompt, table, 4), window=window)
    assert is_right(prompt, table, window=window + 1)
    assert not is_right(prompt, table, window=window)
    on_an_edge = (prompt - window + 1) % 4 == 0
    assert is_right(prompt, table, window=window, whole_blocks=True) != on_an_edge


@pytest.mark.parametrize(
    ("group", "why"),
    [
        ({"tokens_per_entry": 0}, "tokens_per_entry is 0"),
        ({"tokens_per_entry": -1}, "tokens_per_entry: a number is negative"),
        ({"tokens_per_entry": 1 << 24}, "tokens_per_block is"),
        ({"tokens_per_entry": 4, "tokens_per_block": 8}, "length 8 entries of 4 tokens"),
        ({"tokens_per_entry": 4, "recurrent": True}, "recurrent state"),
    ],
)
def test_entries_that_cannot_be_right_are_refused(group, why):
    tensor = Tensor(zeros(2, 8, 4), "block token element", layers=0, roles="latent")
    with pytest.raises(kvferry.InvalidInput, match=why):
        Pool([tensor], [Group(**group)])
