"""Run a Hugging Face model over your text, and choose a static int8 scale for each layer's input.

`lowcast quantize --scheme w8a8-static --calibration FILE` takes the file that this writes.
"""

import argparse
import statistics
from collections.abc import Iterable

from rich.filesize import decimal as size
from rich.progress import MofNCompleteColumn
from rich.table import Table

from lowcast import checkpoint
from lowcast._cli import terminal, text_arguments
from lowcast._cli.terminal import counted, decibels, printable
from lowcast.checkpoint._calibration.report import BULK, CalibratedLayer, CalibrationReport
from lowcast.checkpoint._calibration.run import DEFAULT_TOKENS, DTYPES, METHODS

SUMMARY = "choose static int8 scales for a model's activations"

_MOST_NAMES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub id or a model folder")
    add("--revision", metavar="R", help="a branch, a tag or a commit of a hub model")
    add("--data", required=True, action=text_arguments.Once, help=text_arguments.KINDS_OF_DATA)
    text_arguments.add_arguments(parser)
    add("-o", "--output", default="calibration.json", metavar="FILE", help="default: %(default)s")
    add("--plot", metavar="FILE", help="draw the worst layers in a .png, .svg or .pdf file")
    add(
        "--method",
        choices=METHODS,
        default="ifmr",
        help="default: %(default)s",
    )
    add(
        "--percentile",
        type=float,
        metavar="SHARE",
        help="of the values inside each end of the range (default: 0.99999; for ifmr 0.999999)",
    )
    add(
        "--tokens",
        type=text_arguments.positive,
        default=DEFAULT_TOKENS,
        metavar="N",
        help="use no more of the text than this (default: %(default)s)",
    )
    add(
        "--worst",
        type=text_arguments.positive,
        default=9,
        metavar="N",
        help="layers to show (default: 9)",
    )
    add(
        "--dtype",
        choices=DTYPES,
        default="auto",
        help="to run the model in (default: its own)",
    )
    add("--device", default="cpu", help="to run the model on (default: %(default)s)")


def run(arguments: argparse.Namespace) -> None:
    options = {name: value for name, value in vars(arguments).items() if name != "run"}
    with terminal.progress_bar("Calibrating", MofNCompleteColumn(), "tokens") as bar:
        report = checkpoint.calibrate(**options, on_progress=bar)
    _show(arguments, report)


def _show(arguments: argparse.Namespace, report: CalibrationReport) -> None:
    console, layers = terminal.console(), report.layers
    commit = f" at {report.revision[:7]}" if report.revision else ""
    console.print(printable(arguments.model + commit), style="bold")
    rest = "; the text has more (see --tokens)" if report.has_more_text else ""
    memory = size(sum(layer.calibrator.nbytes for layer in layers))
    console.print(
        f"{counted(report.tokens, 'token')} in {counted(report.inputs, 'input')}, "
        f"run in {report.dtype}{rest}\n"
        f"{counted(len(layers), 'layer')} calibrated by {report.method}, with {memory} of counts\n"
    )
    console.print(_table(layers[: arguments.worst]))
    console.print(
        "\nSQNR is that of the layer's input with its symmetric scale, in dB: higher is\n"
        f"better. Bulk is that of the {BULK:.1%} of the values nearest to 0, and Offset the\n"
        "same with an offset. To 0 is the share of the values that round to 0.\n",
        style="dim",
    )
    median = statistics.median(layer.symmetric.bulk_sqnr_db for layer in layers)
    console.print(f"The median layer's bulk SQNR is {decibels(median)}.")
    if ruined := [layer.name for layer in layers if layer.scales.per_token]:
        more = f" and {len(ruined) - _MOST_NAMES:,} more" if len(ruined) > _MOST_NAMES else ""
        console.print(
            f"One scale would ruin the input of {counted(len(ruined), 'layer')}, marked per_token "
            f"in the file: {printable(', '.join(ruined[:_MOST_NAMES]))}{more}."
        )
    if unreached := report.unreached:
        more = f" and {len(unreached) - 1:,} more" if len(unreached) > 1 else ""
        console.print(f"The text did not reach {printable(unreached[0])}{more}: no scale.")
    console.print(
        printable(f"Wrote {' and '.join(filter(None, (arguments.output, arguments.plot)))}")
    )


def _table(layers: Iterable[CalibratedLayer]) -> Table:
    numbers = ["Peak", "Scale", "SQNR", "Bulk", "Offset", "To 0"]
    table = terminal.table(["Layers that suffer most"], numbers)
    for layer in layers:
        table.add_row(
            printable(layer.name),
            f"{layer.peak:.5g}" if layer.peak >= 1000 else f"{layer.peak:.3g}",
            f"{layer.scales.symmetric_scale:.3g}",
            decibels(layer.symmetric.sqnr_db),
            decibels(layer.symmetric.bulk_sqnr_db),
            decibels(layer.with_offset.bulk_sqnr_db),
            f"{layer.symmetric.zeroed:.1%}",
        )
    return table
