"""What a Ray worker does with a piece of work."""

import errno
import pickle
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import ray
from ray.exceptions import RayError

from lowcast._files.remote_shards import RemoteShards, fit_in_cache
from lowcast.checkpoint._run.on_ray.post import Done
from lowcast.checkpoint._run.on_ray.scratch import remove_abandoned, scratch_folder
from lowcast.checkpoint._worker import Worker

if TYPE_CHECKING:
    from lowcast._files.hub_requests import Access

__all__ = ["Order", "Outcome", "remove_abandoned", "run"]

_Value = TypeVar("_Value")

_SECONDS_PER_NOTE = 0.5
# A larger message goes through Ray's object store, straight from node to node.
_MOST_POSTED_BYTES = 1 << 16


class Order(NamedTuple):
    """It is small, so Ray hands it over in memory, and the token is in no file."""

    run: int
    number: int
    rank: int = 0
    size: int = 1
    # It runs a model, and so reads each shard more than once.
    rereads: bool = False
    access: "Access | None" = None


class Outcome(NamedTuple):
    value: Any
    # One for the user. As a value, it is neither logged nor wrapped in a traceback.
    error: BaseException | None
    done: Done
    sent_bytes: int


class LostPeerError(ConnectionError):
    """A message of another worker cannot be had."""


def run(post: Any, pickled_order: bytes, pickled_work: bytes) -> Outcome:
    order: Order = pickle.loads(pickled_order)
    worker = _RayWorker(post, order)
    try:
        with scratch_folder() as worker.scratch:
            models, work = pickle.loads(pickled_work)
            with _downloading(models, worker.scratch, order):
                value, error = work(worker), None
    except (OSError, ValueError, MemoryError, ImportError) as raised:
        value, error = None, _with_the_node(raised)
    return Outcome(value, error, worker.done, worker.sent_bytes)


@contextmanager
def _downloading(models: Sequence[RemoteShards], scratch: Path, order: Order) -> Iterator[None]:
    to_cache = order.rereads and models and fit_in_cache(models)
    with ExitStack() as stack:
        for shards in models:
            stack.enter_context(shards.downloading_to(None if to_cache else scratch, order.access))
        yield


def _with_the_node(error: Exception) -> Exception:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        where = f"there or in {tempfile.gettempdir()} on {socket.gethostname()}"
        return OSError(error.errno, f"{error.strerror}, {where}", error.filename)
    return error


class _RayWorker(Worker):
    def __init__(self, post: Any, order: Order) -> None:
        super().__init__(Path(), self._note, order.rank, order.size)
        self.done: Counter[str] = Counter()
        self.sent_bytes = 0
        self._post = post
        self._order = order
        self._noted = 0.0

    def exchange(self, parts: Sequence[_Value]) -> list[_Value]:
        if self.count == 1:
            return list(parts)
        try:
            step = self._post.exchange.remote(self._order.run, self.rank, self._messages(parts))
            messages = ray.get(step)
            large = [each for each in messages if isinstance(each, ray.ObjectRef)]
            ray.wait(large, num_returns=len(large))  # So that they travel side by side.
            return [
                parts[rank] if rank == self.rank else _opened(message)
                for rank, message in enumerate(messages)
            ]
        except RayError as error:
            raise LostPeerError(type(error).__name__) from None

    def _messages(self, parts: Sequence[object]) -> list[object]:
        """What goes to several is stored once."""
        made: dict[int, tuple[object, int]] = {}
        messages: list[object] = [None] * self.count
        for rank, part in enumerate(parts):
            if rank != self.rank:
                if id(part) not in made:
                    data = pickle.dumps(part, pickle.HIGHEST_PROTOCOL)
                    is_large = len(data) > _MOST_POSTED_BYTES
                    made[id(part)] = ray.put(data) if is_large else data, len(data)
                messages[rank], size = made[id(part)]
                self.sent_bytes += size
        return messages

    def _note(self, amount: int, kind: str) -> None:
        self.done[kind] += amount
        if (now := time.monotonic()) - self._noted >= _SECONDS_PER_NOTE:
            self._noted = now
            self._post.note.remote(self._order.run, self._order.number, dict(self.done))


def _opened(message: Any) -> Any:
    return pickle.loads(ray.get(message) if isinstance(message, ray.ObjectRef) else message)
