"""What is kept of a fit so that it can go on: the finished blocks, the last streams, and records.

Each is a folder that counts only with its seal, which is written last. The seal names the fit,
and holds the size and the time of every file.
"""

import dataclasses
import hashlib
import json
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lowcast._files import safetensors
from lowcast._files.activation_scales import InputScales
from lowcast._files.atomic_write import atomic_write
from lowcast.checkpoint._layers import FittedBlock, FittedLayer, PlannedLayer
from lowcast.checkpoint._methods.stored import StoredLayer
from lowcast.checkpoint._run.destination import SEAL, flush, remove
from lowcast.checkpoint._streamed import Array

_VERSION = 3
_LAYERS_FILE = "layers.safetensors"
_VECTORS_FILE = "vectors.safetensors"
_CHOICE = "choice"
_RESULTS = "result-"
# NFS keeps what it knows of a folder for up to a minute.
_SECONDS_TO_APPEAR = 90


class State:
    """Deletes whatever the folder holds that this fit cannot go on from."""

    def __init__(self, folder: Path, fingerprint: str, block_count: int) -> None:
        self._folder = folder
        self._fingerprint = fingerprint
        self._block_count = block_count
        # It derives from the user's text.
        folder.mkdir(0o700, exist_ok=True)
        flush(folder.parent)
        self.finished = self._last_start()
        self._tidy()

    def catch_up(self, known: int) -> int:
        """Counts the blocks, of which other processes have finished at least `known`.

        A network's file system may show them late, and they must not then pass for damaged.
        """
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        while (finished := self._last_start()) < known:
            if time.monotonic() > deadline:
                raise OSError(
                    f"{self._folder}: {known} blocks were saved, and {socket.gethostname()} finds "
                    f"only {finished} whole; all nodes must see the same files, sizes and times"
                )
            time.sleep(1)
        self.finished = finished
        for index in range(finished, self._block_count):
            remove(self._block(index))
            remove(self.streams(index + 1))
        return finished

    def streams(self, index: int) -> Path:
        """The folder of those that stand before this block."""
        return self._folder / f"streams-{index}"

    def finish_block(self, fitted: FittedBlock, planned: Mapping[str, PlannedLayer]) -> None:
        """The streams that follow it must be saved first, unless it is the last."""
        if self.finished + 1 < self._block_count:
            self._seal(self.streams(self.finished + 1), {})
        folder = self._block(self.finished)
        folder.mkdir()
        arrays: dict[str, Array] = {}
        facts = {}
        for name, layer in fitted.layers.items():
            shape = planned[name].scheme.scale_shape(planned[name].weight.shape)
            arrays[f"{name}.codes"] = layer.quantized.codes
            arrays[f"{name}.scale"] = layer.quantized.scale.reshape(shape)
            if layer.quantized.zero_point is not None:
                arrays[f"{name}.zero_point"] = layer.quantized.zero_point.reshape(shape)
            facts[name] = _facts(layer)
        safetensors.write(folder / _LAYERS_FILE, arrays)
        safetensors.write(folder / _VECTORS_FILE, fitted.vectors)
        self._seal(folder, facts)
        remove(self.streams(self.finished))
        self.finished += 1

    def layers(self) -> dict[str, StoredLayer]:
        found = {}
        for folder in map(self._block, range(self.finished)):
            tensors = safetensors.read_header(folder / _LAYERS_FILE).tensors
            for name, facts in self._contents(folder).items():
                scales = facts.pop("input_scales")
                found[name] = StoredLayer(
                    codes=tensors[f"{name}.codes"],
                    scale=tensors[f"{name}.scale"],
                    zero_point=tensors.get(f"{name}.zero_point"),
                    input_scales=scales and InputScales(*scales),
                    **facts,
                )
        return found

    def vectors(self) -> dict[str, safetensors.Tensor]:
        """The float tensors that have changed, by their names."""
        files = (self._block(index) / _VECTORS_FILE for index in range(self.finished))
        headers = map(safetensors.read_header, files)
        return {name: tensor for each in headers for name, tensor in each.tensors.items()}

    def identity(self) -> str:
        """Changes if any block is fitted again, or any result is found again."""
        seals = sorted(self._folder.glob(f"*/{SEAL}"))
        return hashlib.sha256(b"".join(map(Path.read_bytes, seals))).hexdigest()

    def choice(self, find: Callable[[], object]) -> Any:
        """What is settled once, before the first block, and what all blocks then depend on."""
        if not self._is_sealed(self._folder / _CHOICE):
            self.finished = 0
            self._tidy()
        return self._record(_CHOICE, find)

    def result(self, name: str, find: Callable[[], object]) -> Any:
        """What is found once, after the last block."""
        return self._record(_RESULTS + name, find)

    def _record(self, name: str, find: Callable[[], object]) -> Any:
        if not (folder := self._folder / name).exists():
            contents = find()
            folder.mkdir()
            self._seal(folder, contents)
        return self._contents(folder)

    def _block(self, index: int) -> Path:
        return self._folder / f"block-{index}"

    def _last_start(self) -> int:
        start = 0
        for index in range(1, self._block_count + 1):
            if not self._is_sealed(self._block(index - 1)):
                break
            if index == self._block_count or self._is_sealed(self.streams(index)):
                start = index
        return start

    def _tidy(self) -> None:
        kept = set(map(self._block, range(self.finished)))
        results = self._folder.glob(f"{_RESULTS}*") if self.finished == self._block_count else ()
        kept.update(filter(self._is_sealed, (self._folder / _CHOICE, *results)))
        if 0 < self.finished < self._block_count:
            kept.add(self.streams(self.finished))
        for path in set(self._folder.iterdir()) - kept:
            remove(path)

    def _seal(self, folder: Path, contents: object) -> None:
        for path in folder.rglob("*"):
            flush(path)
        stamp, text = self._stamp(folder), json.dumps(contents, default=lambda x: x.item())
        with atomic_write(folder / SEAL) as file:
            file.write(f"{self._fingerprint}\n{_digest(stamp, text)}\n{text}".encode())
        flush(folder)
        flush(self._folder)

    def _is_sealed(self, folder: Path) -> bool:
        try:
            _, digest, text = (folder / SEAL).read_text("ascii").split("\n")
            return digest == _digest(self._stamp(folder), text)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return False

    def _contents(self, folder: Path) -> Any:
        return json.loads((folder / SEAL).read_text("ascii").rpartition("\n")[2])

    def _stamp(self, folder: Path) -> object:
        files = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.name != SEAL)
        statuses = {path.relative_to(folder).as_posix(): path.stat() for path in files}
        # In whole seconds, since two mounts of one store may differ in the rest.
        stamps = {name: (each.st_size, int(each.st_mtime)) for name, each in statuses.items()}
        return _VERSION, self._fingerprint, folder.name, stamps


def _facts(layer: FittedLayer) -> dict[str, object]:
    """The fields of a `StoredLayer` that are no tensors."""
    return {
        "tokens": layer.tokens,
        "is_nearest": layer.is_nearest,
        "input_scales": layer.input_scales and dataclasses.astuple(layer.input_scales),
        "is_rescaled": layer.is_rescaled,
        "input_global_scale": layer.input_global_scale,
        "global_scale": layer.quantized.global_scale,
    }


def _digest(stamp: object, text: str) -> str:
    return hashlib.sha256(ascii((stamp, text)).encode()).hexdigest()
