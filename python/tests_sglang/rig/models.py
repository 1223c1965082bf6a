"""Small random models, one for each kind of cache. Token n is the word `wn`."""

from tiny_models import save_random

VOCABULARY = 512

# The weights are large enough for every cached token to sway the output.
_COMMON = dict(
    vocab_size=VOCABULARY,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=4,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=32,
    max_position_embeddings=2048,
    initializer_range=0.2,
)
_KINDS = dict(
    gqa=("qwen3", {}),
    # At 64 KiB a token, a long prompt is more than the kernel's socket buffers hold.
    wide=("qwen3", dict(num_key_value_heads=8, head_dim=256, initializer_range=0.1)),
    window=(
        "olmo2",
        dict(
            hidden_size=256,
            initializer_range=0.1,
            sliding_window=32,
            layer_types=["sliding_attention", "full_attention"] * 2,
            is_hybrid_swa=True,
            hybrid_layer_pattern=[1, 0] * 2,
        ),
    ),
    mla=(
        "deepseek_v2",
        dict(
            num_hidden_layers=2,
            num_key_value_heads=8,
            first_k_dense_replace=2,
            moe_layer_freq=1,
            q_lora_rank=None,
            kv_lora_rank=64,
            qk_rope_head_dim=32,
            qk_nope_head_dim=32,
            v_head_dim=32,
            # The only kind that SGLang has for MLA on a CPU.
            rope_parameters=dict(rope_type="yarn", factor=2.0, rope_theta=1e4),
        ),
    ),
    mamba=(
        "falcon_h1",
        dict(
            num_hidden_layers=2,
            mamba_d_ssm=128,
            mamba_n_heads=8,
            mamba_d_head=16,
            mamba_n_groups=2,
            mamba_d_state=16,
        ),
    ),
)


def save(kind, folder, seed=0):
    family, changes = _KINDS[kind]
    save_random(family, _COMMON | changes, folder, seed)
