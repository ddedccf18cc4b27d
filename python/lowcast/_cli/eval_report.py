"""Prints an evaluation."""

import math
from collections.abc import Iterator

from rich.filesize import decimal as size
from rich.table import Table

from lowcast._cli import terminal
from lowcast._cli.terminal import counted, printable
from lowcast.checkpoint import Evaluation, ModelSize, Quality

_OF_LOGITS = (
    "KL is the mean divergence from the source per token, in nats, with its standard error: "
    "lower is better. 99% of the tokens stay within KL p99. Top 1 is the share of the tokens "
    "at which both models favour the same next token."
)
_OF_ENCODERS = (
    "Cosine is the mean cosine between a token's output and the source's, with its standard "
    "error: 1 is the best. 99% of the tokens reach Cosine p1."
)


def show(evaluation: Evaluation) -> None:
    console, source = terminal.console(), evaluation.source
    first = evaluation.checkpoints[0].quality
    commit = f" at {source.revision[:7]}" if source.revision else ""
    console.print(printable(source.name + commit), style="bold")
    rest = "; the text has more (see --tokens)" if evaluation.has_more_text else ""
    console.print(
        f"{counted(evaluation.tokens, 'token')} in {counted(evaluation.inputs, 'input')}, "
        f"run in float32{rest}\n"
    )
    console.print(_table(evaluation))
    legends = [_OF_LOGITS] * (first.kl is not None) + [_OF_ENCODERS] * (first.cosine is not None)
    console.print(f"\n{' '.join(legends)} Bits are per weight of the whole model.", style="dim")
    for note in _notes(evaluation):
        console.print(printable(note), style="yellow")


def _table(evaluation: Evaluation) -> Table:
    first = evaluation.checkpoints[0].quality
    columns = list(_measures(first))
    table = terminal.table(["Model"], ["Size", "Bits", *columns])
    perplexity = {"Perplexity": _perplexity(first.source_perplexity or math.nan)}
    table.add_row("source", *_sizes(evaluation.source), *(perplexity.get(key) for key in columns))
    for model in evaluation.checkpoints:
        measures = _measures(model.quality)
        table.add_row(printable(model.size.name), *_sizes(model.size), *map(measures.get, columns))
    return table


def _sizes(model: ModelSize) -> tuple[str, str]:
    return size(model.bytes), f"{model.bits_per_weight:.2f}"


def _measures(quality: Quality) -> dict[str, str]:
    cells = {}
    if quality.kl is not None:
        cells["KL"] = f"{quality.kl:.3g}{_error(quality.kl_error)}"
        cells["KL p99"] = f"{quality.kl_p99:.3g}"
        cells["Top 1"] = f"{quality.top1:.1%}"
    if quality.source_perplexity is not None:
        cells["Perplexity"] = _perplexity(quality.perplexity or math.nan)
    if quality.cosine is not None:
        cells["Cosine"] = f"{quality.cosine:.6f}{_error(quality.cosine_error)}"
        cells["Cosine p1"] = f"{quality.cosine_p1:.6f}"
    return dict.fromkeys(cells, "NaN") if quality.nan_tokens else cells


def _error(error: float | None) -> str:
    return f" ± {error:.2g}" if error else ""


def _perplexity(value: float) -> str:
    return "NaN" if math.isnan(value) else f"{value:.2f}" if value < 1e6 else f"{value:.3g}"


def _notes(evaluation: Evaluation) -> Iterator[str]:
    if in_source := evaluation.checkpoints[0].quality.source_nan_tokens:
        yield f"The source gives NaN or Inf at {counted(in_source, 'token')}."
    for model in evaluation.checkpoints:
        if (count := model.quality.nan_tokens) > in_source:
            yield f"{model.size.name} gives NaN or Inf at {counted(count, 'token')}."
        if model.rounded_caches:
            yield f"{model.size.name} ran with its keys and values in FP8, as its config says."
    if evaluation.inputs == 1:
        yield "One input gives no standard error: use more text, or a smaller --length."
    if evaluation.source.format != "float":
        yield "The source is quantized. It ran with its weights decoded and its inputs unrounded."
