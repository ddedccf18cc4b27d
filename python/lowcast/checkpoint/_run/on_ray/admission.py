"""Whether a node may take part. This file is sent whole, so it imports no other at its top.

It must run on a node that has another lowcast, or none.
"""

import hashlib
import importlib.metadata
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

# What this process has been found to meet. A model's shards are many, and so are its tasks.
_met: set[str] = set()


class Needs(NamedTuple):
    """What the driver has, and so each node must."""

    # Random, so that no command relies on what was found for another.
    command: str
    versions: Mapping[str, str]
    # By their absolute paths, as `stamp` gives them.
    files: Mapping[str, object]
    # A folder with a random name, in the work folder of a conversion.
    folder: str | None = None


def versions(libraries: Iterable[str]) -> dict[str, str]:
    return {name: _own_version() if name == "lowcast" else _version(name) for name in libraries}


def stamp(path: str) -> object:
    """In whole seconds, since two mounts of one store may differ in the rest."""
    status = Path(path).stat()
    return status.st_size, int(status.st_mtime)


def objection(needs: Needs) -> str | None:
    """What is wrong with this node, as the rest of a sentence about it."""
    for name, own in versions(needs.versions).items():
        if own != (wanted := needs.versions[name]):
            return f"has {own}, and this machine has {wanted}; install the same on every node"
    for path, wanted_stamp in needs.files.items():
        try:
            Path(path).open("rb").close()
            if stamp(path) != wanted_stamp:
                return f"has another file at {path}; every node must see the same folder"
        except OSError as error:
            return f"cannot read {path} ({error.strerror}); use a shared folder or a hub id"
    if needs.folder:
        try:
            tempfile.TemporaryFile(dir=needs.folder).close()
        except OSError as error:
            return (
                f"cannot write in {Path(needs.folder).parents[2]} ({error.strerror}); the "
                "destination must be in a folder that all nodes share, under one path and one user"
            )
    return None


def if_admitted(needs: Needs, function: str, *arguments: Any) -> tuple[str | None, Any]:
    """Any objection, or else the result of that function of `task`. Nodes may join at any time."""
    if (key := repr(needs)) not in _met:
        if found := objection(needs):
            return found, None
        _met.add(key)
    from lowcast.checkpoint._run.on_ray import task

    return None, getattr(task, function)(*arguments)


def _own_version() -> str:
    """With a digest of the code, which changes more often than the number."""
    try:
        import lowcast
    except ImportError:
        return "no lowcast that can be imported"
    digest, root = hashlib.sha256(), Path(lowcast.__file__).parent
    for path in sorted([*root.rglob("*.py"), *root.rglob("*.json")]):
        digest.update(path.read_bytes())
    return f"lowcast {lowcast.__version__} (code {digest.hexdigest()[:8]})"


def _version(name: str) -> str:
    """Without the label of its build, as the driver may have torch's for a CPU."""
    try:
        return f"{name} {importlib.metadata.version(name).partition('+')[0]}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {name}"
