"""Runs the pieces of a command's work. This is the part that a cluster does otherwise."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from lowcast._files.remote_shards import RemoteShards, fit_in_cache
from lowcast.checkpoint._report import Cluster
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._worker import OnAdvance, Worker

Result = TypeVar("Result")
Work = Callable[[Worker], Result]

# A hub model of so few shards takes no more room in the cache than it would on its way through.
_FEW_SHARDS = 3


class Runner:
    """Runs all work in this process, one piece after another.

    Args:
        device: Where the model runs. None if the command runs none.
    """

    is_local = True

    def __init__(self, device: str | None = None) -> None:
        self.device = device
        self._folder = Path()

    def as_seen_by_workers(self, source: str) -> str:
        return source

    def downloads_first(self, shards: RemoteShards) -> bool:
        """Whether a hub model goes whole into the cache. To run it is to read it many times."""
        is_wanted = self.device is not None or len(shards.missing()) <= _FEW_SHARDS
        return self.is_local and is_wanted and fit_in_cache([shards])

    def check(self, sources: Sequence[Source]) -> None:
        """Refuses sources that a worker cannot read."""

    def cluster(self) -> Cluster | None:
        return None

    @contextmanager
    def working(self, sources: Sequence[Source], folder: Path | None) -> Iterator[None]:
        """Work runs only within this.

        Args:
            sources: All that the work reads.
            folder: For a conversion, an empty one beside the output, to which all work can write.
        """
        with ExitStack() as stack:
            self._folder = folder or Path(stack.enter_context(_temporary_folder(None)))
            for shards in remote_shards(sources):
                stack.enter_context(shards.downloading_to(self._folder))
            yield

    def each(
        self, works: Iterable[Work[Result]], on_advance: OnAdvance
    ) -> Iterator[tuple[int, Result]]:
        """Each result with its work's number, as soon as it is there. None may run a model."""
        for number, work in enumerate(works):
            yield number, self._run(work, on_advance)

    def count_shares(self, most: int) -> int:
        return 1

    def in_shares(self, work: Work[Result], count: int, on_advance: OnAdvance) -> list[Result]:
        """By rank, the results of as many workers as `count_shares` gave. They exchange nothing."""
        return [self._run(work, on_advance)]

    def as_team(self, work: Work[None], most: int, on_advance: OnAdvance) -> None:
        """If a worker dies, the work is started anew, maybe on fewer. It must save as it goes."""
        self._run(work, on_advance)

    def _run(self, work: Work[Result], on_advance: OnAdvance) -> Result:
        with _temporary_folder(self._folder) as scratch:
            return work(Worker(Path(scratch), on_advance))


def remote_shards(sources: Iterable[Source]) -> list[RemoteShards]:
    return [source.remote for source in sources if source.remote]


def _temporary_folder(parent: Path | None) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="lowcast-", dir=parent)
