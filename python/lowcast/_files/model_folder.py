"""The files of a model, wherever they are kept."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path

from lowcast._files.remote_shards import RemoteShards

CONFIG_FILE = "config.json"
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_CACHED_SNAPSHOT = re.compile(r".*/models--(?P<id>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})")


class ModelFolder(ABC):
    """Remembers each file as it was first fetched, to tell later whether it has changed."""

    # Present if tensors have yet to be downloaded.
    remote: RemoteShards | None = None

    def __init__(
        self, name: str, files: Iterable[str], hub_id: str | None, commit: str | None
    ) -> None:
        self.name = name
        self.files = dict.fromkeys(sorted(files)).keys()  # At any depth, with `/` in the names.
        self.hub_id = hub_id
        self.commit = commit
        self.fetched: dict[str, Path] = {}
        self._stamps: dict[str, tuple[int, ...] | None] = {}

    def fetch(self, file: str) -> Path:
        """The path of a file, which is downloaded if need be."""
        if file not in self.fetched:
            path = self._locate(file)
            self._stamps[file] = _stamp(path)
            self.fetched[file] = path
        return self.fetched[file]

    def identity(self, file: str) -> object:
        """Changes with the file's content."""
        self.fetch(file)
        return self._stamps[file]

    def changed_files(self) -> list[str]:
        return [file for file, path in self.fetched.items() if _stamp(path) != self._stamps[file]]

    def unavailable(self, files: Iterable[str]) -> list[str]:
        """Those of the files that exist but are out of reach."""
        return []

    def require(self, files: Iterable[str]) -> None:
        """Raise an error that names every one of the files that is out of reach."""
        if missing := self.unavailable(files):
            raise self.lack_of(", ".join(missing))

    def lack_of(self, what: str) -> OSError:
        return FileNotFoundError(f"{self.name}: no {what}")

    @property
    def is_fully_listed(self) -> bool:
        """False if the model may have files of which nothing is known."""
        return True

    @abstractmethod
    def _locate(self, file: str) -> Path: ...


class LocalFolder(ModelFolder):
    def __init__(self, path: Path) -> None:
        cached = _CACHED_SNAPSHOT.fullmatch(path.resolve().as_posix())
        hub_id, commit = (
            (cached["id"].replace("--", "/"), cached["commit"]) if cached else (None, None)
        )
        super().__init__(str(path), list_folder(path), hub_id, commit)
        self._path = path

    def _locate(self, file: str) -> Path:
        return self._path / file


def list_folder(folder: Path) -> Iterator[str]:
    """Every file at any depth. A folder that is not searched is given with a `/` at its end.

    Of a linked folder, which may be vast or lead back here, only the top level is searched.
    """
    pending = [("", False)]
    while pending:
        prefix, linked = pending.pop()
        try:
            entries = list(os.scandir(folder / prefix))
        except OSError:
            if not prefix:
                raise
            yield prefix
            continue
        for entry in entries:
            # Unlike the entry's own method, this takes a link that leads to itself for a file.
            if not os.path.isdir(entry):  # noqa: PTH112
                yield prefix + entry.name
            elif linked:
                yield f"{prefix}{entry.name}/"
            else:
                pending.append((f"{prefix}{entry.name}/", entry.is_symlink()))


def is_hidden(file: str) -> bool:
    return "/." in f"/{file}"


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    # The time of the last change of status is one that no tool can set back.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
