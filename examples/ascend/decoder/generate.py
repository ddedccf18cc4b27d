"""Generates text from a ModelSlim checkpoint, in torch_npu's calls. Without an NPU:

lowcast quantize HuggingFaceTB/SmolLM2-135M-Instruct out --scheme w8a8 --format ascend
python -m lowcast.npu examples/ascend/decoder/generate.py out "What is the capital of France?"
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from decoder import Decoder


def continuation(decoder: Decoder, prompt: list[int], count: int) -> Iterator[int]:
    """Takes the likeliest token each time."""
    start, tokens = 0, prompt
    for _ in range(count):
        token = int(decoder(tokens, start)[-1].argmax())
        yield token
        start, tokens = start + len(tokens), [token]


def encode(tokenizer: transformers.PreTrainedTokenizerBase, text: str) -> list[int]:
    if tokenizer.chat_template is None:
        return tokenizer.encode(text)
    chat = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Generates text from a ModelSlim checkpoint.")
    parser.add_argument("folder", type=Path, help="the output of lowcast quantize --format ascend")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate (32)")
    options = parser.parse_args(arguments)
    if not options.folder.is_dir():
        parser.error(f"there is no folder {str(options.folder)!r}")
    if options.tokens < 1 or not options.prompt:
        parser.error("the prompt must not be empty, and --tokens must be 1 or more")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.folder)
        prompt = encode(tokenizer, options.prompt)
        decoder = Decoder(options.folder, len(prompt) + options.tokens)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")

    streamer = transformers.TextStreamer(tokenizer, skip_special_tokens=True)
    for token in continuation(decoder, prompt, options.tokens):
        if token == tokenizer.eos_token_id:
            break
        streamer.put(torch.tensor([token]))
    streamer.end()


if __name__ == "__main__":
    main()
