"""Divides the text into what the weights are fitted on and what the result is measured on.

Data often repeats itself, and a repeat need not start where a window does. So the two parts are
kept apart by their passages: each run of 20 tokens, or a whole window that is shorter.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lowcast.checkpoint._streamed import Array

_PASSAGE = 20
_FEW_HELD_OUT, _MOST_HELD_OUT = 1024, 4096
_LEAST_TOKENS, _ALWAYS_ENOUGH = 256, 2048
# Some of the text beyond the limit may be of no use, as a repeat.
_READ_AHEAD = 4


@dataclass(frozen=True)
class Split:
    fitted: list[Array]
    held_out: list[Array]
    # False if nothing could be kept apart, so that the held-out windows are among the fitted.
    is_unseen: bool = True


def least_tokens(hidden_size: int) -> int:
    """The least data that is taken, before any is held out."""
    return min(max(2 * hidden_size, _LEAST_TOKENS), _ALWAYS_ENOUGH)


def tokens_to_read(limit: int) -> int:
    return limit + _READ_AHEAD * _wish(limit)


def count(windows: Iterable[Array]) -> int:
    return sum(map(len, windows))


def split(windows: Sequence[Array], limit: int, opening: Sequence[int]) -> Split:
    """Fits on the first `limit` tokens, less a tenth at most if too little new text follows.

    Args:
        opening: The special tokens that a window starts with.
    """
    start = np.array(opening, np.int32)
    fitted, beyond = _divide(windows, limit, start)
    copies = Counter(passage for window in fitted for passage in _passages(window))
    held_out, _ = _divide(_runs(beyond, copies, 0, start), _wish(limit), start)
    tenth = min(count(fitted) // 10, _wish(limit))
    if count(held_out) < tenth // 2:
        fitted, more = _take_out(fitted, copies, tenth - count(held_out), start)
        held_out += more
    if held_out:
        return Split(fitted, held_out)
    return Split(fitted, _divide(fitted, tenth, start)[0], is_unseen=False)


def _wish(limit: int) -> int:
    """Measuring runs three models and their heads, so a token costs about as much as one fitted."""
    return min(_MOST_HELD_OUT, max(limit // 12, min(limit // 8, _FEW_HELD_OUT)))


def _divide(windows: Iterable[Array], limit: int, start: Array) -> tuple[list[Array], list[Array]]:
    """The windows that hold the first `limit` tokens, and those of the others."""
    before, after = [], []
    for window in windows:
        if len(window) <= limit:
            before.append(window)
        elif limit > len(start):
            before.append(window[:limit])
            after.append(np.concatenate([start, window[limit:]]))
        else:
            after.append(window)
        limit -= len(window)
    return before, after


def _take_out(
    windows: list[Array], copies: Counter[int], budget: int, start: Array
) -> tuple[list[Array], list[Array]]:
    """The windows less `budget` tokens at most, and the text that no longer occurs in them."""
    # Text leaves with all its copies, so that of the rarest tenth is the cheapest.
    each = np.concatenate([_copies_of_tokens(window, copies) for window in windows])
    rare = int(np.quantile(each, 0.1, method="higher"))
    # From all over the data, which may be sorted by topic.
    order = np.random.RandomState(0).permutation(len(windows))
    runs = list(_runs((windows[index] for index in order), copies, rare, start))
    size = budget // rare
    while taken := _ends(runs, size, start):
        passages = Counter(passage for window in taken for passage in _passages(window))
        rest = (window[_copies_of_tokens(window, passages) == 0] for window in windows)
        kept = [window for window in rest if len(window) > len(start)]
        if count(windows) - count(kept) <= budget:
            return kept, taken
        size = size * 3 // 4
    return windows, []


def _ends(runs: Iterable[Array], limit: int, start: Array) -> list[Array]:
    """Up to `limit` tokens. A run that is cut gives its end, so that its window keeps its start."""
    taken = []
    for run in runs:
        if len(run) > limit:
            if limit - len(start) >= _PASSAGE:
                taken.append(np.concatenate([start, run[len(start) - limit :]]))
            break
        taken.append(run)
        limit -= len(run)
    return taken


def _runs(
    windows: Iterable[Array], copies: Counter[int], most: int, start: Array
) -> Iterator[Array]:
    """Each window's longest run of passages that have at most `most` copies, and each run once."""
    given = set()
    for window in windows:
        is_rare = _copies_of_tokens(window, copies) <= most
        edges = np.flatnonzero(np.diff(is_rare, prepend=False, append=False)).reshape(-1, 2)
        first, last = max(edges, key=lambda edge: edge[1] - edge[0], default=(0, 0))
        run = window[:last]
        if first:
            run = np.concatenate([start, run[max(first, len(start)) :]])
        if last - first >= min(_PASSAGE, len(window)) and run.tobytes() not in given:
            given.add(run.tobytes())
            yield run


def _copies_of_tokens(window: Array, copies: Counter[int]) -> Array:
    """For each token, the most copies that a passage which holds it has."""
    found = [copies[passage] for passage in _passages(window)]
    if len(found) == 1:
        return np.full(len(window), found[0])
    most: Array = sliding_window_view(np.pad(found, _PASSAGE - 1), _PASSAGE).max(axis=1)
    return most


def _passages(window: Array) -> list[int]:
    """Their hashes, which for tuples of integers are the same in every process."""
    tokens = tuple(window.tolist())
    return [hash(tokens[at : at + _PASSAGE]) for at in range(max(len(tokens) - _PASSAGE, 0) + 1)]
