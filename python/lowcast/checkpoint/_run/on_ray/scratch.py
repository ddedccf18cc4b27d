"""A task's own folder on its node. A killed task leaves its folder, which the next removes."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

_PREFIX = "lowcast-task-"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    remove_abandoned()
    folder = Path(tempfile.gettempdir(), _PREFIX + secrets.token_hex(8))
    with _owning(folder):
        folder.mkdir(0o700)  # What it will hold derives from the user's text.
        yield folder


def remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(_PREFIX + "[0-9a-f]" * 16):
        with suppress(filelock.Timeout, FileNotFoundError):
            if folder.lstat().st_uid == os.getuid():
                with _owning(folder):
                    pass


@contextmanager
def _owning(folder: Path) -> Iterator[None]:
    """The lock is taken before the folder is made, and outlasts it."""
    lock = folder.with_suffix(".lock")
    with filelock.FileLock(lock).acquire(blocking=False):
        try:
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            lock.unlink(missing_ok=True)
