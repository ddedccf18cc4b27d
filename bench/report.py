"""Results as Markdown, and their places in docs/reference/performance.md."""

import platform
import re
from collections.abc import Sequence
from pathlib import Path

from timing import Result

PAGE = Path(__file__).parents[1] / "docs/reference/performance.md"

Row = tuple[str, ...]
"""A table's cells. Each case yields its header first."""


def tables(results: Sequence[Result]) -> str:
    """A grid of the results that have a column, and a list of the others."""
    in_grid = [result for result in results if result.column is not None]
    listed = [result for result in results if result.column is None]
    return "\n\n".join(make(some) for make, some in ((_grid, in_grid), (_list, listed)) if some)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def put_on_page(name: str, text: str, path: Path = PAGE) -> None:
    """Replaces what stands between the page's two marks for ``name``."""
    start, end = f"<!-- {name} -->\n", "<!-- end -->"
    filled = f"{start}{text}\n{end}"
    page, count = re.subn(f"{start}.*?{end}", lambda _: filled, path.read_text(), flags=re.DOTALL)
    if count != 1:
        raise ValueError(f"{path} must have one place marked <!-- {name} -->, not {count}")
    path.write_text(page)


def processor() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return str(names[0]) if names else platform.machine()


def _list(results: Sequence[Result]) -> str:
    rows = [
        (
            result.work,
            figure(result.our_seconds * 1e3),
            result.peer,
            figure(result.peer_seconds * 1e3),
            _ratio(result),
        )
        for result in results
    ]
    return table(("Work", "lowcast, ms", "Peer", "Peer, ms", "Ratio"), rows)


def _grid(results: Sequence[Result]) -> str:
    cells = {(result.work, result.column): _ratio(result) for result in results}
    columns = list(dict.fromkeys(str(result.column) for result in results))
    rows = [
        (work, *(cells.get((work, column), "") for column in columns))
        for work in dict.fromkeys(result.work for result in results)
    ]
    return table(("Work", *columns), rows)


def _ratio(result: Result) -> str:
    if result.peer == "limit":
        return f"{result.ratio:.0%}"
    # A cliff is told as a cost, and all else as a speed.
    return f"{figure(1 / result.ratio if result.peer == 'neighbour' else result.ratio)}x"


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
