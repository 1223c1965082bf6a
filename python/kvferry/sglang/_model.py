"""Reads from SGLang's configuration what it serves, and refuses what kvferry cannot move."""

import hashlib
import json
from pathlib import Path
from typing import Any

from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.mamba_utils import Mamba2StateShape
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_disagg, get_model, get_parallel, get_spec

from .._settings import invalid
from .._weights import checkpoint
from ._pages import Model, Section

# `Config.model` may have 512 bytes.
_NAME_BYTES = 440


def check_features(scheduler: Any, is_mla: bool) -> None:
    """SGLang itself refuses several more, to every back end that it does not know."""
    parallel = get_parallel()
    refused = {
        "--enable-hisparse": scheduler.enable_hisparse,
        "--disaggregation-enable-kv-checksum; its own setting is checksums": (
            get_disagg().disaggregation_enable_kv_checksum
        ),
        "decode context parallelism": parallel.attn_dcp_size > 1,
        "attention context parallelism without MLA": parallel.attn_cp_size > 1 and not is_mla,
        # Stages wake one after another, so they cannot start a team together.
        "--enable-memory-saver with PP": scheduler.server_args.enable_memory_saver
        and parallel.pp_size > 1,
        "SGLANG_RUST_SERVER with DP": envs.SGLANG_RUST_SERVER.get() and parallel.num_dp_ranks > 1,
    }
    for feature, is_on in refused.items():
        if is_on:
            raise invalid(f"kvferry does not support {feature}")


def describe(scheduler: Any, has_draft: bool) -> Model:
    config, parallel = scheduler.model_config, get_parallel()
    draft_heads = 0
    if has_draft:
        draft = ModelConfig.from_server_args(
            scheduler.server_args,
            model_path=get_spec().speculative_draft_model_path,
            model_revision=get_spec().speculative_draft_model_revision,
            is_draft_model=True,
        )
        draft_heads = draft.get_total_num_kv_heads()
    recurrent = mambaish_config(config)
    return Model(
        tp_rank=parallel.attn_tp_rank,
        tp_size=parallel.attn_tp_size,
        layers=config.num_hidden_layers,
        heads=config.get_total_num_kv_heads(),
        window_heads=config.get_swa_num_kv_heads(1),
        draft_heads=draft_heads,
        window=scheduler.sliding_window_size,
        convolution=sections(recurrent.mamba2_cache_params.shape, recurrent) if recurrent else (),
    )


def sections(shape: Any, config: Any) -> list[Section]:
    """How TP cuts a convolution state. Empty if that is not known."""
    if totals := getattr(shape, "conv_shard_groups", None):
        return [Section(it) for it in totals]
    if type(shape) is not Mamba2StateShape or len(shape.conv) != 1:
        return []
    if shape.conv_dim == shape.intermediate_size:
        return [Section(shape.conv_dim)]
    # Mamba 2's x, B and C. The shape counts the copies of a group that several ranks hold.
    groups = getattr(config, "mamba_n_groups", None) or getattr(config, "n_groups", None)
    if not groups:
        return []
    return [Section(shape.intermediate_size), *[Section(groups, shape.state_size)] * 2]


def identity(config: Any, weights: str | None) -> str:
    """The text by which two servers tell whether one can use the other's cache."""
    if weights is None:
        if get_model().load_format == "dummy":
            weights = f"random for {config.model_path}"
        else:
            weights = checkpoint(config.model_path, config.revision, get_model().download_dir)
        if config.quantization:
            weights += f" as {config.quantization}"
    # Keys are cached with their positions applied.
    rope = {key: it for key, it in config.hf_text_config.to_dict().items() if "rope" in key}
    # An fp8 cache is stored divided by these scales.
    file = get_model().quantization_param_path
    scales = json.loads(Path(file).read_bytes()) if file else None
    details = json.dumps([weights, rope, scales], sort_keys=True, default=str)
    name = weights.encode()[:_NAME_BYTES].decode(errors="ignore")
    digest = hashlib.sha256(details.encode()).hexdigest()[:12]
    return f"SGLang; weights {name}; RoPE and scales {digest}"
