"""Saves a small random model for an engine's tests. Token n is the word `wn`."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers


def save_random(family, settings, folder, seed):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    vocabulary = {f"w{it}": it for it in range(settings["vocab_size"])}
    words = Tokenizer(models.WordLevel(vocabulary, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
