"""PyTorch in place of the compiled kernels that SGLang lacks on this CPU."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from sglang.srt.distributed.parallel_state import GroupCoordinator
from sglang.srt.layers.attention.mamba import mamba
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.models.deepseek_common import attention_backend_handler as mla


def convolve_step(x, states, weight, bias, activation, conv_state_indices):
    slots = conv_state_indices.long()
    taps = torch.cat([states[slots], x[..., None]], -1)
    states[slots] = taps[..., 1:]
    return F.silu((taps * weight).sum(-1) + bias)


def convolve(x, weight, bias, conv_states, has_initial_state, cache_indices, query_start_loc, **_):
    outputs = []
    for row, (start, end) in enumerate(pairwise(query_start_loc.tolist())):
        state = conv_states[cache_indices[row]]
        if has_initial_state is None or not has_initial_state[row]:
            state.zero_()
        taps = torch.cat([state, x[:, start:end]], -1)
        state.copy_(taps[:, -state.shape[1] :])
        outputs.append(F.conv1d(taps, weight[:, None], bias, groups=len(weight)))
    return F.silu(torch.cat(outputs, -1))


def _step(state, x, dt, a, b, c, d):
    """One token of Mamba 2. `state` is [head, channel, state]; `dt`, `a` and `d` are by head."""
    b, c = (it.repeat_interleave(len(x) // len(it), 0)[:, None] for it in (b, c))
    state.mul_((dt * a).exp()[:, None, None]).add_((dt[:, None] * x)[..., None] * b)
    return (state * c).sum(-1) + d[:, None] * x


def scan(x, dt, a, b, c, D, dt_bias, cu_seqlens, initial_states, out, **_):
    dt, states = F.softplus(dt[0] + dt_bias), initial_states
    if states is None:
        states = torch.zeros(len(cu_seqlens) - 1, *x.shape[2:], b.shape[-1])
    for state, span in zip(states, pairwise(cu_seqlens.tolist()), strict=True):
        for at in range(*span):
            out[0, at] = _step(state, x[0, at], dt[at], a, b[0, at], c[0, at], D)
    return None, states, None


def scan_step(states, x, dt, a, b, c, d, dt_bias, state_batch_indices, out, **_):
    dt = F.softplus(dt + dt_bias)[..., 0]
    for at, slot in enumerate(state_batch_indices.tolist()):
        out[at] = _step(states[slot], x[at], dt[at], a[:, 0, 0], b[at], c[at], d[:, 0])


mamba.causal_conv1d_fn = mamba.causal_conv1d_fn_triton = convolve
mamba.causal_conv1d_update = mamba.causal_conv1d_update_triton = convolve_step
mamba.mamba_chunk_scan_combined, mamba.selective_state_update = scan, scan_step
# This back end reads keys from the cache alone, so MLA must not expand them for prefill.
mla.AttentionBackendRegistry.register("torch_native", mla._dispatch_mla_subtype)
GroupCoordinator.all_to_all_single = GroupCoordinator._all_to_all_single
# Attention DP pads its batches with this length.
TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1
# The overlap scheduler runs on a CPU, but for this one use of CUDA before it sends a cached prefix.
torch.cuda.Event = torch.cpu.Event
# Every recurrent model imports the kernels of gated delta nets.
for name in (
    "fused_sigmoid_gating_delta_rule_update_cpu",
    "fused_gdn_gating_cpu",
):
    setattr(torch.ops.sgl_kernel, name, None)
