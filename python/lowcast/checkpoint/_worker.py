"""What a piece of work knows of where it runs, so that one code serves one machine and many."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar, cast

_Value = TypeVar("_Value")

# Called with an amount of work that has just been done, and its kind.
OnAdvance = Callable[[int, str], object]


@dataclass
class Worker:
    """One of `count` that run the same work. This class itself exchanges nothing with others.

    In a team, each worker must make the same calls of `exchange`, `gather` and `once`, in order.
    """

    # For what need not outlast the work. No other worker sees it.
    scratch: Path
    on_advance: OnAdvance
    rank: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def advance(self, amount: int, kind: str = "") -> None:
        self.on_advance(amount, kind)

    def share(self, sizes: Sequence[int]) -> slice:
        """Its run of the items, which have these sizes. The shares follow each other by rank."""
        ends, total = itertools.accumulate(sizes), sum(sizes)
        middles = (2 * end - size for end, size in zip(ends, sizes, strict=True))
        ranks = [middle * self.count // (2 * total) for middle in middles]
        start = sum(rank < self.rank for rank in ranks)
        return slice(start, start + ranks.count(self.rank))

    def exchange(self, parts: Sequence[_Value]) -> list[_Value]:
        """Sends each rank its part, and gives what each sent here. Its own part is not copied."""
        assert self.count == 1
        return list(parts)

    def gather(self, value: _Value, to: Collection[int] | None = None) -> list[_Value]:
        """Every worker's value, by rank. A worker that is not among `to` gets none."""
        ranks = range(self.count) if to is None else to
        values = self.exchange([value if rank in ranks else None for rank in range(self.count)])
        return cast("list[_Value]", values) if self.rank in ranks else []

    def once(self, find: Callable[[], _Value]) -> _Value:
        """What the leader finds. Two processors may round differently, and all must agree."""
        return cast("_Value", self.gather(find() if self.leads else None)[0])
