"""Small random models, one for each kind of cache. Token n is the word `wn`."""

from tiny_models import save_random

VOCABULARY = 512
WINDOW = 32

# The weights are large enough for every cached token to sway the output.
_COMMON = dict(
    vocab_size=VOCABULARY,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=4,
    num_attention_heads=8,
    num_key_value_heads=4,
    max_position_embeddings=8192,
    initializer_range=0.2,
)
_KINDS = dict(
    gqa=("llama", dict(head_dim=32)),
    window=(
        "llama",
        dict(
            head_dim=32,
            num_hidden_layers=6,
            num_key_value_heads=2,
            sliding_window=WINDOW,
            layer_types=["sliding_attention", "sliding_attention", "full_attention"] * 2,
        ),
    ),
    mla=(
        "deepseek_v2",
        dict(
            num_hidden_layers=2,
            num_key_value_heads=8,
            first_k_dense_replace=2,
            q_lora_rank=None,
            kv_lora_rank=512,
            qk_rope_head_dim=64,
            qk_nope_head_dim=32,
            v_head_dim=32,
        ),
    ),
    mamba=(
        "falcon_h1",
        dict(
            num_hidden_layers=2,
            head_dim=32,
            mamba_d_ssm=128,
            mamba_n_heads=8,
            mamba_d_head=16,
            mamba_n_groups=1,
            mamba_d_state=16,
        ),
    ),
    # 32 KiB of cache for each token, and little to compute.
    wide=("llama", dict(head_dim=128, num_key_value_heads=8)),
)


def save(kind, folder, seed=0):
    family, changes = _KINDS[kind]
    save_random(family, _COMMON | changes, folder, seed)
