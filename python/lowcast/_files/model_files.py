"""Finds a model's tensors in a file, in a folder or on the hub, without reading their data."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lowcast._files import safetensors

_SUFFIX = ".safetensors"
_INDEX_SUFFIX = ".safetensors.index.json"
_USUAL_FILES = ("model" + _INDEX_SUFFIX, "model" + _SUFFIX)
_SHARD_NAME = re.compile(r"(?P<stem>.*)-\d+-of-(?P<count>\d+)\.safetensors")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HEADER_REQUESTS = 8


class Tensor(Protocol):
    """An array that is read only on request."""

    @property
    def name(self) -> str: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def nbytes(self) -> int:
        """Its size as stored."""

    def read(self) -> NDArray[Any]: ...

    def read_rows(self, start: int, stop: int) -> NDArray[Any]: ...


@dataclass(frozen=True)
class NpyTensor:
    """The array of a .npy file."""

    name: str
    mapped: NDArray[Any]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.mapped.dtype.newbyteorder("=")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.mapped.shape

    @property
    def nbytes(self) -> int:
        return self.mapped.nbytes

    def read(self) -> NDArray[Any]:
        return np.array(self.mapped, self.dtype, order="C")

    def read_rows(self, start: int, stop: int) -> NDArray[Any]:
        return np.array(self.mapped[start:stop], self.dtype, order="C")


@dataclass(frozen=True)
class Model:
    tensors: Sequence[Tensor]
    # Other safetensors files in the model's folder: usually copies and variants of the weights.
    unread_files: Sequence[str] = ()
    # For a folder or a hub id: the names of the files that hold no tensor of the model, and what
    # gives the path of one, downloading it if need be.
    other_files: Sequence[str] = ()
    fetch: Callable[[str], Path] | None = None
    # The shards are still on the hub, so that the tensors cannot be read.
    remote: bool = False


def open_model(source: str, *, download: bool = True) -> Model:
    """Open a model folder, a .npy or safetensors file or, if no such path exists, a hub id.

    Without `download`, only the headers of a hub model's shards are fetched.
    """
    if not source:
        raise ValueError("the source is an empty string")
    path = Path(source)
    if path.is_dir():
        return _open_folder(path)
    if path.is_file():
        is_npy = path.suffix.lower() == ".npy"
        return Model([_open_npy(path)] if is_npy else _list_tensors([_read_tensors(path)], {}))
    if path.exists():
        raise ValueError(f"{source}: neither a regular file nor a folder")
    if _HUB_ID.fullmatch(source) and not source.lower().endswith((_SUFFIX, ".npy")):
        return _open_hub(source, download)
    raise FileNotFoundError(f"{source}: no such file or folder")


def _open_npy(path: Path) -> NpyTensor:
    try:
        mapped = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:  # NumPy lets through whatever parsing a damaged header raises.
        raise ValueError(f"{path}: cut off, or not a .npy file of numbers ({error})") from None
    return NpyTensor(path.name, mapped)


def _open_folder(folder: Path) -> Model:
    paths = [*folder.iterdir(), *folder.glob("[!.]*/*")]
    names = [path.relative_to(folder).as_posix() for path in paths if not path.is_dir()]
    return _open_files(str(folder), names, folder.joinpath)


def _open_hub(model_id: str, download: bool) -> Model:
    from lowcast._files import hub  # Slow to import, and of no use for local files.

    try:
        names = hub.list_files(model_id)
    except ConnectionError:
        if folder := hub.cached_folder(model_id):
            return _open_folder(folder)
        raise
    fetch_header = None if download else partial(hub.fetch_header, model_id)
    return _open_files(model_id, names, partial(hub.download, model_id), fetch_header)


def _open_files(
    source: str,
    all_names: list[str],
    fetch: Callable[[str], Path],
    fetch_header: Callable[[str], Mapping[str, object]] | None = None,
) -> Model:
    """Open the model that a list of files holds, fetching only those that it is made of."""
    visible = sorted(name for name in all_names if "/." not in f"/{name}")
    names = [name for name in visible if "/" not in name]
    chosen = _choose_files(source, names)
    used = set(chosen)
    weight_map: dict[str, str] = {}
    if chosen[0].endswith(_INDEX_SUFFIX):
        weight_map = _read_index(fetch(chosen[0]))
        chosen = sorted(set(weight_map.values()))
    if fetch_header is None:
        paths = {name: fetch(name) for name in chosen}
        shards = [_read_tensors(path) for path in paths.values()]
    else:
        paths = {name: Path(source, name) for name in chosen}
        with ThreadPoolExecutor(_HEADER_REQUESTS) as pool:
            headers = pool.map(fetch_header, chosen)
            shards = list(map(safetensors.list_entries, paths.values(), headers))
    indexed = {tensor: paths[name] for tensor, name in weight_map.items()}
    unread = [name for name in names if name.endswith(_SUFFIX) and name not in paths]
    others = [name for name in visible if name not in used and name not in paths]
    return Model(_list_tensors(shards, indexed), unread, others, fetch, fetch_header is not None)


def _choose_files(source: str, names: list[str]) -> list[str]:
    """Choose one index, or else the safetensors files to read."""
    for name in _USUAL_FILES:
        if name in names:
            return [name]
    if indexes := [name for name in names if name.endswith(_INDEX_SUFFIX)]:
        if len(indexes) > 1:
            raise ValueError(f"{source}: cannot choose between {' and '.join(indexes)}")
        return indexes
    files = [name for name in names if name.endswith(_SUFFIX)]
    if not files:
        raise ValueError(
            f"{source}: no .safetensors file at the top level; .bin, .pt and .gguf are not read"
        )
    shards = filter(None, map(_SHARD_NAME.fullmatch, files))
    for (stem, count), found in Counter((s["stem"], int(s["count"])) for s in shards).items():
        if found < count:
            raise ValueError(f"{source}: {stem} has {count} shards; found only {found}")
    return files


def _read_index(path: Path) -> dict[str, str]:
    """Read the map from tensor names to file names."""
    try:
        index = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not valid JSON: {error}") from None
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not all(isinstance(v, str) for v in weight_map.values()):
        raise ValueError(f"{path}: no weight_map from tensor names to file names")
    # Judged by name, not by where links lead: in the hub's cache, every file is a link.
    for name in set(weight_map.values()):
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise ValueError(f"{path}: the shard {name!r} is outside the model's folder")
    return weight_map


def _read_tensors(path: Path) -> dict[str, safetensors.Tensor]:
    return safetensors.read_header(path).tensors


def _list_tensors(
    shards: Iterable[Mapping[str, safetensors.Tensor]], indexed: dict[str, Path]
) -> list[safetensors.Tensor]:
    tensors: dict[str, safetensors.Tensor] = {}
    for shard in shards:
        for name, tensor in shard.items():
            path = tensor.path
            if indexed.get(name, path) != path:
                continue  # A stale copy: the index says which one counts.
            if name in tensors:
                raise ValueError(f"tensor {name!r} is in both {tensors[name].path} and {path}")
            tensors[name] = tensor
    if missing := sorted(indexed.keys() - tensors.keys()):
        raise ValueError(f"{indexed[missing[0]]}: no tensor {missing[0]!r}, which the index lists")
    return list(tensors.values())
