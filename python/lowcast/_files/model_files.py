"""Finds a model's tensors in a file, in a folder or on the hub, without reading their data."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lowcast._files import bounded_json, safetensors
from lowcast._files.model_folder import CONFIG_FILE, HUB_ID, LocalFolder, ModelFolder, is_hidden
from lowcast._files.remote_shards import RemoteShards

# The key by which a config names its weights' file or index.
WEIGHTS_KEY = "transformers_weights"

_SUFFIX = ".safetensors"
_INDEX_SUFFIX = ".safetensors.index.json"
_STEMS = ("model",)
_SHARD_NAME = re.compile(r"(?P<stem>.*)-\d+-of-(?P<count>\d+)\.safetensors")


class ReadableTensor(Protocol):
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
class ModelFiles:
    tensors: Sequence[ReadableTensor]
    # Other safetensors files in the model's folder: usually copies and variants of the weights.
    unread_files: Sequence[str] = ()
    # None for a model that is one file.
    folder: ModelFolder | None = None
    # The folder's shards, and their index if they have one.
    weight_files: Sequence[str] = ()
    # Present if the shards are on the hub, and have not been downloaded.
    remote: RemoteShards | None = None
    # False while nothing but those shards' headers is to be fetched.
    is_readable: bool = True


def locate(source: str, revision: str | None = None) -> ModelFolder | Path:
    """The folder or the file at this path or, if there is none, the hub's model of this id."""
    if not source or revision == "":
        raise ValueError(f"the {'revision' if source else 'source'} is an empty string")
    path = Path(source)
    if revision is not None and path.exists():
        raise ValueError(
            f"{source}: a revision is for a model on the hub, and this is a local path"
        )
    if path.is_dir():
        return LocalFolder(path)
    if path.is_file():
        return path
    if path.exists():
        raise ValueError(f"{source}: neither a regular file nor a folder")
    if HUB_ID.fullmatch(source) and not source.lower().endswith((_SUFFIX, ".npy")):
        from lowcast._files import hub  # Slow to import, and of no use for local files.

        return hub.open_folder(source, revision)
    raise FileNotFoundError(f"{source}: no such file or folder")


def open_model(
    source: str,
    *,
    revision: str | None = None,
    download: bool = True,
    stems: Sequence[str] = _STEMS,
) -> ModelFiles:
    """Open a model folder or a hub id as `read_folder` does, or a .npy or safetensors file."""
    found = locate(source, revision)
    if isinstance(found, ModelFolder):
        return read_folder(found, download=download, stems=stems)
    if found.suffix.lower() == ".gguf":
        raise ValueError(f"{source}: GGUF files are not read; name a model in safetensors")
    if found.suffix.lower() == ".npy":
        return ModelFiles([_open_npy(found)])
    return ModelFiles(list(safetensors.read_header(found).tensors.values()))


def read_folder(
    folder: ModelFolder, *, download: bool = True, stems: Sequence[str] = _STEMS
) -> ModelFiles:
    """Open the model that a folder holds, fetching only the files that it is made of.

    Args:
        download: If false, only the headers of a hub model's shards are fetched.
        stems: What the weights' file or index is usually called. The first that is there counts.
    """
    names = [name for name in folder.files if "/" not in name and not is_hidden(name)]
    shards = _named_by_config(folder) or _choose_files(folder, names, stems)
    indexes = [name for name in shards if name.endswith(_INDEX_SUFFIX)]
    weight_map: dict[str, str] = {}
    if indexes:
        weight_map = read_index(folder.fetch(indexes[0]))
        shards = sorted(set(weight_map.values()))
    folder.require(shards)
    remote = None if download else folder.remote
    if remote:
        paths = {name: Path(folder.name, name) for name in shards}
        headers = remote.headers(shards)
    else:
        paths = {name: folder.fetch(name) for name in shards}
        headers = [safetensors.read_header(path).tensors for path in paths.values()]
    indexed = {tensor: paths[name] for tensor, name in weight_map.items()}
    unread = [name for name in names if name.endswith(_SUFFIX) and name not in paths]
    tensors = _list_tensors(headers, indexed)
    return ModelFiles(tensors, unread, folder, [*indexes, *shards], remote, remote is None)


def _open_npy(path: Path) -> NpyTensor:
    try:
        mapped = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:  # NumPy lets through whatever parsing a damaged header raises.
        raise ValueError(f"{path}: cut off, or not a .npy file of numbers ({error})") from None
    return NpyTensor(path.name, mapped)


def _named_by_config(folder: ModelFolder) -> list[str]:
    if CONFIG_FILE not in folder.files or folder.unavailable([CONFIG_FILE]):
        return []
    path = folder.fetch(CONFIG_FILE)
    name = bounded_json.read_object(path).get(WEIGHTS_KEY)
    if name is None:
        return []
    if not isinstance(name, str) or not name.endswith((_SUFFIX, _INDEX_SUFFIX)):
        raise ValueError(f"{path}: {WEIGHTS_KEY} is {name!r}, not a safetensors file or index")
    if str(PurePosixPath(name)) not in folder.files:
        raise ValueError(f"{path}: {WEIGHTS_KEY} is {name!r}, which is not in the model's folder")
    return [str(PurePosixPath(name))]


def _choose_files(folder: ModelFolder, names: list[str], stems: Sequence[str]) -> list[str]:
    """Choose one index, or else the safetensors files to read."""
    source = folder.name
    for name in (stem + suffix for stem in stems for suffix in (_SUFFIX, _INDEX_SUFFIX)):
        if name in names:
            return [name]
    if indexes := [name for name in names if name.endswith(_INDEX_SUFFIX)]:
        if len(indexes) > 1:
            raise ValueError(f"{source}: cannot choose between {' and '.join(indexes)}")
        return indexes
    files = [name for name in names if name.endswith(_SUFFIX)]
    # An adapter is no part of the model that it lies beside.
    files = [name for name in files if name != "adapter_model.safetensors"] or files
    if not files and not folder.is_fully_listed:
        raise folder.lack_of("its .safetensors files")
    if not files:
        raise ValueError(
            f"{source}: no .safetensors file at the top level; .bin, .pt and .gguf are not read"
        )
    shards = filter(None, map(_SHARD_NAME.fullmatch, files))
    for (stem, count), found in Counter((s["stem"], int(s["count"])) for s in shards).items():
        if found < count:
            raise ValueError(f"{source}: {stem} has {count} shards; found only {found}")
    return files


def read_index(path: Path) -> dict[str, str]:
    """Read the map from tensor names to file names."""
    weight_map = bounded_json.read_object(path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(v, str) for v in weight_map.values()):
        raise ValueError(f"{path}: no weight_map from tensor names to file names")
    if not weight_map:
        raise ValueError(f"{path}: the weight_map is empty")
    # Judged by name, not by where links lead: in the hub's cache, every file is a link.
    for name in set(weight_map.values()):
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise ValueError(f"{path}: the shard {name!r} is outside the model's folder")
    return weight_map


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
