"""Times contenders in turns."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

Contender = Callable[[], object]

THREADS = 2
# An OpenMP pool keeps spinning after its call, and would take a core from the next contender.
_PAUSE = 0.05
_TURNS = 7
_LEAST_TURN = 0.02
_LEAST_SAMPLE = 0.001


@dataclass(frozen=True)
class Result:
    work: str
    peer: str
    our_seconds: float
    peer_seconds: float
    column: str | None = None
    """Results that have one are shown as a grid of ratios, with a row for each work."""

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.our_seconds


def medians(*contenders: Contender, turns: int = _TURNS, pause: float = _PAUSE) -> list[float]:
    """The median seconds per call of each contender."""
    calls = [max(1, round(_LEAST_SAMPLE / _warm_up(contender))) for contender in contenders]
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(turns):
        for contender, count, seconds in zip(contenders, calls, samples, strict=True):
            time.sleep(pause)
            end = time.perf_counter() + _LEAST_TURN
            while time.perf_counter() < end:
                seconds.append(_seconds_per_call(contender, count))
    return [statistics.median(seconds) for seconds in samples]


def race(work: str, ours: Contender, peer: str, theirs: Contender) -> Result:
    our_seconds, peer_seconds = medians(ours, theirs)
    return Result(work, peer, our_seconds, peer_seconds)


def geometric_mean(work: str, results: Sequence[Result]) -> Result:
    ours = statistics.geometric_mean(result.our_seconds for result in results)
    theirs = statistics.geometric_mean(result.peer_seconds for result in results)
    return Result(work, results[0].peer, ours, theirs)


def _warm_up(contender: Contender) -> float:
    contender()
    return _seconds_per_call(contender, 1)


def _seconds_per_call(contender: Contender, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        contender()
    return (time.perf_counter() - start) / calls
