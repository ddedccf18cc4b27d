"""llm-compressor's GPTQ with its `imatrix_mse` observer. It runs in that tool's environment."""

import argparse
import itertools
import json
from pathlib import Path

import torch
import transformers
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier

_BATCH = 4  # Windows.


def recipe(group_size: int, head: str) -> GPTQModifier:
    weights = {
        "num_bits": 4,
        "type": "int",
        "symmetric": True,
        "strategy": "group",
        "group_size": group_size,
        "observer": "imatrix_mse",
        # Otherwise an observer that has seen no inputs falls back to plain MSE.
        "observer_kwargs": {"strict": True},
    }
    group = {"targets": ["Linear"], "weights": weights}
    return GPTQModifier(config_groups={"group_0": group}, ignore=[head])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("output")
    parser.add_argument("--data", type=Path, required=True, help="JSONL, a window to a line")
    parser.add_argument("--windows", type=int, required=True)
    parser.add_argument("--group-size", type=int, required=True)
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.source)
    with arguments.data.open() as lines:
        texts = [json.loads(line)["text"] for line in itertools.islice(lines, arguments.windows)]
    encoded = tokenizer(texts, return_tensors="pt")
    windows = [{"input_ids": tokens} for tokens in encoded.input_ids]

    # Most CPUs are much faster in float32 than in 16 bits, and lowcast computes in it too.
    stored = transformers.AutoConfig.from_pretrained(arguments.source).dtype
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.source, dtype=torch.float32)
    head = next(name for name, m in model.named_modules() if m is model.get_output_embeddings())
    oneshot(
        model=model,
        processor=tokenizer,
        recipe=recipe(arguments.group_size, head),
        dataset=torch.utils.data.DataLoader(windows, batch_size=_BATCH),
    )
    # In the source's type, so that the sizes compare.
    model.to(stored).save_pretrained(arguments.output, save_compressed=True)
    tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
