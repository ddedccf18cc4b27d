"""Run a Hugging Face model over your text, and choose a static int8 scale for each layer's input.

`lowcast quantize --scheme w8a8-static --calibration FILE` takes the file that this writes.
"""

import argparse
import itertools
import os
import statistics
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from rich.filesize import decimal as size
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Table

import lowcast
from lowcast._arrays import Array
from lowcast._cli import calibration_plot, plot, terminal
from lowcast._cli.calibration_damage import BULK, Layer, assess
from lowcast._cli.calibration_text import read_documents
from lowcast._cli.terminal import counted, decibels, printable
from lowcast._files import activation_scales

SUMMARY = "choose static int8 scales for a model's activations"

_DEFAULT_LENGTH = 512
_MOST_PLOTS = 30
# Below this, the rounding noise is over a tenth of the signal's energy.
_POOR_DB = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub id or a model folder")
    add("--data", required=True, metavar="FILE", help="UTF-8 text, or JSON lines")
    add("--field", metavar="NAME", help="the field of each JSON line (default: text, or messages)")
    add("-o", "--output", default="calibration.json", metavar="FILE", help="default: %(default)s")
    add("--plot", metavar="FILE", help="draw the worst layers in a .png, .svg or .pdf file")
    add(
        "--method",
        choices=("ifmr", "minmax", "percentile"),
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
        type=_positive,
        default=512 * 512,
        metavar="N",
        help="use no more of the text than this (default: %(default)s)",
    )
    add(
        "--length",
        type=_positive,
        metavar="N",
        help=f"tokens in one input (default: {_DEFAULT_LENGTH}, or the model's limit if less)",
    )
    add("--worst", type=_positive, default=9, metavar="N", help="layers to show (default: 9)")
    add(
        "--dtype",
        choices=("auto", "float32", "bfloat16", "float16"),
        default="auto",
        help="to run the model in (default: its own)",
    )
    add("--device", default="cpu", help="to run the model on (default: %(default)s)")


def run(arguments: argparse.Namespace) -> None:
    new_calibrator = partial(lowcast.Calibrator, arguments.method, percentile=arguments.percentile)
    new_calibrator().update([0])  # A bad option or environment is better known before a download.
    _check_outputs(arguments)
    with ExitStack() as stack:
        render = arguments.plot and stack.enter_context(plot.open_figure(arguments.plot))
        calibrators, summary, tokens = _run_model(arguments, new_calibrator)
        layers = [assess(name, each) for name, each in calibrators.items() if each.count]
        if not layers:
            raise ValueError(f"{arguments.model}: the text reached no Linear layer")
        scales = {layer.name: layer.scales for layer in layers}
        activation_scales.write(
            arguments.output,
            activation_scales.ActivationScales(arguments.model, arguments.method, tokens, scales),
        )
        layers.sort(key=lambda layer: layer.symmetric.worst_db)
        if render:
            plotted = layers[: min(arguments.worst, _MOST_PLOTS)]
            render(lambda figure: calibration_plot.draw(figure, arguments.model, plotted))
    unreached = [name for name, each in calibrators.items() if not each.count]
    _show(arguments, summary, layers, unreached)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, not {text!r}")
    return int(text)


def _check_outputs(arguments: argparse.Namespace) -> None:
    output = Path(os.path.realpath(arguments.output))
    for option, other in (("--data", arguments.data), ("--plot", arguments.plot)):
        if other is not None and Path(os.path.realpath(other)) == output:
            raise ValueError(f"{arguments.output}: --output and {option} name the same file")
    if output.exists() and not output.is_file():
        raise OSError(f"{arguments.output}: exists and is not a regular file")
    if not output.parent.is_dir() or not os.access(output.parent, os.W_OK):
        raise OSError(f"{arguments.output}: its folder does not exist, or cannot be written to")


def _run_model(
    arguments: argparse.Namespace, new_calibrator: Callable[[], lowcast.Calibrator]
) -> tuple[dict[str, lowcast.Calibrator], str, int]:
    """Returns a calibrator for each layer, a line that says what was run, and the token count."""
    documents = read_documents(arguments.data, arguments.field)
    documents = itertools.chain([next(documents)], documents)  # Before the slow imports.
    try:
        from lowcast._cli.calibration_model import TextModel
    except ModuleNotFoundError as error:
        raise ImportError(
            f"calibrate needs {error.name}: pip install 'lowcast[calibrate]'"
        ) from error

    source = TextModel(arguments.model)
    length = arguments.length or min(_DEFAULT_LENGTH, source.longest_input)
    if length > source.longest_input:
        raise ValueError(f"--length {length} is over the model's limit, {source.longest_input}")
    windows, has_more = _first_tokens(source.windows(documents, length), arguments.tokens)
    if not windows:
        raise ValueError(f"{arguments.data}: there is no text in it")
    tokens = sum(map(len, windows))

    console = terminal.console(stderr=True)
    model = source.load(arguments.dtype, arguments.device, show_progress=console.is_terminal)
    columns = ("Calibrating", BarColumn(), MofNCompleteColumn(), "tokens", TimeRemainingColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        advance = partial(bar.advance, bar.add_task("", total=tokens))
        calibrators = source.count_inputs(model, windows, new_calibrator, advance)
    summary = (
        f"{counted(tokens, 'token')} in {counted(len(windows), 'input')}, "
        f"run in {str(model.dtype).removeprefix('torch.')}"
    )
    rest = "; the text has more (see --tokens)" if has_more else ""
    return calibrators, summary + rest, tokens


def _first_tokens(windows: Iterable[Array], limit: int) -> tuple[list[Array], bool]:
    """The inputs that hold the first `limit` tokens, and whether there are more."""
    taken = []
    for window in windows:
        if limit > 0:
            taken.append(window[:limit])
        limit -= len(window)
        if limit < 0:
            return taken, True
    return taken, False


def _show(
    arguments: argparse.Namespace, summary: str, layers: Sequence[Layer], unreached: Sequence[str]
) -> None:
    console = terminal.console()
    console.print(printable(arguments.model), style="bold")
    memory = size(sum(layer.calibrator.nbytes for layer in layers))
    console.print(
        f"{summary}\n{counted(len(layers), 'layer')} calibrated by {arguments.method}, "
        f"with {memory} of counts\n"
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
    if poor := sum(layer.symmetric.worst_db < _POOR_DB for layer in layers):
        console.print(
            f"Below {_POOR_DB} dB: {counted(poor, 'layer')}. One static scale is likely to harm "
            "the model there: leave those in float, or scale per token (--scheme w8a8)."
        )
    if unreached:
        more = f" and {len(unreached) - 1:,} more" if len(unreached) > 1 else ""
        console.print(f"The text did not reach {printable(unreached[0])}{more}: no scale.")
    console.print(
        printable(f"Wrote {' and '.join(filter(None, (arguments.output, arguments.plot)))}")
    )


def _table(layers: Iterable[Layer]) -> Table:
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
