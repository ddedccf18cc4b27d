"""llm-compressor's GPTQ with its `imatrix_mse` observer, or without data its plain rounding.

It runs in that tool's environment.
"""

import argparse
import itertools
import json
from pathlib import Path

import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier

_BATCH = 4  # Windows.


def recipe(preset: str, group_size: int, head: str, *, has_data: bool) -> object:
    weights = preset_name_to_scheme(preset, ["Linear"]).weights.model_dump()
    weights["group_size"] = group_size
    if has_data:
        # Unless it is strict, an observer that has seen no inputs falls back to plain MSE.
        weights |= {"observer": "imatrix_mse", "observer_kwargs": {"strict": True}}
    group = {"targets": ["Linear"], "weights": weights}
    modifier = GPTQModifier if has_data else QuantizationModifier
    return modifier(config_groups={"group_0": group}, ignore=[head])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("output")
    parser.add_argument("--data", type=Path, required=True, help="JSONL, a window to a line")
    parser.add_argument("--windows", type=int, required=True, help="0 for plain rounding")
    parser.add_argument("--preset", required=True, help="a scheme's name in compressed-tensors")
    parser.add_argument("--group-size", type=int, required=True)
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.source)
    with arguments.data.open() as lines:
        texts = [json.loads(line)["text"] for line in itertools.islice(lines, arguments.windows)]
    windows = [{"input_ids": tokenizer(text, return_tensors="pt").input_ids[0]} for text in texts]

    # Most CPUs are much faster in float32 than in 16 bits, and lowcast computes in it too.
    stored = transformers.AutoConfig.from_pretrained(arguments.source).dtype
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.source, dtype=torch.float32)
    head = next(name for name, m in model.named_modules() if m is model.get_output_embeddings())
    oneshot(
        model=model,
        processor=tokenizer,
        recipe=recipe(arguments.preset, arguments.group_size, head, has_data=bool(windows)),
        dataset=torch.utils.data.DataLoader(windows, batch_size=_BATCH) if windows else None,
    )
    # In the source's type, so that the sizes compare.
    model.to(stored).save_pretrained(arguments.output, save_compressed=True)
    tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
