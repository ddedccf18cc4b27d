"""The actor through which tasks tell of their progress, and a team's workers reach each other.

This file is sent whole, so it imports no other.
"""

import asyncio
from collections.abc import Mapping, Sequence

# By the kind of work, how much of it a task has done.
Done = Mapping[str, int]


class Post:
    """It holds only small messages. A large one stays on its node, and is known by reference."""

    def __init__(self) -> None:
        self._done: dict[int, dict[int, Done]] = {}
        self._steps: dict[int, tuple[dict[int, Sequence[object]], asyncio.Event]] = {}

    async def note(self, run: int, task: int, done: Done) -> None:
        self._done.setdefault(run, {})[task] = done

    async def news(self, run: int) -> Mapping[int, Done]:
        return self._done.pop(run, {})

    async def exchange(self, run: int, rank: int, parts: Sequence[object]) -> list[object]:
        """Waits for the whole team, and gives this rank's part from each."""
        sent, is_whole = self._steps.setdefault(run, ({}, asyncio.Event()))
        sent[rank] = parts
        if len(sent) == len(parts):
            del self._steps[run]
            is_whole.set()
        await is_whole.wait()
        return [sent[other][rank] for other in range(len(parts))]

    async def abandon(self, run: int) -> None:
        """Fails the calls of those that wait, and so lets their messages go."""
        if step := self._steps.pop(run, None):
            step[1].set()
