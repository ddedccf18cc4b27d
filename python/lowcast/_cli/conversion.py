"""What `quantize` and `dequantize` share: their arguments, and the progress of the work."""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout

from rich.filesize import decimal as size
from rich.progress import DownloadColumn, TransferSpeedColumn

from lowcast._cli import conversion_report, terminal
from lowcast.checkpoint import Report
from lowcast.checkpoint._progress import OnProgress
from lowcast.checkpoint._schemes import ASYMMETRIC_SCHEMES, GROUPED_SCHEMES

_SECONDS_PER_LOG_LINE = 10


def add_block_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--group-size",
        type=int,
        metavar="N",
        help=f"for {GROUPED_SCHEMES}, the columns that share a scale "
        "(default: the largest of 128, 64 and 32 that fits the model; at 8 bits, a whole row; "
        "or that of a source that is quantized already)",
    )
    parser.add_argument(
        "--asymmetric",
        action=argparse.BooleanOptionalAction,
        help=f"for {ASYMMETRIC_SCHEMES}, give each scale a zero point "
        "(default: only if the source is quantized with them)",
    )


def add_revision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--revision", metavar="R", help="for a hub id, the branch, tag or commit (default: main)"
    )


def add_ray(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ray",
        metavar="ADDRESS",
        help="do the work on a Ray cluster: auto for the running one, or its head's HOST:PORT",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a model folder or a hub id")
    parser.add_argument("destination", metavar="DST", help="the folder to create")
    add_revision(parser)
    parser.add_argument(
        "--copy",
        action="append",
        default=[],
        metavar="PATTERN",
        help="also copy these files or folders of SRC (assets, '*.pdf'); may be repeated",
    )
    add_ray(parser)
    parser.add_argument(
        "--force",
        action="store_true",
        help="replace a DST that is empty or holds only a model, once the new one is complete",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="print the plan, without reading the weights"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every tensor")


def run(convert: Callable[..., Report], arguments: argparse.Namespace, step: str = "shard") -> None:
    """`step` is the unit of the work that an interruption keeps."""
    console = terminal.console(stderr=arguments.json)
    plans = []

    def show_plan(plan: Report) -> None:
        plans.append(plan)
        if not (arguments.json and arguments.dry_run):
            conversion_report.show_plan(console, plan)

    with (
        _telling_of_an_interruption(step),
        sparing_json(arguments),
        terminal.progress_bar("Converting", DownloadColumn(), TransferSpeedColumn()) as bar,
    ):
        report = convert(
            arguments.source,
            arguments.destination,
            revision=arguments.revision,
            copy=arguments.copy,
            ray=arguments.ray,
            force=arguments.force,
            dry_run=arguments.dry_run,
            on_plan=show_plan,
            on_progress=bar or _log_lines(),
        )
    if arguments.json:
        print(json.dumps(report.to_dict(), indent=2, allow_nan=False))
    else:
        conversion_report.show_result(console, report, *plans)


def sparing_json(arguments: argparse.Namespace) -> AbstractContextManager[object]:
    """Ray tells of a worker's death on the standard output."""
    return redirect_stdout(sys.stderr) if arguments.json else nullcontext()


@contextmanager
def _telling_of_an_interruption(step: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print(
            f"Interrupted. The same command goes on from the last finished {step}.", file=sys.stderr
        )
        raise


def _log_lines() -> OnProgress:
    """In place of a bar, a line now and then."""
    console, logged = terminal.console(stderr=True), None

    def log(done: int, total: int) -> None:
        nonlocal logged
        logged = logged or time.monotonic()
        if time.monotonic() - logged >= _SECONDS_PER_LOG_LINE:
            logged = time.monotonic()
            console.print(f"Converted {size(done)} of {size(total)}")

    return log
