"""Results as Markdown, and their places in docs/reference/performance.md."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from timing import Result

PAGE = Path(__file__).parents[1] / "docs/reference/performance.md"


def tables(results: Sequence[Result]) -> str:
    """A grid of the results that have a column, and a list of the others."""
    in_grid = [result for result in results if result.column is not None]
    listed = [result for result in results if result.column is None]
    return "\n\n".join(make(some) for make, some in ((_grid, in_grid), (_list, listed)) if some)


def put_on_page(name: str, text: str, path: Path = PAGE) -> None:
    """Replaces what stands between the page's two marks for ``name``."""
    start, end = f"<!-- {name} -->\n", "<!-- end -->"
    filled = f"{start}{text}\n{end}"
    page, count = re.subn(f"{start}.*?{end}", lambda _: filled, path.read_text(), flags=re.DOTALL)
    if count != 1:
        raise ValueError(f"{path} must have one place marked <!-- {name} -->, not {count}")
    path.write_text(page)


def _list(results: Sequence[Result]) -> str:
    rows = [
        (
            result.work,
            _figure(result.our_seconds * 1e3),
            result.peer,
            _figure(result.peer_seconds * 1e3),
            _outcome(result),
            _target([result]),
        )
        for result in results
    ]
    return _table(("Work", "lowcast, ms", "Peer", "Peer, ms", "Ratio", "Target"), rows)


def _grid(results: Sequence[Result]) -> str:
    cells = {(result.work, result.column): _outcome(result) for result in results}
    columns = list(dict.fromkeys(str(result.column) for result in results))
    rows = [
        (
            work,
            *(cells.get((work, column), "") for column in columns),
            _target(result for result in results if result.work == work),
        )
        for work in dict.fromkeys(result.work for result in results)
    ]
    return _table(("Work", *columns, "Target"), rows)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _outcome(result: Result) -> str:
    shown = _ratio(result.ratio, result.peer)
    return f"**{shown}, missed**" if result.missed else shown


def _target(results: Iterable[Result]) -> str:
    targets = (_ratio(one.target, one.peer) for one in results if one.target is not None)
    return next(targets, "")


def _ratio(ratio: float, peer: str) -> str:
    if peer == "limit":
        return f"{ratio:.0%}"
    # A cliff is told as a cost, and all else as a speed.
    return f"{_figure(1 / ratio if peer == 'neighbour' else ratio)}x"


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
