"""What `quantize` and `dequantize` share: their arguments, and the progress of the work."""

import argparse
import json
import time
from collections.abc import Callable
from contextlib import ExitStack

from rich.filesize import decimal as size
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

from lowcast._cli import conversion_report, terminal
from lowcast.checkpoint import Report

_SECONDS_PER_LOG_LINE = 10


def add_group_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--group-size",
        type=int,
        metavar="N",
        help="for w4a16, the columns that share a scale "
        "(default: the largest of 128, 64 and 32 that fits the model)",
    )


def add_revision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--revision", metavar="R", help="for a hub id, the branch, tag or commit (default: main)"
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
    parser.add_argument(
        "--force",
        action="store_true",
        help="replace a DST that is empty or holds only a model, once the new one is complete",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="print the plan, from the headers alone"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every tensor")


def run(convert: Callable[..., Report], arguments: argparse.Namespace) -> None:
    console = terminal.console(stderr=arguments.json)

    def show_plan(plan: Report) -> None:
        if not (arguments.json and arguments.dry_run):
            conversion_report.show_plan(console, plan)

    with ExitStack() as stack:
        report = convert(
            arguments.source,
            arguments.destination,
            revision=arguments.revision,
            copy=arguments.copy,
            force=arguments.force,
            dry_run=arguments.dry_run,
            on_plan=show_plan,
            on_progress=_Progress(stack),
        )
    if arguments.json:
        print(json.dumps(report.to_dict(), indent=2, allow_nan=False))
    else:
        conversion_report.show_result(console, report)


class _Progress:
    """A bar on a terminal, and a line now and then in a log."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._console = terminal.console(stderr=True)
        self._bar: Progress | None = None
        self._logged = time.monotonic()

    def __call__(self, done: int, total: int) -> None:
        if not self._console.is_terminal:
            if time.monotonic() - self._logged >= _SECONDS_PER_LOG_LINE:
                self._logged = time.monotonic()
                self._console.print(f"Converted {size(done)} of {size(total)}")
        elif self._bar is None:
            # Not before now, as a download draws bars of its own.
            columns = (BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
            self._bar = Progress("Converting", *columns, console=self._console, transient=True)
            self._stack.enter_context(self._bar).add_task("", total=total, completed=done)
        else:
            self._bar.update(self._bar.task_ids[0], completed=done)
