"""Tells a caller how much of the work is done."""

from collections.abc import Callable

OnProgress = Callable[[int, int], object]
# The stage, "fitting" or "measuring", and then its blocks that are done and their total.
OnBlock = Callable[[str, int, int], object]


def start_progress(
    on_progress: OnProgress | None, total: int, done: int = 0
) -> Callable[[int], None]:
    """Report the start, and give a function that adds each further share."""

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if on_progress:
            on_progress(done, total)

    advance(0)
    return advance
