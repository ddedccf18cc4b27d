"""Makes an output no more open to other users than what it was made from."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path


def restrict(path: Path, originals: Iterable[os.stat_result]) -> None:
    """Take from the group and from others each permission that any of `originals` denies them."""
    status = path.stat()
    mode = stat.S_IMODE(status.st_mode)
    for original in originals:
        others = original.st_mode & stat.S_IRWXO
        # To the original, the members of another group are just others.
        group = original.st_mode & stat.S_IRWXG if original.st_gid == status.st_gid else others << 3
        mode &= ~(stat.S_IRWXG | stat.S_IRWXO) | group | others
    if mode != stat.S_IMODE(status.st_mode):
        path.chmod(mode)
