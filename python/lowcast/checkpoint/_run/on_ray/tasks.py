"""The driver's side of some tasks that it has given to Ray: their results and their progress."""

import itertools
import logging
import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from lowcast.checkpoint._run.on_ray import admission
from lowcast.checkpoint._run.on_ray.post import Done
from lowcast.checkpoint._run.on_ray.task import Order, Outcome
from lowcast.checkpoint._worker import OnAdvance

_SECONDS_PER_LOOK = 0.5
_SECONDS_PER_HEALTH_CHECK = 5
_SECONDS_TO_CANCEL = 10

_runs = itertools.count()
_log = logging.getLogger("lowcast")


class DeadWorkerError(ConnectionError):
    """Its process or its node is gone."""


class Tally:
    """A task that is run again starts from nothing, and what it repeats is not told again."""

    def __init__(self, on_advance: OnAdvance) -> None:
        self.told: Counter[tuple[int, str]] = Counter()
        self._on_advance = on_advance

    def note(self, task: int, done: Done) -> None:
        for kind, amount in done.items():
            if (more := amount - self.told[task, kind]) > 0:
                self.told[task, kind] = amount
                self._on_advance(more, kind)


class Tasks:
    """A context that cancels those which are unfinished when it ends."""

    def __init__(self, post: Any, needs: admission.Needs, tally: Tally) -> None:
        self.run = next(_runs)
        self.sent_bytes = 0
        self._post = post
        self._needs = needs
        self._tally = tally
        # Each with its number, the function that starts it, and how often it may start again.
        self._pending: dict[Any, tuple[int, Callable[[], Any], int]] = {}

    def __enter__(self) -> "Tasks":
        return self

    def __exit__(self, *_: object) -> None:
        if self._pending:
            with suppress(RayError):
                for task in self._pending:
                    ray.cancel(task, force=True)
                self._post.abandon.remote(self.run)
                # None may still write when the caller clears up.
                count = len(self._pending)
                ray.wait(list(self._pending), num_returns=count, timeout=_SECONDS_TO_CANCEL)

    def add(self, function: Any, order: Order, pickled_work: Any, retries: int) -> None:
        """`function` is `if_admitted` as Ray's remote function, with its options."""
        arguments = self._needs, "run", self._post, pickle.dumps(order), pickled_work
        start = partial(function.remote, *arguments)
        self._pending[start()] = order.number, start, retries

    def results(self, check_health: Callable[[], object]) -> Iterator[tuple[int, Any]]:
        """As they come. `check_health` is to raise an error if waiting is of no use."""
        checked = time.monotonic()
        while self._pending:
            finished, _ = ray.wait(list(self._pending), timeout=_SECONDS_PER_LOOK)
            for task in finished:
                number, start, retries = self._pending.pop(task)
                try:
                    yield number, self._value(number, task)
                except DeadWorkerError:
                    if not retries:
                        raise
                    _log.warning("A worker died. Its task is given to another.")
                    self._pending[start()] = number, start, retries - 1
            with suppress(DeadWorkerError):  # Ray starts the post again.
                for number, done in fetched(self._post.news.remote(self.run)).items():
                    self._tally.note(number, done)
            if self._pending and time.monotonic() - checked >= _SECONDS_PER_HEALTH_CHECK:
                checked = time.monotonic()
                check_health()

    def _value(self, number: int, task: Any) -> Any:
        objection, result = fetched(task)
        if objection:
            raise ValueError(f"a node of the Ray cluster {objection}")
        outcome: Outcome = result
        self.sent_bytes += outcome.sent_bytes
        self._tally.note(number, outcome.done)
        if outcome.error:
            raise outcome.error
        return outcome.value


def fetched(task: Any) -> Any:
    try:
        return ray.get(task)
    except RayTaskError:  # A fault in lowcast, whose traceback is of use.
        raise
    except RayError as error:
        raise DeadWorkerError(str(error).strip().partition("\n")[0]) from None
