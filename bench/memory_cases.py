"""Finds the peak memory of `lowcast quantize --data` on random weights in real models' shapes.

It fails if a peak is over the limit, or if depth or the amount of text moves it by over a tenth.
The figures go in docs/reference/quality.md. It needs Linux and 10 GB free under build/.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import checkpoint_data
import processes
import report
import text_sets
from quality_cases import PAGE
from quality_runs import GROUP_SIZE, TOKENS
from timing import THREADS

_SPREAD = 1.1


class Case(NamedTuple):
    blocks: int
    tokens: int


class Shapes(NamedTuple):
    config: dict[str, Any]
    cases: tuple[Case, ...]
    limit_mib: int


class Peak(NamedTuple):
    mib: float
    estimate_mib: float
    fitted: str
    """A layer that is only rounded takes less memory, so the table says how many were not."""


def _config(
    kind: str, hidden: int, inner: int, heads: int, keys: int, **more: Any
) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": inner}
    attention = {"num_attention_heads": heads, "num_key_value_heads": keys}
    return {"model_type": kind, "tie_word_embeddings": True, **sizes, **attention, **more}


MODELS = {
    "llama-3-8b": Shapes(
        _config("llama", 4096, 14336, 32, 8, vocab_size=128_256, tie_word_embeddings=False),
        (Case(1, 2048), Case(3, 2048), Case(1, 20_480)),
        6144,
    ),
    "qwen2.5-0.5b": Shapes(
        _config("qwen2", 896, 4864, 14, 2, vocab_size=151_936), (Case(2, TOKENS),), 1536
    ),
    "gemma-3-270m": Shapes(
        _config("gemma3_text", 640, 2048, 4, 1, vocab_size=262_144, head_dim=256),
        (Case(2, TOKENS),),
        1536,
    ),
}


def write_model(folder: Path, config: dict[str, Any], blocks: int) -> None:
    full = transformers.AutoConfig.for_model(**config, num_hidden_layers=blocks)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(full)
    full.architectures = [type(model).__name__]
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    checkpoint_data.write(folder, [shapes], json.loads(full.to_json_string()))
    transformers.AutoTokenizer.from_pretrained(text_sets.MODEL).save_pretrained(folder)


def measure(shapes: Shapes, case: Case, work: Path, data: Path) -> Peak:
    source = work / "source"
    write_model(source, shapes.config, case.blocks)
    command = (
        *("quantize", source, work / "output", "--scheme", "w4a16", "--group-size", GROUP_SIZE),
        *("--data", data, "--tokens", case.tokens, "--length", text_sets.LENGTH, "--json"),
    )
    plan = json.loads(processes.lowcast(*command, "--dry-run").printed)
    run = processes.lowcast(*command)
    layers = json.loads(run.printed)["layers"]
    fitted = f"{sum(layer['fitted'] for layer in layers)} of {len(layers)}"
    shutil.rmtree(work)
    return Peak(run.peak_mib, plan["fitting"]["memory_bytes"] / 2**20, fitted)


def faults(name: str, peaks: list[float]) -> Iterator[str]:
    if max(peaks) > MODELS[name].limit_mib:
        yield f"{name}: {max(peaks):.0f} MiB is over the limit of {MODELS[name].limit_mib} MiB"
    if max(peaks) > _SPREAD * min(peaks):
        yield f"{name}: the peaks differ by {max(peaks) / min(peaks) - 1:.0%}"


def _peaks(name: str, folder: Path) -> dict[Case, Peak]:
    """Each is measured unless the folder has a record of it."""
    data = folder / "calibration.jsonl"
    if not data.exists():
        text_sets.write(text_sets.MODEL, folder)
    peaks = {}
    for case in MODELS[name].cases:
        record = folder / f"{name}-{case.blocks}-{case.tokens}.json"
        if not record.exists():
            shutil.rmtree(folder / name, ignore_errors=True)
            record.write_text(json.dumps(measure(MODELS[name], case, folder / name, data)))
        peaks[case] = Peak(*json.loads(record.read_text()))
        print(f"{name}, {case}: {peaks[case].mib:.0f} MiB", file=sys.stderr, flush=True)
    return peaks


def _table(name: str, peaks: dict[Case, Peak], threads: int) -> str:
    header = "Blocks", "`--tokens`", "Peak, MiB", "Estimate, MiB", "Layers fitted"
    rows = [
        (str(blocks), f"{tokens:,}", *(f"{figure:.0f}" for figure in figures), fitted)
        for (blocks, tokens), (*figures, fitted) in peaks.items()
    ]
    caption = f"The shapes of `{name}`, on {report.processor()}. Threads: {threads}."
    return f"{caption}\n\n{report.table(header, rows)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--work", type=Path, help="keeps the figures, and reuses those in it")
    parser.add_argument("--threads", type=int, default=THREADS)
    arguments = parser.parse_args()

    processes.use_threads(arguments.threads)
    processes.BUILD.mkdir(exist_ok=True)
    found: list[str] = []
    with tempfile.TemporaryDirectory(prefix="memory-", dir=processes.BUILD) as folder:
        for name in arguments.only:
            peaks = _peaks(name, arguments.work or Path(folder))
            text = _table(name, peaks, arguments.threads)
            print(f"\n{text}", flush=True)
            if f"<!-- memory {name} -->" in PAGE.read_text():
                report.put_on_page(f"memory {name}", text, PAGE)
            found += faults(name, [peak.mib for peak in peaks.values()])
    if found:
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
