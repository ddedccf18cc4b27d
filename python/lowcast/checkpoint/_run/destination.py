"""The output folder, which appears whole, and what is kept so that a run can be taken up again.

Beside DST, `DST.lowcast-partial` holds the `output` so far, a record of each finished shard, and,
for an instant, the `replaced` DST.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lowcast._files.atomic_write import atomic_write
from lowcast.checkpoint._run.stream import Errors

_SUFFIX = ".lowcast-partial"
_RECORD_VERSION = 1


class Destination:
    def __init__(self, name: str, force: bool) -> None:
        if not name:
            raise ValueError("the destination is an empty string")
        self._name = name
        self._force = force
        self._path = Path(os.path.realpath(name))
        self.work_folder = Path(f"{self._path}{_SUFFIX}")
        self.output = self.work_folder / "output"
        self._replaced = self.work_folder / "replaced"

    def check(self, inputs: Iterable[Path]) -> None:
        """Refuse a destination that would cost the user any of `inputs`, or anything unasked."""
        for path in inputs:
            # A link and its target are both needed.
            places = (path.resolve(), path.absolute().parent.resolve())
            if any(
                _holds(ours, place) for ours in (self._path, self.work_folder) for place in places
            ):
                raise ValueError(f"{self._name}: the destination is or holds the input {path}")
            if path.is_dir() and _holds(path, self._path):
                raise ValueError(f"{self._name}: the destination is inside the source {path}")
        if not self._path.exists():
            return
        if not self._force:
            raise FileExistsError(f"{self._name}: exists already; --force replaces it")
        if self._path.is_mount() or _holds(self._path, Path.cwd()):
            raise ValueError(
                f"{self._name}: a mount point, or a folder that this command runs in, cannot be "
                "replaced; name a new folder inside it"
            )

    @contextmanager
    def open(self) -> Iterator[None]:
        """Take the work folder for this process, with whatever an earlier run left in it."""
        self.work_folder.mkdir(parents=True, exist_ok=True)
        with (self.work_folder / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OSError(f"{self._name}: another conversion is writing it") from None
            if self._replaced.exists() and not self._path.exists():
                self._replaced.rename(self._path)  # That run was killed between its two renames.
            self.output.mkdir(exist_ok=True)
            yield

    def resume(self, shards: Iterable[str], fingerprint: str) -> dict[str, Errors]:
        """The shards that an earlier run of the same conversion finished. All else is deleted."""
        records = {shard: self._read_record(shard, fingerprint) for shard in shards}
        finished = {shard: errors for shard, errors in records.items() if errors is not None}
        for path in self.output.iterdir():
            if path.name not in finished:
                _remove(path)
        return finished

    def record(self, shard: str, fingerprint: str, errors: Errors) -> None:
        with atomic_write(self._record_path(shard)) as file:
            record = {"identity": self._identity(shard, fingerprint), "errors": errors}
            file.write(json.dumps(record).encode())

    def publish(self) -> None:
        for folder in (*(path for path in self.output.iterdir() if path.is_dir()), self.output):
            _flush(folder)
        self.check(())  # Something may have taken the name meanwhile.
        if self._path.exists():
            _remove(self._replaced)
            self._path.rename(self._replaced)
        try:
            self.output.rename(self._path)
        except BaseException:
            if self._replaced.exists() and not self._path.exists():
                self._replaced.rename(self._path)
            raise
        _flush(self._path.parent)
        self.discard()

    def discard(self) -> None:
        shutil.rmtree(self.work_folder)

    def _record_path(self, shard: str) -> Path:
        return self.work_folder / f"{shard}.json"

    def _identity(self, shard: str, fingerprint: str) -> list[object]:
        status = (self.output / shard).stat()
        return [_RECORD_VERSION, fingerprint, status.st_size, status.st_mtime_ns]

    def _read_record(self, shard: str, fingerprint: str) -> Errors | None:
        try:
            record = json.loads(self._record_path(shard).read_bytes())
            if record["identity"] != self._identity(shard, fingerprint):
                return None
            return {name: (signal, noise) for name, (signal, noise) in record["errors"].items()}
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            return None


def _holds(folder: Path, path: Path) -> bool:
    """By identity, since one folder can have several names."""
    return folder.exists() and any(
        candidate.exists() and candidate.samefile(folder) for candidate in (path, *path.parents)
    )


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _flush(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
