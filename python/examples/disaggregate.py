"""Prefills SmolLM2 in two processes, a prompt each, and decodes both prompts in a third."""

import multiprocessing
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import kvferry

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["What is the capital of France?", "Which planet is the largest?"]
BLOCKS, BLOCK_TOKENS = 64, 16


def start() -> tuple[Any, Any, torch.Tensor, kvferry.Transceiver]:
    """Loads the model, and registers a paged cache for it."""
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    layers, heads = model.config.num_hidden_layers, model.config.num_key_value_heads
    pages = torch.zeros(layers, 2, BLOCKS, BLOCK_TOKENS, heads, model.config.head_dim)
    axes = "layer role block token head element"
    pool = kvferry.Pool([kvferry.Tensor(pages, axes, layers=range(layers), total_heads=heads)])
    transceiver = kvferry.Transceiver(pool, kvferry.Config(backends=["tcp"]))
    return model, AutoTokenizer.from_pretrained(MODEL), pages, transceiver


def allocate(tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Picks any blocks. Returns their table, and each token's block and place in it."""
    table, position = torch.randperm(BLOCKS)[: -(-tokens // BLOCK_TOKENS)], torch.arange(tokens)
    return table, table[position // BLOCK_TOKENS], position % BLOCK_TOKENS


def prefill(request: int, router: Any) -> None:
    model, tokenizer, pages, ctx = start()
    chat = [{"role": "user", "content": PROMPTS[request]}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    output = model(torch.tensor([prompt]))
    table, block, place = allocate(len(prompt))
    for kv, layer in zip(pages, output.past_key_values.layers, strict=True):
        kv[:, block, place] = torch.cat([layer.keys, layer.values]).transpose(1, 2)
    aux = kvferry.Aux(first_tokens=[int(output.logits[0, -1].argmax())])
    sending = ctx.respond_and_send_async(request, len(prompt), table, aux=aux, timeout=600)
    router.put((sending.ticket, len(prompt)))
    sending.wait()  # The blocks can be reused from here on.


def decode(router: Any) -> None:
    model, tokenizer, pages, gen = start()
    for _ in PROMPTS:
        ticket, tokens = router.get(timeout=600)
        table, block, place = allocate(tokens)
        received = gen.request_and_receive_sync(ticket, tokens, table)
        cache = DynamicCache([kv[:, block, place].transpose(1, 2).split(1) for kv in pages])
        answer = list(received.aux.first_tokens)
        while answer[-1] != tokenizer.eos_token_id and len(answer) < 24:
            logits = model(torch.tensor([answer[-1:]]), past_key_values=cache).logits
            answer.append(int(logits[0, -1].argmax()))
        print(PROMPTS[received.id], tokenizer.decode(answer, skip_special_tokens=True))


if __name__ == "__main__":
    spawn = multiprocessing.get_context("spawn")
    queue = spawn.Queue()
    for index in range(len(PROMPTS)):
        spawn.Process(target=prefill, args=(index, queue)).start()
    decode(queue)
