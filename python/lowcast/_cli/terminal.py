"""What the commands share in printing."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TimeRemainingColumn
from rich.table import Table

from lowcast._files.printable import printable
from lowcast.checkpoint._progress import OnProgress

__all__ = ["console", "counted", "decibels", "printable", "progress_bar", "table"]


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # Rich would exit here, with the status that means bad input.
        self.quiet = True
        raise BrokenPipeError


def console(*, stderr: bool = False) -> Console:
    """A console that takes strings as they are: a tensor named `[red]` or `:x:` is not markup."""
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False)


@contextmanager
def progress_bar(title: str, *counts: ProgressColumn | str) -> Iterator[OnProgress | None]:
    """Gives an `on_progress` that draws a bar, or None if there is no terminal to draw it on."""
    errors = console(stderr=True)
    bar = Progress(
        title, BarColumn(), *counts, TimeRemainingColumn(), console=errors, transient=True
    )
    with ExitStack() as stack:

        def show(done: int, total: int) -> None:
            if bar.task_ids:
                bar.update(bar.task_ids[0], completed=done)
            else:  # Not before now, as downloads draw bars of their own.
                stack.enter_context(bar).add_task("", total=total, completed=done)

        yield show if errors.is_terminal else None


def table(text_columns: Sequence[str], number_columns: Sequence[str] = ()) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in text_columns:
        result.add_column(header, overflow="fold")
    for header in number_columns:
        result.add_column(header, justify="right", no_wrap=True)
    return result


def decibels(value: float) -> str:
    return "exact" if value == math.inf else f"{value:.1f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
