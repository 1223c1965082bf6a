"""The models of the accuracy tests, and their one decode loop.

A cache is a tensor [layer, role, head, token, element]. MLA has one role and one head.
"""

import functools

import torch

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 48
WINDOW = 40
STORY = (
    "The old lighthouse keeper climbed ninety steps each evening, trimmed his lamp, and watched "
    "fishing boats return past jagged rocks while gulls circled above the grey harbour. One winter "
    "night a strange ship appeared with torn sails, no crew, and seven locked chests on deck."
)
SMALL = {
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "initializer_range": 0.2,
}
LATENT, ROPE = 48, 16


def in_second_group(layer):
    return layer % 8 == 1


@functools.cache
def load(name, device):
    """The model and its prompt. "+window" gives the second group's layers a sliding window."""
    import transformers as hf

    def windowed(settings):
        kinds = ["full_attention", "sliding_attention"]
        types = [kinds[in_second_group(it)] for it in range(settings["num_hidden_layers"])]
        return hf.MinistralConfig(**settings, layer_types=types, sliding_window=WINDOW)

    torch.manual_seed(0)
    prompt = torch.randint(SMALL["vocab_size"], (75,)).tolist()
    grouped = SMALL | {"num_key_value_heads": 4, "head_dim": 16}
    if name == "distilgpt2":
        source, options = "distilbert/distilgpt2", {}
        prompt = hf.AutoTokenizer.from_pretrained(source).encode(f"{STORY}\n{STORY}\nThe old")
    elif name.startswith("smollm2"):
        source, options = SMOL, {}
        chat = [{"role": "user", "content": f"Continue this story. {STORY}"}]
        tokenizer = hf.AutoTokenizer.from_pretrained(source)
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        if name.endswith("+window"):
            settings = hf.AutoConfig.from_pretrained(source).to_dict()
            del settings["model_type"]
            options = {"config": windowed(settings)}
    else:
        latent = {"kv_lora_rank": LATENT, "qk_rope_head_dim": ROPE, "qk_nope_head_dim": 16}
        latent |= {"v_head_dim": 16, "q_lora_rank": 32, "num_key_value_heads": 8}
        config = {
            "llama": lambda: hf.LlamaConfig(**grouped),
            "llama+window": lambda: windowed(grouped),
            "mla": lambda: hf.DeepseekV3Config(**SMALL, **latent, first_k_dense_replace=4),
        }[name]()
        model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        return model.to(device, torch.bfloat16).eval(), prompt
    model = hf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **options)
    return model.to(device), prompt


@torch.no_grad()
def step(model, tokens, cache):
    output = model(torch.tensor([tokens], device=model.device), past_key_values=cache)
    return int(output.logits[0, -1].argmax())


def greedy(model, first, cache):
    tokens = [first]
    while len(tokens) < NEW_TOKENS:
        tokens.append(step(model, tokens[-1:], cache))
    return tokens


def prefill(name, device):
    """The prompt's cache, and the tokens that this process decodes from it."""
    from transformers import DynamicCache

    (model, prompt), cache = load(name, device), DynamicCache()
    first, axis = step(model, prompt, cache), -1 if name == "mla" else 0
    stacked = torch.stack([torch.cat([layer.keys, layer.values], axis) for layer in cache.layers])
    return stacked, greedy(model, first, cache)


def decode(name, device, stacked, first):
    from transformers import DynamicCache

    model, _ = load(name, device)
    sizes, axis = ([LATENT, ROPE], -1) if name == "mla" else (1, 0)
    return greedy(model, first, DynamicCache([it.split(sizes, axis) for it in stacked.to(device)]))
