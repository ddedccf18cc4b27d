"""The words, text and tokenizer that `lowcast calibrate` is tested on."""

import numpy as np
import tokenizers
import torch
import transformers

WORDS = ["<s>", "</s>", "?", *(f"w{number}" for number in range(60)), "é", "user"]
TINY = {"vocab_size": len(WORDS), "num_attention_heads": 2, "num_hidden_layers": 2}
LINES = [" ".join(np.random.default_rng(seed).choice(WORDS[3:], 25)) for seed in range(8)]
TEXT = "\n".join(LINES)
OUTLIER = "model.layers.1.mlp.down_proj"


def save_tokenizer(folder):
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="?")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    template = "<s> {% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}</s>"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template=template
    ).save_pretrained(folder)


def ids(text):
    return [WORDS.index(word) for word in text.split()]


def inputs_of(model, batches):
    """By layer, all that a Linear or a Conv1D was given."""
    seen = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | transformers.Conv1D):
            module.register_forward_pre_hook(
                lambda _, args, name=name: seen.setdefault(name, []).append(args[0].flatten())
            )
    with torch.no_grad():
        for batch in batches:
            model(torch.tensor([batch]))
    return {name: torch.cat(parts).numpy() for name, parts in seen.items()}
