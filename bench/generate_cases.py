"""Generates with a 4-bit model whose weights stay packed, beside the float model in transformers.

The table is printed, and goes in docs/guides/run.md.
"""

import argparse
import gc
import json
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

import lowcast
import lowcast.torch
import report
import text_sets
from lowcast import checkpoint
from lowcast.checkpoint._forward.heap import Heap
from lowcast.torch._generation import weight_bytes
from processes import BUILD
from report import Row
from timing import THREADS

PAGE = Path(__file__).parents[1] / "docs/guides/run.md"
_TEXT = BUILD / "generate-text/test.jsonl"
_SCHEME = "w4a16"
_SOURCE, _DEQUANTIZED = "The source, in float32", "`w4a16`, dequantized to float32"
_PACKED: dict[str, dict[str, Any]] = {
    "**`from_pretrained`**": {},
    'With `embeddings="int8"`': {"embeddings": "int8"},
    'With `activations="float"`': {"activations": "float"},
    'With `activations="int8"`': {"activations": "int8"},
    'With `dtype="bfloat16"`': {"dtype": "bfloat16"},
}
_PROMPT_TOKENS, _REPLY_TOKENS = 16, 32
# An OpenMP pool keeps spinning after its call.
_PAUSE = 0.05


class _Clock:
    """A streamer that notes when each token comes. The first call brings the prompt."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def tokens_per_second(models: Sequence[Any], prompt: torch.Tensor, turns: int) -> list[float]:
    """The median of each model's replies, from the first token to the last."""
    speeds: list[list[float]] = [[] for _ in models]
    lengths = {"min_new_tokens": _REPLY_TOKENS, "max_new_tokens": _REPLY_TOKENS}
    for _ in range(turns):
        for model, found in zip(models, speeds, strict=True):
            time.sleep(_PAUSE)
            clock, mask = _Clock(), torch.ones_like(prompt)
            model.generate(prompt, attention_mask=mask, do_sample=False, streamer=clock, **lengths)
            found.append((_REPLY_TOKENS - 1) / (clock.times[-1] - clock.times[1]))
    return [statistics.median(found) for found in speeds]


def divergences(models: Sequence[Any], windows: Sequence[torch.Tensor]) -> list[float]:
    """The mean KL divergence of each from the first."""
    sums = [0.0] * len(models)
    for window in windows:
        logs = (model(window).logits[0].float().log_softmax(-1) for model in models)
        source = next(logs)
        for index, own in enumerate(logs, 1):
            sums[index] += float((source.exp() * (source - own)).sum(-1).mean())
    return [total / len(windows) for total in sums]


def peak_of_loading(folder: Path) -> int:
    """The bytes by which the process grows at most. It needs Linux."""

    def status(key: str) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0])

    lowcast.torch.from_pretrained(folder)  # It imports the model's code.
    gc.collect()
    Heap().trim()
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before = status("VmRSS")
    lowcast.torch.from_pretrained(folder)
    return status("VmHWM") - before


def measure(folder: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    packed, decoded = folder / _SCHEME, folder / "float"
    file_bytes = checkpoint.quantize(text_sets.MODEL, packed, _SCHEME).output_bytes
    checkpoint.dequantize(packed, decoded, dtype="float32")
    load = transformers.AutoModelForCausalLM.from_pretrained
    models = {_SOURCE: load(text_sets.MODEL, dtype=torch.float32), _DEQUANTIZED: load(decoded)}
    for title, options in list(_PACKED.items())[: arguments.rows]:
        models[title] = lowcast.torch.from_pretrained(packed, **options)
    windows = _windows(arguments.text, arguments.windows)
    with torch.no_grad():
        kls = divergences(list(models.values()), windows)
    speeds = tokens_per_second(
        list(models.values()), windows[0][:, :_PROMPT_TOKENS], arguments.turns
    )

    yield (
        "Model",
        "Tokens/s",
        "Over float32",
        "Weights, MB",
        "Over the files",
        "KL",
        "Over dequantized",
    )
    for (title, model), speed, kl in zip(models.items(), speeds, kls, strict=True):
        size, is_source = weight_bytes(model), title == _SOURCE
        memory = f"{size / 1e6:.0f}", "" if is_source else f"{size / file_bytes:.2f}x"
        quality = ("0", "") if is_source else (f"{kl:.4f}", f"{kl / kls[1]:.3f}x")
        yield title, f"{speed:.1f}", f"{speed / speeds[0]:.2f}x", *memory, *quality


def _windows(text: Path, count: int) -> list[torch.Tensor]:
    if text == _TEXT and not text.exists():
        text_sets.write(text_sets.MODEL, text.parent)
    tokenizer = transformers.AutoTokenizer.from_pretrained(text_sets.MODEL)
    texts = (json.loads(line)["text"] for line in text.read_text().splitlines()[:count])
    return [tokenizer(each, return_tensors="pt").input_ids for each in texts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, default=_TEXT, help="a test.jsonl that text_sets.py has written")
    add("--windows", type=int, default=16, help="of the text, for the divergence")
    add("--turns", type=int, default=7, help="replies of each model, for the speed")
    add("--rows", type=int, default=len(_PACKED), help="how many of the packed models to measure")
    arguments = parser.parse_args()

    lowcast.set_num_threads(THREADS)
    torch.set_num_threads(THREADS)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        header, *rows = measure(Path(folder), arguments)
        peak = peak_of_loading(Path(folder, _SCHEME))
    setting = (
        f"{report.processor()}, {THREADS} threads on {lowcast.active_target()}. torch "
        f"{torch.__version__}, transformers {transformers.__version__}. KL is measured on "
        f"{arguments.windows * text_sets.LENGTH:,} tokens. While it loads the checkpoint, "
        f"`from_pretrained` takes {peak / 1e6:.0f} MB at most."
    )
    print(text := f"{setting}\n\n{report.table(header, rows)}")
    report.put_on_page("generate", text, PAGE)


if __name__ == "__main__":
    main()
