"""What the commands share in printing."""

import math
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from lowcast._files.printable import printable

__all__ = ["console", "counted", "decibels", "printable", "table"]


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # Rich would exit here, with the status that means bad input.
        self.quiet = True
        raise BrokenPipeError


def console(*, stderr: bool = False) -> Console:
    """A console that takes strings as they are: a tensor named `[red]` or `:x:` is not markup."""
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False)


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
