"""The output folder, which appears whole, and what is kept so that a run can be taken up again.

Beside DST, `DST.lowcast-partial` holds the `output` so far, a record of each finished shard, the
state of a `fitting` to data, a run's `scratch` files, and, for an instant, the `replaced` DST.
"""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from lowcast._files.atomic_write import atomic_write
from lowcast._files.model_folder import CONFIG_FILE, LocalFolder
from lowcast.checkpoint._publish import permissions
from lowcast.checkpoint._publish.copies import other_work
from lowcast.checkpoint._run.stream import Errors

# The file that marks a part of the fitting as finished. Its first line is that fit's fingerprint.
SEAL = "seal"

_SUFFIX = ".lowcast-partial"
_RECORD_VERSION = 1
_LOCK = "lock"
_WORK_ENTRY = re.compile(
    rf"{_LOCK}|output|fitting|scratch|replaced|.+\.safetensors\.json|\.lowcast-\w+\.tmp"
)
_WEIGHTS = re.compile(r"[^/]+\.(safetensors|bin)")


class Destination:
    def __init__(self, name: str, force: bool) -> None:
        if not name:
            raise ValueError("the destination is an empty string")
        self._name = name
        self._force = force
        self._path = Path(os.path.realpath(name))
        self.work_folder = Path(f"{self._path}{_SUFFIX}")
        self.output = self.work_folder / "output"
        self.fitting = self.work_folder / "fitting"
        # Each run has its own, so that no worker of an earlier one can leave a shard in it.
        self.scratch = self.work_folder / "scratch" / secrets.token_hex(8)
        self._replaced = self.work_folder / "replaced"
        self._copied: frozenset[str] = frozenset()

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
        self._check_work_folder()
        if not self._path.exists():
            return
        if not self._force:
            raise FileExistsError(
                f"{self._name}: exists already; --force replaces a model folder or an empty one"
            )
        if self._path.is_mount() or _holds(self._path, Path.cwd()):
            raise ValueError(
                f"{self._name}: a mount point, or a folder that this command runs in, cannot be "
                "replaced; name a new folder inside it"
            )

    def check_contents(self, copied: Iterable[str]) -> None:
        """Refuse to replace anything but a model, whose files may include those to be `copied`."""
        self._copied = frozenset(copied)
        if not self._path.exists():
            return
        rule = "--force replaces only a model folder or an empty one"
        if not self._path.is_dir():
            raise FileExistsError(f"{self._name}: not a folder; {rule}")
        folder = LocalFolder(self._path)
        if not folder.files:
            return
        if CONFIG_FILE not in folder.files or not any(map(_WEIGHTS.fullmatch, folder.files)):
            raise FileExistsError(f"{self._name}: holds {_some(folder.files)} and no model; {rule}")
        if others := [file for file in other_work(folder) if file not in self._copied]:
            raise FileExistsError(
                f"{self._name}: holds {_some(others)} beside its model, and --force deletes only "
                "a model's own files; move the rest, or name another folder"
            )

    def refuse_other_fit(self, fingerprint: str | None) -> None:
        """Its blocks may have taken hours. A conversion without data has no fingerprint."""
        for seal in self.fitting.glob(f"*/{SEAL}"):
            first, is_whole, _ = seal.read_text("ascii", "replace").partition("\n")
            if is_whole and first != fingerprint:
                cause = "other options, text, weights or versions" if fingerprint else "--data"
                # Without data the folder is not yet open, and that run may still be going.
                with nullcontext() if fingerprint else self._lock():
                    raise FileExistsError(
                        f"{self.work_folder}: holds the unfinished work of a run with {cause}; run "
                        "that command again to go on with it, or delete this folder to start anew"
                    )

    def room(self) -> int:
        """The bytes that the work folder can hold, with those that it has already."""
        existing = next(path for path in self.work_folder.parents if path.exists())
        used = sum(path.lstat().st_size for path in self.work_folder.rglob("*"))
        return shutil.disk_usage(existing).free + used

    @contextmanager
    def open(self) -> Iterator[None]:
        """Take the work folder for this process, with whatever an earlier run left in it.

        An error leaves the folder for the next run, if a shard or a block is finished.
        """
        self._check_work_folder()
        self.work_folder.parent.mkdir(parents=True, exist_ok=True)
        # Closed to other users, since its files get their permissions only at the end.
        self.work_folder.mkdir(0o700, exist_ok=True)
        with self._lock():
            if self._replaced.exists() and self.output.exists() and not self._path.exists():
                self._replaced.rename(self._path)  # That run was killed between its two renames.
            remove(self._replaced)
            remove(self.scratch.parent)
            self.output.mkdir(exist_ok=True)
            self.scratch.mkdir(parents=True)
            try:
                yield
            except BaseException:
                shutil.rmtree(self.scratch.parent, ignore_errors=True)
                if not (self._replaced.exists() or self._has_results()):
                    self.discard()
                raise

    def resume(self, shards: Iterable[str], fingerprint: str) -> dict[str, Errors]:
        """The shards that an earlier run of the same conversion finished. All else is deleted."""
        records = {shard: self._read_record(shard, fingerprint) for shard in shards}
        finished = {shard: errors for shard, errors in records.items() if errors is not None}
        for path in self.output.iterdir():
            if path.name not in finished:
                remove(path)
        return finished

    def expect(self, shards: Iterable[str]) -> Path:
        """The folder to write them in. Each has this process's permissions, whoever writes it."""
        for shard in shards:
            (self.scratch / shard).touch()
        return self.scratch

    def take(self, shard: str, fingerprint: str, errors: Errors) -> None:
        """Adds a shard that was expected, and is now whole, to the output."""
        (self.scratch / shard).replace(path := self.output / shard)
        with path.open("rb") as written:
            if not written.read(1):
                raise OSError(f"{self.work_folder}: a node wrote {shard}, and it is empty here")
        with atomic_write(self._record_path(shard)) as file:
            record = {"identity": self._identity(shard, fingerprint), "errors": errors}
            file.write(json.dumps(record).encode())

    def publish(self) -> None:
        for folder, _, _ in os.walk(self.output):
            flush(Path(folder))
        # Something may have taken the name, or been put in the folder, meanwhile.
        self.check(())
        self.check_contents(self._copied)
        if self._path.exists():
            permissions.restrict(self.output, [self._path.stat()])
            self._path.rename(self._replaced)
        try:
            self.output.rename(self._path)
        except BaseException:
            if self._replaced.exists() and not self._path.exists():
                self._replaced.rename(self._path)
            raise
        flush(self._path.parent)
        self.discard()

    def discard(self) -> None:
        # The lock goes last, so that what a kill leaves here is still known as a conversion's.
        for path in self.work_folder.glob("*"):
            if path.name != _LOCK:
                remove(path)
        remove(self.work_folder)

    def _lock(self) -> AbstractContextManager[object]:
        import filelock  # Only now, as every command imports this module.

        try:
            return filelock.FileLock(self.work_folder / _LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise OSError(f"{self._name}: another conversion is writing it") from None

    def _has_results(self) -> bool:
        return any(self.output.glob("*.safetensors")) or any(self.fitting.glob(f"*/{SEAL}"))

    def _check_work_folder(self) -> None:
        folder = self.work_folder
        if not os.path.lexists(folder):
            return
        if folder.is_dir() and not folder.is_symlink():
            entries = list(folder.iterdir())
            names = [path.name for path in entries]
            # Some versions of filelock delete a lock's file as they release it.
            is_marked = _LOCK in names or self._has_results()
            is_usual = is_marked and all(map(_WORK_ENTRY.fullmatch, names))
            if not entries or (is_usual and not any(path.is_symlink() for path in entries)):
                return
        raise FileExistsError(
            f"{folder}: a conversion needs this name for its work, but it holds something else; "
            "move it, or name another destination"
        )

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


def _some(files: Iterable[str]) -> str:
    first, *others = sorted(files, key=lambda file: file.startswith("."))
    return f"{first} (and {len(others):,} more)" if others else first


def _holds(folder: Path, path: Path) -> bool:
    """By identity, since one folder can have several names."""
    return folder.exists() and any(
        candidate.exists() and candidate.samefile(folder) for candidate in (path, *path.parents)
    )


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
