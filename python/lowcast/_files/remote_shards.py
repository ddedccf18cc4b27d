"""The shards of a model on the hub, each on the disk only while it is needed."""

import secrets
import shutil
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lowcast._files import safetensors
from lowcast._files.remote_pages import RemotePages

if TYPE_CHECKING:  # It is slow to import, and of no use for local files.
    from lowcast._files.hub_requests import Access, Commit

_HEADER_REQUESTS = 8
_SECONDS_TO_STOP = 5
# The output, and the codes that are fitted to data, may need as much room again.
_ROOM_PER_BYTE = 2


@dataclass(frozen=True, slots=True)
class RemoteTensor(safetensors.Tensor):
    """Its path is only a name: the model's id and the shard's."""

    shards: "RemoteShards" = field(compare=False, repr=False)

    def opened(self) -> AbstractContextManager[safetensors.ReadInto]:
        return self.shards.opened(self.path)


class RemoteShards:
    """Their tensors can always be read, at worst by a request for just those bytes.

    A shard that is in the hub's cache is read there. Nothing is ever deleted from that cache.
    """

    def __init__(self, commit: "Commit", sizes: dict[str, int] | None = None) -> None:
        self._commit = commit
        self._sizes = sizes or {}
        self._pages = RemotePages(lambda *span: self._commit.read(*span))
        self._cached: dict[str, Path | None] = {}
        self._downloads: dict[str, _Download] = {}
        self._latest: _Download | None = None
        self._folder: Path | None = None
        self._fills_cache = False
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets neither the downloads nor a token."""
        commit = type(self._commit)(self._commit.model_id, self._commit.revision)
        return RemoteShards, (commit, self._sizes)

    def headers(self, files: Iterable[str]) -> list[dict[str, safetensors.Tensor]]:
        with ThreadPoolExecutor(_HEADER_REQUESTS) as pool:
            return list(pool.map(self._header, files))

    def missing(self) -> dict[str, int]:
        """The size of each shard that the cache lacks."""
        return {file: size for file, size in self._sizes.items() if not self._commit.cached(file)}

    @contextmanager
    def downloading_to(self, folder: Path | None, access: "Access | None" = None) -> Iterator[None]:
        """With no folder, they go into the hub's cache and stay there."""
        self._commit = replace(self._commit, access=access or self._commit.access)
        self._folder, self._fills_cache = folder, folder is None
        try:
            yield
        finally:
            self.keep(())
            self._folder, self._fills_cache = None, False
            if self._latest:
                self._latest.thread.join(_SECONDS_TO_STOP)

    def keep(self, paths: Iterable[Path]) -> None:
        """Lets all other shards go, and starts to download these, one after another."""
        files = dict.fromkeys(map(self._file, paths))
        for file in self._downloads.keys() - files.keys():
            self._downloads.pop(file).let_go()
        for file in files if self._folder or self._fills_cache else ():
            self._start(file)

    def opened(self, path: Path) -> AbstractContextManager[safetensors.ReadInto]:
        file = self._file(path)
        if self._fills_cache:
            self._start(file)
        if download := self._downloads.get(file):
            return safetensors.opened(download.path.result())
        if cached := self._in_cache(file):
            return safetensors.opened(cached)
        return nullcontext(partial(self._pages.read_into, file))

    def _file(self, path: Path) -> str:
        return path.as_posix().removeprefix(f"{self._commit.model_id}/")

    def _in_cache(self, file: str) -> Path | None:
        if file not in self._cached:
            self._cached[file] = self._commit.cached(file)
        return self._cached[file]

    def _start(self, file: str) -> None:
        with self._lock:
            if file not in self._downloads and not self._in_cache(file):
                folder = self._folder and self._folder / f"download-{secrets.token_hex(8)}"
                self._latest = _Download(self._commit, file, folder, self._latest)
                self._downloads[file] = self._latest

    def _header(self, file: str) -> dict[str, safetensors.Tensor]:
        path = Path(self._commit.model_id, file)
        if cached := self._in_cache(file):
            header = safetensors.read_header(cached)
        else:
            read = partial(self._pages.read_into, file)
            read(memoryview(bytearray(1)), 0)  # The answer tells the size.
            header = safetensors.parse_header(path, read, self._pages.sizes[file])
        tensors = header.tensors.values()
        self._sizes[self._file(path)] = max((x.offset + x.nbytes for x in tensors), default=0)
        return {
            x.name: RemoteTensor(path, x.name, x.dtype, x.shape, x.offset, self) for x in tensors
        }


def fit_in_cache(models: Iterable[RemoteShards]) -> bool:
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE).absolute()
    free = shutil.disk_usage(next(path for path in (cache, *cache.parents) if path.exists())).free
    return _ROOM_PER_BYTE * sum(sum(each.missing().values()) for each in models) <= free


class _Download:
    """It waits for the one before it, so that the shard which is needed first has the line."""

    def __init__(
        self, commit: "Commit", file: str, folder: Path | None, before: "_Download | None"
    ) -> None:
        self.path: Future[Path] = Future()
        self._folder = folder
        self._is_wanted = True
        # Not in a pool, which the interpreter would wait for after Ctrl-C.
        self.thread = threading.Thread(target=self._run, args=(commit, file, before), daemon=True)
        self.thread.start()

    def let_go(self) -> None:
        self._is_wanted = False
        if folder := self._folder:
            self.path.add_done_callback(lambda _: shutil.rmtree(folder, ignore_errors=True))

    def _run(self, commit: "Commit", file: str, before: "_Download | None") -> None:
        try:
            if before:
                before.thread.join()
            self._stop_if_unwanted()
            path = commit.download_quietly(file, self._folder, self._stop_if_unwanted)
            self.path.set_result(path)
        except Exception as error:
            self.path.set_exception(error)

    def _stop_if_unwanted(self) -> None:
        if not self._is_wanted:
            raise InterruptedError
