"""Quantize every weight matrix of a model in each format, and report the size and the error."""

import argparse
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

import lowcast
from lowcast._cli import conversion, json_report, plot, table_report, terminal
from lowcast._cli.checkpoint_schemes import as_checkpoint, checkpoint_schemes
from lowcast._cli.measure import Comparison, Layer, measure
from lowcast._cli.schemes import SCHEMES, Scheme
from lowcast._cli.weights import LeftOut, Weight, find_weights
from lowcast._files.model_files import open_model

SUMMARY = "find out which formats a model survives"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a hub id (distilbert/distilgpt2), a model folder, or a safetensors or .npy file",
    )
    conversion.add_group_size(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, with every layer")
    parser.add_argument(
        "--plot", metavar="FILE", help="draw the error by layer in a .png, .svg or .pdf file"
    )


def run(arguments: argparse.Namespace) -> None:
    with ExitStack() as stack:
        draw = (
            None if arguments.plot is None else stack.enter_context(plot.open_plot(arguments.plot))
        )
        comparison = _compare(arguments.source, arguments.group_size)
        if draw:
            draw(comparison)
    report = json_report if arguments.json else table_report
    report.show(comparison)


def _compare(source: str, group_size: int | None) -> Comparison:
    # These fail on a bad environment variable, which is better known before a download.
    target, threads = lowcast.active_target(), lowcast.get_num_threads()
    schemes = [*SCHEMES, *checkpoint_schemes(group_size)]
    model = open_model(source)
    tensors, plans = as_checkpoint(source, model, group_size)
    weights, left_out = find_weights(tensors)
    results = _measure_with_progress(weights, schemes)
    layers = [result for result in results if isinstance(result, Layer)]
    left_out += [result for result in results if isinstance(result, LeftOut)]
    if not layers:
        reasons = Counter(item.reason for item in left_out)
        why = [f"{terminal.counted(count, 'tensor')}: {text}" for text, count in reasons.items()]
        raise ValueError(
            f"{source}: no weight matrix to compare ({'; '.join(why) or 'no tensors'})"
        )
    return Comparison(source, schemes, plans, layers, left_out, model.unread_files, target, threads)


def _measure_with_progress(
    weights: Sequence[Weight], schemes: Sequence[Scheme]
) -> list[Layer | LeftOut]:
    console = terminal.console(stderr=True)
    columns = ("Quantizing", BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=sum(math.prod(weight.tensor.shape) for weight in weights))
        return [measure(weight, schemes, partial(bar.advance, task)) for weight in weights]
