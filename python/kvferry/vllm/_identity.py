"""The text by which two servers tell whether one can use the other's cache."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence

import vllm
from vllm.config import ModelConfig, VllmConfig

from .._weights import checkpoint
from ._pages import Attention, State

# `Config.model` may have 512 bytes, and the digest follows.
_READABLE_BYTES = 480


def in_order(layers: Iterable[Attention | State]) -> list[Attention | State]:
    """Each layer once, in an order that depends on neither the sharding nor the grouping."""
    by_name = {layer.name: layer for layer in layers}
    padded = {re.sub(r"\d+", lambda it: it[0].zfill(8), name): name for name in by_name}
    return [by_name[padded[it]] for it in sorted(padded)]


def weights(config: VllmConfig) -> str:
    """Names the model's weights, and those of a drafter that has a cache."""
    name = _weights(config.model_config, config)
    if config.model_config.quantization:
        name += f" as {config.model_config.quantization}"
    drafts = config.speculative_config
    if drafts and (drafts.use_eagle() or drafts.uses_draft_model()):
        name += f" with {drafts.method} {_weights(drafts.draft_model_config, config)}"
    return name


def identity(config: VllmConfig, weights: str, layers: Sequence[Attention | State]) -> str:
    """Short enough to be sent, and readable, since a refusal shows both sides' texts."""
    model = config.model_config
    release = ".".join(vllm.__version__.split(".")[:2])
    formats = sorted({layer.format for layer in layers})
    text = f"vLLM {release}; weights {weights}; {'; '.join(formats)}"
    # Keys are cached with their positions applied.
    rope = {key: it for key, it in model.hf_text_config.to_dict().items() if "rope" in key}
    if (terms := rope.get("rope_parameters") or {}).get("rope_type") == "longrope":
        # vLLM chooses between its two sets of factors by this.
        rope["is_long"] = model.max_model_len > terms["original_max_position_embeddings"]
    details = [text, rope, [(layer.name, layer.format) for layer in layers]]
    digest = hashlib.sha256(json.dumps(details, sort_keys=True, default=str).encode()).hexdigest()
    readable = text.encode()[:_READABLE_BYTES].decode(errors="ignore")
    return f"{readable}; layers and RoPE {digest[:12]}"


def _weights(model: ModelConfig, config: VllmConfig) -> str:
    source: str = model.model_weights or model.model
    if config.load_config.load_format == "dummy":
        return f"random for {source}"
    return checkpoint(source, model.revision, config.load_config.download_dir)
