"""Writes text to calibrate on, to tune on and to test on. No two sets share a document.

Each record is exactly one window of the model's tokens, so every tool that reads a set runs the
same windows. The kinds of text take turns, so the start of a set is as varied as the whole.
"""

import argparse
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import transformers

import text_sources

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 256
TOKENS = {"calibration": 147_456, "tuning": 16_384, "test": 32_768}
# The documents of each kind are dealt to the sets in this order.
_DEAL = ("calibration", "test", "calibration", "calibration", "tuning", "calibration")
_PASSAGE = 1500  # Characters, which nearly always hold more than a window.


def write(model: str, folder: Path) -> None:
    """Writes NAME.jsonl for each set."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    kinds = [[text for text in kind if len(text) > _PASSAGE] for kind in text_sources.documents()]
    folder.mkdir(parents=True, exist_ok=True)
    for name, tokens in TOKENS.items():
        turns = _in_turns(_windows(tokenizer, _share(kind, name)) for kind in kinds)
        texts = list(itertools.islice(turns, tokens // LENGTH))
        if len(texts) * LENGTH < tokens:
            raise ValueError(f"the {name} text has only {len(texts) * LENGTH} tokens of {model}")
        lines = (f"{json.dumps({'text': text})}\n" for text in texts)
        (folder / f"{name}.jsonl").write_text("".join(lines))


def _share(documents: list[str], name: str) -> list[str]:
    return [text for text, dealt in zip(documents, itertools.cycle(_DEAL)) if dealt == name]


def _windows(tokenizer: Any, documents: list[str]) -> Iterator[str]:
    room = LENGTH - tokenizer.num_special_tokens_to_add()
    for passage in _in_turns(_passages(document) for document in documents):
        text = tokenizer.decode(tokenizer(passage, add_special_tokens=False).input_ids[:room])
        # A cut may fall inside a character, or leave text that is split in another way.
        if passage.startswith(text) and len(tokenizer(text).input_ids) == LENGTH:
            yield text


def _passages(document: str) -> Iterator[str]:
    """Each starts at a word."""
    while len(document) > _PASSAGE:
        passage, _, rest = document[:_PASSAGE].rpartition(" ")
        yield passage.strip()
        document = (rest if passage else "") + document[_PASSAGE:]


def _in_turns(sources: Iterable[Iterator[str]]) -> Iterator[str]:
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*sources)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL, help="whose tokens the windows are cut to")
    arguments = parser.parse_args()
    write(arguments.model, arguments.folder)


if __name__ == "__main__":
    main()
