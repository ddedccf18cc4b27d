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


def start_shared_progress(
    on_progress: OnProgress | None, total: int, workers: int
) -> Callable[[int], None]:
    """For steps that every one of the workers takes. What is reported is their mean."""
    advance, steps = start_progress(on_progress, total), 0

    def step(count: int) -> None:
        nonlocal steps
        before, steps = steps // workers, steps + count
        if steps // workers > before:
            advance(steps // workers - before)

    return step
