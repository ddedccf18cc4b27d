"""Puts a real model's loss, before and after each scheme, in docs/guides/checkpoints.md.

The text is the language reference that comes with Python. Half of its topics calibrate w8a8-static,
and the other half evaluate. transformers loads each checkpoint, and quantizes the activations of
the schemes that ask for it.
"""

import argparse
import json
import platform
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import report
from lowcast import checkpoint

PAGE = Path(__file__).parents[1] / "docs/guides/checkpoints.md"
_LENGTH = 256


def windows(model: str, text: str, count: int) -> list[torch.Tensor]:
    """Inputs spread evenly over the text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids
    starts = torch.linspace(0, tokens.shape[1] - _LENGTH, count).long()
    return [tokens[:, start : start + _LENGTH] for start in starts]


def evaluate(source: str | Path, inputs: list[torch.Tensor]) -> tuple[float, torch.Tensor]:
    """The mean cross-entropy, and the likeliest token at each position."""
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype="bfloat16", output_loading_info=True
    )
    assert not any(info.values()), info
    with torch.no_grad():
        outputs = (model(tokens, labels=tokens) for tokens in inputs)
        results = [(output.loss.item(), output.logits.argmax(-1)) for output in outputs]
    losses, choices = zip(*results, strict=True)
    return sum(losses) / len(losses), torch.cat(choices)


def cases(scales: Path) -> Iterator[tuple[str, str, Path | None]]:
    """Each row's scheme, its remark and its file of scales."""
    document = json.loads(scales.read_text())
    for layer in document["layers"].values():
        layer["per_token"] = False
    all_static = scales.with_name("all-static.json")
    all_static.write_text(json.dumps(document))

    yield "w8a8", "", None
    yield "w8a8-static", "", scales
    yield "w8a8-static", ", every layer static", all_static
    for scheme in ("fp8", "fp8-block", "mxfp8", "w4a16", "mxfp4"):
        yield scheme, "", None


def defaults_taken(result: checkpoint.Report) -> str:
    if per_token := sum(layer.scheme != result.scheme for layer in result.layers):
        return f", {per_token} layers per token"
    return f", groups of {result.group_size}" if result.group_size else ""


def rows(model: str, count: int, work: Path) -> Iterator[str]:
    texts = list(dict.fromkeys(topics.values()))
    data, scales, output = work / "text.txt", work / "scales.json", work / "output"
    data.write_text("\n\n".join(texts[::2]))
    checkpoint.calibrate(model, data, output=scales, length=_LENGTH, tokens=count * _LENGTH)
    inputs = windows(model, "\n\n".join(texts[1::2]), count)

    loss, expected = evaluate(model, inputs)
    size = checkpoint.quantize(model, output, "w8a8", dry_run=True).source_bytes
    yield "| `--scheme` | Layers | Size, MB | Weights' SQNR, dB | Loss | Same top token |"
    yield "| --- | ---: | ---: | ---: | ---: | ---: |"
    yield f"| None | 0 | {size / 1e6:.0f} | | {loss:.3f} | 100% |"
    for scheme, remark, calibration in cases(scales):
        try:
            result = checkpoint.quantize(model, output, scheme, calibration=calibration, force=True)
        except ValueError as error:
            if "nothing can be quantized" not in str(error):
                raise
            yield f"| `{scheme}` | none fits | | | | |"
            continue
        loss, choices = evaluate(output, inputs)
        yield (
            f"| `{scheme}`{remark or defaults_taken(result)} "
            f"| {len(result.layers)} | {result.output_bytes / 1e6:.0f} "
            f"| {result.sqnr_db:.1f} | {loss:.3f} | {(choices == expected).float().mean():.0%} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=8, help=f"of {_LENGTH} tokens")
    arguments = parser.parse_args()

    lines = [
        f"`{arguments.model}`, {arguments.windows} windows of {_LENGTH} tokens, "
        f"on {report.processor()}. "
        f"transformers {version('transformers')}, compressed-tensors "
        f"{version('compressed-tensors')}, Python {platform.python_version()}.\n"
    ]
    with tempfile.TemporaryDirectory() as folder:
        for row in rows(arguments.model, arguments.windows, Path(folder)):
            lines.append(row)
            print(row, flush=True)
    report.put_on_page("loss", "\n".join(lines), PAGE)


if __name__ == "__main__":
    main()
