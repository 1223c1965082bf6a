"""vLLM's CPU worker, with PyTorch in place of the compiled kernels that PyPI's wheel lacks.

Attention pages are laid out as on a GPU: [block, head, token, key then value], in any of vLLM's
physical orders. The scheduler, cache manager, model runner and models are vLLM's own.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from vllm import _custom_ops
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.models import registry
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker import cpu_worker


class Attention(CPUAttentionBackendImpl):
    def do_kv_cache_update(self, layer, key, value, pages, slots):
        size = pages.shape[2]
        pages[slots // size, :, slots % size] = torch.cat([key, value], -1)[: len(slots)]

    def forward(self, layer, query, key, value, pages, batch, output, **_):
        if batch is None:
            return output
        size, spans = pages.shape[2], pairwise(batch.query_start_loc.tolist())
        rows = zip(spans, batch.seq_lens.tolist(), batch.block_table, strict=True)
        for (start, end), length, table in rows:
            window = self.sliding_window if self.sliding_window > 0 else length
            first = length - (end - start)
            # Whole blocks are read and then masked, as on a GPU, so a stray NaN in one shows.
            blocks = range(max(0, first - window + 1) // size, -(-length // size))
            seen = pages[table[blocks.start : blocks.stop].long()].transpose(0, 1).flatten(1, 2)
            age = torch.arange(first, length)[:, None] - torch.arange(
                blocks.start * size, blocks.stop * size
            )
            output[start:end] = F.scaled_dot_product_attention(
                query[None, start:end].transpose(1, 2),
                *seen[None].chunk(2, -1),
                attn_mask=(age >= 0) & (age < window),
                scale=self.scale,
                enable_gqa=True,
            )[0].transpose(0, 1)
        return output


class Backend(CPUAttentionBackend):
    @staticmethod
    def get_impl_cls():
        return Attention

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec=None):
        return [MultipleOf(16)]

    @classmethod
    def supported_kv_cache_layouts(cls):
        return tuple(KVCacheLayout)


def compute_slot_mapping_kernel_impl(starts, positions, tables, slots, size):
    rows = torch.repeat_interleave(starts.diff().long())
    positions = positions[: len(rows)]
    slots[: len(rows)] = tables[rows, positions // size] * size + positions % size


def mla_decode_kvcache(output, query, pages, scale, tables, lengths):
    for row, length in enumerate(lengths.tolist()):
        latents = pages[tables[row, : -(-length // pages.shape[1])].long()].flatten(0, 1)[:length]
        weights = (query[row] @ latents.T * scale).softmax(-1)
        output[row] = weights @ latents[:, : output.shape[-1]]


def causal_conv1d_update_cpu_vec(x, states, weight, bias, activation, slots, *_):
    slots = slots.flatten().long()
    taps = torch.cat([states[slots], x[..., None]], -1)
    states[slots] = taps[..., 1:]
    return F.silu((taps * weight).sum(-1) + bias)


def _mamba_step(state, x, dt, a, b, c, d):
    """One token of Mamba 2. `state` is [head, channel, state], and `dt` and `a` are by head."""
    b, c = (it.repeat_interleave(len(x) // len(it), 0)[:, None] for it in (b, c))
    state.mul_((dt * a).exp()[:, None, None]).add_((dt[:, None] * x)[..., None] * b)
    return (state * c).sum(-1) + d[:, None] * x


def mamba_chunk_scan_fwd_cpu(output, states, x, dt, a, b, c, d, z, starts):
    for state, span in zip(states, pairwise(starts.tolist()), strict=True):
        for at in range(*span):
            output[at] = _mamba_step(state, x[at], dt[at], a, b[at], c[at], d)


def selective_state_update_cpu(
    states, x, dt, a, b, c, d, z, bias, _, slots, __, ___, output, *rest
):
    dt = F.softplus(dt + bias)[..., 0]
    for at, slot in enumerate(slots.flatten().tolist()):
        output[at] = _mamba_step(states[slot], x[at], dt[at], a[:, 0, 0], b[at], c[at], d[:, 0])


def init_cpu_memory_env(nodes):
    pass


def greedy_argmax(logits):
    return logits.argmax(-1)


def fused_gumbel_argmax(logits, seeds):
    return logits.softmax(-1).multinomial(1)[:, 0]


for kernel in (
    compute_slot_mapping_kernel_impl,
    mla_decode_kvcache,
    causal_conv1d_update_cpu_vec,
    mamba_chunk_scan_fwd_cpu,
    selective_state_update_cpu,
    init_cpu_memory_env,
    greedy_argmax,
    fused_gumbel_argmax,
):
    setattr(torch.ops._C, kernel.__name__, kernel)
_custom_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
register_backend(AttentionBackendEnum.CPU_ATTN, f"{__name__}.Backend")
# It asks for checkpoints from inside a chunk, which the CPU's scan does not give.
del MambaMixer2.get_kv_cache_spec
# vLLM would import itself again, in a new process, to look at each model's class.
registry._run_in_subprocess = lambda inspect: inspect()
# Each data-parallel rank would want a NUMA node of its own.
cpu_worker.get_visible_memory_node = lambda _: [0]


class Worker(cpu_worker.CPUWorker):
    def compile_or_warm_up_model(self):
        # Eager mode skips the trial run, which is where a later pipeline stage gets its inputs.
        runner = self.model_runner
        runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
            runner.max_num_tokens, self.model_config.dtype, self.device
        )
        return super().compile_or_warm_up_model()
