"""Run quantized checkpoints and their source over your text, and measure how far they differ."""

import argparse
import json
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

from lowcast import checkpoint
from lowcast._cli import conversion, eval_report, text_arguments
from lowcast._cli.block_progress import BlockProgress
from lowcast.checkpoint._evaluation.run import DEFAULT_TOKENS

SUMMARY = "measure quantized checkpoints against their source"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("src", metavar="SRC", help="the original model: a folder or a hub id")
    add("quantized", metavar="QUANTIZED", nargs="+", help="the folders or hub ids to measure")
    add("--revision", metavar="R", help="if SRC is a hub id, its branch, tag or commit")
    add("--data", required=True, action=text_arguments.Once, help=text_arguments.KINDS_OF_DATA)
    text_arguments.add_arguments(parser)
    add(
        "--tokens",
        type=text_arguments.positive,
        default=DEFAULT_TOKENS,
        metavar="N",
        help="measure on so many, from the start of the text (default: %(default)s)",
    )
    add("--device", default="cpu", metavar="D", help="to run the blocks on (default: %(default)s)")
    conversion.add_ray(parser)
    add("--json", action="store_true", help="print JSON, with the error after each block")
    add(
        "--plot",
        metavar="FILE",
        help="draw size against divergence, and the error by block, in a .png, .svg or .pdf file",
    )


def run(arguments: argparse.Namespace) -> None:
    options = {
        name: value for name, value in vars(arguments).items() if name not in ("run", "json")
    }
    with (
        _cleaning_up_if_terminated(),
        conversion.sparing_json(arguments),
        closing(BlockProgress()) as blocks,
        closing(BlockProgress(unit="input")) as outputs,
    ):
        evaluation = checkpoint.evaluate(
            **options, on_block=blocks, on_progress=partial(outputs, "comparing outputs")
        )
    if arguments.json:
        print(json.dumps(evaluation.to_dict(), indent=2, allow_nan=False))
    else:
        eval_report.show(evaluation)


@contextmanager
def _cleaning_up_if_terminated() -> Iterator[None]:
    """By default, `kill` would end the process with its temporary folder still there."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
